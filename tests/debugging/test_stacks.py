"""Where children are: on request, at a timeout, and in the live view."""

import ctypes
import itertools
import os
import signal
import traceback

import psutil
import pytest

import mpnb
from mpnb._child import bootstrap
from mpnb._pickling import failures
from tests.support import wait_until


def hold_the_gil(flag):
    flag.set()
    sum(itertools.repeat(1))


def sleep(flag):
    flag.set_and_hang()


def test_stacks_show_each_worker(make_pool, flag):
    pool, started = make_pool(3), flag()
    pool.broadcast(int)
    for task in (hold_the_gil, sleep):
        pool.apply_async(task, (started,))
    started.wait(2)
    lines = "in hold_the_gil\n    sum(itertools.repeat(1))", "time.sleep(3600)"
    text = wait_until(lambda: all(line in (now := pool.stacks()) for line in lines) and now)
    assert "in sleep\n    flag.set_and_hang()" in text
    assert text.count(": idle") == 1
    assert os.path.dirname(mpnb.__file__) + os.sep not in text
    assert repr(text) == text


def test_a_look_does_not_cut_a_sleep_in_c_short(pool):
    def sleep_in_c():
        return ctypes.PyDLL(None).sleep(3600)

    result = pool.apply_async(sleep_in_c)
    for _ in range(2):
        wait_until(lambda: "sleep(3600)" in pool.stacks())
    assert not result.ready()


def test_a_dump_gives_one_stack_however_it_is_cut():
    dump = f"""Current thread 0x2 (most recent call first):
  File "control.py", line 9 in _listen

Thread 0x1 (most recent call first):
  File "caf\\xe9.py", line 3 in task
  File "{bootstrap.__file__}", line 80 in _run
  File "{bootstrap.__file__}", line 27 in main
"""
    for cut in range(len(dump)):
        if frames := failures.read_dump(dump[:cut]):
            assert failures.read_dump(dump[cut:]) is None
            assert (frames[-1].file, frames[-1].place[0]) == ("café.py", 3)
    assert frames


def test_a_stopped_worker_is_said_not_to_answer(pool):
    pid, _ = pool.broadcast(os.getpid)
    os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    assert f"(pid {pid}): no answer" in pool.stacks()


@pytest.mark.parametrize(
    ("task", "line"), [(hold_the_gil, "sum(itertools.repeat(1))"), (sleep, "time.sleep(3600)")]
)
def test_a_timeout_says_where_the_task_was(make_pool, flag, task, line):
    with pytest.raises(mpnb.TaskTimeout) as caught:
        make_pool(1).apply(task, (flag(),), task_timeout=1)
    assert str(caught.value).endswith(line)
    assert traceback.extract_tb(caught.value.__traceback__)[-1].line == line


def test_only_an_item_that_lags_has_its_line_in_the_status(make_pool, flag):
    pool, started = make_pool(2), flag()
    pool.apply_async(sleep, (started,))  # It has no siblings.
    started.wait()
    pool.map_async(lambda i: i == 5 and sleep(started), range(6))
    lines = wait_until(lambda: [each.line for each in pool.status().workers if each.line])
    assert len(lines) == 1
    assert lines[0].endswith("in set_and_hang: time.sleep(3600)")
