"""Workers have the user's own modules as the notebook has them."""

import itertools
import os
import textwrap
import time

import pytest

from tests.cells import cell  # noqa: F401

# ruff: noqa: F811

SOURCE = """
    import dataclasses
    RATE = {n}
    _HIDDEN = {n}
    options = dict(depth={n})
    def function(): return {n}
    def default(n={n}): return n
    def hidden(): return _HIDDEN
    table = dict(entry=lambda: {n})
    @dataclasses.dataclass
    class Thing:
        size: int = {n}
        def method(self): return {n}
    def everything():
        thing = Thing()
        return {{RATE, hidden(), options["depth"], function(), default(), table["entry"](),
                thing.size, thing.method()}}
"""
_numbers = itertools.count()


@pytest.fixture
def write(kernel, cell):
    """Writes a module that cells can import. Each write has a later time, as autoreload needs."""
    folder = kernel.folder / f"modules{next(_numbers)}"
    folder.mkdir()
    cell(f"import importlib, sys\nsys.path.insert(0, {str(folder)!r})")

    def write(name, source):
        path = folder / f"{name}.py"
        path.parent.mkdir(exist_ok=True)
        path.write_text(textwrap.dedent(source))
        os.utime(path, (time.time() + 2 * next(_numbers),) * 2)
        cell("importlib.invalidate_caches()")

    yield write
    cell(f"""
        sys.path.remove({str(folder)!r})
        for name, module in list(sys.modules.items()):
            if {str(folder)!r} in str(vars(module).get("__file__")): del sys.modules[name]
    """)


@pytest.fixture
def autoreload(cell):
    cell("%reload_ext autoreload")
    yield
    cell("%autoreload 0")


def test_a_reload_is_followed(cell, write):
    write("lib", SOURCE.format(n=1))
    cell("import lib\nassert pool.broadcast(lib.everything) == [{1}] * 2")
    write("lib", SOURCE.format(n=2))
    cell("importlib.reload(lib)\nassert pool.broadcast(lib.everything) == [{2}] * 2")
    cell("assert type(pool.apply(lib.Thing)) is lib.Thing")


def test_a_name_imported_before_a_reload_keeps_its_old_code(cell, write):
    write("lib", SOURCE.format(n=1))
    cell("import lib\nfrom lib import function, Thing\ndef f(): return function(), Thing().size")
    cell("pool.broadcast(f)")
    write("lib", SOURCE.format(n=2))
    cell("importlib.reload(lib)\nassert pool.broadcast(f) == [f()] * 2 == [(1, 1)] * 2")


def test_a_module_that_is_dropped_and_imported_again_is_followed(cell, write):
    write("lib", SOURCE.format(n=1))
    cell("import lib\npool.broadcast(lib.everything)")
    write("lib", SOURCE.format(n=2))
    cell("del sys.modules['lib']\nimport lib\nassert pool.broadcast(lib.everything) == [{2}] * 2")


@pytest.mark.parametrize("mode", ["1\n%aimport lib", "2", "3", "2 --full"])
@pytest.mark.parametrize(
    "edited",
    [SOURCE.format(n=2), SOURCE.format(n=1).replace("return 1", "return 2")],
    ids=["everything", "function bodies"],
)
def test_autoreload_is_followed(cell, write, autoreload, mode, edited):
    write("lib", SOURCE.format(n=1))
    write("user", "from lib import function\ndef call(): return function()")
    cell(f"%autoreload {mode}")
    cell("""
        import lib, user
        from lib import function, Thing
        thing = Thing()
        def f(): return function(), thing.method(), Thing().method(), user.call(), lib.everything()
        assert pool.broadcast(f) == [(1, 1, 1, 1, {1})] * 2
    """)
    write("lib", edited)
    cell("assert f()[:4] == (2, 2, 2, 2), f()")
    cell("got = pool.broadcast(f)\nassert got == [f()] * 2, (got, f())")
    cell("pool.restart()\nassert pool.broadcast(f) == [f()] * 2")


@pytest.mark.parametrize("used_before", [True, False])
@pytest.mark.parametrize("edited", [SOURCE.format(n=2), "def half_typed("], ids=["new", "broken"])
def test_an_edit_that_the_notebook_has_not_loaded_is_not_seen(cell, write, used_before, edited):
    write("lib", SOURCE.format(n=1))
    cell("sys.dont_write_bytecode = False\nimport lib")
    if used_before:
        cell("pool.apply(lib.everything)")
    write("lib", edited)
    cell("pool.restart()\nassert pool.broadcast(lib.everything) == [{1}] * 2")


