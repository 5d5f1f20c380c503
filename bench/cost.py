"""What a request and an idle minute cost the worker."""

import contextlib
import functools
import re
import time
from collections.abc import Iterator
from pathlib import Path

import load
from harness import Nginx, cpu_seconds, receive
from results import Case, Row

TABLE = "Worker CPU per keep-alive request, µs"


def cpu_and_requests(server: Nginx, worker: int) -> tuple[float, int]:
    status = server.get("/stub")
    return cpu_seconds(worker), int(status.splitlines()[2].split()[2])


def cpu_per_request(connections: int, repeats: int) -> list[Row]:
    """Both workers run at once on one core, so that whatever disturbs the machine disturbs both."""
    row = Row(TABLE, f"connections: {connections:,}")
    for repeat in range(2 * repeats):
        with contextlib.ExitStack() as stack:
            servers = {}
            for flavour in sorted(load.FLAVOURS, reverse=bool(repeat % 2)):
                server = load.worker(flavour, events="multi_accept on;", server="location /stub { stub_status; }")
                servers[load.FLAVOURS[flavour]] = stack.enter_context(server), server.workers()[0]
            for server, _ in servers.values():
                stack.enter_context(load.wrk(server.port, "/ok", connections))
            for server, _ in servers.values():
                load.accepted(server, connections)
            time.sleep(0.3)
            before = {name: cpu_and_requests(*server) for name, server in servers.items()}
            time.sleep(1.5)
            for name, server_and_worker in servers.items():
                cpu, requests = cpu_and_requests(*server_and_worker)
                row.add(name, (cpu - before[name][0]) / (requests - before[name][1]) * 1e6)
    row.ratio("evcore / stock", ["evcore"], "stock")
    return [row]


def wake_ups(_repeats: int) -> list[Row]:
    """Counted, not timed, so once is enough."""
    scenes = {
        "no timers": "/ok",
        "1,000 timers a minute away": "/probe/arm?n=1000&ms=60000",
        "1,000 timers an hour away": "/probe/arm?n=1000&ms=3600000",
        "a 100 ms tick": "/probe/tick?ms=100",
    }
    rows = {label: Row("Wake-ups of an idle worker in 3 s", label) for label in scenes}

    def count(pid: int) -> int:
        return int(re.findall(r"^voluntary_ctxt_switches:\s+(\d+)", Path(f"/proc/{pid}/status").read_text(), re.M)[0])

    with contextlib.ExitStack() as stack:
        servers = {
            (label, flavour): stack.enter_context(load.worker(flavour)) for label in scenes for flavour in load.FLAVOURS
        }
        workers = {key: server.workers()[0] for key, server in servers.items()}
        for (label, _), server in servers.items():
            receive(stack.enter_context(server.send(scenes[label])))
        time.sleep(0.05)
        before = {key: count(pid) for key, pid in workers.items()}
        time.sleep(3)
        for (label, flavour), pid in workers.items():
            rows[label].add(load.FLAVOURS[flavour], count(pid) - before[label, flavour])
    return list(rows.values())


def cases() -> Iterator[Case]:
    for connections in (1, 100, 8000):
        yield Case(f"cpu {connections}", functools.partial(cpu_per_request, connections))
    yield Case("wake-ups", wake_ups)
