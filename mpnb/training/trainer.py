"""What a worker does: an ordinary training loop, on weights that others are changing too."""

import contextlib
import copy
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

import mpnb
from mpnb.training.batches import Batches

Mode = Literal["lock-free", "locked", "averaging"]
Weights = dict[str, Any]
CHECKED_BATCHES = 8


@dataclass(frozen=True)
class Recipe:
    """What to train, and how. Each worker gets a copy, in which the model's weights are shared."""

    model: torch.nn.Module
    loss: Callable[..., torch.Tensor]
    batches: Batches
    optimizer: Callable[..., torch.optim.Optimizer]
    metric: Callable[[Any], Any] | None
    mode: Mode
    average_every: int


class Task(NamedTuple):
    """Batches to train on. When averaging, `merged` counts the updates in the shared weights."""

    numbers: range
    lr: float
    merged: int = 0


class Report(NamedTuple):
    """One worker's account of some updates. `loss` and `staleness` are sums over them."""

    worker: int
    updates: int
    loss: float
    staleness: int
    seconds: float
    weights: Weights | None  # Of the private copy, when averaging.


class Score(NamedTuple):
    """The shared model at one moment, and the seconds that it took to measure."""

    time: float
    updates: int
    metric: float | None
    cost: float


class Check(NamedTuple):
    """A copy of the shared weights, and its loss on the first few batches."""

    updates: int
    loss: float
    weights: Weights
    cost: float  # Seconds.


Request = Task | Literal["measure", "check"]
Answer = Report | Score | Check


class Trainer:
    def __init__(self, recipe: Recipe, counts: NDArray[np.int64], lock: Any) -> None:
        self.recipe = recipe
        self.index = mpnb.worker().index
        self.counts = counts  # Updates by worker. Each writes only its own, so none is lost.
        self.lock = lock or contextlib.nullcontext()
        self.private = recipe.mode == "averaging"
        self.model = copy.deepcopy(recipe.model) if self.private else recipe.model
        # On the shared weights too, but never run: some models can't be copied once they have run.
        tensors = [*recipe.model.parameters(), *recipe.model.buffers()]
        self.template = copy.deepcopy(recipe.model, {id(each): each for each in tensors})
        # The gradients and the optimizer's state are this worker's own.
        self.optimizer = recipe.optimizer(self.model.parameters())
        self.first_lrs = [float(group["lr"]) for group in self.optimizer.param_groups]

    def train(self, numbers: range, lr: float, merged: int) -> Report:
        for group, first in zip(self.optimizer.param_groups, self.first_lrs, strict=True):
            group["lr"] = lr * (first / self.first_lrs[0])
        began, total_loss, staleness = time.monotonic(), 0.0, 0
        if self.private:
            self.model.load_state_dict(self.recipe.model.state_dict())
            seen = merged - int(self.counts[self.index])
        for number in numbers:
            *inputs, target = self.recipe.batches[number]
            self.optimizer.zero_grad()
            if not self.private:
                seen = self.updates_by_others()
            loss = self.recipe.loss(self.model(*inputs), target)  # Reads the weights.
            total_loss += _finite(loss.item(), number, lr)
            loss.backward()
            with self.lock:
                self.optimizer.step()  # Writes the weights.
                staleness += self.updates_by_others() - seen
                self.counts[self.index] += 1
        weights = self.model.state_dict() if self.private else None
        seconds = time.monotonic() - began
        return Report(self.index, len(numbers), total_loss, staleness, seconds, weights)

    def updates_by_others(self) -> int:
        return int(self.counts.sum() - self.counts[self.index])

    def measure(self) -> Score:
        now, updates, value = time.monotonic(), int(self.counts.sum()), None
        if self.recipe.metric:
            # On a copy, so that the weights hold still and the metric can't disturb training.
            with torch.no_grad():
                value = _one_number(self.recipe.metric(copy.deepcopy(self.template).eval()))
        return Score(now, updates, value, time.monotonic() - now)

    def check(self) -> Check:
        began, updates = time.monotonic(), int(self.counts.sum())
        model = copy.deepcopy(self.template)
        weights = copy.deepcopy(model.state_dict())  # Running the model may change its buffers.
        numbers = range(min(CHECKED_BATCHES, self.recipe.batches.per_epoch))
        # These batches may not reach every weight.
        total = math.nan if any(each.isnan().any() for each in model.parameters()) else 0.0
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # The same dropout in every check.
            for number in numbers:
                *inputs, target = self.recipe.batches[number]
                total += self.recipe.loss(model(*inputs), target).item()
        return Check(updates, total / len(numbers), weights, time.monotonic() - began)


def _finite(loss: float, number: int, lr: float) -> float:
    if not math.isfinite(loss):
        raise FloatingPointError(
            f"the run has diverged: the loss is {loss} at batch {number:,}. Try a learning rate "
            f"below {lr:.3g}, or check the data"
        )
    return loss


def _one_number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"metric must return one number, not a {type(value).__name__}") from None


# The pool's initializer and its task. A worker keeps its trainer from one task to the next.

_trainer: Trainer


def set_up(recipe: Recipe, counts: NDArray[np.int64], lock: Any) -> None:
    global _trainer
    _trainer = Trainer(recipe, counts, lock)


def perform(request: Request) -> Answer:
    if isinstance(request, Task):
        return _trainer.train(*request)
    return _trainer.measure() if request == "measure" else _trainer.check()
