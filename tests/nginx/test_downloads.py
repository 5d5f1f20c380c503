"""A long download gives way to other clients, and is none the worse for it."""

import contextlib
import functools
import gzip
import hashlib
import http.client
import random
import time
from pathlib import Path

import pytest

from harness import ORDER, PATIENCE, TLS_CLIENT, Nginx, free_port, receive, scratch, stopped, tls, wait_for
from peers import Http2, repeating

GZIP = "gzip on; gzip_types *; gzip_proxied any; gzip_min_length 0;"
SUB = "sub_filter_types *; sub_filter_once off; sub_filter {} {};"
ACCEPT = [(b"accept-encoding", b"gzip")]
FILLER = "x" * 200


@functools.cache
def text():
    """6 MB, of which no two lines are the same."""
    return "".join(f"line {n} {n * n * 2654435761 % 10**9}\n" for n in range(280_000)).encode()


@functools.cache
def files():
    directory = Path(scratch().name, "files")
    directory.mkdir()
    (directory / "text").write_bytes(text())
    # What a filter makes of this fits in a socket's buffer, so that stock never has to wait for the client.
    (directory / "filler").write_text(FILLER * 100_000)
    for name in ("text", "filler"):
        (directory / f"{name}.shtml").write_text(f'<!--# include virtual="/d/{name}" -->between' * 2)
    return directory


