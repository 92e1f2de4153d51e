"""The parent's end of one child. Everything here runs in the driver's thread."""

import contextlib
import multiprocessing
import os
import select
import signal
import socket
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from mpnb._os import forkserver, record, system
from mpnb._os.channel import RETRY_SECONDS, Channel
from mpnb._os.handles import Handle
from mpnb._os.server import NUMBER
from mpnb._pickling import failures
from mpnb._protocol import Control, FromChild, Stack, Start, Text, ToChild
from mpnb._runtime import driver


class Listener(Protocol):
    """Hears from a link, always in a later turn of the driver than the call that caused it."""

    def on_started(self) -> None:
        """The child exists, and the link has its pid."""

    def on_message(self, message: FromChild, handles: Sequence[Handle]) -> None: ...

    def on_exit(self, exitcode: int | None) -> None:
        """The last call. Every whole message that the child sent has been delivered."""

    def crashed(self, error: BaseException) -> None:
        """mpnb's own code failed while it served this link."""


class Link(Protocol):
    """A child on this machine or on another."""

    pid: int | None
    host: str | None
    trouble: str  # Why it never started, or was lost, if that is known.

    def send(self, message: ToChild, handles: Sequence[Handle] = ()) -> None: ...

    def send_control(self, message: Control) -> None:
        """Reach the child even while its main thread is busy."""

    def signal(self, number: int) -> None:
        """Signal the child itself, and not the processes that it has started."""

    def kill(self) -> None: ...

    def read_record(self, field: int) -> int:
        """One of the numbers in `mpnb._os.record`. Any thread may ask, also after the exit."""


