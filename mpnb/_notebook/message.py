"""Objects for a receiver that may lack their functions and classes: results, and what queues carry.

`definitions_of` describes those, and `receive_definitions` builds them. `write` and `read` put it
all in one datagram, for queues and pipes. That is a plain pickle if nothing more is needed.
Otherwise it is a tag, the keys of its descriptors, and a body, in shared memory if it is large.
"""

import pickle
import socket
from collections.abc import Sequence
from typing import Any

from mpnb._notebook.state import capture
from mpnb._notebook.state.manifest import GLOBAL
from mpnb._notebook.state.restore import Restored
from mpnb._os import datagrams, segments, system
from mpnb._os.channel import MAX_DESCRIPTORS, Channel
from mpnb._os.datagrams import Datagram
from mpnb._os.handles import Block, Handle
from mpnb._pickling import definitions, diagnose
from mpnb._pickling.encoder import ATOMS, Encoder, Travel, unpack

WITH_HANDLES, _WITHOUT_HANDLES = 1, 2  # A datagram's first byte. No pickle begins with these.
_INLINE_BYTES = datagrams.MAX_BYTES - 4096  # The rest is for keys.
_ADVICE = "send plain data in its place"
_REMEMBERED = 16

is_child = False  # The notebook's own globals are never assigned by a message.

# Describing a class costs a hundred times as much as a message, and the same few come in runs.
_described: dict[object, capture.Capture] = {}
_received: dict[bytes, tuple[list[int], set[str | int]]] = {}  # Their tokens, and their globals.
_idle_encoders: list[Encoder] = []


def definitions_of(encoder: Encoder) -> bytes | None:
    """Describe the definitions that the encoder has met since this was last called."""
    needed = dict(encoder.definitions)
    encoder.definitions.clear()
    going_home = encoder.travel is Travel.RETURNED
    if not needed or (going_home and needed.keys() <= definitions.received):
        return None
    key = going_home, *needed
    captured = _described.get(key)
    if captured is None or not captured.is_current():
        captured = capture.capture_definitions(
            needed,
            skip=definitions.received if going_home else (),
            follow_globals=not going_home,
            optional=bool,
            may_lend=encoder.may_lend,
        )
        if not captured.handles:  # Otherwise this would keep shared memory alive.
            _remember(_described, key, captured)
    encoder.handles.update((handle.key, handle) for handle in captured.handles)
    return captured.payload


def receive_definitions(payload: bytes | None) -> object:
    """Build what is missing here. Hold the result until the object has been unpacked."""
    if not payload:
        return None
    tokens, names = _received.get(payload, ([], set()))
    known = list(map(definitions.known, tokens))
    is_complete = known and all(each is not None for each in known)
    if is_complete and (not names or names <= definitions.main_namespace().keys()):
        return known
    restored = Restored(payload, only_missing=True, set_globals=is_child)
    names = {key.name for key in restored.groups if key[:2] == (GLOBAL, definitions.MAIN)}
    _remember(_received, payload, (list(restored.definitions), names if is_child else set()))
    return restored


def _remember(table: dict[Any, Any], key: object, value: object) -> None:
    if len(table) >= _REMEMBERED:
        table.clear()
    table[key] = value


def write(obj: object) -> Datagram:
    if type(obj) in ATOMS and len(data := pickle.dumps(obj, 5)) < _INLINE_BYTES:
        return data, ()
    try:
        encoder = _idle_encoders.pop()
    except IndexError:
        # The message may outlive a child, so a child can't lend its GPU memory.
        encoder = Encoder(Travel.SENT, may_lend=not is_child)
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
    description = definitions_of(encoder) if encoder.definitions else None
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
        _held = receive_definitions(description)
        return unpack(packed)
    except Exception as error:
        raise diagnose.unloadable("the message", error)  # noqa: B904


def _bundle(handles: Sequence[Handle]) -> Handle:
    """A socket in which the handles wait, since one datagram can't carry so many."""
    with system.naming_the_descriptor_limit():
        near, far = socket.socketpair()
    with near, far:
        if not Channel[None, None](near, blocking=False).send(None, handles):
            raise system.too_many_in_flight()
        return Handle(far.detach())


def _unbundle(bundle: Handle) -> Sequence[Handle]:
    channel = Channel[None, None](datagrams.End(bundle))
    while not (deliveries := channel.receive()):
        pass
    return deliveries[0][1]
