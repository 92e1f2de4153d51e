"""Finds all the notebook state that a function needs, as it is at this moment.

The state is cut into *units*: a global, a definition's fixed attributes, or one of its mutable
attributes. Each has a version, and a worker assigns only units whose version is new to it, so
whatever else it has assigned stays. Units that share a mutable object, such as a model and its
optimizer, are pickled together so that they still share it.
"""

import dataclasses
import itertools
import operator
import pickle
import sys
import threading
import types
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from mpnb._notebook import units
from mpnb._notebook.units import Check as Check
from mpnb._notebook.units import Home
from mpnb._notebook.units import Unit as Unit
from mpnb._os.handles import Handle
from mpnb._pickling import definitions, diagnose
from mpnb._pickling.definitions import EMPTY, MAIN
from mpnb.errors import SerializationError

# (GLOBAL, namespace token, name), (ATTRIBUTE, definition token, name or FIXED), or ROOT.
Key = tuple[str, int, str | int]
GLOBAL, ATTRIBUTE, FIXED = "global", "attribute", ""
ROOT: Key = ("root", 0, "")

_LOADS = {"load", "loads", "load_from_checkpoint"}
_PICKLERS = {"torch", "pickle", "joblib", "cloudpickle", "dill"}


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
    lasting: frozenset[str]  # Globals that objects made by the code may go on to read.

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
        self.homes = units.homes if remember else {}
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
        self.bundles: list[list[Key]] = []  # Units that are only right together.
        self.unpickles = False
        self.searched: set[int] = set()  # Namespaces in which code looks names up at run time.
        self.guessing = False  # Whether what is reached from now on may not be needed.
        self.todo: list[tuple[int, Any]] = []

    def add(self, key: Key, unit: Unit) -> None:
        self.units[key] = unit
        self.todo += unit.definitions.items()

    def run(self, also: Iterable[str] = ()) -> Capture:
        """Take what is surely needed, and then what may be, as far as that can be pickled."""
        __tracebackhide__ = True
        try:
            self._follow()
            self.guessing = True
            classes = _cell_classes() if self.unpickles and self.follow_globals else []
            guesses = [(MAIN, name) for name in (*also, *classes)]
            for space in list(self.searched):
                guesses += self._every_global(space)
            for space, name in guesses:
                self.add_global(space, name, "the code")
            self._follow()
        except SerializationError as error:
            raise error.with_traceback(None) from error.__cause__
        return self._finish()

    def _follow(self) -> None:
        while self.todo:
            token, obj = self.todo.pop()
            if token not in self.definitions and token not in self.skip:
                self.definitions[token] = obj
                self._definition(token, obj)

    def _pack(
        self, value: Any, subject: str, fixed: bool = False, home: Home | None = None
    ) -> Unit:
        __tracebackhide__ = True
        try:
            return Unit(value, self.options, fixed, home)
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
            if units.is_fixed(obj, name, value):
                fixed[name] = value
                continue
            if isinstance(name, int):
                subject = f"{title} uses the outer variable `{obj.__code__.co_freevars[name]}`"
            else:
                subject = f"{title} has the attribute `{name}`"
            try:
                unit = self._pack(value, subject)
            except SerializationError:
                if self.guessing:
                    continue
                raise
            edges.append((ATTRIBUTE, token, name))
            self.add(edges[-1], unit)
            self.checks.append(lambda unit=unit: unit.matches(unit.value))  # type: ignore[misc]
        self.add(edges[0], self._pack((fixed, list(attributes)), f"{title} has attributes", True))
        self.checks += units.checks_for(obj)
        if isinstance(obj, types.FunctionType):
            self._function(obj, title, edges)
        # Pickle and tools such as `torch.save` look for a definition under its own name.
        name, *inner = getattr(obj, "__qualname__", "").split(".")
        outer = definitions.main_namespace().get(name)
        if self.follow_globals and (outer is obj or (inner and isinstance(outer, type))):
            self.add_global(MAIN, name, title)

    def _function(self, function: types.FunctionType, title: str, edges: list[Key]) -> None:
        self.sources.update(filter(None, [definitions.source_of(function)]))
        names = definitions.names_in(function.__code__)
        used = [definitions.cell_value(cell) for cell in function.__closure__ or ()]
        space = definitions.space_of(function)
        if isinstance(space, str):  # A library's wrapper, such as a registry with its cache.
            self.bundles.append(edges[1:])
        elif names.every & _LOADS and names.every & _PICKLERS:
            self.unpickles = True
        if isinstance(space, int) and (space != MAIN or self.follow_globals):
            self.assigned.update(names.stored)
            for name in (*names.read, *names.stored):
                self.add_global(space, name, title, optional=name not in names.read)
                edges.append((GLOBAL, space, name))
                used.append(function.__globals__.get(name))
            if {"globals", "eval", "exec"}.intersection(names.read):
                self.searched.add(space)
        for module in used:
            if isinstance(module, types.ModuleType):
                self._submodules(module.__name__, names.every)

    def _every_global(self, space: int) -> list[tuple[int, str]]:
        namespace = definitions.namespace(space)
        size = len(namespace)
        self.checks.append(lambda: len(namespace) == size)
        return [(space, name) for name in list(namespace) if not _is_ipython(name)]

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
        home = self.homes.get(id(value))
        if unit is None or unit.value is not value or unit.home != home or not unit.matches(value):
            try:
                unit = self._pack(value, f"{user} uses the global `{name}`", home=home)
            except SerializationError:
                if optional or self.guessing or self.optional(name):
                    self.absent.append(key)  # An older value must not stand in for it.
                    return
                raise
            if space == MAIN and self.remember:
                unit.version = next(_versions)
                _globals[name] = unit
        self.seen.add(key)
        self.add(key, unit)
        if unit.mutable:
            self.checks.append(lambda: unit.matches(value))

    def _finish(self) -> Capture:
        for unit in self.units.values():
            unit.version = unit.version or unit.digest()
        versions = {key: unit.version for key, unit in self.units.items()}
        for token, obj in self.definitions.items():
            # A cache must not outlive its inputs.
            if isinstance(obj, definitions.CachedFunction):
                versions[ATTRIBUTE, token, FIXED] = [versions.get(k) for k in self._reach(token)]
        pinned = list(self.skeletons.values())
        groups = []
        for keys in sorted(self._groups(), key=self._lateness):
            unit = self.units[keys[0]]
            if len(keys) > 1:
                unit = Unit([self.units[key].value for key in keys], self.options)
            pinned.append(unit)
            groups.append(({key: versions[key] for key in keys}, unit.wire()))
        skeletons = {
            token: (unit.wire(), list(filter(self._stands_alone, self.edges[token][1:])))
            for token, unit in self.skeletons.items()
        }
        absent = [key for key in self.absent if key not in self.units]
        payload = pickle.dumps((skeletons, groups, absent, list(self.imports), self.sources), 5)
        handles = {key: handle for unit in pinned for key, handle in unit.handles.items()}
        return Capture(
            payload,
            list(handles.values()),
            self.units,
            self.definitions,
            self.checks,
            frozenset(self.assigned),
            pinned,
            frozenset(self._lasting()),
        )

    def _stands_alone(self, key: Key) -> bool:
        unit = self.units.get(key)
        return unit is not None and not (unit.mutable or unit.definitions)

    def _lateness(self, keys: list[Key]) -> int:
        """Unpickling an object may run its class's code, so what that reads must come first."""
        mutable = [self.units[key] for key in keys if self.units[key].mutable]
        tokens = [token for unit in mutable for token in unit.definitions]
        return 1 + len(self._reach(*tokens)) if mutable else 0

    def _lasting(self) -> set[str]:
        """What classes and nested functions read, and all that costs nothing to keep fresh."""
        tokens = [token for token, obj in self.definitions.items() if isinstance(obj, type)]
        keys = {key for key, unit in self.units.items() if not unit.mutable}
        for obj in self.definitions.values():
            if isinstance(obj, types.FunctionType):
                for name in definitions.names_in(obj.__code__).read_within:
                    if unit := self.units.get((GLOBAL, MAIN, name)):
                        keys.add((GLOBAL, MAIN, name))
                        tokens += unit.definitions
        keys.update(self._reach(*tokens))
        return {str(key[2]) for key in keys if key[:2] == (GLOBAL, MAIN)}

    def _reach(self, *tokens: int) -> list[Key]:
        """Every unit that these definitions depend on."""
        keys: dict[Key, None] = {}
        todo, done = list(tokens), set()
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

        def join(key: Key, others: Iterable[Key]) -> None:
            for other in others:
                if groups[other] is not groups[key]:
                    merged = groups[other] + groups[key]
                    groups.update(dict.fromkeys(merged, merged))

        for bundle in filter(None, self.bundles):
            join(bundle[0], bundle)
        for key in mutable if len(mutable) > 1 else ():
            parts = self.units[key].mutable_parts()
            join(key, {owners[part] for part in owners.keys() & parts})
            owners.update(dict.fromkeys(parts, key))
        return {id(group): group for group in groups.values()}.values()


def _cell_classes() -> list[str]:
    """A file that a task unpickles may name any of these."""
    everything = definitions.main_namespace().copy().items()
    classes = [(name, value) for name, value in everything if issubclass(type(value), type)]
    return [name for name, cls in classes if (cls.__module__, cls.__name__) == ("__main__", name)]


def _is_ipython(name: str) -> bool:
    return name.startswith("_") or name in ("In", "Out", "exit", "quit", "open")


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
    __tracebackhide__ = True
    with lock:
        walk = _Walk(options, remember, optional.__contains__)
        walk.homes = units.homes
        walk.add(ROOT, walk._pack(root, subject))
        return walk.run(also)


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
        return walk.run()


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
