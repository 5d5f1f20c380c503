"""Loads that stock serves only because of its order of work, and timeouts that wait for their answers."""

import contextlib
import itertools
import select
import time

import pytest

from clock import even_clock
from harness import receive, stopped, wait_for
from peers import REPLY


def pooled(upstream, size, extra=""):
    return {
        "http": f"upstream u {{ server 127.0.0.1:{upstream.port}; keepalive {size}; keepalive_requests 10000; }}",
        "server": f"""location /p {{ proxy_pass http://u; proxy_http_version 1.1;
                                     proxy_set_header Connection ""; {extra} }}""",
    }


def test_replies_between_requests_keep_the_upstream_pool_from_overflowing(nginx, flavour, upstream):
    """In the kernel's order, each request finds the connection that the reply before it has freed."""
    server = nginx(flavour, wrapper=even_clock(), **pooled(upstream, 32))
    clients, newcomers = server.kept(200), server.kept(200)
    path = "/p"
    server.send(path, clients[0])
    peers = [upstream.accept()]
    # All get the same history. One upstream connection serves it, and stays in use.
    for previous, client in itertools.pairwise([*(clients + newcomers) * 5, clients[0]]):
        peers[0].sendall(REPLY)
        assert receive(previous)[0] == 200
        server.send(path, client)
        peers[0].recv(4096)
    peers += [upstream.accept() for client in clients[1:] if server.send(path, client)]
    with stopped(*server.workers()):
        for peer, newcomer in zip(peers, newcomers):
            peer.sendall(REPLY)
            server.send(path, newcomer)
    assert [receive(client)[0] for client in clients] == [200] * 200
    upstream.listener.settimeout(0.2)
    with contextlib.suppress(TimeoutError):
        while upstream.accept(request=False):
            pass
    assert len(upstream.accepted) == 200
    assert all(peer.recv(4096).startswith(b"GET") for peer in peers)


def test_a_delayed_request_does_not_take_an_upstream_connection_that_has_closed(nginx, flavour, upstream):
    pieces = pooled(upstream, 1, "limit_req zone=z burst=9;")
    server = nginx(flavour, http="limit_req_zone all zone=z:32k rate=1r/s;" + pieces["http"], server=pieces["server"])
    client, peer = server.send("/p"), upstream.accept()
    peer.sendall(REPLY)
    assert receive(client)[0] == 200
    # nginx would try a GET again on another connection.
    client.sendall(b"POST /p HTTP/1.1\r\nHost: localhost\r\nContent-Length: 0\r\n\r\n")
    server.logged("delaying request")
    with server.held():
        peer.close()
        time.sleep(1)
    if upstream.listener in select.select([client, upstream.listener], [], [], 20)[0]:
        upstream.accept().sendall(REPLY)
    assert receive(client)[0] == 200


def counting_timers(delay, work):
    """Each request arms a timer as it ends. /lua gives how many were armed, refused and run."""
    return {
        "code": """local d = ngx.shared.d
            ngx.print(d:get("armed") or 0, " ", d:get("refused") or 0, " ", d:get("run") or 0)""",
        "http": f"""lua_shared_dict d 64k;
            log_by_lua_block {{
                if ngx.var.uri ~= "/p" then return end
                local armed = ngx.timer.at({delay}, function() compute({work}) ngx.shared.d:incr("run", 1, 0) end)
                ngx.shared.d:incr(armed and "armed" or "refused", 1, 0)
            }}""",
    }


def assert_none_refused(server, count):
    def counts():
        armed, refused, run = map(int, server.get("/lua").split())
        assert refused == 0
        return run >= count

    wait_for(counts, "the timers to run")


@pytest.mark.parametrize("delay", [0, 0.001])
def test_lua_refuses_no_timer_when_every_request_arms_one(lua, flavour, saturate, delay):
    server = lua(**counting_timers(delay, 0.1), server="location /p { return 204; }", events="multi_accept on;")
    saturate(server, "/p", 300)
    assert_none_refused(server, 5000)


@pytest.mark.parametrize("delay", [0, 0.001])
def test_lua_refuses_no_timer_when_2000_replies_in_one_poll_each_arm_one(lua, flavour, upstream, delay):
    server = lua(
        **counting_timers(delay, 0),
        server=f"location /p {{ proxy_pass http://127.0.0.1:{upstream.port}; }}",
        connections=8192,
    )
    clients = [server.send("/p") for _ in range(2000)]
    peers = [upstream.accept() for _ in clients]
    with stopped(*server.workers()):
        for peer in peers:
            peer.sendall(REPLY)
    assert_none_refused(server, 2000)


def test_a_semaphore_waits_for_a_request_that_came_in_time_behind_many_others(lua, flavour):
    server = lua("""
        package.loaded.shared = package.loaded.shared or semaphore.new()
        if ngx.var.arg_post then return package.loaded.shared:post() end
        ngx.print(select(2, package.loaded.shared:wait(0.1)) or "posted")""")
    waiter, *crowd, poster = server.kept(302)
    with stopped(*server.workers()):
        server.send("/lua", waiter)
        for client in crowd:
            server.send("/ok?nap=1000", client)
        server.send("/lua?post=1&nap=1000", poster)
    assert receive(waiter)[1] == "posted"


def test_a_semaphore_waits_for_an_earlier_timer_that_a_slow_handler_held_up(lua, flavour):
    server = lua("""
        local done = semaphore.new()
        ngx.timer.at(0, function() compute(300) end)
        ngx.timer.at(0.03, function() done:post() end)
        ngx.print(select(2, done:wait(0.1)) or "posted")""")
    assert server.get("/lua") == ("timeout" if flavour == "stock" else "posted")


@pytest.mark.parametrize(
    "until_told", ["ngx.thread.wait(listener)", "while not told do ngx.sleep(0.005) end"], ids=["at once", "in a tick"]
)
@pytest.mark.parametrize(
    "guard",
    ["ngx.sleep(0.1) return 'timeout'", "return select(2, done:wait(0.1)) or 'answer'"],
    ids=["sleep", "semaphore"],
)
def test_a_lua_guard_does_not_beat_a_reply_that_came_in_time(lua, upstream, guard, until_told):
    """The reply is there before the guard is armed, but behind 600 ms of other requests."""
    server = lua(f"""
        local done, control, socket, told = semaphore.new(), ngx.socket.tcp(), ngx.socket.tcp()
        control:connect("127.0.0.1", {upstream.port})
        socket:connect("127.0.0.1", {upstream.port})
        local listener = ngx.thread.spawn(function() told = control:receive() end)
        local reader = ngx.thread.spawn(function()
            socket:send("?") socket:receive() done:post() return "answer" end)
        {until_told}
        local guard = ngx.thread.spawn(function() {guard} end)
        ngx.say((select(2, ngx.thread.wait(guard, reader))))
        ngx.exit(200)""")
    crowd = server.kept(600)
    client, control, peer = server.send("/lua"), upstream.accept(request=False), upstream.accept()
    # Time for the loop of sleeps to be known as a tick.
    server.get("/probe/sleep?ms=5&rounds=8")
    with stopped(*server.workers()):
        control.sendall(b"go\n")
        for other in crowd:
            server.send("/ok?nap=1000", other)
        peer.sendall(b"in time\n")
    assert receive(client)[1] == "answer\n"
