"""One process, seen from its parent: a pool's worker, a `Process` or a rank, on any host."""

import signal
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from mpnb import _protocol as protocol
from mpnb._child.signals import PROBE_SIGNAL
from mpnb._notebook.surroundings.environment import Environment
from mpnb._os import record
from mpnb._os.handles import Handle
from mpnb._pickling.failures import Frame
from mpnb._runtime import driver, outbox, prompts
from mpnb._runtime.ledger import JobRecord, Ledger, Run
from mpnb._runtime.link import Link, Listener
from mpnb._runtime.monitor import Monitor
from mpnb._runtime.route import Route
from mpnb._runtime.waiting import Waiters, can_wait
from mpnb.errors import describe_exit
from mpnb.status import Outcome, WorkerState, WorkerStatus

GRACE_SECONDS = 30.0  # For the handlers and `finally` blocks of a child that is being stopped.
RESPONSE_SECONDS = 1.0  # For it to begin handling the signal.
_PROBE_EVERY = 0.1

Starter = Callable[[Listener, protocol.Start], Link]


class Owner(Protocol):
    """Gives a child its work. It hears from the child in the driver's thread."""

    def on_message(
        self, child: "Child", message: protocol.FromChild, handles: Sequence[Handle]
    ) -> None: ...

    def on_exit(self, child: "Child") -> None: ...

    def crashed(self, error: BaseException) -> None:
        """mpnb's own code failed while it served the child."""


@dataclass(slots=True)
class Activity:
    """What a child has been given: one item, or a batch whose position is in its record."""

    job: JobRecord
    next: int  # The first item that has no outcome yet.
    since: float  # When that item began, as near as is known.
    describe: Callable[[int], str]
    batch: int | None = None


