"""Plain data that the fork server unpickles once, for the processes that it is about to fork.

A loader's workers then have one copy of a dataset between them, and none has to load it.
"""

import contextlib
import io
import os
import pickle
import types
from collections.abc import Collection
from typing import Any

from mpnb._os.handles import Block, BlockName

_HARMLESS = {"builtins", "collections", "datetime", "pathlib"}  # The server must not compute.

# Each is a list of a container and the mutable containers in it, or None if it was refused.
loaded: dict[BlockName, list[Any] | None] = {}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] not in _HARMLESS:
            raise pickle.UnpicklingError("each child must load this for itself")
        return super().find_class(module, name)


def hold_only(names: Collection[BlockName]) -> None:
    for name in loaded.keys() - names:
        for container in loaded.pop(name) or ():  # No collector runs here, to break cycles.
            with contextlib.suppress(AttributeError):
                container.clear()
    for name in set(names) - loaded.keys():
        loaded[name] = None
        with contextlib.suppress(Exception):
            handle, offset, nbytes = Block.named(*name)
            data = io.BytesIO(os.pread(handle.fd, nbytes, offset))
            # Reading through Python code lets the handler of a child's exit run meanwhile.
            file = types.SimpleNamespace(read=lambda n, d=data: d.read(n), readline=data.readline)
            loaded[name] = _Unpickler(file).load()
