"""Pins the private names of torch.distributed, and of its trainers, that mpnb relies on."""

import importlib
import inspect

import pytest
import torch
import torch.distributed as dist

import mpnb
from mpnb._compat import distributed_internals


def test_torch_makes_stores_and_groups_where_we_wrap_them():
    make_store = importlib.import_module("torch.distributed.rendezvous")._create_c10d_store
    names = list(inspect.signature(make_store).parameters)
    assert names[:5] == ["hostname", "port", "rank", "world_size", "timeout"]
    assert "_new_process_group_helper(" in inspect.getsource(dist.init_process_group)


def test_a_group_counts_its_collectives_and_takes_a_new_backend():
    def probe(rank):
        group = dist.new_group([0])
        (old,) = distributed_internals.backends_of(group)
        counts, name = [], group.group_name
        for generation in (1, 2):
            new = dist.ProcessGroupGloo(dist.HashStore(), 0, 1)
            distributed_internals.replace_backend(group, old, new, generation)
            assert distributed_internals.backends_of(group) == [new] and group.group_name == name
            for _ in range(generation):
                dist.all_reduce(torch.ones(1), group=group)
            counts.append(distributed_internals.collectives_of(group))
        assert distributed_internals.is_registered(group)
        dist.destroy_process_group(group)
        return counts, distributed_internals.is_registered(group)

    assert mpnb.spawn(probe, backend="gloo") == [([1, 2], False)]


def test_training_arguments_set_their_devices_up_once():
    arguments = pytest.importorskip("transformers.training_args").TrainingArguments
    assert "cached_property" in type(vars(arguments)["_setup_devices"]).__name__
