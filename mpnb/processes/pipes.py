"""Connections that carry tensors and objects defined in cells, and managers that use them."""

import contextlib
import os
import socket
from collections.abc import Iterator
from multiprocessing import connection, managers
from typing import Any

from mpnb._compat import multiprocessing_internals
from mpnb._notebook import message
from mpnb._os import datagrams, system
from mpnb._os.datagrams import End
from mpnb._os.handles import Handle
from mpnb._pickling import primitives
from mpnb._pickling.encoder import Encoder, register
from mpnb.processes import recurring

SERIALIZER = "mpnb"


class Connection(primitives.Shared, connection.Connection):  # type: ignore[type-arg]
    """The standard connection. A message's descriptors follow it, on one more byte.

    A one-way connection is a pipe, which can't carry them, so it has a socket on the side.
    """

    def __init__(
        self, fd: int, readable: bool = True, writable: bool = True, side: End | None = None
    ) -> None:
        super().__init__(fd, readable, writable)
        self._side = side

    def send(self, obj: Any) -> None:
        data, handles = message.write(obj)
        self.send_bytes(data)
        if handles:
            with self._carrier() as carrier:
                while not carrier.offer(b"+", handles):
                    carrier.wait_for_room()

    def recv(self) -> Any:
        data = self.recv_bytes()
        if not data or data[0] != message.WITH_HANDLES:
            return message.read(data, ())
        with self._carrier() as carrier:
            mark, handles = carrier.take(wait=True, size=1) or (b"", ())
        if not mark:
            raise OSError("got end of file during message")
        obj = message.read(data, handles)
        recurring.note(handles)
        return obj

    @contextlib.contextmanager
    def _carrier(self) -> Iterator[End]:
        with system.naming_the_descriptor_limit():
            yield self._side or End(Handle(os.dup(self.fileno()), 0))

    def close(self) -> None:
        self._side = None
        super().close()

    def _reduce_for(self, encoder: Encoder) -> Any:
        key = primitives.carry_copy(encoder, self)
        side = self._side and encoder.carry(self._side.handle)
        return _connection, (key, self.readable, self.writable, side)


def _connection(key: int, readable: bool, writable: bool, side: int | None) -> Connection:
    carrier = End(Handle.find(side)) if side else None
    return Connection(primitives.claim_copy(key), readable, writable, carrier)


def Pipe(duplex: bool = True) -> tuple[Connection, Connection]:
    """Two connected ends. With `duplex=False` the first only receives and the second only sends."""
    with system.naming_the_descriptor_limit():
        first, second = connection.Pipe(duplex)
        sides = (None, None) if duplex else datagrams.pair(socket.SOCK_STREAM)
        return _upgraded(first, sides[0]), _upgraded(second, sides[1])


def _upgraded(plain: Any, side: End | None = None) -> Connection:
    with plain:
        return Connection(os.dup(plain.fileno()), plain.readable, plain.writable, side)


class _Listener(connection.Listener):
    def accept(self) -> Connection:
        return _upgraded(super().accept())


def _client(address: Any, authkey: bytes | None = None) -> Connection:
    return _upgraded(connection.Client(address, authkey=authkey))


class SyncManager(managers.SyncManager):
    """The standard manager. Its process has to import this module, and so knows the serializer."""


def _reduce_proxy(encoder: Encoder, proxy: managers.BaseProxy) -> Any:
    with multiprocessing_internals.as_if_spawning():
        return _proxy, proxy.__reduce__()


def _proxy(rebuild: Any, arguments: tuple[Any, ...]) -> Any:
    """Naming this has the receiver import this module, and so know the serializer."""
    return rebuild(*arguments)


multiprocessing_internals.add_serializer(SERIALIZER, _Listener, _client)
register(managers.BaseProxy, _reduce_proxy)
