"""One call in a worker: its function, and what turns an item into that function's arguments."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mpnb._child import profile
from mpnb._child.parent import Parent
from mpnb._notebook.reuse import Reused
from mpnb._notebook.workspace import LoadedCall
from mpnb._os import record
from mpnb._os.handles import Handle
from mpnb._pickling import common_parts, diagnose, regions, writeback
from mpnb._pickling.encoder import Encoder
from mpnb._pickling.plain import dataclasses_from
from mpnb._protocol import Notice, PackedItem, RunBatch


class Common:
    """The large parts that a run of items have in common. One copy serves while it is unchanged."""

    def __init__(self, wire: PackedItem, handles: Sequence[Handle]) -> None:
        self.arrivals: list[regions.Arrival] = []
        self.copy = Reused(self._load, "an argument that all items hold")
        self._wire = wire
        self._handles = handles  # Each new copy is mapped from them.

    def _load(self) -> Any:
        parts, self.arrivals = _unpack(self._wire)
        return parts


class MayHaveWritten(NamedTuple):
    """The value of a task that was given tensors."""

    value: Any
    arrivals: list[regions.Arrival]
    common: Common | None

    def changes(
        self, encoder: Encoder
    ) -> tuple[writeback.Changes | None, writeback.Changes | None] | None:
        own = writeback.changes(self.arrivals, encoder) if self.arrivals else None
        common = writeback.changes(self.common.arrivals, encoder) if self.common else None
        if self.common and common:
            self.common.copy.discard()
        return (own, common) if own or common else None


class Call:
    def __init__(self, link: Parent, loaded: LoadedCall, handles: Sequence[Handle]) -> None:
        self.is_checked = False  # Whether any item has been followed by a `check`.
        self._link = link
        self._loaded = loaded
        self._handles = list(handles)
        self._common: tuple[int, Common] | None = None
        profile.renew_streams()

    def with_dataclasses(self, batch: RunBatch, handles: Sequence[Handle]) -> RunBatch:
        if batch.dataclass_type is None:
            return batch
        kind, _, _ = self._load(batch.dataclass_type, batch, handles)
        return batch._replace(items=dataclasses_from(kind, batch.items))

    def runner(self, batch: RunBatch, handles: Sequence[Handle]) -> tuple[Callable[..., Any], bool]:
        """What to call on each item, and whether to spread the item over its arguments."""
        if batch.any_packed or batch.seeds or self._loaded.needs_each_item:
            return lambda item: self._run(item, batch, handles), False
        return self._loaded.function, batch.style != "map"

    def _run(self, item: Any, batch: RunBatch, handles: Sequence[Handle]) -> Any:
        loaded, keywords, common = self._loaded, {}, None
        arrivals: list[regions.Arrival] = []
        if type(item) is PackedItem:
            item, arrivals, common = self._load(item, batch, handles)
            if batch.style == "apply":
                item, keywords = item
        seed = None
        if batch.seeds:
            seed = profile.seed_everything(
                batch.seeds[self._link.record[record.POSITION] - batch.first]
            )
        function = loaded.before_item(seed) if loaded.needs_each_item else loaded.function
        try:
            value = function(item) if batch.style == "map" else function(*item, **keywords)
        except BaseException:
            if common:
                common.copy.discard()  # A failed try's writes are dropped.
            raise
        if (arrivals or common) and batch.write_back:
            return MayHaveWritten(value, arrivals, common)
        return value

    def _load(
        self, wire: PackedItem, batch: RunBatch, handles: Sequence[Handle]
    ) -> tuple[Any, list[regions.Arrival], Common | None]:
        try:
            self._define(wire.extra, batch, handles)
            item, arrivals = _unpack(wire)
            if wire.common is None:
                return item, arrivals, None
            if self._common is None or self._common[0] != wire.common:
                self._define(batch.commons[wire.common].extra, batch, handles)
                self._common = wire.common, Common(batch.commons[wire.common], handles)
            common = self._common[1]
            return common_parts.join(item, common.copy.take()), arrivals, common
        except BaseException as error:
            raise diagnose.unloadable("the task's argument", error)  # noqa: B904

    def _define(self, extra: int | None, batch: RunBatch, handles: Sequence[Handle]) -> None:
        if extra is not None:
            self._loaded.use_extra(extra, batch.extras[extra])

    def check(self) -> None:
        """Look for what the items so far have changed, so that the next ones get it put back."""
        self.is_checked = True
        for notice in *self._loaded.check(), self._common and self._common[1].copy.check():
            if notice:
                self._link.send(Notice(notice))

    def end(self) -> None:
        for notice in self._loaded.end():
            self._link.send(Notice(notice))
        if self._loaded.is_setup:
            profile.keep_streams()


def _unpack(wire: PackedItem) -> tuple[Any, list[regions.Arrival]]:
    data, table = wire.packed
    arrivals = regions.arrivals(table) if table else []
    return pickle.loads(data, buffers=arrivals), arrivals
