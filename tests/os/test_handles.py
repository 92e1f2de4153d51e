"""A descriptor is closed only once nothing can find it."""

import ctypes
import os

import pytest

from mpnb._os import handles, segments
from mpnb._os.handles import Handle


def pipe_end():
    read, write = os.pipe()
    os.close(write)
    return Handle(read)


def segment():
    data = ctypes.create_string_buffer(4 << 20)
    return segments.store(ctypes.addressof(data), len(data)).handle


@pytest.mark.parametrize("make", [pipe_end, segment])
def test_a_handle_cannot_be_found_while_its_descriptor_closes(make, monkeypatch):
    handle, found = make(), []
    key, fd = handle.key, handle.fd

    def close(number):  # Another thread may run here, and receive a message with the same key.
        if number == fd:
            found.append(handles._by_key.get(key))
        os.close(number)

    monkeypatch.setattr(type(handle._owner).__del__, "__defaults__", (close,))
    del handle
    assert found == [None]
