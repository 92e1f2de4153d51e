"""Reducers for things in the standard library that pickle and cloudpickle get wrong."""

import contextlib
import contextvars
import functools
import io
import pickle
import pkgutil
import random
import sys
import types
import typing
import weakref
from collections.abc import Callable
from typing import Any

import cloudpickle

# By package: the classes whose usual instances are that package's own, and can't be copied.
_SINGLE = {("mpmath", "MPContext"), ("mpmath", "constant")}


def reducer_for(kind: type) -> Callable[[Any], Any] | None:
    if issubclass(kind, BaseException):
        return _reduce_exception
    if known := _REDUCERS.get(kind) or cloudpickle.Pickler.dispatch_table.maps[0].get(kind):
        return known
    if issubclass(kind, io.TextIOBase):
        return _reduce_stream
    if (str(kind.__module__).partition(".")[0], kind.__name__) in _SINGLE:
        return _reduce_single
    if hasattr(kind, "__getattr__") and _pickles_by_default(kind):
        return _reduce_forwarder
    return _reduce_sentinel if _is_featureless(kind) else None


def _pickles_by_default(kind: type) -> bool:
    methods = "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"
    return all(getattr(kind, name, None) is getattr(object, name, None) for name in methods)


def _reduce_forwarder(obj: object) -> Any:
    """Pickle would ask an empty wrapper for `__setstate__`, and its `__getattr__` would recurse."""
    parts = obj.__reduce_ex__(5)
    return (*parts, _set_dict) if type(parts[2]) is dict else parts


def _set_dict(obj: object, state: dict[str, Any]) -> None:
    object.__getattribute__(obj, "__dict__").update(state)


def _reduce_single(obj: object) -> Any:
    package = sys.modules[type(obj).__module__.partition(".")[0]]
    names = [name for name, value in vars(package).copy().items() if value is obj]
    return (getattr, (package, names[0])) if names else NotImplemented


def _is_featureless(kind: type) -> bool:
    methods = "__new__", "__init__", "__eq__"
    is_bare = all(getattr(kind, name) is getattr(object, name) for name in methods)
    return is_bare and _pickles_by_default(kind)


def _reduce_sentinel(obj: object, stateless: bool = False) -> Any:
    """A module's marker, such as `dataclasses.MISSING`, means something only by its identity."""
    if stateless or object.__getstate__(obj) is None:
        module, name = _sentinels(len(sys.modules)).get(id(obj), (None, ""))
        if module and vars(module).get(name) is obj:
            return getattr, (module, name)
    return NotImplemented


@functools.lru_cache(1)
def _sentinels(module_count: int) -> dict[int, tuple[types.ModuleType, str]]:
    found: dict[int, tuple[types.ModuleType, str]] = {}
    for home, module in sys.modules.copy().items():
        if type(module) is types.ModuleType and module.__name__ != "__main__":
            for name, value in vars(module).copy().items():
                if (
                    type(value) in (object, contextvars.ContextVar)
                    or type(value).__module__ == home
                ):
                    found.setdefault(id(value), (module, name))
    return found


def reduce_generator(generator: object, function: str) -> Any:
    """A library's global random generator stands for the receiver's own, which is seeded there.

    `from random import randint` gives a method of it. `function` names another such method.
    """
    is_global = generator is pkgutil.resolve_name(function).__self__
    return (pkgutil.resolve_name, (f"{function}.__self__",)) if is_global else NotImplemented


def _reduce_stream(stream: Any) -> Any:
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
    if state and kind.__setstate__ is builtin.__setstate__:
        state += None, None, _set_fields
    return _make_exception, (kind, builtin, arguments), *state


def _set_fields(error: BaseException, fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        object.__setattr__(error, name, value)  # It may be a frozen dataclass.


def _make_exception(kind: type, builtin: Any, arguments: tuple[Any, ...]) -> Any:
    error = builtin.__new__(kind, *arguments)
    builtin.__init__(error, *arguments)
    return error


def _make_cached_property(function: Any, name: str) -> Any:
    cached: Any = functools.cached_property(function)
    cached.attrname = name
    return cached


def _reduce_context_variable(variable: "contextvars.ContextVar[Any]") -> Any:
    if (reference := _reduce_sentinel(variable, stateless=True)) is not NotImplemented:
        return reference
    default = {}
    with contextlib.suppress(LookupError):
        default["default"] = contextvars.Context().run(variable.get)
    values = [variable.get()] if variable in contextvars.copy_context() else []
    return _make_context_variable, (variable.name, default, values)


def _make_context_variable(name: str, default: dict[str, Any], values: list[Any]) -> Any:
    variable: contextvars.ContextVar[Any] = contextvars.ContextVar(name, **default)
    for value in values:
        variable.set(value)
    return variable


def _weak_reference(target: object) -> Any:
    return weakref.ref(set() if target is None else target)  # The set is gone at once.


def _reduce_weak_dictionary(mapping: Any) -> Any:
    return type(mapping), (), None, None, iter(list(mapping.items()))


_REDUCERS: dict[Any, Callable[[Any], Any]] = {
    io.TextIOWrapper: _reduce_stream,
    contextvars.ContextVar: _reduce_context_variable,
    functools.cached_property: lambda p: (_make_cached_property, (p.func, p.attrname)),
    random.Random: lambda generator: reduce_generator(generator, "random:seed"),
    functools.partialmethod: lambda method: (functools.partialmethod, (method.func,), vars(method)),
    weakref.ref: lambda ref: (_weak_reference, (ref(),)),
    weakref.WeakKeyDictionary: _reduce_weak_dictionary,
    weakref.WeakValueDictionary: _reduce_weak_dictionary,
    # These pickle as a name in `__main__`, which the receiver does not have.
    typing.NewType: lambda new: (typing.NewType, (new.__name__, new.__supertype__)),
    typing.TypeVarTuple: lambda many: (typing.TypeVarTuple, (many.__name__,)),
    typing.ParamSpec: lambda spec: (typing.ParamSpec, (spec.__name__,)),
}
if sys.version_info >= (3, 12):
    _REDUCERS[typing.TypeAliasType] = lambda alias: (
        (typing.TypeAliasType, (alias.__name__, Any))
        if alias.__module__ == "__main__"
        else NotImplemented
    )
