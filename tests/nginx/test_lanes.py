"""Light clients beside heavy ones. A wait is counted in the requests that were served during it."""

import json
import socket
import statistics
import subprocess

import pytest

from clock import even_clock
from harness import ORDER, descriptors, free_port, receive, stopped, tls, tls_client, wait_for
from peers import Http2, begin_handshake

CROWD = 100
HEAVY = "/ok?nap=2000"


def wait_of(server, send, finish, path):
    """Counts from just after the sending, so that a delay in this process cannot add to it."""
    send(path)
    before = len(server.served())
    finish()
    order = wait_for(lambda: order if path in (order := server.served()) else None, "the request in the log")
    return max(order.index(path) - before, 0)


class Client:
    def __init__(self, server, kind, ports):
        self.server, self.kind = server, kind
        if kind == "http2":
            self.http2 = Http2(ports["http2"])
        elif kind == "tls":
            self.connection = tls_client(server.connect(ports["tls"]))
        else:
            self.connection = server.connect()

    def send(self, path):
        if self.kind == "http2":
            self.http2.request(path)
        else:
            self.connection = self.server.send(path, None if self.kind == "new" else self.connection)

    def finish(self):
        assert (self.http2.body() if self.kind == "http2" else receive(self.connection)[1].encode()).startswith(b"ok")

    def waits(self, query="", count=5):
        page = "/proxy" if self.kind == "proxied" else "/ok"
        return [wait_of(self.server, self.send, self.finish, f"{page}?n={n}{query}") for n in range(count)]


@pytest.fixture
def start(origin, nginx, h2_listen):
    ports = {"tls": free_port(), "http2": free_port()}

    def start(kind, events=""):
        server = nginx(
            events=f"multi_accept on; {events}",
            access_log=ORDER,
            http=f"""{origin.proxy["http"]}
                server {{ listen 127.0.0.1:{ports["tls"]} ssl; {tls()} return 200 ok; }}
                server {{ listen 127.0.0.1:{ports["http2"]} {h2_listen[0]}; {h2_listen[1]} return 200 ok; }}""",
            server=origin.proxy["server"],
        )
        return server, Client(server, kind, ports)

    return start


def saturate_fully(saturate, server, path, crowd=CROWD):
    """Returns once every connection of the load has shown what it costs."""
    saturate(server, path, crowd)
    wait_for(lambda: len(server.served()) > 3 * crowd, "three rounds of the load")


@pytest.mark.parametrize(
    "kind, load",
    [
        *[(kind, HEAVY) for kind in ("direct", "proxied", "tls", "http2", "new")],
        ("direct", "/proxy?nap=2000"),
        ("direct", "/proxy?reply_nap=2000"),
        ("proxied", "/proxy?reply_nap=2000"),
    ],
)
def test_a_light_client_overtakes(start, saturate, kind, load):
    server, client = start(kind)
    # A client's first requests set its usual cost, however unlucky they are.
    client.waits("&first", 15)
    saturate_fully(saturate, server, load)
    assert statistics.median(client.waits(count=9)) < CROWD / 10


@pytest.mark.parametrize("kind", ["direct", "new"])
def test_under_stock_scheduling_a_light_client_waits_its_turn(start, saturate, kind):
    server, client = start(kind, "evcore_scheduling stock;")
    saturate_fully(saturate, server, HEAVY)
    assert statistics.median(client.waits()) > CROWD / 2


def test_a_light_client_overtakes_lua_requests(lua, saturate):
    server = lua("ngx.print('ok')", access_log=ORDER, events="multi_accept on;")
    client = Client(server, "direct", {})
    client.waits("&first", 15)
    saturate_fully(saturate, server, "/lua?reply_nap=2000")
    assert statistics.median(client.waits(count=9)) < CROWD / 10


def test_a_light_client_overtakes_a_storm_of_handshakes(nginx, flavour):
    port = free_port()
    server = nginx(
        flavour,
        access_log="error.log order",
        http=f"server {{ listen 127.0.0.1:{port} ssl; {tls()} }}",
    )
    (client,) = server.kept()
    # Each handshake leaves a line in the log, since its client says no more after its hello.
    ended = "closed connection in SSL handshake"
    for storm in (1, 2):
        connections = [server.connect(port) for _ in range(CROWD)]
        wait_for(lambda: descriptors(server.workers()[0]) > CROWD, "the worker to accept them")
        with stopped(*server.ready_workers()):
            connections = [begin_handshake(connection) for connection in connections]
            for connection in connections:
                connection.shutdown(socket.SHUT_WR)
            server.send(f"/ok?storm={storm}", client)
        assert receive(client)[0] == 200
        wait_for(lambda: server.log.count(ended) == storm * CROWD, "the storm to pass")
    ahead = server.log.split("/ok?storm=2")[0].count(ended) - CROWD
    assert ahead > CROWD / 2 if flavour == "stock" else ahead < CROWD / 4


def test_a_heavy_client_among_many_light_ones_waits_at_most_twice_its_turn(start, saturate):
    server, client = start("direct")
    saturate_fully(saturate, server, "/ok?nap=200", 300)
    assert max(client.waits("&nap=20000")) <= 2 * 300


def test_no_heavy_client_starves_while_light_ones_keep_the_worker_busy(start, saturate):
    server, client = start("direct")
    saturate_fully(saturate, server, HEAVY, 30)
    saturate(server, "/ok?nap=100", 30)
    before = len(server.served())
    client.waits("&nap=2000")
    # On stock each wait is one round, of 30 heavy requests and 30 light ones.
    meanwhile = server.served()[before:]
    assert meanwhile.count("/ok?nap=100") > 0
    assert meanwhile.count(HEAVY) * 2000 + meanwhile.count("/ok?nap=100") * 100 <= 2 * (5 + 1) * 30 * (2000 + 100)


def test_fresh_connections_gain_no_more_than_half_of_the_worker(start, saturate, spawn):
    server, _ = start("direct")
    saturate_fully(saturate, server, HEAVY)
    url = f"http://127.0.0.1:{server.port}{HEAVY}&fresh"
    spawn("wrk", "-t1", "-c10", "-d60s", "-H", "Connection: close", url, stdout=subprocess.DEVNULL)
    wait_for(lambda: f"{HEAVY}&fresh" in server.served(), "the fresh connections")
    before = len(server.served())
    wait_for(lambda: len(server.served()) > before + 400)
    # The lanes share time, and naps are not all of one length.
    assert server.served()[before : before + 400].count(f"{HEAVY}&fresh") <= 400 * 0.55


def test_clients_that_are_alike_are_served_in_the_kernels_order(nginx, flavour):
    server = nginx(flavour, wrapper=even_clock(), access_log=ORDER)
    clients, paths = server.kept(3 * CROWD), [f"/ok?n={n}" for n in range(3 * CROWD)]
    with stopped(*server.workers()):
        for client, path in zip(clients, paths):
            server.send(path, client)
    wait_for(lambda: set(paths) <= set(server.served()), "the requests")
    assert server.served()[-len(paths) :] == paths


def test_the_status_page_shows_the_wait_in_each_lane(start, saturate):
    server, client = start("direct")
    saturate_fully(saturate, server, HEAVY)
    client.waits()
    (slot,) = json.loads(server.get("/json"))["slots"]
    light, heavy = slot["light_wait_seconds"], slot["heavy_wait_seconds"]
    assert light["count"] >= 5 and heavy["count"] >= CROWD
    assert heavy["sum"] / heavy["count"] > light["sum"] / light["count"]
