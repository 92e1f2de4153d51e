"""Finds all the notebook state that a function needs, as it is at this moment.

The state is cut into *units*: a global, a definition's fixed attributes, or one of its mutable
attributes. Each has a version, and a worker assigns only units whose version is new to it, so
whatever else it has assigned stays. Units that share a mutable object, such as a model and its
optimizer, are pickled together so that they still share it.
"""

import collections
import dataclasses
import enum
import hashlib
import itertools
import logging
import operator
import pathlib
import pickle
import re
import sys
import threading
import types
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from mpnb._os import segments
from mpnb._os.handles import Handle
from mpnb._wire import definitions, diagnose
from mpnb._wire.definitions import EMPTY, MAIN
from mpnb._wire.encoder import ATOMS, Encoder, Travel
from mpnb.errors import SerializationError

# (GLOBAL, namespace token, name), (ATTRIBUTE, definition token, name or FIXED), or ROOT.
Key = tuple[str, int, str | int]
GLOBAL, ATTRIBUTE, FIXED = "global", "attribute", ""
ROOT: Key = ("root", 0, "")

Check = Callable[[], bool]

_SPILL_FROM = 1 << 16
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
_IMMUTABLE_NAMES = {"dtype", "device", "ufunc", "Size", "_tuplegetter", "_ArrayFunctionDispatcher"}
_MUTABLE = (list, dict, set, bytearray, collections.deque)


def is_immutable(value: Any) -> bool:
    """Whether a value can change only by being replaced. Definitions have units of their own."""
    kind = type(value)
    if kind in ATOMS or isinstance(value, _IMMUTABLE):
        return True
    if kind is tuple or kind is frozenset:
        return set(map(type, value)) <= ATOMS or all(map(is_immutable, value))
    if kind is types.BuiltinFunctionType:
        return value.__self__ is None or isinstance(value.__self__, types.ModuleType | type)
    package = str(kind.__module__).partition(".")[0]
    return package in _IMMUTABLE_PACKAGES or (
        package != "__main__" and kind.__name__ in _IMMUTABLE_NAMES
    )


def unchanged(mapping: Mapping[Any, Any]) -> Check:
    """A check that a mapping still holds the very same objects."""
    values = list(mapping.values())
    size = len(values)
    return lambda: len(mapping) == size and all(map(operator.is_, list(mapping.values()), values))


class Unit:
    """One value, packed. It holds everything that the packed form refers to."""

    def __init__(self, value: Any, options: Mapping[str, bool], fixed: bool = False) -> None:
        self.value = value
        self.mutable = not (fixed or is_immutable(value))
        self.options = options
        encoder = Encoder(Travel.STARTED, **options)
        self.packed = encoder.pack(value)
        self.handles = encoder.handles
        self.snapshots = encoder.snapshots
        self.definitions = encoder.definitions
        self.version: object = None
        self._wire: Any = None
        self._parts: dict[int, Any] | None = None

    def matches(self, value: Any) -> bool:
        if not self.mutable:
            return value is self.value
        try:
            return Encoder(Travel.STARTED, **self.options).pack(value) == self.packed
        except Exception:
            return False

    @property
    def is_heavy(self) -> bool:
        return bool(self.handles) or len(self.packed[0]) >= _SPILL_FROM

    def digest(self) -> bytes:
        return hashlib.blake2b(pickle.dumps(self.packed), digest_size=16).digest()

    def wire(self) -> Any:
        """The packed form; or, if that is large, the name of a block that holds it."""
        if self._wire is None:
            self._wire = self.packed
            data = pickle.dumps(self.packed, 5)
            if len(data) >= _SPILL_FROM:
                block = segments.store_bytes(data)
                self.handles[block.handle.key] = block.handle
                self._wire = block.name
        return self._wire

    def mutable_parts(self) -> Collection[int]:
        if self._parts is None:
            reached = Encoder(Travel.STARTED, **self.options).visit(self.value)
            self._parts = {id(part): part for part in reached if _can_be_aliased(part)}
        return self._parts


