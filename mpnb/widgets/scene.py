"""What one view shows: the snapshots of several sources, merged into one account."""

import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Self, TypeVar

from mpnb.status import Curve, JobState, JobStatus, SharedMemory, Span, Status, WorkerStatus
from mpnb.widgets import text

KEPT_SOURCES = 64  # Beyond these, only the totals of finished sources are kept.
_SEVERITY: tuple[JobState, ...] = ("done", "cancelled", "failed", "running")
_NOUNS = {"spawn": "rank", "process": "process"}

Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Progress:
    """The sum of all calls of one kind to one function."""

    name: str
    kind: str
    state: JobState
    calls: int
    total: int | None
    done: int
    failed: int
    running: int
    started: float
    until: float
    seconds: float  # Without the pauses between calls.
    blocking: bool

    @classmethod
    def of(cls, job: JobStatus, now: float) -> Self:
        until = now if job.finished is None else job.finished
        return cls(
            job.name,
            job.kind,
            job.state,
            calls=job.calls,
            total=job.total,
            done=job.done,
            failed=job.failed,
            running=job.running,
            started=job.started,
            until=until,
            seconds=until - job.started,
            blocking=job.state == "running" and not job.background,
        )

    def __add__(self, other: Self) -> Self:
        started, until = min(self.started, other.started), max(self.until, other.until)
        return replace(
            self,
            state=worst([self.state, other.state]),
            calls=self.calls + other.calls,
            total=None if self.total is None or other.total is None else self.total + other.total,
            done=self.done + other.done,
            failed=self.failed + other.failed,
            running=self.running + other.running,
            started=started,
            until=until,
            seconds=min(self.seconds + other.seconds, until - started),
            blocking=self.blocking or other.blocking,
        )

    @property
    def label(self) -> str:
        return self.kind if self.calls == 1 else f"{self.kind} × {self.calls:,}"

    @property
    def count(self) -> str:
        return f"{self.done:,} done" if self.total is None else f"{self.done:,} / {self.total:,}"

    @property
    def unfinished(self) -> str:
        """What became of the items that are neither done nor failed."""
        if self.state == "running":
            return f"{self.running:,} running" if self.running else ""
        left = (self.total or 0) - self.done - self.failed
        return f"{left:,} cancelled" if left > 0 else "cancelled" * (self.state == "cancelled")

    @property
    def pace(self) -> list[str]:
        """The rate, and then the time left or the time taken."""
        ended, seconds = self.done + self.failed, self.seconds
        queued = self.kind not in _NOUNS  # Ranks and processes all run at once.
        facts = [text.rate(ended / seconds)] if queued and ended > 1 and seconds > 0 else []
        if self.state != "running":
            facts.append(text.duration(seconds))
        elif queued and self.done and self.total is not None and self.total > ended:
            facts.append(f"{text.duration(math.ceil((self.total - ended) * seconds / ended))} left")
        return facts


class Usage(NamedTuple):
    cpu: float | None  # 1.0 is one core.
    own_bytes: int | None


@dataclass(frozen=True)
class Scene:
    """Everything that a view draws at one moment."""

    title: str
    progress: tuple[Progress, ...]
    workers: tuple[WorkerStatus, ...]
    spans: tuple[Span, ...]
    standing: bool = False  # It is of a source that can take more work, not of one cell's work.
    missed_calls: bool = False  # Some calls came and went between two snapshots.
    usage: Mapping[int, Usage] = field(default_factory=dict)  # By process id.
    memory: SharedMemory | None = None
    memory_history: tuple[tuple[float, float], ...] = ()

    @property
    def state(self) -> JobState | Literal["idle"]:
        state = worst(row.state for row in self.progress)
        return "idle" if state != "running" and (self.standing or not self.progress) else state

    @property
    def noun(self) -> str:
        """What to call one of its processes."""
        nouns = {_NOUNS.get(row.kind, "worker") for row in self.progress} or {"worker"}
        return nouns.pop() if len(nouns) == 1 else "process"

    @property
    def started(self) -> float:
        return min((row.started for row in self.progress), default=0)

    @property
    def seconds(self) -> float:
        until = max((row.until for row in self.progress), default=0)
        return min(sum(row.seconds for row in self.progress), until - self.started)


def is_alive(worker: WorkerStatus) -> bool:
    return worker.state not in ("exited", "dead")