def test_an_edit_is_not_seen_without_a_bytecode_cache_either(cell, write):
    write("lib", SOURCE.format(n=1))
    cell("sys.dont_write_bytecode = True\nimport lib\nsys.dont_write_bytecode = False")
    write("lib", SOURCE.format(n=2))
    cell("def f(): return lib.RATE, lib.hidden(), lib.function(), lib.default(), lib.Thing().size")
    cell("got = pool.apply(f)\nassert got == (1,) * 5, got")


@pytest.mark.parametrize(
    ("change", "read"),
    [
        ("lib.RATE = 0.5", "lib.RATE"),
        ("lib.RATE = True", "lib.RATE"),
        ("lib.added = [1]", "getattr(lib, 'added', None)"),
        ("del lib.RATE", "hasattr(lib, 'RATE')"),
        ("lib._HIDDEN = 5", "lib.hidden()"),
        ("lib.options['depth'] = 5", "lib.options"),
        ("lib.options['depth'] = 1.0", "lib.options"),
        ("lib.Thing.size = 5", "lib.Thing.size"),
        ("lib.RATE = lib.Thing(5)", "lib.RATE"),
        ("lib.RATE = torch.arange(10**5)", "lib.RATE"),
        ("lib.RATE = nn.ReLU", "lib.RATE"),
        ("lib.RATE = nn.Linear(1, 2)", "lib.RATE"),
        ("lib.RATE = lib.function", "callable(lib.RATE)"),
        ("lib.function = lambda: 5", "lib.everything()"),
        ("lib.Thing.method = lambda self: 5", "lib.everything()"),
        ("lib.table['entry'] = lambda: 5", "lib.everything()"),
    ],
)
def test_what_is_assigned_on_a_module_is_followed(cell, write, change, read):
    write("lib", SOURCE.format(n=1))
    cell(f"import lib\ndef f(): return repr({read})\nbefore, _ = pool.broadcast(f)")
    cell(f"{change}\nassert pool.broadcast(f) == [f()] * 2 != [before] * 2")
    cell("pool.restart()\nassert pool.apply(f) == f()")


def test_a_value_is_in_place_when_a_task_first_imports_the_module(cell, write):
    write("kit/__init__", "")
    write("kit/config", "lr = 1\nactivation = None")
    write("kit/train", "from . import config\ndef gelu(): pass\ndef rate(): return config.lr")
    cell("""
        import kit.config, kit.train
        kit.config.lr, kit.config.activation = 2, kit.train.gelu
        def f():
            from kit.train import rate, config
            return rate(), config.activation.__name__
        assert pool.apply(f) == (2, "gelu")
    """)


def test_a_child_does_not_import_the_parts_of_a_package_that_nothing_names(cell, write):
    write("kit/__init__", "")
    write("kit/heavy", "")
    cell("import kit\nimportlib.import_module('kit.' + 'heavy');")
    cell("assert pool.apply(lambda: 'kit' in sys.modules and 'kit.heavy' not in sys.modules)")


def test_a_librarys_object_in_a_module_is_the_childs_own(cell, write):
    write("lib", "from os import environ\nfrom sys import path")
    cell("import lib, os\nfrom os import environ")
    cell("assert pool.apply(lambda: lib.environ is environ is os.environ and lib.path is sys.path)")


def test_a_version_that_only_a_task_imported_gives_way_to_the_notebooks(cell, write):
    write("lib", SOURCE.format(n=1))
    cell("def f(): return __import__('lib').everything()\nassert pool.broadcast(f) == [{1}] * 2")
    write("lib", SOURCE.format(n=2))
    cell("import lib\nassert pool.broadcast(f) == [{2}] * 2")


def test_an_imported_object_is_still_the_modules_own(cell, write):
    write("lib", SOURCE.format(n=1))
    cell("""
        import lib
        from lib import options
        def f(n):
            options["depth"] += n
            return options["depth"], lib.options["depth"]
        assert pool.broadcast(f, 1) == [(2, 2)] * 2
    """)
    cell("options['depth'] = 10\nassert pool.broadcast(f, 1) == [(11, 11)] * 2")
    cell("lib.options = {'depth': 0}\nassert pool.broadcast(f, 1) == [(11, 0)] * 2")


