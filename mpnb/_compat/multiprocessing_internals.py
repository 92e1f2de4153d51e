"""The private names of multiprocessing that mpnb uses."""

import atexit
import contextlib
import importlib
import multiprocessing.context
import multiprocessing.process
import multiprocessing.util
import threading
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from typing import Any

_multiprocessing = importlib.import_module("_multiprocessing")

# Processes

AuthenticationString: type = multiprocessing.process.AuthenticationString  # type: ignore[attr-defined]


class StartedBy(BaseProcess):
    """A process whose `launch` method returns what the standard library calls a Popen."""

    _start_method = None  # The child's own default is left as it is.

    def _launch(self) -> Any:
        raise NotImplementedError

    @staticmethod
    def _Popen(process: "StartedBy") -> Any:
        return process._launch()

    @staticmethod
    def _after_fork() -> None:
        """The standard library would drop the finalizers of the arguments just unpickled."""


def target_of(process: Any) -> Any:
    return process._target


def popen_of(process: Any) -> object:
    return process._popen


def is_service(target: Any) -> bool:
    """Whether this is what a manager's server or a DataLoader's worker runs."""
    modules = "multiprocessing.managers", "torch.utils.data._utils.worker"
    return getattr(target, "__module__", None) in modules


def bootstrap(process: Any, parent_sentinel: int) -> int:
    """In the child: become `process`, run it, and return its exit code."""
    return int(process._bootstrap(parent_sentinel))


def fork_by_default() -> None:
    """In a child: only a fork sees cell code, and since Python 3.14 it is not the default."""
    default: Any = multiprocessing.context._default_context  # type: ignore[attr-defined]
    default._default_context = multiprocessing.get_context("fork")
    default.set_start_method(None, force=True)  # An import in the fork server may have fixed it.


def wait_for_threads() -> None:
    threading._shutdown()  # type: ignore[attr-defined]


def before_joining_children(function: Callable[[], None]) -> None:
    """Run a function at exit, once the managers that start later have shut down."""
    multiprocessing.util.Finalize(None, function, exitpriority=0)


def after_joining_children(function: Callable[[], None]) -> None:
    """Run a function at exit, perhaps twice: a forked process may not run `atexit`'s."""
    multiprocessing.util.Finalize(None, function, exitpriority=-10)
    atexit.register(function)


@contextlib.contextmanager
def as_if_spawning() -> Iterator[None]:
    """The standard library pickles its primitives only for a process that is starting."""
    context: Any = multiprocessing.context
    before = context.get_spawning_popen()
    context.set_spawning_popen(before or object())
    try:
        yield
    finally:
        context.set_spawning_popen(before)


# Semaphores

SemLock: Any = _multiprocessing.SemLock
unlink_semaphore: Callable[[str], None] = _multiprocessing.sem_unlink


class Semaphore(SemLock):  # type: ignore[misc]
    """The C type behind every lock, under public names, and able to hold attributes."""

    value = SemLock._get_value
    is_zero = SemLock._is_zero

    @classmethod
    def attach(cls, address: int, kind: int, limit: int, name: str | None) -> Any:
        return cls._rebuild(address, kind, limit, name)


class LikeSemLock:
    """Answers what the standard locks and conditions ask of a `SemLock`, from three methods."""

    is_mine: Callable[..., bool]
    is_held: Callable[..., bool]
    depth_here: Callable[..., int]

    def _is_mine(self) -> bool:
        return self.is_mine()

    def _count(self) -> int:
        return self.depth_here()

    def _is_zero(self) -> bool:
        return self.is_held()

    def _get_value(self) -> int:
        return int(not self.is_held())


def semaphore_of(lock: Any) -> Any:
    return lock._semlock


def build_lock_on(lock: Any, semaphore: Semaphore | LikeSemLock) -> None:
    lock._semlock = semaphore
    lock._make_methods()


def is_on_standard_heap(value: Any) -> bool:
    """Whether the standard library's `RawValue` or `RawArray` made this ctypes object."""
    return "_wrapper" in getattr(value, "__dict__", ())


# Managers


def add_serializer(name: str, listener: type, client: Callable[..., Any]) -> None:
    managers: Any = importlib.import_module("multiprocessing.managers")
    managers.listener_client[name] = listener, client
