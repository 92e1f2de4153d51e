"""`spawn` from cells, in a real kernel."""

import ast

import pytest

from tests.support import is_gone, wait_until

DDP = """
    import copy, torch, torch.distributed as dist, mpnb as mp
    from torch.nn.parallel import DistributedDataParallel
    from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

    torch.manual_seed(0)
    data = TensorDataset(torch.randn(64, 4), torch.randn(64, 1))

    class Net(torch.nn.Sequential):
        def __init__(self):
            torch.manual_seed(1)
            super().__init__(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))

    def fit(model, rank, ranks):
        sampler = DistributedSampler(data, ranks, rank)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for epoch in range(3):
            sampler.set_epoch(epoch)
            for x, y in DataLoader(data, 16 // ranks, sampler=sampler):
                optimizer.zero_grad()
                torch.nn.functional.mse_loss(model(x), y).backward()
                optimizer.step()

    def train(rank, model):
        dist.init_process_group("gloo", rank=rank, world_size=2)
        model = model or Net()
        fit(DistributedDataParallel(model), rank, 2)
        if rank == 0:
            torch.save(model.state_dict(), "checkpoint.pt")
        dist.destroy_process_group()
        return model
"""


@pytest.mark.parametrize("model", ["Net()", "None"], ids=["passed", "built in the rank"])
def test_ddp_matches_one_process(kernel, model):
    kernel.run(DDP)
    cell = kernel.run(f"""
        given, expected = {model}, Net()
        fit(expected, 0, 1)
        assert not torch.allclose(expected[0].weight, Net()[0].weight)

        for trained in mp.spawn(train, args=(given,), nprocs=2):
            assert type(trained) is Net
            torch.testing.assert_close(trained.state_dict(), expected.state_dict())
        torch.testing.assert_close(torch.load("checkpoint.pt"), expected.state_dict())
        torch.testing.assert_close((given or Net()).state_dict(), Net().state_dict())
    """)
    assert cell.stderr == ""
    (kernel.folder / "checkpoint.pt").unlink()


def test_an_error_shows_the_cells_source_after_the_ranks_output(kernel):
    cell = kernel.run(
        """
        def train(rank):
            print("rank", rank, "is here")
            raise KeyError("missing")  # this line
        mpnb.spawn(train)
        """,
        check=False,
    )
    assert (cell.error, cell.stdout) == ("ProcessRaisedException", "rank 0 is here\n")
    assert "# this line" in cell.traceback and "KeyError" in cell.traceback


def test_an_interrupt_stops_ranks_that_wait_in_a_collective(kernel):
    cell = kernel.start("""
        import os, torch, torch.distributed as dist
        def deadlock(rank):
            print(os.getpid())
            dist.recv(torch.zeros(1), 1 - rank)
        mpnb.spawn(deadlock, nprocs=2, backend="gloo")
    """)
    kernel.wait(lambda: cell.stdout.count("\n") == 2)
    kernel.interrupt()
    assert kernel.finish(cell).error == "KeyboardInterrupt"
    wait_until(lambda: all(is_gone(int(pid)) for pid in cell.stdout.split()), 5)
    assert ast.literal_eval(kernel.run("mpnb.spawn(abs, nprocs=2)").result) == [0, 1]


def test_the_view_shows_each_ranks_curve(kernel):
    cell = kernel.run("""
        def train(rank):
            for step in mpnb.track(range(5)):
                mpnb.report(energy=step)
        mpnb.spawn(train, nprocs=2, show=True)
    """)
    summary = cell.displays[-1]["text/html"]
    assert "train" in summary and "energy" in summary
