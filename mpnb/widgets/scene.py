"""What one view shows: the snapshots of several sources, merged into one account."""

import bisect
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

from mpnb.status import JobState, JobStatus, SharedMemory, Span, Status, WorkerStatus
from mpnb.widgets import text

KEPT_SOURCES = 64  # Of older finished sources, only the jobs are kept.
_SEVERITY: tuple[JobState, ...] = ("done", "cancelled", "failed", "running")
_NOUNS = {"spawn": "rank", "ranks": "rank", "process": "process"}
_MANY_ROUNDS = 20  # From here on, the rate says more than the length of an item.

Key = TypeVar("Key", bound=Hashable)


class Call(NamedTuple):
    """A job as it was last seen."""

    job: JobStatus
    until: float
    left: float | None = None  # Seconds.
    earlier: bool = False  # An earlier run of the cell started it.


class Progress:
    """The sum of all calls of one kind to one function."""

    def __init__(self, calls: Sequence[Call]) -> None:
        jobs = [call.job for call in calls]
        self.name, self.kind, self.earlier = jobs[0].name, jobs[0].kind, calls[0].earlier
        self.state = worst(job.state for job in jobs)
        self.calls = sum(job.calls for job in jobs)
        totals = [job.total for job in jobs if job.total is not None]
        self.total = sum(totals) if len(totals) == len(jobs) else None
        self.done = sum(job.done for job in jobs)
        self.restored = sum(job.restored for job in jobs)
        self.failed = sum(job.failed for job in jobs)
        self.running = sum(job.running for job in jobs)
        self.blocking = any(job.state == "running" and not job.background for job in jobs)
        self.started, self.until = jobs[0].started, max(call.until for call in calls)
        self.seconds = _busy_seconds(calls)
        left = [call.left for call in calls if call.job.state == "running"]
        self.left = None if None in left else sum(filter(None, left))

    @property
    def label(self) -> str:
        label = self.kind if self.calls == 1 else f"{self.kind} × {self.calls:,}"
        return f"{label}, from an earlier run" if self.earlier else label

    @property
    def count(self) -> str:
        count = f"{self.done:,} done" if self.total is None else f"{self.done:,} / {self.total:,}"
        return f"{count} ({self.restored:,} restored)" if self.restored else count

    @property
    def unfinished(self) -> str:
        """What became of the items that are neither done nor failed."""
        if self.state == "running":
            return f"{self.running:,} running" if self.running else ""
        left = (self.total or 0) - self.done - self.failed
        return f"{left:,} cancelled" if left > 0 else "cancelled" * (self.state == "cancelled")

    @property
    def pace(self) -> list[str]:
        """The time left, or else the rate and the time taken."""
        if self.state == "running":
            return [f"{text.duration(math.ceil(self.left))} left"] if self.left else []
        ended = self.done - self.restored + self.failed
        has_rate = self.kind not in _NOUNS and ended > 1 and self.seconds > 0
        rate = [text.rate(ended / self.seconds)] if has_rate else []
        return [*rate, text.duration(self.seconds)]


class Lane(NamedTuple):
    """One process, and its part in the work that is shown."""

    noun: str
    worker: WorkerStatus
    spans: Sequence[Span] = ()
    job: JobStatus | None = None  # What it runs now, unless that is another cell's.


class Usage(NamedTuple):
    cpu: float | None  # 1.0 is one core.
    own_bytes: int | None


@dataclass(frozen=True)
class Scene:
    """Everything that a view draws at one moment."""

    title: str
    calls: tuple[Call, ...] = ()  # The oldest first.
    lanes: tuple[Lane, ...] = ()
    standing: bool = False  # It is of a source that can take more work, not of one cell's work.
    usage: Mapping[int, Usage] = field(default_factory=dict)  # By process id.
    memory: SharedMemory | None = None
    memory_history: tuple[tuple[float, float], ...] = ()

    @property
    def progress(self) -> list[Progress]:
        rows: dict[tuple[str, str, bool], list[Call]] = {}
        for call in self.calls:
            rows.setdefault((call.job.name, call.job.kind, call.earlier), []).append(call)
        return [Progress(calls) for calls in rows.values()]

    @property
    def jobs(self) -> list[JobStatus]:
        """Those whose items are shown. Of a pool's whole past, that is its latest cell."""
        jobs = [call.job for call in self.calls]
        if self.standing:
            return [job for job in jobs if job.cell == jobs[-1].cell or job.state == "running"]
        return jobs

    @property
    def workers(self) -> list[WorkerStatus]:
        return [lane.worker for lane in self.lanes]

    @property
    def state(self) -> str:
        state = worst(call.job.state for call in self.calls)
        living = [each.state for each in self.workers if is_alive(each)]
        begun = any(call.job.done + call.job.failed for call in self.calls)
        if living and set(living) == {"starting"} and not begun and state in ("running", "done"):
            return "starting"
        return "idle" if state != "running" and (self.standing or not self.calls) else state

    @property
    def started(self) -> float:
        return self.calls[0].job.started if self.calls else 0

    @property
    def seconds(self) -> float:
        return _busy_seconds(self.calls)


def noun_of(job: JobStatus) -> str:
    """What to call one of its processes."""
    return _NOUNS.get(job.kind, "worker")


def is_alive(worker: WorkerStatus) -> bool:
    return worker.state not in ("exited", "dead")


def worst(states: Iterable[JobState]) -> JobState:
    return max(states, key=_SEVERITY.index, default="done")


