"""The one thread that does all of this process's talking to children.

Other threads hand it functions. So engine state needs no locks, and a KeyboardInterrupt, which
lands only in the main thread, can never leave it half changed. It does I/O and scheduling only:
whatever may run the user's code, as pickling does, happens in the caller's thread or in a `Lane`.
"""

import contextlib
import heapq
import itertools
import os
import select
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from mpnb._os import system
from mpnb._runtime.waiting import DRIVER_NAME, Waiters

T = TypeVar("T")
Handler = Callable[[], object]

READ, WRITE = select.POLLIN, select.POLLOUT


class Driver:
    def __init__(self) -> None:
        self._calls: deque[tuple[Callable[..., Any], tuple[Any, ...]]] = deque()
        self._timers: list[tuple[float, int, Handler]] = []
        self._timer_ids = itertools.count()
        self._readers: dict[int, Handler] = {}
        self._writers: dict[int, Handler] = {}
        self._poller, self._time_unit = system.poller()
        self._asleep = False
        self.forked = False
        self._alarm, self._bell = os.pipe()
        os.set_blocking(self._bell, False)
        self.watch(self._alarm, self._silence)
        self._thread = threading.Thread(target=self._loop, name=DRIVER_NAME, daemon=True)
        self._thread.start()

    # For any thread.

    def call(self, function: Callable[..., Any], *args: Any) -> None:
        """Run a function in the driver's thread, soon. Safe in a finalizer."""
        self._calls.append((function, args))
        if self._asleep:
            self.wake()

    def call_when_awake(self, function: Callable[..., Any], *args: Any) -> None:
        """Without waking the driver, and not if the same call is the last one waiting."""
        try:
            if self._calls[-1] == (function, args):
                return
        except IndexError:
            pass
        self._calls.append((function, args))

    def wake(self) -> None:
        if self._asleep and not self.forked:
            with contextlib.suppress(BlockingIOError):
                os.write(self._bell, b"!")

    def run(self, function: Callable[..., T], *args: Any) -> T:
        """Run a function in the driver's thread, and wait for its result."""
        self.check_usable()
        if self.is_current_thread():
            return function(*args)
        outcome: list[Any] = []
        done = Waiters()

        def attempt() -> None:
            try:
                outcome[:] = function(*args), None
            except BaseException as error:
                outcome[:] = None, error
            done.wake()

        self.call(attempt)
        done.wait_until(lambda: outcome)
        if outcome[1] is not None:
            raise outcome.pop()
        return outcome[0]  # type: ignore[no-any-return]

    def is_current_thread(self) -> bool:
        return threading.get_ident() == self._thread.ident

    def check_usable(self) -> None:
        if self.forked:
            raise RuntimeError(
                "this belongs to the process that made it; a forked child can't use it"
            )

    # For the driver's thread.

    def call_at(self, when: float, handler: Handler) -> None:
        heapq.heappush(self._timers, (when, next(self._timer_ids), handler))

    def watch(self, fd: int, on_readable: Handler) -> None:
        self._readers[fd] = on_readable
        self._poller.register(fd, READ)

    def watch_writable(self, fd: int, on_writable: Handler | None) -> None:
        if on_writable:
            self._writers[fd] = on_writable
        elif self._writers.pop(fd, None) is None:
            return
        self._poller.modify(fd, READ | WRITE if on_writable else READ)

    def forget(self, fd: int) -> None:
        self._writers.pop(fd, None)
        if self._readers.pop(fd, None):
            self._poller.unregister(fd)

    def _silence(self) -> None:
        os.read(self._alarm, 4096)

    def _loop(self) -> None:
        while True:
            self._turn(self._sleep())

    def _sleep(self) -> list[tuple[int, int]]:
        calls, timers = self._calls, self._timers
        self._asleep = True
        if calls:
            timeout: float | None = 0
        elif timers:
            timeout = min(max(0.0, timers[0][0] - time.monotonic()), 3600) * self._time_unit
        else:
            timeout = None
        events: list[tuple[int, int]] = self._poller.poll(timeout)
        self._asleep = False
        return events

    def _turn(self, events: list[tuple[int, int]]) -> None:
        calls, timers = self._calls, self._timers
        # Calls come first, so that work submitted meanwhile is known when a worker comes free.
        for _ in range(len(calls)):
            function, args = calls.popleft()
            _guarded(function, *args)
        for fd, event in events:
            if event & WRITE and (handler := self._writers.get(fd)):
                _guarded(handler)
            # The descriptor may have been closed and reused since, so handlers never block.
            if event & ~WRITE and (handler := self._readers.get(fd)):
                _guarded(handler)
        while timers and timers[0][0] <= time.monotonic():
            _guarded(heapq.heappop(timers)[2])


def _guarded(function: Callable[..., Any], *args: Any) -> None:
    """A bug must not become a hang: the method's owner is told, and fails what it has in hand."""
    try:
        function(*args)
    except BaseException as error:
        try:
            function.__self__.crashed(error)  # type: ignore[attr-defined]
        except BaseException:
            traceback.print_exc()


def current() -> Driver:
    global _driver
    if _driver is None:
        with _lock, system.naming_the_descriptor_limit():
            _driver = _driver or Driver()
    return _driver


def _after_fork() -> None:
    global _driver, _lock
    if _driver:
        _driver.forked = True
    _driver, _lock = None, threading.Lock()


_driver: Driver | None = None
_lock = threading.Lock()
os.register_at_fork(after_in_child=_after_fork)
