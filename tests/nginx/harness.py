"""Builds modules for, and runs, the nginx trees under $BUILD. Tests, the soak and benchmarks share it."""

import contextlib
import functools
import http.client
import itertools
import os
import re
import shlex
import shutil
import signal
import socket
import ssl
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("BUILD", ROOT / "build")).resolve()
# The two forms of the product: linked into a patched nginx, and loaded as a module into a stock one.
# A "flavour" is one of these, or "stock". $FORMS narrows a run to one.
ALL_FORMS = ["patched", "module"]
FORMS = os.environ.get("FORMS", "").split() or ALL_FORMS
if not set(FORMS) <= set(ALL_FORMS):
    raise SystemExit(f"FORMS takes {' and '.join(ALL_FORMS)}, not {' '.join(FORMS)}")
MODULE = BUILD / "module/ngx_evcore_module.so"
# A command such as valgrind, under which both forms run.
WRAPPER = shlex.split(os.environ.get("NGINX_WRAPPER", ""))
PATIENCE = 120 if WRAPPER else 20
# Debian's packages, as tests/tools/unpack leaves them.
UNPACKED = Path(os.environ.get("UNPACKED", BUILD / "cache/debian"))
DEBIAN_MODULES = UNPACKED / "usr/lib/nginx/modules"
# The option by which Debian's nginx is known. Only it can load those modules.
DEBIAN = "--modules-path=/usr/lib/nginx/modules"
LUA_MODULES = [DEBIAN_MODULES / "ndk_http_module.so", DEBIAN_MODULES / "ngx_http_lua_module.so"]

ORDER = "order.log order"
PORTS_EACH = 500

T = TypeVar("T")


def tree(flavour: str) -> Path:
    """Where a flavour's binary and headers are."""
    return BUILD / ("stock" if flavour == "module" else flavour)


def binary(flavour: str) -> Path:
    return tree(flavour) / "objs/nginx"


@functools.cache
def version_text() -> str:
    return subprocess.run([binary("patched"), "-V"], capture_output=True, text=True, check=True).stderr


def built_with(option: str) -> bool:
    return option in version_text()


def compiler(flavour: str) -> list[str]:
    """The compiler, with the options and include paths of a tree's own build."""
    makefile = (tree(flavour) / "objs/Makefile").read_text().replace("\\\n", " ")
    cc, cflags, includes = (
        shlex.split(re.findall(rf"^{name} =(.*)", makefile, re.M)[0]) for name in ("CC", "CFLAGS", "ALL_INCS")
    )
    return [*cc, *cflags, "-Wall", "-Werror", *(f"-I{tree(flavour) / path}" for path in includes if path != "-I")]


@functools.cache
def scratch() -> tempfile.TemporaryDirectory[str]:
    """A directory that lasts as long as this process, and that workers may read."""
    directory = tempfile.TemporaryDirectory(prefix="evcore-")
    os.chmod(directory.name, 0o755)
    return directory


@functools.cache
def shared_object(flavour: str, *arguments: str | Path) -> Path:
    path = Path(tempfile.mkdtemp(dir=scratch().name), "module.so")
    path.parent.chmod(0o755)
    subprocess.run([*compiler(flavour), "-shared", "-fPIC", "-o", path, *arguments], check=True)
    return path


def preloading(*arguments: str | Path) -> list[str]:
    """A wrapper for `Nginx` that preloads the library which these arguments compile."""
    asan = f"{os.environ.get('ASAN_OPTIONS', '')}:verify_asan_link_order=0"
    return ["env", f"LD_PRELOAD={shared_object('patched', *arguments)}", f"ASAN_OPTIONS={asan}"]


def probe(headers: str, *options: str) -> Path:
    return shared_object(tree(headers).name, *sorted((ROOT / "tests/nginx/probe").glob("*.c")), *options)


