"""What makes an item run again, and what does not."""

import importlib.metadata
import random
import textwrap

import pytest

from mpnb._checkpoint import libraries
from tests.cells import cell  # noqa: F401

HELPERS = """
import importlib, os, pathlib, sys, tempfile
folder = tempfile.mkdtemp(dir=".")

def ran(function, items=(1,), on=None, **keywords):
    '''The results, and whether each was computed now.'''
    results = (on or pool).map(function, items, checkpoint=folder, **keywords)
    return results, [row["state"] == "done" for row in (on or pool).table()]

def write_module(name, text):
    pathlib.Path(f"{name}.py").write_text(text)
    pathlib.Path(importlib.util.cache_from_source(f"{name}.py")).unlink(missing_ok=True)
    importlib.invalidate_caches()
    if name in sys.modules:
        importlib.reload(sys.modules[name])
"""

# Each sets one thing that the task depends on to the number N, and has a term that shows it.
EDITS = {
    "helper(x)": "def helper(x): return inner(x) + N",
    "inner(0)": "def inner(x): return x * 2 + N",
    "scale": "scale = N",
    "with_default()": "def with_default(a=N, *, b=[N]): return a + b[0]",
    "closure()": "closure = (lambda n: lambda: n)(N)",
    "Child().get()": "class Base:\n    def get(self): return N\nclass Child(Base): pass",
    "Holder.size": "Holder.size = N",
    "Holder().shown": "Holder.shown = property(lambda self: N)",
    "config['deep'][0].value": "config['deep'][0].value = N",
    "weights[-1].item()": "weights.data[-1] = N",
    "model.bias.item()": "model.bias.data.fill_(N)",
    "grid[0, 1].item()": "grid[0, 1] = N",
    "frame.name[1]": "frame.loc[1, 'name'] = 'n' + 'N'",
    "rows[70]['a']": "rows[70]['a'] = N",
    "sorted(tags)": "tags = {'a', 'b' + 'N'}",
    "cached()": "@functools.cache\ndef cached(): return N",
    "made()": "made = run_text('k = N\\ndef f(): return k')",
    "twin()": "twin = run_text('k = N\\ndef f(): return k')",
    "utils.g()": "write_module('utils', 'import deep\\ndef g(): return deep.f() + N')",
    "getattr(deep, 'LIMIT')": "deep.LIMIT = N",
    "lazily()": "write_module('lazy', 'def f(): return N')",
    "locked.f()": "write_module('locked', LOCKED.format(N))",
    "len(frame.query('n < @cutoff'))": "cutoff = N",
    "str(torch.ones(1).dtype)": "torch.set_default_dtype(DTYPES[N])",
    "str(np.ones(1) / 3)": "np.set_printoptions(precision=N + 1)",
    "str(decimal.Decimal(1) / 3)": "decimal.getcontext().prec = N + 1",
    "shlex.join(['a'])": "shlex.quote = lambda text: text * N",
    "set_up": "@mpnb.everywhere\ndef up():\n    global set_up; set_up = N",
}
START = '''
import decimal, functools, shlex, types, pandas as pd
write_module("deep", "LIMIT = 0\\ndef f(): return LIMIT")
write_module("utils", "")
write_module("locked", "")
import deep, utils, locked
LOCKED = """
import sqlite3
db = sqlite3.connect(":memory:")
db.execute("create table t as select {}")
def f(): return db.execute("select * from t").fetchone()
"""
class Holder: pass
def run_text(text):
    exec(text, names := {})
    return names["f"]
DTYPES = torch.half, torch.float, torch.double
config = {"deep": [types.SimpleNamespace()]}
weights, model, grid = torch.zeros(10_000), nn.Linear(1, 1), np.zeros((3, 2)).T
frame = pd.DataFrame({"name": ["a", "b", "c"], "n": [0, 1, 2]})
rows = [{"a": 0} for _ in range(100)]
def lazily():
    from lazy import f
    return f()
'''
NO_EDITS = [
    "unrelated = object()",
    "import colorsys, xml.dom.minidom",
    "os.environ['UNRELATED'] = os.urandom(4).hex()",
    "sys.path.append(os.urandom(4).hex())",
    "utils.unrelated = os.urandom(4)",
    "frame = frame.copy(); weights = weights.clone()",
    "torch.rand(1); import matplotlib; matplotlib.rcParams['lines.linewidth'] += 1",
]


