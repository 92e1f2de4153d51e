"""Children that are shown and stopped together: one launch's ranks, or one cell's processes."""

import itertools
import signal
import threading
import time
from collections import deque
from dataclasses import dataclass, field

from mpnb._engine.child import Child
from mpnb.status import JobState, JobStatus, Outcome, Span, Status

_MAX_SPANS = 1024
_MAX_JOBS = 64
_LOOP_PAUSE = 0.5  # Seconds. Processes that start further apart are not of one job.


@dataclass(eq=False)
class _Job:
    """The children that run one function."""

    id: int
    name: str
    started: float = field(default_factory=time.monotonic)
    finished: float | None = None
    total: int = 0
    done: int = 0
    failed: int = 0
    running: set[Child] = field(default_factory=set)

    def snapshot(self, kind: str, blocking: bool) -> JobStatus:
        state: JobState = "done" if self.done == self.total else "cancelled"
        if self.running or self.failed:
            state = "running" if self.running else "failed"
        counts = self.total, self.done, self.failed, len(self.running)
        times = self.started, self.finished
        return JobStatus(self.id, self.name, kind, state, *counts, *times, not blocking)


class Crew:
    """A source for the live view. A child takes the row of one that ended in an earlier job."""

    def __init__(self, title: str, kind: str) -> None:
        self.title = title
        self.blocking = False  # Whether a cell is waiting for it, and so can't take clicks.
        self._kind = kind
        self._rows: list[tuple[Child, _Job]] = []
        self._jobs: deque[_Job] = deque(maxlen=_MAX_JOBS)
        self._job_ids = itertools.count(1)
        self._spans: deque[Span] = deque(maxlen=_MAX_SPANS)
        self._lock = threading.RLock()

    def add(self, children: list[Child], name: str) -> None:
        """Follow children that have been started."""
        with self._lock:
            job = self._job_named(name)
            for child in children:
                job.total += 1
                job.finished = None
                job.running.add(child)
                self._seat(child, job)
            for child in children:
                child.on_end = self._ended
                if child.exitcode is not None:
                    self._ended(child)

    def _job_named(self, name: str) -> _Job:
        recently = time.monotonic() - _LOOP_PAUSE
        for job in self._jobs:
            if job.name == name and (job.finished is None or job.finished > recently):
                return job
        self._jobs.append(_Job(next(self._job_ids), name))
        return self._jobs[-1]

    def _seat(self, child: Child, job: _Job) -> None:
        for index, (earlier, its_job) in enumerate(self._rows):
            if earlier not in its_job.running and len(self._rows) >= _MAX_JOBS:
                self._rows[index] = child, job
                return
        self._rows.append((child, job))

    def _ended(self, child: Child) -> None:
        with self._lock:
            child.on_end = None
            for index, (seated, job) in enumerate(self._rows):
                if seated is child and child in job.running:
                    job.running.remove(child)
                    job.done += child.exitcode == 0
                    job.failed += child.failed
                    job.finished = None if job.running else child.finished
                    self._spans.append(_span(index, job, child, time.monotonic()))

    def living(self) -> list[Child]:
        with self._lock:
            return [child for child, _ in self._rows if child.exitcode is None]

    def cancel(self) -> None:
        for child in self.living():
            child.stop()

    def interrupt(self) -> None:
        """Raise KeyboardInterrupt in each child, kill those that stay, and wait for them."""
        children = self.living()
        for child in children:
            child.stop(signal.SIGINT)
        for child in children:
            child.wait()

    def status(self) -> Status:
        with self._lock:
            now = time.monotonic()
            rows = [(index, job, child) for index, (child, job) in enumerate(self._rows)]
            blocking = self.blocking or any(child.waiters for _, _, child in rows)
            running = [_span(*row, now) for row in rows if row[2] in row[1].running]
            return Status(
                self.title,
                now,
                tuple(child.snapshot(index, job.id, now) for index, job, child in rows),
                tuple(job.snapshot(self._kind, blocking) for job in self._jobs),
                (*self._spans, *running),
            )


def _span(index: int, job: _Job, child: Child, now: float) -> Span:
    outcome: Outcome = "running"
    if child.exitcode is not None:
        outcome = "done" if child.exitcode == 0 else "failed" if child.exitcode > 0 else "died"
    return Span(index, job.id, index, 1, child.started, child.finished or now, outcome)
