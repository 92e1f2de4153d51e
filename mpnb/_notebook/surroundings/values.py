"""The objects that modules and library settings hold, packed with the cell code that they use."""

import argparse
import contextlib
import dataclasses
import enum
import errno
import itertools
import operator
import pickle
import socket
import sys
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from mpnb._notebook import origins
from mpnb._notebook.detection.changes import Baseline, Check
from mpnb._notebook.state import capture, units
from mpnb._notebook.state.units import Unit, Wire
from mpnb._notebook.surroundings import places
from mpnb._os.handles import Handle
from mpnb._pickling import definitions, diagnose, encoder
from mpnb._pickling.encoder import ATOMS

_INLINE_BELOW = 1 << 12  # Bytes.
_serials = itertools.count()
_by_id: "weakref.WeakValueDictionary[int, Value]" = weakref.WeakValueDictionary()
_displaced: dict[tuple[str, str], object] = {}


class Author(enum.Enum):
    """Who has run in a child, which decides what becomes of the changes found there."""

    TASK = "they are undone"
    SETUP = "they last until the notebook changes the same thing"
    START_UP = "imports and `everywhere` code ran in the notebook too, so what it sends prevails"


class Unsendable(Exception):
    """It carries the end of a sentence about the value."""


def pack_atom(obj: object) -> bytes | None:
    is_small = type(obj) in ATOMS and sys.getsizeof(obj) < _INLINE_BELOW
    return pickle.dumps(obj) if is_small else None


