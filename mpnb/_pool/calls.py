"""A user's call as a job: where its items come from, and where its results go.

A call is made in the caller's thread. After `submit`, its methods run in the driver's thread.
"""

import math
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from mpnb._notebook.code import Code, name_of
from mpnb._pickling import diagnose
from mpnb._pickling.plain import all_plain, as_numbers, frozen
from mpnb._pool.items import Item, Packer, Shipment
from mpnb._pool.jobs import Batch, Job
from mpnb._pool.results import AsyncResult, Callback
from mpnb._runtime.route import Route
from mpnb.status import JobState, JobStatus

if TYPE_CHECKING:
    from mpnb._pool.engine import Engine

MISSING: Any = object()
_PACK_SECONDS = 0.005
_MAX_AHEAD = 1024


class Options(NamedTuple):
    chunksize: int | None = None
    timeout: float | None = None
    retries: int = 0
    return_exceptions: bool = False


class Tally:
    """A job's counts. They outlive the job, and hold none of its data."""

    def __init__(self, job: int, name: str, kind: str, background: bool, cell: object) -> None:
        self.job, self.name, self.kind, self.background = job, name, kind, background
        self.cell = cell
        self.calls = 1
        self.total: int | None = None
        self.done = self.failed = 0
        self.started = time.monotonic()
        self.finished: float | None = None
        self.cancelled = False

    def snapshot(self, running: int) -> JobStatus:
        state: JobState = "running"
        if self.finished is not None:
            state = "cancelled" if self.cancelled else "failed" if self.failed else "done"
        counts = self.total, self.done, self.failed, running
        times = self.started, self.finished
        return JobStatus(
            self.job, self.name, self.kind, state, *counts, *times, self.background, self.calls
        )

    def absorb(self, later: "Tally") -> None:
        """Count another ended job as part of this one."""
        self.total = None if self.total is None or later.total is None else self.total + later.total
        self.calls += later.calls
        self.done += later.done
        self.failed += later.failed
        self.cancelled |= later.cancelled
        self.started, self.finished = min(self.started, later.started), later.finished


class Call(Job):
    stop_on_error = False
    reuse_span = 1

    def __init__(
        self, engine: "Engine", code: Code, kind: str, options: Options, background: bool
    ) -> None:
        super().__init__(options.chunksize, options.timeout, options.retries)
        self.engine = engine
        self.code: Code = code
        self.options = options
        if engine.last_pace[0] == code.family and not options.chunksize:
            self.item_seconds = engine.last_pace[1]
        self.style = "apply" if "apply" in kind else "star" if "star" in kind else "map"
        self.error: BaseException | None = None  # Why it was stopped.
        self.number = 0  # Its place among the pool's calls, for seeding.
        self.route = Route()
        self.callbacks = engine.callbacks
        self.packer = Packer(engine.code_cache, code, recheck=self.style == "apply")
        if options.chunksize and engine.seed is None:
            self.reuse_span = options.chunksize
        self.tally = Tally(self.id, name_of(code.function), kind, background, self.route.cell)

    # What each kind of call decides.

    def available(self) -> int:
        """How many items there are so far."""
        raise NotImplementedError

    def is_open(self) -> bool:
        """Whether more items are sure to come."""
        return False

    def items(self, first: int, stop: int) -> Sequence[Any]:
        raise NotImplementedError

    def accept(self, first: int, values: list[Any], nbytes: int) -> None:
        """These items succeeded."""
        raise NotImplementedError

    def reject(self, index: int, error: BaseException) -> None:
        raise NotImplementedError

    def abort(self, error: BaseException) -> None:
        """Whatever has no outcome yet ends with this error."""
        raise NotImplementedError

    def release(self) -> None:
        """Nothing is outstanding: drop what only the work needed."""

    # What all share.

    def crashed(self, error: BaseException) -> None:
        self.engine.crashed(error)

    def shipment(self, batch: Batch) -> Shipment:
        chosen = self.items(batch.first, batch.stop)
        return self.packer.ship(chosen) if Item in set(map(type, chosen)) else Shipment(chosen)

    def packing_error(self, index: int) -> BaseException | None:
        item = next(iter(self.items(index, index + 1)), None)
        return item.error if type(item) is Item else None

    def item_repr(self, index: int) -> str:
        item = next(iter(self.items(index, index + 1)), None)
        return diagnose.short_repr(item.original if type(item) is Item else item)

    def describe(self, index: int) -> str:
        return f"item {index} ({self.item_repr(index)}) of `{self.tally.name}`"


