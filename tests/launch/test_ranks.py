"""`Ranks`, on this machine and on a cluster."""

import gc
import os
import signal
import sys
import time

import pytest
import torch
import torch.distributed as dist

import mpnb
from tests.support import is_gone, run_script, wait_until


def total(rank, group=None):
    value = torch.tensor(rank + 1)
    dist.all_reduce(value, group=group)
    return int(value)


def variables():
    return vars(sys.modules["__main__"])


def keep(rank, **values):
    variables().update(values)


def pids(ranks):
    return [each.pid for each in ranks.status().workers]


@pytest.fixture
def ranks():
    with mpnb.Ranks(2, backend="gloo") as ranks:
        yield ranks


def test_an_error_frees_the_others_and_keeps_everything(cluster):
    with mpnb.Ranks(2, backend="gloo", cluster=cluster) as ranks:
        ranks.run(lambda rank, word: keep(rank, name=f"{word} {rank}"), "rank")
        with pytest.raises(mpnb.ProcessRaisedException, match="ZeroDivisionError") as caught:
            ranks.run(lambda rank: 1 / (1 - rank) and total(rank))
        assert caught.value.error_index == 1
        assert (ranks.run(total), ranks[1]["name"]) == ([3, 3], "rank 1")
        before = pids(ranks)
        ranks.restart()
        assert ranks.run(total) == [3, 3] and all(map(is_gone, before))
        with pytest.raises(KeyError, match="rank 0 has no variable 'name'"):
            ranks[0]["name"]
        before = pids(ranks)
    assert all(map(is_gone, before))
    with pytest.raises(ValueError, match="closed"):
        ranks.run(total)


def test_every_group_is_reconnected():
    with mpnb.Ranks(3, backend="gloo") as ranks:
        ranks.run(lambda rank: dist.destroy_process_group(dist.new_group([0, 1, 2])))
        ranks.run(lambda rank: keep(rank, pair=dist.new_group([0, 2])))
        for _ in range(2):
            with pytest.raises(mpnb.ProcessRaisedException, match="ZeroDivisionError"):
                ranks.run(lambda rank: 1 / rank < 1 and total(rank, variables()["pair"]))
            assert ranks.run(lambda rank: total(rank, variables()["pair"]), only=[0, 2]) == [4, 4]
            assert ranks.run(total) == [6, 6, 6]


def test_a_slow_exchange_between_two_of_three_is_no_error():
    def exchange(rank):
        if rank == 0:
            dist.send(torch.ones(1), 1)
            time.sleep(1.2)  # Long enough to be asked how far it is, and to answer.
        elif rank == 1:
            dist.recv(torch.ones(1), 0)

    with mpnb.Ranks(3, backend="gloo") as ranks:
        assert ranks.run(exchange) == [None] * 3
        with pytest.raises(RuntimeError, match="rank 2 was waiting in a collective for rank 0"):
            ranks.run(total, only=[2])


def test_optimizers_and_schedulers_follow_the_rank_that_got_furthest(ranks):
    def set_up(rank):
        models = [torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1)) for _ in "ab"]
        optimizers = [torch.optim.Adam(model.parameters()) for model in models]
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizers[1], 0.5)
        keep(rank, parts=(models, optimizers, scheduler))

    def step(rank, failing):
        models, optimizers, scheduler = variables()["parts"]
        for model, optimizer in zip(models, optimizers, strict=True):
            optimizer.zero_grad()
            model(torch.randn(2)).sum().backward()
        for part in *optimizers, scheduler:
            assert rank != failing
            part.step()
        return [model.module.weight.tolist() for model in models], scheduler.state_dict()

    ranks.run(set_up)
    with pytest.raises(mpnb.ProcessRaisedException):
        ranks.run(step, 0)
    first, second = ranks.run(step, None)
    assert first == second and first[0][0] != first[0][1] and first[1]["last_epoch"] == 2


def test_replicas_that_are_updated_by_hand_stay_alike(ranks):
    def step(rank):
        keep(
            rank, model=(model := torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1)))
        )
        model(torch.ones(2)).sum().backward()
        assert rank == 1
        model.module.weight.data.fill_(7)

    with pytest.raises(mpnb.ProcessRaisedException):
        ranks.run(step)
    assert ranks[0]["model"].weight.tolist() == [[7, 7]]


