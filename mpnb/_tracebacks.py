"""Keeps mpnb's own frames out of the tracebacks that users see."""

import functools
import multiprocessing.process
import os
from collections.abc import Callable
from types import TracebackType
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

PACKAGE = os.path.dirname(__file__) + os.sep
_SLIPS = AssertionError, AttributeError, LookupError, NameError


def is_plumbing(file: str) -> bool:
    return file.startswith(PACKAGE) or file == multiprocessing.process.__file__


def entries(trace: TracebackType | None) -> list[TracebackType]:
    found = []
    while trace:
        found.append(trace)
        trace = trace.tb_next
    return found


def is_own(entry: TracebackType) -> bool:
    return is_plumbing(entry.tb_frame.f_code.co_filename)


def drop_own_frames(error: BaseException) -> None:
    """A bare `raise` after this adds no frame. What looks like a fault in mpnb keeps them all."""
    chain, all_entries = None, entries(error.__traceback__)
    is_slip = isinstance(error, _SLIPS) and is_own(all_entries[-1])
    if is_slip or "fault in mpnb" in str(vars(error).get("__notes__")):
        return
    for each in reversed(all_entries):
        if not is_own(each):
            chain = TracebackType(chain, each.tb_frame, each.tb_lasti, each.tb_lineno)
    error.with_traceback(chain)


def without_own_frames(function: Callable[P, T]) -> Callable[P, T]:
    """For a function that users call."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            drop_own_frames(error)
            raise

    return call
