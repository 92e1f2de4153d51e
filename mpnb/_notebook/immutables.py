"""Which values can change only by being replaced."""

import enum
import itertools
import logging
import pathlib
import re
import types
from typing import Any

from mpnb._pickling import definitions
from mpnb._pickling.encoder import ATOMS

_IMMUTABLE = (
    *definitions.KINDS,
    types.ModuleType,
    enum.Enum,
    range,
    pathlib.PurePath,
    re.Pattern,
    logging.Logger,
    property,
    staticmethod,
    classmethod,
    types.GenericAlias,
)
_IMMUTABLE_PACKAGES = {"typing", "dataclasses"}
_IMMUTABLE_NAMES = {
    "ScriptFunction",
    "dtype",
    "device",
    "ufunc",
    "Size",
    "_tuplegetter",
    "_ArrayFunctionDispatcher",
}


def is_immutable(value: Any) -> bool:
    """A definition counts, since what it holds has units of its own."""
    kind = type(value)
    if kind in ATOMS or isinstance(value, _IMMUTABLE):
        return True
    if kind is tuple or kind is frozenset:
        return _are_rows_of_atoms(value) or all(map(is_immutable, value))
    if kind is types.BuiltinFunctionType:
        return value.__self__ is None or isinstance(value.__self__, types.ModuleType | type)
    package = str(kind.__module__).partition(".")[0]
    return package in _IMMUTABLE_PACKAGES or (
        package in ("torch", "numpy", "collections", "_collections")
        and kind.__name__ in _IMMUTABLE_NAMES
    )


def _are_rows_of_atoms(parts: Any) -> bool:
    """The usual large case, at the speed of C: each part is an atom, or a tuple of atoms."""
    kinds = set(map(type, parts)) - ATOMS
    if kinds != {tuple}:
        return not kinds
    rows = [part for part in parts if type(part) is tuple]
    return ATOMS.issuperset(map(type, itertools.chain.from_iterable(rows)))
