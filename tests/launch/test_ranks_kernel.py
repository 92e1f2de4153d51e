"""Ranks that last, from cells in a real kernel."""

import ast

import pytest

SET_UP = """
    import copy, time, torch, torch.distributed as dist
    from torch import nn
    from torch.distributed.fsdp import fully_shard
    from torch.nn.parallel import DistributedDataParallel

    torch.manual_seed(0)
    x, y = torch.randn(16, 4), torch.randn(16, 1)
    net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    lr = 0.05

    def step(model, optimizer, rows, lr):
        optimizer.param_groups[0]["lr"] = lr
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x[rows]), y[rows]).backward()
        optimizer.step()

    def check(weights, rates):
        alone = copy.deepcopy(net)
        optimizer = torch.optim.SGD(alone.parameters(), 0, momentum=0.9)
        for rate in rates:
            step(alone, optimizer, slice(None), rate)
        for each in weights:
            torch.testing.assert_close(each, list(alone.parameters()))
"""
WRAP = {
    "ddp": "model = DistributedDataParallel(net)",
    "fsdp": "fully_shard(net[0]); model = fully_shard(net)",
}
PREPARE = """
    %%ranks
    {}
    optimizer = torch.optim.SGD(model.parameters(), lr, momentum=0.9)
    rates = []

    def train(steps, then=lambda: None):
        for _ in range(steps):
            step(model, optimizer, slice(rank, None, world_size), lr)
            rates.append(lr)
            then()
"""
WEIGHTS = """
    %%ranks --out weights
    [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
"""


@pytest.fixture
def kernel(kernel):
    kernel.run("%load_ext mpnb\nranks = %mpnb ranks 2 --backend gloo\n%mpnb ranks")
    kernel.run(SET_UP)
    yield kernel
    kernel.run("ranks.close()")


def interrupt(kernel, source):
    cell = kernel.start(source)
    kernel.wait(lambda: "now" in cell.stdout or cell.idle)
    kernel.interrupt()
    assert kernel.finish(cell).error == "KeyboardInterrupt", cell.traceback
    return cell


def train_on_and_compare(kernel):
    assert kernel.run("%%ranks\ntrain(3)").stderr == ""
    kernel.run(WEIGHTS)
    kernel.run('check(weights, max((each["rates"] for each in ranks), key=len))')


@pytest.mark.parametrize("wrapper", WRAP)
def test_train_interrupt_change_look_mistype_and_train_on(kernel, wrapper):
    kernel.run(PREPARE.format(WRAP[wrapper]))
    interrupt(
        kernel,
        "%%ranks\ntrain(10**9, lambda: len(rates) == 3 and print('now') or time.sleep(0.01))",
    )
    kernel.run("lr = 0.01")
    assert kernel.run("%%ranks 1\nnet[2].weight.grad.shape").result == "[torch.Size([1, 8])]"
    typo = kernel.run("%%ranks\ntrian(3)", check=False)
    assert typo.error == "ProcessRaisedException" and "trian(3)" in typo.traceback
    assert typo.traceback.count("----> 2 trian(3)") == 1
    train_on_and_compare(kernel)
    kernel.run("""
        rates = ranks[0]["rates"]
        assert rates == ranks[1]["rates"] and rates[-4:] == [0.05, 0.01, 0.01, 0.01]
    """)


@pytest.mark.parametrize("wrapper", WRAP)
def test_a_rank_that_waits_for_another_is_freed(kernel, wrapper):
    kernel.run(PREPARE.format(WRAP[wrapper]))
    interrupt(kernel, "%%ranks\ntrain(2, lambda: rank and (print('now'), time.sleep(1000)))")
    failed = kernel.run("%%ranks\ntrain(2, lambda: 1 / rank)", check=False)
    assert "Process 0 terminated" in failed.traceback and "ZeroDivisionError" in failed.traceback
    failed = kernel.run(
        """
        %%ranks
        hook = net[0].register_full_backward_pre_hook(lambda *_: None if rank == 0 else 1 / 0)
        try:
            train(1)
        finally:
            hook.remove()
        """,
        check=False,
    )
    assert "Process 1 terminated" in failed.traceback
    alone = kernel.run("%%ranks 0\ntrain(1)", check=False)
    assert "rank 0 was waiting in a collective for rank 1" in alone.traceback
    train_on_and_compare(kernel)


