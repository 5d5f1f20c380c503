"""Planted incidents, each of which the error log alone must explain at its default level."""

import contextlib
import fcntl
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest

from harness import (
    ROOT,
    WRAPPER,
    built_with,
    free_port,
    preloading,
    probe,
    receive,
    tls,
    tls_client,
    wait_for,
    wakeups,
)
from peers import REPLY, Http2, Http3, repeating, udp_socket

pytestmark = pytest.mark.skipif(bool(WRAPPER), reason="needs nginx itself as the process, at its own speed")
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs privilege")
unsanitized = pytest.mark.skipif(built_with("-fsanitize"), reason="would confine the sanitizer too")
# A blocked worker's stack ends at the sanitizer's wrapper of the call, and with it the way to a session.
plain_stack = pytest.mark.skipif(built_with("-fsanitize"), reason="needs a blocked worker's whole stack")

STALLED, STUCK, SATURATED = "stalled", r"\d+ is stuck", "saturated"
CANNOT = "reports of stalls cannot show"


def report(server, verb=STALLED, having=""):
    return server.logged(rf"\[error\] \d+#\d+: (?:\*\d+ )?evcore: worker {verb} for .*{having}.*\n")[0].rstrip()


def stack(line):
    return re.search(r", stack: (.*?)(, client: |$)", line)[1].split(" < ")


def in_order(frames, *patterns):
    rest = iter(frames)
    return all(any(re.search(pattern, frame) for frame in rest) for pattern in patterns)


def fields(path, server=""):
    return f', client: 127.0.0.1, server: {server}, request: "GET {path} HTTP/1.1", host: "localhost"'


def kill_workers(server):
    """For those that would never return. The master is left to start new ones."""
    server.expect = "signal 9"
    for worker in server.workers():
        os.kill(worker, signal.SIGKILL)


def filtered(action, *calls):
    names = ",".join(f"SYS_{call}" for call in calls)
    return preloading(ROOT / "tests/nginx/filter_calls.c", f"-DCALLS={names}", f"-DACTION={action}")


def fifo(path):
    os.mkfifo(path)
    path.chmod(0o666)
    return path


@pytest.mark.parametrize("jit", ["off", "on"])
@pytest.mark.parametrize(
    ("http", "location", "caller"),
    [
        ("", "location ~ (a+)+$ { return 200; }", "ngx_http_core_find_config_phase"),
        ("map $uri $m { ~(a+)+$ 1; }", "location /a { return 200 $m; }", "ngx_http_map_find"),
        ("", "location /a { if ($uri ~ (a+)+$) { return 200; } }", "ngx_http_script_regex_start_code"),
    ],
    ids=["location", "map", "if"],
)
def test_a_catastrophic_regex(nginx, jit, http, location, caller):
    server = nginx(level="error", main=f"pcre_jit {jit};", http=http, server=f"server_name shop; {location}")
    # Each run stays below PCRE's own limit on one attempt.
    path = "/" + ("a" * 19 + "!") * (150 if jit == "on" else 16)
    receive(server.send(path))
    line = report(server)
    assert in_order(stack(line), "pcre", "^ngx_http_regex_exec$", f"^{caller}$", "^ngx_http_core_run_phases$")
    assert ", computing, " in line
    assert line.endswith(f', client: 127.0.0.1, server: shop, request: "{f"GET {path}"[:300]}...", host: "localhost"')


LUA = """local M = {}
function M.count()
    local n = 0
    while n >= 0 do n = n + 1 end
end
function M.execute()
    local command = "sleep 1.5"
    os.execute(command)
    return command
end
function M.build()
    while true do local _ = { string.rep("x", 10) .. math.random(), string.find("ab", "a.") } end
end
return M
"""


