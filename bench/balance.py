"""How connections spread over the workers. These have both cores, and the clients share one with them."""

import contextlib
import functools
import os
import select
import signal
import socket
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import servers
from harness import PATIENCE, Nginx, receive
from load import Clients, Plan, Scene, Stage, check
from machine import BOTH_CORES, FLAVOURS
from results import Case, Row

TABLE = "Connections over the workers"
GAP = 0.003
NEWCOMERS = 60
HEAVY_CONNECTIONS = 4

Measure = Callable[[contextlib.ExitStack, str], float]


def four_workers(stack: contextlib.ExitStack, flavour: str, **pieces: Any) -> Nginx:
    server = stack.enter_context(Nginx(flavour, wrapper=BOTH_CORES, workers=4, level="notice", **pieces))
    servers.workers(server)
    # They have been forked. Let them reach their loops.
    time.sleep(0.1)
    return server


def worker_of(connection: socket.socket) -> int:
    return int(receive(connection)[1].split()[1])


def spread(stack: contextlib.ExitStack, server: Nginx, count: int, gap: float) -> Counter[int]:
    """Opens lasting connections. Returns how many each worker took."""
    connections = []
    for _ in range(count):
        connections.append(stack.enter_context(socket.socket()))
        connections[-1].connect(("127.0.0.1", server.port))
        if gap:
            time.sleep(gap)
    for connection in connections:
        connection.settimeout(PATIENCE)
        server.send("/ok", connection)
    return Counter(map(worker_of, connections))


def busiest(stack: contextlib.ExitStack, flavour: str, count: int, gap: float, **pieces: Any) -> float:
    return max(spread(stack, four_workers(stack, flavour, **pieces), count, gap).values())


def stranded(stack: contextlib.ExitStack, flavour: str, stopped: bool) -> float:
    server = four_workers(stack, flavour, listen="reuseport")
    if stopped:
        worker = server.workers()[0]
        os.kill(worker, signal.SIGSTOP)
        stack.callback(os.kill, worker, signal.SIGCONT)
    else:
        stack.enter_context(server.block(12 * NEWCOMERS))
    waiting = (not select.select([stack.enter_context(server.send("/ok"))], [], [], 0.01)[0] for _ in range(NEWCOMERS))
    return 100 * sum(waiting) / NEWCOMERS


def avoiding(stack: contextlib.ExitStack, flavour: str, **pieces: Any) -> float:
    server = four_workers(stack, flavour, http=servers.FOR_EVER, **pieces)
    held: dict[int, list[socket.socket]] = defaultdict(list)
    while not any(len(connections) == HEAVY_CONNECTIONS for connections in held.values()):
        connection = stack.enter_context(server.send("/ok"))
        held[saturated := worker_of(connection)].append(connection)
    # The other workers keep theirs, so that only its load tells the saturated one apart.

    finished = threading.Event()

    def saturate(connection: socket.socket) -> None:
        while not finished.is_set():
            worker_of(server.send("/ok?spin=2000", connection))

    with ThreadPoolExecutor(HEAVY_CONNECTIONS) as pool:
        loops = pool.map(saturate, held[saturated])
        try:
            time.sleep(0.3)
            taken = spread(stack, server, NEWCOMERS, GAP)
        finally:
            finished.set()
        list(loops)
    return 100 * (1 - taken[saturated] / NEWCOMERS)


def throughput(stack: contextlib.ExitStack, flavour: str) -> float:
    clients = Clients("expensive", "/ok?spin=2000", 8)
    stage = Stage(stack, flavour, Scene("two workers", [clients], {"workers": 2, "wrapper": BOTH_CORES}))
    stage.start({clients: Plan(0.5)})
    check(reports := stage.reports([clients]))
    return reports[clients].rate


MEASURES: dict[str, Measure] = {
    "24 connections 3 ms apart: the busiest holds": functools.partial(busiest, count=24, gap=GAP),
    "800 at once, multi_accept: the busiest holds": functools.partial(
        busiest, count=800, gap=0, events="multi_accept on;"
    ),
    "reuseport, one stopped: % that wait over 10 ms": functools.partial(stranded, stopped=True),
    "reuseport, one in a long handler: % that wait over 10 ms": functools.partial(stranded, stopped=False),
    "one saturated: % that go to the others": avoiding,
    "reuseport, one saturated: % that go to the others": functools.partial(avoiding, listen="reuseport"),
    "two workers, 8 connections of 2 ms requests: answers/s": throughput,
}


def run(label: str, repeats: int) -> list[Row]:
    row = Row(TABLE, label)
    for _ in range(repeats):
        for flavour in FLAVOURS:
            with contextlib.ExitStack() as stack:
                row.add(flavour, MEASURES[label](stack, flavour))
    return [row]


def cases() -> Iterator[Case]:
    return (Case(f"balance {label}", functools.partial(run, label)) for label in MEASURES)
