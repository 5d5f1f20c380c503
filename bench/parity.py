"""Runs stock nginx and both forms on the same loads, and flags whatever is worse than stock.

`make parity` calls this, and docs/benchmarks.md has the method. The exit status is 1 if anything is flagged.
"""

import contextlib
import functools
import statistics
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import machine
from harness import FORMS
from load import Clients, Plan, Scene, Stage, wait
from results import markdown, number
from scenes import SCENES

# A window's length. From a suspect's third round on, each is twice as long as the last, since a
# server that puts work off until after the window looks better than it is.
SECONDS = 0.25
# A timer that repeats is a tick after these, so they come before the load.
FIRST_TICKS = 3
# The gap between two servers that are the same is the noise.
STOCKS = ["stock", "second stock"]
WORKER = "worker"
# The search for stock's capacity raises arrivals by this factor, while this share of them is answered.
STEP = 1.1
KEEPING_UP = 0.95


@dataclass(frozen=True)
class Level:
    """A share of stock's capacity, offered in a closed or an open loop."""

    name: str
    share: float | None
    is_open: bool = False

    def plan(self, clients: Clients, capacity: float, seconds: float, seed: int) -> Plan:
        if clients.think or self.share is None:
            return Plan(seconds, think=clients.think, seed=seed)
        rate = self.share * max(capacity, 1)
        # A flood waits for nothing, so its loop is always open.
        if self.is_open or clients.protocol == "flood":
            return Plan(seconds, arrivals=rate, seed=seed)
        return Plan(seconds, think=clients.connections * clients.streams / rate, seed=seed)


FLAT_OUT = Level("closed, flat out", None)
LEVELS = [
    Level("closed, 50%", 0.5),
    Level("closed, 100%", 1),
    FLAT_OUT,
    Level("open, 50%", 0.5, True),
    Level("open, 100%", 1, True),
    Level("open, 130%", 1.3, True),
]


@dataclass(frozen=True)
class Tolerance:
    """A difference that a short window cannot tell from none: a share of stock's figure, plus an amount."""

    share: float
    amount: float
    more_is_better: bool = False
    # Heavy clients may wait twice as long for the sake of light ones.
    heavy_factor: float = 1

    def is_exceeded(self, figure: float, stock: float, noise: float, heavy: bool) -> bool:
        allowed = stock * (self.heavy_factor if heavy else 1)
        loss = allowed - figure if self.more_is_better else figure - allowed
        return loss > noise + self.share * allowed + self.amount


TOLERANCES = {
    "errors": Tolerance(0.25, 0),
    "answers/s": Tolerance(0.05, 1 / SECONDS, more_is_better=True, heavy_factor=0.5),
    "p50, ms": Tolerance(0.15, 0.1, heavy_factor=2),
    "p99, ms": Tolerance(0.25, 1, heavy_factor=2),
    "CPU, %": Tolerance(0.05, 0.5),
    "connects/s": Tolerance(0.25, 200),
    "ticks/s": Tolerance(0.05, 0, more_is_better=True),
}

# Whose figure it is, a group of clients' or the worker's, and which.
Key = tuple[str, str]
Figures = dict[Key, float]
# One window on each of several servers.
Round = dict[str, Figures]


def measure(stage: Stage, plans: Mapping[Clients, Plan], ticker: bool) -> Figures:
    with contextlib.ExitStack() as stack:
        ticks = stack.enter_context(stage.ticking()) if ticker else []
        time.sleep(FIRST_TICKS * 0.022 * ticker)
        connects, cpu = stage.connects(), stage.cpu_seconds()
        stage.start(plans)
        reports = stage.reports(list(plans))
        cpu, connects = stage.cpu_seconds() - cpu, stage.connects() - connects

    figures: Figures = {}
    for clients, report in reports.items():
        figures[clients.name, "errors"] = sum(report.errors.values())
        figures[clients.name, "answers/s"] = report.rate
        if report.waits:
            figures |= {(clients.name, "p50, ms"): wait(0.5, report), (clients.name, "p99, ms"): wait(0.99, report)}
    seconds = max(report.seconds for report in reports.values())
    figures[WORKER, "CPU, %"] = 100 * cpu / seconds
    figures[WORKER, "connects/s"] = connects / seconds
    if ticks:
        figures[WORKER, "ticks/s"] = 1000 / statistics.mean(interval for interval, _ in ticks[FIRST_TICKS:])
    return figures


def losses(scene: Scene, rounds: list[Round], form: str) -> set[Key]:
    """The figures in which a form did worse than stock in the last round."""
    first, second = (rounds[-1][name] for name in STOCKS)
    stock = {key: (first[key] + second[key]) / 2 for key in first.keys() & second.keys()}
    figures = rounds[-1][form]
    heavy = {clients.name for clients in scene.clients if clients.heavy}
    # More work may take more CPU and more connects, in proportion.
    gain = max([1, *(figures[key] / stock[key] for key in stock if key[1] == "answers/s" and stock[key])])

    def is_loss(key: Key) -> bool:
        pairs = [[one[name][key] for name in STOCKS] for one in rounds if all(key in one[name] for name in STOCKS)]
        noise = statistics.median(abs(a - b) for a, b in pairs)
        expected = stock[key] * (gain if key[1] in ("CPU, %", "connects/s") else 1)
        return TOLERANCES[key[1]].is_exceeded(figures[key], expected, noise, key[0] in heavy)

    return set(filter(is_loss, stock.keys() & figures.keys()))


