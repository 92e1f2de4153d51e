"""Messages that stand alone, for a receiver that may lack the definitions in them."""

from typing import Any

from mpnb._notebook import capture
from mpnb._notebook.restore import Restored
from mpnb._pickling import definitions, diagnose
from mpnb._pickling.encoder import Encoder, Packed, Travel, unpack
from mpnb._pickling.glossary import Glossary

# A packed object, and a capture of the definitions that it names.
Parcel = tuple[Packed, bytes | None]

is_child = False  # The notebook's own globals are never assigned by a message.


def pack_parcel(
    encoder: Encoder, obj: object, subject: str, advice: str, glossary: Glossary | None = None
) -> Parcel:
    """Pack an object with its definitions. The descriptors that it needs are in `encoder`."""
    try:
        packed = encoder.pack(obj, glossary)
    except BaseException as error:
        encoder.definitions.clear()
        raise diagnose.unsendable(subject, obj, error, advice)  # noqa: B904
    return packed, definitions_of(encoder) if encoder.definitions else None


def definitions_of(encoder: Encoder) -> bytes | None:
    """Capture the definitions that the encoder has met since this was last called."""
    needed = dict(encoder.definitions)
    encoder.definitions.clear()
    going_home = encoder.travel is Travel.RETURNED
    if going_home and needed.keys() <= definitions.received:
        return None
    captured = capture.capture_definitions(
        needed,
        skip=definitions.received if going_home else (),
        follow_globals=not going_home,
        optional=bool,
        may_lend=encoder.may_lend,
    )
    encoder.handles.update((handle.key, handle) for handle in captured.handles)
    return captured.payload


def receive_definitions(payload: bytes | None) -> Restored | None:
    """Build what is missing here. Hold the result until the object has been unpacked."""
    return Restored(payload, only_missing=True, set_globals=is_child) if payload else None


def unpack_parcel(parcel: Parcel, subject: str) -> Any:
    try:
        _held = receive_definitions(parcel[1])
        return unpack(parcel[0])
    except BaseException as error:
        raise diagnose.unloadable(subject, error)  # noqa: B904
