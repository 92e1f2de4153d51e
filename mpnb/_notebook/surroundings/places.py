"""Places within a module, such as `Thing.size` or `options["lr"]`: reading and writing them."""

import contextlib
import enum
import itertools
import operator
import types
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from mpnb._pickling import definitions
from mpnb._pickling.definitions import EMPTY


class Item(NamedTuple):
    key: Hashable


Path = tuple[str | Item, ...]  # Attribute names and items, from the module down.


def title(module: str, path: Path) -> str:
    steps = [f"[{step.key!r}]" if isinstance(step, Item) else f".{step}" for step in path]
    return f"`{module}{''.join(steps)}`"


def is_special(path: Path) -> bool:
    return str(path[-1]).startswith("__") and str(path[-1]).endswith("__")


def read(owner: Any, path: Path) -> Any:
    """The value, or `EMPTY`. Of a class, the last step gives only what is its own."""
    try:
        for count, step in enumerate(path, 1):
            if isinstance(step, Item):
                if isinstance(owner, dict) and step.key not in owner:  # A defaultdict would add it.
                    return EMPTY
                owner = owner[step.key]
            elif isinstance(owner, type) and count == len(path):
                owner = vars(owner)[step]
            else:
                owner = getattr(owner, step)
    except Exception:
        return EMPTY
    return owner


def write(module: types.ModuleType, path: Path, value: Any) -> None:
    owner, step = read(module, path[:-1]), path[-1]
    if owner is EMPTY:
        return
    if isinstance(step, Item):
        if value is EMPTY:
            del owner[step.key]
        else:
            owner[step.key] = value
    elif value is EMPTY:
        definitions.remove(owner, step)
    else:
        definitions.assign(owner, step, value)


def is_same(first: Any, second: Any) -> bool:
    """Identity, except that a property may give a new but equal object each time."""
    if first is second:
        return True
    with contextlib.suppress(Exception):
        return type(first) is type(second) and (first == second) is True
    return False


def owners(owner: Any, module: str, path: tuple[str, ...] = ()) -> Iterator[tuple[Path, Any]]:
    """A module, and the classes that it defines."""
    yield path, owner
    for name, value in list(vars(owner).items()):
        is_class = issubclass(type(value), type) and not issubclass(value, enum.Enum)
        if is_class and (value.__module__, value.__qualname__) == (module, ".".join((*path, name))):
            yield from owners(value, module, (*path, name))


def members(module: types.ModuleType) -> dict[Path, Any]:
    found = owners(module, module.__name__)
    return {
        (*path, name): value for path, owner in found for name, value in vars(owner).copy().items()
    }


def functions(module: types.ModuleType) -> dict[Path, types.FunctionType]:
    """For each member that is a function from the module's file, or wraps one: that function."""
    file, found = vars(module).get("__file__"), {}
    for path, value in members(module).items():
        for _ in range(10):
            if type(value) is types.FunctionType and value.__code__.co_filename == file:
                found[path] = value
                break
            if not issubclass(type(value), _WRAPPERS):
                break
            value = (
                value.fget if isinstance(value, property) else getattr(value, "__wrapped__", None)
            )
    return found


_WRAPPERS = types.FunctionType, definitions.CachedFunction, staticmethod, classmethod, property


def views(container: Any) -> list[Collection[Any]]:
    return [container.keys(), container.values()] if isinstance(container, dict) else [container]


class Mapped:
    """A live view of what a function gives for each of some objects."""

    def __init__(self, function: Callable[[Any], object], objects: Iterable[Any]) -> None:
        self._function, self._objects = function, list(objects)

    def __len__(self) -> int:
        return len(self._objects)

    def __iter__(self) -> Iterator[object]:
        return map(self._function, self._objects)


class Contents:
    """What some collections hold now, by identity. Thousands are checked in one pass of C."""

    def __init__(self, collections: Iterable[Any]) -> None:
        self.collections = list(collections)
        self._sizes = list(map(len, self.collections))
        self._objects = list(itertools.chain.from_iterable(self.collections))

    def is_same(self) -> bool:
        objects = itertools.chain.from_iterable(self.collections)
        return list(map(len, self.collections)) == self._sizes and all(
            map(operator.is_, objects, self._objects)
        )
