"""NumPy arrays: values, unless they lie in shared memory or in a mapped file."""

import functools
import mmap
import os
import pickle
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from mpnb._compat import multiprocessing_internals
from mpnb._os import mappings, system
from mpnb._os.handles import Block, view_of
from mpnb._pickling import mapped_files
from mpnb._pickling.encoder import Encoder, Travel, rebuilder, register
from mpnb._pickling.plain import SCALARS
from mpnb._pickling.reduce_stdlib import reduce_generator
from mpnb._pickling.regions import Arrival, Layout, Region

Array = np.ndarray[Any, Any]

_INLINE_BELOW = 1 << 11  # Bytes. Up to here, a region costs more than a second copy.


def address_of(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def shared_block(array: Array) -> Block | None:
    """The bytes that an array reaches, if they are in shared memory."""
    if _root(array).flags.owndata or not array.size:
        return None
    low, high = byte_bounds(array)
    return Block.containing(low, high - low)


def is_shared(array: Array) -> bool:
    """Whether a worker would get this very memory."""
    is_borrowed = array.size and not _root(array).flags.owndata
    try:
        return bool(is_borrowed and _shared_memory(Encoder(Travel.STARTED), array))
    except pickle.PicklingError:
        return True


def has_small_items(array: Any) -> bool:
    """Whether iterating over a copy of a slice gives what sending each item would."""
    small = array.ndim and array.size and array.nbytes // len(array) < _INLINE_BELOW
    usual = array.dtype.kind in "biufc" and array.flags.c_contiguous and array.flags.writeable
    return bool(small) and usual and not shared_block(array)


def _reduce_array(encoder: Encoder, array: Array) -> Any:
    dtype = array.dtype
    if dtype.hasobject or not dtype.itemsize:
        return NotImplemented
    kind = dtype.char if dtype.isbuiltin == 1 and dtype.kind in "biufc" else dtype
    borrowed = array.base is not None and array.size and not _root(array).flags.owndata
    if borrowed and (reduced := _reduce_shared(encoder, array, kind)):
        return reduced
    if type(array) not in (np.ndarray, np.memmap):
        return NotImplemented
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


def _reduce_shared(encoder: Encoder, array: Array, kind: Any) -> Any:
    """None unless other processes can have the array's memory. Then writes arrive, or it raises."""
    found = _shared_memory(encoder, array)
    if found is None:
        return None
    if type(array) not in (np.ndarray, np.memmap, np.recarray, np.matrix):
        if not array.flags.writeable:
            return None
        raise pickle.PicklingError("writes to a copy would not reach its shared memory")
    memory, start = found
    layout = start, array.shape, kind, array.strides
    file = (array.filename, array.offset, array.mode) if isinstance(array, np.memmap) else None
    return _shared, (type(array), memory, layout, array.flags.writeable, file)


def _shared_memory(encoder: Encoder, array: Array) -> tuple[object, int] | None:
    """What the receiver finds the memory by, and where in that the array starts."""
    address, root = address_of(array), _root(array)
    if isinstance(root, np.memmap) and root.filename and root.mode != "c":
        path, offset = os.fspath(root.filename), root.offset + address - address_of(root)
        mapping = mappings.under(root, address_of(root))
        # A result or a queue's item may outlive the file's name.
        by_name = encoder.by_value or encoder.travel in (Travel.ARGUMENT, Travel.STARTED)
        if (by_name and mapping.is_at(path)) if mapping else os.path.exists(path):
            return mapped_files.by_path(path, offset, root.mode != "r"), 0
    if encoder.by_value:
        return None
    if block := shared_block(array):
        encoder.carry(block.handle)
        return block.name, address - block.address()
    exporter = _exporter(root)
    if hasattr(exporter, "untyped_storage"):  # A tensor.
        from mpnb._pickling import storages

        storage = exporter.untyped_storage()
        start = address - storage.data_ptr()
        if 0 <= start < storage.nbytes() and storages.is_shared(storage):
            return storage, start
    return _other_mapping(encoder, array, exporter)


def _other_mapping(encoder: Encoder, array: Array, exporter: object) -> tuple[object, int] | None:
    root = _root(array)
    if not (root.flags.writeable or isinstance(root, np.memmap)):
        return None
    mapping = mappings.under(root, address_of(root))
    if mapping and mapping.shared:
        if position := mapped_files.by_descriptor(encoder, mapping, address_of(array)):
            return position, 0
    elif system.LINUX or getattr(root, "mode", "r+") in ("r", "c"):
        return None
    if isinstance(exporter, mmap.mmap) or multiprocessing_internals.is_on_standard_heap(exporter):
        raise pickle.PicklingError(
            "its memory is shared by a means that mpnb's processes can't reach; "
            "make it with `mpnb.share`, or send a `.copy()`"
        )
    return None


def _exporter(obj: Any) -> Any:
    """The object that an array's memory belongs to."""
    while True:
        below = obj.obj if isinstance(obj, memoryview) else getattr(obj, "base", None)
        if below is None:
            return obj
        obj = below


def _shared(kind: type, memory: Any, layout: Any, writeable: bool, file: Any) -> Array:
    start, shape, dtype, strides = layout
    buffer: Any
    if isinstance(memory, mapped_files.Position):
        buffer, start = memory.open(), memory.offset
    elif isinstance(memory, tuple):
        buffer = Block.named(*memory).shared_view()
    else:
        buffer = view_of(memory.data_ptr(), memory.nbytes(), memory)
    array: Any = np.ndarray.__new__(kind, shape, dtype, buffer, start, strides)
    if file:
        array.__array_finalize__(buffer)
        array.filename, array.offset, array.mode = file
    if not writeable:
        array.flags.writeable = False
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
