"""The receiver's side of `capture`: loads what is new to it, and leaves the rest alone."""

import contextlib
import importlib
import os
import pickle
import threading
import weakref
from dataclasses import dataclass, field
from typing import Any

from mpnb._notebook.detection.bulk import Bulk
from mpnb._notebook.detection.changes import Baseline
from mpnb._notebook.detection.surface import Surface
from mpnb._notebook.detection.training import Weights
from mpnb._notebook.state import units
from mpnb._notebook.state.manifest import ATTRIBUTE, FIXED, GLOBAL, ROOT, Group, Key, Manifest
from mpnb._pickling import definitions, diagnose
from mpnb._pickling.definitions import EMPTY, MAIN


@dataclass(eq=False)
class Held:
    """A unit that this process has loaded."""

    version: object = None
    value: Any = EMPTY
    bulks: list[Bulk] = field(default_factory=list)  # One list for all that were loaded together.
    baseline: Baseline | None = None
    weights: Weights | None = None
    surface: Surface | None = None
    own: bool = False  # Set-up code has made or changed it.
    rebound: int | None = None  # A task has assigned its name, when that had this generation.

    @property
    def lasts(self) -> bool:
        return self.own or self.rebound is not None


held: dict[Key, Held] = {}
own_attributes: dict[int, set[str | int]] = {}  # By token: those that set-up code has assigned.
standing: "weakref.WeakSet[Restored]" = weakref.WeakSet()  # Their globals outlast a call.
_attribute_names: dict[int, list[str | int]] = {}
_gone: list[int] = []  # Tokens. A finalizer may run at any moment, so it only notes them.
_lock = threading.RLock()


def forget(key: Key) -> None:
    """Drop a unit, so that the next call which needs it loads it again."""
    entry = held.pop(key, None)
    if entry and key.kind == GLOBAL and (key.owner == MAIN or definitions.known(key.owner)):
        namespace = definitions.namespace(key.owner)
        if entry.lasts or namespace.get(str(key.name)) is entry.value:
            namespace.pop(str(key.name), None)


