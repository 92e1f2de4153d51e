"""The parent's view of one pool worker: what it has been sent, and what it sends back."""

import pickle
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from mpnb._notebook import parcels
from mpnb._notebook.code import Code
from mpnb._notebook.environment import Environment
from mpnb._os import record
from mpnb._os.channel import Message
from mpnb._os.handles import Handle
from mpnb._pickling import diagnose, failures
from mpnb._pickling.glossary import Words
from mpnb._pickling.plain import Boxed
from mpnb._pickling.regions import arrivals
from mpnb._pool import items
from mpnb._pool.calls import Call
from mpnb._pool.jobs import Batch, Seat, State
from mpnb._runtime import outbox
from mpnb._runtime.link import Link
from mpnb._runtime.monitor import Monitor
from mpnb.status import WorkerState, WorkerStatus

if TYPE_CHECKING:
    from mpnb._pool.engine import Engine

_TINY_SECONDS = 0.0005


class Worker:
    """One seat's worker. The counts carry over to the process that replaces it."""

    def __init__(self, engine: "Engine", seat: Seat, device: str) -> None:
        self.engine = engine
        self.seat = seat
        self.device = device
        self.link: Link | None = None
        self.monitor = Monitor(engine.route)
        self.items_done = 0
        self.restarts = -1
        self.last_error: str | None = None
        self.exitcode: int | None = None
        self.expected_exit = False
        self.awaited = False  # The pool is waiting for a new process in this seat.
        self.progressed = 0.0  # When the running item began, as near as is known.
        self.shape = 0, 0  # The pool size and thread count that it knows.
        self.code: Code | None = None
        self.stale_globals: list[str] = []
        self._environment: Environment | None = None
        self.needs_rest = False
        self._last_job = 0

    def begin(self, link: Link, initializer: Code, payload: bytes | None, seed: int | None) -> None:
        self.link = link
        self.restarts += 1
        self.expected_exit = False
        self.code = self._environment = None
        self.monitor.route = self.engine.route
        self._send_environment(initializer.environment)
        link.send(("initialize", payload, seed), initializer.captured.handles)

    def run(self, batch: Batch, call: Call) -> int:
        link, engine = self.link, self.engine
        assert link
        shipment = call.shipment(batch)
        if self.shape != engine.shape:
            self.shape = engine.shape
            link.send(("profile", *self.shape))
        if self.stale_globals:
            self.rest()
        if self.code is not call.code or (call.code.fresh_root and call.id != self._last_job):
            self.code = code = call.code
            self._send_environment(code.environment)
            link.send(("code", code.captured.payload, code.fresh_root), code.captured.handles)
        if call.id != self._last_job:
            self._last_job = call.id
            self.monitor.route = call.route
            self.monitor.clear_curves()
        link.send(self.order(call, batch.id, batch.first, shipment), shipment.handles)
        self.progressed = batch.sent
        self.needs_rest = True
        return batch.first + len(shipment.wires)

    def order(self, call: Call, batch_id: int, first: int, shipment: items.Shipment) -> Message:
        """The message that the worker reads as an `Order`."""
        seconds, seed = call.item_seconds, self.engine.seed
        return (
            "batch",
            batch_id,
            first,
            shipment.wires,
            shipment.any_packed,
            shipment.extras,
            shipment.words,
            call.style,
            seconds is not None and seconds < _TINY_SECONDS,
            call.timeout is not None,
            call.stop_on_error and not call.retries,
            None if seed is None else (seed, call.number),
            call.chunksize,
            call.reuse_span,
        )

    def is_prepared_for(self, call: Call) -> bool:
        """Whether `run` would have nothing to send before the batch."""
        return (
            self.code is call.code
            and self._last_job == call.id
            and self.shape == self.engine.shape
            and not self.stale_globals
        )

    def rest(self) -> None:
        """Have an idle worker let go of the last job's memory, and of stale globals."""
        if self.link and (self.needs_rest or self.stale_globals):
            self.link.send(("rest", self.stale_globals))
            self.code, self.stale_globals, self.needs_rest = None, [], False

    def _send_environment(self, environment: Environment) -> None:
        assert self.link
        if self._environment is not environment:
            self._environment = environment
            self.link.send(("environment", environment.payload), environment.handles)

    def position(self, batch: Batch) -> int:
        link = self.link
        if link and link.read_record(record.BATCH) == batch.id:
            return link.read_record(record.POSITION)
        return batch.first - 1

    def title(self) -> str:
        link = self.link
        where = f" on {link.host}" if link and link.host else ""
        return f"worker {self.seat.index} (pid {link and link.pid}{where})"

    # The link's events.

    def on_started(self) -> None:
        self.awaited &= self.seat.state is State.ENDING
        self.engine.notify()

    def on_message(self, message: Message, handles: Sequence[Handle]) -> None:
        kind = message[0]
        if kind == "results":
            self._results(*message[1:])
        elif kind == "began" and self.seat.batch:
            self.engine.scheduler.began(self.seat.batch, time.monotonic())
            self.engine.step()
        elif kind == "ready":
            self.monitor.end_lines()
            self.engine.scheduler.worker_ready(self.seat)
            self.engine.step()
        elif kind == "letters":
            outbox.adopt(message[1], handles)
        elif kind == "broken":
            _held = parcels.receive_definitions(message[2])
            error = failures.unpack_failure(message[1])
            self.last_error = diagnose.summarize(error)
            self.monitor.end_lines()
            failures.annotate(error, f"Raised by the initializer, in {self.title()}")
            self.engine.cannot_start(self, error)
        else:
            self.monitor.take(message)

    def on_exit(self, exitcode: int | None) -> None:
        self.exitcode = exitcode
        self.monitor.end_lines()
        self.engine.worker_exited(self)
        self.code = self._environment = None

    def crashed(self, error: BaseException) -> None:
        self.engine.crashed(error)

    def _results(
        self,
        batch_id: int,
        stop: int,
        final: bool,
        values: list[Any],
        any_packed: bool,
        failed: dict[int, failures.Failure],
        definitions: list[bytes],
        words: list[Any],
    ) -> None:
        engine, batch = self.engine, self.seat.batch
        if batch is None:  # It is being killed, and its work has been written off.
            return
        assert batch.id == batch_id
        call: Call = batch.job  # type: ignore[assignment]
        first, now = batch.next, time.monotonic()
        if final:
            self.monitor.end_lines()
        retried = engine.scheduler.delivered(batch, len(values), list(failed), stop, final, now)
        if values:
            if final and any_packed and not failed:
                engine.scheduler.dispatch(now)  # So that the worker runs while these are unpacked.
            engine.record_span(batch, first, len(values), "failed" if failed else "done", now)
            nbytes = items.weight(values[0]) * len(values) if call.is_open() else 0
            if any_packed or failed:
                errors = self._unpack(call, first, values, failed, definitions, words)
                self._accept_and_reject(call, first, values, errors, retried, nbytes)
            else:
                self._accept(call, first, values, nbytes)
        engine.settle(call)

    def _accept(self, call: Call, first: int, values: list[Any], nbytes: int) -> None:
        if values:
            self.items_done += len(values)
            call.tally.done += len(values)
            self.engine.before_outcome(call)
            call.accept(first, values, nbytes)

    def _unpack(
        self,
        call: Call,
        first: int,
        values: list[Any],
        failed: dict[int, failures.Failure],
        definitions: list[bytes],
        words: list[Any],
    ) -> dict[int, BaseException]:
        """Unpack the values in place. Returns the errors, in order."""
        held = []
        for payload in definitions:
            try:
                held.append(parcels.receive_definitions(payload))
            except BaseException as error:
                self.last_error = diagnose.summarize(error)  # The items that need it will fail.
        errors: dict[int, BaseException] = {}
        unpack = Words(words, pickle.loads).unpack
        for place, wire in enumerate(values):
            try:
                if type(wire) is bytearray:
                    values[place] = unpack(wire)
                elif type(wire) is Boxed:
                    values[place] = unpack(wire.data, arrivals(wire.table) if wire.table else ())
            except BaseException as error:
                errors[first + place] = diagnose.unloadable("the task's result", error)
        for index, failure in failed.items():
            errors[index] = call.packing_error(index) or failures.unpack_failure(failure)
        return dict(sorted(errors.items()))

    def _accept_and_reject(
        self,
        call: Call,
        first: int,
        values: list[Any],
        errors: dict[int, BaseException],
        retried: list[int],
        nbytes: int,
    ) -> None:
        # Successes first, so that they can be salvaged as soon as an error is raised.
        start = first
        for index in [*errors, first + len(values)]:
            share = nbytes * (index - start) // len(values)
            self._accept(call, start, values[start - first : index - first], share)
            start = index + 1
        for index, problem in errors.items():
            self.last_error = diagnose.summarize(problem)
            if index not in retried:
                failures.annotate(problem, f"Raised for {call.describe(index)}, in {self.title()}")
                self.engine.reject(call, index, problem)

    def snapshot(self, now: float) -> WorkerStatus:
        """For any thread."""
        link, batch, seat_state = self.link, self.seat.batch, self.seat.state
        state: WorkerState = "running" if batch else "idle"
        if seat_state is State.STARTING:
            state = "starting"
        elif seat_state is State.EMPTY:
            state = "exited" if self.expected_exit else "dead"
        item = item_repr = None
        if batch:
            item = max(batch.next, self.position(batch))
            item_repr = batch.job.item_repr(item)  # type: ignore[attr-defined]
        return WorkerStatus(
            index=self.seat.index,
            pid=link.pid if link else None,
            state=state,
            host=link.host if link else None,
            device=self.device,
            job=batch.job.id if batch else None,
            item=item,
            item_repr=item_repr,
            item_seconds=max(0.0, now - self.progressed) if batch else None,
            items_done=self.items_done,
            restarts=max(0, self.restarts),
            last_error=self.last_error,
            exitcode=self.exitcode if seat_state is State.EMPTY else None,
            gpu_bytes=link.read_record(record.GPU_BYTES) if link else 0,
            tracks=self.monitor.tracks(),
            curves=self.monitor.curves(),
        )
