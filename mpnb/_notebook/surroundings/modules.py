"""A module as the notebook has it. `module_sync` is the child's side of this.

Of one of the user's modules every value follows. Of a library, only what the notebook assigns.
"""

import functools
import itertools
import marshal
import os
import pickle
import sys
import types
from typing import Any, NamedTuple

from mpnb._notebook import origins
from mpnb._notebook.detection.immutables import is_immutable
from mpnb._notebook.state import remembered
from mpnb._notebook.state.units import Home
from mpnb._notebook.surroundings import everywhere, places, values
from mpnb._notebook.surroundings.imports import Origin
from mpnb._notebook.surroundings.places import Item, Path
from mpnb._notebook.surroundings.statements import Targets
from mpnb._notebook.surroundings.values import Value
from mpnb._pickling import definitions
from mpnb._pickling.definitions import EMPTY
from mpnb._pickling.encoder import ATOMS

_MAX_DEPTH = 6
_generations = itertools.count(1)


class Stranded(NamedTuple):
    """A value that can't be sent. A child keeps its own, unless the notebook's has changed."""

    problem: str
    kind: str
    identity: int


Entry = bytes | int | Stranded | None  # A pickled atom, the serial of a `Value`, or deleted.


class Overlay(NamedTuple):
    """What a child needs to make its own import of a module equal to the notebook's."""

    codes: dict[Path, bytes]  # Functions that are not as the module's program has them.
    entries: dict[Path, Entry]
    changed: set[Path]  # Known to differ from what the import made.
    assigned: set[Path]  # By the notebook's own text.


class PackedModule(NamedTuple):
    origin: Origin | None  # None for a library.
    generation: int  # It changes when the notebook reloads the module, or `%autoreload` patches it.
    overlay: bytes


