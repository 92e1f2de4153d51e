"""Checked tasks under random worker kills and interrupts: `make soak`.

Each task counts its runs in a shared array, so a task that runs twice is seen.
"""

import argparse
import contextlib
import faulthandler
import os
import random
import signal
import threading
import time
from collections import Counter
from typing import Any

import numpy as np
import psutil
import torch

import mpnb

HANG_SECONDS = 60
RING = 1 << 16


def task(index: int, tensor: torch.Tensor | None = None) -> Any:
    runs[index % RING] += 1
    if index % 499 == 0:
        time.sleep(0.01)
    if index % 1999 == 0:
        return torch.full((300_000,), float(index))
    return index * 3 if tensor is None else tensor * 3


def is_right(index: int, value: Any) -> bool:
    expected = index if index % 1999 == 0 else index * 3
    return bool((value == expected).all()) if isinstance(value, torch.Tensor) else value == expected


def one_round(pool: mpnb.Pool, style: str, indexes: range) -> list[Any]:
    options: dict[str, Any] = {"return_exceptions": True}
    if style == "map":
        return pool.map(task, indexes, random.choice([None, None, 50]), **options)
    if style == "imap":
        return list(pool.imap(task, iter(indexes), **options))
    if style == "tensors":
        items = [(i, torch.full((4,), i, dtype=torch.int64)) for i in indexes]
        return pool.starmap(task, items, **options)
    return [each.get() for each in [pool.apply_async(task, (i,), **options) for i in indexes]]


class Chaos(threading.Thread):
    """Kills workers at any moment, and interrupts the main thread while that is allowed."""

    def __init__(self, pool: mpnb.Pool, counts: Counter[str]) -> None:
        super().__init__(daemon=True)
        self.pool, self.counts = pool, counts
        self.stop = threading.Event()
        self.may_interrupt = False
        signal.signal(signal.SIGINT, self.on_interrupt)

    def on_interrupt(self, *_: object) -> None:
        if self.may_interrupt:
            self.may_interrupt = False
            raise KeyboardInterrupt

    def run(self) -> None:
        while not self.stop.wait(random.expovariate(1 / 0.04)):
            if random.random() < 0.45:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
                continue
            worker = random.choice(self.pool.status().workers)
            # Three kills of a worker that has yet to start are, rightly, an error.
            if worker.pid and worker.state in ("idle", "running"):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(worker.pid, signal.SIGKILL)
                    self.counts["kills"] += 1


def soak(tasks: int, faults: int) -> None:
    me, counts = psutil.Process(), Counter[str]()
    samples = []
    start, index = time.monotonic(), 0
    with mpnb.Pool(3, show=False) as pool:
        chaos = Chaos(pool, counts)
        chaos.start()
        while counts["checked"] < tasks or min(counts["kills"], counts["interrupts"]) < faults:
            faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
            style = random.choice(["map", "imap", "tensors", "apply"])
            indexes = range(index, index + random.randint(1, 300 if style == "tensors" else 3000))
            index = indexes.stop
            runs[:] = 0
            try:
                chaos.may_interrupt = True
                results = dict(enumerate(one_round(pool, style, indexes)))
                chaos.may_interrupt = False
            except KeyboardInterrupt:
                counts["interrupts"] += 1
                results = {}
                pool.cancel()  # Calls to apply_async outlive an interrupt.
                while any(worker.state == "running" for worker in pool.status().workers):
                    time.sleep(0.001)
            assert runs.max() <= 1, "a task ran twice"
            for offset, value in results.items():
                if isinstance(value, mpnb.WorkerDied):
                    counts["reported lost"] += 1
                else:
                    assert is_right(indexes[offset], value), (indexes[offset], value)
                    assert runs[indexes[offset] % RING] == 1
                    counts["checked"] += 1
            samples.append((me.memory_full_info().uss >> 20, me.num_fds(), me.num_threads()))
        chaos.stop.set()
        chaos.join()
    faulthandler.cancel_dump_traceback_later()
    print(dict(counts), f"in {time.monotonic() - start:.0f} s")
    quarters = [np.median(part, axis=0) for part in np.array_split(np.array(samples), 4)]
    for column, name in enumerate(["MiB", "descriptors", "threads"]):
        print(f"{name} by quarter:", *(int(quarter[column]) for quarter in quarters))
    assert (quarters[3] <= quarters[1] + [20, 8, 1]).all(), "resources grew"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=1_000_000)
    parser.add_argument("--faults", type=int, default=500, help="kills, and as many interrupts")
    arguments = parser.parse_args()
    runs = mpnb.share(np.zeros(RING, np.uint8))
    soak(arguments.tasks, arguments.faults)
