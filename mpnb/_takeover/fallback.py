"""For work that holds a lock, queue or shared value from before `install()`."""

import multiprocessing
import sys
import warnings
from multiprocessing.context import BaseContext

from mpnb._pickling.primitives import ForeignPrimitive
from mpnb.errors import SerializationError

# A fork inherits these objects and the cells' code, but only Linux makes it safe enough.
_CONTEXT = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")


def is_needed(error: SerializationError) -> bool:
    return isinstance(error.__cause__, ForeignPrimitive)


def context() -> BaseContext:
    warnings.warn(
        "a lock, queue or shared value from before mpnb.install() is in use, so these processes "
        f"are started by the standard {_CONTEXT.get_start_method()!r} method, not by mpnb",
        stacklevel=4,
    )
    return _CONTEXT
