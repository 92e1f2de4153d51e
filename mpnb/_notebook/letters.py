"""Objects as single datagrams, for queues and pipes, where any process may be the reader.

A letter is a plain pickle if that is all that it needs. Otherwise it is a tag, the keys of its
descriptors, and a body: the packed object with a description of the functions and classes in it.
A large body lies in shared memory.
"""

import pickle
import socket
from collections.abc import Sequence
from typing import Any

from mpnb._notebook import capture, parcels
from mpnb._os import datagrams, segments, system
from mpnb._os.channel import MAX_DESCRIPTORS, Channel
from mpnb._os.datagrams import Datagram
from mpnb._os.handles import Block, Handle
from mpnb._pickling import definitions, diagnose
from mpnb._pickling.encoder import ATOMS, Encoder, Travel, unpack

WITH_HANDLES, _WITHOUT_HANDLES = 1, 2  # A letter's first byte. No pickle begins with these.
_INLINE_BYTES = datagrams.MAX_BYTES - 4096  # The rest is for keys.
_ADVICE = "send plain data in its place"
_REMEMBERED = 16

# Describing a class costs a hundred times as much as a letter, and the same few come in runs.
_described: dict[tuple[int, ...], capture.Capture] = {}  # By the tokens that were asked for.
_learned: dict[bytes, list[int]] = {}  # The tokens in each description that was read.
_idle_encoders: list[Encoder] = []


def write(obj: object) -> Datagram:
    if type(obj) in ATOMS and len(data := pickle.dumps(obj, 5)) < _INLINE_BYTES:
        return data, ()
    try:
        encoder = _idle_encoders.pop()
    except IndexError:
        # The letter may outlive a child, so a child can't lend its GPU memory.
        encoder = Encoder(Travel.SENT, may_lend=not parcels.is_child)
    try:
        return _write(encoder, obj)
    finally:
        encoder.forget()
        _idle_encoders.append(encoder)


def _write(encoder: Encoder, obj: object) -> Datagram:
    try:
        data, table = packed = encoder.pack(obj)
    except Exception as error:
        raise diagnose.unsendable("the message holds a value", obj, error, _ADVICE)  # noqa: B904
    description = _describe(encoder) if encoder.definitions else None
    if not (table or description or encoder.handles) and len(data) < _INLINE_BYTES:
        return data, ()
    body: Any = pickle.dumps((packed, description), 5)
    if len(body) >= _INLINE_BYTES:
        block = segments.store_bytes(body)
        encoder.carry(block.handle)
        body = block.name
    keys, handles = list(encoder.handles), list(encoder.handles.values())
    if len(handles) > MAX_DESCRIPTORS:
        keys, handles = [], [_bundle(handles)]
    tag = WITH_HANDLES if handles else _WITHOUT_HANDLES
    return bytes([tag]) + pickle.dumps((keys, body), 5), handles


def _describe(encoder: Encoder) -> bytes:
    """The functions and classes in a letter, as they are now."""
    tokens = tuple(encoder.definitions)
    captured = _described.get(tokens)
    if captured is None or not captured.is_current():
        captured = capture.capture_definitions(
            encoder.definitions, optional=bool, may_lend=encoder.may_lend
        )
        if not captured.handles:  # Otherwise this would keep shared memory alive.
            _remember(_described, tokens, captured)
    for handle in captured.handles:
        encoder.carry(handle)
    return captured.payload


def read(data: bytes, handles: Sequence[Handle]) -> Any:
    """Rebuild the object. If `handles` is a list, it is left holding the ones that were used."""
    try:
        if not data or data[0] not in (WITH_HANDLES, _WITHOUT_HANDLES):
            return pickle.loads(data)
        keys, body = pickle.loads(data[1:])
        if isinstance(handles, list) and handles:
            handles[:] = map(Handle.renamed, handles, keys) if keys else _unbundle(handles[0])
        if type(body) is tuple:
            body = Block.named(*body).shared_view()
        packed, description = pickle.loads(body)
        _held = description and _learn(description)
        return unpack(packed)
    except Exception as error:
        raise diagnose.unloadable("the message", error)  # noqa: B904


def _learn(description: bytes) -> object:
    """Build the definitions that are missing here. The result keeps them alive."""
    known = list(map(definitions.known, _learned.get(description, ())))
    if known and not any(each is None for each in known):
        return known
    restored = parcels.receive_definitions(description)
    assert restored
    _remember(_learned, description, list(restored.definitions))
    return restored


def _remember(table: dict[Any, Any], key: object, value: object) -> None:
    if len(table) >= _REMEMBERED:
        table.clear()
    table[key] = value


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