class LocalLink:
    """A child of the fork server."""

    host: str | None = None

    def __init__(
        self, listener: Listener, start: Start, server: forkserver.Server | None = None
    ) -> None:
        self.pid: int | None = None
        self.trouble = ""
        self._listener: Listener | None = listener
        self._driver = driver.current()
        self._server: forkserver.Server | None = server or forkserver.shared_server()
        self._pipes: dict[int, tuple[int, Handle]] = {}
        self._pipe_poller = select.poll()
        self._dump = ""
        self._channel_open = self._server_there = True
        with system.naming_the_descriptor_limit():
            self._connect(self._server)
        record.of_children[self] = self._record
        self._driver.watch(self._channel.socket.fileno(), self._read_channel)
        self._driver.watch(self._status.fd, self._read_status)
        self._driver.watch(self._control.socket.fileno(), self._read_dump)
        for fd in self._pipes:
            self._pipe_poller.register(fd, select.POLLIN)
            self._driver.watch(fd, self._read_pipes)
        authkey = bytes(multiprocessing.current_process().authkey)
        self.send(start._replace(authkey=authkey))

    def _connect(self, server: forkserver.Server) -> None:
        self._channel: Channel[ToChild, FromChild]
        self._control: Channel[Control, None]
        self._channel, far_channel = _channel()
        self._control, far_control = _channel()
        self._status, far_status = _pipe()
        far_pipes = []
        for stream in (1, 2):
            near, far = _pipe()
            self._pipes[near.fd] = stream, near
            far_pipes.append(far)
        record_file = record.create()
        self._record = record.open_record(record_file)
        self._lifeline = forkserver.Lifeline()
        # Kept until the child has them: macOS empties a socket that only a message holds.
        self._far_ends = [far_channel, far_control, *far_pipes, record_file]
        server.fork("mpnb._child.bootstrap:main", far_status, self._lifeline, *self._far_ends)

    def send(self, message: ToChild, handles: Sequence[Handle] = ()) -> None:
        if self._channel_open:
            self._push(lambda: self._channel.send(message, handles))

    def _flush(self) -> None:
        if self._channel_open:
            self._push(self._channel.flush)

    def _push(self, attempt: Callable[[], bool]) -> None:
        try:
            is_done = attempt()
        except ConnectionError:
            is_done = True  # Its exit will be heard of.
        is_stalled = not is_done and self._channel.is_stalled
        if is_stalled:
            self._driver.call_at(time.monotonic() + RETRY_SECONDS, self._flush)
        on_writable = None if is_done or is_stalled else self._flush
        self._driver.watch_writable(self._channel.socket.fileno(), on_writable)

    def send_control(self, message: Control) -> None:
        with contextlib.suppress(OSError):
            self._control.send(message)

    def read_record(self, field: int) -> int:
        return self._record[field]

    def signal(self, number: int) -> None:
        if self.pid and self._listener:
            with contextlib.suppress(OSError):
                os.kill(self.pid, number)

    def kill(self) -> None:
        self._lifeline.cut()
        if self.pid and self._listener:
            with contextlib.suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)

    def crashed(self, error: BaseException) -> None:
        assert self._listener
        self._listener.crashed(error)

    def _read_channel(self) -> bool:
        """Returns whether there may be more to read."""
        try:
            deliveries = self._channel.receive()
        except BlockingIOError:
            return False
        except EOFError:
            self._channel_open = False
            self._driver.forget(self._channel.socket.fileno())
            if not self._server_there:
                self._end(None)
            return False
        assert self._listener
        self._read_pipes()  # What C code wrote before these messages comes before them.
        for message, handles in deliveries:
            self._listener.on_message(message, handles)
        return True

    def _read_pipes(self) -> None:
        for fd, _ in self._pipe_poller.poll(0):
            assert self._listener
            if data := os.read(fd, 1 << 16):  # A pipe holds no more than this.
                self._listener.on_message(Text(self._pipes[fd][0], data, from_pipe=True), ())
            else:
                self._pipe_poller.unregister(fd)
                self._driver.forget(fd)

    def _read_dump(self) -> None:
        """What `faulthandler` writes, when the child gets `DUMP_SIGNAL`."""
        try:
            data = self._control.socket.recv(1 << 16)
        except BlockingIOError:
            return
        except ConnectionError:
            data = b""
        self._dump += data.decode("ascii", "replace")
        if not data:
            self._driver.forget(self._control.socket.fileno())
        elif self._listener and (frames := failures.read_dump(self._dump)):
            self._dump = ""
            self._listener.on_message(Stack(frames, is_dump=True), ())

    def _read_status(self) -> None:
        assert self._listener and self._server
        try:
            data = os.read(self._status.fd, NUMBER.size)
        except BlockingIOError:
            return
        self._far_ends.clear()
        if not data:
            # The fork server has died. A child that has started lives on without it.
            self._driver.forget(self._status.fd)
            self._server_there = False
            if self.pid is None:
                self.trouble = f"the fork server ended: {self._server.last_words()}"
            if self.pid is None or not self._channel_open:
                self._end(None)
        elif self.pid is not None:
            self._end(NUMBER.unpack(data)[0])
        elif (pid := NUMBER.unpack(data)[0]) > 0:
            self.pid = pid
            self._listener.on_started()
        else:
            self.trouble = f"fork failed: {os.strerror(-pid)} (see free memory and `ulimit -u`)"
            self._end(None)

    def _end(self, exitcode: int | None) -> None:
        listener = self._listener
        assert listener
        self._server_there = True  # So that the channel's end does not lead here again.
        self.kill()  # Whatever it has left running.
        while self._channel_open and self._read_channel():
            pass
        self._read_pipes()
        if exitcode is None and self._record[record.EXIT]:
            exitcode = self._record[record.EXIT] - 1
        for fd in (self._channel.socket.fileno(), self._status.fd, *self._pipes):
            self._driver.forget(fd)
        self._driver.forget(self._control.socket.fileno())
        self._channel_open = False
        self._channel.close()
        self._control.close()
        self._pipes.clear()
        del self._status, record.of_children[self]
        self._record = memoryview(self._record.tobytes()).cast("q")  # Frees the mapping.
        self._listener = self._server = None
        listener.on_exit(exitcode)


def _channel() -> tuple[Channel[Any, Any], Handle]:
    near, far = socket.socketpair()
    return Channel(near, blocking=False), Handle(far.detach())


def _pipe() -> tuple[Handle, Handle]:
    near, far = os.pipe()
    os.set_blocking(near, False)
    return Handle(near, 0), Handle(far)
