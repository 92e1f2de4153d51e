"""What a task changes does not reach the next call, and what set-up code changes lasts."""

import pytest

from tests.cells import cell  # noqa: F401

# ruff: noqa: F811

# A cell with a function that changes something of the notebook's, and returns what it then sees.
LEAKS = {
    "list": "xs = []\ndef f(_): xs.append(1); return len(xs)",
    "large list": "xs = [[i] for i in range(999)]\ndef f(_): xs[5][0] += 1; return xs[5]",
    "array": "a = np.zeros(10**5)\ndef f(_): a[-1] += 1; return a[-1]",
    "mode": "net = nn.Dropout()\ndef f(_): return net.train(not net.training).training",
    "class attribute": "class A: n = 0\ndef f(_): A.n += 1; return A.n",
    "new attribute": "class A: pass\ndef f(_): A.n = getattr(A, 'n', 0) + 1; return A.n",
    "list on a class": "class A: ns = []\ndef f(_): A.ns = A.ns + [1]; return A.ns",
    "default": "def f(_, seen=[]): seen.append(1); return seen",
    "closure": "def make(n):\n  def f(_):\n    nonlocal n; n += 1; return n\n  return f\n"
    "f = make(0)",
    "unpicklable": "xs = []\ndef f(_): xs.append(i for i in xs); return len(xs)",
    "context variable": "import contextvars\nv = contextvars.ContextVar('v', default=0)\nv.set(5)\n"
    "def f(_): v.set(v.get() + 1); return v.get()",
}


@pytest.fixture
def one(module_kernel):
    """Runs a cell. `pool` has one worker, which has run the earlier tests' tasks too."""
    module_kernel.run("""
        import sys, mpnb, numpy as np, torch
        from torch import nn
        pool = sys.one_worker = getattr(sys, "one_worker", None) or mpnb.Pool(1, show=False)
    """)
    return module_kernel.run


@pytest.fixture
def set_up(cell):
    """Like `one`, with a worker of its own for what is to last there."""
    cell("pool.resize(1)")
    return cell


def said(run):
    return run.stdout + run.stderr


# A notice comes once the worker has ended the call, which it does before it begins another.
THEN_WAIT = "\npool.map(abs, [1])"


@pytest.mark.parametrize("source", LEAKS.values(), ids=LEAKS)
def test_the_next_call_starts_from_the_notebook(one, source):
    one(f"{source}\ngot = [pool.map(f, [0]) for _ in range(3)]\nassert got == [[f(0)]] * 3, got")


def test_a_change_through_one_name_is_undone_for_another(one):
    one("""
        xs = []
        holder = {"xs": xs}
        assert pool.map(lambda _: holder["xs"] is xs, [0]) == [True]
        pool.map(lambda _: xs.append(1), [0])
        assert pool.map(lambda _: holder, [0]) == [holder]
    """)


@pytest.mark.parametrize(
    "value",
    [
        "{str(i) for i in range(999)}",
        "torch.zeros(10**5)",
        "nn.Linear(200, 200)",
        "np.zeros((500, 500))[::2]",
        "torch.eye(200).to_sparse()",
        "__import__('pandas').DataFrame({'a': range(9999), 'b': 'x', 'c': 0.5})",
        "np.ma.masked_less(np.arange(9999), 3)",
        "torch.Generator()",
    ],
)
def test_a_global_that_no_one_changes_is_loaded_once(one, value):
    one(f"""
        import sys
        state = [{value}]
        def is_the_same(_): return vars(sys).setdefault({value!r}, state) is state
        pool.map(is_the_same, [0]), pool.map(abs, [0])
    """)
    assert not said(one("assert pool.map(lambda i: is_the_same(i), [0]) == [True]" + THEN_WAIT))


def test_a_lost_change_is_named_once_for_each_definition(one):
    define = "def work(i): collected.append(i)\n"
    call = "pool.map(work, range(4))" + THEN_WAIT
    assert said(one(f"collected = []\n{define}{call}")).count("`collected`") == 1
    assert "collected" not in said(one(call))
    assert said(one(define + call)).count("`collected`") == 1


