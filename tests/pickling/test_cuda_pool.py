"""A pool on a GPU."""

import gc

import pytest
import torch

import mpnb
from tests.support import run_script, wait_until

pytestmark = pytest.mark.cuda

MIB = 1 << 20
held = None


@pytest.fixture(scope="module", autouse=True)
def warm_server(warm_server):
    """The driver keeps descriptors and mappings from its first use, and from its first export."""
    with mpnb.Pool(1) as pool:
        pool.apply(torch.neg, (mpnb.share(torch.ones(1, device="cuda")),))


@pytest.fixture(scope="module")
def pool(no_leaks):
    with mpnb.Pool(2, devices="cuda") as pool:
        yield pool


def allocated():
    gc.collect()
    return torch.cuda.memory_allocated()


def hold(tensor):
    global held
    held = tensor


def sum_of_held():
    return held.sum().item()


def draw(_=None):
    return torch.rand(4, device="cuda").tolist()


def test_a_new_worker_has_not_touched_cuda_and_can_use_it_after_the_notebook():
    assert torch.cuda.is_initialized()
    with mpnb.Pool(1) as pool:
        assert not pool.apply(torch.cuda.is_initialized)
        assert pool.apply(lambda: torch.ones(8, device="cuda").sum().item()) == 8


def test_a_pool_leaves_cuda_alone_in_a_notebook_that_has_not_used_it(tmp_path):
    source = """
        import torch, mpnb
        def step(_):
            net = torch.nn.Linear(2, 2).cuda()
            net(torch.ones(2, device="cuda")).sum().backward()
            torch.optim.Adam(net.parameters()).step()
            return net.bias.grad.cpu()
        with mpnb.Pool(1, devices="cuda") as pool:
            print(pool.apply(step, (0,)).tolist(), torch.cuda.is_initialized())
    """
    done = run_script(tmp_path, source)
    assert (done.stdout, done.stderr) == ("[1.0, 1.0] False\n", "")


def test_devices_are_dealt_out():
    with mpnb.Pool(devices=["cuda:0", "cpu"]) as pool:
        devices = pool.broadcast(lambda: torch.ones(1, device=mpnb.worker().device).device)
    assert devices == [torch.device("cuda:0"), torch.device("cpu")]


def test_a_device_that_does_not_exist_is_refused():
    with pytest.raises(ValueError, match="cuda:99"):
        mpnb.Pool(devices=["cuda:99"])


def test_the_notebook_sees_writes_to_what_it_sent(pool):
    rows = torch.zeros(8, 1000, device="cuda")
    pool.starmap(lambda row, value: row.fill_(value).numel(), zip(rows, range(8), strict=True))
    assert rows.tolist() == [[value] * 1000 for value in range(8)]


def test_a_worker_sees_kernels_that_were_still_queued(pool):
    matrix, flag = torch.ones(8192, 8192, device="cuda"), torch.zeros(1, device="cuda")
    for step in range(1, 4):
        for _ in range(5):
            matrix @ matrix
        flag += 1
        assert pool.apply(lambda flag: flag.item(), (flag,)) == step


def test_a_global_is_a_copy_as_of_the_call(pool):
    counts = torch.zeros(4, device="cuda")
    job = pool.apply_async(lambda: counts.add_(1).tolist())
    counts += 5
    assert job.get() == [1] * 4 and counts.tolist() == [5] * 4
    assert pool.apply(lambda: counts.tolist()) == [5] * 4


def test_two_items_that_write_one_element_conflict(pool):
    total = torch.zeros(1, device="cuda")
    with pytest.raises(mpnb.WriteConflict):
        pool.map(lambda each: each.add_(1).item(), [total] * 2, chunksize=1)
    assert total.item() == 0


def test_without_ipc_copies_work_and_sharing_is_an_error(tmp_path):
    source = """
        import torch, mpnb
        rows, queue = torch.zeros(2, 3, device="cuda"), mpnb.Queue()
        mpnb.map(lambda row: row.add_(1).numel(), rows)
        queue.put(rows)
        print(queue.get().sum().item())
        mpnb.share(rows)
    """
    settings = "expandable_segments:True"
    done = run_script(tmp_path, source, check=False, PYTORCH_CUDA_ALLOC_CONF=settings)
    assert done.stdout == "6.0\n" and "can't be shared between processes" in done.stderr


