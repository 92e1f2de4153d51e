"""One job's pickling, seeding or interruption never holds up or changes another's."""

import dataclasses
import os
import random
import signal
import sys
import threading
import time

import numpy as np
import pytest
import torch

import mpnb
from tests.support import is_gone, wait_until


class Gated:
    """Waits for a flag as it is pickled or unpickled, after setting another."""

    def __init__(self, began, gate, when):
        self.flags, self.when = (began, gate), when

    def __reduce__(self):
        if self.when == "pickled":
            pass_gate(*self.flags)
        return pass_gate, self.flags


def pass_gate(began, gate):
    began.set()
    return bool(gate.wait())


@pytest.mark.parametrize("when", ["pickled", "unpickled"])
def test_a_death_is_reported_while_another_job_is_pickling(pool, flag, when):
    began, gate, results = flag(), flag(), []
    if when == "pickled":
        arguments = bool, [Gated(began, gate, when)]
    else:
        arguments = lambda _: Gated(began, gate, when), [0]
    other = threading.Thread(target=lambda: results.extend(pool.map(*arguments)))
    other.start()
    try:
        began.wait()
        with pytest.raises(mpnb.WorkerDied):
            pool.apply_async(os._exit, (1,)).get(30)
        assert pool.map(list, [[[1]]]) == [[[1]]]
    finally:
        gate.set()
        other.join()
    assert results == [True]


def test_outcomes_do_not_pile_up_behind_one_that_is_slow_to_unpickle(pool, flag):
    began, gate, ran = flag(), flag(), flag()

    def task(index):
        ran.set()
        return Gated(began, gate, "unpickled")

    result = pool.map_async(task, range(200), 1, task_timeout=60)
    began.wait()
    assert pool.broadcast(int) == [0, 0]
    wait_until(lambda: all(worker.state == "idle" for worker in pool.status().workers))
    assert len(ran.pids()) < 20
    gate.set()
    assert result.get() == [True] * 200


def test_a_memory_error_while_receiving_fails_only_that_item(pool):
    def run_out():
        raise MemoryError("no room")

    class Huge:
        def __reduce__(self):
            return run_out, ()

    results = pool.map(lambda x: Huge() if x else [[x]], range(2), return_exceptions=True)
    assert results[0] == [[0]] and type(results[1]) is MemoryError
    assert pool.map(abs, [-1]) == [1]


def draw(_=None):
    return random.random(), np.random.random(), torch.rand(1).item(), torch.get_num_threads()


def test_a_calls_seed_gives_the_same_results_on_any_pool(make_pool):
    one, two = make_pool(1), make_pool(2, seed=5)
    expected = one.map(draw, range(20), seed=1)
    assert len(set(expected)) == 20
    assert two.map(draw, range(20), 3, seed=1) == expected != one.map(draw, range(20), seed=2)
    assert list(two.imap(draw, range(20), seed=1)) == expected
    assert two.starmap_async(draw, zip(range(20)), seed=1).get() == expected
    assert len({each.apply(draw, seed=1) for each in (one, one, two)}) == 1


def test_a_seeded_call_leaves_later_ones_random():
    with mpnb.Pool(1) as pool:
        later = [(pool.map(draw, [0], seed=1), pool.map(draw, [0]))[1][0] for _ in range(3)]
    assert len(set(later)) == 3


def test_workers_streams_follow_torchs_generator():
    def launch(seed):
        torch.manual_seed(seed)
        with mpnb.Pool(2) as pool:
            return pool.broadcast(draw)

    with torch.random.fork_rng([]):
        first = launch(0)
        assert first == launch(0) != launch(1) and first[0][:3] != first[1][:3]


def test_an_unknown_keyword_is_named(pool):
    with pytest.raises(TypeError, match=r"'timeout'.*task_timeout"):
        pool.map(abs, [1], timeout=1)


def test_a_timeout_counts_a_function_that_never_loads(make_pool):
    class Endless:
        def __reduce__(self):
            return time.sleep, (3600,)

    pool, endless = make_pool(1), Endless()
    with pytest.raises(mpnb.TaskTimeout):
        pool.apply(lambda: endless, task_timeout=0.2)
    assert pool.apply(abs, (-1,)) == 1


