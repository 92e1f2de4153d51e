"""What a tensor has besides its memory: a class, attributes, a gradient, hooks, a sparse layout."""

import pickle
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from mpnb._compat import torch_internals
from mpnb._pickling import storages, views
from mpnb._pickling.encoder import Encoder, Travel, rebuilder, register


def _reduce_tensor(encoder: Encoder, tensor: Tensor) -> Any:
    kind = type(tensor)
    plain = kind is Tensor
    trainable = tensor.requires_grad
    if trainable and not tensor.is_leaf:
        if encoder.travel is Travel.SENT:
            raise pickle.PicklingError(
                "autograd does not cross processes, so this non-leaf tensor that requires_grad "
                "can't be sent; call detach() on it first"
            )
        trainable = False
    if (not plain and _has_own_ways(kind)) or tensor.is_nested or tensor.is_quantized:
        return NotImplemented  # torch takes these apart, into storages and tensors.
    if tensor.is_mkldnn:
        return NotImplemented
    if plain and not trainable and not tensor.__dict__:
        inline = encoder.inlines and encoder.travel is Travel.RETURNED
        return (inline and views.reduce_small(encoder, tensor)) or _reduce_data(encoder, tensor)
    grad = _travelling_grad(encoder, tensor) if trainable else None
    hooks = _travelling_hooks(encoder, tensor) if trainable else None
    state = (tensor.__dict__, hooks) if tensor.__dict__ or hooks else None
    arguments = kind, *_reduce_data(encoder, tensor), trainable, grad
    return _dressed, arguments, state, None, None, _fill


def _reduce_data(encoder: Encoder, tensor: Tensor, private: bool = False) -> tuple[Any, Any]:
    """A tensor with no class, attributes or autograd. A `private` one is only ever a copy."""
    if tensor.layout is not torch.strided:
        parts = tuple(map(_Private, sparse_parts(tensor))) if private else sparse_parts(tensor)
        coalesced = tensor.is_coalesced() if tensor.is_sparse else None
        return _sparse, (tensor.layout, parts, tuple(tensor.shape), coalesced)
    return views.reduce(encoder, tensor, private)


@dataclass
class _Private:
    """Arrives as a copy of the tensor even if that is shared, and no write to it comes back."""

    tensor: Tensor


def _travelling_grad(encoder: Encoder, tensor: Tensor) -> Tensor | _Private | None:
    grad = tensor.grad
    if grad is None or is_shared_grad(grad):
        return grad
    return _Private(grad) if encoder.travel in (Travel.ARGUMENT, Travel.STARTED) else None


def _travelling_hooks(encoder: Encoder, tensor: Tensor) -> tuple[list[Any], ...] | None:
    hooks = torch_internals.gradient_hooks(tensor)
    if hooks and encoder.travel is Travel.SENT:
        for hook in hooks[0]:
            warnings.warn(f"backward hook {hook!r} on tensor will not be serialized", stacklevel=1)
        return None
    return hooks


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
        view, tensor = tensor, torch_internals.make_subclass(kind, tensor, trainable)
        views.follow(parts[0], view, tensor)
    if grad is not None:
        tensor.grad = grad
        if grad.layout is torch.strided and storages.is_from_another_process(
            grad.untyped_storage()
        ):
            mark_shared_grad(grad)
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


def mark_shared_grad(grad: Tensor) -> None:
    grad.untyped_storage().mpnb_is_grad = True  # type: ignore[attr-defined]


def is_shared_grad(grad: Tensor) -> bool:
    return grad.layout is torch.strided and "mpnb_is_grad" in grad.untyped_storage().__dict__


def sparse_parts(tensor: Tensor) -> tuple[Tensor, ...]:
    tensor = tensor.detach()
    if tensor.is_sparse:
        return torch_internals.coo_parts(tensor)
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    return tensor.ccol_indices(), tensor.row_indices(), tensor.values()


@rebuilder
def _sparse(layout: Any, parts: Any, shape: Any, coalesced: bool | None) -> Tensor:
    common = {"size": shape, "device": parts[-1].device, "check_invariants": False}
    if layout is torch.sparse_coo:
        return torch.sparse_coo_tensor(*parts, is_coalesced=coalesced, **common)
    return torch.sparse_compressed_tensor(*parts, layout=layout, **common)


register(Tensor, _reduce_tensor)
register(_Private, lambda encoder, each: _reduce_data(encoder, each.tensor, private=True))
