"""Turns packed items back into a task's arguments."""

import contextlib
from collections.abc import Callable
from typing import Any

from mpnb._child.batch import Order
from mpnb._notebook import restore, reuse
from mpnb._pickling import diagnose, regions
from mpnb._pickling.glossary import Words
from mpnb._pickling.plain import Boxed

# Going back and forth between torch's code for each tiny item is twice as slow as doing a group.
_AHEAD = 32


class Arguments:
    """Lasts for as long as the worker keeps one function, with what that job's items share."""

    def __init__(self, arrivals: Callable[[regions.Table], list[regions.Arrival]]) -> None:
        self._arrivals = arrivals
        self._order: Any = None
        self._words = Words()
        self._ready: dict[int, Any] = {}
        self._extra: tuple[int, restore.Restored | None] = 0, None
        self._common: reuse.Reused | None = None  # The part of the items that `_extra` holds.

    def begin(self, order: Order) -> None:
        self._order, self._ready = order, {}
        self._words = Words(order.words, lambda word: self._unbox(word, order.first))

    def end(self) -> None:
        self._order, self._ready = None, {}

    def load(self, wire: Boxed | bytearray, index: int) -> Any:
        try:
            if isinstance(wire, Boxed):
                return self._unbox(wire, index)
            if index not in self._ready and self._order.tiny and self._words.is_inert(wire):
                self._load_ahead(index)
            return self._ready[index] if index in self._ready else self._words.unpack(wire)
        except BaseException as error:
            raise diagnose.unloadable("the task's argument", error)  # noqa: B904

    def _load_ahead(self, first: int) -> None:
        """Only where no code of the user's runs, so that no item can be blamed for another."""
        order, words = self._order, self._words
        self._ready = {}
        start = first - order.first
        with contextlib.suppress(Exception):  # The item will fail in its turn.
            for index, wire in enumerate(order.items[start : start + _AHEAD], first):
                if type(wire) is bytearray and words.is_inert(wire):
                    self._ready[index] = words.unpack(wire)

    def _unbox(self, wire: Boxed, index: int) -> Any:
        data, table, extra = wire
        if extra and extra != self._extra[0]:
            assert self._order.extras
            restored = restore.Restored(self._order.extras[extra])
            self._extra = extra, restored
            self._common = reuse.Reused(restored) if restored.root else None
        value = self._words.unpack(data, self._arrivals(table) if table else ())
        if not (extra and self._common):
            return value
        return reuse.join(value, self._common.take(index, self._order.reuse_span)[0])