def test_a_timeout_counts_a_stopped_worker(make_pool):
    pool = make_pool(1)
    os.kill(pool.apply(os.getpid), signal.SIGSTOP)
    with pytest.raises(mpnb.TaskTimeout):
        pool.apply(abs, (-1,), task_timeout=0.2)
    assert pool.apply(abs, (-1,)) == 1


@pytest.mark.parametrize("call", ["pool.map(task, [0])", "pool.apply(task, (0,))"])
def test_an_interrupted_task_finishes_its_handler_after_the_pool_has_gone(kernel, flag, call):
    began, gate, saved = flag(), flag(), flag()
    cell = kernel.start(f"""
        import os, pathlib, time
        def task(_):
            try:
                pathlib.Path({str(began.path)!r}).write_text(str(os.getpid()))
                time.sleep(3600)
            finally:
                while not os.path.exists({str(gate.path)!r}): time.sleep(0.01)
                pathlib.Path({str(saved.path)!r}).write_text("1")
        with mpnb.Pool(1, show=False) as pool:
            {call}
    """)
    [pid] = began.wait()
    kernel.interrupt()
    assert kernel.finish(cell).error == "KeyboardInterrupt"
    assert not is_gone(pid)
    gate.set()
    saved.wait()
    wait_until(lambda: is_gone(pid))


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("how", ["map", "map_async"])
def test_dataclass_items_arrive_as_copies_of_their_own_class(make_pool, frozen, how):
    @dataclasses.dataclass(frozen=frozen)
    class Config:
        lr: float
        layers: list

        def __post_init__(self):
            self.layers.append("made")

    def grow(config):
        if config.lr == 3:
            raise KeyError
        config.layers.append("run")
        return type(config), config.lr, config.layers

    pool, items = make_pool(), [Config(lr, []) for lr in range(500)]
    results = getattr(pool, how)(grow, items, return_exceptions=True)
    results = results.get() if how == "map_async" else results
    assert "Config(lr=3" in results.pop(3).__notes__[0]
    assert results == [(Config, lr, ["made", "run"]) for lr in range(500) if lr != 3]
    assert items[0].layers == ["made"] and pool.table()[7]["config"] == items[7]


def test_a_dataclass_that_pickles_its_own_way_still_does(pool):
    @dataclasses.dataclass
    class Reopened:
        trips: int

        def __setstate__(self, state):
            self.trips = state["trips"] + 1

    assert pool.map(lambda each: each.trips, [Reopened(0), Reopened(5)]) == [1, 6]


def test_a_large_item_among_small_ones_is_not_kept(pool):
    large = "x" * (1 << 20)
    held_before = sys.getrefcount(large)
    assert pool.map(len, ["a"] * 57 + [large] + ["b"] * 50)[57] == len(large)
    assert list(pool.imap(len, ["a", large])) == [1, len(large)]
    wait_until(lambda: sys.getrefcount(large) == held_before)


def test_what_a_task_loaded_ends_with_its_definition_after_an_initializer_has_failed(kernel, flag):
    broken = flag()
    define = "def load():\n global model\n model = model or {!r}\n return model"
    kernel.run(f"""
        import os
        def start(): assert not os.path.exists({str(broken.path)!r})
        pool, model = mpnb.Pool(1, start, show=False), None
    """)
    kernel.run(define.format("old") + "\npool.apply(load)")
    broken.set()
    kernel.run("""
        import time
        pool.resize(2)
        while not pool.status().workers[1].last_error: time.sleep(0.005)
        pool.resize(1)
    """)
    assert kernel.run("pool.apply(int)", check=False).error == "AssertionError"
    kernel.run(define.format("new"))
    assert kernel.run("with pool: got = pool.apply(load)\ngot").result == "'new'"


def test_a_thread_that_cannot_start_is_an_error_and_not_a_hang(pool, monkeypatch):
    start = threading.Thread.start

    def refuse(thread):
        if thread.name == "mpnb-results":
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", refuse)
    with pytest.raises(RuntimeError, match="can't start new thread"):
        pool.map(lambda x: [[x]], range(3))
