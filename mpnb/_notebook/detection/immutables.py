"""Which values can change only by being replaced."""

import datetime
import decimal
import enum
import logging
import pathlib
import re
import types
from typing import Any

from mpnb._notebook import detached
from mpnb._pickling import definitions
from mpnb._pickling.encoder import ATOMS

# Instances of a subclass count too. What a definition holds is followed separately.
_BASES = (
    *definitions.KINDS,
    types.ModuleType,
    enum.Enum,
    pathlib.PurePath,
    logging.Logger,
    property,
    staticmethod,
    classmethod,
    types.GenericAlias,
    datetime.tzinfo,
)
_KINDS = ATOMS | {range, re.Pattern, decimal.Decimal, types.UnionType}
_KINDS |= {datetime.date, datetime.time, datetime.datetime, datetime.timedelta}
_KINDS |= {types.MethodDescriptorType, types.WrapperDescriptorType}
_CYTHON_FUNCTION = "cython_function_or_method"
_PACKAGES = {"typing", "dataclasses"}
# By name, so that their libraries need not be imported.
_NAMED_BASES = {
    "torch": {"ScriptFunction", "dtype", "device", "layout", "memory_format", "Size"},
    "numpy": {"dtype", "ufunc", "number", "bool", "character", "_ArrayFunctionDispatcher"},
    "pandas": {"ExtensionDtype", "NAType", "NaTType", "Timestamp", "Timedelta"},
    "collections": {"_tuplegetter"},
    "_collections": {"_tuplegetter"},
}


def is_immutable_kind(kind: type) -> bool:
    if kind in _KINDS or issubclass(kind, _BASES) or kind.__name__ == _CYTHON_FUNCTION:
        return True
    package = str(kind.__module__).partition(".")[0]
    names = _NAMED_BASES.get(package, ())
    return package in _PACKAGES or any(base.__name__ in names for base in kind.__mro__)


def is_immutable(value: Any) -> bool:
    kind = type(value)
    if kind is tuple or kind is frozenset:
        return ATOMS.issuperset(map(type, value)) or all(map(is_immutable, value))
    if kind is types.BuiltinFunctionType:
        return value.__self__ is None or isinstance(value.__self__, types.ModuleType | type)
    if kind is types.ModuleType:
        return not detached.is_detached(value)
    return is_immutable_kind(kind)
