"""NumPy arrays: values, unless they lie in shared memory or in a mapped file."""

import functools
import mmap
import os
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from mpnb._os.handles import Block
from mpnb._pickling.encoder import Encoder, rebuilder, register
from mpnb._pickling.plain import SCALARS
from mpnb._pickling.reduce_stdlib import reduce_generator
from mpnb._pickling.regions import Arrival, Layout, Region

Array = np.ndarray[Any, Any]

_INLINE_BELOW = 1 << 11  # Bytes. Up to here, a region costs more than a second copy.


def address_of(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def shared_block(array: Array) -> Block | None:
    """The bytes that an array reaches, if they are in shared memory."""
    owner: Any = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    if owner.flags.owndata or not array.size:
        return None
    low, high = byte_bounds(array)
    return Block.containing(low, high - low)


def has_small_items(array: Any) -> bool:
    """Whether iterating over a copy of a slice gives what sending each item would."""
    small = array.ndim and array.size and array.nbytes // len(array) < _INLINE_BELOW
    usual = array.dtype.kind in "biufc" and array.flags.c_contiguous and array.flags.writeable
    return bool(small) and usual and not shared_block(array)


def _reduce_array(encoder: Encoder, array: Array) -> Any:
    dtype = array.dtype
    if isinstance(array, np.memmap) and (reduced := _reduce_memmap(array)):
        return reduced
    if type(array) not in (np.ndarray, np.memmap) or dtype.hasobject or not dtype.itemsize:
        return NotImplemented
    kind = dtype.char if dtype.isbuiltin == 1 and dtype.kind in "biufc" else dtype
    if array.base is not None and not encoder.by_value and (block := shared_block(array)):
        encoder.carry(block.handle)
        start = address_of(array) - block.address()
        return _shared, (block.name, start, array.shape, kind, array.strides)
    if array.nbytes < _INLINE_BELOW and array.flags.c_contiguous and encoder.inlines:
        return _small, (array.tobytes(), array.shape, kind)
    return _reduce_value(encoder, array, kind)


def _reduce_value(encoder: Encoder, array: Array, kind: Any) -> Any:
    """Send the elements or the bytes that they span, whichever is less."""
    address, shape, strides = address_of(array), array.shape, array.strides
    low, high = (address, address + array.nbytes) if array.flags.forc else byte_bounds(array)
    region = Region(_root(array), low, 0, high - low)
    if high - low <= array.nbytes:
        # Where elements overlap, NumPy has made the view read-only for a reason.
        writeable = high - low == array.nbytes or array.flags.writeable
        return _value, (encoder.place(region), shape, kind, address - low, strides, writeable)
    region.layout = Layout(address - low, shape, strides, array.itemsize)
    axes = sorted(range(array.ndim), key=lambda axis: -abs(strides[axis]))
    region.gather = functools.partial(_gathered, array.transpose(axes))
    dense, step = [0] * array.ndim, array.itemsize
    for axis in reversed(axes):
        dense[axis], step = step, step * shape[axis]
    return _value, (encoder.place(region), shape, kind, 0, tuple(dense), True)


def _gathered(array: Array) -> Region:
    copy = array.copy(order="C")
    return Region(copy, address_of(copy), 0, copy.nbytes)


def _root(array: Array) -> Array:
    """The array of which this one is a view, or itself."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


@rebuilder
def _small(data: bytes, shape: Any, dtype: Any) -> Array:
    return np.ndarray(shape, dtype, data).copy()


@rebuilder
def _value(
    memory: Arrival, shape: Any, dtype: Any, offset: int, strides: Any, writeable: bool
) -> Array:
    if not memory.nbytes:
        return np.empty(shape, dtype)
    array: Array = np.ndarray(shape, dtype, memory.view(), offset, strides)
    if not writeable:
        array.flags.writeable = False
    return array


def _shared(name: Any, start: int, shape: Any, dtype: Any, strides: Any) -> Array:
    return np.ndarray(shape, dtype, Block.named(*name).shared_view(), start, strides)


def _reduce_memmap(array: "np.memmap[Any, Any]") -> Any:
    """A mapped file is opened again, so that writes reach it and none of it is copied."""
    whole: Any = array
    while isinstance(whole.base, np.memmap):
        whole = whole.base
    if not (isinstance(whole.base, mmap.mmap) and whole.filename and array.size):
        return None
    if whole.mode == "c" or not os.path.exists(whole.filename):
        return None
    file = whole.filename, "r" if whole.mode == "r" else "r+", whole.offset, whole.nbytes
    start = address_of(array) - address_of(whole)
    return _mapped, (file, start, array.shape, array.dtype, array.strides)


def _mapped(file: Any, start: int, shape: Any, dtype: Any, strides: Any) -> Array:
    path, mode, offset, nbytes = file
    whole = np.memmap(path, np.uint8, mode, offset, nbytes)
    array: Any = np.ndarray.__new__(np.memmap, shape, dtype, whole, start, strides)
    array.__array_finalize__(whole)
    return array  # type: ignore[no-any-return]


def _reduce_number(encoder: Encoder, number: Any) -> Any:
    """NumPy's own pickle holds a whole dtype."""
    kind = type(number)
    return (kind, (number.item(),)) if kind in _NUMBERS else NotImplemented


_NUMBERS = frozenset(np.dtype(code).type for code in "?bBhHiIlLqQfdFD")

SCALARS.update(_NUMBERS)
register(np.generic, _reduce_number)
register(np.ndarray, _reduce_array)
register(np.random.RandomState, lambda _, state: reduce_generator(state, "numpy.random:rand"))
