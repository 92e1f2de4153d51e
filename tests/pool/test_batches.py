"""However items and results are packed and batched, a task can't tell."""

import collections
import copy
import dataclasses
import functools
import operator
import os
import pathlib
import pickle
import signal

import numpy as np
import pytest
import torch

import mpnb
from mpnb._pickling.encoder import Encoder, Travel, unpack
from mpnb._pickling.plain import NOT_PLAIN, all_plain, plain

MANY = 3000  # Enough for batches of every size.


def calls(pool):
    return {
        "map": pool.map,
        "chunks": lambda task, items: pool.map(task, items, 7),
        "map_async": lambda task, items: pool.map_async(task, items).get(),
        "imap": lambda task, items: list(pool.imap(task, items)),
    }


HOW = pytest.mark.parametrize("how", ["map", "chunks", "map_async", "imap"])


@HOW
def test_objects_of_many_kinds_come_back_equal(make_pool, how):
    @dataclasses.dataclass
    class Config:
        lr: float
        layers: list

    @dataclasses.dataclass
    class Late:
        config: Config

    Point = collections.namedtuple("Point", "x y")
    others = [
        None,
        b"b",
        bytearray(b"a"),
        [],
        Point(1, 2),
        pathlib.Path("a"),
        {1},
        Config,
        {1: [2]},
    ]
    items = [Config(index, [index]) for index in range(MANY)]
    items += [*others, Late(items[0]), np.float32(0.1), np.bool_(True), np.datetime64("2020")] * 100
    results = calls(make_pool())[how](lambda x: x, items)
    assert results == items and list(map(type, results)) == list(map(type, items))


@HOW
@pytest.mark.parametrize("item", [[0], {"a": 0}, {"a": [0]}, [[0]]], ids=str)
def test_items_share_nothing_with_each_other(make_pool, how, item):
    def spoil(value):
        before = repr(value)
        for part in (*(value.values() if isinstance(value, dict) else value), value):
            getattr(part, "clear", int)()
        return before

    run = calls(make_pool())[how]
    for items in ([item] * MANY, [copy.copy(item) for _ in range(MANY)]):
        assert run(spoil, items) == [repr(item)] * MANY


def test_an_object_that_is_twice_in_an_item_or_result_stays_one(make_pool):
    def twice(pair):
        return pair[0] is pair[1], pair[0], pair[0]

    results = make_pool().map(twice, [([index],) * 2 for index in range(MANY)])
    assert all(same and first is second for same, first, second in results)


@pytest.mark.parametrize("make", [list, lambda xs: [xs], lambda xs: {0: xs[0]}, torch.tensor])
def test_a_result_is_taken_before_the_next_item_changes_it(make_pool, make):
    kept = make([0])

    def overwrite(index):
        (kept[0] if isinstance(kept[0], list) else kept)[0] = index
        return kept

    results = make_pool().map(overwrite, range(MANY))
    assert list(map(repr, results)) == [repr(make([index])) for index in range(MANY)]


@pytest.mark.parametrize("side", ["argument", "result"])
def test_a_class_that_cannot_be_loaded_fails_only_its_own_items(pool, side):
    def enter():
        import fractions

        kind = type("OnlyHere", (), {"__module__": "fractions"})
        return vars(fractions).setdefault("OnlyHere", kind)

    def make(index):
        return {"value": [enter() if index % 100 < 90 else None]}

    try:
        if side == "argument":
            results = pool.map(len, list(map(make, range(MANY))), return_exceptions=True)
        else:
            results = pool.map(make, range(MANY), return_exceptions=True)
    finally:
        vars(__import__("fractions")).pop("OnlyHere", None)
        pool.restart()
    failed = [isinstance(each, mpnb.SerializationError) for each in results]
    assert failed == [index % 100 < 90 for index in range(MANY)]
    assert "OnlyHere" in str(results[2000])


def test_a_death_while_an_item_is_unpickled_is_blamed_on_that_item(make_pool):
    class Fatal:
        def __reduce__(self):
            return os._exit, (3,)

    items = [[np.ones(1)] for _ in range(MANY)]
    items[2000].append(Fatal())
    results = make_pool().map(len, items, return_exceptions=True)
    assert "while running item 2000" in str(results[2000])
    assert results[2001:] == [1] * (MANY - 2001)


def test_a_dict_is_plain_only_if_its_keys_and_values_are():
    holder = type("Holder", (), {})()
    holder.part = {1}
    for spoiled in ({"a": 1, frozenset(): 1}, {"a": 1, "b": {1}}, vars(holder)):
        assert plain(spoiled) is NOT_PLAIN and not all_plain([{"a": 1}, spoiled])


