"""The fork server imports ahead of its children, and no import can spoil it."""

import os
import signal
import sys

import psutil
import pytest
import torch

import mpnb
from mpnb._os import forkserver, system
from mpnb._os.handles import Handle
from tests.support import wait_until

HARMFUL = {
    "a thread": "import threading; threading.Timer(3600, print).start()",
    "torch's threads": "import torch; torch.set_num_threads(2); torch.ones(10**6).sum()",
    "an open file": "log = open(__file__)",
    "an error": "import colorsys; raise RuntimeError",
    "an exit": "import colorsys; raise SystemExit",
}


@pytest.fixture(scope="module", autouse=True)
def own_server(no_leaks):
    """These tests leave modules and standbys behind, so they get a server of their own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(forkserver, "_server", None)
        patch.setattr(forkserver, "_preloads", forkserver._preloads.copy())
        forkserver.shared_server()
        yield


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes a module that the server can import."""
    monkeypatch.syspath_prepend(tmp_path)

    def write(source):
        name = f"written_{os.urandom(4).hex()}"
        (tmp_path / f"{name}.py").write_text(source)
        return name

    return write


def loaded(*names):
    return [name in sys.modules for name in names], torch.ones(10**6).sum().item()


def in_a_new_worker(function, *args):
    with mpnb.Pool(1, threads=2) as pool:
        return pool.apply(function, args, task_timeout=60)


@pytest.mark.skipif(not psutil.LINUX, reason="needs /proc")
@pytest.mark.parametrize("source", HARMFUL.values(), ids=HARMFUL)
def test_a_harmful_import_is_left_out_and_the_rest_go_on(module, flag, source):
    running = flag()
    older = mpnb.Process(target=running.set_and_hang)
    older.start()
    running.wait()
    names = module(""), module(source), module("")
    mpnb.preload(*names)
    assert in_a_new_worker(loaded, *names) == ([True, False, True], 10**6)
    os.kill(older.pid, signal.SIGUSR1)
    older.join()
    assert older.exitcode == -signal.SIGUSR1


def test_an_exit_is_reported_during_an_import(module, flag):
    running, importing, release = flag(), flag(), flag()
    older = mpnb.Process(target=running.set_and_hang)
    older.start()
    running.wait()
    mpnb.preload(module(waiting(importing, release)))
    try:
        importing.wait()
        older.kill()
        wait_until(lambda: older.exitcode == -signal.SIGKILL)
    finally:
        release.set()
    older.join()


def test_a_fork_goes_ahead_of_imports_that_it_does_not_need(module, flag):
    first, release_first, spare, release_spare = flag(), flag(), flag(), flag()
    forkserver.preload([module(waiting(first, release_first))])
    forkserver.preload([module(waiting(spare, release_spare))], needed=False)
    try:
        first.wait()
        status, far_status = map(Handle, os.pipe())
        forkserver.shared_server().fork("builtins:len", far_status, forkserver.Lifeline())
        release_first.set()
        spare.wait()
        assert system.is_readable(status.fd)
    finally:
        release_first.set()
        release_spare.set()


def test_an_import_sees_the_variables_of_its_time(module, monkeypatch):
    monkeypatch.setenv("SHADE", "red")
    name = module("import os; shade = os.environ['SHADE']")
    mpnb.preload(name)
    assert in_a_new_worker(lambda: sys.modules[name].shade) == "red"


def waiting(importing, release):
    return (
        "from tests.support import Flag\n"
        f"Flag({str(importing.path)!r}).set(); Flag({str(release.path)!r}).wait()"
    )


def test_a_variable_that_torch_reads_at_import_gets_a_new_server(monkeypatch):
    first = forkserver.shared_server()
    monkeypatch.setenv("SHADE", "red")
    assert forkserver.shared_server() is first
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")
    assert in_a_new_worker(lambda: torch._dynamo.config.disable) is True
