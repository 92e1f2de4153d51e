"""What torch's own pickling, or cloudpickle's, would refuse or lose."""

import copy
import copyreg
import pickle
import threading

import pytest
import torch
from torch import nn

from mpnb._pickling.encoder import Encoder, Travel, unpack


def sent(obj, travel=Travel.STARTED):
    encoder = Encoder(travel)
    return unpack(encoder.pack(obj))


def test_operators_arrive_as_themselves():
    aten = torch.ops.aten
    ops = [torch.ops, aten, aten.relu, aten.add.Tensor, torch.ops.higher_order.cond]
    assert list(map(id, sent(ops))) == list(map(id, ops))


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))

    def forward(self, x, *, scale):
        y = self.layers(x)[:, :1] * scale
        return {"y": torch.cond(x.sum() > 0, torch.sin, torch.cos, (y,))}


@pytest.mark.filterwarnings("ignore")
def test_an_export_runs_and_checks_its_inputs(pool):
    net, x, scale = Branching().eval(), torch.randn(5, 2), torch.tensor(3.0)
    shapes = {"x": {0: torch.export.Dim("batch")}, "scale": None}
    program = torch.export.export(net, (x[:3],), {"scale": scale}, dynamic_shapes=shapes)
    module, expected = program.module(), net(x, scale=scale)

    def run(program):
        modules = module, copy.deepcopy(module), program.module()
        return [each(x, scale=scale) for each in modules]

    torch.testing.assert_close(pool.apply(run, (program,)), [expected] * 3)
    with pytest.raises((AssertionError, RuntimeError), match=r"size|shape"):
        sent(module)(torch.ones(5, 3), scale=scale)


def test_a_long_traced_module_keeps_its_mode_and_hooks():
    traced = torch.fx.symbolic_trace(nn.Sequential(*[nn.Dropout() for _ in range(1500)])).eval()
    traced.register_forward_hook(lambda module, inputs, output: -output)
    arrived = sent(traced)
    assert not arrived.training and arrived(torch.ones(1)) == -1 and arrived.code == traced.code


class Guarded:
    def __init__(self, number):
        self.number = number


class Failure(Exception):
    pass


@pytest.mark.parametrize("kind", [Guarded, Failure, nn.Identity])
def test_a_reducer_counts_from_when_it_is_registered_until_it_is_removed(kind, monkeypatch):
    assert type(sent(kind(1))) is kind
    with monkeypatch.context() as patch:
        patch.setitem(copyreg.dispatch_table, kind, lambda _: (int, (7,)))
        assert sent(kind(1)) == 7
    assert type(sent(kind(1))) is kind


def test_hooks_and_graphs_on_a_queue_behave_as_in_torch():
    weight, lock = nn.Parameter(torch.ones(2)), threading.Lock()
    weight.register_hook(torch.utils.hooks.unserializable_hook(lambda grad: lock and None))
    weight.register_hook(torch.neg)
    weight.sum().backward()
    private = sent(weight)
    private.sum().backward()
    assert private.grad.tolist() == [-2, -2] and weight.grad.tolist() == [-1, -1]
    with pytest.warns(UserWarning, match="will not be serialized") as caught:
        queued = sent(weight, Travel.SENT)
    queued.sum().backward()
    assert len(caught) == 1 and queued.grad.tolist() == [1, 1]
    with pytest.raises(pickle.PicklingError, match="detach"):
        sent(weight * 2, Travel.SENT)


def test_a_sparse_gradient_is_copied():
    table = nn.Embedding(4, 2, sparse=True)
    table(torch.tensor([1])).sum().backward()
    assert sent(table, Travel.ARGUMENT).weight.grad.to_dense().equal(table.weight.grad.to_dense())
