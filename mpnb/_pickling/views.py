"""Storages and the strided views of them: the same memory if it is shared, or else a copy."""

import ctypes
import functools
import operator
import os
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from mpnb._compat import torch_internals
from mpnb._pickling import cuda_ipc, mapped_files, storages
from mpnb._pickling.encoder import INLINE_BELOW, Encoder, Travel, rebuilder, register
from mpnb._pickling.regions import Arrival, Layout, Region, latest

_DTYPES = {name: each for name, each in vars(torch).items() if isinstance(each, torch.dtype)}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_STRIDED = torch.strided
_CPU = torch.device("cpu")
_GATHER_FROM = 1 << 20

_CONJUGATE, _NEGATIVE, _RESIZABLE = 1, 2, 4


def reduce(encoder: Encoder, tensor: Tensor, private: bool) -> tuple[Any, Any]:
    if torch_internals.is_zero_tensor(tensor):
        tensor = tensor.clone()
    flags = tensor.is_conj() | tensor.is_neg() * _NEGATIVE
    if encoder.travel is Travel.RETURNED:
        flags |= _RESIZABLE
    return _view, (*_describe(encoder, tensor, private), flags)


def reduce_small(encoder: Encoder, tensor: Tensor) -> Any:
    """The usual result, which is all of a small private storage, has its bytes in the pickle."""
    if tensor.layout is not _STRIDED or tensor.is_conj() or tensor.is_neg():
        return None
    storage, nbytes = tensor.untyped_storage(), tensor.nbytes
    if not (
        0 < nbytes == storage.nbytes() < INLINE_BELOW
        and tensor.is_cpu
        and tensor.data_ptr()
        and tensor.is_contiguous()
        and storage.resizable()  # Memory that is shared through NumPy is not.
        and not storage.is_shared()
        and storage not in encoder.storages
    ):
        return None
    encoder.storages[storage] = tensor
    data = ctypes.string_at(tensor.data_ptr(), nbytes)
    return _small, (data, _DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), tensor.stride())


@rebuilder
def _small(data: bytes, dtype_name: str, shape: Any, strides: Any) -> Tensor:
    tensor = torch.empty_strided(shape, strides, dtype=_DTYPES[dtype_name], device=_CPU)
    ctypes.memmove(tensor.data_ptr(), data, len(data))
    return tensor


def _describe(encoder: Encoder, tensor: Tensor, private: bool) -> tuple[Any, ...]:
    """The memory, device, dtype, offset, shape and strides of a strided tensor."""
    storage = tensor.untyped_storage()
    offset, shape, strides = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
    on_cpu = tensor.is_cpu
    memory: object = None
    if encoder.storages.setdefault(storage, None) is not None or tensor.is_meta:
        memory = storage  # `_reduce_storage` will find it in the tensor that holds its bytes.
    elif private:
        pass
    elif on_cpu:
        memory = _shared_memory(encoder, storage, tensor)
    elif cuda_ipc.applies(encoder, storage):
        memory = storage
    if memory is None:
        region = _region(tensor, storage, offset, shape, strides)
        memory = _place(encoder, region, on_cpu, None if private else tensor)
    device = None if on_cpu else tensor.device
    return memory, device, _DTYPE_NAMES[tensor.dtype], offset, shape, strides


def _place(encoder: Encoder, region: Region, on_cpu: bool, argument: Any) -> object:
    if not on_cpu:
        region.fetch = functools.partial(_fetched, region.owner)
    if argument is not None and encoder.travel is Travel.ARGUMENT:
        region.argument, region.itemsize = argument, argument.element_size()
    return encoder.place(region)


def _shared_memory(encoder: Encoder, storage: UntypedStorage, tensor: Tensor | None) -> object:
    """What stands for a CPU storage that is shared, or becomes so now; None for a value."""
    if encoder.by_value:
        return None
    moved = storages.share(storage, tensor) if encoder.travel is Travel.SENT else None
    if not moved and storage.resizable() and not storage.is_shared():  # The usual case.
        return None
    block = moved or storages.shared_block(storage)
    if block:
        encoder.carry(block.handle)
        return block.name
    if mapping := storages.mapped_file(storage):
        position = mapped_files.by_descriptor(encoder, mapping, storage.data_ptr())
        return position and _InFile(position, storage.nbytes())
    return storage if torch_internals.torch_shares(storage) else None


class _InFile(NamedTuple):
    position: mapped_files.Position
    nbytes: int


def _region(
    tensor: Tensor, storage: UntypedStorage, offset: Any, shape: Any, strides: Any
) -> Region:
    """The part of its storage that a tensor reaches."""
    nbytes, itemsize = tensor.nbytes, tensor.itemsize
    first = offset * itemsize
    start = first & ~63
    if not nbytes:
        return Region(storage, 0, start, start)
    if tensor.is_contiguous():
        stop = first + nbytes
    else:
        last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        stop = first + (last + 1) * itemsize
    if stop > storage.nbytes():
        raise ValueError("the tensor's storage has been freed or shrunk")
    region = Region(storage, storage.data_ptr(), start, stop, id(storage))
    if stop - start > max(_GATHER_FROM, 16 * nbytes):
        region.layout = Layout(first, shape, tuple(step * itemsize for step in strides), itemsize)
        region.gather = functools.partial(_gathered, tensor)
    return region


