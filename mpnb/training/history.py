"""The record of a run."""

import bisect
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

from mpnb.training.trainer import Report, Score

SHORTEST_GAP, LONGEST_GAP = 0.03, 1.0  # Seconds between samples. The gap grows with the run.
METRIC_SHARE = 0.1  # Of one worker's time. A slow metric makes the gap longer still.
RATE_WINDOW = 0.5  # Seconds.


class Sample(NamedTuple):
    """A run at one moment. Losses and staleness are means since the sample before."""

    seconds: float  # Of training, without start-up and pauses.
    updates: int
    rate: float  # Updates a second, lately.
    loss: float
    worker_losses: dict[int, float]
    staleness: float  # Updates by others that the weights behind a gradient did not include.
    metric: float | None
    workers: int
    lr: float


class Recorder:
    def __init__(self) -> None:
        self.samples: list[Sample] = []
        self._reports: list[Report] = []
        self._origin = 0.0
        self._next = 0.0

    @property
    def has_news(self) -> bool:
        return bool(self._reports) or not self.samples

    @property
    def is_due(self) -> bool:
        return self.has_news and time.monotonic() >= self._next

    def resume_clock(self) -> None:
        self._origin = time.monotonic() - self.samples[-1].seconds

    def add(self, report: Report) -> None:
        self._reports.append(report._replace(weights=None))

    def sample(self, score: Score, workers: int, lr: float) -> None:
        reports, self._reports = self._reports, []
        seconds = score.time - self._origin if self.samples else 0.0
        losses = {
            worker: _mean("loss", [each for each in reports if each.worker == worker])
            for worker in sorted({each.worker for each in reports})
        }
        self.samples.append(
            Sample(
                seconds=seconds,
                updates=score.updates,
                rate=self._rate(seconds, score.updates),
                loss=_mean("loss", reports),
                worker_losses=losses,
                staleness=_mean("staleness", reports),
                metric=score.metric,
                workers=workers,
                lr=lr,
            )
        )
        gap = min(max(seconds / 100, SHORTEST_GAP), LONGEST_GAP)
        self._next = score.time + max(gap, score.cost / METRIC_SHARE)

    def _rate(self, seconds: float, updates: int) -> float:
        if not self.samples:
            return math.nan
        later = bisect.bisect(self.samples, seconds - RATE_WINDOW, key=lambda each: each.seconds)
        earlier = self.samples[max(later - 1, 0)]
        return (updates - earlier.updates) / (seconds - earlier.seconds)


def series(history: Sequence[Sample], x: str, y: str) -> list[tuple[float, float]]:
    """The points of one field against another, wherever it has a value."""
    points = ((getattr(sample, x), getattr(sample, y)) for sample in history)
    return [(at, value) for at, value in points if value is not None and not math.isnan(value)]


def _mean(field: str, reports: Sequence[Report]) -> float:
    updates = sum(each.updates for each in reports)
    return sum(getattr(each, field) for each in reports) / updates if updates else math.nan
