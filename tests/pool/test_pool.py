"""The Pool's interface, on both transports."""

import asyncio
import concurrent.futures
import dataclasses
import functools
import itertools
import multiprocessing
import operator
import os
import random
import subprocess
import threading
import time

import numpy as np
import pytest
import torch

import mpnb
from tests.support import is_gone, wait_until


def square(x):
    return x * x


def fail_on_three(x):
    if x == 3:
        raise KeyError("three")
    return x


def pids(pool):
    return [worker.pid for worker in pool.status().workers]


def test_every_method_gives_the_right_results(make_pool):
    pool = make_pool()
    squares = [x * x for x in range(50)]
    assert pool.apply(pow, (2,), {"exp": 5}) == 32
    assert pool.apply_async(square, [7]).get() == 49
    assert pool.map(square, range(50)) == squares
    assert pool.map(square, iter(range(50)), 7) == squares
    assert pool.map_async(square, range(50)).get() == squares
    assert pool.starmap(operator.mul, zip(range(50), range(50), strict=True)) == squares
    assert pool.starmap_async(operator.mul, [[x, x] for x in range(50)]).get() == squares
    assert list(pool.imap(square, range(50))) == squares
    assert list(pool.imap(square, range(50), 7)) == squares
    assert sorted(pool.imap_unordered(square, range(50))) == squares
    assert pool.map(square, []) == pool.map_async(square, []).get() == []
    assert list(pool.imap(square, [])) == []


def test_many_items_of_mixed_kinds_keep_their_order(make_pool):
    items = [[x] if x % 7 == 0 else (x, "a") if x % 5 == 0 else x for x in range(30_000)]
    pool = make_pool()
    assert pool.map(lambda x: x, items) == items
    assert list(pool.imap(lambda x: x, items)) == items
    results = [pool.apply_async(lambda x: x, (x,)) for x in items[:20]]
    results += [pool.apply_async(repr, (x,)) for x in items[:3000]]
    assert [each.get() for each in results] == [*items[:20], *map(repr, items[:3000])]


def test_batching_never_shows(make_pool):
    """Items that share an object get a copy each, and a result is taken as it was returned."""
    kept = []

    def mutate(item):
        item.append(0)
        kept.append(0)
        kept[0] = len(item), os.urandom(8)
        del kept[1:]
        return kept

    results = make_pool().map(mutate, [[]] * 2000, 500)
    assert {each[0][0] for each in results} == {1}
    assert len({each[0][1] for each in results}) == 2000


def test_a_callable_object_starts_afresh_for_each_item(make_pool):
    def count(seen, item):
        seen.append(item)
        return len(seen)

    assert make_pool().map(functools.partial(count, []), range(500)) == [1] * 500


def test_background_calls_take_their_arguments_at_the_call(make_pool, flag):
    pool, gate, config = make_pool(1), flag(), {"lr": 1}
    pool.apply_async(gate.wait)
    single = pool.apply_async(operator.getitem, (config, "lr"))
    mapped = pool.map_async(lambda each: each["lr"], [config])
    config["lr"] = 2
    gate.set()
    assert (single.get(), mapped.get()) == (1, [1])


def test_imap_takes_each_item_as_it_was_yielded(make_pool):
    def reused_buffer():
        buffer = np.zeros(3)
        for x in range(300):
            buffer[:] = x
            yield buffer

    assert list(make_pool().imap(np.sum, reused_buffer())) == [3 * x for x in range(300)]


def test_one_worker_runs_calls_in_order(make_pool):
    pool = make_pool(1)
    clocks = itertools.cycle([time.monotonic, time.monotonic, lambda: time.monotonic()])
    times = [each.get() for each in [pool.apply_async(next(clocks)) for _ in range(30)]]
    assert times == sorted(times)


def test_calls_that_wait_for_each_other_are_not_trapped_in_one_batch(make_pool, flag):
    pool, met = make_pool(), flag()

    def meet(wait):
        if wait:
            met.set()
            met.wait(2)

    results = [pool.apply_async(meet, (index >= 2000,)) for index in range(2002)]
    assert [each.get(60) for each in results] == [None] * 2002


def test_slow_items_after_quick_ones_are_shared_out(make_pool, flag):
    met = flag()

    def meet(index):
        if index in (5000, 5001):
            met.set()
            return met.wait(2)
        return None

    assert len(set(make_pool().map(meet, range(10_000))[5000])) == 2


