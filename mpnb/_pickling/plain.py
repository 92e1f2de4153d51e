"""*Plain* values travel as they are, so that a whole batch of them is pickled in one go.

One is a scalar, or a short tuple, list or dict of scalars. Pickling it runs none of the user's
code. A list or dict is copied first, so that it is neither changed later nor shared between items.
"""

import copy
import copyreg
import dataclasses
import itertools
import pickle
from collections.abc import Sequence
from typing import Any

from mpnb._pickling.encoder import ATOMS

NOT_PLAIN: Any = object()
SCALARS = set(ATOMS)  # `arrays` adds NumPy's numbers.

_CONTAINERS = frozenset({tuple, list, dict})
_MAX_PARTS = 64  # Looking through more takes longer than packing them.
_MAX_DEPTH = 8
_HOOKS = (
    *("__new__", "__slots__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"),
    *("__getnewargs__", "__getnewargs_ex__", "__del__"),
)
_joined = itertools.chain.from_iterable


def are_scalars(values: Sequence[Any]) -> bool:
    return SCALARS.issuperset(map(type, values))


def plain(value: Any) -> Any:
    """The value or its copy, or NOT_PLAIN."""
    kind = type(value)
    if kind not in _CONTAINERS or len(value) > _MAX_PARTS:
        return value if kind in SCALARS else NOT_PLAIN
    for part in value:
        if type(part) not in SCALARS or (kind is dict and type(value[part]) not in SCALARS):
            return NOT_PLAIN
    return value if kind is tuple else value.copy()


def all_plain(values: Sequence[Any]) -> bool:
    """Whether the values can be pickled together now, as they are.

    They may be nested a little, so long as no list or dict is in two places.
    """
    if not isinstance(values, list):  # A range, or an array of small items.
        return True
    allowance = _MAX_PARTS * len(values)
    mutable: list[Any] = []
    level: Sequence[Any] = values
    for _ in range(_MAX_DEPTH):
        kinds = _kinds(level)
        if kinds <= SCALARS:
            return len(set(map(id, mutable))) == len(mutable)
        if not kinds - SCALARS <= _CONTAINERS:
            return False
        if len(kinds) > 1:
            level = [each for each in level if type(each) in _CONTAINERS]
            mutable += [each for each in level if type(each) is not tuple]
        elif tuple not in kinds:
            mutable += level
        if (allowance := allowance - sum(map(len, level))) < 0:
            return False
        dicts = [each for each in level if type(each) is dict] if dict in kinds else ()
        level = [*_joined(level), *_joined(map(dict.values, dicts))]
    return False


def fields_of_dataclasses(values: Sequence[Any]) -> list[dict[str, Any]] | None:
    """The attributes of instances of one dataclass, if those are all that a pickle would hold."""
    kind = type(values[0]) if isinstance(values, list) and values else None
    if kind is None or not dataclasses.is_dataclass(kind) or len(_kinds(values)) > 1:
        return None
    is_usual = all(getattr(kind, name, None) is getattr(object, name, None) for name in _HOOKS)
    if not is_usual or type(kind) is not type or kind in copyreg.dispatch_table:
        return None
    fields = [each.__dict__ for each in values]
    return fields if all_plain(fields) else None


def dataclasses_from(kind: type, fields: Sequence[dict[str, Any]]) -> list[Any]:
    instances: list[Any] = list(map(object.__new__, itertools.repeat(kind, len(fields))))
    for instance, attributes in zip(instances, fields, strict=True):
        object.__setattr__(instance, "__dict__", attributes)
    return instances


def _kinds(values: Sequence[Any]) -> set[type]:
    kinds = list(map(type, values))
    is_uniform = kinds and kinds.count(kinds[0]) == len(kinds)  # Quicker than hashing each.
    return {kinds[0]} if is_uniform else set(kinds)


def frozen(values: Sequence[Any]) -> Sequence[Any]:
    """Values that are `all_plain`, out of reach of later changes to them."""
    if isinstance(values, list) and not are_scalars(values):
        return pickle.loads(pickle.dumps(values, 5))  # type: ignore[no-any-return]
    return copy.copy(values)
