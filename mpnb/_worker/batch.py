"""Runs one batch of items, and delivers their results in order."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from mpnb._os import record
from mpnb._wire import diagnose, failures, parcels
from mpnb._wire.encoder import ATOMS, Encoder
from mpnb._wire.plain import NOT_PLAIN, plain
from mpnb._worker import gpu, output, reporting
from mpnb._worker.parent import Parent

_DELIVER_EVERY = 0.002


class Order(NamedTuple):
    """A batch, as the parent sends it.

    An item is a plain value, or a list: [data, table, number of its definitions in
    `extras`]. So is a result, without the number. An empty list stands for a failure.
    """

    id: int
    first: int
    items: Sequence[Any]
    any_packed: bool
    style: str  # "map": f(item). "star": f(*item). "apply": as "star", or packed (args, kwargs).
    tiny: bool  # Items are expected to take less time than a look at the clock is worth.
    timed: bool  # The parent keeps a deadline for each item.
    stop_on_error: bool
    seed: tuple[int, int] | None  # The pool's seed and the job's number.
    extras: dict[int, bytes] | None


class Batch:
    """The main thread calls `run`. Another thread may call `hurry` at any moment."""

    def __init__(self, link: Parent, order: Order, encoder: Encoder) -> None:
        self.id = order.id
        self._link = link
        self._order = order
        self._encoder = encoder
        self._items: Iterator[Any] = iter(order.items)
        self._stop = order.first + len(order.items)
        self._lock = threading.RLock()
        self._values: list[Any] = []
        self._failures: dict[int, Any] = {}
        self._definitions: list[bytes] = []
        self._any_packed = False
        self._unchecked = set(ATOMS) if order.tiny and not order.timed else set()
        self._delivered = order.first
        self._due = 0.0
        self._over = False

    def run(self, call: Callable[[Any], Any], star: bool) -> None:
        order, position = self._order, self._link.record
        unchecked, values = self._unchecked, self._values
        self._due = time.monotonic() + _DELIVER_EVERY
        # position[0] is record.POSITION. This loop is the whole cost of a tiny item.
        numbered = enumerate(self._items, order.first)
        while True:
            try:
                for position[0], item in numbered:
                    value = call(*item) if star else call(item)
                    if type(value) in unchecked:
                        values.append(value)
                    else:
                        self._add(value)
                return
            except SystemExit:
                self._deliver(final=False)
                raise
            except BaseException as error:
                with self._lock:
                    if self._delivered + len(values) > position[0]:
                        raise  # Not the task's: a signal handler has raised between two items.
                    self.fail(error)

    def _add(self, value: Any) -> None:
        copy = plain(value)
        if copy is not NOT_PLAIN and self._unchecked:
            self._values.append(copy)
            return
        with self._lock:
            if copy is NOT_PLAIN:
                # At once, since the next item may change it.
                packed, payload = parcels.pack_parcel(
                    self._encoder, value, "the task returned a value", diagnose.PLAIN_DATA
                )
                copy = [*packed]
                self._any_packed = True
                if payload:
                    self._definitions.append(payload)
            self._values.append(copy)
            self._deliver_if_due()

    def fail(self, error: BaseException) -> None:
        """The running item has failed."""
        with self._lock:
            failure = failures.pack_failure(self._encoder, error)
            try:
                self._definitions += filter(None, [parcels.definitions_of(self._encoder)])
            except Exception:
                failure = None, *failure[1:]
            self._failures[self._link.record[record.POSITION]] = failure
            self._values.append([])
            if self._order.stop_on_error:
                self._cut()
            self._deliver_if_due()

    def _deliver_if_due(self) -> None:
        more_to_come = self._link.record[record.POSITION] + 1 < self._stop
        if more_to_come and (self._order.timed or time.monotonic() >= self._due):
            gpu.settle(self._link)
            self._deliver(final=False)

    def hurry(self, cut: bool) -> None:
        """Deliver what is done, and each result from now on. With `cut`, start no more items."""
        with self._lock:
            if not self._over:
                self._unchecked.clear()
                if cut:
                    self._cut()
                self._deliver(final=False)

    def _cut(self) -> None:
        # One call into C empties the iterator, so the main thread can't take an item meanwhile.
        self._stop -= len(list(self._items))

    def finish(self) -> None:
        output.flush()
        reporting.flush()
        gpu.settle(self._link)
        with self._lock:
            self._over = True
            self._deliver(final=True)

    def _deliver(self, final: bool) -> None:
        with self._lock:
            values = self._values[:]
            self._delivered += len(values)
            del self._values[: len(values)]
            handles = list(self._encoder.handles.values())
            parts = values, self._any_packed, self._failures, self._definitions
            self._link.send(("results", self.id, self._stop, final, *parts), handles)
            self._encoder.forget()
            self._failures, self._definitions, self._any_packed = {}, [], False
            self._due = time.monotonic() + _DELIVER_EVERY