def test_ten_equal_tasks_go_out_one_by_one_and_a_chunksize_is_obeyed(make_pool, flag):
    pool = make_pool()
    pool.map(time.sleep, [0.03] * 10)
    assert [span.items for span in pool.status().spans] == [1] * 10
    owners = pool.map(lambda _: time.sleep(0.03) or os.getpid(), range(10), 5)
    assert len(set(owners[:5])) == len(set(owners[5:])) == 1


def test_callbacks_run_before_get_returns(make_pool):
    pool, seen = make_pool(), []
    assert pool.apply_async(square, (3,), callback=seen.append).get() == 9
    assert pool.map_async(square, [1, 2], callback=seen.append).get() == [1, 4]
    failed = pool.map_async(fail_on_three, range(5), None, seen.append, seen.append)
    failed.wait()
    assert seen[:2] == [9, [1, 4]] and [type(each) for each in seen[2:]] == [KeyError]
    assert failed.ready() and not failed.successful()


def test_calls_from_a_callback_and_from_threads(make_pool):
    pool, seen = make_pool(), []

    def callback(x):
        seen.append(pool.map(square, range(x)))
        seen.append(pool.apply_async(square, (x,), callback=lambda _: None).get())

    pool.apply_async(square, (2,), callback=callback).get()
    assert seen == [[0, 1, 4, 9], 16]

    def work(n):
        expected = [x + n for x in range(200)]
        assert pool.map(lambda x: x + n, range(200)) == expected
        assert [pool.apply(operator.add, (x, n)) for x in range(200)] == expected

    with concurrent.futures.ThreadPoolExecutor(6) as threads:
        list(threads.map(work, range(12)))


def test_an_error_keeps_its_type_and_names_the_item(make_pool):
    with pytest.raises(KeyError, match="three") as caught:
        make_pool().map(fail_on_three, range(5))
    assert "item 3 (3) of `fail_on_three`" in caught.value.__notes__[0]
    assert "worker" in caught.value.__notes__[0]
    assert caught.traceback[-1].name == "fail_on_three"


def test_map_raises_at_once_and_running_items_finish(make_pool, flag):
    pool, running, gate, ran = make_pool(), flag(), flag(), flag()

    def task(index):
        ran.set()
        if index == 0:
            running.set()
            gate.wait()
            return "finished"
        running.wait()
        raise ValueError(index)

    with pytest.raises(ValueError, match="1"):
        pool.map(task, range(100))
    gate.set()
    assert wait_until(pool.salvage) == {0: "finished"}
    assert len(ran.pids()) == 2


def test_return_exceptions(make_pool):
    pool = make_pool()
    for results in (
        pool.map(fail_on_three, range(5), return_exceptions=True),
        list(pool.imap(fail_on_three, range(5), return_exceptions=True)),
        [pool.apply(fail_on_three, (x,), return_exceptions=True) for x in range(5)],
    ):
        assert isinstance(results.pop(3), KeyError) and results == [0, 1, 2, 4]


@pytest.mark.parametrize("fault", ["raise", "exit", "hang"])
def test_retries(make_pool, flag, fault):
    never = flag()

    def flaky(tries):
        tries.set()
        if len(tries.pids()) < 3:
            {"raise": lambda: 1 / 0, "exit": lambda: os._exit(1), "hang": never.wait}[fault]()
        return "done"

    pool, enough, too_few = make_pool(), flag(), flag()
    timeout = 0.5 if fault == "hang" else None
    assert pool.map(flaky, [enough], retries=2, task_timeout=timeout) == ["done"]
    with pytest.raises((ZeroDivisionError, mpnb.WorkerDied, mpnb.TaskTimeout)):
        pool.apply(flaky, (too_few,), retries=1, task_timeout=timeout)
    assert (len(enough.pids()), len(too_few.pids())) == (3, 2)


def test_imap_raises_in_turn_and_goes_on(make_pool):
    pool = make_pool()
    results = pool.imap(fail_on_three, range(5))
    assert list(itertools.islice(results, 3)) == [0, 1, 2]
    with pytest.raises(KeyError):
        next(results)
    assert list(results) == [4]
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(pool.imap(lambda _: next(iter(())), range(3)))


