"""Unpickles what a child returned or raised. That runs the user's code, so not in the driver."""

from typing import Any

from mpnb._notebook import message
from mpnb._pickling import diagnose, failures
from mpnb._pickling.encoder import unpack
from mpnb._protocol import Raised, Returned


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
