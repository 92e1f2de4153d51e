"""In a child: which of the loaded units hold parts of each other."""

import gc
from typing import Any

from mpnb._notebook.detection import bulk
from mpnb._notebook.detection.immutables import is_immutable_kind
from mpnb._notebook.state import attributes
from mpnb._notebook.state.manifest import GLOBAL, Key
from mpnb._notebook.state.restore import Held, held
from mpnb._pickling import definitions
from mpnb._pickling.definitions import EMPTY

_MAX_SEARCHED = 100_000  # Objects.


def bound_value(key: Key) -> Any:
    if key.kind == GLOBAL:
        return definitions.namespace(key.owner).get(str(key.name), EMPTY)
    owner = definitions.known(key.owner)
    return owner and attributes.bindings(owner).get(key.name)


def names_bound_to(entry: Held) -> set[Key]:
    """The names that tasks have assigned to something that holds a part of this unit."""
    rebound = [key for key, other in held.items() if other.rebound is not None]
    data = data_in(entry) if rebound else set()
    return {key for key in rebound if not data.isdisjoint(reached([bound_value(key)]))}


def data_in(entry: Held) -> set[int]:
    if entry.baseline is None:
        return set()
    return {id(entry.value)} | {
        id(part)
        for part in entry.baseline.parts
        if type(part) in bulk.MUTABLE_CONTAINERS or hasattr(type(part), "shape")
    }


def reached(level: list[Any]) -> set[int]:
    """The ids of the objects that these refer to, nearest first."""
    seen: set[int] = set()
    while level and len(seen) < _MAX_SEARCHED:
        level = level[:_MAX_SEARCHED]
        kinds = {kind for kind in set(map(type, level)) if not is_immutable_kind(kind)}
        new = {id(each): each for each in level if type(each) in kinds and id(each) not in seen}
        seen.update(new)
        level = gc.get_referents(*new.values())
    return seen
