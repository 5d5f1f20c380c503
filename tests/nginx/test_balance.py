"""Connections spread over the workers, and go around one that cannot take them."""

import contextlib
import json
import os
import re
import select
import signal
import socket
import struct
import time
from collections import Counter

import pytest

from harness import (
    ORDER,
    PATIENCE,
    Nginx,
    answerer,
    binary,
    descriptors,
    free_port,
    is_running,
    receive,
    state,
    stopped,
    wait_for,
    wakeups,
)
from peers import repeating, udp_socket

LISTENERS = pytest.mark.parametrize("listen", ["", "reuseport"], ids=["shared", "reuseport"])


@pytest.fixture
def start(nginx):
    def start(workers=4, **pieces):
        server = nginx(workers=workers, **pieces)
        server.ready_workers()
        return server

    return start


@pytest.fixture
def calm(start, clock):
    """A server whose clock stands still, so that no worker looks stuck or saturated for want of a CPU."""

    def calm(workers=4, then=(), **pieces):
        server = start(workers, wrapper=clock.wrapper, **pieces)
        for count in then:
            server.reload(workers=count)
            server.ready_workers()
        # A worker that found itself alone at the start goes by that for so long.
        clock.jump(3)
        return server

    return calm


def lasting(server, count):
    """Connections that are opened 3 ms apart and kept, by the worker that holds them."""
    held = {pid: [] for pid in server.workers()}
    for _ in range(count):
        connection = server.send("/ok")
        held[answerer(connection)].append(connection)
        time.sleep(0.003)
    return held


def busiest(held):
    return max(map(len, held.values()))


def test_24_lasting_connections_spread_over_four_workers(calm):
    assert busiest(lasting(calm(), 24)) <= 8


def test_800_connections_at_once_spread_evenly(calm):
    server = calm(events="multi_accept on;")
    connections = [server.send("/ok") for _ in range(800)]
    assert max(Counter(map(answerer, connections)).values()) <= 200 * 1.1 + 2


def test_eight_connections_use_both_of_two_workers(calm):
    assert busiest(lasting(calm(2), 8)) <= 5


def test_64_workers(calm):
    assert busiest(lasting(calm(64, connections=256), 128)) <= 4


@pytest.mark.parametrize(
    "pieces",
    [
        {"listen": "deferred"},
        {"events": "multi_accept on;"},
        pytest.param({"events": "use poll;"}, marks=pytest.mark.needs("--with-poll_module")),
        pytest.param({"events": "use select;"}, marks=pytest.mark.needs("--with-select_module")),
    ],
    ids=lambda pieces: "".join(pieces.values()),
)
def test_they_spread_under_any_way_of_accepting(calm, pieces):
    assert busiest(lasting(calm(**pieces), 24)) <= 8


def test_they_spread_under_the_accept_mutex(start):
    """Its holder is the only one who listens, so time must pass for it to come back from a pause."""
    assert busiest(lasting(start(events="accept_mutex on;"), 24)) <= 8