def test_no_edit_gives_a_stale_result_and_no_other_change_a_rerun(fresh_kernel):
    """The plain loop is the judge. A state that has been seen before must be restored."""
    chance, state, seen = random.Random(16), dict.fromkeys(EDITS, 0), set()
    task = f"def task(x): return [{', '.join(EDITS)}]"
    run = fresh_kernel.run
    run("import mpnb, numpy as np, torch\nfrom torch import nn\npool = mpnb.Pool(1, show=False)")
    run(HELPERS + START + "\n".join(each.replace("N", "0") for each in EDITS.values()))
    edits = [(term, 1) for term in EDITS]
    edits += [(term, chance.randrange(3)) for term in chance.choices(list(EDITS), k=20)]
    chance.shuffle(edits)
    for term, number in edits:
        for value in number, *([state[term]] if chance.random() < 0.3 else []):
            state[term] = value
            run("# A comment.\n" * chance.randrange(4) + EDITS[term].replace("N", str(value)))
            run(chance.choice(NO_EDITS) + "\n" * chance.randrange(1, 4) + task)
            is_new = tuple(state.values()) not in seen
            seen.add(tuple(state.values()))
            checked = run(
                f"got = ran(task); assert got == ([task(1)], [{is_new}]), got", check=False
            )
            assert not checked.error, f"{term} = {value}\n{checked.stderr}{checked.traceback}"


@pytest.fixture
def run(cell):  # noqa: F811
    cell(HELPERS)
    return cell


def test_items_that_a_task_can_tell_apart_have_different_keys(run):
    run(
        """
        import collections, pandas as pd
        a, t = np.arange(4).reshape(2, 2), torch.arange(4.0).reshape(2, 2)
        shared = []
        items = [
            1, 1.0, True, "1", b"1", 1j, np.int64(1), np.uint64(1), 0.0, -0.0, None, (), [], {},
            set(), frozenset(), (1, 2), [1, 2], ((1,), 2), (1, (2,)), {1: 2}, {2: 1},
            {1: 1, 2: 2}, {2: 2, 1: 1},
            collections.OrderedDict({1: 2}), [shared, shared], [[], []], bytearray(b"1"),
            a, a.T, a.ravel(), a.astype("u8"), a.astype(object), np.asfortranarray(a),
            a.view("M8[s]"), np.ma.array(a), np.ma.array(a, mask=a > 1), np.array(1),
            t, t.T, t[0], t[1], t[:, 0], t.view(torch.int32), t.bfloat16(), nn.Parameter(t),
            t[0, 0], t.clone().requires_grad_(),
            t * 1j, (t * 1j).conj(), t.to_sparse(), (t + 1).to_sparse(),
            t.to("meta"), t[:0], t.untyped_storage(), (t + 1).untyped_storage(),
            pd.DataFrame(a), pd.DataFrame(a, index=[1, 2]), pd.DataFrame(a, columns=["x", "y"]),
            pd.Series(["a", "b"]), pd.Series(["a", "b", "c"])[1:], pd.Series(["a", "b"], name="n"),
            pd.Series([1, None], dtype="Int64"), pd.Series([1, 0], dtype="Int64"),
            list(range(99)), tuple(range(99)), list(map(float, range(99))), np.sin, np.cos, len,
            lambda: 1, lambda: 2, lambda: 1.0, torch.Generator().manual_seed(1), torch.Generator(),
        ]
        for item in items:
            assert ran(lambda item: 0, [item])[1] == [True], item
        assert not any(ran(lambda item: 0, items)[1])
        """
    )


def test_what_only_an_item_reaches_is_in_its_key(run):
    run(
        """
        class Config:
            def value(self): return rate
        for rate, is_new in (1, True), (2, True), (1, False):
            assert ran(lambda c: c.value(), [Config()]) == ([rate], [is_new])
        for dtype in torch.float64, torch.float32:
            torch.set_default_dtype(dtype)
            assert ran(lambda t: (t / 2).dtype, [torch.tensor(1)]) == ([dtype], [True])
        """
    )


def test_classes_with_one_name_are_told_apart(run):
    run(
        """
        def make(n):
            class Kind:
                number = n
            return Kind
        for is_new in True, False:
            A, B = make(1), make(2)
            [(a, b, c)], states = ran(lambda C: (A(), B(), C()), [C := make(3)])
            assert (type(a), type(b), type(c), states) == (A, B, C, [is_new])
        """
    )


def test_an_initializer_counts_as_it_was_when_it_ran(run):
    run(
        """
        def start(factor):
            global made
            made = factor * base
        base, task = 1, lambda x: made
        with mpnb.Pool(1, start, (2,)) as other:
            assert ran(task, on=other) == ([2], [True])
            base = 5
            assert ran(task, on=other)[0] == [2]
            other.restart()
            assert ran(task, on=other) == ([10], [True])
        for factor, is_new in (3, True), (2, False):
            with mpnb.Pool(1, start, (factor,)) as other:
                assert ran(task, on=other) == ([5 * factor], [is_new])
        """
    )


def test_what_broadcasts_leave_in_the_workers_is_in_the_key(run):
    run(
        """
        def add(n):
            global total, helper
            total += n
            helper = lambda: total + offset
        total, offset, task = 0, 0, lambda x: helper()
        for expected in 1, 2:
            pool.broadcast(add, 1)
            assert ran(task) == ([expected], [True])
        offset = 10
        assert ran(task) == ([12], [True])
        for total in 5, 0:
            assert ran(task) == ([10 + total], [True])
        pool.restart()
        pool.broadcast(add, 1)
        assert ran(task) == ([11], [True])
        pool.restart()
        pool.broadcast(add, 1)
        assert ran(task) == ([11], [False])
        """
    )


