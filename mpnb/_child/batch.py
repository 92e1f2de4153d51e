"""Runs one batch of items, and delivers their outcomes in order."""

import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from mpnb._child import gpu, outcomes, output, reporting
from mpnb._child.call import Call, MayHaveWritten
from mpnb._child.parent import Parent
from mpnb._os import record
from mpnb._os.handles import Handle
from mpnb._pickling.encoder import Encoder
from mpnb._pickling.plain import NOT_PLAIN, SCALARS, plain
from mpnb._protocol import Results, RunBatch

_DELIVER_EVERY = 0.002


class BatchRun:
    """The main thread calls `run`. Another thread may call `preempt` at any moment."""

    def __init__(self, link: Parent, batch: RunBatch, encoder: Encoder) -> None:
        self.batch = batch
        self._link = link
        self._encoder = encoder
        self._stop = batch.first + len(batch.items)
        self._lock = threading.RLock()
        self._outcomes: list[Any] = []
        self._failed: list[int] = []
        self._any_packed = False
        # Results that need no look at the clock. While it is empty, every result gets one.
        self._unchecked = set(SCALARS) if batch.is_tiny and not batch.is_timed else set()
        self._delivered = batch.first
        self._due = 0.0
        self._is_over = False
        self._locals_left = batch.failures_with_locals
        self._take_chunk(batch.first)

    def _take_chunk(self, first: int) -> None:
        chunk, start = self.batch.items, first - self.batch.first
        if self.batch.chunksize:
            chunk = chunk[start : start + self.batch.chunksize]
        self._items: Iterator[Any] = iter(chunk)
        self._chunk_stop = first + len(chunk)

    def run(self, call: Call, handles: Sequence[Handle]) -> None:
        self._due = time.monotonic() + _DELIVER_EVERY
        while True:
            # What an item changes is looked for after the first, and then after each chunk. With
            # a seed no result may depend on the batching, so it is looked for after each item.
            one_at_a_time = not call.is_checked or self.batch.seeds
            items = itertools.islice(self._items, 1) if one_at_a_time else self._items
            self._run_items(*call.runner(self.batch, handles), items)
            call.check()
            if not self._has_more():
                break
        self._finish()

    def refuse(self, error: BaseException) -> None:
        """Fail every item, since the function could not be loaded."""

        def fail(item: Any) -> None:
            raise error.with_traceback(None)

        self._run_items(fail, False, self._items)
        while self._has_more():
            self._run_items(fail, False, self._items)
        self._finish()

    def _has_more(self) -> bool:
        """Between two chunks, deliver the one and take the next."""
        following = self._link.record[record.POSITION] + 1
        if following == self._chunk_stop < self._stop:
            self._flush_output()
            with self._lock:
                self._deliver(final=False)
                if following < self._stop:
                    self._take_chunk(following)
        return following < self._stop

    def _run_items(self, function: Callable[..., Any], spread: bool, items: Iterable[Any]) -> None:
        position, unchecked, results = self._link.record, self._unchecked, self._outcomes
        index = position[record.POSITION]
        while True:
            try:
                for item in items:  # This loop is the whole cost of a tiny item.
                    position[0] = index = index + 1  # record.POSITION; quicker than `enumerate`.
                    value = function(*item) if spread else function(item)
                    if type(value) in unchecked:
                        results.append(value)
                    elif (wire := plain(value)) is not NOT_PLAIN and unchecked:
                        results.append(wire)
                    else:
                        self._add(value, wire)
                return
            except SystemExit:
                self._deliver(final=False)
                raise
            except BaseException as error:
                with self._lock:
                    if self._delivered + len(results) > index:
                        raise  # Not the task's: a signal handler has raised between two items.
                    self._fail(index, error)

    def _add(self, value: Any, wire: Any) -> None:
        """A value is pickled at once, since the next item may change it."""
        with self._lock:
            changes = None
            if type(value) is MayHaveWritten:
                changes, value = value.changes(self._encoder), value.value
                wire = NOT_PLAIN if changes else plain(value)
            if wire is NOT_PLAIN:
                wire = outcomes.returned(self._encoder, value, "the task returned a value")
                wire = wire._replace(changes=changes) if changes else wire
                self._any_packed = True
            self._outcomes.append(wire)
            self._deliver_if_due()

    def _fail(self, index: int, error: BaseException) -> None:
        self._locals_left -= 1
        self._outcomes.append(outcomes.raised(self._encoder, error, self._locals_left >= 0))
        self._failed.append(index)
        self._any_packed = True
        if self.batch.stop_on_error:
            self.cut()
        self._deliver_if_due()

    def _deliver_if_due(self) -> None:
        is_due = self.batch.is_timed or time.monotonic() >= self._due
        if is_due and self._link.record[record.POSITION] + 1 < self._chunk_stop:
            gpu.settle(self._link)
            self._deliver(final=False)

    def preempt(self, cut: bool) -> None:
        """Deliver what is done, and each result from now on.

        Start no more chunks, and with `cut` no more items.
        """
        with self._lock:
            if not self._is_over:
                self._unchecked.clear()
                self._stop = self._chunk_stop
                if cut:
                    self.cut()
                self._deliver(final=False)

    def cut(self) -> None:
        # One call into C empties the iterator, so the main thread can't take an item meanwhile.
        self._stop = self._chunk_stop = self._chunk_stop - len(list(self._items))

    def _flush_output(self) -> None:
        output.flush()
        reporting.flush(finished=True)
        gpu.settle(self._link)

    def _finish(self) -> None:
        self._flush_output()
        with self._lock:
            self._is_over = True
            self._deliver(final=True)

    def _deliver(self, final: bool) -> None:
        with self._lock:
            done = self._outcomes
            if not final:  # The main thread may be adding to it.
                done = done[:]
                del self._outcomes[: len(done)]
                reporting.flush()
            self._delivered += len(done)
            results = Results(
                self.batch.id, done, self._any_packed, self._failed, self._stop, final
            )
            self._link.send(results, list(self._encoder.handles.values()))
            self._encoder.forget()
            self._failed, self._any_packed = [], False
            self._due = time.monotonic() + _DELIVER_EVERY