def test_a_large_object_leaves_the_encoder_no_larger():
    encoder = Encoder(Travel.RETURNED)
    before = encoder.__sizeof__()
    encoder.pack([[index] for index in range(100_000)])
    assert encoder.__sizeof__() < before + 100_000


@pytest.mark.parametrize("order", [1, -1])
def test_a_small_result_stays_tied_to_its_views_and_storage(order):
    whole = torch.arange(6.0)
    parts = [whole, whole[2:], whole.view(2, 3), whole.untyped_storage()]
    whole, tail, table, storage = unpack(Encoder(Travel.RETURNED).pack(parts[::order]))[::order]
    whole += 1
    assert tail[0] == table[0, 2] == 3 and storage.data_ptr() == whole.data_ptr()


ARRAYS = {
    "numbers": np.arange(MANY, dtype=np.float32),
    "rows": np.arange(3 * MANY).reshape(-1, 3),
    "columns": np.arange(3 * MANY).reshape(3, -1).T,
    "every other": np.arange(6 * MANY).reshape(-1, 3)[::2, ::-1],
    "read-only": np.broadcast_to(np.arange(3), (MANY, 3)),
    "big-endian": np.arange(2 * MANY, dtype=">i2").reshape(-1, 2),
    "strings": np.array(["a", "bc"] * 50),
    "long rows": np.ones((40, 1000)),
    "empty": np.ones((0, 3)),
}


@HOW
@pytest.mark.parametrize("name", ARRAYS)
def test_a_map_over_an_array_gives_each_task_its_own_item(pool, how, name):
    def describe(item):
        description = type(item), item.dtype, item.tolist()
        if item.ndim:
            item[:] = 0
        return description

    array = ARRAYS[name]
    expected = [(type(item), item.dtype, item.tolist()) for item in array]
    assert calls(pool)[how](describe, array) == expected
    assert array.tolist() == [each[2] for each in expected]


def test_a_map_over_a_shared_array_writes_to_it(pool):
    array = mpnb.share(np.zeros((MANY, 2)))
    pool.map(lambda row: row.fill(1), array)
    assert array.all()


def test_a_background_map_takes_an_array_or_a_list_at_the_call(make_pool, flag):
    pool, gate, array, numbers = make_pool(1), flag(), np.ones((50, 2)), [1] * 50
    pool.apply_async(gate.wait)
    jobs = pool.map_async(np.sum, array), pool.map_async(abs, numbers)
    array[:], numbers[:] = 0, []
    gate.set()
    assert [job.get() for job in jobs] == [[2] * 50, [1] * 50]


def test_a_blocking_map_leaves_its_list_alone(make_pool):
    items = [index if index % 2 else [[index]] for index in range(MANY)]
    before = pickle.dumps(items)
    assert make_pool().map(lambda x: x, items) == items and pickle.dumps(items) == before


@pytest.mark.parametrize("make", [list, np.array])
def test_a_blocking_map_takes_its_items_at_the_call(make_pool, flag, make):
    pool, began, gate, items = make_pool(1), flag(), flag(), make(range(50))

    def task(item):
        began.set()
        gate.wait()
        return item

    def spoil(_):
        began.wait()
        items[:] = [0] * 50
        gate.set()

    pool.apply_async(int, callback=spoil)
    assert pool.map(task, items) == list(range(50))


@pytest.mark.parametrize("chunksize", [1, 3])
def test_quick_chunks_stay_whole_and_a_death_costs_only_its_own(make_pool, chunksize):
    def task(index):
        if index == 2002:
            os.kill(os.getpid(), signal.SIGKILL)
        return os.getpid()

    results = make_pool().map(task, range(MANY), chunksize, return_exceptions=True)
    failed = [index for index, each in enumerate(results) if isinstance(each, mpnb.WorkerDied)]
    assert 2002 in failed and set(failed) <= set(range(2002 - 2002 % chunksize, 2003))
    for first in range(0, 1998, chunksize):
        assert len(set(results[first : first + chunksize])) == 1


def test_chunks_do_not_wait_behind_a_slow_one(make_pool, flag):
    met = flag()

    def meet(index):
        if index in (2000, 2002):
            met.set()
            met.wait(2)
        return os.getpid()

    owners = make_pool().map(meet, range(MANY), 2)
    assert owners[2000] == owners[2001] != owners[2002] == owners[2003]


@pytest.mark.parametrize("how", ["chunks of 1", "chunks of 10", "seeded"])
def test_a_rare_change_to_a_large_argument_stays_in_its_chunk(make_pool, how):
    def task(table, index):
        seen = table[0]
        if index % 100 == 99:
            table[0] = index
        return seen

    pool = make_pool(seed=0) if how == "seeded" else make_pool()
    function = functools.partial(task, list(range(5000)))
    results = pool.map(function, range(1000), int(how.split()[-1]) if "of" in how else None)
    assert results == [0] * 1000