def test_a_worker_that_missed_a_broadcast_stores_nothing_for_those_that_did_not(run):
    run(
        """
        def set_up():
            global scale
            scale = 5
        def task(x):
            if not os.path.exists(mark := f"{folder}/died"):
                open(mark, "w").close()
                os._exit(1)
            return scale
        scale = 1
        pool.resize(1)
        pool.broadcast(set_up)
        """
    )
    assert "not stored" in run("assert ran(task, retries=1) == ([1], [True])").stderr
    run("pool.broadcast(set_up); assert ran(task) == ([5], [True])")


def test_a_layer_called_query_brings_no_other_globals(run):
    run(
        """
        import pandas as pd, types
        attention, frame = types.SimpleNamespace(query=abs), pd.DataFrame({"n": [1, 2, 3]})
        text = "n > " + "@" + "limit"
        for limit in 1, 2:
            assert ran(lambda x: attention.query(x)) == ([1], [limit == 1])
            count = lambda item: len(item[0].query(item[1]))
            assert ran(count, [(frame, text)]) == ([3 - limit], [True])
        """
    )


def test_what_an_earlier_task_loaded_is_loaded_again(run):
    run(
        """
        loaded = None
        def task(x):
            global loaded
            loaded = loaded or name
            return loaded
        for name in "ab":
            assert ran(task, range(4))[0] == [name] * 4
        """
    )


def test_a_library_counts_by_its_version(run):
    run(
        """
        def task(x):
            import mpmath
            return mpmath.mpf(x)
        assert [ran(task)[1], ran(task)[1]] == [[True], [False]]
        names = vars(sys.modules["mpmath"])
        version, names["__version__"] = names["__version__"], "0.0.1"
        assert ran(task)[1] == [True]
        names["__version__"] = version
        """
    )


def test_a_package_from_a_folder_counts_by_its_files(tmp_path):
    def build(checksum):
        (folder := tmp_path / checksum).mkdir()
        (folder / "METADATA").write_text("Name: mine\nVersion: 0.1\n")
        (folder / "direct_url.json").write_text("{}")
        (folder / "RECORD").write_text(f"mine/__init__.py,sha256={checksum},10\n")
        return libraries._build_of(importlib.metadata.PathDistribution(folder))

    assert build("a") != build("b")


def test_a_patch_or_a_registration_in_a_module_counts(run):
    module = textwrap.dedent(
        """
        import fractions, gymnasium
        fractions.Fraction.extra = lambda self: {}
        class Env:
            size = {}
        gymnasium.register("Mine-v0", "effects:Env")
        """
    )
    run(
        f"""
        import fractions, gymnasium
        def task(x):
            name = gymnasium.spec("Mine-v0").entry_point
            size = gymnasium.envs.registration.load_env_creator(name).size
            return fractions.Fraction().extra(), size
        for numbers in (1, 1), (2, 1), (2, 2):
            write_module("effects", {module!r}.format(*numbers))
            import effects
            assert ran(task) == ([numbers], [True])
        """
    )


def test_a_rerun_names_its_cause(run):
    run("task = lambda x: model(torch.ones(1)).item() * scale\nscale = 1")
    assert "checkpoint" not in run("model = nn.Linear(1, 1); ran(task)").stderr
    assert "since this differs: `model`]" in run("model = nn.Linear(1, 1); ran(task)").stderr


def test_a_value_that_can_never_be_found_again_is_named(run):
    run(
        """
        class Stamped:
            def __getstate__(self): return {"id": os.urandom(8)}
        thing = Stamped()
        """
    )
    assert "since `thing` pickles differently" in run("ran(lambda x: bool(thing))").stderr
    assert "since the item (" in run("ran(bool, [thing])").stderr
    run("pool.broadcast(len, [Stamped() for _ in range(30_000)])")
    assert "the set-up `len` reaches more than" in run("ran(bool)").stderr


def test_everywhere_code_counts_once_unless_it_builds_on_itself(fresh_kernel):
    run = fresh_kernel.run
    run(f"import mpnb\npool = mpnb.Pool(1, show=False)\n{HELPERS}%load_ext mpnb")
    setup = """%%everywhere
import sqlite3, textwrap as wrapping
db = sqlite3.connect(":memory:")
db.execute("create table t as select {}")
wrapping.dedent = lambda text: text"""
    run("task = lambda x: db.execute('select * from t').fetchone()[0]")
    for number, is_new in (1, True), (1, False), (2, True):
        run(setup.format(number))
        run(f"assert ran(task) == ([{number}], [{is_new}])")
    for start in 1, 3:
        run(f"doubled = {start}")
        for factor in 2, 4:
            run("%%everywhere\ndoubled = doubled * 2")
            run(f"assert ran(lambda x: doubled) == ([{start * factor}], [True])")