@pytest.mark.parametrize("where", ["request", "timer"])
@pytest.mark.parametrize(
    ("call", "line_number"),
    [("m.count()", 4), ("jit.off() m.count()", 4), ("m.build()", 12), ("m.execute()", 8)],
    ids=["compiled loop", "interpreted loop", "loop of calls", "os.execute"],
)
def test_lua(lua, where, call, line_number):
    code = f'local m = dofile(ngx.config.prefix() .. "app.lua")\n {call}'
    server = lua(code if where == "request" else f"ngx.timer.at(0.01, function() {code} end)", level="error")
    (server.directory / "app.lua").write_text(LUA)
    with server.send("/lua"):
        line = report(server, STUCK)
    assert re.search(rf", lua: /\S+/app\.lua:{line_number} < content_by_lua\(nginx\.conf:\d+\):2, ", line)
    assert line.endswith(fields("/lua")) if where == "request" else ", event: timer" in line and "client" not in line
    assert "ngx_http_lua_run_thread" in stack(line)
    if "execute" in call:
        assert ", blocked in wait4()" in line and "app.lua:8" in report(server)
    else:
        kill_workers(server)


def test_a_lua_hook_keeps_working(lua):
    server = lua("""
        jit.off()
        local function count(ms)
            local calls = 0
            local function hook() calls = calls + 1 end
            local function work() compute(ms) end
            debug.sethook(hook, "l")
            for _ = 1, 10 do work() end
            local kept = debug.gethook() == hook
            calls = 0
            for _ = 1, 100 do
                local _ = calls
            end
            debug.sethook()
            return kept and calls
        end
        ngx.print(count(0), " ", count(60))""")
    unwatched, watched = server.get("/lua").split()
    assert int(unwatched) >= 100 and watched == unwatched and ", lua: " in report(server)


@plain_stack
def test_an_access_log_on_a_full_pipe(nginx, tmp_path):
    pipe = os.open(fifo(tmp_path / "access.pipe"), os.O_RDWR)
    server = nginx(level="error", server=f"location /logged {{ access_log {tmp_path}/access.pipe; return 200; }}")
    size = os.write(pipe, bytes(fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ)))
    server.get("/logged")
    stuck = report(server, STUCK)
    os.read(pipe, size)
    for line in (stuck, report(server)):
        assert f', blocked in write("{tmp_path}/access.pipe"), ' in line and line.endswith(fields("/logged"))
        assert in_order(stack(line), "write", "^ngx_http_log_", "^ngx_http_free_request$")
    assert b"GET /logged" in os.read(pipe, size)
    os.close(pipe)


@pytest.mark.parametrize("call", ["openat", "read"])
@plain_stack
def test_a_slow_file(nginx, call):
    # As Ubuntu and Fedora build. The kernel does not tell a blocked thread's frame pointer.
    server = nginx(level="error", probe=probe("stock", "-fno-omit-frame-pointer", "-fno-optimize-sibling-calls"))
    slow = fifo(server.directory / "slow")
    with open(slow, "r+b", 0) if call == "read" else contextlib.nullcontext():
        client = server.send("/probe/read")
        line = report(server, STUCK)
        slow.write_bytes(b"x")
    assert f', blocked in {call}("{slow}"), ' in line and line.endswith(fields("/probe/read"))
    callers = [frame for frame in stack(line)[1:] if frame != "..."]
    assert callers[:4] == ["probe_read_slow", "probe_read", "probe_handler", "ngx_http_core_content_phase"]
    assert receive(client) == (200, "1")


@pytest.mark.parametrize("bad", ["spin=600000", "block=600"])
@plain_stack
def test_one_bad_stream_among_500(nginx, h2_listen, bad):
    port = free_port()
    server = nginx(
        level="error",
        connections=2000,
        # The others stay open, so that they could be mistaken for it.
        http=f"""server {{ listen 127.0.0.1:{port} {h2_listen[0]}; {h2_listen[1]}
                           http2_max_concurrent_streams 1000; location / {{ probe; }} }}""",
    )
    client = Http2(port)
    for number in range(500):
        client.request(f"/sleep?ms=5000&n={number}" + f"&{bad}" * (number == 321))
    assert f'request: "GET /sleep?ms=5000&n=321&{bad} HTTP/2.0"' in report(server, having="n=321")
    client.socket.close()


@pytest.mark.needs("http_v3_module")
def test_a_stream_of_http3(nginx):
    port = free_port()
    server = nginx(level="error", http=f"server {{ listen 127.0.0.1:{port} quic; {tls()} return 200; }}")
    Http3(port).request("/?spin=600000")
    assert 'request: "GET /?spin=600000 HTTP/3.0"' in report(server, having="probe_spin")


