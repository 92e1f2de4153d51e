"""`AsyncResult`, and the thread that runs callbacks."""

import contextlib
import multiprocessing
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator
from typing import Any, Generic, Protocol, TypeVar

from mpnb._pickling import failures
from mpnb._runtime.route import Route
from mpnb._runtime.waiting import Bell, can_wait
from mpnb.errors import CancelledError

T = TypeVar("T")
Callback = Callable[[Any], object] | None


class Callbacks:
    """Runs one pool's callbacks in order, off the driver's thread, so that they may block."""

    def __init__(self) -> None:
        self._queue: deque[Callable[[], None]] = deque()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self.owed: dict[AsyncResult[Any], None] = {}  # Results that leaving `with` waits for.

    def add(self, step: Callable[[], None]) -> None:
        with self._lock:
            self._queue.append(step)
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._run, name="mpnb-callbacks", daemon=True
                )
                self._thread.start()

    def is_current_thread(self) -> bool:
        return self._thread is not None and self._thread.ident == threading.get_ident()

    def join(self) -> None:
        while (thread := self._thread) and not self.is_current_thread() and can_wait():
            thread.join(0.2)

    def _run(self) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    self._thread = None
                    return
            self._queue.popleft()()


class Source(Protocol):
    """The call that a result belongs to."""

    route: Route
    callbacks: Callbacks

    def cancel_result(self, result: "AsyncResult[Any]", even_running: bool) -> bool: ...


class AsyncResult(Generic[T]):
    """The result of `apply_async`, `map_async` or `starmap_async`. It can also be awaited."""

    # Defaults on the class, since thousands of these are made in a loop.
    _value: Any = None
    _success = False
    _settled = False  # The outcome is known.
    _ready = False  # And its callback has run.
    _trace: Any = None
    _item: Any = None
    _index = -1
    _on_ready: Bell | None = None
    _caller = 0  # The thread that is blocked in `apply`.
    _partial: Callable[[], dict[int, Any]] | None = None

    def __init__(self, source: Source, callback: Callback, error_callback: Callback) -> None:
        for each in (callback, error_callback) if callback is not error_callback else ():
            if each is not None and not callable(each):
                raise TypeError(f"a callback must be callable, not {each!r}")
        self._source: Source | None = source  # Until it ends; the call holds much memory.
        self._route = source.route
        self._runner = source.callbacks
        self._callbacks = error_callback, callback
        self._bell = Bell()

    def ready(self) -> bool:
        """Whether the call has ended, and its callback has run."""
        # A callback can't wait for callbacks, since they run one at a time.
        return self._ready or (self._settled and self._runner.is_current_thread())

    def successful(self) -> bool:
        """Whether the call ended without an error. ValueError if it has not ended."""
        if not self.ready():
            raise ValueError(f"{self!r} not ready")
        return self._success

    def wait(self, timeout: float | None = None) -> None:
        """Wait for the call to end. If that times out, leaving `with Pool()` won't wait for it."""
        __tracebackhide__ = True
        if not self._wait(timeout):
            self._runner.owed.pop(self, None)

    def get(self, timeout: float | None = None) -> T:
        """The result, or the call's exception. `multiprocessing.TimeoutError` after `timeout`."""
        __tracebackhide__ = True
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
        source = self._source
        return source is not None and source.cancel_result(self, even_running)

    def cancelled(self) -> bool:
        return self._settled and not self._success and isinstance(self._value, CancelledError)

    def partial(self) -> dict[int, Any]:
        """The results that have arrived so far, by index."""
        if self._partial:
            return self._partial()
        return {0: self._value} if self._settled and self._success else {}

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
        bell = vars(self).setdefault("_on_ready", Bell())
        bell.append(notify)
        if self._ready:
            bell.ring()

    def __repr__(self) -> str:
        state = "running" if not self._settled else "done" if self._success else "failed"
        return f"<mpnb.AsyncResult: {'cancelled' if self.cancelled() else state}>"

    def _wait(self, timeout: float | None = None) -> bool:
        __tracebackhide__ = True
        return self._bell.wait_until(self.ready, timeout)

    def _settle(self, success: bool, value: Any) -> None:
        """In the driver's thread. Only the first outcome counts."""
        if self._settled:
            return
        self._success, self._value = success, value
        self._item = self._source = None
        if not success:
            self._trace = value.__traceback__
        self._settled = True
        if self._callbacks[success] is None:
            self._finish()
        else:
            self._bell.ring()
            self._runner.add(self._call_back)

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
        if self._bell:
            self._bell.ring()
        if self._on_ready:
            self._on_ready.ring()
