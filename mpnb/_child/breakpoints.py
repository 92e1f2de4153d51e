"""Leads `breakpoint()` and `set_trace()` to `debugger`, which is imported only when one is hit."""

import sys
from types import FrameType, ModuleType

from mpnb._notebook.surroundings import imports


def take_over() -> None:
    # In a kernel, `from pdb import set_trace` gives IPython's function.
    for name in ("pdb", "IPython.core.debugger"):
        imports.after_import(name, _patch)
        if name in sys.modules:
            _patch(sys.modules[name])


def _patch(module: ModuleType) -> None:
    vars(module)["set_trace"] = set_trace


def set_trace(frame: FrameType | None = None, *, header: str | None = None) -> None:
    from mpnb._child import debugger

    debugger.set_trace(frame or sys._getframe(1), header)
