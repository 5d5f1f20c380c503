"""Known stalls, timers and lateness, read back from the status page, the log and gdb."""

import json
import os
import re
import signal
import subprocess
import time
import urllib.request

import pytest

from harness import ROOT, UNPACKED, WRAPPER, built_with, cpu_seconds, free_port, probe, receive, wait_for
from peers import REPLY, Http2

STALL = r"\[warn\].*evcore: worker stalled for (\d+) ms, ([\w ]+), event: (\w+), handler: (\w+) \((\S+)\+(0x\w+)\)(.*)"

native = pytest.mark.skipif(bool(WRAPPER), reason="needs nginx itself as the process, at its own speed")


def slots(server):
    return json.loads(server.get("/json"))["slots"]


def total(server, name, state=None):
    return sum((slot.get(state, {}) if state else slot).get(name, 0) for slot in slots(server))


def samples(server):
    lines = [line.rsplit(" ", 1) for line in server.get("/metrics").splitlines() if not line.startswith("#")]
    return {series: float(value) for series, value in lines}


@pytest.fixture(params=["prompt", "stock"])
def pair(request, nginx):
    """Two workers, both started."""
    server = nginx(workers=2, events=f"evcore_scheduling {request.param}; evcore_stall_threshold 1s;")
    wait_for(lambda: total(server, "workers", "active") == 2)
    return server


@native
def test_known_figures_survive_a_reload_and_a_killed_worker(pair):
    pair.get("/probe/arm?n=1000&ms=3600000&cancelable=1")
    pair.get("/ok?block=1100")
    # Seven timers come due while the handler that armed them has 1.1 s still to run.
    pair.get("/probe/arm?n=7&ms=10&reply_spin=1110000")
    wait_for(lambda: total(pair, "timers_fired") == 7 and 1000 <= total(pair, "timers_armed", "active") <= 1003)

    def figures():
        late = [slot["timer_lateness_seconds"] for slot in slots(pair)]
        within = {le: sum(b["count"] for h in late for b in h["buckets"] if b["le"] == le) for le in (1, 5)}
        loops = [slot["loop_duration_seconds"] for slot in slots(pair)]
        long_loops = sum(h["count"] - b["count"] for h in loops for b in h["buckets"] if b["le"] == 1)
        return total(pair, "stalls"), total(pair, "timers_fired"), within, long_loops

    expected = (2, 7, {1: 0, 5: 7}, 2)
    wait_for(lambda: figures() == expected, "the figures")
    before = samples(pair)

    old = set(pair.workers())
    pair.reload()
    wait_for(lambda: old.isdisjoint(pair.workers()), "the old workers to go")
    victim = pair.workers()[0]
    os.kill(victim, signal.SIGKILL)
    pair.expect = "signal 9"
    wait_for(lambda: victim not in pair.workers() and total(pair, "workers", "active") == 2)

    assert figures() == expected
    wait_for(lambda: total(pair, "timers_armed", "active") <= 3)
    after = samples(pair)
    assert after.keys() == before.keys()
    assert all(after[series] >= before[series] for series in before if re.search("_(total|count|sum|bucket){", series))
    assert {re.search(r'slot="(\d+)"', series)[1] for series in after} == {"0", "1"}


def test_a_worker_that_is_stuck_now_shows_from_another(pair):
    blocked = pair.block(3000)
    wait_for(lambda: total(pair, "current_handler_seconds", "active") > 0.5)
    assert total(pair, "busy_seconds") > 0.5
    receive(blocked)
    wait_for(lambda: total(pair, "current_handler_seconds", "active") < 0.5)


def test_busy_and_idle_time_add_up_to_the_time_that_passed(nginx):
    server = nginx(main="master_process off;")
    start, (before,) = time.monotonic(), slots(server)
    server.get("/ok?spin=300000")
    time.sleep(1)
    (after,), elapsed = slots(server), time.monotonic() - start
    busy, idle = (after[name] - before[name] for name in ("busy_seconds", "idle_seconds"))
    assert busy >= 0.3 and idle >= 0.4 and busy + idle <= elapsed
    assert after["events"] > before["events"]


def test_a_timeout_that_was_due_and_then_met_is_counted(nginx, upstream):
    server = nginx(server=f"location /p {{ proxy_pass http://127.0.0.1:{upstream.port}; proxy_read_timeout 500ms; }}")
    client, peer = server.send("/p"), upstream.accept()
    server.block(800)
    peer.sendall(REPLY)
    assert receive(client)[0] == 200 and total(server, "timeouts_met") == 1


