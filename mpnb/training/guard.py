"""Telling when a run has diverged, and keeping the weights to go back to."""

import math
import time

from mpnb.training.trainer import Check

PATIENCE = 200  # Updates for which the loss may spike.
CHECK_SHARE = 0.05  # Of one worker's time.
SHORTEST_GAP = 0.1  # Seconds between checks.


class Guard:
    """Judges checks of the loss against the first, which was made before any training."""

    def __init__(self, first: Check) -> None:
        if not math.isfinite(first.loss):
            raise FloatingPointError(
                f"the loss is {first.loss} before any training. Check the data and the weights"
            )
        self.good = first
        self._first = self._best = self._latest = first.loss
        self._ahead_at = self.checked_at = 0  # In updates.
        self._next = 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next

    @property
    def is_stalled(self) -> bool:
        """Whether the model has for some time been no better than at the start."""
        return self.checked_at - self._ahead_at > PATIENCE

    def add(self, check: Check) -> None:
        was_stalled = self.is_stalled
        self._next = time.monotonic() + max(SHORTEST_GAP, check.cost / CHECK_SHARE)
        self._latest, self.checked_at = check.loss, check.updates
        if math.isfinite(check.loss):
            self._best = min(self._best, check.loss)
        if self._has_kept(0.5) and check.loss <= self._best + abs(self._best):
            self.good = check
        if self._has_kept(0.1):
            self._ahead_at = check.updates
        if was_stalled or not math.isfinite(check.loss):
            self.raise_if_diverged()

    def raise_if_diverged(self) -> None:
        """The loss may soar, or be back where it began: a spike has killed the network's units."""
        # At least 1: a loss near zero can grow many times over without harm.
        scale = max(abs(self._first), 1)
        soared = not -math.inf < self._latest <= self._first + scale
        collapsed = self._first - self._best > scale / 4 and not self._has_kept(0.1)
        if soared or collapsed:
            lowest = f", from as low as {self._best:.3g}" * (self._best < self._first)
            raise FloatingPointError(
                f"the run has diverged: the loss began at {self._first:.3g} and is now "
                f"{self._latest:.3g}{lowest}. Try a lower learning rate"
            )

    def _has_kept(self, part: float) -> bool:
        """Whether the model still has that part of the most that it had gained."""
        return -math.inf < self._latest <= self._first - part * (self._first - self._best)
