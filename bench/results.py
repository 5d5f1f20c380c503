"""What a benchmark measured, and how that is printed."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field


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
        if all(name in self.samples for name in (*above, below)):
            least = map(min, zip(*(self.samples[name] for name in above)))
            self.samples[column] = [a / b for a, b in zip(least, self.samples[below])]

    def cell(self, column: str) -> str:
        """The median, and half the range as a share of it."""
        if column not in self.samples:
            return ""
        figures, median = self.samples[column], self.median(column)
        spread = (max(figures) - min(figures)) / 2
        if not spread:
            return number(median)
        return f"{number(median)} ±{100 * spread / abs(median):.0f}%" if median else f"0 ±{number(spread)}"


@dataclass
class Case:
    name: str
    run: Callable[[int], list[Row]]
    # As in a Scene.
    lua: bool = False
    since: tuple[int, ...] = ()


def number(figure: float) -> str:
    return f"{figure:,.0f}" if abs(figure) >= 100 else f"{figure:.3g}"


def percentile(figures: list[float], share: float) -> float:
    return sorted(figures)[min(len(figures) - 1, int(share * len(figures)))]


def markdown(grid: list[list[str]]) -> str:
    """A table whose first line is its heading."""
    widths = [max(3, *map(len, column)) for column in zip(*grid)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    return "".join(
        f"| {' | '.join([first.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])} |\n"
        for first, *cells in [grid[0], rule, *grid[1:]]
    )


def tables(rows: list[Row]) -> Iterator[tuple[str, str]]:
    """Each table's title and text."""
    for title in dict.fromkeys(row.table for row in rows):
        members = [row for row in rows if row.table == title]
        widest_first = sorted(members, key=lambda row: -len(row.samples))
        columns = list(dict.fromkeys(column for row in widest_first for column in row.samples))
        yield title, markdown([["", *columns], *([row.label, *map(row.cell, columns)] for row in members)])
