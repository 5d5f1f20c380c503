import re
import resource
import subprocess

import pytest

from clock import Clock
from harness import ALL_FORMS, DEBIAN, FORMS, LUA_MODULES, Nginx, built_with, descriptors, wait_for
from peers import Upstream

resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

# nginx's alarms, the library's reports of mistakes but not of stalls, and the sanitizers' and valgrind's findings.
TROUBLE = (
    r"\[(?:alert|emerg|crit)\].*|\[error\].* evcore: (?!worker|reports).*|.*Sanitizer.*|.*runtime error.*|^==\d+== \S.*"
)


def pytest_configure(config):
    config.addinivalue_line("markers", "needs(option): only for an nginx configured with the option")
    config.addinivalue_line("markers", "patched_only: for what only the patched form can do")
    config.addinivalue_line("markers", "module_only: for what only the module form can do")


def pytest_generate_tests(metafunc):
    """Runs a test in each form if it takes any of these, or `nginx`, which takes `form`.

    form        The form's name.
    flavour     The same, and stock too: for a test that shows a fault there and its absence in the product.
    headers     The tree to build a module against. The patched form runs with prebuilt and rebuilt ones.
    load_order  Pieces of configuration. The module form runs as the first module and as the last.
    """
    wanted = metafunc.fixturenames
    only = [form for form in ALL_FORMS if metafunc.definition.get_closest_marker(f"{form}_only")]
    forms = ["stock"] * ("flavour" in wanted) + [form for form in only or FORMS if form in FORMS]
    cases = {form: {"form": form, "flavour": form, "headers": "stock", "load_order": {}} for form in forms}
    if "headers" in wanted and "patched" in cases:
        cases["patched rebuilt"] = cases["patched"] | {"headers": "patched"}
    if "load_order" in wanted and "module" in cases:
        cases["module last"] = cases["module"] | {"load_order": {"load": "last"}}
    if names := [name for name in ("form", "flavour", "headers", "load_order") if name in wanted]:
        metafunc.parametrize(names, [[case[name] for name in names] for case in cases.values()], ids=list(cases))


def pytest_runtest_setup(item):
    if "lua" in item.fixturenames and not built_with(DEBIAN):
        pytest.skip("needs Debian's nginx")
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
def clock():
    return Clock()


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
def saturate(spawn):
    """Keeps one request waiting on each of many connections. Returns once the one worker has accepted them all."""

    def start(server, path, connections, *options):
        (worker,) = server.workers()
        wanted = descriptors(worker) + connections
        url = f"http://127.0.0.1:{server.port}{path}"
        spawn("wrk", "-t1", f"-c{connections}", "-d60s", "--timeout=60s", *options, url, stdout=subprocess.DEVNULL)
        # A connection that the test has just closed may have been counted.
        wait_for(lambda: descriptors(worker) >= wanted - 2, "the load to connect")

    return start


@pytest.fixture
def origin():
    """A stock nginx. Its `proxy` has the pieces that pass /proxy to its /ok, less the arguments that cost time."""
    with Nginx("stock", level="error", connections=4096) as server:
        server.proxy = {
            "http": f"upstream origin {{ server 127.0.0.1:{server.port}; keepalive 400; }}",
            "server": """location /proxy { set $page /ok; proxy_pass http://origin$page;
                                           proxy_http_version 1.1; proxy_set_header Connection ""; }""",
        }
        yield server


@pytest.fixture
def lua(nginx):
    """Starts an nginx that runs some Lua at /lua. now() is the true time in ms, and compute(ms) holds the worker."""
    prelude = """init_by_lua_block {
        local ffi = require "ffi"
        ffi.cdef "int clock_gettime(int clock, long *time);"
        local time = ffi.new "long[2]"
        function now() ffi.C.clock_gettime(1, time) return tonumber(time[0]) * 1e3 + tonumber(time[1]) / 1e6 end
        function compute(ms) local stop = now() + ms while now() < stop do end end
        -- The worker's user may not be able to read the checkout.
        semaphore = require "ngx.semaphore"
    }"""

    def start(code, http="", server="", modules=(), **pieces):
        location = f"location /lua {{ content_by_lua_block {{ {code} }} }}"
        return nginx(modules=[*LUA_MODULES, *modules], http=prelude + http, server=location + server, **pieces)

    return start


@pytest.fixture
def h2_listen():
    """The parameter and the directive that turn HTTP/2 on, which changed in 1.25."""
    return ("http2", "") if built_with("nginx/1.22") else ("", "http2 on;")
