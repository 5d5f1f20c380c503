"""The configuration that every scene's server has, and the files that it serves."""

import contextlib
import functools
import random
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from harness import LUA_MODULES, ROOT, UNPACKED, Nginx, built_with, free_port, scratch, wait_for
from machine import WORKER_CORE

# The kind of key of each listener that has TLS. A handshake with the big one takes about 3 ms.
KEYS = {"tls": "small", "h2": "small", "h3": "small", "handshakes": "big"}
LISTENERS = [*KEYS, "h2c", "stream", "stream-echo", "udp", "udp-proxy"]
UPSTREAMS = ["backend", "echo", "quiet", "quiet-echo", "origin-tls", "origin-h2c"]
FOR_EVER = "keepalive_requests 1000000000;"

Ports = Mapping[str, int]


def choose_ports() -> dict[str, int]:
    return {name: free_port() for name in (*LISTENERS, *UPSTREAMS)}


@functools.cache
def certificate(key: str) -> Path:
    """One that is signed by its own key, which is in the file of the same name with ".key" added."""
    path = Path(scratch().name, f"{key}.pem")
    kind = {"small": "ec -pkeyopt ec_paramgen_curve:P-256", "big": "rsa:3072"}[key]
    request = f"""openssl req -x509 -nodes -newkey {kind} -subj /CN=localhost
        -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE"""
    subprocess.run([*request.split(), "-out", path, "-keyout", f"{path}.key"], check=True, capture_output=True)
    return path


def tls(key: str) -> str:
    return f"ssl_certificate {certificate(key)}; ssl_certificate_key {certificate(key)}.key; ssl_protocols TLSv1.3;"


@functools.cache
def files() -> Path:
    """`page` takes gzip about a millisecond. The others' names are their sizes."""
    directory = Path(scratch().name, "files")
    directory.mkdir()
    text = " ".join(map(str, random.Random(0).choices(range(10**4), k=210_000))).encode()[:1_000_000]
    (directory / "page").write_bytes(text[:40_000])
    for megabytes in (1, 20, 40):
        (directory / f"{megabytes}MB").write_bytes(text * megabytes)
    return directory


def origin(ports: Ports, wrapper: list[str]) -> Nginx:
    """A stock nginx, to be proxied to where the load generator's backend will not do."""
    return Nginx(
        "stock",
        wrapper=wrapper,
        connections=4000,
        level="error",
        http=f"{FOR_EVER} sendfile on; {tls('small')}",
        server=f"""listen 127.0.0.1:{ports["origin-tls"]} ssl; listen 127.0.0.1:{ports["origin-h2c"]} http2;
            location / {{ root {files()}; }}
            # The mirror makes it read a call's body before it answers.
            location /grpc/ {{ mirror /ok; empty_gif; error_page 405 = /ok; }}
            """,
    )