def test_items_that_train_a_global_model_are_independent(cell):
    run = cell("""
        net = nn.Linear(1, 1)
        optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
        def train(x):
            for _ in range(2):
                net(torch.tensor([x])).backward()
                optimizer.step()
            return net.weight.item(), net.bias.item()
        got = pool.map(train, [2.0] * 40)
        assert got == [train(2.0)] * 40
    """)
    assert said(run).count("`net`") == 1 and "`optimizer`" not in said(run)


def test_an_optimizer_that_a_task_makes_once_is_put_back_with_its_model(one):
    one("""
        net, optimizer = nn.Linear(1, 1), None
        def train(_):
            global optimizer
            optimizer = optimizer or torch.optim.SGD(net.parameters(), 0.1)
            net.bias.sum().backward()
            optimizer.step()
            return net.bias.item()
        got = pool.map(train, range(5)) + pool.map(train, range(5))
        assert got == [train(0)] * 10
    """)


@pytest.mark.parametrize(
    ("make", "path"),
    [
        ("[torch.zeros(1)]", "state[0]"),
        ("{'w': torch.zeros(1)}", "state['w']"),
        ("nn.BatchNorm1d(1)", "state.running_mean"),
        ("nn.Identity(); state.hidden = torch.zeros(1)", "state.hidden"),
    ],
)
def test_a_tensor_that_a_task_replaces_is_put_back(one, make, path):
    one(f"""
        state = {make}
        def step(_):
            {path} = {path} + 1
            return {path}.item()
        assert pool.map(step, range(9)) == [1] * 9
    """)


@pytest.mark.parametrize(
    ("make", "change"),
    [
        ("nn.Dropout()", "state.p = 0"),
        ("type('Totals', (), {})(); state.n = 0", "state.n += 1"),
        ("np.zeros(10**5)", "state[5] = 1"),
        ("[[0] for _ in range(50_000)]", "state[30_000].append(1)"),
        ("{'losses': [], 'net': nn.Dropout()}", "state['losses'].append(1)"),
        ("__import__('collections').Counter()", "state['a'] += 1"),
        ("__import__('sklearn.dummy').dummy.DummyRegressor()", "state.fit([[0]], [0])"),
    ],
)
def test_a_lost_change_of_any_kind_is_named(one, make, change):
    run = one(f"state = {make}\ndef f(_): {change}\npool.map(f, [0]){THEN_WAIT}")
    assert "`state`" in said(run)


def test_a_librarys_own_cache_is_undone_without_a_word(one):
    run = one("""
        from sklearn.neighbors import KNeighborsClassifier
        X = np.random.rand(99, 2)
        models = {"near": KNeighborsClassifier().fit(X, X[:, 0] > 0.5)}
        pool.map(lambda _: models["near"].predict(X), [0]), pool.map(abs, [1])
    """)
    assert not said(run)


def test_notes_on_a_tensor_are_not_training(one):
    run = one("""
        net = nn.Linear(1, 1)
        def note(_):
            net.bias.note = 1
            return id(net)
        assert len(set(pool.map(note, range(9), 1))) == 1
        assert pool.map(lambda _: vars(net.bias), [0]) == [{}]
    """)
    assert not said(run)


def test_a_lazy_layer_does_not_hide_the_training_of_its_neighbour(one):
    one("""
        net = nn.ModuleList([nn.Linear(1, 1), nn.LazyLinear(1)])
        assert len(set(pool.map(lambda _: net[0].bias.data.add_(1).item(), range(9)))) == 1
    """)


def test_training_a_shared_model_is_no_lost_change(one):
    run = one(
        """
        net = mpnb.share(nn.Linear(1, 1))
        def train(_):
            net.bias.sum().backward()
            net.bias.data += 1
        before = net.bias.item()
        pool.map(train, range(4))
        assert round(net.bias.item() - before) == 4
        pool.map(abs, [1])
        """
    )
    assert not said(run)


@pytest.mark.parametrize("function", ["lambda i: late(weights, i)", "partial(late, weights)"])
def test_a_change_first_found_late_is_named(one, function):
    run = one(f"""
        from functools import partial
        weights = torch.zeros(10**5)
        def late(w, i): w += i == 5
        pool.map({function}, range(9), 3)
    """)
    assert "`weights`" in said(run) and "partway" in said(run)
    assert "deepcopy" in said(run) and "mpnb.share" in said(run)  # It may be an output to fill.


