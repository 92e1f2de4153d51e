import collections
import contextlib
import itertools
import queue
import random
import signal
import threading
import weakref

import numpy as np
import pytest
import torch

import mpnb
from mpnb._os.handles import Block
from tests.children import finish, start
from tests.support import run_script, wait_until


def drain(items):
    found = []
    while not items.empty():
        found.append(items.get_nowait())
    return found


def test_a_tensor_that_is_put_becomes_shared():
    items, tensor = mpnb.Queue(), torch.zeros(3)
    items.put(tensor)
    assert tensor.is_shared()
    finish(start(lambda: items.get().add_(1)))
    assert tensor.tolist() == [1, 1, 1]


def test_only_a_buffer_that_comes_again_stays_mapped_and_not_for_long():
    items = mpnb.Queue()

    def mapping_after(arrivals):
        finish(start(lambda: list(map(items.put, [torch.zeros(1 << 20)] * arrivals))))
        for _ in range(arrivals):
            tensor = items.get()
        return weakref.ref(Block.containing(tensor.data_ptr(), 1).handle.mapping)

    assert mapping_after(1)() is None
    mapping = mapping_after(2)
    assert mapping() is not None
    wait_until(lambda: mapping() is None)


def test_a_writer_can_be_joined_before_its_items_are_read():
    items = mpnb.Queue()
    finish(start(lambda: [items.put(torch.full((2,), number)) for number in range(3000)]))
    items.put(torch.full((2,), 3000))
    assert items.qsize() == 3001
    assert [int(tensor[0]) for tensor in drain(items)] == list(range(3001))


def test_a_pool_workers_items_outlive_the_pool():
    items = mpnb.Queue()
    with mpnb.Pool(1) as pool:
        pool.apply(lambda: [items.put(number) for number in range(2000)])
    assert [items.get(timeout=10) for _ in range(2000)] == list(range(2000))


def test_readers_that_stop_at_empty_miss_nothing():
    items, counts = mpnb.Queue(), mpnb.Queue()
    for number in range(5000):
        items.put(number)

    def read():
        found = []
        try:
            while True:
                found.append(items.get_nowait())
        except queue.Empty:
            counts.put(found)

    finish(start(read), start(read))
    assert sorted(counts.get() + counts.get()) == list(range(5000))


def test_each_writers_order_is_kept_among_threads():
    items = mpnb.Queue()
    writers = [
        threading.Thread(target=lambda who=who: [items.put((who, n)) for n in range(2000)])
        for who in range(3)
    ]
    for writer in writers:
        writer.start()
    seen = collections.defaultdict(list)
    for _ in range(6000):
        who, number = items.get()
        seen[who].append(number)
    assert list(seen.values()) == [list(range(2000))] * 3


@pytest.mark.parametrize(
    "make",
    [
        lambda: b"",
        lambda: "x" * 40_000,
        lambda: list(range(100_000)),
        lambda: np.arange(1_000_000),
        lambda: torch.tensor([1 + 2j]).conj(),
        lambda: torch.arange(1_000_000),
    ],
)
def test_items_of_any_size_outlive_their_writer(make):
    items = mpnb.SimpleQueue()
    finish(start(lambda: items.put(make())))
    item, expected = items.get(), make()
    assert type(item) is type(expected) and np.all(np.asarray(item == expected))


def test_an_item_with_more_descriptors_than_a_datagram_takes():
    items = mpnb.Queue()
    tensors = [torch.zeros(1).share_memory_() for _ in range(300)]
    items.put(tensors)
    finish(start(lambda: [tensor.add_(1) for tensor in items.get()]))
    assert sum(tensors) == 300


def test_put_sends_the_item_as_it_is_and_raises_if_it_cannot():
    items, item = mpnb.Queue(1), [1]
    with pytest.raises(mpnb.SerializationError, match=r"\['lock'\].*_thread.lock"):
        items.put({"lock": threading.Lock()})
    items.put_nowait(item)
    item.append(2)
    assert items.get() == [1]


def test_an_item_that_cannot_be_loaded_costs_only_itself():
    class Unloadable:
        def __reduce__(self):
            return int, ("not a number",)

    items = mpnb.Queue()
    items.put(Unloadable())
    items.put("next")
    with pytest.raises(mpnb.SerializationError, match="not a number"):
        items.get()
    assert items.get() == "next"


