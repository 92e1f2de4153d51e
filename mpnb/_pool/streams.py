"""`imap` and `imap_unordered`: items from an iterator, results to one, in bounded memory."""

import contextlib
import itertools
import multiprocessing
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from mpnb._notebook.code import Code
from mpnb._pool import items
from mpnb._pool.backlog import Backlog
from mpnb._pool.calls import Call, Options
from mpnb._runtime.waiting import Bell

if TYPE_CHECKING:
    from mpnb._pool.engine import Engine

T = TypeVar("T")

# How far the input is read ahead of the results that have been taken.
_AHEAD_SECONDS = 0.1
_AHEAD_ITEMS_PER_WORKER = 64
_MAX_AHEAD_ITEMS = 1 << 16
_MAX_AHEAD_BYTES = 256 << 20
_MAX_READ_BYTES = _MAX_AHEAD_BYTES // 4
_NUMBERS = frozenset({int, float})


class _Raise:
    def __init__(self, error: BaseException) -> None:
        self.error = error


class StreamCall(Call):
    def __init__(
        self, engine: "Engine", code: Code, kind: str, options: Options, source: Iterable[Any]
    ) -> None:
        super().__init__(engine, code, kind, options, background=False)
        with contextlib.suppress(Exception):  # tqdm and DataLoader have a `len` that may fail.
            self.tally.total = len(source)  # type: ignore[arg-type]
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
        self.has_output, self.has_room = Bell(), Bell()
        self.output: deque[list[Any]] = deque()
        self.taken = 0
        self.over = False
        self.unbounded = False  # `join` is waiting, so the reader can't be waited for.
        self.discard = False

    def start_feeder(self) -> None:
        """In the driver's thread: an interrupt inside `Thread.start` would strand the thread."""
        threading.Thread(target=self._feed, name="mpnb-imap", daemon=True).start()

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
        while self.has_room.wait_until(lambda: self._room(count)) and not self.stopped:  # noqa: B023
            goal, start, nbytes = count + max(1, self._room(count)), count, 0
            for item in itertools.islice(self._source, goal - count):
                if type(item) is str:
                    nbytes += len(item)
                elif type(item) not in _NUMBERS:
                    # At once, since a generator may go on to change what it has yielded.
                    item = self.packer.prepare(item)
                    nbytes += items.weight(item)
                append(item)
                count += 1
                if not self._announced:
                    if self.stopped:
                        return
                    self._announced = True
                    self.engine.driver.call(self.engine.feed, self)
                if nbytes > _MAX_READ_BYTES:  # The items have grown, so the window shrinks.
                    self._item_bytes = nbytes / (count - start)
                    break
            else:
                if count < goal:
                    return

    def _room(self, count: int) -> int:
        """How many more items to read now; none until that is worth waking up for."""
        window = self._window()
        room = window - count + (self._published if self.unbounded else self.taken)
        return 1 if self.stopped else room if room >= window // 4 else 0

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
        if not exhausted or self._source_error is not None:  # An error ends its chunk too.
            total -= total % (self.chunksize or 1)
        if exhausted:
            self.tally.total = self._length = total
        return total

    def is_open(self) -> bool:
        return not self.stopped and self.fed != self._length

    def items(self, first: int, stop: int) -> Sequence[Any]:
        return self._backlog.get(first, stop)

    def accept(self, first: int, values: list[Any], nbytes: int) -> None:
        sent = items.weight(self._backlog.get(first, first + 1)[0])
        self._item_bytes = max(1.0, sent + nbytes / len(values), (self._item_bytes or 0) * 0.9)
        self._backlog.clear(first, first + len(values))
        self._early[first if self._ordered else self._published] = values
        while (run := self._early.pop(self._published, None)) is not None:
            self._published += len(run)
            if not (self.discard or self.over):
                self.output.append(run)
        self.has_output.ring()
        if self.unbounded:
            self.has_room.ring()

    def reject(self, index: int, error: BaseException) -> None:
        self.accept(index, [error if self.options.return_exceptions else _Raise(error)], 0)

    def abort(self, error: BaseException) -> None:
        self._end(error)

    def release(self) -> None:
        self._end(self._source_error)
        self._backlog.entries.clear()

    def _end(self, error: BaseException | None) -> None:
        if not self.over:
            self.route.finish()
            self.output += [] if error is None else [[_Raise(error)]]
            self.over = True
        self.has_output.ring()
        self.has_room.ring()

    def stop_waiting_for_reader(self) -> None:
        self.unbounded = True
        self.has_room.ring()


class IMapIterator(Iterator[T], Generic[T]):
    """The results of `imap` or `imap_unordered`. A failed item raises in its turn."""

    _was_read = False

    def __init__(self, call: StreamCall, pool: object) -> None:
        self._call = call
        self._pool = pool
        self._run: deque[T] = deque()  # Never a failure, which is always a run of its own.
        self._lock = threading.Lock()

    def __iter__(self) -> Self:
        self._was_read = True
        return self

    def __next__(self) -> T:
        try:
            return self._run.popleft()
        except IndexError:
            __tracebackhide__ = True
        return self.next()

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
        while True:
            with self._lock:  # Only readers take it.
                over = call.over
                if not self._run and call.output:
                    call.taken += len(run := call.output.popleft())
                    call.has_room.ring()
                    if type(run[0]) is _Raise:
                        return run[0]
                    self._run += run
                with contextlib.suppress(IndexError):
                    return self._run.popleft()
                if over and not call.output:
                    raise StopIteration
            if not call.has_output.wait_until(lambda: call.output or call.over, timeout):
                raise multiprocessing.TimeoutError(f"no result within {timeout} seconds")

    @staticmethod
    def _raise(failed: _Raise) -> Any:
        __tracebackhide__ = True
        if isinstance(failed.error, StopIteration):  # It would pass for the end of the results.
            raise RuntimeError("the task raised StopIteration") from failed.error
        raise failed.error

    def __del__(self) -> None:
        call = getattr(self, "_call", None)
        if call is None or call.over:
            return
        if self._was_read:  # As after `break`: the rest is not wanted.
            call.engine.driver.call(call.engine.cancel_call, call, False)
        else:  # It was started for its side effects.
            call.discard = True
            call.engine.driver.call(call.stop_waiting_for_reader)
