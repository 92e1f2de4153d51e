"""The forms in which an item or a result travels, cheapest first.

- A *plain* value goes as it is, so that a whole batch is pickled in one go. It is an atom, or a
  short tuple, list or dict of atoms. A list or dict is copied first, so that it is neither changed
  later nor shared between two items.
- A bytearray is a pickle that needs only its batch's glossary.
- `Boxed` holds anything else.
"""

import sys
from collections.abc import Iterable, Sequence
from gc import get_referents  # A container's parts, at the speed of C. It may skip keys of `str`.
from typing import Any, NamedTuple

from mpnb._wire.encoder import ATOMS
from mpnb._wire.regions import Table

NOT_PLAIN: Any = object()

_FLAT: dict[type, Any] = {tuple: None, list: list.copy, dict: dict.copy}
_MAX_PARTS = 64  # Looking through more takes longer than packing them.


class Boxed(NamedTuple):
    data: bytes
    table: Table | None = None
    extra: int | None = None  # For an item: the number of its definitions in the batch's `extras`.


PACKED = frozenset({bytearray, Boxed})


def are_atoms(values: Sequence[Any]) -> bool:
    return ATOMS.issuperset(map(type, values))


def plain(value: Any) -> Any:
    """The value or its copy, or NOT_PLAIN."""
    kind = type(value)
    if kind not in _FLAT or len(value) > _MAX_PARTS:
        return value if kind in ATOMS else NOT_PLAIN
    for part in get_referents(value) if kind is dict else value:
        if type(part) not in ATOMS:
            return NOT_PLAIN
    return value if kind is tuple else value.copy()


def as_sequence(iterable: Iterable[Any]) -> Sequence[Any]:
    """The items of a map. A NumPy array of numbers or of short rows travels in slices."""
    if type(iterable) is getattr(sys.modules.get("numpy"), "ndarray", None):
        from mpnb._wire import arrays

        if arrays.has_small_items(iterable):
            return iterable  # type: ignore[return-value]
    return iterable if type(iterable) in (range, list, tuple) else list(iterable)  # type: ignore[return-value]


def all_plain(values: Sequence[Any]) -> Sequence[Any] | None:
    """`plain` for values of one kind, at the speed of C. None if that can't be done."""
    if type(values) is range:
        return values
    if not isinstance(values, list | tuple):  # An array, from `as_sequence`.
        return values.copy()  # type: ignore[attr-defined,no-any-return]
    if not values or plain(values[0]) is NOT_PLAIN:
        return None
    kinds, kind = list(map(type, values)), type(values[0])
    if kinds.count(kind) < len(kinds):
        return values if ATOMS.issuperset(kinds) else None
    if kind in ATOMS:
        return values
    if sum(map(len, values)) > _MAX_PARTS * len(values) or not are_atoms(get_referents(*values)):
        return None
    return values if kind is tuple else list(map(_FLAT[kind], values))
