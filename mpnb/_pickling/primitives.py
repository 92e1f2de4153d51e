"""Reducers for sockets, connections, shared ctypes and the standard library's primitives."""

import ctypes
import os
import pickle
import socket
import weakref
from multiprocessing import connection, managers, queues, sharedctypes, synchronize
from typing import Any, NoReturn

from mpnb._compat import multiprocessing_internals
from mpnb._os import system
from mpnb._os.handles import Block, Handle
from mpnb._pickling.encoder import Encoder, register

_keys: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()


class Shared:
    """Something made of descriptors or shared memory, which only mpnb's messages can carry."""

    def _reduce_for(self, encoder: Encoder) -> Any:
        raise NotImplementedError

    def __reduce__(self) -> NoReturn:
        raise RuntimeError(
            f"an mpnb {type(self).__name__} can't be copied or pickled; it travels only to "
            "mpnb's own processes, or by inheritance"
        )


def carry_copy(encoder: Encoder, owner: Any) -> int:
    """Send a duplicate of `owner`'s descriptor, since it may be closed before the message goes.

    The key is the same each time, so that a global does not look changed.
    """
    key = _keys.setdefault(owner, int.from_bytes(os.urandom(8)))
    with system.naming_the_descriptor_limit():
        return encoder.carry(Handle(os.dup(owner.fileno()), 0).renamed(key))


def claim_copy(key: int) -> int:
    """A descriptor of the receiver's own, for what `carry_copy` sent."""
    with system.naming_the_descriptor_limit():
        return os.dup(Handle.find(key).fd)


def _reduce_socket(encoder: Encoder, sock: socket.socket) -> Any:
    if type(sock) is not socket.socket:  # An SSL socket's state is not in its descriptor.
        return NotImplemented
    return _socket, (carry_copy(encoder, sock), sock.gettimeout())


def _socket(key: int, timeout: float | None) -> socket.socket:
    sock = socket.socket(fileno=claim_copy(key))
    sock.settimeout(timeout)
    return sock


def _reduce_connection(encoder: Encoder, end: Any) -> Any:
    return _connection, (carry_copy(encoder, end), end.readable, end.writable)


def _connection(key: int, readable: bool, writable: bool) -> Any:
    return connection.Connection(claim_copy(key), readable, writable)


def _reduce_ctype(encoder: Encoder, value: Any) -> Any:
    if multiprocessing_internals.is_on_standard_heap(value):
        raise _foreign("Value or Array")
    block = Block.containing(ctypes.addressof(value), ctypes.sizeof(value))
    if block is None:
        return NotImplemented
    encoder.carry(block.handle)
    kind: Any = type(value)
    lengths = []
    while issubclass(kind, ctypes.Array):  # Array types are made on demand, and have no name.
        lengths.append(kind._length_)
        kind = kind._type_
    return _ctype, (kind, lengths, block.name)


def _ctype(kind: Any, lengths: list[int], name: tuple[int, int, int]) -> Any:
    for length in reversed(lengths):
        kind *= length
    return ctype_in(Block.named(*name), kind)


class RawValue(Shared):
    """Kept on a shared ctypes object, so that plain pickle refuses it instead of copying it."""


def ctype_in(block: Block, kind: Any) -> Any:
    value = kind.from_buffer(block.shared_view())
    value.mpnb_shared = RawValue()
    return value


def _reduce_synchronized(encoder: Encoder, value: Any) -> Any:
    return synchronized, (value.get_obj(), value.get_lock())


def synchronized(value: Any, lock: Any) -> Any:
    # The context goes unused, but without one this would fix the standard start method.
    return sharedctypes.synchronized(value, lock, ctx=True)  # type: ignore[call-overload]


def _reduce_as_if_spawning(encoder: Encoder, obj: Any) -> Any:
    with multiprocessing_internals.as_if_spawning():
        return obj.__reduce_ex__(5)


def _refuse_lock(encoder: Encoder, lock: Any) -> NoReturn:
    raise _foreign("lock, event or queue")


class ForeignPrimitive(pickle.PicklingError):
    """A lock, queue or shared value of the standard library was to be sent."""


def _foreign(what: str) -> Exception:
    return ForeignPrimitive(
        f"a {what} made by multiprocessing or torch.multiprocessing can't reach mpnb's "
        "processes; make it with mpnb, which has the same names, or after mpnb.install()"
    )


register(Shared, lambda encoder, obj: obj._reduce_for(encoder))
register(socket.socket, _reduce_socket)
register(connection.Connection, _reduce_connection)
register(sharedctypes.SynchronizedBase, _reduce_synchronized)
register(synchronize.SemLock, _refuse_lock)
_kind: type
for _kind in (ctypes._SimpleCData, ctypes.Array, ctypes.Structure, ctypes.Union):
    register(_kind, _reduce_ctype)
for _kind in (
    multiprocessing_internals.AuthenticationString,
    managers.BaseProxy,
    queues.Queue,
    queues.SimpleQueue,
    synchronize.Condition,
):
    register(_kind, _reduce_as_if_spawning)
