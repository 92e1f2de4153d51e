"""The private names of multiprocessing and concurrent.futures that `install()` uses."""

import concurrent.futures
import contextlib
import multiprocessing
import multiprocessing.pool
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any


def start_processes_with(launch: Callable[[Any], Any], undo: contextlib.ExitStack) -> None:
    """Have `multiprocessing.Process` and its subclasses get their Popen from `launch`."""
    standard: Any = multiprocessing.Process
    undo.callback(setattr, standard, "_Popen", vars(standard)["_Popen"])
    standard._Popen = staticmethod(launch)


def standard_launch(process: BaseProcess, context: Any) -> Any:
    return context.Process._Popen(process)


class HollowPool(multiprocessing.pool.Pool):
    """A standard pool that is never initialized, with the attribute that libraries read."""

    def set_size(self, size: int) -> None:
        self._processes = size

    def __del__(self) -> None:
        pass


class HollowExecutor(concurrent.futures.ProcessPoolExecutor):
    """The same for the standard executor."""

    def set_size(self, size: int) -> None:
        self._max_workers = size