@dataclass
class Outcome:
    """Of a scene at one level, with or without the ticker."""

    label: str
    rounds: list[Round]
    flagged: dict[str, set[Key]]

    def cell(self, key: Key) -> str:
        def median(flavour: str) -> str:
            names = STOCKS if flavour == "stock" else [flavour]
            figures = [one[name][key] for one in self.rounds for name in names if key in one.get(name, {})]
            text = number(statistics.median(figures)) if figures else "-"
            return f"**{text}**" if key in self.flagged.get(flavour, ()) else text

        measured = any(figures.get(key) for one in self.rounds for figures in one.values())
        return " / ".join(map(median, machine.FLAVOURS)) if measured else ""

    def lines(self, scene: Scene) -> Iterator[list[str]]:
        for index, clients in enumerate(scene.clients):
            cells = [self.cell((clients.name, c)) or ("" if index else self.cell((WORKER, c))) for c in TOLERANCES]
            yield [f"{self.label}: {clients.name}", *cells]

    def complaints(self) -> Iterator[str]:
        for key in sorted(set().union(*self.flagged.values())):
            yield f"{self.label}: {key[0]} {key[1]} {self.cell(key)}"


def run_flat_out(stage: Stage) -> Figures:
    return measure(stage, {clients: FLAT_OUT.plan(clients, 0, SECONDS, 0) for clients in stage.groups}, ticker=False)


def capacities(scene: Scene, stock: Stage) -> dict[Clients, float]:
    """The most that stock keeps up with. A closed loop that is flat out sends in bunches, and may get
    much less than that, so arrivals are raised from there until stock falls behind."""
    flat_out = run_flat_out(stock)
    rates = {clients: flat_out[clients.name, "answers/s"] for clients in scene.clients}
    if not all(rates.values()):
        raise RuntimeError(f"stock did not answer in {scene.name!r}:\n{stock.nginx.log[-2000:]}")
    scaled = [clients for clients in scene.clients if not clients.think]
    while scaled:
        busiest = max(scaled, key=rates.__getitem__)
        plans = {c: Level("", STEP, True).plan(c, rates[c], SECONDS, 0) for c in scene.clients}
        # Twice, so that one disturbed window does not end the search.
        tries = (measure(stock, plans, ticker=False)[busiest.name, "answers/s"] for _ in range(2))
        if all(rate < KEEPING_UP * STEP * rates[busiest] for rate in tries):
            break
        rates = {clients: STEP * rate for clients, rate in rates.items()}
    return rates


def compare(scene: Scene, repeats: int) -> Iterator[Outcome]:
    with contextlib.ExitStack() as stack:
        stages = {name: Stage(stack, name.split()[-1], scene) for name in (STOCKS[0], *FORMS, STOCKS[1])}
        # This fills the servers' pools and caches.
        for stage in stages.values():
            run_flat_out(stage)
        capacity = capacities(scene, stages["stock"])

        for level in [FLAT_OUT] if all(clients.think for clients in scene.clients) else LEVELS:
            for ticker in (False, True):
                outcome = Outcome(level.name + (", ticker" if ticker else ""), [], {})
                suspects = list(FORMS)
                while suspects and (seed := len(outcome.rounds)) <= repeats:
                    seconds = SECONDS * 2 ** min(max(seed - 1, 0), 3)
                    plans = {c: level.plan(c, capacity[c], seconds, seed) for c in scene.clients}
                    names = (STOCKS[0], *suspects, STOCKS[1])
                    outcome.rounds.append({name: measure(stages[name], plans, ticker) for name in names})
                    for form in suspects:
                        found = losses(scene, outcome.rounds, form)
                        outcome.flagged[form] = outcome.flagged.get(form, found) & found
                    suspects = [form for form in suspects if outcome.flagged[form]]
                yield outcome


def run(scenes: list[Scene], repeats: int) -> tuple[str, list[str]]:
    """Prints each scene's table. Returns all that it printed, and what is flagged."""
    report = ""
    complaints: list[str] = []
    for scene in scenes:
        start = time.monotonic()
        outcomes = list(compare(scene, repeats))
        grid = [["", *TOLERANCES], *(line for outcome in outcomes for line in outcome.lines(scene))]
        used = [column for column in zip(*grid) if any(column[1:])]
        text = f"\n### {scene.name} ({time.monotonic() - start:.0f} s)\n\n{markdown(list(map(list, zip(*used))))}"
        print(text, end="", flush=True)
        report += text
        complaints += (f"- {scene.name}; {line}" for outcome in outcomes for line in outcome.complaints())
    return report, complaints


def main() -> None:
    scenes, repeats = machine.begin(__doc__, SCENES)
    lua = [scene for scene in scenes if scene.lua]

    start = time.monotonic()
    key = f"Each cell is {' / '.join(machine.FLAVOURS)}. What is worse than stock is in **bold**.\n"
    print(key, end="")
    parts = [run([scene for scene in scenes if not scene.lua], repeats)]
    if lua:
        parts.append(machine.on_debian(functools.partial(run, lua, repeats)))

    complaints = [line for _, lines in parts for line in lines]
    verdict = "\n".join(["\n### Worse than stock\n", *(complaints or ["Nothing."])])
    path = machine.OUTPUT / "parity.md"
    path.write_text("".join([key, *(report for report, _ in parts), verdict, "\n"]))
    print(f"{verdict}\n\n{len(scenes)} scenes in {time.monotonic() - start:.0f} s. The report is {path}")
    sys.exit(1 if complaints else 0)


if __name__ == "__main__":
    main()
