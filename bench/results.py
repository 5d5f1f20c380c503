"""What a benchmark measured, and how that is printed."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

# The worker under test has one core to itself, and all that loads it has the other.
WORKER_CORE = ["taskset", "-c", "0"]
LOAD_CORE = ["taskset", "-c", "1"]


@dataclass
class Row:
    """One line of a table: for each column, the figure from each repetition."""

    table: str
    label: str
    samples: dict[str, list[float]] = field(default_factory=dict)

    def add(self, column: str, figure: float) -> None:
        self.samples.setdefault(column, []).append(figure)

    def median(self, column: str) -> float:
        return statistics.median(self.samples[column])

    def ratio(self, column: str, above: list[str], below: str) -> None:
        """Adds a column that compares within each repetition, with the least of `above`."""
        least = map(min, zip(*(self.samples[name] for name in above)))
        self.samples[column] = [a / b for a, b in zip(least, self.samples[below])]

    def cell(self, column: str) -> str:
        """The median, and half the range as a share of it."""
        if column not in self.samples:
            return ""
        figures, median = self.samples[column], self.median(column)
        text = f"{median:,.0f}" if abs(median) >= 100 else f"{median:.3g}"
        spread = (max(figures) - min(figures)) / 2
        if not spread:
            return text
        return f"{text} ±{100 * spread / abs(median):.0f}%" if median else f"{text} ±{spread:.2g}"


@dataclass
class Case:
    name: str
    run: Callable[[int], list[Row]]


def percentile(figures: list[float], share: float) -> float:
    return sorted(figures)[min(len(figures) - 1, int(share * len(figures)))]


def markdown(rows: list[Row]) -> Iterator[str]:
    for table in dict.fromkeys(row.table for row in rows):
        members = [row for row in rows if row.table == table]
        columns = list(dict.fromkeys(column for row in members for column in row.samples))
        grid = [["", *columns], *([row.label, *map(row.cell, columns)] for row in members)]
        widths = [max(3, *map(len, column)) for column in zip(*grid)]
        grid.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
        yield f"\n### {table}\n"
        for first, *cells in grid:
            yield f"| {' | '.join([first.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])} |"
