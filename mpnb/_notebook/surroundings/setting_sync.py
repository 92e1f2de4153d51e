"""Reads the settings in the notebook, and keeps a child's equal to them."""

import contextlib
import operator
import os
import pickle
import sys
import types
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from mpnb._notebook.state.restore import Restored
from mpnb._notebook.surroundings import imports, places, settings, values
from mpnb._notebook.surroundings.settings import Setting
from mpnb._notebook.surroundings.values import Author, Group, PackedGroup, Value
from mpnb._pickling import diagnose
from mpnb._pickling.definitions import EMPTY
from mpnb._pickling.encoder import ATOMS

Entries = dict[Any, bytes | Group | None]  # None for a value that can't be sent.
Packed = dict[str, dict[str, Entries]]  # By library, and by the name of the setting.


def _copied(value: Any) -> Any:
    if isinstance(value, dict):
        items = list(dict.items(value))
        return {key: each if type(each) in ATOMS else _copied(each) for key, each in items}
    if type(value) is list:
        return [each if type(each) in ATOMS else _copied(each) for each in value]
    return value.copy() if type(value) is set else value


def _pack_plain(obj: Any) -> bytes | None:
    is_flat = type(obj) in (list, tuple) and ATOMS.issuperset(map(type, obj))
    return pickle.dumps(obj) if is_flat else values.pack_atom(obj)


class Probes:
    """Tells quickly whether any of some settings has changed."""

    def __init__(self, watched: Iterable[Setting]) -> None:
        self._probes = [each.probe or each.read for each in watched]
        self._seen = _copied(list(map(operator.call, self._probes)))

    def is_same(self) -> bool:
        try:
            return bool(list(map(operator.call, self._probes)) == self._seen)
        except Exception:  # A value that can't be compared, such as an array, has been replaced.
            return False


class Reading:
    """One setting in the notebook, at one moment."""

    def __init__(self, setting: Setting, earlier: "Reading | None", quiet: bool) -> None:
        self._probes = Probes([setting])
        self._found = _copied(setting.read())
        self.entries: Entries = {}
        self.values: dict[Any, Value] = {}
        self.groups: list[PackedGroup] = []
        for key, obj in self._found.items():
            is_old = earlier and places.is_same(earlier._found.get(key, EMPTY), obj)
            if earlier and is_old and key in earlier.values:
                obj = earlier.values[key].obj
            try:
                self.entries[key] = _pack_plain(obj) or self._pack(key, obj)
            except values.Unsendable as problem:
                self.entries[key] = None
                if not (quiet or is_old):
                    text = f"{key} of {setting.name} {problem}; {diagnose.EVERYWHERE}"
                    warnings.warn(f"children will lack a setting: {text}", stacklevel=1)
        # A library's own objects are taken to change only by being replaced.
        self.with_code = [value for value in self.values.values() if value.code]

    def _pack(self, key: object, obj: object) -> Group:
        value = self.values[key] = Value.of(obj)
        self.groups.append(PackedGroup([value]))
        return self.groups[-1].group

    def is_current(self) -> bool:
        return self._probes.is_same() and all(each.is_current() for each in self.with_code)


class _Follower:
    """One setting in a child."""

    def __init__(self, setting: Setting) -> None:
        self.setting = setting
        self._entries: Entries | None = None  # As the notebook last sent them.
        self._code: dict[Any, list[Restored]] = {}
        self._own: set[Any] = set()
        self._note()

    def _note(self) -> None:
        self._probes = Probes([self.setting])
        self._expected = _copied(self.setting.read())

    def review(self, author: Author, imported: list[str]) -> None:
        """Undo or keep what has been changed here."""
        if self._probes.is_same():
            return
        now, expected = dict(self.setting.read()), self._expected
        for key in (now.keys() | expected.keys()) - self._own:
            if places.is_same(_copied(now.get(key, EMPTY)), expected.get(key, EMPTY)):
                continue
            is_import = key not in expected and self.setting.is_from(key, imported)
            is_sent = self._entries is not None and self._entries.get(key) is not None
            if author is Author.SETUP:
                self._own.add(key)
            elif not is_import and (is_sent or author is Author.TASK):
                with contextlib.suppress(OSError):  # The directory has been removed.
                    self.setting.write(key, expected.get(key, EMPTY))
        self._note()

    def follow(self, entries: Entries) -> None:
        """Write what has changed in the notebook."""
        if entries == self._entries:
            return
        now, old = dict(self.setting.read()), self._entries
        if old is None:  # All else that a new child has, it has from its own imports.
            old = dict.fromkeys(now if self.setting.name == "os.environ" else (), b"")
        for key in old.keys() - entries.keys():
            self._own.discard(key)
            self._code.pop(key, None)
            self.setting.write(key, EMPTY)
        for key, entry in entries.items():
            had = old.get(key)
            if isinstance(entry, Group) and entry != had:
                self._code[key] = list(map(Restored, entry.code))
            if entry is None or _data(entry) == _data(had):
                continue
            self._own.discard(key)
            value = pickle.loads(entry) if isinstance(entry, bytes) else entry.load()[0]
            if not places.is_same(now.get(key, EMPTY), value):
                self.setting.write(key, value)
        self._entries = entries
        if not self._probes.is_same():
            self._note()


def _data(entry: bytes | Group | None) -> object:
    return entry.wire if isinstance(entry, Group) else entry


_packed: Packed = {}
_followers: dict[str, _Follower] = {}
_probes: Probes | None = None


def follow(packed: Packed) -> None:
    """Each library's settings are written now, or else as soon as something imports it."""
    _packed.update(packed)
    for library in settings.LIBRARIES:
        if library in packed or library not in _packed:
            imports.after_import(library, _follow_library)


def _follow_library(module: types.ModuleType) -> None:
    global _probes
    library = module.__name__
    _probes = None
    for setting in settings.of(library):
        follower = _followers[setting.name] = _followers.get(setting.name) or _Follower(setting)
        if (entries := _packed.get(library, {}).get(setting.name)) is not None:
            try:
                follower.follow(entries)
            except Exception as error:
                raise diagnose.unloadable(f"a setting of {setting.name}", error)  # noqa: B904


def pin(variables: dict[str, str]) -> None:
    encoded = {os.fsencode(name): os.fsencode(value) for name, value in variables.items()}
    settings.pinned.update(encoded)
    os.environb.update(encoded)
    if "MPLBACKEND" in variables and "matplotlib" in sys.modules:  # The fork server imported it.
        sys.modules["matplotlib"].rcParams["backend"] = variables["MPLBACKEND"]


@contextlib.contextmanager
def borrowing(path: Sequence[str], variables: dict[str, str]) -> Iterator[None]:
    """Have the notebook's present path and variables for a while, ahead of the next call."""
    own_path, own_variables = sys.path[:], dict(os.environb)
    sys.path[:0] = path
    os.environ.update(variables)
    os.environb.update(settings.pinned)
    try:
        yield
    finally:
        sys.path[:] = own_path + [entry for entry in sys.path if entry not in (*path, *own_path)]
        os.environb.clear()
        os.environb.update(own_variables)


def review(author: Author, imported: list[str]) -> None:
    global _probes
    if not (_probes and _probes.is_same()):
        _probes = None
        for follower in _followers.values():
            follower.review(author, imported)


def note() -> None:
    """From here on, a change is not mpnb's."""
    global _probes
    _probes = _probes or Probes(follower.setting for follower in _followers.values())