@pytest.mark.parametrize("size", [1, 5000])
def test_no_item_sees_a_change_to_the_partial(one, size):
    one(f"""
        import functools
        def f(xs, i): xs.append(i); return len(xs)
        assert pool.map(functools.partial(f, [0] * {size}), range(50)) == [{size} + 1] * 50
    """)


def test_a_run_of_apply_calls_shares_a_cache(one):
    one("""
        cache = {}
        def f(i): return cache.setdefault("first", i)
        assert [pool.apply(f, (i,)) for i in range(5)] == [0] * 5
    """)
    one("assert pool.apply(f, (7,)) == 7")


def test_a_lazy_load_lasts_until_its_function_is_defined_again(one):
    define = """
        model = None
        def predict(_):
            global model
            model = model or [scale]
            return model[0]
    """
    one(define)
    one("scale = 1\nassert pool.map(predict, [0]) == [1]")
    one("scale = 2\nassert pool.map(predict, [0]) == [1]")
    one(define)
    one("assert pool.map(lambda _: model, [0]) == [None] and pool.map(predict, [0]) == [2]")


def test_an_earlier_calls_global_is_absent(one):
    one("""
        import inspect
        cut = 2
        pool.map(lambda _: cut, [0])
        assert pool.map(lambda _: inspect.currentframe().f_globals.get("cut"), [0]) == [None]
    """)


@pytest.mark.parametrize(
    "read",
    [
        "len(frame.query('a < @cut'))",
        "len(frame.query(text))",
        "int(frame.eval('a < @cut').sum())",
        "getattr(sys.modules[__name__], 'cut')",
        "__import__('sys').modules['__main__'].cut",
    ],
)
def test_a_name_that_is_looked_up_at_run_time_is_current(one, read):
    one(f"""
        import sys, pandas as pd
        frame = pd.DataFrame({{"a": range(10)}})
        def f(text): return {read}
        for cut in 2, 7:
            assert pool.map(f, ["a < @cut"]) == [cut]
    """)


def test_imap_binds_what_only_its_items_reach_as_at_the_call(one):
    one("""
        import threading
        scale, go = 1, threading.Event()
        class Reader:
            def read(self): return scale
        def readers():
            go.wait()
            yield Reader()
        results = pool.imap(lambda reader: reader.read(), readers())
        scale = 10
        go.set()
        assert list(results) == [1]
    """)


def test_what_set_up_code_changes_lasts_until_the_notebook_changes_it(set_up):
    set_up("""
        class A: n = 0
        xs = []
        def start(): xs.append("start"); A.n = 1
        def add(_): xs.append("task"); A.n += 1; return xs, A.n
        pool.broadcast(start)
        pool.map(add, [0])
        assert pool.map(add, [0]) == [(["start", "task", "task"], 3)]
    """)
    set_up("xs, A.n = [], 7\nassert pool.map(add, [0]) == [(['task'], 8)]")
    set_up("assert pool.map(add, [0]) == [(['task'], 8)]")


def test_freeing_a_large_value_spares_its_successor(set_up):
    set_up("""
        import time
        from mpnb._notebook import workspace
        def freed(_): return "other" not in [key.name for key in workspace.held]
        xs, other = torch.zeros(10**5), ("large" * 10**5,)
        pool.map(lambda _: len(xs) + len(other), [0])
        xs = []
        pool.broadcast(lambda: xs.append(1))
        del other
        deadline = time.monotonic() + 20
        while pool.map(freed, [0]) != [True]:
            assert time.monotonic() < deadline
            time.sleep(0.05)
        assert pool.map(lambda _: xs, [0]) == [[1]]
    """)


def test_an_optimizer_that_arrives_later_works_on_the_workers_own_model(set_up):
    set_up("""
        net = nn.Linear(1, 1, bias=False)
        pool.broadcast(lambda: nn.init.constant_(net.weight, 5).item())
        optimizer = torch.optim.SGD(net.parameters(), 1)
        def step(_):
            net.weight.grad = torch.ones(1, 1)
            optimizer.step()
            return net.weight.item()
        assert pool.map(step, range(2)) == [4, 3]
        optimizer.param_groups[0]["lr"] = 2
        assert pool.map(step, range(2)) == [1, -1]
    """)


