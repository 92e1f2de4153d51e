"""When a tensor is shared and when it is copied, and that it arrives exactly."""

import contextlib
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch import nn

import mpnb
from mpnb._os import segments
from tests.support import run_script, user_environment, wait_until

MIB = 1 << 20
SIZES = pytest.mark.parametrize("size", [4, 50_000, MIB], ids=["small", "medium", "large"])
linux_only = pytest.mark.skipif(not psutil.LINUX, reason="reads /proc")


@pytest.fixture(scope="module")
def pool(no_leaks):
    with mpnb.Pool(2) as pool:
        yield pool


def same(value):
    return value


def bump(tensor):
    tensor += 1
    return float(tensor.reshape(-1)[-1])


@SIZES
def test_an_argument_is_a_copy_whose_changes_come_back(pool, size):
    array = np.zeros(size, "f4")
    tensor = torch.from_numpy(array)
    assert pool.apply(bump, (tensor,)) == 1
    assert not tensor.is_shared() and (array == 1).all()
    assert pool.apply(same, (tensor,)).data_ptr() != tensor.data_ptr() == array.ctypes.data


@SIZES
@pytest.mark.parametrize("share", [torch.Tensor.share_memory_, mpnb.share])
def test_a_shared_argument_is_the_same_memory(pool, size, share):
    tensor = share(torch.zeros(size))
    view = tensor[1:]
    assert pool.apply(bump, (tensor,)) == 1
    assert tensor.is_shared()
    assert view.eq(1).all()
    assert pool.apply(same, (tensor,)).data_ptr() == tensor.data_ptr()


@SIZES
def test_a_tensor_that_a_worker_starts_with_is_its_own(size):
    def start(given):
        global kept
        kept = given

    tensor = torch.zeros(size)
    with mpnb.Pool(2, start, (tensor,)) as pool:
        assert pool.broadcast(lambda: bump(kept)) == [1, 1]
        assert pool.broadcast(lambda: bump(tensor)) == [1, 1]
    assert not tensor.any()
    assert not tensor.is_shared()


@SIZES
@pytest.mark.parametrize("share", [torch.Tensor.share_memory_, mpnb.share])
def test_a_shared_tensor_that_a_worker_starts_with_is_the_same_memory(pool, size, share):
    tensor = share(torch.zeros(size))
    assert [pool.apply(lambda: bump(tensor)) for _ in range(2)] == [1, 2]
    assert tensor.eq(2).all()


@SIZES
def test_a_returned_tensor_is_the_callers_own(size):
    kept = torch.zeros(size)
    with mpnb.Pool(1) as pool:
        first, second = pool.map(lambda _: kept, range(2))
        assert bump(first) == 1
        assert pool.apply(lambda: bump(kept)) == 1
    assert (bump(first), bump(second)) == (2, 1)
    assert not first.is_shared()


@SIZES
def test_a_tensor_that_a_worker_shares_comes_back_as_the_same_memory(size):
    def start():
        global kept
        kept = torch.zeros(size).share_memory_(), mpnb.share(torch.zeros(size))

    with mpnb.Pool(1, start) as pool:
        tensors = pool.apply(lambda: kept)
        pool.apply(lambda: list(map(bump, kept)))
    assert list(map(bump, tensors)) == [2, 2]


@SIZES
def test_an_array_is_a_writable_value(pool, size):
    array = np.zeros(size)
    array.flags.writeable = size == 4
    assert pool.map(bump, [array] * 4) == [1] * 4
    assert pool.broadcast(lambda: bump(array)) == [1] * 2
    assert bump(pool.apply(same, (array,))) == 1
    assert not array.any()


class Tagged(torch.Tensor):
    pass


def tagged():
    tensor = torch.arange(3.0).as_subclass(Tagged)
    tensor.tag = "a"
    return tensor


def inferred():
    with torch.inference_mode():
        return torch.ones(2) * 2


