"""A 20 ms timer in a worker that is saturated."""

import contextlib
import functools
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator

import load
from harness import Nginx, free_port, receive, tls
from results import Case, Row, percentile

# The bounds of SRS's histogram, in milliseconds.
BOUNDS = [15, 21, 25, 30, 35, 40, 80, 160]
BUCKETS = [*(f"≤{bound}" for bound in BOUNDS), f">{BOUNDS[-1]}"]
TABLE = "A 20 ms tick under load"
HISTOGRAM = "Intervals of a 20 ms tick, % by milliseconds"
WARM_UP = 1
SECONDS = 2
STORM = "multi_accept on;"

# Gives the server, and a function that starts the load on it.
Scene = Iterator[tuple[Nginx, Callable[[], load.Generator]]]


def keep_alive(flavour: str) -> Scene:
    with load.worker(flavour, events=STORM) as server:
        yield server, lambda: load.wrk(server.port, "/ok?spin=200", 1000)


def proxy(cost: str, flavour: str) -> Scene:
    # The origin has the probe too, so it gets the request without its arguments.
    with load.origin() as origin:
        pieces = load.proxy_to(origin.port)
        location = pieces["server"].replace("http://origin/", "http://origin/ok?")
        with load.worker(flavour, events=STORM, http=pieces["http"], server=location) as server:
            yield server, lambda: load.wrk(server.port, f"/proxy/x?{cost}=200", 1000)


def udp_flood(flavour: str) -> Scene:
    port = free_port()
    with load.worker(flavour, events=STORM, stream=f"server {{ listen 127.0.0.1:{port} udp; return x; }}") as server:
        yield server, lambda: load.udp_flood(port)


def connection_storm(flavour: str) -> Scene:
    # With "deferred" each request is handled inside the accept loop.
    with load.worker(flavour, events=STORM, listen="deferred") as server:
        yield server, lambda: load.wrk(server.port, "/ok?spin=200", 1000, "-H", "Connection: close")


def http3_download(flavour: str) -> Scene:
    port = free_port()
    site = f"server {{ listen 127.0.0.1:{port} quic; {tls()} root {load.files()}; http3_stream_buffer_size 2m; }}"
    windows = [f"--max-{name}=64M" for name in ("data", "stream-data-bidi-local")]
    with load.worker(flavour, http=site) as server:
        yield (
            server,
            lambda: load.Generator("gtlsclient", "-q", *windows, "127.0.0.1", port, f"https://127.0.0.1:{port}/huge"),
        )


def stream_proxy(flavour: str) -> Scene:
    port = free_port()
    with load.origin(server=f"location /huge {{ root {load.files()}; }}") as origin:
        stream = f"server {{ listen 127.0.0.1:{port}; proxy_pass 127.0.0.1:{origin.port}; proxy_buffer_size 4k; }}"
        with load.worker(flavour, stream=stream) as server:
            yield server, lambda: load.Generator("curl", "-s", "-o", "/dev/null", f"http://127.0.0.1:{port}/huge")


REQUESTS: dict[str, Callable[[str], Scene]] = {
    "keep-alive": keep_alive,
    "proxy, dear requests": functools.partial(proxy, "spin"),
    "proxy, dear replies": functools.partial(proxy, "reply_spin"),
}
FLOODS: dict[str, Callable[[str], Scene]] = {
    "UDP flood": udp_flood,
    "connection storm": connection_storm,
    "HTTP/3 download": http3_download,
    "stream proxy": stream_proxy,
}


def observe(scene: Callable[[str], Scene], flavour: str, kind: int, row: Row, histogram: Row) -> None:
    with contextlib.contextmanager(scene)(flavour) as (server, start_load), load.control(server) as control:
        receive(server.send(f"/probe/tick?ms=20&kind={kind}", control))
        start = time.monotonic()
        with start_load() as generator:
            time.sleep(WARM_UP + SECONDS)
            end = time.monotonic() - start
        # A flood can keep stock from answering at all, so ask after it, and cut out its time.
        time.sleep(0.03)
        lines = receive(server.send("/probe/ticks", control))[1].splitlines()

    elapsed, intervals, lateness = 0.0, [], []
    for interval, late in ((int(a) / 1000, int(b) / 1000) for a, b in map(str.split, lines)):
        if elapsed + interval >= 1000 * WARM_UP and elapsed <= 1000 * end:
            intervals.append(interval)
            lateness.append(late)
        elapsed += interval
    row.add("ticks/s", 1000 * len(intervals) / sum(intervals))
    row.add("p99 lateness, ms", percentile(lateness, 0.99))
    row.add("p99 interval, ms", percentile(intervals, 0.99))
    if "Latency Distribution" in generator.output:
        row.add("requests/s", generator.rate())
        row.add("request p99, ms", generator.latency(99))
    histogram.samples.setdefault("intervals", []).extend(intervals)


def case(name: str, scene: Callable[[str], Scene], kinds: dict[str, int]) -> Case:
    def run(repeats: int) -> list[Row]:
        variants = [("stock", "stock", 0), *((label, "patched", kind) for label, kind in kinds.items())]
        rows = [(Row(TABLE, f"{name}: {v[0]}"), Row(HISTOGRAM, f"{name}: {v[0]}")) for v in variants]
        for _ in range(repeats):
            for (_label, flavour, kind), pair in zip(variants, rows):
                observe(scene, flavour, kind, *pair)
        for _row, histogram in rows:
            buckets = [bisect_left(BOUNDS, interval) for interval in histogram.samples.pop("intervals")]
            for index, column in enumerate(BUCKETS):
                histogram.add(column, 100 * buckets.count(index) / len(buckets))
        return [row for pair in rows for row in pair]

    return Case(f"tick {name}", run)


def cases() -> Iterator[Case]:
    yield from (case(name, scene, {"unmarked": 0, "pacing": 1}) for name, scene in REQUESTS.items())
    yield from (case(name, scene, {"pacing": 1}) for name, scene in FLOODS.items())
