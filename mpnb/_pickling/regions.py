"""The bytes of tensors and arrays that travel as values.

While an object is pickled, each tensor or array adds a `Region` and leaves a placeholder. The
regions are then copied, each overlapping run of them once: small ones into the message, large
ones into a `Snapshot`, which every receiver maps copy-on-write. There each run is an `Arrival`.
"""

import ctypes
import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from mpnb._os import writes
from mpnb._os.handles import (
    Block,
    BlockName,
    PrivateMapping,
    libc,
    private_mapping_at,
    private_mappings,
    view_of,
)
from mpnb._pickling.snapshots import Snapshot

# The unpickler fills an out-of-band buffer's place with whatever it is given: here, an `Arrival`.
PLACEHOLDER = pickle.PickleBuffer(bytearray())

MAP_FROM = 1 << 19  # Bytes. A smaller block is part of a slab, all of which a mapping would keep.
_MERGE_GAP = 1 << 20
_MAX_MAPPINGS = 15_000  # Each is two of the 65,530 that Linux allows by default.
_PIECE = 1 << 20  # Bytes that are compared at a time.

Source = bytes | BlockName


class Entry(NamedTuple):
    """One run, in a message."""

    base: int | None  # Where it began in its storage. None if it was gathered.
    source: Source
    itemsize: int  # Of the elements whose changes go back to the caller. 0 if none do.


Table = tuple[list[Entry], Sequence[int]]  # The entries, and which of them each region is in.


class Layout(NamedTuple):
    """Where a view's elements lie in its memory, in bytes."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int


@dataclass(slots=True)
class Region:
    """Bytes `start:stop` of the memory at `address`, which `owner` keeps alive."""

    owner: Any
    address: int
    start: int
    stop: int
    storage: int = 0  # Regions with the same number may alias each other.
    argument: Any = None  # The caller's tensor or storage, if a task's writes go back to it.
    itemsize: int = 0  # Of the argument.
    layout: Layout | None = None  # Goes with `gather`.
    gather: Callable[[], "Region"] | None = None  # A smaller copy of just the elements.
    fetch: Callable[[int, int], "Region"] | None = None  # Copies a range of bytes from a GPU.


class Run(NamedTuple):
    """Regions of one storage that overlap, or nearly do."""

    indexes: list[int]
    regions: list[Region]
    start: int
    stop: int

    @property
    def layout(self) -> Layout | None:
        """Set if the elements are gathered, which would part a region from those that alias it."""
        return self.regions[0].layout if len(self.regions) == 1 else None

    def bytes_to_send(self) -> Region:
        first = self.regions[0]
        if first.gather and self.layout:
            return first.gather()
        if first.fetch:
            return first.fetch(self.start, self.stop)
        if len(self.regions) == 1:
            return first
        return Region(first.owner, first.address, self.start, self.stop)


def runs(regions: list[Region]) -> Iterator[Run]:
    if len(regions) == 1:
        yield Run([0], regions[:], regions[0].start, regions[0].stop)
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
                yield Run(members, [regions[each] for each in members], start, stop)
                members, start = [], region.start
            members.append(index)
            stop = max(stop, region.stop)
        yield Run(members, [regions[each] for each in members], start, stop)


class Original(NamedTuple):
    """A run of the caller's, and its bytes as of the call."""

    run: Run
    copy: bytes | Snapshot


class Originals(NamedTuple):
    """What the caller keeps of an item until its outcome, so that writes can come back."""

    item: object
    by_entry: dict[int, Original]


class Difference(NamedTuple):
    """A piece of memory that is not what it was."""

    offset: int
    former: memoryview
    present: memoryview


