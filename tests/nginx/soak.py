"""Mixed load through all that a front door suffers, on stock and then in each form. `make soak` calls this."""

import argparse
import contextlib
import itertools
import math
import os
import re
import select
import signal
import socket
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from harness import (
    FORMS,
    LUA_MODULES,
    Nginx,
    binary,
    descriptors,
    free_port,
    is_running,
    probe,
    receive,
    state,
    wait_for,
)
from peers import Http2

WORKERS = 3
# Requests fail in these on any nginx. Afterwards the server must be whole again.
VIOLENT = {"kill", "exhaust"}
LISTENING: dict[str, dict[str, Any]] = {
    "shared": {},
    "accept_mutex": {"events": "accept_mutex on; accept_mutex_delay 20ms;"},
    "reuseport": {"listen": "reuseport"},
}
MEMORY_SLACK_KIB = 1024
DATA, GOAWAY, END_STREAM = 0, 7, 1

LUA = """
    local id = ngx.var.arg_id
    local function record()
        local file = io.open(ngx.config.prefix() .. "fired", "a")
        file:write(id .. "\\n")
        file:close()
    end
    -- A worker that is exiting takes no timer with a delay.
    assert(ngx.timer.at(id % 40 / 1000, record) or ngx.timer.at(0, record))
    ngx.sleep(id % 7 / 1000 + 0.001)
    ngx.say("ok")
"""


