"""The key of a call, and those of its items."""

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from mpnb._checkpoint import data, fingerprint, libraries, surroundings
from mpnb._checkpoint.fingerprint import Fingerprint, Watched
from mpnb._checkpoint.results import Names
from mpnb._pickling import definitions

_MAX_KEPT = 32
_REHASH_SECONDS = 1.0  # A call that is hashed as quickly as this is hashed again, to compare.


class ItemKey(NamedTuple):
    digest: bytes
    names: Names
    shared: Sequence[Watched]


class Keys:
    """Made at the call. Then one thread at a time may ask for items' keys."""

    def __init__(self, hash_call: Callable[[], Fingerprint], steady: bool) -> None:
        """`steady` says that nothing changes between two items."""
        start = time.monotonic()
        self._call = call = hash_call()
        is_quick = time.monotonic() - start < _REHASH_SECONDS
        again = hash_call().parts if is_quick else call.parts
        self.unsteady = [title for title, each in call.parts.items() if again.get(title) != each]
        self._surroundings = surroundings.Surroundings()
        self._used, around = self._surroundings.of_all_behind(call.libraries)
        self._queried = Fingerprint(beside=call)
        self._queried.follow(*(place for query in call.queries for place in query()))
        self.parts = self._of_libraries(self._used, around) | call.parts
        self.shared = [each for found in (call, *around) for each in found.shared]
        self._definitions = [obj for each in (call, *around) for obj in each.definitions.values()]
        self._notebook = definitions.main_namespace().copy()
        # What consecutive items tend to have in common.
        self._recent = data.RecentDigests() if steady else None
        self._by_libraries: dict[frozenset[str], bytes] = {}
        self._by_part: dict[int, Fingerprint] = {}
        self._names: dict[tuple[int, ...], Names] = {}

    def add(self, facts: Mapping[str, object]) -> None:
        for title, value in facts.items():
            self.parts |= Fingerprint().add(title, value).parts

    def of_item(self, item: object) -> ItemKey:
        found = _ItemFingerprint(self._of_part, self._call)
        if self._recent:
            self._recent.next_item()
            found.digest_if_bulk = self._recent
        found.add("the item", item)
        if (more := frozenset(found.libraries.difference(self._used))) not in self._by_libraries:
            parts = self._of_libraries(*self._surroundings.of_all_behind(more)) if more else {}
            self._by_libraries[more] = fingerprint.digest_of(parts)
        found.parts["libraries"] = self._by_libraries[more]
        if (ids := tuple(found.definitions)) not in self._names:
            _keep(self._names, ids, Names([*self._definitions, *found.definitions.values()]))
        return ItemKey(found.digest(), self._names[ids], found.shared)

    def _of_libraries(self, tops: list[str], around: list[Fingerprint]) -> dict[str, bytes]:
        found = Fingerprint().add("Python's version", tuple(sys.version_info[:2]))
        for top in tops:
            if (version := libraries.version(top)) is not None:
                found.add(f"the version of `{top}`", version)
        for each in [*around, self._queried] if "pandas" in tops else around:
            for title, digest in each.parts.items():
                # A space keeps them apart from the call's own parts, which may have these titles.
                found.parts[f"{title} "] = found.parts.get(f"{title} ", b"") + digest
        return found.parts

    def _of_part(self, obj: Any) -> Fingerprint:
        if (found := self._by_part.get(id(obj))) is None:
            found = Fingerprint(self._notebook, self._call)
            found.digest_if_bulk = self._recent or data.digest_if_bulk
            found.add("the item", obj)
            if self._recent or not data.is_frame(obj):
                _keep(self._by_part, id(obj), found)
        return found


class _ItemFingerprint(Fingerprint):
    """Classes, functions and frames cost much and recur, so each is hashed apart, and once."""

    def __init__(self, of_part: Callable[[Any], Fingerprint], call: Fingerprint) -> None:
        super().__init__(beside=call)
        self._of_part = of_part

    def _parts_of(self, obj: Any) -> list[Any]:
        return self._definition(obj) if data.is_frame(obj) else super()._parts_of(obj)

    def _definition(self, obj: Any) -> list[Any]:
        found = self._of_part(obj)
        self.libraries |= found.libraries
        self.definitions |= found.definitions
        self.shared += found.shared
        return ["apart", found.digest()]


def _keep(table: dict[Any, Any], key: object, value: object) -> None:
    if len(table) >= _MAX_KEPT:
        table.clear()
    table[key] = value
