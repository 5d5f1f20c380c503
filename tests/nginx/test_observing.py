"""Known stalls, timers and lateness, read back from the status page, Prometheus and gdb."""

import json
import os
import re
import signal
import subprocess
import time
import urllib.request
from urllib.parse import quote

import pytest

from harness import ROOT, UNPACKED, WRAPPER, built_with, free_port, is_running, receive, stopped, wait_for
from peers import REPLY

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
def test_known_figures_survive_a_reload_and_a_killed_worker(pair, form):
    pair.get("/probe/arm?n=1000&ms=3600000&cancelable=1")
    pair.get("/ok?block=1100")
    # Seven timers come due while the handler that armed them has 1.1 s still to run.
    pair.get("/probe/arm?n=7&ms=10&reply_spin=1110000")
    wait_for(lambda: total(pair, "timers_fired") == 7)
    if form == "patched":
        wait_for(lambda: 1000 <= total(pair, "timers_armed", "active") <= 1003)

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
    victim = pair.ready_workers()[0]
    os.kill(victim, signal.SIGKILL)
    pair.expect = "signal 9"
    wait_for(lambda: victim not in pair.workers() and total(pair, "workers", "active") == 2)

    assert figures() == expected
    wait_for(lambda: total(pair, "timers_armed", "active") <= 3)
    after = samples(pair)
    counters = [series for series in before if re.search("_(total|count|sum|bucket){", series) and "pid=" not in series]
    assert all(after[series] >= before[series] for series in counters)
    assert total(pair, "worker_restarts") == 1
    assert set(re.findall(r'slot="(\d+)"', "".join(after))) == {"0", "1"}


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
def test_time_is_counted_by_handler(nginx):
    server = nginx()
    server.get("/ok?block=300")
    server.get("/probe/arm?n=2&ms=1&timer_spin=110000")
    wait_for(lambda: total(server, "timers_fired") == 2)
    (slot,) = slots(server)
    spent = slot["handler_seconds"]
    assert spent["ngx_http_wait_request_handler"] >= 0.3 and spent["probe_count_handler"] >= 0.2
    assert 0.5 <= slot["stall_seconds"] <= sum(spent.values()) <= slot["busy_seconds"]
    series = 'nginx_evcore_handler_seconds_total{slot="0",handler="probe_count_handler"}'
    assert samples(server)[series] == spent["probe_count_handler"]


def test_each_process_has_its_pid_and_only_its_own_busy_time(nginx):
    server = nginx(expect="signal 9")
    server.get("/ok?block=2000")
    # The time counts once the worker has polled again.
    server.get("/ok")
    (old,) = server.workers()
    os.kill(old, signal.SIGKILL)
    wait_for(lambda: not is_running(old))
    (slot,), (new,) = slots(server), server.workers()
    (process,) = slot["active"]["processes"]
    assert process["pid"] == new and process["busy_seconds"] <= slot["busy_seconds"] - 2
    assert slot["worker_restarts"] == 1
    assert samples(server)[f'nginx_evcore_worker_info{{slot="0",state="active",pid="{new}"}}'] == 1


def test_the_accept_queue_of_a_stopped_worker_shows_from_another(nginx, tmp_path):
    port, unix = free_port(), f"server {{ listen unix:{tmp_path}/socket; }}"
    server = nginx(
        workers=2,
        events="evcore_balance off;",
        http=f"server {{ listen 127.0.0.1:{port} reuseport backlog=99; }} {unix}",
    )
    with stopped(server.ready_workers()[0]):
        clients = [server.connect(port) for _ in range(40)]
        queues = f'nginx_evcore_listener_queue{{address="127.0.0.1:{port}",slot="%d"}}'
        wait_for(lambda: min(samples(server)[queues % slot] for slot in (0, 1)) == 0, "one queue to be emptied")
        page = json.loads(server.get("/json"))
    *own, shared = sorted(page["listeners"], key=lambda listener: listener.get("slot", 2))
    assert shared == {"address": f"127.0.0.1:{server.port}", "queue": 0, "queue_limit": shared["queue_limit"]}
    assert [(listener["slot"], listener["queue_limit"]) for listener in own] == [(0, 99), (1, 99)]
    assert 0 < sum(listener["queue"] for listener in own) < len(clients)


