"""A `Process` or a rank, with the methods that `BaseProcess` wants."""

import contextlib
import os
import signal
import sys
import time
import types
from collections.abc import Sequence
from typing import Any

from mpnb import _protocol as protocol
from mpnb._notebook.state.capture import Capture
from mpnb._notebook.surroundings import environment
from mpnb._os import system
from mpnb._os.handles import Handle
from mpnb._pickling import diagnose
from mpnb._runtime import driver, outcomes
from mpnb._runtime.child import Activity, Child, Starter
from mpnb._runtime.ledger import JobRecord
from mpnb._runtime.route import Route
from mpnb._runtime.supervisor import Supervisor
from mpnb.status import Outcome

LOST = 255  # The exit code of a child whose own is unknown, as in the standard library.
_ENTRY = "mpnb._child.process:run_process"
_OWN_WAY_SECONDS = 0.3  # For a process that the handler of an interrupt has asked to end.


def stop_once(supervisor: Supervisor, interrupt: KeyboardInterrupt) -> None:
    """One interrupt passes several places that stop children, and a second stop would kill them."""
    stopped = vars(interrupt).setdefault("mpnb_stopped", set())
    if id(supervisor) not in stopped and not supervisor.is_service:
        stopped.add(id(supervisor))
        supervisor.interrupt()


class stopping_on_interrupt:
    """Not a `contextmanager`, which would undo the traceback that says where the children were."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, KeyboardInterrupt):
            stop_once(self._supervisor, error)


class Popen:
    """Made in the caller's thread."""

    child: Child

    def __init__(self, supervisor: Supervisor) -> None:
        self.exitcode: int | None = None
        self.error: str | None = None  # A summary of what it raised, or of how it was lost.
        self.held: object = None  # What it was sent. A proxy must live until the child has its own.
        self._supervisor = supervisor
        self._driver = driver.current()
        with system.naming_the_descriptor_limit():
            near, far = os.pipe()
        self._sentinel, self._alive = Handle(near, 0), [Handle(far, 0)]

    def start(
        self,
        profile: protocol.Profile,
        route: Route,
        starter: Starter,
        process: Capture,
        job: JobRecord | None = None,
    ) -> None:
        """Ask for the process, as the next item of `job`. `wait_until_started` waits for it."""
        surroundings, supervisor = environment.current(), self._supervisor

        def start() -> None:
            child = supervisor.start(supervisor.next_slot(), profile, _ENTRY, route, starter, self)
            self.child, self.held = child, process
            if job:
                self.begin_item(job)
            child.send_environment(surroundings)
            child.send(protocol.RunProcess(process.payload), process.handles)

        self._driver.run(start)

    def wait_until_started(self) -> None:
        self.child.wait_until_started()
        if self.pid is None:
            raise OSError(f"{self.child.profile.name} could not start: {self.error}")

    # In the driver's thread.

    def begin_item(self, job: JobRecord) -> None:
        index, name = job.total or 0, self.child.profile.name
        job.total = index + 1
        self._supervisor.ledger.open(job)
        self.child.activity = Activity(job, index, time.monotonic(), lambda _: name)

    def end_item(self, is_done: bool) -> None:
        """One that is not done and has no `error` was cancelled."""
        child = self.child
        if child.activity is None:
            return
        job, has_failed = child.activity.job, bool(self.error and not is_done)
        has_died = self.child.owner is None and (child.exitcode or 0) <= 0
        failure: Outcome = "died" if has_died else "failed"
        run = child.end_items(1, "done" if is_done else failure if has_failed else "cancelled")
        child.activity, child.last_error = None, self.error
        child.items_done += is_done
        if is_done or has_failed:
            job.add_run(run)
        if self.error and has_failed:
            job.add_error(run.first, self.error)
            child.is_leaving = False
        job.done += is_done
        job.cancelled = not job.failed and (job.cancelled or not is_done)
        others = [each.activity for each in self._supervisor.running()]
        if not any(activity and activity.job is job for activity in others):
            self._supervisor.ledger.close(job)

    def on_message(
        self, child: Child, message: protocol.FromChild, handles: Sequence[Handle]
    ) -> None:
        if isinstance(message, protocol.Ready):
            self.held = None
        elif isinstance(message, protocol.ProcessFailed):
            self.error = message.summary
            outcomes.offer_post_mortem(message)

    def on_exit(self, child: Child) -> None:
        code = child.exitcode
        try:
            if code != 0 and not child.is_leaving:
                self.error = self.error or child.describe_exit()
            self.end_item(is_done=code == 0)
        finally:
            self.held, self.exitcode = None, LOST if code is None else code
            self._alive.clear()

    def crashed(self, error: BaseException) -> None:
        self.error = f"mpnb failed while serving it: {diagnose.summarize(error)}"
        self.child.monitor.route.write(2, [f"{self.child.profile.name}: {self.error}\n"])

    # For any thread.

    @property
    def pid(self) -> int | None:
        return self.child.pid

    @property
    def sentinel(self) -> int:
        return self._sentinel.fd

    def poll(self) -> int | None:
        return self.exitcode

    def wait(self, timeout: float | None = None) -> int | None:
        job = self.child.activity and self.child.activity.job
        was_background = bool(job and job.background)
        try:
            if job:
                job.background = False
            with stopping_on_interrupt(self._supervisor):
                if timeout is None:
                    self._heed_earlier_interrupt()
                self.child.wait(timeout)
        finally:
            if job:
                job.background = was_background
        return self.exitcode

    def _heed_earlier_interrupt(self) -> None:
        """In `finally: p.join()`, the interrupt that should end the wait has come already."""
        handled = sys.exception()
        if not isinstance(handled, KeyboardInterrupt) or self.child.is_leaving:
            return
        if not self.child.wait(_OWN_WAY_SECONDS):
            stop_once(self._supervisor, handled)

    def interrupt(self) -> None:
        self._send_signal(signal.SIGINT)

    def terminate(self) -> None:
        self._send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self._send_signal(signal.SIGKILL)

    def _send_signal(self, number: int) -> None:
        def send() -> None:  # There is no child if `start` failed, or was interrupted.
            if child := getattr(self, "child", None):
                child.send_signal(number)

        self._driver.call(send)

    def close(self) -> None:
        with contextlib.suppress(AttributeError):
            del self._sentinel

    def __reduce__(self) -> Any:
        """Of a started `Process`, another process can use only the pid."""
        return types.SimpleNamespace, (), {"pid": self.pid}
