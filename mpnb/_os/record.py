"""A few numbers that a child keeps in shared memory, where they outlive its death."""

import weakref

from mpnb._os import system
from mpnb._os.handles import Handle, view_of

POSITION = 0  # The index of the item that is running.
BATCH = 1  # The batch that POSITION belongs to.
EXIT = 2  # The exit code plus one, for when the fork server is not there to tell.
SPARE_BYTES = 3
GPU_BYTES = 4
_BYTES = 64


def create() -> Handle:
    return Handle(system.memory_file(_BYTES))


def open_record(file: Handle) -> memoryview:
    """The record's numbers. The descriptor is not needed afterwards."""
    return view_of(file.address(), _BYTES, file.mapping).cast("q")


# The record of each running child, for totals over all of them.
of_children: weakref.WeakKeyDictionary[object, memoryview] = weakref.WeakKeyDictionary()
