"""Pickles what a child's work returned or raised. The handles that go with it are in `encoder`."""

import time

from mpnb._notebook import message
from mpnb._pickling import diagnose, failures
from mpnb._pickling.encoder import Encoder
from mpnb._protocol import Raised, Returned


def returned(encoder: Encoder, value: object, subject: str) -> Returned:
    try:
        packed = encoder.pack(value)
    except BaseException as error:
        encoder.definitions.clear()
        raise diagnose.unsendable(subject, value, error, diagnose.PLAIN_DATA)  # noqa: B904
    return Returned(packed, message.definitions_of(encoder) if encoder.definitions else None)


def raised(encoder: Encoder, error: BaseException) -> Raised:
    """Never raises: an exception that can't be pickled still gives its type and message."""
    when, failure = time.time(), failures.pack_failure(encoder, error)
    try:
        return Raised(failure, message.definitions_of(encoder), when)
    except Exception:
        return Raised(failure._replace(packed=None), None, when)
