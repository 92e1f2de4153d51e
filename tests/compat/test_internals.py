"""Pins each private name of another library that mpnb relies on, by what it must do."""

import abc
import collections
import enum
import functools
import inspect
import logging
import os
import pickle
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from mpnb._compat import cloudpickle_internals, stdlib_internals, torch_internals
from mpnb._pickling import regions
from tests.support import run_script


@pytest.mark.parametrize("module", [cloudpickle_internals, stdlib_internals, torch_internals])
def test_every_name_is_pinned_in_this_folder(module):
    defined = re.findall(r"^(?:def )?([a-zA-Z]\w+)(?:\(|:| =)", inspect.getsource(module), re.M)
    tests = "".join(file.read_text() for file in Path(__file__).parent.glob("*.py"))
    assert defined
    assert set(defined) <= set(re.findall(r"_internals\.(\w+)", tests))


def test_an_out_of_band_buffer_can_be_filled_with_any_object():
    places = [regions.PLACEHOLDER, regions.PLACEHOLDER]
    data = pickle.dumps(places, 5, buffer_callback=lambda buffer: False)
    fillers = [object(), object()]
    assert pickle.loads(data, buffers=fillers) == fillers


def test_what_is_importable():
    assert cloudpickle_internals.is_importable(collections.Counter)
    assert not cloudpickle_internals.is_importable(lambda: None)
    assert cloudpickle_internals.is_importable_name(re.compile)
    assert not cloudpickle_internals.is_importable_name(functools.cache(lambda: None))


def test_enums():
    Access = enum.Flag("Access", "R W")
    assert (Access.R | Access.W) & ~Access.R == Access.W
    assert getattr(Access, stdlib_internals.MEMBER_MAP) == Access.__members__
    assert list(stdlib_internals.enum_state(Access).values()) == [{1: Access.R, 2: Access.W}]
    assert Access.W not in stdlib_internals.member_state(Access.R).values()
    assert stdlib_internals.member_state(Access.R)["_value_"] == 1


def test_abstract_classes():
    cls = type.__new__(abc.ABCMeta, "A", (), {})
    stdlib_internals.start_abc(cls)
    cls.register(int)
    assert stdlib_internals.virtual_subclasses(cls) == [int]


def test_the_environment(monkeypatch):
    monkeypatch.setenv("MPNB_TEST", "1")
    assert stdlib_internals.environ_data[b"MPNB_TEST"] == b"1"


def test_logging_empties_its_cache_at_each_change():
    stdlib_internals.logging_cache["test"] = 1
    logging.getLogger("mpnb.test").setLevel(0)
    assert "test" not in stdlib_internals.logging_cache


def test_the_life_of_a_process(tmp_path):
    source = """
        import atexit, multiprocessing, os
        from mpnb._compat import stdlib_internals, torch_internals
        atexit.register(print, "forgotten")
        stdlib_internals.forget_exit_functions()
        stdlib_internals.become_process("child", (3,), b"key")
        me = multiprocessing.current_process()
        facts = me.name, multiprocessing.Process().name, bytes(me.authkey)
        atexit.register(print, *facts, flush=True)
        stdlib_internals.run_exit_functions()
        os._exit(0)
    """
    assert run_script(tmp_path, source).stdout == "child Process-3:1 b'key'\n"


@pytest.mark.skipif(not torch_internals.can_swap_memory(), reason="this torch can't swap memory")
def test_views_follow_swapped_memory():
    zeros, ones = torch.zeros(4), torch.ones(4)
    view = zeros[2:]
    torch_internals.swap_memory(zeros.untyped_storage(), ones.untyped_storage())
    assert (view.sum(), ones.sum()) == (2, 0)


def test_kept_memory_survives_sharing():
    tensor = torch.ones(4)
    address = tensor.data_ptr()
    kept = torch_internals.keep_memory(tensor.untyped_storage())
    assert tensor.share_memory_().data_ptr() != address
    assert kept.view(torch.float32).tolist() == [1] * 4


def test_the_users_of_a_storage():
    tensor = torch.ones(2)
    storage = tensor.untyped_storage()
    assert torch_internals.count_users(storage) == 1
    assert not torch_internals.may_be_exported(tensor)
    assert not torch_internals.may_be_exported(tensor[1:])
    exported = np.from_dlpack(tensor)
    assert torch_internals.may_be_exported(tensor) and torch_internals.may_be_exported(tensor[1:])
    del exported
    _array = tensor.numpy()
    assert torch_internals.count_users(storage) == 2 and torch_internals.may_be_exported(tensor)
    assert not storage.resizable()


def test_the_devices_in_use():
    """A build without CUDA has the name only in dynamo's list of torch's functions."""
    listed = (Path(torch.__file__).parent / "_dynamo" / "trace_rules.py").read_text()
    assert "torch._C._cuda_hasPrimaryContext" in listed
    if torch.cuda.is_available():
        torch.ones(1, device="cuda:0")
    assert (0 in torch_internals.devices_in_use()) == torch.cuda.is_available()


def test_operators_are_found_by_their_paths():
    aten = torch.ops.aten
    for op in torch.ops, aten, aten.relu, aten.add.Tensor, torch.ops.higher_order.cond:
        assert isinstance(op, torch_internals.operator_kinds())
        assert functools.reduce(getattr, torch_internals.operator_path(op).split("."), torch) is op