def test_a_stall_in_an_upstreams_reply_to_a_subrequest(nginx, upstream):
    proxy = f"proxy_pass http://127.0.0.1:{upstream.port};"
    server = nginx(
        level="error", server=f"location /page {{ ssi on; ssi_types *; }} location /part {{ internal; {proxy} }}"
    )
    (server.directory / "page").write_text('<!--# include virtual="/part?reply_spin=600000" -->')
    client = server.send("/page")
    upstream.accept().sendall(REPLY)
    assert receive(client) == (200, "ok")
    line = report(server)
    assert "handler: ngx_http_upstream_handler, " in line
    assert line.endswith('request: "GET /page HTTP/1.1", subrequest: "/part", host: "localhost"')


@plain_stack
def test_a_stream_session(nginx, tmp_path):
    pipe, port = os.open(fifo(tmp_path / "pipe"), os.O_RDWR), free_port()
    stream = f"log_format f $status; server {{ listen 127.0.0.1:{port}; access_log {tmp_path}/pipe f; return hello; }}"
    server = nginx(level="error", stream=stream)
    size = os.write(pipe, bytes(fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ)))
    with server.connect(port):
        line = report(server, STUCK)
    os.read(pipe, size)
    assert line.endswith(f", client: 127.0.0.1, server: 127.0.0.1:{port}")
    assert report(server)
    os.close(pipe)


def test_all_workers_stuck_at_once(nginx):
    server = nginx(level="error", workers=2)
    workers = server.ready_workers()
    fifo(server.directory / "slow")
    for count, path in enumerate(["/ok?spin=1000000000", "/probe/read"], 1):
        with server.send(path):
            wait_for(lambda count=count: server.log.count(" is stuck ") == count)
    found = re.findall(r"(\d+)#\d+: \*\d+ evcore: worker \1 is stuck for 1\d\d\d ms, (computing|blocked)", server.log)
    assert {int(pid) for pid, _ in found} == set(workers) and [doing for _, doing in found] == ["computing", "blocked"]
    kill_workers(server)


def test_a_handshake_storm(nginx):
    port = free_port()
    server = nginx(
        level="error",
        events="evcore_stall_threshold 1s;",
        http=f"server {{ listen 127.0.0.1:{port} ssl backlog=1000; {tls()} }}",
    )
    # One ClientHello, sent again and again, costs the client nothing and the server a signature.
    ours, theirs = socket.socketpair()
    ours.setblocking(False)
    with contextlib.suppress(OSError):
        tls_client(ours, do_handshake_on_connect=False).do_handshake()
    hello = theirs.recv(65536)

    def shake():
        with contextlib.ExitStack() as clients:
            batch = [clients.enter_context(server.connect(port)) for _ in range(100)]
            for client in batch:
                client.sendall(hello)
            for client in batch:
                client.recv(1)

    with repeating(shake, shake, shake):
        line = report(server, SATURATED)
        time.sleep(6)
    assert re.search(r"handlers: ngx_http_ssl_handshake (\d\d|100)%", line)
    assert in_order(stack(line), "^ngx_ssl_handshake$", "^ngx_http_ssl_handshake$")
    assert server.log.count("evcore: ") == 1


