"""The one thread that refreshes every live view, and lives only while there is one."""

import logging
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

INTERVAL = 0.2
MAX_SLOWDOWN = 50

log = logging.getLogger("mpnb")


class Polled(Protocol):
    def poll(self) -> bool:
        """Refresh, and tell whether to go on."""


class Pacer:
    """Spaces out a chore to keep it within a share of one core. The shares add up to 1.8%."""

    def __init__(self, interval: float = INTERVAL, share: float = 0.006, memory: int = 3) -> None:
        self.interval = interval
        self._share = share
        self._next = 0.0
        # The least of the latest counts: others may include imports, or chores paced apart.
        self._costs = deque([0.0], maxlen=memory)

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._next

    @contextmanager
    def refreshing(self) -> Iterator[None]:
        began = time.thread_time()
        yield
        self._costs.append(time.thread_time() - began)
        pause = max(self.interval, min(self._costs) / self._share)
        self._next = time.monotonic() + min(pause, self.interval * MAX_SLOWDOWN)


class Poller:
    def __init__(self) -> None:
        self._lock = threading.Lock()  # Never held while a view or a source runs.
        self._views: dict[Polled, object] = {}
        self._hurry = threading.Event()
        self._thread: threading.Thread | None = None

    def add(self, view: Polled, *, hurry: bool = False) -> None:
        with self._lock:
            # A new ticket each time, so that a view added while it is bowing out stays.
            self._views[view] = object()
            if self._thread is None or not self._thread.is_alive():
                self._thread = threading.Thread(target=self._run, name="mpnb-views", daemon=True)
                self._thread.start()
        if hurry:
            self._hurry.set()

    def poll_now(self, view: Polled) -> None:
        """Refresh one view from the calling thread."""
        ticket = self._views.get(view)
        try:
            wanted = view.poll()
        except Exception:
            log.exception("mpnb's live view failed. The work itself goes on.")
            wanted = False
        with self._lock:
            if not wanted and ticket is not None and self._views.get(view) is ticket:
                del self._views[view]
                if not self._views:
                    self._hurry.set()

    def _run(self) -> None:
        while True:
            self._hurry.wait(INTERVAL)
            self._hurry.clear()
            with self._lock:
                views = list(self._views)
                if not views:
                    self._thread = None
                    return
            while views:
                self.poll_now(views.pop(0))


poller = Poller()
