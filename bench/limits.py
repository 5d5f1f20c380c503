"""Whether sleeps, rate limits and timeouts stay true in a saturated worker."""

import contextlib
import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from harness import Nginx, receive
from load import LONGEST, Clients, Plan, Scene, Stage
from machine import FLAVOURS
from results import Case, Row, percentile
from servers import files

SECONDS = 2
RATE = 200_000
TRICKLES = 10
PACED = 50
TABLE = "Limits and timeouts under load"
LOAD = [
    Clients("requests", "/ok?spin=100", 500),
    Clients("handshakes", connections=5, listener="handshakes", fresh=True, think=0.5),
    Clients("gzip", "/gzip/page", 5, think=0.5),
]


def sleeps(server: Nginx, connection: socket.socket) -> float:
    """The p99 of 5 ms sleeps, as the worker timed them."""
    end, lengths = time.monotonic() + SECONDS, []
    while time.monotonic() < end:
        lengths.append(int(receive(server.send("/probe/sleep?ms=5", connection))[1].split()[1]) / 1000)
    return percentile(lengths, 0.99)


def limited_rate(server: Nginx, connection: socket.socket) -> float:
    """What came through limit_rate, as a percentage of the limit, after its first second's burst."""
    server.send("/20MB", connection)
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


def observe(flavour: str, row: Row) -> None:
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(4) as pool:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        pieces = {
            "events": "multi_accept on;",
            "http": "limit_req_zone $server_port zone=z:64k rate=50r/s;",
            "server": f"""
                location /20MB {{ root {files()}; limit_rate {RATE}; output_buffers 1 8k; }}
                location /paced {{ limit_req zone=z burst=100; probe; rewrite ^ /clock break; }}
                location /trickle {{ proxy_pass http://127.0.0.1:{listener.getsockname()[1]}; proxy_read_timeout 200ms; }}""",
        }
        stage = Stage(stack, flavour, Scene(TABLE, LOAD, pieces))
        server = stage.nginx
        idle = [stack.enter_context(server.send("/ok")) for _ in range(2 + TRICKLES + PACED)]
        for connection in idle:
            receive(connection)

        stage.start({clients: Plan(LONGEST, clients.think) for clients in LOAD})
        time.sleep(0.2)
        probes: dict[str, Callable[[], float]] = {
            "replies cut, %": lambda: lost_replies(server, idle[2 : 2 + TRICKLES], listener),
            "limit_rate, % of limit": lambda: limited_rate(server, idle[1]),
            "limit_req p99 error, ms": lambda: request_delays(server, idle[2 + TRICKLES :]),
            "5 ms sleep p99, ms": lambda: sleeps(server, idle[0]),
        }
        for column, future in [(column, pool.submit(probe)) for column, probe in probes.items()]:
            row.add(column, future.result())
        row.add("answers/s", stage.reports(LOAD, stop=True)[LOAD[0]].rate)


def run(repeats: int) -> list[Row]:
    rows = [Row(TABLE, flavour) for flavour in FLAVOURS]
    for _ in range(repeats):
        for row in rows:
            observe(row.label, row)
    return rows


def cases() -> Iterator[Case]:
    yield Case("limits", run)
