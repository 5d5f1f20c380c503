"""Graceful shutdown drops no request and no timer, whenever the signal comes."""

import os
import signal
import time

import pytest

from harness import is_running, probe, receive, stopped, wait_for
from peers import REPLY


@pytest.fixture
def server(nginx, upstream):
    return nginx(probe=probe("stock"), server=f"location /p/ {{ proxy_pass http://127.0.0.1:{upstream.port}; }}")


def assert_a_request_outlives(ask_to_quit, server, upstream):
    """Nothing but the timeout of its upstream connection keeps the worker alive."""
    client, peer = server.send("/p/"), upstream.accept()
    (worker,) = server.workers()
    ask_to_quit(worker)
    server.logged(rf" {worker}#\d+: gracefully shutting down")
    time.sleep(0.01)
    peer.sendall(REPLY)
    assert receive(client) == (200, "ok")
    server.logged(f"{worker} exited with code 0")


def test_a_signal_inside_a_handler(server, upstream):
    assert_a_request_outlives(lambda _: server.get("/probe/quit"), server, upstream)


@pytest.mark.module_only
def test_a_signal_just_as_the_module_returns_to_nginx(server, upstream):
    assert_a_request_outlives(lambda _: server.get("/probe/quit_late"), server, upstream)


def test_signals_at_any_moment_to_a_worker_that_never_sleeps(server, upstream):
    def quit_while_busy(worker):
        server.get("/probe/tick?ms=0")
        os.kill(worker, signal.SIGQUIT)

    server.expect = "re-armed without end"
    for _ in range(30):
        assert_a_request_outlives(quit_while_busy, server, upstream)


def test_requests_that_have_been_polled_are_answered(server):
    """They are on idle connections, which shutdown closes."""
    first, *others = server.kept(50)
    with stopped(*server.workers()):
        server.send("/probe/quit", first)
        for client in others:
            server.send("/ok?nap=1000", client)
    assert [receive(client)[0] for client in others] == [200] * 49


def test_signals_at_any_moment_lose_no_lua_timer(lua, load_order):
    server = lua(
        """
        local function report(premature) ngx.log(ngx.NOTICE, "premature=", premature) end
        for n = 1, 20 do ngx.timer.at(30 + n * n * n, report) end
        local function busy(premature) if not premature and not ngx.worker.exiting() then ngx.timer.at(0, busy) end end
        busy()
        ngx.print(ngx.worker.pid())""",
        expect="re-armed without end",
        **load_order,
    )
    for _ in range(20):
        worker = int(server.get("/lua"))
        os.kill(worker, signal.SIGQUIT)
        server.logged(f"{worker} exited with code 0")
    assert server.log.count("premature=true") == 20 * 20


def test_graceful_shutdown_waits_for_a_timer_that_is_not_cancelable(nginx):
    server = nginx()
    start = time.monotonic()
    server.get("/probe/arm?n=1&ms=700")
    os.kill(server.master, signal.SIGQUIT)
    assert server.process.wait(60) == 0
    assert time.monotonic() - start >= 0.69


def test_worker_shutdown_timeout_ends_a_request_that_hangs(nginx, upstream):
    server = nginx(
        main="worker_shutdown_timeout 200ms;", server=f"location /p {{ proxy_pass http://127.0.0.1:{upstream.port}; }}"
    )
    client = server.send("/p")
    upstream.accept()
    server.reload()
    assert receive(client)[0] == 0


def test_a_module_that_walks_the_tree_at_shutdown_finds_every_timer(nginx):
    server = nginx(probe=probe("stock"))
    old = server.workers()
    server.get("/probe/watch")
    for ms in (50_000, 3_600_000, 900_000_000):
        server.get(f"/probe/arm?n=100&ms={ms}")
    server.reload()
    server.logged("fired 300 timers from the tree")
    wait_for(lambda: not is_running(old[0]), "the old worker to exit")
