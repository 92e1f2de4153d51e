"""Allocation of shared memory, and its safe reuse.

Page faults are most of the cost of a large transfer, so a segment is reused once every process
has let go of it. The kernel keeps that count. What travels is a *lease*: an open file with a
shared lock, which lasts as long as any descriptor, mapping or undelivered message refers to it,
and ends by itself when a holder dies. The segment is free when an exclusive lock succeeds.

Small blocks are cut from slabs, front to back, so that they need few descriptors. One block keeps
its whole slab, so a slab holds only blocks of about one size, and either sealed ones or none.
"""

import contextlib
import ctypes
import fcntl
import mmap
import os
import tempfile
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from mpnb._os import system
from mpnb._os.handles import Block, Descriptor, Handle, Mapping, view_of

SPARE_BYTES = 1 << 30
SPARE_SEGMENTS = 64
IDLE_SECONDS = 1.5
_SLAB_BYTES = 4 << 20
_SMALL_SLAB_BYTES = 64 << 10
_CHECK_MEMORY_FROM = 16 << 20


@dataclass(eq=False)
class _Spare:
    """A segment that this process has let go of. Others may still hold its lease."""

    file: Handle
    size: int
    mapping: Mapping | None
    since: float


@dataclass
class _Slab:
    segment: "_Segment"
    used: int = 0
    touched: float = 0.0


def _lease(fd: int | None) -> int | None:
    if fd is not None:
        fcntl.flock(fd, fcntl.LOCK_SH)
    return fd


