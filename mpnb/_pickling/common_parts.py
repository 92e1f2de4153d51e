"""Takes an item apart, so that a large argument which many items hold can travel just once."""

from collections.abc import Collection
from typing import Any

_MAX_PARTS = 64

# A tuple or list's type, or a dict's keys; and the parts that are not common, in order.
Rest = tuple[type | list[Any], list[Any]]


def parts_of(item: Any) -> list[Any]:
    """The arguments in an item, if it is a plain container of a few."""
    if type(item) in (tuple, list, dict) and len(item) <= _MAX_PARTS:
        return list(item.values() if type(item) is dict else item)
    return []


def without(item: Any, places: Collection[int]) -> Rest:
    shape = list(item) if type(item) is dict else type(item)
    return shape, [part for place, part in enumerate(parts_of(item)) if place not in places]


def join(rest: Rest, common: dict[int, Any]) -> Any:
    shape, parts = rest
    for place, part in common.items():
        parts.insert(place, part)
    return dict(zip(shape, parts, strict=True)) if isinstance(shape, list) else shape(parts)
