"""An item's arguments as the ledger keeps them: small, and under their parameters' names."""

import contextlib
import datetime
import enum
import inspect
import itertools
import pathlib
import sys
import types
from collections.abc import Callable, Sized
from typing import Any, NamedTuple

from mpnb._pickling.diagnose import short_repr
from mpnb._pickling.plain import SCALARS

_MAX_PARTS = 64
_MAX_SCALAR_BYTES = 300
_DATA = tuple, range, type, enum.Enum, pathlib.PurePath, datetime.date, types.SimpleNamespace


class Arguments(NamedTuple):
    """The item of an `apply` that has keywords, or arguments that are not scalars."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Summary(str):
    """Stands for a value that is too large to keep."""

    def __repr__(self) -> str:
        return str(self)


class Parameters(NamedTuple):
    names: tuple[str, ...] = ()
    is_star: bool = True  # Whether an item is a sequence of arguments, or a single one.

    @classmethod
    def of(cls, function: Callable[..., Any], is_star: bool) -> "Parameters":
        names: list[str] = []
        with contextlib.suppress(Exception):  # Many built-in functions have no signature.
            every = inspect.signature(function).parameters.values()
            names = [each.name for each in every if each.kind <= each.POSITIONAL_OR_KEYWORD]
        return cls(tuple(names), is_star)

    def name(self, item: Any) -> dict[str, Any]:
        if not self.is_star and type(item) is dict:
            return {str(key): value for key, value in item.items()}
        if type(item) is not Arguments:
            is_spread = self.is_star and isinstance(item, tuple | list)
            item = Arguments(tuple(item) if is_spread else (item,), {})
        unnamed = (f"arg{place}" for place in itertools.count(len(self.names)))
        names = itertools.chain(self.names, unnamed)
        return {**dict(zip(names, item.args, strict=False)), **item.kwargs}


def abridge(item: Any, is_small: bool, with_reprs: bool = True, depth: int = 2) -> Any:
    """A copy in which a `Summary` stands for each part that is not small, plain data.

    `is_small` says that the whole item is known to be.
    """
    kind = type(item)
    if kind in SCALARS:
        return item if sys.getsizeof(item) <= _MAX_SCALAR_BYTES else Summary(short_repr(item))
    if kind is Summary:
        return item
    if kind is Arguments:
        return Arguments(*(abridge(part, is_small, with_reprs) for part in item))
    if kind in (dict, tuple, list) and depth and len(item) <= _MAX_PARTS:
        values = item.values() if kind is dict else item
        parts = [abridge(part, is_small, with_reprs, depth - 1) for part in values]
        return dict(zip(item, parts, strict=True)) if kind is dict else kind(parts)
    if is_small and (hasattr(kind, "__dataclass_fields__") or isinstance(item, _DATA)):
        return item
    with contextlib.suppress(Exception):
        if isinstance(shape := getattr(item, "shape", None), tuple) and (shape or not with_reprs):
            return Summary(f"{kind.__name__}{list(shape)}")
        if isinstance(item, Sized) and len(item) > _MAX_PARTS:
            return Summary(f"{kind.__name__}[{len(item)}]")
    return Summary(short_repr(item) if with_reprs else kind.__name__)