class Arrival:
    """One entry at the receiver. Views of it share `storage`, made by the first of them."""

    __slots__ = ("_map_from", "_sent", "_view", "entry", "nbytes", "number", "storage", "tensors")

    def __init__(self, number: int, entry: Entry, map_from: int) -> None:
        self.number, self.entry = number, entry
        self.nbytes = len(entry.source) if isinstance(entry.source, bytes) else entry.source[2]
        self.storage: Any = None  # On the CPU or a GPU.
        self.tensors: list[tuple[Any, Any]] = []  # Whose writes go back, each with its layout.
        self._map_from = map_from
        self._sent: bytes | Block | PrivateMapping | None = None
        self._view: memoryview | None = None

    @property
    def is_worth_mapping(self) -> bool:
        large = self.nbytes >= self._map_from and not isinstance(self.entry.source, bytes)
        return large and len(private_mappings.held) < _MAX_MAPPINGS

    def copy_to(self, address: int) -> None:
        source = self.entry.source
        if isinstance(source, bytes):
            self._sent = source
            ctypes.memmove(address, source, len(source))
        else:
            self._sent = Block.named(*source)
            self._sent.read_into(address)

    def view(self) -> memoryview:
        """The bytes, private and writable."""
        source = self.entry.source
        if not isinstance(source, bytes) and self.is_worth_mapping:
            handle, offset, nbytes = Block.named(*source)
            self._sent = mapping = PrivateMapping(handle.fd, offset, nbytes)
            self._view = view_of(mapping.address, nbytes, mapping)
        else:
            self._view = memoryview(bytearray(self.nbytes))
            self.copy_to(_address_of(self._view))
        return self._view

    def differences(self, storage: Any = None) -> list[Difference]:
        """Bytes are compared, since a write through `.data` or NumPy leaves no other trace.

        `storage` is compared in place of its own.
        """
        sent, owner, nbytes = self._sent, self.storage if storage is None else storage, self.nbytes
        if sent is None or not nbytes:
            return []
        if owner is not None:
            owner = latest(owner).cpu()
            address, nbytes = owner.data_ptr(), min(nbytes, owner.nbytes())
        else:
            assert self._view is not None
            owner = self._view
            address = _address_of(owner)
        if isinstance(sent, PrivateMapping):
            return _differences(sent, 0, address, nbytes, owner)
        former = sent if isinstance(sent, bytes) else sent.shared_view()
        if not libc.memcmp(sent if isinstance(sent, bytes) else sent.address(), address, nbytes):
            return []
        former, present = memoryview(former)[:nbytes], view_of(address, nbytes, owner)
        pieces = (slice(offset, offset + _PIECE) for offset in range(0, nbytes, _PIECE))
        return [Difference(each.start, former[each], present[each]) for each in pieces]


def latest(storage: Any) -> Any:
    """A storage, or the one that its tensor has left it for, as sharing does on older torch."""
    return getattr(storage, "mpnb_successor", storage)


def is_as_sent(address: int, nbytes: int) -> bool:
    """Whether these bytes arrived in a mapping, and are still what they were."""
    mapping = private_mapping_at(address)
    if mapping is None or address + nbytes > mapping.address + mapping.size:
        return False
    return not _differences(mapping, address - mapping.address, address, nbytes, mapping)


def _differences(
    mapping: PrivateMapping, skip: int, address: int, nbytes: int, owner: object
) -> list[Difference]:
    """Compare memory with what a mapping began as, from its `skip`th byte on."""
    in_place = address == mapping.address + skip  # A task may have moved its tensor.
    former, found = mapping.pristine.address + skip, []
    for start, stop in writes.copied_on_write(address, nbytes) if in_place else [(0, nbytes)]:
        for offset in range(start, stop, _PIECE):
            size = min(_PIECE, stop - offset)
            if libc.memcmp(former + offset, address + offset, size):
                before = view_of(former + offset, size, mapping)
                found.append(Difference(offset, before, view_of(address + offset, size, owner)))
    return found


def _address_of(view: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(view))


def arrivals(table: Table, map_from: int = MAP_FROM) -> list[Arrival]:
    entries, order = table
    distinct = [Arrival(number, entry, map_from) for number, entry in enumerate(entries)]
    return distinct if len(distinct) == len(order) == 1 else [distinct[index] for index in order]
