"""Semaphores that travel in any message, and a wake-up call that no killed process can block.

On Linux a semaphore lies in shared memory like a small tensor: it has no name to leak, and lasts
as long as any process holds it. macOS has only named ones, which last as long as their maker.
"""

import ctypes
import math
import os
import time
import weakref
from collections.abc import Callable
from typing import Any

from mpnb._compat import multiprocessing_internals
from mpnb._os import segments, system
from mpnb._os.handles import Block, BlockName, Handle, libc
from mpnb._pickling.encoder import Encoder
from mpnb._pickling.primitives import Shared

MAX_VALUE: int = multiprocessing_internals.SemLock.SEM_VALUE_MAX

_COUNTING = 1  # The standard library's number for this kind.
_SEMAPHORE_BYTES = 32
_LOOK_EVERY = 0.1

Place = BlockName | str  # Or the system's name for it.


class Semaphore(Shared, multiprocessing_internals.Semaphore):
    """There is one object for each semaphore in a process."""

    place: Place
    kept: Any = None  # Its memory, or the lease that keeps its name alive.
    lease: Callable[[], Handle | None] = type(None)

    def _reduce_for(self, encoder: Encoder) -> Any:
        handle = self.kept or self.lease() or segments.lend(self)
        self.lease = weakref.ref(handle)
        return _attach, (self.place, self.maxvalue, encoder.carry(handle))


def create(value: int, limit: int = MAX_VALUE) -> Semaphore:
    if not 0 <= value <= MAX_VALUE:
        raise ValueError(f"a semaphore's value must be from 0 to {MAX_VALUE:,}, not {value!r}")
    if system.LINUX:
        block = segments.zeros(_SEMAPHORE_BYTES)
        libc.sem_init(ctypes.c_void_p(block.address()), 1, value)
        return _attach(block.name, limit, block.handle.key)
    name = f"/mpnb-{os.urandom(8).hex()}"
    semaphore = _here[name] = Semaphore(_COUNTING, value, limit, name, False)
    semaphore.place = name
    weakref.finalize(semaphore, _unlink, name, os.getpid())
    return semaphore


def _attach(place: Place, limit: int, key: int) -> Semaphore:
    semaphore = _here.get(place)
    if semaphore is None:
        if isinstance(place, str):
            semaphore = Semaphore.attach(0, _COUNTING, limit, place)
        else:
            semaphore = Semaphore.attach(Block.named(*place).address(), _COUNTING, limit, None)
        semaphore.place, semaphore.kept = place, Handle.find(key)
        _here[place] = semaphore
    return semaphore


def _unlink(name: str, owner: int) -> None:
    if os.getpid() == owner:
        multiprocessing_internals.unlink_semaphore(name)


class Numbers(Shared):
    """A few unsigned 64-bit numbers in shared memory."""

    def __init__(self, block: Block) -> None:
        self._block = block
        self.view = block.shared_view().cast("Q")
        self.address = block.address()

    @classmethod
    def create(cls, count: int) -> "Numbers":
        return cls(segments.zeros(8 * count))

    def create_memoryview(self) -> memoryview:
        """What the standard library's barrier asks of its memory."""
        return self._block.shared_view()

    def _reduce_for(self, encoder: Encoder) -> Any:
        encoder.carry(self._block.handle)
        return _numbers, self._block.name


def _numbers(*name: int) -> Numbers:
    return Numbers(Block.named(*name))


class Bell:
    """Wakes the processes that wait for some shared state to change.

    The standard condition waits for each sleeper to answer, which a killed one never does. Here
    sleepers pass the call on, and look for themselves now and then in case it was dropped.
    """

    def __init__(self) -> None:
        self._call = create(0, 1)

    def ring(self) -> None:
        self._call.acquire(False)
        try:  # noqa: SIM105
            self._call.release()
        except ValueError:  # Someone else has just rung.
            pass

    def wait_for(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        called = False
        while not condition():
            left = deadline - time.monotonic()
            if left <= 0:
                return False
            called = self._call.acquire(True, min(left, _LOOK_EVERY))
        if called:
            self.ring()
        return True


_here: weakref.WeakValueDictionary[Place, Semaphore] = weakref.WeakValueDictionary()
