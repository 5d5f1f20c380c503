"""How long light clients wait while others saturate the worker."""

import contextlib
import functools
import time
from collections.abc import Iterator
from dataclasses import replace

from load import LONGEST, Clients, Plan, Scene, Stage, check, wait
from machine import FLAVOURS
from results import Case, Row

TABLE = "Light clients beside a heavy load"
DIRECT_P99 = "direct p99, ms"
NEW_P50 = "new p50, ms"
# Until each heavy client has asked a few times, nothing shows that it never pauses.
WARM_UP = 0.8
SECONDS = 1.2

LIGHT = Clients("", connections=4, think=0.1, patience=15)
DIRECT = [
    replace(LIGHT, name="HTTP/1.1"),
    replace(LIGHT, name="TLS", listener="tls"),
    replace(LIGHT, name="HTTP/2", listener="h2", protocol="http2"),
]
PROXIED = [replace(clients, name=f"proxied {clients.name}", path="/quiet/") for clients in DIRECT]
NEW = replace(LIGHT, name="new", connections=5, fresh=True)

HEAVY = Clients("heavy", patience=15, heavy=True)
# Each heavy load, and whether HAProxy can serve it.
LOADS = [
    (Scene("1,000 clients, 200 µs requests", [replace(HEAVY, path="/ok?spin=200", connections=1000)]), False),
    (Scene("200 clients, gzipped pages", [replace(HEAVY, path="/gzip/page", connections=200)]), True),
    (
        Scene(
            "200 HTTP/2 clients, 5 streams",
            [replace(HEAVY, path="/ok?spin=200", connections=200, listener="h2c", protocol="http2", streams=5)],
        ),
        False,
    ),
    (
        Scene(
            "400 clients, 3 ms handshakes",
            [replace(HEAVY, connections=400, listener="handshakes", fresh=True)],
            {"events": "multi_accept on;"},
        ),
        True,
    ),
    (Scene("one download, gzip", [replace(HEAVY, path="/gzip/40MB")]), True),
    (Scene("one download, sub_filter", [replace(HEAVY, path="/sub/40MB")]), False),
    (Scene("one download, proxied", [replace(HEAVY, path="/origin/40MB")]), True),
    (
        Scene("1,000 clients, 200 µs replies", [replace(HEAVY, path="/backend/?reply_spin=200", connections=1000)]),
        False,
    ),
    (Scene("1,000 clients, Lua", [replace(HEAVY, path="/lua/compute?usec=200", connections=1000)], lua=True), False),
    (Scene("100 bulk stream sessions", [replace(HEAVY, path="/1MB", connections=100, listener="stream")]), True),
]


def observe(stage: Stage, seed: int, row: Row) -> None:
    """The heavy load goes on until the last light request has been answered."""
    *light, heavy = stage.scene.clients
    stage.start({heavy: Plan(LONGEST)})
    time.sleep(WARM_UP)
    stage.start({c: Plan(SECONDS, c.think, seed=seed * len(light) + n) for n, c in enumerate(light)})
    reports = stage.reports(light) | stage.reports([heavy], stop=True)
    check(reports)

    row.add(DIRECT_P99, wait(0.99, *map(reports.__getitem__, DIRECT)))
    row.add("proxied p99, ms", wait(0.99, *map(reports.__getitem__, PROXIED)))
    row.add(NEW_P50, wait(0.5, reports[NEW]))
    row.add("new p99, ms", wait(0.99, reports[NEW]))
    row.add("heavy answers/s", reports[heavy].rate)
    row.add("heavy longest, ms", wait(1, reports[heavy]))


def run(scene: Scene, flavours: list[str], repeats: int) -> list[Row]:
    scene = replace(scene, clients=[*DIRECT, *PROXIED, NEW, *scene.clients])
    rows = [Row(TABLE, f"{scene.name}: {flavour}") for flavour in flavours]
    with contextlib.ExitStack() as stack:
        stages = [Stage(stack, flavour, scene, favour_light=True) for flavour in flavours]
        for seed in range(repeats):
            for stage, row in zip(stages, rows):
                observe(stage, seed, row)
    return rows


def cases() -> Iterator[Case]:
    for scene, with_haproxy in LOADS:
        flavours = [*FLAVOURS, "HAProxy"] if with_haproxy else FLAVOURS
        yield Case(f"light {scene.name}", functools.partial(run, scene, flavours), scene.lua)
