"""Runs one pool: carries out the scheduler's instructions, and gives it the workers' events.

Methods run in the driver's thread unless they say otherwise.
"""

import contextlib
import dataclasses
import functools
import math
import signal
import time
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mpnb import _protocol as protocol
from mpnb._notebook import environment, remembered
from mpnb._notebook.code import Code, CodeCache
from mpnb._os.handles import Handle
from mpnb._pickling import diagnose, failures
from mpnb._pool.job import Job
from mpnb._pool.scheduler import Scheduler
from mpnb._pool.sinks import CallsSink
from mpnb._pool.work import Batch, Loss, Slot, State
from mpnb._pool.worker import Worker
from mpnb._runtime import driver, outcomes
from mpnb._runtime.child import Child
from mpnb._runtime.lanes import Lane
from mpnb._runtime.ledger import Run
from mpnb._runtime.route import Route
from mpnb._runtime.supervisor import Supervisor
from mpnb._runtime.transport import Transport
from mpnb._runtime.waiting import Waiters, can_wait
from mpnb.errors import CancelledError, TaskTimeout, WorkerDied
from mpnb.status import Status

_TIDY_SECONDS = 0.5
_EXIT_SECONDS = 10.0

_open_engines: "weakref.WeakSet[Engine]" = weakref.WeakSet()


class Settings(NamedTuple):
    size: int
    max_tasks: int | None
    threads: int | None
    devices: Sequence[str]
    initializer: Callable[[], object] | None
    seed: int | None
    entropy: int  # For the workers' own random streams.


