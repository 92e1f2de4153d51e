"""The exceptions that mpnb raises."""

import multiprocessing
import pickle
import re
import signal
from concurrent.futures import CancelledError

__all__ = ["CancelledError", "SerializationError", "TaskTimeout", "WorkerDied", "WriteConflict"]

# What a rank raises because another has failed.
LOST_PEER = re.compile(
    r"by (remote )?peer|Broken pipe|DistNetworkError|Connection was likely closed"
)


class WorkerDied(multiprocessing.ProcessError):
    """A worker ended before it delivered an item's result.

    `exitcode` is negative for a signal, and None when it could not be learned.
    """

    def __init__(
        self,
        message: str,
        index: int | None = None,
        pid: int | None = None,
        exitcode: int | None = None,
    ) -> None:
        super().__init__(message)
        self.index = index
        self.pid = pid
        self.exitcode = exitcode


class TaskTimeout(multiprocessing.TimeoutError, TimeoutError):
    """An item ran for longer than its `task_timeout`, and was stopped."""


class SerializationError(pickle.PicklingError, RuntimeError):
    """Something could not travel between processes. The message names it."""


class WriteConflict(RuntimeError):
    """Two tasks, or a task and its caller, changed the same element of a tensor argument."""


def describe_exit(exitcode: int | None) -> str:
    """Finish the sentence "The process ..."."""
    if exitcode is None:
        return "was lost"
    if exitcode >= 0:
        return f"exited with code {exitcode}"
    names = {member.value: member.name for member in signal.Signals}
    return f"was killed by {names.get(-exitcode, f'signal {-exitcode}')}"
