"""Modules, optimizers and TorchScript, where torch's own pickling refuses or drops state."""

import functools
import io
import operator
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrize
from torch.optim import Optimizer

import mpnb._pickling.graphs
import mpnb._pickling.tensors  # noqa: F401
from mpnb._compat import torch_internals
from mpnb._pickling import operators
from mpnb._pickling.encoder import Encoder, Travel, register


def _reduce_module(encoder: Encoder, module: Module) -> Any:
    if type(module).__module__ == parametrize.__name__ and parametrize.is_parametrized(module):
        return object.__new__, (type(module),), Module.__getstate__(module)
    if check := torch_internals.export_guard(module):
        return type(module), (), vars(module) | {"forward": check}
    return NotImplemented


def _reduce_ddp(encoder: Encoder, wrapper: DistributedDataParallel) -> Any:
    """The notebook has no process group, so a rank's wrapper comes home as its module."""
    if encoder.travel is Travel.RETURNED:
        return operator.getitem, ((wrapper.module,), 0)
    return NotImplemented


def _reduce_optimizer(encoder: Encoder, optimizer: Optimizer) -> Any:
    """torch's would leave out hooks, and the attributes of a subclass."""
    kind = type(optimizer)
    if kind.__getstate__ is not Optimizer.__getstate__ or kind.__reduce__ is not object.__reduce__:
        return NotImplemented
    state = dict(vars(optimizer))
    watched = torch_internals.is_watched_by_scheduler(state.get("step"))
    if watched:
        del state["step"]
    return _new_optimizer, (kind, watched), state


def _new_optimizer(kind: type, watched: bool) -> Any:
    optimizer: Any = object.__new__(kind)
    if watched:
        torch_internals.quiet_scheduler(optimizer)
    return optimizer


def _reduce_script(encoder: Encoder, script: Any) -> Any:
    """The archive holds copies of the tensors, so the real ones go beside it."""
    archive = io.BytesIO()
    torch.jit.save(script, archive)
    tensors: dict[str, torch.Tensor] = {}
    if isinstance(script, Module):
        tensors.update(script.named_parameters(remove_duplicate=False))
        tensors.update(script.named_buffers(remove_duplicate=False))
    return _script, (archive.getvalue(), tensors)


def _script(archive: bytes, tensors: dict[str, torch.Tensor]) -> Any:
    script = torch.jit.load(io.BytesIO(archive))
    for path, tensor in tensors.items():
        *owners, name = path.split(".")
        setattr(functools.reduce(getattr, owners, script), name, tensor)
    return script


def _reduce_generator(encoder: Encoder, generator: torch.Generator) -> Any:
    is_global = generator is torch.default_generator
    return (getattr, (torch, "default_generator")) if is_global else NotImplemented


register(torch.Generator, _reduce_generator)
register(torch.library.CustomOpDef, operators.reduce)  # type: ignore[attr-defined]
register(Module, _reduce_module)
register(DistributedDataParallel, _reduce_ddp)
register(Optimizer, _reduce_optimizer)
for _name in ("ScriptModule", "ScriptFunction"):
    if hasattr(torch.jit, _name):  # torch is retiring TorchScript.
        register(getattr(torch.jit, _name), _reduce_script)
