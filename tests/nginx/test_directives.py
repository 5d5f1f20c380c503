"""What `nginx -t` says of the directives."""

import json
import re

import pytest

from harness import Nginx


def wrong(value, directive, choices):
    return f'invalid value "{value}" in "{directive}" directive, it must be {choices}'


@pytest.mark.parametrize(
    "block, text, message",
    [
        ("events", "evcore_scheduling fast;", wrong("fast", "evcore_scheduling", '"prompt" or "stock"')),
        ("events", "evcore_timers heap;", wrong("heap", "evcore_timers", '"wheel" or "rbtree"')),
        ("events", "evcore_balance auto;", wrong("auto", "evcore_balance", '"on" or "off"')),
        ("events", "evcore_ledger yes;", wrong("yes", "evcore_ledger", '"on" or "off"')),
        ("server", "location /s { evcore_status xml; }", wrong("xml", "evcore_status", '"json" or "prometheus"')),
        ("events", "evcore_timers wheel; evcore_timers wheel;", "is duplicate"),
        ("events", "evcore_balance on; evcore_balance off;", "is duplicate"),
        ("events", "evcore_stall_threshold soon;", 'invalid value "soon"'),
        ("events", "evcore_stall_threshold 0;", 'must be at least 1ms, or "off"'),
        ("events", "evcore_stall_threshold 1s; evcore_stall_threshold off;", "is duplicate"),
        ("events", "use evcore;", 'invalid event type "evcore"'),
        ("http", "evcore_scheduling stock;", "is not allowed here"),
    ],
)
def test_a_wrong_directive_fails_the_configuration_test(form, block, text, message):
    result = Nginx(form, **{block: text}).test_configuration()
    assert result.returncode == 1 and message in result.stderr


def test_values_may_be_in_any_case(nginx):
    server = nginx(
        events="""evcore_scheduling STOCK; evcore_timers RBtree; evcore_stall_threshold OFF;
                  evcore_balance Off; evcore_ledger OFF;""",
        server="location /upper { evcore_status JSON; }",
    )
    server.get("/ok?block=150")
    (slot,) = json.loads(server.get("/upper"))["slots"]
    assert (slot["active"]["scheduling"], slot["active"]["timers"], slot["stalls"]) == ("stock", "rbtree", 0)


@pytest.mark.parametrize("value, warns", [("100", True), ("100ms", False), ("100s", False)])
def test_a_threshold_with_no_unit_warns_that_it_means_seconds(form, value, warns):
    result = Nginx(form, events=f"evcore_stall_threshold {value};").test_configuration()
    assert result.returncode == 0
    assert bool(re.search(r"\[warn\].*evcore_stall_threshold.*seconds", result.stderr)) == warns


def test_only_the_patched_form_has_a_ledger(form):
    result = Nginx(form, events="evcore_ledger on;").test_configuration()
    if form == "patched":
        assert result.returncode == 0
    else:
        assert result.returncode == 1 and re.search(r"\[emerg\].*evcore_ledger.*patched", result.stderr)