def test_a_class_from_the_writer_reaches_a_reader_that_started_earlier():
    there, back = mpnb.Queue(), mpnb.Queue()
    process = start(lambda: back.put(there.get().doubled()))

    class Number(collections.namedtuple("Number", "value")):
        def doubled(self):
            return Number(2 * self.value)

    there.put(Number(4))
    answer = back.get()
    assert type(answer) is Number and answer.value == 8
    finish(process)


def test_a_function_is_sent_as_it_is_at_each_put():
    items, answers = mpnb.Queue(), mpnb.Queue()
    factors = [2]

    def scale(number):
        return number * factors[0]

    readers = [mpnb.Process(target=lambda: answers.put(items.get()(10))) for _ in range(2)]
    for factors[0], reader in zip((2, 3), readers, strict=True):
        items.put(scale)
        reader.start()
        assert answers.get() == 10 * factors[0]
    finish(*readers)


def test_interrupts_during_puts_never_repeat_or_reorder_items():
    items, seen = mpnb.Queue(), mpnb.Queue()
    reader = start(lambda: seen.put(list(iter(items.get, None))))

    def write():
        numbers, armed = itertools.count(), []

        def interrupt(*_):
            if armed:
                raise armed.pop()

        signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, 0.0003, 0.0003)
        for _ in range(500):
            with contextlib.suppress(KeyboardInterrupt):
                armed.append(KeyboardInterrupt)
                while armed:  # A finalizer may swallow it.
                    items.put(next(numbers))
        items.put(None)

    finish(start(write), reader)
    numbers = seen.get()
    assert numbers == sorted(set(numbers)) and numbers


@pytest.mark.parametrize("maxsize", [0, 1])
def test_killed_readers_and_writers_block_no_one(maxsize):
    items, busy = mpnb.Queue(maxsize), mpnb.Semaphore(0)

    def write():
        for number in itertools.count():
            items.put(number)
            if number == 20:
                busy.release()

    def read():
        while True:
            items.get()

    for _ in range(5):
        pair = [start(write), start(read)]
        busy.acquire()
        for process in random.sample(pair, 2):
            process.kill()
        for process in pair:
            process.join()
    drain(items)
    with pytest.raises(queue.Empty):
        items.get(timeout=0.01)
    writer = start(lambda: [items.put(word) for word in ("still", "works")])
    assert [items.get(), items.get()] == ["still", "works"]
    finish(writer)


def test_a_slot_that_a_killed_process_held_comes_back():
    items = mpnb.Queue(1)
    finish(start(items._slots.acquire))
    for word in ("first", "second"):
        items.put_nowait(word)
        with pytest.raises(queue.Full):
            items.put_nowait("too many")
        assert items.get() == word
    assert items.qsize() == 0


def test_a_backlog_that_no_one_can_read_is_dropped():
    items = mpnb.Queue()
    for number in range(2000):
        items.put(number)
    outbox = weakref.ref(items._outbox)
    assert outbox().waiting
    del items
    wait_until(lambda: outbox() is None)


def test_a_queue_as_a_global_does_not_look_changed(kernel):
    kernel.run("""
        box = {"queue": mpnb.Queue(), "lock": mpnb.Lock(), "pipe": mpnb.Pipe(), "calls": 0}
        def count():
            box["calls"] += 1
            box["queue"].put(box["calls"])
        with mpnb.Pool(1) as pool:
            for _ in range(3):
                pool.apply(count)
        assert [box["queue"].get() for _ in range(3)] == [1, 2, 3]
    """)


def test_many_small_tensors_need_few_descriptors(tmp_path):
    if not hasattr(torch.UntypedStorage, "_swap_data_ptr_"):
        pytest.skip("this torch needs a descriptor for each shared tensor")
    run_script(
        tmp_path,
        """
        import resource, torch, mpnb
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        items = mpnb.Queue()

        def write():
            for number in range(10_000):
                items.put(torch.full((4,), number))

        writer = mpnb.Process(target=write)
        writer.start()
        writer.join()
        kept = [items.get() for _ in range(10_000)]
        assert torch.stack(kept)[:, 0].tolist() == list(range(10_000))
        """,
    )
