"""The timer stores, one operation at a time. bench/timers has the driver."""

import functools
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

from harness import BUILD, ROOT, binary, scratch, shared_object
from results import WORKER_CORE, Case, Row

SOURCE = ROOT / "bench/timers"
PEERS = ["libev", "libuv", "libevent", "tokio"]
LIBRARIES = {"libev": "-lev", "libuv": "-luv", "libevent": "-levent_core"}
SIZES = {"1": 1, "100": 100, "10k": 10_000, "100k": 100_000, "1M": 1_000_000, "10M": 10_000_000}
FOUR_SIZES = ["100", "10k", "100k", "1M"]

CHURN = {
    "cancel+arm": "Cancel + arm, ns",
    "re-arm": "Re-arm, ns",
    "cancel+arm/connection": "Cancel + arm of a connection's timeout, ns",
    "re-arm/connection": "Re-arm of a connection's timeout, ns",
}


@functools.cache
def delay_queue() -> Path:
    target = BUILD / "delay-queue"
    manifest = ROOT / "bench/delay-queue/Cargo.toml"
    subprocess.run(
        ["cargo", "build", "-q", "--release", "--locked", "--manifest-path", manifest, "--target-dir", target],
        check=True,
    )
    return target / "release/libdelay_queue.a"


def measure(store: str, work: str, deadlines: str, count: int, seed: int) -> float:
    """`prebuilt` is the very module that `rbtree` is, loaded into the patched nginx."""
    header = "nginx" if store in ("rbtree", "evcore", "prebuilt") else store
    library = delay_queue() if store == "tokio" else LIBRARIES.get(store, "-lm")
    headers = "patched" if store == "evcore" else "stock"
    module = shared_object(headers, "-O2", f'-DSTORE="{header}.h"', SOURCE / "driver.c", library, "-lm")
    configuration = Path(scratch().name, "store.conf")
    configuration.write_text(f"""
        load_module {module}; env BENCH; daemon off; master_process off; pid store.pid; error_log stderr error;
        events {{ worker_connections {count + 8 if "connection" in work else 8}; }}""")
    nginx = binary("patched" if store in ("evcore", "prebuilt") else "stock")
    command = [*WORKER_CORE, str(nginx), "-p", scratch().name, "-c", str(configuration), "-e", "stderr"]
    return float(subprocess.check_output(command, env=os.environ | {"BENCH": f"{work} {deadlines} {count} {seed}"}))


def case(table: str, work: str, deadlines: str, size: str, stores: list[str]) -> Case:
    def run(repeats: int) -> list[Row]:
        row = Row(table, f"{deadlines}, {size}")
        for seed in range(repeats):
            for store in stores:
                row.add(store, measure(store, work, deadlines, SIZES[size], seed))
        if "rbtree" in stores:
            row.ratio("x rbtree", ["rbtree"], "evcore")
        if "libev" in stores:
            row.ratio("x best peer", [peer for peer in PEERS if peer in stores], "evcore")
        if "prebuilt" in stores:
            row.ratio("prebuilt x rbtree", ["rbtree"], "prebuilt")
        if work == "cancel+arm" and "rbtree" not in stores:
            row.ratio("evcore / floor", ["evcore"], "floor")
        return [row]

    return Case(f"store {work} {deadlines} {size}", run)


def cases() -> Iterator[Case]:
    for work, table in CHURN.items():
        own = "connection" in work
        stores = ["floor", "evcore", "rbtree"] if own else ["floor", "evcore", "prebuilt", "rbtree", *PEERS]
        for deadlines in ["defaults", "hours", *(["equal"] if own else ["uniform", "heavy-tailed", "equal"])]:
            for size in FOUR_SIZES if deadlines in ("defaults", "hours") else ["100", "100k"]:
                yield case(table, work, deadlines, size, stores)
    for size in ["1M", "10M"]:
        yield case("Growth of cancel + arm, ns", "cancel+arm", "uniform", size, ["floor", "evcore"])

    three = ["floor", "evcore", "rbtree"]
    for size in ["100k", "1M"]:
        for deadlines in ["uniform", "equal"]:
            yield case("Expiry over 60 s, ns a timer", "expiry", deadlines, size, three)
        for deadlines in ["mostly-cancelled", "mostly-expiring"]:
            yield case("A timer's whole life, ns", "life", deadlines, size, three)
    for deadlines in ["uniform", "hours"]:
        for size in ["1", "100", "1M"]:
            yield case("ngx_event_find_timer, ns", "find", deadlines, size, three)
    for deadlines in ["ms-to-days", "equal"]:
        yield case("Longest pause for upkeep, µs of CPU", "pause", deadlines, "1M", ["evcore"])
