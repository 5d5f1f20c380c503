"""Draws whichever plots the rows have figures for."""

import math
from collections.abc import Callable
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, StrMethodFormatter

import fairness
import stores
import ticks
from results import Row, number

matplotlib.rcParams.update(
    {"svg.fonttype": "none", "svg.hashsalt": "", "axes.spines.top": False, "axes.spines.right": False, "font.size": 10}
)

COLOURS = {
    "stock": "#d55e00", "rbtree": "#d55e00", "patched": "#0072b2", "module": "#56b4e9", "HAProxy": "#999999",
    "floor": "#999999", "libev": "#009e73", "libuv": "#cc79a7", "libevent": "#e69f00", "tokio": "#555555",
}  # fmt: skip
PLAIN_NUMBERS = "{x:,g}"
# The shortest wait that a plot tells apart from none, in milliseconds.
SHORTEST = 0.01

# For each load, each server's milliseconds.
Waits = dict[str, dict[str, float]]


def bars(axes: Axes, title: str, waits: Waits) -> None:
    """A group of bars for each load, on a logarithmic scale."""
    position, centres = 0.0, []
    for group in waits.values():
        centres.append(position + (len(group) - 1) / 2)
        for server, wait in group.items():
            drawn = axes.barh(position, max(wait, SHORTEST), height=0.9, color=COLOURS[server], label=server)
            axes.bar_label(drawn, [number(float(f"{wait:.2g}"))], padding=3, fontsize=8)
            position += 1
        position += 0.8
    every = [max(wait, SHORTEST) for group in waits.values() for wait in group.values()]
    axes.set(title=title, xscale="log", xlabel="milliseconds, logarithmic", ylim=(position - 1, -1))
    axes.set_xlim(10 ** math.floor(math.log10(min(every))), 4 * max(every))
    axes.set_yticks(centres, list(waits))
    axes.tick_params(axis="y", length=0)
    axes.xaxis.set(major_formatter=StrMethodFormatter(PLAIN_NUMBERS), minor_locator=NullLocator())
    axes.grid(axis="x", alpha=0.25)
    axes.set_axisbelow(True)


def add_legend(figure: Figure) -> None:
    handles, labels = figure.axes[0].get_legend_handles_labels()
    named = dict(zip(labels, handles))
    if named:
        figure.legend(named.values(), named, loc="outside lower center", ncols=len(named), frameon=False)


def bar_panels(title: str, panels: dict[str, Waits]) -> Figure:
    count = sum(len(group) + 0.8 for group in next(iter(panels.values())).values())
    figure = Figure(figsize=(9, 1.7 + 0.135 * count), layout="constrained")
    for axes, (name, waits) in zip(figure.subplots(1, len(panels), sharey=True, squeeze=False)[0], panels.items()):
        bars(axes, name, waits)
    figure.suptitle(title, fontweight="bold")
    return figure


def light_clients(rows: list[Row]) -> Figure:
    columns = {"On an open connection, p99": fairness.DIRECT_P99, "On a new connection, median": fairness.NEW_P50}
    panels: dict[str, Waits] = {name: {} for name in columns}
    for name, column in columns.items():
        for row in rows:
            load, server = row.label.rsplit(": ", 1)
            panels[name].setdefault(load, {})[server] = row.median(column)
    return bar_panels("How long a light request waits while others saturate the worker", panels)


def tick_lateness(rows: list[Row]) -> Figure:
    columns = {column.split()[-1]: column for column in rows[0].samples if column.startswith(ticks.LATENESS)}
    waits = {row.label: {server: row.median(column) for server, column in columns.items()} for row in rows}
    return bar_panels("How late a 20 ms tick is in a saturated worker, p99", {"": waits})


def store_costs(rows: list[Row]) -> Figure:
    figure = Figure(figsize=(9, 4), layout="constrained")
    for axes, work in zip(figure.subplots(1, 2, sharey=True), (stores.CANCEL_AND_ARM, stores.RE_ARM)):
        members = {size: row for size in stores.SIZES for row in rows if row.label == f"{work}, {size}"}
        for store in COLOURS:
            if medians := [row.median(store) for row in members.values() if store in row.samples]:
                style = "--" if store == "floor" else "o-"
                axes.plot(list(members), medians, style, color=COLOURS[store], label=store, ms=3)
        axes.set(title=work, xlabel="timers armed", yscale="log")
        axes.yaxis.set(major_formatter=StrMethodFormatter(PLAIN_NUMBERS), minor_locator=NullLocator())
        axes.grid(alpha=0.25)
    figure.axes[0].set_ylabel("nanoseconds, logarithmic")
    figure.suptitle("What a connection's timeout costs", fontweight="bold")
    return figure


PLOTS: dict[str, tuple[str, Callable[[list[Row]], Figure]]] = {
    "light": (fairness.TABLE, light_clients),
    "ticks": (ticks.TABLE, tick_lateness),
    "stores": (stores.CONNECTIONS, store_costs),
}


def draw(rows: list[Row], directory: Path) -> None:
    directory.mkdir(exist_ok=True)
    for name, (table, plot) in PLOTS.items():
        if members := [row for row in rows if row.table == table]:
            figure = plot(members)
            add_legend(figure)
            figure.savefig(directory / f"{name}.svg", metadata=dict.fromkeys(["Date", "Creator", "Type", "Format"]))
