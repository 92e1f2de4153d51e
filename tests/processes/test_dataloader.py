"""`DataLoader` with a dataset and a collate function from cells, in a real kernel."""

import pytest


@pytest.fixture
def kernel(kernel):
    kernel.run("""
        import os, torch
        from torch.utils.data import DataLoader, Dataset, get_worker_info

        scale = 2

        class Numbers(Dataset):
            def __len__(self):
                return 40
            def __getitem__(self, index):
                return torch.tensor(index * scale)

        def collate(items):
            return {"values": torch.stack(items), "worker": get_worker_info().id}

        def load(_=None, **options):
            return DataLoader(Numbers(), 4, num_workers=2, collate_fn=collate, **options)

        def check(loader):
            batches = list(loader)
            assert torch.cat([b["values"] for b in batches]).tolist() == [
                index * scale for index in range(40)
            ]
            assert {b["worker"] for b in batches} == {0, 1}
            return True
    """)
    return kernel


@pytest.mark.parametrize("persistent", [False, True])
def test_with_mpnbs_context(kernel, persistent):
    cell = kernel.run(f"""
        loader = load(multiprocessing_context=mpnb.get_context(), persistent_workers={persistent})
        check(loader), check(loader)
        next(iter(loader))
        del loader
        assert not mpnb.active_children()
    """)
    assert not cell.displays and "Traceback" not in cell.stderr


def test_each_epoch_sees_the_notebook_as_it_is(kernel):
    kernel.run("loader = load(multiprocessing_context=mpnb.get_context()); check(loader)")
    kernel.run("scale = 5; check(loader)")


@pytest.mark.parametrize(
    ("fault", "words"),
    [("1 / 0", "ZeroDivisionError in DataLoader worker"), ("os._exit(1)", "exited unexpectedly")],
)
def test_a_workers_fault_is_raised(kernel, fault, words):
    cell = kernel.run(
        f"""
        Numbers.__getitem__ = lambda self, index: {fault}
        list(load(multiprocessing_context=mpnb.get_context()))
        """,
        check=False,
    )
    assert words in cell.traceback


def test_a_plain_loader_in_a_task_a_rank_and_a_process(kernel):
    kernel.run("""
        def epoch(_=None):
            return check(load())

        with mpnb.Pool(1) as pool:
            assert pool.apply(epoch)
        assert mpnb.spawn(epoch, nprocs=2, backend="gloo") == [True, True]
        process = mpnb.Process(target=epoch)
        process.start(); process.join()
        assert process.exitcode == 0
    """)
