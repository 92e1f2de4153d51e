"""A result as an ordinary pickle, which names nothing of mpnb's.

The user's classes and functions are persistent ids, so that a later kernel puts in its own.
"""

import collections
import io
import operator
import pickle
import sys
from collections.abc import Iterable
from typing import Any

import cloudpickle

from mpnb._compat import torch_internals


class Names:
    """The definitions that a key covers. An equal key has the same ones, in the same order."""

    def __init__(self, definitions: Iterable[Any]) -> None:
        self.by_name: dict[str, Any] = {}
        counts: collections.Counter[str] = collections.Counter()
        for obj in definitions:
            name = f"{getattr(obj, '__module__', '')}:{getattr(obj, '__qualname__', '')}"
            counts[name] += 1
            self.by_name[name if counts[name] == 1 else f"{name}#{counts[name]}"] = obj
        self.by_id = {id(obj): name for name, obj in self.by_name.items()}


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, names: Names) -> None:
        super().__init__(file, 5)
        self._names = names.by_id
        self._storages: dict[object, object] = {}

    def persistent_id(self, obj: object) -> str | None:
        return self._names.get(id(obj))

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is getattr(sys.modules.get("torch"), "TypedStorage", None):
            # torch makes a new one for each tensor, so views would no longer be views.
            first = self._storages.setdefault((id(torch_internals.untyped(obj)), obj.dtype), obj)
            return NotImplemented if first is obj else (operator.getitem, ([first], 0))
        return super().reducer_override(obj)


class _Unpickler(pickle.Unpickler):
    names: Names

    def persistent_load(self, name: str) -> Any:
        return self.names.by_name[name]


def dumps(value: object, names: Names) -> bytes:
    _Pickler(file := io.BytesIO(), names).dump(value)
    return file.getvalue()


def loads(pickled: bytes, names: Names) -> Any:
    unpickler = _Unpickler(io.BytesIO(pickled))
    unpickler.names = names
    return unpickler.load()
