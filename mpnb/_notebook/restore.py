"""The receiver's side of `capture`: assigns what is new to it, and leaves the rest alone."""

import contextlib
import importlib
import pickle
import threading
import weakref
from collections.abc import Iterable
from typing import Any

from mpnb._notebook.capture import ATTRIBUTE, FIXED, GLOBAL, ROOT, Key
from mpnb._os.handles import Block
from mpnb._pickling import definitions, diagnose
from mpnb._pickling.encoder import unpack

Group = tuple[dict[Key, object], Any]

# For each unit assigned here: its version, and the units that were unpickled together with it.
Applied = dict[str | int, tuple[object, frozenset[Key]]]
_applied_to_main: Applied = {}
_applied_to_others: dict[int, Applied] = {}
_attribute_names: dict[int, list[str | int]] = {}
_lock = threading.RLock()


def _applied(token: int) -> Applied:
    if token == definitions.MAIN:
        return _applied_to_main
    if token not in _applied_to_others:
        _applied_to_others[token] = {}
        weakref.finalize(definitions.known(token), _forget_token, token).atexit = False
    return _applied_to_others[token]


def _forget_token(token: int) -> None:
    _applied_to_others.pop(token, None)
    _attribute_names.pop(token, None)


def forget_globals(names: Iterable[str]) -> None:
    """Drop globals that the notebook has changed, so that their memory is freed."""
    for name in names:
        if _applied_to_main.pop(name, None):
            definitions.main_namespace().pop(name, None)


def _load(wire: Any) -> Any:
    return unpack(pickle.loads(Block.named(*wire).shared_view()) if len(wire) == 3 else wire, 0)


class Restored:
    """A capture, applied to this process. It keeps the capture's definitions alive.

    With `only_missing`, as for a message between equals, nothing that is here already is touched.
    """

    def __init__(self, payload: bytes, *, only_missing: bool = False, set_globals: bool = True):
        self._skeletons, groups, absent, imports, sources = pickle.loads(payload)
        self._only_missing = only_missing
        self._set_globals = set_globals
        self._waiting: dict[Key, Group] = {key: group for group in groups for key in group[0]}
        self._attributes: dict[int, list[Key]] = {}
        for key in self._waiting:
            if key[0] == ATTRIBUTE:
                self._attributes.setdefault(key[1], []).append(key)
        self.definitions: dict[int, Any] = {}
        self.root: Any = None
        root = self._waiting.get(ROOT)
        self._root_wire = root[1] if root and len(root[0]) == 1 else None
        for source in sources.items():
            definitions.add_source(*source)
        with _lock:
            outer, definitions.building.build = definitions.building.build, self._build
            try:
                self._apply(imports, absent)
            finally:
                definitions.building.build = outer

    def fresh_root(self) -> Any:
        """The root as it was sent, unless it shares objects with globals and so lasts like one."""
        return self.root if self._root_wire is None else _load(self._root_wire)

    @property
    def root_pickle(self) -> bytes | None:
        """All that `fresh_root` reads, if that is only a pickle."""
        wire = self._root_wire
        return wire[0] if wire and wire[1] is None else None

    def _apply(self, imports: list[str], absent: list[Key]) -> None:
        for module in imports:
            with contextlib.suppress(ImportError):  # Some are entered in sys.modules by hand.
                importlib.import_module(module)
        for token in self._skeletons:
            self._build(token)
        for key in list(self._waiting):
            self._assign_group(key)
        for _, space, name in () if self._only_missing else absent:
            if _applied(space).pop(name, None):
                definitions.namespace(space).pop(str(name), None)

    def _build(self, token: int) -> Any:
        if token in self.definitions or token not in self._skeletons:
            return self.definitions.get(token)
        obj = definitions.known(token)
        skeleton, simple_globals = self._skeletons[token]
        if obj is None:
            obj = definitions.build(token, *_load(skeleton))
        elif self._only_missing:
            for key in self._attributes[token]:
                self._waiting.pop(key, None)
        self.definitions[token] = obj
        if not self._only_missing:
            definitions.received.add(token)
        for key in (ATTRIBUTE, token, FIXED), *simple_globals:
            self._assign_group(key)
        return obj

    def _assign_group(self, key: Key) -> None:
        if key not in self._waiting:
            return
        versions, wire = self._waiting[key]
        wanted = [each for each in versions if self._waiting.pop(each, None)]
        together = frozenset(versions)
        if self._only_missing:
            wanted = [each for each in wanted if self._is_missing(each)]
        elif all(self._has(each, versions[each], together) for each in wanted):
            return
        if not wanted:
            return
        try:
            values = _load(wire) if len(versions) > 1 else [_load(wire)]
        except BaseException as error:
            raise diagnose.unloadable(self._title(key), error)  # noqa: B904
        for each, value in zip(versions, values, strict=True):
            if each == ROOT:
                self.root = value
            elif each in wanted:
                self._assign(each, value)
                _applied(each[1])[each[2]] = versions[each], together

    def _has(self, key: Key, version: object, together: frozenset[Key]) -> bool:
        if key == ROOT or (key[1] != definitions.MAIN and definitions.known(key[1]) is None):
            return False
        applied = _applied(key[1]).get(key[2])
        return applied is not None and applied[0] == version and applied[1] >= together

    def _is_missing(self, key: Key) -> bool:
        kind, space, name = key
        if kind != GLOBAL:
            return True
        allowed = self._set_globals or space != definitions.MAIN
        return allowed and name not in definitions.namespace(space)

    def _assign(self, key: Key, value: Any) -> None:
        kind, token, name = key
        if kind == GLOBAL:
            definitions.namespace(token)[str(name)] = value
            return
        obj = self._build(token)
        if name != FIXED:
            definitions.assign(obj, name, value)
            return
        if isinstance(obj, definitions.CachedFunction):
            obj.cache_clear()
        fixed, names = value
        for gone in set(_attribute_names.get(token, ())).difference(names):
            definitions.remove(obj, str(gone))
            _applied(token).pop(gone, None)
        _attribute_names[token] = names
        for attribute, content in fixed.items():
            definitions.assign(obj, attribute, content)
            _applied(token).pop(attribute, None)

    def _title(self, key: Key) -> str:
        kind, token, name = key
        if kind == GLOBAL:
            return f"the global `{name}`"
        if kind == ATTRIBUTE:
            return f"`{getattr(self.definitions.get(token), '__qualname__', 'a definition')}`"
        return "the function or its arguments"
