"""What a capture tells its receiver."""

from typing import Any, NamedTuple

from mpnb._notebook.state.units import Wire
from mpnb._pickling import definitions

GLOBAL, ATTRIBUTE = "global", "attribute"
FIXED = ""  # The name of all those attributes of a definition that hold no mutable data.


class Key(NamedTuple):
    """Where a unit belongs."""

    kind: str
    owner: int  # The token of a namespace or of a definition.
    name: str | int  # A closure variable's is its index.

    @property
    def title(self) -> str:
        if self == ROOT:
            return "the function or its arguments"
        if self.kind == GLOBAL:
            return f"`{self.name}`"
        owner: Any = definitions.known(self.owner)
        if isinstance(self.name, int):
            return f"`{owner.__code__.co_freevars[self.name]}`"
        return f"`{getattr(owner, '__qualname__', 'a definition')}.{self.name}".rstrip(".") + "`"


ROOT = Key("root", definitions.MAIN, "")  # The object that was captured.


class Group(NamedTuple):
    """Units in one pickle, since they have objects in common. Several are pickled as a list."""

    versions: dict[Key, object]
    wire: Wire


class Skeleton(NamedTuple):
    wire: Wire
    constants: list[Key]  # What its code reads that can be assigned before anything else.


class Manifest(NamedTuple):
    skeletons: dict[int, Skeleton]
    groups: list[Group]  # In the order in which to load them.
    absent: list[Key]  # Globals that the code names and the notebook can't give.
    assigned: frozenset[Key]  # Globals that the code assigns.
    imports: list[str]
    sources: dict[str, list[str]]
