import asyncio
import concurrent.futures
import os
import threading
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import pytest

import mpnb
from tests.support import is_gone, run_script

pytestmark = pytest.mark.usefixtures("installed")


def test_cell_code_and_an_initializer(notebook):
    notebook.run(
        """
        from concurrent.futures import ProcessPoolExecutor

        def set_up(value):
            global offset
            offset = value

        def work(x, y):
            return (x * y + offset) * on_mpnb()

        with ProcessPoolExecutor(2, initializer=set_up, initargs=[10]) as executor:
            for chunksize in (1, 2):
                results = executor.map(work, [1, 2, 3], [4, 5, 6], chunksize=chunksize)
                assert list(results) == [14, 20, 28]
            assert executor.submit(work, 1, y=2).result() == 12
        """
    )


def test_subclasses_and_isinstance():
    class Counting(ProcessPoolExecutor):
        count = 0

        def submit(self, *args):
            self.count += 1
            return super().submit(*args)

    with Counting(max_workers=1) as executor:
        assert list(executor.map(lambda x: -x, [1, 2])) == [-1, -2]
    assert isinstance(executor, Counting)
    assert executor.count == 2


def test_max_tasks_per_child():
    with ProcessPoolExecutor(1, max_tasks_per_child=2) as executor:
        pids = [executor.submit(os.getpid).result() for _ in range(4)]
    assert pids[0] == pids[1] != pids[2] == pids[3]
    assert is_gone(pids[3])


def test_errors_belong_to_their_future():
    with ProcessPoolExecutor(1) as executor:
        assert isinstance(executor.submit(lambda: 1 / 0).exception(), ZeroDivisionError)
        unsendable = executor.submit(str, threading.Lock())
        assert isinstance(unsendable.exception(), mpnb.SerializationError)
        assert executor.submit(abs, -1).result() == 1


def test_a_dead_worker_breaks_it(flag):
    running = flag()
    with ProcessPoolExecutor(2) as executor:
        other = executor.submit(running.set_and_hang)
        running.wait()
        for future in (executor.submit(os._exit, 3), other):
            with pytest.raises(BrokenProcessPool, match="exited with code 3"):
                future.result(30)
        with pytest.raises(BrokenProcessPool):
            executor.submit(abs, 1)


def test_it_may_break_in_the_middle_of_a_submit():
    with ProcessPoolExecutor(1) as executor, pytest.raises(BrokenProcessPool):
        while True:
            executor.submit(os._exit, 3)


def test_a_failed_initializer_breaks_it():
    with ProcessPoolExecutor(1, initializer=lambda: 1 / 0) as executor:
        with pytest.raises(BrokenProcessPool, match="ZeroDivisionError"):
            executor.submit(abs, 1).result(30)
        with pytest.raises(BrokenProcessPool):
            executor.submit(abs, 1)


def test_shutdown_and_cancel(flag):
    running, go = flag(), flag()
    executor = ProcessPoolExecutor(1)
    first = executor.submit(lambda: (running.set(), go.wait()))
    running.wait()
    later = [executor.submit(go.wait) for _ in range(20)]
    assert not first.cancel()
    assert later[-1].cancel()
    assert later[-1].cancelled()
    executor.shutdown(wait=False, cancel_futures=True)
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(abs, 1)
    go.set()
    executor.shutdown()
    assert first.exception(0) is None
    assert later[-2].cancelled()
    assert not concurrent.futures.wait(later, 20).not_done


def test_terminate_workers(flag):
    running = flag()
    with ProcessPoolExecutor(1) as executor:
        future = executor.submit(running.set_and_hang)
        (pid,) = running.wait()
        executor.terminate_workers()
        assert isinstance(future.exception(30), BrokenProcessPool)
    assert is_gone(pid)


def test_asyncio():
    async def main():
        with ProcessPoolExecutor(1) as executor:
            return await asyncio.get_running_loop().run_in_executor(executor, lambda: 5)

    with concurrent.futures.ThreadPoolExecutor(1) as thread:  # Leaves this thread's loop alone.
        assert thread.submit(asyncio.run, main()).result() == 5


@pytest.mark.parametrize(
    ("options", "error"),
    [({"max_workers": 0}, ValueError), ({"initializer": 1}, TypeError)],
)
def test_bad_arguments(options, error):
    with pytest.raises(error, match=next(iter(options))):
        ProcessPoolExecutor(**options)


def test_a_script_finishes_its_work_and_may_import_joblib_later(tmp_path):
    done = run_script(
        tmp_path,
        """
        import sys, time, mpnb
        mpnb.install()
        from concurrent.futures import ProcessPoolExecutor
        from joblib import Parallel, delayed

        assert Parallel(2)(delayed(lambda: mpnb.worker().count)() for _ in "ab") == [2, 2]
        assert "IPython" not in sys.modules
        ProcessPoolExecutor(1).submit(lambda: (time.sleep(0.5), print("finished")))
        """,
    )
    assert (done.stdout, done.stderr) == ("finished\n", "")
