"""Threads for the work that must stay out of the driver's: anything that runs the user's code."""

import threading
import traceback
from collections import deque
from collections.abc import Callable

from mpnb._runtime.waiting import Waiters, can_wait

_LINGER_SECONDS = 0.1  # Starting a thread costs more than a quick call does.


class Lane:
    """Runs functions one at a time, in order, in a thread that lasts only while there are any."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._steps: deque[Callable[[], object]] = deque()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._has_steps, self._is_empty = Waiters(), Waiters()

    def add(self, step: Callable[[], object]) -> None:
        with self._lock:
            if self._thread is None:
                thread = threading.Thread(target=self._run, name=self._name, daemon=True)
                thread.start()  # If it fails, the caller hears of it, and no step is left waiting.
                self._thread = thread
            self._steps.append(step)
        self._has_steps.wake()

    def is_current_thread(self) -> bool:
        thread = self._thread
        return thread is not None and thread.ident == threading.get_ident()

    def join(self) -> None:
        """Wait until no step is left."""
        if can_wait() and not self.is_current_thread():
            self._is_empty.wait_until(lambda: not self._steps)

    def _run(self) -> None:
        steps = self._steps
        while True:
            while steps:
                try:
                    steps[0]()
                except BaseException:
                    traceback.print_exc()
                steps.popleft()
            self._is_empty.wake()
            self._has_steps.wait_until(lambda: steps, _LINGER_SECONDS)
            with self._lock:
                if not steps:
                    self._thread = None
                    return
