"""Every private name of another library that mpnb uses. tests/test_private.py pins them."""

import atexit
import inspect
import logging
import multiprocessing.process
import multiprocessing.util
import os
import sys
import warnings
from collections.abc import Callable
from enum import Enum
from typing import Any

from cloudpickle import cloudpickle

# cloudpickle

is_importable: Callable[[Any], bool] = cloudpickle._should_pickle_by_reference
set_class_state: Callable[[type, Any], Any] = cloudpickle._class_setstate


def is_importable_name(obj: Any) -> bool:
    return cloudpickle._lookup_module_and_qualname(obj) is not None


def class_skeleton(cls: type) -> tuple[Callable[..., type], tuple[Any, ...]]:
    """A call that makes an empty class like `cls`, unknown to cloudpickle's own class table."""
    if issubclass(cls, Enum):
        make, arguments = cloudpickle._make_skeleton_enum, cloudpickle._enum_getnewargs(cls)
    else:
        make, arguments = cloudpickle._make_skeleton_class, cloudpickle._class_getnewargs(cls)
    return make, (*arguments[:-2], None, None)


def class_attributes(cls: type) -> dict[str, Any]:
    get = cloudpickle._enum_getstate if issubclass(cls, Enum) else cloudpickle._class_getstate
    return dict(get(cls)[0])


# The standard library

environ_data: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]
warning_filters_changed: Callable[[], None] = warnings._filters_mutated  # type: ignore[attr-defined]
# Every `setLevel` and `logging.disable` empties this, so a mark left in it shows a change.
logging_cache: dict[Any, Any] = logging.root._cache  # type: ignore[attr-defined]
forget_exit_functions: Callable[[], None] = atexit._clear


def become_process(name: str, identity: tuple[int, ...], authkey: bytes) -> None:
    """Have `multiprocessing.current_process()` describe this child."""
    process: Any = multiprocessing.current_process()
    process.name, process._identity, process.authkey = name, identity, authkey


def run_exit_functions() -> None:
    """What the interpreter and multiprocessing do at exit, which `os._exit` would skip."""
    multiprocessing.util._exit_function()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()


# torch, which is imported by the time that any of these is called.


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


def has_other_users(storage: Any) -> bool:
    """Whether more than one tensor uses this storage; `t.numpy()` makes such a second one."""
    return bool(_torch()._C._storage_Use_Count(storage._cdata) > 2)


def is_exported(tensor: Any) -> bool:
    """Whether C++ holds the tensor, as it does for a DLPack export or for a view of it."""
    return bool(tensor._use_count() > 1)


def torch_shares(storage: Any) -> bool:
    """Whether torch itself put this storage in shared memory."""
    return bool(_torch().UntypedStorage.is_shared(storage))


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
    device, handle, size, offset, counter, slot, event, _ = storage._share_cuda_()
    type(storage)._release_ipc_counter_cuda(counter, slot)
    return device, handle, size, offset, b"/mpnb-no-counter", 0, event, False


def import_cuda(export: tuple[Any, ...]) -> Any:
    _torch().cuda.init()
    return _torch().UntypedStorage._new_shared_cuda(*export)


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


def negative_view(tensor: Any) -> Any:
    return _torch()._neg_view(tensor)


def coo_parts(tensor: Any) -> tuple[Any, Any]:
    """Indices and values, which the public methods give only for a coalesced tensor."""
    return tensor._indices(), tensor._values()


def create_optimizer_state(optimizer: Any, group: dict[str, Any]) -> bool:
    """Have a torch optimizer make the state that it would make at its first step."""
    initialize = getattr(optimizer, "_init_group", None)
    if initialize is None:
        return False
    initialize(group, *[[] for _ in range(len(inspect.signature(initialize).parameters) - 1)])
    return True


def print_options() -> Any:
    return vars(_torch()._tensor_str.PRINT_OPTS)


def backend_flags() -> dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]]:
    """Getters and setters behind `torch.backends`, ten times faster than its properties."""
    core = _torch()._C
    names = ["cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic", "mkldnn_enabled"]
    return {name: (getattr(core, f"_get_{name}"), getattr(core, f"_set_{name}")) for name in names}


def function_modes() -> int:
    """How many torch function modes are on; `set_default_device` is one."""
    return int(_torch()._C._len_torch_function_stack())


def any_autocast() -> bool:
    return bool(_torch()._C._is_any_autocast_enabled())


def fp32_precision() -> tuple[Callable[[str, str], str], Callable[[str, str, str], Any]]:
    core = _torch()._C
    return core._get_fp32_precision_getter, core._set_fp32_precision_setter
