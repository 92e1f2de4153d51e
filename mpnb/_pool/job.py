"""A user's call as a job. A source adds its items, and a sink takes their outcomes.

    source (caller's thread) --items--> Job --batches--> workers
    sink <--values and errors-- lane (unpickles) <--outcomes--'

`map`, `imap` and a run of `apply` calls differ only in their source and their sink.

A job *is over* once no item is waiting, running or in its lane, and none is expected. The engine
then has it `conclude`. It may be `stopped` sooner: no more items start, and the sink gets the
`error`, which for a failed item is known only once the lane has unpickled it. A run of `apply`
calls expects nothing, so it is over whenever it is idle, and the next call admits it again.
"""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from mpnb._checkpoint.fingerprint import Refused
from mpnb._checkpoint.sweep import Finished, Sweep
from mpnb._os.handles import Handle
from mpnb._pickling import diagnose
from mpnb._pickling.writeback import Writes
from mpnb._pool import items
from mpnb._pool.backlog import Backlog
from mpnb._pool.items import Item, Packer
from mpnb._pool.opening import Errors, Failed, Opener
from mpnb._pool.options import Options
from mpnb._pool.scheduler import Scheduler
from mpnb._pool.work import Work
from mpnb._protocol import Results, Style
from mpnb._runtime import driver, stacks
from mpnb._runtime.arguments import Arguments
from mpnb._runtime.lanes import Lane
from mpnb._runtime.ledger import JobRecord, Ledger, Run
from mpnb._runtime.route import Route
from mpnb._runtime.supervisor import INTERRUPT_SECONDS, Supervisor
from mpnb._runtime.waiting import Waiters, can_wait
from mpnb.errors import CancelledError, WriteConflict
from mpnb.status import Status


class Sink(Protocol):
    """Where outcomes go. Its methods run in the driver's thread, unless they say otherwise."""

    stops_on_error: bool  # Whether the first failed item ends the job.
    writes: Writes | None  # What is to be copied back to the caller's tensors at the end.

    def accept(self, first: int, values: list[Any]) -> None: ...

    def reject(self, index: int, error: BaseException) -> None: ...

    def end(self, error: BaseException | None) -> None:
        """Nothing more is awaited. Whatever has no outcome yet ends with the error."""

    def with_writes(self, value: Any, add: Callable[[Writes], None]) -> Any:
        """In the job's lane: what to accept for a task that wrote to its tensor arguments."""


class Engine(Protocol):
    """The pool's engine, as a job sees it."""

    scheduler: Scheduler
    ledger: Ledger
    supervisor: Supervisor

    def status(self) -> Status: ...

    def identity(self, slot: int) -> object: ...

    def settle(self, job: "Job") -> None:
        """Call this after anything that may have ended the job or freed a worker."""

    def crashed(self, error: BaseException) -> None: ...