def _can_be_aliased(part: Any) -> bool:
    if type(part) in ATOMS or type(part) is tuple:
        return False
    if isinstance(part, _MUTABLE) or type(part) is object:
        return True
    is_dtype = any(base.__name__ == "dtype" for base in type(part).__mro__)
    return not (is_dtype or is_immutable(part))


@dataclasses.dataclass(eq=False)
class Capture:
    """All that a receiver needs, and the checks that say whether it is still true."""

    payload: bytes
    handles: list[Handle]
    units: dict[Key, Unit]
    definitions: dict[int, Any]
    checks: list[Check]
    assigned: frozenset[str]  # Globals that the code assigns.
    pinned: list[Unit]

    @property
    def root(self) -> Unit:
        return self.units[ROOT]

    def is_current(self) -> bool:
        return all(map(operator.call, self.checks))


# The unit of each notebook global that was last sent. A global keeps its version while it is here.
_globals: dict[str, Unit] = {}
_versions = itertools.count(1)
lock = threading.RLock()


class _Walk:
    """Follows definitions to their attributes and globals, and those to more definitions."""

    def __init__(
        self,
        options: Mapping[str, bool],
        remember: bool,
        optional: Callable[[str], bool],
        follow_globals: bool = True,
        skip: Collection[int] = (),
    ) -> None:
        self.options = options
        self.remember = remember
        self.optional = optional
        self.follow_globals = follow_globals
        self.skip = skip
        self.units: dict[Key, Unit] = {}
        self.skeletons: dict[int, Unit] = {}
        self.definitions: dict[int, Any] = {}
        self.edges: dict[int, list[Key]] = {}
        self.seen: set[Key] = set()
        self.absent: list[Key] = []
        self.checks: list[Check] = []
        self.sources: dict[str, list[str]] = {}
        self.imports: dict[str, None] = {}
        self.assigned: set[str] = set()
        self.todo: list[tuple[int, Any]] = []

    def add(self, key: Key, unit: Unit) -> None:
        self.units[key] = unit
        self.todo += unit.definitions.items()

    def run(self) -> None:
        while self.todo:
            token, obj = self.todo.pop()
            if token not in self.definitions and token not in self.skip:
                self.definitions[token] = obj
                self._definition(token, obj)

    def _pack(self, value: Any, subject: str, fixed: bool = False) -> Unit:
        try:
            return Unit(value, self.options, fixed)
        except BaseException as error:
            raise diagnose.unsendable(subject, value, error, diagnose.IN_AN_INITIALIZER)  # noqa: B904

    def _definition(self, token: int, obj: Any) -> None:
        title = f"`{getattr(obj, '__qualname__', obj)}`"
        skeleton = self.skeletons[token] = self._pack(definitions.skeleton(obj), title, fixed=True)
        self.todo += skeleton.definitions.items()
        edges = self.edges[token] = [(ATTRIBUTE, token, FIXED)]
        attributes = definitions.attributes(obj)
        fixed = {}
        for name, value in attributes.items():
            if _is_fixed(obj, name, value):
                fixed[name] = value
                continue
            if isinstance(name, int):
                subject = f"{title} uses the outer variable `{obj.__code__.co_freevars[name]}`"
            else:
                subject = f"{title} has the attribute `{name}`"
            unit = self._pack(value, subject)
            edges.append((ATTRIBUTE, token, name))
            self.add(edges[-1], unit)
            self.checks.append(lambda unit=unit: unit.matches(unit.value))  # type: ignore[misc]
        self.add(edges[0], self._pack((fixed, list(attributes)), f"{title} has attributes", True))
        self.checks += _checks_for(obj)
        if isinstance(obj, types.FunctionType):
            self._function(obj, title, edges)
        # Pickle and tools such as `torch.save` look for a definition under its own name.
        name = getattr(obj, "__qualname__", "")
        if self.follow_globals and definitions.main_namespace().get(name) is obj:
            self.add_global(MAIN, name, title)

    def _function(self, function: types.FunctionType, title: str, edges: list[Key]) -> None:
        self.sources.update(filter(None, [definitions.source_of(function)]))
        names = definitions.names_in(function.__code__)
        used = [definitions.cell_value(cell) for cell in function.__closure__ or ()]
        space = definitions.space_of(function)
        if isinstance(space, int) and (space != MAIN or self.follow_globals):
            self.assigned.update(names.stored)
            for name in (*names.read, *names.stored):
                self.add_global(space, name, title, optional=name not in names.read)
                edges.append((GLOBAL, space, name))
                used.append(function.__globals__.get(name))
            if {"globals", "eval", "exec"}.intersection(names.read):
                self._every_global(space, title)
        for module in used:
            if isinstance(module, types.ModuleType):
                self._submodules(module.__name__, names.every)

    def _every_global(self, space: int, title: str) -> None:
        """Code that looks names up at run time may need any of them."""
        namespace = definitions.namespace(space)
        names = [name for name in namespace if not name.startswith("_") and not _is_ipython(name)]
        for name in names:
            self.add_global(space, name, title, optional=True)
        size = len(namespace)
        self.checks.append(lambda: len(namespace) == size)

    def _submodules(self, package: str, names: frozenset[str]) -> None:
        """`import a.b` binds only `a`, but the code may go on to use `a.b`."""
        for name in sorted(names):
            if (module := f"{package}.{name}") in sys.modules and module not in self.imports:
                self.imports[module] = None
                self._submodules(module, names)

    def add_global(self, space: int, name: str, user: str, optional: bool = False) -> None:
        key = GLOBAL, space, name
        if key in self.seen or name == "get_ipython":
            return
        namespace = definitions.namespace(space)
        value = namespace.get(name, EMPTY)
        self.checks.append(lambda: namespace.get(name, EMPTY) is value)
        if value is EMPTY:
            self.seen.add(key)
            self.absent.append(key)
            return
        unit = _globals.get(name) if space == MAIN and self.remember else None
        if unit is None or unit.value is not value or not unit.matches(value):
            try:
                unit = self._pack(value, f"{user} uses the global `{name}`")
            except SerializationError:
                if optional or self.optional(name):
                    return
                raise
            if space == MAIN and self.remember:
                unit.version = next(_versions)
                _globals[name] = unit
        self.seen.add(key)
        self.add(key, unit)
        if unit.mutable:
            self.checks.append(lambda: unit.matches(value))

    def finish(self) -> Capture:
        for unit in self.units.values():
            unit.version = unit.version or unit.digest()
        versions = {key: unit.version for key, unit in self.units.items()}
        for token, obj in self.definitions.items():
            if isinstance(
                obj, definitions.CachedFunction
            ):  # Its cache must not outlive its inputs.
                versions[ATTRIBUTE, token, FIXED] = [versions.get(k) for k in self._reach(token)]
        pinned = list(self.skeletons.values())
        groups = []
        for keys in self._groups():
            unit = self.units[keys[0]]
            if len(keys) > 1:
                unit = Unit([self.units[key].value for key in keys], self.options)
            pinned.append(unit)
            groups.append(({key: versions[key] for key in keys}, unit.wire()))
        skeletons = {token: unit.wire() for token, unit in self.skeletons.items()}
        payload = pickle.dumps(
            (skeletons, groups, self.absent, list(self.imports), self.sources), 5
        )
        handles = {key: handle for unit in pinned for key, handle in unit.handles.items()}
        return Capture(
            payload,
            list(handles.values()),
            self.units,
            self.definitions,
            self.checks,
            frozenset(self.assigned),
            pinned,
        )

    def _reach(self, token: int) -> list[Key]:
        """Every unit that a definition depends on."""
        keys: dict[Key, None] = {}
        todo, done = [token], set()
        while todo:
            if (token := todo.pop()) in done or token not in self.edges:
                continue
            done.add(token)
            todo += self.skeletons[token].definitions
            keys.update(dict.fromkeys(self.edges[token]))
            todo += [
                t for k in self.edges[token] if k in self.units for t in self.units[k].definitions
            ]
        return list(keys)

    def _groups(self) -> Iterable[list[Key]]:
        groups = {key: [key] for key in self.units}
        mutable = [key for key, unit in self.units.items() if unit.mutable]
        owners: dict[int, Key] = {}
        for key in mutable if len(mutable) > 1 else ():
            parts = self.units[key].mutable_parts()
            for other in {owners[part] for part in owners.keys() & parts}:
                if groups[other] is not groups[key]:
                    merged = groups[other] + groups[key]
                    groups.update(dict.fromkeys(merged, merged))
            owners.update(dict.fromkeys(parts, key))
        return {id(group): group for group in groups.values()}.values()


