"""Runs the benchmarks, prints their tables and draws their plots. `make bench` calls this."""

import argparse
import os
import re
import resource
import sys
import time

import cost
import felt
import plots
import stores
import ticks
from harness import BUILD
from results import Row, markdown


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--filter", type=re.compile, default="", help="a regular expression on the cases' names")
    parser.add_argument("--repeats", type=int, default=3, choices=range(1, 100), metavar="1..99")
    arguments = parser.parse_args()

    every = [case for family in (stores, ticks, cost, felt) for case in family.cases()]
    chosen = [case for case in every if arguments.filter.search(case.name)]
    if not chosen:
        sys.exit("\n  ".join(["no case matches the filter; they are:", *(case.name for case in every)]))
    if not {0, 1} <= os.sched_getaffinity(0):
        sys.exit("the benchmarks need cores 0 and 1")
    os.sched_setaffinity(0, {1})
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if limit < 19_000:
        sys.exit(f"the benchmarks need 19,000 descriptors, and the hard limit is {limit:,}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))

    start = time.monotonic()
    rows: list[Row] = []
    for number, case in enumerate(chosen, 1):
        print(f"[{number}/{len(chosen)}, {time.monotonic() - start:.0f} s] {case.name}", file=sys.stderr, flush=True)
        rows += case.run(arguments.repeats)

    directory = BUILD / "bench"
    directory.mkdir(exist_ok=True)
    report = "\n".join(markdown(rows)) + "\n"
    (directory / "results.md").write_text(report)
    plots.draw(rows, directory)
    print(report)
    print(
        f"Medians of {arguments.repeats}, ± half the range, in {time.monotonic() - start:.0f} s. Tables and plots: {directory}"
    )


if __name__ == "__main__":
    main()
