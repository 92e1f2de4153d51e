"""Asks Linux which pages have been written, which is far cheaper than comparing them.

In a private mapping of a file, those are the pages that no longer belong to the file. Other memory
is write-protected through userfaultfd in its asynchronous mode (Linux 6.7), in which the kernel
lifts the protection by itself at the first write. PAGEMAP_SCAN then finds those pages.
"""

import contextlib
import ctypes
import fcntl
import functools
import mmap
import os
import platform
import struct
import sys
import weakref

from mpnb._os import system
from mpnb._os.handles import Handle

# From linux/userfaultfd.h and linux/fs.h.
_SYSCALL = {"x86_64": 323, "aarch64": 282}
_USER_MODE_ONLY = 1
_API, _API_VERSION, _FEATURES = 0xC018AA3F, 0xAA, 1 << 13 | 1 << 15
_REGISTER, _REGISTER_MODE, _UNREGISTER = 0xC020AA00, 2, 0x8010AA01
_PROTECT, _PROTECT_MODE = 0xC018AA06, 1
_SCAN, _SCAN_ONLY_WATCHED, _WRITTEN, _FILE_OR_SHARED = 0xC0606610, 2, 1 << 1, 1 << 2

# The top byte of a page's entry in /proc/self/pagemap, and for each value whether it was copied.
_PRESENT, _SWAPPED, _OF_A_FILE = 0x80, 0x40, 0x20
_IS_COPY = bytes(bool(top & (_PRESENT | _SWAPPED)) and not top & _OF_A_FILE for top in range(256))
_ASK_FROM = 1 << 17  # Bytes. Fewer are compared in less time than it takes to ask.

_watches: "weakref.WeakSet[Watch]" = weakref.WeakSet()


def copied_on_write(address: int, nbytes: int) -> list[tuple[int, int]]:
    """The spans of a private mapping that may differ from its file, as offsets from `address`."""
    skip, page = address % mmap.PAGESIZE, mmap.PAGESIZE
    states = _page_states(address - skip, skip + nbytes) if nbytes >= _ASK_FROM else None
    if states is None:
        return [(0, nbytes)]
    copied, spans, last = states.translate(_IS_COPY) + b"\0", [], 0
    while (first := copied.find(1, last)) >= 0:
        last = copied.find(0, first)
        spans.append((max(0, first * page - skip), min(last * page - skip, nbytes)))
    return spans


def may_be_a_file(address: int) -> bool:
    """False only if the byte at this address is surely in this process's own memory."""
    ctypes.string_at(address, 1)  # A page that is absent has no state.
    states = _page_states(address, 1)
    return states is None or not _IS_COPY[states[0]]


def _page_states(address: int, nbytes: int) -> bytes | None:
    if not system.LINUX or sys.byteorder != "little":
        return None
    size = -(-nbytes // mmap.PAGESIZE) * 8
    try:
        pagemap = Handle(os.open("/proc/self/pagemap", os.O_RDONLY), 0)
        entries = os.pread(pagemap.fd, size, address // mmap.PAGESIZE * 8)
    except OSError:
        return None
    return entries[7::8] if len(entries) == size else None


class Watch:
    """Whole pages, from `start` to `stop`."""

    def __init__(self, start: int, stop: int, faults: Handle, pagemap: Handle) -> None:
        self.start, self.stop = start, stop
        self._faults, self._pagemap = faults, pagemap
        self._active = True
        _ioctl(faults, _REGISTER, start, stop - start, _REGISTER_MODE, 0)
        _ioctl(faults, _PROTECT, start, stop - start, _PROTECT_MODE)

    def ends(self, address: int, nbytes: int) -> list[tuple[int, int]]:
        """The spans of the watched range that the caller must compare: those beyond whole pages."""
        return [(0, self.start - address), (self.stop - address, nbytes)]

    def is_untouched(self) -> bool:
        """True only if the pages surely hold what they held when the watch began."""
        if not self._active:
            return False
        # Other processes can write to a file's pages, unseen, so those count as written.
        found, kinds = (ctypes.c_uint64 * 3)(), _WRITTEN | _FILE_OR_SHARED
        where = self.start, self.stop, 0, ctypes.addressof(found), 1, 1
        with contextlib.suppress(OSError):
            if not _ioctl(self._pagemap, _SCAN, 96, _SCAN_ONLY_WATCHED, *where, 0, 0, kinds, kinds):
                return True
        self.end()
        return False

    def end(self) -> None:
        if self._active:
            self._active = False
            with contextlib.suppress(OSError):
                _ioctl(self._faults, _UNREGISTER, self.start, self.stop - self.start)

    def __del__(self) -> None:
        with contextlib.suppress(Exception):  # The interpreter may be shutting down.
            self.end()


def watch(address: int, nbytes: int) -> Watch | None:
    """Watch the whole pages within a range. None where that is missing or forbidden."""
    start = address + -address % mmap.PAGESIZE
    stop = (address + nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
    files = _files()
    if files is None or stop <= start:
        return None
    # Protecting a page again would hide a write from whoever was watching it.
    if any(other._active and other.start < stop and start < other.stop for other in _watches):
        return None
    try:
        new = Watch(start, stop, *files)
    except OSError:
        return None
    _watches.add(new)
    return new


def _ioctl(file: Handle, request: int, *numbers: int) -> int:
    arguments = bytearray(struct.pack(f"{len(numbers)}Q", *numbers))
    return int(fcntl.ioctl(file.fd, request, arguments, True))


@functools.cache
def _files() -> tuple[Handle, Handle] | None:
    number = _SYSCALL.get(platform.machine())
    if not (system.LINUX and number):
        return None
    fd = ctypes.CDLL(None).syscall(number, os.O_CLOEXEC | _USER_MODE_ONLY)
    if fd < 0:
        return None
    faults = Handle(fd, 0)
    try:
        _ioctl(faults, _API, _API_VERSION, _FEATURES, 0)
        return faults, Handle(os.open("/proc/self/pagemap", os.O_RDONLY), 0)
    except OSError:
        return None


def _after_fork() -> None:
    """The inherited descriptors act on the parent's memory."""
    for each in _watches:
        each._active = False
    _files.cache_clear()


os.register_at_fork(after_in_child=_after_fork)
