"""Lets the items of a call use one copy of a large object, for as long as they leave it alone.

Each item is meant to get a fresh copy of what it is given. For a vocabulary or a model that every
item holds, unpickling those copies would cost far more than the work.
"""

from collections.abc import Callable
from typing import Any

from mpnb._notebook import notices
from mpnb._notebook.detection import generators
from mpnb._notebook.detection.changes import Baseline
from mpnb._pickling.definitions import EMPTY

LARGE_PICKLE = 2048  # Bytes. An argument of this size that many items hold is sent once.
_DEAR_PICKLE, _DEAR_BUFFERS = 1 << 13, 1 << 18  # Below both, a fresh copy costs little.


class Reused:
    """If the object is small, or once it is found changed, every item gets a fresh copy."""

    def __init__(self, load: Callable[[], Any], name: str) -> None:
        self._load = load
        self._name = name
        self._copy: Any = EMPTY
        self._baseline: Baseline | None = None  # Of the copy, while that serves many items.
        self._generator_states: list[bytes] = []
        self._checked = False
        self.is_fresh_each_time = False

    def take(self) -> Any:
        if self.is_fresh_each_time:
            self._copy = self._load()
        elif self._copy is EMPTY:
            copy = self._load()
            baseline = Baseline(copy)
            self._generator_states = generators.states(baseline.generators)
            is_reusable = baseline.is_known and (
                baseline.pickle_bytes >= _DEAR_PICKLE or baseline.buffer_bytes >= _DEAR_BUFFERS
            )
            self._copy, self._baseline = copy, baseline if is_reusable else None
            self.is_fresh_each_time = not is_reusable
        return self._copy

    def discard(self) -> None:
        self._copy, self._baseline = EMPTY, None

    def check(self) -> str | None:
        """Look at what the items have done to the copy. Returns a notice, if one is due."""
        is_late, self._checked = self._checked, True
        notice, baseline = None, self._baseline
        if self._generator_states and self._copy is not EMPTY:
            now = generators.states((baseline or Baseline(self._copy)).generators)
            if now != self._generator_states:
                notice, self._generator_states = notices.same_draws(self._name), []
        if baseline and (notice or not baseline.matches()):
            self._baseline, self.is_fresh_each_time = None, True
            notice = notice or (notices.changed_late(self._name) if is_late else None)
        return notice
