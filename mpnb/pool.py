"""`Pool`: the interface of `multiprocessing.Pool`, and more."""

import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self, TypeVar

from mpnb import _checks, widgets
from mpnb._notebook.code import Code
from mpnb._pickling.plain import as_sequence
from mpnb._pool import shortcut
from mpnb._pool.applies import ApplyCalls, without_partial
from mpnb._pool.calls import Call, MapCall, Options
from mpnb._pool.engine import Engine
from mpnb._pool.results import AsyncResult, Callback
from mpnb._pool.streams import IMapIterator, StreamCall
from mpnb._runtime.transport import transport_for
from mpnb._runtime.waiting import can_wait
from mpnb.status import Status

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from matplotlib.figure import Figure

T = TypeVar("T")

_DEFAULTS = Options()


def _options(chunksize: Any, task_timeout: Any, retries: Any, return_exceptions: Any) -> Options:
    if chunksize is None and task_timeout is None and retries == 0 and not return_exceptions:
        return _DEFAULTS
    return Options(
        _checks.optional_whole_number("chunksize", chunksize, 1),
        _checks.seconds("task_timeout", task_timeout),
        _checks.whole_number("retries", retries, 0),
        bool(return_exceptions),
    )


class Pool:
    """Worker processes that run functions from the notebook, as it is at each call.

    It has the methods of `multiprocessing.Pool`. Each also takes `task_timeout` (seconds that one
    item may run), `retries` (further tries for an item that fails) and `return_exceptions` (give a
    failed item's exception as its result).

    Args:
        processes: How many workers. The default is one for each device, or else for each CPU.
        initializer: Called as `initializer(*initargs)` in each new worker.
        maxtasksperchild: Replace a worker after so many items, or chunks if `chunksize` is given.
        seed: Seed `random`, NumPy and torch for each item, whichever worker runs it.
        threads: Threads for each worker. The default shares the CPUs out, or is 1 with `seed`.
        devices: Devices to deal out to the workers, or "cuda" for all GPUs. See `worker()`.
        show: Whether to show the live view. The default shows it for work that takes a while.
        cluster: A `distributed.Client`, to run the workers on its cluster.
    """

    def __init__(
        self,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        maxtasksperchild: int | None = None,
        *,
        seed: int | None = None,
        threads: int | None = None,
        devices: Any = None,
        show: bool | None = None,
        cluster: Any = None,
    ) -> None:
        if initializer is not None and not callable(initializer):
            raise TypeError(f"initializer must be callable, not {initializer!r}")
        if maxtasksperchild is not None and not isinstance(maxtasksperchild, int):
            raise ValueError(f"maxtasksperchild must be an integer, not {maxtasksperchild!r}")
        transport = transport_for(cluster)
        names = ["cpu"] if devices is None else transport.device_names(devices)
        if processes is None:
            processes = transport.default_size() if devices is None else len(names)
        seed = _checks.optional_whole_number("seed", seed, 0)
        # The number of threads changes the order of floating-point sums.
        threads = 1 if threads is None and seed is not None else threads
        self._engine = engine = Engine(
            transport,
            transport.check_size("processes", processes),
            _checks.optional_whole_number("maxtasksperchild", maxtasksperchild, 1),
            seed,
            _checks.optional_whole_number("threads", threads, 1),
            names,
        )
        self._initializer = initializer, tuple(initargs)
        self._show = show
        self._lock = threading.RLock()
        self._running = True
        self._call_count = 0
        weakref.finalize(self, engine.driver.call, engine.close).atexit = False
        try:
            self._start(engine.launch)
        except BaseException:
            engine.driver.call(engine.terminate)
            raise

    def apply(
        self,
        func: Callable[..., T],
        args: Iterable[Any] = (),
        kwds: Mapping[str, Any] | None = None,
        *,
        task_timeout: float | None = None,
        retries: int = 0,
        return_exceptions: bool = False,
    ) -> T:
        """Run `func(*args, **kwds)` in a worker, and return its result."""
        __tracebackhide__ = True
        options = _options(None, task_timeout, retries, return_exceptions)
        try:
            result = self._apply(func, args, kwds, None, None, options, False)
            if type(result) is not AsyncResult:
                return result  # type: ignore[no-any-return]
            result._wait()
        except BaseException:
            for unfinished in list(self._engine.callbacks.owed):
                if unfinished._caller == threading.get_ident():
                    unfinished.cancel()
            raise
        return result.get()  # type: ignore[no-any-return]

    def apply_async(
        self,
        func: Callable[..., T],
        args: Iterable[Any] = (),
        kwds: Mapping[str, Any] | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
        *,
        task_timeout: float | None = None,
        retries: int = 0,
        return_exceptions: bool = False,
    ) -> AsyncResult[T]:
        """Start `func(*args, **kwds)` in a worker, and return at once."""
        options = _options(None, task_timeout, retries, return_exceptions)
        return self._apply(func, args, kwds, callback, error_callback, options, True)  # type: ignore[no-any-return]

    def map(
        self,
        func: Callable[[Any], T],
        iterable: Iterable[Any],
        chunksize: int | None = None,
        *,
        task_timeout: float | None = None,
        retries: int = 0,
        return_exceptions: bool = False,
    ) -> list[T]:
        """`[func(item) for item in iterable]`, in the workers. An error is raised at once."""
        __tracebackhide__ = True
        options = _options(chunksize, task_timeout, retries, return_exceptions)
        return self._block(self._map("map", func, iterable, options))

    def starmap(
        self,
        func: Callable[..., T],
        iterable: Iterable[Iterable[Any]],
        chunksize: int | None = None,
        *,
        task_timeout: float | None = None,
        retries: int = 0,
        return_exceptions: bool = False,
    ) -> list[T]:
        """`[func(*item) for item in iterable]`, in the workers."""
        __tracebackhide__ = True
        options = _options(chunksize, task_timeout, retries, return_exceptions)
        return self._block(self._map("starmap", func, iterable, options))

    def map_async(
        self,
        func: Callable[[Any], T],
        iterable: Iterable[Any],
        chunksize: int | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
        *,
        task_timeout: float | None = None,
        retries: int = 0,
        return_exceptions: bool = False,
    ) -> AsyncResult[list[T]]:
        """Start a `map`, and return at once."""
        options = _options(chunksize, task_timeout, retries, return_exceptions)
        return self._begin(
            self._map("map_async", func, iterable, options, (callback, error_callback))
        )

    def starmap_async(
        self,
        func: Callable[..., T],
        iterable: Iterable[Iterable[Any]],
        chunksize: int | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
        *,
        task_timeout: float | None = None,
        retries: int = 0,
        return_exceptions: bool = False,
    ) -> AsyncResult[list[T]]:
        """Start a `starmap`, and return at once."""
        options = _options(chunksize, task_timeout, retries, return_exceptions)
        callbacks = callback, error_callback
        return self._begin(self._map("starmap_async", func, iterable, options, callbacks))

    def imap(
        self,
        func: Callable[[Any], T],
        iterable: Iterable[Any],
        chunksize: int | None = None,
        *,
        task_timeout: float | None = None,
        retries: int = 0,
        return_exceptions: bool = False,
    ) -> IMapIterator[T]:
        """An iterator of results in order. `iterable` is read as needed, and may be endless."""
        options = _options(chunksize, task_timeout, retries, return_exceptions)
        return self._stream("imap", func, iterable, options)

    def imap_unordered(
        self,
        func: Callable[[Any], T],
        iterable: Iterable[Any],
        chunksize: int | None = None,
        *,
        task_timeout: float | None = None,
        retries: int = 0,
        return_exceptions: bool = False,
    ) -> IMapIterator[T]:
        """Like `imap`, but each result comes as soon as it is ready."""
        options = _options(chunksize, task_timeout, retries, return_exceptions)
        return self._stream("imap_unordered", func, iterable, options)

    def broadcast(self, func: Callable[..., T], *args: Any) -> list[T]:
        """Run `func(*args)` once in every worker. Returns the results in worker order."""
        __tracebackhide__ = True
        call = self._map("broadcast", func, [args] * self._engine.scheduler.size, _DEFAULTS)
        call.style = "star"
        self._engine.code_cache.note_lasting(call.code.captured)
        return self._block(call)

    def salvage(self) -> dict[int, Any]:
        """The finished results, by index, of the latest map that failed or was interrupted."""
        return self._engine.salvage()

    def cancel(self) -> None:
        """Stop all unfinished work. The pool stays open."""
        self._engine.driver.run(self._engine.cancel_all)

    def resize(self, processes: int) -> None:
        """Change the number of workers. Those that go finish their running items first."""
        size = self._engine.transport.check_size("processes", processes)
        self._check_running()
        self._engine.driver.run(self._engine.resize, size)
        self._engine.wait_until(self._engine.has_started)

    def restart(self) -> None:
        """Cancel all unfinished work, and replace every worker with a new one."""
        self._check_running()
        self._start(self._engine.restart)

    def close(self) -> None:
        """Take no more work. The workers exit when the work in hand is done."""
        with self._lock:
            self._running = False
            self._engine.driver.call(self._engine.close)

    def terminate(self) -> None:
        """Kill the workers now. Unfinished work ends with `CancelledError`."""
        self._running = False
        self._engine.driver.call(self._engine.terminate)
        self._engine.wait_until(lambda: self._engine.ended)

    def join(self) -> None:
        """After `close` or `terminate`, wait for all work, callbacks and workers to end."""
        if self._running:
            raise ValueError("Pool is still running")
        engine = self._engine
        engine.driver.call(engine.read_all_streams)
        try:
            engine.wait_until(lambda: engine.ended)
        except BaseException:
            self.terminate()
            raise
        engine.callbacks.join()
        error, engine.start_error = engine.start_error, None
        if error is not None:
            raise error

    def is_running(self) -> bool:
        """Whether the pool takes work."""
        return self._running and not self._engine.closing

    def status(self) -> Status:
        """A snapshot of the workers and jobs."""
        return self._engine.status()

    def dashboard(self) -> Any:
        """A live widget of this pool."""
        return widgets.dashboard(self)

    def timeline(self) -> "Figure":
        """A matplotlib figure of what each worker ran, and when."""
        return widgets.timeline(self.status())

    def executor(self) -> "Executor":
        """A `concurrent.futures.Executor` on these workers. Its shutdown leaves the pool open."""
        from mpnb._pool.executor import PoolExecutor

        return PoolExecutor(self.apply_async)

    def __enter__(self) -> Self:
        self._check_running()
        return self

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        """Wait for `*_async` work and its callbacks, unless an exception is on its way out."""
        if kind is not None:
            self.terminate()
            return
        engine, owed = self._engine, self._engine.callbacks.owed
        try:
            while can_wait() and (waiting := [each for each in list(owed) if not each.ready()]):
                for result in waiting:
                    result._wait()
        except BaseException:
            self.terminate()
            raise
        self.close()
        engine.driver.call(engine.cancel_all, "was unfinished at the end of the `with` block")
        self.join()

    def __reduce__(self) -> Any:
        raise NotImplementedError("a pool cannot be passed between processes or pickled")

    def __repr__(self) -> str:
        state = "running" if self.is_running() else "closed"
        return f"<mpnb.Pool: {self._engine.scheduler.size} workers, {state}>"

    def _start(self, how: Callable[[Code, bytes | None], None]) -> None:
        engine = self._engine
        function, arguments = self._initializer
        code = engine.code_cache.initializer_for(function, arguments)
        engine.driver.run(how, code, code.captured.payload if function else None)
        engine.wait_until(engine.has_started)

    def _check_running(self) -> None:
        if not self._running or self._engine.closing:
            raise ValueError("Pool not running")
        if self._engine.driver.forked:
            self._engine.driver.check_usable()

    def _code(self, function: Callable[..., Any]) -> Code:
        __tracebackhide__ = True
        engine = self._engine
        self._check_running()
        if engine.scheduler.paused and engine.start_error is None:
            self._start(engine.launch)  # The notebook may have mended the initializer since.
        return engine.code_cache.code_for(function)

    def _apply(
        self,
        function: Callable[..., T],
        args: Iterable[Any],
        kwargs: Mapping[str, Any] | None,
        callback: Callback,
        error_callback: Callback,
        options: Options,
        background: bool,
    ) -> Any:
        """An `AsyncResult`, or for a blocking call perhaps the result itself."""
        __tracebackhide__ = True
        engine, args = self._engine, tuple(args)
        if type(function) is functools.partial:
            function, args, kwargs = without_partial(function, args, kwargs)
        code = self._code(function)
        with self._lock:
            self._check_running()
            group = engine.group
            if not (
                group
                and group.code is code
                and group.options == options
                and group.tally.background is background
                and not group.stopped
                and group.route.is_here()
            ):
                group = engine.group = ApplyCalls(engine, code, options, background)
                group.number = self._call_count
                engine.history.open(group.tally)
            item, result = group.prepare(args, kwargs), shortcut.NOT_TAKEN
            if not background and options is _DEFAULTS:
                result = shortcut.apply(group, item, self)
            if result is shortcut.NOT_TAKEN:
                try:
                    result = group.add(item, callback, error_callback)
                finally:
                    engine.driver.call_when_awake(engine.submit, group, self)
                if not engine.all_busy or group.tally.total == 1:
                    engine.driver.wake()
            self._call_count += 1
        widgets.watch(self, self._show)
        return result.unpack() if type(result) is shortcut.Unopened else result

    def _map(
        self,
        kind: str,
        function: Callable[..., Any],
        iterable: Iterable[Any],
        options: Options,
        callbacks: tuple[Callback, Callback] | None = None,
    ) -> MapCall:
        __tracebackhide__ = True
        self._check_running()
        try:
            values = as_sequence(iterable)
            return MapCall(self._engine, self._code(function), kind, options, values, callbacks)
        except BaseException:
            self._engine.salvage = dict  # This is now the latest map that failed.
            raise

    def _submit(self, call: Call) -> None:
        engine = self._engine
        with self._lock:
            self._check_running()
            engine.group = None
            call.number = self._call_count
            self._call_count += call.tally.kind != "broadcast"
            engine.history.open(call.tally)
            engine.driver.call(engine.submit, call, self)
        widgets.watch(self, self._show)

    def _begin(self, call: MapCall) -> AsyncResult[list[Any]]:
        result = call.result
        assert result
        self._submit(call)
        call.callbacks.owed[result] = None
        if result._ready:
            call.callbacks.owed.pop(result, None)
        return result

    def _block(self, call: MapCall) -> list[Any]:
        __tracebackhide__ = True
        result = call.result
        assert result
        try:
            self._submit(call)
            result._wait()
        except BaseException:
            self._engine.interrupt(call)
            raise
        return result.get()

    def _stream(
        self, kind: str, function: Callable[..., T], iterable: Iterable[Any], options: Options
    ) -> IMapIterator[T]:
        call = StreamCall(self._engine, self._code(function), kind, options, iterable)
        results: IMapIterator[T] = IMapIterator(call, self)
        try:
            self._submit(call)
            self._engine.driver.call(call.start_feeder)
        except BaseException:
            self._engine.interrupt(call)
            raise
        return results
