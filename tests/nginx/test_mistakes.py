"""A module's mistake costs one line in the log, and the worker goes on."""

import re

import pytest

from harness import WRAPPER, built_with, probe

HANDLER = r".*handler: probe_(mistaken|endless)_handler \(\S+module\.so\+0x"


@pytest.fixture(params=["stock", "patched"], ids=["prebuilt", "rebuilt"])
def check(request, nginx):
    def run(action, line, **pieces):
        server = nginx(probe=probe(request.param), expect="evcore: ", **pieces)
        worker = server.get("/ok")
        assert server.get(f"/probe/{action}") == "done"
        server.logged(line)
        assert server.get("/probe/sleep?ms=100").startswith("timeout")
        assert server.get("/ok") == worker
        assert len(re.findall(line, server.log)) == 1
        return server

    return run


@pytest.mark.parametrize("store", ["wheel", "rbtree"])
@pytest.mark.parametrize(
    "action, line, fires",
    [
        ("cancel_twice", "cancel of a timer that is not armed" + HANDLER, False),
        ("init_twice", r"timers initialised twice, \d+ armed timers dropped", False),
        ("teardown", "timer armed during the teardown of the pool that holds it" + HANDLER, False),
        ("teardown?outside=1", "probe: fired", True),
        ("delay?ms=-5", "negative delay" + HANDLER, True),
        ("delay?ms=9223372036854775000", "absurdly large delay" + HANDLER, False),
    ],
)
def test_a_mistake(check, store, action, line, fires):
    server = check(action, line, events=f"evcore_timers {store};")
    assert ("probe: fired" in server.log) == fires


@pytest.mark.parametrize("scheduling", ["prompt", "stock"])
def test_rearming_without_end(check, scheduling):
    check("endless", "re-armed without end" + HANDLER, events=f"evcore_scheduling {scheduling};")


def test_arming_from_the_configuration_phase_and_init_module(check):
    server = check("cancel_early", "before the timers are initialised" + HANDLER, http="probe_early;")
    server.reload()
    assert server.get("/ok") and server.log.count("probe: fired") == 1


@pytest.mark.skipif(bool(WRAPPER) or built_with("--with-debug"), reason="these read the log, on stock too")
def test_an_event_whose_log_is_gone_does_no_harm(check):
    check("lost_log", r"stalled.*handler: probe_slow_handler \S+\n")


@pytest.mark.needs("--with-debug")
@pytest.mark.parametrize(
    "action, word",
    [("freed", "freed"), ("freed_with_pool", "freed"), ("reused", "freed"), ("zeroed", "zeroed"), ("copied", "copied")],
)
def test_a_debug_build_names_an_event_that_was_destroyed_while_armed(check, action, word):
    if action == "freed" and (WRAPPER or built_with("-fsanitize")):
        pytest.skip("the sanitizer's own allocator reports this one")
    server = check(action, f"event was {word}" + HANDLER)
    assert server.log.count("probe: fired") == (action in ("reused", "copied"))


def test_a_panic_reaches_the_log_and_the_worker_is_replaced(nginx):
    server = nginx(expect="evcore: panicked|signal 6")
    worker = server.get("/ok")
    server.get("/probe/no_handler")
    server.logged(r"\[alert\].*evcore: panicked at src/\S+ an event has no handler\n(?s:.*)exited on signal 6")
    assert server.get("/ok") != worker