KINDS = {
    "bfloat16": lambda: torch.arange(6).bfloat16(),
    "float8": lambda: torch.arange(6.0).to(torch.float8_e4m3fn),
    "bool": lambda: torch.tensor([True, False]),
    "scalar": lambda: torch.tensor(3),
    "empty": lambda: torch.empty(0, 3),
    "empty slice": lambda: torch.ones(99, 3)[50:50],
    "conjugate": lambda: torch.tensor([1 + 2j]).conj(),
    "negative": lambda: torch.tensor([1 + 2j]).conj().imag,
    "expanded": lambda: torch.arange(3).expand(10**4, 3),
    "channels last": lambda: (
        torch.arange(24).view(1, 2, 3, 4).to(memory_format=torch.channels_last)
    ),
    "large and transposed": lambda: torch.arange(MIB).view(1024, -1).T[5:],
    "leaf": lambda: torch.ones(2, requires_grad=True),
    "parameter": lambda: nn.Parameter(torch.ones(2)),
    "frozen parameter": lambda: nn.Parameter(torch.ones(2), requires_grad=False),
    "buffer": lambda: nn.Buffer(torch.ones(2), persistent=False),
    "subclass": tagged,
    "inference": inferred,
    "from numpy": lambda: torch.from_numpy(np.arange(6.0)[::2]),
    "meta": lambda: torch.empty(2, 3, device="meta").T,
    "coo": lambda: torch.eye(3).to_sparse(),
    "uncoalesced": lambda: torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], check_invariants=True),
    "csr": lambda: torch.eye(3).to_sparse_csr(),
    "bsc": lambda: torch.eye(4).to_sparse_bsc((2, 2)),
    "sparse parameter": lambda: nn.Parameter(torch.eye(2).to_sparse()),
    "quantized": lambda: torch.quantize_per_tensor(torch.arange(4.0), 0.5, 1, torch.qint8),
    "quantized by channel": lambda: torch.quantize_per_channel(
        torch.eye(2), torch.tensor([0.5, 0.25]), torch.tensor([0, 1]), 0, torch.qint8
    ),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(1), torch.zeros(2)]),
    "jagged": lambda: torch.nested.nested_tensor(
        [torch.ones(1), torch.zeros(2)], layout=torch.jagged
    ),
}


def describe(tensor):
    facts = [type(tensor), tensor.dtype, tensor.layout, tensor.device, tensor.requires_grad]
    if tensor.is_nested:
        return facts, [part.tolist() for part in tensor.unbind()]
    if tensor.layout is torch.strided:
        facts += [tensor.stride(), tensor.is_conj(), tensor.is_neg()]
    facts += [tensor.shape, vars(tensor), tensor.is_sparse and tensor.is_coalesced()]
    dense = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    return facts, tensor.is_meta or dense.to(torch.complex64).resolve_conj().numpy().tobytes()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_each_kind_of_tensor_survives_each_way(pool, make):
    tensor = make()
    expected = describe(make())
    assert describe(pool.apply(make)) == expected
    assert pool.apply(lambda: describe(tensor)) == expected
    assert pool.apply(describe, (tensor,)) == expected
    assert describe(pool.apply(same, (tensor,))) == expected


ARRAYS = {
    "fortran": lambda: np.asfortranarray(np.arange(6).reshape(2, 3)),
    "reversed": lambda: np.arange(MIB)[::-2],
    "scalar": lambda: np.array(2.5),
    "empty": lambda: np.empty((0, 2), "S3"),
    "big-endian": lambda: np.arange(3, dtype=">i2"),
    "dates": lambda: np.arange(3).astype("M8[s]"),
    "structured": lambda: np.array([(1, "a")], [("n", "i1"), ("s", "U2")]),
    "strings": lambda: np.array(["a" * 99], np.dtypes.StringDType()),
    "objects": lambda: np.array([{}, None]),
    "masked": lambda: np.ma.masked_less([1, 2], 2),
}


