"""CPython's own Pool tests, run against mpnb.Pool."""

import multiprocessing
import unittest

import pytest

import mpnb

suite = pytest.importorskip("test._test_multiprocessing", reason="this Python has no test package")

PRIVATE = "pins a private attribute of multiprocessing.Pool"
EXCLUDED = {
    "test_map_no_failfast": "`map` raises the first error at once",
    "test_make_pool": PRIVATE,
    "test_pool_worker_lifetime": PRIVATE,
    "test_resource_warning": PRIVATE,
    "test_unpickleable_result": "a lambda is a valid result",
    "test_traceback": "the worker's frames are in the traceback, not in a RemoteTraceback cause",
    "test_worker_finalization_via_atexit_handler_of_multiprocessing": (
        "its subprocess imports multiprocessing.Pool by name; test_lifetime.py does the same"
    ),
}


@pytest.fixture(autouse=True)
def every_pool_is_mpnbs(monkeypatch):
    """Some of the tests name multiprocessing.Pool directly."""
    monkeypatch.setattr(multiprocessing, "Pool", mpnb.Pool)
    monkeypatch.setattr(multiprocessing.pool.Pool, "__init__", None)


def adapt(name):
    base = getattr(suite, name)
    skipped = {
        test: unittest.skip(reason)(getattr(base, test))
        for test, reason in EXCLUDED.items()
        if hasattr(base, test)
    }
    attributes = {"TYPE": "processes", "Pool": mpnb.Pool, "__module__": __name__, **skipped}
    return type(name[1:], (base, unittest.TestCase), attributes)


TestPool = adapt("_TestPool")
TestPoolWorkerErrors = adapt("_TestPoolWorkerErrors")
TestPoolWorkerLifetime = adapt("_TestPoolWorkerLifetime")
