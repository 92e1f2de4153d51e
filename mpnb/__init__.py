"""torch.multiprocessing that works in Jupyter.

Names are imported on first use, so `import mpnb` is quick, and starts and patches nothing.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

if sys.platform == "win32":
    raise ImportError("mpnb does not run on Windows itself; please use it inside WSL.")

if TYPE_CHECKING:
    from mpnb._engine.results import AsyncResult as AsyncResult
    from mpnb._worker.profile import worker as worker
    from mpnb._worker.reporting import report as report
    from mpnb._worker.reporting import track as track
    from mpnb.default import default_pool as default_pool
    from mpnb.default import map as map
    from mpnb.default import starmap as starmap
    from mpnb.errors import CancelledError as CancelledError
    from mpnb.errors import SerializationError as SerializationError
    from mpnb.errors import TaskTimeout as TaskTimeout
    from mpnb.errors import WorkerDied as WorkerDied
    from mpnb.memory import shared_memory as shared_memory
    from mpnb.pool import Pool as Pool
    from mpnb.server import preload as preload
    from mpnb.server import warm_up as warm_up
    from mpnb.sharing import share as share
    from mpnb.training import hogwild as hogwild

__version__ = "0.1.0"

_EXPORTS = {
    "mpnb._engine.results": ["AsyncResult"],
    "mpnb._worker.profile": ["worker"],
    "mpnb._worker.reporting": ["report", "track"],
    "mpnb.default": ["default_pool", "map", "starmap"],
    "mpnb.errors": ["CancelledError", "SerializationError", "TaskTimeout", "WorkerDied"],
    "mpnb.memory": ["shared_memory"],
    "mpnb.pool": ["Pool"],
    "mpnb.server": ["preload", "warm_up"],
    "mpnb.sharing": ["share"],
    "mpnb.training": ["hogwild"],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}

# Without `map`, which `from mpnb import *` would put in place of the builtin.
__all__ = sorted(_HOMES.keys() - {"map"})


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mpnb' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted([*_HOMES, "__version__"])


def load_ipython_extension(ipython: Any) -> None:
    importlib.import_module("mpnb.magics").load(ipython)


def unload_ipython_extension(ipython: Any) -> None:
    importlib.import_module("mpnb.magics").unload(ipython)