def test_shards_that_missed_a_step_are_reported(ranks, capsys):
    def step(rank):
        from torch.distributed.fsdp import fully_shard

        keep(rank, model=(model := fully_shard(torch.nn.Linear(2, 2))))
        model(torch.ones(1, 2)).sum().backward()
        assert rank == 1
        torch.optim.SGD(model.parameters()).step()

    with pytest.raises(mpnb.ProcessRaisedException):
        ranks.run(step)
    assert ranks.run(total) == [3, 3]
    assert "reached the shards of rank 1, but not all" in capsys.readouterr().err


def test_a_script_ends_them_and_lets_interrupted_ranks_finish(tmp_path):
    source = """
        import signal, threading, time, mpnb

        def train(rank):
            try:
                ready.set()
                time.sleep(1000)
            finally:
                time.sleep(1.2)  # Past the moment when the script gets its interrupt.
                open("checkpoint", "w").close()

        def interrupt_the_join():
            while not ready.wait(0.01) or context.status().jobs[0].background:
                time.sleep(0.01)
            signal.raise_signal(signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        ranks, ready = mpnb.Ranks(1), mpnb.Event()
        print(ranks.status().workers[0].pid, flush=True)
        context = mpnb.spawn(train, join=False)
        threading.Thread(target=interrupt_the_join).start()
        context.join()
    """
    done = run_script(tmp_path, source, check=False)
    assert "KeyboardInterrupt" in done.stderr and (tmp_path / "checkpoint").exists()
    wait_until(lambda: is_gone(int(done.stdout)))


def test_a_death_restarts_them_and_says_so(ranks, capsys):
    with pytest.raises(mpnb.ProcessExitedException, match=r"process 1 .* SIGKILL"):
        ranks.run(lambda rank: os.kill(os.getpid(), signal.SIGKILL) if rank else dist.barrier())
    assert ranks.run(total) == [3, 3]
    assert "variables are gone: rank 1 was killed by SIGKILL" in capsys.readouterr().err


def test_sys_exit_is_an_error_that_keeps_them(ranks):
    before = pids(ranks)
    with pytest.raises(mpnb.ProcessRaisedException, match="SystemExit"):
        ranks.run(sys.exit)
    assert ranks.run(total) == [3, 3] and pids(ranks) == before


@pytest.mark.parametrize("size", [4, 1_000_000])
def test_a_fetched_tensor_is_a_copy(ranks, size):
    ranks.run(lambda rank: keep(rank, tensor=torch.zeros(size)))
    first, second = ranks[0]["tensor"], ranks[0]["tensor"]
    first += 10
    assert ranks.run(lambda rank: int(variables()["tensor"].add_(1)[0])) == [1, 1]
    assert (first[0], second[0], ranks[0]["tensor"][0]) == (10, 0, 1)


def test_what_cannot_travel(ranks):
    ranks.run(lambda rank: keep(rank, numbers=(n for n in ())))
    with pytest.raises(mpnb.SerializationError, match="generator"):
        ranks[0]["numbers"]
    with pytest.warns(RuntimeWarning, match="generator"):
        assert ranks.run(lambda rank: variables()["numbers"]) == [None, None]
    with pytest.raises(mpnb.SerializationError, match="generator"):
        ranks.run(print, (n for n in ()))
    assert ranks.run(total) == [3, 3]


def test_each_call_is_a_job_with_its_own_curves(ranks):
    def train(rank):
        mpnb.report(loss=rank)

    for _ in range(2):
        ranks.run(train)
    jobs = ranks.status().jobs
    assert [(job.name, job.state, job.done) for job in jobs] == [("train", "done", 2)] * 2
    assert [item.curves[0].points for item in jobs[-1].items] == [((0, 0),), ((0, 1),)]


def test_dropping_them_ends_them():
    ranks = mpnb.Ranks(1)
    (pid,) = pids(ranks)
    del ranks
    gc.collect()
    wait_until(lambda: is_gone(pid))


def test_bad_arguments(ranks):
    with pytest.raises(ValueError, match="n must be at least 1"):
        mpnb.Ranks(0)
    with pytest.raises(TypeError, match="callable"):
        ranks.run(3)
    with pytest.raises(IndexError, match="no rank 2"):
        ranks[2]