def test_a_clients_text_stays_text_and_the_line_keeps_its_end(nginx):
    server = nginx(level="error", server="location /x { return 200; }")
    with server.connect() as client:
        client.sendall(b'GET /x?spin=600000&",host:"\\%s' + b"\xff" * 4000 + b" HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert receive(client)[0] == 200
    request = r"GET /x?spin=600000&\x22,host:\x22\x5C%s" + r"\xFF" * 65
    assert report(server).endswith(f'request: "{request}...", host: "localhost"')


def test_the_number_is_the_clients_even_if_the_handler_closed_its_connection(nginx):
    server = nginx(server="location /c { keepalive_timeout 0; return 200 $connection; }")
    number = server.get("/c?block=600")
    assert f": *{number} evcore: " in report(server)


@pytest.mark.parametrize("unmap", [0, 1], ids=["rubbish", "unmapped"])
def test_a_wrecked_event_gives_no_client_and_no_fault(nginx, unmap):
    server = nginx()
    server.get(f"/probe/wreck?unmap={unmap}")
    line = report(server)
    assert stack(line)[-1] == "probe_wreck_handler" and "client" not in line and server.get("/ok")


def test_a_stripped_module_has_its_exported_names_and_no_others(nginx):
    server = nginx(probe=probe("stock", "-s"))
    server.get("/probe/wreck")
    line = report(server)
    assert re.search(r"handler: module\.so\+0x[0-9a-f]+, .* probe_spin < module\.so\+0x[0-9a-f]+$", line)


def test_a_file_that_was_replaced_gives_no_names(nginx, tmp_path):
    module = Path(shutil.copy(probe("stock"), probe("stock").with_name(f"{tmp_path.name}.so")))
    server = nginx(probe=module)
    module.unlink()
    shutil.copy(probe("stock", "-O0"), module)
    server.get("/probe/wreck")
    assert f"handler: {module.name}+0x" in report(server)


@as_root
def test_names_come_from_the_debug_file_with_the_build_id(nginx, tmp_path):
    option = "-Wl,--build-id=0xabcdef01"
    (tmp_path / "debug/.build-id/ab").mkdir(parents=True)
    debug_file = tmp_path / "debug/.build-id/ab/cdef01.debug"
    subprocess.run(["objcopy", "--only-keep-debug", probe("stock", option), debug_file], check=True)
    tmp_path.chmod(0o755)
    # Only this nginx sees the directory.
    mount = 'mount -t overlay -o "lowerdir=$0:/usr/lib" overlay /usr/lib && exec "$@"'
    if subprocess.run(["unshare", "--mount", "sh", "-c", mount, tmp_path, "true"]).returncode:
        pytest.skip("needs a mount namespace")
    server = nginx(probe=probe("stock", option, "-s"), wrapper=["unshare", "--mount", "sh", "-c", mount, str(tmp_path)])
    server.get("/probe/wreck")
    assert "handler: probe_wreck_handler, " in report(server)


def test_watching_cuts_no_call_short(nginx):
    # With this threshold, each of these handlers is sampled some tens of times.
    server = nginx(events="evcore_stall_threshold 1ms;")
    assert [server.get("/probe/calls?ms=200") for _ in range(10)] == ["0"] * 10
    assert "probe_calls" in stack(report(server, having="/probe/calls"))


def test_a_module_that_takes_the_signal_gets_none_of_ours(nginx):
    server = nginx()
    assert [server.get("/probe/take_signals?ms=400") for _ in range(2)] == ["1", "2"]
    assert report(server).endswith(fields("/probe/take_signals?ms=400"))
    assert server.log.count(f"{CANNOT} the stack of a handler that computes") == 1


def test_the_watcher_sleeps_while_the_worker_is_idle_and_wakes_with_it(nginx):
    server = nginx()
    (worker,) = server.ready_workers()

    def is_still():
        before = wakeups(worker)
        time.sleep(1.5)
        return wakeups(worker) == before

    wait_for(is_still, "both threads to sleep")
    server.get("/ok?block=600")
    assert ", blocked in " in report(server)


def test_a_slow_tick_does_not_wake_the_watcher_but_a_stall_between_ticks_does(nginx):
    server = nginx()
    (worker,) = server.ready_workers()
    server.get("/probe/tick?ms=200")

    def ticks_alone():
        before, ticks = wakeups(worker, "evcore watcher"), wakeups(worker, "nginx")
        wait_for(lambda: wakeups(worker, "nginx") >= ticks + 2, "two ticks")
        return wakeups(worker, "evcore watcher") == before

    wait_for(ticks_alone, "the watcher to sleep")
    with server.send("/ok?block=60000"):
        assert ", blocked in " in report(server, STUCK)
    kill_workers(server)


def test_the_watcher_takes_no_signals_and_holds_no_sockets(nginx):
    (worker,) = nginx().ready_workers()
    (watcher,) = (task for task in Path(f"/proc/{worker}/task").iterdir() if task.name != str(worker))
    blocked = int(re.search(r"SigBlk:\s+(\w+)", (watcher / "status").read_text())[1], 16)
    assert all(blocked >> (number - 1) & 1 for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP})
    assert {link.readlink().name for link in (watcher / "fd").iterdir() if int(link.name) >= 2} == {
        "error.log",
        "anon_inode:[timerfd]",
    }


