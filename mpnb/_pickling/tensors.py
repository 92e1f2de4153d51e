"""Tensors and storages, exactly: each reducer is followed by the function that undoes it."""

import ctypes
import functools
import operator
import os
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Parameter

from mpnb._compat import torch_internals
from mpnb._pickling import cuda_ipc, storages
from mpnb._pickling.encoder import INLINE_BELOW, Encoder, Travel, rebuilder, register
from mpnb._pickling.regions import Arrival, Region

_DTYPES = {name: each for name, each in vars(torch).items() if isinstance(each, torch.dtype)}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_STRIDED = torch.strided
_CPU = torch.device("cpu")
_GATHER_FROM = 1 << 20

_CONJUGATE, _NEGATIVE = 1, 2


def _reduce_tensor(encoder: Encoder, tensor: Tensor) -> Any:
    kind = type(tensor)
    plain = kind is Tensor
    if (not plain and _has_own_ways(kind)) or tensor.is_nested or tensor.is_quantized:
        return NotImplemented  # torch takes these apart, into storages and tensors.
    trainable = tensor.requires_grad and tensor.is_leaf
    make: Any
    if tensor.layout is _STRIDED:
        if torch_internals.is_zero_tensor(tensor):
            tensor = tensor.clone()
        flags = tensor.is_conj() | tensor.is_neg() * _NEGATIVE
        if plain and not trainable and not tensor.__dict__:
            inline = encoder.inlines and encoder.travel is Travel.RETURNED and not flags
            small = inline and _reduce_small(encoder, tensor)
            return small or (_view, (*_describe(encoder, tensor), flags))
        make, parts = _view, (*_describe(encoder, tensor), flags)
    elif tensor.is_mkldnn:
        return NotImplemented
    else:
        make, parts = _sparse, (tensor.layout, sparse_parts(tensor), tuple(tensor.shape))
        if tensor.is_sparse:
            parts += (tensor.is_coalesced(),)
    grad = tensor.grad if trainable else None
    if grad is not None and not grad_travels(grad):
        grad = None
    hooks = torch_internals.gradient_hooks(tensor) if trainable else None
    state = (tensor.__dict__, hooks) if tensor.__dict__ or hooks else None
    return _dressed, (kind, make, parts, trainable, grad), state, None, None, _fill


def _reduce_small(encoder: Encoder, tensor: Tensor) -> Any:
    """The usual result, which is all of a small private storage, has its bytes in the pickle."""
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


def _has_own_ways(kind: type[Tensor]) -> bool:
    return (
        kind.__reduce_ex__ not in (Tensor.__reduce_ex__, Parameter.__reduce_ex__)
        or kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
    )


@rebuilder
def _dressed(kind: type, make: Any, parts: Any, trainable: bool, grad: Tensor | None) -> Tensor:
    tensor: Tensor = make(*parts)
    if kind is Tensor:
        tensor.requires_grad = trainable
    else:
        tensor = torch_internals.make_subclass(kind, tensor, trainable)
    if grad is not None:
        tensor.grad = let_grad_travel(grad)
    return tensor


@rebuilder
def _fill(tensor: Tensor, state: tuple[dict[str, Any], Any]) -> None:
    attributes, hooks = state
    tensor.__dict__.update(attributes)
    if hooks:
        for hook in hooks[0]:
            tensor.register_hook(hook)
        for hook in hooks[1]:
            tensor.register_post_accumulate_grad_hook(hook)


def let_grad_travel(grad: Tensor) -> Tensor:
    grad.untyped_storage().mpnb_is_grad = True  # type: ignore[attr-defined]
    return grad


def grad_travels(grad: Tensor) -> bool:
    return grad.layout is _STRIDED and "mpnb_is_grad" in grad.untyped_storage().__dict__


def _describe(encoder: Encoder, tensor: Tensor) -> tuple[Any, ...]:
    """The memory, dtype, offset, shape and strides of a strided tensor."""
    storage = tensor.untyped_storage()
    offset, shape, strides = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
    memory: object = storage
    encoder.storages.setdefault(storage, None)
    if encoder.storages[storage] is not None:
        pass  # `_reduce_storage` will find it in the tensor that holds its bytes.
    elif tensor.is_cpu:
        memory = _shared_memory(encoder, storage, tensor) or encoder.place(
            _region(tensor, storage, offset, shape, strides)
        )
    elif not (tensor.is_meta or cuda_ipc.applies(encoder, storage)):
        region = _region(tensor, storage, offset, shape, strides)
        region.fetch = functools.partial(_fetched, storage)
        memory = [encoder.place(region), tensor.device]
    return memory, _DTYPE_NAMES[tensor.dtype], offset, shape, strides


