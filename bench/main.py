"""Runs the benchmarks, prints their tables and draws their plots. `make bench` calls this."""

import functools
import re
import sys
import time

import balance
import cost
import fairness
import limits
import machine
import plots
import stores
import ticks
from harness import ROOT
from results import Row, tables


def with_tables(page: str, texts: dict[str, str]) -> str:
    """Puts each table between the lines `<!-- table: ITS TITLE -->` and `<!-- end -->`."""

    def fill(place: re.Match[str]) -> str:
        return f"<!-- table: {place[1]} -->\n\n{texts[place[1]]}\n<!-- end -->" if place[1] in texts else place[0]

    return re.sub(r"<!-- table: (.*?) -->.*?<!-- end -->", fill, page, flags=re.S)


def main() -> None:
    every = [case for family in (fairness, balance, ticks, limits, cost, stores) for case in family.cases()]
    chosen, repeats = machine.begin(__doc__, every)

    start = time.monotonic()
    rows: list[Row] = []
    for number, case in enumerate(chosen, 1):
        print(f"[{number}/{len(chosen)}, {time.monotonic() - start:.0f} s] {case.name}", file=sys.stderr, flush=True)
        rows += machine.on_debian(functools.partial(case.run, repeats)) if case.lua else case.run(repeats)
        # After each case, so that a failure loses nothing that came before it.
        texts = dict(tables(rows))
        (machine.OUTPUT / "benchmarks.md").write_text(with_tables((ROOT / "docs/benchmarks.md").read_text(), texts))
        report = "".join(f"\n### {title}\n\n{text}" for title, text in texts.items())
        (machine.OUTPUT / "results.md").write_text(report)

    plots.draw(rows, machine.OUTPUT / "plots")
    print(report)
    print(f"Medians of {repeats}, ± half the range, in {time.monotonic() - start:.0f} s.")
    print(f"Tables and plots: {machine.OUTPUT}")


if __name__ == "__main__":
    main()
