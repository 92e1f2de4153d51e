"""Packs a job's items. Each travels alone, so that batching does not change what a task sees."""

import sys
import time
from collections.abc import Sequence, Sized
from typing import Any, NamedTuple

from mpnb._notebook import reuse
from mpnb._notebook.code import Code, CodeCache, Extra
from mpnb._os.handles import Handle
from mpnb._pickling import diagnose
from mpnb._pickling.definitions import is_definition
from mpnb._pickling.encoder import ATOMS, Encoder, Travel
from mpnb._pickling.glossary import LEARN_AFTER, MAX_SAMPLE_BYTES, Glossary, learn
from mpnb._pickling.plain import NOT_PLAIN, Boxed, are_scalars, plain
from mpnb._pickling.regions import Table
from mpnb.errors import SerializationError

_MAX_EXTRAS = 64
_FAILED = Boxed(b"")
_new = tuple.__new__  # A third of the cost of calling a NamedTuple.


class Item(NamedTuple):
    """An item that needed pickling, with all that must live until its result is back."""

    original: Any
    wire: Boxed | bytearray
    handles: Sequence[Handle] = ()
    extra: Extra | None = None
    error: BaseException | None = None  # It goes to a worker all the same, to fail in its turn.
    kept: object = None

    @property
    def pickle_bytes(self) -> int:
        return len(self.wire.data if isinstance(self.wire, Boxed) else self.wire)


class Shipment(NamedTuple):
    wires: Sized
    any_packed: bool = False
    extras: dict[int, bytes] | None = None
    words: Sequence[Any] = ()
    handles: Sequence[Handle] = ()


class _Common(NamedTuple):
    """Parts that a run of items have in common, by their place. No extra if they are small."""

    parts: dict[int, Any]
    extra: Extra | None

    def is_in(self, parts: list[Any]) -> bool:
        return all(place < len(parts) and parts[place] is own for place, own in self.parts.items())


