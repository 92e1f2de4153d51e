"""A call in a worker: it starts from the notebook, whatever earlier calls have done.

What was loaded is kept, with a baseline, and serves the next call if it still matches that. Only
two things last: what set-up code makes or changes, and a name that a task assigns with `global`.
"""

import pickle
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from mpnb._notebook import notices
from mpnb._notebook.detection import generators
from mpnb._notebook.detection.changes import Baseline
from mpnb._notebook.detection.immutables import is_immutable
from mpnb._notebook.detection.surface import Surface
from mpnb._notebook.detection.training import Weights
from mpnb._notebook.reuse import Reused
from mpnb._notebook.state import attributes, restore, ties
from mpnb._notebook.state.manifest import ATTRIBUTE, FIXED, GLOBAL, ROOT, Key
from mpnb._notebook.state.restore import Held, Restored, held
from mpnb._notebook.surroundings import module_sync, twins
from mpnb._pickling import definitions
from mpnb._pickling.definitions import EMPTY, MAIN

_MAX_EXTRAS = 256
_MAX_DEAR_EXTRAS = 4  # Those with tensors or generators, which take work at every batch or item.
_SPOILED = object()  # The version of what stays bound only until a call brings it again.


class CallPayload(NamedTuple):
    capture: bytes
    holds_data: str | None  # The function's title, if it is a partial or an object with state.
    generations: dict[str, int]  # How often the functions that assign a name were defined again.


_latest_keys: set[Key] = set()  # Of the call before this one.


def forget_globals(stale: Iterable[tuple[str, int]]) -> None:
    """Free what an idle worker holds: these globals, and the data of closures and classes."""
    for name, version in stale:
        key = Key(GLOBAL, MAIN, name)
        loaded = held[key].version if key in held else None
        if loaded is _SPOILED or (isinstance(loaded, int) and loaded <= version):
            restore.forget(key)
    _drop_data(kept=set())


def _drop_data(kept: set[Key]) -> None:
    kept = kept.union(*(each.groups for each in restore.standing))
    for key, entry in list(held.items()):
        if not (key.owner == MAIN or key.name == FIXED or key in kept or entry.lasts):
            del held[key]


def _hide_globals(shown: Collection[Key]) -> None:
    """A name that this call did not bring must not have an earlier call's value."""
    notebook = definitions.main_namespace()
    for key, entry in held.items():
        name = str(key.name)
        is_idle = key.owner == MAIN and not (key in shown or entry.lasts or name.startswith("__"))
        if is_idle and name in notebook and notebook[name] is entry.value:
            del notebook[name]


