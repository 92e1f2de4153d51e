"""A user's call as a job. A source adds its items, and a sink takes their outcomes.

    source (caller's thread) --items--> Job --batches--> workers
    sink <--values and errors-- lane (unpickles) <--outcomes--'

`map`, `imap` and a run of `apply` calls differ only in their source and their sink.
"""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from mpnb._notebook.code import Code
from mpnb._os.handles import Handle
from mpnb._pickling import diagnose, failures
from mpnb._pickling.writeback import Writes
from mpnb._pool import items
from mpnb._pool.backlog import Backlog
from mpnb._pool.items import Item
from mpnb._pool.options import Options
from mpnb._pool.scheduler import Scheduler
from mpnb._pool.work import Work
from mpnb._protocol import Raised, Results, Returned, Style
from mpnb._runtime import driver, outcomes
from mpnb._runtime.arguments import Call, abridge
from mpnb._runtime.lanes import Lane
from mpnb._runtime.ledger import JobRecord, Ledger, Run
from mpnb._runtime.route import Route
from mpnb._runtime.waiting import Waiters, can_wait
from mpnb.errors import CancelledError, WriteConflict
from mpnb.status import Status

_INTERRUPT_SECONDS = 0.6  # For finished items to arrive. The prompt must be back within a second.
_HEAVY_BYTES = 1024  # The ledger abridges plain items that are larger.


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


class Host(Protocol):
    """The pool's engine, as a job sees it."""

    scheduler: Scheduler
    ledger: Ledger

    def status(self) -> Status: ...

    def settle(self, job: "Job") -> None:
        """Call this after anything that may have ended the job or freed a worker."""

    def crashed(self, error: BaseException) -> None: ...


