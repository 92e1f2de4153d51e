"""After any fault the pool says what happened, loses no more than it must, and goes on."""

import ctypes
import faulthandler
import os
import signal
import sys
import time

import numpy as np
import pytest

import mpnb
from tests.support import is_gone, wait_until


def segfault():
    faulthandler.disable()
    ctypes.string_at(0)


def raise_error():
    raise ValueError("the real cause")


FAULTS = {
    "segfault": (segfault, "SIGSEGV"),
    "kill": (lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL"),
    "os._exit(0)": (lambda: os._exit(0), "code 0"),
    "sys.exit(3)": (lambda: sys.exit(3), "code 3"),
    "error": (raise_error, "the real cause"),
}


def strike(fault):
    FAULTS[fault][0]()


class OnPickle:
    def __init__(self, fault):
        self.fault = fault

    def __reduce__(self):
        strike(self.fault)


class OnLoad(OnPickle):
    def __reduce__(self):
        return strike, (self.fault,)


def raise_holding(thing):
    raise KeyError(thing)


# For each stage: what the faulty item is, and what the task does with it.
STAGES = {
    "pickling the task": (OnPickle, lambda item: item),
    "loading the task": (OnLoad, lambda item: item),
    "running it": (str, strike),
    "pickling the result": (str, OnPickle),
    "loading the result": (str, OnLoad),
    "pickling the exception": (str, lambda fault: raise_holding(OnPickle(fault))),
    "loading the exception": (str, lambda fault: raise_holding(OnLoad(fault))),
}
IN_THE_NOTEBOOK = ("pickling the task", "loading the result", "loading the exception")
# A crash in the notebook's own process is the end of it: test_lifetime.py covers what follows.
MATRIX = [
    (stage, fault)
    for stage in STAGES
    for fault in FAULTS
    if stage not in IN_THE_NOTEBOOK or fault in ("error", "sys.exit(3)")
]


@pytest.fixture(scope="module")
def shared_pool(cluster):
    with mpnb.Pool(2, cluster=cluster) as pool:
        yield pool


def assert_works(pool):
    assert pool.map(abs, range(-50, 0)) == list(range(50, 0, -1))
    assert len(set(pool.broadcast(os.getpid))) == len(pool.status().workers)


@pytest.mark.parametrize(("stage", "fault"), MATRIX)
def test_fault_matrix(shared_pool, stage, fault):
    make_item, act = STAGES[stage]
    if fault == "error" and stage == "running it":
        expected, words = ValueError, "the real cause"
    elif fault == "error":
        expected, words = mpnb.SerializationError, "the real cause"
    elif fault == "sys.exit(3)" and stage != "running it":
        expected, words = mpnb.SerializationError, "SystemExit: 3"
    else:
        expected, words = mpnb.WorkerDied, FAULTS[fault][1]

    def task(item):
        return time.sleep(0.03) if item is None else act(item)

    items = [None, None, make_item(fault), None, None]
    results = shared_pool.map(task, items, return_exceptions=True)
    error = results.pop(2)
    assert type(error) is expected and words in str(error)
    assert results == [None] * 4
    with pytest.raises(expected, match=words):
        shared_pool.apply(task, (make_item(fault),))
    assert_works(shared_pool)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_function_that_fails_to_load(shared_pool, fault):
    bomb = OnLoad(fault)
    with pytest.raises((mpnb.WorkerDied, mpnb.SerializationError)):
        shared_pool.map(lambda _: bomb, range(5))
    assert_works(shared_pool)


def test_a_death_names_item_pid_and_signal_and_spares_other_jobs(make_pool, flag):
    pool, stuck, gate = make_pool(), flag(), flag()
    other = pool.apply_async(gate.wait)
    result = pool.map_async(lambda x: stuck.set_and_hang() if x == "b" else x, "ab")
    [pid] = stuck.wait()
    os.kill(pid, signal.SIGKILL)
    with pytest.raises(mpnb.WorkerDied, match=rf"pid {pid}.*SIGKILL.*item 1 \('b'\)") as caught:
        result.get(30)
    assert (caught.value.index, caught.value.pid, caught.value.exitcode) == (1, pid, -9)
    gate.set()
    assert other.get()
    assert_works(pool)
    [replaced] = [worker for worker in pool.status().workers if worker.restarts]
    assert "SIGKILL" in replaced.last_error


def test_a_death_in_a_chunk_costs_only_the_running_item(make_pool, flag):
    ran = flag()

    def task(x):
        ran.set()
        return os._exit(1) if x == 3 else time.sleep(0.02)

    results = make_pool().map(task, range(6), 6, return_exceptions=True)
    assert isinstance(results.pop(3), mpnb.WorkerDied) and results == [None] * 5
    assert len(ran.pids()) == 6


def test_a_death_among_tiny_items_runs_none_twice(make_pool, tmp_path):
    path = tmp_path / "counts"
    path.write_bytes(bytes(20_000))

    def task(x):
        fd = os.open(path, os.O_RDWR)
        os.pwrite(fd, bytes([os.pread(fd, 1, x)[0] + 1]), x)
        os.close(fd)
        return os._exit(1) if x == 10_000 else x

    results = make_pool().map(task, range(20_000), return_exceptions=True)
    assert set(path.read_bytes()) == {1}
    lost = [index for index, each in enumerate(results) if each != index]
    assert lost == list(range(lost[0], 10_001))
    assert all(isinstance(results[index], mpnb.WorkerDied) for index in lost)


def test_a_death_halfway_through_sending_a_result(make_pool):
    def task(_):
        import socket

        def send_half(self, data, flags=0):
            if len(data) > 1 << 20:
                socket.socket.sendall(self, data[: len(data) // 2])
                os.kill(os.getpid(), signal.SIGKILL)
            return socket.SocketType.send(self, data, flags)

        socket.socket.send = send_half
        return bytes(8 << 20)

    pool = make_pool()
    with pytest.raises(mpnb.WorkerDied, match="SIGKILL"):
        pool.map(task, [0])
    assert_works(pool)


def test_a_death_halfway_through_receiving_a_task(make_pool):
    pool = make_pool(1)
    pid = pool.apply(os.getpid)
    os.kill(pid, signal.SIGSTOP)
    result = pool.apply_async(len, (bytes(32 << 20),))
    wait_until(lambda: pool.status().workers[0].state == "running")
    os.kill(pid, signal.SIGKILL)
    assert result.get(60) == 32 << 20  # It had not begun, so its replacement runs it.


def test_an_idle_worker_is_replaced_without_an_error(make_pool):
    pool = make_pool()
    for _ in range(5):
        victim = pool.broadcast(os.getpid)[0]
        os.kill(victim, signal.SIGKILL)
        wait_until(lambda: is_gone(victim))  # noqa: B023
        assert_works(pool)


def test_the_fork_server_is_replaced_without_an_error(pool, flag):
    running, gate = flag(), flag()
    result = pool.apply_async(lambda: running.set() or gate.wait())
    running.wait()
    server = pool.apply(os.getppid)
    os.kill(server, signal.SIGKILL)
    wait_until(lambda: is_gone(server))
    gate.set()
    assert result.get()
    with pytest.raises(mpnb.WorkerDied, match="code 3"):
        pool.apply(sys.exit, (3,))
    assert_works(pool)


def test_a_dead_workers_children_die_too(make_pool):
    def task():
        import subprocess

        return subprocess.Popen(["sleep", "3600"]).pid

    pool = make_pool(1)
    child = pool.apply(task)
    with pytest.raises(mpnb.WorkerDied):
        pool.apply(os._exit, (1,))
    wait_until(lambda: is_gone(child))


@pytest.mark.parametrize("fault", ["error", "segfault", "sys.exit(3)", "kill"])
def test_a_failing_initializer_fails_once_and_does_not_loop(make_pool, flag, fault):
    tries, mended = flag(), flag()

    def initializer():
        tries.set()
        if not mended.pids():
            strike(fault)

    pool = make_pool(2, initializer)
    with pytest.raises((ValueError, mpnb.WorkerDied), match=FAULTS[fault][1]):
        pool.map(abs, [1])
    wait_until(lambda: all(each.state in ("dead", "exited") for each in pool.status().workers))
    assert len(tries.pids()) <= (6 if fault == "kill" else 2)
    mended.set()
    assert_works(pool)


def test_an_initializers_error_is_not_lost_when_no_call_follows(make_pool):
    with pytest.raises(ValueError, match="the real cause"), make_pool(1, raise_error) as pool:
        wait_until(lambda: pool.status().workers[0].last_error)


def test_a_callbacks_error_is_shown_and_the_pool_goes_on(make_pool, capsys):
    pool = make_pool()
    assert pool.apply_async(abs, (-1,), callback=lambda _: raise_error()).get() == 1
    shown = capsys.readouterr().err
    assert "ValueError: the real cause" in shown and "in raise_error" in shown
    assert_works(pool)


def test_a_timeout_stops_c_code_that_holds_the_gil(make_pool):
    pool = make_pool()
    with pytest.raises(mpnb.TaskTimeout):
        pool.apply(lambda: ctypes.PyDLL(None).sleep(3600), task_timeout=0.2)
    assert_works(pool)


def test_a_task_that_forks_and_returns_twice_gives_one_result(make_pool):
    pool = make_pool(1)
    assert pool.map(lambda x: (os.fork(), x)[1], range(3)) == [0, 1, 2]
    assert_works(pool)


def test_memory_that_is_not_there_is_refused_by_name(pool):
    huge = np.lib.stride_tricks.as_strided(np.zeros(1, np.uint8), (1 << 42,), (1,))
    with pytest.raises(MemoryError, match=r"4,398,046,511,104 bytes .* available"):
        pool.apply(len, (huge,))
    assert_works(pool)


def test_a_fault_in_mpnb_itself_is_an_error_and_not_a_hang(pool, monkeypatch):
    monkeypatch.setattr(pool._engine.scheduler, "delivered", lambda *_: raise_error())
    with pytest.raises(ValueError, match="the real cause"):
        pool.map(abs, [1, 2, 3])
    assert not pool.is_running()


def test_a_worker_that_keeps_dying_as_it_receives_an_item_fails_that_item():
    def stop_reading():
        from mpnb._os.channel import Channel

        real = Channel._parse
        Channel._parse = lambda self, data: os._exit(7) if len(data) > 1 << 20 else real(self, data)

    with mpnb.Pool(1, stop_reading) as pool:
        with pytest.raises(mpnb.WorkerDied, match="code 7"):
            pool.map(len, [bytes(2 << 20)])
        assert_works(pool)


def test_sys_exit_does_not_wait_for_the_tasks_children(make_pool):
    def task():
        mpnb.Process(target=time.sleep, args=(3600,)).start()
        sys.exit(4)

    with pytest.raises(mpnb.WorkerDied, match="code 4"):
        make_pool(1).apply_async(task).get(60)


def test_a_signal_handler_that_raises_at_any_moment_never_misplaces_a_result(pool):
    def task(x):
        if x % 50 == 0:
            signal.signal(signal.SIGALRM, lambda *_: raise_error())
            signal.setitimer(signal.ITIMER_REAL, 1e-6 * (1 + x % 97))
        return [x] if x % 2 else x

    results = list(pool.imap(task, range(3000), return_exceptions=True))
    assert len(results) == 3000
    assert all(isinstance(y, Exception) or y in (x, [x]) for x, y in enumerate(results))