def test_connections_and_accepts_are_counted_and_armed_timers_where_they_are_known(nginx, form):
    server = nginx()
    (before,) = slots(server)
    clients = server.kept(20)
    wait_for(lambda: 20 <= total(server, "connections", "active") - before["active"]["connections"] + 1 <= 22)
    assert total(server, "accepts") > before["accepts"] + len(clients)
    assert ("timers_armed" in before["active"]) == ("timers_armed" in server.get("/metrics")) == (form == "patched")


def test_a_lingering_worker_is_shown_and_says_what_holds_it(nginx, form):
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
    assert samples(server).get('nginx_evcore_timers_armed{slot="0",state="shutting_down"}') == {"patched": 9}.get(form)
    assert total(server, "workers", "shutting_down") == total(server, "workers", "active") == 1
    sleeper.close()


def test_the_pages_have_their_types_and_no_addresses(pair):
    for path, content_type in [("/json", "application/json"), ("/metrics", "text/plain; version=0.0.4; charset=utf-8")]:
        with urllib.request.urlopen(f"http://127.0.0.1:{pair.port}{path}") as response:
            assert response.headers["Content-Type"] == content_type
            assert not re.search(r"0x[0-9a-f]{8}|(?<![.\d])\d{11}", response.read().decode())
    page = pair.get("/metrics")
    assert re.search(
        r'^nginx_evcore_info{slot="1",state="active",version="[\d.]+",scheduling="\w+",timers="wheel"} 1$', page, re.M
    )
    subprocess.run([UNPACKED / "usr/bin/promtool", "check", "metrics"], input=page, text=True, check=True)


def test_the_example_alerts():
    subprocess.run([UNPACKED / "usr/bin/promtool", "test", "rules", ROOT / "tests/nginx/alerts_test.yml"], check=True)


@native
def test_prometheus_answers_the_dashboard_and_alerts_when_every_worker_is_stuck(nginx, spawn, tmp_path):
    server, port = nginx(), free_port()
    job = {"job_name": "nginx", "scrape_interval": "1s", "static_configs": [{"targets": [f"127.0.0.1:{server.port}"]}]}
    rules = {"global": {"evaluation_interval": "1s"}, "rule_files": [str(ROOT / "examples/alerts.yml")]}
    (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]} | rules))
    options = [f"--config.file={tmp_path}/prometheus.yml", f"--storage.tsdb.path={tmp_path}", "--log.level=error"]
    spawn(UNPACKED / "usr/bin/prometheus", *options, f"--web.listen-address=127.0.0.1:{port}")

    def query(expression):
        expression = expression.replace("$instance", ".+").replace("$__rate_interval", "1m")
        try:
            with urllib.request.urlopen(f"http://127.0.0.1:{port}/api/v1/query?query={quote(expression)}") as response:
                return json.load(response)["data"]["result"]
        except OSError:
            return None

    wait_for(lambda: query("rate(nginx_evcore_stalls_total[1m])"), "two scrapes", 60)
    server.get("/ok?block=150")
    dashboard = json.loads((ROOT / "examples/grafana.json").read_text())
    expressions = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    assert len(expressions) > 10 and not [expression for expression in expressions if not query(expression)]
    metric, label = re.findall(r"\w+", dashboard["templating"]["list"][1]["query"])[1:]
    assert query(metric)[0]["metric"][label] == f"127.0.0.1:{server.port}"

    # A metric that is misspelt in a rule would pass the rule's own test, and never fire.
    assert all(map(query, re.findall(r"nginx_evcore_\w+", (ROOT / "examples/alerts.yml").read_text())))
    wait_for(lambda: query('ALERTS{alertname="NginxWorkerStalled"}'), "the stall's alert")
    with server.held():
        wait_for(lambda: query('ALERTS{alertname="NginxNotAnswering"}'), "the alert that nginx does not answer")


@native
@pytest.mark.skipif(os.geteuid() != 0, reason="attaching to a worker needs privilege")
@pytest.mark.parametrize("store", ["wheel", "rbtree"])
def test_gdb_lists_the_timers_of_a_live_worker_and_of_its_core(nginx, form, tmp_path, store):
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
            # A module that is built for stock nginx cannot mark its timers.
            *[("tick" if form == "patched" else "timeout", "no", "probe_count_handler")] * 2,
            ("timeout", "no", "ngx_http_keepalive_handler"),
            *[("timeout", "yes", "probe_count_handler")] * 3,
        ], output
        assert "\n6 timers\n" in output
        assert re.search(r"(?s)ngx_evcore::worker.*ngx_worker_process_cycle.*main", output)
