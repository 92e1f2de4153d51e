"""Runs one pool: carries out the scheduler's instructions, and gives it the workers' events.

Methods run in the driver's thread unless they say otherwise.
"""

import collections
import contextlib
import functools
import math
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from mpnb._child.profile import Profile
from mpnb._notebook import capture
from mpnb._notebook.code import Code, CodeCache
from mpnb._pool.calls import Call
from mpnb._pool.history import History
from mpnb._pool.jobs import Batch, Loss, Seat, State
from mpnb._pool.results import Callbacks
from mpnb._pool.scheduler import Scheduler
from mpnb._pool.streams import StreamCall
from mpnb._pool.worker import Worker
from mpnb._runtime import driver
from mpnb._runtime.route import Route
from mpnb._runtime.transport import Transport
from mpnb._runtime.waiting import Bell, can_wait
from mpnb.errors import CancelledError, TaskTimeout, WorkerDied, describe_exit
from mpnb.status import Outcome, Span, Status

_TIDY_SECONDS = 0.5
_EXIT_SECONDS = 10.0
_INTERRUPT_SECONDS = 0.6

open_engines: "weakref.WeakSet[Engine]" = weakref.WeakSet()


class Engine:
    def __init__(
        self,
        transport: Transport,
        size: int,
        max_tasks: int | None,
        seed: int | None,
        threads: int | None,
        devices: Sequence[str],
    ) -> None:
        """In the caller's thread. Nothing starts until `launch`."""
        self.driver = driver.current()
        self.transport = transport
        self.scheduler = Scheduler(self, size, max_tasks, transport)
        self.seed = seed
        self.route = Route()
        self.callbacks = Callbacks()
        self.code_cache = CodeCache(transport.vet)
        self.code_cache.transport = transport  # type: ignore[attr-defined]
        self.history = History()
        self.workers: list[Worker] = []
        self.salvage: Callable[[], dict[int, Any]] = dict
        self.group: Any = None  # The run of `apply` calls that the next one may join.
        # The last job's code and time for an item, if tiny: a loop of short maps need not measure.
        self.last_pace: tuple[int, float | None] = 0, None
        self.all_busy = False  # Then a worker's results will wake the driver soon enough.
        self.closing = self.ended = False
        self.start_error: BaseException | None = None  # Not yet raised to anyone.
        self._threads = threads
        self._devices = devices
        self._initializer: tuple[Code, bytes | None] | None = None
        self._calls: dict[Call, object] = {}  # Unfinished calls. Each keeps its Pool alive.
        self._changed = Bell()
        self._armed = math.inf
        self._set_size(size)

    # For any thread.

    def wait_until(self, condition: Callable[[], object], timeout: float | None = None) -> None:
        """Where waiting is impossible, the driver or the lifelines finish the job by themselves."""
        self.driver.check_usable()
        if can_wait():
            self._changed.wait_until(condition, timeout)

    def has_started(self) -> bool:
        wanted = self.workers[: self.scheduler.size]
        return self.ended or self.scheduler.paused or not any(each.awaited for each in wanted)

    def interrupt(self, call: Call) -> None:
        """Stop a call whose caller was interrupted, and give its finished items time to arrive."""
        self.driver.call(self.cancel_call, call)
        self.wait_until(lambda: call.stopped and not call.outstanding, _INTERRUPT_SECONDS)

    def status(self) -> Status:
        now = time.monotonic()
        workers = [
            worker
            for worker in self.workers[:]
            if worker.seat.index < self.scheduler.size or worker.seat.state is not State.EMPTY
        ]
        snapshots = tuple(worker.snapshot(now) for worker in workers)
        spans = self.history.spans() + [
            Span(
                each.index,
                each.job,
                each.item or 0,
                1,
                now - (each.item_seconds or 0),
                now,
                "running",
            )
            for each in snapshots
            if each.job is not None
        ]
        busy = collections.Counter(each.job for each in snapshots if each.job is not None)
        return Status("Pool", now, snapshots, self.history.jobs(busy), tuple(spans))

    # The pool's requests.

    def launch(self, initializer: Code, payload: bytes | None) -> None:
        """Start the workers that are missing, now and from now on, with this initializer."""
        if self not in open_engines and not self.ended:
            open_engines.add(self)
            self.driver.call_at(time.monotonic() + _TIDY_SECONDS, self._tidy)
        self._initializer = initializer, payload
        self.start_error = None
        self.scheduler.resume()
        self._await_missing()
        self.step()

    def submit(self, call: Call, pool: object) -> None:
        if call not in self._calls:
            self.admit(call, pool)
        self.feed(call)

    def admit(self, call: Call, pool: object) -> None:
        self._calls[call] = pool
        self.history.open(call.tally)
        if self.ended:
            self.stop_call(call, CancelledError("the pool was terminated"), kill=False)
        elif self.scheduler.paused:
            error, self.start_error = self.start_error, None
            error = CancelledError("the workers could not start") if error is None else error
            self.stop_call(call, error, kill=False)
        elif call.tally.kind == "broadcast":
            self.scheduler.broadcast(call, call.available())

    def feed(self, call: Call) -> None:
        self.take_items(call)
        self.settle(call)

    def take_items(self, call: Call) -> None:
        total = call.available()
        if call.error is not None:
            call.abort(call.error)  # It may have been given more since it was stopped.
        else:
            self.scheduler.feed(call, total)

    def stop_call(self, call: Call, error: BaseException, kill: bool) -> None:
        self.scheduler.cancel(call, time.monotonic(), kill=kill)
        if call.error is None:
            call.error = error
            call.tally.cancelled = isinstance(error, CancelledError)
            self.history.close(call.tally, time.monotonic())
            call.abort(error)

    def cancel_call(self, call: Call, kill: bool = True, why: str = "was cancelled") -> None:
        if call in self._calls:
            self.stop_call(call, CancelledError(f"the job of `{call.tally.name}` {why}"), kill)
            self.settle(call)
        else:
            call.stopped = True
            self.history.close(call.tally, time.monotonic())
        self.notify()

    def cancel_item(self, call: Call, index: int, even_running: bool) -> bool:
        if even_running:
            self.scheduler.cancel_item(call, index, time.monotonic())
        return even_running or self.scheduler.withdraw(call, index)

    def cancel_all(self, why: str = "was cancelled") -> None:
        calls = list(self._calls)
        for call in calls:  # All are stopped before any worker is given more.
            self.stop_call(call, CancelledError(f"the job of `{call.tally.name}` {why}"), kill=True)
        for call in calls:
            self.settle(call)

    def resize(self, size: int) -> None:
        self._set_size(size)
        self._await_missing()
        self.step()

    def restart(self, initializer: Code, payload: bytes | None) -> None:
        self.scheduler.kill_all()
        self.cancel_all("was stopped by `restart`")
        self.launch(initializer, payload)

    def close(self) -> None:
        self.closing = True
        self.step()

    def read_all_streams(self) -> None:
        for call in self._calls:
            if isinstance(call, StreamCall):
                call.stop_waiting_for_reader()

    def terminate(self, why: str = "was stopped, since the pool was terminated") -> None:
        self.closing = self.scheduler.paused = True
        self.scheduler.kill_all()
        self.cancel_all(why)
        self.step()

    def crashed(self, error: BaseException) -> None:
        error.add_note("This is a fault in mpnb itself. The pool has been terminated.")
        for call in list(self._calls):
            call.error, call.stopped = error, True
            self.history.close(call.tally, time.monotonic())
            with contextlib.suppress(Exception):
                call.abort(error)
        self._calls.clear()
        self.scheduler.give_up()
        self.terminate()

    # After each event.

    def before_outcome(self, call: Call) -> None:
        """Bring `status` up to date before a caller can wake up and look at it."""
        if not call.outstanding and not call.is_open():
            self.history.close(call.tally, time.monotonic())

    def reject(self, call: Call, index: int, error: BaseException) -> None:
        call.tally.failed += 1
        self.before_outcome(call)
        call.reject(index, error)

    def settle(self, call: Call) -> None:
        if not call.outstanding and not call.batches and not call.is_open() and call in self._calls:
            now, tally = time.monotonic(), call.tally
            self.history.close(tally, now)
            tiny = now - tally.started < tally.done * self.transport.split_seconds / 2
            self.last_pace = call.code.family, call.item_seconds if tiny else None
            del self._calls[call]
            call.release()
            if call.stopped:
                self.notify()
        self.step()

    def step(self) -> None:
        scheduler = self.scheduler
        scheduler.closing = self.closing and not self._calls
        scheduler.dispatch(time.monotonic())
        self.all_busy = scheduler.all_busy()
        if scheduler.alarm < self._armed:
            self._armed = scheduler.alarm
            self.driver.call_at(self._armed, self._tick)
        if scheduler.closing and not self.ended and scheduler.is_empty():
            self._end()

    def notify(self) -> None:
        self._changed.ring()

    def record_span(
        self, batch: Batch, first: int, count: int, outcome: Outcome, now: float
    ) -> None:
        worker = self.workers[batch.seat.index]
        start = batch.sent if first == batch.first else worker.progressed
        self.history.add_span((batch.seat.index, batch.job.id, first, count, start, now, outcome))
        worker.progressed = now

    def worker_exited(self, worker: Worker) -> None:
        seat, link = worker.seat, worker.link
        batch, starting = seat.batch, seat.state is State.STARTING
        how = (link and link.trouble) or f"it {describe_exit(worker.exitcode)}"
        if seat.state is not State.ENDING:
            worker.last_error = f"{worker.title()} ended: {how}"
        if batch:
            self.record_span(batch, batch.next, 1, "died", time.monotonic())
        may_retry = self.scheduler.worker_exited(seat)
        # A kill from outside may be chance, but a crash or an exit in the initializer would recur.
        if starting and not (may_retry and worker.exitcode in (None, -9, -15)):
            message = f"{worker.title()} ended while starting or in its initializer: {how}"
            pid = link.pid if link else None
            self.cannot_start(worker, WorkerDied(message, None, pid, worker.exitcode))
        if batch:
            self.settle(batch.job)  # type: ignore[arg-type]
        self.step()
        self.notify()

    def cannot_start(self, worker: Worker, error: BaseException) -> None:
        """Fail the waiting work once, and start no more workers until the next call."""
        if worker.seat.state is State.ENDING or self.scheduler.paused:
            return
        self.scheduler.paused = True
        for seat in self.scheduler.seats:
            if seat.state is State.STARTING:
                self.scheduler.kill(seat)
        calls = [call for call in self._calls if not call.stopped]
        self.start_error = None if calls else error
        for call in calls:
            self.stop_call(call, error, kill=False)
        for call in calls:
            self.settle(call)
        self.notify()

    # The scheduler's instructions.

    def start(self, seat: Seat) -> None:
        worker = self.workers[seat.index]
        worker.shape = self.shape
        profile = Profile(f"PoolWorker-{seat.index}", seat.index, *self.shape, worker.device)
        try:
            link = self.transport.start(
                worker, "mpnb._child.tasks:serve", profile, self.route.in_kernel
            )
        except Exception as error:
            worker.link = None
            self.driver.call(self._never_started, worker, error)
        else:
            assert self._initializer
            worker.begin(link, *self._initializer, self.seed)

    def _never_started(self, worker: Worker, error: Exception) -> None:
        self.cannot_start(worker, error)
        self.scheduler.worker_exited(worker.seat)
        self.step()

    def run(self, batch: Batch) -> int:
        return self.workers[batch.seat.index].run(batch, batch.job)  # type: ignore[arg-type]

    def hurry(self, batch: Batch, cut: bool) -> None:
        if link := self.workers[batch.seat.index].link:
            link.send_control((batch.id, cut))

    def position(self, batch: Batch) -> int:
        return self.workers[batch.seat.index].position(batch)

    def kill(self, seat: Seat) -> None:
        worker = self.workers[seat.index]
        worker.expected_exit = True
        if worker.link:
            worker.link.kill()

    def retire(self, seat: Seat) -> None:
        worker = self.workers[seat.index]
        worker.expected_exit = True
        if worker.link:
            worker.link.send(("stop",))
            insist = functools.partial(self._insist, weakref.ref(worker), worker.restarts)
            self.driver.call_at(time.monotonic() + _EXIT_SECONDS, insist)

    @staticmethod
    def _insist(reference: "weakref.ref[Worker]", restarts: int) -> None:
        worker = reference()
        if (
            worker
            and worker.link
            and worker.restarts == restarts
            and worker.seat.state is State.ENDING
        ):
            reason = f"a thread or child process kept it from exiting for {_EXIT_SECONDS:g} s"
            worker.monitor.route.write(2, [f"[mpnb killed {worker.title()}: {reason}]\n"])
            worker.link.kill()

    def lose(self, batch: Batch, index: int, loss: Loss) -> None:
        worker = self.workers[batch.seat.index]
        call: Call = batch.job  # type: ignore[assignment]
        item, link = call.describe(index), worker.link
        error: BaseException
        if loss is Loss.TIMED_OUT:
            error = TaskTimeout(f"{item} ran for more than {call.timeout:g} s in {worker.title()}")
        else:
            when = "while running" if loss is Loss.DIED else "before it delivered the result of"
            message = f"{worker.title()} {describe_exit(worker.exitcode)} {when} {item}"
            if link and link.trouble:
                message += f": {link.trouble}"
            elif batch.cancelled:
                message += ", to stop a cancelled call that held the GIL"
            error = WorkerDied(message, index, link.pid if link else None, worker.exitcode)
        if loss is not Loss.UNDELIVERED:
            worker.last_error = f"{type(error).__name__}: {error}"
        self.reject(call, index, error)

    # Housekeeping.

    def _set_size(self, size: int) -> None:
        self.scheduler.resize(size)
        self.shape = size, self._threads or self.transport.threads_each(size)
        for seat in self.scheduler.seats[len(self.workers) :]:
            self.workers.append(Worker(self, seat, self._devices[seat.index % len(self._devices)]))

    def _await_missing(self) -> None:
        for worker in self.workers:
            worker.awaited |= worker.seat.state in (State.EMPTY, State.ENDING)

    def _tick(self) -> None:
        self._armed = math.inf
        self.scheduler.tick(time.monotonic())
        self.step()

    def _tidy(self) -> None:
        if self.ended:
            return
        now = time.monotonic()
        self.driver.call_at(now + _TIDY_SECONDS, self._tidy)
        if self.group not in self._calls:
            self.group = None
        stale = self.code_cache.tidy()
        for worker in self.workers:
            worker.stale_globals += stale
            idle = worker.seat.state is State.IDLE
            if idle and (stale or now - worker.progressed > _TIDY_SECONDS / 2):
                worker.rest()

    def _end(self) -> None:
        self.ended = True
        self._initializer = self.group = None
        self.code_cache.clear()
        self.transport.close()
        open_engines.discard(self)
        capture.release_stale(everything=not open_engines)
        self.notify()
