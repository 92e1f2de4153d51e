"""Packs a job's items, in a thread of the caller's.

Each travels alone, so that batching does not change what a task sees.
"""

import itertools
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from mpnb._notebook.code import Code, CodeCache, Extra
from mpnb._notebook.detection.generators import is_generator
from mpnb._notebook.detection.immutables import is_immutable
from mpnb._notebook.reuse import LARGE_PICKLE
from mpnb._os.handles import Handle
from mpnb._pickling import common_parts, diagnose
from mpnb._pickling.encoder import ATOMS, Encoder, Travel
from mpnb._pickling.plain import NOT_PLAIN, are_scalars, plain
from mpnb._pickling.regions import Originals
from mpnb._protocol import PackedItem, Returned
from mpnb._runtime.arguments import abridge
from mpnb._runtime.transport import Transport

_REPRS = 1000  # Of so many items, the ledger gets objects' reprs and not just their types.
_common_ids = itertools.count(1)


class Item(NamedTuple):
    """An item that needed pickling, with all that must live until its outcome is back."""

    wire: PackedItem
    label: Any  # An abridged copy, for errors and the ledger.
    handles: Sequence[Handle] = ()
    extra: Extra | None = None
    originals: Originals | None = None  # Where the task's writes go.
    snapshots: object = None  # While these live, a later item that holds the same data uses them.
    common: "Item | None" = None
    error: BaseException | None = None  # It goes to a worker all the same, to fail in its turn.


class _Common(NamedTuple):
    """The parts that a run of items have in common, by their place."""

    id: int
    parts: dict[int, Any]
    item: Item | None  # None if they are too small to be worth sending apart.
    mutable: dict[int, Any]

    def is_in(self, parts: list[Any]) -> bool:
        return all(place < len(parts) and parts[place] is own for place, own in self.parts.items())


class Packer:
    """Used by one thread at a time. `steady` says that nothing changes between two items."""

    def __init__(self, cache: CodeCache, transport: Transport, code: Code, steady: bool) -> None:
        self._cache = cache
        self._transport = transport
        self.code = code
        self._steady = steady
        self._encoder: Encoder | None = None
        self._common: _Common | None = None
        self._last_parts: list[Any] = []
        self._last_item: Item | None = None  # The next one often holds the same large array.
        self._count = 0

    def prepare(self, original: Any) -> Any:
        """An item as it is now: a plain value, or an `Item`."""
        if (value := plain(original)) is not NOT_PLAIN:
            return value
        parts = common_parts.parts_of(original) if self._steady else []
        if not (self._common and self._common.is_in(parts)):
            self._look_for_common(parts)
        common = self._common
        rest = self._pack_rest(original, common) if common and common.is_in(parts) else None
        return rest or self.pack(original)

    def pack(
        self, value: Any, subject: str = "the item is a value", label: Any = NOT_PLAIN
    ) -> Item:
        """`label` is what the user gave, if that is not `value`."""
        encoder = self._encoder = self._encoder or self._transport.item_encoder(self._steady)
        label, self._count = value if label is NOT_PLAIN else label, self._count + 1
        try:
            packed = encoder.pack(value)
            originals, extra = encoder.take_originals(), None
            if encoder.definitions:
                needed = dict(encoder.definitions)
                extra = self._cache.extra_for(self.code, needed)
            handles, snapshots = list(encoder.handles.values()), encoder.snapshots[:]
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            problem = diagnose.unsendable(subject, value, error, diagnose.IN_THE_TASK)
            return Item(PackedItem((b"", None)), abridge(label, False), error=problem)
        finally:
            encoder.forget()
        is_small = not (handles or packed[1]) and len(packed[0]) < LARGE_PICKLE
        label = abridge(label, is_small, with_reprs=self._count <= _REPRS)
        wire = PackedItem(packed, extra.id if extra else None)
        self._last_item = item = Item(wire, label, handles, extra, originals, snapshots)
        return item

    def let_go(self) -> None:
        """The job is idle, and must not keep its last item's memory. Any thread may say so."""
        self._last_item = None

    def _look_for_common(self, parts: list[Any]) -> None:
        """A generator counts however small it is, so that the same draws for all are noticed."""
        earlier, self._last_parts = self._last_parts, parts
        repeated = {
            place: part
            for place, (part, before) in enumerate(zip(parts, earlier, strict=False))
            if part is before and (type(part) not in ATOMS or sys.getsizeof(part) > 256)
        }
        is_large = self._last_item and len(self._last_item.wire.packed[0]) >= LARGE_PICKLE
        has_generator = any(map(is_generator, repeated.values()))
        if repeated and (is_large or has_generator):
            item = self.pack(repeated)
            pays = not item.error and (has_generator or len(item.wire.packed[0]) >= LARGE_PICKLE)
            mutable = _mutable_objects(repeated) if pays else {}
            self._common = _Common(next(_common_ids), repeated, item if pays else None, mutable)

    def _pack_rest(self, original: Any, common: _Common) -> Item | None:
        """None if the rest is tied to the common parts, and so must be pickled with them."""
        if common.item is None:
            return None
        rest = common_parts.without(original, common.parts)
        label = common_parts.join(common_parts.without(original, common.parts), common.item.label)
        item = self.pack(rest, label=label)
        own = () if item.error or are_scalars(rest[1]) else _mutable_objects(rest)
        if item.error or not common.mutable.keys().isdisjoint(own):
            return None
        return item._replace(wire=item.wire._replace(common=common.id), common=common.item)


def _mutable_objects(value: Any) -> dict[int, Any]:
    """By their ids, which no others can take while this holds them."""
    reached = Encoder(Travel.RETURNED).visit(value)
    return {
        id(part): part for part in reached if type(part) is not tuple and not is_immutable(part)
    }


class Shipment(NamedTuple):
    """The fields of a `RunBatch` that come from its items, and the handles that go with it."""

    wires: Sequence[Any]
    any_packed: bool
    extras: dict[int, bytes]
    commons: dict[int, PackedItem]
    handles: list[Handle]


def ship(items: Sequence[Any], any_packed: bool, dataclass_type: Item | None) -> Shipment:
    """The wire form of items that are each plain or packed."""
    packed = [item for item in items if type(item) is Item] if any_packed else []
    if not (packed or dataclass_type):
        return Shipment(items, False, {}, {}, [])
    wires = [item.wire if type(item) is Item else item for item in items] if packed else items
    commons = {item.wire.common: item.common for item in packed if item.wire.common and item.common}
    packed += [dataclass_type] if dataclass_type else commons.values()
    extras = {item.extra.id: item.extra for item in packed if item.extra}
    holders: list[Item | Extra] = [*packed, *extras.values()]
    return Shipment(
        wires,
        wires is not items,
        {number: extra.payload for number, extra in extras.items()},
        {number: common.wire for number, common in commons.items()},
        list(dict.fromkeys(handle for each in holders for handle in each.handles)),
    )


def weight(value: Any) -> int:
    """Roughly the bytes of a plain value, an `Item` or an outcome."""
    if type(value) in (tuple, list, dict):
        return sum(map(sys.getsizeof, value.values() if type(value) is dict else value))
    if type(value) not in (Item, Returned):
        return sys.getsizeof(value)
    data, table = value.wire.packed if type(value) is Item else value.packed
    sources = [entry.source for entry in table[0]] if table else []
    return len(data) + sum(len(each) if type(each) is bytes else each[2] for each in sources)
