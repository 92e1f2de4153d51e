"""`map` and `starmap`, on a default pool that stays warm."""

import os
import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from mpnb._os import forkserver
from mpnb._tracebacks import without_own_frames
from mpnb.pool import Pool

T = TypeVar("T")

_pool: Pool | None = None
_lock = threading.RLock()


def running_default_pool() -> Pool | None:
    pool = _pool
    return pool if pool and pool.is_running() else None


def default_pool(processes: int | None = None) -> Pool:
    """The pool behind `map`, `starmap` and the magics; resized, if `processes` is given."""
    global _pool
    with _lock:
        pool = running_default_pool()
        if pool is None:
            pool = _pool = Pool(processes)
        elif processes is not None:
            pool.resize(processes)
        return pool


def stop_default_pool() -> None:
    global _pool
    with _lock:
        pool, _pool = _pool, None
    if pool:
        pool.terminate()


def shut_down() -> None:
    """Stop the default pool, and the fork server once nothing else uses it."""
    stop_default_pool()
    forkserver.release_shared_server()


@without_own_frames
def map(func: Callable[[Any], T], iterable: Iterable[Any], *args: Any, **options: Any) -> list[T]:
    """`Pool.map` on the default pool."""
    return default_pool().map(func, iterable, *args, **options)


@without_own_frames
def starmap(func: Callable[..., T], iterable: Iterable[Any], *args: Any, **options: Any) -> list[T]:
    """`Pool.starmap` on the default pool."""
    return default_pool().starmap(func, iterable, *args, **options)


def _after_fork() -> None:
    global _pool, _lock
    _pool, _lock = None, threading.RLock()


os.register_at_fork(after_in_child=_after_fork)
