"""Functions and classes that can't be imported, such as those defined in cells.

Each has a token, the same in every process, and a pickle names it by that token alone. So an
instance comes home to the class that it was made from, and leaves that class untouched. A
receiver that lacks a definition builds its *skeleton*, and then assigns its *attributes*.
"""

import builtins
import contextlib
import dis
import enum
import functools
import importlib
import linecache
import marshal
import os
import sys
import threading
import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from mpnb._compat import cloudpickle_internals
from mpnb._pickling import classes
from mpnb.errors import SerializationError

F = TypeVar("F")

CachedFunction: Any = type(functools.cache(len))
KINDS = (type, types.FunctionType, CachedFunction)

MAIN = 0  # The token of the notebook's namespace, which is `__main__` in every process.
SPACE_KEY = "__mpnb_namespace__"
_GLOBAL_OPS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_STORE_OPS = {"STORE_GLOBAL", "DELETE_GLOBAL"}


class _Empty(enum.Enum):
    EMPTY = "a closure variable or global with no value"


EMPTY = _Empty.EMPTY


@dataclass(eq=False)
class Space:
    """A namespace made by `exec`, other than a module's. It lives inside its own dict."""

    token: int
    names: dict[str, Any]
    module: types.ModuleType | None = None  # In a receiver: the one whose `__dict__` it is.


@dataclass(frozen=True)
class CodeNames:
    """The names in some code and in all code nested within it."""

    read: tuple[str, ...]
    stored: tuple[str, ...]
    every: frozenset[str]
    texts: frozenset[str]  # Its constant strings.
    computes_query: bool  # It calls a `query` method on something other than a constant.


class _Building(threading.local):
    """Set while definitions are being received: builds the one that has a token."""

    build: Callable[[int], Any] | None = None


building = _Building()
received: set[int] = set()  # Tokens that this process's parent knows.

_by_token: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_tokens: dict[int, int] = {}  # By id, since a metaclass may redefine equality.
_cell_tokens: dict[int, tuple[int, "weakref.ref[Any]"]] = {}
_cells: dict[int, tuple[int, "weakref.ref[Any]"]] = {}
_code_bytes: dict[int, tuple[bytes, "weakref.ref[Any]"]] = {}
_code_names: weakref.WeakKeyDictionary[types.CodeType, CodeNames] = weakref.WeakKeyDictionary()


def _new_token() -> int:
    return int.from_bytes(os.urandom(7)) + 1


def is_definition(obj: Any) -> bool:
    if id(obj) in _tokens:
        return True
    if isinstance(obj, type):
        return classes.is_dynamic(obj)
    if isinstance(obj, CachedFunction):
        return not cloudpickle_internals.is_importable_name(obj)
    return isinstance(obj, types.FunctionType) and not cloudpickle_internals.is_importable(obj)


def token_of(obj: Any) -> int:
    return _tokens.get(id(obj)) or _enroll(obj, _new_token())


def _enroll(obj: Any, token: int) -> int:
    token = _tokens.setdefault(id(obj), token)
    _by_token[token] = obj
    weakref.finalize(obj, _forget, id(obj)).atexit = False
    return token


def _forget(address: int) -> None:
    received.discard(_tokens.pop(address, 0))


def known(token: int) -> Any:
    return _by_token.get(token)


def find(token: int) -> Any:
    obj = building.build(token) if building.build else None
    if obj is None:
        obj = _by_token.get(token)
    if obj is None:
        raise SerializationError(
            "it uses a function or class that has since been redefined here; "
            "restart the pool so that its workers let go of the old one"
        )
    return obj


def names_in(code: types.CodeType) -> CodeNames:
    names = _code_names.get(code)
    if names is None:
        inner = [names_in(const) for const in code.co_consts if isinstance(const, types.CodeType)]
        ops = [(op.opname, op.argval) for op in dis.get_instructions(code)]
        read = [name for op, name in ops if op in _GLOBAL_OPS]
        stored = [name for op, name in ops if op in _STORE_OPS]
        names = _code_names[code] = CodeNames(
            tuple(dict.fromkeys([*read, *(name for each in inner for name in each.read)])),
            tuple(dict.fromkeys([*stored, *(name for each in inner for name in each.stored)])),
            frozenset(code.co_names).union(*(each.every for each in inner)),
            frozenset(c for c in code.co_consts if type(c) is str).union(*(e.texts for e in inner)),
            _computes_query(ops) or any(each.computes_query for each in inner),
        )
    return names


def _computes_query(ops: list[tuple[str, Any]]) -> bool:
    return any(
        method in (("LOAD_ATTR", "query"), ("LOAD_METHOD", "query"))
        and not (argument == "LOAD_CONST" and "CALL" in following)
        for method, (argument, _), (following, _) in zip(ops, ops[1:], ops[2:], strict=False)
    )


def global_value(names: dict[str, Any], name: str) -> Any:
    value = names.get(name, EMPTY)
    if type(value) is getattr(types, "LazyImportType", None):  # Reading the name does the import.
        try:
            return eval(name, names)
        except ImportError:  # That matters only to code that goes on to use it.
            return EMPTY
    return value


def main_namespace() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def space_of(function: types.FunctionType) -> int | str:
    """Where a function's globals are: a namespace's token, or an importable module's name."""
    return space_of_names(function.__globals__)


