"""How other threads wait for the driver."""

import contextlib
import math
import sys
import threading
import time
from collections.abc import Callable

_WAKE_EVERY = 0.2  # A signal that is delivered to another thread would not end the wait.

DRIVER_NAME = "mpnb-driver"


def can_wait() -> bool:
    """False where the driver could never answer: at exit, or in a finalizer in its own thread."""
    return not sys.is_finalizing() and threading.current_thread().name != DRIVER_NAME


class _Clock(threading.local):
    """A timeout does not count the time that its thread spends at a child's breakpoint."""

    stopped_seconds = 0.0

    def now(self) -> float:
        return time.monotonic() - self.stopped_seconds


clock = _Clock()


class Waiters(list[Callable[[], object]]):
    """A list of functions to call once, at the next `wake`.

    Unlike a Condition it has no lock, which an interrupted waiter could leave held.
    """

    __slots__ = ()

    def wake(self) -> None:
        while self:
            try:
                notify = self.pop()
            except IndexError:
                return
            notify()

    def wait_until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Whoever makes the condition true must call `wake` afterwards."""
        deadline = math.inf if timeout is None else clock.now() + timeout
        while not condition():
            lock = threading.Lock()
            lock.acquire()
            self.append(lock.release)
            if not condition() and not self._sleep(lock, deadline):
                return bool(condition())
        return True

    def _sleep(self, lock: threading.Lock, deadline: float) -> bool:
        while (left := deadline - clock.now()) > 0:
            if lock.acquire(timeout=min(left, _WAKE_EVERY)):
                return True
            if not can_wait():
                raise RuntimeError("mpnb can't wait for its workers in a finalizer or at exit")
        with contextlib.suppress(ValueError):
            self.remove(lock.release)
        return False
