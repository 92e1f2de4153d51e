"""What tasks write to tensor arguments, through each kind of call and each transport."""

import copy
import os

import pytest
import torch

import mpnb


@pytest.fixture(scope="module")
def pool(cluster):
    with mpnb.Pool(2, cluster=cluster) as pool:
        yield pool
        pool.terminate()


def fill(row, out, index):
    row += index
    out[index] = index + 1


def train(net, rate):
    net.weight.data += rate
    return net.weight[0, 0].item()


def zero_net(width):
    net = torch.nn.Linear(width, width, bias=False)
    torch.nn.init.zeros_(net.weight)
    return net


@pytest.mark.parametrize("size", [40, 200_000])
@pytest.mark.parametrize("chunksize", [None, 1, 7])
@pytest.mark.parametrize("how", ["map", "imap", "apply"])
def test_rows_and_slots_come_back(pool, size, chunksize, how):
    rows, out = torch.zeros(20, size), torch.zeros(size)
    items = [(row, out, index) for index, row in enumerate(rows)]
    if how == "map":
        pool.starmap(fill, items, chunksize)
    elif how == "imap":
        for index, _ in enumerate(pool.imap(lambda item: fill(*item), items, chunksize or 1)):
            assert out[index] == index + 1
    else:
        for job in [pool.apply_async(fill, item) for item in items]:
            job.get()
    assert rows.eq(torch.arange(20)[:, None]).all() and not rows.is_shared()
    assert out[:20].tolist() == list(range(1, 21)) and out.sum() == 210


@pytest.mark.parametrize("width", [1, 600])
def test_a_sweep_over_one_model_conflicts_and_a_copy_cures_it(pool, width):
    net = zero_net(width)
    grid = [(net, rate) for rate in (1, 2, 3, 4)]
    with pytest.raises(mpnb.WriteConflict, match=r"`train`.*\.weight.*deepcopy.*mpnb\.share"):
        pool.starmap(train, grid, 1)
    assert not net.weight.any()
    assert pool.starmap(lambda net, rate: train(copy.deepcopy(net), rate), grid) == [1, 2, 3, 4]
    assert pool.apply(train, (net, 5)) == 5 and net.weight.eq(5).all()


def test_an_argument_is_as_of_the_call_and_the_callers_change_conflicts(pool, flag):
    go, weight = flag(), torch.zeros(2)
    reads = pool.apply_async(lambda w: go.wait() and w.tolist(), (weight,))
    writes = pool.map_async(lambda w: go.wait() and w.add_(1).tolist(), [weight])
    weight[0] = 7
    go.set()
    assert reads.get() == [0, 0]
    with pytest.raises(mpnb.WriteConflict, match="since the call"):
        writes.get()
    assert weight.tolist() == [7, 0]


@pytest.mark.parametrize("fail", [lambda: 1 / 0, lambda: os._exit(1)], ids=["raises", "dies"])
@pytest.mark.parametrize("size", [2, 200_000])
def test_a_failed_trys_writes_are_dropped(pool, flag, fail, size):
    tried, tensor = flag(), torch.zeros(size)

    def second_time_lucky(tensor):
        tensor += 1
        if not tried.pids():
            tried.set()
            fail()

    pool.map(second_time_lucky, [tensor], retries=1)
    assert tensor.eq(1).all()


def test_only_the_items_that_succeed_write(pool):
    rows = torch.arange(4.0).view(4, 1)
    pool.map(lambda row: 1 / int(row.sub_(1)), rows, return_exceptions=True)
    assert rows.flatten().tolist() == [-1, 1, 1, 2]


@pytest.mark.parametrize("width", [2, 600])
def test_assigned_data_comes_back(pool, width):
    def step(net, plain):
        before = net.weight.data
        net.weight.data = before + 1
        net.weight.data[0, 0] = 5
        plain.data = plain + 2
        return before

    net, plain = zero_net(width), torch.zeros(3, 4)
    assert not pool.apply(step, (net, plain[:, 1])).any()
    assert net.weight.sum() == width * width + 4 and net.weight[0, 0] == 5
    assert plain.tolist() == [[0, 2, 0, 0]] * 3


def test_converting_an_argument_leaves_the_callers_alone(pool):
    net = zero_net(2)
    assert pool.starmap(lambda net, rate: train(net.double(), rate), [(net, 1), (net, 2)]) == [1, 2]
    assert not net.weight.any()