@pytest.mark.parametrize("make", ARRAYS.values(), ids=ARRAYS)
def test_each_kind_of_array_survives(pool, make):
    got, sent = pool.apply(same, (make(),)), make()
    assert (type(got), got.dtype, got.shape) == (type(sent), sent.dtype, sent.shape)
    assert (got.tolist(), np.isfortran(got)) == (sent.tolist(), np.isfortran(sent))


@SIZES
def test_views_still_alias_each_other(pool, size):
    def make():
        whole = torch.zeros(size)
        return whole, whole[-2:], whole.view(torch.uint8)

    def alias(whole, end, raw):
        return bump(end) == whole[-1] and bool(raw.any())

    views = make()
    whole, end, raw = make()
    assert alias(*pool.apply(make))
    assert pool.apply(lambda: alias(whole, end, raw))
    assert pool.apply(alias, views)


def test_a_graph_stays_behind_and_gradients_are_copied(pool):
    leaf = torch.ones(2, requires_grad=True)
    leaf.sum().backward()
    result = pool.apply(lambda: leaf * 2)
    assert (result.tolist(), result.requires_grad) == ([2, 2], False)
    assert pool.apply(lambda sent: (bump(sent.grad), bump(leaf.grad)), (leaf,)) == (2, 2)
    assert leaf.grad.tolist() == [1, 1]


@pytest.mark.parametrize("script", [same, getattr(torch.jit, "script", None)])
def test_a_sent_model_is_trained_in_place(pool, script):
    if script is None:
        pytest.skip("this torch has no TorchScript")

    def step(net):
        net(torch.ones(2)).sum().backward()
        torch.optim.SGD(net.parameters(), lr=1).step()

    net = script(nn.Sequential(nn.Linear(2, 1)))
    expected = [parameter - 1 for parameter in net.parameters()]
    pool.apply(step, (net,))
    assert all(map(torch.equal, net.parameters(), expected))


def test_a_mapped_file_stays_mapped(pool, tmp_path):
    array = np.lib.format.open_memmap(tmp_path / "a.npy", "w+", np.float32, (4, 3))
    tensor = torch.from_file(str(tmp_path / "t"), shared=True, size=3)
    pool.map(bump, [*array[1:, ::2], tensor])
    assert np.load(tmp_path / "a.npy").sum(0).tolist() == [3, 0, 3]
    assert np.fromfile(tmp_path / "t", np.float32).tolist() == [1, 1, 1]


def test_a_privately_mapped_file_is_never_written(pool, tmp_path):
    np.zeros(3, np.float32).tofile(tmp_path / "t")
    torch.save(torch.zeros(3), tmp_path / "t.pt")
    tensors = [
        torch.from_file(str(tmp_path / "t"), size=3),
        torch.load(tmp_path / "t.pt", mmap=True),
    ]
    array = np.memmap(tmp_path / "t", np.float32, "c")
    assert list(map(bump, [*tensors, array])) == [1, 1, 1]
    assert pool.map(bump, [*tensors, array]) == [2, 2, 2]
    assert not np.fromfile(tmp_path / "t", np.float32).any()
    assert not torch.load(tmp_path / "t.pt").any()


@pytest.fixture
def stored(monkeypatch):
    """The sizes of what this process copies into shared memory."""
    sizes, store = [], segments.store_sealed
    monkeypatch.setattr(segments, "store_sealed", lambda *a: sizes.append(a[1]) or store(*a))
    return sizes


def test_the_rows_of_a_tensor_copy_it_once(pool, stored):
    table = torch.zeros(100, 8192)
    assert pool.map(bump, table) == [1] * 100
    assert sum(stored) == table.nbytes
    assert table.eq(1).all()


@pytest.mark.parametrize("ones", [np.ones, torch.ones])
def test_a_large_argument_travels_once_for_a_job(pool, stored, ones):
    array = ones(MIB)
    assert pool.starmap(lambda a, i: a[i], [(array, i) for i in range(50)], 1) == [1] * 50
    assert stored == [array.nbytes]


