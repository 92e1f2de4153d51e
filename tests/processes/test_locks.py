"""A lock outlives a holder that is killed."""

import os
import signal
import time

import pytest

import mpnb
from mpnb._os import system
from tests.support import wait_until


def hold(lock, held):
    lock.acquire()
    held.set()
    time.sleep(3600)


def holder_of(lock):
    held = mpnb.Event()
    process = mpnb.Process(target=hold, args=(lock, held))
    process.start()
    assert held.wait(60)
    return process


@pytest.mark.parametrize("make", [mpnb.Lock, mpnb.RLock, lambda: mpnb.Value("i").get_lock()])
@pytest.mark.parametrize("block", [True, False])
def test_a_killed_holders_lock_is_released_with_a_warning(make, block):
    lock = make()
    process = holder_of(lock)
    assert not lock.acquire(False) and not lock.acquire(timeout=0.15)
    process.kill()
    if not block:
        process.join()
    with pytest.warns(RuntimeWarning, match=f"process {process.pid} ended while it held a lock"):
        assert lock.acquire(block)
    lock.release()
    process.join()


def test_a_semaphore_is_never_released():
    semaphore = mpnb.BoundedSemaphore()
    process = holder_of(semaphore)
    process.kill()
    process.join()
    assert not semaphore.acquire(timeout=0.15)


@pytest.mark.skipif(not system.LINUX, reason="needs robust mutexes")
@pytest.mark.filterwarnings("ignore:.*held a lock")
def test_kills_at_any_moment_never_block_the_others_or_let_two_in():
    total, inside, overlaps = mpnb.Value("q"), mpnb.RawValue("q"), mpnb.RawValue("q")

    def count():
        while True:
            with total.get_lock():
                inside.value = os.getpid()
                total.value += 1
                overlaps.value |= inside.value != os.getpid()

    def advance():
        start = total.get_obj().value
        wait_until(lambda: total.get_obj().value > start + 2000)

    survivor = mpnb.Process(target=count)
    survivor.start()
    for _ in range(8):
        victim = mpnb.Process(target=count)
        victim.start()
        wait_until(lambda pid=victim.pid: inside.value == pid)
        os.kill(victim.pid, signal.SIGKILL)
        victim.join()
        advance()
    survivor.kill()
    survivor.join()
    assert not overlaps.value