def _is_ipython(name: str) -> bool:
    return name in ("In", "Out", "exit", "quit", "open")


def _is_fixed(obj: Any, name: str | int, value: Any) -> bool:
    """Whether an attribute is part of the definition itself, and not data that it holds."""
    if isinstance(name, str) and name not in ("__defaults__", "__kwdefaults__"):
        internal = name.startswith("_") and name.endswith("_")
        if internal or name == "_abc_impl" or isinstance(obj, enum.EnumType):
            return True
    return is_immutable(value)


def _checks_for(obj: Any) -> list[Check]:
    if not isinstance(obj, types.FunctionType):
        return [unchanged(vars(obj))]
    code, defaults, keywords = obj.__code__, obj.__defaults__, obj.__kwdefaults__
    attributes, size = vars(obj), len(vars(obj))
    checks: list[Check] = [
        lambda: (
            obj.__code__ is code
            and obj.__defaults__ is defaults
            and obj.__kwdefaults__ is keywords
            and len(attributes) == size
        )
    ]
    if attributes:
        checks.append(unchanged(attributes))
    if cells := obj.__closure__:
        values = list(map(definitions.cell_value, cells))
        checks.append(lambda: all(map(operator.is_, map(definitions.cell_value, cells), values)))
    return checks


def capture(
    root: Any,
    subject: str,
    *,
    also: Iterable[str] = (),
    optional: Collection[str] = (),
    remember: bool = False,
    **options: bool,
) -> Capture:
    """Capture `root` and all that it needs; `subject` is its name in an error.

    The globals in `also` go too. Those in `optional` are left out if they can't be pickled. With
    `remember`, a global keeps its version from one capture to the next until it changes.
    """
    with lock:
        walk = _Walk(options, remember, optional.__contains__)
        walk.add(ROOT, walk._pack(root, subject))
        walk.run()
        walk.optional = bool
        for name in also:
            walk.add_global(MAIN, name, "the initializer", optional=True)
        walk.run()
        return walk.finish()


def capture_definitions(
    needed: Mapping[int, Any],
    *,
    skip: Collection[int] = (),
    skip_units: Iterable[Key] = (),
    follow_globals: bool = True,
    optional: Callable[[str], bool] = lambda name: False,
    remember: bool = False,
    **options: bool,
) -> Capture:
    """Capture the definitions that a packed object names, apart from what is skipped."""
    with lock:
        walk = _Walk(options, remember, optional, follow_globals, skip)
        walk.seen.update(skip_units)
        walk.todo += needed.items()
        walk.run()
        return walk.finish()


def current_version(name: str) -> object:
    unit = _globals.get(name)
    return unit and unit.version


def release_mentions(module: str) -> None:
    """Have globals that name a reloaded module's functions or classes sent again."""
    for name, unit in list(_globals.items()):
        if module.encode() in unit.packed[0] and not isinstance(unit.value, str):
            del _globals[name]


def release_stale(everything: bool = False) -> None:
    """Let go of the globals that the notebook has rebound or deleted."""
    if lock.acquire(blocking=False):
        try:
            namespace = definitions.main_namespace()
            for name, unit in list(_globals.items()):
                if everything or namespace.get(name, EMPTY) is not unit.value:
                    del _globals[name]
        finally:
            lock.release()
