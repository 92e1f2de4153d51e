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
from collections.abc import Iterable, Sequence

from mpnb._os import server, system
from mpnb._os.channel import Channel
from mpnb._os.handles import Block, BlockName, Handle
from mpnb._os.server import Fork, Import, Inherit, Request, Surroundings

# Objective-C and Metal don't survive a fork, and any import may have used them.
FRESH_CHILDREN = sys.platform == "darwin"

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
# With the last, a library that asks whether CUDA is available does not initialize it.
_OWN_VARIABLES = dict.fromkeys((*THREAD_VARIABLES, "PYTORCH_NVML_BASED_CUDA_CHECK"), "1")

# Without torch._dynamo here, each child would import it at its first optimizer step.
_ALWAYS = "torch", "torch._dynamo", "mpnb._child.preload"
# Variables that torch, NumPy and their native libraries read once, as they are loaded.
_READ_AT_IMPORT = (
    *("TORCH", "PYTORCH_", "ATEN_", "AOT", "INDUCTOR_", "TRITON_"),
    *("NPY_", "NUMPY_", "OMP_", "GOMP_", "MKL_", "OPENBLAS_", "ONEDNN_", "DNNL_"),
)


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

    def __init__(self) -> None:
        system.raise_descriptor_limit()
        self._lock = threading.Lock()
        self._lifeline = Lifeline()
        self._log = Handle(system.memory_file(0), 0)
        far_lifeline = self._lifeline.hand_over()
        near, far = socket.socketpair()
        self._channel: Channel[Request, None] = Channel(near, whole=True)
        self._surroundings = path, variables = _surroundings()
        self._first_variables = _read_at_import()
        with far:
            self.process = subprocess.Popen(
                server.command(path, "main", far.fileno(), far_lifeline.fd),
                stdin=subprocess.DEVNULL,
                stdout=self._log.fd,
                stderr=self._log.fd,
                pass_fds=[far.fileno(), far_lifeline.fd],
                env=variables,
                start_new_session=True,  # Out of reach of the kernel's interrupts.
            )
        weakref.finalize(self, _end, self.process, near, os.getpid()).atexit = False

    def preload(self, imports: Iterable[Import]) -> None:
        if self._surroundings != (now := _surroundings()):
            self._surroundings = now
            self._request(now)
        for request in () if FRESH_CHILDREN else imports:
            self._request(request)

    def inherit(self, blocks: list[BlockName]) -> None:
        """Have the next child start with these pickles of plain data already loaded."""
        if not FRESH_CHILDREN:
            self._request(Inherit(blocks), list({Block.named(*name).handle for name in blocks}))

    def fork(self, entry: str, status: Handle, lifeline: Lifeline, *handles: Handle) -> None:
        """Ask for a child that runs `entry(handles)`. The answer comes on the status pipe.

        Hold the handles until then: macOS empties a socket that only a message refers to.
        """
        self._request(Fork(entry, FRESH_CHILDREN), [status, lifeline.hand_over(), *handles])

    def _request(self, message: Request, handles: Sequence[Handle] = ()) -> None:
        with self._lock:
            try:
                if self._channel.socket.fileno() >= 0:
                    self._channel.send(message, handles)
            except ConnectionError:
                self._channel.close()  # The server is dead; the status pipe's end tells of it.

    def is_alive(self) -> bool:
        fd = self._channel.socket.fileno()
        return fd >= 0 and not system.is_readable(fd)

    def is_outdated(self) -> bool:
        """Whether a variable has changed that only a new import of torch would read."""
        return self._first_variables != _read_at_import()

    def last_words(self) -> str:
        size = os.fstat(self._log.fd).st_size
        return os.pread(self._log.fd, 2000, max(0, size - 2000)).decode(errors="replace").strip()


def _surroundings() -> Surroundings:
    path = [entry for entry in sys.path if isinstance(entry, str)]
    path.append(os.path.dirname(os.path.dirname(os.path.dirname(__file__))))
    return Surroundings(path, os.environ | _OWN_VARIABLES)


def _read_at_import() -> dict[str, str]:
    names = {name for name in os.environ if name.startswith(_READ_AT_IMPORT)}
    names.discard("TORCHINDUCTOR_CACHE_DIR")  # torch sets this itself, and reads it at each use.
    return {name: os.environ[name] for name in names - _OWN_VARIABLES.keys()}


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
        if _server is None or not _server.is_alive() or _server.is_outdated():
            _server = None
            with system.naming_the_descriptor_limit():
                _server = Server()
            _server.preload(_preloads.values())
        return _server


def release_shared_server() -> None:
    """Let the server end as soon as its children have."""
    global _server
    _server = None


def preload(modules: Iterable[str], *, needed: bool = True) -> None:
    """Have the warm server, and any later one, import these. Forks wait for what is `needed`."""
    with _lock:
        new = {
            name: Import(name, needed)
            for name in modules
            if name not in _preloads or needed > _preloads[name].needed
        }
        _preloads.update(new)
        if new and _server:
            _server.preload(new.values())


def renew_if_outdated() -> None:
    """Start a new server's imports now, so that the next launch need not wait for them."""
    if _server and _server.is_outdated():
        shared_server()


def _after_fork() -> None:
    """A forked copy of this process must not keep our children alive, or use our server."""
    global _lock
    _lock = threading.RLock()
    for lifeline in _lifelines:
        lifeline.cut()
    release_shared_server()


_server: Server | None = None
_preloads = {name: Import(name, needed=True, trusted=True) for name in _ALWAYS}
_lock = threading.RLock()
_lifelines: weakref.WeakSet[Lifeline] = weakref.WeakSet()
os.register_at_fork(after_in_child=_after_fork)
atexit.register(release_shared_server)
