"""Contexts and start methods. The standard library's own start method is never touched."""

import os
import sys
from collections.abc import Iterable
from multiprocessing.context import BaseContext
from typing import Any

from mpnb import server
from mpnb.processes import locks, pipes, process, queues


class Context(BaseContext):
    """mpnb's classes, for a `DataLoader` or anything else that takes a multiprocessing context."""

    Process: Any
    Queue: Any = queues.Queue
    JoinableQueue: Any = queues.JoinableQueue
    SimpleQueue: Any = queues.SimpleQueue
    Pipe: Any = staticmethod(pipes.Pipe)
    Lock: Any = locks.Lock
    RLock: Any = locks.RLock
    Semaphore: Any = locks.Semaphore
    BoundedSemaphore: Any = locks.BoundedSemaphore
    Condition: Any = locks.Condition
    Event: Any = locks.Event
    Barrier: Any = locks.Barrier
    Value: Any = staticmethod(locks.Value)
    Array: Any = staticmethod(locks.Array)
    RawValue: Any = staticmethod(locks.RawValue)
    RawArray: Any = staticmethod(locks.RawArray)

    def __init__(self, method: str) -> None:
        self._name = method
        self.Process = process.SpawnProcess if method == "spawn" else process.ForkServerProcess

    def Pool(self, *args: Any, **options: Any) -> Any:
        from mpnb.pool import Pool

        return Pool(*args, **options)

    def Manager(self) -> pipes.SyncManager:
        manager = pipes.SyncManager(serializer=pipes.SERIALIZER, ctx=self)
        manager.start()
        return manager

    def get_context(self, method: str | None = None) -> "Context":  # type: ignore[override]
        return self if method is None else get_context(method)

    def get_all_start_methods(self) -> list[str]:
        return get_all_start_methods()

    def set_forkserver_preload(self, module_names: Iterable[str]) -> None:
        set_forkserver_preload(module_names)

    def set_executable(self, executable: Any) -> None:
        set_executable(executable)

    def __reduce__(self) -> Any:
        return get_context, (self._name,)

    def __repr__(self) -> str:
        return f"mpnb.get_context({self._name!r})"


_CONTEXTS = {method: Context(method) for method in process.METHODS}


def get_context(method: str | None = None) -> Context:
    """The context for a start method, by default the one that `set_start_method` chose."""
    return _CONTEXTS[process.check_method(get_start_method() if method is None else method)]


def set_start_method(method: str | None, force: bool = False) -> None:
    """Choose how a `Process` or rank starts. It may be called again, with or without `force`.

    "forkserver", the default, and "fork" both fork the warm server, never the notebook. "spawn"
    starts a fresh interpreter, which has to import torch. All three see code defined in cells.
    """
    process.default_method = None if method is None else process.check_method(method)


def get_start_method(allow_none: bool = False) -> str | None:
    return process.default_method or (None if allow_none else process.METHODS[0])


def get_all_start_methods() -> list[str]:
    return list(process.METHODS)


def Manager() -> pipes.SyncManager:
    """A started manager, whose lists, dicts and queues may hold objects defined in cells."""
    return get_context().Manager()


def set_forkserver_preload(module_names: Iterable[str]) -> None:
    """The standard library's name for `mpnb.preload`."""
    server.preload(*[name for name in module_names if name != "__main__"])


def set_executable(executable: Any) -> None:
    """Only the running interpreter is accepted, since notebook code travels as its bytecode."""
    if os.fsdecode(executable) != sys.executable:
        raise ValueError(f"mpnb's processes always run {sys.executable}, not {executable}")
