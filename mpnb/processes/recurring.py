"""Keeps memory mapped for a moment when it keeps arriving, as a reused buffer or a slab does.

Mapping a buffer again costs as much as making a new one. Memory that arrives only once is not
kept, so that its sender can reuse it at once.
"""

import os
import time
from collections import deque
from collections.abc import Sequence

from mpnb._os.handles import Handle
from mpnb._runtime import driver

_SECONDS = 0.5
_MAX_KEPT = 32


class _Keeper:
    def __init__(self) -> None:
        self.seen: deque[int] = deque(maxlen=2 * _MAX_KEPT)
        self.kept: dict[int, Handle] = {}
        self.ageing: dict[int, Handle] = {}  # Dropped at the next sweep, unless they come again.
        self.sweep_due = 0.0

    def note(self, handle: Handle) -> None:
        if handle.key not in self.seen:
            self.seen.append(handle.key)
        elif len(self.kept) < _MAX_KEPT:
            self.kept[handle.key] = handle
            if self.sweep_due < time.monotonic():
                self._sweep_later()

    def _sweep_later(self) -> None:
        due, thread = time.monotonic() + _SECONDS, driver.current()
        thread.call(thread.call_at, due, self._sweep)
        self.sweep_due = due

    def _sweep(self) -> None:
        self.ageing, self.kept = self.kept, {}
        if self.ageing and self.sweep_due < time.monotonic():
            self._sweep_later()


def note(handles: Sequence[Handle]) -> None:
    """These came with a message that has just been read."""
    for handle in handles:
        if handle.mapping:
            _keeper.note(handle)


def _after_fork() -> None:
    global _keeper
    _keeper = _Keeper()


_keeper = _Keeper()
os.register_at_fork(after_in_child=_after_fork)