@native
@pytest.mark.parametrize("case", ["request", "upstream", "http2", "timer"])
def test_a_stall_names_its_handler_and_its_client(nginx, upstream, h2_listen, case):
    port, log = free_port(), "access_log access.log c;"
    server = nginx(
        events="evcore_stall_threshold 400ms;",
        http=f"""log_format c $connection;
                 server {{ {log} listen 127.0.0.1:{port} {h2_listen[0]}; {h2_listen[1]} return 200; }}""",
        server=f"{log} location /p {{ proxy_pass http://127.0.0.1:{upstream.port}; }}",
    )
    (worker,) = server.workers()
    cpu_before = cpu_seconds(worker)
    if case == "request":
        server.get("/ok?block=500")
        expected = ("off the CPU", "read", "ngx_http_wait_request_handler")
    elif case == "upstream":
        client = server.send("/p?reply_spin=500000")
        upstream.accept().sendall(REPLY)
        receive(client)
        expected = ("computing", "read", "ngx_http_upstream_handler")
    elif case == "http2":
        client = Http2(port)
        client.request("/")
        client.status()
        client.request("/?block=500")
        client.status()
        expected = ("off the CPU", "read", "ngx_http_v2_idle_handler")
    else:
        server.get("/probe/sleep?ms=10&reply_spin=500000")
        expected = ("computing", "timer", "probe_wait_timer_handler")

    msec, state, *found, path, offset, rest = server.logged(STALL).groups()
    assert 500 <= int(msec) < 5000 and tuple(found) == expected[1:]
    # On a busy machine, a handler that computes may well be off the CPU for most of its time.
    was_starved = cpu_seconds(worker) - cpu_before < 0.7 * int(msec) / 1000
    assert state == expected[0] or expected[0] == "computing" and was_starved
    assert rest == f", connection: *{(server.directory / 'access.log').read_text().split()[-1]}"
    assert subprocess.check_output(["addr2line", "-f", "-i", "-e", path, offset], text=True).split()[-2] == expected[2]


@native
@pytest.mark.parametrize("pool", [512, 112], ids=["log in a block", "log on its own"])
def test_a_stall_names_a_client_whose_connection_the_handler_closed(nginx, pool):
    scribble = "GLIBC_TUNABLES=glibc.malloc.tcache_count=0:glibc.malloc.perturb=165"
    server = nginx(
        wrapper=["env", scribble],
        server=f"connection_pool_size {pool}; location /c {{ keepalive_timeout 0; return 200 $connection; }}",
    )
    number = server.get("/c?block=150")
    assert server.logged(rf"stalled .*, connection: \*{number}\n")


def test_a_stripped_handler_is_given_by_object_and_offset(nginx):
    server = nginx(probe=probe("stock", "-s"))
    server.get("/probe/arm?n=1&ms=1&timer_spin=200000")
    assert server.logged(r"event: timer, handler: /\S+/module\.so\+0x[0-9a-f]+\n")


@native
def test_the_line_is_rate_limited_and_the_counter_is_not(nginx):
    server = nginx(events="evcore_stall_threshold 15ms;")
    for _ in range(30):
        server.get("/ok?block=20")
    assert total(server, "stalls") >= 30 and server.log.count("stalled") < 15
    time.sleep(1.1)
    server.get("/ok?block=20")
    assert server.logged(r", \d+ earlier ones not logged")


def test_the_threshold_can_be_off(nginx):
    server = nginx(events="evcore_stall_threshold off;")
    server.get("/ok?block=200")
    assert total(server, "stalls") == 0 and "stalled" not in server.log


def test_a_lingering_worker_is_shown_and_says_what_holds_it(nginx):
    # nginx 1.22 complains of the request that is still open when it is stopped.
    server = nginx(expect="left in connection|aborting")
    server.get("/probe/arm?n=3&ms=500000")
    server.get("/probe/arm?n=5&ms=900000&cancelable=1")
    sleeper = server.send("/probe/sleep?ms=100000")
    server.get("/ok")
    server.reload()
    assert server.logged(
        r"still shutting down after \d+ s, held by 4 timers, latest deadline in 4\d{5} ms: "
        r"3 of probe_count_handler \S+, latest in 4\d{5} ms; 1 of probe_wait_timer_handler \S+, latest in \d{5} ms\n"
    )
    assert samples(server)['nginx_evcore_timers_armed{slot="0",state="shutting_down"}'] == 9
    assert total(server, "workers", "shutting_down") == total(server, "workers", "active") == 1
    sleeper.close()


