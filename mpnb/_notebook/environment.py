"""The notebook's surroundings: its settings and the state of the user's modules."""

import copy
import importlib
import operator
import os
import pickle
import sys
from collections.abc import Sequence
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


def apply(payload: bytes, handles: Sequence[Handle]) -> None:
    """In a child: write what has changed in the notebook, and leave the child's own changes."""
    global _held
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


_latest: Environment | None = None
_written: dict[str, Any] = {}
_held: object = None
