"""Tells a change that the user made from one that a library made for itself.

Tokenizers, estimators and compiled models fill caches as they work. Those are undone like any other
change, but they deserve no notice.
"""

import itertools
import sys
from collections.abc import Iterator
from typing import Any

from mpnb._notebook.detection import bulk
from mpnb._notebook.detection.changes import Baseline
from mpnb._notebook.detection.immutables import is_immutable
from mpnb._pickling import definitions
from mpnb._pickling.encoder import ATOMS

_MAX_PARTS = 10_000


class Surface:
    """What the user can see of a value: its items, layers, public settings and fitted state."""

    def __init__(self, value: Any, whole: Baseline) -> None:
        self._value, self._whole = value, whole
        self._parts = _parts_of(value)

    def shows_the_change(self) -> bool:
        """Call it once the value is known to have changed."""
        now = _parts_of(self._value)
        if list(map(id, now)) != list(map(id, self._parts)):
            return True
        is_container = type(self._value) in bulk.CONTAINERS
        return _is_bytes(self._value) or (is_container and all(map(_is_open, self._whole.met)))


def _is_bytes(value: Any) -> bool:
    array = getattr(sys.modules.get("numpy"), "ndarray", bytearray)
    return issubclass(type(value), (bytearray, array))


def _is_open(part: Any) -> bool:
    """Whether any change to it is the user's."""
    kind = type(part)
    is_users = kind in bulk.CONTAINERS or definitions.is_definition(kind)
    return is_users or is_immutable(part) or _is_bytes(part) or kind.__name__ == "PickleBuffer"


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
    elif is_module or hasattr(kind, "fit") or definitions.is_definition(kind):
        yield from value.children() if is_module else ()
        for name, setting in (vars(value) if kind.__dictoffset__ else {}).items():
            # A module's tensors are watched more closely, by `training`.
            if not (name.startswith("_") or (is_module and type(setting) not in ATOMS)):
                yield setting
