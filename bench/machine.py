"""What `make bench` and `make parity` need of the machine and the builds, and their common options."""

import argparse
import functools
import os
import re
import resource
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Protocol, TypeVar
from unittest.mock import patch

from harness import BUILD, FORMS, MODULE, ROOT, UNPACKED, built_with, version_text

# The worker under test has one core to itself, and all that loads it has the other.
WORKER_CORE = ["taskset", "-c", "0"]
LOAD_CORE = ["taskset", "-c", "1"]
BOTH_CORES = ["taskset", "-c", "0,1"]
FLAVOURS = ["stock", *FORMS]
DESCRIPTORS = 19_000
OUTPUT = BUILD / "bench"


class Named(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def lua(self) -> bool: ...

    @property
    def since(self) -> tuple[int, ...]: ...


N = TypeVar("N", bound=Named)
T = TypeVar("T")


def begin(description: str | None, every: Sequence[N]) -> tuple[list[N], int]:
    """Reads the command line and checks the machine. Returns what to run, and how many times."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--filter", default="", help="a regular expression on the cases' names")
    parser.add_argument("--repeats", type=int, default=3, choices=range(1, 100), metavar="1..99")
    arguments = parser.parse_args()

    try:
        chosen = [case for case in every if re.search(arguments.filter, case.name)]
    except re.error as error:
        sys.exit(f"the filter is not a regular expression: {error}")
    if not chosen:
        sys.exit("\n  ".join(["no case matches the filter; they are:", *(case.name for case in every)]))
    version = tuple(map(int, re.findall(r"/(\d+)\.(\d+)\.(\d+)", version_text())[0]))
    for case in [case for case in chosen if case.since > version]:
        print(f"Left out, as it needs nginx {'.'.join(map(str, case.since))}: {case.name}", file=sys.stderr)
        chosen.remove(case)
    if any(case.lua for case in chosen):
        debian_build()
    if "module" in FORMS and not MODULE.exists():
        sys.exit(f'there is no {MODULE}: run "make module", or set FORMS=patched')
    if not {0, 1} <= os.sched_getaffinity(0):
        sys.exit("the benchmarks need cores 0 and 1")
    os.sched_setaffinity(0, {1})
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if limit < DESCRIPTORS:
        sys.exit(f"the benchmarks need {DESCRIPTORS:,} descriptors, and the hard limit is {limit:,}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    OUTPUT.mkdir(exist_ok=True)
    return chosen, arguments.repeats


@functools.cache
def crate(name: str) -> Path:
    """Builds one of the crates in this directory, and returns where its products are."""
    # In the cache, so that the builds of all nginx versions share it.
    target = UNPACKED.parent / "bench"
    options = ["--manifest-path", str(ROOT / "bench" / name / "Cargo.toml"), "--target-dir", str(target)]
    subprocess.run([*BOTH_CORES, "cargo", "build", "-q", "--release", "--locked", *options], check=True)
    return target / "release"


def debian_build() -> Path:
    """Debian's Lua module loads only into Debian's nginx."""
    build = BUILD if built_with("--modules-path=/usr/lib/nginx/modules") else BUILD / "debian"
    if not (build / "stock/objs/nginx").exists():
        sys.exit(f'the Lua cases need Debian\'s nginx: run "make tools NGINX_VERSION=debian BUILD={build}"')
    return build


def on_debian(work: Callable[[], T]) -> T:
    """Does some work in a process for which Debian's is the build."""
    with (
        patch.dict(os.environ, BUILD=str(debian_build()), UNPACKED=str(UNPACKED)),
        ProcessPoolExecutor(1, get_context("spawn")) as pool,
    ):
        return pool.submit(work).result()
