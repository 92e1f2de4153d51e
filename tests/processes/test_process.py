"""`Process`, locks, values and pipes, where no kernel is needed."""

import ctypes
import gc
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch

import mpnb
from mpnb._runtime import driver
from tests.children import finish, start
from tests.support import is_gone, run_script, wait_until


def test_locks_and_values_work_as_arguments_and_globals_of_tasks(pool):
    total, lock, raw = mpnb.Value("i"), mpnb.Lock(), mpnb.RawArray("d", 1)

    def add(given):
        with total.get_lock():
            total.value += 1
        with given:
            raw[0] += 0.5

    pool.map(add, [lock] * 300)
    assert (total.value, raw[0]) == (300, 150)


def test_a_lock_that_arrives_twice_is_one_lock(pool):
    lock = mpnb.RLock()
    inbox = mpnb.Queue()
    inbox.put(lock)

    def acquire_both(first):
        with first:
            second = inbox.get()
            return second.acquire(False) and second.release() is None

    assert pool.apply(acquire_both, (lock,))


def test_a_lock_lasts_as_long_as_any_holder():
    mailbox = mpnb.Queue()
    finish(start(lambda: mailbox.put((mpnb.Semaphore(2), mpnb.Value("d", 1.5)))))
    semaphore, value = mailbox.get()
    acquire = semaphore.acquire
    del semaphore
    gc.collect()
    assert [acquire(False) for _ in range(3)] == [True, True, False]
    assert value.value == 1.5


def test_a_killed_waiter_does_not_block_an_event():
    event, ready = mpnb.Event(), mpnb.Semaphore(0)
    waiters = [start(lambda: (ready.release(), event.wait())) for _ in range(3)]
    for _ in waiters:
        ready.acquire()
    waiters[0].kill()
    waiters[0].join()
    event.set()
    finish(*waiters[1:])


def test_a_model_with_a_thousand_shared_tensors_reaches_a_process():
    model = torch.nn.Sequential(*[torch.nn.Linear(1, 1) for _ in range(500)]).share_memory()
    finish(start(lambda: [each.data.fill_(7) for each in model.parameters()]))
    assert all(each.item() == 7 for each in model.parameters())


@pytest.mark.parametrize("duplex", [True, False])
def test_a_pipe_shares_tensors_and_ends_when_its_writer_closes(duplex):
    reader, writer = mpnb.Pipe(duplex)
    leave = mpnb.Event()

    def echo(writer):
        writer.send([sent, b"x" * 1_000_000])
        writer.send(torch.arange(3))
        writer.close()
        leave.wait()

    sent = mpnb.share(torch.zeros(2))
    process = start(echo, writer)
    writer.close()
    same, large = reader.recv()
    assert same.data_ptr() == sent.data_ptr() and len(large) == 1_000_000
    assert reader.recv().tolist() == [0, 1, 2]
    with pytest.raises(EOFError):
        reader.recv()
    leave.set()
    finish(process)


@pytest.mark.parametrize("name", ["Lock", "Queue", "Event", "Value", "RawValue"])
def test_the_standard_librarys_primitives_are_refused_by_name(name):
    def attempt(_):  # In a child, since the standard library keeps its heap for good.
        start(print, getattr(multiprocessing, name)(*["i"] * name.endswith("Value")))

    with pytest.raises(mpnb.ProcessRaisedException, match="make it with mpnb"):
        mpnb.spawn(attempt)


def test_a_ctypes_object_that_is_not_shared_is_a_value():
    number = ctypes.c_int(1)
    assert mpnb.spawn(lambda _: setattr(number, "value", 2) or number)[0].value == 2
    assert number.value == 1


@pytest.mark.parametrize("name", ["Lock", "Queue", "Event", "Value", "RawValue", "Pipe"])
def test_plain_pickle_refuses_what_it_would_only_copy(name):
    with pytest.raises(RuntimeError):
        pickle.dumps(getattr(mpnb, name)(*["i"] * name.endswith("Value")))


def test_an_unsendable_argument_is_named():
    with pytest.raises(mpnb.SerializationError, match=r"`print`.*args\[1\].*_thread.lock"):
        start(print, 1, threading.Lock())
    assert not mpnb.active_children()