def test_a_shared_global_is_the_same_memory(pool):
    counts = mpnb.share(torch.zeros(4, device="cuda"))
    pool.map(lambda index: counts[index].add_(index).item(), range(4))
    assert counts.tolist() == [0, 1, 2, 3]
    assert pool.apply(lambda: counts[1:]).data_ptr() == counts[1:].data_ptr()


def test_a_model_is_trained_in_place(pool):
    def step(net):
        net(torch.ones(2, device="cuda")).sum().backward()
        torch.optim.SGD(net.parameters(), lr=1).step()

    net = torch.nn.Linear(2, 2).cuda()
    expected = net.bias.detach() - 1
    pool.apply(step, (net,))
    assert torch.equal(net.bias, expected)


def test_a_dropped_tensor_lasts_until_its_last_holder_lets_go(pool):
    before = allocated()
    pool.broadcast(hold, mpnb.share(torch.ones(16 * MIB, device="cuda")))
    mpnb._os.segments.give_back()
    assert allocated() > before + 63 * MIB
    torch.full((16 * MIB,), 7.0, device="cuda")  # It would take the same memory, were that free.
    assert pool.broadcast(sum_of_held) == [16 * MIB] * 2
    pool.broadcast(hold, None)
    wait_until(lambda: allocated() <= before)


def test_memory_is_freed_when_its_holder_is_killed():
    before = allocated()
    with mpnb.Pool(1) as pool:
        pool.apply(hold, (mpnb.share(torch.ones(16 * MIB, device="cuda")),))
        pool.terminate()
    wait_until(lambda: allocated() <= before)


def test_a_result_outlives_its_worker():
    def make():
        whole = torch.arange(MIB, device="cuda")
        return whole[5:9], whole

    with mpnb.Pool(1) as pool:
        part, whole = pool.apply(make)
    whole += 1
    assert whole.is_cuda
    assert part.tolist() == [6, 7, 8, 9]


KINDS = {
    "conjugate": lambda: torch.tensor([1 + 2j], device="cuda").conj(),
    "bfloat16": lambda: torch.arange(6, device="cuda").bfloat16().view(2, 3).T,
    "empty": lambda: torch.empty(0, 3, device="cuda"),
    "sparse": lambda: torch.eye(3, device="cuda").to_sparse(),
    "parameter": lambda: torch.nn.Parameter(torch.ones(2, device="cuda")),
    "column": lambda: torch.arange(4 * MIB, device="cuda").view(2048, -1)[:, 3],
    "pinned": lambda: torch.arange(5).pin_memory(),
}


@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_tensors_survive_both_ways(pool, make):
    expected = make()
    for got in pool.apply(make), pool.apply(lambda tensor: tensor, (make(),)):
        assert (type(got), got.requires_grad) == (type(expected), expected.requires_grad)
        torch.testing.assert_close(got, expected, rtol=0, atol=0)


def test_many_small_tensors_need_few_descriptors(tmp_path):
    source = """
        import resource, torch, mpnb
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        tensors = [torch.full((2,), float(index), device="cuda") for index in range(3000)]
        mpnb.share(tensors)
        with mpnb.Pool(1) as pool:
            print(pool.apply(lambda all: int(torch.stack(all).sum()), (tensors,)))
            back = pool.map(lambda tensor: tensor.add_(1), tensors)
        print(int(torch.stack(back).sum()), int(torch.stack(tensors).sum()))
    """
    done = run_script(tmp_path, source)
    assert (done.stdout.split(), done.stderr) == (["8997000", "9003000", "9003000"], "")


def test_a_seed_fixes_the_cuda_stream_for_any_number_of_workers():
    runs = []
    for size in 1, 2:
        with mpnb.Pool(size, seed=3) as pool:
            runs.append(pool.map(draw, range(6), chunksize=1))
    assert runs[0] == runs[1]
    assert len(set(map(tuple, runs[0]))) == 6


def test_unseeded_workers_draw_different_numbers():
    with mpnb.Pool(2) as pool:
        first, second = pool.broadcast(draw)
    assert first != second


def test_the_default_device_follows_the_notebook(pool):
    with torch.device("cuda"):
        assert pool.apply(lambda: torch.ones(1)).is_cuda
        assert not pool.apply(lambda: torch.ones(1, device="cpu")).is_cuda
    assert not pool.apply(lambda: torch.ones(1)).is_cuda
