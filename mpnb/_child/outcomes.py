"""Pickles what a child's work returned or raised. The handles that go with it are in `encoder`."""

import time

from mpnb._notebook import message
from mpnb._notebook.state import restore
from mpnb._notebook.state.manifest import GLOBAL, Key
from mpnb._pickling import definitions, diagnose, failures
from mpnb._pickling.encoder import Encoder
from mpnb._pickling.variables import Collector
from mpnb._protocol import ProcessFailed, Raised, Returned


def returned(encoder: Encoder, value: object, subject: str) -> Returned:
    try:
        packed = encoder.pack(value)
    except BaseException as error:
        encoder.definitions.clear()
        raise diagnose.unsendable(subject, value, error, diagnose.PLAIN_DATA)  # noqa: B904
    return Returned(packed, message.definitions_of(encoder) if encoder.definitions else None)


def raised(encoder: Encoder, error: BaseException, with_locals: bool = True) -> Raised:
    """Never raises: an exception that can't be pickled still gives its type and message."""
    when = time.time()
    is_wanted = with_locals and not isinstance(error, KeyboardInterrupt)
    failure = failures.pack_failure(encoder, error, _collector() if is_wanted else None)
    try:
        return Raised(failure, message.definitions_of(encoder), when)
    except Exception:
        return Raised(failure._replace(packed=None), None, when)


def process_failed(error: BaseException) -> ProcessFailed:
    frames = failures.pack_frames(error.__traceback__, _collector())
    return ProcessFailed(diagnose.summarize(error), frames)


def _collector() -> Collector:
    """A debugger finds the other globals in the notebook."""
    own = {}
    for name, value in definitions.main_namespace().copy().items():
        sent = restore.held.get(Key(GLOBAL, definitions.MAIN, name))
        if not name.startswith("__") and (sent is None or sent.own or sent.value is not value):
            own[name] = value
    return Collector(own)
