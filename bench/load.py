"""Puts a scene on a server: starts both, and runs windows of load. All of it is on loopback."""

import bisect
import contextlib
import itertools
import json
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import servers
from harness import Nginx, free_port, is_running, receive
from machine import LOAD_CORE, crate

# Whatever runs so is put aside at once for any other process on its core.
IN_BACKGROUND = ["chrt", "--idle", "0"]
# No window is longer than this, whatever becomes of the benchmark.
LONGEST = 60.0


@dataclass(frozen=True)
class Clients:
    """A group of clients that are all alike. `Spec` in loadgen/src/session.rs explains most of the fields."""

    name: str
    path: str = "/ok"
    connections: int = 1
    listener: str = "http"
    protocol: str = "http1"
    body: int = 0
    streams: int = 1
    fresh: bool = False
    patience: float = 3
    # The mean pause before each request. Clients that have one keep it at every level of load.
    think: float = 0
    # These take more of the worker than the scene's other clients, so they may be made to wait for them.
    heavy: bool = False


@dataclass(frozen=True)
class Scene:
    name: str
    clients: Sequence[Clients]
    # Additions to the configuration in servers.py.
    nginx: Mapping[str, Any] = field(default_factory=dict)
    # Such a scene runs on Debian's nginx, with its prebuilt Lua module.
    lua: bool = False
    # The first version of nginx that can run it.
    since: tuple[int, ...] = ()


@dataclass(frozen=True)
class Plan:
    """`Plan` in loadgen/src/window.rs explains this."""

    seconds: float
    think: float = 0
    arrivals: float = 0
    seed: int = 0


@dataclass(frozen=True)
class Report:
    """How a group fared in a window."""

    answered: int
    seconds: float
    errors: dict[str, int]
    # Milliseconds, and how many answers took that long.
    waits: list[tuple[float, int]]

    @property
    def rate(self) -> float:
        return self.answered / self.seconds


def wait(share: float, *reports: Report) -> float:
    """The milliseconds within which this share of the answers came."""
    waits = sorted(pair for report in reports for pair in report.waits)
    totals = list(itertools.accumulate(count for _, count in waits))
    return waits[bisect.bisect_left(totals, share * totals[-1])][0]


def check(reports: Mapping[Clients, Report]) -> None:
    """For the benchmarks in which a failed request would make the figures wrong."""
    for clients, report in reports.items():
        if report.errors or not report.answered:
            raise RuntimeError(f"the {clients.name!r} clients had {report.answered} answers, and {report.errors}")


class Loadgen:
    """One process of the load generator."""

    def __init__(self, stack: contextlib.ExitStack, wrapper: list[str], *arguments: object) -> None:
        command = [*wrapper, str(crate("loadgen") / "loadgen"), *map(str, arguments)]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.process = stack.enter_context(process)
        stack.callback(process.kill)
        self.read()

    def write(self, line: str = "") -> None:
        print(line, file=self.process.stdin, flush=True)

    def read(self) -> Any:
        assert self.process.stdout
        if not (line := self.process.stdout.readline()):
            raise RuntimeError(f"the load generator failed: {self.process.args!r}")
        return json.loads(line)


class Stage:
    """A server with a scene's upstreams, and its clients connected.

    With `favour_light`, heavy clients and their upstreams do not hold up light ones on the core that
    they share. The light ones then have the upstream "quiet" to themselves."""

    nginx: Nginx

    def __init__(self, stack: contextlib.ExitStack, flavour: str, scene: Scene, favour_light: bool = False) -> None:
        self.scene = scene
        heavy = [*LOAD_CORE, *IN_BACKGROUND] if favour_light else LOAD_CORE
        ports = servers.choose_ports()
        ports["origin"] = stack.enter_context(servers.origin(ports, heavy)).port
        self.backend = Loadgen(stack, heavy, "backend", ports["backend"], ports["echo"])
        Loadgen(stack, LOAD_CORE, "backend", ports["quiet"], ports["quiet-echo"])
        if flavour == "HAProxy":
            ports["http"] = free_port()
            self.workers = [stack.enter_context(servers.haproxy(ports))]
        else:
            self.nginx = stack.enter_context(servers.nginx(flavour, ports, scene.nginx, scene.lua))
            self.workers, ports["http"] = servers.workers(self.nginx), self.nginx.port

        self.groups: dict[Clients, Loadgen] = {}
        for clients in scene.clients:
            spec = {key: value for key, value in asdict(clients).items() if key not in ("name", "think", "heavy")}
            key = servers.KEYS.get(spec.pop("listener"))
            spec |= {"port": ports[clients.listener], "certificate": key and str(servers.certificate(key))}
            self.groups[clients] = Loadgen(stack, heavy if clients.heavy else LOAD_CORE, "clients", json.dumps(spec))

    def start(self, plans: Mapping[Clients, Plan]) -> None:
        for clients, plan in plans.items():
            self.groups[clients].write(json.dumps(asdict(plan)))

    def reports(self, groups: Sequence[Clients], stop: bool = False) -> dict[Clients, Report]:
        """Waits for these groups' windows to end, or with `stop` ends them."""
        for clients in groups if stop else []:
            self.groups[clients].write()
        found = {clients: Report(**self.groups[clients].read()) for clients in groups}
        if not all(map(is_running, self.workers)):
            raise RuntimeError(f"a worker died in {self.scene.name!r}:\n{self.nginx.log[-2000:]}")
        return found

    def cpu_seconds(self) -> float:
        """The workers' own CPU clocks, which unlike the figures in /proc are exact while they run."""
        return sum(time.clock_gettime(~pid << 3 | 2) for pid in self.workers)

    def connects(self) -> int:
        self.backend.write()
        return int(self.backend.read())

    @contextlib.contextmanager
    def ticking(self) -> Iterator[list[tuple[float, float]]]:
        """Runs a 20 ms timer. Afterwards the list has each tick's interval and lateness, in milliseconds."""
        ticks: list[tuple[float, float]] = []
        with self.nginx.send("/probe/tick?ms=20") as control:
            receive(control)
            yield ticks
            # Only this connection is sure to reach the same worker. A lone one may have closed it to make room.
            with self.nginx.send("/probe/ticks", control if len(self.workers) > 1 else None) as connection:
                lines = receive(connection)[1].splitlines()
        ticks += ((int(interval) / 1000, int(late) / 1000) for interval, late in map(str.split, lines))