class Value:
    """One object. It keeps its serial number for as long as any place holds it."""

    def __init__(self, obj: Any) -> None:
        self.obj = obj
        self.serial = next(_serials)
        self.version = 0
        self.is_lost = False  # The last try to pack it failed.
        self._pack()

    @staticmethod
    def of(obj: Any) -> "Value":
        value = _by_id.get(id(obj))
        if value is None:
            value = _by_id[id(obj)] = Value(obj)
        else:
            value.refresh()
        return value

    def _pack(self) -> None:
        with self._as_unsendable():
            self.unit = _unit_of([self.obj])
        self._pack_code()
        self.plain_parts: list[Any] | None = None
        self.has_tensors = bool(self.unit.snapshots)
        if self.unit.mutable and not self.has_tensors:
            baseline = Baseline(self.obj)
            self.plain_parts = plain_parts(baseline)
            self.has_tensors = bool(baseline.private_tensors())
            with self._as_unsendable():
                if any(isinstance(part, socket.socket) for part in baseline.parts):
                    raise pickle.PicklingError("all workers would talk over its one socket")

    def _pack_code(self) -> None:
        self.code: capture.Capture | None = None
        if needed := self.unit.definitions:
            with self._as_unsendable():
                self.code = capture.capture_definitions(needed, optional=bool, remember=True)

    @contextlib.contextmanager
    def _as_unsendable(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.is_lost = True
            if isinstance(error, MemoryError) or getattr(error, "errno", 0) == errno.EMFILE:
                raise
            kind, cause = type(self.obj).__qualname__, diagnose.summarize(error)
            raise Unsendable(f"is a `{kind}` that can't be sent ({cause})") from None

    def matches(self) -> bool:
        return self.unit.matches(self.obj)

    def is_current(self) -> bool:
        return self.unit.matches(self.obj) and self.has_current_code()

    def has_current_code(self) -> bool:
        return self.code is None or self.code.is_current()

    def refresh(self) -> None:
        if self.is_lost or not self.unit.matches(self.obj):
            self.version, self.is_lost = self.version + 1, False
            self._pack()
        elif not self.has_current_code():
            self._pack_code()


def is_record(obj: object) -> bool:
    """Whether it is the user's own kind of object, and all its state is in its `__dict__`."""
    kind = type(obj)
    if kind in (types.SimpleNamespace, argparse.Namespace):
        return True
    methods = "__new__", "__reduce__", "__reduce_ex__", "__getstate__"
    return (
        all(getattr(kind, name) is getattr(object, name) for name in methods)
        and hasattr(obj, "__dict__")
        and not any(vars(base).get("__slots__") for base in kind.__mro__)
        and (
            dataclasses.is_dataclass(kind)
            or definitions.is_definition(kind)
            or origins.is_users(sys.modules.get(kind.__module__))
        )
    )


def plain_parts(baseline: Baseline) -> list[Any] | None:
    """Its mutable parts, if it is small and they are all built-in containers and records."""
    if baseline.pickle_bytes >= _INLINE_BELOW or baseline.generators or not baseline.is_known:
        return None
    is_plain = all(type(part) in (dict, list, set) or is_record(part) for part in baseline.parts)
    return baseline.parts if is_plain else None


class Watch:
    """Tells quickly that none of many values has changed. False means only that one may have."""

    def __init__(
        self, values: list[tuple[list[Any] | None, Check]], more: Iterable[Any] = ()
    ) -> None:
        """Each value is given as its plain parts, if it has those, and as a check."""
        parts = [part for found, _ in values for part in found or ()]
        records = places.Mapped(
            vars, (part for part in parts if type(part) not in (dict, list, set))
        )
        containers = [*(part for part in parts if type(part) in (dict, list, set)), *records]
        views = [view for each in containers for view in places.views(each)]
        self._contents = places.Contents([*more, records, *views])
        self._checks = [check for found, check in values if found is None]

    def is_same(self) -> bool:
        return self._contents.is_same() and all(map(operator.call, self._checks))


class Group(NamedTuple):
    """Values that have a mutable part in common, such as a model and its optimizer."""

    versions: dict[int, int]  # By serial number, in the order of the list that `wire` holds.
    wire: Wire
    digest: bytes | None  # Unless it is large: a receiver may find that it has the same already.
    code: list[bytes]
    sizes: dict[int, int]  # Of the members that are built-in containers.

    def load(self, watched: list[Any] | None = None) -> list[Any]:
        loaded = units.load(self.wire, watched)
        return loaded if len(self.versions) > 1 else [loaded]  # type: ignore[no-any-return]

    def equals(self, objects: list[Any]) -> bool:
        try:
            return self.digest is not None and _unit_of(objects).digest() == self.digest
        except Exception:
            return False


def _unit_of(objects: list[Any]) -> Unit:
    return Unit(objects if len(objects) > 1 else objects[0], {"own_cuda": True})


class PackedGroup:
    """A group, and all that must be held for it to be loaded."""

    def __init__(self, members: list[Value], earlier: "PackedGroup | None" = None) -> None:
        versions = {each.serial: each.version for each in members}
        if len(members) == 1:
            self.unit: Unit = members[0].unit
        elif earlier and earlier.group.versions == versions:
            self.unit = earlier.unit
        else:
            self.unit = _unit_of([each.obj for each in members])
        self.code = [each.code for each in members if each.code]
        digest = None if self.unit.is_heavy else self.unit.digest()
        sizes = {
            each.serial: len(each.obj) for each in members if type(each.obj) in (dict, list, set)
        }
        self.group: Group = Group(
            versions, self.unit.wire, digest, [each.payload for each in self.code], sizes
        )

    @property
    def handles(self) -> list[Handle]:
        return [*self.unit.handles.values(), *(h for code in self.code for h in code.handles)]


def grouped(values: Iterable[Value]) -> list[list[Value]]:
    groups = {value: [value] for value in values}
    owners: dict[int, Value] = {}
    for value in [value for value in groups if value.unit.mutable]:
        parts = value.unit.parts
        for other in {owners[part] for part in owners.keys() & parts}:
            if groups[other] is not groups[value]:
                merged = sorted(groups[other] + groups[value], key=lambda each: each.serial)
                groups.update(dict.fromkeys(merged, merged))
        owners.update(dict.fromkeys(parts, value))
    return list({id(group): group for group in groups.values()}.values())


def note_displaced(module: str, name: object, old: object) -> None:
    if type(old) is types.BuiltinFunctionType:
        _displaced.setdefault((module, str(name)), old)


def _builtin(module: str, name: str) -> object:
    return _displaced.get((module, name)) or getattr(__import__(module, fromlist=[name]), name)


def _reduce_builtin(_: encoder.Encoder, function: types.BuiltinFunctionType) -> Any:
    """After `old, time.time = time.time, patched`, pickle no longer finds `old` by its name."""
    module, name = function.__module__, function.__name__
    if not isinstance(function.__self__, types.ModuleType) or module not in sys.modules:
        return NotImplemented
    now = vars(sys.modules[module]).get(name, function)
    if now is function:
        return NotImplemented
    note_displaced(module, name, function)
    return _builtin, (module, name)


encoder.register(types.BuiltinFunctionType, _reduce_builtin)
