"""A job's items: a list that grows at one end, and is finished with from the other."""

import itertools
import threading
from collections.abc import Sequence
from typing import Any

from mpnb._pool.items import Item, weight
from mpnb._runtime.arguments import abridge

_HEAVY_BYTES = 1024  # Plain items that are larger get a shorter label.
_MAX_WEIGHED = 2000  # Of a longer list, only so many items are weighed.


def labels_of(items: Sequence[Any], wires: Sequence[Any]) -> Sequence[Any]:
    """The items themselves, unless their plain forms, `wires`, are too large to keep."""
    sample = wires[:: 1 + len(wires) // _MAX_WEIGHED] if isinstance(wires, list) else wires[:1]
    are_numbers = {int, float}.issuperset(map(type, sample))
    if are_numbers or max(map(weight, sample)) <= _HEAVY_BYTES:
        return items
    return [abridge(each, False) for each in items]


class Backlog:
    """One thread may append to `entries`. `clear` and `len` are for the driver's thread."""

    def __init__(
        self, fixed: Sequence[Any] | None = None, labels: Sequence[Any] | None = None
    ) -> None:
        """`fixed` is all of the items, if they are plain. Those are never let go of one by one.

        `labels` then has their `labels_of`.
        """
        self.entries: list[Any] = []
        self.any_packed = False  # Set before an `Item` is appended.
        self.finished = 0  # How many have been cleared.
        self._fixed = fixed
        self._labels = labels
        self._lock = threading.RLock()  # Other threads read while the front is dropped.
        self._dropped = 0
        self._gone = 0  # Entries at the front that are known to be cleared.

    def __len__(self) -> int:
        return self._dropped + len(self.entries if self._fixed is None else self._fixed)

    def get(self, first: int, stop: int) -> Sequence[Any]:
        if self._fixed is not None:
            return self._fixed[first:stop]
        with self._lock:
            dropped = self._dropped
            kept = self.entries[max(0, first - dropped) : max(0, stop - dropped)]
        gone = [_GONE] * (min(stop, dropped) - first)
        return gone + kept if gone else kept

    def labels(self, first: int, stop: int) -> Sequence[Any]:
        """Small stand-ins for these items, for messages and the ledger."""
        if self._labels is not None:
            return self._labels[first:stop]
        items = self.get(first, stop)
        if not self.any_packed:
            return labels_of(items, items)
        return [each.label if type(each) is Item else abridge(each, False) for each in items]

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
                with self._lock:
                    del entries[:stop]
                    self._dropped += stop
                self._gone = 0


_GONE = object()
