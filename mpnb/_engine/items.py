"""Packs a job's items. Each travels alone, so no batching can change what a task sees."""

import itertools
import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from mpnb._engine.code import Code, CodeCache, Extra
from mpnb._os.handles import Handle
from mpnb._wire import diagnose
from mpnb._wire.encoder import ATOMS, Encoder

_PACK_SECONDS = 0.005
_MAX_EXTRAS = 64
_FAILED: list[Any] = []


class Item(NamedTuple):
    """An item that needed pickling, with all that must live until its result is back."""

    original: Any
    wire: list[Any]
    handles: Sequence[Handle] = ()
    extra: Extra | None = None
    error: BaseException | None = None  # It goes to a worker all the same, to fail in its turn.
    kept: object = None


class Shipment(NamedTuple):
    wires: Sequence[Any]
    any_packed: bool = False
    extras: dict[int, bytes] | None = None
    handles: Sequence[Handle] = ()


def is_plain(item: Any) -> bool:
    kind = type(item)
    return kind in ATOMS or (kind is tuple and ATOMS.issuperset(map(type, item)))


def all_plain(items: Sequence[Any]) -> bool:
    if type(items) is range:
        return True
    kinds = set(map(type, items))
    if kinds == {tuple}:
        kinds = set(map(type, itertools.chain.from_iterable(items)))
    return kinds <= ATOMS


class Packer:
    """Used by one thread at a time."""

    def __init__(self, cache: CodeCache, code: Code, recheck: bool = False) -> None:
        self._cache = cache
        self._code = code
        self._recheck = recheck  # Whether the notebook may have changed between two items.
        self._encoder: Encoder | None = None
        self._extras: dict[frozenset[int], Extra] = {}
        self._previous: object = None  # The next item often holds the same large array.

    def pack(self, original: Any, subject: str = "the item is a value") -> Item:
        encoder = self._encoder = self._encoder or self._cache.transport.item_encoder()
        try:
            packed = encoder.pack(original)
            extra = self._extra(encoder.definitions) if encoder.definitions else None
            handles = list(encoder.handles.values())
            self._previous = snapshots = encoder.snapshots[:]
            return Item(original, [*packed, extra and extra.id], handles, extra, None, snapshots)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            problem = diagnose.unsendable(subject, original, error, diagnose.IN_THE_TASK)
            return Item(original, _FAILED, error=problem)
        finally:
            encoder.forget()

    def _extra(self, needed: dict[int, Any]) -> Extra | None:
        tokens = frozenset(needed.keys() - self._code.captured.definitions.keys())
        if not tokens:
            return None
        extra = self._extras.get(tokens)
        if extra is None or (self._recheck and not extra.captured.is_current()):
            if len(self._extras) >= _MAX_EXTRAS:
                self._extras.clear()
            extra = self._extras[tokens] = self._cache.extra_for(self._code, needed)
        return extra

    def pack_front(self, items: Sequence[Any], whole: bool) -> list[Any]:
        """Pack items: all of them if `whole`, or else as many as a few milliseconds allow."""
        packed = []
        deadline = time.monotonic() + _PACK_SECONDS
        for item in items:
            packed.append(item if type(item) is Item or is_plain(item) else self.pack(item))
            if not whole and time.monotonic() > deadline:
                break
        return packed


def ship(items: Sequence[Any]) -> Shipment:
    """The wire form of items that are each plain or packed."""
    wires = []
    handles: dict[Handle, None] = {}
    extras: dict[int, bytes] = {}
    for item in items:
        if type(item) is not Item:
            wires.append(item)
            continue
        wires.append(item.wire)
        if item.handles:
            handles.update(dict.fromkeys(item.handles))
        if item.extra and item.extra.id not in extras:
            extras[item.extra.id] = item.extra.captured.payload
            handles.update(dict.fromkeys(item.extra.captured.handles))
    return Shipment(wires, True, extras, list(handles))


def weight(value: Any) -> int:
    """Roughly the bytes of a plain value, an `Item` or a packed result."""
    if type(value) is Item:
        value = value.wire
    if type(value) is tuple:
        return sum(map(sys.getsizeof, value))
    if type(value) is not list:
        return sys.getsizeof(value)
    if not value:
        return 0
    sources = [source for _, source in value[1][0]] if value[1] else []
    return len(value[0]) + sum(len(each) if type(each) is bytes else each[2] for each in sources)
