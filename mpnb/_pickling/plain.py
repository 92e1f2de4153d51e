"""The forms in which an item or a result travels, cheapest first.

- A *plain* value goes as it is, so that a whole batch is pickled in one go. It is a scalar, or a
  short tuple, list or dict of scalars. A list or dict is copied first, so that it is neither
  changed later nor shared between two items.
- A bytearray is a pickle that needs only its batch's glossary.
- `Boxed` holds anything else.
"""

import copy
import io
import itertools
import pickle
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from mpnb._pickling.encoder import ATOMS
from mpnb._pickling.regions import Table

NOT_PLAIN: Any = object()
SCALARS = set(ATOMS)  # `arrays` adds NumPy's numbers.

_CONTAINERS = frozenset({tuple, list, dict})
_MAX_PARTS = 64  # Looking through more takes longer than packing them.
_MAX_DEPTH = 8
_MANY = 1000
_joined = itertools.chain.from_iterable


class Boxed(NamedTuple):
    data: bytes
    table: Table | None = None
    extra: int | None = None  # For an item: the number of its definitions in the batch's `extras`.


PACKED = frozenset({bytearray, Boxed})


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


def as_sequence(iterable: Any) -> Sequence[Any]:
    """As good as `list(iterable)`. An array of numbers or of short rows travels in slices."""
    if type(iterable) is getattr(sys.modules.get("numpy"), "ndarray", None):
        from mpnb._pickling import arrays

        if arrays.has_small_items(iterable):
            return iterable.copy() if iterable.ndim == 1 else iterable  # type: ignore[no-any-return]
    return iterable if type(iterable) is range else list(iterable)


def all_plain(values: Sequence[Any]) -> bool:
    """Whether the values can be pickled together now, as they are.

    They may be nested a little, so long as no list or dict is in two places.
    """
    if not isinstance(values, list):  # A range, or an array from `as_sequence`.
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


class _NumberPickler(pickle.Pickler):
    def reducer_override(self, obj: object) -> NoReturn:
        raise pickle.PicklingError("it is not a number")


@dataclass
class Numbers:
    """A list of numbers that is already pickled. It arrives as that list."""

    count: int
    data: bytes

    def __len__(self) -> int:
        return self.count

    def __reduce__(self) -> Any:
        return pickle.loads, (self.data,)


def as_numbers(values: Sequence[Any]) -> Numbers | None:
    """For a long list of numbers, pickling is also the quickest way to see that it is one."""
    if type(values) is not list or len(values) < _MANY or type(values[0]) not in (int, float):
        return None
    pickler = _NumberPickler(file := io.BytesIO(), 5)
    try:
        pickler.dump(values)
    except (pickle.PicklingError, RecursionError):
        return None
    # The memo holds the list, and any text or container in it.
    return Numbers(len(values), file.getvalue()) if len(pickler.memo.copy()) == 1 else None


def _kinds(values: Sequence[Any]) -> set[type]:
    kinds = list(map(type, values))
    is_uniform = kinds and kinds.count(kinds[0]) == len(kinds)  # Quicker than hashing each.
    return {kinds[0]} if is_uniform else set(kinds)


def frozen(values: Sequence[Any]) -> Sequence[Any]:
    """Values that are `all_plain`, out of reach of later changes to them."""
    if isinstance(values, list) and not are_scalars(values):
        return pickle.loads(pickle.dumps(values, 5))  # type: ignore[no-any-return]
    return copy.copy(values)
