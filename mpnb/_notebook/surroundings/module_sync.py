"""A child imports a module itself, and then lays the notebook's values over it."""

import contextlib
import importlib
import marshal
import pickle
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from mpnb._notebook import origins
from mpnb._notebook.detection.immutables import is_immutable
from mpnb._notebook.missing import Missing
from mpnb._notebook.surroundings import imports, places, twins, values
from mpnb._notebook.surroundings.modules import Overlay, PackedModule, Stranded
from mpnb._notebook.surroundings.places import Path
from mpnb._notebook.surroundings.values import Author
from mpnb._pickling import definitions, diagnose
from mpnb._pickling.definitions import EMPTY


class _Copy:
    """One module in this child."""

    def __init__(self, name: str) -> None:
        self.name, self.module = name, sys.modules[name]
        self.packed = _packed[name]
        self.overlay: Overlay = pickle.loads(self.packed.overlay)
        self.is_due = True
        self._laid: dict[Path, object] = {}  # The entry that each place was last given.
        self._own: set[Path] = set()  # Assigned by set-up code.
        self._rebound: dict[Path, Any] = {}  # Assigned by a task with `global`: the values before.
        self._displaced: dict[Path, Any] = {}  # The import's own functions and classes.
        self._note()

    def _places(self) -> dict[Path, Any]:
        found = places.members(self.module) if self.packed.origin else {}
        return found | {path: places.read(self.module, path) for path in self._probed}

    def _note(self) -> None:
        owners = dict(places.owners(self.module, self.name)) if self.packed.origin else {}
        self._probed = [path for path in self.overlay.entries if path[:-1] not in owners]
        self._seen = self._places()
        self.contents = places.Contents(vars(owner).values() for owner in owners.values())
        self.serials = {each for each in self.overlay.entries.values() if isinstance(each, int)}

    @property
    def has_probes(self) -> bool:
        return bool(self._probed)

    def has_same_probes(self) -> bool:
        return all(
            places.is_same(places.read(self.module, path), self._seen[path])
            for path in self._probed
        )

    def review(self, author: Author, spoiled: set[int]) -> bool:
        """Undo or keep what has been assigned here. Returns whether anything is to be undone."""
        is_undone = not spoiled.isdisjoint(self.serials)
        if not is_undone and self.contents.is_same() and self.has_same_probes():
            return False
        now, lasting = self._places(), self._assigned_with_global()
        for path in (now.keys() | self._seen.keys()) - self._own:
            new, old = now.get(path, EMPTY), self._seen.get(path, EMPTY)
            is_submodule = old is EMPTY and isinstance(new, types.ModuleType)
            is_same = places.is_same(new, old) if path in self._probed else new is old
            if is_same or is_submodule or (old is EMPTY and places.is_special(path)):
                continue
            if author is Author.SETUP:
                self._own.add(path)
            elif author is Author.TASK and len(path) == 1 and path[0] in lasting:
                self._rebound.setdefault(path, old)
            elif author is Author.TASK:
                is_undone = True
                places.write(self.module, path, old)
        if is_undone:  # A flag such as `loaded` must not outlast the table that it speaks of.
            while self._rebound:
                places.write(self.module, *self._rebound.popitem())
        self.is_due = True
        return is_undone

    def _assigned_with_global(self) -> set[str]:
        functions = places.functions(self.module).values() if self.packed.origin else ()
        return {name for each in functions for name in definitions.names_in(each.__code__).stored}

    def renew(self) -> None:
        if self.packed != _packed[self.name]:
            self.packed, self.is_due = _packed[self.name], True
            self.overlay = pickle.loads(self.packed.overlay)

    def lay_over(self) -> None:
        functions = places.functions(self.module) if self.overlay.codes else {}
        for path in self.overlay.codes.keys() & functions.keys():
            _set_code(functions[path], marshal.loads(self.overlay.codes[path]))
        skipped: set[Path] = set()
        for path, entry in self.overlay.entries.items():
            stamp = entry, twins.version(entry) if isinstance(entry, int) else None
            is_new = self._laid.get(path) != stamp
            if is_new:
                self._own.discard(path)
                self._rebound.pop(path, None)
                if path in self._displaced:  # The new value may be the original, sent by name.
                    places.write(self.module, path, self._displaced.pop(path))
            if path[:-1] in skipped or path in self._own or path in self._rebound:
                skipped.add(path)
                continue
            here = places.read(self.module, path)
            if isinstance(entry, Stranded):
                wanted = self._stand_in(path, entry.problem, here) if is_new else here
                if type(wanted).__qualname__ != entry.kind:
                    skipped.add(path)
            elif isinstance(entry, int):
                wanted = self._object(path, entry, here)
            else:
                wanted = EMPTY if entry is None else pickle.loads(entry)
            if self._differs(wanted, here):
                if is_new and callable(here) and not self.packed.origin:
                    self._displaced[path] = here
                    values.note_displaced(self.name, path[-1], here)
                places.write(self.module, path, wanted)
            self._laid[path] = stamp
        self._note()
        self.is_due = False

    def _differs(self, wanted: Any, here: Any) -> bool:
        if self.packed.origin or not is_immutable(wanted):
            return wanted is not here
        return not places.is_same(wanted, here)  # A library's property may be read-only.

    def _object(self, path: Path, serial: int, here: Any) -> Any:
        try:
            return twins.get(serial, places.title(self.name, path))
        except Exception as error:
            problem = f"could not be unpickled ({diagnose.summarize(error)})"
            is_inside = any(each[: len(path)] == path for each in self.overlay.assigned)
            return self._stand_in(path, problem, here, is_inside or twins.version(serial) > 0)

    def _stand_in(self, path: Path, problem: str, here: Any, changed: bool = False) -> Any:
        """This child's own value, unless it is known to be wrong."""
        may_be_lazy = (here is None or here is EMPTY) and path not in self.overlay.assigned
        if may_be_lazy or not (changed or path in self.overlay.changed):
            return here
        return Missing(f"the notebook has changed {places.title(self.name, path)}, which {problem}")