def test_a_modules_model_has_the_notebooks_weights_and_keeps_its_optimizer(cell, write):
    write(
        "lib",
        """
        import torch
        net = torch.nn.Sequential(torch.nn.Linear(1, 1))
        optimizer = torch.optim.SGD(net.parameters(), lr=1)
        def step():
            net(torch.ones(1)).backward()
            optimizer.step()
            return net[0].bias.item()
        """,
    )
    swept = cell("import lib\nsweep = pool.map(lambda _: lib.step(), range(6), 3)")
    assert (swept.stdout + swept.stderr).count("`lib.net`") == 1
    cell("assert pool.broadcast(lib.step) == [first := lib.step()] * 2 and sweep == [first] * 6")


def test_a_registry_gets_each_entry_once(cell, write):
    write(
        "registry", "NAMES = []\ndef add(name):\n    assert name not in NAMES; NAMES.append(name)"
    )
    write("plugin", "import registry\nregistry.add('plugin')\ndef names(): return registry.NAMES")
    cell("import plugin, registry\nregistry.add('cell')")
    cell("assert pool.broadcast(lambda: registry.NAMES) == [['plugin', 'cell']] * 2")
    cell("assert pool.broadcast(plugin.names) == [['plugin', 'cell']] * 2")
    cell("pool.restart()\nassert pool.apply(plugin.names) == ['plugin', 'cell']")


def test_a_workers_own_module_state_lasts(cell, write):
    write("lib", "calls, lr = 0, 1\ndef count():\n    global calls; calls += 1; return calls")
    cell("import lib\nassert pool.broadcast(lib.count) == [1, 1]")
    cell("lib.lr = 2\nassert pool.broadcast(lib.count) == [2, 2]")


def test_a_librarys_subclass_hook_sees_the_class(cell, write):
    write(
        "lib",
        """
        class Plugin:
            def __init_subclass__(cls, *, key): cls.key = key
        class Named:
            def __init_subclass__(cls): assert cls.name
        """,
    )
    cell("""
        import lib
        class A(lib.Plugin, key="a"): pass
        class B(lib.Named): name = "b"
        assert pool.apply(lambda: (A.key, B.name)) == ("a", "b")
    """)


VALUES = """
    import collections, datetime, threading, types
    import numpy as np
    MISSING = object()
    mixed = {"lr": 1, "start": datetime.date(2020, 1, 1), "kinds": {type({}.keys())}}
    guarded = {"lr": 1, "inner": types.SimpleNamespace(lr=1, lock=threading.Lock())}
    recent = collections.deque([1])
    array = np.zeros(3)
    large = np.zeros(10**6)
    config = types.SimpleNamespace(lr=1)
    lock = threading.Lock()
    rate = 1
    def make(n): return lambda: n
    made = make(1)
    def configure(n):
        global made
        made = make(n)
    def default(mixed=mixed, marker=MISSING): return mixed["lr"], marker is MISSING
    class Thing:
        sizes = [1]
"""


@pytest.mark.parametrize(
    ("change", "read"),
    [
        ("lib.mixed['lr'] = 5", "lib.default()"),
        ("lib.guarded['lr'] = 5", "lib.guarded['lr']"),
        ("inner = lib.guarded['inner']; inner.lr = 5", "lib.guarded['inner'].lr"),
        ("lib.recent.appendleft(5)", "lib.recent"),
        ("lib.array.fill(5)", "lib.array"),
        ("lib.large[-1:] += 5", "lib.large.sum()"),
        ("vars(lib.config).update(lr=1.0)", "lib.config"),
        ("vars(lib)['rate'] = 5", "lib.rate"),
        ("vars(lib)['extra'] = 5", "hasattr(lib, 'extra')"),
        ("lib.Thing().sizes.append(5)", "lib.Thing.sizes"),
        ("lib.Thing.__len__ = lambda self: 0", "bool(lib.Thing())"),
        ("lib.make.tag = 5", "vars(lib.make)"),
        ("lib.np = torch", "lib.np.__name__"),
    ],
)
def test_any_value_follows_the_notebook_and_a_tasks_change_does_not_last(cell, write, change, read):
    write("lib", VALUES)
    cell(f"""
        import lib
        pool.resize(1)
        def f(_=0):
            with lib.lock: return repr({read})
        def task(_):
            {change}
            return f()
        before = f()
        [changed] = pool.map(task, [0])
        assert pool.map(f, [0]) == [before] != [changed]
    """)
    cell(f"{change}\nassert pool.map(f, [0]) == mpnb.spawn(f) == [changed]")


