"""What a `ProcessPoolExecutor` becomes. As the standard one does, it breaks when a worker dies."""

import atexit
import concurrent.futures
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.context import BaseContext
from typing import Any

from mpnb._compat import kernel, multiprocessing_takeover
from mpnb._pickling import diagnose
from mpnb.errors import SerializationError, WorkerDied
from mpnb.pool import Pool

_unfinished: set[Future[Any]] = set()


class _InitializerFailed(BrokenProcessPool):
    pass


def _initialize(initializer: Callable[..., object], arguments: tuple[Any, ...]) -> None:
    try:
        initializer(*arguments)
    except Exception as error:
        raise _InitializerFailed(f"the initializer raised {diagnose.summarize(error)}") from error


class _Future(Future[Any]):
    """Follows a future of the pool."""

    def __init__(self, inner: Future[Any]) -> None:
        super().__init__()
        self._inner: Future[Any] | None = inner

    def cancel(self) -> bool:
        inner = self._inner
        return bool(inner and inner.cancel()) or self.cancelled()

    def follow(self, inner: Future[Any], broken: BaseException | None) -> None:
        error = broken if inner.cancelled() else inner.exception()
        if broken and (inner.cancelled() or _breaks(error)):
            self.set_exception(_unusable(broken))
        elif inner.cancelled():
            super().cancel()
            self.set_running_or_notify_cancel()
        elif error is not None:
            self.set_exception(error)
        else:
            self.set_result(inner.result())
        self._inner = None


def _unusable(cause: BaseException) -> BrokenProcessPool:
    error = BrokenProcessPool(f"the executor is no longer usable: {cause}")
    error.__cause__ = cause
    return error


def _breaks(error: BaseException | None) -> bool:
    return isinstance(error, WorkerDied | _InitializerFailed)


class Executor(multiprocessing_takeover.HollowExecutor):
    def __init__(
        self,
        max_workers: int | None = None,
        mp_context: BaseContext | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        *,
        max_tasks_per_child: int | None = None,
    ) -> None:
        if max_workers is not None and max_workers <= 0:
            raise ValueError("max_workers must be greater than 0")
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        set_up = None if initializer is None else _initialize
        self.__pool = Pool(max_workers, set_up, (initializer, (*initargs,)), max_tasks_per_child)
        self.__executor = self.__pool.executor()
        self.__broken: BaseException | None = None
        self.set_size(len(self.__pool.status().workers))

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        try:
            inner = self.__executor.submit(fn, *args, **kwargs)
        except (SerializationError, _InitializerFailed) as error:
            inner = Future()
            inner.set_exception(error)
        except (ValueError, RuntimeError):  # The pool or its executor has ended.
            if self.__broken:
                raise _unusable(self.__broken) from self.__broken
            raise
        future = _Future(inner)
        _unfinished.add(future)
        inner.add_done_callback(lambda inner: self.__settle(future, inner))
        return future

    def __settle(self, future: _Future, inner: Future[Any]) -> None:
        if not self.__broken and not inner.cancelled() and _breaks(inner.exception()):
            self.__break(inner.exception())
        future.follow(inner, self.__broken)
        _unfinished.discard(future)

    def __break(self, cause: BaseException | None) -> None:
        self.__broken = cause
        self.__pool.terminate()

    def map(
        self, fn: Callable[..., Any], *iterables: Iterable[Any], chunksize: int = 1, **options: Any
    ) -> Iterator[Any]:
        if chunksize == 1:  # The live view then has the function's name, and counts its items.
            return concurrent.futures.Executor.map(self, fn, *iterables, **options)
        return super().map(fn, *iterables, chunksize=chunksize, **options)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        try:
            self.__executor.shutdown(wait, cancel_futures=cancel_futures)
        except KeyboardInterrupt:
            self.__pool.terminate()
            raise
        self.__pool.close()
        if wait:
            self.__pool.join()

    def terminate_workers(self) -> None:
        self.__executor.shutdown(wait=False, cancel_futures=True)
        self.__break(BrokenProcessPool("its workers were stopped"))

    kill_workers = terminate_workers

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        if isinstance(error, KeyboardInterrupt):  # The standard one's workers are interrupted too.
            self.__pool.terminate()
        self.shutdown()


@atexit.register
def _finish_submitted_work() -> None:
    """As the standard library does, in a script that ran through."""
    if not kernel.in_kernel() and not isinstance(getattr(sys, "last_value", 0), KeyboardInterrupt):
        concurrent.futures.wait(_unfinished.copy())


os.register_at_fork(after_in_child=_unfinished.clear)
