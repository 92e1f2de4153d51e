"""Messages and descriptors over a stream socket.

A message holds only built-in values and mpnb's own types, so reading one never fails; users'
objects ride inside as bytes. Each channel has one process at each end and no lock between them, so
a process that dies halfway through a message leaves nothing worse than that half.
"""

import array
import errno
import fcntl
import pickle
import socket
import struct
import termios
import time
from collections import deque
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from mpnb._os import system
from mpnb._os.handles import Handle

Sent = TypeVar("Sent")
Received = TypeVar("Received")

RETRY_SECONDS = 0.005  # No event marks the arrival of descriptors that are in flight.
_PATIENCE = 2.0
_HEADER = struct.Struct("<QI")  # Bytes of message; number of descriptors, whose keys follow.
_READ_BYTES = 1 << 16
_FLAGS = (system.SEND_FLAGS,)
MAX_DESCRIPTORS = 250  # Linux takes 253 in one call.
ANCILLARY_BYTES = socket.CMSG_SPACE(MAX_DESCRIPTORS * 4)


def rights(handles: Sequence[Handle]) -> list[tuple[int, int, Any]]:
    """The ancillary data that sends these descriptors."""
    return [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [h.fd for h in handles]))]


def received_fds(ancillary: list[tuple[int, int, bytes]]) -> list[int]:
    return [fd for _, _, data in ancillary for fd in array.array("i", data)]


class Refusals:
    """Times how long Linux has refused descriptors because this user has too many in flight."""

    def __init__(self) -> None:
        self._first = self._latest = -_PATIENCE

    def are_hopeless(self, sock: socket.socket) -> bool:
        """Note one more. There is hope while this socket's own reader has something to read."""
        now = time.monotonic()
        unread = any(fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)))
        if unread or now - self._latest > _PATIENCE:
            self._first = now
        self._latest = now
        return now - self._first > _PATIENCE


class Channel(Generic[Sent, Received]):
    """One end. If it is not `blocking`, `flush` must follow a `send` that returned False.

    That is due when the socket is writable; or, if `is_stalled`, after `RETRY_SECONDS`. A message
    whose descriptors are refused for good goes without them, and `Handle.find` tells the receiver.
    """

    def __init__(self, sock: socket.socket, blocking: bool = True, whole: bool = False) -> None:
        """With `whole`, such a message does not go at all, and `send` raises the error."""
        sock.setblocking(blocking)  # Whatever the default timeout.
        self.socket = sock
        self.is_stalled = False
        self._whole = whole
        self._refusals = Refusals()
        self._outbox: deque[tuple[bytes, Sequence[Handle], list[int]]] = deque()
        self._chunks: list[bytes] = []
        self._missing = 0  # Bytes to wait for before the chunks hold a whole frame.
        self._fds: deque[list[Handle]] = deque()
        self._carried: list[Handle] = []

    def send(self, message: Sent, handles: Sequence[Handle] = ()) -> bool:
        while len(handles) > MAX_DESCRIPTORS:
            self._enqueue(b"", handles[:MAX_DESCRIPTORS])
            handles = handles[MAX_DESCRIPTORS:]
        self._enqueue(pickle.dumps(message, 5), handles)
        return self.flush()

    def _enqueue(self, body: bytes, handles: Sequence[Handle]) -> None:
        head = _HEADER.pack(len(body), len(handles))
        if handles:
            head += array.array("Q", [handle.key for handle in handles]).tobytes()
        if len(body) < _READ_BYTES:
            self._outbox.append((head + body, handles, []))
        else:
            self._outbox.extend([(head, handles, []), (body, (), [])])

    def flush(self) -> bool:
        """Send what is waiting. False means that some of it still is."""
        self.is_stalled = False
        while self._outbox:
            data, handles, sent = self._outbox[0]
            done = sum(sent)
            if done == len(data):
                self._outbox.popleft()
                continue
            try:
                # Counted inside C, where a signal handler that raises can't come between.
                if handles and not done:
                    sent += map(self.socket.sendmsg, [[data]], [rights(handles)], _FLAGS)
                else:
                    sent += map(self.socket.send, [memoryview(data)[done:]], _FLAGS)
            except BlockingIOError:
                return False
            except OSError as error:
                # macOS says EMSGSIZE when the socket has no room for the descriptors.
                if error.errno not in (errno.ETOOMANYREFS, errno.EMSGSIZE):
                    raise
                if error.errno == errno.ETOOMANYREFS and self._refusals.are_hopeless(self.socket):
                    self._drop_descriptors()
                elif self.socket.getblocking():
                    time.sleep(RETRY_SECONDS)
                else:
                    self.is_stalled = True
                    return False
        return True

    def _drop_descriptors(self) -> None:
        if self._whole:
            self._outbox.clear()
            raise system.too_many_in_flight() from None
        data, handles, _ = self._outbox[0]
        length, _ = _HEADER.unpack_from(data)
        body = data[_HEADER.size + 8 * len(handles) :]
        self._outbox[0] = _HEADER.pack(length, 0) + body, (), []

    def receive(self) -> list[tuple[Received, Sequence[Handle]]]:
        """Read once, and return the messages that this completes. EOFError at the end."""
        size = min(max(self._missing, _READ_BYTES), 1 << 22)
        try:
            data, ancillary, flags, _ = self.socket.recvmsg(
                size, ANCILLARY_BYTES, system.RECEIVE_FLAGS
            )
        except ConnectionError:
            raise EOFError from None
        if not data:
            raise EOFError
        if ancillary or flags & _TRUNCATED:
            self._fds.append([Handle(fd, 0) for fd in received_fds(ancillary)])
        if self._chunks:
            self._chunks.append(data)
            self._missing -= len(data)
            if self._missing > 0:
                return []
            data = b"".join(self._chunks)
            self._chunks.clear()
        return self._parse(data)

    def _parse(self, data: bytes) -> list[tuple[Received, Sequence[Handle]]]:
        deliveries: list[tuple[Received, Sequence[Handle]]] = []
        start, end = 0, len(data)
        while start < end:
            stop = start + _HEADER.size
            if stop <= end:
                length, count = _HEADER.unpack_from(data, start)
                body = stop + 8 * count
                keys = data[stop:body]
                stop = body + length
            if stop > end:
                self._chunks.append(data[start:])
                self._missing = stop - end
                return deliveries
            if count:
                arrived = self._fds.popleft()  # Short if this process ran out of descriptors.
                self._carried += map(Handle.renamed, arrived, array.array("Q", keys))
            if length:
                deliveries.append((pickle.loads(memoryview(data)[body:stop]), self._carried))
                self._carried = []
            start = stop
        self._missing = 0
        return deliveries

    def close(self) -> None:
        self.socket.close()
        self._outbox.clear()
        self._chunks.clear()
        self._fds.clear()
        self._carried = []


_TRUNCATED = int(socket.MSG_CTRUNC)