def test_imap_raises_its_generators_error_after_the_results(make_pool):
    def source():
        yield from (1, 2)
        raise OSError("no more")

    results = make_pool().imap(square, source())
    assert [next(results), next(results)] == [1, 4]
    with pytest.raises(OSError, match="no more"):
        next(results)


def test_imap_flows_while_its_generator_waits(make_pool):
    taken = threading.Semaphore(0)

    def source():
        for x in range(5):
            yield x
            assert taken.acquire(timeout=30)

    for x, result in enumerate(make_pool().imap(square, source())):
        assert result == x * x
        taken.release()


@pytest.mark.parametrize(("size", "limit"), [(1, 70_000), (8 << 20, 60)])
def test_imap_reads_a_bounded_way_ahead_of_a_slow_reader(make_pool, size, limit):
    pool, source = make_pool(), itertools.count()
    results = pool.imap(lambda x: bytes(size), source)
    for _ in range(10):
        assert len(next(results)) == size

    call = results._job

    def stalled():
        job = pool.status().jobs[-1]
        assert job.done < limit
        return not job.running and not call.outstanding

    wait_until(stalled)
    del results
    wait_until(lambda: not pool.status().busy)
    assert next(source) < limit


def test_close_and_join_finish_an_unread_imap(make_pool):
    pool = make_pool()
    results = pool.imap(square, range(100_000))
    pool.close()
    pool.join()
    assert list(results) == [x * x for x in range(100_000)]
    with pytest.raises(ValueError, match="not running"):
        pool.map(square, [1])


def test_with_waits_for_background_work_and_its_callbacks(make_pool):
    seen = []
    with make_pool() as pool:
        workers = pids(pool)

        def more(_):
            pool.map_async(square, [4], callback=seen.append)

        pool.apply_async(time.sleep, (0.1,), callback=more)
    assert seen == [[16]]
    assert all(map(is_gone, workers))


def test_with_does_not_wait_for_abandoned_work(make_pool):
    with make_pool() as pool:
        stream = pool.imap(time.sleep, [0, 3600])
        next(stream)
        result = pool.apply_async(time.sleep, (3600,))
        with pytest.raises(multiprocessing.TimeoutError):
            result.get(0.01)
        with pytest.raises(multiprocessing.TimeoutError):
            stream.next(0.01)
    for step in (result.get, stream.next):
        with pytest.raises(mpnb.CancelledError, match="`with`"):
            step()


def test_leaving_with_by_an_exception_terminates(make_pool):
    with pytest.raises(KeyError), make_pool() as pool:
        result = pool.apply_async(time.sleep, (3600,))
        raise KeyError
    with pytest.raises(mpnb.CancelledError, match="terminated"):
        result.get()
    assert all(map(is_gone, pids(pool)))


def test_a_dropped_pool_finishes_its_work_and_ends(cluster):
    pool = mpnb.Pool(2, cluster=cluster)
    workers, result = pids(pool), pool.map_async(time.sleep, [0.05] * 4)
    del pool
    assert result.get() == [None] * 4
    wait_until(lambda: all(map(is_gone, workers)))


def test_initializer_and_maxtasksperchild(make_pool, flag):
    started = flag()
    pool = make_pool(2, started.set, (), 1)
    owners = pool.map(lambda _: os.getpid(), range(6))
    assert len(set(owners)) == 6 and set(owners) <= set(started.pids())
    assert len(set(pool.map(lambda _: os.getpid(), range(6), 3))) == 2


def test_cancel_and_partial(make_pool, flag):
    pool, stuck, gate = make_pool(), flag(), flag()
    other = pool.apply_async(gate.wait)
    result = pool.map_async(lambda x: stuck.set_and_hang() if x == 3 else x, range(9))
    [pid] = stuck.wait()
    wait_until(lambda: result.partial() == {0: 0, 1: 1, 2: 2})
    assert result.cancel() and result.cancelled() and not result.cancel()
    with pytest.raises(mpnb.CancelledError):
        result.get()
    wait_until(lambda: is_gone(pid))
    gate.set()
    assert other.get() and result.partial() == pool.salvage() == {0: 0, 1: 1, 2: 2}


def test_cancelling_one_call_keeps_the_others(make_pool, flag):
    pool, stuck, ran = make_pool(1), flag(), flag()

    def task(x):
        return stuck.set_and_hang() if x == 500 else ran.set() if x == 501 else x

    results = [pool.apply_async(task, (x,)) for x in range(1000)]
    stuck.wait()
    assert results.pop(501).cancel() and results.pop(500).cancel()
    assert [each.get() for each in results] == [*range(500), *range(502, 1000)]
    assert not ran.pids()


