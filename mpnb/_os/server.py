"""The fork server's own process: it imports modules once, and forks on request.

It never computes and never touches CUDA, since either would break its children.
"""

import contextlib
import gc
import importlib
import os
import pkgutil
import selectors
import signal
import socket
import struct
import sys
from collections.abc import Callable, Sequence

from mpnb._os import system
from mpnb._os.channel import Channel
from mpnb._os.handles import Handle

# On each child's status pipe: its pid (or minus the errno of a failed fork), then its exit code.
NUMBER = struct.Struct("q")


def main(socket_fd: int, lifeline: int) -> None:
    if system.LINUX:  # Elsewhere it would take a thread, and the end of the channel must do.
        system.die_with(lifeline)
    gc.disable()
    child = _Server(Channel(socket.socket(fileno=socket_fd))).serve()
    os.close(lifeline)
    if child:
        gc.enable()
        child()


class _Server:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.status_pipes: dict[int, Handle] = {}
        self.exits, self.exit_alarm = socket.socketpair()
        self.exit_alarm.setblocking(False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self.exit_alarm.fileno(), warn_on_full_buffer=False)

    def serve(self) -> Callable[[], None] | None:
        """Return in each child, with what it is to run; and in the server, at its end."""
        selector = selectors.PollSelector()
        selector.register(self.exits, selectors.EVENT_READ)
        selector.register(self.channel.socket, selectors.EVENT_READ)
        while True:
            for ready, _ in selector.select():
                if ready.fileobj is self.exits:
                    self._report_exits()
                    continue
                try:
                    requests = self.channel.receive()
                except EOFError:
                    for pid in self.status_pipes:
                        with contextlib.suppress(OSError):
                            os.killpg(pid, signal.SIGKILL)
                    os._exit(0)
                while requests:
                    child = self._handle(*requests.pop(0))
                    if child:
                        return child

    def _handle(
        self, request: tuple[str, str], handles: Sequence[Handle]
    ) -> Callable[[], None] | None:
        kind, name = request
        if kind == "preload":
            # A child that needs the module will meet the error, where it can be shown.
            with contextlib.suppress(Exception):
                importlib.import_module(name)
            return None
        entry = pkgutil.resolve_name(name)
        status, lifeline, *rest = handles
        sys.stdout.flush()
        gc.freeze()  # A collection in the child would copy every page that holds an object.
        try:
            pid = os.fork()
        except OSError as error:
            _tell(status, -(error.errno or 1))
            return None
        if pid:
            with contextlib.suppress(OSError):
                os.setpgid(pid, pid)  # Here as well, so that the group exists once it is named.
            self.status_pipes[pid] = status
            _tell(status, pid)
            return None
        os.setpgid(0, 0)
        system.die_with(os.dup(lifeline.fd))
        self._leave()
        return lambda: entry(rest)

    def _report_exits(self) -> None:
        self.exits.recv(4096)
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                status = self.status_pipes.pop(ended[0], None)
                if status:
                    _tell(status, os.waitstatus_to_exitcode(ended[1]))

    def _leave(self) -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self.status_pipes.clear()
        for each in (self.channel, self.exits, self.exit_alarm):
            each.close()


def _tell(status: Handle, number: int) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(status.fd, NUMBER.pack(number))
