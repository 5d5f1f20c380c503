"""Draws whichever plots the rows have figures for."""

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter

import felt
import stores
import ticks
from results import Row

matplotlib.rcParams.update(
    {"svg.fonttype": "none", "svg.hashsalt": "", "axes.spines.top": False, "axes.spines.right": False, "font.size": 9}
)

COLOURS = {
    "evcore": "#0072b2", "unmarked": "#0072b2", "prebuilt": "#56b4e9", "pacing": "#56b4e9",
    "rbtree": "#d55e00", "stock": "#d55e00", "floor": "#999999",
    "libev": "#009e73", "libuv": "#cc79a7", "libevent": "#e69f00", "tokio": "#555555",
}  # fmt: skip


def error_bars(rows: list[Row], column: str) -> list[list[float]]:
    return [[abs(end(row.samples[column]) - row.median(column)) for row in rows] for end in (min, max)]


def store_costs(rows: list[Row]) -> Figure | None:
    panels = {
        f"{stores.CHURN[work].removesuffix(', ns')}, {deadlines}": found
        for work, deadlines in [("cancel+arm", "defaults"), ("cancel+arm", "hours"), ("re-arm", "defaults")]
        if (found := [row for row in rows if row.table == stores.CHURN[work] and row.label.startswith(deadlines)])
    }
    if not panels:
        return None
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    for axes, (title, members) in zip(figure.subplots(1, len(panels), sharey=True, squeeze=False)[0], panels.items()):
        sizes = [row.label.split()[-1] for row in members]
        for store in filter(COLOURS.__contains__, members[0].samples):
            medians, style = [row.median(store) for row in members], "--" if store == "floor" else "o-"
            axes.errorbar(
                sizes, medians, error_bars(members, store), fmt=style, color=COLOURS[store], label=store, ms=3
            )
        axes.set(title=title, xlabel="timers armed", yscale="log")
        axes.yaxis.set(major_formatter=StrMethodFormatter("{x:g}"), minor_formatter=NullFormatter())
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("ns, lower is better")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    return figure


def bars(axes: Axes, rows: list[Row], column: str) -> None:
    colours = [COLOURS[row.label.split()[-1]] for row in rows]
    medians = [row.median(column) for row in rows]
    drawn = axes.barh([row.label for row in rows], medians, xerr=error_bars(rows, column), color=colours, ecolor="#444")
    axes.bar_label(drawn, [f"{median:.3g}" if median < 100 else f"{median:,.0f}" for median in medians], padding=3)
    axes.set_title(column)
    axes.margins(x=0.2, y=0.02)


def side_by_side(rows: list[Row], table: str, columns: list[str]) -> Figure | None:
    members = [row for row in rows if row.table == table]
    if not members:
        return None
    figure = Figure(figsize=(10, 1 + 0.26 * len(members)), layout="constrained")
    for axes, column in zip(figure.subplots(1, len(columns), sharey=True), columns):
        bars(axes, members, column)
    figure.axes[0].invert_yaxis()
    figure.suptitle(table)
    return figure


def draw(rows: list[Row], directory: Path) -> None:
    figures = {
        "stores": store_costs(rows),
        "ticks": side_by_side(rows, ticks.TABLE, ["ticks/s", "p99 lateness, ms"]),
        "felt": side_by_side(
            rows, felt.TABLE, ["5 ms sleep p99, ms", "limit_req p99 error, ms", "replies lost, %", "p99, ms"]
        ),
    }
    for name, figure in figures.items():
        if figure:
            figure.savefig(
                directory / f"{name}.svg", metadata={"Date": None, "Creator": None, "Type": None, "Format": None}
            )
