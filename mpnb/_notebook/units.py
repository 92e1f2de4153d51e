"""A unit is one packed value of the notebook's. This says how to tell that it has changed."""

import abc
import collections
import contextlib
import enum
import functools
import hashlib
import operator
import pickle
import pkgutil
import sys
import types
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from mpnb._notebook.immutables import is_immutable
from mpnb._notebook.tables import Outline, flat_containers
from mpnb._os import segments
from mpnb._pickling import definitions
from mpnb._pickling.encoder import ATOMS, Encoder, Travel
from mpnb._pickling.glossary import Glossary

Check = Callable[[], bool]

_SPILL_FROM = 1 << 16
OUTLINE_FROM = 1 << 11  # Bytes of pickle.
_MUTABLE = (list, dict, set, bytearray, collections.deque)


def unchanged(mapping: Mapping[Any, Any]) -> Check:
    """A check that a mapping still holds the very same objects."""
    values = list(mapping.values())
    size = len(values)
    return lambda: len(mapping) == size and all(map(operator.is_, list(mapping.values()), values))


class Home(NamedTuple):
    """Where one of the user's modules keeps an object. It unpickles as that module's object."""

    module: str
    name: str

    def __reduce__(self) -> Any:
        return pkgutil.resolve_name, (f"{self.module}:{self.name}",)


# By id. After `from config import settings`, both names must still mean one object in a child.
homes: dict[int, Home] = {}


class Unit:
    """One value, packed. It holds everything that the packed form refers to."""

    def __init__(
        self, value: Any, options: Mapping[str, bool], fixed: bool = False, home: Home | None = None
    ) -> None:
        self.value = value
        self.home = home
        self.mutable = not (fixed or home or is_immutable(value))
        self.options = options
        encoder = Encoder(Travel.STARTED, **options)
        self.packed = encoder.pack(home or value)
        self.handles = encoder.handles
        self.snapshots = encoder.snapshots
        self.definitions = encoder.definitions
        self.version: object = None
        self._newer: object = None
        # One large array or tensor needs no pickling to be checked.
        layout = _layout(value) if len(self.snapshots) == 1 else None
        self._layout = layout if layout and layout[0] == self.snapshots[0].original else None
        self._wire: Any = None
        self._may_have_tables = len(self.packed[0]) >= OUTLINE_FROM
        self._outline: Outline | None = None
        self._parts: dict[int, Any] | None = None

    def matches(self, value: Any) -> bool:
        if not self.mutable:
            return value is self.value
        if self._layout and self._layout == _layout(value):
            snapshot = self.snapshots[0]
            if snapshot.equals(snapshot.original, lasting=True):
                return True
        if self._newer is not None:
            return False
        with contextlib.suppress(Exception):
            if self._outline and self._outline.matches(value):
                return True
        return self._pickles_the_same(value)

    def _pickles_the_same(self, value: Any) -> bool:
        self._outline = outline = None
        if self._may_have_tables:
            # Before the comparison, so that no change can come between the two.
            outline = Outline.of(value, functools.partial(_pack, self.options))
            self._may_have_tables = outline is not None
        encoder = Encoder(Travel.STARTED, **self.options)
        with contextlib.suppress(Exception):
            if encoder.pack(value) == self.packed:
                self._outline = outline
                return True
        self._newer = encoder.snapshots  # For the unit that replaces this one.
        return False

    @property
    def is_heavy(self) -> bool:
        return bool(self.handles) or len(self.packed[0]) >= _SPILL_FROM

    def digest(self) -> bytes:
        return hashlib.blake2b(pickle.dumps(self.packed), digest_size=16).digest()

    def wire(self) -> Any:
        """The packed form; or, if that is large, the name of a block that holds it."""
        if self._wire is None:
            self._wire = self.packed
            data = pickle.dumps(self.packed, 5)
            if len(data) >= _SPILL_FROM:
                block = segments.store_bytes(data)
                self.handles[block.handle.key] = block.handle
                self._wire = block.name
        return self._wire

    def mutable_parts(self) -> Collection[int]:
        if self._parts is None:
            is_large = len(self.packed[0]) >= _SPILL_FROM
            closed = Glossary(flat_containers(self.value)) if is_large else None
            reached = Encoder(Travel.STARTED, **self.options).visit(self.value, closed)
            self._parts = {id(part): part for part in reached if _can_be_aliased(part)}
        return self._parts


def _pack(options: Mapping[str, bool], value: Any, tables: Glossary) -> object:
    return Encoder(Travel.STARTED, **options).pack(value, tables)


def _layout(value: Any) -> tuple[Any, ...] | None:
    """The address of a plain contiguous array or tensor, and all else that a pickle would hold."""
    kind = type(value)
    if kind is getattr(sys.modules.get("numpy"), "ndarray", None) and value.flags.forc:
        return value.__array_interface__["data"][0], value.shape, value.strides, value.dtype
    if kind is getattr(sys.modules.get("torch"), "Tensor", None):
        dressed = value.requires_grad or value.__dict__ or value.is_nested or value.is_quantized
        if not dressed and str(value.layout) == "torch.strided" and value.is_contiguous():
            return value.data_ptr(), value.shape, value.stride(), value.dtype
    return None


def _can_be_aliased(part: Any) -> bool:
    if type(part) in ATOMS or type(part) is tuple:
        return False
    if isinstance(part, _MUTABLE) or type(part) is object:
        return True
    is_dtype = any(base.__name__ == "dtype" for base in type(part).__mro__)
    return not (is_dtype or is_immutable(part))


def is_fixed(obj: Any, name: str | int, value: Any) -> bool:
    """Whether an attribute is part of the definition itself, and not data that it holds."""
    if isinstance(name, str) and name not in ("__defaults__", "__kwdefaults__"):
        internal = name.startswith("_") and name.endswith("_")
        if internal or name == "_abc_impl" or isinstance(obj, enum.EnumType):
            return True
    return is_immutable(value)


def checks_for(obj: Any) -> list[Check]:
    if isinstance(obj, abc.ABCMeta):
        registrations = abc.get_cache_token()
        return [unchanged(vars(obj)), lambda: abc.get_cache_token() == registrations]
    if not isinstance(obj, types.FunctionType):
        return [unchanged(vars(obj))]
    code, defaults, keywords = obj.__code__, obj.__defaults__, obj.__kwdefaults__
    attributes, size = vars(obj), len(vars(obj))
    checks: list[Check] = [
        lambda: (
            obj.__code__ is code
            and obj.__defaults__ is defaults
            and obj.__kwdefaults__ is keywords
            and len(attributes) == size
        )
    ]
    if attributes:
        checks.append(unchanged(attributes))
    if cells := obj.__closure__:
        values = list(map(definitions.cell_value, cells))
        checks.append(lambda: all(map(operator.is_, map(definitions.cell_value, cells), values)))
    return checks