@pytest.mark.parametrize("chunksize", [None, 4])
def test_task_timeout_stops_only_the_slow_item(make_pool, chunksize):
    results = make_pool().map(
        time.sleep, [0, 0, 3600, 0, 0], chunksize, task_timeout=1, return_exceptions=True
    )
    error = results.pop(2)
    assert isinstance(error, mpnb.TaskTimeout) and "item 2" in str(error)
    assert results == [None] * 4


def test_await(make_pool):
    pool = make_pool()

    async def main():
        results = await asyncio.gather(pool.apply_async(square, (3,)), pool.map_async(square, [2]))
        with pytest.raises(KeyError):
            await pool.apply_async(fail_on_three, (3,))
        return results

    assert asyncio.run(main()) == [9, [4]]


def test_resize_broadcast_and_worker(make_pool, flag):
    def who():
        me = mpnb.worker()
        return me.index, me.count, me.device

    pool, cpu = make_pool(1), torch.device("cpu")
    assert pool.broadcast(who) == [(0, 1, cpu)]
    pool.resize(2)
    assert pool.broadcast(who) == [(0, 2, cpu), (1, 2, cpu)]
    assert pool.broadcast(os.getpid) == pids(pool)
    running, gate = flag(), flag()
    result = pool.map_async(lambda x: running.set() or (gate.wait() and x), range(4))
    running.wait(2)
    pool.resize(1)
    gate.set()
    assert result.get() == [0, 1, 2, 3]
    wait_until(lambda: len(pids(pool)) == 1)
    assert pool.broadcast(operator.add, 1, 2) == [3]


def test_restart(make_pool, flag):
    pool, stuck = make_pool(), flag()
    before, result = pids(pool), pool.apply_async(stuck.set_and_hang)
    stuck.wait()
    pool.restart()
    assert not set(before) & set(pids(pool)) and all(map(is_gone, before))
    with pytest.raises(mpnb.CancelledError, match="restart"):
        result.get()
    assert pool.map(square, [2]) == [4]


def test_executor(make_pool, flag):
    pool, running, gate = make_pool(1), flag(), flag()
    with pool.executor() as executor:
        assert list(executor.map(pow, [2, 3], [3, 2])) == [8, 9]
        assert isinstance(executor.submit(fail_on_three, x=3).exception(), KeyError)
        first = executor.submit(lambda: running.set() or gate.wait())
        second = executor.submit(square, 2)
        running.wait()
        assert second.cancel() and not first.cancel()
        gate.set()
        assert not concurrent.futures.wait([first, second], 30).not_done
    with pytest.raises(RuntimeError, match="shutdown"):
        executor.submit(square, 2)
    assert pool.apply(square, (2,)) == 4


def draw(_):
    return random.random(), np.random.random(), torch.rand(1).item()


def test_workers_draw_different_numbers(make_pool):
    first, second = make_pool().broadcast(draw, 0)
    assert all(a != b for a, b in zip(first, second, strict=True))


def test_a_seed_gives_the_same_results_for_any_schedule(make_pool):
    def run(workers, chunksize, seed, pause):
        pool = make_pool(workers, seed=seed)
        results = pool.map(draw, range(40), chunksize) + list(pool.imap(draw, range(9), chunksize))
        for _ in range(3):
            results.append(pool.apply_async(draw, (0,)).get() if pause else pool.apply(draw, (0,)))
            pool.broadcast(int) if pause else None
        pool.terminate()
        return results

    results = run(1, None, 7, False)
    assert results == run(2, 3, 7, True) != run(2, 3, 8, True)
    assert len({number for each in results for number in each}) == 3 * len(results)


def test_threads(make_pool):
    def counts():
        import threadpoolctl

        libraries = {each["num_threads"] for each in threadpoolctl.threadpool_info()}
        return libraries | {torch.get_num_threads(), int(os.environ["OMP_NUM_THREADS"])}

    assert make_pool(1, threads=2).apply(counts) == {2}
    assert make_pool(2, threads=1).apply(counts) == {1}


def test_workers_may_start_children(make_pool):
    def task():
        with mpnb.Pool(1) as inner:
            nested = inner.map(lambda x: x + 1, [1, 2])
        return nested, subprocess.check_output(["echo", "hi"])

    assert make_pool(1).apply(task) == ([2, 3], b"hi\n")


