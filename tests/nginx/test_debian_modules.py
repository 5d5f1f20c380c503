"""Debian's prebuilt modules, doing real timer work in Debian's nginx."""

import functools
import json
import time
from pathlib import Path

import pytest

from harness import DEBIAN, DEBIAN_MODULES, free_port, is_running, receive, scratch, wait_for

pytestmark = pytest.mark.needs(DEBIAN)


def timed(server, path):
    start = time.monotonic()
    return server.get(path).strip(), time.monotonic() - start


@pytest.fixture
def nginx(nginx, load_order):
    return functools.partial(nginx, **load_order)


def test_lua_sleeps_and_timers(lua):
    server = lua("""
        local once, every = 0, 0
        ngx.timer.at(0, function() once = once + 1 end)
        ngx.timer.at(0.1, function() once = once + 1 end)
        ngx.timer.every(0.05, function() every = every + 1 end)
        while every < 5 do ngx.sleep(0.01) end
        ngx.say(once)""")
    body, seconds = timed(server, "/lua")
    assert body == "2" and seconds >= 0.24
    assert json.loads(server.get("/json"))["slots"][0]["timers_fired"] >= 8


def test_a_cosocket_times_out(lua, upstream):
    server = lua(f"""
        local socket = ngx.socket.tcp()
        socket:settimeout(300)
        socket:connect("127.0.0.1", {upstream.port})
        ngx.say((select(2, socket:receive())))""")
    body, seconds = timed(server, "/lua")
    assert body == "timeout" and seconds >= 0.29


def test_on_reload_every_pending_lua_timer_runs_as_premature(lua):
    server = lua("""
        local function report(premature) ngx.log(ngx.NOTICE, "premature=", premature) end
        for n = 1, 900 do ngx.timer.at(30 + n * n, report) end
        ngx.timer.every(3600, report)""")
    (old,) = server.workers()
    server.get("/lua")
    server.reload()
    wait_for(lambda: not is_running(old), "the old worker to exit")
    assert server.log.count("premature=true") == 901 and "still shutting down" not in server.log


def test_echo_sleep(nginx):
    server = nginx(
        modules=[DEBIAN_MODULES / "ngx_http_echo_module.so"], server="location /e { echo_sleep 0.3; echo up; }"
    )
    body, seconds = timed(server, "/e")
    assert body == "up" and seconds >= 0.29


def test_njs_set_timeout(nginx, tmp_path):
    (tmp_path / "m.js").write_text("""
        function wait(r) {
            clearTimeout(setTimeout(() => r.return(200, "cleared"), 100));
            setTimeout(() => r.return(200, "up"), 300);
        }
        export default { wait };""")
    server = nginx(
        modules=[DEBIAN_MODULES / "ngx_http_js_module.so"],
        http=f"js_import {tmp_path}/m.js;",
        server="location /js { js_content m.wait; }",
    )
    body, seconds = timed(server, "/js")
    assert body == "up" and seconds >= 0.29


def test_an_nchan_subscriber_times_out(nginx):
    # nchan always makes the directory that it was built with, whose parent only nginx's package has.
    module, built = Path(scratch().name, "ngx_nchan_module.so"), (DEBIAN_MODULES / "ngx_nchan_module.so").read_bytes()
    module.write_bytes(built.replace(b"/var/lib/nginx/body", b"nchan_temporary_dir"))
    server = nginx(
        modules=[module],
        server="location /sub { nchan_subscriber; nchan_channel_id c; nchan_subscriber_timeout 1s; }",
    )
    start = time.monotonic()
    assert receive(server.send("/sub"))[0] == 408 and time.monotonic() - start >= 0.99


def test_rtmp_pings(nginx):
    port = free_port()
    server = nginx(
        modules=[DEBIAN_MODULES / "ngx_rtmp_module.so"],
        main=f"rtmp {{ access_log off; server {{ listen 127.0.0.1:{port}; ping 1s; ping_timeout 1s; }} }}",
    )
    start, client = time.monotonic(), server.connect(port)
    client.sendall(b"\3" + bytes(1536))
    handshake = client.makefile("rb").read(1 + 2 * 1536)
    client.sendall(handshake[1:1537])
    for message in (client.recv(64) for _ in range(2)):
        # A user control message, of the type PingRequest.
        assert message[7] == 4 and message[12:14] == b"\0\6"
        client.sendall(message[:13] + b"\7" + message[14:])
    assert time.monotonic() - start >= 1.99
