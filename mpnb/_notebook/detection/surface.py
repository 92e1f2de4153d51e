"""Tells a change that the user made from one that a library made for itself.

Tokenizers, estimators and compiled models fill caches as they work. Those are undone like any other
change, but they deserve no notice.
"""

import functools
import itertools
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from mpnb._notebook import origins
from mpnb._notebook.detection import bulk
from mpnb._notebook.detection.changes import Baseline
from mpnb._notebook.detection.immutables import is_immutable
from mpnb._pickling import definitions
from mpnb._pickling.encoder import ATOMS

_MAX_PARTS = 10_000
_MAX_DATA = 100  # Of the arrays inside one value, and of a frame's columns, so many are looked at.
# Using one of these changes it only if that is the point. By module, so that none is imported.
_DATA_KINDS = {
    "builtins": ["bytearray"],
    "collections.abc": ["Iterator"],
    "numpy": ["ndarray"],
    "numpy.random": ["SeedSequence"],
}


class Surface:
    """What the user can see of a value: its items, layers, public settings and fitted state."""

    def __init__(self, value: Any, whole: Baseline) -> None:
        self._value, self._whole = value, whole
        self._parts, kinds = _parts_of(value), _data_kinds()
        data: list[Any] = [part for part in self._parts[1:] if issubclass(type(part), kinds)]
        kinds = _frame_kinds()
        data += [_Numbers(part) for part in self._parts if issubclass(type(part), kinds)]
        self._data = Baseline(data[:_MAX_DATA]) if data else None

    def shows_the_change(self) -> bool:
        """Call it once the value is known to have changed."""
        now = _parts_of(self._value)
        if list(map(id, now)) != list(map(id, self._parts)):
            return True
        if _is_data(self._value) or (
            self._data and self._data.is_known and not self._data.matches()
        ):
            return True
        return type(self._value) in bulk.CONTAINERS and all(map(_is_open, self._whole.met))


class _Numbers(NamedTuple):
    """Pickles as a frame's shape and numbers, since reading a frame may change its own pickle."""

    frame: Any

    def __reduce__(self) -> Any:
        frame = self.frame
        columns = itertools.islice(frame.items(), _MAX_DATA) if frame.ndim > 1 else [(0, frame)]
        arrays = [each.values for _, each in columns if each.dtype.kind in "biufc"]
        return tuple, ((frame.shape, [each for each in arrays if _is_data(each)]),)


def _frame_kinds() -> tuple[type, ...]:
    pandas = sys.modules.get("pandas")
    return (pandas.DataFrame, pandas.Series) if pandas else ()


def _data_kinds() -> tuple[type, ...]:
    places = [(sys.modules.get(module), names) for module, names in _DATA_KINDS.items()]
    return tuple(getattr(module, name) for module, names in places if module for name in names)


def _is_data(value: Any) -> bool:
    return issubclass(type(value), _data_kinds())


def _is_open(part: Any) -> bool:
    """Whether any change to it is the user's."""
    kind = type(part)
    is_users = kind in bulk.CONTAINERS or definitions.is_definition(kind)
    return is_users or is_immutable(part) or _is_data(part) or kind.__name__ == "PickleBuffer"


def _parts_of(value: Any) -> list[Any]:
    parts, seen = [value], set()
    for part in parts:  # It grows.
        if type(part) not in ATOMS and id(part) not in seen and len(parts) < _MAX_PARTS:
            seen.add(id(part))
            parts += _visible(part)
    return parts


def _visible(value: Any) -> Iterator[Any]:
    kind, torch = type(value), sys.modules.get("torch")
    is_module = torch and issubclass(kind, torch.nn.Module)
    if issubclass(kind, (*bulk.CONTAINERS,)):
        yield from itertools.islice(value, _MAX_PARTS)
        yield from (
            itertools.islice(dict.values(value), _MAX_PARTS) if isinstance(value, dict) else ()
        )
        yield from itertools.islice(reversed(value), 1) if isinstance(value, list | dict) else ()
    elif torch and issubclass(kind, torch.optim.Optimizer):
        yield value.param_groups
    elif is_module or hasattr(kind, "fit") or _is_record(kind):
        yield from value.children() if is_module else ()
        for name, setting in (vars(value) if kind.__dictoffset__ else {}).items():
            # A module's tensors are watched more closely, by `training`.
            if not (_is_cache(kind, name) or (is_module and type(setting) not in ATOMS)):
                yield setting


def _is_record(kind: type) -> bool:
    is_namespace = kind is types.SimpleNamespace or kind.__module__ == "argparse"
    is_users = definitions.is_definition(kind) or origins.is_users(sys.modules.get(kind.__module__))
    return is_namespace or is_users


def _is_cache(kind: type, name: str) -> bool:
    return name.startswith("_") or any(
        type(vars(base).get(name)) is functools.cached_property for base in kind.__mro__
    )
