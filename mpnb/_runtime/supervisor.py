"""Children that are started, shown and stopped together, with the ledger of their work.

A pool has one supervisor, and so has a launch of ranks, and each cell that starts a `Process`.
"""

import collections
import os
import signal
import sys
import time
import weakref
from collections.abc import Callable

from mpnb._protocol import Profile
from mpnb._runtime import driver, prompts, stacks
from mpnb._runtime.child import Child, Owner, Starter
from mpnb._runtime.ledger import Ledger, Running
from mpnb._runtime.route import Route
from mpnb.status import Span, Status, WorkerStatus

_MAX_SLOTS = 64
INTERRUPT_SECONDS = 0.6  # The prompt must be back within a second.

_supervisors: "weakref.WeakSet[Supervisor]" = weakref.WeakSet()


class Supervisor:
    """A source for the live view. Only the driver's thread changes it, so it needs no lock."""

    def __init__(
        self, title: str, terminate: Callable[[], None] | None = None, is_service: bool = False
    ) -> None:
        self.title = title
        self.is_service = is_service  # Its child serves an object, as a DataLoader's worker does.
        self.ledger = Ledger()
        self.children: dict[int, Child] = {}  # The latest in each slot.
        self._terminate = terminate
        self._replaced: list[Child] = []  # Still running, though their slots have been refilled.
        self._driver = driver.current()
        _supervisors.add(self)
        prompts.prepare()

    # In the driver's thread.

    def start(
        self, slot: int, profile: Profile, entry: str, route: Route, starter: Starter, owner: Owner
    ) -> Child:
        """Ask for a process. `Child.wait_until_started` waits for it."""
        child = Child(slot, profile, route, self.ledger, owner)
        child.launch(starter, entry)
        if earlier := self.children.get(slot):
            self._replaced = [each for each in (*self._replaced, earlier) if not each.has_exited]
        self.children[slot] = child
        return child

    def next_slot(self) -> int:
        """A new one, or once there are many, that of a child that has ended."""
        ended = (slot for slot, child in self.children.items() if child.has_exited)
        count = len(self.children)
        return count if count < _MAX_SLOTS else next(ended, count)

    # In any thread.

    def running(self) -> list[Child]:
        children = *self.children.copy().values(), *self._replaced
        return [child for child in children if not child.has_exited]

    def cancel(self) -> None:
        """Stop every child."""
        if self._terminate:
            self._driver.call(self._terminate)
        for child in self.running():
            self._driver.call(child.stop, signal.SIGTERM)

    def interrupt(self) -> None:
        """Raise KeyboardInterrupt in each child. Those that take their time end unwatched."""
        children, deadline = self.running(), time.monotonic() + INTERRUPT_SECONDS
        try:
            stacks.explain_interrupt(children)
        finally:
            for child in children:
                self._driver.call(child.stop, signal.SIGINT)
        for child in children:
            child.wait(deadline - time.monotonic())

    def stacks(self) -> stacks.Stacks:
        """Where each child is now."""
        return stacks.show(self.running())

    def status(self) -> Status:
        """A snapshot of the children and their jobs."""
        now = time.monotonic()
        workers = self._workers(now)
        running: dict[int, dict[int, Running]] = collections.defaultdict(dict)
        spans = []
        for each in workers:
            if each.job is not None and each.item is not None:
                seconds = each.item_seconds or 0.0
                running[each.job][each.item] = Running(each.index, seconds)
                spans.append(
                    Span(each.index, each.job, each.item, 1, now - seconds, now, "running")
                )
        jobs = self.ledger.jobs(running)
        if any(job.finished and job.finished >= now for job in jobs):
            # A job that is seen to have ended must come with its children's last state.
            workers = self._workers(now)
        return Status(self.title, now, workers, jobs, (*self.ledger.spans(), *spans))

    def _workers(self, now: float) -> tuple[WorkerStatus, ...]:
        children, spans = sorted(self.children.copy().items()), self.ledger.spans()
        return tuple(stacks.with_line(child.snapshot(now), child, spans) for _, child in children)


def living() -> list[Supervisor]:
    """Every pool, launch and group of processes that still has children."""
    return [each for each in list(_supervisors) if each.running() and not each.is_service]


def draw_seed() -> int:
    """For children's random streams. Like a DataLoader's, it comes from torch's generator."""
    torch = sys.modules.get("torch")
    if torch is None or not hasattr(torch, "compile"):  # Another thread may be importing it.
        return int.from_bytes(os.urandom(8))
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_())


os.register_at_fork(after_in_child=_supervisors.clear)
