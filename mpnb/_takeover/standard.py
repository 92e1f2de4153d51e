"""What stands in for `multiprocessing` and `torch.multiprocessing`."""

import multiprocessing
import multiprocessing.pool
from collections.abc import Callable, Iterable
from multiprocessing import get_context as standard_get_context
from multiprocessing import set_start_method as standard_set_start_method
from multiprocessing.context import BaseContext
from typing import Any

import torch.multiprocessing
from torch.multiprocessing.spawn import start_processes as torch_start_processes

import mpnb.launch
import mpnb.pool
from mpnb._compat import multiprocessing_takeover
from mpnb._notebook import message
from mpnb._takeover import fallback, patching
from mpnb.errors import SerializationError
from mpnb.processes import context, locks, process

# Whatever a library asks for. It wants "spawn" to be safe from threads and CUDA, as the server is.
_METHOD = "forkserver"


def launch(child: Any) -> Any:
    try:
        return process.launch(child, _METHOD)
    except SerializationError as error:
        if not fallback.is_needed(error):
            raise
    return multiprocessing_takeover.standard_launch(child, fallback.context())


class Process(process.Process):
    _launch = launch


class Pool(mpnb.pool.Pool, multiprocessing_takeover.HollowPool):  # type: ignore[misc]
    def __init__(
        self,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        maxtasksperchild: int | None = None,
        context: BaseContext | None = None,
    ) -> None:
        super().__init__(processes, initializer, initargs, maxtasksperchild)
        self.set_size(len(self.status().workers))


class Context(context.Context):
    Pool: Any = multiprocessing.pool.Pool

    def __init__(self, method: str = _METHOD) -> None:
        super().__init__(method)
        self.Process = Process

    def get_context(self, method: str | None = None) -> Any:
        return self if method is None else get_context(method)


_CONTEXTS = {method: Context(method) for method in process.METHODS}


def get_context(method: str | None = None) -> BaseContext:
    if method is None:
        chosen = multiprocessing.get_start_method(allow_none=True)
        method = chosen or multiprocessing.get_all_start_methods()[0]
    return _CONTEXTS.get(method) or standard_get_context(method)


def set_up_child() -> None:
    """A child's own children are quickest as forks, but other methods must see cell code too."""

    def get_context_in_child(method: str | None = None) -> BaseContext:
        return standard_get_context(method) if method in (None, "fork") else get_context(method)

    if message.is_child:
        stand_in = patching.StandIn("multiprocessing:get_context", get_context_in_child)
        for module in (multiprocessing, torch.multiprocessing):
            vars(module)["get_context"] = stand_in


def set_start_method(method: str | None, force: bool = False) -> None:
    """A cell may be run again."""
    standard_set_start_method(method, force=True)


def start_processes(
    fn: Callable[..., Any],
    args: Iterable[Any] = (),
    nprocs: int = 1,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> Any:
    __tracebackhide__ = True
    process.check_method(start_method)
    try:
        ranks = mpnb.launch.spawn(fn, args, nprocs, join, daemon, _METHOD)
        return None if join else ranks
    except SerializationError as error:
        if not fallback.is_needed(error):
            raise
    return torch_start_processes(fn, args, nprocs, join, daemon, start_method)


def _taking_context(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, ctx=None, **options: function(*args, **options)


_VALUES = "Array", "RawArray", "RawValue", "Value"
_FACTORIES = (
    *_VALUES,
    *("Barrier", "BoundedSemaphore", "Condition", "Event", "Lock", "RLock", "Semaphore"),
    *("JoinableQueue", "Manager", "Pipe", "Pool", "Queue", "SimpleQueue"),
)

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"multiprocessing:{name}": getattr(_CONTEXTS[_METHOD], name) for name in _FACTORIES},
    **{
        f"multiprocessing.sharedctypes:{name}": _taking_context(getattr(locks, name))
        for name in _VALUES
    },
    "multiprocessing:get_context": get_context,
    "multiprocessing:set_start_method": set_start_method,
    "torch.multiprocessing:start_processes": start_processes,
}
