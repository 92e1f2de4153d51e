"""A hash of some values, and of all the user's code and globals that they reach.

Unlike a pickle it is the same in every process: it holds no address, token or line number, and
sets are put in order. Each global is a part with a digest of its own, so that it can be named.
"""

import collections
import contextlib
import copyreg
import marshal
import math
import pickle
import sys
import types
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, NoReturn, TypeVar

import xxhash

from mpnb._checkpoint import bytecode, data, libraries, reach
from mpnb._checkpoint.bytecode import Import
from mpnb._checkpoint.reach import Place
from mpnb._compat.incidental import without_incidentals
from mpnb._pickling import definitions, diagnose
from mpnb._pickling.encoder import ATOMS, Encoder, Travel

# It does not matter whether two equal ones are the same object.
_VALUE_MODULES = {"datetime", "decimal", "fractions", "pathlib", "numpy.dtypes"}
_VALUES = {tuple, frozenset, range, slice, types.CodeType}
_CONNECTED = (
    *("multiprocessing.queues", "multiprocessing.synchronize", "multiprocessing.sharedctypes"),
    *("multiprocessing.managers", "multiprocessing.shared_memory"),
    *("mpnb.processes.queues", "mpnb.processes.locks"),
)
_STEPS_TO_SORT = 200


class Refused(ValueError):
    """A call whose results can't stand in for running it."""


class TooLarge(Exception):
    """More objects than a fingerprint's budget."""


class Watched(NamedTuple):
    """Shared memory, as it was when a key was made."""

    title: str
    value: Any
    digest: bytes


class _Reducer(Encoder):
    """Takes objects apart as sending them would."""

    def carry(self, handle: object) -> NoReturn:
        raise ConnectionRefusedError

    def place(self, region: object) -> NoReturn:
        raise NotImplementedError("its memory can't be read")

    def parts_of(self, obj: Any) -> Any:
        reduced = self.reducer_override(obj)
        if reduced is NotImplemented:
            own = copyreg.dispatch_table.get(type(obj))
            reduced = own(obj) if own else obj.__reduce_ex__(5)
        if isinstance(reduced, str):
            return reduced
        make, arguments, state, members, entries, setter = (*reduced, *[None] * 4)[:6]
        state = without_incidentals(state) if type(state) is dict else state
        return [make, arguments, state, members and [*members], entries and [*entries], setter]


