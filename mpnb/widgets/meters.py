"""Measuring what snapshots leave out: each process's CPU and memory, and shared memory."""

import math
import time
from contextlib import suppress
from dataclasses import replace

import psutil

from mpnb.memory import shared_memory
from mpnb.status import SharedMemory
from mpnb.widgets.polling import Pacer
from mpnb.widgets.scene import Scene, Usage, is_alive

CPU_INTERVAL = 0.5
OWN_MEMORY_BUDGET = 0.004  # Seconds a reading. Each process takes a walk over its page tables.
FIRST_READING_BUDGET = 0.04
HISTORY_POINTS = 400


class _Gauge:
    """One process."""

    def __init__(self, pid: int) -> None:
        self.usage = Usage(None, None)
        self.memory_read = -math.inf
        self._cpu_read: float | None = None
        self._process = psutil.Process(pid)

    def read_cpu(self, now: float) -> None:
        if self._cpu_read is None:
            self._process.cpu_percent()  # The first call only sets the baseline.
            self._cpu_read = now
        elif now - self._cpu_read >= CPU_INTERVAL:
            self.usage = self.usage._replace(cpu=self._process.cpu_percent() / 100)
            self._cpu_read = now

    def read_memory(self, now: float) -> None:
        self.memory_read = now
        # The unique set leaves out pages shared with the fork server or with other workers.
        if own_bytes := self._process.memory_full_info().uss:
            self.usage = self.usage._replace(own_bytes=own_bytes)


class Meters:
    """Adds measurements to scenes, taking each one only as often as it is worth."""

    def __init__(self) -> None:
        self._gauges: dict[int, _Gauge] = {}
        self._memory: SharedMemory | None = None
        self._history: list[tuple[float, float]] = []
        self._shared_pacer = Pacer(0.5, share=0.0025)
        self._own_pacer = Pacer(0.5, share=0.0025)

    def measure(self, scene: Scene, *, final: bool = False) -> Scene:
        """A `final` scene is kept, so its shared memory is fresh and it has no CPU figures."""
        now = time.monotonic()
        alive = self._read_cpu(scene, now)
        unread = [gauge for gauge in alive if gauge.memory_read == -math.inf]
        if unread:
            _read_own_memory(unread, FIRST_READING_BUDGET)
        elif self._own_pacer.due:
            with self._own_pacer.refreshing():
                _read_own_memory(alive, OWN_MEMORY_BUDGET)
        if final or self._shared_pacer.due:
            with self._shared_pacer.refreshing():
                self._read_shared_memory(now)
        return replace(
            scene,
            usage={
                pid: gauge.usage._replace(cpu=None) if final else gauge.usage
                for pid, gauge in self._gauges.items()
            },
            memory=self._memory,
            memory_history=tuple(self._history),
        )

    def _read_cpu(self, scene: Scene, now: float) -> list[_Gauge]:
        """Return the gauges of the processes that are alive on this machine."""
        local = {each.pid: each for each in scene.workers if each.pid and each.host is None}
        self._gauges = {pid: gauge for pid, gauge in self._gauges.items() if pid in local}
        alive = []
        for pid, worker in local.items():
            if is_alive(worker):
                with suppress(psutil.Error):  # It may have gone since the snapshot.
                    if pid not in self._gauges:
                        self._gauges[pid] = _Gauge(pid)
                    self._gauges[pid].read_cpu(now)
                    alive.append(self._gauges[pid])
        return alive

    def _read_shared_memory(self, now: float) -> None:
        self._memory = shared_memory(thorough=False)
        self._history.append((now, self._memory.total_bytes))
        if len(self._history) > HISTORY_POINTS:  # Halve the detail, and keep the peaks.
            first, *middle, last = self._history
            pairs = (middle[start : start + 2] for start in range(0, len(middle), 2))
            self._history = [first, *(max(pair, key=lambda p: p[1]) for pair in pairs), last]


def _read_own_memory(gauges: list[_Gauge], budget: float) -> None:
    """Read as many as the budget allows, the stalest first."""
    deadline = time.thread_time() + budget
    for gauge in sorted(gauges, key=lambda gauge: gauge.memory_read):
        with suppress(psutil.Error):
            gauge.read_memory(time.monotonic())
        if time.thread_time() > deadline:
            break
