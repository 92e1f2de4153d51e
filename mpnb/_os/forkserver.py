"""The parent's side of the fork server."""

import atexit
import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Sequence

from mpnb._os import system
from mpnb._os.channel import Channel
from mpnb._os.handles import Handle

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")

# Without torch._dynamo here, each child would import it at its first optimizer step.
_preloads = ["torch", "torch._dynamo", "mpnb._child.preload"]


class Lifeline:
    """A pipe. When this end closes, for any reason, the process group at the far end is killed."""

    def __init__(self) -> None:
        far, near = os.pipe()
        self.far: Handle | None = Handle(far)
        self._near: Handle | None = Handle(near, 0)
        _lifelines.add(self)

    def hand_over(self) -> Handle:
        far, self.far = self.far, None
        assert far is not None
        return far

    def cut(self) -> None:
        self._near = None


class Server:
    """One fork server process. It ends when this object is dropped."""

    def __init__(self, preloads: Sequence[str] = ()) -> None:
        system.raise_descriptor_limit()
        self._lock = threading.Lock()
        self._lifeline = Lifeline()
        self._log = Handle(system.memory_file(0), 0)
        far_lifeline = self._lifeline.hand_over()
        near, far = socket.socketpair()
        self._channel = Channel(near)
        path = [entry for entry in sys.path if isinstance(entry, str)]
        path.append(os.path.dirname(os.path.dirname(os.path.dirname(__file__))))
        program = (
            f"import sys; sys.path[:] = {path!r}; "
            f"from mpnb._os.server import main; main({far.fileno()}, {far_lifeline.fd})"
        )
        with far:
            self.process = subprocess.Popen(
                [sys.executable, *["-O"] * sys.flags.optimize, "-c", program],
                stdin=subprocess.DEVNULL,
                stdout=self._log.fd,
                stderr=self._log.fd,
                pass_fds=[far.fileno(), far_lifeline.fd],
                env=_server_environment(),
                start_new_session=True,  # Out of reach of the kernel's interrupts.
            )
        weakref.finalize(self, _end, self.process, near, os.getpid()).atexit = False
        for name in preloads:
            self.preload(name)

    def preload(self, module: str) -> None:
        self._request(("preload", module))

    def fork(self, entry: str, status: Handle, lifeline: Lifeline, *handles: Handle) -> None:
        """Ask for a child that runs `entry(handles)`. The answer comes on the status pipe."""
        self._request(("fork", entry), [status, lifeline.hand_over(), *handles])

    def _request(self, message: tuple[str, str], handles: Sequence[Handle] = ()) -> None:
        with self._lock:
            try:
                self._channel.send(message, handles)
            except OSError:
                self._channel.close()  # The server is dead; the status pipe's end tells of it.

    def is_alive(self) -> bool:
        fd = self._channel.socket.fileno()
        return fd >= 0 and not system.is_readable(fd)

    def last_words(self) -> str:
        size = os.fstat(self._log.fd).st_size
        return os.pread(self._log.fd, 2000, max(0, size - 2000)).decode(errors="replace").strip()


def _server_environment() -> dict[str, str]:
    environment = os.environ | dict.fromkeys(THREAD_VARIABLES, "1")
    # So that a library which asks whether CUDA is available does not initialize it.
    environment["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    # Huge pages make a new large tensor four times cheaper. The user's own setting comes later.
    tunables = ["glibc.malloc.hugetlb=1", *filter(None, [os.environ.get("GLIBC_TUNABLES")])]
    environment["GLIBC_TUNABLES"] = ":".join(tunables)
    return environment


def _end(process: "subprocess.Popen[bytes]", channel: socket.socket, owner: int) -> None:
    channel.close()
    if os.getpid() == owner:
        with contextlib.suppress(OSError):
            process.send_signal(signal.SIGKILL)
        process.wait()


def shared_server() -> Server:
    """The warm server, started if it is not running. This does not wait for its imports."""
    global _server
    with _lock:
        if _server is None or not _server.is_alive():
            _server = None
            with system.naming_the_descriptor_limit():
                _server = Server(_preloads)
        return _server


def release_shared_server() -> None:
    """Let the server end as soon as its children have."""
    global _server
    _server = None


def add_preload(module: str) -> None:
    with _lock:
        if module not in _preloads:
            _preloads.append(module)
            if _server:
                _server.preload(module)


def _after_fork() -> None:
    """A forked copy of this process must not keep our children alive, or use our server."""
    global _lock
    _lock = threading.RLock()
    for lifeline in _lifelines:
        lifeline.cut()
    release_shared_server()


_server: Server | None = None
_lock = threading.RLock()
_lifelines: weakref.WeakSet[Lifeline] = weakref.WeakSet()
os.register_at_fork(after_in_child=_after_fork)
atexit.register(release_shared_server)
