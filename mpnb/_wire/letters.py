"""Objects as single datagrams, for queues and pipes, where any process may be the reader.

A letter is a plain pickle if that is all that it needs. Otherwise it is a tag, the keys of its
descriptors, and a parcel or the name of a block that holds one.
"""

import pickle
import socket
from collections.abc import Sequence
from typing import Any

from mpnb._os import datagrams, segments, system
from mpnb._os.channel import MAX_DESCRIPTORS, Channel
from mpnb._os.datagrams import Datagram
from mpnb._os.handles import Block, Handle
from mpnb._wire import diagnose, parcels
from mpnb._wire.encoder import ATOMS, Encoder, Travel

WITH_HANDLES, _WITHOUT_HANDLES = 1, 2  # A letter's first byte. No pickle begins with these.
_INLINE_BYTES = datagrams.MAX_BYTES - 4096  # The rest is for keys.
_ADVICE = "send plain data in its place"


def write(obj: object) -> Datagram:
    if type(obj) in ATOMS and len(data := pickle.dumps(obj, 5)) < _INLINE_BYTES:
        return data, ()
    # The letter may outlive a child, so a child can't lend its GPU memory.
    encoder = Encoder(Travel.SENT, may_lend=not parcels.is_child)
    parcel = parcels.pack_parcel(encoder, obj, "the message holds a value", _ADVICE)
    (data, table), definitions = parcel
    if table is None and definitions is None and not encoder.handles and len(data) < _INLINE_BYTES:
        return data, ()
    body: Any = pickle.dumps(parcel, 5)
    if len(body) >= _INLINE_BYTES:
        block = segments.store_bytes(body)
        encoder.carry(block.handle)
        body = block.name
    keys, handles = list(encoder.handles), list(encoder.handles.values())
    if len(handles) > MAX_DESCRIPTORS:
        keys, handles = [], [_bundle(handles)]
    tag = WITH_HANDLES if handles else _WITHOUT_HANDLES
    return bytes([tag]) + pickle.dumps((keys, body), 5), handles


def read(data: bytes, handles: Sequence[Handle]) -> Any:
    """Rebuild the object. `handles`, if there are any, is a list that is given the named ones."""
    if not data or data[0] not in (WITH_HANDLES, _WITHOUT_HANDLES):
        try:
            return pickle.loads(data)
        except Exception as error:
            raise diagnose.unloadable("the message", error)  # noqa: B904
    keys, body = pickle.loads(data[1:])
    if isinstance(handles, list) and handles:
        handles[:] = map(Handle.renamed, handles, keys) if keys else _unbundle(handles[0])
    parcel = pickle.loads(body if type(body) is bytes else Block.named(*body).shared_view())
    return parcels.unpack_parcel(parcel, "the message")


def _bundle(handles: Sequence[Handle]) -> Handle:
    """A socket in which the handles wait, since one datagram can't carry so many."""
    with system.naming_the_descriptor_limit():
        near, far = socket.socketpair()
    with near, far:
        near.setblocking(False)
        if not Channel(near).send((), handles):
            raise system.out_of_descriptors()
        return Handle(far.detach())


def _unbundle(bundle: Handle) -> Sequence[Handle]:
    channel = Channel(datagrams.End(bundle))
    while not (deliveries := channel.receive()):
        pass
    return deliveries[0][1]