def nginx(flavour: str, ports: Ports, extras: Mapping[str, Any], lua: bool) -> Nginx:
    """`extras` are pieces for `Nginx`. Text is added to the common configuration, and the rest replaces it."""
    at = {name: f"127.0.0.1:{port}" for name, port in ports.items()}
    pools = {"backend": 8000, "quiet": 100, "origin": 100, "origin-tls": 100, "origin-h2c": 1000}
    pieces: dict[str, Any] = {
        "wrapper": WORKER_CORE,
        "connections": 18_000,
        "level": "error",
        "http": f"""
            {FOR_EVER} {tls("small")} client_max_body_size 0;
            proxy_http_version 1.1; proxy_set_header Connection "";
            {"".join(f"upstream {name} {{ server {at[name]}; keepalive {n}; {FOR_EVER} }}" for name, n in pools.items())}
            upstream pool {{ server {at["backend"]}; keepalive 32; {FOR_EVER} }}
            server {{ listen {at["handshakes"]} ssl backlog=10000; {tls("big")} return 200; }}""",
        "server": f"""
            listen {at["tls"]} ssl; listen {at["h2"]} ssl http2; listen {at["h2c"]} http2;
            {f"listen {at['h3']} quic;" if built_with("http_v3_module") else ""}
            location /files/ {{ alias {files()}/; }}
            location /gzip/ {{ alias {files()}/; gzip on; gzip_types *; }}
            location /sub/ {{ alias {files()}/; sub_filter 123 abc; sub_filter_once off; sub_filter_types *; }}
            {"".join(f"location /{name}/ {{ proxy_pass http://{name}/; }}" for name in ("backend", "pool", "quiet", "origin"))}
            location /origin-tls/ {{ proxy_pass https://origin-tls/; }}
            location /grpc/ {{ grpc_pass origin-h2c; }}
            location /websocket {{
                proxy_pass http://{at["backend"]};
                proxy_set_header Connection upgrade; proxy_set_header Upgrade $http_upgrade;
            }}""",
        "stream": f"""
            server {{ listen {at["stream"]} backlog=10000; proxy_pass {at["origin"]}; }}
            server {{ listen {at["stream-echo"]} backlog=10000; proxy_pass {at["echo"]}; }}
            server {{ listen {at["udp"]} udp; return x; }}
            server {{ listen {at["udp-proxy"]} udp; proxy_pass {at["echo"]}; proxy_requests 1; proxy_timeout 20ms; }}""",
    }
    if lua:
        pieces["modules"] = LUA_MODULES
        pieces["http"] += f"""init_by_lua_block {{
            handlers = loadfile("{ROOT}/bench/handlers.lua")({ports["backend"]}) }}"""
        pieces["server"] += """location ~ ^/lua/(\\w+) {
            content_by_lua_block { handlers.run(ngx.var[1]) } log_by_lua_block { handlers.log() } }"""
    for name, extra in extras.items():
        pieces[name] = pieces.get(name, "") + extra if isinstance(extra, str) else extra
    server = Nginx(flavour, **pieces)
    server.binary = pieces.get("binary", server.binary)
    return server


def workers(server: Nginx) -> list[int]:
    """Waits until all have started. A cache's processes are not among them."""

    def started() -> list[int]:
        found = [pid for pid in server.workers() if b"worker process" in Path(f"/proc/{pid}/cmdline").read_bytes()]
        return found if len(found) == server.pieces.get("workers", 1) else []

    return wait_for(started, "the workers")


@contextlib.contextmanager
def haproxy(ports: Ports) -> Iterator[int]:
    """Debian's HAProxy with one thread and its default tuning, as near to `nginx` as it comes. Gives its pid.

    It has no files of its own, so it compresses the origin's."""
    at = {name: f"127.0.0.1:{port}" for name, port in ports.items()}
    configuration = f"""
        global
            nbthread 1
            maxconn 4000
        defaults
            mode http
            timeout connect 10s
            timeout client 75s
            timeout server 75s
        frontend site
            bind {at["http"]}
            bind {at["tls"]} ssl crt {certificate("small")}
            bind {at["h2"]} ssl crt {certificate("small")} alpn h2
            bind {at["handshakes"]} ssl crt {certificate("big")}
            http-request return status 200 if {{ path /ok }}
            use_backend %[path,field(2,/)]
        backend quiet
            server only {at["quiet"]}
        backend origin
            http-request replace-path /[^/]*(.*) \\1
            server only {at["origin"]}
        backend gzip
            compression algo gzip
            http-request replace-path /[^/]*(.*) \\1
            server only {at["origin"]}
        listen stream
            mode tcp
            bind {at["stream"]}
            server only {at["origin"]}
    """
    with tempfile.NamedTemporaryFile("w", dir=scratch().name) as file:
        print(configuration.rstrip(), file=file, flush=True)
        with subprocess.Popen([*WORKER_CORE, UNPACKED / "usr/sbin/haproxy", "-db", "-f", file.name]) as process:

            def is_up() -> bool:
                if process.poll() is not None:
                    raise RuntimeError("HAProxy did not start")
                with socket.socket() as connection:
                    return connection.connect_ex(("127.0.0.1", ports["stream"])) == 0

            try:
                wait_for(is_up, "HAProxy to start")
                yield process.pid
            finally:
                process.kill()
