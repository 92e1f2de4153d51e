"""The results of `imap` and `imap_unordered`: the sink, and the iterator that reads it."""

import contextlib
import multiprocessing
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple, Self, TypeVar

from mpnb._pickling.writeback import Writes
from mpnb._pool.job import Job
from mpnb._tracebacks import drop_own_frames, without_own_frames

T = TypeVar("T")


class _Deferred(NamedTuple):
    """A result that needs something done as it is read."""

    value: Any = None
    error: BaseException | None = None
    writes: Writes | None = None


class StreamSink:
    stops_on_error = False
    writes: Writes | None = None

    def __init__(self, ordered: bool, return_exceptions: bool) -> None:
        self.output: deque[list[Any] | _Deferred] = deque()
        self.taken = 0
        self.is_over = False
        self.is_unread = False  # No reader can be waited for, as in `join`.
        self.discards = False
        self._ordered = ordered
        self._return_exceptions = return_exceptions
        self._early: dict[int, list[Any]] = {}  # Results that wait for earlier ones, by index.
        self._published = 0
        self._has_deferred = False

    def consumed(self) -> int:
        return self._published if self.is_unread else self.taken

    def accept(self, first: int, values: list[Any]) -> None:
        self._early[first if self._ordered else self._published] = values
        while (run := self._early.pop(self._published, None)) is not None:
            self._published += len(run)
            if self.discards or self.is_over:
                continue
            if self._has_deferred and _Deferred in set(map(type, run)):
                self.output += [each if type(each) is _Deferred else [each] for each in run]
            else:
                self.output.append(run)

    def reject(self, index: int, error: BaseException) -> None:
        self._has_deferred = True
        self.accept(index, [error if self._return_exceptions else _Deferred(error=error)])

    def end(self, error: BaseException | None) -> None:
        if not self.is_over:
            self.output += [] if error is None else [_Deferred(error=error)]
            self.is_over = True

    def with_writes(self, value: Any, add: Callable[[Writes], None]) -> Any:
        add(writes := Writes())
        if self.discards:  # It was started for its side effects, and these are among them.
            writes.apply()
        self._has_deferred = True
        return _Deferred(value, writes=writes)


class IMapIterator(Iterator[T], Generic[T]):
    """The results of `imap` or `imap_unordered`. A failed item raises in its turn."""

    _was_read = False

    def __init__(self, job: Job, sink: StreamSink, pool: object) -> None:
        self._job = job
        self._sink = sink
        self._pool = pool
        self._run: deque[T] = deque()
        self._lock = threading.Lock()

    def __iter__(self) -> Self:
        self._was_read = True
        return self

    def __next__(self) -> T:
        try:
            return self._run.popleft()
        except IndexError:
            pass
        try:  # The decorator would slow every item down.
            return self.next()
        except BaseException as error:
            drop_own_frames(error)
            raise

    @without_own_frames
    def next(self, timeout: float | None = None) -> T:
        """The next result. `multiprocessing.TimeoutError` if none comes within `timeout`."""
        self._was_read = True
        try:
            taken = self._take(timeout)
        except KeyboardInterrupt:
            self._job.interrupt()
            raise
        if isinstance(taken.error, StopIteration):  # It would pass for the end of the results.
            raise RuntimeError("the task raised StopIteration") from taken.error
        if taken.error is not None:
            raise taken.error
        if taken.writes:
            taken.writes.apply()
        return taken.value  # type: ignore[no-any-return]

    def cancel(self) -> None:
        """Stop the work, running or not. Iteration ends with `CancelledError`."""
        self._job.driver.run(self._job.cancel)

    def _take(self, timeout: float | None) -> _Deferred:
        sink, changed = self._sink, self._job.changed
        while True:
            with self._lock:  # Only readers take it.
                was_over = sink.is_over
                if not self._run and sink.output:
                    run = sink.output.popleft()
                    sink.taken += len(run) if isinstance(run, list) else 1
                    changed.wake()
                    if isinstance(run, _Deferred):
                        return run
                    self._run += run
                with contextlib.suppress(IndexError):
                    return _Deferred(self._run.popleft())
                if was_over and not sink.output:
                    raise StopIteration
            if not changed.wait_until(lambda: sink.output or sink.is_over, timeout):
                raise multiprocessing.TimeoutError(f"no result within {timeout} seconds")

    def __del__(self) -> None:
        job, sink = getattr(self, "_job", None), getattr(self, "_sink", None)
        if job is None or sink is None or sink.is_over:
            return
        if self._was_read:  # As after `break`: the rest is not wanted.
            job.driver.call(job.cancel, False)
        else:  # It was started for its side effects.
            sink.discards = sink.is_unread = True
            job.driver.call(job.changed.wake)
