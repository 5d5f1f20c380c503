"""A module's mistake costs one line in the log, and the worker goes on."""

import contextlib
import re

import pytest

from harness import WRAPPER, built_with, is_running, probe, receive, wait_for

HANDLER = r".*handler: probe_(mistaken|endless)_handler \(\S+module\.so\+0x"


@pytest.fixture
def check(nginx, headers):
    def run(action, line, **pieces):
        server = nginx(probe=probe(headers), expect="evcore: ", **pieces)
        worker = server.get("/ok")
        assert server.get(f"/probe/{action}") == "done"
        server.logged(line)
        assert server.get("/probe/sleep?ms=100").startswith("timeout")
        assert server.get("/ok") == worker
        assert len(re.findall(line, server.log)) == 1
        return server

    return run


@pytest.mark.patched_only
@pytest.mark.parametrize("store", ["wheel", "rbtree"])
@pytest.mark.parametrize(
    "action, line, fires",
    [
        ("cancel_twice", "cancel of a timer that is not armed" + HANDLER, False),
        ("init_twice", r"timers initialised twice, \d+ armed timers dropped", False),
        ("teardown", "timer armed during the teardown of the pool that holds it" + HANDLER, False),
        ("teardown?outside=1", "probe: fired", True),
    ],
    ids=["cancel_twice", "init_twice", "teardown", "teardown outside"],
)
def test_a_mistake(check, store, action, line, fires):
    server = check(action, line, events=f"evcore_timers {store};")
    assert ("probe: fired" in server.log) == fires


@pytest.mark.parametrize("store", ["wheel", "rbtree"])
@pytest.mark.parametrize("ms, kind", [(-5, "negative"), (9223372036854775000, "absurdly large")])
def test_a_wrong_delay(check, store, ms, kind):
    server = check(f"delay?ms={ms}", f"{kind} delay" + HANDLER, events=f"evcore_timers {store};")
    assert ("probe: fired" in server.log) == (ms < 0)


@pytest.mark.parametrize("scheduling", ["prompt", "stock"])
def test_rearming_without_end(check, scheduling):
    check("endless", "re-armed without end" + HANDLER, events=f"evcore_scheduling {scheduling};")


@pytest.mark.patched_only
def test_arming_from_the_configuration_phase_and_init_module(check):
    server = check("cancel_early", "before the timers are initialised" + HANDLER, http="probe_early;")
    server.reload()
    assert server.get("/ok") and server.log.count("probe: fired") == 1


@pytest.mark.skipif(bool(WRAPPER) or built_with("--with-debug"), reason="these read the log, on stock too")
def test_an_event_whose_log_is_gone_does_no_harm(check):
    check("lost_log", r"stalled.*handler: probe_slow_handler(, stack: [^,]*)?\n")


@pytest.mark.patched_only
@pytest.mark.parametrize(
    "action, word",
    [("freed", "freed"), ("freed_with_pool", "freed"), ("reused", "freed"), ("zeroed", "zeroed"), ("copied", "copied")],
)
def test_the_ledger_names_an_event_that_was_destroyed_while_armed(check, action, word):
    if action == "freed" and (WRAPPER or built_with("-fsanitize")):
        pytest.skip("the sanitizer's own allocator reports this one")
    server = check(action, f"event was {word}" + HANDLER, events="evcore_ledger on;")
    assert server.log.count("probe: fired") == (action in ("reused", "copied"))


@pytest.mark.skipif(bool(WRAPPER) or built_with("-fsanitize"), reason="the checker reports these first")
@pytest.mark.parametrize("how", ["free=1", "fill=0", "fill=165"])
def test_without_the_ledger_a_destroyed_event_never_stops_other_timers_in_silence(nginx, headers, how):
    server = nginx(probe=probe(headers), expect="evcore: |exited on signal")
    (worker,), (client,) = server.workers(), server.kept()
    receive(server.send(f"/probe/amid?{how}", client))

    def all_fired():
        with contextlib.suppress(ConnectionError):
            return int(receive(server.send("/probe/count", client))[1] or 0) >= 9

    wait_for(lambda: all_fired() or not is_running(worker), "the other timers to fire, or the worker to end")
    if not is_running(worker):
        server.logged(rf"{worker} exited on signal")
    assert server.get("/probe/sleep?ms=10").startswith("timeout")


def test_a_panic_reaches_the_log_and_the_worker_is_replaced(nginx):
    server = nginx(expect="evcore: panicked|signal 6")
    worker = server.get("/ok")
    server.get("/probe/no_handler")
    server.logged(r"\[alert\].*evcore: panicked at src/\S+ an event has no handler\n(?s:.*)exited on signal 6")
    assert server.get("/ok") != worker
