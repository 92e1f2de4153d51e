"""`share` and `shared_memory`."""

import collections
import copy
import io
import os

import numpy as np
import psutil
import pytest
import torch
from torch import nn

import mpnb
from tests.cells import cell  # noqa: F401
from tests.support import wait_until

# ruff: noqa: F811


@pytest.fixture(scope="module")
def pool(no_leaks):
    with mpnb.Pool(2) as pool:
        yield pool


def test_containers_are_shared_part_by_part(pool):
    array, tensor = np.zeros((2, 3), order="F"), torch.zeros(2)
    pair = collections.namedtuple("Pair", "array name")(array, "a")
    data = {"pair": pair, "list": [array, tensor], "sparse": torch.eye(2).to_sparse()}
    assert mpnb.share(data) is data
    assert data["pair"].array is data["list"][0] is not array

    def write():
        data["pair"].array[1, ::-2] = 1
        data["list"][1] += 2
        data["sparse"].values().neg_()

    pool.apply(write)
    assert data["list"][0].tolist() == [[0, 0, 0], [1, 0, 1]]
    assert (tensor.tolist(), data["sparse"].sum()) == ([2, 2], -2)
    assert not array.any()


def test_views_of_a_shared_array_are_shared(pool):
    array = mpnb.share(np.zeros((4, 2), np.float32))
    assert mpnb.share(array) is array
    pool.map(lambda row: row.fill(1), array[:2])
    pool.apply(torch.Tensor.fill_, (torch.from_numpy(array)[2], 2))
    pool.apply(lambda: array[::-1, 1])[0] = 3
    assert array.tolist() == [[1, 1], [1, 1], [2, 2], [0, 3]]


def test_a_shared_tensor_is_an_ordinary_tensor():
    tensor = mpnb.share(torch.arange(4.0))
    assert tensor.share_memory_() is tensor
    file = io.BytesIO()
    torch.save(tensor, file)
    file.seek(0)
    for other in copy.deepcopy(tensor), tensor.clone(), torch.load(file):
        assert not other.is_shared()
        assert other.add_(1).tolist() == [1, 2, 3, 4]
    assert tensor.tolist() == [0, 1, 2, 3]


def step(net, optimizer):
    optimizer.zero_grad()
    net(torch.arange(4.0).view(2, 2)).square().sum().backward()
    optimizer.step()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("SGD", "AdamW", "Adagrad", "Adadelta", "Adamax", "Adafactor")),
        *((name, {}) for name in ("NAdam", "RAdam", "ASGD", "Rprop")),
        ("SGD", {"momentum": 0.9}),
        ("Adam", {"amsgrad": True}),
        ("RMSprop", {"momentum": 0.9, "centered": True}),
    ],
)
def test_workers_take_turns_with_a_shared_model_and_optimizer(pool, name, options):
    net = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 2))
    optimizer = getattr(torch.optim, name)(net.parameters(), lr=0.01, **options)
    alone = copy.deepcopy((net, optimizer))
    mpnb.share([net, optimizer])
    for turn in range(4):
        pool.broadcast(lambda turn: mpnb.worker().index == turn and step(net, optimizer), turn % 2)
        step(*alone)
    torch.testing.assert_close(net.state_dict(), alone[0].state_dict())


def test_gradients_are_shared_on_request(pool):
    net = mpnb.share(nn.Linear(1, 1), grad=True)
    pool.apply(lambda: net(torch.ones(1)).backward())
    pool.apply(lambda sent: sent(torch.ones(1)).backward(), (net,))
    assert net.bias.grad == 2


def parameters():
    return [torch.ones(1, requires_grad=True)]


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: 3, TypeError, "not int"),
        (lambda: np.array([None]), TypeError, "Python objects"),
        (lambda: np.ma.ones(2), TypeError, "MaskedArray"),
        (lambda: nn.LazyLinear(2), ValueError, "forward pass"),
        (lambda: torch.optim.LBFGS(parameters()), ValueError, "LBFGS"),
        (
            lambda: torch.optim.SGD(parameters(), momentum=0.9, dampening=0.5),
            ValueError,
            "one step",
        ),
    ],
)
def test_what_cannot_be_shared_is_refused(make, error, words):
    with pytest.raises(error, match=words):
        mpnb.share(make())


def test_blocks_have_names_and_views_count_once(cell):
    cell("""
        table = mpnb.share(torch.zeros(10, 4))
        row, net = table[0], nn.Linear(3, 1, bias=False).share_memory()
        data = {"x": mpnb.share(np.zeros(5))}
        memory = mpnb.shared_memory()
        assert {(b.name, b.shape, b.dtype, b.nbytes) for b in memory.blocks} == {
            ("table", (10, 4), "float32", 160),
            ("net.weight", (1, 3), "float32", 12),
            ("data['x']", (5,), "float64", 40),
        }, memory
        del table, row, net, data
        assert not mpnb.shared_memory().blocks
    """)


@pytest.mark.skipif(not psutil.LINUX, reason="holders are read from /proc")
def test_a_block_lists_its_holders():
    def keep(tensor):
        global kept
        kept = tensor
        return os.getpid()

    def holders():
        return next(b.holders for b in mpnb.shared_memory().blocks if b.shape == (777_777,))

    tensor = mpnb.share(torch.zeros(777_777))
    with mpnb.Pool(1) as pool:
        pid = pool.apply(keep, (tensor,))
        assert set(holders()) == {os.getpid(), pid}
    assert set(holders()) == {os.getpid()}


def test_memory_that_is_kept_for_reuse_is_shown_and_given_back(pool):
    def spare():
        return mpnb.shared_memory(thorough=False).spare_bytes

    pool.map(len, [torch.zeros(1 << 22) for _ in range(2)])
    wait_until(lambda: spare() >= 1 << 24)
    wait_until(lambda: spare() == 0)
