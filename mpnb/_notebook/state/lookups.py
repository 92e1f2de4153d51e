"""Globals that code may reach without naming them."""

import re
import sys
import types
from collections.abc import Iterator
from typing import Any

from mpnb._notebook.detection import bulk
from mpnb._pickling import definitions
from mpnb._pickling.definitions import CodeNames
from mpnb._pickling.encoder import ATOMS

_LOADS = {"load", "loads", "load_from_checkpoint"}
_PICKLERS = {"torch", "pickle", "joblib", "cloudpickle", "dill"}
_IPYTHONS = {"In", "Out", "exit", "quit", "open", "get_ipython"}


def searches_namespace(names: CodeNames, used: list[Any]) -> bool:
    """Whether code that uses these values may look any global up by a computed name."""
    main = sys.modules["__main__"]
    return (
        not {"globals", "eval", "exec"}.isdisjoint(names.read)
        or "__main__" in names.every
        or ("modules" in names.every and ("__name__" in names.read or "__main__" in names.texts))
        or any(value is main for value in used)
    )


def every_global(namespace: dict[str, Any]) -> list[str]:
    return [name for name in list(namespace) if not (name.startswith("_") or name in _IPYTHONS)]


def guesses(names: CodeNames, namespace: dict[str, Any]) -> Iterator[str]:
    if names.every & _LOADS and names.every & _PICKLERS:  # A file may name any class.
        for name, value in namespace.copy().items():
            if issubclass(type(value), type) and definitions.is_definition(value):
                yield from [name] if value.__name__ == name else ()
    if names.every & {"query", "eval"} and "pandas" in sys.modules:
        texts = [*names.texts, *map(namespace.get, names.read)]
        yield from re.findall(r"@(\w+)", " ".join(each for each in texts if type(each) is str))
        if names.computes_query:  # Sending every frame and model in the notebook would cost GBs.
            yield from (name for name in every_global(namespace) if _is_simple(namespace[name]))


def _is_simple(value: Any) -> bool:
    kind = type(value)
    if kind in bulk.CONTAINERS:
        return all(map(_is_simple, value.values() if kind is dict else value))
    is_timestamp = any(base.__module__ == "datetime" for base in kind.__mro__)
    is_array = str(kind.__module__).partition(".")[0] in ("numpy", "pandas")
    size = getattr(value, "size", None) if is_array else None
    return kind in ATOMS or is_timestamp or (type(size) is int and size < 1 << 16)


def submodules(package: types.ModuleType | str, names: frozenset[str]) -> Iterator[str]:
    """`import a.b` binds only `a`, but the code may go on to use `a.b`."""
    prefix = package if isinstance(package, str) else package.__name__
    for name in sorted(names):
        if (module := f"{prefix}.{name}") in sys.modules:
            yield module
            yield from submodules(module, names)
