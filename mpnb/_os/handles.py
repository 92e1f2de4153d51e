"""Descriptors that travel between processes, and the memory that they map.

A message names a descriptor by its key. The channel carries the descriptor beside the message,
and the receiver finds it here.
"""

import bisect
import ctypes
import mmap
import os
import threading
import weakref
from typing import Any, Generic, NamedTuple, TypeVar

from mpnb._os import system

# Python's mmap keeps a duplicate descriptor open for each mapping; libc's needs none.
libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_ssize_t
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
libc.memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]

BlockName = tuple[int, int, int]  # What a message calls a block: its key, offset and size.

T = TypeVar("T")
_AnySize = ctypes.c_ubyte * (1 << 46)
# Mapping all pages at once is several times cheaper than a fault on each, if they are used.
_POPULATE_UP_TO = 128 << 20


def view_of(address: int, nbytes: int, owner: object) -> memoryview:
    """Bytes at an address. The view keeps `owner` alive."""
    window: Any = _AnySize.from_address(address)
    window.owner = owner
    return memoryview(window).cast("B")[:nbytes]


def _place_for(size: int) -> int | None:
    """A free address that suits huge pages. It is only a hint: another thread may take it."""
    if size < system.HUGE_PAGE:
        return None
    room = size + system.HUGE_PAGE
    start = libc.mmap(None, room, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    if start == -1:
        return None
    libc.munmap(start, room)
    return int(start + -start % system.HUGE_PAGE)


class Mapping:
    """A writable mapping, unmapped when dropped. It keeps its file and the file's locks alive."""

    address = 0

    def __init__(self, fd: int, offset: int, size: int, flags: int) -> None:
        address = libc.mmap(
            _place_for(size), size, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, offset
        )
        if address == -1:
            reason = os.strerror(ctypes.get_errno())
            raise MemoryError(
                f"cannot map {size:,} bytes of shared memory: {reason} "
                "(see `ulimit -v` and vm.max_map_count)"
            )
        self.address = address
        self.size = size

    def __del__(self, unmap: Any = libc.munmap) -> None:
        if self.address:
            unmap(self.address, self.size)


class PrivateMapping(Mapping):
    """A copy of a block that costs memory only where it is written."""

    def __init__(self, fd: int, offset: int, size: int) -> None:
        super().__init__(fd, offset, size, mmap.MAP_PRIVATE)
        # What it began as. Unlike a descriptor, a second mapping is not scarce.
        self.pristine = Mapping(fd, offset, size, mmap.MAP_PRIVATE)
        private_mappings.add(self.address, self)


class _ByAddress(Generic[T]):
    def __init__(self) -> None:
        self.held: weakref.WeakValueDictionary[int, T] = weakref.WeakValueDictionary()
        self._sorted: list[int] = []  # Made on demand.

    def add(self, address: int, value: T) -> None:
        with _lock:
            self.held[address] = value
            self._sorted.clear()

    def at_or_below(self, address: int) -> T | None:
        with _lock:
            if not self._sorted:
                self._sorted.extend(sorted(self.held))
            index = bisect.bisect_right(self._sorted, address) - 1
            return self.held.get(self._sorted[index]) if index >= 0 else None


class Descriptor:
    """Closes a descriptor when dropped.

    A handle can't do that itself: until a finalizer returns, another thread can still find its
    object through a weak reference, and would be left with a closed descriptor.
    """

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def __del__(self, close: Any = os.close) -> None:
        close(self.fd)


class Handle:
    """A descriptor, which is closed once this is dropped. Key 0 is for one that has no name yet."""

    def __init__(self, fd: int, key: int | None = None, owner: object = None) -> None:
        """`owner` is what keeps the descriptor open, if that is not to be this alone."""
        self.fd = fd
        self._owner = Descriptor(fd) if owner is None else owner
        self.key = int.from_bytes(os.urandom(8)) if key is None else key
        self.mapping: Mapping | None = None
        # A library's object over the whole mapping.
        self.storage_ref: weakref.ref[Any] | None = None
        self.sealed: list[tuple[int, int]] = []  # Offset and size of blocks that never change.
        if self.key:
            _by_key[self.key] = self

    def renamed(self, key: int) -> "Handle":
        """Give a new descriptor its key, or return the handle that already has that key."""
        self.key = key
        with _lock:
            return _by_key.setdefault(key, self)

    @staticmethod
    def find(key: int) -> "Handle":
        """The handle that came with the message being read."""
        handle = _by_key.get(key)
        if handle is None:
            raise system.descriptor_lost()
        return handle

    def address(self, populate: bool = False) -> int:
        """Where the whole file is mapped, shared, in this process."""
        if self.mapping is None:
            size = os.fstat(self.fd).st_size
            extra = system.MAP_POPULATE if populate and size <= _POPULATE_UP_TO else 0
            with _lock:
                if self.mapping is None:
                    self.use(self._map(size, mmap.MAP_SHARED | extra))
        assert self.mapping is not None
        return self.mapping.address

    def _map(self, size: int, flags: int) -> Mapping:
        return Mapping(self.fd, 0, size, flags)

    def use(self, mapping: Mapping) -> None:
        """Take `mapping` as this file's, so that `Block.containing` finds it."""
        self.mapping = mapping
        _shared_mappings.add(mapping.address, self)


class Block(NamedTuple):
    """A run of bytes in a memory file."""

    handle: Handle
    offset: int
    nbytes: int

    @property
    def name(self) -> BlockName:
        return self.handle.key, self.offset, self.nbytes

    @staticmethod
    def named(key: int, offset: int, nbytes: int) -> "Block":
        return Block(Handle.find(key), offset, nbytes)

    @staticmethod
    def containing(address: int, nbytes: int) -> "Block | None":
        """The block at this address, if it lies in a shared mapping."""
        handle = _shared_mappings.at_or_below(address)
        if handle is None or handle.mapping is None:
            return None
        offset = address - handle.mapping.address
        return Block(handle, offset, nbytes) if offset + nbytes <= handle.mapping.size else None

    def address(self) -> int:
        large = self.offset == 0 and self.nbytes >= 1 << 19
        return self.handle.address(populate=large) + self.offset

    def read_into(self, address: int) -> None:
        system.prefer_huge_pages(address, self.nbytes)
        target, done = view_of(address, self.nbytes, None), 0
        while done < self.nbytes:  # One call reads at most 2 GiB.
            done += os.preadv(self.handle.fd, [target[done:]], self.offset + done)

    def shared_view(self) -> memoryview:
        return view_of(self.address(), self.nbytes, self.handle)


def private_mapping_at(address: int) -> PrivateMapping | None:
    mapping = private_mappings.at_or_below(address)
    return mapping if mapping and address < mapping.address + mapping.size else None


def bytes_held() -> int:
    """What the memory files that this process has mapped take up, whole slabs included."""
    shared = sum(os.fstat(each.fd).st_blocks * 512 for each in list(_shared_mappings.held.values()))
    return shared + sum(mapping.size for mapping in list(private_mappings.held.values()))


private_mappings: _ByAddress[PrivateMapping] = _ByAddress()
_shared_mappings: _ByAddress[Handle] = _ByAddress()
_by_key: weakref.WeakValueDictionary[int, Handle] = weakref.WeakValueDictionary()
_lock = threading.RLock()


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)
