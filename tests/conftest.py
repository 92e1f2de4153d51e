import contextlib
import gc
import itertools
import threading

import psutil
import pytest
import torch

import mpnb
from mpnb._os import forkserver, segments, writes
from tests.support import Flag, Kernel, is_gone, wait_until


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("cuda"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def resources():
    """What a test could leak: processes, mpnb's threads, descriptors and segments."""
    me = psutil.Process()
    server = forkserver.shared_server().process.pid
    return {
        "processes": sum(
            child.pid != server and not is_gone(child.pid) and not is_tracker(child)
            for child in me.children(recursive=True)
        ),
        "threads": sum(
            thread.name.startswith("mpnb") and thread.name != "mpnb-memory"
            for thread in threading.enumerate()
        ),
        "descriptors": me.num_fds(),
        "segments": sum("memfd:mpnb" in line for line in open_maps()),
    }


def open_maps():
    if not psutil.LINUX:
        return []
    with open("/proc/self/maps") as maps:
        return maps.readlines()


def is_tracker(process):
    """The standard library starts one resource tracker, and keeps it."""
    try:
        return "resource_tracker" in " ".join(process.cmdline())
    except psutil.Error:
        return True


@pytest.fixture(scope="session", autouse=True)
def warm_server():
    """Start what lasts for the whole run, so that no test is blamed for it."""
    from multiprocessing import resource_tracker

    resource_tracker.ensure_running()
    writes.watch(0, 0)
    torch.cuda.device_count()
    with contextlib.suppress(ImportError):
        from jupyter_core.utils import ensure_event_loop

        ensure_event_loop()
    mpnb.preload("pytest", "tests.support")  # A worker imports the module of the test.
    with mpnb.Pool(1) as pool:
        pool.apply(torch.ones, (1,))
    gc.collect()
    gc.freeze()  # Keeps the collection after each test quick.


@pytest.fixture(scope="module", autouse=True)
def no_leaks(warm_server):
    """A module must end with no more of any resource than it began with."""
    gc.collect()
    segments.give_back()
    before = resources()
    yield
    leaked = {}

    def settled():
        gc.collect()
        segments.give_back()
        leaked.clear()
        leaked.update({k: n - before[k] for k, n in resources().items() if n > before[k]})
        return not leaked

    try:
        wait_until(settled, 10)
    except AssertionError:
        pytest.fail(f"leaked: {leaked}", pytrace=False)


@pytest.fixture
def pool():
    with mpnb.Pool(2) as pool:
        yield pool
        pool.terminate()


@pytest.fixture(scope="module", params=["local", "cluster"])
def cluster(request, no_leaks):
    """The `cluster` argument for each transport in turn."""
    if request.param == "local":
        yield None
        return
    pytest.importorskip("distributed")
    from tests.clusters import loopback_cluster

    with loopback_cluster() as client:
        yield client


@pytest.fixture
def make_pool(cluster):
    """Makes pools on each transport, and ends them after the test."""
    pools = []

    def make(processes=2, *args, **options):
        pools.append(mpnb.Pool(processes, *args, cluster=cluster, **options))
        return pools[-1]

    yield make
    for pool in pools:
        pool.terminate()


@pytest.fixture
def flag(tmp_path):
    """Makes flags."""
    numbers = itertools.count()
    return lambda: Flag(tmp_path / f"flag-{next(numbers)}")


@pytest.fixture(scope="module")
def module_kernel(tmp_path_factory, no_leaks):
    kernel = Kernel(tmp_path_factory.mktemp("kernel"))
    yield kernel
    kernel.close()


@pytest.fixture
def kernel(module_kernel):
    """A real kernel, shared by a module's tests, with its variables cleared and mpnb imported."""
    module_kernel.run("%reset -f\nimport mpnb")
    return module_kernel


@pytest.fixture
def fresh_kernel(tmp_path):
    kernel = Kernel(tmp_path)
    yield kernel
    kernel.close()
