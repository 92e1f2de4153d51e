"""What the user's functions, classes and modules consist of, and which globals they lead to."""

import dataclasses
import functools
import importlib.util
import marshal
import os
import pathlib
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from mpnb._checkpoint import bytecode, libraries
from mpnb._checkpoint.bytecode import Chain, Import
from mpnb._compat import kernel
from mpnb._compat.incidental import without_incidentals
from mpnb._notebook import origins
from mpnb._notebook.state import capture, lookups
from mpnb._notebook.surroundings import environment, places
from mpnb._pickling import definitions
from mpnb._pickling.definitions import EMPTY, MAIN

_WHERE_IT_STANDS = {
    *("__code__", "__firstlineno__", "__static_attributes__", "__warningregistry__"),
    *("__builtins__", "__cached__", "__file__", "__loader__", "__path__", "__spec__"),
    definitions.SPACE_KEY,
}
_IMPORTERS = {"import_module", "__import__", "resolve_name"}
_PLOTTERS = {"plot", "plotting", "hist", "boxplot"}  # pandas imports matplotlib only for these.


class Place(NamedTuple):
    """A global. Its title is the same in every process."""

    title: str
    read: Callable[[], object]
    home: Any = None  # The module that it is in.
    space: int = 0  # The id of its namespace, since two of those may have one name.


def library_name(obj: Any) -> str | None:
    """None unless a function or class is what a library has under its name."""
    module, name = str(getattr(obj, "__module__", "")), getattr(obj, "__qualname__", "")
    if not _is_library(module):
        return None
    if isinstance(obj, type):
        is_own = not definitions.is_definition(obj)
    else:
        inner = getattr(obj, "__wrapped__", obj) if type(obj) is not types.FunctionType else obj
        space = getattr(inner, "__globals__", {}).get("__name__", module)
        is_own = _is_library(space) and not definitions.is_definition(obj)
    top = libraries.top_of(module)
    return f"{top if top == 'mpnb' else module}.{name}" if is_own else None


def _is_library(name: str) -> bool:
    return _is_library_module(sys.modules.get(name))


_is_library_module = functools.lru_cache(4096)(libraries.is_library)


def parts_of_definition(obj: Any) -> list[Any]:
    found = without_incidentals(definitions.attributes(obj))
    if not found.get("__annotations__"):  # Reading a class's makes an empty one.
        found.pop("__annotations__", None)
    if isinstance(obj, type):
        head: list[Any] = [obj.__name__, type(obj), obj.__bases__, getattr(obj, "_fields_", None)]
        if dataclasses.is_dataclass(obj) and str(obj.__doc__).startswith(f"{obj.__name__}("):
            found.pop("__doc__", None)  # It is made of the defaults' reprs, with their addresses.
    elif isinstance(obj, definitions.CachedFunction):
        head = [obj.__wrapped__, obj.cache_parameters()]
    else:
        head = [obj.__code__, _prefix(obj.__globals__)]
        if obj.__code__.co_name == "<module>":  # A magic's name is its line, with the grid in it.
            del found["__name__"]
    return [*head, *(each for each in found.items() if each[0] not in _WHERE_IT_STANDS)]


def members(module: types.ModuleType) -> list[Place]:
    """Any of them may be used by code that holds the module itself."""
    names = vars(module)
    if module is sys.modules["__main__"]:
        return [_place(names, name) for name in sorted(lookups.every_global(names))]
    if not _is_library_module(module):
        return [_place(names, name) for name in sorted(names.keys() - _WHERE_IT_STANDS)]
    is_folder = not names.get("__file__") and "__path__" in names  # It may hold the user's modules.
    return [_place(names, name) for name in sorted(names) if is_folder and _is_users(names[name])]


def imported_by(statement: Import, find: Callable[[str], types.ModuleType | None]) -> list[Place]:
    name, names = statement
    module = find(name)
    if module is None:
        return [Place(f"the file of `{name}`", lambda: libraries.file_digest(name))]
    if not names:  # It may bind the outermost package.
        return [*members(module), *members(sys.modules[libraries.top_of(name)])]
    for each in names:
        if each not in vars(module) and not find(f"{name}.{each}"):
            return members(module)  # It may come from the module's `__getattr__`.
    return [_place(vars(module), each) for each in names]


def program_of(module: Any) -> list[Place]:
    """For a value that each worker makes for itself, by importing one of the user's modules."""
    if not origins.is_users(module):
        return []
    title = f"the code of `{module.__name__}`"
    return [Place(title, lambda: _program(module.__name__), module), *members(module)]


def _program(name: str) -> types.CodeType | bytes | None:
    """What the workers run, which may be older than the file."""
    packed = environment.current().contents.modules.get(name)
    if not (packed and packed.origin):
        return None
    if packed.origin.program is None:
        try:
            return pathlib.Path(packed.origin.file).read_bytes()
        except OSError:  # Its code is unknown, so a call that uses it is never found again.
            return os.urandom(16)
    return marshal.loads(packed.origin.program)  # type: ignore[no-any-return]