class Fingerprint:
    may_import = True  # Whether the user's modules that code imports are imported here.
    defers_queries = False  # Whether `queries` are left to one who knows if pandas is used.
    unread: Collection[str] = ()  # The titles of globals whose values don't matter.

    def __init__(
        self,
        notebook: dict[str, Any] | None = None,
        beside: "Fingerprint | None" = None,
        budget: float = math.inf,
    ) -> None:
        """`notebook` is an earlier copy of the globals. What `beside` has is only named."""
        self.parts: dict[str, bytes] = {}  # By title.
        self.libraries: set[str] = set()
        self.definitions: dict[int, Any] = {}  # The user's functions and classes, in order.
        self.places: dict[tuple[str, int], Place] = {}
        self.imports: dict[Import, None] = {}
        self.shared: list[Watched] = []
        self.queries: list[Callable[[], list[Place]]] = []  # What pandas may look up by a text.
        self.digest_if_bulk: Callable[[Any], bytes | None] = data.digest_if_bulk
        self._notebook, self._beside, self._budget = notebook, beside, budget
        self._seen: dict[int, tuple[bytes, object]] = {}  # Held, so that ids are not used again.
        self._todo: collections.deque[Place] = collections.deque()
        self._reducer: _Reducer | None = None
        self._title, self._home = "", None

    def add(self, title: str, value: object) -> "Fingerprint":
        self._todo.append(Place(title, lambda: value))
        return self.follow()

    def follow(self, *places: Place) -> "Fingerprint":
        self._reach(*places)
        while self._todo:
            self._title, read, self._home, _ = self._todo.popleft()
            digest = b"" if self._title in self.unread else self._hash(read())
            self.parts[self._title] = self.parts.get(self._title, b"") + digest
        return self

    def add_import(self, statement: Import) -> None:
        self.imports[statement] = None
        self._reach(
            *reach.imported_by(statement, libraries.find if self.may_import else sys.modules.get)
        )

    def digest(self) -> bytes:
        return digest_of(self.parts)

    def _hash(self, root: Any) -> bytes:
        hasher, stack, seen, count = xxhash.xxh3_128(), [root], self._seen, 0
        known = self._beside._seen if self._beside else ()
        while stack:
            obj = stack.pop()
            kind = type(obj)
            if kind in ATOMS:
                hasher.update(marshal.dumps(obj, 2))  # Later versions mark interned strings.
                continue
            if id(obj) in seen or (id(obj) in known and issubclass(kind, definitions.KINDS)):
                hasher.update((seen.get(id(obj)) or known[id(obj)])[0])  # type: ignore[misc]
                continue
            if not _is_value(kind):
                count += 1
                seen[id(obj)] = f"@{self._title}#{count};".encode(errors="replace"), obj
            self._budget -= 1
            if self._budget < 0:
                self._on_exhaustion()
                break
            parts = self._parts_of(obj)
            hasher.update(b"(%d;" % len(parts))
            stack += reversed(parts)
        return hasher.digest()

    def _on_exhaustion(self) -> None:
        raise TooLarge

    def _parts_of(self, obj: Any) -> list[Any]:
        kind = type(obj)
        if digest := self.digest_if_bulk(obj):
            return self._bulk(obj, digest)
        if kind in (tuple, list):
            return [kind.__name__, *obj]
        if kind is dict:
            return ["dict", *obj, *obj.values()]
        if issubclass(kind, set | frozenset):
            return ["set", kind, obj.__getstate__(), *self._sorted(obj)]
        if kind is bytearray or kind is pickle.PickleBuffer:
            return ["buffer", bytes(obj)]
        if kind is TypeVar:  # cloudpickle gives it a random id.
            return ["TypeVar", obj.__name__, obj.__bound__, obj.__constraints__]
        if kind is types.CodeType:
            return ["code", *bytecode.content(obj)]
        if issubclass(kind, types.ModuleType):
            return self._module(obj)
        if issubclass(kind, definitions.KINDS):
            if name := reach.library_name(obj):
                self.libraries.add(libraries.top_of(name))
                return ["library's", name]
            return self._definition(obj)
        if parts := data.parts_of(obj):
            return ["data", *parts]
        return self._reduced(obj)

    def _bulk(self, obj: Any, digest: bytes) -> list[Any]:
        if data.is_shared(obj):
            self.shared.append(Watched(self._title, obj, digest))
        return ["bulk", digest, *data.beside_bulk(obj)]

    def _sorted(self, members: Any) -> list[Any]:
        if ATOMS.issuperset(map(type, members)):
            return [sorted(marshal.dumps(each, 2) for each in members)]
        return sorted(members, key=lambda each: _Outline(budget=_STEPS_TO_SORT)._hash(each))

    def _module(self, module: types.ModuleType) -> list[Any]:
        name = vars(module).get("__name__", "")
        if libraries.is_library(module):
            self.libraries.add(libraries.top_of(name))
        self._reach(*reach.members(module))
        return ["module", name]

    def _definition(self, obj: Any) -> list[Any]:
        self.definitions[id(obj)] = obj
        if type(obj) is types.FunctionType:
            found = reach.Reach(obj, self._notebook)
            self.libraries |= found.libraries
            self._reach(*found.places)
            self.queries.append(found.queried)
            self._reach(*() if self.defers_queries else found.queried())
            for each in found.imports:
                self.add_import(each)
        return ["definition", *reach.parts_of_definition(obj)]

    def _reach(self, *places: Place) -> None:
        known = self._beside.places if self._beside else ()
        for place in places:
            if (key := (place.title, place.space)) not in self.places and key not in known:
                self.places[key] = place
                self._todo.append(place)

    def _reduced(self, obj: Any) -> list[Any]:
        kind = type(obj)
        if obj is sys.modules["os"].environ or obj is Ellipsis or obj is NotImplemented:
            return ["constant", kind.__name__]
        self._reducer = self._reducer or _Reducer(Travel.STARTED, may_lend=False)
        try:
            if _is_connected(kind):
                raise ConnectionRefusedError
            parts = self._reducer.parts_of(obj)
        except ConnectionRefusedError:
            raise Refused(
                f"{self._title} holds a `{kind.__name__}`, and what a task does with that "
                "can't be stored; return the data, or leave out `checkpoint`"
            ) from None
        except Exception as error:
            return self._not_sent(obj, error)
        if not isinstance(parts, str):
            return ["object", *parts]
        home = sys.modules.get(pickle.whichmodule(obj, parts))  # type: ignore[attr-defined]
        self._reach(*reach.program_of(home))
        return ["named", kind, parts, home, getattr(obj, "__wrapped__", None)]

    def _not_sent(self, obj: object, error: Exception) -> list[Any]:
        """A worker can only have made its own, by importing a module or in its set-up."""
        with contextlib.suppress(Exception):
            Encoder(Travel.STARTED, may_lend=False).visit(obj)
            error = Refused(
                f"{self._title} holds a `{type(obj).__name__}` whose content can't be hashed "
                f"({diagnose.summarize(error)})"
            )
        if isinstance(error, Refused | MemoryError):
            raise error
        self._reach(*reach.program_of(self._home))
        return ["not sent", type(obj)]


class _Outline(Fingerprint):
    """Enough of a set's member to put it in order. Members that tie can only cause a rerun."""

    def _on_exhaustion(self) -> None:
        pass

    def _sorted(self, members: Any) -> list[Any]:
        return super()._sorted(members) if isinstance(members, frozenset) else [len(members)]

    def _definition(self, obj: Any) -> list[Any]:
        return [getattr(obj, "__qualname__", None), getattr(obj, "__code__", None)]


def digest_of(parts: dict[str, bytes]) -> bytes:
    return xxhash.xxh3_128_digest(marshal.dumps(sorted(parts.items()), 2))


def _is_value(kind: type) -> bool:
    if type(kind) is type and kind in _VALUES:
        return True
    module = str(kind.__module__)
    if module == "numpy":
        return issubclass(kind, sys.modules["numpy"].generic)
    return module.removesuffix("._local") in _VALUE_MODULES


def _is_connected(kind: type) -> bool:
    """Whether it leads to other processes, with no descriptor that would give it away."""
    return any(base.__module__ in _CONNECTED for base in kind.__mro__)
