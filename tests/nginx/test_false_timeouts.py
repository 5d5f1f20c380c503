"""Peers that answer in time. A test with `flavour` shows that stock times them out all the same."""

import contextlib
import socket
import time

import pytest

from harness import free_port, probe, receive, stopped, tls, tls_client
from peers import REPLY, Http2, Http3, udp_socket


def proxy(upstream, timeout, extra=""):
    return f"location /p {{ proxy_pass http://127.0.0.1:{upstream.port}; proxy_read_timeout {timeout}; {extra} }}"


def trickle(clock, server, send):
    """Eight bytes, 80 ms apart. Returns early if the other end has gone."""
    for _ in range(8):
        clock.advance(server, 80)
        try:
            send(b"x")
        except OSError:
            break


def crowd(server):
    """Idle connections. With `wake`, their requests fill stock's event list ahead of an answer."""
    clients = server.kept(600)
    return lambda: [server.send("/ok", client) for client in clients]


@pytest.mark.parametrize("method", ["epoll", pytest.param("poll", marks=pytest.mark.needs("--with-poll_module"))])
def test_an_upstream_that_trickles(nginx, upstream, flavour, clock, method):
    server = nginx(flavour, wrapper=clock.wrapper, events=f"use {method};", server=proxy(upstream, "280ms"))
    client, peer = server.send("/p"), upstream.accept()
    peer.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 8\r\n\r\n")
    trickle(clock, server, peer.sendall)
    assert (receive(client) == (200, "x" * 8)) == (flavour != "stock")


@pytest.mark.parametrize("direction", ["up", "down"])
@pytest.mark.parametrize("session", ["stream", "websocket"])
def test_a_session_that_trickles_one_way_lasts_until_it_falls_silent(
    nginx, upstream, flavour, clock, session, direction
):
    """One timer guards both peers, so the input is often on another connection than the timer."""
    if session == "stream":
        port = free_port()
        stream = f"server {{ listen 127.0.0.1:{port}; proxy_pass 127.0.0.1:{upstream.port}; proxy_timeout 280ms; }}"
        server = nginx(flavour, wrapper=clock.wrapper, stream=stream)
        client, peer = server.connect(port), upstream.accept(request=False)
    else:
        server = nginx(flavour, wrapper=clock.wrapper, server=proxy(upstream, "280ms", "proxy_http_version 1.1;"))
        client = server.connect()
        upgrade = b"Upgrade: websocket\r\nConnection: upgrade\r\n\r\n"
        client.sendall(b"GET /p HTTP/1.1\r\nHost: localhost\r\n" + upgrade)
        peer = upstream.accept()
        peer.sendall(b"HTTP/1.1 101 Switching Protocols\r\n" + upgrade)
        assert client.recv(4096).startswith(b"HTTP/1.1 101")
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sender, receiver = (client, peer) if direction == "up" else (peer, client)
    trickle(clock, server, sender.sendall)
    clock.advance(server, 281)
    assert (receiver.makefile("rb").read() == b"x" * 8) == (flavour != "stock")


@pytest.mark.parametrize("direction", ["up", "down"])
def test_a_udp_session_that_trickles_one_way_lasts_until_it_falls_silent(nginx, flavour, clock, direction):
    port, client, peer = free_port(), udp_socket(), udp_socket()
    server = nginx(
        flavour,
        wrapper=clock.wrapper,
        stream=f"""log_format bytes "$bytes_received up, $bytes_sent down";
            server {{ listen 127.0.0.1:{port} udp; proxy_pass 127.0.0.1:{peer.getsockname()[1]};
                      proxy_timeout 280ms; access_log error.log bytes; }}""",
    )
    client.connect(("127.0.0.1", port))
    client.send(b"x")
    peer.connect(peer.recvfrom(16)[1])
    trickle(clock, server, (client if direction == "up" else peer).send)
    clock.advance(server, 281)
    whole = "9 up, 0 down" if direction == "up" else "1 up, 8 down"
    assert (server.logged(r"\d+ up, \d+ down")[0] == whole) == (flavour != "stock")