def test_status_is_an_immutable_snapshot(make_pool, flag):
    pool, running, gate = make_pool(1), flag(), flag()

    def task(item):
        for _ in mpnb.track(range(3), "epochs"):
            mpnb.report(loss=torch.tensor(0.5))
            running.set()
            gate.wait()

    result = pool.map_async(task, ["a", "b"])
    running.wait()
    wait_until(lambda: pool.status().workers[0].curves)
    status = pool.status()
    [worker], [job] = status.workers, status.jobs
    assert (worker.state, worker.item, worker.item_repr) == ("running", 0, "'a'")
    assert [(bar.label, bar.done, bar.total) for bar in worker.tracks] == [("epochs", 0, 3)]
    assert (worker.curves[0].name, worker.curves[0].points[0][1]) == ("loss", 0.5)
    assert (job.name, job.total, job.done, job.running, job.state) == ("task", 2, 0, 1, "running")
    gate.set()
    result.get()
    assert (pool.status().jobs[0].done, pool.status().jobs[0].state, job.done) == (2, "done", 0)
    with pytest.raises(dataclasses.FrozenInstanceError):
        worker.pid = 1


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda pool: pool.map(square, [1], 0), ValueError, "chunksize must be at least 1"),
        (lambda pool: pool.imap(square, [1], 1.5), TypeError, "chunksize must be an integer"),
        (lambda pool: pool.map(square, [1], task_timeout=0), ValueError, "task_timeout"),
        (lambda pool: pool.apply(square, (1,), retries=-1), ValueError, "retries"),
        (lambda pool: pool.map(5, [1]), TypeError, "must be callable"),
        (lambda pool: pool.imap(square, 5), TypeError, "not iterable"),
        (lambda pool: pool.apply_async(square, (1,), callback=5), TypeError, "callback"),
        (lambda pool: pool.resize(0), ValueError, "at least 1"),
        (lambda pool: pool.join(), ValueError, "still running"),
        (lambda pool: mpnb.Pool(100_000), ValueError, "above the limit of"),
        (lambda pool: mpnb.Pool(1, threads=0), ValueError, "threads"),
        (lambda pool: mpnb.Pool(1, devices=["gpu"]), ValueError, "not a torch device"),
        (lambda pool: mpnb.Pool(1, devices=[99]), ValueError, "cuda:99"),
        (lambda pool: mpnb.preload("no_such_module"), ModuleNotFoundError, "no_such_module"),
    ],
)
def test_bad_arguments(pool, call, error, words):
    with pytest.raises(error, match=words):
        call(pool)
    assert pool.map(square, [2]) == [4]


def test_quick_applies_do_all_that_slow_ones_do(pool, capsys):
    """After a few quick calls the caller talks to the worker itself."""

    def task(kind):
        if kind == "print":
            print("from python")
        elif kind == "write":
            os.write(1, b"from C\n")
        elif kind == "exit":
            os._exit(5)
        return {"slow": lambda: time.sleep(0.05), "list": list, "raise": {}.popitem}.get(
            kind, str
        )()

    def after_quick_calls(kind):
        assert [pool.apply(task, ("quick",)) for _ in range(50)] == [""] * 50
        return pool.apply(task, (kind,))

    assert (after_quick_calls("slow"), after_quick_calls("list")) == (None, [])
    for kind, text in (("print", "from python\n"), ("write", "from C\n")):
        after_quick_calls(kind)
        assert capsys.readouterr().out == text
    with pytest.raises(KeyError):
        after_quick_calls("raise")
    with pytest.raises(mpnb.WorkerDied, match=r"task\('exit'\)"):
        after_quick_calls("exit")
    jobs = pool.status().jobs
    assert (sum(job.done for job in jobs), sum(job.failed for job in jobs)) == (304, 2)


def test_flat_dicts_are_copied_for_each_item_and_result(pool):
    shared = {"count": 0}

    def task(item):
        item["count"] += 1
        shared["count"] = item["count"], os.urandom(8)
        shared["count"] = repr(shared["count"])
        return shared

    results = pool.map(task, [{"count": 0}] * 5000)
    assert len({each["count"] for each in results}) == 5000
    assert all(each["count"].startswith("(1, ") for each in results)


