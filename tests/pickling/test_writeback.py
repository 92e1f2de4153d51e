"""A task's writes to its tensor arguments, from packing to copying back, in one process."""

import pickle

import numpy as np
import pytest
import torch

import mpnb
from mpnb._os import system
from mpnb._os.handles import libc
from mpnb._pickling import regions, storages, writeback
from mpnb._pickling.encoder import Encoder, Travel

SIZES = [8, 1 << 14, 1 << 20]  # In the message, in a slab, and mapped.


class Job:
    """Does what a pool does with each item."""

    def __init__(self, steady=True):
        self.encoder = Encoder(Travel.ARGUMENT, steady=steady)
        self.writes = writeback.Writes()

    def load(self, item):
        data, table = self.encoder.pack(item)
        self.originals = self.encoder.take_originals()
        self.arrivals = regions.arrivals(table) if table else []
        return pickle.loads(data, buffers=self.arrivals)

    def finish(self):
        encoder = Encoder(Travel.RETURNED)
        changes = pickle.loads(pickle.dumps(writeback.changes(self.arrivals, encoder)))
        if changes:
            self.writes.add(self.originals, changes, lambda _: "the item")
        return changes

    def run(self, task, items):
        for item in items:
            task(self.load(item))
            self.finish()
        self.writes.apply()


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.complex128])
@pytest.mark.parametrize(
    "split",
    [list, lambda t: list(t.T[:2]), lambda t: [t.T], lambda t: [t[1:, 1], t[0]], lambda t: [t[:0]]],
    ids=["rows", "columns", "transposed", "parts", "empty"],
)
def test_writes_come_back_as_in_a_loop(size, dtype, split):
    tensor = (torch.arange(size) % 100).to(dtype).reshape(4, -1)
    expected, address = tensor.clone(), tensor.data_ptr()
    for part in split(expected):
        part.mul_(2)
    Job().run(lambda part: part.mul_(2), split(tensor))
    assert tensor.equal(expected) and tensor.data_ptr() == address and not tensor.is_shared()


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
def test_a_thin_slice_is_gathered_and_scattered(dtype):
    tensor = torch.zeros(64, 64, 128, dtype=dtype)
    job = Job()
    job.load(tensor[3:, :, 5].T)[2, 7] = 9
    assert job.arrivals[0].nbytes == 61 * 64 * tensor.itemsize and job.finish()
    job.writes.apply()
    assert tensor.nonzero().tolist() == [[10, 2, 5]] and tensor[10, 2, 5] == 9


@pytest.mark.parametrize("size", SIZES)
def test_slots_of_one_output(size):
    out = torch.full((size,), torch.nan)
    Job().run(lambda item: item[0].data.numpy().put(*item[1:]), [(out, i, i) for i in (0, 1, -1)])
    assert out[[0, 1, -1]].tolist() == [0, 1, -1] and out.isnan().sum() == size - 3


def test_two_items_that_change_different_bytes_of_one_element_conflict():
    model = torch.nn.Sequential(torch.nn.Linear(1, 1))
    model[0].bias.data.zero_()

    def write(item):
        item[0][0].bias.data.view(torch.uint8)[item[1]] = 1

    with pytest.raises(mpnb.WriteConflict, match=r"\[0\]\[0\]\.bias.*deepcopy.*mpnb\.share"):
        Job().run(write, [(model, 0), (model, 3)])
    assert model[0].bias.item() == 0


def test_the_callers_change_conflicts_only_in_the_same_element():
    first, second = torch.zeros(4), torch.zeros(4)
    job = Job()
    for each in job.load((first, second)):
        each[0] = 1
    first[1] = 5
    job.finish()
    second[0] = 7
    with pytest.raises(mpnb.WriteConflict, match="since the call"):
        job.writes.apply()
    assert first.tolist() == [0, 5, 0, 0] and second.tolist() == [7, 0, 0, 0]
    job.load(first)[0] = 1
    first[0] = 2
    with pytest.raises(mpnb.WriteConflict, match="since the call"):
        job.finish()


def test_two_tensors_on_one_array_conflict():
    array = np.zeros(4)
    with pytest.raises(mpnb.WriteConflict):
        Job().run(lambda t: t.add_(1), [torch.from_numpy(array), torch.from_numpy(array[2:])])
    assert not array.any()


def test_a_gradient_goes_but_does_not_come_back():
    weight = torch.nn.Parameter(torch.ones(2))
    weight.grad = torch.ones(2).share_memory_()
    loss = weight.square().sum()

    def step(copy):
        copy.data -= copy.grad.mul_(3)

    Job().run(step, [weight])
    assert weight.tolist() == [-2, -2] and weight.grad.tolist() == [1, 1]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("size", SIZES[1:])
def test_an_array_is_a_value_whose_change_is_seen(size):
    job = Job()
    copy = job.load(np.zeros(size))
    assert job.originals is None and not job.arrivals[0].differences()
    copy[-1] = 1
    assert job.arrivals[0].differences() and job.finish() is None


def test_a_write_that_is_undone_is_no_change():
    job = Job()
    copy = job.load(torch.zeros(1 << 20))
    address = copy.data_ptr()
    copy[5000] = 1
    assert regions.is_as_sent(address + 4, 19996) and not regions.is_as_sent(address + 4, 1 << 20)
    copy[5000] = 0
    assert job.finish() is None and regions.is_as_sent(address, copy.nbytes)
    assert not regions.is_as_sent(torch.zeros(4).data_ptr(), 16)


@pytest.mark.parametrize("swaps", [False, storages._CAN_SWAP])
def test_a_write_comes_back_although_both_sides_have_moved_their_tensors(swaps, monkeypatch):
    monkeypatch.setattr(storages, "_CAN_SWAP", swaps)
    tensor = torch.zeros(1 << 20)
    Job().run(lambda copy: mpnb.share([copy, tensor])[0][7:8].add_(1), [tensor])
    assert tensor.nonzero().tolist() == [[7]]


@pytest.mark.skipif(not system.LINUX, reason="needs /proc")
def test_a_large_tensor_that_all_items_hold_is_not_compared_for_each(monkeypatch):
    compared, memcmp = [], libc.memcmp
    monkeypatch.setattr(libc, "memcmp", lambda a, b, n: compared.append(n) or memcmp(a, b, n))
    out, array, job = torch.zeros(1 << 22), np.zeros(1 << 22), Job()
    for index in range(5):
        copy = job.load([out, array[::2]])[0]
        copy[index] = copy.sum() + 1
        job.finish()
    assert len(set(job.encoder.snapshots)) == 2 and sum(compared) < out.nbytes // 10


@pytest.mark.skipif(not system.LINUX, reason="needs /proc")
@pytest.mark.filterwarnings("ignore:.*not writable")
def test_a_write_to_read_only_memory_is_an_error(tmp_path):
    np.save(tmp_path / "data.npy", np.zeros(4))
    tensor = torch.from_numpy(np.load(tmp_path / "data.npy", mmap_mode="r"))
    with pytest.raises(mpnb.WriteConflict, match="read-only"):
        Job().run(lambda copy: copy.add_(1), [tensor])