@native
@pytest.mark.parametrize("scheduling", ["prompt", "stock"])
def test_lag_counts_the_wait_in_the_kernel_and_can_shed_load(nginx, scheduling):
    port = free_port()
    server = nginx(
        events=f"evcore_scheduling {scheduling};",
        http=r"map $evcore_loop_lag $late { ~^0\.[0-4] 0; default 1; }",
        server="location /lag { if ($late) { return 503 $evcore_loop_lag; } return 200 $evcore_loop_lag; }",
        stream=f"server {{ listen 127.0.0.1:{port}; return $evcore_loop_lag; }}",
    )
    old = server.send("/ok")
    receive(old)
    server.block(800)
    waiting = [server.send("/lag", old), server.send("/lag")]
    assert 0.8 <= float(server.connect(port).recv(16)) < 3
    for status, lag in map(receive, waiting):
        assert status == 503 and 0.8 <= float(lag) < 3
    server.get("/ok?block=800")
    # Time for the worker to fall asleep, which is how it learns that nothing has been waiting.
    time.sleep(0.5)
    assert float(server.get("/lag")) < 0.4


def test_the_pages_have_their_types_and_no_addresses(pair):
    for path, content_type in [("/json", "application/json"), ("/metrics", "text/plain; version=0.0.4; charset=utf-8")]:
        with urllib.request.urlopen(f"http://127.0.0.1:{pair.port}{path}") as response:
            assert response.headers["Content-Type"] == content_type
            assert not re.search(r"0x|pid|(?<![.\d])\d{11}", response.read().decode())
    page = pair.get("/metrics")
    assert re.search(
        r'^nginx_evcore_info{slot="1",state="active",version="[\d.]+",scheduling="\w+",timers="wheel"} 1$', page, re.M
    )
    subprocess.run([UNPACKED / "usr/bin/promtool", "check", "metrics"], input=page, text=True, check=True)


def test_the_example_alerts():
    subprocess.run([UNPACKED / "usr/bin/promtool", "test", "rules", ROOT / "tests/nginx/alerts_test.yml"], check=True)


@native
def test_prometheus_scrapes_it(nginx, spawn, tmp_path):
    server, port = nginx(), free_port()
    server.get("/ok?block=150")
    job = {"job_name": "nginx", "scrape_interval": "1s", "static_configs": [{"targets": [f"127.0.0.1:{server.port}"]}]}
    (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    options = [f"--config.file={tmp_path}/prometheus.yml", f"--storage.tsdb.path={tmp_path}", "--log.level=error"]
    spawn(UNPACKED / "usr/bin/prometheus", *options, f"--web.listen-address=127.0.0.1:{port}")

    def query():
        try:
            with urllib.request.urlopen(
                f"http://127.0.0.1:{port}/api/v1/query?query=nginx_evcore_stalls_total"
            ) as response:
                return json.load(response)["data"]["result"]
        except OSError:
            return None

    (series,) = wait_for(query, "a scrape", 60)
    assert series["metric"]["slot"] == "0" and int(series["value"][1]) >= 1


@native
@pytest.mark.skipif(os.geteuid() != 0, reason="attaching to a worker needs privilege")
@pytest.mark.parametrize("store", ["wheel", "rbtree"])
def test_gdb_lists_the_timers_of_a_live_worker_and_of_its_core(nginx, tmp_path, store):
    if built_with("-fsanitize"):
        pytest.skip("the core of a sanitized process is terabytes long")
    server = nginx(events=f"evcore_timers {store};")
    for query in ("n=2&ms=60000&kind=1", "n=3&ms=3600000&cancelable=1"):
        server.get(f"/probe/arm?{query}")
    with server.send("/ok") as idle:
        receive(idle)

        def gdb(*arguments):
            script = ROOT / "tools/ngx_evcore_gdb.py"
            command = ["gdb", "-batch", "-nx", "-x", script, "-ex", "ngx-timers", "-ex", "bt", *arguments]
            return subprocess.check_output(command, text=True, stderr=subprocess.STDOUT)

        live = gdb("-ex", f"gcore {tmp_path}/core", "-p", str(server.workers()[0]))
    for output in (live, gdb(server.binary, tmp_path / "core")):
        assert re.findall(r"^ +\d+  (\w+) +(yes|no) +0x\w+  0x\w+ <(\w+)>", output, re.M) == [
            *[("pacing", "no", "probe_count_handler")] * 2,
            ("timeout", "no", "ngx_http_keepalive_handler"),
            *[("unmarked", "yes", "probe_count_handler")] * 3,
        ], output
        assert re.search(r"(?s)ngx_evcore::event_loop.*ngx_worker_process_cycle.*main", output)
