"""Asks Linux whether a range of memory has been written, which is far cheaper than comparing it.

The pages are write-protected through userfaultfd in its asynchronous mode (Linux 6.7), in which
the kernel lifts the protection by itself at the first write. PAGEMAP_SCAN then finds those pages.
Where any of that is missing or forbidden, `watch` returns None.
"""

import contextlib
import ctypes
import fcntl
import functools
import mmap
import os
import platform
import resource
import struct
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

_watches: "weakref.WeakSet[Watch]" = weakref.WeakSet()


class Watch:
    """Whole pages, from `start` to `stop`."""

    def __init__(self, start: int, stop: int, faults: Handle, pagemap: Handle) -> None:
        self.start, self.stop = start, stop
        self._faults, self._pagemap = faults, pagemap
        self._fault_count = -1
        self._active = True
        _ioctl(faults, _REGISTER, start, stop - start, _REGISTER_MODE, 0)
        _ioctl(faults, _PROTECT, start, stop - start, _PROTECT_MODE)

    def ends(self, address: int, nbytes: int) -> list[tuple[int, int]]:
        """The spans of the watched range that the caller must compare, before `is_untouched`.

        They are the parts beyond whole pages, and the first byte of those.
        """
        return [(0, self.start - address + 1), (self.stop - address, nbytes)]

    def is_untouched(self) -> bool:
        """True only if the pages surely hold what they held when the watch began."""
        if not self._active:
            return False
        # A write to a protected page is a fault. So is the caller's read, if it was mapped anew.
        usage = resource.getrusage(resource.RUSAGE_SELF)
        fault_count = usage.ru_minflt + usage.ru_majflt
        if fault_count == self._fault_count:
            return True
        # Other processes can write to a file's pages, unseen, so those count as written.
        found, kinds = (ctypes.c_uint64 * 3)(), _WRITTEN | _FILE_OR_SHARED
        where = self.start, self.stop, 0, ctypes.addressof(found), 1, 1
        with contextlib.suppress(OSError):
            if not _ioctl(self._pagemap, _SCAN, 96, _SCAN_ONLY_WATCHED, *where, 0, 0, kinds, kinds):
                self._fault_count = fault_count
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
    """Watch the whole pages within a range."""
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
