"""CPython's own tests of processes, queues, connections and locks, run against mpnb's."""

import multiprocessing
import multiprocessing.heap
import unittest

import pytest

import mpnb
from mpnb.processes.semaphores import Numbers

suite = pytest.importorskip("test._test_multiprocessing", reason="this Python has no test package")

STANDARD_SERVER = "signals the standard library's fork server; test_process.py kills mpnb's"
EXCLUDED = {
    "_TestProcess.test_forkserver_sigint": STANDARD_SERVER,
    "_TestProcess.test_forkserver_sigkill": STANDARD_SERVER,
    "_TestProcess.test_parent_process": "a process does not outlive its parent",
    "_TestQueue.test_queue_feeder_donot_stop_onexc": "put raises if it can't pickle its item",
    "_TestQueue.test_queue_feeder_on_queue_feeder_error": "it subclasses the standard queue",
    "TestSimpleQueue.test_closed": "pins private attributes of the standard queue",
}
NAMES = """
    Process Pipe Queue JoinableQueue SimpleQueue Lock RLock Semaphore BoundedSemaphore Condition
    Event Barrier Value Array RawValue RawArray Pool Manager get_start_method set_executable
""".split()  # noqa: SIM905


@pytest.fixture(autouse=True)
def everything_is_mpnbs(monkeypatch):
    """Some of the tests name multiprocessing's classes directly."""
    for name in NAMES:
        monkeypatch.setattr(multiprocessing, name, getattr(mpnb, name))


class UpperCaser(mpnb.Process):
    """The suite's own subclass is of the standard `Process`, so its methods are borrowed."""

    run, submit, stop = suite._UpperCaser.run, suite._UpperCaser.submit, suite._UpperCaser.stop

    def __init__(self):
        super().__init__()
        self.child_conn, self.parent_conn = mpnb.Pipe()


@pytest.fixture(autouse=True)
def helpers_are_mpnbs(monkeypatch):
    monkeypatch.setattr(suite, "_UpperCaser", UpperCaser)
    # The barrier tests count in a block of the standard library's heap.
    monkeypatch.setattr(multiprocessing.heap, "BufferWrapper", Numbers.create)


@pytest.fixture(autouse=True, scope="module")
def suite_is_preloaded():
    """Otherwise each of some hundred children would import it."""
    mpnb.preload(suite.__name__)


def adapt(name):
    base = getattr(suite, name)
    attributes = {each: staticmethod(getattr(mpnb, each)) for each in NAMES}
    for test in dir(base):
        if reason := EXCLUDED.get(f"{name}.{test}"):
            attributes[test] = unittest.skip(reason)(getattr(base, test))
    bases = (base,) if issubclass(base, unittest.TestCase) else (base, unittest.TestCase)
    return type(
        name.lstrip("_"), (*bases, suite.ProcessesMixin), attributes | {"__module__": __name__}
    )


TestProcess = adapt("_TestProcess")
TestSubclassingProcess = adapt("_TestSubclassingProcess")
TestQueue = adapt("_TestQueue")
TestSimpleQueue = adapt("TestSimpleQueue")
TestLock = adapt("_TestLock")
TestSemaphore = adapt("_TestSemaphore")
TestCondition = adapt("_TestCondition")
TestEvent = adapt("_TestEvent")
TestBarrier = adapt("_TestBarrier")
TestValue = adapt("_TestValue")
TestArray = adapt("_TestArray")
TestConnection = adapt("_TestConnection")
TestPoll = adapt("_TestPoll")
TestPollEintr = adapt("_TestPollEintr")
TestPicklingConnections = adapt("_TestPicklingConnections")
TestWait = adapt("TestWait")
