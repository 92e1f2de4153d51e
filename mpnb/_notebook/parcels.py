"""Messages that stand alone, for a receiver that may lack the definitions in them."""

from mpnb._notebook import capture
from mpnb._notebook.restore import Restored
from mpnb._pickling import definitions
from mpnb._pickling.encoder import Encoder, Travel

is_child = False  # The notebook's own globals are never assigned by a message.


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
