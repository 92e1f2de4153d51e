"""Large containers of plain data: a vocabulary, a list of file names, a column of strings, records.

Most of a large value is in a few of these. Each is pickled on its own, once, and that pickle serves
for as long as the container holds the very same objects, whatever becomes of the value around it.
"""

import collections
import copyreg
import functools
import hashlib
import itertools
import operator
import weakref
from collections.abc import Iterator, Set
from typing import Any

from mpnb._notebook.detection.immutables import is_immutable_kind
from mpnb._os import segments
from mpnb._os.handles import Block, Handle
from mpnb._pickling import classes
from mpnb._pickling.encoder import Encoder, Travel

Source = bytes | tuple[int, int, int]  # Bytes, or the name of the block that holds them.

_DICTS = frozenset({dict, collections.defaultdict, collections.OrderedDict})
MUTABLE_CONTAINERS = _DICTS | {list, set, collections.deque}
CONTAINERS = MUTABLE_CONTAINERS | {tuple, frozenset}
LARGE = 256  # Entries.
SPILL_FROM = 1 << 16  # Bytes.
_SAMPLE_FROM = 50_000
_MAX_DEPTH = 8
_SHORT_ROW = 16
_OWN_WAYS = "__slots__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__new__"
_joined = itertools.chain.from_iterable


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


class _Level:
    """Containers and records, sorted so that what they hold can be listed at the speed of C."""

    def __init__(self, values: list[Any]) -> None:
        kinds = set(map(type, values))
        records = {kind for kind in kinds - CONTAINERS if not issubclass(kind, tuple)}
        self.record_kinds = records
        self._records = _of_kinds(values, kinds, records)
        self._defaulting = _of_kinds(values, kinds, {collections.defaultdict})
        states = list(map(vars, self._records))
        self._dicts = _of_kinds(values, kinds, _DICTS) + states
        self.containers = _of_kinds(values, kinds, kinds - records) + states

    def parts(self) -> Iterator[Any]:
        return itertools.chain(
            _joined(self.containers),
            _joined(map(dict.values, self._dicts)),
            map(operator.attrgetter("default_factory"), self._defaulting),
            map(type, self._records),
        )

    def contents(self) -> Iterator[Any]:
        return itertools.chain(self.parts(), map(vars, self._records))

    def sizes(self) -> list[int]:
        return list(map(len, self.containers))


class Bulk:
    """One container at one moment. `stored` is a pickle of a list: it, and then `inner`."""

    stored: Stored
    definitions: dict[int, Any]

    def __init__(self, container: Any, inner: list[Any]) -> None:
        self.inner = inner  # The mutable containers and records within it.
        self.just_loaded: object = None  # The container, until its first baseline.
        self._kind = type(container)
        self._within = _Level(inner)
        self._sizes = len(container), self._within.sizes()
        self._contents = [*_Level([container]).contents(), *self._within.contents()]

    def matches(self, container: Any) -> bool:
        """It need not be the same container: an array of strings pickles as a new list."""
        contents = itertools.chain(_Level([container]).contents(), self._within.contents())
        return (
            type(container) is self._kind
            and all(map(_is_record, self._within.record_kinds))
            and (len(container), self._within.sizes()) == self._sizes
            and all(map(operator.is_, contents, self._contents))
        )

    @functools.cached_property
    def places(self) -> dict[int, int]:
        """Where each inner container is in the pickled list, by its id."""
        return dict(zip(map(id, self.inner), itertools.count(1)))


_known: weakref.WeakValueDictionary[object, Bulk] = weakref.WeakValueDictionary()


def bulk_of(container: Any, earlier: Bulk | None, for_baseline: bool) -> Bulk | None:
    """None if the container holds more than plain data. `earlier` was in its place last time."""
    key = _key(container)
    for known in dict.fromkeys(filter(None, [earlier, _known.get(key)])):
        just_loaded, known.just_loaded = known.just_loaded, None
        # If it has changed since it was loaded, the baseline errs on the safe side.
        if (for_baseline and container is just_loaded) or known.matches(container):
            return known
    inner = _inner_parts(container)
    if inner is None:
        return None
    bulk = Bulk(container, inner)  # Before the pickle, so that no change between them is lost.
    encoder = Encoder(Travel.STARTED)
    encoder.fast = not inner and _repeats_nothing(container)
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
    bulk.stored, bulk.definitions, bulk.just_loaded = stored, needed, containers[0]
    return bulk


def _repeats_nothing(container: Any) -> bool:
    """Whether a sample shows no need for pickle's memo, which takes most of the time."""
    if type(container) is not list or len(container) < _SAMPLE_FROM:
        return False
    starts = range(0, len(container), len(container) // 32)
    sample = [container[start : start + 128] for start in starts]
    without_memo = Encoder(Travel.STARTED)
    without_memo.fast = True
    return len(without_memo.pack(sample)[0]) <= len(Encoder(Travel.STARTED).pack(sample)[0])


def _key(container: Any) -> object:
    return type(container), len(container), id(next(iter(container)))


def _inner_parts(container: Any) -> list[Any] | None:
    """Its mutable parts, or None if any part is not plain data. This goes down level by level."""
    inner: list[Any] = []
    seen: set[int] = set()
    level = _Level([container])
    for _ in range(_MAX_DEPTH):
        parts = list(level.parts())
        kinds = set(map(type, parts))
        nested = {kind for kind in kinds if not is_immutable_kind(kind)}
        if not nested:
            return inner
        rows = {kind for kind in nested if kind in (tuple, frozenset) or _is_named_tuple(kind)}
        if not all(kind in CONTAINERS or _is_record(kind) for kind in nested - rows):
            return None
        mutable = _of_kinds(parts, kinds, nested - rows)
        seen.update(map(id, mutable))
        if id(container) in seen:
            return None
        if len(seen) != len(inner) + len(mutable):  # Some are in more than one place.
            mutable = list(_by_id(inner + mutable).values())[len(inner) :]
        below = _of_kinds(parts, kinds, rows)
        if sum(map(len, below)) > _SHORT_ROW * len(below):  # One long row may be in many places.
            below = list(_by_id(below).values())
        level = _Level(below + mutable)
        inner += mutable
    return None


def _is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields") and not kind.__dictoffset__


def _is_record(kind: type) -> bool:
    """Whether an instance is nothing but its `__dict__`, as a plain dataclass's is."""
    bases = kind.__mro__[:-1]
    return (
        bool(kind.__dictoffset__)
        and kind not in copyreg.dispatch_table
        and not any(base.__flags__ & classes.IMMUTABLE for base in bases)
        and not any(vars(base).get(name) for base in bases for name in _OWN_WAYS)
    )


def _by_id(values: list[Any]) -> dict[int, Any]:
    return dict(zip(map(id, values), values, strict=True))


def _of_kinds(values: list[Any], kinds: set[type], wanted: Set[type]) -> list[Any]:
    """`kinds` are those of all the values."""
    if kinds <= wanted or kinds.isdisjoint(wanted):
        return values if kinds <= wanted else []
    return list(itertools.compress(values, map(wanted.__contains__, map(type, values))))
