import re
import resource
import subprocess

import pytest

from harness import ALL_FORMS, FORMS, Nginx, built_with
from peers import Upstream

resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

# nginx's alarms, the library's reports of mistakes, and the sanitizers' and valgrind's findings.
TROUBLE = r"\[(?:alert|emerg|crit)\].*|\[error\].* evcore: .*|.*Sanitizer.*|.*runtime error.*|^==\d+== \S.*"


def pytest_configure(config):
    config.addinivalue_line("markers", "needs(option): only for an nginx configured with the option")
    config.addinivalue_line("markers", "patched_only: for what only the patched form can do")
    config.addinivalue_line("markers", "module_only: for what only the module form can do")


def pytest_generate_tests(metafunc):
    """`form` runs a test in each form, and so does `nginx`. `flavour` runs it on stock as well, for a test
    that shows a fault there and its absence in the product."""
    only = [form for form in ALL_FORMS if metafunc.definition.get_closest_marker(f"{form}_only")]
    forms = [form for form in only or FORMS if form in FORMS]
    names = [name for name in ("flavour", "form") if name in metafunc.fixturenames]
    if names:
        flavours = ["stock", *forms] if "flavour" in names else forms
        metafunc.parametrize(names, [[flavour] * len(names) for flavour in flavours], ids=flavours)


def pytest_runtest_setup(item):
    for mark in item.iter_markers("needs"):
        if not built_with(mark.args[0]):
            pytest.skip(f"needs {mark.args[0]}")


@pytest.fixture
def nginx(form):
    """Starts an nginx, and afterwards fails the test for any trouble in its log that it did not expect."""
    started = []

    def start(flavour=form, expect=None, **pieces):
        server = Nginx(flavour, **pieces)
        server.expect = expect
        started.append(server)
        return server.start()

    yield start
    for server in started:
        server.stop()
    for server in started:
        print(server.log[-3000:])
        trouble = re.findall(TROUBLE, server.log, re.M)
        assert not [line for line in trouble if not (server.expect and re.search(server.expect, line))]


@pytest.fixture
def upstream():
    peer = Upstream()
    yield peer
    peer.close()


@pytest.fixture
def spawn():
    """Starts a process that ends with the test."""
    processes = []

    def start(*command, **options):
        processes.append(subprocess.Popen([str(word) for word in command], **options))
        return processes[-1]

    yield start
    for process in processes:
        process.terminate()
        process.wait()


@pytest.fixture
def h2_listen():
    """The parameter and the directive that turn HTTP/2 on, which changed in 1.25."""
    return ("http2", "") if built_with("nginx/1.22") else ("", "http2 on;")
