"""Queues that no killed reader or writer can block."""

import math
import operator
import queue
import select
import time
import types
from typing import Any

from mpnb._notebook import message
from mpnb._os import datagrams
from mpnb._os.datagrams import Datagram, End
from mpnb._os.handles import Handle
from mpnb._pickling.encoder import Encoder
from mpnb._pickling.primitives import Shared
from mpnb._runtime.outbox import Outbox
from mpnb.processes import recurring, semaphores
from mpnb.processes.semaphores import MAX_VALUE

_PATIENCE = 0.5  # Seconds after which an item that is counted, but never comes, is taken as lost.


class Queue(Shared):
    """`multiprocessing.Queue`, for anything defined in a cell.

    `put` pickles at once, so later changes are not sent and errors reach the caller. A tensor
    that is put becomes shared.
    """

    __class_getitem__ = classmethod(types.GenericAlias)  # type: ignore[var-annotated]

    def __init__(self, maxsize: int = 0) -> None:
        maxsize = operator.index(maxsize)
        size = maxsize if 0 < maxsize < MAX_VALUE else MAX_VALUE
        reader, writer = datagrams.pair()
        self._open(reader, Outbox(writer), semaphores.create(size, size))

    def _open(self, reader: End, outbox: Outbox, slots: semaphores.Semaphore) -> None:
        self._reader: End | None = reader
        self._outbox = outbox
        self._slots = slots
        self._maxsize = slots.maxvalue
        self._lost = 0

    def _reduce_for(self, encoder: Encoder) -> Any:
        ends = encoder.carry(self._end().handle), encoder.carry(self._outbox.end.handle)
        state = {name: value for name, value in vars(self).items() if name not in _LOCAL}
        return _queue, (type(self), *ends, self._slots), state or None

    def _end(self) -> End:
        if self._reader is None:
            raise ValueError(f"Queue {self!r} is closed")
        return self._reader

    def put(self, obj: Any, block: bool = True, timeout: float | None = None) -> None:
        reader = self._end()
        data, handles = message.write(obj)
        if not self._slots.acquire(False):
            self._wait_for_slot(reader, _deadline(block, timeout))
        self._count()
        self._outbox.post(data, handles)

    def _count(self) -> None:
        """An item is about to be sent."""

    def _wait_for_slot(self, reader: End, deadline: float) -> None:
        held_items = time.monotonic()
        while not self._slots.acquire(True, max(0, min(0.1, deadline - time.monotonic()))):
            if reader.is_ready(select.POLLIN, 0):
                held_items = time.monotonic()
                if held_items >= deadline:
                    raise queue.Full
            elif time.monotonic() - held_items > _PATIENCE:
                return  # It is full of nothing: a process was killed while it held the slot.
            else:
                reader.is_ready(select.POLLIN, 0.001)

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        reader = self._end()
        if self._outbox.waiting:
            datagram = reader.take(False)
        else:
            datagram = reader.take(block and timeout is None)
        data, handles = datagram or self._wait_for_item(reader, _deadline(block, timeout))
        try:  # noqa: SIM105
            self._slots.release()
        except ValueError:  # Its writer went ahead without a slot.
            pass
        obj = message.read(data, handles)
        if handles:
            recurring.note(handles)
        return obj

    def _wait_for_item(self, reader: End, deadline: float) -> Datagram:
        only_looking = deadline <= time.monotonic()
        while True:
            self._outbox.flush()
            if datagram := reader.take(deadline == math.inf):
                return datagram
            left = deadline - time.monotonic()
            if left > 0:
                reader.is_ready(select.POLLIN, left)
            elif not only_looking or self.empty():
                raise queue.Empty

    def empty(self) -> bool:
        """Unlike the standard library's, this waits for items that are put but still on the way."""
        reader = self._end()
        self._outbox.flush()
        give_up = time.monotonic() + _PATIENCE
        while not reader.is_ready(select.POLLIN, 0):
            counted = self._counted()
            if counted and time.monotonic() > give_up:
                self._lost = counted
            if counted in (0, self._lost):
                return True
            reader.is_ready(select.POLLIN, 0.001)
        return False

    def _counted(self) -> int:
        try:
            return self.qsize()
        except NotImplementedError:  # macOS can't read a semaphore.
            return len(self._outbox.waiting)

    def qsize(self) -> int:
        return int(self._maxsize - self._slots.value())

    def full(self) -> bool:
        return bool(self._slots.is_zero())

    def put_nowait(self, obj: Any) -> None:
        self.put(obj, False)

    def get_nowait(self) -> Any:
        return self.get(False)

    def close(self) -> None:
        """This process is done with the queue. What it has put is still delivered."""
        self._reader = None

    def join_thread(self) -> None:
        """Wait until what this process has put has left it. Only after `close`."""
        if self._reader is not None:
            raise AssertionError(f"Queue {self!r} not closed")
        if self._outbox.waits_at_exit:
            self._outbox.drain()

    def cancel_join_thread(self) -> None:
        self._outbox.waits_at_exit = False


_LOCAL = {"_reader", "_outbox", "_slots", "_maxsize", "_lost"}


def _queue(kind: type[Queue], reader: int, writer: int, slots: semaphores.Semaphore) -> Queue:
    arrived = object.__new__(kind)
    arrived._open(End(Handle.find(reader)), Outbox.of(Handle.find(writer)), slots)
    return arrived


def _deadline(block: bool, timeout: float | None) -> float:
    if not block:
        return -math.inf
    return math.inf if timeout is None else time.monotonic() + timeout


class JoinableQueue(Queue):
    """A queue whose `join` waits until `task_done` has been called for each item."""

    def __init__(self, maxsize: int = 0) -> None:
        super().__init__(maxsize)
        self._unfinished = semaphores.create(0)
        self._bell = semaphores.Bell()

    def _count(self) -> None:
        self._unfinished.release()

    def task_done(self) -> None:
        if not self._unfinished.acquire(False):
            raise ValueError("task_done() called too many times")
        if self._unfinished.is_zero():
            self._bell.ring()

    def join(self) -> None:
        self._bell.wait_for(self._unfinished.is_zero)


class SimpleQueue(Queue):
    """A queue with no size limit. Unlike the standard library's, its `put` never blocks."""

    def __init__(self) -> None:
        super().__init__()

    def _end(self) -> End:
        if self._reader is None:
            raise OSError("handle is closed")
        return self._reader
