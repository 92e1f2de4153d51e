"""The standard library still has the private names that `install()` uses or imitates."""

import concurrent.futures
import contextlib
import multiprocessing
import multiprocessing.pool

import pytest

from mpnb._compat import multiprocessing_takeover as takeover


def test_a_process_gets_its_popen_from_the_hook():
    def launch(process):
        raise LookupError(process.name)

    with contextlib.ExitStack() as undo:
        takeover.start_processes_with(launch, undo)
        with pytest.raises(LookupError, match="probe"):
            multiprocessing.Process(name="probe").start()


def test_sizes_are_where_the_standard_classes_keep_them():
    executor = concurrent.futures.ProcessPoolExecutor(3, multiprocessing.get_context("fork"))
    with multiprocessing.pool.ThreadPool(3) as pool, executor:
        for standard, kind in ((pool, takeover.HollowPool), (executor, takeover.HollowExecutor)):
            hollow = object.__new__(kind)
            hollow.set_size(3)
            ((name, size),) = vars(hollow).items()
            assert getattr(standard, name) == size
