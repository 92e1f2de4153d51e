"""Large values in shared memory, each copied once for as long as it stays the same."""

import ctypes
import weakref
from collections.abc import Hashable

from mpnb._os import segments, writes
from mpnb._os.handles import libc, view_of

_WATCH_AFTER = 2  # Comparisons. Watching slows the next write to each page.


class Snapshot:
    """A copy that is never written, so it serves again while the original equals it."""

    def __init__(self, address: int, nbytes: int) -> None:
        self.block = segments.store_sealed(address, nbytes)
        self._comparisons = 0
        self._watch: writes.Watch | None = None
        self._ends: list[tuple[memoryview, bytes]] = []

    def equals(self, address: int, lasting: bool) -> bool:
        """`lasting` says that the original stays at this address, and so can be watched."""
        # The scan comes first, since memory that was freed and mapped anew fails it.
        if self._watch and lasting and self._watch.is_untouched():
            return all(then.startswith(now) for now, then in self._ends)
        nbytes, copy = self.block.nbytes, self.block.address()
        self._comparisons += 1
        # Before the comparison, so that no write can come between the two.
        wanted = lasting and self._comparisons == _WATCH_AFTER
        watch = writes.watch(address, nbytes) if wanted else None
        if libc.memcmp(copy, address, nbytes):
            return False
        if watch:
            self._ends = [
                (view_of(address + a, b - a, None), ctypes.string_at(copy + a, b - a))
                for a, b in watch.ends(address, nbytes)
            ]
            self._watch = watch
        return True


# By where the original lies. A snapshot lasts only while a message or a job holds it.
by_origin: weakref.WeakValueDictionary[Hashable, Snapshot] = weakref.WeakValueDictionary()


def take(origin: Hashable, address: int, nbytes: int, lasting: bool) -> Snapshot:
    """A snapshot of these bytes: the last one of that origin, if it still equals them."""
    snapshot = by_origin.get(origin)
    if snapshot is None or not snapshot.equals(address, lasting):
        snapshot = by_origin[origin] = Snapshot(address, nbytes)
    return snapshot
