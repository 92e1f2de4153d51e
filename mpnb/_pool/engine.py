"""Runs one pool, from its launch to its end: it admits jobs, and sees each one out.

Methods run in the driver's thread unless they say otherwise.
"""

import contextlib
import dataclasses
import functools
import math
import time
import weakref
from collections.abc import Callable

from mpnb._notebook.code import CodeCache
from mpnb._notebook.state import remembered
from mpnb._notebook.surroundings import environment
from mpnb._pool.job import Job
from mpnb._pool.work import Slot, State
from mpnb._pool.worker import Startup
from mpnb._pool.worker_group import Settings, WorkerGroup
from mpnb._runtime import driver
from mpnb._runtime.route import Route
from mpnb._runtime.transport import Transport
from mpnb._runtime.waiting import Waiters, can_wait
from mpnb.errors import CancelledError
from mpnb.status import Status

_TIDY_SECONDS = 0.5

_open_engines: "weakref.WeakSet[Engine]" = weakref.WeakSet()


class Engine:
    def __init__(self, transport: Transport, settings: Settings) -> None:
        """In the caller's thread. Nothing starts until `launch`."""
        self.driver = driver.current()
        self.transport = transport
        self.settings = settings
        self.workers = WorkerGroup(self, transport, settings)
        self.scheduler, self.supervisor = self.workers.scheduler, self.workers.supervisor
        self.ledger = self.supervisor.ledger
        self.code_cache = CodeCache(transport.vet)
        self.jobs: dict[Job, object] = {}  # The unfinished ones. Each keeps its Pool alive.
        self.applies: Job | None = None  # The run of `apply` calls that the next one may join.
        # The last job's code and time for an item, if tiny: a loop of short maps need not measure.
        self.last_pace: tuple[int, float | None] = 0, None
        self.all_busy = False  # Then a worker's results will wake the driver soon enough.
        self.is_closing = self.has_ended = False
        self.start_error: BaseException | None = None  # Not yet raised to anyone.
        self.changed = Waiters()  # Woken when a worker starts or exits, and at the end.
        self._alarm = math.inf

    # For any thread.

    def wait_until(self, condition: Callable[[], object]) -> None:
        """Where waiting is impossible, the driver or the lifelines finish the job by themselves."""
        self.driver.check_usable()
        if can_wait():
            self.changed.wait_until(condition)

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
        return not is_wanted or (
            slot.index in self.workers.by_slot and slot.state is not State.ENDING
        )

    def identity(self, slot: int) -> object:
        """Of the worker in this slot. A replacement has another."""
        child = self.supervisor.children.get(slot)
        return slot, child.restarts if child else 0

    def status(self) -> Status:
        status, size = self.supervisor.status(), self.scheduler.size
        workers = [
            each if each.index < size else dataclasses.replace(each, state="leaving")
            for each in status.workers
            if each.index < size or each.state not in ("exited", "dead")
        ]
        return dataclasses.replace(status, workers=tuple(workers))

    # The pool's requests.

    def launch(self, startup: Startup) -> None:
        """Start the workers that are missing, now and from now on."""
        if self not in _open_engines and not self.has_ended:
            _open_engines.add(self)
            self.driver.call_at(time.monotonic() + _TIDY_SECONDS, self._tidy)
        self.workers.startup, self.start_error = startup, None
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

    def _stop_all(
        self, error_for: Callable[[Job], BaseException], kill: bool, summary: str = ""
    ) -> None:
        jobs = list(self.jobs)
        for job in jobs:  # All are stopped before any worker is given more.
            job.stop(error_for(job), kill, summary)
        for job in jobs:
            self.settle(job)

    def resize(self, size: int) -> None:
        self.workers.resize(size)
        self.step()

    def restart(self, startup: Startup) -> None:
        self.scheduler.kill_all()
        self.cancel_all("was stopped by `restart`")
        self.launch(startup)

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
        for worker in self.workers.by_slot.values():
            if worker.job and worker.job not in self.jobs and worker.job is not self.applies:
                worker.end_call()

    def cannot_start(self, error: BaseException, summary: str = "") -> None:
        """Fail the waiting work once, and start no more workers until the next call."""
        if not self.scheduler.paused:
            self.scheduler.pause()
            self.start_error = None if any(not job.stopped for job in self.jobs) else error
            self._stop_all(lambda job: error, False, summary)
            self.changed.wake()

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
            applies.packer.let_go()
            has_moved_on = stale or applies.route.cell != Route().cell
            if has_moved_on or not applies.code.is_worth_keeping():
                self.applies = None
        self._end_calls()
        imports = environment.imports_wanted()
        for index, worker in self.workers.by_slot.items():
            worker.stale_globals += stale
            if self.scheduler.slots[index].state is State.IDLE and (stale or not self.jobs):
                worker.tidy(imports)

    def _end(self) -> None:
        self.has_ended = True
        self.workers.startup = self.applies = None
        self.code_cache.clear()
        self.transport.close()
        _open_engines.discard(self)
        remembered.release_stale(everything=not _open_engines)
        self.changed.wake()
