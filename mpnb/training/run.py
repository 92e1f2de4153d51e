"""Training in the background, and the controls on it."""

import contextlib
import copy
import math
import numbers
import threading
import weakref
from collections.abc import Generator
from typing import Any, Literal, Self

from mpnb import _checks
from mpnb.errors import CancelledError
from mpnb.training.coordinator import MAX_WORKERS, Coordinator
from mpnb.training.history import Sample
from mpnb.training.trainer import Recipe

State = Literal["ready", "running", "paused", "stopped", "done", "failed"]
Wish = Literal["run", "pause", "stop"]

TERMINATED = "The workers were stopped from outside, as by `%mpnb stop`. The weights are kept."
STALLED = (
    "The loss is no lower than at the start, so the run has diverged or is not learning. "
    "Reset it, and try another learning rate."
)
WATCH_INTERVAL = 0.2  # Seconds between a paused run's looks at its pool.
STOP_PATIENCE = 3.0  # Seconds for workers to finish their updates before they are killed.

_started: "weakref.WeakSet[HeadlessRun]" = weakref.WeakSet()


class _AttributesWithRun(dict[str, object]):
    """Of an error, which must still pickle when a pool's task raises it. The run stays behind."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ({name: value for name, value in self.items() if name != "run"},)


class HeadlessRun:
    """A run without its panel. `workers` and `lr` may be assigned while it trains."""

    def __init__(
        self,
        recipe: Recipe,
        epochs: int | None,
        workers: int,
        lr: float,
        threads: int,
        label: str | None,
    ) -> None:
        self.model, self.mode = recipe.model, recipe.mode
        self.total_updates = None if epochs is None else epochs * recipe.batches.per_epoch
        self.state: State = "ready"
        self.error: BaseException | None = None
        self.name = label or recipe.mode
        self._recipe, self._threads, self._label = recipe, threads, label
        self._ending = ""
        self._wish: Wish = "run"
        self._changed = threading.Condition()
        self._coordinator: Coordinator | None = None
        self._workers: int
        self._lr: float
        self.workers, self.lr = workers, lr
        self._take_model()
        self._first_weights = copy.deepcopy(self.model.state_dict())

    @property
    def workers(self) -> int:
        return self._workers

    @workers.setter
    def workers(self, count: int) -> None:
        count = _checks.process_count("workers", count)
        if count > MAX_WORKERS:
            raise ValueError(f"workers must be at most {MAX_WORKERS}, not {count}")
        self._workers = count
        self._redraw()

    @property
    def lr(self) -> float:
        """The first parameter group's learning rate. Other groups keep their ratio to it."""
        return self._lr

    @lr.setter
    def lr(self, value: float) -> None:
        if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
            raise ValueError(f"lr must be a finite number, 0 or more, not {value!r}")
        self._lr = float(value)
        self._redraw()

    @property
    def label(self) -> str:
        return self._label or f"{self.mode}, {self.workers} worker{'s' * (self.workers > 1)}"

    @property
    def note(self) -> str:
        """What `state` leaves unsaid: why it stopped, which weights are kept, or that it stalls."""
        guard = self._coordinator and self._coordinator.guard
        return self._ending or (STALLED if guard and guard.is_stalled else "")

    @property
    def updates(self) -> int:
        """Optimizer steps so far, by all workers together."""
        return int(self._coordinator.counts.sum()) if self._coordinator else 0

    @property
    def history(self) -> tuple[Sample, ...]:
        """The first sample is from before training. After a pause or the end, the last is exact."""
        return tuple(self._coordinator.recorder.samples) if self._coordinator else ()

    def start(self) -> None:
        """Begin training. Any other run on the same model is stopped first."""
        if self.state != "ready":
            raise RuntimeError(f"this run is {self.state}; reset() it before starting it again")
        self._take_model()
        self._coordinator = coordinator = Coordinator(
            self._recipe, self.total_updates, self.workers, self.lr, self._threads
        )
        self._wish = "run"
        self._enter("running")
        _started.add(self)
        threading.Thread(
            target=self._train, args=(coordinator,), name="mpnb-hogwild", daemon=True
        ).start()

    def pause(self, wait: bool = True) -> None:
        """Hold training. With `wait`, the weights have stopped changing when this returns."""
        self._ask("pause")
        if wait:
            self._wait_while("running")
        self._raise_error()

    def resume(self) -> None:
        """Go on after `pause`."""
        self._raise_error()
        with self._changed:
            if self.state in ("ready", "stopped"):
                raise RuntimeError(f"this run is {self.state}, so there is nothing to resume")
            self._ask("run")
            if self.state == "paused":
                self._enter("running")

    def stop(self) -> None:
        """End training and its workers. The model keeps what it has learned."""
        self._halt()
        self._raise_error()

    def reset(self) -> None:
        """Stop, put back the weights that the model began with, and clear the history."""
        self._take_model()
        self.model.load_state_dict(self._first_weights)
        self._coordinator = self.error = None
        self._ending = ""
        self._enter("ready")

    def wait(self, timeout: float | None = None) -> Self:
        """Wait for the end, and raise any error. An interrupt leaves it running."""
        if not self._wait_while("running", timeout=timeout):
            raise TimeoutError(f"the run did not end within {timeout} seconds")
        if self.state in ("ready", "paused"):
            how = "start" if self.state == "ready" else "resume"
            raise RuntimeError(f"this run is {self.state}, so it would never end; {how}() it first")
        self._ended()
        self._raise_error()
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        """Like `wait`, but the panel's controls work meanwhile."""
        import asyncio

        while self.state in ("ready", "running", "paused"):
            yield from asyncio.sleep(0.05).__await__()
        return self.wait()

    def __repr__(self) -> str:
        summary = f"<mpnb Hogwild run: {self.label}, {self.state}, {self.updates:,} updates>"
        return f"{summary} {self.note}".rstrip()

    def _train(self, coordinator: Coordinator) -> None:
        """The background thread."""
        try:
            with contextlib.closing(coordinator):
                outcome = self._train_to_the_end(coordinator)
        except BaseException as error:
            outcome = self._fail(error, coordinator)
        self._enter(outcome)

    def _train_to_the_end(self, coordinator: Coordinator) -> State:
        try:
            coordinator.settle()
            while coordinator.has_batches and self._hold_while_paused(coordinator):
                coordinator.recorder.resume_clock()
                while self._wish == "run" and coordinator.has_batches:
                    coordinator.advance(self.workers, self.lr)
                coordinator.settle()
        except CancelledError:
            if coordinator.pool.is_running():
                raise
            self._ending = TERMINATED * (self._wish != "stop")
            return "stopped"
        assert coordinator.guard
        coordinator.guard.raise_if_diverged()
        return "stopped" if coordinator.has_batches else "done"

    def _fail(self, error: BaseException, coordinator: Coordinator) -> State:
        """The workers are gone, so nothing else writes to the weights."""
        self._ending = "The model has the weights that it began with."
        if good := coordinator.guard and coordinator.guard.good:
            if good.updates:
                self._ending = f"The model has its last good weights, from update {good.updates:,}."
            try:
                self.model.load_state_dict(good.weights)
            except Exception as problem:  # The user has rebuilt the model meanwhile.
                self._ending = f"The last good weights could not all be put back: {problem}"
        error.add_note(f"{self._ending} The run is this error's `.run`.")
        error.__dict__ = _AttributesWithRun(vars(error), run=self)
        self.error = error
        return "failed"

    def _hold_while_paused(self, coordinator: Coordinator) -> bool:
        """Whether to go on training."""
        with self._changed:
            while self._wish == "pause":
                if self.state != "paused":
                    self._enter("paused")
                self._changed.wait(WATCH_INTERVAL)
                if not coordinator.pool.is_running():
                    raise CancelledError
            return self._wish == "run"

    def _ask(self, wish: Wish) -> None:
        with self._changed:
            if self._wish != "stop":
                self._wish = wish
                self._changed.notify_all()

    def _enter(self, state: State) -> None:
        with self._changed:
            self.state = state
            self._changed.notify_all()
        self._redraw()

    def _wait_while(self, *states: State, timeout: float | None = None) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self.state not in states, timeout)

    def _halt(self) -> None:
        self._ask("stop")
        if not self._wait_while("running", "paused", timeout=STOP_PATIENCE):
            assert self._coordinator
            self._coordinator.close()
            self._wait_while("running", "paused")

    def _take_model(self) -> None:
        # A cell that is run again must not leave its earlier run writing to the same weights.
        for run in list(_started):
            if run.model is self.model:
                run._halt()

    def _raise_error(self) -> None:
        if self.error:
            raise self.error

    def _redraw(self) -> None:
        """Something other than progress has changed."""

    def _ended(self) -> None:
        """The user has waited for the end."""
