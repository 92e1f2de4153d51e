"""The fork server's own process: it imports modules once, and forks on request.

A thread, an open file or a CUDA context here would break its children. So it forks a standby
before each import that might leave one, and if that happens the standby serves in its place.
"""

import contextlib
import functools
import gc
import importlib
import os
import pathlib
import pkgutil
import select
import signal
import socket
import struct
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

from mpnb._os import inherited, system
from mpnb._os.channel import Channel
from mpnb._os.handles import BlockName, Handle

# On each child's status pipe: its pid (or minus the errno of a failed fork), then its exit code.
NUMBER = struct.Struct("q")
_KEEP_MILLISECONDS = 3000  # Of quiet, after which what children inherit is dropped.


class Fork(NamedTuple):
    """Its handles are a status pipe, a lifeline, and those that `entry` is called with."""

    entry: str
    fresh: bool  # Whether the child becomes a new interpreter before it runs `entry`.


class Import(NamedTuple):
    module: str
    needed: bool  # Whether later forks wait for it. Otherwise it is done when nothing is asked.
    trusted: bool = False


class Surroundings(NamedTuple):
    """What the imports that follow are to see."""

    path: list[str]
    variables: dict[str, str]


class Inherit(NamedTuple):
    """Pickles for the next child to start with. See `inherited`."""

    blocks: list[BlockName]


Request = Fork | Import | Surroundings | Inherit


def command(path: list[str], function: str, *arguments: object) -> list[str]:
    """The command line of an interpreter that calls a function of this module."""
    program = (
        f"import sys; sys.path[:] = {path!r}; "
        f"from mpnb._os.server import {function}; {function}(*{arguments!r})"
    )
    return [sys.executable, *["-O"] * sys.flags.optimize, "-c", program]


def main(socket_fd: int, lifeline: int) -> None:
    if system.LINUX:  # Elsewhere it would take a thread, and the end of the channel must do.
        system.die_with(lifeline)
    gc.disable()
    child = _Server(Channel(socket.socket(fileno=socket_fd))).serve()
    os.close(lifeline)
    gc.enable()
    child()


def _start_afresh(entry: str, lifeline: Handle, handles: list[Handle]) -> NoReturn:
    descriptors = [each.fd for each in (lifeline, *handles)]
    for fd in descriptors:
        os.set_inheritable(fd, True)
    os.execv(sys.executable, command(sys.path, "run_fresh_child", entry, *descriptors))


def run_fresh_child(entry: str, lifeline: int, *descriptors: int) -> None:
    for fd in (lifeline, *descriptors):
        os.set_inheritable(fd, False)
    system.die_with(lifeline)
    pkgutil.resolve_name(entry)([Handle(fd) for fd in descriptors])


def report_last_exits(status_pipes: dict[int, int]) -> None:
    """All that is left for a server to do once its standby has taken over."""
    with contextlib.suppress(ChildProcessError):
        while True:
            pid, status = os.wait()
            if pid in status_pipes:
                _tell(Handle(status_pipes.pop(pid)), os.waitstatus_to_exitcode(status))


