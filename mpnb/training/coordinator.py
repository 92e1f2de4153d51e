"""Dealing out the batches. Each goes to exactly one worker, however many there are."""

import contextlib
import math
import queue
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

import mpnb
from mpnb.training import trainer
from mpnb.training.guard import Guard
from mpnb.training.history import Recorder
from mpnb.training.trainer import Check, Recipe, Request, Score, Task, Weights

MAX_WORKERS = 128
CACHE_LINE = 128  # Bytes. Counters that shared a line would make the cores fight over it.
TASK_SECONDS = 0.03  # Long beside the cost of a task, and short enough that controls feel instant.


class Coordinator:
    """Runs in one thread of the caller's process, which calls `advance` until it has had enough."""

    def __init__(
        self, recipe: Recipe, total: int | None, workers: int, lr: float, threads: int
    ) -> None:
        self.recorder = Recorder()
        self.guard: Guard | None = None  # Until the first check.
        self.counts = mpnb.share(np.zeros((MAX_WORKERS, CACHE_LINE // 8), np.int64))[:, 0]
        lock = mpnb.Lock() if recipe.mode == "locked" else None
        self.pool = mpnb.Pool(
            workers, trainer.set_up, (recipe, self.counts, lock), threads=threads, show=False
        )
        self._recipe, self._workers, self._lr = recipe, workers, lr
        self._dealt, self._total = 0, math.inf if total is None else total
        self._task_size = 1
        # One call for the whole run, so the workers keep the notebook as it is now.
        self._tasks: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
        self._results = self.pool.imap_unordered(trainer.perform, iter(self._tasks.get, None), 1)
        self._pending = 0
        self._asked: set[Request] = set()

    @property
    def has_batches(self) -> bool:
        return self._dealt < self._total

    def advance(self, workers: int, lr: float) -> None:
        """Train for a moment."""
        self._lr = lr
        if workers != self._workers:
            self._collect_all()
            with contextlib.suppress(ValueError):  # Terminated: the next result will say so.
                self.pool.resize(workers)
            self._workers = workers
        if self.recorder.is_due:
            self._ask("measure")
        if self.guard and self.guard.is_due:
            self._ask("check")
        if self._recipe.mode == "averaging":
            self._collect_all()
            self._train_copies()
        else:
            self._train_shared()

    def settle(self) -> None:
        """Let the workers finish what they were given, and record where that leaves the model."""
        self._collect_all()
        if self.recorder.has_news:
            self._ask("measure")
        self._ask("check")
        self._collect_all()

    def close(self) -> None:
        self._tasks.put(None)
        self.pool.terminate()

    def _train_shared(self) -> None:
        """No worker waits for another, and each has its next task lined up."""
        while self.has_batches and self._pending < 2 * self._workers:
            # Smaller tasks near the end, so that the workers finish together.
            size = min(self._task_size, (self._total - self._dealt) / self._workers)
            self._submit(Task(self._deal(math.ceil(size)), self._lr))
        self._collect()

    def _train_copies(self) -> None:
        """One round: all workers start from the shared weights, which then become their mean."""
        numbers = self._deal(self._recipe.average_every * self._workers)
        for first in range(min(self._workers, len(numbers))):
            self._submit(Task(numbers[first :: self._workers], self._lr, numbers.start))
        reports = self._collect_all()
        shares = [report.updates / len(numbers) for report in reports]
        self._recipe.model.load_state_dict(average([each.weights for each in reports], shares))

    def _deal(self, count: int) -> range:
        first, self._dealt = self._dealt, int(min(self._dealt + count, self._total))
        return range(first, self._dealt)

    def _ask(self, request: Request) -> None:
        if request not in self._asked:
            self._asked.add(request)
            self._submit(request)

    def _submit(self, request: Request) -> None:
        self._tasks.put(request)
        self._pending += 1

    def _collect(self) -> Any:
        result = next(self._results)
        self._pending -= 1
        if isinstance(result, Score):
            self._asked.remove("measure")
            self.recorder.sample(result, self._workers, self._lr)
        elif isinstance(result, Check):
            self._asked.remove("check")
            self.guard = self.guard or Guard(result)
            self.guard.add(result)
        else:
            self.recorder.add(result)
            self._task_size = math.ceil(TASK_SECONDS * result.updates / result.seconds)
        return result

    def _collect_all(self) -> list[Any]:
        return [self._collect() for _ in range(self._pending)]


def average(copies: Sequence[Weights], shares: Sequence[float]) -> Weights:
    """The weighted mean of `state_dict`s. Counters and other extras are those of the first."""
    mean = copies[0]
    for name, first in mean.items():
        values = [each[name] for each in copies]
        numeric = torch.is_tensor(first) and (first.is_floating_point() or first.is_complex())
        # Rounding would make frozen weights drift.
        if numeric and not all(torch.equal(first, value) for value in values[1:]):
            mean[name] = sum(share * value for share, value in zip(shares, values, strict=True))
    return mean
