"""A job's items: a list that grows at one end, and is finished with from the other."""

import itertools
from collections.abc import Sequence
from typing import Any

from mpnb._pool.items import Item, weight
from mpnb._runtime.arguments import abridge

_HEAVY_BYTES = 1024  # Plain items that are larger get a shorter label.


class Backlog:
    """One thread may append to `entries`. `clear` and `len` are for the driver's thread."""

    def __init__(
        self, fixed: Sequence[Any] | None = None, labels: Sequence[Any] | None = None
    ) -> None:
        """`fixed` is all of the items, if they are plain. Those are never let go of one by one.

        `labels` is what the user gave, if those stand for something else.
        """
        self.entries: list[Any] = []
        self.any_packed = False  # Set before an `Item` is appended.
        self.finished = 0  # How many have been cleared.
        self._fixed = fixed
        self._labels = labels
        self._dropped = 0
        self._gone = 0  # Entries at the front that are known to be cleared.

    def __len__(self) -> int:
        return self._dropped + len(self.entries if self._fixed is None else self._fixed)

    def get(self, first: int, stop: int) -> Sequence[Any]:
        if self._fixed is not None:
            return self._fixed[first:stop]
        dropped = self._dropped
        gone = [_GONE] * (min(stop, dropped) - first)
        kept = self.entries[max(0, first - dropped) : max(0, stop - dropped)]
        return gone + kept if gone else kept

    def labels(self, first: int, stop: int) -> Sequence[Any]:
        """Small stand-ins for these items, for messages and the ledger."""
        wires = self.get(first, stop)
        items = self._labels[first:stop] if self._labels else wires
        sample = wires[:: 1 + len(wires) // 8]
        if self.any_packed or max(map(weight, sample), default=0) > _HEAVY_BYTES:
            return [each.label if type(each) is Item else abridge(each, False) for each in items]
        return items

    def clear(self, first: int, stop: int) -> None:
        self.finished += stop - first
        if self._fixed is not None:
            return
        entries = self.entries
        first, stop = max(0, first - self._dropped), max(0, stop - self._dropped)
        entries[first:stop] = itertools.repeat(_GONE, stop - first)
        if first <= self._gone < stop:
            while stop < len(entries) and entries[stop] is _GONE:
                stop += 1
            self._gone = stop
            if 2 * stop >= len(entries):
                del entries[:stop]
                self._dropped += stop
                self._gone = 0


_GONE = object()
