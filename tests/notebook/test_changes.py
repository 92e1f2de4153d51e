"""No change to a value is missed, in the notebook or in a worker, and large ones are cheap."""

import collections
import dataclasses
import datetime
import gc
import os
import pickle
import random
import threading
import types

import numpy as np
import pandas as pd
import pytest
import torch

import mpnb
from mpnb._notebook.detection.changes import Baseline, checksum_on_device
from mpnb._notebook.state import capture, remembered, units
from mpnb._notebook.state.restore import Restored
from mpnb._notebook.state.units import Unit
from mpnb._os import inherited, segments

N = 5000


class Size:
    pass


@dataclasses.dataclass
class Row:
    id: int
    tags: list


@dataclasses.dataclass(slots=True)
class Slotted(Size):
    id: int


Pair = collections.namedtuple("Pair", "id tags")


def sizes():
    return [Size() for _ in range(N)]


def ring():
    pairs = [[] for _ in range(N)]
    for one, other in zip(pairs, reversed(pairs), strict=True):
        one.append(other)
    return pairs


def words():
    return [f"word{index}" for index in range(N)]


def numbered():
    return dict(zip(words(), range(N), strict=True))


def rows():
    return [{"id": index, "tags": ["a"]} for index in range(N)]


def rename_last(mapping):
    mapping["other"] = mapping.popitem()[1]


CHANGES = {
    "list item": (words, lambda xs: xs.__setitem__(500, "other")),
    "list append": (words, lambda xs: xs.append("other")),
    "list pop": (words, list.pop),
    "list clear": (words, list.clear),
    "list order": (words, list.reverse),
    "equal number": (lambda: [999] * N, lambda xs: xs.__setitem__(500, 999.0)),
    "new at the same address": (
        lambda: [index + 0.5 for index in range(N)],
        lambda xs: [xs.__setitem__(500, new and new + len(xs)) for new in (None, 0.25)],
    ),
    "dict value": (numbered, lambda d: d.update(word500=-1)),
    "dict key": (numbered, rename_last),
    "dict order": (numbered, lambda d: d.update(word0=d.pop("word0"))),
    "ordered dict": (lambda: collections.OrderedDict(numbered()), lambda d: d.move_to_end("word0")),
    "set": (lambda: set(words()), lambda s: s.symmetric_difference_update({"word5", "other"})),
    "deque": (lambda: collections.deque(words()), lambda d: d.rotate()),
    "counter": (lambda: collections.Counter(words()), lambda c: c.update(["word500"])),
    "factory": (
        lambda: collections.defaultdict(int, numbered()),
        lambda d: setattr(d, "default_factory", list),
    ),
    "row value": (rows, lambda xs: xs[500].update(id=True)),
    "row key": (rows, lambda xs: rename_last(xs[500])),
    "list in a row": (rows, lambda xs: xs[500]["tags"].append("b")),
    "moved between rows": (lambda: [[1] for _ in range(N)], lambda xs: xs[1].append(xs[0].pop())),
    "list in a tuple": (lambda: [*words(), ([],)], lambda xs: xs[-1][0].append(0)),
    "object among words": (lambda: [*words(), Size()], lambda xs: setattr(xs[-1], "width", 1)),
    "record": (lambda: [Row(i, []) for i in range(N)], lambda xs: xs[9].tags.append(1)),
    "record field": (lambda: [Row(i, []) for i in range(N)], lambda xs: setattr(xs[9], "id", 9.0)),
    "record state": (sizes, lambda xs: setattr(xs[9], "__dict__", {"width": 1})),
    "record class": (sizes, lambda xs: setattr(xs[9], "__class__", Row)),
    "named tuple": (lambda: [Pair(i, []) for i in range(N)], lambda xs: xs[9].tags.append(1)),
    "slots": (lambda: [Slotted(i) for i in range(N)], lambda xs: setattr(xs[9], "id", 0)),
    "cycle": (ring, lambda xs: xs[9].append(1)),
    "dates": (lambda: [datetime.date.min] * N, lambda xs: xs.__setitem__(1, datetime.date.max)),
    "object array": (lambda: np.array(words(), object), lambda a: a.put(500, "other")),
    "frame": (
        lambda: pd.DataFrame({"word": pd.Series(words(), dtype=object)}),
        lambda frame: frame.iat.__setitem__((500, 0), "other"),
    ),
    "inside an object": (lambda: types.SimpleNamespace(all=words()), lambda each: each.all.pop()),
    "beside a container": (lambda: {"words": words(), "lr": 1}, lambda d: d.update(lr=2)),
    "container replaced": (lambda: [words()], lambda xs: xs.__setitem__(0, xs[0][::-1])),
    "twin container": (lambda: [[0] * N, [0] * N], lambda xs: xs[1].__setitem__(9, 1)),
    "small array": (lambda: np.zeros(3), lambda a: a.put(1, 1)),
    "large array": (lambda: np.zeros(10**6), lambda a: a.put(500_000, 1)),
    "small tensor": (lambda: torch.zeros(3), lambda t: t.data.add_(1)),
    "large tensor": (lambda: torch.zeros(10**6), lambda t: t.numpy().put(500_000, 1)),
    "gradient": (lambda: torch.nn.Linear(1, 1), lambda net: net.bias.sum().backward()),
}


