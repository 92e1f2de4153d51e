"""torch's private names. It is imported by the time that any of these is called."""

import functools
import inspect
import sys
import weakref
from typing import Any


def _torch() -> Any:
    return sys.modules["torch"]


def can_swap_memory() -> bool:
    return hasattr(_torch().UntypedStorage, "_swap_data_ptr_")


def swap_memory(first: Any, second: Any) -> None:
    """Exchange two storages' memory. Every tensor on either one follows."""
    first._swap_data_ptr_(second)


def keep_memory(storage: Any) -> Any:
    """Without `swap_memory`: an object that owns the storage's present memory from now on."""
    torch = _torch()
    try:
        return torch._lazy_clone(torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage))
    except RuntimeError:  # The memory is not torch's own.
        return None


def count_users(storage: Any) -> int:
    """How many tensors use this storage; `t.numpy()` makes one more."""
    return int(_torch()._C._storage_Use_Count(storage._cdata)) - 1


def may_be_exported(tensor: Any) -> bool:
    """False only if no array from `numpy()` or DLPack can point at a tensor's memory.

    Such an array holds a tensor, in C++. So does a view, which is told apart only for its base.
    """
    base = tensor._base
    if count_users(tensor.untyped_storage()) > (1 if base is None else 2):
        return True
    held = tensor._use_count() > 1 or (base is not None and base._use_count() > 2)
    return held and not tensor.requires_grad


def operator_kinds() -> tuple[type, ...]:
    ops = _torch()._ops
    return ops.OpOverload, ops.OpOverloadPacket, ops.HigherOrderOperator, ops._OpNamespace, ops._Ops


def operator_path(op: Any) -> str:
    """Where an operator, or a namespace of them, is found from `torch`."""
    if isinstance(op, type(sys)):
        return str(op.__name__).removeprefix("torch.")
    if isinstance(op, _torch()._ops.HigherOrderOperator):
        return f"ops.higher_order.{op.name()}"
    return f"ops.{op}"


def export_guard(module: Any) -> Any:
    """If this module checks an export's inputs, its `forward` without dynamo's wrapper."""
    if (type(module).__module__, type(module).__name__) != ("torch.export._unlift", "GuardsFn"):
        return None
    return inspect.getclosurevars(module.forward).nonlocals.get("func", module.forward)


def code_generator(graph: Any) -> Any:
    """What `Graph.set_codegen` was given. An export's has the structure of its inputs."""
    return graph._codegen


def torch_shares(storage: Any) -> bool:
    """Whether torch itself put this storage in shared memory."""
    if not _torch().UntypedStorage.is_shared(storage):
        return False
    try:  # torch also says so of a file that is mapped privately, which has neither of these.
        return bool(storage._get_shared_fd() >= 0 or storage.filename)
    except RuntimeError:  # The file_system strategy.
        return True


def shared_file(storage: Any) -> int | None:
    """The descriptor of a storage that torch shares; None under the file_system strategy."""
    try:
        fd = storage._get_shared_fd()
    except RuntimeError:
        return None
    return int(fd) if fd >= 0 else None


def shared_name(storage: Any) -> tuple[bytes, bytes, int]:
    return tuple(storage._share_filename_cpu_())


def storage_from_name(name: tuple[bytes, bytes, int]) -> Any:
    return _torch().UntypedStorage._new_shared_filename_cpu(*name)


def export_cuda(storage: Any) -> tuple[Any, ...]:
    """What another process needs to map a CUDA storage.

    torch's count of receivers allows one for each export, so it is settled here and receivers
    are given a counter that does not exist. The caller keeps the storage alive for them.
    """
    alias = storage[:]  # torch's bookkeeping, and its warning at exit, end with this.
    device, handle, size, offset, counter, slot, event, _ = alias._share_cuda_()
    type(storage)._release_ipc_counter_cuda(counter, slot)
    return device, handle, size, offset, b"/mpnb-no-counter", 0, event, False


def import_cuda(export: tuple[Any, ...]) -> Any:
    _torch().cuda.init()
    return _torch().UntypedStorage._new_shared_cuda(*export)


def devices_in_use() -> list[int]:
    """The GPUs on which this process has a context. Touching another would make one there."""
    torch = _torch()
    return [n for n in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(n)]


def offer_file(storage: Any, fd: int) -> None:
    """Have stock torch.multiprocessing send this descriptor, and not move the storage."""
    answer = fd, storage.nbytes()
    storage._share_fd_cpu_ = lambda: answer


def untyped(storage: Any) -> Any:
    return storage._untyped_storage


def typed(storage: Any, dtype: Any) -> Any:
    return _torch().TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def make_subclass(cls: type, tensor: Any, requires_grad: bool) -> Any:
    return _torch().Tensor._make_subclass(cls, tensor, requires_grad)


def is_zero_tensor(tensor: Any) -> bool:
    """Whether it is one of the all-zero gradients that autograd makes without memory."""
    return bool(tensor._is_zerotensor())


def modes_are_on() -> bool:
    """Whether a tensor made in this thread may differ from one made in another."""
    torch = sys.modules.get("torch")
    return torch is not None and bool(
        torch.is_inference_mode_enabled()
        or torch._C._len_torch_function_stack()
        or torch._C._len_torch_dispatch_stack()
    )


def negative_view(tensor: Any) -> Any:
    return _torch()._neg_view(tensor)


def coo_parts(tensor: Any) -> tuple[Any, Any]:
    """Indices and values, which the public methods give only for a coalesced tensor."""
    return tensor._indices(), tensor._values()


def gradient_hooks(tensor: Any) -> tuple[list[Any], list[Any]] | None:
    """What `register_hook` and `register_post_accumulate_grad_hook` were given."""
    before, after = tensor._backward_hooks or {}, tensor._post_accumulate_grad_hooks or {}
    hooks = [[h for h in each.values() if _may_travel(h)] for each in (before, after)]
    return (hooks[0], hooks[1]) if any(hooks) else None


def _may_travel(hook: Any) -> bool:
    return not hasattr(hook, "__torch_unserializable__")


def is_watched_by_scheduler(step: Any) -> bool:
    return hasattr(step, "_wrapped_by_lr_sched")


def quiet_scheduler(optimizer: Any) -> None:
    """Stand in for a scheduler's wrapper of `step`, which only serves its warnings."""
    step = optimizer.step = functools.partial(type(optimizer).step, weakref.proxy(optimizer))
    step._wrapped_by_lr_sched = optimizer._opt_called = True  # type: ignore[attr-defined]


def create_optimizer_state(optimizer: Any, group: dict[str, Any]) -> bool:
    """Have a torch optimizer make the state that it would make at its first step."""
    initialize = getattr(optimizer, "_init_group", None)
    if initialize is None:
        return False
    initialize(group, *[[] for _ in range(len(inspect.signature(initialize).parameters) - 1)])
    return True
