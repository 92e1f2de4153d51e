"""What a group of children has done, in bounded space.

The driver's thread writes, and any thread may open a job or read.
"""

import bisect
import copy
import itertools
import math
import operator
import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mpnb._pickling.diagnose import short_repr
from mpnb._runtime.arguments import Parameters
from mpnb.status import Curve, ItemState, ItemStatus, JobState, JobStatus, Outcome, Span

OPEN_ENDED_ROWS = 10_000  # The items that are recorded of a job that may never end.
_LISTED_ITEMS = 1000
_LIST_FROM_SECONDS = 0.1  # A quicker job lists only the items that failed or reported.
_MAX_CURVES = 16
_MAX_POINTS = 512
_MAX_SPANS = 4096
_MAX_ENDED_JOBS = 64
_MAX_RUNNING_JOBS = 256
_MAX_LOOPS = 16
_LOOP_PAUSE = 0.5  # Seconds. Calls that are further apart are not of one loop.

Points = list[tuple[int, float]]
_first = operator.itemgetter(0)
_job_ids = itertools.count(1)


class Run(NamedTuple):
    """Items `first:stop` ended on one worker, and each took about so long."""

    first: int
    stop: int
    worker: int
    seconds: float


class Running(NamedTuple):
    worker: int
    seconds: float