class LoadedCall:
    def __init__(self, payload: bytes, *, setup: bool, reseeds: bool = False) -> None:
        """Without `reseeds`, the random generators in globals are exact copies."""
        global _latest_keys
        call: CallPayload = pickle.loads(payload)
        self.is_setup, self._reseeds = setup, reseeds
        self._generations = call.generations
        self._sources: dict[Key, Restored] = {}  # Each unit of this call, and what brought it.
        self._extras: dict[int, Restored] = {}
        self._dear_extras: list[int] = []
        self._latest_extra: int | None = None
        self._assigned: set[Key] = set()
        self._bindings: dict[int, tuple[Any, dict[str | int, Any]]] = {}
        self._trained: list[Key] = []  # These are put back before every item,
        self._tied_names: set[Key] = set()  # and so are the names that tasks bound to their parts.
        self._seeded: list[Key] = []  # The units that hold generators.
        self._drawn_from: list[tuple[Held, list[Any], list[bytes]]] = []
        self._checked = False
        for key, entry in list(held.items()):
            if entry.rebound not in (None, self._generations.get(str(key.name), 0)):
                restore.forget(key)
        for each in list(restore.standing):
            each.apply()
            self._watch(each)
        self._code = code = Restored(call.capture, for_call=True)
        self._root_source = code  # Or an extra that is tied to the function's data.
        self._watch(code)
        _hide_globals(self._sources)
        _drop_data(kept=_latest_keys.union(self._sources))
        _latest_keys = set(self._sources)
        self.function: Callable[..., Any] = code.root
        self._root_is_new = True
        self._root = Reused(self._load_root, call.holds_data) if call.holds_data else None

    def use_extra(self, number: int, payload: bytes) -> None:
        """Load what only some items need, unless that is here and still tied to the rest."""
        if number == self._latest_extra:
            return
        extra = self._extras.get(number)
        if not extra or extra.is_parted() or (ROOT in extra.groups and extra != self._root_source):
            self._load_extra(number, payload)
        self._latest_extra = number

    def _load_extra(self, number: int, payload: bytes) -> None:
        # Releasing comes first, since it assigns variables that the new closures may share.
        if len(self._dear_extras) > _MAX_DEAR_EXTRAS:
            self._release(self._dear_extras.pop(0))
        if len(self._extras) > _MAX_EXTRAS:  # An endless stream may bring a closure an item.
            self._release(next(iter(self._extras)))
        self._settle_attributes(self._bindings.keys() & pickle.loads(payload).skeletons)
        extra = Restored(payload, for_call=True)
        self._extras.pop(number, None)
        self._extras[number] = extra
        self._watch(extra)
        if self._root and ROOT in extra.groups:
            self._root_source, self._root_is_new = extra, True
            self._root.discard()
        if any(held[key].weights or key in self._seeded for key in self._keys_of(extra)):
            self._dear_extras.append(number)

    def _keys_of(self, extra: Restored) -> set[Key]:
        """The data of the closures and classes that only items need."""
        keys = (extra.groups.keys() & held.keys()) - self._code.groups.keys()
        return {key for key in keys if key.owner != MAIN and self._sources.get(key) is extra}

    def _release(self, number: int) -> None:
        extra = self._extras.pop(number, None)
        if extra is None:
            return
        keys = self._keys_of(extra)
        self._settle_attributes(self._bindings.keys() & {key.owner for key in keys})
        for key in keys:
            del self._sources[key]
            if not held[key].lasts:
                del held[key]
        self._seeded = [key for key in self._seeded if key not in keys]
        for key in keys.intersection(self._trained):  # What it was tied to must still be put back.
            self._trained.remove(key)
            tied = extra.groups[key].versions.keys() & self._sources.keys()
            self._trained += [] if tied.intersection(self._trained) else [*tied][:1]

    def _watch(self, restored: Restored) -> None:
        self._assigned |= restored.manifest.assigned
        for token, obj in restored.definitions.items():
            self._bindings[token] = obj, attributes.bindings(obj)
        for key in restored.groups.keys() & held.keys():
            self._sources[key] = restored
            entry = held[key]
            if entry.baseline is None and not is_immutable(entry.value):
                entry.baseline = Baseline(entry.value)
                entry.weights = Weights.of(entry.baseline)
                entry.surface = Surface(entry.value, entry.baseline)
            found = entry.baseline.generators if entry.baseline else []
            if found and not self._reseeds:
                self._drawn_from.append((entry, found, generators.states(found)))
            elif found:
                self._seeded = sorted({*self._seeded, key}, key=lambda each: each.title)
                generators.reseed(found, None, key.title)

    @property
    def needs_each_item(self) -> bool:
        in_modules = generators.in_modules or twins.trained
        return bool(self._root or self._trained or self._seeded or in_modules)

    def before_item(self, seed: int | None) -> Callable[..., Any]:
        if twins.trained:
            module_sync.put_back_trained()
        for key in self._tied_names:
            self._unassign(key)
        for key in self._trained:
            if ROOT not in self._sources[key].groups[key].versions:
                self._reload(key)
            elif self._root:
                self._root.discard()
        function: Callable[..., Any] = self._root.take() if self._root else self.function
        for key in self._seeded if seed is not None else ():
            if baseline := held[key].baseline:
                generators.reseed(baseline.generators, seed, key.title)
        for name, found in generators.in_modules.items() if seed is not None else ():
            generators.reseed(found, seed, name)
        return function

    def _load_root(self) -> Any:
        if not self._root_is_new:
            self._reload(ROOT)
        self._root_is_new = False
        return self._root_source.root

    def _reload(self, key: Key) -> None:
        for each in self._sources.get(key, self._root_source).reload(key):
            if each in self._seeded:
                baseline = held[each].baseline = Baseline(held[each].value)
                generators.reseed(baseline.generators, None, each.title)

    def check(self) -> list[str]:
        """Look for changes that would make one item depend on another."""
        if self.is_setup:
            return []
        is_late, self._checked = self._checked, True
        said = [self._root.check()] if self._root else []
        notice = notices.changed_late if is_late else notices.lost_training
        said += map(notice, twins.find_trained())
        self._note_assignments()
        trained = [
            key for key, entry in self._entries() if entry.weights and entry.weights.have_changed()
        ]
        for key in sorted(trained, key=lambda key: not callable(held[key].value)):  # Models first.
            self._tied_names |= ties.names_bound_to(held[key])
            if not any(each in self._sources[key].groups[key].versions for each in self._trained):
                is_told = any(each.title == key.title for each in self._trained)
                said += [] if is_told else [notice(key.title)]
                self._trained.append(key)
            held[key].weights = None
        return [each for each in said if each]

    def end(self) -> list[str]:
        """Keep what is to last, and drop what the next call must load again."""
        self._note_assignments()
        self._settle_attributes(list(self._bindings))
        for key in self._tied_names:
            self._unassign(key)
        changed = {key: entry for key, entry in self._entries() if _is_changed(entry)}
        said = [] if self.is_setup else self._report(changed)
        if self.is_setup:
            self._make_own(changed)
        changed.update((key, held[key]) for key in self._trained if key in held)
        for entry in changed.values():
            for key in () if self.is_setup else ties.names_bound_to(entry):
                self._unassign(key)
        # What was loaded with a changed unit may have been changed through it.
        loads = {id(entry.bulks) for entry in changed.values()}
        for key, entry in list(held.items()):
            is_checked = self.is_setup and key in self._sources
            if id(entry.bulks) in loads and not (entry.lasts or is_checked):
                held[key] = Held(_SPOILED, entry.value)
        self._sources, self._trained, self._assigned = {}, [], set()
        return said

    def _entries(self) -> list[tuple[Key, Held]]:
        """This call's units that must go on matching the notebook."""
        return [(key, held[key]) for key in self._sources if key in held and not held[key].lasts]

    def _report(self, changed: dict[Key, Held]) -> list[str]:
        told = {each for key in self._trained for each in self._sources[key].groups[key].versions}
        titles = [
            key.title
            for key, entry in changed.items()
            if key not in told and entry.baseline and entry.baseline.is_known
            if _is_named(key) and entry.surface and entry.surface.shows_the_change()
        ]
        return list(map(notices.lost_change, titles + twins.find_changed()))

    def _make_own(self, changed: dict[Key, Held]) -> None:
        """What an own object refers to is own too: its optimizer must keep the model's weights."""
        for entry in changed.values():
            entry.own = True
        for entry, found, states in self._drawn_from:
            entry.own |= generators.states(found) != states
        reached = ties.reached([ties.bound_value(key) for key, entry in held.items() if entry.own])
        for _, entry in self._entries():
            entry.own = not reached.isdisjoint(ties.data_in(entry))

    def _note_assignments(self) -> None:
        watched = (key for key in self._sources if key.kind == GLOBAL and self.is_setup)
        for key in {*self._assigned, *watched}:
            entry = held.get(key) or Held()
            if ties.bound_value(key) is not entry.value and not entry.own:
                held[key] = entry
                entry.own = self.is_setup
                entry.rebound = None if self.is_setup else self._generations.get(str(key.name), 0)

    def _unassign(self, key: Key) -> None:
        entry, namespace = held.get(key) or Held(), definitions.namespace(key.owner)
        entry.rebound = None
        namespace[str(key.name)] = entry.value
        if entry.value is EMPTY:
            del namespace[str(key.name)]

    def _settle_attributes(self, tokens: Iterable[int]) -> None:
        """Undo what tasks have assigned to classes, functions and closure variables."""
        for token in tokens:
            obj, before = self._bindings.pop(token)
            now, own = attributes.bindings(obj), restore.own_attributes.setdefault(token, set())
            for name in (before.keys() | now.keys()) - own:
                entry = held.get(Key(ATTRIBUTE, token, name))
                wanted = entry.value if entry else before.get(name, EMPTY)
                if now.get(name, EMPTY) is wanted or (entry and entry.own):
                    continue
                if self.is_setup and entry:
                    entry.own = True
                elif self.is_setup:
                    own.add(name)
                elif name in before:
                    definitions.assign(obj, name, wanted)
                else:
                    definitions.remove(obj, str(name))


def _is_changed(entry: Held) -> bool:
    return not (entry.baseline.matches() if entry.baseline else is_immutable(entry.value))


def _is_named(key: Key) -> bool:
    """Whether the user's code names it, as opposed to a library's wrapper."""
    owner = definitions.known(key.owner)
    return not (isinstance(key.name, int) and isinstance(definitions.space_of(owner), str))
