"""Reducers for things in the standard library that pickle and cloudpickle get wrong."""

import functools
import io
import pickle
import sys
import typing
from collections.abc import Callable
from typing import Any


def reducer_for(kind: type) -> Callable[[Any], Any] | None:
    return _reduce_exception if issubclass(kind, BaseException) else _REDUCERS.get(kind)


def reduce_stream(stream: Any) -> Any:
    for name in ("stdout", "stderr"):
        if stream is getattr(sys, name) or stream is getattr(sys, f"__{name}__"):
            return getattr, (sys, name)
    if isinstance(stream, io.StringIO):
        return NotImplemented
    # cloudpickle would send a copy of the text, and writes to it would vanish.
    raise pickle.PicklingError("an open file cannot be sent")


def _reduce_exception(error: BaseException) -> Any:
    """By default a class is called with `args`, which is wrong for most custom `__init__`s."""
    kind: Any = type(error)
    builtin: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    has_own_way = kind.__reduce__ is not builtin.__reduce__ or (
        kind.__reduce_ex__ is not builtin.__reduce_ex__
    )
    if kind is builtin or has_own_way:
        return NotImplemented
    _, arguments, *state = builtin.__reduce__(error)
    slots = object.__getstate__(error)
    if isinstance(slots, tuple):
        state = [{**(slots[0] or {}), **slots[1]}]
    return _make_exception, (kind, builtin, arguments), *state


def _make_exception(kind: type, builtin: Any, arguments: tuple[Any, ...]) -> Any:
    error = builtin.__new__(kind, *arguments)
    builtin.__init__(error, *arguments)
    return error


def _make_cached_property(function: Any, name: str) -> Any:
    cached: Any = functools.cached_property(function)
    cached.attrname = name
    return cached


_REDUCERS: dict[Any, Callable[[Any], Any]] = {
    io.TextIOWrapper: reduce_stream,
    functools.cached_property: lambda p: (_make_cached_property, (p.func, p.attrname)),
    # These pickle as a name in `__main__`, which the receiver does not have.
    typing.NewType: lambda new: (typing.NewType, (new.__name__, new.__supertype__)),
    typing.ParamSpec: lambda spec: (typing.ParamSpec, (spec.__name__,)),
}
if sys.version_info >= (3, 12):
    _REDUCERS[typing.TypeAliasType] = lambda alias: (
        (typing.TypeAliasType, (alias.__name__, Any))
        if alias.__module__ == "__main__"
        else NotImplemented
    )
