"""torch's process-wide state, by its private names where the public ones are slow or missing."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

Accessors = dict[str, tuple[Callable[[], Any], Callable[[Any], object]]]

# Each has a `_get_` and a `_set_` function, ten times faster than `torch.backends`' properties.
_BACKEND_FLAGS = (
    *("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic"),
    *("mkldnn_enabled", "mkldnn_deterministic", "nnpack_enabled", "qengine", "warnAlways"),
    *("cublas_allow_fp16_accumulation", "math_sdp_allow_fp16_bf16_reduction"),
    "deterministic_fill_uninitialized_memory",
)
_HOOK_TABLES = {
    "torch.nn.modules.module": (
        *("_global_forward_pre_hooks", "_global_forward_hooks"),
        *("_global_forward_hooks_always_called", "_global_forward_hooks_with_kwargs"),
        *("_global_backward_pre_hooks", "_global_backward_hooks", "_global_is_full_backward_hook"),
        *("_global_buffer_registration_hooks", "_global_module_registration_hooks"),
        "_global_parameter_registration_hooks",
    ),
    "torch.optim.optimizer": ("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks"),
}


def _torch() -> Any:
    return sys.modules["torch"]


def flags() -> Accessors:
    torch, core = _torch(), _torch()._C

    def device() -> object:
        return core._len_torch_function_stack() and torch.get_default_device()

    def set_device(device: Any) -> None:
        torch.set_default_device(device if device and device.type != "cpu" else None)

    def autocast() -> dict[str, Any]:
        devices = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
        return {each: torch.get_autocast_dtype(each) for each in devices}

    def set_autocast(dtypes: dict[str, Any]) -> None:
        for each in ("cpu", "cuda"):
            torch.set_autocast_enabled(each, each in dtypes)
            if each in dtypes:
                torch.set_autocast_dtype(each, dtypes[each])
        torch.set_autocast_cache_enabled(not dtypes)  # Only leaving a `with` would empty it.

    def anomaly() -> tuple[bool, bool]:
        return torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()

    def reduction(dtype: str) -> Any:
        name = f"cublas_allow_{dtype}_reduced_precision_reduction"
        return getattr(core, f"_get_{name}"), lambda pair: getattr(core, f"_set_{name}")(*pair)

    sharing, invariants = torch.multiprocessing, torch.sparse.check_sparse_tensor_invariants
    found: Accessors = {
        "dtype": (torch.get_default_dtype, torch.set_default_dtype),
        "device": (device, set_device),
        "grad": (torch.is_grad_enabled, torch.set_grad_enabled),
        "anomaly": (anomaly, lambda pair: torch.set_anomaly_enabled(*pair)),
        "determinism": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
        "autocast": (autocast, set_autocast),
        "denormals": (lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal),
        "sharing": (sharing.get_sharing_strategy, sharing.set_sharing_strategy),
        "sparse": (invariants.is_enabled, core._set_check_sparse_tensor_invariants),
        "fast path": (
            torch.backends.mha.get_fastpath_enabled,
            torch.backends.mha.set_fastpath_enabled,
        ),
        "fp16 reduction": reduction("fp16"),
        "bf16 reduction": reduction("bf16"),
    }
    for name in _BACKEND_FLAGS:
        found[name] = getattr(core, f"_get_{name}"), getattr(core, f"_set_{name}")
    for name in ("flash", "mem_efficient", "math", "cudnn"):
        found[name] = (
            getattr(core, f"_get_{name}_sdp_enabled"),
            getattr(core, f"_set_sdp_use_{name}"),
        )
    return found


def precision() -> tuple[Callable[[], Any], Callable[[str, Any], None], Callable[[], object]]:
    """Read, write and probe. torch has two interfaces, and refuses to read the old after a mix."""
    torch, get = _torch(), _torch()._C._get_fp32_precision_getter
    operations = [("generic", "all"), ("cuda", "all"), ("mkldnn", "all")]
    operations += [(each, op) for each in ("cuda", "mkldnn") for op in ("matmul", "conv", "rnn")]

    def read() -> dict[str, Any]:
        old = None
        with contextlib.suppress(RuntimeError):
            old = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
        return {"float32": (old, probe())}

    def write(_: str, value: Any) -> None:
        old, new = value
        if old:
            torch.set_float32_matmul_precision(old[0])
            torch.backends.cudnn.allow_tf32 = old[1]
        for operation, wanted in zip(operations, new, strict=True):
            if get(*operation) != wanted:
                torch._C._set_fp32_precision_setter(*operation, wanted)

    def probe() -> list[str]:
        return [get(*operation) for operation in operations]

    return read, write, probe


def print_options() -> dict[str, Any]:
    return vars(_torch()._tensor_str.PRINT_OPTS)  # type: ignore[no-any-return]


def safe_globals() -> object:
    return _torch()._weights_only_unpickler._marked_safe_globals_set


def global_hooks() -> Accessors:
    def put(names: dict[str, Any], name: str, value: Any) -> None:
        if not isinstance(value, dict):
            names[name] = value
            return
        names[name].clear()
        names[name].update(value)
        handles = _torch().utils.hooks.RemovableHandle  # A task's hook must get an id of its own.
        handles.next_id = max(handles.next_id, max(value, default=0) + 1)

    return {
        name: (functools.partial(names.get, name), functools.partial(put, names, name))
        for module, tables in _HOOK_TABLES.items()
        for names in [vars(sys.modules[module])]
        for name in tables
    }


class OperatorHead(NamedTuple):
    """What `torch.library.custom_op` makes an operator from."""

    namespace: str
    name: str
    schema: str
    function: Callable[..., Any]
    tags: list[str]


class OperatorRules(NamedTuple):
    """What has been registered for an operator since."""

    kernels: dict[str | None, Callable[..., Any]]
    fake: Callable[..., Any] | None
    backward: Callable[..., Any] | None
    setup_context: Callable[..., Any] | None
    vmap: Callable[..., Any] | None
    dispatch: dict[type, Callable[..., Any]]
    autocast: dict[str, Any]


def operators() -> Mapping[str, Any]:
    return _torch()._library.custom_ops.OPDEFS  # type: ignore[no-any-return]


def operator_stamp() -> object:
    """A table in which each definition of an operator puts a new entry."""
    return _torch()._library.custom_ops.OPDEF_TO_LIB


def head_of(op: Any) -> OperatorHead:
    tags = [tag.name for tag in op._tags or ()]
    return OperatorHead(op._namespace, op._name, op._schema, op._init_fn, tags)


def rules_of(op: Any) -> OperatorRules:
    kernels = {
        device: inspect.getclosurevars(inspect.unwrap(wrapper)).nonlocals["fn"]
        for device, wrapper in op._backend_fns.items()
    }
    autocast = {
        device: dtype for device, dtype in getattr(op, "_autocast_dtype", {}).items() if dtype
    }
    functions = op._abstract_fn, op._backward_fn, op._setup_context_fn, op._vmap_fn
    return OperatorRules(kernels, *functions, op._torch_dispatch_fns.copy(), autocast)


def make_operator(head: OperatorHead) -> Any:
    tags = [getattr(_torch().Tag, name) for name in head.tags]
    return _torch().library.CustomOpDef(*head[:-1], tags)