def test_a_stuck_worker_writes_to_the_reopened_log(nginx):
    server = nginx()
    (worker,) = server.ready_workers()
    (server.directory / "error.log").rename(server.directory / "error.log.1")
    os.kill(server.master, signal.SIGUSR1)

    def holds_the_old_log():
        with contextlib.suppress(OSError):
            return any(link.readlink().suffix == ".1" for link in Path(f"/proc/{worker}/task").glob("*/fd/*"))
        return True

    wait_for(lambda: not holds_the_old_log(), "the logs to be reopened")
    slow = fifo(server.directory / "slow")
    with server.send("/probe/read"):
        assert report(server, STUCK)
        slow.write_bytes(b"x")
        assert report(server)


def test_a_log_of_a_higher_level_gets_no_reports_and_syslog_does(nginx):
    with udp_socket() as syslog:
        server = nginx(level="crit", main=f"error_log syslog:server=127.0.0.1:{syslog.getsockname()[1]};")
        server.get("/ok?block=1300")
        assert b"evcore: worker stalled" in syslog.recv(4096) and "evcore" not in server.log


@unsanitized
def test_it_makes_no_call_that_a_hardened_service_is_killed_for(nginx):
    calls = "ptrace perf_event_open process_vm_readv pidfd_getfd pipe2 memfd_create unshare setpriority bpf"
    server = nginx(wrapper=filtered("SECCOMP_RET_KILL_PROCESS", *calls.split()))
    for query, doing in [("spin=600000", "computing"), ("block=600", "blocked in")]:
        server.get(f"/ok?{query}")
        assert "probe_work" in stack(report(server, having=doing))
    assert CANNOT not in server.log


@unsanitized
@pytest.mark.parametrize(
    ("calls", "lack", "shown"),
    [
        ("timer_create", "the stack of a handler that computes", "request: "),
        ("clone3", "what a handler was doing", "handler: "),
        ("close_range", None, "probe_spin"),
    ],
)
def test_it_says_once_what_a_refused_call_keeps_from_it(nginx, calls, lack, shown):
    server = nginx(wrapper=filtered("SECCOMP_RET_ERRNO|EPERM", calls))
    for _ in range(2):
        server.get("/ok?spin=500000")
    wait_for(lambda: server.log.count("worker stalled") >= 2)
    assert shown in report(server)
    assert re.findall(f"{CANNOT} (.*), for want of", server.log) == [lack] * bool(lack)


@as_root
@unsanitized
def test_in_a_chroot(nginx):
    server = nginx(main="user root;")
    assert server.get("/probe/chroot") == "0"
    server.get("/ok?spin=600000")
    assert in_order(stack(report(server, having="spin=")), "^probe_spin$", "^ngx_http_core_run_phases$")
    with server.send("/ok?block=60000"):
        assert report(server, STUCK).endswith(fields("/ok?block=60000"))
    assert server.log.count(f"{CANNOT} where a handler is blocked") == 1
    kill_workers(server)


def test_the_line_is_rate_limited_and_the_counter_is_not(nginx):
    server = nginx(events="evcore_stall_threshold 15ms;")
    start = time.monotonic()
    for _ in range(30):
        server.get("/ok?block=20")
    (slot,) = json.loads(server.get("/json"))["slots"]
    assert slot["stalls"] >= 30 and slot["stall_seconds"] >= 0.6
    assert server.log.count("stalled") <= 5 + time.monotonic() - start
    time.sleep(1.1)
    server.get("/ok?block=20")
    assert server.logged(r" ms \(\d+ earlier ones not logged\)")


def test_with_the_threshold_off_there_is_no_report_and_no_thread(nginx):
    server = nginx(events="evcore_stall_threshold off;")
    server.get("/ok?block=200")
    assert json.loads(server.get("/json"))["slots"][0]["stalls"] == 0 and "evcore: worker" not in server.log
    assert len(os.listdir(f"/proc/{server.workers()[0]}/task")) == 1
