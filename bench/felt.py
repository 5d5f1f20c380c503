"""What users feel, in a saturated worker with TLS handshakes and gzip mixed into its load."""

import contextlib
import functools
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import load
from harness import Nginx, free_port, receive, tls, tls_client
from results import LOAD_CORE, Case, Row, percentile

SECONDS = 3
CONNECTIONS = 500
# Each ordinary request stands for this much work by a module, so that the worker is the limit.
WORK = "spin=100"
RATE = 200_000
TRICKLES = 10
TABLE = "Under a mixed load"


def heavy_requests(server: Nginx, secure: int) -> None:
    """Ten TLS handshakes and ten gzipped replies a second, however fast they are answered."""

    def request(number: int) -> None:
        connection = tls_client(server.connect(secure)) if number % 2 else server.connect()
        with connection:
            connection.sendall(b"GET /text HTTP/1.1\r\nHost: localhost\r\nAccept-Encoding: gzip\r\n\r\n")
            receive(connection)

    with ThreadPoolExecutor(20) as pool:
        futures = []
        for number in range(20 * SECONDS):
            futures.append(pool.submit(request, number))
            time.sleep(0.05)
    for future in futures:
        future.result()


def sleeps(server: Nginx, connection: socket.socket) -> float:
    """The p99 of 5 ms sleeps, as the worker timed them."""
    end, lengths = time.monotonic() + SECONDS, []
    while time.monotonic() < end:
        lengths.append(int(receive(server.send("/probe/sleep?ms=5", connection))[1].split()[1]) / 1000)
    return percentile(lengths, 0.99)


def limited_rate(server: Nginx, connection: socket.socket) -> float:
    """What came through limit_rate, as a percentage of the limit, after its first second's burst."""
    server.send("/huge", connection)
    start = time.monotonic()
    arrivals = [(start, 0)]
    while arrivals[-1][0] < start + SECONDS:
        size = len(connection.recv(1 << 20))
        arrivals.append((time.monotonic(), size))
    steady = [arrival for arrival in arrivals if arrival[0] > start + 0.5]
    return 100 * sum(size for _, size in steady[1:]) / (steady[-1][0] - steady[0][0]) / RATE


def request_delays(server: Nginx, connections: list[socket.socket]) -> float:
    """The p99 error of limit_req's delays: a burst should leave the worker 20 ms apart."""
    for connection in connections:
        server.send("/paced", connection)
    times = sorted(float(receive(connection)[1]) for connection in connections)
    errors = [when - 20 * index for index, when in enumerate(times)]
    return percentile(errors, 0.99) - min(errors)


def lost_replies(server: Nginx, connections: list[socket.socket], listener: socket.socket) -> float:
    """Upstreams send a byte every 80 ms, within proxy_read_timeout 200ms: the percentage cut."""
    for connection in connections:
        server.send("/trickle", connection)
    peers: list[socket.socket] = []
    listener.setblocking(False)
    for _ in range(25):
        with contextlib.suppress(BlockingIOError):
            while True:
                peers.append(listener.accept()[0])
                peers[-1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                peers[-1].sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 15\r\n\r\n")
        for peer in peers:
            with contextlib.suppress(OSError):
                peer.sendall(b"x")
        time.sleep(0.08)
    lost = sum(receive(connection)[0] != 200 for connection in connections)
    for peer in peers:
        peer.close()
    return 100 * lost / len(connections)


def http2_latencies(port: int, log: Path) -> tuple[float, float, float]:
    log.unlink(missing_ok=True)
    options = ["-c100", f"-m{CONNECTIONS // 100}", f"-D{SECONDS + 1}", f"--log-file={log}"]
    subprocess.run(
        [*LOAD_CORE, "h2load", *options, f"http://127.0.0.1:{port}/ok?{WORK}"], check=True, capture_output=True
    )
    latencies = [int(line.split()[2]) / 1000 for line in log.read_text().splitlines()]
    return len(latencies) / (SECONDS + 1), percentile(latencies, 0.5), percentile(latencies, 0.99)


def observe(protocol: str, flavour: str, row: Row) -> None:
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(6) as pool:
        enter = stack.enter_context
        listener = enter(socket.create_server(("127.0.0.1", 0)))
        pieces, secure, h2 = load.proxy_to(enter(load.origin()).port), free_port(), free_port()
        server = enter(
            load.worker(
                flavour,
                events="multi_accept on;",
                http=f"""{pieces["http"]} limit_req_zone $server_port zone=z:64k rate=50r/s;
                server {{ listen 127.0.0.1:{secure} ssl; {tls()} ssl_session_tickets off; return 200; }}
                server {{ listen 127.0.0.1:{h2}; http2 on; return 200; }}""",
                server=f"""{pieces["server"].replace("http://origin/", "http://origin/ok?")}
                location /text {{ root {load.files()}; gzip on; gzip_types *; }}
                location /huge {{ root {load.files()}; limit_rate {RATE}; output_buffers 1 8k; }}
                location /paced {{ limit_req zone=z burst=100; probe; rewrite ^ /clock break; }}
                location /trickle {{ proxy_pass http://127.0.0.1:{listener.getsockname()[1]}; proxy_read_timeout 200ms; }}""",
            )
        )
        idle = [enter(load.control(server)) for _ in range(2 + TRICKLES + 50)]

        with contextlib.ExitStack() as ordinary:
            if protocol == "HTTP/2":
                h2load = pool.submit(http2_latencies, h2, server.directory / "h2.log")
            else:
                path = "/proxy/x" if protocol == "proxy" else "/ok"
                wrk = ordinary.enter_context(load.wrk(server.port, f"{path}?{WORK}", CONNECTIONS))
            time.sleep(0.5)
            heavy = pool.submit(heavy_requests, server, secure)
            probes: dict[str, Callable[[], float]] = {
                "5 ms sleep p99, ms": lambda: sleeps(server, idle[0]),
                "limit_rate, % of limit": lambda: limited_rate(server, idle[1]),
                "limit_req p99 error, ms": lambda: request_delays(server, idle[2 + TRICKLES :]),
                "replies lost, %": lambda: lost_replies(server, idle[2 : 2 + TRICKLES], listener),
            }
            for column, future in [(column, pool.submit(probe)) for column, probe in probes.items()]:
                row.add(column, future.result())
            heavy.result()
        figures = h2load.result() if protocol == "HTTP/2" else (wrk.rate(), wrk.latency(50), wrk.latency(99))
        for column, figure in zip(["requests/s", "p50, ms", "p99, ms"], figures):
            row.add(column, figure)


def run(protocol: str, repeats: int) -> list[Row]:
    rows = {flavour: Row(TABLE, f"{protocol}: {name}") for flavour, name in load.FLAVOURS.items()}
    for _ in range(repeats):
        for flavour, row in rows.items():
            observe(protocol, flavour, row)
    return list(rows.values())


def cases() -> Iterator[Case]:
    for protocol in ("keep-alive", "proxy", "HTTP/2"):
        yield Case(f"felt {protocol}", functools.partial(run, protocol))