class Job(Work):
    """Made in the caller's thread. Its methods run in the driver's, unless they say otherwise."""

    def __init__(
        self,
        host: Host,
        code: Code,
        style: Style,
        options: Options,
        record: JobRecord,
        route: Route,
        sink: Sink,
    ) -> None:
        super().__init__(options.chunksize, options.timeout, options.retries)
        self.host, self.code, self.style, self.options = host, code, style, options
        self.record, self.route, self.sink = record, route, sink
        self.driver = driver.current()
        self.seed_of: Callable[[int], tuple[int, ...]] | None = None  # By the item's index.
        self.error: BaseException | None = None  # Why it was stopped.
        self.changed = Waiters()  # Woken when items end, and when it is stopped.
        self.result_bytes = 0  # Of a recent item.
        # The source's side. It may write these in any thread, and then has `feed` called.
        self.items = Backlog()
        self.is_complete = False  # No more items are sure to come.
        self.source_error: BaseException | None = None  # Raised after the last item.
        self._length: int | None = None  # Known once `feed` has seen that it is complete.
        self._lane = Lane("mpnb-results")
        self._in_lane = 0

    # For any thread.

    def interrupt(self) -> None:
        """Stop a job whose caller was interrupted, and give its finished items time to arrive."""
        self.is_interrupted = True
        self.driver.call(self.cancel)
        if can_wait():
            self.changed.wait_until(lambda: self.stopped and self.is_idle(), _INTERRUPT_SECONDS)

    def label(self, index: int) -> str:
        label = _label_of(self._item(index))
        if self.style != "apply":
            return diagnose.short_repr(label)
        args, kwargs = label if type(label) is Call else (label if type(label) is tuple else (), {})
        parts = [*map(diagnose.short_repr, args[:8])]
        parts += [f"{name}={diagnose.short_repr(value)}" for name, value in kwargs.items()]
        return ", ".join(parts)[:200]

    def describe(self, index: int) -> str:
        if self.style == "apply":
            return f"the call `{self.record.name}({self.label(index)})`"
        return f"item {index} ({self.label(index)}) of `{self.record.name}`"

    def is_idle(self) -> bool:
        return not (self.outstanding or self._in_lane)

    def _item(self, index: int) -> Any:
        return next(iter(self.items.get(index, index + 1)), None)

    # Items.

    def feed(self) -> None:
        """Hand the scheduler what the source has added."""
        is_complete, total = self.is_complete, len(self.items)
        if not is_complete or self.source_error is not None:  # An error ends its chunk too.
            total -= total % (self.chunksize or 1)
        if is_complete:
            self._length = total
            self.record.total = self.record.total if self.stopped else total
        if self.error is not None:
            self.sink.end(self.error)  # It may have been given more since it was stopped.
        elif not self.stopped:
            self._record_arguments(self.fed, int(min(total, self.record.rows)))
            self.host.scheduler.feed(self, total)
        self.host.settle(self)

    def _record_arguments(self, first: int, stop: int) -> None:
        if first < stop:
            new = self.items.get(first, stop)
            sample = new[:: 1 + len(new) // 8]
            if self.items.any_packed or max(map(items.weight, sample)) > _HEAVY_BYTES:
                new = [each.label if type(each) is Item else abridge(each, True) for each in new]
            self.record.add_arguments(first, new)

    def expects_items(self) -> bool:
        return not self.stopped and self.fed != self._length

    # Outcomes.

    def deliver(
        self, run: Run, results: Results, handles: Sequence[Handle], retried: list[int], by: str
    ) -> None:
        """Take outcomes from the worker called `by`. Those in `retried` will come again."""
        self.record.add_run(run)
        self.result_bytes = items.weight(results.outcomes[0])
        if not results.any_packed:
            self._take(run.first, results.outcomes, {})
            return
        if self.sink.stops_on_error and len(results.failed) > len(retried):
            self.host.scheduler.cancel(self, time.monotonic(), kill=False)
        sent = self.items.get(run.first, run.stop)
        self._offload(
            self._lane, self._open, run.first, results.outcomes, sent, retried, by, handles
        )

    def lose(self, run: Run, make_error: Callable[[str], BaseException], lane: Lane) -> None:
        """Fail an item with `make_error(description)`, which runs the user's `repr`."""
        self.record.add_run(run)
        if self.sink.stops_on_error:
            self.host.scheduler.cancel(self, time.monotonic(), kill=False)

        def fail() -> Callable[[], None]:
            errors = {run.first: make_error(self.describe(run.first))}
            return functools.partial(self._take, run.first, [None], _with_summaries(errors))

        self._offload(lane, fail)

    def _offload(self, lane: Lane, work: Callable[..., Callable[[], None]], *args: Any) -> None:
        """Run `work(*args)` in a lane, and what it returns back in the driver's thread."""

        def step() -> None:
            try:
                self.driver.call(self._return_from_lane, work(*args))
            except BaseException as error:
                self.driver.call(self.host.crashed, error)

        self._in_lane += 1
        self.is_held = self._in_lane > 2 * self.host.scheduler.size + 2
        lane.add(step)

    def _return_from_lane(self, then: Callable[[], None]) -> None:
        self._in_lane -= 1
        self.is_held = self._in_lane > 2 * self.host.scheduler.size + 2
        then()
        self.host.settle(self)

    def _open(
        self,
        first: int,
        values: list[Any],
        sent: Sequence[Any],
        retried: list[int],
        by: str,
        handles: Sequence[Handle],
    ) -> Callable[[], None]:
        """In the lane: unpickle the outcomes in place, while their handles are held."""
        errors: dict[int, BaseException | None] = {}
        for place, (outcome, item) in enumerate(zip(values, sent, strict=False)):
            index, error = first + place, None
            if type(outcome) is Returned:
                try:
                    values[place] = outcomes.value_of(outcome, "the task's result")
                    if outcome.changes and type(item) is Item:  # Not if it was cancelled.
                        add = functools.partial(self._add_writes, index, item, outcome)
                        values[place] = self.sink.with_writes(values[place], add)
                except BaseException as problem:
                    error = problem
            elif type(outcome) is Raised and index in retried:
                errors[index] = None
            elif type(outcome) is Raised:
                unpacked = type(item) is not Item or item.error is None
                error = outcomes.error_of(outcome) if unpacked else item.error
            if error is not None:
                errors[index] = failures.annotate(
                    error, f"Raised for {self.describe(index)}, in {by}"
                )
        return functools.partial(self._take, first, values, _with_summaries(errors))

    def _add_writes(self, index: int, item: Item, outcome: Returned, writes: Writes) -> None:
        for holder, changes in zip((item, item.common), outcome.changes or (), strict=True):
            if changes and holder and holder.originals:
                writes.add(holder.originals, changes, lambda _: self.describe(index))

    def _take(
        self, first: int, values: list[Any], errors: dict[int, tuple[BaseException, str] | None]
    ) -> None:
        """Successes come first, so that they can be salvaged as soon as an error is raised."""
        failed = {index: each for index, each in errors.items() if each}
        self.record.done += len(values) - len(errors)
        for index, (_, summary) in failed.items():
            self.record.add_error(index, summary)
        if self.is_idle() and not self.expects_items():
            self.host.ledger.close(self.record)  # Before a caller can wake up and look at it.
        start = first
        for stop in [*errors, first + len(values)]:
            if start < stop:
                self.items.clear(start, stop)
                self.sink.accept(start, values[start - first : stop - first] if errors else values)
            start = stop + 1
        for index, (error, _) in failed.items():
            self.items.clear(index, index + 1)
            # Which of two items is in conflict depends on the schedule, so the whole map fails.
            if self.sink.stops_on_error or (self.sink.writes and isinstance(error, WriteConflict)):
                self.stop(error, kill=False)
            else:
                self.sink.reject(index, error)
        self.changed.wake()

    # Its end.

    def stop(self, error: BaseException, kill: bool) -> None:
        """Drop the items not yet started, and with `kill` the running ones too."""
        self.host.scheduler.cancel(self, time.monotonic(), kill=kill)
        if self.error is None:
            self.error = error
            self.record.cancelled = isinstance(error, CancelledError)
            self.host.ledger.close(self.record)
            self.route.finish()
            self.sink.end(error)
            self.changed.wake()

    def cancel(self, kill: bool = True, why: str = "was cancelled") -> bool:
        """Returns False if it had already ended."""
        was_running = self.error is None and not self.is_over()
        if was_running or self.batches:
            self.stop(CancelledError(f"the job of `{self.record.name}` {why}"), kill)
        self.stopped = True
        self.host.settle(self)
        return was_running

    def cancel_item(self, index: int, even_running: bool) -> bool:
        self.feed()
        if even_running:
            self.host.scheduler.cancel_item(self, index, time.monotonic())
        elif not self.host.scheduler.withdraw(self, index):
            return False
        self.record.cancelled = True
        self.items.clear(index, index + 1)
        self.sink.reject(index, CancelledError(f"the call to `{self.record.name}` was cancelled"))
        self.host.settle(self)
        return True

    def is_over(self) -> bool:
        return self.is_idle() and not self.batches and not self.expects_items()

    def conclude(self) -> bool:
        """Once it is over: copy its tasks' writes back, and end the sink. False if not yet."""
        writes, self.sink.writes = self.sink.writes, None
        if writes and self.error is None:
            self._offload(self._lane, self._copy_back, writes)
            return False
        self.host.ledger.close(self.record)
        self.route.finish()
        if self.error is None:
            self.sink.end(self.source_error)
        self.changed.wake()
        return True

    def _copy_back(self, writes: Writes) -> Callable[[], None]:
        try:
            writes.apply()
        except Exception as error:
            return functools.partial(self.stop, error, False)
        return lambda: None

    def crashed(self, error: BaseException) -> None:
        self.host.crashed(error)


def _label_of(item: Any) -> Any:
    return item.label if type(item) is Item else item


def _with_summaries(
    errors: dict[int, BaseException] | dict[int, BaseException | None],
) -> dict[int, tuple[BaseException, str] | None]:
    """A summary runs the exception's `__str__`, which may be the user's."""
    return {
        index: None if error is None else (error, diagnose.summarize(error))
        for index, error in errors.items()
    }
