"""A pool as a `concurrent.futures.Executor`."""

import concurrent.futures
import threading
from collections.abc import Callable
from typing import Any

from mpnb._pool.results import AsyncResult
from mpnb._runtime import driver
from mpnb._runtime.lanes import Lane
from mpnb._tracebacks import drop_own_frames
from mpnb.errors import CancelledError


class _Future(concurrent.futures.Future[Any]):
    call: AsyncResult[Any]

    def cancel(self) -> bool:
        """As with any executor, only a call that has not been handed to a worker is cancelled."""
        return (self.call._cancel(even_running=False) and super().cancel()) or self.cancelled()

    def copy_outcome(self) -> None:
        try:
            value = self.call.get()
        except CancelledError:
            super().cancel()
            self.set_running_or_notify_cancel()
        except BaseException as error:
            drop_own_frames(error)
            self.set_exception(error)
        else:
            self.set_result(value)


def _withdraw(futures: list[_Future]) -> list[_Future]:
    """From the last, since a worker that is free would be given the first of those left."""
    return [each for each in reversed(futures) if each.call._cancel(even_running=False)]


class PoolExecutor(concurrent.futures.Executor):
    def __init__(self, apply_async: Callable[..., AsyncResult[Any]]) -> None:
        self._apply_async = apply_async
        self._unfinished: dict[_Future, None] = {}
        self._callbacks = Lane(
            "mpnb-futures"
        )  # Not the pool's, whose callbacks may wait for a future.
        self._open = True
        self._lock = threading.RLock()

    def submit(self, fn: Any, /, *args: Any, **kwargs: Any) -> concurrent.futures.Future[Any]:
        with self._lock:
            if not self._open:
                raise RuntimeError("cannot schedule new futures after shutdown")
            future = _Future()
            future.call = self._apply_async(fn, args, kwargs)
            self._unfinished[future] = None
            future.add_done_callback(self._unfinished.pop)  # type: ignore[arg-type]
        future.call._when_ready(lambda: self._callbacks.add(future.copy_outcome))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._lock:
            self._open = False
            futures = list(self._unfinished)
        if cancel_futures:
            # In one turn of the driver, so that none starts meanwhile.
            withdrawn = driver.current().run(_withdraw, futures)
            for future in withdrawn:
                concurrent.futures.Future.cancel(future)
        if wait:
            concurrent.futures.wait(futures)
            self._callbacks.join()
