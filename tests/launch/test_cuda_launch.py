"""`Process`, queues and `spawn` on a GPU, always after this process has used CUDA."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import mpnb
from tests.children import finish, start

pytestmark = pytest.mark.cuda


@pytest.fixture(scope="module", autouse=True)
def warm_server(warm_server):
    """The driver keeps descriptors and mappings from its first use, and from its first export."""
    mpnb.spawn(lambda _, tensor: -tensor, (torch.ones(1, device="cuda"),))
    step(torch.nn.Linear(4, 1).cuda(), torch.ones(2, 4))


def step(model, x):
    model(x.cuda()).square().mean().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()


def test_nccl_sets_up_the_group_and_the_device():
    def train(rank):
        device = mpnb.worker().device
        total = torch.ones(2, device=device)
        dist.all_reduce(total)
        step(DistributedDataParallel(torch.nn.Linear(4, 1).to(device)), torch.ones(2, 4))
        return dist.get_backend(), device.index, torch.cuda.current_device(), total.tolist()

    gpus = torch.cuda.device_count()
    assert mpnb.spawn(train, nprocs=gpus, backend="nccl") == [
        ("nccl", rank, rank, [gpus, gpus]) for rank in range(gpus)
    ]


def test_a_rank_can_set_up_nccl_itself():
    def train(rank):
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl", rank=rank, world_size=1)
        total = torch.ones(2, device="cuda")
        dist.all_reduce(total)
        dist.destroy_process_group()
        return total

    (total,) = mpnb.spawn(train)
    assert total.is_cuda and total.tolist() == [1, 1]


@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_a_process_writes_to_the_notebooks_tensor(method):
    tensor = torch.zeros(1000, device="cuda")
    process = mpnb.get_context(method).Process(target=torch.Tensor.add_, args=(tensor, 1))
    process.start()
    finish(process)
    assert tensor.eq(1).all()


def test_a_queue_keeps_the_notebooks_tensor_alive_and_shared():
    items, answers = mpnb.Queue(), mpnb.Queue()
    kept = torch.zeros(1000, device="cuda")
    items.put(kept)
    items.put(torch.full((1000,), 7.0, device="cuda"))
    _overwrites = [torch.zeros(1000, device="cuda") for _ in range(10)]
    finish(start(lambda: answers.put((items.get().add_(1).is_cuda, items.get().sum().item()))))
    assert answers.get() == (True, 7000) and kept.eq(1).all()


def test_a_childs_tensor_outlives_it_on_a_queue_and_in_a_pipe():
    items, (near, far) = mpnb.Queue(), mpnb.Pipe()

    def produce():
        items.put(torch.arange(1_000_000, device="cuda"))
        far.send(torch.arange(3, device="cuda"))

    finish(start(produce))
    assert items.get().equal(torch.arange(1_000_000, device="cuda"))
    assert near.recv().equal(torch.arange(3, device="cuda"))


def test_gloo_ranks_step_their_own_copies_of_a_cuda_model():
    model, x = torch.nn.Linear(4, 1).cuda(), torch.randn(4, 4)
    before, expected = copy.deepcopy(model), copy.deepcopy(model)
    step(expected, x)

    def train(rank, model):
        step(DistributedDataParallel(model), x.chunk(2)[rank])
        return model

    for trained in mpnb.spawn(train, (model,), 2, backend="gloo"):
        torch.testing.assert_close(trained.state_dict(), expected.state_dict())
    assert model.weight.equal(before.weight)


def test_a_loaders_workers_start_after_cuda_and_feed_pinned_memory():
    loader = torch.utils.data.DataLoader(
        torch.arange(16.0),
        4,
        num_workers=2,
        pin_memory=True,
        multiprocessing_context=mpnb.get_context(),
    )
    batches = list(loader)
    assert all(batch.is_pinned() for batch in batches)
    assert torch.cat(batches).tolist() == list(range(16))
