"""Tells that a large value is as it was, without pickling all of it again.

Most of such a value is in a few big containers of immutable things: a vocabulary, a list of file
names, a column of strings. Each keeps its pointers in one *table*. While that memory is the same,
so is the container, and only what is around it needs pickling.
"""

import collections
import functools
import gc
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

from mpnb._compat import containers
from mpnb._notebook.immutables import is_immutable
from mpnb._os import writes
from mpnb._os.handles import view_of
from mpnb._pickling.glossary import Glossary

_LARGE = 128  # Entries.
_MAX_SEARCHED = 5000  # Objects.
_WATCH_FROM = 1 << 17  # Bytes.


def _in_one_step(*steps: Callable[[], object]) -> bool:
    """Run C functions until one is false. No other thread can free a table between them."""
    return all(map(operator.call, steps))


def _still(view: memoryview, saved: bytes | bytearray) -> Callable[[], bool]:
    return functools.partial(saved.startswith, view)  # Unlike `==`, this is a memcmp.


class _Table:
    def __init__(self, container: Any) -> None:
        self.container = container
        self._shape = getattr(container, "shape", None)  # An array keeps it outside its header.
        header, saved_header, address, nbytes = containers.memory_of(container)
        table, saved = view_of(address, nbytes, None), bytearray()
        same_header = _still(header, saved_header)
        self._watch = writes.watch(address, nbytes) if nbytes >= _WATCH_FROM else None
        if not _in_one_step(same_header, functools.partial(saved.__iadd__, table)):
            raise RuntimeError("another thread is changing the container")
        self.parts = _parts(container)  # Kept, so that no other object can take their addresses.
        spans = self._watch.ends(address, nbytes) if self._watch else [(0, nbytes)]
        self._checks = same_header, *(_still(table[a:b], saved[a:b]) for a, b in spans)

    def is_unchanged(self) -> bool:
        return (
            _in_one_step(*self._checks)
            and (self._watch is None or self._watch.is_untouched())
            and getattr(self.container, "shape", None) == self._shape
        )


def _parts(container: Any) -> tuple[Any, ...]:
    if isinstance(container, dict):
        return *container, *container.values(), getattr(container, "default_factory", None)
    return tuple(container if isinstance(container, list | set) else container.flat)


def _large_containers(value: Any) -> Iterator[Any]:
    array = getattr(sys.modules.get("numpy"), "ndarray", None)
    todo = collections.deque([value])
    seen: set[int] = set()
    while todo and len(seen) < _MAX_SEARCHED:
        if id(each := todo.popleft()) in seen:
            continue
        seen.add(id(each))
        if type(each) is array:
            if each.dtype == object and each.size >= _LARGE and each.flags.forc:
                yield each
        elif type(each) in containers.KINDS and len(each) >= _LARGE:
            yield each
        elif type(each) is tuple or not is_immutable(each):
            todo += gc.get_referents(each)[:_LARGE]


def flat_containers(value: Any) -> list[Any]:
    """The large containers of immutable things in a value."""
    return [each for each in _large_containers(value) if is_immutable(_parts(each))]


Describe = Callable[[Any, Glossary], object]  # Pickles a value, but not the glossary's words.


class Outline:
    """A value's tables, and a description of the rest."""

    def __init__(self, value: Any, tables: list[_Table], describe: Describe) -> None:
        self._tables = tables
        self._describe = describe
        self._glossary = Glossary([table.container for table in tables])
        self._rest = describe(value, self._glossary)

    @staticmethod
    def of(value: Any, describe: Describe) -> "Outline | None":
        """None if the value has no large container of immutable things, or can't be described."""
        try:
            tables = [
                each for each in map(_Table, _large_containers(value)) if is_immutable(each.parts)
            ]
            return Outline(value, tables, describe) if tables else None
        except Exception:
            return None

    def matches(self, value: Any) -> bool:
        """False may also mean that the value was changed and then put back."""
        return (
            all(table.is_unchanged() for table in self._tables)
            and self._describe(value, self._glossary) == self._rest
        )