def effects_of_modules() -> Iterator[tuple[str, Place]]:
    """What the user's modules patch or register in libraries when imported, with each library."""
    for name in sorted(environment.current().contents.modules):
        code, module = _program(name), sys.modules.get(name)
        if not (module and isinstance(code, types.CodeType)):
            continue
        uses = bytecode.own_uses(code)
        registers = [chain for chain in uses.reads if chain[-1].startswith("register")]
        for chain in *uses.assignments, *registers:
            root = vars(module).get(chain[0])
            home = str(getattr(root, "__name__" if _is_module(root) else "__module__", ""))
            if _is_library(home) and chain in registers:
                yield from ((libraries.top_of(home), place) for place in program_of(module))
            elif _is_library(home) and (home, chain[1]) not in (("sys", "path"), ("os", "environ")):
                read = functools.partial(places.read, root, chain[1:])
                yield libraries.top_of(home), Place(f"`{'.'.join((name, *chain))}`", read, module)


class Reach:
    """The globals and libraries that one function may use."""

    def __init__(self, function: types.FunctionType, notebook: dict[str, Any] | None) -> None:
        self.places: list[Place] = []
        self.libraries: set[str] = set()
        self.imports: list[Import] = []  # Of the user's modules.
        self._names = names = function.__globals__
        self._values = notebook if notebook and names is definitions.main_namespace() else names
        self._named: definitions.CodeNames | None = None
        space = definitions.space_of(function)
        if isinstance(space, str) and _is_library(space):
            self.libraries.add(libraries.top_of(space))
            return
        for uses in bytecode.uses(function.__code__):
            for chain in uses.reads:
                self._read(chain)
            for each in uses.imports:
                self._import(*each)
        self._named = definitions.names_in(function.__code__)
        self._guess(self._named)

    def queried(self) -> list[Place]:
        """What `frame.query(text)` may read. But `self.query(x)` is as often a layer of a model."""
        is_querying = self._named and "query" in self._named.every
        names = lookups.guesses(self._named, self._values) if self._named and is_querying else ()
        return [_place(self._names, name, self._values) for name in sorted(names)]

    def _read(self, chain: Chain) -> None:
        """Of a module of the user's, only the attribute that is taken counts."""
        if chain[0] != "get_ipython":
            self._descend(_place(self._names, chain[0], self._values), chain[1:])

    def _descend(self, place: Place, steps: Chain) -> None:
        value: Any = place.read()
        for step in steps:
            if not (_is_module(value) and step in vars(value)):
                break
            owner, value = value, vars(value)[step]
            if not _is_library_module(owner) or _is_users(value):
                # Which module a name stands for matters too.
                self.places.append(place._replace(title=f"{place.title}'s name", read=_name(place)))
                place = _place(vars(owner), step)
            if _is_library_module(owner):
                self.libraries.add(libraries.top_of(owner.__name__))
        self.places.append(place)

    def _import(self, name: str, names: tuple[str, ...]) -> None:
        if name.startswith("."):
            name = importlib.util.resolve_name(name, self._names.get("__package__"))
        if libraries.is_users(name):
            self.imports.append(Import(name, names))
        else:
            self.libraries.add(libraries.top_of(name))

    def _guess(self, names: definitions.CodeNames) -> None:
        """What it may reach by a computed name."""
        values = self._values
        guesses = list(lookups.guesses(dataclasses.replace(names, computes_query=False), values))
        if lookups.searches_namespace(names, []):
            guesses += lookups.every_global(values)
        self.places += [_place(self._names, name, values) for name in sorted(guesses)]
        if names.every & _IMPORTERS or {"sys", "modules"} <= names.every:
            for text in sorted(names.texts):
                if all(map(str.isidentifier, text.split("."))) and libraries.is_users(text):
                    self.places += imported_by(Import(text, ()), sys.modules.get)
                elif libraries.top_of(text).isidentifier():
                    self.libraries.add(libraries.top_of(text))
            for name in sorted(environment.current().contents.modules):
                self.places += members(sys.modules[name])
        if names.every & {"argv", "parse_args", "parse_known_args"}:
            self.places.append(Place("`sys.argv`", _arguments))
        if names.every & _PLOTTERS:
            self.libraries.add("matplotlib")


def _place(names: dict[str, Any], name: str, values: dict[str, Any] | None = None) -> Place:
    def read() -> object:
        value = definitions.global_value(values or names, name)
        if names is definitions.main_namespace() and name in capture.made_everywhere:
            return "made everywhere", type(value)
        is_ipythons = name == "open" and getattr(value, "__wrapped__", None) is open
        return EMPTY if is_ipythons or name == "__builtins__" else value

    home = sys.modules.get(names.get("__name__", ""))
    return Place(f"`{_prefix(names)}{name}`", read, home, id(names))


def _arguments() -> list[str]:
    """Those that started a kernel differ each time, and are not the user's."""
    is_kernels = kernel.in_kernel() and sys.argv[1:] == sys.orig_argv[1 - len(sys.argv) :]
    return [] if is_kernels else sys.argv[1:]


def _name(place: Place) -> Callable[[], object]:
    return lambda: getattr(place.read(), "__name__", None)


def _prefix(names: dict[str, Any]) -> str:
    space = definitions.space_of_names(names)
    return "" if space == MAIN else f"{names.get('__name__')}."


def _is_module(value: object) -> bool:
    return issubclass(type(value), types.ModuleType)


def _is_users(value: Any) -> bool:
    if _is_module(value):
        return not _is_library_module(value)
    return issubclass(type(value), definitions.KINDS) and not library_name(value)
