import multiprocessing
import os
import random
import signal
import socket
import sys
import threading
import time

import psutil
import pytest
import torch
import torch.distributed as dist

import mpnb
from tests.support import is_gone, wait_until


def total_of_ranks():
    total = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(total)
    return int(total)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def test_ranks_know_who_they_are_and_return_results():
    def describe(rank, word):
        names = "RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"
        return word, rank, mpnb.worker().index, mpnb.worker().count, *map(os.environ.get, names)

    assert mpnb.spawn(describe, ("hi",), 2) == [
        ("hi", rank, rank, 2, str(rank), str(rank), "2", "127.0.0.1") for rank in range(2)
    ]
    assert "RANK" not in os.environ and not mpnb.active_children()


def test_the_users_own_address_is_kept(monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "localhost")
    monkeypatch.setenv("MASTER_PORT", port := str(free_port()))
    results = mpnb.spawn(
        lambda _: (os.environ["MASTER_PORT"], total_of_ranks()), (), 2, backend="gloo"
    )
    assert results == [(port, 3)] * 2


def test_ranks_get_private_copies_unless_a_tensor_is_shared():
    private, shared = torch.zeros(100_000), mpnb.share(torch.zeros(2))

    def add(rank, private, shared):
        shared[rank] = 1
        private += 1
        dist.barrier()
        return private

    assert all(each.eq(1).all() for each in mpnb.spawn(add, (private, shared), 2, backend="gloo"))
    assert not private.any() and shared.all()


@pytest.mark.parametrize("meeting", ["default", "variables", "tcp", "file"])
def test_a_group_listens_on_loopback_only(meeting, tmp_path):
    port = free_port()

    def listening(rank):
        if meeting == "variables":
            os.environ.update(MASTER_ADDR="localhost", MASTER_PORT=str(port))
        method = {"tcp": f"tcp://127.0.0.1:{port}", "file": f"file://{tmp_path}/store"}.get(meeting)
        dist.init_process_group("gloo", method, rank=rank, world_size=2)
        sockets = psutil.Process().net_connections()
        return {each.laddr.ip for each in sockets if each.status == "LISTEN"}, total_of_ranks()

    assert mpnb.spawn(listening, nprocs=2) == [({"127.0.0.1"}, 3)] * 2


def test_a_rank_can_make_and_destroy_groups_repeatedly():
    def rounds(rank):
        totals = []
        for _ in range(3):
            dist.init_process_group("gloo", rank=rank, world_size=2)
            totals.append(total_of_ranks())
            dist.destroy_process_group()
        return totals

    assert mpnb.spawn(rounds, nprocs=2) == [[3, 3, 3]] * 2


def test_plain_processes_can_form_a_group():
    port, totals = free_port(), mpnb.Queue()

    def member(rank):
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        dist.init_process_group("gloo", rank=rank, world_size=2)
        totals.put(total_of_ranks())
        dist.destroy_process_group()

    team = [mpnb.Process(target=member, args=(rank,)) for rank in range(2)]
    for process in team:
        process.start()
    for process in team:
        process.join()
    assert [totals.get_nowait(), totals.get_nowait()] == [3, 3]


@pytest.mark.parametrize("culprit", [0, 1])
def test_the_failing_ranks_error_is_raised_and_not_its_echo(culprit):
    class Diverged(Exception):
        pass

    pids = mpnb.RawArray("i", 3)

    def train(rank):
        pids[rank] = os.getpid()
        dist.barrier()
        if rank == culprit:
            raise Diverged("loss is nan")
        dist.barrier()

    with pytest.raises(torch.multiprocessing.ProcessRaisedException, match="loss is nan") as caught:
        mpnb.spawn(train, nprocs=3, backend="gloo")
    error = caught.value
    assert (error.error_index, error.error_pid) == (culprit, pids[culprit])
    assert type(error.__cause__) is Diverged
    wait_until(lambda: all(map(is_gone, pids)))


@pytest.mark.parametrize(
    ("die", "code", "name"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), -9, "SIGKILL"),
        (lambda: os._exit(3), 3, None),
        (lambda: sys.exit(4), 4, None),
    ],
)
def test_a_rank_that_dies_is_named(die, code, name):
    with pytest.raises(torch.multiprocessing.ProcessExitedException) as caught:
        mpnb.spawn(lambda rank: die() if rank else dist.barrier(), nprocs=2, backend="gloo")
    error = caught.value
    assert (error.error_index, error.exit_code, error.signal_name) == (1, code, name)


def test_a_rank_that_ignores_sigterm_is_killed():
    ready = mpnb.Barrier(2)

    def stubborn(rank):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        ready.wait()
        return 1 / rank and time.sleep(1000)

    with pytest.raises(mpnb.ProcessRaisedException, match="ZeroDivisionError"):
        mpnb.spawn(stubborn, nprocs=2)