def begin(port, path, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
    connection.request("GET", path, headers={"Accept-Encoding": "gzip"} | headers)
    return connection


def finish(connection):
    response = connection.getresponse()
    body = response.read()
    return gzip.decompress(body) if response.headers["Content-Encoding"] else body


def digest(data):
    """For a short message when two bodies differ."""
    return len(data), hashlib.sha256(data).hexdigest()


@pytest.fixture
def serve(nginx, h2_listen):
    """Serves the files at /d/ under some directives. With `proxy` they come from a stock nginx."""
    with Nginx("stock", level="error", server=f"location /d/ {{ alias {files()}/; }}") as origin:

        def start(directives, proxy=False, **pieces):
            source = f"proxy_pass http://127.0.0.1:{origin.port};" if proxy else f"alias {files()}/;"
            location, port = f"location /d/ {{ {source} {directives} }}", free_port()
            server = nginx(
                access_log=ORDER,
                http=f"""keepalive_requests 1000000;
                    {"proxy_cache_path cache keys_zone=c:64k;" * ("proxy_cache" in directives)}
                    server {{ listen 127.0.0.1:{port} {h2_listen[0]}; {h2_listen[1]} {location} }}""",
                server=location,
                **pieces,
            )
            server.http2_port = port
            return server

        yield start


def company(server):
    """A light client and a tick, for a download to give way to."""
    (client,) = server.kept()
    server.get("/probe/tick?ms=1&kind=1")

    def step():
        time.sleep(0.002)
        assert receive(server.send("/ok", client))[0] == 200

    return repeating(step)


@pytest.mark.parametrize(
    "directives, name",
    [(GZIP, "filler"), (SUB.format(FILLER, "''"), "filler"), (f"{GZIP} ssi on; ssi_types *;", "filler.shtml")],
    ids=["gzip", "sub_filter", "ssi"],
)
def test_a_request_that_comes_after_a_download_ends_before_it(serve, flavour, load_order, directives, name):
    server = serve(directives, **load_order)
    first, second = server.kept(2)
    with stopped(*server.workers()):
        first.sendall(f"GET /d/{name} HTTP/1.1\r\nHost: localhost\r\nAccept-Encoding: gzip\r\n\r\n".encode())
        server.send("/ok?light", second)
    assert receive(first)[0] == receive(second)[0] == 200
    wait_for(lambda: {f"/d/{name}", "/ok?light"} <= set(server.served()), "both in the log")
    assert server.served()[-1] == ("/ok?light" if flavour == "stock" else f"/d/{name}")


@pytest.mark.parametrize("buffering", ["on", "off"])
def test_a_request_that_comes_after_a_long_reply_ends_before_it(nginx, upstream, buffering):
    server = nginx(
        access_log=ORDER,
        server=f"""location /d/ {{ proxy_pass http://127.0.0.1:{upstream.port}; proxy_buffering {buffering};
                                   {GZIP} gzip_comp_level 9; }}""",
    )
    # Slow to compress, and short enough to be in nginx's socket all at once.
    body = bytes(random.Random(0).choices(b"ab", k=60_000))
    (light,), download, peer = server.kept(), begin(server.port, "/d/"), upstream.accept()
    with stopped(*server.workers()):
        peer.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
        server.send("/ok?light", light)
    assert finish(download) == body
    wait_for(lambda: {"/d/", "/ok?light"} <= set(server.served()), "both in the log")
    assert server.served()[-1] == "/d/"


CACHE = "proxy_cache c; proxy_cache_valid 1h;"
CASES = {
    "gzip": (GZIP, False),
    "sendfile": ("sendfile on;", False),
    "sub_filter": (SUB.format("line", "row"), False),
    "sub_filter and gzip": (GZIP + SUB.format("line", "row"), False),
    "aio threads": (f"{GZIP} aio threads;", False),
    "proxy": (GZIP, True),
    "proxy with no temporary file": (f"{GZIP} proxy_max_temp_file_size 0;", True),
    "proxy unbuffered": (f"{GZIP} proxy_buffering off;", True),
    "proxy unbuffered and sub_filter": (SUB.format("line", "row") + "proxy_buffering off;", True),
    "cache": (GZIP + CACHE, True),
    "cache and aio threads": (f"{GZIP} {CACHE} aio threads; aio_write on;", True),
}


@pytest.mark.needs("--with-threads")
@pytest.mark.parametrize("case", CASES)
def test_a_download_arrives_intact(serve, case):
    directives, proxy = CASES[case]
    server = serve(directives, proxy)
    expected = digest(text().replace(b"line", b"row") if "sub_filter" in case else text())
    with company(server):
        assert digest(finish(begin(server.port, "/d/text"))) == expected
        # For the cache, this one is a hit.
        client = Http2(server.http2_port)
        client.open_windows()
        client.request("/d/text", headers=ACCEPT)
        body = client.body()
        assert digest(gzip.decompress(body) if GZIP in directives else body) == expected


@pytest.mark.parametrize("proxy", [False, True], ids=["files", "proxy"])
def test_subrequests_arrive_intact_and_in_order(serve, proxy):
    server = serve(f"{GZIP} ssi on; ssi_types *;", proxy)
    with company(server):
        assert digest(finish(begin(server.port, "/d/text.shtml"))) == digest((text() + b"between") * 2)


@pytest.mark.parametrize(
    "directives, proxy",
    [
        ("output_buffers 1 1k;", False),
        (CACHE, True),
        pytest.param(
            f"{CACHE} slice 256k; proxy_cache_key $uri$slice_range; proxy_set_header Range $slice_range;"
            "proxy_cache_valid 206 1h;",
            True,
            marks=pytest.mark.needs("--with-http_slice_module"),
        ),
    ],
    ids=["file", "cache", "slice"],
)
def test_a_range_arrives_intact(serve, directives, proxy):
    server = serve(directives, proxy)
    with company(server):
        for first, last in [(1000, 5_000_000), (777_777, 5_999_999)]:
            body = finish(begin(server.port, "/d/text", Range=f"bytes={first}-{last}"))
            assert digest(body) == digest(text()[first : last + 1])


@pytest.mark.parametrize("secure", [False, True], ids=["plain", "TLS"])
def test_a_stream_session_arrives_intact(serve, secure):
    port, origin = free_port(), serve("")
    listen = f"ssl; {tls()}" if secure else ";"
    server = serve("", stream=f"server {{ listen 127.0.0.1:{port} {listen} proxy_pass 127.0.0.1:{origin.port}; }}")
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.sock = server.connect(port)
    if secure:
        connection.sock = TLS_CLIENT.wrap_socket(connection.sock)
    with company(server):
        for _ in range(3):
            connection.request("GET", "/d/text")
            assert digest(finish(connection)) == digest(text())


def test_the_connection_serves_another_request_afterwards(serve):
    server = serve(GZIP)
    with company(server):
        connection = begin(server.port, "/d/text")
        finish(connection)
        assert receive(server.send("/probe/sleep?ms=5", connection.sock))[0] == 200


@pytest.mark.parametrize("proxy", [False, True], ids=["file", "proxy"])
def test_limit_rate_holds(serve, flavour, proxy):
    rate = 1_500_000
    server = serve(f"{GZIP} limit_rate {rate};", proxy)
    with company(server):
        start = time.monotonic()
        body = begin(server.port, "/d/text").getresponse().read()
        seconds = time.monotonic() - start
    assert digest(gzip.decompress(body)) == digest(text())
    # Nothing is waited for after the last buffers, of which gzip has 128k.
    assert seconds >= (len(body) - 2 * (128 << 10)) / rate


@pytest.mark.parametrize("proxy", [False, True], ids=["file", "proxy"])
def test_send_timeout_cuts_a_client_that_stops_reading(serve, proxy):
    server = serve(f"{GZIP} send_timeout 500ms;", proxy, listen="sndbuf=64k")
    with company(server):
        start = time.monotonic()
        with contextlib.closing(begin(server.port, "/d/text")):
            server.logged("client timed out")
    assert time.monotonic() - start >= 0.49


@pytest.mark.parametrize("proxy", [False, True], ids=["file", "proxy"])
def test_send_timeout_spares_a_client_that_reads_for_longer_than_it(serve, proxy):
    server = serve(f"{GZIP} send_timeout 700ms;", proxy, listen="sndbuf=64k")
    with company(server):
        response, parts = begin(server.port, "/d/text").getresponse(), []
        while part := response.read(128 << 10):
            parts.append(part)
            time.sleep(0.06)
    assert len(parts) * 0.06 > 0.7 and digest(gzip.decompress(b"".join(parts))) == digest(text())


def test_a_client_that_leaves_in_the_middle_is_forgotten(serve):
    server = serve(GZIP)
    (worker,) = server.workers()
    with company(server):
        for _ in range(10):
            with contextlib.closing(begin(server.port, "/d/text")) as connection:
                connection.getresponse().close()
    wait_for(lambda: server.served().count("/d/text") == 10, "the requests to end")
    server.reload()
    server.logged(f"{worker} exited with code 0")
