"""What a pool has done, in bounded space."""

from collections import deque

from mpnb._engine.calls import Tally
from mpnb.status import JobStatus, Outcome, Span

_MAX_SPANS = 4096
_MAX_ENDED_JOBS = 64
_MAX_RUNNING_JOBS = 256


class History:
    """Written by the driver's thread. Any thread may read it."""

    def __init__(self) -> None:
        self._spans: deque[tuple[int, int, int, int, float, float, Outcome]] = deque(
            maxlen=_MAX_SPANS
        )
        self.add_span = self._spans.append
        self._running: dict[int, Tally] = {}
        self._ended: dict[int, Tally] = {}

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
                del self._ended[next(iter(self._ended))]

    def jobs(self, busy: dict[int, int]) -> tuple[JobStatus, ...]:
        running = list(self._running.values())[:_MAX_RUNNING_JOBS]
        tallies = {each.job: each for each in (*running, *list(self._ended.values()))}
        return tuple(tallies[job].snapshot(busy.get(job, 0)) for job in sorted(tallies))

    def spans(self) -> list[Span]:
        return list(map(Span._make, self._spans.copy()))
