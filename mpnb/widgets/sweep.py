"""A cell's items side by side: what to call each, its colour, which lead and which ran wild."""

import math
import re
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from mpnb.status import ItemStatus, JobStatus
from mpnb.widgets import text
from mpnb.widgets.charts import COLOURS, Point
from mpnb.widgets.scene import noun_of

MAX_RUNS = 2000
_LOWER_IS_BETTER = re.compile(r"loss|err|perplex|ppl|nll|mse|mae", re.IGNORECASE)
_RISEN = 4  # A falling measure has diverged if it reached so many times its start, and stays up.
_OUT_OF_SCALE = 1e4  # Any measure has, at this many times its usual end.


@dataclass(eq=False)
class Run:
    """One item or rank among the others."""

    job: JobStatus
    item: ItemStatus
    number: str  # As "#3", "fit #3" or "Rank 0".
    name: str  # The number, and the arguments that set it apart.
    colour: int = 0
    curves: dict[str, Sequence[Point]] = field(default_factory=dict)
    wild: set[str] = field(default_factory=set)  # Its curves that diverged or ended in NaN.

    def latest(self, measure: str) -> float:
        return self.curves[measure][-1][1]


class Measure:
    """One name given to `report`."""

    def __init__(self, name: str, runs: list[Run]) -> None:
        self.name, self.runs = name, runs
        finite = [run for run in runs if math.isfinite(run.latest(name))]
        ends = [(run.curves[name][0][1], run.latest(name)) for run in finite]
        trend = sum((last > first) - (last < first) for first, last in ends)
        self.falls = bool(_LOWER_IS_BETTER.search(name)) or trend < 0
        # Ranks work together, so none of them leads.
        self.is_contest = len(runs) > 1 and any(noun_of(run.job) != "rank" for run in runs)
        self.has_curves = any(len(run.curves[name]) > 1 for run in runs)

        start = statistics.median_low([abs(first) for first, _ in ends] or [0])
        end = statistics.median_low([abs(last) for _, last in ends] or [0])
        self.ranked = []
        for run in runs:
            first, last = run.curves[name][0][1], run.latest(name)
            unimproved = self.falls and last >= first * 0.9 and len(run.curves[name]) > 1
            risen = (
                unimproved and max(y for _, y in run.curves[name]) > _RISEN * max(start, first) > 0
            )
            if risen or not math.isfinite(last) or abs(last) > _OUT_OF_SCALE * max(start, end, 1):
                run.wild.add(name)
            else:
                self.ranked.append(run)
        self.ranked.sort(key=lambda run: run.latest(name), reverse=not self.falls)


class Sweep:
    def __init__(self, jobs: Sequence[JobStatus]) -> None:
        self.runs = runs_of(jobs)
        by_name: dict[str, list[Run]] = {}
        for run in self.runs:
            run.curves = {curve.name: curve.points for curve in run.item.curves if curve.points}
            for name in run.curves:
                by_name.setdefault(name, []).append(run)
        self.measures = [Measure(name, runs) for name, runs in by_name.items()]
        self.legend = self._colour()

    @property
    def order(self) -> Measure | None:
        """The measure that ranks the table."""
        return next((each for each in self.measures if each.has_curves and each.is_contest), None)

    def by_interest(self) -> list[Run]:
        """The best first, then those that went wrong, then the rest."""
        first = dict.fromkeys(self.order.ranked if self.order else [])
        rest = [run for run in self.runs if run not in first]
        return [*first, *sorted(rest, key=lambda run: not (run.wild or run.item.error))]

    def _colour(self) -> list[str]:
        """A colour for each run, or in a crowd for each value of one argument. Name the colours."""
        drawn = [run for run in self.runs if run.curves]
        for position, run in enumerate(self.runs):
            run.colour = position
        if len(self.runs) <= COLOURS:
            return [run.name for run in self.runs]
        for parameter, values in _values(run.item for run in self.runs).items():
            if 1 < len(values) <= COLOURS and all(
                parameter in dict(r.item.arguments) for r in drawn
            ):
                for run in drawn:
                    run.colour = values.index(dict(run.item.arguments)[parameter])
                return [f"{parameter}={value}" for value in values]
        return []


def runs_of(jobs: Sequence[JobStatus], *, only_failed: bool = False) -> list[Run]:
    listed = [job for job in jobs if job.items]
    runs: list[Run] = []
    for position, job in enumerate(listed, 1):
        items = [item for item in job.items if item.error or not only_failed]
        if not items:
            continue
        prefix = "#" if noun_of(job) == "worker" else f"{noun_of(job).title()} "
        rivals = [each.name for each in listed if noun_of(each) == noun_of(job)]
        if len(rivals) > 1:
            which = f" ({position})" if rivals.count(job.name) > 1 else ""
            prefix = f"{text.clip(job.name, 24)}{which} {prefix}"
        shared = {name for name, values in _values(job.items).items() if len(values) == 1}
        hidden = {"rank"} | (shared if len(job.items) > 1 else set())
        for item in items:
            apart = [f"{name}={value}" for name, value in item.arguments if name not in hidden]
            number = f"{prefix}{item.index}"
            runs.append(Run(job, item, number, f"{number} {', '.join(apart)}".strip()))
    if len(runs) > MAX_RUNS:
        runs = [run for run in runs if run.item.error or run.item.curves] or runs
    return runs[-MAX_RUNS:]


def _values(items: Iterable[ItemStatus]) -> dict[str, list[str]]:
    """Each parameter's distinct values, in the order of their first use."""
    values: dict[str, dict[str, None]] = {}
    for item in items:
        for name, value in item.arguments:
            values.setdefault(name, {})[value] = None
    return {name: list(each) for name, each in values.items()}