class MapCall(Call):
    """`map`, `starmap` and `broadcast`: a list in, a list out."""

    def __init__(
        self,
        engine: "Engine",
        code: Code,
        kind: str,
        options: Options,
        values: Sequence[Any],
        callbacks: tuple[Callback, Callback] | None = None,
    ) -> None:
        super().__init__(engine, code, kind, options, background=callbacks is not None)
        self.stop_on_error = not options.return_exceptions
        self._total = self._remaining = self.tally.total = len(values)
        self._ahead = 0  # The items before this have been packed.
        self._holds_packed = False
        if self.tally.background:  # The caller may change an item as soon as the call returns.
            self._holds_packed = not all_plain(values)
            values = (
                self.packer.pack_front(values, math.inf) if self._holds_packed else frozen(values)
            )
        if not options.chunksize and engine.seed is None:
            self.reuse_span = math.ceil(self._total / (4 * engine.scheduler.size))
        self._items: Any = values
        self._results: list[Any] = []
        self._errors: set[int] = set()
        self.result: AsyncResult[list[Any]] | None = AsyncResult(self, *callbacks or (None, None))
        self.result._partial = self.finished_items

    def available(self) -> int:
        return self._total

    def items(self, first: int, stop: int) -> Sequence[Any]:
        return self._items[first:stop]  # type: ignore[no-any-return]

    def shipment(self, batch: Batch) -> Shipment:
        chosen = self._items[batch.first : batch.stop]
        if numbers := as_numbers(chosen):
            return Shipment(numbers)
        if all_plain(chosen):
            return Shipment(chosen)
        self._holds_packed = True
        packed = self.packer.pack_front(chosen, _PACK_SECONDS)
        rest_of_chunk = chosen[len(packed) : len(packed) + -len(packed) % (self.chunksize or 1)]
        packed += self.packer.pack_front(rest_of_chunk, math.inf)
        self._items[batch.first : batch.first + len(packed)] = packed
        stop = batch.first + len(packed)
        self._ahead = max(self._ahead, stop)
        self.engine.driver.call(self._pack_ahead, stop + min(len(packed), _MAX_AHEAD))
        return self.packer.ship(packed)

    def _pack_ahead(self, stop: int) -> None:
        """Pack the next batch while the workers are busy, a little between other events."""
        chosen = self._items[self._ahead : stop]
        if chosen and not self.stopped:
            packed = self.packer.pack_front(chosen, _PACK_SECONDS / 10)
            self._items[self._ahead : self._ahead + len(packed)] = packed
            self._ahead += len(packed)
            self.engine.driver.call(self._pack_ahead, stop)

    def accept(self, first: int, values: list[Any], nbytes: int) -> None:
        stop = first + len(values)
        self._results += [MISSING] * (first - len(self._results))
        self._results[first:stop] = values
        if self._holds_packed:
            self._items[first:stop] = [None] * len(values)  # Frees their shared memory for reuse.
        self._remaining -= len(values)
        if not self._remaining:
            self._settle(True, self._results)

    def reject(self, index: int, error: BaseException) -> None:
        if self.options.return_exceptions:
            self._errors.add(index)
            self.accept(index, [error], 0)
        else:
            self.engine.stop_call(self, error, kill=False)

    def abort(self, error: BaseException) -> None:
        if self.result:
            self.engine.salvage = self.finished_items
            self._settle(False, error)

    def release(self) -> None:
        if not self._total:
            self._settle(True, [])
        self._items = ()
        del self.code, self.packer

    def _settle(self, success: bool, value: Any) -> None:
        result, self.result = self.result, None  # No cycle, so results are freed when dropped.
        if result:
            self.route.finish()
            result._settle(success, value)

    def cancel_result(self, result: AsyncResult[Any], even_running: bool) -> bool:
        return self.engine.driver.run(self._cancel)

    def _cancel(self) -> bool:
        if self.result is None:
            return False
        self.engine.cancel_call(self)
        return True

    def finished_items(self) -> dict[int, Any]:
        return {
            index: value
            for index, value in enumerate(self._results)
            if value is not MISSING and index not in self._errors
        }