@pytest.mark.parametrize("kinds", ["unix", "stream", "mail", "http unix stream mail"])
def test_they_spread_from_any_listener(calm, tmp_path, kinds):
    ports, path = {name: free_port() for name in ("stream", "mail")}, tmp_path / "s"
    server = calm(
        server=f"listen unix:{path};",
        # With no certificate to offer and no hello to read, it keeps the connection and opens no other.
        stream=f"server {{ listen 127.0.0.1:{ports['stream']}; ssl_preread on; proxy_pass 127.0.0.1:{free_port()}; }}",
        mail=f"server {{ listen 127.0.0.1:{ports['mail']}; protocol pop3; auth_http 127.0.0.1:{free_port()}; }}",
    )
    workers, connections = server.ready_workers(), []

    def sockets():
        return Counter({pid: descriptors(pid) for pid in workers})

    # Each worker is still to be sent its younger siblings' channels when it first sleeps.
    wait_for(lambda: len(set(sockets().values())) == 1, "the workers to be alike")
    before = sockets()
    for kind in kinds.split() * (24 // len(kinds.split())):
        if kind == "unix":
            connections.append(socket.socket(socket.AF_UNIX))
            connections[-1].connect(str(path))
        else:
            connections.append(server.connect(ports.get(kind)))
        wait_for(lambda: (sockets() - before).total() == len(connections), "the connection to be accepted")
    assert max((sockets() - before).values()) <= 8


def stuck(server, how, pid, connection):
    return stopped(pid) if how == "stopped" else server.held(connection)


def one_connection_each(server):
    workers, held = server.ready_workers(), {}

    def reaches_all():
        connection = server.send("/ok")
        held.setdefault(answerer(connection), connection)
        return len(held) == len(workers)

    wait_for(reaches_all, "a connection to every worker")
    return held


@pytest.mark.parametrize("how", ["stopped", "in a handler"])
@pytest.mark.parametrize("workers", [2, 4])
def test_under_reuseport_no_connection_waits_for_a_stuck_worker(start, how, workers):
    server = start(workers, listen="reuseport")
    for pid, connection in one_connection_each(server).items():
        with stuck(server, how, pid, connection):
            assert pid not in [answerer(server.send("/ok")) for _ in range(40)]


def test_under_reuseport_connections_that_came_just_before_the_worker_stuck_are_taken_too(start):
    server = start(2, listen="reuseport")
    pid, connection = one_connection_each(server).popitem()
    with stopped(*server.workers()):
        server.send("/ok?stop=1", connection)
        waiting = [server.send("/ok") for _ in range(40)]
        # Alone, or its neighbour might ask it to accept one before it stops.
        os.kill(pid, signal.SIGCONT)
        wait_for(lambda: state(pid) == "T", "the worker to stop itself")
        (neighbour,) = set(server.workers()) - {pid}
        os.kill(neighbour, signal.SIGCONT)
        assert [answerer(client) for client in waiting] == [neighbour] * 40


def strands_connections(server):
    with stopped(server.ready_workers()[0]):
        connections = [server.send("/ok") for _ in range(30)]
        time.sleep(0.3)
        stranded = len(select.select(connections, [], [], 0)[0]) < 30
    assert [receive(connection)[0] for connection in connections] == [200] * 30
    return stranded


@pytest.mark.parametrize("off", ["evcore_balance off;", "evcore_scheduling stock;"])
def test_it_is_turned_off_and_on_by_a_reload(start, off):
    server = start(2, listen="reuseport")
    server.reload(events=off)
    assert strands_connections(server)
    server.reload(events="evcore_balance on;")
    with stopped(server.ready_workers()[0]):
        assert all(server.get("/ok") for _ in range(30))


@LISTENERS
def test_new_connections_avoid_a_worker_that_a_few_connections_saturate(start, listen):
    server = start(listen=listen, access_log=ORDER)
    # The others hold as many connections, but idle ones.
    pid, heavy = max(lasting(server, 16).items(), key=lambda item: len(item[1]))
    # They are pipelined, so the load goes on whatever becomes of this process.
    for client in heavy * 900:
        server.send("/ok?nap=5000", client)
    wait_for(lambda: len(server.served()) > 100, "the load to last")
    assert len(lasting(server, 60)[pid]) <= 60 * 0.05


def emptied(server):
    """Makes one worker the emptiest by far, and so the one to be chosen. Gives its only connection too."""
    held = lasting(server, 30)
    pid = max(held, key=lambda pid: len(held[pid]))
    before = descriptors(pid)
    connection, *others = held.pop(pid)
    for other in others:
        other.close()
    wait_for(lambda: descriptors(pid) == before - len(others), "the worker to close them")
    server.others = held
    return pid, connection


@pytest.mark.parametrize("events", ["", "multi_accept on;"])
@pytest.mark.parametrize(
    "trouble", ["killed", "stopped", "in a handler", "shutting down", "descriptors", "connections"]
)
def test_nothing_waits_for_an_emptiest_worker_that_cannot_accept(start, trouble, events):
    server = start(3, events=events, expect="signal 9|Too many open files")
    pid, connection = emptied(server)
    with contextlib.ExitStack() as stack:
        if trouble == "killed":
            # Or it would start another at once.
            stack.enter_context(stopped(server.master))
            os.kill(pid, signal.SIGKILL)
            wait_for(lambda: not is_running(pid), "the worker to die")
        elif trouble == "shutting down":
            receive(server.send("/probe/arm?n=1&ms=3600000", connection))
            os.kill(pid, signal.SIGQUIT)
            server.logged("gracefully shutting down")
        elif trouble == "descriptors":
            receive(server.send("/probe/no_descriptors", connection))
        elif trouble == "connections":
            server.expect = "left in connection|aborting"
            server.send("/probe/no_connections", connection)
            server.logged("probe: full")
        else:
            stack.enter_context(stuck(server, trouble, pid, connection))
        assert lasting(server, 30)[pid] == []


@LISTENERS
def test_a_full_worker_drops_nothing_while_another_is_only_stopped(start, listen):
    server = start(2, listen=listen, expect="left in connection|aborting")
    (_, filling), (other, _kept) = one_connection_each(server).items()
    server.send("/probe/no_connections", filling)
    server.logged("probe: full")
    with stopped(other):
        waiting = [server.send("/ok") for _ in range(20)]
        time.sleep(0.1)
    assert [answerer(connection) for connection in waiting] == [other] * 20


def request_from(server, port):
    """Under reuseport, the client's port decides whose socket gets the connection."""
    connection = socket.socket()
    connection.settimeout(PATIENCE)
    # A reset frees the port at once.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.bind(("127.0.0.1", port))
    connection.connect(("127.0.0.1", server.port))
    return server.send("/ok", connection)


@pytest.fixture
def steered(calm):
    """A server with two workers, and 30 ports whose connections the kernel gives to the same one."""
    server, ports = calm(2, listen="reuseport", events="evcore_balance off;"), {}
    while not any(len(found) == 30 for found in ports.values()):
        with request_from(server, port := free_port()) as connection:
            ports.setdefault(answerer(connection), []).append(port)
    server.reload(events="")
    return server, max(ports.values(), key=len)


def test_under_reuseport_a_worker_that_keeps_up_keeps_its_own_connections(steered):
    server, ports = steered
    connections, workers = [], set()
    for port in ports:
        server.ready_workers()
        connections.append(request_from(server, port))
        workers.add(answerer(connections[-1]))
    assert len(workers) == 1


def test_under_reuseport_a_neighbour_that_is_full_takes_no_connection_only_to_drop_it(steered):
    server, ports = steered
    server.expect = "left in connection|aborting"
    held = one_connection_each(server)
    with request_from(server, ports.pop()) as connection:
        own = held.pop(answerer(connection))
    server.send("/probe/no_connections", *held.values())
    server.logged("probe: full")
    with server.held(own):
        waiting = [request_from(server, port) for port in ports]
        time.sleep(0.1)
    assert [receive(connection)[0] for connection in waiting] == [200] * len(ports)


def test_datagrams_are_never_moved(start):
    port = free_port()
    start(2, stream=f"server {{ listen 127.0.0.1:{port} udp reuseport; return $pid; }}")
    clients = [udp_socket() for _ in range(30)]

    def send():
        for client in clients:
            client.sendto(b"x", ("127.0.0.1", port))

    send()
    owners = [int(client.recv(16)) for client in clients]
    with stopped(owners[0]):
        send()
        time.sleep(0.1)
    assert [int(client.recv(16)) for client in clients] == owners


def test_a_reload_that_changes_the_number_of_workers_drops_nothing(start):
    server = start()
    with repeating(*[lambda: server.get("/probe/sleep?ms=2")] * 3):
        for workers in (2, 6, 1, 4):
            server.reload(workers=workers)
    assert len(server.ready_workers()) == 4


def test_connections_still_spread_after_the_number_of_workers_has_changed(calm):
    assert busiest(lasting(calm(then=(2, 6, 1, 4)), 24)) <= 8


@pytest.mark.parametrize("workers", [2, 5])
def test_under_reuseport_every_worker_has_a_neighbour_after_their_number_changes(start, workers):
    server = start(3, listen="reuseport")
    server.reload(workers=workers)
    for pid in server.ready_workers():
        with stopped(pid):
            assert all(server.get("/ok") for _ in range(30))


@LISTENERS
def test_a_binary_upgrade_drops_nothing_and_still_goes_around_a_stuck_worker(form, listen):
    server = Nginx(form, workers=3, listen=listen, daemon="on", wrapper=[], main="env ASAN_OPTIONS;")
    server.binary = server.directory / "nginx"
    server.binary.symlink_to(binary(form))
    with server:
        with repeating(*[lambda: server.get("/probe/sleep?ms=2")] * 3):
            server.upgrade(binary(form))
        with stopped(server.ready_workers()[0]):
            assert all(server.get("/ok") for _ in range(30))


@LISTENERS
def test_an_idle_server_stays_asleep(start, listen):
    server = start(listen=listen)
    held = lasting(server, 24)

    def sleeps_for_a_second():
        before = list(map(wakeups, held))
        time.sleep(1)
        return list(map(wakeups, held)) == before

    assert wait_for(sleeps_for_a_second, "a second with no wake-up", 5)


def test_the_status_page_has_each_workers_connections_and_accepts(start):
    server = start()
    held = lasting(server, 24)
    asking = max(held.values(), key=len)[0]

    def figures():
        slots = json.loads(receive(server.send("/json", asking))[1])["slots"]
        return sorted(slot["active"]["connections"] for slot in slots), sum(slot["accepts"] for slot in slots)

    # The listener and the master's channel take a connection each. The harness made one request.
    expected = sorted(len(clients) + 2 for clients in held.values()), 24 + 1
    with contextlib.suppress(TimeoutError):
        wait_for(lambda: figures() == expected, seconds=3)
    assert figures() == expected


def test_the_status_page_has_the_length_of_a_listeners_queue(start):
    server = start(2, listen="reuseport", events="evcore_balance off;", http="keepalive_requests 100000;")
    (_, asking), (other, _) = one_connection_each(server).items()

    def queued():
        page = receive(server.send("/metrics", asking))[1]
        return sum(map(int, re.findall(rf"(?m)^nginx_evcore_listener_queue{{.*:{server.port}\b.*}} (\d+)$", page)))

    with stopped(other):
        connections = [server.send("/ok") for _ in range(30)]
        wait_for(
            lambda: 0 < queued() == 30 - len(select.select(connections, [], [], 0)[0]), "the stranded ones to show"
        )
    wait_for(lambda: queued() == 0, "the queue to empty")
