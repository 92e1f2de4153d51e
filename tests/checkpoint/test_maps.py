"""Each kind of map with a checkpoint, locally and on a cluster."""

import dataclasses
import itertools
import os
import random
import sys
import threading
import types

import numpy as np
import pytest
import torch

import mpnb


@pytest.fixture(scope="module")
def pool(cluster):
    with mpnb.Pool(2, cluster=cluster, show=False) as pool:
        yield pool


@pytest.fixture(scope="module")
def local_pool(no_leaks):
    with mpnb.Pool(2, show=False) as pool:
        yield pool


def states(pool):
    return [row["state"] for row in pool.table()]


def stamped(x):
    """The stamp tells one run from another."""
    return x, os.urandom(8)


MAPS = {
    "map": lambda pool, items, **how: pool.map(stamped, items, **how),
    "chunks": lambda pool, items, **how: pool.map(stamped, items, 3, **how),
    "map_async": lambda pool, items, **how: pool.map_async(stamped, items, **how).get(),
    "starmap": lambda pool, items, **how: pool.starmap(stamped, zip(items), **how),
    "starmap_async": lambda pool, items, **how: pool.starmap_async(
        stamped, zip(items), **how
    ).get(),
    "imap": lambda pool, items, **how: list(pool.imap(stamped, iter(items), 2, **how)),
    "imap_unordered": lambda pool, items, **how: sorted(pool.imap_unordered(stamped, items, **how)),
}


@dataclasses.dataclass(order=True)
class Point:
    x: int


@pytest.mark.parametrize("make", [int, Point, lambda x: [x, {x}]], ids=["int", "record", "packed"])
@pytest.mark.parametrize("kind", MAPS)
def test_only_the_missing_items_run(pool, tmp_path, kind, make):
    first = MAPS[kind](pool, [make(x) for x in (1, 2, 5, 9)], checkpoint=tmp_path)
    second = MAPS[kind](pool, [make(x) for x in range(10)], checkpoint=tmp_path)
    assert [x for x, _ in second] == [make(x) for x in range(10)]
    assert [second[x] for x in (1, 2, 5, 9)] == first
    assert states(pool) == ["restored" if x in (1, 2, 5, 9) else "done" for x in range(10)]
    assert MAPS[kind](pool, [make(x) for x in range(10)], checkpoint=tmp_path) == second
    assert MAPS[kind](pool, [], checkpoint=tmp_path) == []


def draw(_):
    return random.random(), np.random.rand(), torch.rand(()).item()


def test_equal_items_are_separate_entries_whose_seeds_come_from_their_keys(pool, tmp_path):
    two = pool.map(draw, ["a", "a"], checkpoint=tmp_path / "one")
    more = pool.map(draw, ["b", "a", "a", "a"], checkpoint=tmp_path / "one")
    assert more[1:3] == two
    assert len({number for numbers in more for number in numbers}) == 12
    assert pool.map(draw, "aaab", checkpoint=tmp_path / "two") == [*more[1:], more[0]]
    assert pool.map(draw, "aa", checkpoint=tmp_path / "one", seed=1) != two
    assert states(pool) == ["done", "done"]


def reporter(x):
    for step in range(3):
        mpnb.report(loss=x / (step + 1), odd=float("inf"))
    return x


def test_reported_numbers_and_times_are_restored(pool, tmp_path):
    pool.map(reporter, [3, 6], checkpoint=tmp_path)
    ran = pool.table()
    pool.map(reporter, [3, 6], checkpoint=tmp_path)
    assert pool.table() == [row | {"state": "restored", "worker": None} for row in ran]
    job = pool.status().jobs[-1]
    assert (job.done, job.restored) == (2, 2)
    assert job.items[1].curves[0].points == ((0, 6), (1, 3), (2, 2))


def fails_until(path, x):
    if x == 1 and not os.path.exists(path):
        raise KeyError(x)
    return x


def test_a_failure_is_not_stored(pool, tmp_path):
    items = [(str(tmp_path / "mended"), x) for x in range(3)]
    got = pool.starmap(fails_until, items, checkpoint=tmp_path, return_exceptions=True, retries=1)
    assert [type(each) for each in got] == [int, KeyError, int]
    (tmp_path / "mended").touch()
    assert pool.starmap(fails_until, items, checkpoint=tmp_path) == [0, 1, 2]
    assert states(pool) == ["restored", "done", "restored"]


def views(n):
    base = torch.arange(float(n), requires_grad=True).detach()
    return base, base[1:], np.ones(n), torch.nn.Linear(2, 1), lambda x: x + n