class JobRecord:
    """One job's counts, and a row for each of its first `rows` items. It holds no large data."""

    def __init__(
        self,
        name: str,
        kind: str,
        background: bool,
        cell: str | None,
        parameters: Parameters,
        rows: float = OPEN_ENDED_ROWS,
    ) -> None:
        self.id = next(_job_ids)
        self.name, self.kind, self.background, self.cell = name, kind, background, cell
        self.parameters = parameters
        self.rows = rows
        self.calls = 1
        self.total: int | None = None
        self.done = self.failed = 0
        self.started = time.monotonic()
        self.finished: float | None = None
        self.cancelled = False
        self.running: dict[int, Running] = {}  # By index, as of the latest snapshot.
        self._arguments: list[tuple[int, Sequence[Any]]] = []  # Slices, with their first index.
        self._runs: list[Run] = []
        self._errors: dict[int, tuple[str, float]] = {}
        self._curves: dict[int, dict[str, Points]] = {}
        self._ended_items: dict[int, ItemStatus] = {}

    def add_arguments(self, first: int, items: Sequence[Any]) -> None:
        self._arguments.append((first, items))

    def add_run(self, run: Run) -> None:
        if run.first < self.rows:
            bisect.insort(self._runs, run, key=_first)

    def add_error(self, index: int, summary: str) -> None:
        self.failed += 1
        if index < self.rows or len(self._errors) < _LISTED_ITEMS:
            self._errors[index] = summary[:1000], time.monotonic()

    def add_points(self, index: int, name: str, new: Points) -> None:
        if index >= self.rows and index not in self._curves:
            return
        curves = self._curves.setdefault(index, {})
        if name in curves or len(curves) < _MAX_CURVES:
            # A second try counts its steps from 0 again.
            points = [point for point in curves.get(name, ()) if point[0] < new[0][0]] + new
            most = _MAX_POINTS if len(self._curves) <= _LISTED_ITEMS else 2
            curves[name] = _evenly(points, most // 2) if len(points) > most else points
            self._ended_items.pop(index, None)

    def curves(self, index: int) -> tuple[Curve, ...]:
        curves = self._curves.get(index, {}).copy()
        return tuple(Curve(name, tuple(points)) for name, points in curves.items())

    def snapshot(self) -> JobStatus:
        state: JobState = "running"
        if self.finished is not None:
            state = "cancelled" if self.cancelled else "failed" if self.failed else "done"
        listed = dict.fromkeys([*self.running, *self._errors.copy(), *self._curves.copy()])
        if (self.finished or math.inf) - self.started >= _LIST_FROM_SECONDS:
            listed |= dict.fromkeys(range(min(self._row_count(), _LISTED_ITEMS)))
        return JobStatus(
            id=self.id,
            name=self.name,
            kind=self.kind,
            state=state,
            total=self.total,
            done=self.done,
            failed=self.failed,
            running=len(self.running),
            started=self.started,
            finished=self.finished,
            background=self.background,
            calls=self.calls,
            items=tuple(map(self._item, sorted(itertools.islice(listed, _LISTED_ITEMS)))),
            cell=self.cell,
        )

    def table(self) -> list[dict[str, Any]]:
        return [self.row(index) for index in range(self._row_count())]

    def row(self, index: int) -> dict[str, Any]:
        row: dict[str, Any] = {"index": index}
        facts = dict(zip(("state", "seconds", "worker", "error"), self._facts(index), strict=True))
        numbers = {curve.name: curve.points[-1][1] for curve in self.curves(index)}
        for part in (self._named_arguments(index), facts, numbers):
            for name, value in part.items():
                taken = name in row or (name in facts and part is not facts)
                row[f"{name}_" if taken else name] = value
        return row

    def _item(self, index: int) -> ItemStatus:
        if item := self._ended_items.get(index):
            return item
        state, seconds, worker, error = self._facts(index)
        named = self._named_arguments(index).items()
        arguments = tuple((name, short_repr(value)) for name, value in named)
        failed_at = self._errors[index][1] if error else None
        curves = self.curves(index)
        item = ItemStatus(index, state, arguments, seconds, worker, error, failed_at, curves)
        if state == "failed" or (state == "done" and self.finished):
            self._ended_items[index] = item
        return item

    def _facts(self, index: int) -> tuple[ItemState, float | None, int | None, str | None]:
        run = _last_from(self._runs, index)
        seconds, worker = (run.seconds, run.worker) if run and index < run.stop else (None, None)
        if index in self._errors:
            return "failed", seconds, worker, self._errors[index][0]
        if worker is not None:
            return "done", seconds, worker, None
        if running := self.running.get(index):
            return "running", running.seconds, running.worker, None
        return "waiting" if self.finished is None else "cancelled", None, None, None

    def _named_arguments(self, index: int) -> dict[str, Any]:
        first, items = _last_from(self._arguments, index) or (0, ())
        return self.parameters.name(items[index - first]) if index - first < len(items) else {}

    def _row_count(self) -> int:
        first, items = self._arguments[-1] if self._arguments else (0, ())
        return int(min(self.rows, self.total or first + len(items)))

    def abridged(self) -> "JobRecord":
        """A copy with only what a snapshot needs."""
        if self._row_count() <= _LISTED_ITEMS:
            return self
        short, listed = copy.copy(self), [item.index for item in self.snapshot().items]
        found = [(index, _last_from(self._arguments, index) or (0, ())) for index in listed]
        short._arguments = [
            (at, items[at - first : at - first + 1]) for at, (first, items) in found
        ]
        short._runs = sorted(filter(None, {_last_from(self._runs, index) for index in listed}))
        short._errors = {index: self._errors[index] for index in listed if index in self._errors}
        short._curves = {index: self._curves[index] for index in listed if index in self._curves}
        return short

    def absorb(self, later: "JobRecord") -> None:
        """Count another ended job as part of this one."""
        self.total = None if self.total is None or later.total is None else self.total + later.total
        self.calls += later.calls
        self.done += later.done
        self.failed += later.failed
        self.cancelled |= later.cancelled
        self.started, self.finished = min(self.started, later.started), later.finished
        self.rows, self._arguments, self._runs = 0, [], []


def _last_from(rows: Sequence[Any], index: int) -> Any:
    """Of tuples that are sorted by their first index, the last that begins at or before this."""
    place = bisect.bisect_right(rows, index, key=_first)
    return rows[place - 1] if place else None


def _evenly(points: Points, count: int) -> Points:
    """About so many, spread over all the steps, with the first and the latest among them."""
    stride = (points[-1][0] - points[0][0]) / count or 1.0
    return [points[0], *{step // stride: (step, value) for step, value in points[1:]}.values()]


class Ledger:
    def __init__(self) -> None:
        self.latest_map: JobRecord | None = None
        self._spans: deque[Span] = deque(maxlen=_MAX_SPANS)
        self._running: dict[int, JobRecord] = {}
        self._ended: dict[int, JobRecord] = {}
        self._loops: deque[JobRecord] = deque(maxlen=_MAX_LOOPS)  # Sums of older jobs.

    def open(self, job: JobRecord) -> None:
        job.finished = None
        self._running[job.id] = job
        self._ended.pop(job.id, None)

    def open_map(self, job: JobRecord) -> None:
        """In the caller's thread. Only the latest map is kept whole, for `table`."""
        earlier, self.latest_map = self.latest_map, job
        if earlier and earlier.id in self._ended:
            self._ended[earlier.id] = earlier.abridged()
        self.open(job)

    def recent(self, name: str) -> JobRecord | None:
        """A job of this name that is running, or has only just ended."""
        since = time.monotonic() - _LOOP_PAUSE
        jobs = *self._running.copy().values(), *self._ended.copy().values()
        return next((j for j in jobs if j.name == name and (j.finished or math.inf) > since), None)

    def close(self, job: JobRecord) -> None:
        if job.finished is None:
            job.finished = time.monotonic()
            self._ended[job.id] = job
            self._running.pop(job.id, None)
            if len(self._ended) > _MAX_ENDED_JOBS:
                oldest = next(iter(self._ended.values()))
                self._sum_up(oldest)  # First, so that no reader finds it in neither place.
                self._ended.pop(oldest.id, None)

    def _sum_up(self, job: JobRecord) -> None:
        """A loop makes jobs faster than a view takes snapshots, and should still add up."""
        for loop in self._loops:
            alike = (loop.name, loop.kind, loop.cell) == (job.name, job.kind, job.cell)
            if alike and loop.finished and job.started - loop.finished < _LOOP_PAUSE:
                loop.absorb(job)
                return
        self._loops.appendleft(copy.copy(job))

    def add_span(
        self, worker: int, job: JobRecord, items: range, start: float, outcome: Outcome
    ) -> Span:
        span = Span(worker, job.id, items.start, len(items), start, time.monotonic(), outcome)
        self._spans.append(span)
        return span

    def spans(self) -> tuple[Span, ...]:
        return tuple(self._spans.copy())

    def jobs(self, running: Mapping[int, dict[int, Running]]) -> tuple[JobStatus, ...]:
        """`running` has each job's running items, by the job's id."""
        unfinished = list(self._running.values())[:_MAX_RUNNING_JOBS]
        jobs = {job.id: job for job in (*unfinished, *self._ended.copy().values())}
        jobs |= {job.id: job for job in self._loops.copy()}
        for job in jobs.values():
            job.running = running.get(job.id, {})
        return tuple(jobs[number].snapshot() for number in sorted(jobs))
