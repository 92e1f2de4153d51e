"""torch.multiprocessing that works in Jupyter.

Names are imported on first use, so `import mpnb` is quick, and starts and patches nothing.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

if sys.platform == "win32":
    raise ImportError("mpnb does not run on Windows itself; please use it inside WSL.")

if TYPE_CHECKING:
    from multiprocessing import AuthenticationError as AuthenticationError
    from multiprocessing import BufferTooShort as BufferTooShort
    from multiprocessing import ProcessError as ProcessError
    from multiprocessing import TimeoutError as TimeoutError
    from multiprocessing import active_children as active_children
    from multiprocessing import allow_connection_pickling as allow_connection_pickling
    from multiprocessing import cpu_count as cpu_count
    from multiprocessing import current_process as current_process
    from multiprocessing import freeze_support as freeze_support
    from multiprocessing import get_logger as get_logger
    from multiprocessing import log_to_stderr as log_to_stderr
    from multiprocessing import parent_process as parent_process
    from multiprocessing import reducer as reducer

    from torch.multiprocessing import get_all_sharing_strategies as get_all_sharing_strategies
    from torch.multiprocessing import get_sharing_strategy as get_sharing_strategy
    from torch.multiprocessing import set_sharing_strategy as set_sharing_strategy
    from torch.multiprocessing.spawn import ProcessExitedException as ProcessExitedException
    from torch.multiprocessing.spawn import ProcessRaisedException as ProcessRaisedException

    from mpnb import connection as connection
    from mpnb import pool as pool
    from mpnb._checkpoint.folder import Checkpoint as Checkpoint
    from mpnb._child.profile import worker as worker
    from mpnb._child.reporting import report as report
    from mpnb._child.reporting import track as track
    from mpnb._pool.results import AsyncResult as AsyncResult
    from mpnb._takeover.switch import install as install
    from mpnb._takeover.switch import uninstall as uninstall
    from mpnb.default import default_pool as default_pool
    from mpnb.default import map as map
    from mpnb.default import starmap as starmap
    from mpnb.errors import CancelledError as CancelledError
    from mpnb.errors import SerializationError as SerializationError
    from mpnb.errors import TaskTimeout as TaskTimeout
    from mpnb.errors import WorkerDied as WorkerDied
    from mpnb.errors import WriteConflict as WriteConflict
    from mpnb.launch import ProcessContext as ProcessContext
    from mpnb.launch import Ranks as Ranks
    from mpnb.launch import spawn as spawn
    from mpnb.launch import start_processes as start_processes
    from mpnb.memory import shared_memory as shared_memory
    from mpnb.pool import Pool as Pool
    from mpnb.processes.context import Manager as Manager
    from mpnb.processes.context import get_all_start_methods as get_all_start_methods
    from mpnb.processes.context import get_context as get_context
    from mpnb.processes.context import get_start_method as get_start_method
    from mpnb.processes.context import set_executable as set_executable
    from mpnb.processes.context import set_forkserver_preload as set_forkserver_preload
    from mpnb.processes.context import set_start_method as set_start_method
    from mpnb.processes.locks import Array as Array
    from mpnb.processes.locks import Barrier as Barrier
    from mpnb.processes.locks import BoundedSemaphore as BoundedSemaphore
    from mpnb.processes.locks import Condition as Condition
    from mpnb.processes.locks import Event as Event
    from mpnb.processes.locks import Lock as Lock
    from mpnb.processes.locks import RawArray as RawArray
    from mpnb.processes.locks import RawValue as RawValue
    from mpnb.processes.locks import RLock as RLock
    from mpnb.processes.locks import Semaphore as Semaphore
    from mpnb.processes.locks import Value as Value
    from mpnb.processes.pipes import Pipe as Pipe
    from mpnb.processes.process import Process as Process
    from mpnb.processes.queues import JoinableQueue as JoinableQueue
    from mpnb.processes.queues import Queue as Queue
    from mpnb.processes.queues import SimpleQueue as SimpleQueue
    from mpnb.server import everywhere as everywhere
    from mpnb.server import preload as preload
    from mpnb.server import warm_up as warm_up
    from mpnb.sharing import share as share
    from mpnb.training import hogwild as hogwild

__version__ = "0.2.0"

_EXPORTS = {
    "mpnb._checkpoint.folder": ["Checkpoint"],
    "mpnb._pool.results": ["AsyncResult"],
    "mpnb._child.profile": ["worker"],
    "mpnb._child.reporting": ["report", "track"],
    "mpnb._takeover.switch": ["install", "uninstall"],
    "mpnb.default": ["default_pool", "map", "starmap"],
    "mpnb.errors": [
        "CancelledError",
        "SerializationError",
        "TaskTimeout",
        "WorkerDied",
        "WriteConflict",
    ],
    "mpnb.memory": ["shared_memory"],
    "mpnb.pool": ["Pool"],
    "mpnb.server": ["everywhere", "preload", "warm_up"],
    "mpnb.sharing": ["share"],
    "mpnb.training": ["hogwild"],
    "mpnb.launch": ["ProcessContext", "Ranks", "spawn", "start_processes"],
    "mpnb.processes.context": [
        "Manager",
        "get_all_start_methods",
        "get_context",
        "get_start_method",
        "set_executable",
        "set_forkserver_preload",
        "set_start_method",
    ],
    "mpnb.processes.locks": [
        "Array",
        "Barrier",
        "BoundedSemaphore",
        "Condition",
        "Event",
        "Lock",
        "RLock",
        "RawArray",
        "RawValue",
        "Semaphore",
        "Value",
    ],
    "mpnb.processes.pipes": ["Pipe"],
    "mpnb.processes.process": ["Process"],
    "mpnb.processes.queues": ["JoinableQueue", "Queue", "SimpleQueue"],
    "multiprocessing": [
        "AuthenticationError",
        "BufferTooShort",
        "ProcessError",
        "TimeoutError",
        "active_children",
        "allow_connection_pickling",
        "cpu_count",
        "current_process",
        "freeze_support",
        "get_logger",
        "log_to_stderr",
        "parent_process",
        "reducer",
    ],
    "torch.multiprocessing": [
        "ProcessExitedException",
        "ProcessRaisedException",
        "get_all_sharing_strategies",
        "get_sharing_strategy",
        "set_sharing_strategy",
    ],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
_SUBMODULES = "connection", "pool"  # As in `mp.pool.ThreadPool`.

# Without the names that `from mpnb import *` would put in place of builtins.
__all__ = sorted(_HOMES.keys() - {"map", "TimeoutError"})


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"mpnb.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'mpnb' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted([*_HOMES, *_SUBMODULES, "__version__"])


def load_ipython_extension(ipython: Any) -> None:
    importlib.import_module("mpnb.magics").load(ipython)


def unload_ipython_extension(ipython: Any) -> None:
    importlib.import_module("mpnb.magics").unload(ipython)
