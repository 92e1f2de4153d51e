"""`install` and `uninstall`."""

import contextlib
import importlib.util
import multiprocessing.pool
import os
import threading
from concurrent.futures import ProcessPoolExecutor

from mpnb import server
from mpnb._compat import multiprocessing_takeover
from mpnb._notebook.surroundings import everywhere
from mpnb._takeover import executor, patching, standard

_undo = contextlib.ExitStack()
_lock = threading.RLock()


def install() -> None:
    """Run other libraries' processes on mpnb, until `uninstall`.

    That is `multiprocessing`, `torch.multiprocessing`, `ProcessPoolExecutor` and joblib, and so
    what is built on them: a `DataLoader`, scikit-learn's `n_jobs`, Gymnasium's `AsyncVectorEnv`.
    They then see code defined in cells. It makes no difference whether they were imported first.
    """
    server.warm_up()
    with _lock:
        uninstall()
        patching.replace_functions(standard.FUNCTIONS, _undo)
        patching.replace_class(multiprocessing.pool.Pool, standard.Pool, "context", _undo)
        patching.replace_class(ProcessPoolExecutor, executor.Executor, "mp_context", _undo)
        multiprocessing_takeover.start_processes_with(standard.launch, _undo)
        everywhere.register(standard.set_up_child, install)
        _undo.callback(everywhere.registered.pop, install)
        if importlib.util.find_spec("joblib"):
            from mpnb._takeover import joblib_backend

            joblib_backend.register(_undo)


def uninstall() -> None:
    """Undo `install`. Pools, queues and processes that were made meanwhile keep working."""
    with _lock:
        _undo.close()


def _after_fork() -> None:
    """As in mpnb's own children, the libraries are themselves again."""
    global _lock
    _lock = threading.RLock()
    uninstall()


os.register_at_fork(after_in_child=_after_fork)
