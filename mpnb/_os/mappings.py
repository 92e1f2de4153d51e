"""Which file, if any, lies under memory that another library has mapped. Only Linux can tell."""

import contextlib
import os
import re
import weakref
from pathlib import Path
from typing import NamedTuple

from mpnb._os import system, writes

_FILE_LINE = re.compile(rb"^(\w+)-(\w+) .(.).(.) (\w+) \S+ ([1-9]\d*) +(.*)$", re.MULTILINE)


class FileMapping(NamedTuple):
    address: int
    offset: int
    writable: bool
    shared: bool
    inode: int
    path: str  # Ends in " (deleted)" once no name leads to the file.

    def has_its_name(self) -> bool:
        try:
            return os.stat(self.path).st_ino == self.inode
        except OSError:
            return False

    def descriptor(self) -> int | None:
        """One of this process's descriptors for the file. Python's `mmap` keeps one open."""
        for name in os.listdir("/proc/self/fd"):
            with contextlib.suppress(OSError):
                link = f"/proc/self/fd/{name}"
                if os.fstat(int(name)).st_ino == self.inode and _same(os.readlink(link), self.path):
                    return int(name)
        return None


def _same(path: str, other: str) -> bool:
    return path.removesuffix(" (deleted)") == other.removesuffix(" (deleted)")


# Reading the kernel's list takes a millisecond. By owner's id: the address, and what is there.
_known: dict[int, tuple[int, FileMapping | None]] = {}


def under(owner: object, address: int, *, afresh: bool = False) -> FileMapping | None:
    """The mapping at an address, which stays mapped for as long as `owner` lives."""
    asked, mapping = _known.get(id(owner), (None, None))
    if asked == address and not afresh:
        return mapping
    if not (system.LINUX and writes.may_be_a_file(address)):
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
