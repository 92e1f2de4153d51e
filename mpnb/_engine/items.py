"""Packs a job's items. Each travels alone, so no batching can change what a task sees."""

import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from mpnb._engine.code import Code, CodeCache, Extra
from mpnb._os.handles import Handle
from mpnb._wire import diagnose
from mpnb._wire.encoder import Encoder
from mpnb._wire.plain import NOT_PLAIN, plain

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


class Packer:
    """Used by one thread at a time."""

    def __init__(self, cache: CodeCache, code: Code, recheck: bool = False) -> None:
        self._cache = cache
        self._code = code
        self._recheck = recheck  # Whether the notebook may have changed between two items.
        self._encoder: Encoder | None = None
        self._extras: dict[frozenset[int], Extra] = {}
        self._previous: object = None  # The next item often holds the same large array.

    def prepare(self, original: Any) -> Any:
        """An item as it is now: a plain value, or an `Item`."""
        value = plain(original)
        return self.pack(original) if value is NOT_PLAIN else value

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

    def pack_front(self, items: Sequence[Any], seconds: float) -> list[Any]:
        """Pack the first item, and as many more as the time allows."""
        packed = []
        deadline = time.monotonic() + seconds
        for item in items:
            packed.append(item if type(item) is Item else self.prepare(item))
            if time.monotonic() > deadline:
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
    if type(value) in (tuple, dict):
        return sum(map(sys.getsizeof, value.values() if type(value) is dict else value))
    if type(value) is not list:
        return sys.getsizeof(value)
    if not value:
        return 0
    sources = [source for _, source in value[1][0]] if value[1] else []
    return len(value[0]) + sum(len(each) if type(each) is bytes else each[2] for each in sources)
