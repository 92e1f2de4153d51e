"""A joblib backend on a pool that stays warm."""

import contextlib
import contextvars
import functools
import itertools
import queue
import secrets
import sys
import threading
import weakref
from collections.abc import Callable
from types import TracebackType
from typing import Any, NamedTuple

import joblib
from joblib.parallel import (
    BACKENDS,
    AutoBatchingMixin,
    FallbackToBackend,
    ParallelBackendBase,
    SequentialBackend,
)

from mpnb._notebook.code import name_of
from mpnb._pickling import diagnose
from mpnb._pool.iterator import IMapIterator
from mpnb._pool.options import Options
from mpnb.pool import Pool

_Outcome = list[Any] | BaseException
_Callback = Callable[[_Outcome], None]
_OPTIONS = Options(chunksize=1, write_back=False)  # joblib makes its own batches, of copies.


class _Pool(Pool):
    def _draw_seed(self) -> int:
        """As with loky, starting workers leaves the notebook's random numbers alone."""
        return secrets.randbits(63)


@functools.lru_cache(maxsize=1)  # A pool that is dropped ends once its calls have.
def _warm_pool(processes: int, threads: int | None, maxtasksperchild: int | None) -> Pool:
    return _Pool(processes, maxtasksperchild=maxtasksperchild, threads=threads)


class _Batch(NamedTuple):
    number: int
    calls: Callable[[], list[Any]]
    label: str

    def __repr__(self) -> str:
        return self.label


def _runner_named(name: str) -> Callable[[_Batch], tuple[int, list[Any]]]:
    """The live view names a job after its function."""

    def run(batch: _Batch) -> tuple[int, list[Any]]:
        return batch.number, batch.calls()

    run.__name__ = name
    return run


class _Call:
    """One call of a `Parallel`, as one `imap`, so that all its batches see the same notebook."""

    def __init__(self, pool: Pool, name: str) -> None:
        self._error: BaseException | None = None
        self._trace: TracebackType | None = None
        self._numbers = itertools.count()
        self._callbacks: dict[int, _Callback] = {}
        self._batches: queue.SimpleQueue[_Batch | None] = queue.SimpleQueue()
        results = pool._submit.imap(
            "imap_unordered", _runner_named(name), iter(self._batches.get, None), _OPTIONS
        )
        self._results = weakref.ref(results)  # A `Parallel` that is kept must not keep the pool.
        # joblib's callback reads the user's iterator, which may itself wait for the pool.
        call_back = functools.partial(contextvars.copy_context().run, self._call_back, results)
        threading.Thread(target=call_back, name="mpnb-joblib", daemon=True).start()

    def submit(self, calls: Any, callback: _Callback) -> None:
        number = next(self._numbers)
        self._callbacks[number] = callback
        label = ", ".join(map(diagnose.short_repr, calls.items[0][1][:4]))
        self._batches.put(_Batch(number, calls, label))
        self._report_error()

    def _call_back(self, results: IMapIterator[tuple[int, list[Any]]]) -> None:
        try:
            for number, values in results:
                self._callbacks.pop(number)(values)
        except BaseException as error:  # joblib ends the call at any batch's error.
            results.cancel()
            self._trace, self._error = error.__traceback__, error
            self._report_error()

    def _report_error(self) -> None:
        if self._error is not None:
            for number in list(self._callbacks):
                if callback := self._callbacks.pop(number, None):
                    callback(self._error)

    def end(self) -> None:
        self._batches.put(None)

    def cancel(self) -> None:
        if self._error is not None and self._error is sys.exception():
            self._error.__traceback__ = self._trace  # joblib has dropped the worker's frames.
        if results := self._results():
            results.cancel()
        self.end()


class MpnbBackend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    supports_retrieve_callback = True
    supports_inner_max_num_threads = True
    _pool: Pool | None = None
    _call: _Call | None = None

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
        options = getattr(self, "backend_kwargs", {}) | options
        threads, limit = self.inner_max_num_threads, options.get("maxtasksperchild")
        if initializer := options.get("initializer"):
            arguments = options.get("initargs", ())
            self._pool = _Pool(size, initializer, arguments, limit, threads=threads)
        else:
            if not _warm_pool(size, threads, limit).is_running():  # As after `%mpnb stop`.
                _warm_pool.cache_clear()
            self._pool = _warm_pool(size, threads, limit)
        self.parallel = parallel
        return size

    def start_call(self) -> None:
        self._call = None

    def submit(self, func: Any, callback: _Callback) -> None:
        if self._call is None:
            assert self._pool
            self._call = _Call(self._pool, name_of(func.items[0][0]))
        self._call.submit(func, callback)

    apply_async = submit  # Its name before joblib 1.5.

    def retrieve_result_callback(self, out: _Outcome) -> list[Any]:
        if isinstance(out, BaseException):
            raise out
        return out

    def abort_everything(self, ensure_ready: bool = True) -> None:
        if self._call:
            self._call.cancel()

    def stop_call(self) -> None:
        if self._call:
            self._call.end()

    def terminate(self) -> None:
        self._pool = None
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
