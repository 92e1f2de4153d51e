"""Children that are shown and stopped together: one launch's ranks, or one cell's processes."""

import itertools
import signal
import time
from collections import deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from mpnb.status import JobState, JobStatus, Outcome, Span, Status, WorkerStatus

if TYPE_CHECKING:
    from mpnb._runtime.child import Child

_MAX_SPANS = 1024
_MAX_JOBS = 64
_MAX_ROWS = 64  # From here on, a new child takes the row of one that has ended.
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
    running: int = 0

    def snapshot(self, kind: str, blocking: bool) -> JobStatus:
        state: JobState = "done" if self.done == self.total else "cancelled"
        if self.finished is None or self.failed:
            state = "running" if self.finished is None else "failed"
        counts = self.total, self.done, self.failed, self.running
        times = self.started, self.finished
        return JobStatus(self.id, self.name, kind, state, *counts, *times, not blocking)


class Crew:
    """A source for the live view. Only the driver's thread changes it, so it needs no lock."""

    def __init__(self, title: str, kind: str) -> None:
        self.title = title
        self.blocking = False  # Whether a cell is waiting for it, and so can't take clicks.
        self._kind = kind
        self._living: dict[Child, tuple[int, _Job]] = {}  # With its row.
        self._ended: dict[int, WorkerStatus] = {}  # By row.
        self._jobs: deque[_Job] = deque(maxlen=_MAX_JOBS)
        self._job_ids = itertools.count(1)
        self._spans: deque[Span] = deque(maxlen=_MAX_SPANS)

    # In the driver's thread.

    def add(self, child: "Child", name: str) -> None:
        job = self._job_named(name)
        job.finished = None
        job.total += 1
        job.running += 1
        row = len(self._living) + len(self._ended)
        if row >= _MAX_ROWS and self._ended:
            del self._ended[row := next(iter(self._ended))]
        self._living[child] = row, job

    def _job_named(self, name: str) -> _Job:
        recently = time.monotonic() - _LOOP_PAUSE
        for job in self._jobs:
            if job.name == name and (job.finished is None or job.finished > recently):
                return job
        self._jobs.append(_Job(next(self._job_ids), name))
        return self._jobs[-1]

    def remove(self, child: "Child") -> None:
        now = time.monotonic()
        row, job = self._living[child]
        self._ended[row] = child.snapshot(row, job.id, now)
        del self._living[child]
        self._spans.append(_span(child, row, job, now))
        job.running -= 1
        job.done += child.exitcode == 0
        job.failed += child.failed
        job.finished = None if job.running else now

    # In any thread.

    def cancel(self) -> None:
        """Stop every child."""
        for child in list(self._living):
            child.stop()

    def interrupt(self) -> None:
        """Raise KeyboardInterrupt in each child, kill those that stay, and wait for them."""
        children = list(self._living)
        for child in children:
            child.stop(signal.SIGINT)
        for child in children:
            child.wait()

    def status(self) -> Status:
        """A snapshot of the children and their jobs."""
        now, living = time.monotonic(), self._living.copy()
        blocking = self.blocking or any(child.waiters for child in living)
        # Jobs first: one that is seen to have ended must come with its children's last state.
        jobs = tuple(job.snapshot(self._kind, blocking) for job in self._jobs.copy())
        rows = self._ended | {
            row: child.snapshot(row, job.id, now) for child, (row, job) in living.items()
        }
        spans = [_span(child, *place, now) for child, place in living.items()]
        workers = tuple(rows[row] for row in sorted(rows))
        return Status(self.title, now, workers, jobs, (*self._spans.copy(), *spans))


def _span(child: "Child", row: int, job: _Job, now: float) -> Span:
    outcome: Outcome = "running"
    if child.exitcode is not None:
        outcome = "done" if child.exitcode == 0 else "failed" if child.exitcode > 0 else "died"
    return Span(row, job.id, row, 1, child.started, now, outcome)