def test_what_an_initializers_object_holds_is_the_workers_own(set_up):
    set_up("""
        net = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(net.weight)
        def start():
            global optimizer
            optimizer = torch.optim.SGD(net.parameters(), 1)
        def step(_):
            net.weight.grad = torch.ones(1, 1)
            optimizer.step()
            return net.weight.item()
        pool.broadcast(start)
        assert pool.map(step, range(2)) + pool.map(step, range(1)) == [-1, -2, -3]
    """)


DRAWS = {
    "numpy": ("np.random.default_rng(0)", "rng.random()"),
    "spawned": ("np.random.default_rng(0)", "rng.spawn(1)[0].random()"),
    "legacy": ("np.random.RandomState(0)", "rng.randn()"),
    "python": ("{'in': __import__('random').Random(0)}", "rng['in'].random()"),
    "torch": ("torch.Generator()", "tuple(torch.rand(2, generator=rng).tolist())"),
    "scipy": ("__import__('scipy.stats').stats.norm(); rng.random_state = 0", "rng.rvs()"),
}


@pytest.mark.parametrize(("make", "draw"), DRAWS.values(), ids=DRAWS)
def test_a_global_generator_never_repeats_unless_seeded(cell, make, draw):
    run = cell(f"""
        rng = {make}
        def draw(_): return {draw}
        assert len(set(pool.map(draw, range(20), 1) + pool.map(draw, range(20), 1))) == 40
        seeded = pool.map(draw, range(20), seed=1)
        assert len(set(seeded)) == 20 and seeded == pool.map(draw, range(20), 7, seed=1)
    """)
    assert not said(run)


def test_a_generator_in_a_partial_is_copied_exactly_and_named(one):
    run = one("""
        import functools
        rng = np.random.default_rng(0)
        got = pool.map(functools.partial(lambda g, _: g.random(), rng), range(3))
        assert got == [rng.random()] * 3
    """)
    assert "`rng`" in said(run) and "same numbers" in said(run)


def test_a_loop_that_spends_its_time_checking_a_global_is_told_once(one):
    run = one("""
        import time
        class Slow:
            def __getstate__(self): time.sleep(0.05)
        slow, quick = Slow(), []
        def f(): return len(quick), type(slow)
        for job in [pool.apply_async(f) for _ in range(30)]: job.get()
    """)
    assert said(run).count("`slow`") == 1 and "`quick`" not in said(run)


def test_a_broadcast_draws_differently_in_each_worker_and_an_initializer_alike(cell):
    cell("""
        rng = np.random.default_rng(0)
        def draw(): return rng.random()
        assert len({*pool.broadcast(draw), *pool.broadcast(draw)}) == 4
        def begin(): global first; first = draw()
        with mpnb.Pool(2, begin, show=False) as other:
            assert other.broadcast(lambda: first) == [draw()] * 2
    """)


STREAMS = """
        import random
        def draws(_=0): return torch.rand(2).sum().item(), np.random.rand(), random.random()
        def are_distinct(rows): return all(len(set(each)) == len(rows) for each in zip(*rows))
        def seed(_=0): torch.manual_seed(0), np.random.seed(0), random.seed(0)
"""


@pytest.mark.parametrize("seed", ["seed", "lambda _: np.random.seed(0)"])
def test_a_tasks_seed_does_not_reach_the_next_call(one, seed):
    one(f"""{STREAMS}
        rows = []
        for _ in range(3):
            pool.map({seed}, [0])
            rows += pool.map(draws, [0])
        assert are_distinct(rows)
    """)


def test_a_module_that_seeds_at_import_does_not_make_children_alike(cell):
    cell(f"""{STREAMS}
        open("seeding.py", "w").write(
            "import numpy, random, torch\\n"
            "torch.manual_seed(0), numpy.random.seed(0), random.seed(0)"
        )
        __import__("importlib").invalidate_caches()
        import seeding
        queue = mpnb.Queue()
        process = mpnb.Process(target=lambda: queue.put(draws()))
        process.start()
        assert are_distinct([queue.get(), *pool.broadcast(draws), *mpnb.spawn(draws, nprocs=2)])
        process.join()
        del __import__("sys").modules["seeding"], seeding
    """)


