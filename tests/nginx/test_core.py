"""nginx's everyday timers and processes, under every way of running the loop."""

import json
import re
import subprocess
import time

import pytest

from harness import BUILD, ROOT, Nginx, binary, is_running, preloading, probe, receive, version_text, wait_for
from peers import REPLY, seconds_until_closed

REPLACED = """ngx_event_timer_init ngx_event_add_timer ngx_event_del_timer ngx_event_find_timer
    ngx_event_expire_timers ngx_event_no_timers_left ngx_event_process_posted
    ngx_event_move_posted_next ngx_process_events_and_timers""".split()

MODES = {
    "epoll": {},
    "poll": {"events": "use poll;", "needs": "--with-poll_module"},
    "select": {"events": "use select;", "needs": "--with-select_module"},
    "accept_mutex": {"events": "accept_mutex on; accept_mutex_delay 20ms;", "workers": 2},
    "timer_resolution": {"main": "timer_resolution 50ms;"},
    "rbtree": {"events": "evcore_timers rbtree;"},
    "single": {"main": "master_process off;"},
}


@pytest.fixture(params=[f"{name} {order}" for name in MODES for order in ("prompt", "stock")])
def mode(request):
    name, order = request.param.split()
    pieces = dict(MODES[name])
    if pieces.pop("needs", "") not in version_text():
        pytest.skip(f"no {name} in this build")
    return pieces | {"events": f"{pieces.get('events', '')} evcore_scheduling {order};"}


def symbols(path, *options):
    listing = subprocess.run(["nm", *options, path], capture_output=True, text=True, check=True).stdout
    return {line.split()[-1] for line in listing.splitlines()}


def test_timeouts_limits_and_a_prebuilt_modules_sleep(nginx, upstream, mode):
    server = nginx(
        probe=probe("stock"),
        http="limit_req_zone $server_port zone=z:32k rate=5r/s; keepalive_timeout 500ms;",
        server=f"""
            location /proxy {{ proxy_pass http://127.0.0.1:{upstream.port}; proxy_read_timeout 400ms; }}
            location /limited {{ limit_req zone=z burst=9; empty_gif; }}""",
        **mode,
    )
    # timer_resolution's clock is as old as the process until its first step.
    server.get("/probe/sleep?ms=1")
    start = time.monotonic()
    idle, silent, sleeper = (server.send(path) for path in ("/ok", "/proxy", "/probe/sleep?ms=300"))
    limited = [server.send("/limited") for _ in range(4)]

    def is_after(seconds):
        # Under stock scheduling it may then be a step old, or two if the alarm is late.
        stale = 0.11 if "timer_resolution" in mode.get("main", "") else 0.06
        return time.monotonic() - start >= seconds - (0.001 if "prompt" in mode["events"] else stale)

    assert receive(idle)[0] == 200
    assert receive(sleeper)[1].startswith("timeout") and is_after(0.3)
    assert receive(silent)[0] == 504 and is_after(0.4)
    assert seconds_until_closed(idle) < 5 and is_after(0.5)
    assert [receive(client)[0] for client in limited] == [200] * 4 and is_after(0.6)


def test_a_reload_lets_requests_finish_and_the_old_worker_exit(nginx, upstream, mode):
    if "master_process" in mode.get("main", ""):
        pytest.skip("no worker to replace")
    server = nginx(server=f"location /proxy {{ proxy_pass http://127.0.0.1:{upstream.port}; }}", **mode)
    old = server.workers()
    server.get("/probe/arm?n=10&ms=3600000&cancelable=1")
    client, sleeper = server.send("/proxy"), server.send("/probe/sleep?ms=600")
    peer = upstream.accept()
    server.get("/ok")
    server.reload()
    peer.sendall(REPLY)
    assert receive(client) == (200, "ok") and receive(sleeper)[0] == 200
    wait_for(lambda: not any(map(is_running, old)), "the old workers to exit")
    assert int(server.get("/ok").split()[1]) not in old


@pytest.mark.parametrize("name", ["ngx_http_debug_timer_module", "ngx_lua_ipc_module"])
def test_a_module_that_walks_the_tree_at_any_time_gets_one_from_the_start(nginx, name):
    server = nginx(probe=probe("stock", f"-DPROBE_MODULE={name}"))
    assert f"because {name} walks the timer tree" in server.log
    assert json.loads(server.get("/json"))["slots"][0]["active"]["timers"] == "rbtree"


