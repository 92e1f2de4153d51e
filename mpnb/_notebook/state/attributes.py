"""A definition's attributes: which hold data, and whether any has been assigned."""

import abc
import enum
import operator
import types
from typing import Any

from mpnb._notebook.detection.changes import Check, unchanged
from mpnb._notebook.detection.immutables import is_immutable
from mpnb._pickling import definitions

_DEFAULTS = "__defaults__", "__kwdefaults__"


def is_fixed(obj: Any, name: str | int, value: Any) -> bool:
    """Whether an attribute is part of the definition itself, and not data that it holds."""
    if isinstance(name, str) and name not in _DEFAULTS:
        internal = name.startswith("_") and name.endswith("_")
        if internal or name == "_abc_impl" or isinstance(obj, enum.EnumType):
            return True
    return is_immutable(value)


def checks_for(obj: Any) -> list[Check]:
    checks = [unchanged(vars(obj))]
    if isinstance(obj, abc.ABCMeta):
        registrations = abc.get_cache_token()
        checks.append(lambda: abc.get_cache_token() == registrations)
    elif isinstance(obj, types.FunctionType):
        parts = _parts(obj)
        checks.append(lambda: all(map(operator.is_, _parts(obj), parts)))
    return checks


def _parts(function: types.FunctionType) -> tuple[Any, ...]:
    cells = map(definitions.cell_value, function.__closure__ or ())
    return function.__code__, function.__defaults__, function.__kwdefaults__, *cells


def bindings(obj: Any) -> dict[str | int, Any]:
    """What a task may assign. Python and libraries keep their caches under `__` names."""
    found: dict[str | int, Any] = {k: v for k, v in vars(obj).items() if not k.startswith("__")}
    if isinstance(obj, types.FunctionType):
        _, *values = _parts(obj)
        found.update(zip((*_DEFAULTS, *range(len(values) - 2)), values, strict=True))
    return found
