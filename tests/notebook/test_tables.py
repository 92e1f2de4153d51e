"""A large container is checked without being pickled, and no change to it is missed."""

import collections
import ctypes
import functools
import os
import pickle
import threading
import types

import numpy as np
import pandas as pd
import pytest

from mpnb._compat import containers
from mpnb._notebook.units import Unit

SIZES = [1000, 100_000]  # Compared, and watched by the kernel where it can.


class Size:
    pass


def words(size):
    return [f"word{index}" for index in range(size)]


def numbered(size):
    return dict(zip(words(size), range(size), strict=True))


def settled(value):
    unit = Unit(value, {})
    assert all(unit.matches(value) for _ in range(6))
    return unit


def rename_last(mapping):
    mapping["other"] = mapping.popitem()[1]


def reshape(array):
    array.resize(array.shape[::-1], refcheck=False)


CHANGES = {
    "list item": (words, lambda xs: xs.__setitem__(len(xs) // 2, "other")),
    "list first": (words, lambda xs: xs.__setitem__(0, "other")),
    "list last": (words, lambda xs: xs.__setitem__(-1, "other")),
    "list append": (words, lambda xs: xs.append("other")),
    "list pop": (words, list.pop),
    "list clear": (words, list.clear),
    "list order": (words, list.reverse),
    "equal number": (lambda n: [999] * n, lambda xs: xs.__setitem__(500, 999.0)),
    "new at the same address": (
        lambda n: [index + 0.5 for index in range(n)],
        lambda xs: [xs.__setitem__(500, new and new + len(xs)) for new in (None, 0.25)],
    ),
    "dict value": (numbered, lambda d: d.update(word500=-1)),
    "dict key": (numbered, rename_last),
    "dict order": (numbered, lambda d: d.update(word0=d.pop("word0"))),
    "dict growth": (numbered, lambda d: d.update(dict.fromkeys(range(len(d))))),
    "set": (lambda n: set(words(n)), lambda s: s.symmetric_difference_update({"word5", "other"})),
    "counter": (lambda n: collections.Counter(words(n)), lambda c: c.update(["word500"])),
    "factory": (
        lambda n: collections.defaultdict(int, numbered(n)),
        lambda d: setattr(d, "default_factory", list),
    ),
    "object array": (lambda n: np.array(words(n), object), lambda a: a.put(500, "other")),
    "array shape": (lambda n: np.array(words(n), object).reshape(2, -1).copy(), reshape),
    "frame": (
        lambda n: pd.DataFrame({"word": pd.Series(words(n), dtype=object)}),
        lambda frame: frame.iat.__setitem__((500, 0), "other"),
    ),
    "inside an object": (
        lambda n: types.SimpleNamespace(words=words(n)),
        lambda holder: holder.words.pop(),
    ),
    "beside a container": (lambda n: {"words": words(n), "lr": 1}, lambda d: d.update(lr=2)),
    "container replaced": (lambda n: [words(n)], lambda xs: xs.__setitem__(0, xs[0][::-1])),
}


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", CHANGES)
def test_every_change_is_seen(name, size):
    make, change = CHANGES[name]
    value = make(size)
    unit = settled(value)
    assert unit._outline is not None
    change(value)
    assert not unit.matches(value)


@pytest.mark.parametrize("make", [lambda part: part, lambda part: (part,)])
def test_a_container_with_one_mutable_part_is_pickled(make):
    part = []
    value = [*words(1000), make(part)]
    unit = settled(value)
    part.append(0)
    assert not unit.matches(value)


def test_a_change_that_is_undone_is_no_change():
    value = words(1000)
    unit = settled(value)
    value += value
    del value[1000:]
    assert all(unit.matches(value) for _ in range(6)) and unit._outline is not None


@pytest.mark.parametrize("make", [words, numbered, lambda n: set(words(n))])
def test_the_table_is_where_mpnb_looks_for_it(make):
    container = make(1000)
    assert type(container) in containers.KINDS, "check this Python's layout, then allow it"
    _, _, address, nbytes = containers.memory_of(container)
    pointers = set(memoryview(ctypes.string_at(address, nbytes)).cast("P"))
    assert pointers >= set(map(id, container))


def test_a_table_that_another_thread_frees_is_never_read():
    """It is large enough to be unmapped, so a read would end the process."""
    contents = [0] * 5_000_000
    for _ in range(5):
        value = contents[:]
        unit = settled(value)
        thread = threading.Thread(target=value.clear)
        thread.start()
        while unit.matches(value):
            pass
        thread.join()
        assert pickle.loads(unit.packed[0]) != value


def test_calls_in_a_loop_each_see_the_container_as_it_was(pool):
    vocabulary, results = numbered(50_000), []

    def look_up():
        return vocabulary["word7"]

    for call in range(100):
        if call % 20 == 0:
            vocabulary["word7"] = call
        results.append(pool.apply_async(look_up))
    assert [each.get() for each in results] == [call - call % 20 for call in range(100)]


def test_a_class_is_not_immutable_for_its_name():
    sizes = [Size() for _ in range(1000)]
    unit = settled(sizes)
    sizes[0].width = 1
    assert not unit.matches(sizes)


def test_a_reused_argument_is_checked_for_each_item_of_an_imap(pool):
    def task(vocabulary, index):
        vocabulary["word7"] += index == 150
        return vocabulary["word7"] - (index == 150), id(vocabulary), os.getpid()

    results = list(pool.imap(functools.partial(task, numbered(50_000)), range(300)))
    assert {number for number, *_ in results} == {7}
    assert len({copy[1:] for copy in results[:100]}) <= 4


def test_globals_that_share_a_large_container_still_share_it(pool):
    vocabulary = words(50_000)
    holder = types.SimpleNamespace(words=vocabulary)
    assert pool.apply(lambda: holder.words is vocabulary)
