"""Preparing children ahead of their calls."""

import functools
import importlib.util
import sys
from collections.abc import Callable, Hashable
from typing import TypeVar

from mpnb._os import forkserver

F = TypeVar("F", bound=Callable[[], object])


def warm_up() -> None:
    """Start the fork server's imports in the background. `%load_ext mpnb` does this."""
    forkserver.shared_server()
    from mpnb._notebook.surroundings import preloading  # While the server starts.

    preloading.follow_imports()


def preload(*modules: str) -> None:
    """Have the fork server import these modules once, so that no new worker has to.

    It already follows the notebook's imports, so this is for those that only tasks make. A module
    whose import starts a thread, uses CUDA or fails is left to each worker.
    """
    for module in modules:
        if not isinstance(module, str):
            raise TypeError(f"preload takes the names of modules, not {module!r}")
        if module not in sys.modules and importlib.util.find_spec(module) is None:
            raise ModuleNotFoundError(f"No module named {module!r}", name=module)
    forkserver.preload(modules)


def everywhere(fn: F) -> F:
    """Call `fn()` now, and in every present and future worker, process, rank and loader.

    Each has its own copy of the globals that `fn` assigns, so open files and connections work.
    A later function of the same name takes its place. This also works as a decorator.
    """
    from mpnb._checkpoint import setups

    __tracebackhide__ = True
    if not callable(fn):
        raise TypeError(f"everywhere takes a function to call, not a {type(fn).__name__}")
    setups.run_everywhere(fn, _identity(fn))
    return fn


def _identity(function: object) -> Hashable:
    """What a function has in common with its later versions."""
    if isinstance(function, functools.partial):
        return _identity(function.func), repr(function.args), repr(function.keywords)
    name = getattr(function, "__qualname__", type(function).__qualname__)
    if name.endswith("<lambda>"):
        return getattr(function, "__code__", name)
    return getattr(function, "__module__", None), name
