"""The notebook's surroundings: its settings and the state of the user's modules."""

import contextlib
import copy
import importlib
import operator
import os
import pickle
import sys
import sysconfig
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from mpnb._notebook import capture, module_sync, modules, settings, units
from mpnb._notebook.restore import Restored
from mpnb._os.handles import Handle

_MUTABLE = (list, dict)


def _all_settings() -> dict[str, settings.Setting]:
    # Checking an attribute too, since another thread may be halfway through the import.
    has_torch = hasattr(sys.modules.get("torch"), "compile")
    return settings.PYTHON | settings.torch_settings() if has_torch else settings.PYTHON


class Environment:
    """One state of the surroundings, ready to send."""

    def __init__(self, earlier: "Environment | None") -> None:
        table = _all_settings()
        self._probes = [setting.probe for setting in table.values()]
        self._module_count = len(sys.modules)
        self._seen = [
            copy.copy(value) if type(value) in _MUTABLE else value
            for value in map(operator.call, self._probes)
        ]
        values = {
            name: setting.read() if setting.read else seen
            for (name, setting), seen in zip(table.items(), self._seen, strict=True)
        }
        self._modules = self._watch_modules(earlier)
        self._checks = [check for each in self._modules.values() for check in each.checks]
        self._checks += [
            lambda name=name, each=each: sys.modules.get(name) is each.module  # type: ignore[misc]
            for name, each in self._modules.items()
        ]
        self.units = {  # By a name to show.
            ".".join((name, *path)): unit
            for name, each in self._modules.items()
            for path, unit in each.units.items()
        }
        values_held = list(self.units.values())
        needed = {token: obj for unit in values_held for token, obj in unit.definitions.items()}
        units.homes.clear()  # A child builds the patches before it lays the modules' values over.
        self._patches = capture.capture_definitions(needed, optional=bool, remember=True)
        self._checks += self._patches.checks
        self.units |= {str(name): unit for (_, _, name), unit in self._patches.units.items()}
        by_name = {name: each.overlay for name, each in self._modules.items()}
        self.payload = pickle.dumps((values, by_name, needed and self._patches.payload), 5)
        self.handles = [handle for unit in values_held for handle in unit.handles.values()]
        self.handles += self._patches.handles
        for each in self._modules.values():
            units.homes.update(each.homes())

    def _watch_modules(self, earlier: "Environment | None") -> dict[str, modules.Watched]:
        self._libraries: set[str] = earlier._libraries if earlier else set()
        watched = {}
        loaded = sys.modules.copy()
        for name in [name for name in loaded if name not in self._libraries]:
            module = loaded[name]
            if not modules.is_users(module) or module.__name__ != name:
                self._libraries.add(name)
                continue
            known = earlier._modules.get(name) if earlier else None
            fresh = known and known.module is module and known.is_current()
            watched[name] = known if known and fresh else modules.Watched(module, known)
        return watched

    def for_another_host(self) -> bytes:
        """The payload without the variables, which may hold secrets, and with the modules' text."""
        values, overlays, patches = pickle.loads(self.payload)
        del values["environ"]
        values["path"] = [entry for entry in values["path"] if not _holds_libraries(entry)]
        values["sources"] = sources = {}
        for file, *_ in overlays.values():
            with contextlib.suppress(OSError):
                sources[file] = Path(file).read_bytes()
        return pickle.dumps((values, overlays, patches), 5)

    def is_current(self) -> bool:
        return (
            list(map(operator.call, self._probes)) == self._seen
            and len(sys.modules) == self._module_count
            and all(map(operator.call, self._checks))
        )


def current() -> Environment:
    """The surroundings of the calling thread. The same object, for as long as nothing changes."""
    global _latest
    latest = _latest
    if latest is None or not latest.is_current():
        with capture.lock:
            latest = _latest = Environment(_latest)
    return latest


def _holds_libraries(folder: str) -> bool:
    return "-packages" in folder or folder.startswith(sysconfig.get_path("stdlib"))


def run_on_another_host() -> None:
    """This host may lack the notebook's folders, and has libraries of its own."""
    table, own_directory, own_path = settings.PYTHON, os.getcwd(), sys.path[:]
    write_path = table["path"].write

    def enter(directory: str | None, _: object) -> None:
        try:
            os.chdir(directory or own_directory)
        except OSError:
            os.chdir(own_directory)

    def extend(new: list[str], old: list[str] | None) -> None:
        write_path([*dict.fromkeys(new + own_path)], old and old + own_path)

    table["directory"] = table["directory"]._replace(write=enter)
    table["path"] = table["path"]._replace(write=extend)


def pin(variables: dict[str, str]) -> None:
    """In a child: set these environment variables, whatever the notebook's are."""
    _pinned.update(variables)
    os.environ.update(variables)


def imports_wanted() -> tuple[str, ...]:
    """The modules that the notebook has imported so far. Any thread may ask."""
    return ()


def import_quietly(names: Iterable[str]) -> None:
    """In an idle child: import what later calls will need."""
    for name in names:
        with contextlib.suppress(Exception):
            importlib.import_module(name)


def apply(payload: bytes, handles: Sequence[Handle], *, setup: bool = False) -> None:
    """In a child, at the start of each call. What a `setup` call changes is the child's own."""
    global _held, _applied
    if payload == _applied:
        return
    values, by_name, patches = pickle.loads(payload)
    table = settings.PYTHON
    if "dtype" in values:
        importlib.import_module("torch")
        table = _all_settings()
    for name, value in values.items():
        setting = table[name]
        if name in _written:
            if value != _written[name]:
                setting.write(value, _written[name])
        elif name in settings.PYTHON or value != (setting.read or setting.probe)():
            setting.write(value, None)
        _written[name] = value
    # The notebook may have written a module. `importlib.invalidate_caches` takes milliseconds.
    folders = {os.path.dirname(overlay.file) for overlay in by_name.values()}
    for folder in {os.getcwd(), *sys.path, *folders}:
        if (finder := sys.path_importer_cache.get(folder)) is None:
            sys.path_importer_cache.pop(folder, None)
        elif hasattr(finder, "invalidate_caches"):
            finder.invalidate_caches()
    module_sync.expect(by_name)
    _held = handles, patches and Restored(patches)  # A module may be imported later.
    module_sync.update_loaded()
    os.environ.update(_pinned)
    _applied = payload


_latest: Environment | None = None
_written: dict[str, Any] = {}
_held: object = None
_pinned: dict[str, str] = {}
_applied = b""