class Job(Work):
    """Made in the caller's thread. Its methods run in the driver's, unless they say otherwise."""

    def __init__(
        self,
        engine: Engine,
        packer: Packer,
        style: Style,
        options: Options,
        record: JobRecord,
        route: Route,
        sink: Sink,
    ) -> None:
        super().__init__(options.chunksize, options.timeout, options.retries)
        self.engine, self.packer, self.code = engine, packer, packer.code
        self.style, self.options = style, options
        self.record, self.route, self.sink = record, route, sink
        self.driver = driver.current()
        self.seed_of: Callable[[int], tuple[int, ...]] | None = None  # By the item's index.
        self.sweep: Sweep | None = None  # If it has a checkpoint.
        self.error: BaseException | None = None  # Why it was stopped.
        self.changed = Waiters()  # Woken when items end, and when it is stopped.
        self.result_bytes = 0  # Of a recent item.
        # The source's side. It may write these in any thread, and then has `feed` called.
        self.items = Backlog()
        self.dataclass_type: Item | None = None  # If the items stand for instances of a dataclass.
        self.has_all_items = False  # No more items are sure to come.
        self.source_error: BaseException | None = None  # Raised after the last item.
        self._length: int | None = None  # Known once `feed` has seen that it is complete.
        self._lane = Lane("mpnb-results")
        self._in_lane = 0

    # For any thread.

    def interrupt(self) -> None:
        """Stop a job whose caller was interrupted, and give its finished items time to arrive."""
        self.is_interrupted = True
        try:
            self.explain_interrupt()
        finally:
            self.driver.call(self.cancel)
        if can_wait():
            self.changed.wait_until(lambda: self.stopped and self.is_idle(), INTERRUPT_SECONDS)

    def explain_interrupt(self) -> None:
        stacks.explain_interrupt(self.engine.supervisor.running(), self.record)

    def label(self, index: int) -> str:
        label = next(iter(self.items.labels(index, index + 1)), None)
        if self.style != "apply":
            return diagnose.short_repr(label)
        args, kwargs = (
            label if type(label) is Arguments else (label if type(label) is tuple else (), {})
        )
        parts = [*map(diagnose.short_repr, args[:8])]
        parts += [f"{name}={diagnose.short_repr(value)}" for name, value in kwargs.items()]
        return ", ".join(parts)[:200]

    def describe(self, index: int) -> str:
        if self.style == "apply":
            return f"the call `{self.record.name}({self.label(index)})`"
        label = self.label(index)
        is_bracketed = self.style == "star" and label.startswith("(")
        return f"item {index} {label if is_bracketed else f'({label})'} of `{self.record.name}`"

    def is_idle(self) -> bool:
        return not (self.outstanding or self._in_lane)

    # Items.

    def feed(self) -> None:
        """Hand the scheduler what the source has added."""
        has_all_items, total = self.has_all_items, len(self.items)
        if not has_all_items or self.source_error is not None:  # An error ends its chunk too.
            total -= total % (self.chunksize or 1)
        if has_all_items:
            self._length = total
            self.record.total = self.record.total if self.stopped else total
        if self.error is not None:
            self.sink.end(self.error)  # It may have been given more since it was stopped.
        elif not self.stopped:
            if self.fed < (recorded := int(min(total, self.record.rows))):
                self.record.add_arguments(self.fed, self.items.labels(self.fed, recorded))
            if self.sweep:
                self._restore(self.sweep, total)
            self.engine.scheduler.feed(self, total)
        self.engine.settle(self)

    def _restore(self, sweep: Sweep, total: int) -> None:
        """The scheduler never hears of the items that the checkpoint has."""
        for run in sweep.take_restored(total):
            self.engine.scheduler.feed(self, run[0].index)
            self.fed += len(run)
            self.result_bytes = sweep.entry_bytes
            for each in run:
                self.record.add_restored(each.index, each.seconds, each.curves)
            self._take(run[0].index, [each.value for each in run], {})

    def expects_items(self) -> bool:
        return not self.stopped and self.fed != self._length

    # Outcomes.

    def deliver(
        self, run: Run, results: Results, handles: Sequence[Handle], retried: list[int], by: str
    ) -> None:
        """Take outcomes from the worker called `by`. Those in `retried` will come again."""
        self.record.add_run(run, retried)
        self.result_bytes = items.weight(results.outcomes[0])
        if not (results.any_packed or self.sweep):
            self._take(run.first, results.outcomes, {})
            return
        if self.sink.stops_on_error and len(results.failed) > len(retried):
            self.engine.scheduler.cancel(self, time.monotonic(), kill=False)
        with_writes = self.sweep.refuse_writes if self.sweep else self.sink.with_writes
        opener = Opener(self.items.get(run.first, run.stop), self.describe, with_writes)
        worker, arrived = self.sweep and self.engine.identity(run.worker), time.monotonic()

        def open_all(held: Sequence[Handle] = handles) -> Callable[[], None]:
            """The outcomes name descriptors, which stay open only while `held` lives."""
            errors = opener.open(run.first, results.outcomes, retried, by)
            problem = self._store(run, results.outcomes, errors, worker, arrived)
            return functools.partial(self._take, run.first, results.outcomes, errors, problem)

        self._offload(self._lane, open_all)

    def _store(
        self, run: Run, values: list[Any], errors: Errors, worker: object, arrived: float
    ) -> Exception | None:
        """In the lane, before the user can change a result. Returns what must end the job."""
        if self.sweep is None:
            return None
        finished = [
            Finished(index, value, run.seconds, self.record.curves(index))
            for index, value in enumerate(values, run.first)
            if index not in errors
        ]
        try:
            self.sweep.store(finished, worker, arrived)
        except Exception as error:
            return error.with_traceback(None)
        return None

    def lose(self, run: Run, make_error: Callable[[str], BaseException], lane: Lane) -> None:
        """Fail an item with `make_error(description)`, which runs the user's `repr`."""
        self.record.add_run(run)
        if self.sink.stops_on_error:
            self.engine.scheduler.cancel(self, time.monotonic(), kill=False)

        def fail() -> Callable[[], None]:
            errors: Errors = {run.first: Failed.by(make_error(self.describe(run.first)))}
            return functools.partial(self._take, run.first, [None], errors)

        self._offload(lane, fail)

    def _offload(self, lane: Lane, work: Callable[[], Callable[[], None]]) -> None:
        """Run `work` in a lane, and what it returns back in the driver's thread."""

        def step() -> None:
            try:
                self.driver.call(self._return_from_lane, work())
            except BaseException as error:
                self.driver.call(self.engine.crashed, error)

        self._count_in_lane(1)
        lane.add(step)

    def _count_in_lane(self, change: int) -> None:
        self._in_lane += change
        self.is_held = self._in_lane > 2 * self.engine.scheduler.size + 2

    def _return_from_lane(self, then: Callable[[], None]) -> None:
        self._count_in_lane(-1)
        then()
        self.engine.settle(self)

    def _take(
        self, first: int, values: list[Any], errors: Errors, problem: Exception | None = None
    ) -> None:
        """Successes come first, so that they can be salvaged as soon as an error is raised."""
        failed = {index: each for index, each in errors.items() if each}
        self.record.done += len(values) - len(errors)
        for index, (_, summary) in failed.items():
            self.record.add_error(index, summary)
        if self.is_idle() and not self.expects_items():
            self._close_record()  # Before a caller can wake up and look at it.
        if isinstance(problem, Refused):  # Then an iterator must not yield these.
            self.stop(problem, kill=False)
        start = first
        for stop in [*errors, first + len(values)]:
            if start < stop:
                self.items.clear(start, stop)
                self.sink.accept(start, values[start - first : stop - first] if errors else values)
            start = stop + 1
        if problem:
            self.stop(problem, kill=False)
        for index, (error, _) in failed.items():
            self.items.clear(index, index + 1)
            # Which of two items is in conflict depends on the schedule, so the whole map fails.
            if self.sink.stops_on_error or (self.sink.writes and isinstance(error, WriteConflict)):
                self.stop(error, kill=False)
            else:
                self.sink.reject(index, error)
        self.changed.wake()

    # Its end.

    def stop(self, error: BaseException, kill: bool, summary: str = "") -> None:
        """Drop the items not yet started, and with `kill` the running ones too."""
        self.engine.scheduler.cancel(self, time.monotonic(), kill=kill)
        if self.error is None:
            self.error = error
            self.record.cancelled = isinstance(error, CancelledError)
            if not (self.record.cancelled or self.record.failed):
                self.record.error = summary or diagnose.summarize(error)
            self._close_record()
            self.record.draining = not (kill or self.is_idle())
            self.sink.end(error)
            self.changed.wake()

    def cancel(self, kill: bool = True, why: str = "was cancelled") -> bool:
        """Returns False if it had already ended."""
        was_running = self.error is None and not self.is_over()
        if was_running or self.batches:
            self.stop(CancelledError(f"the job of `{self.record.name}` {why}"), kill)
        self.stopped = True
        self.engine.settle(self)
        return was_running

    def cancel_item(self, index: int, even_running: bool) -> bool:
        self.feed()
        if even_running:
            self.engine.scheduler.cancel_item(self, index, time.monotonic())
        elif not self.engine.scheduler.withdraw(self, index):
            return False
        self.record.cancelled = True
        self.items.clear(index, index + 1)
        self.sink.reject(index, CancelledError(f"the call to `{self.record.name}` was cancelled"))
        self.engine.settle(self)
        return True

    def is_over(self) -> bool:
        return self.is_idle() and not self.batches and not self.expects_items()

    def conclude(self) -> bool:
        """Once it is over: copy its tasks' writes back, and end the sink. False if not yet."""
        writes, self.sink.writes = self.sink.writes, None
        if writes and self.error is None:
            self._offload(self._lane, functools.partial(self._copy_back, writes))
            return False
        self._close_record()
        if self.error is None:
            self.sink.end(self.source_error)
        self.changed.wake()
        return True

    def _close_record(self) -> None:
        self.engine.ledger.close(self.record)
        self.route.finish()

    def _copy_back(self, writes: Writes) -> Callable[[], None]:
        try:
            writes.apply()
        except Exception as error:
            return functools.partial(self.stop, error, False)
        return lambda: None

    def crashed(self, error: BaseException) -> None:
        self.engine.crashed(error)
