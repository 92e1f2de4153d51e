"""`AsyncResult`, and the thread that runs callbacks."""

import contextlib
import multiprocessing
import sys
import weakref
from collections.abc import Callable, Generator
from typing import Any, Generic, TypeVar

from mpnb._pickling import failures
from mpnb._pool.job import Job
from mpnb._runtime.lanes import Lane
from mpnb._runtime.waiting import Waiters, can_wait
from mpnb._tracebacks import without_own_frames
from mpnb.errors import CancelledError

T = TypeVar("T")
Callback = Callable[[Any], object] | None


class Callbacks:
    """One pool's callbacks run in order, off the driver's thread, so that they may block."""

    def __init__(self) -> None:
        self.lane = Lane("mpnb-callbacks")
        self.owed: dict[AsyncResult[Any], None] = {}  # Results that leaving `with` waits for.

    def wait_for_all(self) -> None:
        while can_wait() and (waiting := [each for each in list(self.owed) if not each.ready()]):
            for result in waiting:
                result._wait()


class AsyncResult(Generic[T]):
    """The result of `apply_async`, `map_async` or `starmap_async`. It can also be awaited."""

    # Defaults on the class, since thousands of these are made in a loop.
    _value: Any = None
    _success = False
    _settled = False  # The outcome is known.
    _ready = False  # And its callback has run.
    _trace: Any = None
    _index: int | None = None  # Its place in a run of `apply` calls.
    _on_ready: Waiters | None = None
    _caller = 0  # The thread that is blocked in `apply`.
    _partial: Callable[[], dict[int, Any]] | None = None

    def __init__(
        self, job: Job, runner: Callbacks, callback: Callback, error_callback: Callback
    ) -> None:
        for each in callback, error_callback:
            if each is not None and not callable(each):
                raise TypeError(f"a callback must be callable, not {each!r}")
        self._job: Job | None = job  # Until it ends; a job holds much memory.
        self._route, self._record = job.route, job.record
        self._host = weakref.ref(job.engine)
        self._runner = runner
        self._callbacks = error_callback, callback
        self._waiters = Waiters()

    def ready(self) -> bool:
        """Whether the call has ended, and its callback has run."""
        # A callback can't wait for callbacks, since they run one at a time.
        return self._ready or (self._settled and self._runner.lane.is_current_thread())

    def successful(self) -> bool:
        """Whether the call ended without an error. ValueError if it has not ended."""
        if not self.ready():
            raise ValueError(f"{self!r} not ready")
        return self._success

    @without_own_frames
    def wait(self, timeout: float | None = None) -> None:
        """Wait for the call to end. If that times out, leaving `with Pool()` won't wait for it."""
        try:
            if not self._wait(timeout):
                self._runner.owed.pop(self, None)
        except KeyboardInterrupt:
            if job := self._job:
                job.explain_interrupt()
            raise

    @without_own_frames
    def get(self, timeout: float | None = None) -> T:
        """The result, or the call's exception. `multiprocessing.TimeoutError` after `timeout`."""
        if not self._ready:
            self.wait(timeout)
            if not self.ready():
                raise multiprocessing.TimeoutError(f"no result within {timeout} seconds")
        if self._success:
            return self._value  # type: ignore[no-any-return]
        raise self._value.with_traceback(self._trace)

    def cancel(self) -> bool:
        """Stop the work, running or not; `get` then raises `CancelledError`.

        Returns False if it had already ended.
        """
        return self._cancel(even_running=True)

    def _cancel(self, even_running: bool) -> bool:
        job, index = self._job, self._index
        if job is None or index is None:
            return job is not None and job.driver.run(job.cancel)
        return job.driver.run(lambda: not self._settled and job.cancel_item(index, even_running))

    def cancelled(self) -> bool:
        return self._settled and not self._success and isinstance(self._value, CancelledError)

    def partial(self) -> dict[int, Any]:
        """The results that have arrived so far, by index."""
        if self._partial:
            return self._partial()
        return {0: self._value} if self._settled and self._success else {}

    def table(self) -> list[dict[str, Any]]:
        """A row for each item, for `pandas.DataFrame`."""
        if host := self._host():
            host.status()  # Which also tells the ledger what is running.
        return self._record.table() if self._index is None else [self._record.row(self._index)]

    def __await__(self) -> Generator[Any, None, T]:
        import asyncio

        loop = asyncio.get_running_loop()
        woken = asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(woken.set)

        self._when_ready(wake)
        yield from woken.wait().__await__()
        return self.get()

    def _when_ready(self, notify: Callable[[], object]) -> None:
        """Call `notify` once, in any thread. It must not block."""
        waiters = vars(self).setdefault("_on_ready", Waiters())
        waiters.append(notify)
        if self._ready:
            waiters.wake()

    def __repr__(self) -> str:
        state = "running" if not self._settled else "done" if self._success else "failed"
        return f"<mpnb.AsyncResult: {'cancelled' if self.cancelled() else state}>"

    def _wait(self, timeout: float | None = None) -> bool:
        return self._waiters.wait_until(self.ready, timeout)

    def _settle(self, success: bool, value: Any) -> None:
        """In the driver's thread. Only the first outcome counts."""
        if self._settled:
            return
        self._success, self._value = success, value
        self._job = None
        if not success:
            self._trace = value.__traceback__
        self._settled = True
        if self._callbacks[success] is None:
            self._finish()
        else:
            self._waiters.wake()
            self._runner.lane.add(self._call_back)

    def _call_back(self) -> None:
        try:
            self._route.run(self._callbacks[self._success], self._value)  # type: ignore[arg-type]
        except BaseException as error:
            text = f"A callback raised an exception:\n{failures.format_failure(error)}"
            self._route.run(print, text, end="", file=sys.stderr)
        finally:
            self._finish()

    def _finish(self) -> None:
        self._callbacks = None, None
        self._ready = True
        self._runner.owed.pop(self, None)
        if self._waiters:
            self._waiters.wake()
        if self._on_ready:
            self._on_ready.wake()
