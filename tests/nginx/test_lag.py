"""$evcore_loop_lag is how long this request waited for the worker."""

import contextlib
import select
import time

import pytest

from harness import WRAPPER, free_port, receive, stopped, tls
from peers import REPLY, Http2, begin_handshake

pytestmark = pytest.mark.skipif(bool(WRAPPER), reason="needs nginx at its own speed")

TOLERANCE = 0.010
PAGE = "location /lag { return 200 $evcore_loop_lag; }"


class Wait:
    """Bounds on a client's wait, from the client's own clock. They are close on a quiet machine, and true on any."""

    def __init__(self):
        self.least, self.start = 0, time.monotonic()

    def suffer(self, seconds):
        """Call it when the client has sent something, and the worker cannot run."""
        self.least += self.sleep(seconds)

    def dawdle(self, seconds):
        """Call it when the worker is waiting for the client."""
        self.start += self.sleep(seconds)

    def sleep(self, seconds):
        start = time.monotonic()
        time.sleep(seconds)
        return time.monotonic() - start

    def check(self, lag):
        assert self.least - TOLERANCE <= float(lag) <= time.monotonic() - self.start + TOLERANCE


@pytest.fixture(params=["prompt", "stock"])
def server(request, nginx, upstream, h2_listen):
    ports = {name: free_port() for name in ("tls", "http2", "stream")}
    server = nginx(
        events=f"evcore_scheduling {request.param};",
        http=f"""server {{ listen 127.0.0.1:{ports["tls"]} ssl; {tls()} {PAGE} }}
                 server {{ listen 127.0.0.1:{ports["http2"]} {h2_listen[0]}; {h2_listen[1]} {PAGE} }}
                 log_format lag "lag $evcore_loop_lag";""",
        server=f"{PAGE} location /p/ {{ proxy_pass http://127.0.0.1:{upstream.port}; access_log error.log lag; }}",
        stream=f"server {{ listen 127.0.0.1:{ports['stream']}; return $evcore_loop_lag; }}",
    )
    server.ports = ports
    return server


@contextlib.contextmanager
def stall(server):
    """Clients come when it is well under way, so that its length is not their wait."""
    with server.held():
        time.sleep(0.1)
        yield


def test_requests_that_come_during_a_stall_each_read_their_own_wait(server):
    (kept,), http2 = server.kept(), Http2(server.ports["http2"])
    http2.request("/lag")
    http2.body()

    def on_http1(connection):
        connection = server.send("/lag", connection)
        return lambda: receive(connection)[1]

    def on_http2():
        http2.request("/lag")
        return http2.body

    def on_stream():
        connection = server.connect(server.ports["stream"])
        return lambda: connection.recv(16)

    clients = []
    with stall(server):
        for begin in (lambda: on_http1(kept), lambda: on_http1(None), on_http2, on_stream):
            clients.append((Wait(), begin()))
            waited = clients[-1][0].sleep(0.05)
            for wait, _ in clients:
                wait.least += waited
    for wait, lag in clients:
        wait.check(lag())


def test_a_request_that_comes_just_after_a_stall_does_not_read_it(server):
    (client,) = server.kept()
    with stall(server):
        pass
    wait = Wait()
    wait.check(receive(server.send("/lag", client))[1])


def test_the_wait_behind_other_requests_counts(server):
    other, client = server.kept(2)
    wait = Wait()
    with stopped(*server.workers()):
        server.send("/ok?nap=150000", other)
        server.send("/lag", client)
    wait.least = 0.15
    wait.check(receive(client)[1])


def test_the_waits_of_a_tls_handshake_count_for_its_first_request_alone(server):
    with stall(server):
        wait, client = Wait(), begin_handshake(server.connect(server.ports["tls"]))
        wait.suffer(0.2)
    with server.held():
        client.do_handshake()
        server.send("/lag", client)
        wait.suffer(0.1)
    wait.check(receive(client)[1])
    wait = Wait()
    wait.check(receive(server.send("/lag", client))[1])


@pytest.mark.parametrize("secure", [False, True], ids=["plain", "tls"])
def test_a_clients_own_slowness_does_not_count(server, secure):
    wait, client = Wait(), server.connect(server.ports["tls"] if secure else None)
    server.get("/ok")
    wait.dawdle(0.1)
    if secure:
        client = begin_handshake(client)
        select.select([client], [], [], 20)
        wait.dawdle(0.1)
        client.do_handshake()
    wait.check(receive(server.send("/lag", client))[1])


def test_it_reads_the_same_in_the_log_after_a_slow_upstream(server, upstream):
    with stall(server):
        wait, client = Wait(), server.send("/p/")
        wait.suffer(0.1)
    peer = upstream.accept()
    server.get("/ok")
    wait.dawdle(0.2)
    peer.sendall(REPLY)
    assert receive(client)[0] == 200
    wait.check(server.logged(r"lag ([\d.]+)\n")[1])


def test_it_can_shed_load(nginx):
    server = nginx(
        http=r"map $evcore_loop_lag $late { ~^0\.[0-4] 0; default 1; }",
        server="location /shed { if ($late) { return 503; } return 204; }",
    )
    with server.held():
        late = server.send("/shed")
        time.sleep(0.55)
    assert (receive(late)[0], receive(server.send("/shed"))[0]) == (503, 204)
