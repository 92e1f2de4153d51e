"""Which file, if any, lies under memory that another library has mapped. Only Linux can tell."""

import contextlib
import os
import re
import weakref
from pathlib import Path
from typing import NamedTuple

from mpnb._os import system, writes
from mpnb._os.handles import Handle, private_mapping_at

_FILE_LINE = re.compile(rb"^(\w+)-(\w+) .(.).(.) (\w+) \S+ ([1-9]\d*) +(.*)$", re.MULTILINE)


class FileMapping(NamedTuple):
    address: int
    offset: int
    writable: bool
    shared: bool
    inode: int
    path: str  # Ends in " (deleted)" once no name leads to the file.

    def is_at(self, path: str) -> bool:
        try:
            return os.stat(path).st_ino == self.inode
        except OSError:
            return False

    def reopen(self) -> Handle | None:
        """The file, by its name or else by a descriptor, of which Python's `mmap` keeps one."""
        path = self.path if self.is_at(self.path) else self._open_link()
        if path is None or not os.path.isfile(path):  # A device, as under pinned memory.
            return None
        with system.naming_the_descriptor_limit():
            handle = Handle(os.open(path, os.O_RDWR if self.writable else os.O_RDONLY), 0)
        # The key is the same each time, so that a global does not look changed.
        identity = os.fstat(handle.fd).st_dev, self.inode, self.writable
        return handle.renamed(hash(identity) & (1 << 63) - 1)

    def _open_link(self) -> str | None:
        for name in os.listdir("/proc/self/fd"):
            with contextlib.suppress(OSError):
                link = f"/proc/self/fd/{name}"
                if os.fstat(int(name)).st_ino == self.inode and _same(os.readlink(link), self.path):
                    return link
        return None


def _same(path: str, other: str) -> bool:
    return path.removesuffix(" (deleted)") == other.removesuffix(" (deleted)")


# Reading the kernel's list takes a millisecond. By owner's id: the address, and what is there.
_known: dict[int, tuple[int, FileMapping | None]] = {}


def under(owner: object, address: int) -> FileMapping | None:
    """The mapping at an address, which stays mapped for as long as `owner` lives."""
    asked, mapping = _known.get(id(owner), (None, None))
    if asked == address:
        return mapping
    if not system.LINUX or private_mapping_at(address) or not writes.may_be_a_file(address):
        return None
    mapping = _find(address)
    with contextlib.suppress(TypeError):  # Not everything can be weakly referenced.
        if asked is None:
            weakref.finalize(owner, _known.pop, id(owner), None).atexit = False
        _known[id(owner)] = address, mapping
    return mapping


def _find(address: int) -> FileMapping | None:
    with system.naming_the_descriptor_limit():
        listing = Path("/proc/self/maps").read_bytes()
    for start, stop, writable, shared, offset, inode, path in _FILE_LINE.findall(listing):
        if int(start, 16) <= address < int(stop, 16):
            where = int(start, 16), int(offset, 16)
            return FileMapping(
                *where, writable == b"w", shared == b"s", int(inode), os.fsdecode(path)
            )
    return None
