"""The bytes of tensors and arrays that travel as values.

While an object is pickled, each tensor or array adds a `Region` and leaves a placeholder. `seal`
then copies the regions, each overlapping run of them once: small ones into the message, large
ones into a snapshot in shared memory, which every receiver maps copy-on-write.
"""

import ctypes
import os
import pickle
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from mpnb._os import segments, writes
from mpnb._os.handles import Block, libc, private_mappings, view_of

# The unpickler fills an out-of-band buffer's place with whatever it is given: here, an `Arrival`.
PLACEHOLDER = pickle.PickleBuffer(bytearray())

_WATCH_AFTER = 2  # Comparisons. Watching slows the next write to each page.
MAP_FROM = 1 << 19  # Bytes. A smaller block is part of a slab, all of which a mapping would keep.
_MERGE_GAP = 1 << 20
_MAX_MAPPINGS = 20_000  # Linux allows 65,530 by default.

# Where the bytes began in their storage (None if gathered), and the bytes or their block's name.
Entry = tuple[int | None, bytes | tuple[int, int, int]]
Table = tuple[list[Entry], Sequence[int]]


@dataclass(slots=True)
class Region:
    """Bytes `start:stop` of the memory at `address`, which `owner` keeps alive."""

    owner: object
    address: int
    start: int
    stop: int
    storage: int = 0  # Regions with the same number may alias each other.
    origin: int = 0  # If this is a temporary copy, the address of what it copies.
    gather: Callable[[], "Region"] | None = None  # A far smaller copy of just the elements.
    fetch: Callable[[int, int], "Region"] | None = None  # Copies a range of bytes from a GPU.


class Snapshot:
    """A copy that is never written, so it serves again while the original equals it."""

    def __init__(self, address: int, nbytes: int) -> None:
        self.block = segments.store(address, nbytes, whole_pages=True).seal()
        self.original = address
        self._comparisons = 0
        self._watch: writes.Watch | None = None
        self._ends: list[tuple[memoryview, bytes]] = []

    def equals(self, address: int, lasting: bool) -> bool:
        """`lasting` says that the original stays at this address, and so can be watched."""
        if self._watch and lasting:
            if not all(then.startswith(now) for now, then in self._ends):
                return False
            if self._watch.is_untouched():
                return True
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


snapshots: weakref.WeakValueDictionary[tuple[int, int], Snapshot] = weakref.WeakValueDictionary()


def seal(regions: list[Region], inline_below: int, keep: Callable[[Snapshot], None]) -> Table:
    entries: list[Entry] = []
    order = [0] * len(regions)
    for members, start, stop in _runs(regions):
        region = regions[members[0]]
        base: int | None = start
        lasting = not (region.origin or region.gather or region.fetch)
        if region.gather and len(members) == 1:
            region, base = region.gather(), None
            start, stop = region.start, region.stop
        elif region.fetch:
            region = region.fetch(start, stop)
            start, stop = region.start, region.stop
        address, nbytes = region.address + start, stop - start
        for member in members:
            order[member] = len(entries)
        if nbytes < inline_below:
            entries.append((base, ctypes.string_at(address, nbytes) if nbytes else b""))
            continue
        key = region.origin or address, nbytes
        snapshot = snapshots.get(key)
        if snapshot is None or not snapshot.equals(address, lasting):
            snapshot = snapshots[key] = Snapshot(address, nbytes)
        keep(snapshot)
        entries.append((base, snapshot.block.name))
    return entries, order


def _runs(regions: list[Region]) -> Iterator[tuple[list[int], int, int]]:
    """Group the regions that overlap, or nearly do, within one storage."""
    if len(regions) == 1:
        yield [0], regions[0].start, regions[0].stop
        return
    by_storage: dict[int, list[int]] = {}
    for index, region in enumerate(regions):
        by_storage.setdefault(region.storage or -index - 1, []).append(index)
    for indexes in by_storage.values():
        indexes.sort(key=lambda index: regions[index].start)
        members: list[int] = []
        start = stop = regions[indexes[0]].start
        for index in indexes:
            region = regions[index]
            if region.start > stop + _MERGE_GAP:
                yield members, start, stop
                members, start = [], region.start
            members.append(index)
            stop = max(stop, region.stop)
        yield members, start, stop


class Arrival:
    """One entry at the receiver. Views of it share `storage`, made by the first of them."""

    __slots__ = ("base", "map_from", "moved", "source", "storage")

    def __init__(self, entry: Entry, map_from: int) -> None:
        self.map_from = map_from
        self.base, self.source = entry
        self.storage: Any = None
        self.moved: Any = None  # Its copy on a GPU.

    def open(self, any_alignment: bool = False) -> bytes | memoryview:
        """Bytes to copy from, or a private, writable view to use as it is."""
        if isinstance(self.source, bytes):
            return self.source
        block = Block.named(*self.source)
        if block.nbytes < self.map_from and any_alignment:
            os.preadv(block.handle.fd, [copy := bytearray(block.nbytes)], block.offset)
            return memoryview(copy)
        if block.nbytes < self.map_from:
            return os.pread(block.handle.fd, block.nbytes, block.offset)
        view = block.private_view()
        return view if len(private_mappings) < _MAX_MAPPINGS else bytes(view)


def arrivals(table: Table, map_from: int = MAP_FROM) -> list[Arrival]:
    entries, order = table
    distinct = [Arrival(entry, map_from) for entry in entries]
    return distinct if len(distinct) == len(order) == 1 else [distinct[index] for index in order]
