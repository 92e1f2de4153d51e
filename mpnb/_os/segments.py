"""Allocation of shared memory, and its safe reuse.

Page faults are most of the cost of a large transfer, so a segment is reused once every process
has let go of it. The kernel keeps that count. What travels is a *lease*: an open file with a
shared lock, which lasts as long as any descriptor, mapping or undelivered message refers to it,
and ends by itself when a holder dies. The segment is free when an exclusive lock succeeds.

Small blocks are cut from slabs, front to back, so that they need few descriptors.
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
from typing import Any

from mpnb._os import system
from mpnb._os.handles import Block, Handle, Mapping, view_of

SPARE_BYTES = 1 << 30
SPARE_SEGMENTS = 64
IDLE_SECONDS = 1.5
_SLAB_BYTES = 4 << 20
_CHECK_MEMORY_FROM = 16 << 20


@dataclass(eq=False)
class _Spare:
    """A segment that this process has let go of. Others may still hold its lease."""

    file: Handle
    size: int
    mapping: Mapping | None
    since: float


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


class _Segment(Handle):
    """The lease on a segment that this process made."""

    def __init__(self, fd: int, size: int, allocator: "_Allocator | None") -> None:
        super().__init__(fd)
        self.size = size
        self.allocator = allocator  # None when it must not be reused.

    def _map(self, size: int, flags: int) -> Mapping:
        # A mapping outlives the lease, so it must not be made from the leased file.
        unlocked = system.reopen(self.fd) if self.allocator else None
        if unlocked is None:
            self.allocator = None
            return super()._map(size, flags)
        try:
            return Mapping(unlocked, 0, size, flags)
        finally:
            os.close(unlocked)

    def __del__(self, close: Any = os.close) -> None:
        try:
            if self.allocator:
                self.allocator.take_back(self)
        finally:
            close(self.fd)


class _Allocator:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.segments: weakref.WeakSet[_Segment] = weakref.WeakSet()
        self.spares: list[_Spare] = []
        self.loans: list[tuple[Handle, object]] = []
        self.slab: _Segment | None = None
        self.slab_used = 0
        self.slab_touched = 0.0
        self.janitor: threading.Thread | None = None

    def store(self, address: int, nbytes: int, alignment: int, reuse: bool) -> Block:
        with self.lock:
            # Slabs double with every 32 open segments, so descriptors grow as log(bytes).
            slab_bytes = _SLAB_BYTES << min(len(self.segments) // 32, 12)
            if nbytes < slab_bytes // 8:
                block, warm = self._cut(nbytes, alignment, slab_bytes), True
            else:
                segment, warm = self._segment(nbytes, reuse)
                block = Block(segment, 0, nbytes)
        if warm:
            ctypes.memmove(block.address(), address, nbytes)
        else:
            _write(block, address)
        return block

    def _cut(self, nbytes: int, alignment: int, slab_bytes: int) -> Block:
        offset = -(-self.slab_used // alignment) * alignment
        if self.slab is None or offset + nbytes > self.slab.size:
            self.slab, _ = self._segment(slab_bytes, reuse=True)
            self.slab.address()
            offset = 0
        self.slab_used = offset + nbytes
        self.slab_touched = time.monotonic()
        return Block(self.slab, offset, nbytes)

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

    def take_back(self, segment: _Segment) -> None:
        # A finalizer calls this, at any moment and in any thread, so it waits for no lock.
        if len(self.spares) < SPARE_SEGMENTS and self.spare_bytes() + segment.size <= SPARE_BYTES:
            fd = system.reopen(segment.fd)
            if fd is not None:
                spare = _Spare(Handle(fd, 0), segment.size, segment.mapping, time.monotonic())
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
            if self.slab and self.slab_touched < idle_since:
                self._retire_slab()
            self._drop([spare for spare in self.spares[:] if spare.since < idle_since])
            self.loans = [loan for loan in self.loans if _is_leased(loan[0])]
            reusable = any(segment.allocator for segment in self.segments)
            if not (self.slab or reusable or self.spares or self.loans):
                self.janitor = None

    def _retire_slab(self) -> None:
        """Drop an idle slab, unless it has blocks here: then its free end costs nothing."""
        assert self.slab is not None
        self.slab.allocator = None
        survivor = weakref.ref(self.slab)
        self.slab = None
        self.slab = survivor()

    def forbid_reuse(self) -> None:
        with self.lock:
            for segment in self.segments:
                segment.allocator = None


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


def store(address: int, nbytes: int, *, whole_pages: bool = False, reuse: bool = True) -> Block:
    """Copy bytes into shared memory.

    `whole_pages` suits the block to `private_view`. Without `reuse`, a large block's memory is
    freed the moment that its last holder lets go.
    """
    return _allocator.store(address, nbytes, mmap.PAGESIZE if whole_pages else 64, reuse)


def store_bytes(data: bytes) -> Block:
    address = ctypes.cast(data, ctypes.c_void_p).value or 0  # type: ignore[arg-type]
    return store(address, len(data)).seal()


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