def _gathered(tensor: Tensor) -> Region:
    cuda_ipc.finish_work(tensor.untyped_storage())
    copy = _same_bytes(tensor).contiguous().cpu()
    return Region(copy, copy.data_ptr(), 0, copy.nbytes)


def _fetched(storage: UntypedStorage, start: int, stop: int) -> Region:
    cuda_ipc.finish_work(storage)
    copy = _on(storage, torch.uint8)[start:stop].cpu()
    return Region(copy, copy.data_ptr(), 0, copy.nbytes)


def _same_bytes(tensor: Tensor) -> Tensor:
    """A view without the conjugate and negative bits, which travel as flags."""
    return _on(tensor.untyped_storage(), tensor.dtype).as_strided(
        tensor.shape, tensor.stride(), tensor.storage_offset()
    )


def _on(storage: UntypedStorage, dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)


@rebuilder
def _view(
    memory: Any, device: Any, dtype_name: str, offset: int, shape: Any, strides: Any, flags: int
) -> Tensor:
    dtype = _DTYPES[dtype_name]
    storage = _storage(memory, device, bool(flags & _RESIZABLE))
    if type(memory) is Arrival:
        if memory.entry.base is None:
            offset, strides = 0, torch.empty(shape, device="meta").stride()
        else:
            offset -= memory.entry.base // dtype.itemsize
    tensor = torch.empty(0, dtype=dtype, device=device or _CPU)
    tensor.set_(storage, offset, shape, strides)
    if flags & _CONJUGATE:
        tensor = tensor.conj()
    if flags & _NEGATIVE:
        tensor = torch_internals.negative_view(tensor)
    elif type(memory) is Arrival and memory.entry.itemsize and not flags:
        memory.tensors.append((tensor, (dtype, shape, strides, offset)))
    return tensor


def follow(memory: object, view: Tensor, dressed: Tensor) -> None:
    """The task gets `dressed` in place of the view that has just been made."""
    if type(memory) is Arrival and memory.tensors and memory.tensors[-1][0] is view:
        memory.tensors[-1] = dressed, memory.tensors[-1][1]


def with_assigned_data(arrival: Arrival) -> UntypedStorage | None:
    """If a task has run `p.data = ...`: a copy of the storage, as if that had written in place."""
    storage, copy = latest(arrival.storage), None
    for tensor, (dtype, shape, strides, offset) in arrival.tensors:
        if tensor.untyped_storage() is storage:
            continue
        fits = (tensor.dtype, tensor.shape, tensor.device) == (dtype, shape, storage.device)
        if fits and 0 not in strides:
            copy = storage.clone() if copy is None else copy
            _on(copy, dtype).as_strided(shape, strides, offset).copy_(tensor.detach())
    return copy


@rebuilder
def _storage(memory: Any, device: torch.device | None, resizable: bool) -> UntypedStorage:
    """Mapped memory can't grow, and torch leaves a tensor unsafe to read once it has said so."""
    if type(memory) is tuple:
        return storages.attach(memory)
    if type(memory) is _InFile:
        return storages.over(memory.position.open()[memory.position.offset :][: memory.nbytes].data)
    if type(memory) is not Arrival:
        return memory  # type: ignore[no-any-return]
    if memory.storage is None:
        if memory.is_worth_mapping and (device or not resizable):
            storage = storages.over(memory.view())
        else:
            storage = UntypedStorage(memory.nbytes, device=_CPU)
            memory.copy_to(storage.data_ptr())
        memory.storage = (
            _on(storage, torch.uint8).to(device).untyped_storage() if device else storage
        )
    return memory.storage  # type: ignore[no-any-return]


def _reduce_typed_storage(encoder: Encoder, storage: Any) -> Any:
    return torch_internals.typed, (torch_internals.untyped(storage), storage.dtype)


def _reduce_storage(encoder: Encoder, storage: UntypedStorage) -> Any:
    holder = encoder.storages.setdefault(storage, None)
    if holder is not None:
        return operator.methodcaller("untyped_storage"), (holder,)
    device, nbytes = storage.device, storage.nbytes()
    if device.type == "meta" or (not nbytes and device.type != "cpu"):
        return functools.partial(UntypedStorage, device=device), (nbytes,)
    on_cpu = device.type == "cpu"
    if on_cpu:
        memory = _shared_memory(encoder, storage, None)
    else:
        memory = storage if cuda_ipc.applies(encoder, storage) else None
    if memory is None:
        whole = Region(storage, storage.data_ptr(), 0, nbytes, id(storage))
        memory = _place(encoder, whole, on_cpu, storage)
    if memory is not storage:
        return _storage, (memory, None if on_cpu else device, encoder.travel is Travel.RETURNED)
    if on_cpu and storage.filename:  # From `torch.from_file`. Lending would part it from the file.
        return UntypedStorage.from_file, (os.path.abspath(storage.filename), True, nbytes)
    return cuda_ipc.reduce(encoder, storage)


register(UntypedStorage, _reduce_storage)
register(torch.TypedStorage, _reduce_typed_storage)
