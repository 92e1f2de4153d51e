"""Whose memory an array or a tensor arrives in, and what that costs."""

import errno
import mmap
import os
import pickle
import tempfile
from multiprocessing import heap, shared_memory, sharedctypes

import numpy as np
import pytest
import torch

import mpnb
from mpnb._os import segments, system
from mpnb._pickling import cuda_ipc, storages
from mpnb._pickling.encoder import Encoder, Travel, unpack

MIB = 1 << 20
linux_only = pytest.mark.skipif(not system.LINUX, reason="reads /proc")


def sent(obj, travel=Travel.STARTED):
    encoder = Encoder(travel)
    return unpack(encoder.pack(obj))


@pytest.fixture
def memories(tmp_path, monkeypatch):
    """Makers of eight floats that other processes can have."""
    block = shared_memory.SharedMemory(create=True, size=32)
    monkeypatch.setattr(heap.BufferWrapper, "_heap", heap.Heap())

    def memmap():
        return np.memmap(tmp_path / "data", "f4", "w+", offset=5000, shape=8)

    def unnamed():
        with tempfile.TemporaryFile() as file:
            return np.memmap(file, "f4", "w+", shape=8)

    yield {
        "share": lambda: mpnb.share(np.zeros(8, "f4")),
        "mpnb's tensor": lambda: mpnb.share(torch.zeros(8)).numpy(),
        "torch's tensor": lambda: torch.zeros(8).share_memory_().numpy(),
        "DLPack": lambda: np.from_dlpack(torch.zeros(8).share_memory_()),
        "mpnb's RawArray": lambda: np.frombuffer(mpnb.RawArray("f", 8), "f4"),
        "standard RawArray": lambda: np.ctypeslib.as_array(sharedctypes.RawArray("f", 8)),
        "SharedMemory": lambda: np.ndarray(8, "f4", block.buf),
        "memmap": memmap,
        "asarray of a memmap": lambda: np.asarray(memmap()),
        "memmap with no name": unnamed,
    }
    block.unlink()


@linux_only
@pytest.mark.parametrize("view", [lambda a: a[7:2:-2], lambda a: torch.from_numpy(a)[3::2]])
def test_writes_reach_memory_that_is_shared_by_any_means(pool, memories, view):
    for name, make in memories.items():
        array = make()
        part = view(array)
        assert pool.apply(lambda part=part: (part.__iadd__(1), type(part))[1]) is type(part), name
        sent(part, Travel.SENT).__iadd__(1)
        assert array.tolist() == [0, 0, 0, 2, 0, 2, 0, 2], name
        assert len({Encoder(Travel.STARTED).pack(part)[0] for _ in range(2)}) == 1, name


def test_shared_memory_that_cannot_be_reached_is_refused():
    array = np.frombuffer(mmap.mmap(-1, 8), np.uint8)
    with pytest.raises(pickle.PicklingError, match=r"mpnb\.share"):
        sent(array)
    with pytest.raises(pickle.PicklingError, match="would not reach"):
        sent(np.ma.masked_array(mpnb.share(np.zeros(2))))


@linux_only
def test_a_memmap_keeps_its_file_when_that_is_replaced(tmp_path):
    def replace(value):
        np.save(tmp_path / "new.npy", np.full(4, value))
        os.replace(tmp_path / "new.npy", tmp_path / "data.npy")

    replace(1)
    array = np.load(tmp_path / "data.npy", mmap_mode="r")
    under_way = Encoder(Travel.STARTED).pack(array)
    replace(2)
    copy = sent(array[1:])
    assert copy.tolist() == [1] * 3 and not copy.flags.writeable and copy.offset == array.offset
    with pytest.raises(OSError, match="replaced"):
        unpack(under_way)


