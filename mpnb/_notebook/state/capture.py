"""Finds all the notebook state that a function needs, as it is at this moment.

The state is cut into *units*: a global, a definition's fixed attributes, or one of its mutable
attributes. Each has a version, by which a worker knows whether it has that unit already. Units
that share a mutable object, such as a model and its optimizer, are pickled together so that they
still share it.
"""

import dataclasses
import operator
import os
import pickle
import types
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from mpnb._notebook.detection.changes import Check
from mpnb._notebook.state import attributes, lookups, remembered, units
from mpnb._notebook.state.manifest import ATTRIBUTE, FIXED, Group, Manifest, Skeleton
from mpnb._notebook.state.manifest import GLOBAL as GLOBAL
from mpnb._notebook.state.manifest import ROOT as ROOT
from mpnb._notebook.state.manifest import Key as Key
from mpnb._notebook.state.units import Unit as Unit
from mpnb._os.handles import BlockName, Handle
from mpnb._pickling import definitions, diagnose
from mpnb._pickling.definitions import EMPTY, MAIN
from mpnb.errors import SerializationError

made_everywhere: set[str] = set()  # Globals that each process makes for itself.


@dataclasses.dataclass(eq=False)
class Capture:
    """All that a receiver needs, and the checks that say whether it is still true."""

    payload: bytes
    handles: list[Handle]
    units: dict[Key, Unit]
    definitions: dict[int, Any]
    checks: list[Check]
    names: frozenset[str]  # The notebook's globals that were looked for.
    assigners: list[types.FunctionType]  # The functions that assign any of them.
    pinned: list[Unit]  # The payload names their memory.

    @property
    def root(self) -> Unit:
        return self.units[ROOT]

    def plain_blocks(self) -> list[BlockName]:
        """The large pickles in it that name none of the notebook's definitions."""
        bulks = [each for unit in self.pinned for each in unit.wire.bulks]
        return [source for source, tokens in bulks if isinstance(source, tuple) and not tokens]

    def is_current(self) -> bool:
        return all(map(operator.call, self.checks))