def _shared_memory(encoder: Encoder, storage: UntypedStorage, tensor: Tensor | None) -> object:
    """What stands for a CPU storage that is shared, or becomes so now; None for a value."""
    if encoder.by_value:
        return None
    moved = storages.share(storage, tensor) if encoder.travel is Travel.SENT else None
    block = moved or storages.shared_block(storage)
    if block:
        encoder.carry(block.handle)
        return block.name
    return storage if torch_internals.torch_shares(storage) else None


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
        region.gather = functools.partial(_gathered, tensor)
    return region


def _gathered(tensor: Tensor) -> Region:
    copy = _same_bytes(tensor).contiguous().cpu()
    return Region(copy, copy.data_ptr(), 0, copy.nbytes, origin=tensor.data_ptr())


def _fetched(storage: UntypedStorage, start: int, stop: int) -> Region:
    copy = _on(storage, torch.uint8)[start:stop].cpu()
    return Region(copy, copy.data_ptr(), 0, copy.nbytes, origin=storage.data_ptr() + start)


def _same_bytes(tensor: Tensor) -> Tensor:
    """A view without the conjugate and negative bits, which travel as flags."""
    return _on(tensor.untyped_storage(), tensor.dtype).as_strided(
        tensor.shape, tensor.stride(), tensor.storage_offset()
    )


def _on(storage: UntypedStorage, dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)


@rebuilder
def _view(
    memory: Any, dtype_name: str, offset: int, shape: Any, strides: Any, flags: int
) -> Tensor:
    dtype = _DTYPES[dtype_name]
    if type(memory) is list:
        memory, device = memory
        storage = _on_device(memory, device)
    else:
        storage = _storage(memory)
        device = storage.device if memory is storage else _CPU
    if type(memory) is Arrival:
        if memory.base is None:
            offset, strides = 0, torch.empty(shape, device="meta").stride()
        else:
            offset -= memory.base // dtype.itemsize
    tensor = torch.empty(0, dtype=dtype, device=device).set_(storage, offset, shape, strides)
    if flags & _CONJUGATE:
        tensor = tensor.conj()
    return torch_internals.negative_view(tensor) if flags & _NEGATIVE else tensor  # type: ignore[no-any-return]


@rebuilder
def _storage(memory: Any) -> UntypedStorage:
    if type(memory) is tuple:
        return storages.attach(memory)
    if type(memory) is not Arrival:
        return memory  # type: ignore[no-any-return]
    if memory.storage is None:
        source = memory.open()
        memory.storage = (
            storages.copy_of(source) if isinstance(source, bytes) else storages.over(source)
        )
    return memory.storage  # type: ignore[no-any-return]


def sparse_parts(tensor: Tensor) -> tuple[Tensor, ...]:
    tensor = tensor.detach()
    if tensor.is_sparse:
        return torch_internals.coo_parts(tensor)
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    return tensor.ccol_indices(), tensor.row_indices(), tensor.values()


@rebuilder
def _sparse(layout: Any, parts: Any, shape: Any, coalesced: bool | None = None) -> Tensor:
    common = {"size": shape, "device": parts[-1].device, "check_invariants": False}
    if layout is torch.sparse_coo:
        return torch.sparse_coo_tensor(*parts, is_coalesced=coalesced, **common)
    return torch.sparse_compressed_tensor(*parts, layout=layout, **common)


def _reduce_typed_storage(encoder: Encoder, storage: Any) -> Any:
    return torch_internals.typed, (torch_internals.untyped(storage), storage.dtype)


def _reduce_storage(encoder: Encoder, storage: UntypedStorage) -> Any:
    holder = encoder.storages.setdefault(storage, None)
    if holder is not None:
        return operator.methodcaller("untyped_storage"), (holder,)
    device, nbytes = storage.device, storage.nbytes()
    if device.type == "meta" or (not nbytes and device.type != "cpu"):
        return functools.partial(UntypedStorage, device=device), (nbytes,)
    if device.type == "cpu":
        memory = _shared_memory(encoder, storage, None)
        if memory is not storage:
            whole = Region(storage, storage.data_ptr(), 0, nbytes, id(storage))
            return _storage, (memory or encoder.place(whole),)
        if storage.filename:  # From `torch.from_file`. Lending it would part it from the file.
            return UntypedStorage.from_file, (os.path.abspath(storage.filename), True, nbytes)
    elif not cuda_ipc.applies(encoder, storage):
        whole = Region(
            storage, 0, 0, nbytes, id(storage), fetch=functools.partial(_fetched, storage)
        )
        return _on_device, (encoder.place(whole), device)
    return cuda_ipc.reduce(encoder, storage)


def _on_device(memory: Arrival, device: torch.device) -> UntypedStorage:
    if memory.moved is None:
        memory.moved = _on(_storage(memory), torch.uint8).to(device).untyped_storage()
    return memory.moved  # type: ignore[no-any-return]


register(Tensor, _reduce_tensor)
register(UntypedStorage, _reduce_storage)
register(torch.TypedStorage, _reduce_typed_storage)