def anonymous_kib(pid: int) -> int:
    return int(re.findall(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


class Soak:
    def __init__(self, flavour: str, listening: str, origin: Nginx) -> None:
        self.flavour, self.listening, self.h2_port = flavour, listening, free_port()
        # The kernel resets what waits on a reuseport socket when nginx closes it.
        self.violent = VIOLENT | ({"resize"} if listening == "reuseport" else set())
        listen = LISTENING[listening].get("listen", "")
        self.server = Nginx(
            flavour,
            probe=probe("stock"),
            modules=LUA_MODULES,
            daemon="on",
            workers=WORKERS,
            level="notice",
            status=False,
            **LISTENING[listening],
            http=f"""upstream origin {{ server 127.0.0.1:{origin.port}; keepalive 8; }}
                server {{ listen 127.0.0.1:{self.h2_port} http2 {listen}; location / {{ probe; }} }}""",
            server=f"""location /lua {{ content_by_lua_block {{ {LUA} }} }}
                location /proxy/ {{ proxy_pass http://origin/; proxy_http_version 1.1; proxy_set_header Connection ""; }}""",
        )
        self.server.binary = self.server.directory / "nginx"
        self.server.binary.symlink_to(binary(flavour))
        (self.server.directory / "fired").touch()
        (self.server.directory / "fired").chmod(0o666)
        self.ids = itertools.count()
        self.served: Counter[str] = Counter()
        self.failed: Counter[str] = Counter()
        self.timers_owed: list[str] = []
        self.stranded = 0
        self.growth: dict[str, int] = {}
        self.lock = threading.Lock()

    @contextlib.contextmanager
    def load(self, phase: str) -> Iterator[None]:
        done = threading.Event()
        paths = ["/ok", "/probe/sleep?ms=3", "/proxy/probe/sleep?ms=2", "/lua", "http2"]
        # A failure can hide on a connection that is reused, so most are not.
        clients = list(itertools.product(paths, [1, 1, 20]))
        with ThreadPoolExecutor(len(clients)) as pool:
            futures = [pool.submit(self.client, phase, path, requests, done) for path, requests in clients]
            try:
                yield
            finally:
                done.set()
        for future in futures:
            future.result()

    def client(self, phase: str, path: str, requests: int, done: threading.Event) -> None:
        while not done.is_set():
            try:
                outcomes = self.http2_session() if path == "http2" else self.http1_session(phase, path, requests)
            except TimeoutError:
                outcomes, phase = [False], "hung"
            except OSError:
                outcomes = [False]
            with self.lock:
                self.served[phase] += outcomes.count(True)
                self.failed[phase] += outcomes.count(False)

    def http1_session(self, phase: str, path: str, requests: int) -> list[bool]:
        outcomes: list[bool] = []
        with self.server.connect() as connection:
            for request in itertools.islice(self.ids, requests):
                try:
                    status = receive(self.server.send(f"{path}{'&' if '?' in path else '?'}id={request}", connection))[
                        0
                    ]
                except ConnectionError:
                    status = 0
                # HTTP lets a server close an idle connection at any moment.
                if status == 0 and outcomes:
                    break
                outcomes.append(status == 200)
                if status != 200:
                    break
                if path == "/lua" and phase not in self.violent:
                    self.timers_owed.append(str(request))
        return outcomes

    def http2_session(self) -> list[bool]:
        """Reads frames itself, because the h2 library takes a graceful GOAWAY for the end."""
        client = Http2(self.h2_port)
        with client.socket, client.socket.makefile("rb") as frames:
            client.request("/sleep?ms=4")
            while len(header := frames.read(9)) == 9:
                payload, kind, flags = frames.read(int.from_bytes(header[:3])), header[3], header[4]
                if kind == DATA and flags & END_STREAM:
                    return [payload.startswith(b"timeout")]
                # The server says that it took no stream, so there was no request to fail.
                if kind == GOAWAY and payload[:4] == bytes(4):
                    return []
        return [False]

    def steady(self, seconds: float) -> None:
        time.sleep(seconds / 2)
        before = {pid: anonymous_kib(pid) for pid in self.server.workers()}
        time.sleep(seconds / 2)
        self.growth["a worker, in steady running"] = max(anonymous_kib(pid) - size for pid, size in before.items())

    def reloads(self, count: int) -> None:
        for number in range(count):
            if number == count // 10:
                before = anonymous_kib(self.server.master)
            self.server.reload()
        self.growth["the master, over the reloads"] = anonymous_kib(self.server.master) - before

    def upgrade(self) -> None:
        """To another of the same, then to stock, and back."""
        load = "first" if self.flavour == "module" else None
        self.server.upgrade(binary(self.flavour))
        self.server.upgrade(binary("stock"), load=None)
        self.server.upgrade(binary(self.flavour), load=load)

    def unload(self) -> None:
        """Takes the module's line out and puts it back. For the other flavours these are plain reloads."""
        self.server.reload(load=None)
        self.server.reload(load="first" if self.flavour == "module" else None)

    def resize(self) -> None:
        for workers in (WORKERS + 2, 1, WORKERS):
            self.server.reload(workers=workers)
            time.sleep(0.1)

    def quit_each(self) -> None:
        for pid in self.settled_workers():
            os.kill(pid, signal.SIGQUIT)
            wait_for(lambda: not is_running(pid), "the worker to exit")

    def reopen(self) -> None:
        os.kill(self.server.master, signal.SIGUSR1)
        time.sleep(0.2)

    def stop_and_continue(self) -> None:
        for pid in self.settled_workers():
            os.kill(pid, signal.SIGSTOP)
            try:
                wait_for(lambda: state(pid) == "T", "the worker to stop")
                time.sleep(0.2)
                # Stock strands them under reuseport, and a worker that holds the mutex strands them on any nginx.
                if self.flavour != "stock" and self.listening != "accept_mutex":
                    self.stranded += not all(self.is_answered_at_once() for _ in range(10))
            finally:
                os.kill(pid, signal.SIGCONT)

    def is_answered_at_once(self) -> bool:
        with self.server.send("/ok") as connection:
            return bool(select.select([connection], [], [], 2)[0])

    def kill(self) -> None:
        self.kill_all()
        time.sleep(0.3)

    def kill_all(self) -> None:
        victims = self.settled_workers()
        for pid in victims:
            os.kill(pid, signal.SIGKILL)
        wait_for(lambda: set(victims).isdisjoint(self.server.workers()), "the workers to be reaped")

    def exhaust(self) -> None:
        for limits in ({"connections": 64}, {"connections": 1000, "descriptors": 64}):
            self.server.reload(**limits)
            with contextlib.ExitStack() as stack:
                for _ in range(300):
                    stack.enter_context(socket.create_connection(("127.0.0.1", self.server.port)))
                time.sleep(0.5)
        # On any nginx, a worker with no descriptor for a new sibling's channel never hears "quit".
        self.server.get("/ok")
        wait_for(lambda: max(map(descriptors, self.settled_workers())) < 48, "descriptors to spare")
        self.server.reload(descriptors=None)

    def settled_workers(self) -> list[int]:
        return wait_for(lambda: pids if len(pids := self.server.workers()) == WORKERS else None, "the workers")

    def fired(self) -> Counter[str]:
        """How often each Lua timer has fired, once the last have had their time."""

        def read() -> Counter[str]:
            return Counter((self.server.directory / "fired").read_text().split())

        time.sleep(0.2)
        with contextlib.suppress(TimeoutError):
            wait_for(lambda: read().keys() >= set(self.timers_owed), seconds=3)
        return read()

    def run(self, seconds: float, reloads: int) -> list[str]:
        """Returns the faults that need no comparison."""
        troubles: dict[str, Callable[[], None]] = {
            "upgrade": self.upgrade,
            "unload": self.unload,
            "resize": self.resize,
            "quit": self.quit_each,
            "reopen": self.reopen,
            "stop": self.stop_and_continue,
            "kill": self.kill,
            "exhaust": self.exhaust,
        }
        with self.server:
            with self.load("steady"):
                self.steady(seconds / 2)
            with self.load("reload"):
                self.reloads(reloads)
            end = time.monotonic() + seconds / 2
            for name, trouble in itertools.cycle(troubles.items()):
                with self.load(name):
                    trouble()
                # Meanwhile one idle worker falls asleep with the accept mutex.
                self.fired()
                if name == "kill":
                    self.kill_all()
                self.settled_workers()
                if name == "exhaust" and time.monotonic() > end:
                    break
            with self.load("recovered"):
                time.sleep(1)
            fired, log = self.fired(), self.server.log

        print(f"{self.flavour}, {self.listening}: served {dict(self.served)}\n  failed {dict(+self.failed)}")
        print(f"  {len(fired)} Lua timers fired; memory grew by {self.growth} KiB", flush=True)
        faults = {
            "requests hung": self.failed["hung"],
            "stopped workers kept new connections waiting": self.stranded,
            "requests failed after the troubles": self.failed["recovered"],
            "timers were lost": sum(request not in fired for request in self.timers_owed),
            "timers fired twice": sum(count > 1 for count in fired.values()) + log.count("finished twice"),
            "workers crashed": len(re.findall(r"exited on signal (?!9)", log)),
            "mistakes were logged": len(re.findall(r"\[(error|alert)\].* evcore: (?!worker|reports)", log)),
        }
        return [f"{count} {what}" for what, count in faults.items() if count]

    def worse_than(self, stock: "Soak") -> Iterator[str]:
        for phase, count in (+self.failed).items():
            if phase not in self.violent and not stock.failed[phase]:
                yield f"{count} requests failed during {phase}, and none on stock"
        for what, size in self.growth.items():
            if size > max(stock.growth[what], 0) + MEMORY_SLACK_KIB:
                yield f"{what} grew by {size} KiB, and by {stock.growth[what]} on stock"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, required=True, help="for each flavour, beside the reloads")
    parser.add_argument("--reloads", type=int, required=True, help="for each flavour")
    arguments = parser.parse_args()
    if arguments.reloads < 1 or arguments.seconds <= 0:
        parser.error("the length and the reloads must be positive")

    share = arguments.seconds / len(LISTENING), math.ceil(arguments.reloads / len(LISTENING))
    faults = []
    with Nginx("stock", level="error") as origin:
        for listening in LISTENING:
            stock = Soak("stock", listening, origin)
            for fault in stock.run(*share):
                print(f"on stock: {fault}")
            for form in FORMS:
                soak = Soak(form, listening, origin)
                faults += [f"{form}, {listening}: {fault}" for fault in (*soak.run(*share), *soak.worse_than(stock))]
    if faults:
        sys.exit("\n".join(faults))
    print("soak passed")


if __name__ == "__main__":
    main()
