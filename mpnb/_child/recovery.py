"""Makes lasting ranks fit to train on, after a call that stopped them in different places."""

import collections
import gc
import io
import itertools
import sys
import weakref
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from mpnb._child import groups
from mpnb._compat import distributed_internals

# Making a wrapper is a collective, so its number is the same in every rank.
_wrappers: weakref.WeakValueDictionary[int, DistributedDataParallel] = weakref.WeakValueDictionary()
_numbers = itertools.count()
stepped_at: weakref.WeakKeyDictionary[Optimizer, float] = weakref.WeakKeyDictionary()


class Plan(NamedTuple):
    reconnect: bool
    leader: int | None  # The rank that got furthest, if the replicas may differ.
    is_uneven: bool  # It has taken more optimizer steps than another.


def prepare() -> None:
    distributed_internals.discount_pairwise_calls()
    distributed_internals.after_wrapping(lambda ddp: _wrappers.setdefault(next(_numbers), ddp))


def repair(rank: int, plan: Plan) -> None:
    if plan.reconnect:
        groups.reconnect()
    for wrapper in list(_wrappers.values()):
        distributed_internals.reset_ddp(wrapper)
    is_sharded = distributed_internals.reset_fsdp()
    if plan.leader is not None and dist.is_initialized():
        _follow(plan.leader, rank)
    if plan.leader is not None and plan.is_uneven and is_sharded:
        print(
            f"The last optimizer step reached the shards of rank {plan.leader}, but not all.",
            file=sys.stderr,
        )


def _follow(leader: int, rank: int) -> None:
    """DDP averages gradients only, so replicas that once differ would differ for good."""
    parts = _replicated_parts()
    archive = io.BytesIO()
    if rank == leader:
        torch.save({key: part.state_dict() for key, part in parts.items()}, archive)
    sent = [archive.getvalue()]
    dist.broadcast_object_list(sent, leader)
    if rank != leader:
        # Plain unpickling would put every rank's copy on the leader's GPU.
        states = torch.load(io.BytesIO(sent[0]), map_location="cpu", weights_only=False)
        for key in parts.keys() & states.keys():
            parts[key].load_state_dict(states[key])


def _replicated_parts() -> dict[object, Any]:
    """Each DDP model with its optimizers and schedulers, by a key that all ranks agree on."""
    models = {
        n: ddp.module for n, ddp in _wrappers.items() if ddp.process_group is dist.group.WORLD
    }
    if not models:
        return {}
    gc.collect()
    parts: dict[object, Any] = dict(models.items())
    places = {
        id(parameter): (number, place)
        for number, model in sorted(models.items())
        for place, parameter in enumerate(model.parameters())
    }
    found = [each for each in gc.get_objects() if issubclass(type(each), Optimizer | LRScheduler)]
    # Of two over the same parameters, the one in use wins. A sharded one has no state to copy.
    optimizers = [each for each in found if isinstance(each, Optimizer) and _is_plain(each)]
    for optimizer in sorted(optimizers, key=lambda each: stepped_at.get(each, 0)):
        held = [places.get(id(p)) for group in optimizer.param_groups for p in group["params"]]
        if any(held):
            parts[type(optimizer).__qualname__, *held] = optimizer
    keys = {id(part): key for key, part in parts.items()}
    schedulers = collections.defaultdict(list)
    for each in found:
        if isinstance(each, LRScheduler) and (key := keys.get(id(each.optimizer))):
            schedulers[type(each).__qualname__, key].append(each)
    return parts | {key: alike[0] for key, alike in schedulers.items() if len(alike) == 1}


def _is_plain(optimizer: Optimizer) -> bool:
    return not type(optimizer).__module__.startswith(
        ("torch.distributed", "accelerate", "lightning")
    )
