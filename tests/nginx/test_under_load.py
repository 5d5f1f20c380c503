"""Timeouts that must still happen, and neither timers nor I/O starving the other."""

import hashlib
import os
import re
import socket
import threading
import time
from pathlib import Path

import pytest

from harness import free_port, receive, wait_for
from peers import seconds_until_closed, udp_flood, udp_socket


@pytest.fixture(params=["idle", "loaded"])
def busy(request, nginx, saturate):
    def start(**pieces):
        # Or the test would time its wait behind the load in the accept queue.
        server = nginx(events="multi_accept on;", **pieces)
        if request.param == "loaded":
            saturate(server, "/ok?nap=200", 300)
        return server

    return start


def fill_send_buffer(sender, receiver):
    """Pushes more through nginx than its socket holds, and only then reads it. Returns the
    seconds from the start of that reading until nginx closes the connection."""
    writer = threading.Thread(target=sender.sendall, args=[bytes(1 << 20)])
    writer.start()
    time.sleep(0.3)
    start, left = time.monotonic(), 1 << 20
    while left:
        data = receiver.recv(1 << 20)
        assert data
        left -= len(data)
        # The mail proxy counts only the client's events as activity, and one that keeps up has none.
        receiver.sendall(b".")
    writer.join()
    seconds_until_closed(receiver)
    return time.monotonic() - start


def test_a_silent_upstream_and_an_unfinished_header_are_cut(busy, upstream):
    server = busy(
        http="client_header_timeout 1s;",
        server=f"location /p {{ proxy_pass http://127.0.0.1:{upstream.port}; proxy_read_timeout 1s; }}",
    )
    start = time.monotonic()
    silent, unfinished = server.send("/p"), server.connect()
    unfinished.sendall(b"GET / HTTP/1.1\r\n")
    seconds_until_closed(unfinished)
    assert 0.99 <= time.monotonic() - start < 5
    assert receive(silent)[0] == 504 and time.monotonic() - start < 5


def test_a_client_that_never_reads_is_cut(busy):
    server = busy(server="send_timeout 1s;")
    with open(server.directory / "big", "wb") as file:
        file.truncate(1 << 30)
    start = time.monotonic()
    with server.send("/big"):
        server.logged("client timed out.*sending response")
    assert 0.99 <= time.monotonic() - start < 8


def test_an_idle_stream_session_that_once_filled_its_send_buffer_is_cut(busy, upstream):
    port = free_port()
    server = busy(
        stream=f"server {{ listen 127.0.0.1:{port} sndbuf=16k; proxy_pass 127.0.0.1:{upstream.port}; proxy_timeout 1s; }}"
    )
    client = server.connect(port)
    assert 0.99 <= fill_send_buffer(upstream.accept(request=False), client) < 30


def test_an_idle_mail_session_that_once_filled_its_send_buffer_is_cut(busy, upstream):
    port, auth = free_port(), free_port()
    headers = {"Status": "OK", "Server": "127.0.0.1", "Port": upstream.port}
    verdict = "".join(f"add_header Auth-{name} {value};" for name, value in headers.items())
    server = busy(
        http=f"server {{ listen 127.0.0.1:{auth}; {verdict} return 204; }}",
        mail=f"server {{ listen 127.0.0.1:{port} sndbuf=16k; protocol pop3; auth_http 127.0.0.1:{auth}; proxy_timeout 1s; }}",
    )
    client = server.connect(port)
    for line in (b"USER u\r\n", b"PASS p\r\n"):
        client.recv(512)
        client.sendall(line)
    peer = upstream.accept(request=False)
    for _ in range(2):
        peer.sendall(b"+OK\r\n")
        peer.recv(512)
    peer.sendall(b"+OK\r\n")
    assert client.recv(512) == b"+OK\r\n"
    assert 0.99 <= fill_send_buffer(peer, client) < 30


@pytest.mark.parametrize("kind", [0, 1, 2], ids=["unmarked", "pacing", "timeout"])
def test_requests_are_served_in_the_middle_of_a_mass_expiry(nginx, kind):
    server, count = nginx(http="keepalive_requests 1000000;"), 200_000
    client = server.send(f"/probe/arm?n={count}&ms=100&timer_spin=8&kind={kind}")
    receive(client)
    seen = set()
    wait_for(lambda: seen.add(int(receive(server.send("/probe/count", client))[1])) or count in seen)
    assert len(seen) > 10


def test_a_udp_flood_with_multi_accept_leaves_timers_and_requests_going(nginx):
    port = free_port()
    server = nginx(
        events="multi_accept on;", level="notice", stream=f"server {{ listen 127.0.0.1:{port} udp; return x; }}"
    )
    with udp_flood(port):
        outcomes = [server.get(f"/probe/sleep?ms=20&kind={kind}").split()[0] for kind in (0, 1, 2)]
    assert outcomes == ["timeout"] * 3


def test_an_overloaded_udp_proxy_leaves_connections_for_http(nginx, flavour):
    """If its sessions' timeouts waited for the flood to end, nginx would close idle clients to make room."""
    port, peer = free_port(), udp_socket()
    server = nginx(
        flavour,
        connections=4096,
        descriptors=8192,
        level="warn",
        stream=f"""server {{ listen 127.0.0.1:{port} udp; proxy_pass 127.0.0.1:{peer.getsockname()[1]};
                             proxy_requests 1; proxy_timeout 20ms; }}""",
    )
    (client,) = server.kept()
    with udp_flood(port):
        for _ in range(100):
            time.sleep(0.01)
            assert receive(server.send("/ok", client))[0] == 200
    assert "worker_connections are not enough" not in server.log
    assert dropped_datagrams(port) > 0


def dropped_datagrams(port):
    # The kernel may skip a line while other sockets close.
    line = wait_for(lambda: re.search(rf"(?m)^ *\d+: 0100007F:{port:04X} .*", Path("/proc/net/udp").read_text()))
    return int(line[0].split()[-1])


def test_listeners_that_give_way_lose_nothing(nginx):
    port = free_port()
    server = nginx(events="multi_accept on;", stream=f"server {{ listen 127.0.0.1:{port} udp; return x; }}")
    server.get("/probe/tick?ms=1&kind=1")
    server.block(500)
    clients, udps = [server.send("/ok") for _ in range(500)], [udp_socket() for _ in range(150)]
    for udp in udps:
        udp.sendto(b"x", ("127.0.0.1", port))
    assert [receive(client)[0] for client in clients] == [200] * 500
    assert [udp.recv(16) for udp in udps] == [b"x"] * 150


@pytest.mark.parametrize("method", ["epoll", pytest.param("poll", marks=pytest.mark.needs("--with-poll_module"))])
def test_a_stream_that_gives_way_loses_nothing_in_either_direction(nginx, upstream, method):
    port, data = free_port(), os.urandom(48 << 20)
    stream = f"""server {{ listen 127.0.0.1:{port}; proxy_pass 127.0.0.1:{upstream.port};
                           proxy_buffer_size 2k; proxy_half_close on; }}"""
    server = nginx(events=f"use {method};", stream=stream)
    server.get("/probe/tick?ms=1&kind=1")
    ends, digests = [server.connect(port), upstream.accept(request=False)], []

    def write(end):
        end.sendall(data)
        end.shutdown(socket.SHUT_WR)

    def read(end):
        digests.append(hashlib.file_digest(end.makefile("rb"), "sha256").digest())

    threads = [threading.Thread(target=job, args=[end]) for job in (write, read) for end in ends]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert digests == [hashlib.sha256(data).digest()] * 2