@pytest.mark.parametrize(
    "view",
    [
        lambda a: np.lib.stride_tricks.sliding_window_view(a, 200),
        lambda a: np.broadcast_to(a[::-1], (50, len(a))),
        lambda a: a.reshape(100, 50, -1).transpose(2, 0, 1)[::-2, 3:],
        lambda a: a.reshape(400, -1)[::-1],
    ],
)
def test_a_view_of_an_array_costs_no_more_than_its_base_or_its_elements(view):
    base = np.arange(200_000)
    encoder, array = Encoder(Travel.ARGUMENT), view(base)
    copy = unpack(encoder.pack(array))
    assert encoder.snapshots[0].block.nbytes == min(base.nbytes, array.nbytes)
    assert np.array_equal(copy, array) and copy.flags.writeable == array.flags.writeable


def test_a_large_result_can_grow():
    result = sent(torch.ones(MIB), Travel.RETURNED)
    assert result.resize_(8 * MIB)[:MIB].eq(1).all()


@pytest.mark.parametrize("size", [4, MIB])
@pytest.mark.parametrize(
    "export",
    [torch.Tensor.numpy, np.from_dlpack, lambda t: t[1:].numpy(), lambda t: np.from_dlpack(t[1:])],
)
@pytest.mark.parametrize("part", [lambda t: t, lambda t: t[2:]])
def test_an_earlier_array_never_reads_freed_memory(size, export, part):
    tensor = torch.full((size,), 7.0)
    array = export(tensor)
    sent(part(tensor), Travel.SENT)
    del tensor
    _litter = [torch.zeros(size) for _ in range(8)]
    assert (array == 7).all()


def check_what_small_shared_tensors_pin():
    def held():
        segments.give_back()
        return mpnb.shared_memory(thorough=False).transfer_bytes

    before, kept = held(), []
    for _ in range(20):
        kept.append(mpnb.share(torch.zeros(1)))
        for _ in range(10):
            sent(torch.zeros(100_000), Travel.SENT)
            sent(torch.zeros(10_000), Travel.ARGUMENT)
    assert held() - before < MIB
    kept = [mpnb.share(torch.zeros(100_000)) for _ in range(20)][::10]
    assert held() - before > 3 * MIB


def test_small_shared_tensors_pin_little_and_all_of_it_is_counted():
    # In a new process, since here an earlier test's tensor may pin the slab that is being filled.
    with mpnb.Pool(1) as pool:
        pool.apply(check_what_small_shared_tensors_pin)


def test_what_can_change_is_never_in_a_file_that_may_go_to_other_hosts():
    encoder = Encoder(Travel.STARTED)
    encoder.pack([mpnb.Lock(), mpnb.Semaphore(), mpnb.Value("i"), mpnb.share(torch.zeros(1))])
    sealed = segments.store_bytes(bytes(64))
    assert sealed.handle.sealed and not any(each.sealed for each in encoder.handles.values())


def test_a_torch_that_cannot_swap_memory_needs_dev_shm_only_for_views(monkeypatch):
    def full(storage):
        raise RuntimeError(f"unable to allocate shared memory(shm): {os.strerror(errno.ENOSPC)}")

    monkeypatch.setattr(storages, "_CAN_SWAP", False)
    monkeypatch.setattr(torch.UntypedStorage, "share_memory_", full)
    net, tensor = mpnb.share(torch.nn.Linear(2, 2)), torch.zeros(2, 3).T.clone()
    sent(net).bias.data.fill_(3)
    sent(tensor, Travel.SENT)[2, 0] = 4
    assert net.bias.tolist() == [3, 3] and tensor[2, 0] == 4 and tensor.is_shared()
    with pytest.raises(MemoryError, match="--shm-size"):
        mpnb.share(torch.zeros(4)[1:])


@pytest.mark.parametrize(
    ("release", "settings", "backend", "words"),
    [
        ("5.15.1-microsoft-standard-WSL2", "", "native", "WSL"),
        ("6.8.0", "max_split_size_mb:64, expandable_segments:True", "native", "expandable"),
        ("6.8.0", "", "cudaMallocAsync", "cudaMallocAsync"),
    ],
)
def test_where_cuda_memory_is_not_lent(monkeypatch, release, settings, backend, words):
    monkeypatch.setattr(os, "uname", lambda: os.uname_result(("Linux", "", release, "", "")))
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", settings)
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: backend)
    assert words in cuda_ipc.obstacle.__wrapped__(torch.device("cuda"))