def test_a_value_that_changed_before_the_first_call_follows(cell, write):
    write("lib", VALUES + "    order = list(np.random.permutation(50))")
    cell("import lib\nlib.configure(5)")
    cell("assert pool.apply(lambda: (lib.made(), lib.order)) == (5, lib.order)")


def test_a_changed_value_that_cannot_travel_says_so_when_it_is_used(cell, write):
    write("lib", VALUES)
    cell("import lib, threading\nlib.lock = threading.RLock()\npool.apply(lib.default)")
    failed = cell("pool.apply(lambda: lib.lock.acquire())", check=False)
    assert failed.error == "SerializationError" and "`lib.lock`" in failed.traceback


def test_what_a_module_loads_lazily_is_loaded_by_each_worker(cell, write):
    source = """
        import socket
        connection, table, is_ready, loads = None, {}, False, 0
        def connect():
            global connection, loads
            if connection is None: connection, loads = socket.socket(), loads + 1
            return connection.fileno() > 0, loads
        def look_up():
            global is_ready
            if not is_ready: table["key"], is_ready = 1, True
            return table["key"]
    """
    write("lib", source)
    cell("import lib\npool.resize(1)\nlib.connect()")
    cell(
        "assert pool.map(lambda _: lib.connect(), [0]) == [pool.apply(lib.connect)] == [(True, 2)]"
    )
    cell("assert pool.map(lambda _: lib.look_up(), [0]) == [pool.apply(lib.look_up)] == [1]")


def test_a_modules_generator_gives_no_two_items_the_same_draws(cell, write):
    write(
        "lib", "import numpy\nrng = numpy.random.default_rng(0)\ndef draw(_): return rng.random()"
    )
    cell("""
        import lib
        draws = [*pool.map(lib.draw, range(4), 1), *pool.map(lib.draw, range(4), 1)]
        assert len(set(draws)) == 8
        assert pool.map(lib.draw, range(4), 1, seed=1) == pool.map(lib.draw, range(4), 4, seed=1)
        assert mpnb.spawn(lib.draw) == [lib.draw(0)]
    """)


@pytest.mark.parametrize(
    "load",
    [
        "lib = from_path('lib.py')",
        "lib = sys.modules['lib'] = from_path('lib.py')",
        "lib = types.ModuleType('lib'); exec(open('lib.py').read(), vars(lib))",
        "lib = sys.modules['lib'] = type(sys)('lib'); exec(open('lib.py').read(), vars(lib))",
        "zipfile.main(['-c', 'lib.zip', 'lib.py']); sys.path.insert(0, 'lib.zip'); import lib",
    ],
)
def test_a_module_follows_however_it_was_loaded(cell, kernel, load):
    (kernel.folder / "lib.py").write_text(
        "import threading\nlock, lr = threading.Lock(), 1\ndef rate(): return lr\nclass Thing: pass"
    )
    cell(f"""
        import importlib.util, os, sys, types, zipfile
        def from_path(path):
            spec = importlib.util.spec_from_file_location("lib", path)
            spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
            return module
        {load}
        os.remove("lib.py")
        def f(n):
            lib.lr += n
            return lib.rate(), lib.Thing
    """)
    try:
        cell("assert pool.map(f, [1]) == [(2, lib.Thing)]")
        cell("lib.lr = 5\nassert [pool.map(f, [n])[0][0] for n in (1, 2)] == [6, 7]")
    finally:
        cell("sys.modules.pop('lib', None)\nsys.path[:] = [p for p in sys.path if p != 'lib.zip']")


def test_a_tasks_change_to_a_modules_list_is_named_unless_it_is_private(cell, write):
    write("lib", "seen, _cache = [], {}\ndef work(i): seen.append(i); _cache[i] = i")
    run = cell("import lib\npool.map(lib.work, range(4))\npool.broadcast(int)")
    assert run.stderr.count("`lib.seen`") == 1 and "_cache" not in run.stderr
