"""Unpickles what a child returned or raised. That runs the user's code, so not in the driver."""

import multiprocessing
import sys
from typing import Any

from mpnb._compat import kernel
from mpnb._notebook import message
from mpnb._pickling import diagnose, failures
from mpnb._pickling.encoder import unpack
from mpnb._protocol import ProcessFailed, Raised, Returned


def value_of(outcome: Returned, subject: str) -> Any:
    """The handles of its message must be held meanwhile."""
    try:
        _held = outcome.definitions and message.receive_definitions(outcome.definitions)
        return unpack(outcome.packed)
    except BaseException as error:
        raise diagnose.unloadable(subject, error)  # noqa: B904


def error_of(outcome: Raised) -> BaseException:
    try:
        _held = message.receive_definitions(outcome.definitions)
    except BaseException as error:
        return diagnose.unloadable("the exception's class", error)
    return failures.unpack_failure(outcome.failure)


def offer_post_mortem(failed: ProcessFailed) -> None:
    """A `Process` raises nothing here, so make its error the one that `%debug` and `pdb.pm` open.

    This runs no code of the user's.
    """
    if trace := failures.traceback_of(failed.frames):
        error = multiprocessing.ProcessError(failed.summary).with_traceback(trace)
        vars(sys).update(last_type=type(error), last_value=error, last_traceback=trace)
        vars(sys)["last_exc"] = error
        kernel.forget_traceback()
