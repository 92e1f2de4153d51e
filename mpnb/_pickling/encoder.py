"""The pickler that every message goes through."""

import copyreg
import ctypes
import enum
import functools
import io
import operator
import pickle
import types
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import cloudpickle

from mpnb._os import segments
from mpnb._os.handles import Handle
from mpnb._pickling import classes, definitions, reduce_stdlib, regions, snapshots
from mpnb._pickling.snapshots import Snapshot

# Immutable values that any pickler handles. They travel in batches, with no work for each.
ATOMS = frozenset({int, float, str, bytes, bool, type(None), complex})

INLINE_BELOW = 1 << 14  # Bytes. Anything larger is quicker through shared memory.

Packed = tuple[bytes, regions.Table | None]
Reducer = Callable[["Encoder", Any], Any]

parent_is_remote = False  # Set in a child on a cluster, whose results can't name its memory.


class Travel(enum.Enum):
    """How an object travels, which decides what becomes of a tensor that is not yet shared."""

    ARGUMENT = "a task gets a copy, and what it writes there comes back"
    SENT = "it becomes shared"
    STARTED = "the receiver starts with a private copy"
    RETURNED = "the receiver gets it as its own"


class Encoder(cloudpickle.Pickler):  # type: ignore[misc]
    """Packs objects one at a time, and collects what must go with them."""

    # A plain dict is far faster than cloudpickle's chain, whose own part is in `_reducer_for`.
    dispatch_table = copyreg.dispatch_table

    def __init__(
        self, travel: Travel, *, may_lend: bool = True, own_cuda: bool = False, steady: bool = False
    ) -> None:
        """`steady` promises that nothing that is packed changes while this encoder is in use."""
        self._chunks = self._new_chunks()
        self._regions: list[regions.Region] = []
        sink = types.SimpleNamespace(write=self._chunks.append)
        super().__init__(sink, 5, _stays_in_band)
        self.travel = travel
        # Whether this process will outlive the message, so that its GPU memory can be used.
        self.may_lend = may_lend and travel is not Travel.RETURNED
        # Whether the receiver gets its own copy of GPU memory that `share` has not marked.
        self.own_cuda = own_cuda or travel is Travel.ARGUMENT
        self.by_value = travel is Travel.RETURNED and parent_is_remote  # Copy even what is shared.
        self.handles: dict[int, Handle] = {}
        self.snapshots: list[Snapshot] = []
        self.definitions: dict[int, Any] = {}  # Functions and classes, sent by token alone.
        # Those met in the object that is being packed, each with the tensor that holds its bytes.
        self.storages: dict[Any, Any] = {}
        self.inlines = True  # Whether a small array or tensor may have its bytes in the pickle.
        self._originals: regions.Originals | None = None
        # When steady: the snapshots that need no comparison, each with the owner of its original.
        self._trusted: weakref.WeakKeyDictionary[Snapshot, weakref.ref[object]] | None = (
            weakref.WeakKeyDictionary() if steady else None
        )
        self._latest: list[Snapshot] = []  # Kept for the next object, which may hold them too.

    def _new_chunks(self) -> list[bytes]:
        """A pickle is appended to this, piece by piece."""
        return []

    def pack(self, obj: object) -> Packed:
        self._originals = None
        try:
            _dump(self, obj)
            data = b"".join(self._chunks)
            return data, self._copy_regions(obj) if self._regions else None
        finally:
            self._reset()

    def take_originals(self) -> regions.Originals | None:
        """What the caller must keep of the argument that was just packed, if anything."""
        originals, self._originals = self._originals, None
        return originals

    def visit(self, obj: object) -> Iterable[Any]:
        """Every object that packing `obj` would reach."""
        try:
            _dump(self, obj)
            return [each for _, each in self.memo.copy().values()] + [*self.storages]
        finally:
            self._reset()

    def _reset(self) -> None:
        self._chunks.clear()
        self._regions.clear()
        self.storages.clear()
        self.memo = _NO_MEMO

    def forget(self) -> None:
        """Let go of what has been collected, once it has been sent."""
        self.handles.clear()
        self.snapshots.clear()
        self.definitions.clear()

    def carry(self, handle: Handle) -> int:
        """Send a descriptor with the message. `Handle.find` takes the key that this returns."""
        if self.by_value:
            raise pickle.PicklingError("it works only among the processes of one host")
        self.handles[handle.key] = handle
        return handle.key

    def place(self, region: regions.Region) -> object:
        """Send these bytes by value. The receiver finds an `Arrival` in place of the result."""
        self._regions.append(region)
        return regions.PLACEHOLDER

    def store(self, data: bytes) -> regions.Source:
        """Bytes for a field of the message; or, if there are many, the name of a block of them."""
        if len(data) < self._inline_below:
            return data
        block = segments.store_bytes(data)
        self.handles[block.handle.key] = block.handle
        return block.name

    @property
    def _inline_below(self) -> int:
        return regions.MAP_FROM if self.by_value else INLINE_BELOW

    def _copy_regions(self, obj: object) -> regions.Table:
        entries: list[regions.Entry] = []
        order = [0] * len(self._regions)
        originals: dict[int, regions.Original] = {}
        known = len(self.snapshots)
        for run in regions.runs(self._regions):
            copy = self._copy(run)
            source: regions.Source
            if isinstance(copy, bytes):
                source = copy
            else:
                source = copy.block.name
                self.snapshots.append(copy)
                self.handles[copy.block.handle.key] = copy.block.handle
            if itemsize := max([region.itemsize for region in run.regions]):
                originals[len(entries)] = regions.Original(run, copy)
            for index in run.indexes:
                order[index] = len(entries)
            entries.append(regions.Entry(None if run.layout else run.start, source, itemsize))
        if originals:
            self._originals = regions.Originals(obj, originals)
        if self._trusted is not None:
            self._latest = self.snapshots[known:] or self._latest
        return entries, order

    def _copy(self, run: regions.Run) -> bytes | Snapshot:
        first, trusted = run.regions[0], self._trusted
        origin = first.address + run.start, run.stop - run.start, run.layout
        if trusted and (snapshot := snapshots.by_origin.get(origin)):
            owner = trusted.get(snapshot)
            if owner and owner() is first.owner:  # Otherwise its memory was freed and used again.
                return snapshot
        sent = run.bytes_to_send()
        address, nbytes = sent.address + sent.start, sent.stop - sent.start
        if nbytes < self._inline_below:
            return ctypes.string_at(address, nbytes) if nbytes else b""
        snapshot = snapshots.take(origin, address, nbytes, lasting=sent.owner is first.owner)
        if trusted is not None:
            trusted[snapshot] = weakref.ref(first.owner)
        return snapshot

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is types.FunctionType and obj in _REBUILDERS:
            return NotImplemented
        reducer = _reducers.get(id(kind), _reduce_new_kind)
        return reducer(self, obj) if reducer and not _has_users_reducer(kind) else NotImplemented


