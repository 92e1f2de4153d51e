"""One view over time: when it appears, which work it covers, and when it becomes a summary."""

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

from mpnb._compat.kernel import Cell
from mpnb.status import Status
from mpnb.widgets.polling import INTERVAL, Pacer, poller
from mpnb.widgets.scene import Recorder, Scene, is_alive

APPEAR_AFTER = 0.5  # Seconds of work without a break.
LINGER = 1.0  # A pause shorter than this, between the calls of a loop, keeps the view live.
IDLE_INTERVAL = 1.0


class Source(Protocol):
    """Something to watch. It may also have `cancel()`, `resize(n)` and `restart()`."""

    def status(self) -> Status: ...


class Screen(Protocol):
    """Where a board shows. After `finish`, `draw` brings the live view back."""

    def draw(self, scene: Scene, busy: Sequence[Source]) -> None: ...

    def finish(self, scene: Scene) -> None: ...

    def move_to(self, cell: Cell) -> None: ...


class Board:
    """Follows the jobs that `recorder` picks, in any number of sources.

    A `standing` board stays live between jobs, for as long as its sources have processes.
    """

    def __init__(
        self,
        make_screen: Callable[[Cell], Screen],
        recorder: Recorder,
        *,
        standing: bool = False,
    ) -> None:
        self.cell = Cell()
        self.recorder = recorder
        self.resting = False
        self.last_active = time.monotonic()
        self._make_screen = make_screen
        self._standing = standing
        self._screen: Screen | None = None
        self._pacer = Pacer(share=0.004)
        self._lock = threading.Lock()
        # `submit` takes no lock, as its caller may hold one that `status()` needs.
        self._arrivals: deque[Source] = deque()
        self._announced: int | None = None  # The id of the last arrival, until it is taken.
        self._known: dict[weakref.ref[Source], None] = {}
        # A source is held until its work is seen to end. Otherwise a pool that is used in one
        # expression would be gone before its last snapshot.
        self._held: dict[weakref.ref[Source], Source] = {}
        self._busy_since: float | None = None
        self._reruns: deque[Cell] = deque()
        self._forced = self._changed = self._sealed = self._ending = self._broken = False

    @property
    def busy(self) -> bool:
        return bool(self._held)

    def submit(self, source: Source, force: bool) -> None:
        if id(source) == self._announced or self._broken:
            return
        # Looking at once lets go of the pool before this one, in a loop that makes many.
        hurry = bool(self._arrivals or self._known) and weakref.ref(source) not in self._known
        hurry |= force and not self._forced
        self._forced |= force
        self.resting = False
        self.last_active = time.monotonic()
        self._busy_since = self._busy_since or self.last_active
        self._announced = id(source)
        self._arrivals.append(source)
        poller.add(self, hurry=hurry)

    def seal(self) -> None:
        """Its cell is over, so the summary need not wait for more calls."""
        self._sealed = self._ending = True

    def rerun(self, cell: Cell) -> None:
        """Its cell is running again, which wiped the output. Go on there, with the new work too."""
        self.cell, self._sealed = cell, False
        self.recorder.cells.append(str(cell.id))
        self._reruns.append(cell)

    def poll(self) -> bool:
        with self._lock:
            try:
                return not self._broken and self.cell.run(self._refresh)
            except Exception:
                self._broken = True
                self._held.clear()
                self._arrivals.clear()
                raise

    def _refresh(self) -> bool:
        newcomers, ending = self._take_arrivals(), self._ending
        while self._reruns:
            cell = self._reruns.popleft()
            if self._screen:
                self._screen.move_to(cell)
        if self._pacer.due:
            with self._pacer.refreshing():
                self._take_snapshots()
                self._show()
        elif newcomers or ending:
            self._take_snapshots()
            if ending and not self._held:
                self._show()
        if ending:
            self._ending = False
        # A job that was submitted as its cell ended may be listed only a moment later.
        return not (self.resting and self._quiet)

    @property
    def _quiet(self) -> bool:
        return time.monotonic() - self.last_active >= LINGER

    def _take_arrivals(self) -> bool:
        """Tell whether any of them is new to this board."""
        known = len(self._known)
        while self._arrivals:
            source = self._arrivals.popleft()
            self._announced = None
            key = weakref.ref(source)
            self._known.pop(key, None)  # The latest to be used comes last.
            self._known[key], self._held[key] = None, source
            self._changed = True
        return len(self._known) > known

    def _take_snapshots(self) -> None:
        busy = {}
        for key in self._known:
            source = key()
            if source is not None and self.recorder.record(key, source.status()):
                busy[key] = source
        for key in self.recorder.retire(key for key in self._known if key not in busy):
            del self._known[key]
        self._held = busy
        if busy:
            self._changed = True
            self.last_active = time.monotonic()
            self._busy_since = self._busy_since or self.last_active

    def _show(self) -> None:
        scene = self.recorder.scene()
        living = [source for key in self._known if (source := key())] if self._standing else []
        if living and any(map(is_alive, scene.workers)):
            scene = replace(scene, standing=True)
        self._pacer.interval = IDLE_INTERVAL if scene.standing and not self._held else INTERVAL

        worked = self.last_active - (self._busy_since or self.last_active)
        # No traceback tells of a failure in the background.
        unheard = any(job.state == "failed" and job.background for job in scene.jobs)
        if self._screen is None and (self._forced or unheard or worked >= APPEAR_AFTER):
            self._screen = self._make_screen(self.cell)
        if not self._changed:
            self._busy_since = None

        over = (self._sealed or self._quiet) and not self._held and not scene.standing
        if self._screen and not over:
            self._screen.draw(scene, living or list(self._held.values()))
        elif self._screen and (self._changed or not self.resting):
            self._screen.finish(scene)
        self._changed = False
        self.resting = over
