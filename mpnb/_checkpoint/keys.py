"""The key of a call, and those of its items."""

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from mpnb._checkpoint import data, fingerprint, libraries, surroundings
from mpnb._checkpoint.fingerprint import Fingerprint, Watched
from mpnb._checkpoint.results import Names
from mpnb._checkpoint.setups import Setups
from mpnb._pickling import definitions

_MAX_KEPT = 32
_REHASH_SECONDS = 1.0  # A call that is hashed as quickly as this is hashed again, to compare.


class ItemKey(NamedTuple):
    digest: bytes
    names: Names
    shared: Sequence[Watched]


class Keys:
    """Made at the call. Then one thread at a time may ask for items' keys."""

    def __init__(self, function: Callable[..., Any], setups: Sequence[Setups], steady: bool):
        """`steady` says that nothing changes between two items."""
        start = time.monotonic()
        self.call = _hash_call(function, setups)
        is_quick = time.monotonic() - start < _REHASH_SECONDS
        again = _hash_call(function, setups).parts if is_quick else self.call.parts
        self.unsteady = [
            title for title, each in self.call.parts.items() if again.get(title) != each
        ]
        self._surroundings = surroundings.Surroundings()
        self._used, around = self._surroundings.of_all_behind(self.call.libraries)
        self.parts = self._of_libraries(self._used, around) | self.call.parts
        self.shared = [each for found in (self.call, *around) for each in found.shared]
        self._definitions = {k: v for f in (self.call, *around) for k, v in f.definitions.items()}
        self._notebook = definitions.main_namespace().copy()
        self._steady = steady
        # What consecutive items tend to have in common.
        self._by_libraries: dict[frozenset[str], bytes] = {}
        self._by_definition: dict[int, Fingerprint] = {}
        self._names: dict[tuple[int, ...], Names] = {}
        self._bulks: dict[int, tuple[object, bytes]] = {}
        self._earlier_bulks: dict[int, tuple[object, bytes]] = {}

    def add(self, facts: Mapping[str, object]) -> None:
        for title, value in facts.items():
            self.parts |= Fingerprint().add(title, value).parts

    def of_item(self, item: object) -> ItemKey:
        found = _ItemFingerprint(self._of_definition, self.call)
        if self._steady:
            self._earlier_bulks, self._bulks = self._bulks, {}
            found.bulk_digest = self._bulk_digest
        found.add("the item", item)
        if (more := frozenset(found.libraries.difference(self._used))) not in self._by_libraries:
            parts = self._of_libraries(*self._surroundings.of_all_behind(more)) if more else {}
            self._by_libraries[more] = fingerprint.digest_of(parts)
        found.parts["libraries"] = self._by_libraries[more]
        if (ids := tuple(found.definitions)) not in self._names:
            every = self._definitions | found.definitions
            _keep(self._names, ids, Names(every.values()))
        return ItemKey(found.digest(), self._names[ids], found.shared)

    def _of_libraries(self, tops: list[str], around: list[Fingerprint]) -> dict[str, bytes]:
        found = Fingerprint().add("Python's version", tuple(sys.version_info[:2]))
        for top in tops:
            if (version := libraries.version(top)) is not None:
                found.add(f"the version of `{top}`", version)
        parts = found.parts
        for title, digest in (part for each in around for part in each.parts.items()):
            # They read the same globals as the call, under the same titles.
            parts[f"{title} "] = parts.get(f"{title} ", b"") + digest
        return parts

    def _of_definition(self, obj: Any) -> Fingerprint:
        if id(obj) not in self._by_definition:
            found = Fingerprint(self._notebook, self.call)
            found.bulk_digest = self._bulk_digest if self._steady else data.bulk_digest
            _keep(self._by_definition, id(obj), found.add("the item", obj))
        return self._by_definition[id(obj)]

    def _bulk_digest(self, obj: object) -> bytes:
        known = self._bulks.get(id(obj)) or self._earlier_bulks.get(id(obj))
        self._bulks[id(obj)] = known = known or (obj, data.bulk_digest(obj))
        return known[1]


class _ItemFingerprint(Fingerprint):
    """A class costs far more to hash than an instance, so each is hashed apart, and once."""

    def __init__(self, of_definition: Callable[[Any], Fingerprint], call: Fingerprint) -> None:
        super().__init__(beside=call)
        self._of_definition = of_definition

    def _definition(self, obj: Any) -> list[Any]:
        found = self._of_definition(obj)
        self.libraries |= found.libraries
        self.definitions |= found.definitions
        self.shared += found.shared
        return ["definition", found.digest()]


def _hash_call(function: Callable[..., Any], setups: Sequence[Setups]) -> Fingerprint:
    found = Fingerprint().add("the function", function)
    for each in setups:
        each.add_to(found)
    return found


def _keep(table: dict[Any, Any], key: object, value: object) -> None:
    if len(table) >= _MAX_KEPT:
        table.clear()
    table[key] = value
