"""Pins the private names of multiprocessing that mpnb relies on."""

import importlib
import inspect
import multiprocessing
import multiprocessing.managers
import pickle
import threading

import pytest

import mpnb
from mpnb._compat import multiprocessing_internals


def test_the_standard_process_starts_through_our_hook():
    class Probe(multiprocessing_internals.StartedBy):
        def _launch(self):
            raise LookupError(multiprocessing_internals.target_of(self))

    with pytest.raises(LookupError, match="print"):
        Probe(target=print).start()
    assert list(inspect.signature(Probe._bootstrap).parameters) == ["self", "parent_sentinel"]
    assert callable(threading._shutdown)


def test_a_child_forks_by_default_but_may_still_choose(pool):
    assert pool.apply(lambda: multiprocessing.get_start_method(allow_none=True)) is None
    assert pool.apply(lambda: multiprocessing.get_start_method()) == "fork"


def test_a_standard_semaphore_takes_ours():
    standard = mpnb.Semaphore()
    semaphore = multiprocessing_internals.semaphore_of(standard)
    assert (semaphore.value(), semaphore.is_zero()) == (1, False)
    with standard:
        assert (semaphore.value(), semaphore.is_zero()) == (0, True)


def test_a_standard_lock_takes_our_mutex():
    lock = mpnb.RLock()
    mutex = multiprocessing_internals.semaphore_of(lock)
    assert isinstance(mutex, multiprocessing_internals.LikeSemLock) and "None, 0" in repr(lock)
    with lock, lock:
        assert "MainProcess, 2" in repr(lock)


def test_the_authentication_key_pickles_only_as_if_spawning():
    key = multiprocessing.current_process().authkey
    with multiprocessing_internals.as_if_spawning():
        assert (
            type(pickle.loads(pickle.dumps(key))) is multiprocessing_internals.AuthenticationString
        )
    with pytest.raises(TypeError):
        pickle.dumps(key)


def test_the_standard_heap_is_recognized(pool):
    assert pool.apply(
        lambda: multiprocessing_internals.is_on_standard_heap(multiprocessing.RawValue("i"))
    )
    assert not multiprocessing_internals.is_on_standard_heap(mpnb.RawValue("i"))


def test_the_services_targets_are_where_we_look_for_them():
    worker = importlib.import_module("torch.utils.data._utils.worker")._worker_loop
    server = multiprocessing.managers.BaseManager._run_server
    assert all(
        map(multiprocessing_internals.is_service, (worker, server))
    ) and not multiprocessing_internals.is_service(print)