@dataclasses.dataclass
class _Walk:
    """Follows definitions to their attributes and globals, and those to more definitions."""

    options: Mapping[str, bool]
    remember: bool
    optional: Callable[[str], bool]
    notebook: dict[str, Any] | None  # None to leave the notebook's globals out.
    skip: Collection[int] = ()

    def __post_init__(self) -> None:
        if self.remember:  # It is for a pool, whose workers have their own copies.
            self.options = {**self.options, "own_cuda": True}
        self.units: dict[Key, Unit] = {}
        self.skeletons: dict[int, Unit] = {}
        self.definitions: dict[int, Any] = {}
        self.edges: dict[int, list[Key]] = {}
        self.seen: set[Key] = set()
        self.absent: set[Key] = set()
        self.assigned: set[Key] = set()
        self.assigners: list[types.FunctionType] = []
        self.checks: list[Check] = []
        self.sources: dict[str, list[str]] = {}
        self.imports: list[str] = []
        self.bundles: list[list[Key]] = []  # Units that are only right together.
        self.guesses: list[Key] = []  # Globals that may be needed.
        self.guessing = False  # Whether what is reached from now on may not be needed.
        self.todo: list[tuple[int, Any]] = []

    def add(self, key: Key, unit: Unit) -> None:
        self.units[key] = unit
        self.todo += unit.definitions.items()
        if unit.mutable and key != ROOT:
            self.checks.append(lambda: unit.matches(unit.value))

    def run(self, beside: Capture | None = None) -> Capture:
        """Take what is surely needed, and then what may be, as far as that can be pickled."""
        __tracebackhide__ = True
        try:
            self._follow()
            self.guessing = True
            for key in self.guesses[:]:
                self._global(key, "the code")
            self._follow()
        except SerializationError as error:
            raise error.with_traceback(None) from error.__cause__
        if beside:
            self._take_tied(beside)
        return self._finish()

    def _take_tied(self, beside: Capture) -> None:
        """An optimizer that only an item reaches must still work on the function's model."""
        tied: dict[Key, Unit] = {}
        todo = [unit for unit in self.units.values() if unit.mutable]
        for unit in todo:  # It grows.
            for key, other in beside.units.items():
                if other.mutable and key not in tied and not unit.parts.isdisjoint(other.parts):
                    tied[key] = other
                    todo.append(other)
        if all(unit.matches(unit.value) for unit in tied.values()):  # As they were at the call.
            self.units |= tied

    def _follow(self) -> None:
        while self.todo:
            token, obj = self.todo.pop()
            if token not in self.definitions and token not in self.skip:
                self.definitions[token] = obj
                self._definition(token, obj)

    def pack(self, value: Any, subject: str, **how: Any) -> Unit:
        __tracebackhide__ = True
        try:
            return Unit(value, self.options, **how)
        except BaseException as error:
            raise diagnose.unsendable(subject, value, error, diagnose.IN_AN_INITIALIZER)  # noqa: B904

    def _definition(self, token: int, obj: Any) -> None:
        title = f"`{getattr(obj, '__qualname__', obj)}`"
        skeleton = self.skeletons[token] = self.pack(definitions.skeleton(obj), title, fixed=True)
        self.todo += skeleton.definitions.items()
        edges = self.edges[token] = [Key(ATTRIBUTE, token, FIXED)]
        found = definitions.attributes(obj)
        fixed = {}
        for name, value in found.items():
            if attributes.is_fixed(obj, name, value):
                fixed[name] = value
                continue
            key = Key(ATTRIBUTE, token, name)
            subject = f"{title} has the attribute `{name}`"
            if isinstance(name, int):
                subject = f"{title} uses the outer variable {key.title}"
            try:
                self.add(key, self.pack(value, subject))
                edges.append(key)
            except SerializationError:
                if not self.guessing:
                    raise
        self.add(edges[0], self.pack((fixed, list(found)), f"{title} has attributes", fixed=True))
        self.checks += attributes.checks_for(obj)
        if isinstance(obj, types.FunctionType):
            self._function(obj, title, edges)
        # Pickle and tools such as `torch.save` look for a definition under its own name.
        name, *inner = getattr(obj, "__qualname__", "").split(".")
        outer = self.notebook and self.notebook.get(name)
        if outer is obj or (inner and isinstance(outer, type)):
            self._global(Key(GLOBAL, MAIN, name), title)

    def _function(self, function: types.FunctionType, title: str, edges: list[Key]) -> None:
        self.sources.update(filter(None, [definitions.source_of(function)]))
        names = definitions.names_in(function.__code__)
        used = [definitions.cell_value(cell) for cell in function.__closure__ or ()]
        space = definitions.space_of(function)
        if isinstance(space, str):  # A library's wrapper, such as a registry with its cache.
            self.bundles.append(edges[1:])
        elif (namespace := self._namespace(space)) is not None:
            self.assigned.update(Key(GLOBAL, space, name) for name in names.stored)
            self.assigners += [function] if names.stored and space == MAIN else []
            for name in (*names.read, *names.stored):
                edges.append(Key(GLOBAL, space, name))
                self._global(edges[-1], title, optional=name not in names.read)
                used.append(namespace.get(name))
            guesses = [*lookups.guesses(names, namespace)]
            if lookups.searches_namespace(names, used):
                guesses += lookups.every_global(namespace)
            if guesses or names.computes_query:  # A new global may be one more.
                size = len(namespace)
                self.checks.append(lambda: len(namespace) == size)
            self.guesses += [Key(GLOBAL, space, name) for name in guesses]
        for module in used:
            if isinstance(module, types.ModuleType):
                self.imports += lookups.submodules(module, names.every)

    def _namespace(self, space: int) -> dict[str, Any] | None:
        return self.notebook if space == MAIN else definitions.namespace(space)

    def _global(self, key: Key, user: str, optional: bool = False) -> None:
        name, namespace = str(key.name), self._namespace(key.owner)
        is_local = name == "get_ipython" or (key.owner == MAIN and name in made_everywhere)
        if namespace is None or key in self.seen or is_local:
            return
        value = definitions.global_value(namespace, name)
        self.checks.append(lambda: namespace.get(name, EMPTY) is value)
        self.absent.add(key)  # Unless it is found: an older value must not stand in for it.
        if value is EMPTY:
            self.seen.add(key)
            return
        home = units.homes.get(id(value))
        remember = self.remember and key.owner == MAIN
        unit = remembered.unit_of(name, value, home) if remember else None
        try:
            unit = unit or self.pack(value, f"{user} uses the global `{name}`", home=home)
        except SerializationError:
            if optional or self.guessing or self.optional(name):
                return
            raise
        if remember:
            remembered.remember(name, unit)
        self.seen.add(key)
        self.add(key, unit)

    def _finish(self) -> Capture:
        unique = os.urandom(8)
        versions: dict[Key, object] = {
            key: unit.version or unit.digest() if self.remember else unique
            for key, unit in self.units.items()
        }
        for token, obj in self.definitions.items():
            if isinstance(obj, definitions.CachedFunction):  # A cache must not outlive its inputs.
                versions[self.edges[token][0]] = [versions.get(k) for k in self._reach(token)]
        pinned = list(self.skeletons.values())
        groups = []
        for keys in sorted(self._groups(), key=self._lateness):
            unit = self.units[keys[0]]
            if len(keys) > 1:
                unit = Unit([self.units[key].value for key in keys], self.options)
            pinned.append(unit)
            groups.append(Group({key: versions[key] for key in keys}, unit.wire))
        skeletons = {
            token: Skeleton(unit.wire, list(filter(self._is_constant, self.edges[token][1:])))
            for token, unit in self.skeletons.items()
        }
        absent, imports = list(self.absent - self.units.keys()), list(dict.fromkeys(self.imports))
        assigned = frozenset(self.assigned)
        manifest = Manifest(skeletons, groups, absent, assigned, imports, self.sources)
        handles = {key: handle for unit in pinned for key, handle in unit.handles.items()}
        names = frozenset(str(key.name) for key in self.absent if key.owner == MAIN)
        payload = pickle.dumps(manifest, 5)
        return Capture(
            payload,
            [*handles.values()],
            self.units,
            self.definitions,
            self.checks,
            names,
            self.assigners,
            pinned,
        )

    def _is_constant(self, key: Key) -> bool:
        unit = self.units.get(key)
        return unit is not None and not (unit.mutable or unit.definitions)

    def _lateness(self, keys: list[Key]) -> int:
        """Unpickling an object may run its class's code, so what that reads must come first."""
        mutable = [self.units[key] for key in keys if self.units[key].mutable]
        tokens = [token for unit in mutable for token in unit.definitions]
        return 1 + len(self._reach(*tokens)) if mutable else 0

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
            for unit in filter(None, map(self.units.get, self.edges[token])):
                todo += unit.definitions
        return list(keys)

    def _groups(self) -> Iterable[list[Key]]:
        groups = {key: [key] for key in self.units}

        def join(key: Key, other: Key) -> None:
            if groups[other] is not groups[key]:
                merged = groups[other] + groups[key]
                groups.update(dict.fromkeys(merged, merged))

        for bundle in self.bundles:
            for key in bundle:
                join(key, bundle[0])
        mutable = [key for key, unit in self.units.items() if unit.mutable]
        for place, key in enumerate(mutable):
            for other in mutable[:place]:
                if not self.units[key].parts.isdisjoint(self.units[other].parts):
                    join(key, other)
        return {id(group): group for group in groups.values()}.values()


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
    with remembered.lock:
        walk = _Walk(options, remember, optional.__contains__, definitions.main_namespace())
        walk.guesses += [Key(GLOBAL, MAIN, name) for name in sorted(also)]
        walk.add(ROOT, walk.pack(root, subject))
        captured = walk.run()
        if not remember:
            remembered.keep_for_a_while(captured.pinned)
        return captured


def capture_definitions(
    needed: Mapping[int, Any],
    *,
    beside: Capture | None = None,
    skip: Collection[int] = (),
    notebook: dict[str, Any] | None = None,
    follow_globals: bool = True,
    optional: Callable[[str], bool] = lambda name: False,
    remember: bool = False,
    **options: bool,
) -> Capture:
    """Capture the definitions that a packed object names, apart from those that `beside` has.

    Globals are taken from `notebook`, if that is an earlier copy of the namespace.
    """
    with remembered.lock:
        notebook = (notebook or definitions.main_namespace()) if follow_globals else None
        walk = _Walk(options, remember, optional, notebook, beside.definitions if beside else skip)
        walk.seen.update(Key(GLOBAL, MAIN, name) for name in (beside.names if beside else ()))
        walk.todo += needed.items()
        return walk.run(beside)