class Restored:
    """A capture, applied to this process. It keeps the capture's definitions alive.

    With `only_missing`, as for a message between equals, nothing that is here already is touched.
    `for_call` says that a `LoadedCall` will watch what is loaded.
    """

    def __init__(
        self,
        payload: bytes,
        *,
        only_missing: bool = False,
        set_globals: bool = True,
        for_call: bool = False,
    ) -> None:
        self.manifest: Manifest = pickle.loads(payload)
        self.groups = {key: group for group in self.manifest.groups for key in group.versions}
        self.definitions: dict[int, Any] = {}
        self.root: Any = None
        self._only_missing = only_missing
        self._set_globals = set_globals
        self._for_call = for_call
        self._root_bulks: list[Bulk] = []
        for source in self.manifest.sources.items():
            definitions.add_source(*source)
        for module in self.manifest.imports:
            with contextlib.suppress(ImportError):  # Some are entered in sys.modules by hand.
                importlib.import_module(module)
        self.apply()
        if not (only_missing or for_call):
            standing.add(self)

    def apply(self) -> None:
        with _lock:
            _forget_the_gone()
            self._waiting, self._built = dict(self.groups), set[int]()
            outer, definitions.building.build = definitions.building.build, self._build
            try:
                for key in () if self._only_missing else self.manifest.absent:
                    if key in held and held[key].version is not None:
                        forget(key)
                for token in self.manifest.skeletons:
                    self._build(token)
                for key in self.groups:
                    self._settle(key)
            finally:
                definitions.building.build = outer

    def _build(self, token: int) -> Any:
        skeleton = self.manifest.skeletons.get(token)
        obj = definitions.known(token)
        if token in self._built or skeleton is None:
            return obj
        if obj is None:
            obj = definitions.build(token, *units.load(skeleton.wire))
        elif self._only_missing:
            for key in [key for key in self._waiting if key[:2] == (ATTRIBUTE, token)]:
                del self._waiting[key]
        self.definitions[token] = obj
        self._built.add(token)
        if not self._only_missing:
            definitions.received.add(token)
        for key in Key(ATTRIBUTE, token, FIXED), *skeleton.constants:
            self._settle(key)
        return obj

    def _settle(self, key: Key) -> None:
        """See that this unit, and those that go with it, are here."""
        group = self._waiting.get(key)
        if group is None:
            return
        keys = [each for each in group.versions if self._waiting.pop(each, None)]
        if self._only_missing:
            self._load(group, [each for each in keys if self._is_missing(each)])
            return
        keys = [each for each in keys if not self._lasts(each)]
        entries = [held.get(each) for each in keys]
        if not all(self._has(each, entries[0]) for each in keys):
            self._load(group, keys)
            return
        for each in keys:
            # It may have been out of sight while other calls ran.
            if each.kind == GLOBAL and (self._for_call or self._is_missing(each)):
                self._assign(each, held[each].value)

    def _lasts(self, key: Key) -> bool:
        return key in held and held[key].lasts and self._has(key, held[key])

    def _has(self, key: Key, sibling: Held | None) -> bool:
        entry = held.get(key)
        if entry is None or sibling is None or entry.bulks is not sibling.bulks:
            return False
        return bool(entry.version == self.groups[key].versions[key])

    def is_parted(self) -> bool:
        """Whether a unit has since been dropped, or loaded apart from those that go with it."""
        for group in self.manifest.groups:
            entries = [held.get(key) for key in group.versions if key != ROOT]
            loads = {id(entry.bulks) for entry in entries if entry and not entry.lasts}
            if None in entries or len(loads) > 1:
                return True
        return False

    def _is_missing(self, key: Key) -> bool:
        if key.kind != GLOBAL:
            return True
        allowed = self._set_globals or key.owner != MAIN
        return allowed and key.name not in definitions.namespace(key.owner)

    def reload(self, key: Key) -> list[Key]:
        """Load a unit again, with those that go with it. Returns them all."""
        group = self.groups[key]
        keys = [each for each in group.versions if not self._lasts(each)]
        self._load(group, keys, watched=False)
        return keys

    def _load(self, group: Group, keys: list[Key], watched: bool = True) -> None:
        if not keys:
            return
        bulks: list[Bulk] = []
        try:
            loaded = units.load(group.wire, bulks if watched and self._for_call else None)
            values = dict(zip(group.versions, loaded if len(group.versions) > 1 else [loaded]))  # noqa: B905
            tied = self._tie(values, keys) if len(keys) < len(values) else False
        except BaseException as error:
            article = "the global " if keys[0].kind == GLOBAL else ""
            raise diagnose.unloadable(article + keys[0].title, error)  # noqa: B904
        for key in keys:
            if key == ROOT:
                self.root, self._root_bulks = values[key], bulks
                continue
            self._assign(key, values[key])
            if self._only_missing and key[:2] != (GLOBAL, MAIN):
                continue
            version = object() if self._only_missing else group.versions[key]
            held[key] = Held(version, EMPTY if key.name == FIXED else values[key], bulks, own=tied)
            if key.owner != MAIN and key.owner not in own_attributes:
                own_attributes[key.owner] = set()
                owner = definitions.known(key.owner)
                weakref.finalize(owner, _gone.append, key.owner).atexit = False

    def _tie(self, values: dict[Key, Any], keys: list[Key]) -> bool:
        """Make a new optimizer, say, work on this process's own model and not on a copy."""
        stand_ins, parts = [], []
        for key in values.keys() - keys:
            if key in held and held[key].own and (baseline := held[key].baseline):
                copies = Baseline(values[key]).parts
                if list(map(type, copies)) == list(map(type, baseline.parts)):
                    stand_ins += copies
                    parts += baseline.parts
        new = [key for key in keys if key != ROOT]
        if parts and new:
            tied = units.copy_onto([values[key] for key in new], stand_ins, parts)
            values.update(zip(new, tied, strict=True))
        return bool(parts)

    def _assign(self, key: Key, value: Any) -> None:
        if key.kind == GLOBAL:
            definitions.namespace(key.owner)[str(key.name)] = value
            return
        obj = self._build(key.owner)
        if key.name != FIXED:
            definitions.assign(obj, key.name, value)
            return
        if isinstance(obj, definitions.CachedFunction):
            obj.cache_clear()
        fixed, names = value
        gone = set(_attribute_names.get(key.owner, ())).difference(names)
        for name in gone:
            definitions.remove(obj, str(name))
        for name, content in fixed.items():
            definitions.assign(obj, name, content)
        for name in (*gone, *fixed):
            held.pop(Key(ATTRIBUTE, key.owner, name), None)
            own_attributes.get(key.owner, set()).discard(name)
        if not self._only_missing:
            _attribute_names[key.owner] = names


def _forget_the_gone() -> None:
    tokens = {_gone.pop() for _ in range(len(_gone))}
    for key in [key for key in held if key.owner in tokens] if tokens else ():
        del held[key]
    for token in tokens:
        own_attributes.pop(token, None)
        _attribute_names.pop(token, None)


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)
