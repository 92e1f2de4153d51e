"""A unit is one value of the notebook's, pickled so that it can be sent, and loaded again."""

import contextlib
import functools
import gc
import hashlib
import io
import pickle
import pkgutil
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from mpnb._notebook.detection import bulk
from mpnb._notebook.detection.bulk import Bulk, Source, Stored
from mpnb._notebook.detection.changes import StatePickler
from mpnb._notebook.detection.immutables import is_immutable
from mpnb._os import inherited
from mpnb._pickling import definitions, regions
from mpnb._pickling.encoder import Encoder, Packed, Travel

_MANY = 100_000  # Entries.


class Wire(NamedTuple):
    """A unit in a message."""

    packed: Source
    bulks: list[tuple[Source, list[int]]]  # Each with the tokens of the definitions in it.


class Home(NamedTuple):
    """Where one of the user's modules keeps an object. It unpickles as that module's object."""

    module: str
    name: str

    def __reduce__(self) -> Any:
        return pkgutil.resolve_name, (f"{self.module}:{self.name}",)


# By id. After `from config import settings`, both names must still mean one object in a child.
homes: dict[int, Home] = {}


class Unit:
    """It holds everything that its wire refers to."""

    def __init__(
        self, value: Any, options: Mapping[str, bool], fixed: bool = False, home: Home | None = None
    ) -> None:
        self.value = value
        self.home = home
        self.mutable = not (fixed or home or is_immutable(value))
        self.version: int | None = None  # Of a global that is remembered.
        self._options = options
        self._pickler = pickler = StatePickler((), **options)
        self.packed = pickler.pack(home or value)
        self.bulks = pickler.bulks
        self.snapshots = pickler.snapshots
        self.definitions = pickler.definitions
        self.handles = pickler.handles
        self._stored = Stored(pickle.dumps(self.packed, 5))
        self.wire = Wire(
            self._stored.send(self.handles),
            [(each.stored.send(self.handles), list(each.definitions)) for each in self.bulks],
        )
        self._newer: StatePickler | None = None

    def matches(self, value: Any) -> bool:
        if not self.mutable:
            return value is self.value
        if self._newer:
            return False
        pickler = StatePickler(self.bulks, **self._options)
        with contextlib.suppress(Exception):
            if pickler.pack(value) == self.packed and _stores(pickler.bulks) == _stores(self.bulks):
                self.bulks, self._pickler = pickler.bulks, pickler
                vars(self).pop("parts", None)
                return True
        self._newer = pickler  # Its bulks and snapshots serve the unit that replaces this one.
        return False

    @property
    def is_heavy(self) -> bool:
        return bool(self.handles)

    def digest(self) -> bytes:
        digests = [each.digest for each in (self._stored, *_stores(self.bulks))]
        return hashlib.sha256(b"".join(digests)).digest()

    @functools.cached_property
    def parts(self) -> set[int]:
        """The ids of the mutable objects in it. Units that have one in common travel together."""
        ids = {*map(id, self._pickler.mutable_parts()), *self._pickler.memories} - {0}
        return ids.union(*(each.places for each in self.bulks))


def _stores(bulks: list[Bulk]) -> list[Stored]:
    return [each.stored for each in bulks]


def load(wire: Wire, watched: list[Bulk] | None = None) -> Any:
    """A private copy. Pass `watched` if it will get a `Baseline`, and keep it until then."""
    containers = []
    with _collector_off():
        for source, tokens in wire.bulks:
            stored = Stored.received(source)
            ready = None if isinstance(source, bytes) else inherited.loaded.pop(source, None)
            containers.append(ready or pickle.loads(stored.data))
            if watched is not None:
                needed = {token: definitions.known(token) for token in tokens}
                watched.append(bulk.arrived(containers[-1], stored, needed))
        if any(len(each) + len(each[0]) >= _MANY for each in containers):
            _set_aside_once()
        return _unpack(pickle.loads(Stored.received(wire.packed).data), containers)


@functools.cache
def _set_aside_once() -> None:
    """The collector would search a large load three times over, which takes longer than the load.

    What is frozen is still freed unless it is in a cycle, so a process does this only once.
    """
    gc.freeze()


@contextlib.contextmanager
def _collector_off() -> Iterator[None]:
    """Otherwise it would search the new objects again and again, and take most of the time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class _Unpickler(pickle.Unpickler):
    outside: list[list[Any]]

    def persistent_load(self, place: tuple[int, int]) -> Any:
        return self.outside[place[0]][place[1]]


def _unpack(packed: Packed, outside: list[list[Any]]) -> Any:
    data, table = packed
    # Even small tensors are mapped, so that all workers have one copy of them.
    unpickler = _Unpickler(io.BytesIO(data), buffers=regions.arrivals(table, 0) if table else ())
    unpickler.outside = outside
    return unpickler.load()


def copy_onto(value: Any, stand_ins: list[Any], parts: list[Any]) -> Any:
    """A copy of a value that has each of `parts` where the value has its stand-in."""
    places = {id(each): (0, place) for place, each in enumerate(stand_ins)}

    class Substituting(Encoder):
        def persistent_id(self, obj: Any) -> object:
            return places.get(id(obj))

    encoder = Substituting(Travel.STARTED, may_lend=False)
    return _unpack(encoder.pack(value), [parts])
