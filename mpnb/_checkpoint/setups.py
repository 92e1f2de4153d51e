"""What initializers, `broadcast` and `everywhere` have left in the workers, as part of a key.

The notebook may have changed since they ran, so each is hashed as it runs, whether or not a
checkpoint will ever be used. That imports nothing, takes bounded time, and never raises.
"""

import os
import weakref
from collections.abc import Callable, Hashable, Set
from typing import Any

from mpnb._checkpoint import data, surroundings
from mpnb._checkpoint.bytecode import Import
from mpnb._checkpoint.fingerprint import Fingerprint, Refused, TooLarge
from mpnb._checkpoint.reach import Place
from mpnb._notebook import environment, everywhere, remembered
from mpnb._notebook.code import name_of
from mpnb._notebook.immutables import is_immutable
from mpnb._pickling import definitions, diagnose

_MAX_OBJECTS = 100_000


class Setups:
    """Some set-up calls, in the order in which they ran. It keeps no data alive."""

    def __init__(self, title: str = "the pool's set-up") -> None:
        self.notice: str | None = None
        self._title = title
        self._digest = b""
        self._problem: str | None = None
        self._libraries: set[str] = set()
        self._places: dict[tuple[str, int], Place] = {}
        self._imports: dict[Import, None] = {}
        self._shared: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._versions: dict[str, object] = {}  # Of the globals that workers may have changed.
        self._workers: Set[object] | None = None  # Those that have run all of the calls.

    def add(
        self,
        function: Callable[..., Any],
        arguments: object = (),
        workers: Set[object] | None = None,
    ) -> None:
        """Call this between its capture and its run. Give `workers` if later ones won't run it."""
        if workers is not None:
            self._workers = workers if self._workers is None else workers & self._workers
        name = f"the set-up `{name_of(function)}`"
        found = Fingerprint(budget=_MAX_OBJECTS)
        found.may_import = False
        try:
            found.add(self._title, (function, arguments))
            self._note_versions(found)
            around = [each.digest() for each in surroundings.current().of(found.libraries)]
            self._digest = found.add("before", (self._digest, around)).digest()
        except TooLarge:
            self._digest = os.urandom(16)
            self.notice = (
                f"{name} reaches more than {_MAX_OBJECTS:,} objects, so only these workers will "
                "find the results again; have the task use that data as a global"
            )
        except Exception as error:
            why = str(error) if isinstance(error, Refused) else diagnose.summarize(error)
            self._problem = f"{name} has run in the workers, and {why}"
        self._libraries |= found.libraries
        self._places |= found.places
        self._imports |= found.imports
        for each in found.shared:
            memory = data.memory_of(each.value)
            self._shared[id(memory)] = memory

    def _note_versions(self, found: Fingerprint) -> None:
        """A worker's own value of a name ends when the notebook changes that name."""
        notebook = definitions.main_namespace()
        codes = [getattr(each, "__code__", None) for each in found.definitions.values()]
        names = [definitions.names_in(code) for code in codes if code]
        stored = sorted({name for each in names for name in each.stored})
        read = {name for each in names for name in each.read}
        for name in *stored, *(name for name in read if not is_immutable(notebook.get(name))):
            self._versions[name] = remembered.current_version(name)

    def add_to(self, found: Fingerprint) -> None:
        """What they made may go on to read the same globals, as those are now."""
        if self._problem:
            raise Refused(self._problem)
        if self._digest:
            found.libraries |= self._libraries
            for each in self._imports:
                found.add_import(each)
            found.follow(*self._places.values())
            found.add(self._title, (self._digest, list(self._shared.values())))

    def lapses(self, workers: Set[object]) -> dict[str, object]:
        """What has been undone since, by title. Call this after the capture of a map's function."""
        versions = sorted(self._versions.items())
        names = [name for name, version in versions if remembered.current_version(name) != version]
        return {
            "which of the set-up's names were assigned later": names,
            "whether all workers were set up": self._workers is None or workers <= self._workers,
        }


_everywhere: dict[Hashable, Setups] = {}


def run_everywhere(function: Callable[[], object], key: Hashable) -> None:
    __tracebackhide__ = True
    setups = Setups("the code that runs everywhere")
    setups.add(function)
    environment.run_everywhere(function, key)
    _everywhere[key] = setups


def run_everywhere_so_far() -> list[Setups]:
    """A child has inherited code that it did not see being hashed."""
    for key in everywhere.registered.keys() - _everywhere.keys():
        _everywhere[key] = Setups("the code that runs everywhere")
        _everywhere[key].add(len, key)
    return [_everywhere[key] for key in everywhere.registered]
