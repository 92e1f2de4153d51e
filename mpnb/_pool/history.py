"""What a pool has done, in bounded space."""

from collections import deque

from mpnb._pool.calls import Tally
from mpnb.status import JobStatus, Outcome, Span

_MAX_SPANS = 4096
_MAX_ENDED_JOBS = 64
_MAX_RUNNING_JOBS = 256
_MAX_LOOPS = 16
_LOOP_PAUSE = 0.5  # Seconds. Calls that are further apart are not of one loop.


class History:
    """Any thread may `open` a job or read. The rest is for the driver's thread."""

    def __init__(self) -> None:
        self._spans: deque[tuple[int, int, int, int, float, float, Outcome]] = deque(
            maxlen=_MAX_SPANS
        )
        self.add_span = self._spans.append
        self._running: dict[int, Tally] = {}
        self._ended: dict[int, Tally] = {}
        self._loops: deque[Tally] = deque(maxlen=_MAX_LOOPS)  # Sums of older jobs, newest first.

    def open(self, tally: Tally) -> None:
        tally.finished = None
        self._running[tally.job] = tally
        self._ended.pop(tally.job, None)

    def close(self, tally: Tally, now: float) -> None:
        if tally.finished is None:
            tally.finished = now
            self._ended[tally.job] = tally
            self._running.pop(tally.job, None)
            if len(self._ended) > _MAX_ENDED_JOBS:
                oldest = next(iter(self._ended.values()))
                self._sum_up(oldest)  # First, so that no reader finds it in neither place.
                del self._ended[oldest.job]

    def _sum_up(self, tally: Tally) -> None:
        """A loop makes jobs faster than a view takes snapshots, and should still add up."""
        for loop in self._loops:
            alike = loop.name == tally.name and loop.kind == tally.kind and loop.cell is tally.cell
            if alike and loop.finished and tally.started - loop.finished < _LOOP_PAUSE:
                loop.absorb(tally)
                return
        self._loops.appendleft(tally)

    def jobs(self, busy: dict[int, int]) -> tuple[JobStatus, ...]:
        running = list(self._running.values())[:_MAX_RUNNING_JOBS]
        ended = list(self._ended.values())
        tallies = {each.job: each for each in (*running, *ended, *self._loops.copy())}
        return tuple(tallies[job].snapshot(busy.get(job, 0)) for job in sorted(tallies))

    def spans(self) -> list[Span]:
        return list(map(Span._make, self._spans.copy()))
