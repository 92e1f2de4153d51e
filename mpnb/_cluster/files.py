"""Memory files across the network.

A message names memory by a file's key and an offset, so the receiver keeps a `Mirror` of each
file, with the same blocks at the same offsets. Only sealed blocks are sent, and each just once to
a host: other Dask workers there open the first one's mirror.
"""

import os
import weakref
from collections.abc import Iterable
from typing import Any

from mpnb._cluster import events
from mpnb._cluster.events import Name, Whereabouts
from mpnb._cluster.line import Line, pieces
from mpnb._os import system
from mpnb._os.handles import Block, Handle
from mpnb._runtime import driver

_CHECK_MEMORY_FROM = 16 << 20


class Excerpt(Handle):
    """Stands for one sealed block of a file, so that its other blocks are not sent with it."""

    def __init__(self, block: Block) -> None:
        super().__init__(block.handle.fd, 0, owner=block.handle)
        self.whole = block.handle
        self.sealed = [(block.offset, block.nbytes)]


class HostFiles:
    """The notebook's account of what one Dask worker holds. It runs in the driver's thread."""

    def __init__(self, line: Line[events.ToAgent], neighbours: list["HostFiles"]) -> None:
        self._line = line
        self._neighbours = neighbours  # Those of one host, this among them.
        self._announced: dict[int, set[tuple[int, int]]] = {}
        self._whereabouts: dict[int, Whereabouts] = {}
        self._unconfirmed: dict[Name, Block] = {}
        self._under_way: dict[Name, list[HostFiles]] = {}  # With the neighbours that wait for it.
        self._watches: dict[int, weakref.finalize[Any, Handle]] = {}
        neighbours.append(self)

    def provide(self, handles: Iterable[Handle]) -> list[int]:
        """See that these files' sealed blocks arrive. Returns the files' keys."""
        keys: dict[int, None] = {}
        for handle in handles:
            if not handle.sealed:
                raise RuntimeError("a descriptor can't be sent to another host")
            file = handle.whole if isinstance(handle, Excerpt) else handle
            keys[file.key] = None
            if file.key not in self._announced:
                self._announced[file.key] = set()
                watch = weakref.finalize(file, driver.current().call, self._free, file.key)
                watch.atexit = False
                self._watches[file.key] = watch
            if new := set(handle.sealed) - self._announced[file.key]:
                self._announced[file.key] |= new
                self._line.send(events.Expect(file.key, os.fstat(file.fd).st_size, new))
                for extent in new:
                    block = Block(file, *extent)
                    self._unconfirmed[block.name] = block
                    self._supply(block.name)
        return list(keys)

    def confirm(self, name: Name, whereabouts: Whereabouts) -> None:
        del self._unconfirmed[name]
        self._whereabouts[name[0]] = whereabouts
        for neighbour in self._under_way.pop(name, ()):
            neighbour._supply(name)

    def transmit(self, name: Name) -> None:
        self._under_way[name] = []
        for offset, data in pieces(self._unconfirmed[name]):
            self._line.send(events.BlockPiece(name, offset), data=data, patient=True)

    def close(self) -> None:
        self._neighbours.remove(self)
        self._unconfirmed.clear()
        for watch in self._watches.values():
            watch.detach()
        for name, waiting in self._under_way.items():
            for neighbour in waiting:
                neighbour._supply(name)

    def _supply(self, name: Name) -> None:
        if name not in self._unconfirmed:  # This was closed while it waited.
            return
        for other in self._neighbours:
            if name in other._under_way:
                other._under_way[name].append(self)
                return
            if name[1:] in other._announced.get(name[0], ()) and name not in other._unconfirmed:
                self._line.send(events.Borrow(name, other._whereabouts[name[0]]))
                return
        self.transmit(name)

    def _free(self, key: int) -> None:
        del self._announced[key], self._watches[key]
        self._whereabouts.pop(key, None)
        self._line.send(events.Free(key))


class Mirror:
    """The receiver's copy of one file. It takes memory only where it is written."""

    def __init__(self, key: int, size: int) -> None:
        self.key = key
        self.size = size
        self.missing: set[tuple[int, int]] = set()
        self._file: Handle | None = None

    @property
    def file(self) -> Handle:
        if self._file is None:
            if self.size >= _CHECK_MEMORY_FROM and self.size > (free := system.available_memory()):
                raise MemoryError(f"{self.size:,} bytes are needed, but {free:,} are available")
            with system.naming_the_descriptor_limit():
                self._take(Handle(system.memory_file(self.size), 0))
        assert self._file
        return self._file

    def write(self, offset: int, data: memoryview) -> None:
        while data:
            done = os.pwrite(self.file.fd, data, offset)
            offset, data = offset + done, data[done:]

    def whereabouts(self) -> Whereabouts:
        return f"/proc/{os.getpid()}/fd/{self.file.fd}", *_identity(self.file.fd)

    def borrow(self, whereabouts: Whereabouts, offset: int, nbytes: int) -> bool:
        """Take a block from a neighbour's mirror. False if that is out of this process's reach."""
        path, identity = whereabouts[0], whereabouts[1:]
        try:
            # In another container, the same path is some other process's file.
            if not system.LINUX or _identity(path) != identity:
                return False
            theirs = Handle(os.open(path, os.O_RDWR), 0)
        except OSError:
            return False
        if _identity(theirs.fd) != identity:
            return False
        if self._file is None:
            self._take(theirs)
        elif _identity(self._file.fd) != identity:
            self.write(offset, Block(theirs, offset, nbytes).shared_view())
        return True

    def _take(self, file: Handle) -> None:
        file.key = self.key  # Not made known by key, since this process may hold the original.
        self._file = file


def _identity(file: int | str) -> tuple[int, int]:
    stat = os.stat(file)
    return stat.st_dev, stat.st_ino