def test_a_lua_socket_whose_peer_reads_slowly(lua, upstream, flavour, clock):
    size = 30 << 20
    code = f"""
        local socket, data = ngx.socket.tcp(), string.rep("x", {size})
        socket:connect("127.0.0.1", {upstream.port})
        socket:settimeout(280)
        local sent, problem = socket:send(data)
        ngx.print(sent or problem)"""
    server = lua(code, wrapper=clock.wrapper)
    # Left to itself, the kernel may grow this until it holds the rest.
    upstream.listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 256 << 10)
    client, peer = server.send("/lua"), upstream.accept(request=False).makefile("rb")
    # Each read is long enough to make nginx's socket writable.
    while peer.read(3 << 20):
        clock.advance(server, 60)
    assert receive(client)[1] == ("timeout" if flavour == "stock" else str(size))


def test_many_upstreams_that_answer_a_blocked_worker(nginx, upstream, flavour, clock):
    server = nginx(flavour, wrapper=clock.wrapper, connections=4096, server=proxy(upstream, "3s"))
    clients = [server.send("/p") for _ in range(1000)]
    peers = [upstream.accept() for _ in clients]
    with server.held():
        for peer in peers:
            peer.sendall(REPLY)
        clock.jump(3100)
    lost = sum(receive(client)[0] != 200 for client in clients)
    assert lost == 0 if flavour != "stock" else lost >= 400


def test_a_kept_alive_upstream_after_a_slow_handler(nginx, upstream, flavour):
    server = nginx(
        flavour,
        http=f"upstream u {{ server 127.0.0.1:{upstream.port}; keepalive 1; }}",
        server="""location /p { proxy_pass http://u; proxy_http_version 1.1; proxy_set_header Connection "";
                                proxy_read_timeout 500ms; proxy_next_upstream off; }""",
    )
    client, peer = server.send("/p"), upstream.accept()
    peer.sendall(REPLY)
    assert receive(client)[0] == 200
    # Stock sleeps out the whole timeout unless something wakes it to look at the clock.
    server.send("/p?block=700", client)
    peer.recv(4096)
    server.get("/ok")
    time.sleep(0.05)
    peer.sendall(REPLY)
    assert receive(client)[0] == (200 if flavour != "stock" else 504)


def test_a_prebuilt_modules_private_timer(nginx, upstream, flavour):
    server = nginx(flavour, probe=probe("stock"))
    wake = crowd(server)
    client, peer = server.send(f"/probe/sleep?ms=800&port={upstream.port}"), upstream.accept(request=False)
    server.block(1200)
    wake()
    peer.sendall(b"!")
    assert receive(client)[1].split()[0] == ("answer" if flavour != "stock" else "timeout")


def test_a_worker_that_is_stopped_and_continued(nginx, upstream, flavour):
    server = nginx(flavour, server=proxy(upstream, "1s"))
    (worker,) = server.workers()
    client, peer = server.send("/p"), upstream.accept()
    with stopped(worker):
        peer.sendall(REPLY)
        time.sleep(1.1)
    assert receive(client)[0] == (200 if flavour != "stock" else 504)


@pytest.mark.parametrize(
    "pieces",
    [
        pytest.param({"events": "use poll;"}, marks=pytest.mark.needs("--with-poll_module")),
        pytest.param({"events": "use select;"}, marks=pytest.mark.needs("--with-select_module")),
        {"events": "accept_mutex on;", "workers": 2},
    ],
    ids=["poll", "select", "accept_mutex"],
)
def test_an_answer_that_waits_in_the_posted_queue(nginx, upstream, flavour, pieces):
    """Stock fires timers before it looks at the events that these modes post."""
    server = nginx(flavour, server=proxy(upstream, "1s"), **pieces)
    with one_worker_left(server):
        other = server.send("/ok")
        receive(other)
        client, peer = server.send("/p"), upstream.accept()
        server.block(1200, other)
        peer.sendall(REPLY)
        assert receive(client)[0] == (200 if flavour != "stock" else 504)


def one_worker_left(server):
    """Of two workers, one then holds the accept mutex at every poll. The other is held in a
    handler, because a signal from here could catch it with the mutex."""
    return server.held() if len(server.ready_workers()) > 1 else contextlib.nullcontext()


def test_a_keep_alive_request_that_came_before_the_timeout(nginx, flavour):
    port = free_port()
    server = nginx(
        flavour, http=f"server {{ listen 127.0.0.1:{port} ssl; {tls()} keepalive_timeout 800ms; return 200; }}"
    )
    wake = crowd(server)
    client = tls_client(server.connect(port))
    assert receive(server.send("/", client))[0] == 200
    server.block(1200)
    wake()
    assert receive(server.send("/", client))[0] == (200 if flavour != "stock" else 0)


