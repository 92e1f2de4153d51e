"""A list that grows at one end and is finished with, roughly in order, from the other."""

import itertools
from typing import Any

GONE: Any = object()


class Backlog:
    """Any thread may append to `entries`. The methods are for the driver's thread."""

    def __init__(self) -> None:
        self.entries: list[Any] = []
        self._dropped = 0
        self._cleared = 0  # Entries at the front that are known to be gone.

    def __len__(self) -> int:
        return self._dropped + len(self.entries)

    def get(self, first: int, stop: int) -> list[Any]:
        gone = [GONE] * (min(stop, self._dropped) - first)
        kept = self.entries[max(0, first - self._dropped) : max(0, stop - self._dropped)]
        return gone + kept if gone else kept

    def clear(self, first: int, stop: int) -> None:
        entries = self.entries
        first, stop = max(0, first - self._dropped), max(0, stop - self._dropped)
        entries[first:stop] = itertools.repeat(GONE, stop - first)
        if first <= self._cleared < stop:
            while stop < len(entries) and entries[stop] is GONE:
                stop += 1
            self._cleared = stop
            if 2 * stop >= len(entries):
                del entries[:stop]
                self._dropped += stop
                self._cleared = 0