class Recorder:
    """Follows the jobs of a cell, or else all that start from `since`, in any number of sources."""

    def __init__(self, cell: str | None = None, since: float = -math.inf) -> None:
        self.cells = [cell] if cell else []  # One for each run of the cell, the latest last.
        self.since, self.until = since, math.inf
        self._latest: dict[Hashable, Status] = {}
        self._unlisted: list[Call] = []  # Their sources no longer list them.

    def record(self, source: Hashable, status: Status) -> bool:
        """Take in a source's newest snapshot. Tell whether it is at work for this view."""
        jobs = tuple(_as_shown(job) for job in status.jobs if self._follows(job))
        if before := self._latest.get(source):
            # A source sums up a cell's older calls, and in the end forgets the cell.
            listed = {(job.cell, job.name, job.kind) for job in jobs}
            gone = [job for job in before.jobs if (job.cell, job.name, job.kind) not in listed]
            self._unlisted += (Call(job, job.finished) for job in gone if job.finished)
        others = {job.id for job in status.jobs} - {job.id for job in jobs}
        began = min((job.started for job in jobs), default=math.inf)
        spans = tuple(span for span in status.spans if span.end >= began and span.job not in others)
        self._latest[source] = status = replace(status, jobs=jobs, spans=spans)
        return status.busy if jobs else any(each.state == "starting" for each in status.workers)

    def retire(self, sources: Iterable[Key]) -> list[Key]:
        """Reduce the oldest of these finished sources to their jobs, and return those."""
        retired = list(sources)[:-KEPT_SOURCES]
        for source in retired:
            self._unlisted += _calls(self._latest.pop(source))
        return retired

    def scene(self) -> Scene:
        calls = self._unlisted + [call for each in self._latest.values() for call in _calls(each)]
        if any(call.job.cell in self.cells[-1:] for call in calls):
            marked = (call._replace(earlier=call.job.cell != self.cells[-1]) for call in calls)
            calls = [call for call in marked if call.job.state == "running" or not call.earlier]
        # A source gives way to those that began after it ended.
        newest = max(
            (each.jobs[0].started for each in self._latest.values() if each.jobs), default=0
        )
        shown = [
            status
            for status in self._latest.values()
            if not status.jobs or any((job.finished or math.inf) >= newest for job in status.jobs)
        ]
        titles = list(dict.fromkeys(status.title for status in shown))
        return Scene(
            ", ".join(titles) if len(titles) <= 3 else f"{titles[0]} and {len(titles) - 1} more",
            tuple(sorted(calls, key=lambda call: call.job.started)),
            tuple(lane for status in shown for lane in _lanes(status)),
        )

    def _follows(self, job: JobStatus) -> bool:
        return job.cell in self.cells if self.cells else self.since <= job.started <= self.until


def scene_of(status: Status) -> Scene:
    """All that one snapshot holds."""
    alive = any(map(is_alive, status.workers))
    return Scene(status.title, tuple(_calls(status)), tuple(_lanes(status)), standing=alive)


def _as_shown(job: JobStatus) -> JobStatus:
    """A failed job is not over while its last items run, though no one waits for them."""
    return replace(job, state="running", finished=None, background=True) if job.draining else job


def _calls(status: Status) -> list[Call]:
    return [Call(job, job.finished or status.time, _time_left(job, status)) for job in status.jobs]


def _lanes(status: Status) -> list[Lane]:
    noun = noun_of(status.jobs[0]) if status.jobs else "worker"
    jobs: dict[int | None, JobStatus] = {job.id: job for job in status.jobs}
    spans: dict[int, list[Span]] = {}
    for span in status.spans:
        if span.outcome in ("failed", "died") and _was_stopped(span, jobs.get(span.job)):
            span = span._replace(outcome="cancelled")
        spans.setdefault(span.worker, []).append(span)
    # A worker that has left keeps its lane, for the work that it did.
    gone = spans.keys() - {each.index for each in status.workers}
    workers = [*status.workers, *(WorkerStatus(index, None, "exited") for index in sorted(gone))]
    return [Lane(noun, each, spans.get(each.index, ()), jobs.get(each.job)) for each in workers]


def _was_stopped(span: Span, job: JobStatus | None) -> bool:
    items = job.items if job else ()
    at = bisect.bisect_left(items, span.first, key=lambda item: item.index)
    return at < len(items) and (items[at].index, items[at].state) == (span.first, "cancelled")


def _time_left(job: JobStatus, status: Status) -> float | None:
    """Items take as long as the finished ones did, and each goes to the first free worker."""
    if job.state != "running" or job.draining or job.total is None or job.kind in _NOUNS:
        return None
    done = [span for span in status.spans if span.job == job.id and span.outcome == "done"]
    running = [span for span in status.spans if span.job == job.id and span.outcome == "running"]
    if not done:
        return None
    count, remaining = sum(span.items for span in done), job.total - job.done - job.failed
    if count > _MANY_ROUNDS * len(running):
        return remaining * (status.time - done[0].start) / count
    each = sum(span.end - span.start for span in done) / count
    free_in = sorted(max(span.items * each - (span.end - span.start), 0) for span in running)
    waiting = max(remaining - sum(span.items for span in running), 0)
    rounds, last = divmod(waiting - 1, len(free_in))
    return free_in[last] + (rounds + 1) * each


def _busy_seconds(calls: Sequence[Call]) -> float:
    """Without the pauses between calls, and counting overlaps once."""
    seconds, reached = 0.0, -math.inf
    for call in calls:
        seconds += max(call.until - max(call.job.started, reached), 0)
        reached = max(reached, call.until)
    return seconds