def test_an_argument_that_cannot_be_loaded_fails_the_process(capsys):
    class Unloadable:
        def __reduce__(self):
            return int, ("not a number",)

    process = start(print, Unloadable())
    process.join()
    assert process.exitcode == 1 and "not a number" in capsys.readouterr().err


def test_a_started_process_can_be_among_the_globals():
    first, pids = start(int), mpnb.Queue()
    finish(first, start(lambda: pids.put(first.pid)))
    assert pids.get() == first.pid


def test_primitives_survive_a_plain_fork_in_a_child():
    lock, items = mpnb.RLock(), mpnb.Queue()

    def grandchild():
        items.put(lock.acquire(False))
        for number in range(1000):
            items.put(number)

    def child():
        with lock:
            forked = multiprocessing.Process(target=grandchild)
            forked.start()
            forked.join()

    process = start(child)
    assert [items.get() for _ in range(1001)] == [False, *range(1000)]
    finish(process)


def test_many_processes_leave_nothing_behind():
    def descriptors_after(count):
        for _ in range(count):
            finish(start(mpnb.Queue().put, mpnb.Lock()))
        gc.collect()
        return psutil.Process().num_fds()

    before = descriptors_after(3)
    assert descriptors_after(30) <= before + 4


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: mpnb.get_context("thread"), ValueError, "forkserver"),
        (lambda: mpnb.set_start_method("thread"), ValueError, "forkserver"),
        (lambda: mpnb.Semaphore(-1), ValueError, "from 0"),
        (lambda: mpnb.Barrier(0), ValueError, "parties"),
        (lambda: mpnb.Value("int"), TypeError, "type codes"),
        (lambda: mpnb.set_executable("python2"), ValueError, "always run"),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.parametrize("portable", ["", "1"])
def test_a_script_needs_no_main_guard_and_waits_for_its_children(tmp_path, portable):
    done = run_script(
        tmp_path,
        """
        import multiprocessing, sys, torch, mpnb as mp
        items, count, go = mp.JoinableQueue(), mp.Value("i"), mp.Event()

        def work():
            for _ in range(1000):
                count.value += int(items.get())
                items.task_done()
            go.wait()
            print("child", count.value)

        mp.Process(target=work).start()
        mp.Process(target=mp.Event().wait, daemon=True).start()
        for _ in range(1000):
            items.put(torch.ones(1))
        items.join()
        print(mp.spawn(lambda rank: rank, nprocs=2, backend="gloo"))
        print("IPython" in sys.modules, multiprocessing.get_start_method(allow_none=True))
        go.set()
        """,
        MPNB_PORTABLE=portable,
    )
    assert (done.stdout, done.stderr) == ("[0, 1]\nFalse None\nchild 1000\n", "")


def test_control_c_ends_a_script_and_its_children():
    source = """if True:
        import time, mpnb
        process = mpnb.Process(target=time.sleep, args=(1000,))
        process.start()
        print(process.pid, flush=True)
        mpnb.Queue().get()
    """
    command = [
        sys.executable,
        "-c",
        "import signal as s; s.signal(2, s.default_int_handler)\n" + source,
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as script:
        child = int(script.stdout.readline())
        os.kill(script.pid, signal.SIGINT)
    wait_until(lambda: is_gone(child))


def test_terminate_and_kill_give_their_signals():
    first, second = start(time.sleep, 100), start(time.sleep, 100)
    first.terminate()
    second.kill()
    first.join()
    second.join()
    assert (first.exitcode, second.exitcode) == (-signal.SIGTERM, -signal.SIGKILL)


def test_a_process_outlives_the_fork_server_and_the_next_one_starts():
    go = mpnb.Event()
    survivor = start(lambda: go.wait() and sys.exit(7))
    server = psutil.Process(survivor.pid).parent()
    assert server.ppid() == os.getpid()
    server.kill()
    wait_until(lambda: is_gone(server.pid))
    finish(start(go.set))
    survivor.join()
    assert survivor.exitcode == 7


def test_a_manager_that_is_collected_in_the_drivers_thread_does_not_hang_it():
    managers = [mpnb.Manager()]
    (server,) = mpnb.active_children()
    driver.current().run(managers.clear)
    server.join()
    finish(start(int))
