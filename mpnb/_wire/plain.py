"""Values so simple that a whole batch of them can be pickled in one go.

They are atoms, and tuples and dicts of atoms. A dict is copied first, so that it is neither changed
later nor shared between two items.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from mpnb._wire.encoder import ATOMS

NOT_PLAIN: Any = object()

_all_atoms = ATOMS.issuperset
_joined = itertools.chain.from_iterable


def are_atoms(values: Sequence[Any]) -> bool:
    return _all_atoms(map(type, values))


def plain(value: Any) -> Any:
    """The value or its copy, or NOT_PLAIN."""
    kind = type(value)
    if kind in ATOMS or (kind is tuple and _all_atoms(map(type, value))):
        return value
    if kind is dict and _all_atoms(map(type, (*value.values(), *value))):
        return value.copy()
    return NOT_PLAIN


def all_plain(values: Sequence[Any]) -> Sequence[Any] | None:
    """`plain` for values of one kind, at the speed of C. None if that can't be done."""
    if type(values) is range:
        return values
    kinds = set(map(type, values))
    if kinds <= ATOMS or (kinds == {tuple} and _all_atoms(map(type, _joined(values)))):
        return values
    if kinds == {dict}:
        parts = itertools.chain(_joined(map(dict.values, values)), _joined(values))
        if _all_atoms(map(type, parts)):
            return list(map(dict.copy, values))
    return None
