"""A pool's workers: carries out the scheduler's instructions, and gives it the workers' events.

All of this runs in the driver's thread.
"""

import functools
import signal
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from mpnb import _protocol as protocol
from mpnb._notebook.code import CodeCache
from mpnb._os.handles import Handle
from mpnb._pickling import diagnose, failures
from mpnb._pool.job import Job
from mpnb._pool.scheduler import Scheduler
from mpnb._pool.work import Batch, Loss, Slot, State
from mpnb._pool.worker import Startup, Worker
from mpnb._runtime import driver, outcomes, stacks
from mpnb._runtime.child import Child
from mpnb._runtime.lanes import Lane
from mpnb._runtime.ledger import Run
from mpnb._runtime.route import Route
from mpnb._runtime.supervisor import Supervisor
from mpnb._runtime.transport import Transport
from mpnb._runtime.waiting import Waiters
from mpnb.errors import TaskTimeout, WorkerDied

_EXIT_SECONDS = 10.0


class Settings(NamedTuple):
    size: int
    max_tasks: int | None
    threads: int | None
    devices: Sequence[str]
    initializer: Callable[[], object] | None
    seed: int | None
    entropy: int  # For the workers' own random streams.


class Engine(Protocol):
    """The pool's engine, as its workers see it."""

    code_cache: CodeCache
    changed: Waiters

    def step(self) -> None: ...

    def settle(self, job: Job) -> None: ...

    def cannot_start(self, error: BaseException, summary: str = "") -> None: ...

    def terminate(self) -> None: ...

    def crashed(self, error: BaseException) -> None: ...


