"""The user's own modules, as the notebook has them. `overlays` is the child's side of this."""

import argparse
import contextlib
import dataclasses
import enum
import functools
import importlib.machinery
import importlib.util
import itertools
import marshal
import operator
import os
import pathlib
import site
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from mpnb._notebook import capture, units
from mpnb._notebook.units import Check, Home, Unit
from mpnb._pickling import definitions
from mpnb._pickling.encoder import ATOMS

Path = tuple[str, ...]  # Attribute names, from the module down.


class Overlay(NamedTuple):
    """What a child needs to make its own import of a module equal to the notebook's."""

    file: str
    generation: int  # It changes when the notebook reloads the module, or `%autoreload` patches it.
    program: bytes | None  # The module's code, since its file may be edited at any time.
    codes: dict[Path, bytes]  # Functions that are not as `program` has them.
    values: dict[Path, units.Wire]
    deleted: frozenset[Path]


_LIBRARIES = tuple(
    os.path.join(folder, "")
    for folder in (
        *(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")),
        *site.getsitepackages(),
        site.getusersitepackages(),
        os.path.dirname(os.path.dirname(__file__)),
    )
)
_PLAIN_NAMES = {"Tensor", "ndarray", "device", "dtype", "generic", "Module"}
_CALLABLES = (*definitions.KINDS, types.BuiltinFunctionType)
_PLAIN = (*_CALLABLES, pathlib.PurePath, range, enum.Enum)
_PYC_HEADER = 16
_code_of = operator.attrgetter("__code__")
_generations = itertools.count(1)


def is_users(module: object) -> bool:
    names = vars(module) if type(module) is types.ModuleType else {}
    file = names.get("__file__")
    return (
        isinstance(file, str)
        and file.endswith(".py")
        and not file.startswith(_LIBRARIES)
        and "-packages/" not in file
        and names.get("__name__") not in ("__main__", "__mp_main__")
    )


def _is_builtin_data(value: Any, depth: int = 0) -> bool:
    kind = type(value)
    if kind in (list, tuple, set, frozenset, dict) and depth < 20:
        parts = [*value, *value.values()] if kind is dict else value
        return set(map(type, parts)) <= ATOMS or all(_is_builtin_data(p, depth + 1) for p in parts)
    return kind in ATOMS


def _is_plain(value: Any, depth: int = 0) -> bool:
    """Whether a value is data or a function, as opposed to a live resource."""
    kind = type(value)
    if kind in ATOMS or issubclass(kind, _PLAIN):
        return True
    if depth > 20:
        return False
    if issubclass(kind, dict):
        parts: Any = [*value, *value.values()]
    elif issubclass(kind, list | tuple | set | frozenset):
        parts = value
    elif any(
        base.__name__ in _PLAIN_NAMES and base.__module__.partition(".")[0] in ("torch", "numpy")
        for base in kind.__mro__
    ):
        return True
    elif _is_record(value):
        parts = vars(value).values()
    else:
        return False
    return all(_is_plain(part, depth + 1) for part in parts)


def _is_record(value: Any) -> bool:
    kind = type(value)
    return hasattr(value, "__dict__") and (
        issubclass(kind, types.SimpleNamespace | argparse.Namespace)
        or dataclasses.is_dataclass(kind)
        or is_users(sys.modules.get(kind.__module__))
    )


def is_container(value: Any) -> bool:
    """Whether a child can update it in place."""
    if isinstance(value, list | dict | set):
        return True
    return _is_record(value) and not isinstance(value, (*definitions.KINDS, enum.Enum))


def members(owner: Any, home: str, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """A module's attributes, and those of the classes that it defines."""
    for name, value in list(vars(owner).items()):
        yield (*path, name), value
        is_class = isinstance(value, type) and not issubclass(value, enum.Enum)
        if is_class and value.__module__ == home and value.__qualname__ == ".".join((*path, name)):
            yield from members(value, home, (*path, name))


def function_in(value: Any, file: str) -> types.FunctionType | None:
    """The function from this file that an attribute is, or wraps."""
    for _ in range(10):
        if type(value) is types.FunctionType and value.__code__.co_filename == file:
            return value
        if not isinstance(value, (*definitions.KINDS[1:], staticmethod, classmethod, property)):
            break
        value = value.fget if isinstance(value, property) else getattr(value, "__wrapped__", None)
    return None


def _compiled(
    module: types.ModuleType, live: list[types.CodeType]
) -> tuple[bytes | None, set[Any]]:
    """The code that the module was made by, as nearly as it can be found, and all code within it.

    After an edit, only the bytecode cache has it. But that may be older than the import.
    """
    candidates = []
    with contextlib.suppress(Exception):
        source = pathlib.Path(str(module.__file__)).read_bytes()
        candidates.append(compile(source, str(module.__file__), "exec", dont_inherit=True))
    if live and not (candidates and _within(candidates[0]).issuperset(live)):
        with contextlib.suppress(Exception):
            cache = pathlib.Path(importlib.util.cache_from_source(str(module.__file__)))
            cached = marshal.loads(cache.read_bytes()[_PYC_HEADER:])
            if not candidates or _within(cached).issuperset(live):
                candidates.insert(0, cached)
    return (marshal.dumps(candidates[0]), _within(candidates[0])) if candidates else (None, set())


def _within(code: types.CodeType) -> set[types.CodeType]:
    inner = [const for const in code.co_consts if isinstance(const, types.CodeType)]
    return {code}.union(*map(_within, inner))


class Watched:
    """One of the user's modules in the notebook, at one moment."""

    def __init__(self, module: types.ModuleType, earlier: "Watched | None") -> None:
        self.module = module
        self.spec = module.__spec__
        self.file = str(module.__file__)
        self.units: dict[Path, Unit] = {}
        self.checks: list[Check] = [units.unchanged(vars(module))]
        self._data: list[Any] = []
        found = dict(members(module, module.__name__))
        self.functions = {
            path: function
            for path, value in found.items()
            if (function := function_in(value, self.file))
        }
        functions = list(self.functions.values())
        self.codes = codes = list(map(_code_of, functions))
        self.checks.append(lambda: all(map(operator.is_, map(_code_of, functions), codes)))
        if earlier and earlier.module is module and not earlier.was_reloaded():
            self.generation: int = earlier.generation
            self._patched: bool = earlier._patched
            self._program: tuple[bytes | None, set[Any]] = earlier._program
            self._deleted: frozenset[Path] = earlier._deleted.union(earlier.units).difference(found)
        else:
            self.generation, self._deleted = next(_generations), frozenset()
            self._patched = earlier is not None and earlier.spec is self.spec
            # Another loader may have rewritten the code, to go with its own globals.
            ordinary = type(module.__loader__) is importlib.machinery.SourceFileLoader
            self._program = _compiled(module, codes) if ordinary else (None, set(codes))
            if earlier:
                capture.release_mentions(module.__name__)
        edited = self._patched or not self._program[1].issuperset(codes)
        for path, value in found.items():
            if not path[-1].isidentifier() and isinstance(value, types.ModuleType):
                self.units[path] = Unit(value, {})  # Code that pytest has rewritten needs these.
            elif not path[-1].startswith("__"):
                self._watch(path, value)
            # A dataclass's `__init__` is in no file.
            function = self.functions.get(path, value if path[-1] == "__init__" else None)
            for name in ("__defaults__", "__kwdefaults__") if edited else ():
                if defaults := getattr(function, name, None):
                    self._watch((*path, name), defaults)
        if data := self._data:
            self.checks.append(functools.partial(_still_same, data, marshal.dumps(data, 2)))

    def _watch(self, path: Path, value: Any) -> None:
        if issubclass(type(value), _CALLABLES) and value.__module__ != "__main__":
            if value.__module__ == self.module.__name__ and isinstance(value, type):
                self.checks.append(units.unchanged(vars(value)))
            # Under its own name it comes from a `def`, `class` or `import` in the file.
            if value.__name__ == path[-1] or definitions.is_definition(value):
                return
        with contextlib.suppress(Exception):
            if _is_plain(value):
                unit = self.units[path] = Unit(value, {})
                if unit.mutable and not unit.bulks and _is_builtin_data(value):
                    self._data.append(value)
                elif unit.mutable:
                    self.checks.append(functools.partial(unit.matches, value))

    def homes(self) -> dict[int, Home]:
        return {
            id(unit.value): Home(self.module.__name__, path[0])
            for path, unit in self.units.items()
            if len(path) == 1 and is_container(unit.value)
        }

    def was_reloaded(self) -> bool:
        codes = map(_code_of, self.functions.values())
        return self.module.__spec__ is not self.spec or any(map(operator.is_not, codes, self.codes))

    def is_current(self) -> bool:
        return all(map(operator.call, self.checks))

    @functools.cached_property
    def overlay(self) -> Overlay:
        program, compiled = self._program
        pairs = zip(self.functions, self.codes, strict=True)
        codes = {path: marshal.dumps(code) for path, code in pairs if code not in compiled}
        values = {path: unit.wire for path, unit in self.units.items()}
        file = os.path.abspath(self.file)
        return Overlay(file, self.generation, program, codes, values, self._deleted)


def _still_same(data: list[Any], saved: bytes) -> bool:
    try:
        return marshal.dumps(data, 2) == saved  # Unlike `==`, this tells 1 from 1.0.
    except ValueError:  # An object has been put into it.
        return False