def _is_leased(file: Handle) -> bool:
    try:
        fcntl.flock(file.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return True
    fcntl.flock(file.fd, fcntl.LOCK_UN)
    return False


class _Lease(Descriptor):
    """On a segment that this process made. When dropped, it offers the segment for reuse."""

    # By `id`. If the collector could take a mapping with its lease, the spare would be unmapped.
    mappings: ClassVar[dict[int, Mapping]] = {}

    def __init__(self, fd: int, size: int, allocator: "_Allocator | None") -> None:
        super().__init__(fd)
        self.size = size
        self.allocator = allocator  # None when it must not be reused.

    def __del__(self, close: Any = os.close) -> None:
        try:
            mapping = self.mappings.pop(id(self), None)
            if self.allocator:
                self.allocator.take_back(self, mapping)
        finally:
            close(self.fd)


class _Segment(Handle):
    def __init__(self, fd: int, size: int, allocator: "_Allocator | None") -> None:
        self.size = size
        self.lease = _Lease(fd, size, allocator)
        super().__init__(fd, owner=self.lease)

    def _map(self, size: int, flags: int) -> Mapping:
        # A mapping outlives the lease, so it must not be made from the leased file.
        unlocked = system.reopen(self.fd) if self.lease.allocator else None
        if unlocked is None:
            self.lease.allocator = None
            return super()._map(size, flags)
        try:
            return Mapping(unlocked, 0, size, flags)
        finally:
            os.close(unlocked)

    def use(self, mapping: Mapping) -> None:
        _Lease.mappings[id(self.lease)] = mapping
        super().use(mapping)


class _Allocator:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.segments: weakref.WeakSet[_Segment] = weakref.WeakSet()
        self.spares: list[_Spare] = []
        self.loans: list[tuple[Handle, object]] = []
        self.slabs: dict[tuple[bool, int], _Slab] = {}  # By whether sealed, and by size class.
        self.janitor: threading.Thread | None = None

    def store(self, address: int, nbytes: int, sealed: bool, reuse: bool) -> Block:
        with self.lock:
            # Slabs double with every 32 open segments, so descriptors grow as log(bytes).
            doublings = min(len(self.segments) // 32, 12)
            if nbytes < (_SLAB_BYTES << doublings) // 8:
                block, warm = self._cut(nbytes, sealed, doublings), True
            else:
                segment, warm = self._segment(nbytes, reuse)
                block = Block(segment, 0, nbytes)
        if warm:
            ctypes.memmove(block.address(), address, nbytes)
        else:
            _write(block, address)
        return block

    def _cut(self, nbytes: int, sealed: bool, doublings: int) -> Block:
        size = _SLAB_BYTES
        while not sealed and size > _SMALL_SLAB_BYTES and nbytes * 256 < size:
            size //= 8
        slab = self.slabs.get((sealed, size))
        offset = slab.used + -slab.used % (mmap.PAGESIZE if sealed else 64) if slab else 0
        if slab is None or offset + nbytes > slab.segment.size:
            segment, _ = self._segment(size << doublings, reuse=True)
            segment.address()
            slab = self.slabs[sealed, size] = _Slab(segment)
            offset = 0
        slab.used, slab.touched = offset + nbytes, time.monotonic()
        return Block(slab.segment, offset, nbytes)

    def _segment(self, nbytes: int, reuse: bool) -> tuple[_Segment, bool]:
        """A segment with room for `nbytes`, and whether its pages already exist."""
        spare = self._free_spare(nbytes) if reuse else None
        if spare is None and nbytes >= _CHECK_MEMORY_FROM:
            self._check_memory(nbytes)
        with system.naming_the_descriptor_limit():
            size = spare.size if spare else nbytes
            file = spare.file if spare else Handle(system.memory_file(size))
            leased = _lease(system.reopen(file.fd)) if reuse else None
            if leased is None:
                segment = _Segment(os.dup(file.fd), size, None)
            else:
                segment = _Segment(leased, size, self)
        if spare and spare.mapping:
            segment.use(spare.mapping)
        self.segments.add(segment)
        if reuse:
            self._start_janitor()
        return segment, spare is not None

    def lend(self, kept: object) -> Handle:
        with system.naming_the_descriptor_limit(), tempfile.NamedTemporaryFile() as file:
            watched = Handle(os.dup(file.fileno()), 0)
            leased = Handle(os.open(file.name, os.O_RDONLY))
        _lease(leased.fd)
        with self.lock:
            self.loans.append((watched, kept))
            self._start_janitor()
        return leased

    def _start_janitor(self) -> None:
        if self.janitor is None:
            self.janitor = threading.Thread(target=self._tidy, name="mpnb-memory", daemon=True)
            self.janitor.start()

    def _free_spare(self, nbytes: int) -> _Spare | None:
        for spare in self.spares[::-1]:
            if nbytes <= spare.size <= nbytes * 1.25 and not _is_leased(spare.file):
                self._drop([spare])
                return spare
        return None

    def _check_memory(self, nbytes: int) -> None:
        if nbytes <= system.available_memory():
            return
        self._drop(self.spares[:])
        available = system.available_memory()
        if nbytes > available:
            raise MemoryError(
                f"{nbytes:,} bytes of shared memory are needed, "
                f"but only {available:,} bytes of memory are available"
            )

    def take_back(self, lease: _Lease, mapping: Mapping | None) -> None:
        # A finalizer calls this, at any moment and in any thread, so it waits for no lock.
        if len(self.spares) < SPARE_SEGMENTS and self.spare_bytes() + lease.size <= SPARE_BYTES:
            fd = system.reopen(lease.fd)
            if fd is not None:
                spare = _Spare(Handle(fd, 0), lease.size, mapping, time.monotonic())
                self.spares.append(spare)
                on_spare_change(self.spare_bytes())

    def spare_bytes(self) -> int:
        return sum(spare.size for spare in self.spares[:])

    def _drop(self, spares: list[_Spare]) -> None:
        for spare in spares:
            with contextlib.suppress(ValueError):
                self.spares.remove(spare)
        on_spare_change(self.spare_bytes())

    def _tidy(self) -> None:
        while self.janitor is threading.current_thread():
            time.sleep(IDLE_SECONDS / 3)
            self.give_back(time.monotonic() - IDLE_SECONDS)

    def give_back(self, idle_since: float) -> None:
        with self.lock:
            for kind in [kind for kind, slab in self.slabs.items() if slab.touched < idle_since]:
                self._retire_slab(kind)
            self._drop([spare for spare in self.spares[:] if spare.since < idle_since])
            self.loans = [loan for loan in self.loans if _is_leased(loan[0])]
            reusable = any(segment.lease.allocator for segment in self.segments)
            if not (self.slabs or reusable or self.spares or self.loans):
                self.janitor = None

    def _retire_slab(self, kind: tuple[bool, int]) -> None:
        """Drop an idle slab, unless it has blocks here: then its free end costs nothing."""
        self.slabs[kind].segment.lease.allocator = None
        survivor, used = weakref.ref(self.slabs[kind].segment), self.slabs[kind].used
        del self.slabs[kind]
        if segment := survivor():
            self.slabs[kind] = _Slab(segment, used)

    def forbid_reuse(self) -> None:
        with self.lock:
            for segment in self.segments:
                segment.lease.allocator = None


def _write(block: Block, address: int) -> None:
    """Fill a new segment: huge pages, and then `write`, which is twice as fast as page faults."""
    source = view_of(address, block.nbytes, None)
    done = 0
    while block.nbytes - done >= system.HUGE_PAGE and system.may_use_huge_pages():
        target = block.handle.address() + done
        if not system.make_huge(block.handle.fd, done, target):
            break
        ctypes.memmove(target, address + done, system.HUGE_PAGE)
        done += system.HUGE_PAGE
    while done < block.nbytes:
        done += os.pwrite(block.handle.fd, source[done : done + (1 << 30)], done)


def store(address: int, nbytes: int, *, reuse: bool = True) -> Block:
    """Copy bytes into shared memory, where any holder may change them.

    Without `reuse`, a large block's memory is freed the moment that its last holder lets go.
    """
    return _allocator.store(address, nbytes, False, reuse)


def store_sealed(address: int, nbytes: int) -> Block:
    """Copy bytes that are to stay as they are. They suit `PrivateMapping`, and other hosts."""
    block = _allocator.store(address, nbytes, True, True)
    block.handle.sealed.append((block.offset, nbytes))
    return block


def store_bytes(data: bytes) -> Block:
    return store_sealed(_address_of(data), len(data))


def zeros(nbytes: int) -> Block:
    data = bytes(max(1, nbytes))
    return store(_address_of(data), len(data))


def _address_of(data: bytes) -> int:
    return ctypes.cast(data, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def lend(kept: object) -> Handle:
    """A descriptor that keeps an object alive here for as long as any process holds it."""
    return _allocator.lend(kept)


def spare_bytes() -> int:
    return _allocator.spare_bytes()


def give_back() -> None:
    """Free everything that is kept for reuse, now."""
    _allocator.give_back(float("inf"))


def _start_afresh() -> None:
    """A forked child must not hand out the same bytes as its parent."""
    global _allocator, on_spare_change
    on_spare_change = _ignore
    _allocator = _Allocator()


def _ignore(nbytes: int) -> None:
    pass


on_spare_change: Callable[[int], None] = _ignore
_allocator = _Allocator()
# A forked child inherits mappings that hold no lease, so nothing shows when it has let go.
os.register_at_fork(before=lambda: _allocator.forbid_reuse(), after_in_child=_start_afresh)
