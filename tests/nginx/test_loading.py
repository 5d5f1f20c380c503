"""The module form coming and going, and starting beside other modules."""

import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from harness import MODULE, WRAPPER, Nginx, answerer, built_with, free_port, is_running, probe, receive, wait_for
from peers import REPLY, repeating


@pytest.mark.module_only
@pytest.mark.parametrize("listen", ["", "reuseport"], ids=["shared", "reuseport"])
def test_the_line_comes_and_goes_on_reload_with_no_request_dropped(nginx, upstream, listen):
    server = nginx(
        load=None, workers=2, listen=listen, server=f"location /p/ {{ proxy_pass http://127.0.0.1:{upstream.port}; }}"
    )
    with repeating(lambda: server.get("/probe/sleep?ms=2"), lambda: server.get("/probe/sleep?ms=20")) as served:
        for load in ("first", None, "last", "first", None):
            old, client, peer = server.workers(), server.send("/p/"), upstream.accept()
            server.reload(load=load)
            peer.sendall(REPLY)
            assert receive(client) == (200, "ok")
            wait_for(lambda: not set(old) & set(server.workers()), "the old workers to go")
            if load:
                wait_for(lambda: sum(slot["events"] > 0 for slot in json.loads(server.get("/json"))["slots"]) == 2)
            else:
                assert receive(server.send("/json"))[0] == 404
    assert served


@pytest.mark.module_only
@pytest.mark.parametrize("before, after", [(None, "first"), ("first", None), ("first", "last")])
def test_a_reload_that_fails_leaves_the_master_able_to_start_workers(nginx, before, after):
    server = nginx(load=before, expect="mistake|signal 9")
    server.configure(load=after, http="mistake;")
    os.kill(server.master, signal.SIGHUP)
    server.logged('unknown directive "mistake"')
    (worker,) = server.workers()
    os.kill(worker, signal.SIGKILL)
    server.logged(f"{worker} exited on signal 9")
    assert server.get("/probe/sleep?ms=10").startswith("timeout")
    assert receive(server.send("/json"))[0] == (200 if before else 404)


@pytest.mark.module_only
def test_a_binary_that_has_the_library_refuses_the_module(form):
    result = Nginx("patched", load="first").test_configuration()
    assert result.returncode == 1 and re.search(r"\[emerg\].*evcore.*already", result.stderr)


def test_timers_that_another_module_arms_as_the_worker_starts(nginx, load_order):
    server = nginx(probe=probe("stock"), http="probe_at_start;", **load_order)
    (worker,) = server.workers()
    wait_for(lambda: server.get("/probe/count") == "3", "the short timers")
    server.get("/probe/disarm")
    assert server.get("/probe/count") == "3"
    server.reload()
    wait_for(lambda: not is_running(worker), "the worker to exit, with its long timer cancelled")


def test_stream_has_its_variable_and_its_timeouts(nginx, upstream, load_order):
    lag, proxy = free_port(), free_port()
    stream = f"""server {{ listen 127.0.0.1:{lag}; return $evcore_loop_lag; }}
        server {{ listen 127.0.0.1:{proxy}; proxy_pass 127.0.0.1:{upstream.port}; proxy_timeout 100ms; }}"""
    server = nginx(stream=stream, **load_order)
    assert re.fullmatch(rb"\d+\.\d{3}", server.connect(lag).recv(16))
    assert server.connect(proxy).recv(16) == b""


def furnish(root, programs):
    """Copies programs into a directory, with the libraries that they need, each at its own path."""
    libraries = re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", *programs], text=True))
    for path in {*map(str, programs), *libraries, "/etc/passwd", "/etc/group"}:
        copy = Path(f"{root}{path}")
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)


@pytest.mark.skipif(os.geteuid() != 0, reason="chroot needs privilege")
@pytest.mark.skipif(bool(WRAPPER) or built_with("-fsanitize"), reason="the checkers need /proc")
def test_it_runs_in_a_chroot_with_no_proc(form):
    server = Nginx(form, workers=2, listen="reuseport")
    root = server.directory
    furnish(root, [server.binary, probe(form), *[MODULE] * (form == "module")])
    Path(f"{root}{root}").symlink_to("/")
    # The patched binary has not been installed, and the loader needs /proc to find the library beside it.
    server.wrapper = ["env", f"LD_LIBRARY_PATH={server.binary.parent}", "chroot", str(root)]
    with server:
        server.ready_workers()
        assert float(server.get("/probe/sleep?ms=50&spin=60000").split()[1]) > 49_000
        with server.held() as stuck:
            assert stuck not in {answerer(server.send("/ok")) for _ in range(20)}
        server.reload()
        server.ready_workers()
        assert {slot["active"]["scheduling"] for slot in json.loads(server.get("/json"))["slots"]} == {"prompt"}
        assert not re.findall(r"\[(?:alert|crit|emerg)\].*", server.log)
