"""The private names of torch.distributed, and of the trainers on top of it, that mpnb uses."""

import collections
import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

_FIRST_FREE_TYPE, _LAST_FREE_TYPE = 16, 255
_pairwise: collections.Counter[Any] = collections.Counter()  # By group.


def around_group_creation(wrapper: Callable[..., Any]) -> None:
    """Have every new process group made by `wrapper(make, *args, **kwargs)`."""
    _wrap("torch.distributed.distributed_c10d", "_new_process_group_helper", wrapper)


def around_store_creation(wrapper: Callable[..., Any]) -> None:
    """The same for the store of `env://` and `tcp://`: `make(host, port, rank, size, timeout)`."""
    _wrap("torch.distributed.rendezvous", "_create_c10d_store", wrapper)


def _wrap(module_name: str, name: str, wrapper: Callable[..., Any]) -> None:
    module = importlib.import_module(module_name)
    make = getattr(module, name)
    setattr(module, name, lambda *args, **kwargs: wrapper(make, *args, **kwargs))


def is_registered(group: Any) -> bool:
    """False once it has been destroyed."""
    return group in sys.modules["torch.distributed.distributed_c10d"]._world.pg_map


def backends_of(group: Any) -> list[Any]:
    return list(dict.fromkeys(map(group._get_backend, group._device_types)))


def collectives_of(group: Any) -> int:
    """How many calls this rank has begun that every member must make."""
    counted = (each for each in backends_of(group) if each.name() in ("gloo", "nccl"))
    calls = sum(backend._get_sequence_number_for_group() for backend in counted)
    return int(calls) - _pairwise[group]


def discount_pairwise_calls() -> None:
    """gloo numbers these too, but in a group of three they need not come out even."""
    kind = importlib.import_module("torch.distributed").ProcessGroup
    for name in ("send", "recv", "recv_anysource", "monitored_barrier"):
        setattr(kind, name, _discounted(getattr(kind, name)))


def _discounted(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(group: Any, *args: Any, **options: Any) -> Any:
        if group.size() <= 2:
            return method(group, *args, **options)
        before = collectives_of(group)
        _pairwise[group] += 2 * group.size()  # So that no other thread reads too many.
        try:
            return method(group, *args, **options)
        finally:
            _pairwise[group] += collectives_of(group) - before

    return call


def replace_backend(group: Any, old: Any, backend: Any, generation: int) -> None:
    """Whatever holds the group then uses this. A group keeps one backend of each type for good."""
    del _pairwise[group]
    backend.set_timeout(old.options._timeout)
    if _FIRST_FREE_TYPE + generation > _LAST_FREE_TYPE:
        raise RuntimeError("the process group has been reconnected too often")
    name, description = group.group_name, group.group_desc  # A group keeps these in its backend.
    for device in group._device_types:
        group._register_backend(device, group.BackendType(_FIRST_FREE_TYPE + generation), backend)
    group._set_group_name(name)
    group._set_group_desc(description)


def after_wrapping(callback: Callable[[Any], object]) -> None:
    """Call this with each new `DistributedDataParallel`."""
    kind = importlib.import_module("torch.nn.parallel").DistributedDataParallel
    initialize = kind.__init__

    @functools.wraps(initialize)
    def initialize_and_tell(wrapper: Any, *args: Any, **options: Any) -> None:
        initialize(wrapper, *args, **options)
        callback(wrapper)

    kind.__init__ = initialize_and_tell


def reset_ddp(wrapper: Any) -> None:
    """Have it forget a pass that never finished."""
    if hasattr(wrapper, "reducer"):
        wrapper._update_process_group(wrapper.process_group)
    wrapper.require_forward_param_sync = True


def reset_fsdp() -> bool:
    """The same for every model of `fully_shard`, where torch can. Says whether there are any."""
    registry = sys.modules.get("torch.distributed._composable_state")
    modules = list(registry._module_state_mapping) if registry else []
    states = [module._get_fsdp_state() for module in modules if hasattr(module, "_get_fsdp_state")]
    for root in [state for state in states if state._is_root]:
        if hasattr(root, "_reset_iter_state"):
            root._reset_iter_state()
            _drop_unreduced_gradients(root)
    return bool(states)


def _drop_unreduced_gradients(root: Any) -> None:
    """`zero_grad` can't reach these, so they would be added to the next step's."""
    groups = [group for state in root._state_ctx.all_states for group in state._fsdp_param_groups]
    for parameter in [each for group in groups for each in group.fsdp_params]:
        parameter.unsharded_accumulated_grad = None
        if hasattr(parameter, "_unsharded_param"):
            parameter._unsharded_param.grad = None


def set_up_devices_again(arguments: Any) -> None:
    """For transformers' `TrainingArguments`, which do that once."""
    vars(arguments).pop("_setup_devices", None)
    _ = arguments.device
