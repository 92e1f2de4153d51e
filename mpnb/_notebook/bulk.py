"""Large containers of plain data: a vocabulary, a list of file names, a column of strings.

Most of a large value is in a few of these. Each is pickled on its own, once, and that pickle serves
for as long as the container holds the very same objects, whatever becomes of the value around it.
"""

import collections
import functools
import gc
import hashlib
import itertools
import operator
import weakref
from collections.abc import Iterator
from typing import Any

from mpnb._notebook.immutables import is_immutable_kind
from mpnb._os import segments
from mpnb._os.handles import Block, Handle
from mpnb._pickling.encoder import Encoder, Travel

Source = bytes | tuple[int, int, int]  # Bytes, or the name of the block that holds them.

_DICTS = frozenset({dict, collections.defaultdict, collections.OrderedDict})
MUTABLE_CONTAINERS = _DICTS | {list, set, collections.deque}
CONTAINERS = MUTABLE_CONTAINERS | {tuple, frozenset}
LARGE = 256  # Entries.
SPILL_FROM = 1 << 16  # Bytes.
_MAX_DEPTH = 8
_SHORT_ROW = 16


class Stored:
    """A pickle. A large one moves to shared memory when it is first sent."""

    def __init__(self, data: bytes | Block) -> None:
        self._data = data

    @staticmethod
    def received(source: Source) -> "Stored":
        return Stored(source if isinstance(source, bytes) else Block.named(*source))

    @property
    def data(self) -> bytes | memoryview:
        return self._data if isinstance(self._data, bytes) else self._data.shared_view()

    @functools.cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(self.data).digest()

    def equals(self, other: "Stored") -> bool:
        return self is other or bytes(self.data) == bytes(other.data)

    def send(self, handles: dict[int, Handle]) -> Source:
        data = self._data
        if isinstance(data, bytes):
            if len(data) < SPILL_FROM:
                return data
            data = self._data = segments.store_bytes(data)
        handles[data.handle.key] = data.handle
        return data.name


class Bulk:
    """One container at one moment. `stored` is a pickle of a list: it, and then `inner`."""

    stored: Stored
    definitions: dict[int, Any]

    def __init__(self, container: Any, inner: list[Any]) -> None:
        self.inner = inner  # The mutable containers within it.
        self._kind = type(container)
        self._dicts = _of_kinds(inner, _DICTS)
        self._sizes = len(container), list(map(len, inner))
        self._contents = list(self._contents_of(container))

    def _contents_of(self, container: Any) -> Iterator[Any]:
        values = gc.get_referents(container) if self._kind in _DICTS else ()
        keys = itertools.chain.from_iterable(self._dicts)
        return itertools.chain(container, values, gc.get_referents(*self.inner), keys, [_of_kinds])

    def matches(self, container: Any) -> bool:
        """It need not be the same container: an array of strings pickles as a new list."""
        return (
            type(container) is self._kind
            and (len(container), list(map(len, self.inner))) == self._sizes
            and all(map(operator.is_, self._contents_of(container), self._contents))
        )

    @functools.cached_property
    def places(self) -> dict[int, int]:
        """Where each inner container is in the pickled list, by its id."""
        return dict(zip(map(id, self.inner), itertools.count(1)))


_known: weakref.WeakValueDictionary[object, Bulk] = weakref.WeakValueDictionary()


def bulk_of(container: Any, earlier: Bulk | None) -> Bulk | None:
    """None if the container holds more than plain data. `earlier` was in its place last time."""
    key = _key(container)
    for known in dict.fromkeys(filter(None, [earlier, _known.get(key)])):
        if known.matches(container):
            return known
    inner = _inner_containers(container)
    if inner is None:
        return None
    bulk = Bulk(container, inner)  # Before the pickle, so that no change between them is lost.
    encoder = Encoder(Travel.STARTED)
    data, table = encoder.pack([container, *inner])
    if table or encoder.handles:
        return None
    bulk.stored, bulk.definitions = Stored(data), encoder.definitions
    if earlier and earlier.stored.equals(bulk.stored):
        bulk.stored = earlier.stored
    _known[key] = bulk
    return bulk


def arrived(containers: list[Any], stored: Stored, needed: dict[int, Any]) -> Bulk:
    """Take note of what has just been unpickled, so that it is not pickled to be watched."""
    bulk = _known[_key(containers[0])] = Bulk(containers[0], containers[1:])
    bulk.stored, bulk.definitions = stored, needed
    return bulk


def _key(container: Any) -> object:
    return type(container), len(container), id(next(iter(container)))


def _inner_containers(container: Any) -> list[Any] | None:
    """Goes down level by level, which keeps all of the work in C."""
    inner: dict[int, Any] = {}
    level, nested = [container], {type(container)}
    for _ in range(_MAX_DEPTH):
        parts = gc.get_referents(*level)
        if nested & _DICTS:  # The collector is not shown keys that are all strings.
            parts += itertools.chain.from_iterable(_of_kinds(level, _DICTS))
        kinds = set(map(type, parts))
        nested = kinds & CONTAINERS
        if not all(map(is_immutable_kind, kinds - nested)):
            return None
        if not nested:
            return list(inner.values())
        level = parts if kinds == nested else _of_kinds(parts, CONTAINERS)
        if nested != {tuple} or sum(map(len, level)) > _SHORT_ROW * len(level):
            distinct = dict(zip(map(id, level), level, strict=True))
            level = list(distinct.values())
            if not nested <= MUTABLE_CONTAINERS:
                distinct = {id(each): each for each in _of_kinds(level, MUTABLE_CONTAINERS)}
            inner |= distinct
    return None


def _of_kinds(values: list[Any], kinds: frozenset[type]) -> list[Any]:
    return list(itertools.compress(values, map(kinds.__contains__, map(type, values))))
