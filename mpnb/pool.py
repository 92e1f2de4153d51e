"""`Pool`: the interface of `multiprocessing.Pool`, and more."""

import functools
import weakref
from collections.abc import Callable, Iterable, Mapping
from multiprocessing.pool import ThreadPool as ThreadPool
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

from mpnb import _checks, widgets
from mpnb._cluster import transport_for
from mpnb._pool.engine import Engine
from mpnb._pool.iterator import IMapIterator
from mpnb._pool.options import Keywords, MapKeywords, options_from
from mpnb._pool.results import AsyncResult, Callback
from mpnb._pool.submit import Submitter
from mpnb._pool.worker_group import Settings
from mpnb._runtime.supervisor import draw_seed
from mpnb._tracebacks import without_own_frames
from mpnb.status import Status

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from matplotlib.figure import Figure

T = TypeVar("T")


class Pool:
    """Worker processes that run functions from the notebook, as it is at each call.

    It has the methods of `multiprocessing.Pool`. Each also takes `task_timeout` (seconds that one
    item may run), `retries` (further tries for an item that fails), `return_exceptions` (give a
    failed item's exception as its result) and `seed`. Maps take `checkpoint`, a folder that keeps
    their results, so that running one again runs only what is missing or has changed.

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

    @without_own_frames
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
        settings = Settings(
            size=transport.check_size("processes", processes),
            max_tasks=_checks.optional_whole_number("maxtasksperchild", maxtasksperchild, 1),
            threads=_checks.optional_whole_number("threads", threads, 1),
            devices=names,
            initializer=functools.partial(initializer, *initargs) if initializer else None,
            seed=seed,
            entropy=self._draw_seed() if seed is None else seed,
        )
        self._engine = engine = Engine(transport, settings)
        self._submit = Submitter(engine, self, functools.partial(widgets.watch, show=show))
        weakref.finalize(self, engine.driver.call, engine.close).atexit = False
        try:
            self._submit.start_workers(engine.launch)
        except BaseException:
            engine.driver.call(engine.terminate)
            raise

    @without_own_frames
    def apply(
        self,
        func: Callable[..., T],
        args: Iterable[Any] = (),
        kwds: Mapping[str, Any] | None = None,
        **keywords: Unpack[Keywords],
    ) -> T:
        """Run `func(*args, **kwds)` in a worker, and return its result."""
        return self._submit.apply(func, args, kwds, options_from(keywords))

    @without_own_frames
    def apply_async(
        self,
        func: Callable[..., T],
        args: Iterable[Any] = (),
        kwds: Mapping[str, Any] | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
        **keywords: Unpack[Keywords],
    ) -> AsyncResult[T]:
        """Start `func(*args, **kwds)` in a worker, and return at once."""
        options = options_from(keywords)
        return self._submit.apply_async(func, args, kwds, options, (callback, error_callback))

    @without_own_frames
    def map(
        self,
        func: Callable[[Any], T],
        iterable: Iterable[Any],
        chunksize: int | None = None,
        **keywords: Unpack[MapKeywords],
    ) -> list[T]:
        """`[func(item) for item in iterable]`, in the workers. An error is raised at once."""
        return self._submit.map("map", func, iterable, options_from(keywords, chunksize))

    @without_own_frames
    def starmap(
        self,
        func: Callable[..., T],
        iterable: Iterable[Iterable[Any]],
        chunksize: int | None = None,
        **keywords: Unpack[MapKeywords],
    ) -> list[T]:
        """`[func(*item) for item in iterable]`, in the workers."""
        return self._submit.map("starmap", func, iterable, options_from(keywords, chunksize))

    @without_own_frames
    def map_async(
        self,
        func: Callable[[Any], T],
        iterable: Iterable[Any],
        chunksize: int | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
        **keywords: Unpack[MapKeywords],
    ) -> AsyncResult[list[T]]:
        """Start a `map`, and return at once."""
        options, callbacks = options_from(keywords, chunksize), (callback, error_callback)
        return self._submit.map_async("map_async", func, iterable, options, callbacks)

    @without_own_frames
    def starmap_async(
        self,
        func: Callable[..., T],
        iterable: Iterable[Iterable[Any]],
        chunksize: int | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
        **keywords: Unpack[MapKeywords],
    ) -> AsyncResult[list[T]]:
        """Start a `starmap`, and return at once."""
        options, callbacks = options_from(keywords, chunksize), (callback, error_callback)
        return self._submit.map_async("starmap_async", func, iterable, options, callbacks)

    @without_own_frames
    def imap(
        self,
        func: Callable[[Any], T],
        iterable: Iterable[Any],
        chunksize: int | None = None,
        **keywords: Unpack[MapKeywords],
    ) -> IMapIterator[T]:
        """An iterator of results in order. `iterable` is read as needed, and may be endless."""
        return self._submit.imap("imap", func, iterable, options_from(keywords, chunksize))

    @without_own_frames
    def imap_unordered(
        self,
        func: Callable[[Any], T],
        iterable: Iterable[Any],
        chunksize: int | None = None,
        **keywords: Unpack[MapKeywords],
    ) -> IMapIterator[T]:
        """Like `imap`, but each result comes as soon as it is ready."""
        options = options_from(keywords, chunksize)
        return self._submit.imap("imap_unordered", func, iterable, options)

    @without_own_frames
    def broadcast(self, func: Callable[..., T], *args: Any, seed: int | None = None) -> list[T]:
        """Run `func(*args)` once in every worker. Returns the results in worker order.

        What it makes or changes there lasts, until the notebook changes that name.
        """
        items = [args] * self._engine.scheduler.size
        return self._submit.map("broadcast", func, items, options_from({"seed": seed}))

    def salvage(self) -> dict[int, Any]:
        """The finished results, by index, of the latest map that failed or was interrupted."""
        return self._submit.salvage()

    def table(self) -> list[dict[str, Any]]:
        """A row for each item of the latest map, for `pandas.DataFrame`."""
        latest = self._engine.ledger.latest_map
        self.status()  # Which also tells the ledger what is running.
        return latest.table() if latest else []

    def cancel(self) -> None:
        """Stop all unfinished work. The pool stays open."""
        self._engine.driver.run(self._engine.cancel_all)

    def resize(self, processes: int) -> None:
        """Change the number of workers. Those that go finish their running items first."""
        size = self._engine.transport.check_size("processes", processes)
        self._submit.check_running()
        self._engine.driver.run(self._engine.resize, size)
        self._engine.wait_until_started()

    def restart(self) -> None:
        """Cancel all unfinished work, and replace every worker with a new one."""
        self._submit.check_running()
        self._submit.start_workers(self._engine.restart)

    def close(self) -> None:
        """Take no more work. The workers exit when the work in hand is done."""
        self._submit.close()

    def terminate(self) -> None:
        """Kill the workers now. Unfinished work ends with `CancelledError`."""
        self._engine.driver.call(self._engine.terminate)
        self._submit.is_open = False
        self._engine.wait_until(lambda: self._engine.has_ended)

    @without_own_frames
    def join(self) -> None:
        """After `close` or `terminate`, wait for all work, callbacks and workers to end."""
        if self.is_running():
            raise ValueError("Pool is still running")
        engine = self._engine
        self._submit.stop_waiting_for_readers()
        try:
            engine.wait_until(lambda: engine.has_ended)
        except BaseException:
            self.terminate()
            raise
        self._submit.callbacks.lane.join()
        error, engine.start_error = engine.start_error, None
        if error is not None:
            raise error

    def is_running(self) -> bool:
        """Whether the pool takes work."""
        return self._submit.is_open and not self._engine.is_closing

    def status(self) -> Status:
        """A snapshot of the workers and jobs."""
        return self._engine.status()

    def stacks(self) -> str:
        """Where each worker is now, as text."""
        return self._engine.supervisor.stacks()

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
        self._submit.check_running()
        return self

    @without_own_frames
    def __exit__(self, kind: object, error: object, trace: object) -> None:
        """Wait for `*_async` work and its callbacks, unless an exception is on its way out."""
        if kind is not None:
            self.terminate()
            return
        try:
            self._submit.callbacks.wait_for_all()
        except BaseException:
            self.terminate()
            raise
        self.close()
        engine = self._engine
        engine.driver.call(engine.cancel_all, "was unfinished at the end of the `with` block")
        self.join()

    def _draw_seed(self) -> int:
        """joblib's backend overrides this."""
        return draw_seed()

    def __reduce__(self) -> Any:
        raise NotImplementedError("a pool cannot be passed between processes or pickled")

    def __repr__(self) -> str:
        state = "running" if self.is_running() else "closed"
        return f"<mpnb.Pool: {self._engine.scheduler.size} workers, {state}>"