def test_quick_applies_carry_any_argument_and_result(pool):
    class Unloadable:
        def __reduce__(self):
            return int, ("no number",)

    def task(rows, tensor, *, spoil=False):
        tensor += 1
        return Unloadable() if spoil else [rows, tensor * 2]

    tensor = torch.zeros(1)
    for count in range(1, 200):
        rows, doubled = pool.apply(task, ([[count]], tensor))
        assert (rows, tensor.item(), doubled.item()) == ([[count]], count, 2 * count)
    with pytest.raises(mpnb.SerializationError, match="no number"):
        pool.apply(task, ([], tensor), {"spoil": True})
    assert pool.status().jobs[-1].failed == 1


def test_a_quick_apply_under_inference_mode_gives_an_ordinary_tensor(pool):
    with torch.inference_mode():
        results = [pool.apply(torch.ones, (1,)) for _ in range(100)]
    assert not any(each.is_inference() for each in results)


def test_a_gradient_without_memory_arrives_as_zeros(pool):
    def gradient():
        x = torch.ones(5, requires_grad=True)
        (zeros,) = torch.autograd.grad(x.sgn().sum(), x)
        assert zeros._is_zerotensor()
        return zeros

    assert pool.apply(gradient).tolist() == [0] * 5


def test_every_item_gets_a_partial_that_has_made_one_trip(make_pool):
    class Traveller:
        def __init__(self):
            self.trips = 0

        def __setstate__(self, state):
            self.trips = state["trips"] + 1

    task = functools.partial(lambda traveller, _: traveller.trips, Traveller())
    assert make_pool(1).map(task, range(100)) == [1] * 100


def test_small_arrays_in_a_partial_are_never_reused(make_pool):
    def task(arrays, index):
        arrays[0][0] += index % 10 == 9
        return arrays[0][0] - (index % 10 == 9)

    arrays = [np.zeros(200), np.zeros(200)]
    assert not any(make_pool().map(functools.partial(task, arrays), range(400)))


def test_one_closure_among_the_items_is_not_sent_with_the_others(make_pool, flag):
    loaded = flag()

    class Counted:
        def __init__(self):
            self.name = "counted"

        def __setstate__(self, state):
            loaded.set()

    def closure(data):
        return lambda: data and None

    pool = make_pool(1)
    pool.map(operator.call, [closure(Counted() if i == 15 else None) for i in range(100)])
    assert len(loaded.pids()) == 1


@pytest.mark.parametrize("chunksize", [None, 1])
def test_the_pace_of_an_earlier_map_does_not_put_all_items_on_one_worker(pool, chunksize):
    pool.broadcast(int)  # Both workers have started.
    for _ in range(5):
        pool.map(abs, range(5000))
    pool.map(abs, range(2), chunksize)
    job = pool.status().jobs[-1].id
    assert [span.items for span in pool.status().spans if span.job == job] == [1, 1]
    assert len({span.worker for span in pool.status().spans if span.job == job}) == 2


def test_a_loop_over_new_partials_is_one_job(pool):
    def task(first, second, *, third, fourth):
        return first, second, third, fourth

    partials = [functools.partial(task, index, third=0, fourth=0) for index in range(50)]
    results = [pool.apply_async(each, ("b",), {"fourth": 1}) for each in partials]
    assert [each.get() for each in results] == [(index, "b", 0, 1) for index in range(50)]
    assert [job.total for job in pool.status().jobs] == [50]
    tensor = torch.zeros(1)
    pool.apply(functools.partial(torch.Tensor.add_, tensor), (1,))
    assert tensor.item() == 0


def test_an_executor_cancels_all_waiting_futures_at_once(make_pool, flag):
    executor, began, gate = make_pool(1).executor(), flag(), flag()
    running = executor.submit(lambda: (began.set(), gate.wait()))
    began.wait()
    waiting = [executor.submit(abs, index) for index in range(2000)]
    executor.shutdown(wait=False, cancel_futures=True)
    assert all(each.cancelled() for each in waiting) and not running.done()
    gate.set()
    executor.shutdown()
    assert running.exception() is None


@pytest.mark.parametrize("odd", [[], "text", np.float32(1), lambda: 0, True, None])
def test_one_odd_item_among_many_numbers_is_its_own(make_pool, odd):
    def kind_of(item):
        if type(item) is list:
            item.append(0)
            return len(item)
        return type(item).__name__

    items = [odd if index % 10_000 == 9000 else index for index in range(100_000)]
    items[9001::10_000] = [odd] * 10
    expected = [kind_of(copy.copy(item)) for item in items]
    assert make_pool().map(kind_of, items) == expected