@pytest.mark.parametrize(("make", "change"), CHANGES.values(), ids=CHANGES)
def test_every_change_is_seen(make, change):
    value = make()
    unit = Unit(value, {})
    copy = units.load(unit.wire, _watched := [])
    baseline = Baseline(copy)
    assert all(unit.matches(value) and baseline.matches() for _ in range(3))
    change(copy)
    assert unit.matches(value) and not baseline.matches()
    change(value)
    assert not unit.matches(value)


def test_a_change_that_is_undone_is_no_change():
    value = words()
    unit = Unit(value, {})
    value[7] = "".join(["word", "7"])
    assert unit.matches(value)


def test_state_that_pickles_as_new_objects_each_time_is_no_change():
    generator = random.Random(0)
    unit = Unit(generator, {})
    assert unit.matches(generator)
    generator.random()
    assert not unit.matches(generator)


def test_the_checksum_for_a_gpu_sees_a_swap():
    tensor = torch.arange(100.0)
    before = checksum_on_device(tensor.untyped_storage(), 0, 400)
    assert before == checksum_on_device(tensor.clone().untyped_storage(), 0, 400)
    tensor[[3, 4]] = tensor[[4, 3]]
    assert before != checksum_on_device(tensor.untyped_storage(), 0, 400)


def test_what_cannot_be_pickled_counts_as_changed():
    assert not Baseline([threading.Lock()]).matches()


@pytest.mark.parametrize("make", [rows, lambda: [Row(i, []) for i in range(N)]])
@pytest.mark.parametrize("order", [list, lambda parts: parts[::-1]])
def test_what_a_large_container_shares_with_its_neighbours_is_still_shared(order, make):
    table = make()
    unit = Unit(order([table, table[:1000], table[7], table, table[:]]), {})
    whole, front, row, again, twin = order(units.load(unit.wire))
    assert whole == table and whole is again and whole is not twin
    assert whole[7] is front[7] is row is twin[7]


@pytest.mark.parametrize("repeats", [1, 5])
def test_a_long_list_of_rows_arrives_with_no_more_strings_than_it_had(repeats):
    texts = [f"a text that is numbered {index}" for index in range(60_000)]
    value = [(texts[index // repeats], index) for index in range(60_000)]
    unit = Unit(value, {})
    copy = units.load(unit.wire)
    assert copy == value and len({id(text) for text, _ in copy}) == 60_000 // repeats


def test_a_large_container_that_holds_itself():
    value = words()
    value.append(value)
    unit = Unit(value, {})
    copy = units.load(unit.wire)
    assert copy[-1] is copy and gc.isenabled()


def test_a_dataset_is_pickled_once_for_processes_that_each_hold_it_in_a_new_object():
    files = [(word, 0) for word in words()]

    def send(number):
        captured = capture.capture(types.SimpleNamespace(number=number, files=files), "it")
        assert Restored(captured.payload).root.files == files
        return captured.root.bulks[0].stored

    first = send(0)
    gc.collect()
    assert send(1) is first
    files[7] = "other", 1
    assert send(2) is not first


def test_processes_inherit_one_copy_of_a_dataset_and_see_its_changes():
    files, queue = [[f"file {index}"] for index in range(50_000)], mpnb.SimpleQueue()

    def report():
        files[7].append("the child's")
        queue.put((id(files), files[7]))

    def run():
        process = mpnb.Process(target=report)
        process.start()
        process.join()
        return queue.get()

    first, second = run(), run()
    assert first == second and first[1] == ["file 7", "the child's"]
    files[7].append("new")
    assert run()[1] == ["file 7", "new", "the child's"]


def test_the_fork_server_loads_only_plain_data_and_lets_go_of_it():
    blocks = [segments.store_bytes(pickle.dumps([each])) for each in (words(), [torch.zeros(1)])]
    plain, other = (block.name for block in blocks)
    inherited.hold_only([plain, other])
    assert inherited.loaded == {plain: [words()], other: None}
    inherited.hold_only([])
    assert not inherited.loaded


def test_two_frames_do_not_count_as_sharing_anything():
    one, other = (Unit(pd.DataFrame({"a": [1.0], "b": ["x"]}), {}) for _ in range(2))
    assert one.parts.isdisjoint(other.parts)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_can_capture_though_another_thread_was_doing_so():
    inside, done = threading.Event(), threading.Event()

    def hold():
        with remembered.lock:
            inside.set()
            done.wait()

    thread = threading.Thread(target=hold)
    thread.start()
    inside.wait()
    if not (pid := os.fork()):
        os._exit(0 if remembered.lock.acquire(blocking=False) else 1)
    done.set()
    thread.join()
    assert os.waitpid(pid, 0)[1] == 0
