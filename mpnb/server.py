"""Warming the fork server."""

import importlib.util
import sys

from mpnb._os import forkserver


def warm_up() -> None:
    """Start the fork server's imports in the background. `%load_ext mpnb` does this."""
    forkserver.shared_server()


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
