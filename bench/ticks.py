"""A 20 ms timer in a worker that is saturated."""

import contextlib
import functools
import itertools
import statistics
import time
from collections.abc import Iterator

from load import Clients, Plan, Scene, Stage
from machine import FLAVOURS
from results import Case, Row, percentile

TABLE = "A 20 ms tick under load"
RATE = "ticks/s"
LATENESS = "p99 ms late"
# The timer has been repeating for this long when the load begins.
LEAD = 0.1
WARM_UP = 0.2
SECONDS = 1
MULTI_ACCEPT = {"events": "multi_accept on;"}

REQUESTS = Clients("requests", "/ok?spin=200", 1000)
SCENES = [
    Scene("200 µs requests", [REQUESTS]),
    Scene("the same, keepalive_min_timeout", [REQUESTS], {"http": "keepalive_min_timeout 5s;"}, since=(1, 27, 4)),
    Scene("200 µs proxied replies", [Clients("replies", "/backend/?reply_spin=200", 1000)]),
    Scene("200 µs cosocket replies", [Clients("replies", "/lua/cosocket?reply_spin=200", 1000)], lua=True),
    Scene("5,000 stream sessions", [Clients("sessions", "", 5000, "stream-echo", "echo", body=100)]),
    Scene("UDP flood", [Clients("flood", "", 1, "udp", "flood", body=32)], MULTI_ACCEPT),
    # With "deferred" each request is handled inside the accept loop.
    Scene(
        "connection storm", [Clients("storm", "/ok?spin=200", 1000, fresh=True)], MULTI_ACCEPT | {"listen": "deferred"}
    ),
]


def observe(stage: Stage) -> dict[str, float]:
    with stage.ticking() as ticks:
        time.sleep(LEAD)
        stage.start(dict.fromkeys(stage.groups, Plan(WARM_UP + SECONDS)))
        stage.reports(stage.scene.clients)

    # Every interval that overlaps the window counts, however long it went on.
    start = 1000 * (LEAD + WARM_UP)
    ends = itertools.accumulate(interval for interval, _ in ticks)
    inside = [tick for tick, end in zip(ticks, ends) if end > start and end - tick[0] < start + 1000 * SECONDS]
    intervals, lateness = map(list, zip(*inside))
    return {RATE: 1000 / statistics.mean(intervals), LATENESS: percentile(lateness, 0.99)}


def run(scene: Scene, repeats: int) -> list[Row]:
    row = Row(TABLE, scene.name)
    with contextlib.ExitStack() as stack:
        stages = {flavour: Stage(stack, flavour, scene) for flavour in FLAVOURS}
        for _ in range(repeats):
            figures = {flavour: observe(stage) for flavour, stage in stages.items()}
            for column, flavour in itertools.product((RATE, LATENESS), FLAVOURS):
                row.add(f"{column}: {flavour}", figures[flavour][column])
    return [row]


def cases() -> Iterator[Case]:
    return (Case(f"tick {scene.name}", functools.partial(run, scene), scene.lua, scene.since) for scene in SCENES)
