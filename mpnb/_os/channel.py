"""Messages and descriptors over a stream socket.

A message is a tuple of built-in values, so reading one never fails; users' objects ride inside as
bytes. Each channel has one process at each end and no lock between them, so a process that dies
halfway through a message leaves nothing worse than that half.
"""

import array
import errno
import pickle
import socket
import struct
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from mpnb._os import system
from mpnb._os.handles import Handle

Message = tuple[Any, ...]
Delivery = tuple[Message, Sequence[Handle]]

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


class Channel:
    """One end. On a non-blocking socket, `flush` must follow a `send` that returned False."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self._outbox: deque[tuple[bytes, Sequence[Handle], list[int]]] = deque()
        self._chunks: list[bytes] = []
        self._missing = 0  # Bytes to wait for before the chunks hold a whole frame.
        self._fds: deque[list[Handle]] = deque()
        self._carried: list[Handle] = []

    def send(self, message: Message, handles: Sequence[Handle] = ()) -> bool:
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
        """Send what is waiting. False means that the socket is full."""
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
                if error.errno != errno.ETOOMANYREFS:
                    raise
                # Too many of this user's descriptors are in flight; no event marks their arrival.
                time.sleep(0.001)
                if not self.socket.getblocking():
                    return False
        return True

    def receive(self) -> list[Delivery]:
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

    def _parse(self, data: bytes) -> list[Delivery]:
        deliveries: list[Delivery] = []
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
