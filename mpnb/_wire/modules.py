"""The user's own modules, as the notebook has them.

A child imports a module from its file, and then lays the notebook's state over it: plain values,
and the code of functions if the file has been edited since. It reloads a module when the notebook
has, or when `%autoreload` has patched its functions.
"""

import argparse
import contextlib
import copy
import dataclasses
import enum
import functools
import importlib
import importlib.machinery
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
from typing import Any

from mpnb._wire import capture, definitions, diagnose, imports
from mpnb._wire.capture import Check, Unit
from mpnb._wire.encoder import ATOMS, unpack

Path = tuple[str, ...]  # Attribute names, from the module down.
# The file, the module's generation, packed values, and code by path.
Overlay = tuple[str, int, dict[Path, Any], dict[Path, bytes]]

_LIBRARIES = tuple(
    os.path.join(folder, "")
    for folder in (
        *(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")),
        *site.getsitepackages(),
        site.getusersitepackages(),
        os.path.dirname(os.path.dirname(__file__)),
    )
)
_PLAIN_NAMES = {"Tensor", "ndarray", "device", "dtype", "generic"}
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
    """Whether a value is data, as opposed to code or a live resource."""
    if type(value) in ATOMS or isinstance(value, pathlib.PurePath | range | enum.Enum):
        return True
    if isinstance(value, type) or depth > 20:
        return False
    if isinstance(value, dict):
        parts: Any = [*value, *value.values()]
    elif isinstance(value, list | tuple | set | frozenset):
        parts = value
    elif _is_record(value):
        parts = vars(value).values()
    else:
        return any(
            base.__name__ in _PLAIN_NAMES and base.__module__ in ("torch", "numpy")
            for base in type(value).__mro__
        )
    return all(_is_plain(part, depth + 1) for part in parts)


def _is_record(value: Any) -> bool:
    kind = type(value)
    return hasattr(value, "__dict__") and (
        issubclass(kind, types.SimpleNamespace | argparse.Namespace)
        or dataclasses.is_dataclass(kind)
        or is_users(sys.modules.get(kind.__module__))
    )


def _members(owner: Any, home: str, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """A module's attributes, and those of the classes that it defines."""
    for name, value in list(vars(owner).items()):
        yield (*path, name), value
        is_class = isinstance(value, type) and not issubclass(value, enum.Enum)
        if is_class and value.__module__ == home and value.__qualname__ == ".".join((*path, name)):
            yield from _members(value, home, (*path, name))


def _function_in(value: Any, file: str) -> types.FunctionType | None:
    """The function from this file that an attribute is, or wraps."""
    for _ in range(10):
        if type(value) is types.FunctionType and value.__code__.co_filename == file:
            return value
        if not isinstance(value, (*definitions.KINDS[1:], staticmethod, classmethod, property)):
            break
        value = value.fget if isinstance(value, property) else getattr(value, "__wrapped__", None)
    return None


class Watched:
    """One of the user's modules in the notebook, at one moment."""

    def __init__(self, module: types.ModuleType, earlier: "Watched | None") -> None:
        self.module = module
        self.spec = module.__spec__
        self.file = str(module.__file__)
        self.units: dict[Path, Unit] = {}
        self.functions: dict[Path, types.FunctionType] = {}
        self.checks: list[Check] = [capture.unchanged(vars(module))]
        data = []
        for path, value in _members(module, module.__name__):
            if function := _function_in(value, self.file):
                self.functions[path] = function
            elif isinstance(value, type) and value.__module__ == module.__name__:
                self.checks.append(capture.unchanged(vars(value)))
            elif not path[-1].startswith("_") and (unit := self._unit(value)):
                self.units[path] = unit
                if unit.mutable and _is_builtin_data(value):
                    data.append(value)
                elif unit.mutable:
                    self.checks.append(functools.partial(unit.matches, value))
        functions = list(self.functions.values())
        self.codes = codes = list(map(_code_of, functions))
        self.checks.append(lambda: all(map(operator.is_, map(_code_of, functions), codes)))
        if data:
            self.checks.append(functools.partial(_still_equal, data, copy.deepcopy(data)))
        same = earlier and earlier.module is module and not earlier.was_reloaded()
        self.generation: int = earlier.generation if earlier and same else next(_generations)
        if earlier and not same:
            capture.release_mentions(module.__name__)

    @staticmethod
    def _unit(value: Any) -> Unit | None:
        from_a_cell = isinstance(value, definitions.KINDS) and value.__module__ == "__main__"
        with contextlib.suppress(Exception):
            if from_a_cell or _is_plain(value):
                return Unit(value, {})
        return None

    def was_reloaded(self) -> bool:
        codes = map(_code_of, self.functions.values())
        return self.module.__spec__ is not self.spec or any(map(operator.is_not, codes, self.codes))

    def is_current(self) -> bool:
        return all(map(operator.call, self.checks))

    @functools.cached_property
    def overlay(self) -> Overlay:
        values = {path: unit.packed for path, unit in self.units.items()}
        codes = dict(zip(self.functions, map(marshal.dumps, self.codes), strict=True))
        if type(self.module.__loader__) is not importlib.machinery.SourceFileLoader:
            codes = {}  # Another loader may have rewritten the code, to go with its own globals.
        return os.path.abspath(self.file), self.generation, values, codes


def _still_equal(live: list[Any], saved: list[Any]) -> bool:
    try:
        return live == saved
    except Exception:  # An array has been put into it.
        return False


# The child's side.

_overlays: dict[str, Overlay] = {}
_applied: dict[str, Overlay] = {}


def expect(overlays: dict[str, Overlay]) -> None:
    """Take the notebook's overlays, for the modules imported from now on."""
    _overlays.update(overlays)
    for name, overlay in overlays.items():
        imports.after_import(name, _after_import, overlay[0])


def update_loaded() -> None:
    loaded = [name for name in _overlays if name in sys.modules]
    # In the order of the notebook's reloads, so that `from a import f` finds the new `f`.
    for name in sorted(loaded, key=lambda name: _overlays[name][1]):
        reloaded = name in _applied and _applied[name][1] != _overlays[name][1]
        if reloaded:
            _patch_code(sys.modules[name], {})  # For whatever still holds the old functions.
            importlib.reload(sys.modules[name])
        else:
            _lay_over(sys.modules[name])


def _after_import(module: types.ModuleType) -> None:
    _applied.pop(module.__name__, None)
    _lay_over(module)


def _patch_code(module: types.ModuleType, patched: dict[Path, bytes]) -> None:
    file, _, _, codes = _overlays[module.__name__]
    members = dict(_members(module, module.__name__))
    for path, code in codes.items() - patched.items():
        if function := _function_in(members.get(path), file):
            with contextlib.suppress(ValueError):  # Its closure has changed as well.
                function.__code__ = marshal.loads(code)


def _lay_over(module: types.ModuleType) -> None:
    """Assign what has changed in the notebook since this was last done."""
    name = module.__name__
    overlay = _, _, values, _ = _overlays[name]
    _, _, old_values, old_codes = _applied.get(name, ("", 0, {}, {}))
    _applied[name] = overlay
    _patch_code(module, old_codes)
    members = dict(_members(module, name))
    for path, packed in values.items():
        owner = members.get(path[:-1], module if len(path) == 1 else None)
        if owner is not None and packed != old_values.get(path):
            try:
                _assign(owner, path[-1], unpack(packed))
            except Exception as error:
                del _applied[name]
                raise diagnose.unloadable(f"`{name}.{'.'.join(path)}`", error)  # noqa: B904


def _assign(owner: Any, name: str, value: Any) -> None:
    """Update a container in place, since other modules may have imported it by name."""
    old = vars(owner).get(name)
    if type(old) is not type(value) or type(old) in ATOMS:
        setattr(owner, name, value)
    elif isinstance(old, list):
        old[:] = value
    elif isinstance(old, dict | set):
        old.clear()
        old.update(value)
    elif _is_record(old) and not isinstance(old, (*definitions.KINDS, enum.Enum)):
        vars(old).clear()
        vars(old).update(vars(value))
    else:
        setattr(owner, name, value)