def test_waiting_for_a_rank_that_has_returned_is_an_error():
    with pytest.raises(mpnb.ProcessRaisedException) as caught:
        mpnb.spawn(lambda rank: rank and dist.barrier(), nprocs=2, backend="gloo")
    assert caught.value.error_index == 1


def test_results_that_cannot_travel_are_none():
    class Unloadable:
        def __reduce__(self):
            return int, ("not a number",)

    with pytest.warns(RuntimeWarning, match="rank 1.*generator"):
        assert mpnb.spawn(lambda rank: rank and (n for n in ()), nprocs=2) == [0, None]
    with pytest.warns(RuntimeWarning, match="not a number"):
        assert mpnb.spawn(lambda rank: Unloadable()) == [None]


def test_a_ddp_wrapper_comes_back_as_its_module():
    def train(rank):
        return {"model": torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))}

    first, second = (each["model"] for each in mpnb.spawn(train, nprocs=2, backend="gloo"))
    assert type(first) is torch.nn.Linear and first.weight == second.weight


def test_a_rank_is_a_child_of_multiprocessing():
    def describe(rank):
        me = multiprocessing.current_process()
        return multiprocessing.parent_process().pid, me.daemon, me.name

    assert mpnb.spawn(describe, daemon=True) == [(os.getpid(), True, "Rank 0")]


def test_a_seed_repeats_a_launch_and_leaves_the_callers_generator_alone():
    def draw(rank):
        return random.random(), torch.rand(1).item()

    state = torch.get_rng_state()
    first, again, other = (mpnb.spawn(draw, nprocs=2, seed=seed) for seed in (1, 1, 2))
    assert first == again and len({*first, *other}) == 4
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("wait", [dist.barrier, lambda: time.sleep(1000)], ids=["barrier", "sleep"])
def test_the_others_clean_up_in_the_background_and_a_new_launch_waits(wait, flag):
    ready, may_save, saved = flag(), flag(), flag()

    def train(rank):
        if rank == 0:
            ready.wait()
            raise KeyError("diverged")  # The traceback shows this.
        try:
            ready.set()
            wait()
        finally:
            may_save.wait()
            saved.set()

    with pytest.raises(mpnb.ProcessRaisedException, match="The traceback shows this"):
        mpnb.spawn(train, nprocs=2, backend="gloo")
    threading.Timer(1.2, may_save.set).start()  # Longer than a rank gets to begin handling it.
    assert mpnb.spawn(lambda rank: saved.pids()) == [ready.pids()]


def test_a_rank_that_is_stuck_in_a_collective_cleans_up_too(flag):
    ready, saved = flag(), flag()

    def deadlock(rank):
        try:
            ready.set()
            dist.recv(torch.zeros(1), 1 - rank)
        finally:
            saved.set()

    context = mpnb.spawn(deadlock, nprocs=2, backend="gloo", join=False)
    ready.wait(2)
    context.cancel()
    for process in context.processes:
        process.join()
    assert len(saved.pids()) == 2


def test_a_context_joins_later():
    go = mpnb.Event()
    context = mpnb.start_processes(lambda rank: go.wait() and rank, nprocs=2, join=False)
    assert isinstance(context, torch.multiprocessing.ProcessContext)
    assert context.join(timeout=0.01) is False
    assert [each.pid for each in context.status().workers] == context.pids()
    assert all(process.is_alive() for process in context.processes)
    with pytest.raises(ValueError, match="finished"):
        _ = context.results
    go.set()
    while not context.join():
        pass
    assert context.results == [0, 1] and context.join()


def test_a_grace_period_lets_the_others_finish():
    failed, saved = mpnb.Event(), mpnb.Event()

    def work(rank):
        if rank == 0:
            raise ValueError
        failed.wait()
        saved.set()

    context = mpnb.spawn(work, nprocs=2, join=False)
    context.processes[0].join()
    failed.set()
    with pytest.raises(mpnb.ProcessRaisedException):
        context.join(grace_period=60)
    assert saved.is_set() and context.processes[1].exitcode == 0


def test_cancel_stops_the_ranks():
    context = mpnb.spawn(lambda rank: time.sleep(1000), nprocs=2, join=False)
    context.cancel()
    with pytest.raises(mpnb.ProcessExitedException, match="SIGTERM"):
        context.join()
    assert context.status().jobs[0].state == "cancelled"


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"fn": 3}, TypeError, "callable"),
        ({"nprocs": 0}, ValueError, "nprocs"),
        ({"nprocs": 100_000}, ValueError, "limit"),
        ({"args": torch.ones(2)}, TypeError, "tuple"),
        ({"backend": "mpi"}, ValueError, "gloo"),
        ({"backend": "nccl", "nprocs": 1 + torch.cuda.device_count()}, ValueError, "GPU"),
        ({"seed": -1}, ValueError, "seed"),
        ({"start_method": "thread"}, ValueError, "forkserver"),
    ],
)
def test_bad_arguments(options, error, words):
    with pytest.raises(error, match=words):
        mpnb.spawn(**{"fn": print} | options)
