"""Runs one batch of items, and delivers their results in order."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from mpnb._child import gpu, output, reporting
from mpnb._child.parent import Parent
from mpnb._notebook import parcels
from mpnb._os import record
from mpnb._pickling import diagnose, failures
from mpnb._pickling.encoder import Encoder, Travel
from mpnb._pickling.glossary import LEARN_AFTER, MAX_SAMPLE_BYTES, Glossary, learn
from mpnb._pickling.plain import NOT_PLAIN, SCALARS, Boxed, plain

_DELIVER_EVERY = 0.002
_RETURNED = "the task returned a value"


class Order(NamedTuple):
    """A batch, as the parent sends it. `mpnb._pickling.plain` gives the forms of its items."""

    id: int
    first: int
    items: Sequence[Any]
    any_packed: bool
    extras: dict[int, bytes] | None
    words: Sequence[Any]  # The items' glossary.
    style: str  # "map": f(item). "star": f(*item). "apply": as "star", or packed (args, kwargs).
    tiny: bool  # Items are expected to take less time than a look at the clock is worth.
    timed: bool  # The parent keeps a deadline for each item.
    stop_on_error: bool
    seed: tuple[int, int] | None  # The pool's seed and the job's number.
    chunksize: int | None  # Each chunk is delivered before the next begins.
    reuse_span: int  # See `mpnb._notebook.reuse`.


class Batch:
    """The main thread calls `run`. Another thread may call `hurry` at any moment."""

    def __init__(self, link: Parent, order: Order, encoder: Encoder) -> None:
        self.id = order.id
        self._link = link
        self._order = order
        self._encoder = encoder
        self._stop = order.first + len(order.items)
        self._lock = threading.RLock()
        self._values: list[Any] = []
        self._failures: dict[int, Any] = {}
        self._definitions: list[bytes] = []
        self._any_packed = False
        self._packed_count = 0
        self._glossary: Glossary | None = None
        self._words: list[str | bytes] = []
        # Results that need no look at the clock. While it is empty, every result gets one.
        self._unchecked = set(SCALARS) if order.tiny and not order.timed else set()
        self._delivered = order.first
        self._due = 0.0
        self._over = False
        self._take_chunk(order.first)

    def _take_chunk(self, first: int) -> None:
        order = self._order
        chunk = order.items
        if order.chunksize:
            chunk = chunk[first - order.first : first - order.first + order.chunksize]
        self._items: Iterator[Any] = iter(chunk)
        self._chunk_stop = first + len(chunk)

    def run(self, call: Callable[[Any], Any], star: bool) -> None:
        self._due = time.monotonic() + _DELIVER_EVERY
        self._run_chunk(call, star, self._order.first)
        while (first := self._chunk_stop) < self._stop:
            self._flush_output()
            with self._lock:
                self._deliver(final=False)
                if first >= self._stop:
                    return
                self._take_chunk(first)
            self._run_chunk(call, star, first)

    def _run_chunk(self, call: Callable[[Any], Any], star: bool, first: int) -> None:
        position, unchecked, values = self._link.record, self._unchecked, self._values
        index = first - 1
        while True:
            try:
                for item in self._items:  # This loop is the whole cost of a tiny item.
                    position[0] = index = index + 1  # record.POSITION; quicker than `enumerate`.
                    value = call(*item) if star else call(item)
                    if type(value) in unchecked:
                        values.append(value)
                    elif (wire := plain(value)) is not NOT_PLAIN and unchecked:
                        values.append(wire)
                    else:
                        self._add(value, wire)
                return
            except SystemExit:
                self._deliver(final=False)
                raise
            except BaseException as error:
                with self._lock:
                    if self._delivered + len(values) > index:
                        raise  # Not the task's: a signal handler has raised between two items.
                    self.fail(error)

    def _add(self, value: Any, wire: Any) -> None:
        with self._lock:
            if wire is NOT_PLAIN:
                # At once, since the next item may change it.
                (wire, table), payload = parcels.pack_parcel(
                    self._encoder, value, _RETURNED, diagnose.PLAIN_DATA, self._glossary
                )
                self._any_packed = True
                self._packed_count += 1
                if payload:
                    self._definitions.append(payload)
                elif self._packed_count == LEARN_AFTER and len(wire) < MAX_SAMPLE_BYTES:
                    self._learn(value)
                if table or type(wire) is bytes:
                    wire = Boxed(wire, table)
            self._values.append(wire)
            self._deliver_if_due()

    def _learn(self, sample: object) -> None:
        encoder = Encoder(Travel.RETURNED)
        glossary = learn(encoder, sample)
        self._words = [w if type(w) is str else encoder.pack(w)[0] for w in glossary.words]
        self._glossary = glossary

    def fail(self, error: BaseException) -> None:
        """The running item has failed."""
        with self._lock:
            failure = failures.pack_failure(self._encoder, error)
            try:
                self._definitions += filter(None, [parcels.definitions_of(self._encoder)])
            except Exception:
                failure = None, *failure[1:]
            self._failures[self._link.record[record.POSITION]] = failure
            self._values.append(None)
            if self._order.stop_on_error:
                self._cut()
            self._deliver_if_due()

    def _deliver_if_due(self) -> None:
        is_due = self._order.timed or time.monotonic() >= self._due
        if is_due and self._link.record[record.POSITION] + 1 < self._chunk_stop:
            gpu.settle(self._link)
            self._deliver(final=False)

    def hurry(self, cut: bool) -> None:
        """Deliver what is done, and each result from now on.

        Start no more chunks, and with `cut` no more items.
        """
        with self._lock:
            if not self._over:
                self._unchecked.clear()
                self._stop = self._chunk_stop
                if cut:
                    self._cut()
                self._deliver(final=False)

    def _cut(self) -> None:
        # One call into C empties the iterator, so the main thread can't take an item meanwhile.
        self._stop = self._chunk_stop = self._chunk_stop - len(list(self._items))

    def _flush_output(self) -> None:
        output.flush()
        reporting.flush()
        gpu.settle(self._link)

    def finish(self) -> None:
        self._flush_output()
        with self._lock:
            self._over = True
            self._deliver(final=True)

    def _deliver(self, final: bool) -> None:
        with self._lock:
            values = self._values
            if not final:  # The main thread may be adding to it.
                values = values[:]
                del self._values[: len(values)]
            self._delivered += len(values)
            handles = list(self._encoder.handles.values())
            parts = values, self._any_packed, self._failures, self._definitions, self._words
            self._link.send(("results", self.id, self._stop, final, *parts), handles)
            self._encoder.forget()
            self._failures, self._definitions, self._any_packed = {}, [], False
            self._due = time.monotonic() + _DELIVER_EVERY