@pytest.fixture
def body_server(nginx, flavour):
    """A server that gives 204 once it has read a request's body."""

    def start(listen, directives, timeout, **pieces):
        port, sink = free_port(), free_port()
        http = f"""server {{ listen 127.0.0.1:{sink}; return 204; }}
            server {{ listen 127.0.0.1:{port} {listen}; {directives} client_body_timeout {timeout};
                      location / {{ proxy_pass http://127.0.0.1:{sink}; }} }}"""
        return nginx(flavour, http=http, **pieces), port

    return start


def test_an_http2_body_that_trickles(body_server, flavour, clock, h2_listen):
    server, port = body_server(*h2_listen, "280ms", wrapper=clock.wrapper)
    client = Http2(port)
    client.request("/", b"POST")
    trickle(clock, server, client.send)
    client.send(b"", end=True)
    assert (client.status() == 204) == (flavour != "stock")


def test_an_http2_body_that_came_to_a_blocked_worker(body_server, flavour, h2_listen):
    server, port = body_server(*h2_listen, "800ms")
    wake = crowd(server)
    client = Http2(port)
    client.request("/", b"POST")
    time.sleep(0.1)
    server.block(1200)
    wake()
    client.send(b"body", end=True)
    assert (client.status() == 204) == (flavour != "stock")


@pytest.mark.needs("--with-http_v3_module")
def test_an_http3_body_behind_other_datagrams(body_server, flavour):
    server, port = body_server("quic", tls(), "800ms")
    client = Http3(port)
    client.request("/", b"POST")
    while client.exchange(0.1):
        pass
    server.block(1200)
    for _ in range(50):
        client.socket.sendto(b"junk", client.address)
    client.send(b"body", end=True)
    assert (client.status() == 204) == (flavour != "stock")


@pytest.mark.needs("--with-http_v3_module")
def test_quic_does_not_probe_for_an_acknowledgement_that_it_has(nginx, flavour):
    port = free_port()
    server = nginx(flavour, http=f"server {{ listen 127.0.0.1:{port} quic; {tls()} return 200 ok; }}")
    (worker,) = server.workers()
    # The probe is due this long after the response, and a few round trips more.
    client = Http3(port, max_ack_delay=1000)
    client.request("/")
    while client.response is None:
        assert client.receive(5)
    with stopped(worker):
        while client.receive(0.05):
            pass
        for _ in range(20):
            client.socket.sendto(b"junk", client.address)
        client.flush(ack_now=True)
        time.sleep(2.5)
    pings = client.pings()
    while client.exchange(0.3):
        pass
    assert (client.pings() > pings) == (flavour == "stock")


def test_a_name_server_that_answers_a_blocked_worker(nginx, upstream, flavour):
    dns = udp_socket()
    server = nginx(
        flavour,
        server=f"""resolver 127.0.0.1:{dns.getsockname()[1]} ipv6=off; resolver_timeout 800ms;
                   location /p {{ set $name peer.test; proxy_pass http://$name:{upstream.port}; }}""",
    )
    wake = crowd(server)
    client = server.send("/p")
    query, address = dns.recvfrom(512)
    server.block(1200)
    wake()
    record = b"\xc0\x0c\0\1\0\1\0\0\0\x3c\0\4" + socket.inet_aton("127.0.0.1")
    dns.sendto(query[:2] + b"\x81\x80\0\1\0\1\0\0\0\0" + query[12:] + record, address)
    if flavour != "stock":
        upstream.accept().sendall(REPLY)
    assert receive(client)[0] == (200 if flavour != "stock" else 502)


def test_udp_sessions_whose_datagrams_wait_in_the_listener(nginx, flavour):
    port, peer = free_port(), udp_socket()
    stream = (
        f"server {{ listen 127.0.0.1:{port} udp; proxy_pass 127.0.0.1:{peer.getsockname()[1]}; proxy_timeout 800ms; }}"
    )
    server = nginx(flavour, stream=stream)
    clients = [udp_socket() for _ in range(30)]

    def sessions():
        for client in clients:
            client.sendto(b"x", ("127.0.0.1", port))
        return {peer.recvfrom(16)[1] for _ in clients}

    first = sessions()
    server.block(1200)
    assert (sessions() == first) == (flavour != "stock")
