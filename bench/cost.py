"""What a request and an idle spell cost the workers."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import servers
from harness import FORMS, Nginx, receive, wakeups
from load import Clients, Plan, Scene, Stage, check
from machine import FLAVOURS
from results import Case, Row

TABLE = "Worker CPU per request"
SECONDS = 0.7
IDLE_SECONDS = 3
MANY = 8000
# More at once would overflow the listener's queue, so the rest of a scene's connections are idle ones.
MOST_SHORT = 100

KINDS = [
    Clients("keep-alive"),
    Clients("short connections", fresh=True),
    Clients("TLS", listener="tls"),
    Clients("HTTP/2", listener="h2c", protocol="http2"),
    Clients("proxy", "/backend/"),
    Clients("stream", listener="stream-echo", protocol="echo", body=100),
]


def costs(stages: dict[str, Stage], seconds: float) -> dict[str, float]:
    """All the servers run at once on one core, so that whatever disturbs the machine disturbs each."""
    busy = stages["stock"].scene.clients[0]
    before = {flavour: stage.cpu_seconds() for flavour, stage in stages.items()}
    for stage in stages.values():
        stage.start({busy: Plan(seconds)})
    found = {}
    for flavour, stage in stages.items():
        check(reports := stage.reports([busy]))
        found[flavour] = (stage.cpu_seconds() - before[flavour]) / reports[busy].answered
    return found


def cpu_per_request(scene: Scene, repeats: int) -> list[Row]:
    """Each repetition has new processes, since a process's layout in memory is worth a percent or so,
    unless there are so many connections that they take long to open."""
    row = Row(TABLE, scene.name)
    has_many = scene.clients[0].connections == MANY
    starts, windows = (1, repeats) if has_many else (repeats, 1)
    for start in range(starts):
        with contextlib.ExitStack() as stack:
            turn = start % len(FLAVOURS)
            stages = {flavour: Stage(stack, flavour, scene) for flavour in FLAVOURS[turn:] + FLAVOURS[:turn]}
            # This fills pools and caches.
            costs(stages, 2 * SECONDS if has_many else 0.1)
            for _ in range(windows):
                cost = costs(stages, SECONDS)
                row.add("stock, µs", cost["stock"] * 1e6)
                for form in FORMS:
                    row.add(f"{form} / stock", cost[form] / cost["stock"])
    return [row]


def open_and_close(server: Nginx) -> None:
    with contextlib.ExitStack() as stack:
        for _ in range(2000):
            receive(stack.enter_context(server.send("/ok")))


# What happened before the spell, and the configuration.
IDLE: dict[str, tuple[Callable[[Nginx], object], dict[str, Any]]] = {
    "four workers": (lambda server: None, {"workers": 4}),
    "four workers, reuseport": (lambda server: None, {"workers": 4, "listen": "reuseport"}),
    "1,000 timers a minute away": (lambda server: server.get("/probe/arm?n=1000&ms=60000"), {}),
    "a 100 ms tick": (lambda server: server.get("/probe/tick?ms=100"), {}),
    "2,000 connections closed, whose timeouts would be due": (open_and_close, {"http": "keepalive_timeout 3s;"}),
}


def wake_ups(_repeats: int) -> list[Row]:
    """Counted, not timed, so once is enough."""
    rows = [Row(f"Wake-ups of idle workers in {IDLE_SECONDS} s", label) for label in IDLE]
    with contextlib.ExitStack() as stack:
        watched = []
        for row, (prepare, pieces) in zip(rows, IDLE.values()):
            for flavour in FLAVOURS:
                server = stack.enter_context(Nginx(flavour, level="error", connections=4000, **pieces))
                watched.append((row, flavour, servers.workers(server)))
                prepare(server)
        time.sleep(0.2)
        before = [sum(map(wakeups, workers)) for *_, workers in watched]
        time.sleep(IDLE_SECONDS)
        for (row, flavour, workers), count in zip(watched, before):
            row.add(flavour, sum(map(wakeups, workers)) - count)
    return rows


def scenes() -> Iterator[Scene]:
    for kind in KINDS:
        for count in (1, 100, MANY):
            busy = min(count, MOST_SHORT) if kind.fresh else count
            idle = [Clients("idle", connections=count - busy)] if busy < count else []
            # One server's connections must last while the others' are being opened.
            pieces = {"http": "keepalive_timeout 5m;"} if count == MANY else {}
            yield Scene(f"{kind.name}, {count:,}", [replace(kind, connections=busy, patience=20), *idle], pieces)
    yield Scene("short connections, 100, four workers", [replace(KINDS[1], connections=MOST_SHORT)], {"workers": 4})


def cases() -> Iterator[Case]:
    for scene in scenes():
        yield Case(f"cpu {scene.name}", functools.partial(cpu_per_request, scene))
    yield Case("wake-ups", wake_ups)