def test_imap_takes_an_iterable_whose_length_is_unknown(pool):
    class Loader:
        def __len__(self):
            raise TypeError("no length")

        def __iter__(self):
            return iter([1, 2])

    assert list(pool.imap(square, Loader())) == [1, 4]


def test_imap_stops_reading_ahead_when_items_grow(pool):
    read = itertools.count()

    def source():
        yield from range(100_000)
        while True:
            next(read)
            yield bytes(8 << 20)

    results = pool.imap(bool, source())
    assert sum(itertools.islice(results, 100_001)) == 100_000
    wait_until(lambda: results._job.changed and results._job.is_idle())
    assert next(read) < 100


def test_a_callback_may_wait_for_a_future(pool):
    executor, seen = pool.executor(), []
    pool.apply_async(int, callback=lambda _: seen.append(executor.submit(abs, -1).result(30))).get()
    assert seen == [1]


def test_salvage_is_never_of_an_older_map(pool):
    pool.resize(1)
    with pytest.raises(KeyError):
        pool.map(fail_on_three, range(5))
    assert pool.salvage() == {0: 0, 1: 1, 2: 2}
    lock = threading.Lock()
    with pytest.raises(mpnb.SerializationError):
        pool.map(lambda _: lock, range(5))
    assert pool.salvage() == {}


def test_a_clean_exit_loses_nothing_that_the_workers_were_writing(tmp_path):
    def set_up():
        import sys

        sys.stdout = (tmp_path / "log").open("w")

    def task():
        print("logged")
        threading.Timer(0.05, (tmp_path / "saved").touch).start()

    with mpnb.Pool(1, set_up) as pool:
        pool.apply(task)
    assert (tmp_path / "log").read_text() == "logged\n" and (tmp_path / "saved").exists()


def test_a_large_global_is_fresh_however_often_it_has_been_seen_unchanged(pool):
    table = np.zeros(1 << 20)

    def look(index):
        return float(table[index])

    for value, index in enumerate((0, 500_000, -1, 500_001), 1):
        assert [pool.apply(look, (index,)) for _ in range(6)] == [0] * 6
        table[index] = value
        assert pool.apply(look, (index,)) == value


class Vocabulary(dict):
    """Large, and counts how often it has been unpickled in this process."""

    loads = 0

    def __init__(self):
        super().__init__((f"word{index}", [index]) for index in range(1000))
        self.name = "vocabulary"

    def __setstate__(self, state):
        Vocabulary.loads += 1


@pytest.mark.parametrize("how", ["starmap", "starmap_async", "dicts", "partial"])
def test_a_large_object_in_every_item_is_not_unpickled_for_each(make_pool, how):
    def look_up(vocabulary, words):
        return vocabulary[words[0]][0], Vocabulary.loads

    pool, vocabulary = make_pool(), Vocabulary()
    items = [[f"word{index}"] for index in range(1000)]
    if how == "partial":
        results = pool.map(functools.partial(look_up, vocabulary), items)
    elif how == "dicts":
        items = [{"words": words, "vocabulary": vocabulary} for words in items]
        results = pool.map(lambda item: look_up(**item), items)
    else:
        results = getattr(pool, how)(look_up, [(vocabulary, words) for words in items])
    numbers, loads = zip(*(results.get() if "async" in how else results), strict=True)
    assert numbers == tuple(range(1000)) and max(loads) < 10


def test_a_large_object_that_tasks_change_is_fresh_for_each(pool):
    def grow(vocabulary, _):
        vocabulary["word0"].append(0)
        return len(vocabulary["word0"])

    def gradient(net, _):
        net(torch.ones(1)).backward()
        return net[-1].bias.grad.item()

    vocabulary = Vocabulary()
    net = torch.nn.Sequential(*[torch.nn.Linear(1, 1) for _ in range(20)])
    for task, large, expected in ((grow, vocabulary, 2), (gradient, net, 1)):
        assert pool.map(functools.partial(task, large), range(50)) == [expected] * 50
        assert pool.starmap(task, [(large, index) for index in range(50)]) == [expected] * 50


def test_an_argument_inside_a_large_common_one_stays_inside_it(pool):
    vocabulary = Vocabulary()
    items = [(vocabulary, word, vocabulary[word]) for word in list(vocabulary)[:20]]
    assert all(pool.starmap(lambda whole, word, entry: whole[word] is entry, items))
