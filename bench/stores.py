"""The timer stores, one operation at a time. bench/timers has the driver."""

import contextlib
import functools
import math
import os
import re
import shlex
import subprocess
from collections.abc import Iterator
from pathlib import Path

from harness import FORMS, MODULE, ROOT, binary, compiler, scratch, shared_object, tree
from load import Clients, Plan, Scene, Stage, check
from machine import WORKER_CORE, crate
from results import Case, Row

SOURCE = ROOT / "bench/timers"
SIZES = {"100": 100, "10k": 10_000, "100k": 100_000, "1M": 1_000_000}
ODD_SIZES = {"3k": 3000, "300k": 300_000}
LIBRARIES = {"libev": "-lev", "libuv": "-luv", "libevent": "-levent_core", "tokio": "-l:libdelay_queue.a"}
# For each store that is nginx's: the headers that the driver is built with, and the nginx that runs it.
NGINX = {
    "patched": ("patched", "patched"),
    "module": ("stock", "module"),
    "prebuilt": ("stock", "patched"),
    "rbtree": ("stock", "stock"),
}
OF_NGINX = ["floor", *(store for store, (_, flavour) in NGINX.items() if flavour in ("stock", *FORMS))]
# As in timers/nginx.h.
SPARE_CONNECTIONS = 16

CONNECTIONS = "A connection's timeout, ns"
OTHERS = "Other timers, ns"
MOVING = "With the clock moving, ns a timer"
PAUSES = "Longest pause for upkeep with 1M timers, µs"
CANCEL_AND_ARM = "cancel + arm"
RE_ARM = "re-arm"

RECORDED_CONNECTIONS = 18_000
MIXED_LOAD = [
    Clients("browsers", "/files/page", 4000, think=0.5),
    Clients("API", "/pool/slow", 500, think=0.1),
    Clients("short", connections=100, fresh=True, think=0.1),
    Clients("HTTP/2", "/backend/", 100, "h2", "http2", streams=4, think=0.2),
    Clients("WebSockets", "/websocket", 1000, protocol="websocket", body=100, think=0.5),
    Clients("sessions", "", 1000, "stream-echo", "echo", body=100, think=0.5),
    Clients("uploads", "/backend/", 4, body=1_000_000, think=0.2),
    Clients("downloads", "/origin/1MB", 4, think=0.2),
]


@functools.cache
def recording() -> Path:
    """Links stock nginx's own objects with recorder.c, and runs the mixed load on that."""
    trace, program = Path(scratch().name, "trace"), Path(scratch().name, "recording-nginx")
    trace.touch()
    trace.chmod(0o666)
    makefile = (tree("stock") / "objs/Makefile").read_text().replace("\\\n", " ")
    objects = shlex.split(re.findall(r"\$\(LINK\) -o objs/nginx(.*)", makefile)[0])
    wraps = "-Wl,--wrap=ngx_rbtree_insert,--wrap=ngx_rbtree_delete"
    command = [*compiler("stock"), "-o", str(program), f'-DTRACE="{trace}"', str(SOURCE / "recorder.c"), wraps]
    subprocess.run([*command, *objects], cwd=tree("stock"), check=True)

    with contextlib.ExitStack() as stack:
        pieces = {"binary": program, "connections": RECORDED_CONNECTIONS}
        stage = Stage(stack, "stock", Scene("recording", MIXED_LOAD, pieces))
        stage.start({clients: Plan(2, clients.think) for clients in MIXED_LOAD})
        check(stage.reports(MIXED_LOAD))
    return trace


def measure(store: str, work: str, count: int, seed: int) -> float:
    """`work` is "WORK OWNER DEADLINES", which driver.c explains."""
    headers, flavour = NGINX.get(store, NGINX["rbtree"])
    source = f'-DSTORE="{"nginx" if store in NGINX else store}.h"'
    search = [f"-L{crate('delay-queue')}"] if store == "tokio" else []
    driver = shared_object(headers, "-O2", source, SOURCE / "driver.c", *search, LIBRARIES.get(store, "-ldl"), "-lm")
    configuration = Path(scratch().name, "store.conf")
    configuration.write_text(f"""
        {f"load_module {MODULE};" if flavour == "module" else ""}
        load_module {driver}; env BENCH; daemon off; master_process off; pid store.pid; error_log stderr crit;
        events {{ worker_connections {SPARE_CONNECTIONS + (count if "connection" in work else 0)}; }}""")

    command = [*WORKER_CORE, str(binary(flavour)), "-p", scratch().name, "-c", str(configuration), "-e", "stderr"]
    with open(recording() if work.startswith("replay") else os.devnull, "rb") as trace:
        environment = os.environ | {"BENCH": f"{work} {count} {seed}"}
        figure = float(subprocess.check_output(command, stdin=trace, env=environment, timeout=120))
    if math.isnan(figure):
        raise RuntimeError(f"the store {store!r} did not fire the timers that it should have, in {work!r}")
    return figure


def case(table: str, label: str, work: str, count: int, stores: list[str]) -> Case:
    def run(repeats: int) -> list[Row]:
        row = Row(table, label)
        for seed in range(repeats):
            for store in stores:
                row.add(store, measure(store, work, count, seed))
        for form in FORMS:
            row.ratio(f"rbtree / {form}", ["rbtree"], form)
        row.ratio("best library / patched", list(LIBRARIES), "patched")
        return [row]

    kind = {CONNECTIONS: "connection", OTHERS: "other", MOVING: "clock", PAUSES: "pause"}[table]
    return Case(f"store {kind} {label}", run)


def cases() -> Iterator[Case]:
    every = [*OF_NGINX, *LIBRARIES]
    for table, owner, stores in [(CONNECTIONS, "connection", every), (OTHERS, "other", OF_NGINX)]:
        for label, work in [(CANCEL_AND_ARM, "cancel+arm"), (RE_ARM, "re-arm")]:
            for size, count in SIZES.items():
                yield case(table, f"{label}, {size}", f"{work} {owner} defaults", count, stores)
        for size, count in ODD_SIZES.items():
            yield case(table, f"heavy-tailed, {size}", f"cancel+arm {owner} heavy-tailed", count, stores)
        for size in SIZES if owner == "connection" else ["100", "100k"]:
            yield case(table, f"re-arm by 10 ms, {size}", f"nudge {owner} defaults", SIZES[size], OF_NGINX)
        for size in ["100", "100k"]:
            yield case(table, f"a handler that arms one, {size}", f"single {owner} defaults", SIZES[size], OF_NGINX)
    yield case(OTHERS, "a handler that arms none", "nothing other defaults", 100, OF_NGINX)

    yield case(MOVING, "recorded load, an operation", "replay connection recorded", RECORDED_CONNECTIONS, OF_NGINX)
    for size, count in SIZES.items():
        yield case(MOVING, f"a timeout's life, {size}", "life connection equal", count, OF_NGINX)
    for owner, whose in [("connection", "timeouts"), ("other", "other timers")]:
        for deadlines in ["uniform", "equal"]:
            for size in ["100", "10k", "1M"]:
                label = f"expiry of {whose}, {deadlines}, {size}"
                yield case(MOVING, label, f"expiry {owner} {deadlines}", SIZES[size], [*FORMS, "rbtree"])

    for label, work in [
        ("timeouts, all cancelled", "connection cancelled"),
        ("timeouts, all postponed", "connection postponed"),
        ("other timers, all due in an hour", "other equal"),
        ("other timers, due in 1 ms to 3 days", "other spread"),
    ]:
        yield case(PAUSES, label, f"pause {work}", SIZES["1M"], FORMS)