_packed: dict[str, PackedModule] = {}
_copies: dict[str, _Copy] = {}
_is_laying = False
_contents: places.Contents | None = None  # Of all the modules, since the last call began.
_probed: list[_Copy] = []


def expect(modules: dict[str, PackedModule]) -> None:
    """Take the notebook's modules, for the imports from now on."""
    global _packed
    for name in _packed.keys() - modules.keys():
        _copies.pop(name, None)
        if _packed[name].origin:
            imports.forget(name)
    _packed = modules
    for name, module in modules.items():
        if module.origin:
            imports.after_import(name, _after_import, module.origin)


@contextlib.contextmanager
def laying() -> Iterator[None]:
    """Import within this. The values are laid over at its end."""
    global _is_laying
    if _is_laying:
        yield
        return
    _is_laying = True
    try:
        yield
        # In the order of the notebook's reloads, so that `from a import f` finds the new `f`.
        for name in sorted(_packed, key=lambda name: _packed[name].generation):
            if name in sys.modules and _is_outdated(name):
                _reload(sys.modules[name])
        while _lay_over_loaded():  # Loading a value may import another module.
            pass
        twins.seed_generators()
    finally:
        _is_laying = False


def _is_outdated(name: str) -> bool:
    if name in _copies:
        return _copies[name].packed.generation != _packed[name].generation
    return imports.predates_its_file(name)


def _lay_over_loaded() -> bool:
    global _contents
    for name in _packed.keys() & sys.modules.keys():
        if name not in _copies or _copies[name].module is not sys.modules[name]:
            _copies[name] = _Copy(name)
            if _packed[name].origin and _has_grown(_copies[name]):
                _import_users_of(name)
                return True
        _copies[name].renew()
    stale = twins.stale()
    due = [copy for copy in _copies.values() if copy.is_due or not stale.isdisjoint(copy.serials)]
    for copy in due:
        _contents = None
        twins.offer(copy.module, copy.overlay)
    for copy in sorted(due, key=lambda copy: copy.packed.generation):
        copy.lay_over()
    twins.withdraw_offers()
    return not _copies.keys() >= _packed.keys() & sys.modules.keys()


def _has_grown(copy: _Copy) -> bool:
    sizes = {
        path: twins.size(each)
        for path, each in copy.overlay.entries.items()
        if isinstance(each, int)
    }
    found = {path: places.read(copy.module, path) for path, size in sizes.items() if size}
    return any(
        isinstance(here, list | dict | set) and len(here) < sizes[path]
        for path, here in found.items()
    )


def _import_users_of(name: str) -> None:
    """Modules add to a registry as they are imported, and must not find their entries in it."""
    mention = name.rpartition(".")[2].encode()
    origins = {other: each.origin for other, each in _packed.items() if each.origin}
    imports.import_quietly(other for other in origins if mention in (origins[other].program or b""))


def _after_import(module: types.ModuleType) -> None:
    name = module.__name__
    _copies.pop(name, None)
    if name in _packed and (imports.depth() or _is_laying):
        # The rest must wait for the imports under way, but those may read these.
        for path, entry in pickle.loads(_packed[name].overlay).entries.items():
            if isinstance(entry, bytes) and len(path) == 1:
                places.write(module, path, pickle.loads(entry))
    if not imports.depth():
        with laying():
            pass


def _reload(module: types.ModuleType) -> None:
    """What still holds the old functions, such as another module, gets the new code too."""
    old = places.functions(module)
    _copies.pop(module.__name__, None)
    try:
        importlib.reload(module)
    except (Exception, SystemExit):  # The code that needs it will meet the error.
        sys.modules.pop(module.__name__, None)
        return
    new = places.functions(module)
    for path in old.keys() & new.keys():
        _set_code(old[path], new[path].__code__)
        old[path].__defaults__ = new[path].__defaults__
        old[path].__kwdefaults__ = new[path].__kwdefaults__


def _set_code(function: types.FunctionType, code: types.CodeType) -> None:
    with contextlib.suppress(ValueError):  # Its closure has changed as well.
        function.__code__ = code


def review(author: Author, imported: Iterable[str]) -> bool:
    """Undo or keep what has been changed here. Returns whether `laying` is needed."""
    global _contents
    spoiled = twins.review(author)
    if (
        not spoiled
        and _contents
        and _contents.is_same()
        and all(map(_Copy.has_same_probes, _probed))
    ):
        return False
    _contents = None
    if [copy for copy in _copies.values() if copy.review(author, spoiled)]:
        # What these added to the notebook's modules has gone, so they must run again.
        for name in set(imported) - _packed.keys():
            if origins.is_users(sys.modules.get(name)):
                del sys.modules[name]
    return True


def put_back_trained() -> None:
    """Between two items: so that a sweep over a module's model starts each from the notebook's."""
    twins.spoil(twins.trained)
    with laying():
        for copy in _copies.values():
            if not twins.trained.isdisjoint(copy.serials):
                copy.review(Author.TASK, twins.trained)


def note() -> None:
    """From here on, a change is not mpnb's."""
    global _contents
    if _contents is None:
        _contents = places.Contents(
            each for copy in _copies.values() for each in copy.contents.collections
        )
        _probed[:] = [copy for copy in _copies.values() if copy.has_probes]
    twins.note()