class _Server:
    def __init__(self, channel: Channel[None, Request]) -> None:
        self.channel = channel
        self.requests: deque[tuple[Request, Sequence[Handle]]] = deque()
        self.idle_imports: deque[str] = deque()
        self.refused: set[str] = set()
        self.next_inherits = False
        self.status_pipes: dict[int, Handle] = {}
        self.signals, self.signal_alarm = socket.socketpair()
        self.signal_alarm.setblocking(False)

    def serve(self) -> Callable[[], None]:
        """Return only in a child, with what it is to run."""
        while True:
            # A handler, so that exits are reported during an import too, which may replace it.
            signal.signal(signal.SIGCHLD, self._report_exits)
            signal.set_wakeup_fd(self.signal_alarm.fileno(), warn_on_full_buffer=False)
            self._report_exits()
            self._receive(wait=not (self.requests or self.idle_imports))
            if self.requests:
                if child := self._handle(*self.requests.popleft()):
                    return child
            elif self.idle_imports:
                self._try_import(self.idle_imports.popleft())

    def _receive(self, wait: bool) -> None:
        ready = select.poll()
        ready.register(self.signals, select.POLLIN)
        ready.register(self.channel.socket, select.POLLIN)
        events = ready.poll((_KEEP_MILLISECONDS if inherited.loaded else None) if wait else 0)
        if wait and not events:
            inherited.hold_only([])
        for fd, _ in events:
            if fd == self.signals.fileno():
                self.signals.recv(4096)
                continue
            try:
                self.requests += self.channel.receive()
            except EOFError:
                for pid in list(self.status_pipes):
                    with contextlib.suppress(OSError):
                        os.killpg(pid, signal.SIGKILL)
                os._exit(0)

    def _handle(self, request: Request, handles: Sequence[Handle]) -> Callable[[], None] | None:
        match request:
            case Fork(entry, fresh=True):
                return self._fork(functools.partial(_start_afresh, entry, handles[1]), *handles)
            case Inherit(blocks):
                self.next_inherits = True
                inherited.hold_only(blocks)
            case Fork(entry):
                if not self.next_inherits:
                    inherited.hold_only([])
                self.next_inherits = False
                return self._fork(pkgutil.resolve_name(entry), *handles)
            case Surroundings(path, variables):
                sys.path[:] = path
                os.environ.clear()
                os.environ.update(variables)
                importlib.invalidate_caches()
            case Import(module, trusted=True):
                _imports(module)
            case Import(module, needed=True):
                self._try_import(module)
            case Import(module):
                self.idle_imports.append(module)
        return None

    def _fork(
        self,
        entry: Callable[[list[Handle]], None],
        status: Handle,
        lifeline: Handle,
        *handles: Handle,
    ) -> Callable[[], None] | None:
        sys.stdout.flush()
        sys.stderr.flush()
        gc.freeze()  # A collection in the child would copy every page that holds an object.
        try:
            pid = os.fork()
        except OSError as error:
            _tell(status, -(error.errno or 1))
            return None
        if pid:
            with contextlib.suppress(OSError):
                os.setpgid(pid, pid)  # Here as well, so that the group exists once it is named.
            _tell(status, pid)
            self.status_pipes[pid] = status
            return None
        os.setpgid(0, 0)
        system.die_with(os.dup(lifeline.fd))
        self._leave()
        arguments = list(handles)
        return lambda: entry(arguments)

    def _try_import(self, module: str) -> None:
        """A module that is refused is left to each child, which can also show its error."""
        if module in sys.modules or module in self.refused:
            return
        try:
            far, near = map(Handle, os.pipe())
            standby = os.fork()
        except OSError:
            return
        if not standby:
            self.status_pipes.clear()
            del near
            os.read(far.fd, 1)  # It ends if the import crashes, too.
            self.refused.add(module)
            return
        hazards, count = _fork_hazards(), len(sys.modules)
        is_whole = _imports(module) or len(sys.modules) == count
        if not (is_whole and _fork_hazards() <= hazards):
            os.write(near.fd, b"!")
            self._retire()
        os.kill(standby, signal.SIGKILL)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(standby, 0)

    def _retire(self) -> NoReturn:
        """Stay the parent of the children so far, but shed all that was imported."""
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.set_inheritable(self.channel.socket.fileno(), False)
        pipes = {pid: status.fd for pid, status in self.status_pipes.items()}
        for fd in pipes.values():
            os.set_inheritable(fd, True)
        os.execv(sys.executable, command(sys.path, "report_last_exits", pipes))

    def _report_exits(self, *_: object) -> None:
        for pid in list(self.status_pipes):  # By name, since an import may have children too.
            with contextlib.suppress(ChildProcessError):
                ended, status = os.waitpid(pid, os.WNOHANG)
                if ended:
                    _tell(self.status_pipes.pop(pid), os.waitstatus_to_exitcode(status))

    def _leave(self) -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self.status_pipes.clear()
        self.requests.clear()
        for each in (self.channel, self.signals, self.signal_alarm):
            each.close()


def _imports(module: str) -> bool:
    try:
        importlib.import_module(module)
    except BaseException:
        return False
    return True


def _fork_hazards() -> set[object]:
    """What this process has that a fork would lose, or would share among the children."""
    found: set[object] = set(threading.enumerate())
    if torch := sys.modules.get("torch"):
        found.add((torch.cuda.is_initialized(), torch.get_num_threads()))
    if system.LINUX:
        for task in pathlib.Path("/proc/self/task").iterdir():
            with contextlib.suppress(OSError):
                # PyArrow, and so pandas, starts this one. jemalloc has fork handlers for it.
                if (task / "comm").read_text() != "jemalloc_bg_thd\n":
                    found.add(task)
        for link in pathlib.Path("/proc/self/fd").iterdir():
            with contextlib.suppress(OSError):
                # Asking whether there is a GPU opens a device, and does no harm.
                if not (target := os.readlink(link)).startswith("/dev/"):
                    found.add(target)
    return found


def _tell(status: Handle, number: int) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(status.fd, NUMBER.pack(number))