class Child:
    """Its methods are for the driver's thread, unless they say otherwise."""

    def __init__(
        self, slot: int, profile: protocol.Profile, route: Route, ledger: Ledger, owner: Owner
    ) -> None:
        self.slot = slot  # Its row in a snapshot.
        self.profile = profile
        self.monitor = Monitor(route)
        self.owner: Owner | None = owner
        self.link: Link | None = None
        self.activity: Activity | None = None
        self.is_ready = self.has_exited = False
        self.is_leaving = False  # It has been asked to end, or will be once it is idle.
        self.exitcode: int | None = None  # Also None if it could not be learned.
        self.changed = Waiters()  # Woken when it gets its pid, tells its stack, and exits.
        self.stack: list[Frame] = []  # As last heard,
        self.stack_time = 0.0  # and when.
        self.owes_stack = False  # A `StackRequest` is unanswered.
        self.from_debugger: deque[protocol.Prompt | protocol.Resumed] = deque()
        self.items_done = self.restarts = 0  # These three count its predecessors in the slot too.
        self.last_error: str | None = None
        self._ledger = ledger
        self._driver = driver.current()
        self._latest: tuple[JobRecord, int] | None = None  # The item that reported last.
        self._environment: Environment | None = None
        self._stopped_by: int | None = None
        self._is_handling_stop = False

    def launch(self, starter: Starter, entry: str) -> None:
        self.link = starter(self, protocol.Start(entry, self.profile, self.monitor.route.in_kernel))

    def send(self, message: protocol.ToChild, handles: Sequence[Handle] = ()) -> None:
        assert self.link
        self.link.send(message, handles)

    def send_environment(self, environment: Environment) -> None:
        if self._environment is not environment:
            self._environment = environment
            payload = environment.for_another_host() if self.where else environment.payload
            self.send(protocol.SetEnvironment(payload), environment.handles)

    # Its work.

    def end_items(self, count: int, outcome: Outcome) -> Run:
        """The next items of its activity have ended."""
        activity = self.activity
        assert activity
        items = range(activity.next, activity.next + count)
        span = self._ledger.add_span(self.slot, activity.job, items, activity.since, outcome)
        activity.next, activity.since = items.stop, span.end
        return Run(items.start, items.stop, self.slot, (span.end - span.start) / count)

    def position(self, batch: int) -> int | None:
        """The last item of this batch that it has begun. For any thread, also after the exit."""
        link = self.link
        has_begun = link and link.read_record(record.BATCH) == batch
        return link.read_record(record.POSITION) if link and has_begun else None

    # Ending it.

    def send_signal(self, number: int) -> None:
        if self.link and not self.has_exited:
            self.is_leaving = True
            if number != signal.SIGKILL and self.pid:
                self.link.signal(number)
            else:
                self.link.kill()

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)

    def stop(self, number: int, grace: float = GRACE_SECONDS) -> None:
        """Signal it. Kill it if it is slow to handle that, after `grace`, or the second time."""
        if self._stopped_by:
            self.kill()
            return
        self._stopped_by, now = number, time.monotonic()
        self.send_signal(number)
        self._probe(now + min(grace, RESPONSE_SECONDS))
        self.call_at(now + grace, Child.kill)

    def _probe(self, deadline: float) -> None:
        now = time.monotonic()
        if self._is_handling_stop:
            return
        if now >= deadline:
            self.kill()
        else:
            if self.link and deadline - now < RESPONSE_SECONDS / 2:
                self.link.send_control(protocol.Sever())  # It may be waiting for another rank.
            self.send_signal(PROBE_SIGNAL)
            self.call_at(now + _PROBE_EVERY, lambda child: child._probe(deadline))

    def call_at(self, when: float, action: Callable[["Child"], object]) -> None:
        """Call `action(child)` if it is still running then. The timer does not keep it alive."""
        reference = weakref.ref(self)

        def act() -> None:
            if (child := reference()) and not child.has_exited:
                action(child)

        self._driver.call_at(when, act)

    # The link's events.

    def on_started(self) -> None:
        self.changed.wake()

    def on_message(self, message: protocol.FromChild, handles: Sequence[Handle]) -> None:
        if isinstance(message, protocol.Prompt | protocol.Resumed):  # Its owner hears too.
            prompts.desk.hear(self, message)
        if isinstance(message, protocol.Output):
            self.monitor.take(message)
        elif isinstance(message, protocol.Report):
            self._report(message)
        elif isinstance(message, protocol.HandlesSignals):
            self._is_handling_stop |= self._stopped_by in message.numbers
        elif isinstance(message, protocol.QueueBacklog):
            outbox.adopt(message, handles)
        elif isinstance(message, protocol.Stack):
            self.stack, self.stack_time = message.frames, time.monotonic()
            self.owes_stack &= message.is_dump
            self.changed.wake()
        elif self.owner:
            self.is_ready |= isinstance(message, protocol.Ready)
            self.owner.on_message(self, message, handles)

    def _report(self, report: protocol.Report) -> None:
        if activity := self.activity:
            for (position, name), points in report.points.items():
                index = position if activity.batch else activity.next
                activity.job.add_points(index, name, points)
                self._latest = activity.job, index

    def on_exit(self, exitcode: int | None) -> None:
        owner, self.owner, self.exitcode = self.owner, None, exitcode
        try:
            self.monitor.end_lines()
            self.monitor.route.finish()
            if owner:
                owner.on_exit(self)
        finally:
            self.activity, self._environment, self.has_exited = None, None, True
            self.changed.wake()

    def crashed(self, error: BaseException) -> None:
        if self.owner:
            self.owner.crashed(error)
        self.kill()

    # For any thread.

    @property
    def pid(self) -> int | None:
        return self.link.pid if self.link else None

    @property
    def is_stopping(self) -> bool:
        return self._stopped_by is not None

    @property
    def where(self) -> str:
        return f" on {self.link.host}" if self.link and self.link.host else ""

    @property
    def is_given_up(self) -> bool:
        """No one wants what it is running any more."""
        activity = self.activity
        return self.has_exited or self.is_leaving or bool(activity and activity.job.finished)

    def describe(self) -> str:
        """Who it is, and what it is running."""
        who, activity = f"{self.profile.name} (pid {self.pid}{self.where})", self.activity
        if not (activity and activity.batch):
            return who
        item = max(activity.next, self.position(activity.batch) or 0)
        return f"{who}, on item {item} ({activity.describe(item)}) of `{activity.job.name}`"

    def describe_exit(self) -> str:
        """Finish the sentence "The process ..."."""
        trouble = self.link and self.link.trouble
        return describe_exit(self.exitcode) + (f" ({trouble})" if trouble else "")

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for its exit, where that is possible, and return whether it has exited."""
        self._driver.check_usable()
        return self.changed.wait_until(lambda: self.has_exited, timeout if can_wait() else 0)

    def wait_until_started(self) -> None:
        self.changed.wait_until(lambda: self.pid or self.has_exited)

    def snapshot(self, now: float) -> WorkerStatus:
        link, activity, latest = self.link, self.activity, self._latest
        state: WorkerState = "running" if activity else "idle"
        if self.has_exited:
            state = "exited" if self.is_leaving or self.exitcode == 0 else "dead"
        elif self.is_leaving or not self.is_ready:
            state = "leaving" if self.is_leaving else "starting"
        item = None
        if activity and self.is_ready:
            item = max(activity.next, (activity.batch and self.position(activity.batch)) or 0)
        else:
            activity = None
        return WorkerStatus(
            index=self.slot,
            pid=self.pid,
            state=state,
            host=link.host if link else None,
            device=self.profile.device,
            job=activity.job.id if activity else None,
            item=item,
            item_repr=activity.describe(item or 0) if activity else None,
            item_seconds=max(0.0, now - activity.since) if activity else None,
            items_done=self.items_done,
            restarts=self.restarts,
            last_error=self.last_error,
            exitcode=self.exitcode,
            gpu_bytes=link.read_record(record.GPU_BYTES) if link and not self.has_exited else 0,
            tracks=self.monitor.tracks(),
            curves=latest[0].curves(latest[1]) if latest else (),
        )