@pytest.mark.parametrize("scheduling", ["prompt", "stock"])
def test_handlers_count_as_busy_time_when_another_module_wraps_the_event_method(nginx, scheduling):
    server = nginx(events=f"evcore_scheduling {scheduling};")
    server.get("/probe/wrap")
    assert server.get("/probe/sleep?ms=10&nap=300000").startswith("timeout")
    assert json.loads(server.get("/json"))["slots"][0]["busy_seconds"] >= 0.3


def test_the_accept_mutex_passes_to_a_worker_that_is_free(nginx):
    server = nginx(workers=2, events="accept_mutex on; accept_mutex_delay 20ms;")
    wait_for(lambda: len(json.loads(server.get("/json"))["slots"]) == 2)
    blocked = server.block(1500)
    assert server.get("/ok") != receive(blocked)[1]


@pytest.mark.needs("--with-threads")
def test_a_thread_pool_wakes_the_loop(nginx, mode):
    if "use " in mode["events"]:
        pytest.skip("nginx has thread pools only with epoll")
    server = nginx(server="location /file { aio threads; output_buffers 1 4k; }", **mode)
    (server.directory / "file").write_text("x" * 100_000)
    assert len(server.get("/file")) == 100_000


def test_the_cache_manager_evicts_on_its_timer(nginx, upstream):
    server = nginx(
        http="proxy_cache_path cache keys_zone=c:64k inactive=1s;",
        server=f"location /c {{ proxy_pass http://127.0.0.1:{upstream.port}; proxy_cache c; proxy_cache_valid 1h; }}",
    )
    client = server.send("/c")
    upstream.accept().sendall(REPLY)
    assert receive(client)[0] == 200
    wait_for(lambda: list((server.directory / "cache").iterdir()), "the entry")
    # A manager that started with an empty cache sleeps for ten seconds.
    server.reload()
    wait_for(lambda: not list((server.directory / "cache").iterdir()), "its eviction")
    wait_for(lambda: [slot["active"]["workers"] for slot in json.loads(server.get("/json"))["slots"]] == [1])


@pytest.mark.patched_only
def test_the_library_defines_the_replaced_functions_and_the_binary_does_not(form):
    library = BUILD / "patched/objs/libngx_evcore.so"
    header = re.sub(r"/\*.*?\*/", "", (ROOT / "include/ngx_evcore.h").read_text(), flags=re.S)
    documented = set(re.findall(r"^(?!typedef)\w[\w *]*?\b(ngx_\w+)[(;]", header, re.M))
    assert symbols(library, "-D", "--defined-only") == documented >= set(REPLACED)
    assert not symbols(binary(form), "--defined-only") & set(REPLACED)
    assert not [name for name in symbols(library, "-D", "--undefined-only") if name.startswith("ngx_")]
    assert re.search(r"built with ngx-evcore \d+\.\d+\.\d+\n", version_text())


@pytest.mark.patched_only
def test_a_library_for_other_layouts_stops_nginx(form):
    server = Nginx(wrapper=preloading(ROOT / "tests/nginx/other_layout.c"))
    result = server.test_configuration()
    assert result.returncode == 1
    assert re.search(r"\[emerg\].*ngx_event_t\.cancelable is bit \d+ in nginx.*--with-evcore=DIR", result.stderr)
    with pytest.raises(RuntimeError, match="ngx_event_t.cancelable"):
        server.start()


def test_both_modes_change_on_reload(nginx):
    server = nginx()
    for scheduling, timers in [("stock", "rbtree"), ("prompt", "wheel")]:
        (old,) = server.workers()
        server.reload(events=f"evcore_scheduling {scheduling}; evcore_timers {timers};")
        wait_for(lambda: old not in server.workers(), "the old worker to go")
        active = json.loads(server.get("/json"))["slots"][0]["active"]
        assert (active["scheduling"], active["timers"]) == (scheduling, timers)


@pytest.mark.needs("--with-debug")
def test_stock_scheduling_writes_stocks_debug_lines(nginx):
    def lines(server):
        client = server.connect()
        for path in ("/ok", "/probe/sleep?ms=50", "/ok"):
            receive(server.send(path, client))
            time.sleep(0.1)
        ours = re.findall(
            r"\] \d+#\d+: (?:\*\d+ )?((?:event timer|timer delta|epoll(?: timer|:)|(?:delete )?post).*)", server.log
        )
        return {re.sub(r"\b(?:[0-9A-F]{16}|\d+)\b", "N", line) for line in ours}

    pieces = {"level": "debug", "workers": 2}
    stock = lines(nginx("stock", events="accept_mutex on;", **pieces))
    assert len(stock) >= 8
    assert lines(nginx(events="accept_mutex on; evcore_scheduling stock;", **pieces)) == stock
