"""What initializers, `broadcast` and `everywhere` have left in the workers, as part of a key.

The notebook may have changed since they ran, so each is hashed as it runs, whether or not a
checkpoint will ever be used. That imports nothing, takes bounded time, and never raises.
"""

import functools
import os
import types
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import xxhash

from mpnb._checkpoint import bytecode, data, surroundings
from mpnb._checkpoint.bytecode import Import
from mpnb._checkpoint.fingerprint import Fingerprint, Refused, TooLarge
from mpnb._checkpoint.reach import Place
from mpnb._notebook.code import name_of
from mpnb._notebook.detection.immutables import is_immutable
from mpnb._notebook.state import remembered
from mpnb._notebook.surroundings import environment, everywhere
from mpnb._pickling import definitions, diagnose

_MAX_OBJECTS = 50_000
_EVERYWHERE = "the code that runs everywhere"


class Setups:
    """Some set-up calls, in the order in which they ran. It keeps no data alive."""

    def __init__(self, title: str = "the set-up since the pool was made or restarted") -> None:
        self.notice: str | None = None
        self._title = title
        self._common = b""  # A digest of what every worker has run.
        self._histories: dict[object, bytes] = {}  # And of what each has, if it has run more.
        self._problem: str | None = None
        self._libraries: set[str] = set()
        self._places: dict[tuple[str, int], Place] = {}
        self._imports: dict[Import, None] = {}
        self._shared: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._versions: dict[str, object] = {}  # Of the globals that workers may have changed.

    def add(self, function: Callable[..., Any], with_surroundings: bool = True) -> None:
        """For what later workers run too. Call this between its capture and its run."""
        self._common += self._hash(function, (), with_surroundings)

    def add_broadcast(
        self, function: Callable[..., Any], arguments: object, workers: Iterable[object]
    ) -> None:
        digest = self._hash(function, arguments, with_surroundings=True)
        self._histories = {
            each: xxhash.xxh3_128_digest(self.history_of(each) + digest) for each in workers
        }

    def history_of(self, worker: object) -> bytes:
        return self._histories.get(worker, self._common)

    def _hash(
        self, function: Callable[..., Any], arguments: object, with_surroundings: bool
    ) -> bytes:
        name, digest = f"the set-up `{name_of(function)}`", os.urandom(16)
        found = Fingerprint(budget=_MAX_OBJECTS)
        found.may_import = False
        found.unread = {f"`{each}`" for each in _assigned_first(function)}
        try:
            found.add("it", (function, arguments))
            self._note_versions(found)
            tops = self._libraries | found.libraries
            around = surroundings.current().of(tops) if with_surroundings else []
            digest = found.add("its surroundings", [each.digest() for each in around]).digest()
        except TooLarge:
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
        return digest

    def _note_versions(self, found: Fingerprint) -> None:
        """A worker's own value of a name ends when the notebook changes that name."""
        notebook = definitions.main_namespace()
        codes = [getattr(each, "__code__", None) for each in found.definitions.values()]
        names = [definitions.names_in(code) for code in codes if code]
        stored = sorted({name for each in names for name in each.stored})
        read = {name for each in names for name in each.read}
        for name in *stored, *(name for name in read if not is_immutable(notebook.get(name))):
            self._versions[name] = remembered.current_version(name)

    def add_to(self, found: Fingerprint, workers: Iterable[object]) -> None:
        """What they made may go on to read the same globals, as those are now."""
        if self._problem:
            raise Refused(self._problem)
        if any(histories := sorted(set(map(self.history_of, workers)))):
            found.libraries |= self._libraries
            for each in self._imports:
                found.add_import(each)
            found.follow(*self._places.values())
            found.add(self._title, (histories, list(self._shared.values())))

    def outdated_names(self) -> list[str]:
        """Call this after the capture of a map's function."""
        versions = sorted(self._versions.items())
        return [name for name, version in versions if remembered.current_version(name) != version]


def _assigned_first(function: object) -> set[str]:
    """The values that these globals have beforehand, as from an earlier run, don't matter."""
    inner = function.func if isinstance(function, functools.partial) else function
    is_cells = isinstance(inner, types.FunctionType) and inner.__module__ == "__main__"
    return bytecode.assigned_first(inner.__code__) if is_cells else set()  # type: ignore[attr-defined]


def _builds_on_itself(function: object) -> bool:
    """As `model = torch.compile(model)` does, when it is run again."""
    code = getattr(function, "__code__", None)
    return bool(code and set(definitions.names_in(code).stored) - _assigned_first(function))


_everywhere: dict[Hashable, Setups] = {}


def run_everywhere(function: Callable[[], object], key: Hashable) -> None:
    __tracebackhide__ = True
    earlier = _everywhere.get(key) if _builds_on_itself(function) else None
    setups = earlier or Setups(_EVERYWHERE)
    setups.add(function, with_surroundings=False)
    environment.run_everywhere(function, key)
    setups.add(object)  # For the settings as it leaves them, which a second run leaves too.
    _everywhere[key] = setups


def run_everywhere_so_far() -> list[Setups]:
    """A child has inherited code that it did not see being hashed."""
    for key in everywhere.registered.keys() - _everywhere.keys():
        _everywhere[key] = Setups(_EVERYWHERE)
        _everywhere[key].add(functools.partial(len, os.urandom(16)))
    return [_everywhere[key] for key in everywhere.registered]
