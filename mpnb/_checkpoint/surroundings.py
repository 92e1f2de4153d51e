"""The part of a key that no global leads to: libraries' settings, and patches to libraries."""

import contextlib
import importlib
import sys
import weakref
from collections.abc import Collection

from mpnb._checkpoint import libraries, reach
from mpnb._checkpoint.fingerprint import Fingerprint
from mpnb._notebook.surroundings import environment

_ANY = ""  # For a library that may be used without being named, as `json` is by many.


class Surroundings:
    """As they were when this was made."""

    def __init__(self) -> None:
        self._found = {_ANY: Fingerprint().add("the warnings filter", libraries.raised_warnings())}
        for top in filter(sys.modules.__contains__, libraries.with_settings()):
            self._read_settings(top)
        for top, title, value in libraries.patches():
            self._found.get(top, self._found[_ANY]).add(title, value)
        for top, place in reach.effects_of_modules():
            self._found.get(top, self._found[_ANY]).follow(place)

    def _read_settings(self, top: str) -> None:
        found = Fingerprint()
        for title, value in libraries.settings_of(top):
            found.add(title, value)
        self._found[top] = found

    def of(self, tops: Collection[str]) -> list[Fingerprint]:
        return [found for top, found in sorted(self._found.items()) if top in (_ANY, *tops)]

    def of_all_behind(self, tops: Collection[str]) -> tuple[list[str], list[Fingerprint]]:
        """These libraries with all that they lead to, and the surroundings of those."""
        used: list[str] = []
        while used != (more := libraries.with_requirements({*tops, *used, *self._named_by(used)})):
            used = more
            for top in set(used).intersection(libraries.with_settings()) - self._found.keys():
                # Or a key would depend on whether something else had imported it.
                with contextlib.suppress(ImportError):
                    importlib.import_module(top)
                    self._read_settings(top)
        return used, self.of(used)

    def _named_by(self, tops: Collection[str]) -> set[str]:
        return set().union(*(each.libraries for each in self.of(tops)))


_latest: weakref.WeakKeyDictionary[environment.Environment, Surroundings]
_latest = weakref.WeakKeyDictionary()


def current() -> Surroundings:
    """The same object for as long as nothing changes, since a loop of broadcasts asks for it."""
    around = environment.current()
    if around not in _latest:
        _latest[around] = Surroundings()
    return _latest[around]