class Watched:
    """One module in the notebook, at one moment."""

    def __init__(
        self, name: str, module: types.ModuleType, targets: Targets, earlier: "Watched | None"
    ) -> None:
        self.name, self.module, self.targets = name, module, targets
        self.assigned = {path for path, is_assigned in targets.items() if is_assigned}
        self.is_users = origins.is_users(module) and module.__name__ == name
        self.spec = vars(module).get("__spec__")
        self.functions = places.functions(module) if self.is_users else {}
        self.codes = [function.__code__ for function in self.functions.values()]
        self.is_outdated = False
        self.values: list[Value] = []
        self.found: dict[Path, Any] = {}
        self.entries: dict[Path, Entry] = {}
        if earlier and earlier.module is module and not earlier.was_reloaded():
            self.generation: int = earlier.generation
            self._patched: bool = earlier._patched
            self._program: origins.Program | None = earlier._program
        else:
            self.generation = next(_generations) if self.is_users else 0
            self._patched = earlier is not None and earlier.spec is self.spec
            self._program = origins.program_of(module, self.codes) if self.is_users else None
            if earlier:
                remembered.release_mentions(name)
            earlier = None
        self._before = earlier.found if earlier else None
        self._changed: set[Path] = {*self.assigned, *(earlier._changed if earlier else ())}
        owners = dict(places.owners(module, name)) if self.is_users else {}
        self._collections = [vars(owner).values() for owner in owners.values()]
        self._opened = set(owners)  # The places whose parts have entries of their own.
        if self._program:
            self._watch_members(self._program)
        # What none of the above covers, such as an attribute of a function.
        self.probed: list[Path] = []
        for path in targets:
            if not self._is_covered(path):
                self.probed.append(path)
                self._watch(path, places.read(module, path))
        gone = (
            (earlier.found.keys() | earlier.entries.keys()) - self.found.keys() if earlier else ()
        )
        self.entries |= {
            path: None for path in gone if path[:-1] in self._opened and not places.is_special(path)
        }
        self._before = None
        self.contents = places.Contents(self._collections)

    def _watch_members(self, program: origins.Program) -> None:
        is_edited = self._patched or not program.codes.issuperset(self.codes)
        borrowed = functools.cache(lambda: origins.borrowed_by(program))
        for path, value in places.members(self.module).items():
            self._note(path, value)
            if not self._comes_with_import(path, value) and (
                path in self._changed or is_immutable(value) or id(value) not in borrowed()
            ):
                self._watch(path, value)
            # A dataclass's `__init__` is in no file.
            function = self.functions.get(path, value if path[-1] == "__init__" else None)
            for name in ("__defaults__", "__kwdefaults__") if is_edited else ():
                if defaults := getattr(function, name, None):
                    self._watch((*path, name), defaults)

    def _note(self, path: Path, value: Any) -> None:
        self.found[path] = value
        is_new = self._before is not None and self._before.get(path, EMPTY) is not value
        if is_new and not places.is_special(path):
            self._changed.add(path)

    def _comes_with_import(self, path: Path, value: Any) -> bool:
        if value is sys.modules.get(f"{self.name}.{path[0]}", EMPTY):  # Imported if it is needed.
            return True
        if path in self._changed or _is_from_a_cell(value):
            return False
        if places.is_special(path) or "__file__" not in vars(self.module):
            return places.is_special(path)
        if function := self.functions.get(path):
            return function.__qualname__ == ".".join(map(str, path))
        is_descriptor = len(path) > 1 and hasattr(type(value), "__get__")
        return is_descriptor or (
            self._names_itself(path, value) and not definitions.is_definition(value)
        )

    def _is_covered(self, path: Path) -> bool:
        starts = (path[:count] for count in range(1, len(path)))
        return path in self.entries or any(
            isinstance(self.entries.get(each), int) for each in starts
        )

    def _watch(self, path: Path, value: Any) -> None:
        self._note(path, value)
        if everywhere.made_in_modules.get((self.name, path), self) is value:
            return
        if value is EMPTY or (atom := values.pack_atom(value)):
            self.entries[path] = None if value is EMPTY else atom
            return
        is_impostor = self._names_itself(path, value) and (
            self.is_users or hasattr(value, "__wrapped__")
        )
        if is_impostor or _is_from_a_cell(value):
            definitions.token_of(value)  # By its name, a child would find the original.
        try:
            self.values.append(Value.of(value))
            self.entries[path] = self.values[-1].serial
        except values.Unsendable as problem:
            self.entries[path] = Stranded(str(problem), type(value).__qualname__, id(value))
            if len(path) < _MAX_DEPTH and not any(
                value is self.found.get(path[:n]) for n in range(len(path))
            ):
                self._watch_parts(path, value)

    def _names_itself(self, path: Path, value: Any) -> bool:
        """Whether it is a function or class that pickle would look for in this very place."""
        if not issubclass(type(value), definitions.KINDS):
            return False
        *outer, name = getattr(value, "__qualname__", "").split(".")
        owner = places.read(sys.modules.get(getattr(value, "__module__", "")), tuple(outer))
        return name == path[-1] and owner is places.read(self.module, path[:-1])

    def _watch_parts(self, path: Path, value: Any) -> None:
        """One lock must not keep the rest of a configuration from following."""
        if isinstance(value, dict | list):
            items = list(value.items() if isinstance(value, dict) else enumerate(value))
            parts = {Item(key): part for key, part in items if type(key) in ATOMS}
            self._collections += places.views(value)
        elif values.is_record(value):
            parts = vars(value).copy()
            self._collections += places.views(vars(value))
        else:
            return
        self._opened.add(path)
        for step, part in parts.items():
            self._watch((*path, step), part)

    def homes(self) -> dict[int, Home]:
        """After `from config import options`, both names must still mean one object in a child.

        But not a model, which must stay tied to the notebook's optimizer.
        """
        tied = {id(value.obj) for value in self.values if value.has_tensors}
        starts = {path[:1] for path in self.entries}
        found = {path: places.read(self.module, path) for path in starts}
        return {
            id(obj): Home(self.name, str(path[0]))
            for path, obj in found.items()
            if id(obj) not in tied and not is_immutable(obj)
        }

    def was_reloaded(self) -> bool:
        codes = [function.__code__ for function in self.functions.values()]
        is_same = all(now is then for now, then in zip(codes, self.codes, strict=True))
        return vars(self.module).get("__spec__") is not self.spec or not is_same

    def has_same_probes(self) -> bool:
        return all(
            places.is_same(places.read(self.module, path), self.found[path]) for path in self.probed
        )

    def refresh(self) -> bool:
        """Bring its values up to date. False if the module must be looked at anew."""
        is_same = self.contents.is_same() and self.has_same_probes()
        if self.is_outdated or not is_same or self.was_reloaded():
            return False
        try:
            for value in self.values:
                value.refresh()
        except values.Unsendable:
            return False
        return True

    @functools.cached_property
    def packed(self) -> PackedModule:
        origin, codes = None, {}
        if self._program:
            file = vars(self.module).get("__file__") or f"<{self.name}>"
            origin = Origin(os.path.abspath(file), self._program.marshalled)
            pairs = zip(self.functions, self.codes, strict=True)
            codes = {
                path: marshal.dumps(code) for path, code in pairs if code not in self._program.codes
            }
        overlay = Overlay(codes, self.entries, self._changed, self.assigned)
        return PackedModule(origin, self.generation, pickle.dumps(overlay, 5))


def _is_from_a_cell(value: Any) -> bool:
    return type(value) is types.FunctionType and value.__globals__ is definitions.main_namespace()
