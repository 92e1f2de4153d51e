"""A child that does one piece of work and exits, with the methods that `BaseProcess` wants."""

import contextlib
import os
import signal
import time
import types
from collections.abc import Sequence
from typing import Any

from mpnb import _protocol as protocol
from mpnb._notebook import environment
from mpnb._notebook.capture import Capture
from mpnb._os import system
from mpnb._os.handles import Handle
from mpnb._pickling import diagnose
from mpnb._runtime import driver, outcomes
from mpnb._runtime.child import Activity, Child, Starter
from mpnb._runtime.ledger import JobRecord
from mpnb._runtime.route import Route
from mpnb._runtime.supervisor import Supervisor

LOST = 255  # The exit code of a child whose own is unknown, as in the standard library.


class Popen:
    """Made in the caller's thread. Its work is the next item of `job`."""

    child: Child

    def __init__(self, supervisor: Supervisor, job: JobRecord) -> None:
        self.exitcode: int | None = None
        self.error: str | None = None  # A summary of what it raised, or of how it was lost.
        self._supervisor, self._job = supervisor, job
        self._driver = driver.current()
        self._work: Capture | None = None
        with system.naming_the_descriptor_limit():
            near, far = os.pipe()
        self._sentinel, self._alive = Handle(near, 0), [Handle(far, 0)]

    def start(
        self, profile: protocol.Profile, entry: str, route: Route, starter: Starter, work: Capture
    ) -> None:
        """Ask for the process. `wait_until_started` waits for it."""
        surroundings, supervisor, job = environment.current(), self._supervisor, self._job

        def start() -> None:
            child = supervisor.start(supervisor.next_slot(), profile, entry, route, starter, self)
            self.child, self._work = child, work  # A proxy must live until the child has its own.
            index = job.total or 0
            job.total = index + 1
            supervisor.ledger.open(job)
            child.activity = Activity(job, index, time.monotonic(), lambda _: profile.name)
            child.send_environment(surroundings)
            child.send(protocol.RunProcess(work.payload), work.handles)

        self._driver.run(start)

    def wait_until_started(self) -> None:
        self.child.wait_until_started()
        if self.pid is None:
            raise OSError(f"{self.child.profile.name} could not start: {self.error}")

    # The child's events, in the driver's thread.

    def on_message(
        self, child: Child, message: protocol.FromChild, handles: Sequence[Handle]
    ) -> None:
        if isinstance(message, protocol.Ready):
            self._work = None
        elif isinstance(message, protocol.ProcessFailed):
            self.error = message.summary
            outcomes.offer_post_mortem(message)

    def on_exit(self, child: Child) -> None:
        code, job = child.exitcode, self._job
        try:
            if code != 0 and not child.is_leaving:
                self.error = self.error or child.describe_exit()
            run = child.end_items(
                1, "done" if code == 0 else "failed" if (code or 0) > 0 else "died"
            )
            child.activity, child.last_error, child.items_done = None, self.error, int(code == 0)
            if code == 0 or self.error:
                job.add_run(run)
            if self.error and code != 0:
                job.add_error(run.first, self.error)
                child.is_leaving = False
            job.done += code == 0
            job.cancelled = not job.failed and (job.cancelled or code != 0)
            others = [each.activity for each in self._supervisor.running()]
            if not any(activity and activity.job is job for activity in others):
                self._supervisor.ledger.close(job)
        finally:
            self._work, self.exitcode = None, LOST if code is None else code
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
        was_background, self._job.background = self._job.background, False
        try:
            self.child.wait(timeout)
        finally:
            self._job.background = was_background
        return self.exitcode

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
