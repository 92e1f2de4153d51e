"""Events both ways over one Dask comm, from one process's driver thread to another's.

A Dask comm never pushes back, so each end says how much it has consumed, and the other stays
within a window of that. This bounds the buffers on the way, a relaying scheduler's too.
"""

import asyncio
import contextlib
import os
import pickle
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, Generic, Protocol, TypeVar

from distributed.comm.core import Comm
from distributed.protocol.serialize import to_serialize

from mpnb._os.handles import Block
from mpnb._runtime import driver

WINDOW_BYTES = 16 << 20
_PIECE_BYTES = 2 << 20
_COPY_BELOW = 1 << 16

Sent = TypeVar("Sent")
Received = TypeVar("Received", contravariant=True)
Record = tuple[bytes, memoryview | None]  # A pickled event, and raw bytes that end it.


class Receiver(Protocol[Received]):
    def on_event(self, event: Received, data: memoryview) -> None:
        """In the driver's thread. `data` is empty but for a piece of a file."""

    def crashed(self, error: BaseException) -> None: ...


class Line(Generic[Sent]):
    """Made and run in an event loop. The driver's thread sends."""

    def __init__(self, comm: Comm) -> None:
        self._comm = comm
        self._loop = asyncio.get_running_loop()
        self._driver = driver.current()
        self._receiver: Receiver[Any] | None = None
        self._urgent: deque[Record] = deque()
        self._patient: deque[Record] = deque()
        self._work = asyncio.Event()
        self._woken = self.closed = False
        # Byte counts, each written by one thread only.
        self._events_queued = self._events_taken = 0
        self._sent = self._consumed_there = 0
        self._consumed_here = self._reported = 0
        _comms.add(comm)

    def send(self, event: Sent, data: memoryview | None = None, patient: bool = False) -> None:
        """Events keep their order, except that others may overtake a `patient` one."""
        if not self.closed:
            pickled = pickle.dumps(event, 5)
            self._events_queued += len(pickled)
            (self._patient if patient else self._urgent).append((pickled, data))
            self._wake()

    def is_congested(self) -> bool:
        return self._events_queued - self._events_taken > WINDOW_BYTES

    async def run(self, receiver: Receiver[Any]) -> None:
        """Carry events until the connection ends."""
        self._receiver = receiver
        writer = asyncio.create_task(self._write())
        try:
            with contextlib.suppress(OSError):
                while True:
                    self._consumed_there, records = await self._comm.read()
                    if records:
                        self._driver.call(self._hand_over, records)
                    if self._urgent or self._patient:
                        self._work.set()
        finally:
            self.closed = True
            writer.cancel()
            self._comm.abort()
            self._urgent.clear()
            self._patient.clear()

    def crashed(self, error: BaseException) -> None:
        assert self._receiver
        self._receiver.crashed(error)

    def _hand_over(self, records: Sequence[Record]) -> None:
        assert self._receiver
        for pickled, data in records:
            self._consumed_here += _size(pickled, data)
            try:
                self._receiver.on_event(pickle.loads(pickled), data or memoryview(b""))
            except BaseException as error:  # The events after it may be for other children.
                self.crashed(error)
        if self._owes_report():
            self._wake()

    def _owes_report(self) -> bool:
        return self._consumed_here - self._reported >= WINDOW_BYTES // 4

    def _wake(self) -> None:
        if not self._woken:
            self._woken = True
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._work.set)

    async def _write(self) -> None:
        try:
            while await self._work.wait():
                self._work.clear()
                self._woken = False
                while (records := self._take()) or self._owes_report():
                    self._reported = self._consumed_here
                    await self._comm.write((self._reported, records))
        except OSError:
            pass
        finally:
            self._comm.abort()  # Which ends the reading too.

    def _take(self) -> list[tuple[Any, Any]]:
        records = []
        limit = min(self._sent + _PIECE_BYTES, self._consumed_there + WINDOW_BYTES)
        while self._sent < limit and (queue := self._urgent or self._patient):
            pickled, data = queue.popleft()
            self._events_taken += len(pickled)
            self._sent += _size(pickled, data)
            event = pickled if len(pickled) < _COPY_BELOW else to_serialize(memoryview(pickled))
            records.append((event, None if data is None else to_serialize(data)))
        return records


def _size(pickled: bytes, data: memoryview | None) -> int:
    return len(pickled) + len(data or b"")


def pieces(block: Block) -> Iterator[tuple[int, memoryview]]:
    """A block in parts that suit a line, each with its offset in the file."""
    view = block.shared_view()
    for start in range(0, block.nbytes, _PIECE_BYTES):
        yield block.offset + start, view[start : start + _PIECE_BYTES]


def _after_fork() -> None:
    """A forked copy of this process must not hold a line open once this one has died."""
    for comm in _comms:
        with contextlib.suppress(AttributeError):  # It has closed, or is not TCP or TLS.
            comm.stream.socket.close()  # type: ignore[attr-defined]


_comms: weakref.WeakSet[Comm] = weakref.WeakSet()
os.register_at_fork(after_in_child=_after_fork)
