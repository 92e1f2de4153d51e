"""What a group of children has done, in bounded space.

The driver's thread writes, and any thread may open a job or read.
"""

import bisect
import copy
import dataclasses
import itertools
import math
import operator
import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mpnb._pickling.diagnose import short_repr
from mpnb._runtime.arguments import Parameters
from mpnb.errors import LOST_PEER
from mpnb.status import Curve, ItemState, ItemStatus, JobState, JobStatus, Outcome, Span

OPEN_ENDED_ROWS = 10_000  # The items that are recorded of a job that may never end.
_LISTED_ITEMS = 1000
_LIST_FROM_SECONDS = 0.1  # A quicker job lists only the items that failed or reported.
_MAX_CURVES = 16  # Of an item. Of further names, only the first and last values are kept.
_MAX_NAMES = 256
_MAX_POINTS = 512
_MAX_SPANS = 4096
_MAX_ENDED_JOBS = 64
_MAX_RUNNING_JOBS = 256
_MAX_LOOPS = 16
_LOOP_PAUSE = 0.5  # Seconds. Calls that are further apart are not of one loop.

_RESTORED = -1  # In place of a worker.

Points = Sequence[tuple[float, float]]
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
        self.done = self.failed = self.restored = 0
        self.started = time.monotonic()
        self.finished: float | None = None
        self.cancelled = self.draining = False
        self.error: str | None = None
        self.running: dict[int, Running] = {}  # By index, as of the latest snapshot.
        self._arguments: list[tuple[int, Sequence[Any]]] = []  # Slices, with their first index.
        self._runs: list[Run] = []
        self._errors: dict[int, tuple[str, float]] = {}
        self._curves: dict[int, tuple[Curve, ...]] = {}
        self._retried: dict[int, Run | None] = {}  # With the latest try, unless that failed too.
        self._stopped: set[int] = set()  # Ranks that only lost their connection to a failed one.
        self._absorbed: tuple[ItemStatus, ...] = ()
        # Snapshots are taken several times a second, of up to 64,000 items.
        self._edits = 0
        self._listed: tuple[object, tuple[ItemStatus, ...]] = None, ()
        self._items: dict[int, ItemStatus] = {}

    def add_arguments(self, first: int, items: Sequence[Any]) -> None:
        self._arguments.append((first, items))
        self._edits += 1

    def add_run(self, run: Run, retried: Sequence[int] = ()) -> None:
        """Those in `retried` have failed, and will be tried again."""
        if run.first < self.rows and run.first not in self._retried:
            bisect.insort(self._runs, run, key=_first)
        if self._retried:
            self._retried |= {at: run for at in range(run.first, run.stop) if at in self._retried}
        self._retried |= {index: None for index in retried if index < self.rows}
        self._edits += 1

    def add_restored(self, index: int, seconds: float, curves: Sequence[Curve]) -> None:
        """An item that a checkpoint had, with what it took and reported when it ran."""
        self.restored += 1
        self.add_run(Run(index, index + 1, _RESTORED, seconds))
        for curve in curves:
            self.add_points(index, curve.name, curve.points)

    def add_error(self, index: int, summary: str) -> None:
        self.failed += 1
        if index < self.rows or len(self._errors) < _LISTED_ITEMS:
            self._errors[index] = summary[:1000], time.monotonic()
        if self.kind in ("spawn", "ranks"):
            echoes = [at for at, (text, _) in self._errors.items() if LOST_PEER.search(text)]
            for at in echoes if len(echoes) < len(self._errors) else ():
                self._stopped.add(at)
                self.failed -= 1
                del self._errors[at]
        self._edits += 1

    def add_points(self, index: int, name: str, new: Points) -> None:
        if index >= self.rows and index not in self._curves:
            return
        curves = {curve.name: curve for curve in self.curves(index)}
        if name in curves or len(curves) < _MAX_NAMES:
            # A second try counts its steps from 0 again.
            old = curves[name].points if name in curves else ()
            points = [*old[: bisect.bisect_left(old, new[0][0], key=_first)], *new]
            is_listed = index < _LISTED_ITEMS or len(self._curves) <= _LISTED_ITEMS
            if not is_listed or name not in [*curves, name][:_MAX_CURVES]:
                del points[1:-1]
            curves[name] = Curve(name, tuple(_evenly(points)))
            self._curves[index] = tuple(curves.values())
            self._edits += 1

    def curves(self, index: int) -> tuple[Curve, ...]:
        return self._curves.get(index, ())

    def snapshot(self) -> JobStatus:
        state: JobState = "running"
        if self.finished is not None:
            has_failed = self.failed or self.error
            state = "cancelled" if self.cancelled else "failed" if has_failed else "done"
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
            items=self._list_items() + self._absorbed,
            cell=self.cell,
            error=self.error,
            draining=self.draining,
            restored=self.restored,
        )

    def _list_items(self) -> tuple[ItemStatus, ...]:
        version, (listed_at, items) = (self._edits, self.finished, self.running), self._listed
        if version != listed_at:
            is_brief = (self.finished or math.inf) - self.started < _LIST_FROM_SECONDS
            rows = range(0 if is_brief and not self.restored else self._row_count())
            groups = self.running, self._errors, self._curves, rows
            # Each `list` is one call into C, during which the driver can't add to the dict.
            firsts = [list(itertools.islice(group, _LISTED_ITEMS)) for group in groups]
            indexes = list(dict.fromkeys(itertools.chain(*firsts)))[:_LISTED_ITEMS]
            items = tuple(map(self._item, sorted(indexes)))
            self._listed, self._items = (version, items), {item.index: item for item in items}
        return items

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
        state, seconds, worker, error = facts = self._facts(index)
        curves, before = self.curves(index), self._items.get(index)
        if before and before.arguments:
            same = facts == (before.state, before.seconds, before.worker, before.error)
            if same and curves is before.curves:
                return before
            arguments = before.arguments
        else:
            named = self._named_arguments(index).items()
            arguments = tuple((name, short_repr(value)) for name, value in named)
        _, failed_at = self._errors.get(index, (None, None))
        return ItemStatus(index, state, arguments, seconds, worker, error, failed_at, curves)

    def _facts(self, index: int) -> tuple[ItemState, float | None, int | None, str | None]:
        run = self._retried[index] if index in self._retried else _last_from(self._runs, index)
        seconds, worker = (run.seconds, run.worker) if run and index < run.stop else (None, None)
        if error := self._errors.get(index):
            return "failed", seconds, worker, error[0]
        if worker == _RESTORED:
            return "restored", seconds, None, None
        if worker is not None:
            return "cancelled" if index in self._stopped else "done", seconds, worker, None
        if (self.finished is None or self.draining) and (running := self.running.get(index)):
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
        """Count another ended job as part of this one, whose items it continues."""
        if (later._errors or later._curves) and len(self._absorbed) < _LISTED_ITEMS:
            offset = self.total or self.done + self.failed
            telling = (item for item in later.snapshot().items if item.error or item.curves)
            moved = (dataclasses.replace(item, index=offset + item.index) for item in telling)
            self._absorbed += tuple(moved)
        self.total = None if self.total is None or later.total is None else self.total + later.total
        self.calls += later.calls
        self.done += later.done
        self.restored += later.restored
        self.failed += later.failed
        self.cancelled |= later.cancelled
        self.started, self.finished = min(self.started, later.started), later.finished
        self.rows, self.error = 0, self.error or later.error


def _last_from(rows: Sequence[Any], index: int) -> Any:
    """Of tuples that are sorted by their first index, the last that begins at or before this."""
    place = bisect.bisect_right(rows, index, key=_first)
    return rows[place - 1] if place else None


def _evenly(points: Points) -> Points:
    """If they are too many, half: spread over all the steps, with the first and the latest."""
    if len(points) <= _MAX_POINTS:
        return points
    stride = (points[-1][0] - points[0][0]) / (_MAX_POINTS // 2)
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
        if job.draining:
            job.finished, job.draining = time.monotonic(), False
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
            if alike and (job.cell or job.started - (loop.finished or 0) < _LOOP_PAUSE):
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
            job.running = running.get(job.id, {}) if job.finished is None or job.draining else {}
        return tuple(jobs[number].snapshot() for number in sorted(jobs))