def test_a_replica_that_missed_a_step_catches_up(kernel):
    kernel.run(PREPARE.format(WRAP["ddp"]))
    failed = kernel.run(
        """
        %%ranks
        train(2)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x[rank::2]), y[rank::2]).backward()
        1 / rank
        optimizer.step()
        rates.append(lr)
        """,
        check=False,
    )
    assert "ZeroDivisionError" in failed.traceback
    train_on_and_compare(kernel)


def test_ranks_that_wait_for_each_other_are_freed(kernel):
    stuck = interrupt(
        kernel, "%%ranks\nkept = rank\nprint('now')\ndist.recv(torch.zeros(1), 1 - rank)"
    )
    assert "Rank 1 (pid" in stuck.traceback
    cell = kernel.run("%%ranks\ntotal = torch.tensor(kept + 1)\ndist.all_reduce(total)\nint(total)")
    assert (cell.result, cell.stderr) == ("[3, 3]", "")
    kernel.run(PREPARE.format(WRAP["fsdp"]))  # A new mesh looks the reconnected group up by name.
    train_on_and_compare(kernel)


def test_a_second_interrupt_kills_and_the_next_cell_says_so(kernel):
    stubborn = (
        "%%ranks\nkept = 1\ntry:\n  print('now')\n  time.sleep(1000)\nfinally:\n  time.sleep(1000)"
    )
    interrupt(kernel, stubborn)
    interrupt(
        kernel, "import threading\nthreading.Timer(0.2, print, ['now']).start()\nranks.run(abs)"
    )
    cell = kernel.run("%%ranks\n'kept' in globals()")
    assert cell.result == "[False, False]" and "restarted" in cell.stderr


def test_names_last_until_the_notebook_changes_them(kernel):
    kernel.run("scale, seen = 2, []")
    kernel.run("%%ranks\nseen.append(rank)\ndef scaled(): return scale * len(seen)")
    assert kernel.run("%%ranks\nseen.append(rank)\nscaled()").result == "[4, 4]"
    kernel.run("scale = 10")
    assert kernel.run("%%ranks\nscaled()").result == "[20, 20]"
    kernel.run("assert seen == [] and ranks[1]['seen'] == [1, 1]\nseen = [7]")
    assert kernel.run("%%ranks\nscaled()").result == "[10, 10]"


def test_output_names_its_ranks(kernel):
    cell = kernel.run("%%ranks\ndist.barrier()\nprint('same')\nprint('own', rank)\nprint('end')")
    first, *own, last = cell.stdout.splitlines()
    assert (first, last) == ("[ranks 0-1] same", "[ranks 0-1] end")
    assert sorted(own) == ["[rank 0] own 0", "[rank 1] own 1"]
    assert kernel.run("%%ranks 1\nprint(world_size, end='')").stdout == "[rank 1] 2\n"


def test_a_display_shows_once_and_a_flood_keeps_its_end(kernel):
    shown = kernel.run("%%ranks\ndist.barrier()\ndisplay('same')").displays
    assert [each["text/plain"] for each in shown].count("'same'") == 1
    flood = kernel.run("%%ranks 1\nfor n in range(6000): print(n)")
    assert flood.stdout.endswith("[rank 1] 5999\n") and "left out" in flood.stderr


def test_the_magics_take_a_seed(kernel):
    def draw(*magics):
        *before, magic = magics
        for each in before:
            kernel.run(each)
        return ast.literal_eval(kernel.run(f"{magic}\ntorch.rand(1).item()").result)

    for magics in (
        ["%mpnb ranks 2 --seed 1", "%%ranks"],
        ["%%spawn -n 2 --seed 1"],
        ["%%pmap _ in range(2) --seed 1"],
        ["%mpnb pool 2", "%%workers --seed 1"],
    ):
        first = draw(*magics)
        assert first == draw(*magics) and first[0] != first[1]
    kernel.run("%mpnb stop")


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("%%ranks 2\n1", "no rank 2"),
        ("%mpnb ranks 0", "at least 1"),
        ("%mpnb pool --backend gloo", "only for"),
        ("ranks.close()\nget_ipython().run_cell_magic('ranks', '', '1')", "%mpnb ranks 2"),
    ],
)
def test_mistakes(kernel, source, words):
    cell = kernel.run(source, check=False)
    assert words in cell.stderr + cell.traceback
