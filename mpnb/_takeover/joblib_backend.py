"""A joblib backend on a pool that stays warm."""

import concurrent.futures
import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable
from typing import Any

import joblib
from joblib.parallel import (
    BACKENDS,
    AutoBatchingMixin,
    FallbackToBackend,
    ParallelBackendBase,
    SequentialBackend,
)

from mpnb._notebook.code import name_of
from mpnb._pool.results import AsyncResult
from mpnb.pool import Pool

_Outcome = list[Any] | BaseException


@functools.lru_cache(maxsize=1)  # A pool that is dropped ends once its calls have.
def _warm_pool(processes: int, threads: int | None, maxtasksperchild: int | None) -> Pool:
    return Pool(processes, maxtasksperchild=maxtasksperchild, threads=threads)


def _runner_named(name: str) -> Callable[[Callable[[], list[Any]]], list[Any]]:
    """The live view names a job after its function."""

    def run(batch: Callable[[], list[Any]]) -> list[Any]:
        return batch()

    run.__name__ = name
    return run


class _Call:
    """The batches of one call of a `Parallel`."""

    def __init__(self, pool: Pool) -> None:
        self._pool: Pool | None = pool
        self._lock = threading.RLock()
        self._running: dict[object, AsyncResult[Any]] = {}
        self._runner: Callable[..., list[Any]] | None = None
        # joblib's callback reads the user's iterator, which may itself wait for the pool.
        self._callbacks = concurrent.futures.ThreadPoolExecutor(1, "mpnb-joblib")

    def submit(self, batch: Any, callback: Callable[[_Outcome], None]) -> None:
        key, caller = object(), contextvars.copy_context()

        def report(outcome: _Outcome) -> None:
            with self._lock:
                self._running.pop(key, None)
                if self._pool:
                    self._callbacks.submit(caller.run, callback, outcome)

        with self._lock:
            if not self._pool:
                return
            try:
                self._runner = self._runner or _runner_named(name_of(batch.items[0][0]))
                result = self._pool.apply_async(self._runner, (batch,), None, report, report)
                self._running[key] = result
            except Exception as error:  # In the callback's thread, nobody would see it.
                report(error)

    def end(self) -> None:
        with self._lock:
            self._pool = None
            running, self._running = self._running, {}
        self._callbacks.shutdown(wait=False)
        for result in reversed(running.values()):  # So that no freed worker takes the next one.
            result.cancel()


class MpnbBackend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    supports_retrieve_callback = True
    supports_inner_max_num_threads = True

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        if n_jobs is None:
            return 1
        return n_jobs if n_jobs > 0 else max(int(joblib.cpu_count()) + 1 + n_jobs, 1)

    def configure(self, n_jobs: int | None = 1, parallel: Any = None, **options: Any) -> int:
        size = self.effective_n_jobs(n_jobs)
        if size == 1:
            raise FallbackToBackend(SequentialBackend(nesting_level=self.nesting_level))
        options = self.backend_kwargs | options
        threads, limit = self.inner_max_num_threads, options.get("maxtasksperchild")
        if initializer := options.get("initializer"):
            pool = Pool(size, initializer, options.get("initargs", ()), limit, threads=threads)
        else:
            pool = _warm_pool(size, threads, limit)
        self.parallel = parallel
        self._pool = pool
        return size

    def start_call(self) -> None:
        self._call = _Call(self._pool)

    def submit(self, func: Any, callback: Callable[[_Outcome], None]) -> None:
        self._call.submit(func, callback)

    def retrieve_result_callback(self, out: _Outcome) -> list[Any]:
        if isinstance(out, BaseException):
            raise out
        return out

    def abort_everything(self, ensure_ready: bool = True) -> None:
        self._call.end()

    def stop_call(self) -> None:
        self._call.end()

    def terminate(self) -> None:
        vars(self).pop("_pool", None)
        self.reset_batch_stats()


def register(undo: contextlib.ExitStack) -> None:
    """As the default, and in place of "multiprocessing". Asking for "loky" still gives loky."""
    if "multiprocessing" not in BACKENDS:  # JOBLIB_MULTIPROCESSING=0 asks for no processes.
        return
    undo.callback(_unregister, joblib.parallel.DEFAULT_BACKEND, BACKENDS["multiprocessing"])
    joblib.register_parallel_backend("mpnb", MpnbBackend, make_default=True)
    joblib.register_parallel_backend("multiprocessing", MpnbBackend)


def _unregister(default: str, multiprocessing_backend: type) -> None:
    if joblib.parallel.DEFAULT_BACKEND == "mpnb":
        joblib.register_parallel_backend(default, BACKENDS[default], make_default=True)
    joblib.register_parallel_backend("multiprocessing", multiprocessing_backend)
    del BACKENDS["mpnb"]
    _warm_pool.cache_clear()