@pytest.mark.parametrize("n", [3, 100_000])
def test_a_restored_result_is_like_a_new_one(pool, tmp_path, n):
    [(_, _, _, first, _)] = pool.map(views, [n], checkpoint=tmp_path)
    [(base, tail, array, model, add)] = pool.map(views, [n], checkpoint=tmp_path)
    assert states(pool) == ["restored"]
    array += 1
    assert (array.sum(), add(1), tail[0]) == (2 * n, n + 1, 1)
    assert torch.equal(model.weight, first.weight)
    if n > 3:
        base += 1
        assert tail[0] == 2


def test_endless_input_is_restored_as_it_is_read(local_pool, tmp_path):
    first = local_pool.map(stamped, range(300), checkpoint=tmp_path)
    results = local_pool.imap(stamped, itertools.count(), checkpoint=tmp_path)
    assert list(itertools.islice(results, 310))[:300] == first
    results.cancel()


def increment(tensor):
    return tensor.add_(1).sum().item()


@pytest.mark.parametrize("run", [mpnb.Pool.map, lambda *a, **k: next(mpnb.Pool.imap(*a, **k))])
def test_writing_to_an_argument_is_refused(pool, tmp_path, run):
    tensor = torch.zeros(3)
    with pytest.raises(ValueError, match="`increment` wrote to a tensor in its arguments"):
        run(pool, increment, [tensor], checkpoint=tmp_path, return_exceptions=True)
    assert (tensor.sum(), len(mpnb.Checkpoint(tmp_path))) == (0, 0)


SHARED = {
    "tensor": lambda path: mpnb.share(torch.zeros(3)),
    "array": lambda path: mpnb.share(np.zeros(3)),
    "memmap": lambda path: np.memmap(path / "numbers", "f4", "w+", shape=3),
}


@pytest.mark.parametrize("kind", SHARED)
def test_shared_memory_may_be_read_but_not_written(local_pool, tmp_path, kind):
    shared = SHARED[kind](tmp_path)

    def write(index, into=shared):
        into[index] += 1

    def read(index):
        return float(shared[index])

    assert local_pool.map(read, [0], checkpoint=tmp_path) == [0]
    for item in (0,), (0, shared[1:]):
        with pytest.raises(ValueError, match=r"the shared memory in the \w+ was written to"):
            local_pool.starmap(write, [item], checkpoint=tmp_path)
    assert local_pool.map(read, [0], checkpoint=tmp_path) == [1]
    assert len(mpnb.Checkpoint(tmp_path)) == 2


@pytest.mark.parametrize("make", [mpnb.Queue, mpnb.Event, mpnb.Pipe, lambda: mpnb.RawValue("i")])
def test_a_queue_or_the_like_is_refused_before_anything_runs(local_pool, tmp_path, make):
    primitive = make()
    with pytest.raises(ValueError, match=r"the function holds a .* can't be stored"):
        local_pool.map(lambda _: primitive, [0], checkpoint=tmp_path)
    with pytest.raises(ValueError, match="the item holds a"):
        local_pool.map(id, [0, [primitive]], checkpoint=tmp_path)
    assert len(mpnb.Checkpoint(tmp_path)) == 0


def test_a_queue_from_the_initializer_is_refused(tmp_path):
    with mpnb.Pool(1, id, (mpnb.Queue(),)) as pool:
        assert pool.map(abs, [-1]) == [1]
        with pytest.raises(ValueError, match="the set-up `id` has run in the workers"):
            pool.map(abs, [-1], checkpoint=tmp_path)


def test_what_cannot_travel_or_be_stored_says_so(local_pool, tmp_path):
    lock = threading.Lock()
    with pytest.raises(mpnb.SerializationError, match=r"item 0 .* can't be stored"):
        local_pool.map(lambda _: mpnb.Lock(), [0], checkpoint=tmp_path)
    assert list(local_pool.salvage()) == [0]
    with pytest.raises(mpnb.SerializationError, match="`lock`"):
        local_pool.map(lambda _: lock.locked(), [0], checkpoint=tmp_path)


@pytest.mark.parametrize(
    ("value", "error"), [(True, TypeError), (b"a", TypeError), ("", ValueError)]
)
def test_a_checkpoint_is_a_path(local_pool, value, error):
    with pytest.raises(error, match="path of a folder"):
        local_pool.map(abs, [1], checkpoint=value)


def test_apply_takes_no_checkpoint(local_pool, tmp_path):
    with pytest.raises(TypeError, match="only maps take `checkpoint`"):
        local_pool.apply(abs, (1,), checkpoint=tmp_path)


def test_a_module_whose_file_is_gone_does_not_stop_other_calls(pool, tmp_path, monkeypatch):
    gone = types.ModuleType("gone")
    gone.__file__ = str(tmp_path / "gone.py")
    monkeypatch.setitem(sys.modules, "gone", gone)
    for _ in range(2):
        assert pool.map(abs, [-1], checkpoint=tmp_path / "runs") == [1]
    assert states(pool) == ["restored"]
