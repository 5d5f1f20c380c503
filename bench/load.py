"""Servers and load generators for the benchmarks of a running nginx. All of it is on loopback."""

import contextlib
import functools
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness import Nginx, descriptors, scratch
from results import LOAD_CORE, WORKER_CORE

FLAVOURS = {"stock": "stock", "patched": "evcore"}
# No generator outlives this, whatever becomes of the benchmark.
LONGEST = 60
FOR_EVER = "keepalive_requests 1000000000;"


def worker(flavour: str, *, http: str = "", **pieces: Any) -> Nginx:
    return Nginx(flavour, wrapper=WORKER_CORE, connections=18_000, level="error", http=FOR_EVER + http, **pieces)


def origin(**pieces: Any) -> Nginx:
    """A stock nginx on the load's core, to be proxied to."""
    return Nginx(
        "stock", wrapper=LOAD_CORE, connections=18_000, level="error", http=f"{FOR_EVER} sendfile on;", **pieces
    )


def proxy_to(port: int) -> dict[str, str]:
    return {
        "http": f"upstream origin {{ server 127.0.0.1:{port}; keepalive 4000; {FOR_EVER} }}",
        "server": 'location /proxy/ { proxy_pass http://origin/; proxy_http_version 1.1; proxy_set_header Connection ""; }',
    }


@functools.cache
def files() -> Path:
    """A directory with a sparse `huge`, and a `text` that takes gzip a few milliseconds."""
    directory = Path(scratch().name, "files")
    directory.mkdir()
    with open(directory / "huge", "wb") as huge:
        huge.truncate(1 << 40)
    (directory / "text").write_text("".join(f"{n * n * 2654435761 % 10**9} " for n in range(6000)))
    return directory


class Generator:
    """A process on the load's core, which prints its figures when it is interrupted."""

    def __init__(self, *command: str | int) -> None:
        words = ["timeout", "-s", "INT", str(LONGEST), *LOAD_CORE, *map(str, command)]
        self.process = subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        self.output = ""

    def __enter__(self) -> "Generator":
        return self

    def __exit__(self, *_: object) -> None:
        ended_early = self.process.poll() is not None
        self.process.send_signal(signal.SIGINT)
        self.output = self.process.communicate()[0]
        if ended_early:
            raise RuntimeError(f"{self.process.args!r} ended early:\n{self.output[-2000:]}")

    def latency(self, percent: int) -> float:
        """wrk's, in milliseconds."""
        figure, unit = re.findall(rf"^ +{percent}% +([\d.]+)(\w+)", self.output, re.M)[0]
        return float(figure) * {"us": 0.001, "ms": 1, "s": 1000}[unit]

    def rate(self) -> float:
        return float(re.findall(r"Requests/sec: +([\d.]+)", self.output)[0])


def wrk(port: int, path: str, connections: int, *options: str, scheme: str = "http") -> Generator:
    url = f"{scheme}://127.0.0.1:{port}{path}"
    return Generator("wrk", "-t1", f"-c{connections}", f"-d{LONGEST}s", "--timeout", "30s", "--latency", *options, url)


def udp_flood(port: int) -> Generator:
    return Generator(sys.executable, __file__, port)


def accepted(server: Nginx, count: int) -> None:
    """Waits until the worker holds this many connections; one that is saturated accepts slowly."""
    pid, end = server.workers()[0], time.monotonic() + 10
    while descriptors(pid) < count and time.monotonic() < end:
        time.sleep(0.05)


@contextlib.contextmanager
def control(server: Nginx) -> Iterator[socket.socket]:
    """A connection that is open before the load begins."""
    with server.send("/ok") as connection:
        connection.recv(4096)
        yield connection


if __name__ == "__main__":
    with socket.socket(type=socket.SOCK_DGRAM) as udp, contextlib.suppress(KeyboardInterrupt):
        # Segmentation offload sends 64 datagrams a call, which no worker can keep up with.
        udp.setsockopt(socket.SOL_UDP, 103, 32)
        for _ in range(50_000_000):
            udp.sendto(bytes(32 * 64), ("127.0.0.1", int(sys.argv[1])))
