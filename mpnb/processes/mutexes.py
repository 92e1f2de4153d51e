"""What a `Lock` or an `RLock` is made of. It outlives a holder that is killed.

A semaphore can't say who took it. Here taking the lock is writing one's pid in shared memory, so
there is no moment at which it is held by no one in particular.
"""

import ctypes
import errno
import functools
import os
import threading
import time
import warnings
from collections.abc import Callable
from typing import Any

from mpnb._compat import multiprocessing_internals
from mpnb._os import system
from mpnb.processes import semaphores

_PID, _THREAD, _DEPTH = range(3)  # Of the holder. The pid is 0 while there is none.
_SUSPECT_AFTER = 0.05  # Seconds of waiting, after which the holder may be dead.

_pthread = ctypes.PyDLL(None)  # These calls never wait, so they keep the GIL.


class _RobustGuard:
    """Lets one thread at a time run a few lines. Linux frees it if that thread is killed."""

    def __init__(self, memory: semaphores.Numbers | None = None) -> None:
        self._memory = memory or semaphores.Numbers.create(8)
        self._mutex = ctypes.c_void_p(self._memory.address)
        if memory is None:
            attributes = ctypes.create_string_buffer(16)
            _pthread.pthread_mutexattr_init(attributes)
            _pthread.pthread_mutexattr_setpshared(attributes, 1)
            _pthread.pthread_mutexattr_setrobust(attributes, 1)
            _pthread.pthread_mutexattr_settype(attributes, 1)  # Recursive, for a signal handler.
            _pthread.pthread_mutex_init(self._mutex, attributes)

    def __reduce__(self) -> Any:
        return _RobustGuard, (self._memory,)

    def run(self, step: Callable[[], Any]) -> Any:
        try:
            while (error := _pthread.pthread_mutex_trylock(self._mutex)) == errno.EBUSY:
                time.sleep(1e-5)
            if error == errno.EOWNERDEAD:
                _pthread.pthread_mutex_consistent(self._mutex)
            elif error:
                raise OSError(error, os.strerror(error))
            return step()
        finally:
            _pthread.pthread_mutex_unlock(self._mutex)  # It refuses a thread that lacks it.


class _PortableGuard:
    """The same, except that a kill within those few lines leaves it taken."""

    def __init__(self) -> None:
        self._turn = semaphores.create(1)

    def run(self, step: Callable[[], Any]) -> Any:
        with self._turn:
            return step()


class Mutex(multiprocessing_internals.LikeSemLock):
    def __init__(self, recursive: bool) -> None:
        self._recursive = recursive
        self._holder = semaphores.Numbers.create(3)
        self._guard = _RobustGuard() if system.LINUX else _PortableGuard()
        self._bell = semaphores.Bell()

    def acquire(self, block: bool = True, timeout: float | None = None) -> bool:
        holder = self._holder.view
        if self._recursive and self.is_mine():
            holder[_DEPTH] += 1
            return True
        was_mine = self.is_mine()
        try:
            return self._guard.run(self._take) or self._wait(timeout if block else 0)
        except BaseException:  # An interrupt must not leave it held.
            if self.is_mine() and not was_mine:
                self.release()
            raise

    def _take(self, instead_of: int = 0) -> bool:
        holder = self._holder.view
        if holder[_PID] not in (0, instead_of):
            return False
        holder[_THREAD], holder[_DEPTH] = threading.get_ident(), 1
        holder[_PID] = os.getpid()
        return True

    def _wait(self, timeout: float | None) -> bool:
        suspect_from = time.monotonic() + min(_SUSPECT_AFTER, 1 if timeout is None else timeout)

        def take() -> bool:
            pid = self._holder.view[_PID]
            if not pid:
                return bool(self._guard.run(self._take))
            if time.monotonic() < suspect_from or system.is_alive(pid):
                return False
            if taken := self._guard.run(functools.partial(self._take, pid)):
                warnings.warn(
                    f"process {pid} ended while it held a lock, which has been released; "
                    "what the lock guards may be half changed",
                    RuntimeWarning,
                    stacklevel=1,
                )
            return bool(taken)

        return self._bell.wait_for(take, timeout)

    def release(self) -> None:
        holder = self._holder.view
        if self._recursive and not self.is_mine():
            raise AssertionError("attempt to release recursive lock not owned by thread")
        if not holder[_PID]:
            raise ValueError("semaphore or lock released too many times")
        if holder[_DEPTH] > 1:
            holder[_DEPTH] -= 1
            return
        try:
            self._guard.run(self._free)
        except BaseException:
            if self.is_mine():
                self._guard.run(self._free)
            raise
        self._bell.ring()

    def _free(self) -> None:
        self._holder.view[_PID] = 0

    def __enter__(self) -> bool:
        return self.acquire()

    def __exit__(self, *error: object) -> None:
        self.release()

    def is_mine(self) -> bool:
        holder = self._holder.view
        return holder[_PID] == os.getpid() and holder[_THREAD] == threading.get_ident()

    def depth_here(self) -> int:
        holder = self._holder.view
        return holder[_DEPTH] if holder[_PID] == os.getpid() else 0

    def is_held(self) -> bool:
        pid = self._holder.view[_PID]
        return bool(pid) and system.is_alive(pid)