def unpack(packed: Packed, map_from: int = regions.MAP_FROM) -> Any:
    """Rebuild an object. The handles that came with it must be held meanwhile.

    What all workers start with should have `map_from=0`, so that they share one copy of it.
    """
    data, table = packed
    if table is None:
        return pickle.loads(data)
    return pickle.loads(data, buffers=regions.arrivals(table, map_from))


def rebuilder(function: definitions.F) -> definitions.F:
    """Mark a function that reducers name, which saves a look-up each time that it is pickled."""
    _REBUILDERS.add(function)
    return function


def register(kind: type, reducer: Reducer) -> None:
    """Have `reducer(encoder, obj)` reduce instances of a class and of its subclasses."""
    _registered[kind] = reducer
    _reducers.clear()


def _reduce_definition(encoder: Encoder, obj: Any) -> Any:
    if not definitions.is_definition(obj):
        if isinstance(obj, type):
            return classes.reduce_static(obj)
        return cloudpickle.Pickler.reducer_override(encoder, obj)
    token = definitions.token_of(obj)
    encoder.definitions[token] = obj
    return definitions.find, (token,)


def _has_users_reducer(kind: type) -> bool:
    """Dask has tblib register one for every exception, which would send whole tracebacks."""
    function = copyreg.dispatch_table.get(kind) if type(kind).__hash__ is not None else None
    return bool(function) and not str(getattr(function, "__module__", "")).startswith("tblib")


def _reduce_new_kind(encoder: Encoder, obj: Any) -> Any:
    kind = type(obj)
    reducer = _reducers[id(kind)] = _reducer_for(kind) if isinstance(kind, Hashable) else None
    weakref.finalize(kind, _reducers.pop, id(kind), None).atexit = False
    return reducer(encoder, obj) if reducer else NotImplemented


def _reducer_for(kind: type) -> Reducer | None:
    if issubclass(kind, definitions.KINDS):
        return _reduce_definition
    if issubclass(kind, enum.Enum) and definitions.is_definition(kind):
        return lambda _, member: classes.reduce_member(member)
    packages = {str(base.__module__).partition(".")[0] for base in kind.__mro__}
    for package in packages & _PLUGINS.keys():
        __import__(_PLUGINS[package])
    for base in kind.__mro__:
        if base in _registered:
            return _registered[base]
    plain = reduce_stdlib.reducer_for(kind)
    return (lambda _, obj: plain(obj)) if plain else None


# Modules that register reducers, imported when an object from their library is first met.
_PLUGINS = {
    "torch": "mpnb._pickling.models",
    "numpy": "mpnb._pickling.arrays",
    "multiprocessing": "mpnb._pickling.primitives",
    "_ctypes": "mpnb._pickling.primitives",
    "socket": "mpnb._pickling.primitives",
}
_REBUILDERS: set[Any] = {definitions.find}
_registered: dict[type, Reducer] = {}
_reducers: dict[int, Reducer | None] = {}  # By the class's id, since those of cells come and go.
_dump = pickle.Pickler.dump  # Without the frame of cloudpickle's wrapper.
# `clear_memo` would keep the table of the largest object so far, and sweep all of it each time.
_NO_MEMO = pickle.Pickler(io.BytesIO()).memo
_stays_in_band = functools.partial(operator.is_not, regions.PLACEHOLDER)
