"""The standard library's locks and shared values, on memory that mpnb can send anywhere."""

import ctypes
import operator
from collections.abc import Callable
from multiprocessing import sharedctypes, synchronize
from typing import Any

from mpnb import _checks
from mpnb._compat import multiprocessing_internals
from mpnb._os import segments
from mpnb._pickling import primitives
from mpnb._pickling.encoder import Encoder
from mpnb.processes import semaphores
from mpnb.processes.mutexes import Mutex


class _OnSemaphore(primitives.Shared):
    def _reduce_for(self, encoder: Encoder) -> Any:
        return _lock, (type(self), multiprocessing_internals.semaphore_of(self))


def _lock(kind: type, semaphore: semaphores.Semaphore | Mutex) -> Any:
    lock: Any = object.__new__(kind)
    multiprocessing_internals.build_lock_on(lock, semaphore)
    return lock


class Lock(_OnSemaphore, synchronize.Lock):
    def __init__(self) -> None:
        multiprocessing_internals.build_lock_on(self, Mutex(recursive=False))


class RLock(_OnSemaphore, synchronize.RLock):
    def __init__(self) -> None:
        multiprocessing_internals.build_lock_on(self, Mutex(recursive=True))


class Semaphore(_OnSemaphore, synchronize.Semaphore):
    def __init__(self, value: int = 1) -> None:
        multiprocessing_internals.build_lock_on(self, semaphores.create(value))


class BoundedSemaphore(_OnSemaphore, synchronize.BoundedSemaphore):
    def __init__(self, value: int = 1) -> None:
        multiprocessing_internals.build_lock_on(self, semaphores.create(value, value))


class _Parts:
    """Stands for a context, from which the standard condition takes its parts."""

    RLock, Semaphore = RLock, Semaphore


class Condition(synchronize.Condition):
    def __init__(self, lock: Lock | RLock | None = None) -> None:
        super().__init__(lock, ctx=_Parts)  # type: ignore[arg-type]


class Barrier(synchronize.Barrier):
    def __init__(
        self, parties: int, action: Callable[[], object] | None = None, timeout: float | None = None
    ) -> None:
        parties = _checks.whole_number("parties", parties, 1)
        state = parties, action, timeout, Condition(), semaphores.Numbers.create(2)
        self.__setstate__(state)  # type: ignore[attr-defined]


_FLAG, _TIMES_SET = 0, 1


class Event:
    """A flag that processes can wait for. It takes no lock, so a killed waiter does no harm."""

    def __init__(self) -> None:
        self._state = semaphores.Numbers.create(2)
        self._bell = semaphores.Bell()

    def is_set(self) -> bool:
        return bool(self._state.view[_FLAG])

    def set(self) -> None:
        state = self._state.view
        state[_FLAG] = 1
        state[_TIMES_SET] += 1
        self._bell.ring()

    def clear(self) -> None:
        self._state.view[_FLAG] = 0

    def wait(self, timeout: float | None = None) -> bool:
        """Return whether the flag was set, even if it has been cleared again since."""
        state = self._state.view
        before = state[_TIMES_SET]
        return self._bell.wait_for(lambda: state[_FLAG] or state[_TIMES_SET] != before, timeout)

    def __repr__(self) -> str:
        return f"<Event at {id(self):#x} {'set' if self.is_set() else 'unset'}>"


def RawValue(typecode_or_type: Any, *args: Any) -> Any:
    """A ctypes object in shared memory, with no lock."""
    kind = _ctype(typecode_or_type)
    value = primitives.ctype_in(segments.zeros(ctypes.sizeof(kind)), kind)
    value.__init__(*args)
    return value


def RawArray(typecode_or_type: Any, size_or_initializer: Any) -> Any:
    """A ctypes array in shared memory, with no lock: so many zeros, or a sequence's values."""
    kind = _ctype(typecode_or_type)
    if hasattr(size_or_initializer, "__len__"):
        return RawValue(kind * len(size_or_initializer), *size_or_initializer)
    return RawValue(kind * operator.index(size_or_initializer))


def Value(typecode_or_type: Any, *args: Any, lock: Any = True) -> Any:
    """A `RawValue` behind a lock: a new one, the one given, or with `lock=False` none."""
    return _guarded(RawValue(typecode_or_type, *args), lock)


def Array(typecode_or_type: Any, size_or_initializer: Any, *, lock: Any = True) -> Any:
    """A `RawArray` behind a lock: a new one, the one given, or with `lock=False` none."""
    return _guarded(RawArray(typecode_or_type, size_or_initializer), lock)


def _ctype(typecode_or_type: Any) -> Any:
    codes = sharedctypes.typecode_to_type  # type: ignore[attr-defined]
    if isinstance(typecode_or_type, str) and typecode_or_type not in codes:
        raise TypeError(f"{typecode_or_type!r} is not one of the type codes {' '.join(codes)}")
    return codes.get(typecode_or_type, typecode_or_type)


def _guarded(value: Any, lock: Any) -> Any:
    if lock is False:
        return value
    return primitives.synchronized(value, RLock() if lock is True or lock is None else lock)