class Packer:
    """Used by one thread at a time."""

    def __init__(self, cache: CodeCache, code: Code, recheck: bool = False) -> None:
        self._cache = cache
        self._code = code
        self._recheck = recheck  # Whether the notebook may have changed between two items.
        self._encoder: Encoder | None = None
        self._extras: dict[frozenset[int], Extra] = {}
        self._common: _Common | None = None
        self._last_parts: list[Any] = []  # Of the last large item.
        self._previous: object = None  # The next item often holds the same large array.
        self._packed_count = 0
        self._glossary: Glossary | None = None
        self._words: list[str | Boxed] = []
        self._words_extra: Extra | None = None

    def prepare(self, original: Any) -> Any:
        """An item as it is now: a plain value, or an `Item`."""
        value = plain(original)
        return self.pack(original) if value is NOT_PLAIN else value

    def pack(self, original: Any, subject: str = "the item is a value") -> Item:
        encoder = self._encoder = self._encoder or self._cache.transport.item_encoder()
        try:
            data, table = encoder.pack(original, self._glossary)
            if len(data) >= reuse.LARGE_PICKLE:
                self._glossary = None  # Looking for a common part saves more.
            if self._glossary and not (table or encoder.definitions):
                handles = [*encoder.handles.values()] if encoder.handles else ()
                if handles:
                    encoder.forget()
                return _new(Item, (original, data, handles, None, None, None))
            item = self._boxed(original, data, table)
        except BaseException as error:
            encoder.forget()
            if isinstance(error, KeyboardInterrupt):
                raise
            problem = diagnose.unsendable(subject, original, error, diagnose.IN_THE_TASK)
            return Item(original, _FAILED, error=problem)
        self._packed_count += 1
        if self._packed_count == LEARN_AFTER and len(data) < MAX_SAMPLE_BYTES:
            self._learn(original)
        return item

    def _boxed(self, original: Any, data: bytes, table: Table | None) -> Item:
        encoder = self._encoder
        assert encoder
        extra = self._extra(encoder.definitions) if encoder.definitions else None
        handles = list(encoder.handles.values())
        self._previous = snapshots = encoder.snapshots[:]
        encoder.forget()
        wire = Boxed(data, table, extra.id if extra else None)
        return Item(original, wire, handles, extra, None, snapshots)

    def _learn(self, sample: Any) -> None:
        if self._recheck or self._common:
            return
        encoder = self._cache.transport.item_encoder()
        glossary = learn(encoder, sample)
        encoder.forget()
        encoder.pack(glossary.words)
        extra = self._words_extra = self._extra(dict(encoder.definitions))

        def box(word: Any) -> Boxed:
            number = extra.id if extra and is_definition(word) else None
            return Boxed(encoder.pack(word)[0], None, number)

        self._words = [word if type(word) is str else box(word) for word in glossary.words]
        self._glossary = glossary

    def _extra(self, needed: dict[int, Any]) -> Extra | None:
        if self._words_extra:  # The pickle may use these without a trace.
            needed = self._words_extra.captured.definitions | needed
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
            if type(item) is not Item:
                item = self.pack(item) if self._glossary else self._prepare_one_of_many(item)
            packed.append(item)
            if time.monotonic() > deadline:
                break
        return packed

    def _prepare_one_of_many(self, original: Any) -> Any:
        """Like `prepare`, for items that can't change meanwhile: a large common part goes once."""
        parts, common = reuse.parts_of(original), self._common
        if parts and common and common.is_in(parts):
            return (common.extra and self._pack_rest(original, common)) or self.prepare(original)
        item = self.prepare(original)
        if parts and type(item) is Item and item.pickle_bytes >= reuse.LARGE_PICKLE:
            pairs = enumerate(zip(parts, self._last_parts, strict=False))
            repeated = {
                place: part
                for place, (part, earlier) in pairs
                if part is earlier and (type(part) not in ATOMS or sys.getsizeof(part) > 256)
            }
            self._last_parts = parts
            if repeated:
                self._common = _Common(repeated, self._send_ahead(repeated, item))
        return item

    def _send_ahead(self, repeated: dict[int, Any], example: Item) -> Extra | None:
        assert self._encoder
        classes = tuple(example.extra.captured.definitions.values()) if example.extra else ()
        try:
            extra = self._cache.extra_holding((repeated, classes))
        except SerializationError:
            return None
        root = extra.captured.root
        # Sending has shared their tensors. Where it can't, writes to them must be watched for.
        copies_tensors = self._encoder.travel is not Travel.SENT and b"torch" in root.packed[0]
        return None if copies_tensors or len(root.packed[0]) < reuse.LARGE_PICKLE else extra

    def _pack_rest(self, original: Any, common: _Common) -> Item | None:
        """None if the rest is tied to the common part, or needs a definition that it lacks."""
        assert common.extra
        captured = common.extra.captured
        shape, rest = reuse.split(original, list(common.parts))
        if not are_scalars(rest):
            try:
                own = Encoder(Travel.RETURNED).visit(rest)
            except Exception:
                return None
            if any(map(captured.root.mutable_parts().__contains__, map(id, own))):
                return None
        item = self.pack((shape, rest))
        if item.error or (
            item.extra and item.extra.captured.definitions.keys() - captured.definitions.keys()
        ):
            return None
        assert isinstance(item.wire, Boxed)
        wire = item.wire._replace(extra=common.extra.id)
        return item._replace(original=original, wire=wire, extra=common.extra)

    def ship(self, items: Sequence[Any]) -> Shipment:
        """The wire form of items that are each plain or packed."""
        words = self._words  # First, since imap's thread may be learning them.
        wires = [item.wire if type(item) is Item else item for item in items]
        laden = [item for item in items if type(item) is Item and (item.handles or item.extra)]
        extras = dict.fromkeys(filter(None, [self._words_extra, *(item.extra for item in laden)]))
        handles = [handle for item in laden for handle in item.handles]
        handles += [handle for extra in extras for handle in extra.captured.handles]
        payloads = {extra.id: extra.captured.payload for extra in extras}
        return Shipment(wires, True, payloads, words, list(dict.fromkeys(handles)))


def weight(value: Any) -> int:
    """Roughly the bytes of an `Item`, or of a value in any of its forms on the wire."""
    if type(value) is Item:
        value = value.wire
    if type(value) in (tuple, list, dict):
        return sum(map(sys.getsizeof, value.values() if type(value) is dict else value))
    if type(value) is not Boxed:
        return sys.getsizeof(value)
    sources = [source for _, source in value.table[0]] if value.table else []
    return len(value.data) + sum(len(each) if type(each) is bytes else each[2] for each in sources)
