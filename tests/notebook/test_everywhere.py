"""Set-up code runs in the notebook and in every child."""

import pytest

from tests.cells import cell  # noqa: F401
from tests.support import run_script

# ruff: noqa: F811

OPEN = """
    %%everywhere
    import os, sqlite3
    db = sqlite3.connect(":memory:")
    db.execute("create table t as select ?", [answer + {}])
    with open("runs", "a") as log: print({}, file=log)
"""


@pytest.fixture(autouse=True)
def extension(cell, kernel):
    (kernel.folder / "runs").write_text("")
    cell("%load_ext mpnb\ndef ask(_=0): return db.execute('select * from t').fetchone()[0]")
    yield
    cell("import mpnb._notebook.surroundings.everywhere as it\nit.registered.clear()")


def test_every_kind_of_child_has_its_own(cell):
    cell("answer = 42")
    cell(OPEN.format(0, 0))
    cell("""
        answer = 0  # Too late to matter, for a new worker as for an old one.
        assert ask() == 42
        assert pool.map(ask, range(2)) == pool.broadcast(ask) == [42] * 2
        assert mpnb.spawn(ask, nprocs=2) == [42] * 2
        pool.restart()
        assert pool.apply(lambda: (ask(), answer)) == (42, 0)
        process = mpnb.Process(target=lambda: os._exit(ask()))
        process.start(); process.join()
        assert process.exitcode == 42
        workers = dict(num_workers=1, multiprocessing_context=mpnb.get_context())
        loader = torch.utils.data.DataLoader([0], collate_fn=ask, **workers)
        assert list(loader) == [42]
    """)


def test_it_runs_once_in_each_and_a_new_version_replaces_it(cell, kernel):
    cell("answer = 1\npool.resize(1)")
    cell(OPEN.format(0, "'old'"))
    cell("assert pool.apply(ask) == pool.map(ask, [0])[0] == 1")
    cell(OPEN.format(1, "'new'"))
    cell("assert pool.apply(ask) == 2\npool.restart()\nassert pool.apply(ask) == 2")
    assert (kernel.folder / "runs").read_text().split() == ["old"] * 2 + ["new"] * 3


def test_a_name_that_the_notebook_assigns_later_is_sent(cell):
    cell("%%everywhere\nimport os\nme = os.getpid()")
    cell("assert pool.apply(lambda: me == os.getpid())\nme = 0\nassert pool.apply(lambda: me) == 0")


def test_its_classes_are_the_notebooks_and_its_functions_see_fresh_globals(cell):
    cell("%%everywhere\nclass Thing: pass\nthing = Thing()\ndef scaled(): return scale")
    cell("""
        scale = 2
        same, returned, got = pool.apply(lambda: (type(thing) is Thing, thing, scaled()))
        assert same and type(returned) is Thing and got == 2
    """)


def test_a_patch_is_made_once_in_each(cell):
    cell(
        "%%everywhere\nimport shlex\nold = shlex.quote\nshlex.quote = lambda text: old(text) + '!'"
    )
    cell("assert pool.apply(lambda: shlex.quote('a')) == 'a!'\nshlex.quote = old")


def test_an_error_is_the_real_one_and_a_cure_is_heard(cell):
    assert cell("%%everywhere\n1 / 0", check=False).error == "ZeroDivisionError"
    cell("import os\nme = os.getpid()\n@mpnb.everywhere\ndef set_up(): assert os.getpid() == me")
    failed = cell("pool.apply(int)", check=False)
    assert "AssertionError" in failed.traceback and "runs everywhere" in failed.traceback
    cell("@mpnb.everywhere\ndef set_up(): pass\nassert pool.apply(int) == 0")
    assert cell("mpnb.everywhere(3)", check=False).error == "TypeError"


def test_an_error_that_it_would_cure_says_so(cell):
    cell("import sqlite3\ndb = sqlite3.connect(':memory:')")
    assert "%%everywhere" in cell("pool.apply(ask)", check=False).traceback


def test_it_runs_on_a_cluster(tmp_path):
    pytest.importorskip("distributed")
    source = """
        import os, threading, mpnb
        from tests.clusters import loopback_cluster

        def set_up():
            global mine
            mine = threading.Lock(), os.getpid()

        if __name__ == "__main__":
            mpnb.everywhere(set_up)
            with loopback_cluster() as client, mpnb.Pool(1, cluster=client) as pool:
                print(pool.apply(lambda: mine[1] == os.getpid()))
    """
    assert run_script(tmp_path, source).stdout == "True\n"