@functools.cache
def tls() -> str:
    """The directives for a self-signed certificate."""
    key, certificate = Path(scratch().name, "key.pem"), Path(scratch().name, "certificate.pem")
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=localhost"]
    subprocess.run([*request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    return f"ssl_certificate {certificate}; ssl_certificate_key {key}; ssl_protocols TLSv1.2 TLSv1.3;"


TLS_CLIENT = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
TLS_CLIENT.check_hostname, TLS_CLIENT.verify_mode = False, ssl.CERT_NONE
tls_client = TLS_CLIENT.wrap_socket


def own_ports() -> Iterator[int]:
    """Ports below the ephemeral range, so that no client socket can take one. A process claims
    its share by keeping the first port of it bound."""
    with socket.socket() as claim:
        for first in range(10_000, 30_000, PORTS_EACH):
            with contextlib.suppress(OSError):
                claim.bind(("127.0.0.1", first))
                yield from itertools.cycle(range(first + 1, first + PORTS_EACH))


PORTS = own_ports()


def free_port() -> int:
    for port in itertools.islice(PORTS, PORTS_EACH):
        with socket.socket() as tcp, socket.socket(type=socket.SOCK_DGRAM) as udp:
            try:
                tcp.bind(("127.0.0.1", port))
                udp.bind(("127.0.0.1", port))
            except OSError:
                continue
        return port
    raise RuntimeError("no free port")


def wait_for(condition: Callable[[], T | None], what: str = "a condition", seconds: float = PATIENCE) -> T:
    end = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > end:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(0.01)
    return result


def state(pid: int) -> str:
    """The kernel's letter for a process: T if it is stopped, Z or X if it has ended."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()[0]
    except OSError:
        return "X"


def is_running(pid: int) -> bool:
    return state(pid) not in "ZX"


def is_polling(pid: int) -> bool:
    """Whether a worker has started, which is when it takes its title, and now sleeps."""
    with contextlib.suppress(OSError):
        return state(pid) == "S" and (bool(WRAPPER) or b"worker process" in Path(f"/proc/{pid}/cmdline").read_bytes())
    return False


@contextlib.contextmanager
def stopped(*pids: int) -> Iterator[None]:
    """Stops each process while it sleeps in its poll, unless it has stopped itself. A worker then finds
    all that was sent meanwhile in one poll, in the order of sending."""
    try:
        for pid in pids:
            wait_for(lambda: state(pid) in "ST", "the process to sleep")
            os.kill(pid, signal.SIGSTOP)
            wait_for(lambda: state(pid) == "T", "the process to stop")
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


def wakeups(pid: int, name: str = "") -> int:
    """How often the threads of a process have gone to sleep: all, or those with this name."""
    texts = (path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/status"))
    statuses = "".join(text for text in texts if text.startswith(f"Name:\t{name}"))
    return sum(map(int, re.findall(r"(?m)^voluntary_ctxt_switches:\s+(\d+)", statuses)))


def cpu_seconds(pid: int) -> float:
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9


def descriptors(pid: int) -> int:
    return len(os.listdir(f"/proc/{pid}/fd"))


def children(pid: int) -> list[int]:
    found = subprocess.run(["pgrep", "-P", str(pid)], capture_output=True, text=True).stdout
    return [int(child) for child in found.split()]


class Nginx:
    """One nginx on loopback, with the probe at /probe/. The keywords are pieces of its configuration.

    `load` puts the module form's load_module line "first" or "last" among the others, or with None leaves it out.
    """

    def __init__(self, flavour: str = "patched", *, wrapper: Sequence[str] | None = None, **pieces: Any) -> None:
        self.flavour = flavour
        self.binary = binary(flavour)
        self.wrapper = list(wrapper) if wrapper is not None else WRAPPER if flavour != "stock" else []
        self.directory = Path(tempfile.mkdtemp(dir=scratch().name))
        self.directory.chmod(0o777)
        self.port = free_port()
        self.pieces = pieces
        self.process: subprocess.Popen[bytes] | None = None
        self.configure()

    def configure(self, **changes: Any) -> None:
        self.pieces |= changes
        piece = self.pieces.get
        modules = [piece("probe") or probe(self.flavour), *piece("modules", [])]
        if (piece("stream") or piece("mail")) and built_with("--with-stream=dynamic"):
            modules += [tree(self.flavour) / f"objs/ngx_{name}_module.so" for name in ("stream", "mail")]
            modules += tree(self.flavour).glob("objs/ngx_stream_evcore_module.so")
        load = piece("load", "first" if self.flavour == "module" else None)
        modules = {"first": [MODULE, *modules], "last": [*modules, MODULE], None: modules}[load]
        lua = f'lua_package_path "{UNPACKED}/usr/share/lua/5.1/?.lua;;";' if LUA_MODULES[1] in modules else ""
        status = "location /json { evcore_status json; } location /metrics { evcore_status prometheus; }"
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        (self.directory / "nginx.conf").write_text(f"""
            {"".join(f"load_module {module};" for module in modules)}
            daemon {piece("daemon", "off")};
            pid nginx.pid;
            lock_file nginx.lock;
            error_log error.log {piece("level", "info")};
            worker_processes {piece("workers", 1)};
            {f"worker_rlimit_nofile {piece('descriptors')};" if piece("descriptors") else ""}
            {piece("main", "")}
            events {{ worker_connections {piece("connections", 1000)}; {piece("events", "")} }}
            http {{
                log_format order $request_uri;
                access_log {piece("access_log", "off")};
                root {self.directory};
                {"".join(f"{kind}_temp_path {kind};" for kind in kinds)}
                {lua}
                {piece("http", "")}
                server {{
                    listen 127.0.0.1:{self.port} backlog=10000 {piece("listen", "")};
                    location /probe/ {{ probe; }}
                    location /ok {{ return 200 "ok $pid"; }}
                    {status if piece("status", self.flavour == "patched" or load) else ""}
                    {piece("server", "")}
                }}
            }}
            {"".join(f"{name} {{ {piece(name)} }}" for name in ("stream", "mail") if piece(name))}
        """)

    def command(self, *arguments: str) -> list[str]:
        return [
            *self.wrapper,
            str(self.binary),
            "-p",
            f"{self.directory}/",
            "-c",
            "nginx.conf",
            "-e",
            "error.log",
            *arguments,
        ]

    def test_configuration(self, **environment: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(self.command("-t"), capture_output=True, text=True, env=os.environ | environment)

    def start(self) -> Self:
        with open(self.directory / "error.log", "ab") as log:
            process = self.process = subprocess.Popen(self.command(), stderr=log, start_new_session=True)

        def is_up() -> bool:
            if process.poll():
                raise RuntimeError(f"nginx did not start:\n{self.log}")
            return (self.directory / "nginx.pid").exists() and (self.directory / "nginx.pid").stat().st_size > 0

        wait_for(is_up, "nginx to start")
        if "ssl" not in self.pieces.get("listen", ""):
            self.get("/ok")
        return self

    def stop(self) -> None:
        """Ends the processes that this object started, and their children."""
        if self.process is None:
            return
        names = ("nginx.pid", "nginx.pid.oldbin")
        masters = [int(path.read_text()) for name in names if (path := self.directory / name).exists()]
        masters = [pid for pid in masters if is_running(pid)]
        family = [*masters, *(child for master in masters for child in children(master))]
        for pid in masters:
            os.kill(pid, signal.SIGTERM)
        try:
            wait_for(lambda: not any(map(is_running, family)), "nginx to stop")
        finally:
            for pid in filter(is_running, family):
                os.kill(pid, signal.SIGKILL)
            self.process.kill()
            self.process.wait()
            self.process = None

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()
        shutil.rmtree(self.directory)

    @property
    def master(self) -> int:
        return int((self.directory / "nginx.pid").read_text())

    @property
    def log(self) -> str:
        """The error log and standard error, less the lines that nginx writes to both."""
        return re.sub(r"(?m)^nginx: \[.*\n", "", (self.directory / "error.log").read_text(errors="replace"))

    def served(self) -> list[str]:
        """The requests that have ended, in order. It needs access_log=ORDER."""
        return (self.directory / "order.log").read_text().split()

    def workers(self) -> list[int]:
        return children(self.master)

    def ready_workers(self) -> list[int]:
        """The workers, once those of older configurations have gone and all the rest sleep."""

        def ready() -> list[int] | None:
            pids = self.workers()
            return pids if len(pids) == self.pieces.get("workers", 1) and all(map(is_polling, pids)) else None

        return wait_for(ready, "the workers to be ready")

    def logged(self, pattern: str) -> re.Match[str]:
        return wait_for(lambda: re.search(pattern, self.log), f"{pattern!r} in the log")

    def reload(self, **changes: Any) -> None:
        """Returns once every old worker has been told to quit, and has stopped listening."""
        told = self.log.count("gracefully shutting down") + self.pieces.get("workers", 1)
        self.configure(**changes)
        os.kill(self.master, signal.SIGHUP)
        wait_for(lambda: self.log.count("gracefully shutting down") >= told, "the old workers to quit")

    def upgrade(self, target: Path, **changes: Any) -> None:
        """nginx's live upgrade. It needs daemon="on", and `binary` a link that can be changed."""
        # The master logs a worker's start after the fork, by which time that may have answered.
        workers = self.pieces.get("workers", 1)
        wait_for(lambda: self.log.count("start worker process ") >= workers, "the old workers")
        old, started = self.master, self.log.count("start worker process ")
        self.configure(**changes)
        self.binary.unlink()
        self.binary.symlink_to(target)
        os.kill(old, signal.SIGUSR2)
        wait_for(lambda: self.log.count("start worker process ") >= started + workers, "the new workers")
        os.kill(old, signal.SIGQUIT)
        wait_for(lambda: not is_running(old), "the old master to exit")

    def connect(self, port: int | None = None) -> socket.socket:
        return socket.create_connection(("127.0.0.1", port or self.port), PATIENCE)

    def send(self, path: str, on: socket.socket | None = None) -> socket.socket:
        connection = on or self.connect()
        connection.sendall(f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        return connection

    def get(self, path: str) -> str:
        with self.send(path) as connection:
            status, body = receive(connection)
        if status != 200:
            raise RuntimeError(f"{path} gave {status}")
        return body

    def block(self, msec: int, on: socket.socket | None = None) -> socket.socket:
        """Returns as soon as a worker has begun to block."""
        count = self.log.count("probe: blocking")
        connection = self.send(f"/ok?block={msec}", on)
        wait_for(lambda: self.log.count("probe: blocking") > count, "the worker to block")
        return connection

    @contextlib.contextmanager
    def held(self, on: socket.socket | None = None) -> Iterator[int]:
        """Keeps a worker inside one handler for as long as the block lasts, and gives its PID."""
        workers = self.workers()
        connection = self.send("/ok?stop=1", on)
        (worker,) = wait_for(lambda: [pid for pid in workers if state(pid) == "T"], "a worker to stop")
        with stopped(worker):
            yield worker
        receive(connection)

    def kept(self, count: int = 1) -> list[socket.socket]:
        """Connections that have each had one request, and are now idle."""
        connections = [self.send("/ok") for _ in range(count)]
        if any(receive(connection)[0] != 200 for connection in connections):
            raise RuntimeError("a request failed")
        return connections


def answerer(connection: socket.socket) -> int:
    """The PID of the worker that answers a request for /ok."""
    return int(receive(connection)[1].removeprefix("ok "))


def receive(connection: socket.socket) -> tuple[int, str]:
    """A response's status and body. The status is 0 if there is none, or it is cut short."""
    response = http.client.HTTPResponse(connection)
    try:
        response.begin()
        return response.status, response.read().decode(errors="replace")
    except (http.client.HTTPException, ConnectionError):
        return 0, ""
    finally:
        response.close()
