"""Finds the elements that a task changed, and changes the same ones in the caller's storage.

Elements are handled as integers of their width, so that a NaN equals itself and -0.0 is not 0.0.
"""

import math
import os
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from mpnb._os import mappings
from mpnb._os.handles import Block
from mpnb._pickling.regions import Original, Source, latest

_INTEGERS: dict[int, Any] = {1: np.int8, 2: np.int16, 4: np.int32, 8: np.int64}
_TORCH_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# For each storage, a byte for each of its own, set where an item has changed it.
Claims = dict[torch.UntypedStorage, NDArray[np.int8]]


def compare(former: memoryview, present: memoryview, itemsize: int) -> tuple[int, bytes, bytes]:
    """The width of an element, a bit for each that says whether it changed, and the new values."""
    width = math.gcd(itemsize, len(former), 8)
    now = np.frombuffer(present, _INTEGERS[width])
    changed = now != np.frombuffer(former, _INTEGERS[width])
    if itemsize > width and not len(former) % itemsize:  # Both halves of a complex number.
        changed = changed.reshape(-1, itemsize // width).any(1).repeat(itemsize // width)
    return width, np.packbits(changed).tobytes(), now[changed].tobytes()


def _read(source: Source) -> bytes:
    if isinstance(source, bytes):
        return source
    block = Block.named(*source)
    return os.pread(block.handle.fd, block.nbytes, block.offset)


class Edit:
    """One patch, as it applies to the caller's storage."""

    def __init__(
        self, original: Original, offset: int, width: int, mask: Source, values: Source
    ) -> None:
        run, copy = original
        self.arguments = [each.argument for each in run.regions if each.argument is not None]
        self._owner = run.regions[0].owner
        self._start, self._stop, self._layout = run.start, run.stop, run.layout
        self._first, self._width = offset // width, width
        self._mask = np.frombuffer(_read(mask), np.uint8)
        self._values = np.frombuffer(_read(values), _INTEGERS[width]).copy()
        sent = copy if isinstance(copy, bytes) else copy.block.shared_view()
        # Copied out, so that the snapshot can go while the rest of a map runs.
        self._former = np.frombuffer(sent, _INTEGERS[width], len(sent) // width)[self._in_entry()]

    @property
    def _storage(self) -> torch.UntypedStorage:
        return latest(self._owner)  # type: ignore[no-any-return]

    def _in_entry(self) -> NDArray[np.intp]:
        return np.unpackbits(self._mask).view(bool).nonzero()[0] + self._first

    def _in_storage(self) -> NDArray[np.intp]:
        """Worked out for each use, since it can be eight times the size of the values."""
        indexes, layout = self._in_entry(), self._layout
        if layout is None:
            return indexes + self._start // self._width
        elements, within = np.divmod(indexes * self._width, layout.itemsize)
        steps = np.dot(layout.strides, np.unravel_index(elements, layout.shape))
        return (layout.offset + steps + within) // self._width  # type: ignore[no-any-return]

    def _elements(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The storage as a flat tensor, and the indexes of the changed elements in it."""
        device = self._storage.device
        flat = torch.empty(0, dtype=_TORCH_INTEGERS[self._width], device=device)
        return flat.set_(self._storage), torch.from_numpy(self._in_storage()).to(device)

    def is_writable(self) -> bool:
        storage = self._storage
        if storage.resizable() or storage.device.type != "cpu":
            return True
        mapping = mappings.under(storage, storage.data_ptr())
        return mapping is None or mapping.writable

    def is_claimed(self, claims: Claims) -> bool:
        if self._storage not in claims:
            return False
        return bool(self._marks(claims)[self._in_storage()].any())

    def claim(self, claims: Claims) -> None:
        self._marks(claims)[self._in_storage()] = -1

    def _marks(self, claims: Claims) -> NDArray[Any]:
        marks = claims.get(self._storage, _NO_MARKS)
        if len(marks) < self._stop:
            nbytes = max(self._stop, self._storage.nbytes())
            claims[self._storage] = grown = np.zeros(nbytes + -nbytes % 8, np.int8)
            grown[: len(marks)] = marks
        return claims[self._storage].view(np.dtype(f"i{self._width}"))

    def finds_former_values(self) -> bool:
        if self._storage.nbytes() < self._stop:
            return False
        flat, indexes = self._elements()
        return flat.index_select(0, indexes).equal(torch.from_numpy(self._former).to(flat.device))

    def make(self) -> None:
        self._write(self._values)
        for argument in self.arguments:
            if isinstance(argument, torch.Tensor):  # So that autograd refuses an earlier graph.
                torch.autograd.graph.increment_version(argument)

    def undo(self) -> None:
        self._write(self._former)

    def _write(self, values: NDArray[Any]) -> None:
        flat, indexes = self._elements()
        flat.index_copy_(0, indexes, torch.from_numpy(values).to(flat.device))


_NO_MARKS = np.zeros(0, np.int8)
