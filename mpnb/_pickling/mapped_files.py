"""Memory that another library has mapped from a file: a memmap, `SharedMemory`, a `RawArray`.

The receiver maps the same file, so writes arrive and nothing is copied.
"""

import os
import weakref
from typing import Any, NamedTuple

import numpy as np

from mpnb._os import mappings, system
from mpnb._os.handles import Handle
from mpnb._pickling.encoder import Encoder

Memmap = np.memmap[Any, Any]

_open_files: weakref.WeakValueDictionary[tuple[int, int, bool], Memmap] = (
    weakref.WeakValueDictionary()
)


class Named(NamedTuple):
    """A file by its path, which a cluster's hosts may have too."""

    path: str
    host: str
    inode: int


class Position(NamedTuple):
    file: Named | int  # Or the key of its descriptor.
    offset: int
    writable: bool

    def open(self) -> Memmap:
        """The whole file. All that lies in it shares one mapping, which needs a descriptor."""
        mode: Any = "r+" if self.writable else "r"
        source = self.file.path if isinstance(self.file, Named) else Handle.find(self.file).fd
        with (
            system.naming_the_descriptor_limit(),
            open(source, mode + "b", buffering=0, closefd=isinstance(source, str)) as file,
        ):
            stat = os.fstat(file.fileno())
            here = isinstance(self.file, Named) and self.file.host == os.uname().nodename
            if here and isinstance(self.file, Named) and self.file.inode != stat.st_ino:
                raise OSError(f"the mapped file {source} has been replaced since the call")
            key = stat.st_dev, stat.st_ino, self.writable
            whole = _open_files.get(key)
            if whole is None or len(whole) != stat.st_size:
                whole = _open_files[key] = np.memmap(file, np.uint8, mode)
            return whole


def by_path(path: str, offset: int, writable: bool) -> Position:
    return Position(Named(path, os.uname().nodename, os.stat(path).st_ino), offset, writable)


def by_descriptor(encoder: Encoder, mapping: mappings.FileMapping, address: int) -> Position | None:
    """It reaches the file even if that has been deleted or replaced. None if nothing does."""
    handle = mapping.reopen()
    if handle is None:
        return None
    offset = mapping.offset + address - mapping.address
    return Position(encoder.carry(handle), offset, mapping.writable)
