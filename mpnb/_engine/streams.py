"""`imap` and `imap_unordered`: items from an iterator, results to one, in bounded memory."""

import itertools
import multiprocessing
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from mpnb._engine import items
from mpnb._engine.backlog import GONE, Backlog
from mpnb._engine.calls import Call, Options
from mpnb._engine.code import Code
from mpnb._wire.encoder import ATOMS

if TYPE_CHECKING:
    from mpnb._engine.engine import Engine

T = TypeVar("T")

# How far the input is read ahead of the results that have been taken.
_AHEAD_SECONDS = 0.1
_AHEAD_ITEMS_PER_WORKER = 64
_MAX_AHEAD_ITEMS = 1 << 16
_MAX_AHEAD_BYTES = 256 << 20


class _Raise:
    def __init__(self, error: BaseException) -> None:
        self.error = error


class StreamCall(Call):
    def __init__(
        self, engine: "Engine", code: Code, kind: str, options: Options, source: Iterable[Any]
    ) -> None:
        super().__init__(engine, code, kind, options, background=False)
        self.tally.total = len(source) if isinstance(source, Sized) else None
        self._ordered = kind == "imap"
        self._source = iter(source)
        self._backlog = Backlog()
        self._exhausted = False
        self._length: int | None = None
        self._source_error: BaseException | None = None
        self._announced = False  # The driver has been told of new items, and has yet to look.
        self._early: dict[int, list[Any]] = {}  # Results that wait for earlier ones, by index.
        self._published = 0
        self._item_bytes: float | None = None
        self.changed = threading.Condition(threading.Lock())
        self.output: deque[list[Any]] = deque()
        self.taken = 0
        self.over = False
        self.unbounded = False  # `join` is waiting, so the reader can't be waited for.
        self.discard = False
        self.feeder = threading.Thread(target=self._feed, name="mpnb-imap", daemon=True)

    # The feeder's thread, since the source may block.

    def _feed(self) -> None:
        try:
            self.route.run(self._read_source)
        except BaseException as error:
            self._source_error = error
        self._source = iter(())
        self._exhausted = True
        self.engine.driver.call(self.engine.feed, self)

    def _read_source(self) -> None:
        append, count = self._backlog.entries.append, 0
        while room := self._wait_for_room(count):
            goal = count + room
            for item in itertools.islice(self._source, room):
                # Packed at once, since a generator may go on to change what it has yielded.
                append(
                    item if type(item) in ATOMS or items.is_plain(item) else self.packer.pack(item)
                )
                count += 1
                if not self._announced:
                    if self.stopped:
                        return
                    self._announced = True
                    self.engine.driver.call(self.engine.feed, self)
            if count < goal:
                return

    def _wait_for_room(self, count: int) -> int:
        with self.changed:
            while not self.stopped:
                window = self._window()
                room = window - count + (self._published if self.unbounded else self.taken)
                if room >= max(1, window // 4):
                    return room
                self.changed.wait()
        return 0

    def _window(self) -> int:
        workers = self.engine.scheduler.size
        least = 2 * workers * (self.chunksize or 1)
        if self._item_bytes is None:
            return least
        by_time = _AHEAD_SECONDS / max(self.item_seconds or 1.0, 1e-9)
        wanted = workers * max(by_time, _AHEAD_ITEMS_PER_WORKER)
        return max(least, int(min(wanted, _MAX_AHEAD_ITEMS, _MAX_AHEAD_BYTES / self._item_bytes)))

    # The driver's thread.

    def available(self) -> int:
        self._announced = False
        exhausted, total = self._exhausted, len(self._backlog)
        if not exhausted or self._source_error:  # As in multiprocessing, an error ends the chunk.
            total -= total % (self.chunksize or 1)
        if exhausted:
            self.tally.total = self._length = total
        return total

    def is_open(self) -> bool:
        return not self.stopped and self.fed != self._length

    def items(self, first: int, stop: int) -> Sequence[Any]:
        return [None if item is GONE else item for item in self._backlog.get(first, stop)]

    def accept(self, first: int, values: list[Any], nbytes: int) -> None:
        sent = items.weight(self._backlog.get(first, first + 1)[0])
        self._item_bytes = max(1.0, sent + nbytes / len(values), (self._item_bytes or 0) * 0.9)
        self._backlog.clear(first, first + len(values))
        self._early[first if self._ordered else self._published] = values
        with self.changed:
            while (run := self._early.pop(self._published, None)) is not None:
                self._published += len(run)
                if not (self.discard or self.over):
                    self.output.append(run)
            if self.stopped and not self._ordered:
                self._early.clear()
            self.changed.notify_all()

    def reject(self, index: int, error: BaseException) -> None:
        self.accept(index, [error if self.options.return_exceptions else _Raise(error)], 0)

    def abort(self, error: BaseException) -> None:
        self._end(error)

    def release(self) -> None:
        self._end(self._source_error)
        self._backlog.entries.clear()

    def _end(self, error: BaseException | None) -> None:
        with self.changed:
            if not self.over:
                self.route.finish()
                self.output += [[_Raise(error)]] if error else []
                self.over = True
            self.changed.notify_all()

    def stop_waiting_for_reader(self) -> None:
        with self.changed:
            self.unbounded = True
            self.changed.notify_all()


class IMapIterator(Iterator[T], Generic[T]):
    """The results of `imap` or `imap_unordered`. A failed item raises in its turn."""

    def __init__(self, call: StreamCall, pool: object) -> None:
        self._call = call
        self._pool = pool
        self._run: deque[Any] = deque()
        self._was_read = False

    def __next__(self) -> T:
        __tracebackhide__ = True
        try:
            value = self._run.popleft()
        except IndexError:
            value = GONE
        if value is GONE:
            return self.next()
        return value if type(value) is not _Raise else self._raise(value)  # type: ignore[no-any-return]

    def next(self, timeout: float | None = None) -> T:
        """The next result. `multiprocessing.TimeoutError` if none comes within `timeout`."""
        __tracebackhide__ = True
        self._was_read = True
        try:
            value = self._take(timeout)
        except KeyboardInterrupt as interrupt:
            self._call.engine.interrupt(self._call)
            raise interrupt.with_traceback(None)  # noqa: B904
        return value if type(value) is not _Raise else self._raise(value)  # type: ignore[no-any-return]

    def cancel(self) -> None:
        """Stop the work, running or not. Iteration ends with `CancelledError`."""
        self._call.engine.driver.run(self._call.engine.cancel_call, self._call)

    def _take(self, timeout: float | None) -> Any:
        call = self._call
        deadline = float("inf") if timeout is None else time.monotonic() + timeout
        with call.changed:
            while not self._run:
                if call.output:
                    self._run += (run := call.output.popleft())
                    call.taken += len(run)
                    call.changed.notify_all()
                elif call.over:
                    raise StopIteration
                elif (left := deadline - time.monotonic()) > 0:
                    call.changed.wait(min(left, 0.2))
                else:
                    raise multiprocessing.TimeoutError(f"no result within {timeout} seconds")
            return self._run.popleft()

    @staticmethod
    def _raise(failed: _Raise) -> Any:
        __tracebackhide__ = True
        if isinstance(failed.error, StopIteration):  # It would pass for the end of the results.
            raise RuntimeError("the task raised StopIteration") from failed.error
        raise failed.error

    def __del__(self) -> None:
        call = self._call
        if call.over:
            return
        if self._was_read:  # As after `break`: the rest is not wanted.
            call.engine.driver.call(call.engine.cancel_call, call, False)
        else:  # It was started for its side effects.
            call.discard = True
            call.engine.driver.call(call.stop_waiting_for_reader)
