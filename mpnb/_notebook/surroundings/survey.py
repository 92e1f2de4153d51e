"""Finds the notebook's surroundings, and tells quickly whether they have changed since."""

import operator
import os
import sys
import types
from typing import NamedTuple

from mpnb._compat import stdlib_internals
from mpnb._notebook import origins
from mpnb._notebook.state import units
from mpnb._notebook.surroundings import (
    everywhere,
    places,
    setting_sync,
    settings,
    statements,
    values,
)
from mpnb._notebook.surroundings.modules import PackedModule, Watched
from mpnb._notebook.surroundings.setting_sync import Reading
from mpnb._notebook.surroundings.values import Group, PackedGroup
from mpnb._pickling import definitions

Readings = dict[tuple[str, str], Reading]  # By library, and by the name of the setting.


class Payload(NamedTuple):
    imports: list[str]
    targets: dict[str, statements.Targets]
    settings: setting_sync.Packed
    modules: dict[str, PackedModule]
    groups: list[Group]
    setups: list[everywhere.Setup]


class Survey:
    """The surroundings at one moment, with the checks that say whether they still hold."""

    def __init__(self, earlier: "Survey | None", quiet: bool = False) -> None:
        self.is_outdated = False
        self._stamp = _stamp()
        statements.read_new_text()
        everywhere.release_rebound()
        self.readings: Readings = self._read_settings(earlier.readings if earlier else {}, quiet)
        self._targets = statements.assignments()
        self._libraries: dict[str, int] = earlier._libraries if earlier else {}  # Their ids.
        self._unfinished: list[str] = []
        self.modules: dict[str, Watched] = self._watch_modules(earlier.modules if earlier else {})
        held = list(dict.fromkeys(value for each in self.modules.values() for value in each.values))
        old_groups = earlier.groups if earlier else {}
        self.groups: dict[int, PackedGroup] = {
            members[0].serial: PackedGroup(members, old_groups.get(members[0].serial))
            for members in values.grouped(held)
        }
        units.homes.clear()
        units.homes[id(os.environ)] = units.Home("os", "environ")
        for each in reversed(self.modules.values()):
            units.homes.update(each.homes())
        self._prepare_checks(held)

    def _read_settings(self, earlier: Readings, quiet: bool) -> Readings:
        found = {
            (library, each.name): each
            for library in settings.loaded_libraries()
            for each in settings.of(library)
        }
        self._probes = setting_sync.Probes(found.values())
        return {
            key: old
            if (old := earlier.get(key)) and old.is_current()
            else Reading(setting, old, quiet)
            for key, setting in found.items()
        }

    def _watch_modules(self, earlier: dict[str, Watched]) -> dict[str, Watched]:
        watched = {}
        for name, module in sys.modules.copy().items():
            targets = self._targets.get(name, {})
            if not targets and self._libraries.get(name) == id(module):
                continue
            if not targets and not (origins.is_users(module) and module.__name__ == name):
                self._libraries[name] = id(module)
            elif not stdlib_internals.is_imported(name):
                self._unfinished.append(name)
            elif issubclass(type(module), types.ModuleType):
                old = earlier.get(name)
                is_same = (
                    old and old.module is module and [*old.targets.items()] == [*targets.items()]
                )
                watched[name] = (
                    old
                    if old and is_same and old.refresh()
                    else Watched(name, module, targets, old)
                )
        return watched

    def _prepare_checks(self, held: list[values.Value]) -> None:
        watched = self.modules.values()
        functions = [function for each in watched for function in each.functions.values()]
        views = [
            places.Mapped(sys.modules.get, self.modules),
            places.Mapped(operator.attrgetter("__code__"), functions),
            places.Mapped(lambda name: definitions.main_namespace().get(name), everywhere.made),
            *(view for each in watched for view in each.contents.collections),
        ]
        mutable = [(value.plain_parts, value.matches) for value in held if value.unit.mutable]
        self._checks = [self._probes.is_same, values.Watch(mutable, views).is_same]
        self._checks += [value.has_current_code for value in held if value.code]
        self._checks += [each.has_same_probes for each in watched if each.probed]
        self._checks += [
            value.is_current for each in self.readings.values() for value in each.with_code
        ]
        self._checks += [lambda: not any(map(stdlib_internals.is_imported, self._unfinished))]

    def is_current(self) -> bool:
        return (
            not self.is_outdated
            and _stamp() == self._stamp
            and all(map(operator.call, self._checks))
        )

    def payload(self) -> Payload:
        packed: setting_sync.Packed = {}
        for (library, name), reading in self.readings.items():
            packed.setdefault(library, {})[name] = reading.entries
        return Payload(
            [name for name in statements.imports() if name not in self._unfinished],
            self._targets,
            packed,
            {name: each.packed for name, each in self.modules.items()},
            [each.group for each in self.groups.values()],
            [each.setup for each in everywhere.registered.values()],
        )


def _stamp() -> object:
    cells = statements.cells()
    return len(sys.modules), len(cells), cells[-1:], [*everywhere.registered.values()]