def space_of_names(names: dict[str, Any]) -> int | str:
    if names is main_namespace():
        return MAIN
    module = sys.modules.get(names.get("__name__", ""))
    if getattr(module, "__dict__", None) is names and cloudpickle_internals.is_importable(module):
        return str(names["__name__"])
    space = names.get(SPACE_KEY)
    if space is None or space.names is not names:
        space = names[SPACE_KEY] = Space(_new_token(), names)
        _by_token[space.token] = space
    return int(space.token)


def namespace(space: int | str, name: str | None = None) -> dict[str, Any]:
    if space == MAIN:
        return main_namespace()
    if isinstance(space, str):
        return vars(importlib.import_module(space))
    found: Space | None = _by_token.get(space)
    if found is None:
        module = types.ModuleType("")
        found = _by_token[space] = Space(space, vars(module), module)
        found.names.update({"__name__": name, "__builtins__": builtins, SPACE_KEY: found})
    return found.names


def module_of(space: int, name: str) -> types.ModuleType:
    """A module that shares its globals with the functions that were defined in it."""
    module: types.ModuleType = namespace(space, name)[SPACE_KEY].module
    return module


# Skeletons: what can't be assigned afterwards.


def skeleton(obj: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    if isinstance(obj, type):
        return classes.skeleton(obj)
    if isinstance(obj, CachedFunction):
        return _make_cached, (obj.__wrapped__, obj.cache_parameters())
    cells = tuple(_cell_token(obj, index) for index in range(len(obj.__closure__ or ())))
    home = space_of(obj), obj.__globals__.get("__name__")
    return _make_function, (_marshalled(obj.__code__), home, cells)


def build(token: int, make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    obj = _by_token.get(token)  # Unpickling the arguments may have come round to it.
    if obj is None:
        obj = make(*arguments)
        _enroll(obj, token)
    return obj


def _marshalled(code: types.CodeType) -> bytes:
    """The same bytes each time. Marshal's own depend on reference counts."""
    if id(code) not in _code_bytes:
        _code_bytes[id(code)] = marshal.dumps(code), _while_alive(code, _code_bytes, id(code))
    return _code_bytes[id(code)][0]


def _make_cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _make_function(code: bytes, home: Any, cell_tokens: tuple[int, ...]) -> types.FunctionType:
    cells = []
    for token in cell_tokens:
        index, sibling = _cells.get(token, (0, lambda: None))
        holder = sibling()
        cells.append(holder.__closure__[index] if holder else types.CellType())
    function = types.FunctionType(marshal.loads(code), namespace(*home), closure=tuple(cells))
    for index, token in enumerate(cell_tokens):
        if token not in _cells:
            _cells[token] = index, _while_alive(function, _cells, token)
    return function


def _cell_token(function: Any, index: int) -> int:
    """Closures that share a variable here share it in the receiver."""
    address = id(function.__closure__[index])
    if address not in _cell_tokens:
        _cell_tokens[address] = _new_token(), _while_alive(function, _cell_tokens, address)
    return _cell_tokens[address][0]


def _while_alive(holder: Any, table: dict[int, Any], key: int) -> "weakref.ref[Any]":
    return weakref.ref(holder, lambda _: table.pop(key, None))


def source_of(function: types.FunctionType) -> tuple[str, list[str]] | None:
    """The text of a cell, which is in no file."""
    filename = function.__code__.co_filename
    entry = linecache.cache.get(filename)
    return (filename, entry[2]) if entry and len(entry) == 4 and entry[1] is None else None


def add_source(filename: str, lines: list[str]) -> None:
    linecache.cache.setdefault(filename, (sum(map(len, lines)), None, lines, filename))


# Attributes: a closure variable's name is its index.


def attributes(obj: Any) -> dict[str | int, Any]:
    if isinstance(obj, type):
        return dict(classes.attributes(obj).items())
    if isinstance(obj, CachedFunction):
        own = vars(obj).items()
        return {k: v for k, v in own if not k.startswith("__") and k != "cache_parameters"}
    found: dict[str | int, Any] = dict(enumerate(map(cell_value, obj.__closure__ or ())))
    for name in ("__name__", "__qualname__", "__module__", "__doc__"):
        found[name] = getattr(obj, name)
    found["__code__"] = _marshalled(obj.__code__)
    found["__defaults__"] = obj.__defaults__
    found["__kwdefaults__"] = obj.__kwdefaults__
    try:
        found["__annotations__"] = obj.__annotations__
    except NameError:  # Since Python 3.14 they are evaluated only now.
        found["__annotations__"] = {}
    found.update(vars(obj))
    return found


def cell_value(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return EMPTY


def assign(obj: Any, name: str | int, value: Any) -> None:
    if isinstance(name, int):
        if value is not EMPTY:
            obj.__closure__[name].cell_contents = value
    elif isinstance(obj, type):
        classes.assign(obj, name, value)
    else:
        setattr(obj, name, marshal.loads(value) if name == "__code__" else value)


def remove(obj: Any, name: str) -> None:
    with contextlib.suppress(AttributeError):
        (classes.remove if isinstance(obj, type) else delattr)(obj, name)
