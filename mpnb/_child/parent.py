"""A child's connection to its parent."""

import os
import socket
import threading
from collections import deque
from collections.abc import Sequence
from typing import TypeVar

from mpnb._os import record
from mpnb._os.channel import Channel
from mpnb._os.handles import Handle
from mpnb._protocol import Control, FromChild, ToChild

M = TypeVar("M")


class Parent:
    def __init__(self, channel: Handle, control: Handle, record_file: Handle) -> None:
        self._channel: Channel[FromChild, ToChild] = Channel(
            socket.socket(fileno=os.dup(channel.fd))
        )
        # Read by a thread, for what can't wait until the main thread is free.
        self.control: Channel[None, Control] = Channel(socket.socket(fileno=os.dup(control.fd)))
        self.record = record.open_record(record_file)
        self._inbox: deque[tuple[ToChild, Sequence[Handle]]] = deque()
        self._outbox: deque[tuple[FromChild, Sequence[Handle]]] = deque()
        self._lock = threading.RLock()
        self._sending = False

    def receive(self) -> tuple[ToChild, Sequence[Handle]]:
        while not self._inbox:
            self._inbox += self._channel.receive()
        return self._inbox.popleft()

    def expect(self, kind: type[M]) -> tuple[M, Sequence[Handle]]:
        message, handles = self.receive()
        assert isinstance(message, kind), message
        return message, handles

    def send(self, message: FromChild, handles: Sequence[Handle] = ()) -> None:
        with self._lock:
            self._outbox.append((message, handles))
            if self._sending:  # A signal handler or a finalizer printed, in the middle of a send.
                return
            self._sending = True
            try:
                while self._outbox:
                    self._channel.send(*self._outbox.popleft())
            finally:
                self._sending = False

    def abandon(self) -> None:
        self._lock = threading.RLock()
        self._channel.close()
        self.control.close()


current: Parent | None = None  # None in the notebook, and in a process that a child has forked.


def _after_fork() -> None:
    global current
    if current:
        current.abandon()
    current = None


os.register_at_fork(after_in_child=_after_fork)
