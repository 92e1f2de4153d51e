"""Whole messages with descriptors, on a socket that many processes read and write.

The kernel takes and gives each datagram in one piece, so no lock is needed, a killed process
leaves nothing half done, and a message outlives its sender.
"""

import errno
import operator
import select
import socket
import time
from collections.abc import Callable, Sequence
from functools import partial

from mpnb._os import system
from mpnb._os.channel import ANCILLARY_BYTES, Refusals, received_fds, rights
from mpnb._os.handles import Handle

MAX_BYTES = 1 << 15

Datagram = tuple[bytes, Sequence[Handle]]

_NO_WAIT = int(socket.MSG_DONTWAIT)
_SEND = system.SEND_FLAGS | _NO_WAIT
_FULL_ON_MACOS = (errno.ENOBUFS, errno.EMSGSIZE)
_NONBLOCK = getattr(socket, "SOCK_NONBLOCK", 0)


class End(socket.socket):
    """A socket on a descriptor that stays its handle's."""

    def __init__(self, handle: Handle) -> None:
        # Without the flag, a default timeout would for a moment unblock every other holder.
        super().__init__(socket.AF_UNIX, socket.SOCK_STREAM | _NONBLOCK, 0, handle.fd)
        self.setblocking(True)
        self.handle = handle
        self._refusals = Refusals()

    def __del__(self) -> None:
        self.detach()

    def offer(
        self, data: bytes, handles: Sequence[Handle], then: Callable[[], object] | None = None
    ) -> bool:
        """Send a datagram, unless that would mean waiting, and if it went, call `then`.

        If its descriptors are refused for good it goes without them, and the reader is told why.
        """
        try:
            if then:
                send = partial(self.sendmsg, [data], rights(handles) if handles else (), _SEND)
                # No Python code runs between the two, so no KeyboardInterrupt can part them.
                list(map(operator.call, (send, then)))  # type: ignore[arg-type]
            elif handles:
                self.sendmsg([data], rights(handles), _SEND)
            else:
                self.send(data, _SEND)
        except BlockingIOError:
            return False
        except OSError as error:
            if error.errno == errno.ETOOMANYREFS:
                return self._refusals.are_hopeless(self) and self.offer(data, (), then)
            if error.errno not in _FULL_ON_MACOS:
                raise
            return False
        return True

    def wait_for_room(self) -> None:
        """After a refusal. No event marks the arrival of descriptors, hence the pause."""
        if self.is_ready(select.POLLOUT, 0):
            time.sleep(0.001)
        else:
            self.is_ready(select.POLLOUT, 1)

    def take(self, wait: bool, size: int = MAX_BYTES) -> Datagram | None:
        """The next datagram, with handles that have no keys yet."""
        flags = system.RECEIVE_FLAGS if wait else system.RECEIVE_FLAGS | _NO_WAIT
        try:
            data, ancillary, _, _ = self.recvmsg(size, ANCILLARY_BYTES, flags)
        except BlockingIOError:
            return None
        return data, [Handle(fd, 0) for fd in received_fds(ancillary)] if ancillary else ()

    def is_ready(self, event: int, timeout: float) -> bool:
        poller = select.poll()
        poller.register(self, event)
        return bool(poller.poll(min(timeout, 3600) * 1000))


def pair(kind: int = socket.SOCK_DGRAM) -> tuple[End, End]:
    with system.naming_the_descriptor_limit():
        ends = socket.socketpair(socket.AF_UNIX, kind)
    if not system.LINUX:  # On macOS the buffers' size, 2 KiB, limits a datagram's.
        for end in ends:
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 * MAX_BYTES)
            end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 * MAX_BYTES)
    return End(Handle(ends[0].detach())), End(Handle(ends[1].detach()))
