"""The parent's view of a child that does one thing and exits: a `Process` or a rank."""

import contextlib
import os
import signal
import threading
import time
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from mpnb._child.profile import Profile
from mpnb._notebook import environment
from mpnb._notebook.capture import Capture
from mpnb._os import record, system
from mpnb._os.channel import Message
from mpnb._os.handles import Handle
from mpnb._pickling import diagnose
from mpnb._runtime import driver, outbox
from mpnb._runtime.crew import Crew
from mpnb._runtime.link import Link, Listener
from mpnb._runtime.monitor import Monitor
from mpnb._runtime.route import Route
from mpnb.errors import describe_exit
from mpnb.status import WorkerState, WorkerStatus

GRACE = 0.5  # Seconds between asking a child to stop and killing it.
LOST = 255  # The exit code of a child whose own is unknown, as in the standard library.

Starter = Callable[[Listener, str, Profile, bool], Link]


class Child:
    """Made in the caller's thread. It has the methods that `BaseProcess` wants of a Popen."""

    def __init__(self, profile: Profile, route: Route, crew: Crew | None, job: str) -> None:
        self.profile = profile
        self.monitor = Monitor(route)
        self.link: Link | None = None
        self.exitcode: int | None = None
        self.error: str | None = None  # A summary of what it raised, or of how it was lost.
        self.stopped = False  # Whether it was asked to end.
        self.started = time.monotonic()
        self.waiters = 0
        self._crew, self._job = crew, job
        self._driver = driver.current()
        self._work: Capture | None = None
        self._has_begun = threading.Event()
        with system.naming_the_descriptor_limit():
            near, far = os.pipe()
        self._sentinel, self._alive = Handle(near, 0), [Handle(far, 0)]
        self._has_ended = threading.Event()

    def start(self, starter: Starter, entry: str, work: Capture, *extra: Handle) -> None:
        """Ask for the process. `wait_until_begun` waits for it."""
        self._driver.run(self._start, starter, entry, environment.current(), work, extra)

    def _start(
        self,
        starter: Starter,
        entry: str,
        surroundings: environment.Environment,
        work: Capture,
        extra: Sequence[Handle],
    ) -> None:
        link = self.link = starter(self, entry, self.profile, self.monitor.route.in_kernel)
        if self._crew:
            self._crew.add(self, self._job)
        self._work = work  # A manager's proxy must live here until the child has its own.
        link.send(("environment", surroundings.payload), surroundings.handles)
        link.send(("work", work.payload), work.handles)
        link.send(("extra", *self.extra()), extra)

    def extra(self) -> Message:
        """What the child's entry point needs besides its work."""
        return ()

    def wait_until_begun(self) -> None:
        _wait(self._has_begun, None)
        if self.pid is None:
            raise OSError(f"{self.profile.name} could not start: {self.error}")

    # The link's events, in the driver's thread.

    def on_started(self) -> None:
        self._has_begun.set()

    def on_message(self, message: Message, handles: Sequence[Handle]) -> None:
        kind = message[0]
        if kind == "loaded":
            self._work = None
        elif kind == "error":
            self.error = message[1]
        elif kind == "letters":
            outbox.adopt(message[1], handles)
        else:
            self.monitor.take(message)

    def on_exit(self, exitcode: int | None) -> None:
        assert self.link
        try:
            self.monitor.end_lines()
            self.monitor.route.finish()
            if exitcode != 0 and not self.stopped:
                self.error = self.error or self.link.trouble or describe_exit(exitcode)
        finally:
            self._work = None
            self.exitcode = LOST if exitcode is None else exitcode
            if self._crew:
                self._crew.remove(self)
            self._alive.clear()
            self._has_begun.set()
            self._has_ended.set()

    def crashed(self, error: BaseException) -> None:
        self.error = f"mpnb failed while serving it: {diagnose.summarize(error)}"
        self.monitor.route.write(2, [f"{self.profile.name}: {self.error}\n"])
        if self.link:
            self.link.kill()

    # For any thread.

    @property
    def pid(self) -> int | None:
        return self.link.pid if self.link else None

    @property
    def sentinel(self) -> int:
        return self._sentinel.fd

    def poll(self) -> int | None:
        return self.exitcode

    def wait(self, timeout: float | None = None) -> int | None:
        self.waiters += 1
        try:
            # A finalizer may join from the driver's thread, which can't wait for itself.
            if not self._driver.is_current_thread():
                self._driver.check_usable()
                _wait(self._has_ended, timeout)
        finally:
            self.waiters -= 1
        return self.exitcode

    def interrupt(self) -> None:
        self._driver.call(self._signal, signal.SIGINT)

    def terminate(self) -> None:
        self._driver.call(self._signal, signal.SIGTERM)

    def kill(self) -> None:
        self._driver.call(self._signal, signal.SIGKILL)

    def stop(self, number: int = signal.SIGTERM, grace: float = GRACE) -> None:
        """Send a signal, and kill the child if it is still there after `grace` seconds."""
        me = weakref.ref(self)  # The timer must not keep the results of a child that has ended.

        def kill() -> None:
            if child := me():
                child.kill()

        self._driver.call(self._signal, number)
        self._driver.call(self._driver.call_at, time.monotonic() + grace, kill)

    def _signal(self, number: int) -> None:
        if self.link and self.exitcode is None:
            self.stopped = True
            if number != signal.SIGKILL and self.pid:
                self.link.signal(number)
            else:
                self.link.kill()

    def close(self) -> None:
        with contextlib.suppress(AttributeError):
            del self._sentinel

    def __reduce__(self) -> Any:
        """Of a started `Process`, another process can use only the pid."""
        return types.SimpleNamespace, (), {"pid": self.pid}

    def snapshot(self, index: int, job: int, now: float) -> WorkerStatus:
        link, exitcode = self.link, self.exitcode
        state: WorkerState = "running" if self.pid else "starting"
        if exitcode is not None:
            state = "dead" if self.failed else "exited"
        running = state == "running"
        return WorkerStatus(
            index=index,
            pid=self.pid,
            state=state,
            host=link.host if link else None,
            device=self.profile.device,
            job=job if running else None,
            item=index if running else None,
            item_repr=self.profile.name if running else None,
            item_seconds=now - self.started if running else None,
            items_done=int(exitcode == 0),
            last_error=self.error,
            exitcode=exitcode,
            gpu_bytes=link.read_record(record.GPU_BYTES) if link and running else 0,
            tracks=self.monitor.tracks(),
            curves=self.monitor.curves(),
        )

    @property
    def failed(self) -> bool:
        return bool(self.exitcode) and (self.error is not None or not self.stopped)


def _wait(event: threading.Event, timeout: float | None) -> None:
    """Wait in short steps: a signal that is sent to another thread would not wake this one."""
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    while not event.wait(min(0.2, deadline - time.monotonic())) and time.monotonic() < deadline:
        pass