class Engine:
    def __init__(self, transport: Transport, settings: Settings) -> None:
        """In the caller's thread. Nothing starts until `launch`."""
        self.driver = driver.current()
        self.transport = transport
        self.settings = settings
        self.scheduler = Scheduler(self, settings.size, settings.max_tasks, transport)
        self.supervisor = Supervisor("Pool", self.terminate)
        self.ledger = self.supervisor.ledger
        self.code_cache = CodeCache(transport.vet)
        self.jobs: dict[Job, object] = {}  # The unfinished ones. Each keeps its Pool alive.
        self.applies: Job | None = None  # The run of `apply` calls that the next one may join.
        # The last job's code and time for an item, if tiny: a loop of short maps need not measure.
        self.last_pace: tuple[int, float | None] = 0, None
        self.all_busy = False  # Then a worker's results will wake the driver soon enough.
        self.is_closing = self.has_ended = False
        self.start_error: BaseException | None = None  # Not yet raised to anyone.
        self._share = transport.threads_each(settings.size)  # Of the CPUs, for each worker.
        self._route = Route()
        self._workers: dict[int, Worker] = {}
        self._initializer: Code | None = None
        self._errors = Lane("mpnb-errors")  # Not a job's lane, which may be busy unpickling.
        self._changed = Waiters()
        self._alarm = math.inf

    # For any thread.

    def wait_until(self, condition: Callable[[], object]) -> None:
        """Where waiting is impossible, the driver or the lifelines finish the job by themselves."""
        self.driver.check_usable()
        if can_wait():
            self._changed.wait_until(condition)

    def wait_until_started(self) -> None:
        """Until each worker has a process. One that is ending will be replaced first."""
        scheduler = self.scheduler
        for slot in scheduler.slots[: scheduler.size]:
            self.wait_until(functools.partial(self._has_process, slot))
            if can_wait() and (child := self.supervisor.children.get(slot.index)):
                child.wait_until_started()

    def _has_process(self, slot: Slot) -> bool:
        is_wanted = (
            not (self.is_closing or self.scheduler.paused) and slot.index < self.scheduler.size
        )
        return not is_wanted or (slot.index in self._workers and slot.state is not State.ENDING)

    def status(self) -> Status:
        status, size = self.supervisor.status(), self.scheduler.size
        workers = [
            each if each.index < size else dataclasses.replace(each, state="leaving")
            for each in status.workers
            if each.index < size or each.state not in ("exited", "dead")
        ]
        return dataclasses.replace(status, workers=tuple(workers))

    # The pool's requests.

    def launch(self, initializer: Code) -> None:
        """Start the workers that are missing, now and from now on, with this initializer."""
        if self not in _open_engines and not self.has_ended:
            _open_engines.add(self)
            self.driver.call_at(time.monotonic() + _TIDY_SECONDS, self._tidy)
        self._initializer, self.start_error = initializer, None
        self.scheduler.resume()
        self.step()

    def submit(self, job: Job, pool: object) -> None:
        if job not in self.jobs:
            self.jobs[job] = pool
            self.ledger.open(job.record)
            if self.has_ended:
                job.stop(CancelledError("the pool was terminated"), kill=False)
            elif self.scheduler.paused:
                error, self.start_error = self.start_error, None
                job.stop(
                    CancelledError("the workers could not start") if error is None else error, False
                )
        job.feed()

    def cancel_all(self, why: str = "was cancelled") -> None:
        self._stop_all(lambda job: CancelledError(f"the job of `{job.record.name}` {why}"), True)

    def _stop_all(self, error_for: Callable[[Job], BaseException], kill: bool) -> None:
        jobs = list(self.jobs)
        for job in jobs:  # All are stopped before any worker is given more.
            job.stop(error_for(job), kill)
        for job in jobs:
            self.settle(job)

    def resize(self, size: int) -> None:
        self.scheduler.resize(size)
        self._share = self.transport.threads_each(size)
        self.step()

    def restart(self, initializer: Code) -> None:
        self.scheduler.kill_all()
        self.cancel_all("was stopped by `restart`")
        self.launch(initializer)

    def close(self) -> None:
        self.is_closing = True
        self.step()

    def terminate(self, why: str = "was stopped, since the pool was terminated") -> None:
        self.is_closing = self.scheduler.paused = True
        self.scheduler.kill_all()
        self.cancel_all(why)
        self.step()

    def crashed(self, error: BaseException) -> None:
        error.add_note("This is a fault in mpnb itself. The pool has been terminated.")
        for job in list(self.jobs):
            job.error, job.stopped = error, True
            self.ledger.close(job.record)
            with contextlib.suppress(Exception):
                job.sink.end(error)
            job.changed.wake()
        self.jobs.clear()
        self.scheduler.give_up()
        self.terminate()

    # After each event.

    def settle(self, job: Job) -> None:
        if job in self.jobs and job.is_over() and job.conclude():
            record = job.record
            is_tiny = (
                time.monotonic() - record.started < record.done * self.transport.split_seconds / 2
            )
            self.last_pace = job.code.family, job.item_seconds if is_tiny else None
            del self.jobs[job]
            self._end_calls()
        elif job.stopped and job not in self.jobs:
            self.ledger.close(job.record)
        self.step()

    def step(self) -> None:
        scheduler = self.scheduler
        scheduler.closing = self.is_closing and not self.jobs
        scheduler.dispatch(time.monotonic())
        self.all_busy = scheduler.all_busy()
        if scheduler.alarm < self._alarm:
            self._alarm = scheduler.alarm
            self.driver.call_at(self._alarm, self._tick)
        if scheduler.closing and not self.has_ended and scheduler.is_empty():
            self._end()

    def _end_calls(self) -> None:
        for worker in self._workers.values():
            if worker.job and worker.job not in self.jobs and worker.job is not self.applies:
                worker.end_call()

    # The workers' events.

    def on_message(
        self, child: Child, message: protocol.FromChild, handles: Sequence[Handle]
    ) -> None:
        worker, slot = self._workers[child.slot], self.scheduler.slots[child.slot]
        match message:
            case protocol.Results() if slot.batch:
                self._take_results(worker, slot.batch, message, handles)
            case protocol.CallEnded():
                worker.open_calls.popleft()
            case protocol.Began() if slot.batch:
                self.scheduler.began(slot.batch, time.monotonic())
                self.step()
            case protocol.Notice(text):
                code, route = worker.open_calls[0]
                if self.code_cache.is_news(code, text):
                    route.write(2, [f"{text}\n"])
            case protocol.Ready():
                child.monitor.end_lines()
                self.scheduler.worker_ready(slot)
                self.step()
            case protocol.Raised():
                self._errors.add(lambda: self._open_start_error(worker, message, handles))

    def _take_results(
        self, worker: Worker, batch: Batch, results: protocol.Results, handles: Sequence[Handle]
    ) -> None:
        job, child, count = _job_of(batch), worker.child, len(results.outcomes)
        first = batch.next
        retried = self.scheduler.delivered(
            batch, count, results.failed, results.stop, results.is_final, time.monotonic()
        )
        run = child.end_items(count, "failed" if results.failed else "done") if count else None
        child.items_done += count - len(results.failed)
        for index in results.failed[-1:]:
            child.last_error = results.outcomes[index - first].failure.summary
        if results.is_final:
            child.activity = None
            child.monitor.end_lines()
        if run:
            job.deliver(run, results, handles, retried, worker.title)
        self.settle(job)

    def _open_start_error(
        self, worker: Worker, raised: protocol.Raised, handles: Sequence[Handle]
    ) -> None:
        """In a lane, which holds the handles meanwhile."""
        error = outcomes.error_of(raised)
        failures.annotate(error, f"Raised by the initializer, in {worker.title}")
        self.driver.call(self._initializer_failed, worker.child, error, diagnose.summarize(error))

    def _initializer_failed(self, child: Child, error: BaseException, summary: str) -> None:
        if not (child.is_leaving or child.has_exited):
            self._cannot_start(error)
            child.last_error = summary

    def on_exit(self, child: Child) -> None:
        worker, slot = self._workers[child.slot], self.scheduler.slots[child.slot]
        batch, was_starting = slot.batch, slot.state is State.STARTING
        if slot.state is not State.ENDING:
            child.last_error = f"{worker.title} {child.describe_exit()}"
        if child.activity:
            child.end_items(1, "died")
        may_retry = self.scheduler.worker_exited(slot)
        del self._workers[child.slot]
        # A kill from outside may be chance, but a crash or an exit in the initializer would recur.
        if was_starting and not (may_retry and child.exitcode in (None, -9, -15)):
            message = f"{worker.title} {child.describe_exit()} while starting or in its initializer"
            self._cannot_start(WorkerDied(message, None, child.pid, child.exitcode))
        if batch:
            self.settle(_job_of(batch))
        self.step()
        self._changed.wake()

    def _cannot_start(self, error: BaseException) -> None:
        """Fail the waiting work once, and start no more workers until the next call."""
        if not self.scheduler.paused:
            self.scheduler.pause()
            self.start_error = None if any(not job.stopped for job in self.jobs) else error
            self._stop_all(lambda job: error, kill=False)
            self._changed.wake()

    # The scheduler's instructions.

    def start(self, slot: Slot) -> None:
        index, settings = slot.index, self.settings
        earlier = self.supervisor.children.get(index)
        restarts = earlier.restarts + 1 if earlier else 0
        device = settings.devices[index % len(settings.devices)]
        # With a seed, an initializer must make the same things in every worker.
        seed = (settings.entropy, index, restarts) if settings.seed is None else (settings.seed,)
        name, size = f"PoolWorker-{index}", self.scheduler.size
        profile = protocol.Profile(
            name, index, size, self._threads(settings.seed is not None), seed, device
        )
        entry, starter = "mpnb._child.worker:serve", self.transport.start
        try:
            child = self.supervisor.start(index, profile, entry, self._route, starter, self)
        except Exception as error:
            self.driver.call(self._never_started, slot, error)
            return
        if earlier:
            child.restarts, child.items_done = restarts, earlier.items_done
            child.last_error = earlier.last_error
        assert self._initializer
        self._workers[index] = Worker(child, self._initializer, settings.initializer is not None)
        self._changed.wake()

    def _never_started(self, slot: Slot, error: Exception) -> None:
        self._cannot_start(error)
        self.scheduler.worker_exited(slot)
        self.step()

    def run(self, batch: Batch) -> None:
        job = _job_of(batch)
        size = protocol.Resize(self.scheduler.size, self._threads(job.seed_of is not None))
        self._workers[batch.slot.index].run(batch, job, size)

    def _threads(self, is_seeded: bool) -> int:
        """The number of threads changes the order of floating-point sums."""
        return self.settings.threads or (1 if is_seeded else self._share)

    def preempt(self, batch: Batch, cut: bool) -> None:
        if link := self._workers[batch.slot.index].child.link:
            link.send_control(protocol.Preempt(batch.id, cut))

    def position(self, batch: Batch) -> int:
        position = self._workers[batch.slot.index].child.position(batch.id)
        return batch.first - 1 if position is None else position

    def kill(self, slot: Slot) -> None:
        if (worker := self._workers.get(slot.index)) is None:
            return
        if slot.batch and slot.batch.work.is_interrupted:
            # It may take its time over a checkpoint, while another takes its place.
            worker.child.send(protocol.Stop())
            worker.child.stop(signal.SIGINT)
            self.driver.call(self._disown, worker.child)
        else:
            worker.child.kill()

    def _disown(self, child: Child) -> None:
        if child.owner:
            child.owner = None
            self.on_exit(child)
            child.activity = None

    def retire(self, slot: Slot) -> None:
        worker = self._workers[slot.index]
        worker.end_call()
        worker.child.is_leaving = True
        worker.child.send(protocol.Stop())
        worker.child.call_at(time.monotonic() + _EXIT_SECONDS, _insist)

    def lose(self, batch: Batch, index: int, loss: Loss) -> None:
        worker, job = self._workers[batch.slot.index], _job_of(batch)
        child, title = worker.child, worker.title

        def make_error(item: str) -> BaseException:
            if loss is Loss.TIMED_OUT:
                return TaskTimeout(f"{item} ran for more than {job.timeout:g} s in {title}")
            when = "while running" if loss is Loss.DIED else "before it delivered the result of"
            why = ", to stop a cancelled call that held the GIL" if batch.cancelled else ""
            message = f"{title} {child.describe_exit()} {when} {item}{why}"
            return WorkerDied(message, index, child.pid, child.exitcode)

        if loss is Loss.TIMED_OUT:
            child.last_error = f"TaskTimeout: item {index} ran for more than {job.timeout:g} s"
        job.lose(
            Run(index, index + 1, child.slot, time.monotonic() - batch.sent),
            make_error,
            self._errors,
        )

    # Housekeeping.

    def _tick(self) -> None:
        self._alarm = math.inf
        self.scheduler.tick(time.monotonic())
        self.step()

    def _tidy(self) -> None:
        if self.has_ended:
            return
        self.driver.call_at(time.monotonic() + _TIDY_SECONDS, self._tidy)
        stale, applies = self.code_cache.tidy(), self.applies
        if applies and applies not in self.jobs:
            assert isinstance(applies.sink, CallsSink)
            applies.sink.packer.let_go()
            has_moved_on = stale or applies.route.cell != Route().cell
            if has_moved_on or not applies.code.is_worth_keeping():
                self.applies = None
        self._end_calls()
        imports = environment.imports_wanted()
        for index, worker in self._workers.items():
            worker.stale_globals += stale
            if self.scheduler.slots[index].state is State.IDLE and (stale or not self.jobs):
                worker.tidy(imports)

    def _end(self) -> None:
        self.has_ended = True
        self._initializer = self.applies = None
        self.code_cache.clear()
        self.transport.close()
        _open_engines.discard(self)
        remembered.release_stale(everything=not _open_engines)
        self._changed.wake()


def _job_of(batch: Batch) -> Job:
    assert isinstance(batch.work, Job)
    return batch.work


def _insist(child: Child) -> None:
    reason = f"a thread or child process kept it from exiting for {_EXIT_SECONDS:g} s"
    child.monitor.route.write(
        2, [f"[mpnb killed worker {child.slot} (pid {child.pid}): {reason}]\n"]
    )
    child.kill()
