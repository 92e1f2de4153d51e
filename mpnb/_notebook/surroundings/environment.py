"""The notebook's surroundings: its imports, settings, modules and `everywhere` code.

`current` packs them in the parent. `apply` makes a child's the same, at the start of each call.
"""

import contextlib
import functools
import os
import pickle
import sys
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path

from mpnb._notebook.state import remembered, units
from mpnb._notebook.surroundings import (
    everywhere,
    imports,
    module_sync,
    places,
    preloading,
    setting_sync,
    settings,
    statements,
    twins,
)
from mpnb._notebook.surroundings.preloading import Imports
from mpnb._notebook.surroundings.preloading import imports_wanted as imports_wanted
from mpnb._notebook.surroundings.survey import Payload, Survey
from mpnb._notebook.surroundings.values import Author
from mpnb._os.handles import Handle
from mpnb._pickling.definitions import EMPTY


class Environment:
    """One state of the surroundings, ready to send."""

    def __init__(self, survey: Survey, contents: Payload) -> None:
        self.contents = contents
        self.payload = pickle.dumps(contents, 5)
        self.units: dict[str, units.Unit] = {}  # By a name to show.
        for name, watched in survey.modules.items():
            by_serial = {value.serial: value.unit for value in watched.values}
            for path, entry in watched.entries.items():
                if isinstance(entry, int):
                    self.units[places.title(name, path).strip("`")] = by_serial[entry]
        self._groups = [
            *survey.groups.values(),
            *(g for each in survey.readings.values() for g in each.groups),
        ]
        self._setups = list(everywhere.registered.values())
        for code in (code for group in self._groups for code in group.code):
            self.units |= {str(key.name): unit for key, unit in code.units.items()}
        for each in self._setups:
            self.units |= {
                f"{each.setup.title.strip('`')} ({n})": unit for n, unit in enumerate(each.units)
            }
        handles = [handle for each in self._groups for handle in each.handles]
        handles += [handle for each in self._setups for handle in each.handles]
        self.handles: list[Handle] = list(dict.fromkeys(handles))

    def for_another_host(self) -> bytes:
        """The payload without the variables, which may hold secrets, and with the modules' text."""
        return self._exported

    @functools.cached_property
    def _exported(self) -> bytes:
        process = self.contents.settings["sys"].copy()
        del process["os.environ"]
        process["sources"] = sources = {}
        for origin in filter(None, (each.origin for each in self.contents.modules.values())):
            with contextlib.suppress(OSError):
                sources[origin.file] = pickle.dumps(Path(origin.file).read_bytes())
        return pickle.dumps(
            self.contents._replace(settings=self.contents.settings | {"sys": process}), 5
        )


def current() -> Environment:
    """The surroundings of the calling thread. The same object, for as long as nothing changes."""
    global _latest
    latest = _latest
    if latest is None or not latest[0].is_current():
        with remembered.lock:
            survey = Survey(_latest and _latest[0])
            contents = survey.payload()
            is_same = _latest and _latest[1].contents == contents
            latest = _latest = (
                survey,
                _latest[1] if _latest and is_same else Environment(survey, contents),
            )
        preloading.follow_imports()
    return latest[1]


def run_everywhere(function: Callable[[], object], key: Hashable) -> None:
    """Run set-up code now. What it assigns in modules is left for each child's own run of it."""
    global _latest
    __tracebackhide__ = True
    current()
    with remembered.lock:
        assert _latest
        before = _latest[0].modules
    everywhere.register(function, key)
    with remembered.lock:
        after = Survey(_latest[0], quiet=True)
        for name, watched in after.modules.items():
            found = before[name].found if name in before else {}
            for path, value in watched.found.items():
                is_new = name in before and found.get(path, EMPTY) is not value
                if is_new or (path in watched.assigned and path not in found):
                    everywhere.made_in_modules[name, path] = value
                    watched.is_outdated = True
        after.is_outdated = True
        _latest = after, _latest[1]


def run_on_another_host() -> None:
    """This host may lack the notebook's folders, and has libraries of its own."""
    settings.own_directory, settings.own_path = os.getcwd(), sys.path[:]


def pin(variables: dict[str, str]) -> None:
    """In a child: set these environment variables, whatever the notebook's are."""
    setting_sync.pin(variables)


def import_quietly(wanted: Imports) -> None:
    """In an idle child: import the libraries that later calls will need."""
    if all(name in sys.modules for name in wanted.names):
        return
    _review()
    with setting_sync.borrowing(wanted.path, dict(wanted.variables)):
        imports.import_quietly(wanted.names)


def apply(payload: bytes, handles: Sequence[Handle], *, setup: bool, reseeds: bool = False) -> None:
    """In a child, at the start of each call. What a `setup` call changes is the child's own."""
    global _applied, _author
    __tracebackhide__ = True
    twins.reseeds = reseeds
    _review()
    if _applied is None or payload != _applied[0]:
        _applied = None
        _follow(pickle.loads(payload), handles)
        _review()
        _applied = payload, handles  # A module may be imported later, and need them.
    twins.seed_generators()
    _author = Author.SETUP if setup else Author.TASK


def _review() -> None:
    """Undo or keep what has been changed here since the last time."""
    global _author, _module_count
    author, _author = _author, Author.START_UP
    imported = list(sys.modules)[_module_count:] if len(sys.modules) > _module_count else []
    setting_sync.review(author, imported)
    if module_sync.review(author, imported):
        with module_sync.laying():
            pass
    setting_sync.note()
    module_sync.note()
    _module_count = len(sys.modules)


def _follow(payload: Payload, handles: Sequence[Handle]) -> None:
    __tracebackhide__ = True
    statements.inherit(payload.imports, payload.targets)
    setting_sync.follow({"sys": payload.settings["sys"]})
    _find_new_files()
    with module_sync.laying():
        twins.expect(payload.groups)
        module_sync.expect(payload.modules)
        patched = [name for name, module in payload.modules.items() if not module.origin]
        imports.import_quietly([*payload.imports, *patched])
        setting_sync.follow(payload.settings)
    everywhere.catch_up(payload.setups, handles)


def _find_new_files() -> None:
    """The notebook may have written a module. `importlib.invalidate_caches` takes milliseconds."""
    for folder, finder in list(sys.path_importer_cache.items()):
        if finder is None:
            del sys.path_importer_cache[folder]
        elif hasattr(finder, "invalidate_caches"):
            finder.invalidate_caches()


_latest: tuple[Survey, Environment] | None = None
_applied: tuple[bytes, Sequence[Handle]] | None = None
_author = Author.START_UP  # Of all that has run since the last review.
_module_count = 0