def test_a_seed_from_set_up_code_lasts(set_up):
    set_up(f"""{STREAMS}
        pool.broadcast(seed), seed()
        assert pool.map(draws, [0]) + pool.map(draws, [0]) == [draws(), draws()]
    """)


@pytest.mark.parametrize(
    ("make", "change"),
    [
        ("iter([1, 2])", "next(state)"),
        ("torch.optim.SGD([torch.ones(1)], 1)", "state.param_groups[0]['lr'] = 2"),
        ("np.random.SeedSequence(0)", "state.spawn(1)"),
        ("types.SimpleNamespace(a=np.zeros(3))", "state.a[0] = 1"),
        ("pd.DataFrame({'a': [1.0]})", "state['a'] += 1"),
        ("pd.DataFrame({'a': np.zeros(10**6)})", "state.loc[5, 'a'] = 1"),
        ("{'x': pd.DataFrame({'a': [1]})}", "state['x']['b'] = 'new'"),
    ],
)
def test_a_lost_change_to_other_data_is_named(one, make, change):
    source = f"import types, pandas as pd\nstate = {make}\ndef f(_): {change}\npool.map(f, [0])"
    assert "`state`" in said(one(source + THEN_WAIT))


def test_reading_a_frame_or_a_cached_property_is_no_change(one):
    run = one(
        """
        import functools, pandas as pd
        frame = pd.DataFrame({"a": range(9), "b": "x"}, pd.date_range("2020", periods=9))
        frame["c"] = pd.array([1] * 9, "Int64")
        class Data:
            def __init__(self): self.frame = frame.reset_index().set_index("index")
            @functools.cached_property
            def total(self): return self.frame.loc["2020-01-03"].a
        data = Data()
        pool.map(lambda _: (frame.groupby("b").a.sum(), frame.loc["2020-01-03"], data.total), [0])
        pool.map(abs, [1])
        """
    )
    assert not said(run)


@pytest.mark.parametrize(
    "function",
    ["lambda step: train(net, step)", "functools.partial(train, net)", "closure(net)"],
)
def test_a_global_that_only_items_reach_is_tied_to_the_functions(one, function):
    one(f"""
        import functools
        net = nn.Linear(1, 1)
        nn.init.zeros_(net.bias)
        slow, fast = (torch.optim.SGD(net.parameters(), rate) for rate in (1, 2))
        def train(net, step):
            net.bias.sum().backward()
            step()
            return net.bias.item()
        def closure(net): return lambda step: train(net, step)
        steps = [lambda: slow.step(), lambda: fast.step(), int] * 3
        function = {function}
        for call in pool.map, pool.imap:
            assert list(call(function, steps)) == [-1, -2, 0] * 3
    """)


def test_closures_as_items_are_independent_and_do_not_pile_up(one):
    one("""
        import gc
        class Net(nn.Linear): pass
        def thunks(net):
            def train(): return net.bias.data.add_(1).item()
            return [(lambda i: lambda: train())(i) for i in range(20)]
        def direct(net): return [lambda: net.bias.data.add_(1).item() for _ in range(20)]
        net = Net(1, 1)
        assert len(set(pool.map(lambda f: f(), direct(net) * 2))) == 1
        assert len(set(pool.map(lambda f: f(), thunks(net)))) == 1
        def count(): gc.collect(); return sum(type(each) is Net for each in gc.get_objects())
        assert pool.map(lambda f: f(), [*direct(net), count])[-1] < 10
    """)


@pytest.mark.parametrize("change", ["net[i].requires_grad_(False)", "net[i] = nn.Identity()"])
def test_a_frozen_or_replaced_layer_is_put_back(one, change):
    one(f"""
        net = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
        def ablate(i):
            {change}
            return sum(each.requires_grad for each in net.parameters())
        assert pool.map(ablate, [0, 1] * 3) == [2] * 6
    """)


def test_a_wrapper_that_forwards_attributes_travels(one):
    one("""
        class Wrapper:
            def __init__(self, inner): self.inner, self.me = inner, self
            def __getattr__(self, name): return getattr(self.inner, name)
        wrapped = Wrapper([1, 1])
        got = pool.apply(lambda other: Wrapper(wrapped.inner + other.me.inner), (wrapped,))
        assert got.count(1) == 4 and got.me is got
    """)