def test_an_export_has_a_guard():
    module = torch.export.export(torch.nn.Linear(1, 1), (torch.ones(1),)).module()
    (check,) = filter(None, map(torch_internals.export_guard, module.modules()))
    assert check.__closure__ is None
    with pytest.raises(AssertionError):
        check(torch.ones(2))


def test_a_graph_has_its_code_generator():
    graph, generator = torch.fx.Graph(), torch.fx.graph.CodeGen()
    graph.set_codegen(generator)
    assert torch_internals.code_generator(graph) is generator


def test_storages_that_torch_shares():
    storage = torch.ones(4).untyped_storage()
    assert not torch_internals.torch_shares(storage)
    assert torch_internals.shared_file(storage) is None
    storage.share_memory_()
    assert torch_internals.torch_shares(storage)
    assert os.fstat(torch_internals.shared_file(storage)).st_size == 16


def test_storages_by_name(tmp_path):
    source = """
        import torch
        from mpnb._compat import stdlib_internals, torch_internals
        storage = torch.ones(2, dtype=torch.uint8).untyped_storage()
        torch_internals.storage_from_name(torch_internals.shared_name(storage))[0] = 5
        print(storage.tolist(), torch_internals.shared_file(storage))
    """
    assert run_script(tmp_path, source).stdout == "[5, 1] None\n"


def test_torch_sends_an_offered_file():
    shared, other = torch.ones(4).share_memory_(), torch.zeros(4).untyped_storage()
    torch_internals.offer_file(other, torch_internals.shared_file(shared.untyped_storage()))
    assert "._share_fd_cpu_()" in inspect.getsource(torch.multiprocessing.reductions.reduce_storage)
    assert other._share_fd_cpu_() == shared.untyped_storage()._share_fd_cpu_()


@pytest.mark.cuda
def test_cuda_memory_by_name(tmp_path):
    source = """
        import subprocess, sys, torch
        from mpnb._compat import stdlib_internals, torch_internals
        tensor = torch.zeros(2, dtype=torch.uint8, device="cuda")
        name = torch_internals.export_cuda(tensor.untyped_storage())
        torch.cuda.synchronize()
        borrow = f"s = torch_internals.import_cuda({name!r}); s.fill_(5); torch.cuda.synchronize()"
        imports = "import torch; from mpnb._compat import torch_internals; "
        subprocess.run([sys.executable, "-c", imports + borrow])
        print(tensor.tolist())
    """
    assert run_script(tmp_path, source).stdout == "[5, 5]\n"


def test_making_tensors():
    storage = torch.ones(2).untyped_storage()
    assert torch_internals.untyped(torch_internals.typed(storage, torch.int32)) is storage
    parameter = torch_internals.make_subclass(torch.nn.Parameter, torch.ones(1), True)
    assert (type(parameter), parameter.requires_grad) == (torch.nn.Parameter, True)
    assert torch_internals.negative_view(torch.ones(1)).is_neg()
    sparse = torch.sparse_coo_tensor([[0, 0]], [1, 2], check_invariants=True)
    assert [part.tolist() for part in torch_internals.coo_parts(sparse)] == [[[0, 0]], [1, 2]]


def test_gradient_hooks():
    tensor = torch.ones(1, requires_grad=True)
    assert torch_internals.gradient_hooks(tensor) is None
    tensor.register_hook(torch.neg)
    tensor.register_post_accumulate_grad_hook(print)
    assert torch_internals.gradient_hooks(tensor) == ([torch.neg], [print])


@pytest.mark.filterwarnings("error")
def test_optimizers():
    parameter = torch.ones(1, requires_grad=True)
    parameter.grad = torch.zeros(1)
    optimizer = torch.optim.Adam([parameter])
    assert torch_internals.create_optimizer_state(optimizer, optimizer.param_groups[0])
    assert optimizer.state[parameter]["step"] == 0
    assert not torch_internals.is_watched_by_scheduler(optimizer.step)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert torch_internals.is_watched_by_scheduler(optimizer.step)
    torch_internals.quiet_scheduler(optimizer)
    optimizer.step()
    scheduler.step()
    assert optimizer.state[parameter]["step"] == 1


def test_a_gradient_without_memory_is_recognized():
    x = torch.ones(2, requires_grad=True)
    (zeros,) = torch.autograd.grad(x.sgn().sum(), x)
    assert torch_internals.is_zero_tensor(zeros) and not torch_internals.is_zero_tensor(
        zeros.clone()
    )


def test_modes_that_change_new_tensors_are_seen():
    assert not torch_internals.modes_are_on()
    for mode in (torch.inference_mode(), torch.device("meta"), FlopCounterMode(display=False)):
        with mode:
            assert torch_internals.modes_are_on()


def test_a_module_is_not_imported_until_its_code_has_run(tmp_path, monkeypatch):
    source = (
        "from mpnb._compat import stdlib_internals; seen = stdlib_internals.is_imported('slow')"
    )
    (tmp_path / "slow.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    assert not __import__("slow").seen and stdlib_internals.is_imported("slow")
    del sys.modules["slow"]