def worst(states: Iterable[JobState]) -> JobState:
    return max(states, key=_SEVERITY.index, default="done")


class Recorder:
    """Follows the jobs that start between `since` and `until`, in any number of sources."""

    def __init__(self, since: float = -math.inf) -> None:
        self.since = since
        self.until = math.inf
        self._latest: dict[Hashable, Status] = {}
        self._forgotten: dict[tuple[str, str], Progress] = {}
        self._missed_calls = False

    def record(self, source: Hashable, status: Status) -> bool:
        """Take in a source's newest snapshot. Tell whether any followed job of it is running."""
        jobs = tuple(job for job in status.jobs if self.since <= job.started <= self.until)
        if before := self._latest.get(source):
            listed = {job.id for job in status.jobs}
            sums = [job for job in jobs if job.calls > 1]
            dropped = [
                job
                for job in before.jobs
                if job.id not in listed and not any(_covers(each, job) for each in sums)
            ]
            _add(self._forgotten, dropped, before.time)
            # A source lists only its latest jobs. If it dropped one that was last seen running,
            # or all that were seen, then some items were never counted here.
            self._missed_calls |= any(job.state == "running" for job in dropped)
            self._missed_calls |= bool(jobs) and len(dropped) == len(before.jobs) > 0
        self._latest[source] = status = replace(status, jobs=jobs)
        return status.busy

    def retire(self, sources: Iterable[Key]) -> list[Key]:
        """Reduce the oldest of these finished sources to their totals, and return those."""
        retired = list(sources)[:-KEPT_SOURCES]
        for source in retired:
            status = self._latest.pop(source)
            _add(self._forgotten, status.jobs, status.time)
        return retired

    def scene(self) -> Scene:
        rows = {key: _ended(row) for key, row in self._forgotten.items()}
        for status in self._latest.values():
            _add(rows, status.jobs, status.time)

        shown = self._on_stage()
        workers: list[WorkerStatus] = []
        spans: list[Span] = []
        for status in shown:
            # Every source counts from 0, so later ones move up to get lanes of their own.
            first = min((worker.index for worker in status.workers), default=0)
            shift = max(workers[-1].index + 1 - first, 0) if workers else 0
            workers += [self._within(worker, shift) for worker in status.workers]
            own = [span for span in status.spans if span.end >= self.since]
            spans += [span._replace(worker=span.worker + shift) for span in own] if shift else own

        titles = list(dict.fromkeys(status.title for status in shown))
        return Scene(
            ", ".join(titles) if len(titles) <= 3 else f"{titles[0]} and {len(titles) - 1} more",
            tuple(sorted(rows.values(), key=lambda row: row.started)),
            tuple(workers),
            tuple(spans),
            missed_calls=self._missed_calls,
        )

    def _on_stage(self) -> list[Status]:
        """Pools and launches give way to those that began after they ended. Processes stay."""
        statuses = list(self._latest.values())
        newest = max((status.jobs[0].started for status in statuses if status.jobs), default=0)
        return [
            status
            for status in statuses
            if len(status.workers) == 1
            or not status.jobs
            or any(job.finished is None or job.finished >= newest for job in status.jobs)
        ]

    def _within(self, worker: WorkerStatus, shift: int) -> WorkerStatus:
        if not shift and not worker.curves:
            return worker
        curves = tuple(
            Curve(curve.name, points)
            for curve in worker.curves
            if (points := tuple(point for point in curve.points if point[0] >= self.since))
        )
        return replace(worker, index=worker.index + shift, curves=curves)


def scene_of(status: Status) -> Scene:
    """All that one snapshot holds."""
    recorder = Recorder()
    recorder.record(None, status)
    return replace(recorder.scene(), standing=any(map(is_alive, status.workers)))


def _add(rows: dict[tuple[str, str], Progress], jobs: Iterable[JobStatus], now: float) -> None:
    for job in jobs:
        key, row = (job.name, job.kind), Progress.of(job, now)
        rows[key] = rows[key] + row if key in rows else row


def _covers(summed: JobStatus, job: JobStatus) -> bool:
    alike = (summed.name, summed.kind) == (job.name, job.kind)
    return alike and summed.started <= job.started <= (summed.finished or math.inf)


def _ended(row: Progress) -> Progress:
    """A job that its source no longer lists has ended, whatever it was last seen doing."""
    return replace(row, state="done", running=0, blocking=False) if row.state == "running" else row