def test_a_small_view_does_not_bring_its_whole_tensor_home(pool):
    row, column = pool.apply(lambda: (torch.ones(2000, 2000)[5], torch.ones(2000, 2000)[:, 5]))
    assert row.sum() == column.sum() == 2000
    assert max(row.untyped_storage().nbytes(), column.untyped_storage().nbytes()) < 9000


def test_an_array_of_a_large_result_survives_sharing_that_result(pool):
    tensor = pool.apply(torch.full, ((MIB,), 7))
    array = tensor.numpy()
    mpnb.share(tensor)
    pool.map(lambda n: torch.full((MIB,), n), range(4))
    assert (array == 7).all()


def test_reuse_never_changes_a_result_that_is_still_held(pool):
    held = {}
    for start in range(0, 60, 6):
        values = range(start, start + 6)
        results = pool.map(lambda n: torch.full((MIB // (1 + n % 2),), n), values)
        held[start], held[start + 1] = results[0][5:], results[1].numpy()
    assert all((result == n).all() for n, result in held.items())


@pytest.mark.parametrize("size", [20_000, MIB])
def test_reuse_never_changes_an_argument_that_a_worker_keeps(size):
    def keep(value):
        global kept
        kept = value

    with mpnb.Pool(1) as pool:
        pool.apply(keep, ((torch.full((size,), 7), np.full(size, 7)),))
        for _ in range(30):
            pool.apply(len, ((torch.zeros(size, dtype=int), np.zeros(size, int)),))
        assert pool.apply(lambda: [bool((each == 7).all()) for each in kept]) == [True, True]


def test_reuse_never_changes_what_a_forked_child_holds(tmp_path):
    source = """
        import os, torch, mpnb
        torch.set_num_threads(1)
        def full(n): return torch.full((1 << 20,), n)
        with mpnb.Pool(1) as pool:
            held = [pool.apply(full, (7,)), pool.apply(lambda t: t, (full(7),))]
            wait, wake = os.pipe()
            if not (pid := os.fork()):
                os.read(wait, 1)
                os._exit(sum(not tensor.eq(7).all() for tensor in held))
            del held
            for n in range(12):
                pool.apply(torch.neg, (full(n),))
            os.write(wake, b".")
            print(os.waitpid(pid, 0)[1])
    """
    assert run_script(tmp_path, source).stdout == "0\n"


def test_torchs_own_multiprocessing_accepts_what_mpnb_has_shared(pool):
    rows = [mpnb.share(torch.full((size,), 3.0)) for size in (2, 2, MIB)]
    loader = torch.utils.data.DataLoader(
        rows, batch_size=None, num_workers=1, multiprocessing_context="fork"
    )
    assert [float(row.mean()) for row in loader] == [3, 3, 3]
    assert pool.map(bump, rows) == [4, 4, 4] == [row[0] for row in rows]


def test_the_file_system_strategy(tmp_path):
    source = """
        import torch, mpnb
        torch.multiprocessing.set_sharing_strategy("file_system")
        shared, plain = torch.zeros(2).share_memory_(), torch.zeros(2)
        with mpnb.Pool(1) as pool:
            back = pool.map(lambda t: t.add_(1), [shared, plain])
            made = pool.apply(lambda: torch.ones(2).share_memory_())
        same = back[0].data_ptr() == shared.data_ptr()
        print(shared.tolist(), plain.tolist(), same, made.tolist())
    """
    assert run_script(tmp_path, source).stdout == "[1.0, 1.0] [1.0, 1.0] True [1.0, 1.0]\n"


def test_fifty_thousand_small_tensors_under_a_limit_of_1024_descriptors(tmp_path):
    source = """
        import resource, torch, mpnb
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        sent = [torch.tensor([n]) for n in range(50_000)]
        with mpnb.Pool(2) as pool:
            back = pool.map(lambda tensor: -tensor.add_(1), sent)
            medium = pool.map(lambda n: torch.full((1 << 16,), n), range(1100))
        print(torch.equal(torch.cat(sent), torch.arange(50_000) + 1))
        print(torch.equal(torch.cat(back), -torch.cat(sent)))
        print([int(tensor[-1]) for tensor in medium] == list(range(1100)))
    """
    assert run_script(tmp_path, source).stdout.split() == ["True"] * 3


TRAFFIC = """
    import numpy as np, torch, mpnb
    n = 25_000_000
    shared, array, captured = mpnb.share(torch.zeros(n)), mpnb.share(np.zeros(9)), torch.ones(n)
    sent = [torch.zeros(n), torch.zeros(3)]
    def task(tensor):
        shared[len(tensor) - 1] = array[len(tensor) % 9] = 1
        return tensor.add_(1) + captured[:len(tensor)]
    with mpnb.Pool(2) as pool:
        back = pool.map(task, sent)
    print([int(each[-1]) for each in (*sent, *back)], int(shared.sum()), array.sum())
"""
TRAFFIC_OUTPUT = "[1, 1, 2, 2] 2 2.0\n"


@linux_only
def test_traffic_that_is_larger_than_dev_shm(tmp_path):
    small = [
        "unshare",
        "-m",
        "sh",
        "-c",
        'mount -t tmpfs -o size=64m none /dev/shm && exec "$@"',
        "-",
    ]
    if (
        not shutil.which("unshare")
        or subprocess.run([*small, "true"], capture_output=True).returncode
    ):
        pytest.skip("this user may not mount a small /dev/shm")
    command = [*small, sys.executable, "-c", textwrap.dedent(TRAFFIC)]
    done = subprocess.run(
        command, env=user_environment(), capture_output=True, text=True, timeout=100
    )
    assert done.stdout == TRAFFIC_OUTPUT, done.stderr


def test_the_posix_path(tmp_path):
    source = TRAFFIC.replace("25_000_000", "1_000_000")
    assert run_script(tmp_path, source, MPNB_PORTABLE="1").stdout == TRAFFIC_OUTPUT


def shared_files(pool):
    """The sizes, by inode, of the memory files that this process or a worker has open or mapped."""
    sizes = {}
    for pid in os.getpid(), *(worker.pid for worker in pool.status().workers):
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            if "memfd:mpnb" in line or "/torch_" in line:
                start, stop = line.split()[0].split("-")
                sizes[int(line.split()[4])] = int(stop, 16) - int(start, 16)
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                if "memfd:mpnb" in os.readlink(link):
                    sizes[link.stat().st_ino] = link.stat().st_size
    return sizes


@linux_only
@pytest.mark.parametrize("way", ["returned", "captured", "shared"])
def test_memory_is_given_back_after_del(pool, way):
    def large():
        return [size for size in shared_files(pool).values() if size >= 40 * MIB]

    holder = [torch.ones(10 * MIB)]
    if way == "returned":
        holder[0] = pool.apply(np.ones, (5 * MIB,))
    elif way == "captured":
        namespace = vars(sys.modules["__main__"])
        namespace["large_tensor"] = holder.pop()
        pool.broadcast(eval("lambda: len(large_tensor)", namespace))
    else:
        pool.apply(len, (mpnb.share(holder[0]),))
    assert large()
    holder.clear()
    vars(sys.modules["__main__"]).pop("large_tensor", None)
    wait_until(lambda: not large())


@linux_only
def test_a_large_global_costs_one_copy_for_any_number_of_workers():
    if psutil.virtual_memory().available < 3 << 30:
        pytest.skip("needs 3 GiB of free memory")
    table = torch.ones(1 << 30, dtype=torch.uint8)
    with mpnb.Pool(4) as pool:
        workers = [psutil.Process(worker.pid) for worker in pool.status().workers]
        assert pool.broadcast(lambda: int(table.min())) == [1] * 4
        in_files = sum(shared_files(pool).values())
        own = sum(part.anonymous for worker in workers for part in worker.memory_maps())
        assert pool.broadcast(lambda: int(table.max())) == [1] * 4
        idle = 4 * sum(part.anonymous for part in workers[0].parent().memory_maps())
    assert 1 << 30 <= in_files < 1.1 * (1 << 30)
    assert own - idle < 200 * MIB
