import concurrent.futures
import multiprocessing
import multiprocessing.pool
import os

import joblib
import pytest
import torch.multiprocessing

import mpnb


def state():
    holders = multiprocessing, torch.multiprocessing, multiprocessing.pool
    holders += multiprocessing.Process, multiprocessing.pool.Pool
    holders += (concurrent.futures.ProcessPoolExecutor,)
    names = [
        {name: value for name, value in vars(each).items() if hasattr(value, "__call__")}  # noqa: B004
        for each in holders
    ]
    backends = dict(joblib.parallel.BACKENDS), joblib.parallel.DEFAULT_BACKEND
    return names, backends, multiprocessing.get_start_method(allow_none=True)


def test_uninstall_undoes_any_number_of_installs():
    before = state()
    mpnb.install()
    mpnb.install()
    assert state() != before
    kept = [multiprocessing.Queue]
    mpnb.uninstall()
    assert state() == before
    mpnb.uninstall()
    assert state() == before
    assert not isinstance(kept[0](), mpnb.Queue)


def test_pools_outlast_the_switch():
    with multiprocessing.get_context("fork").Pool(1) as earlier:
        mpnb.install()
        try:
            pool = multiprocessing.Pool(1)
            executor = concurrent.futures.ProcessPoolExecutor(1)
            assert earlier.apply(os.getppid) == os.getpid()
        finally:
            mpnb.uninstall()
    with pool, executor:
        assert pool.apply(lambda: 1) == executor.submit(lambda: 1).result() == 1


def test_threads_stay_threads(installed):
    with multiprocessing.pool.ThreadPool(2) as pool:
        assert pool.apply(os.getpid) == os.getpid()


def test_an_unknown_start_method(installed):
    with pytest.raises(ValueError, match="cannot find context"):
        multiprocessing.get_context("spoon")


def test_mpnb_itself(installed):
    with mpnb.Pool(1) as pool, mpnb.Manager() as manager:
        assert pool.apply(len, (manager.list([1, 2]),)) == 2
    assert mpnb.spawn(lambda rank: rank) == [0]


def test_dask_keeps_the_standard_processes(installed):
    utils = pytest.importorskip("distributed.utils")
    assert type(utils.get_mp_context()) is multiprocessing.context.SpawnContext


def test_submodules_that_ported_programs_use():
    import mpnb.connection

    near, far = mpnb.connection.Pipe()
    far.send(lambda: 3)
    assert mpnb.connection.wait([near, far], 20) == [near]
    assert near.recv()() == 3
