"""`share`, which puts things in shared memory on purpose."""

import contextlib
from typing import Any, TypeVar

import numpy as np
import torch

from mpnb._compat import torch_internals
from mpnb._pickling import arrays, cuda_ipc, storages, tensors
from mpnb._pickling.encoder import ATOMS

T = TypeVar("T")


def share(obj: T, *, grad: bool = False) -> T:
    """Put data in shared memory, so that every process that gets it sees the same values.

    Tensors, modules and optimizers are moved in place, and returned. A NumPy array can't be moved,
    so use the one that is returned. Lists, tuples and dicts of these are shared part by part.

    With `grad`, gradients are shared too. Clear them with `zero_grad(set_to_none=False)`.
    """
    if not isinstance(obj, _SHAREABLE):
        raise TypeError(
            "share takes a tensor, a module, an optimizer, a NumPy array, or a list, tuple or dict "
            f"of them, not {type(obj).__name__}"
        )
    return _Sharer(grad).share(obj)  # type: ignore[no-any-return]


_SHAREABLE = (torch.Tensor, torch.nn.Module, torch.optim.Optimizer, np.ndarray, list, tuple, dict)


class _Sharer:
    def __init__(self, grad: bool) -> None:
        self.grad = grad
        self.done: dict[int, tuple[Any, Any]] = {}

    def share(self, obj: Any) -> Any:
        if type(obj) in ATOMS or not isinstance(obj, _SHAREABLE):
            return obj
        if id(obj) not in self.done:
            self.done[id(obj)] = obj, obj  # For a container that holds itself.
            self.done[id(obj)] = obj, self._share(obj)
        return self.done[id(obj)][1]

    def _share(self, obj: Any) -> Any:
        if isinstance(obj, np.ndarray):
            return _shared_array(obj)
        if isinstance(obj, tuple):
            parts = [self.share(part) for part in obj]
            if all(new is old for new, old in zip(parts, obj, strict=True)):
                return obj
            return type(obj)(*parts) if hasattr(obj, "_fields") else type(obj)(parts)
        if isinstance(obj, torch.Tensor):
            self._tensor(obj)
        elif isinstance(obj, torch.nn.Module):
            self.share([*obj.parameters(), *obj.buffers()])
        elif isinstance(obj, torch.optim.Optimizer):
            _create_state(obj)
            self.share([[group["params"] for group in obj.param_groups], [*obj.state.values()]])
        else:
            for key, part in list(obj.items() if isinstance(obj, dict) else enumerate(obj)):
                if (shared := self.share(part)) is not part:
                    obj[key] = shared
        return obj

    def _tensor(self, tensor: torch.Tensor) -> None:
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError("a lazy module has no memory to share; run one forward pass first")
        strided = tensor.layout is torch.strided
        for part in _dense_parts(tensor):
            if part.is_cpu:
                storages.share(part.untyped_storage(), part, explicit=True)
            elif not part.is_meta and (obstacle := cuda_ipc.obstacle(part.device)):
                raise RuntimeError(
                    f"memory on {part.device} can't be shared between processes: {obstacle}; "
                    "share a `.cpu()` copy, or send it unshared and return what has changed"
                )
            storage: Any = part.untyped_storage()
            storage.mpnb_explicit = True
        if self.grad and strided and tensor.requires_grad and tensor.is_leaf:
            if tensor.grad is None:
                tensor.grad = torch.zeros_like(tensor)
            self._tensor(tensor.grad)
            tensors.mark_shared_grad(tensor.grad)


def _dense_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    if tensor.is_nested:
        return (tensor.values(),)
    return (tensor,) if tensor.layout is torch.strided else tensors.sparse_parts(tensor)


def _shared_array(array: arrays.Array) -> arrays.Array:
    if array.dtype.hasobject or type(array) not in (np.ndarray, np.memmap):
        what = "an array of Python objects" if array.dtype.hasobject else type(array).__name__
        raise TypeError(f"{what} can't be put in shared memory; use a plain numeric array")
    if not array.nbytes or arrays.shared_block(array):
        return array
    source = array if array.flags.forc else array.copy(order="K")
    storage = storages.shared_copy(arrays.address_of(source), source.nbytes)
    memory = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
    return np.ndarray(source.shape, source.dtype, memory, 0, source.strides)


def _create_state(optimizer: torch.optim.Optimizer) -> None:
    """Optimizers make their state at the first step, so each process would make its own."""
    for group in optimizer.param_groups:
        new = [p for p in group["params"] if p.requires_grad and not optimizer.state.get(p)]
        if isinstance(optimizer, torch.optim.SGD):
            if new and group["momentum"] and group["dampening"]:  # Its first step is undamped.
                raise ValueError(
                    "SGD with dampening has no state to share yet; take one step first"
                )
            for parameter in new if group["momentum"] else ():
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        elif new:
            with contextlib.ExitStack() as undo:
                for parameter in new:
                    undo.callback(setattr, parameter, "grad", parameter.grad)
                    parameter.grad = torch.zeros_like(parameter)
                created = torch_internals.create_optimizer_state(optimizer, group | {"params": new})
            if not created and not any(optimizer.state.values()):
                name = type(optimizer).__name__
                raise ValueError(f"{name} has no state to share yet; take one step with it first")