class WorkerGroup:
    def __init__(self, engine: Engine, transport: Transport, settings: Settings) -> None:
        """In the caller's thread."""
        self.scheduler = Scheduler(self, settings.size, settings.max_tasks, transport)
        self.supervisor = Supervisor("Pool", engine.terminate)
        self.by_slot: dict[int, Worker] = {}  # Those that have a process.
        self.startup: Startup | None = None
        self._engine, self._transport, self._settings = engine, transport, settings
        self._driver = driver.current()
        self._share = transport.threads_each(settings.size)  # Of the CPUs, for each worker.
        self._route = Route()
        self._errors = Lane("mpnb-errors")  # Not a job's lane, which may be busy unpickling.

    def crashed(self, error: BaseException) -> None:
        self._engine.crashed(error)

    def resize(self, size: int) -> None:
        self.scheduler.resize(size)
        self._share = self._transport.threads_each(size)

    # The workers' events.

    def on_message(
        self, child: Child, message: protocol.FromChild, handles: Sequence[Handle]
    ) -> None:
        worker, slot = self.by_slot[child.slot], self.scheduler.slots[child.slot]
        match message:
            case protocol.Results() if slot.batch:
                self._take_results(worker, slot.batch, message, handles)
            case protocol.CallEnded():
                worker.open_calls.popleft()
            case protocol.Began() if slot.batch:
                self.scheduler.began(slot.batch, time.monotonic())
                self._engine.step()
            case protocol.Prompt() | protocol.Resumed() if slot.batch:
                is_there = isinstance(message, protocol.Prompt)
                self.scheduler.at_breakpoint(slot.batch, is_there, time.monotonic())
                self._engine.step()
            case protocol.Notice(text):
                code, route = worker.open_calls[0]
                if self._engine.code_cache.is_news(code, text):
                    route.write(2, [f"{text}\n"])
            case protocol.Ready():
                child.monitor.end_lines()
                self.scheduler.worker_ready(slot)
                self._engine.step()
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
        self._engine.settle(job)

    def _open_start_error(
        self, worker: Worker, raised: protocol.Raised, handles: Sequence[Handle]
    ) -> None:
        """In a lane, which holds the handles meanwhile."""
        error = outcomes.error_of(raised)
        failures.annotate(error, f"Raised by the initializer, in {worker.title}")
        self._driver.call(self._initializer_failed, worker.child, error, diagnose.summarize(error))

    def _initializer_failed(self, child: Child, error: BaseException, summary: str) -> None:
        if not (child.is_leaving or child.has_exited):
            self._engine.cannot_start(error, summary)
            child.last_error = summary

    def on_exit(self, child: Child) -> None:
        worker, slot = self.by_slot[child.slot], self.scheduler.slots[child.slot]
        batch, was_starting = slot.batch, slot.state is State.STARTING
        if slot.state is not State.ENDING:
            child.last_error = f"{worker.title} {child.describe_exit()}"
        if child.activity:
            child.end_items(1, "died")
        may_retry = self.scheduler.worker_exited(slot)
        del self.by_slot[child.slot]
        # A kill from outside may be chance, but a crash or an exit in the initializer would recur.
        if was_starting and not (may_retry and child.exitcode in (None, -9, -15)):
            message = f"{worker.title} {child.describe_exit()} while starting or in its initializer"
            self._engine.cannot_start(WorkerDied(message, None, child.pid, child.exitcode))
        if batch:
            self._engine.settle(_job_of(batch))
        self._engine.step()
        self._engine.changed.wake()

    # The scheduler's instructions.

    def start(self, slot: Slot) -> None:
        index, settings = slot.index, self._settings
        earlier = self.supervisor.children.get(index)
        restarts = earlier.restarts + 1 if earlier else 0
        device = settings.devices[index % len(settings.devices)]
        # With a seed, an initializer must make the same things in every worker.
        seed = (settings.entropy, index, restarts) if settings.seed is None else (settings.seed,)
        name, size = f"PoolWorker-{index}", self.scheduler.size
        profile = protocol.Profile(
            name, index, size, self._threads(settings.seed is not None), seed, device
        )
        entry, starter = "mpnb._child.worker:serve", self._transport.start
        try:
            child = self.supervisor.start(index, profile, entry, self._route, starter, self)
        except Exception as error:
            # By way of that lane, so that the items lost with its predecessor get their own errors.
            self._errors.add(functools.partial(self._driver.call, self._never_started, slot, error))
            return
        if earlier:
            child.restarts, child.items_done = restarts, earlier.items_done
            child.last_error = earlier.last_error
        assert self.startup
        self.by_slot[index] = Worker(child, self.startup)
        self._engine.changed.wake()

    def _never_started(self, slot: Slot, error: Exception) -> None:
        self._engine.cannot_start(error)
        self.scheduler.worker_exited(slot)
        self._engine.step()

    def run(self, batch: Batch) -> None:
        job = _job_of(batch)
        is_seeded = job.options.seed is not None or self._settings.seed is not None
        size = protocol.Resize(self.scheduler.size, self._threads(is_seeded))
        self.by_slot[batch.slot.index].run(batch, job, size)

    def _threads(self, is_seeded: bool) -> int:
        """The number of threads changes the order of floating-point sums."""
        return self._settings.threads or (1 if is_seeded else self._share)

    def preempt(self, batch: Batch, cut: bool) -> None:
        if link := self.by_slot[batch.slot.index].child.link:
            link.send_control(protocol.Preempt(batch.id, cut))

    def position(self, batch: Batch) -> int:
        position = self.by_slot[batch.slot.index].child.position(batch.id)
        return batch.first - 1 if position is None else position

    def kill(self, slot: Slot) -> None:
        if (worker := self.by_slot.get(slot.index)) is None:
            return
        if slot.batch and slot.batch.work.is_interrupted:
            if worker.child.is_leaving:  # As when `terminate` follows. A second stop would kill it.
                return
            # It may take its time over a checkpoint, while another takes its place.
            worker.child.send(protocol.Stop())
            worker.child.stop(signal.SIGINT)
            self._driver.call(self._disown, worker.child)
        elif slot.batch and slot.batch.timed_out is not None:
            stacks.kill_after_a_look(worker.child)
        else:
            worker.child.kill()

    def _disown(self, child: Child) -> None:
        if child.owner:
            child.owner = None
            self.on_exit(child)
            child.activity = None

    def retire(self, slot: Slot) -> None:
        worker = self.by_slot[slot.index]
        worker.end_call()
        worker.child.is_leaving = True
        worker.child.send(protocol.Stop())
        worker.child.call_at(time.monotonic() + _EXIT_SECONDS, _insist)

    def lose(self, batch: Batch, index: int, loss: Loss) -> None:
        worker, job = self.by_slot[batch.slot.index], _job_of(batch)
        child, title = worker.child, worker.title

        def make_error(item: str) -> BaseException:
            if loss is Loss.TIMED_OUT:
                where = f", and was at {line}" if (line := stacks.line_of(child)) else ""
                error = TaskTimeout(f"{item} ran for more than {job.timeout:g} s in {title}{where}")
                return error.with_traceback(failures.traceback_of(stacks.frames_of(child)))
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


def _job_of(batch: Batch) -> Job:
    assert isinstance(batch.work, Job)
    return batch.work


def _insist(child: Child) -> None:
    reason = f"a thread or child process kept it from exiting for {_EXIT_SECONDS:g} s"
    child.monitor.route.write(
        2, [f"[mpnb killed worker {child.slot} (pid {child.pid}): {reason}]\n"]
    )
    child.kill()
