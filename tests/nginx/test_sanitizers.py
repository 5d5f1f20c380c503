"""Each checker that is on can fail: a planted fault reaches the log that every test inspects."""

import pytest

from harness import WRAPPER, receive


def reports(nginx, action, words):
    server = nginx(expect=".")
    receive(server.send(f"/probe/{action}"))
    return server.logged(words)


@pytest.mark.needs("-fsanitize=address,undefined")
def test_address_sanitizer_is_on(nginx):
    assert reports(nginx, "use_after_free?inline=1", "AddressSanitizer: heap-use-after-free")


@pytest.mark.needs("-fsanitize=address,undefined")
def test_undefined_behaviour_sanitizer_is_on(nginx):
    assert reports(nginx, "overflow", "runtime error: signed integer overflow")


@pytest.mark.skipif("valgrind" not in WRAPPER, reason="needs valgrind")
def test_valgrind_sees_the_rust_side(nginx):
    assert reports(nginx, "use_after_free", r"Invalid read.*\n.* at .*\.rs:\d+")
