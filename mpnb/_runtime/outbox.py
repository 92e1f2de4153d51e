"""The writing end of a queue, with the datagrams that its socket has no room for yet.

A child that exits hands these to its parent. So it can be joined before the queue is drained,
and nothing is lost.
"""

import _thread
import contextlib
import multiprocessing
import os
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

from mpnb._child import parent
from mpnb._compat import multiprocessing_internals
from mpnb._os.datagrams import Datagram, End
from mpnb._os.handles import Handle
from mpnb._protocol import QueueBacklog

_FLUSH_EVERY = 16


class Outbox:
    """One for each queue in a process, however often the queue has arrived there."""

    def __init__(self, end: End) -> None:
        self.end = end
        self.waits_at_exit = True
        self._reset()
        _outboxes[end.handle.key] = self

    def _reset(self) -> None:
        self.waiting: deque[Datagram] = deque()
        self._lock = threading.Lock()  # Held to take datagrams from `waiting`.
        self._feeding: list[bool] = []  # The feeder thread empties it as it ends.

    @staticmethod
    def of(handle: Handle) -> "Outbox":
        return _outboxes.get(handle.key) or Outbox(End(handle))

    def post(self, data: bytes, handles: Sequence[Handle]) -> None:
        if not self.waiting and self.end.offer(data, handles):
            return
        self.waiting.append((data, handles))
        # The feeder gets only a few hundred turns a second while this thread runs Python code.
        if not len(self.waiting) % _FLUSH_EVERY:
            self.flush()
        self._start_feeder()

    def flush(self) -> bool:
        """Send what fits, and return whether that was all."""
        waiting, offer = self.waiting, self.end.offer
        if self._lock.locked():
            return False
        with self._lock:
            try:
                # It leaves the line only once it is sent, so that `post` cannot overtake it.
                while waiting and offer(*waiting[0], then=waiting.popleft):
                    pass
            except OSError:  # No reader is left.
                waiting.clear()
        return not waiting

    def _start_feeder(self) -> None:
        """An interrupt at any point here may start a second feeder, which does no harm."""
        global _exit_is_hooked
        if not self._feeding:
            if not _exit_is_hooked:
                multiprocessing_internals.after_joining_children(_at_exit)
                _exit_is_hooked = True
            feeding = [True]
            # `Thread.start` waits on a condition, which an interrupt can corrupt.
            _thread.start_new_thread(self._feed, (feeding,))
            self._feeding = feeding

    def _feed(self, feeding: list[bool]) -> None:
        self.drain()
        feeding.clear()
        self.drain()  # For a datagram that came just before that.

    def drain(self) -> None:
        while not self.flush():
            self.end.wait_for_room()

    def hand_over(self, link: parent.Parent) -> None:
        with self._lock:
            datagrams = [self.waiting.popleft() for _ in range(len(self.waiting))]
        if datagrams:
            handles = {each.key: each for _, carried in datagrams for each in carried}
            named = [(data, [each.key for each in carried]) for data, carried in datagrams]
            link.send(QueueBacklog(named), [self.end.handle, *handles.values()])


def adopt(backlog: QueueBacklog, handles: Sequence[Handle]) -> None:
    """In the parent: deliver what a child has handed over."""
    outbox = Outbox.of(handles[0])
    outbox.waiting += [(data, list(map(Handle.find, keys))) for data, keys in backlog.datagrams]
    outbox._start_feeder()


def _at_exit() -> None:
    for outbox in list(_outboxes.values()):
        if parent.current:
            with contextlib.suppress(ConnectionError):
                outbox.hand_over(parent.current)
        elif outbox.waits_at_exit and multiprocessing.parent_process():
            outbox.drain()


def _after_fork() -> None:
    global _exit_is_hooked
    _exit_is_hooked = False
    for outbox in _outboxes.values():
        outbox._reset()


_outboxes: weakref.WeakValueDictionary[Any, Outbox] = weakref.WeakValueDictionary()
_exit_is_hooked = False
os.register_at_fork(after_in_child=_after_fork)
