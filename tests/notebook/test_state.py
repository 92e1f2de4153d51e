"""A call sees the notebook as it was when the call was made, and a worker's own state lasts."""

import pytest

from tests.cells import cell  # noqa: F401

# ruff: noqa: F811

# A cell that defines `f()`, and a later cell that changes what `f()` gives.
CHANGES = {
    "function": ("def f(): return 1", "def f(): return 2"),
    "helper": ("def g(): return 1\ndef f(): return g()", "def g(): return 2"),
    "class": ("class A: n = 1\ndef f(): return A().n", "class A: n = 2"),
    "class attribute": ("class A: n = 1\nclass B(A): pass\ndef f(): return B.n", "A.n = 2"),
    "list on a class": ("class A: ns = []\ndef f(): return A.ns", "A.ns.append(1)"),
    "deleted attribute": ("class A: n = 1\ndef f(): return hasattr(A, 'n')", "del A.n"),
    "patched method": (
        "class A:\n  def get(self): return 1\nf = lambda a=A(): a.get()",
        "A.get = lambda self: 2",
    ),
    "bound object": (
        "class A:\n  n = 1\n  def get(self): return self.n\na = A()\nf = a.get",
        "a.n = 2",
    ),
    "function attribute": ("def f(): return f.n\nf.n = 1", "f.n = 2"),
    "default": ("def f(ns=[]): return ns", "f.__defaults__[0].append(1)"),
    "closure": (
        "def make(n):\n  def put(m):\n    nonlocal n; n = m\n  return put, lambda: n\n"
        "put, f = make(1)",
        "put(2)",
    ),
    "rebound global": ("n = 1\ndef f(): return repr(n)", "n = 1.0"),
    "mutated global": ("c = {'a': [1]}\ndef f(): return repr(c)", "c['a'][0] = True"),
    "negative zero": ("c = [0.0]\ndef f(): return repr(c)", "c[0] = -0.0"),
    "new global": ("def f(): return len('ab')", "len = lambda _: 0"),
    "deleted global": ("len = lambda _: 0\ndef f(): return len('ab')", "del len"),
    "cache": (
        "import functools\nn = 1\n@functools.cache\ndef f(): return n",
        "n = 2; f.cache_clear()",
    ),
    "dispatch": (
        "import functools\n@functools.singledispatch\ndef g(x): return 1\ndef f(): return g(0)",
        "g.register(int, lambda x: 2)",
    ),
    "virtual subclass": (
        "import abc\nclass A(abc.ABC): pass\ndef f(): return isinstance(1, A)",
        "A.register(int)",
    ),
    "small tensor": ("t = torch.zeros(2)\ndef f(): return t.tolist()", "t.data[0] = 1"),
    "large tensor": ("t = torch.zeros(10**6)\ndef f(): return t.sum().item()", "t.numpy()[-1] = 1"),
    "large array": ("a = np.zeros((2000, 99))[:, ::2]\ndef f(): return a.sum()", "a[77, 7] = 1"),
    "training mode": ("net = nn.Dropout()\ndef f(): return net.training", "net.eval()"),
    "frozen weights": (
        "net = nn.Linear(1, 1)\ndef f(): return net.bias.requires_grad",
        "net.requires_grad_(False)",
    ),
}

# What a task reads, a cell that changes it, and a cell that changes it back.
SETTINGS = {
    "directory": ("os.getcwd()", "os.makedirs('sub', exist_ok=True)\n%cd sub", "%cd .."),
    "path": ("sys.path[0]", "sys.path.insert(0, '/nowhere')", "del sys.path[0]"),
    "environment": ("os.popen('echo $SHADE').read()", "%env SHADE=red", "del os.environ['SHADE']"),
    "logger": (
        "logging.getLogger('a.b').getEffectiveLevel()",
        "logging.getLogger('a').setLevel(5)",
        "logging.getLogger('a').setLevel(0)",
    ),
    "root logger": ("logging.root.level", "logging.root.setLevel(10)", "logging.root.setLevel(30)"),
    "logging off": ("logging.root.isEnabledFor(40)", "logging.disable()", "logging.disable(0)"),
    "warnings": (
        "('error', None, UserWarning, None, 0) in warnings.filters",
        "warnings.simplefilter('error', UserWarning)",
        "del warnings.filters[0]",
    ),
    "dtype": (
        "torch.ones(1).dtype",
        "torch.set_default_dtype(torch.float64)",
        "torch.set_default_dtype(torch.float32)",
    ),
    "device": (
        "torch.ones(1).device",
        "torch.set_default_device('meta')",
        "torch.set_default_device(None)",
    ),
    **{
        name: (read, write.format(True), write.format(False))
        for name, read, write in [
            ("grad", "torch.is_grad_enabled()", "torch.set_grad_enabled(not {})"),
            ("anomalies", "torch.is_anomaly_enabled()", "torch.autograd.set_detect_anomaly({})"),
            (
                "determinism",
                "torch.are_deterministic_algorithms_enabled()",
                "torch.use_deterministic_algorithms({})",
            ),
            ("cudnn", "torch.backends.cudnn.benchmark", "torch.backends.cudnn.benchmark = {}"),
            (
                "attention",
                "torch.backends.cuda.flash_sdp_enabled()",
                "torch.backends.cuda.enable_flash_sdp(not {})",
            ),
            (
                "precision",
                "torch.get_float32_matmul_precision()",
                "torch.set_float32_matmul_precision('medium' if {} else 'highest')",
            ),
            (
                "autocast",
                "(torch.ones(1, 1) @ torch.ones(1, 1)).dtype",
                "torch.set_autocast_enabled('cpu', {})",
            ),
            ("printing", "str(torch.ones(1) / 3)", "torch.set_printoptions(2 if {} else 4)"),
            ("float errors", "np.geterr()", "np.seterr(divide='raise' if {} else 'warn')"),
        ]
    },
}

AGREE = "seen.append(repr(f()))\nassert list(map(repr, pool.broadcast(f))) == [seen[-1]] * 2"


@pytest.mark.parametrize(("first", "change"), CHANGES.values(), ids=CHANGES)
def test_a_warm_pool_follows_the_notebook(cell, first, change):
    agree = "seen.append(repr(f()))\nassert repr(pool.apply(f)) == seen[-1]"
    # In one cell too, where no pause lets a cache expire.
    cell("\n".join(["seen = []", "pool.resize(1)", first, agree, change, agree]))
    cell(f"{agree}\nassert seen[0] != seen[1]")


@pytest.mark.parametrize(("read", "change", "undo"), SETTINGS.values(), ids=SETTINGS)
def test_a_warm_pool_follows_settings(cell, read, change, undo):
    cell(f"import logging, os, sys, warnings\nseen = []\ndef f(): return {read}\n{AGREE}")
    try:
        cell(f"{change}\n{AGREE}")
    finally:
        cell(undo)
    cell(f"{AGREE}\nassert seen[0] == seen[2] != seen[1]")


def test_background_jobs_each_keep_their_own_notebook(cell):
    cell("""
        import os, time
        def read(_):
            while not os.path.exists("go"): time.sleep(0.001)
            return n, big[0].item(), os.environ["JOB"]
        big, jobs = torch.zeros(10**5), []
        for n in range(3):
            big[0], os.environ["JOB"] = n, str(n)
            jobs.append(pool.map_async(read, range(5), 1))
        n = big[0] = 9
        open("go", "w").close()
        assert [job.get() for job in jobs] == [[(k, k, str(k))] * 5 for k in range(3)]
    """)


def test_imap_keeps_the_notebook_of_its_call(cell):
    cell("n = 1\nresults = pool.imap(lambda _: n, range(1000))\nn = 2")
    cell("assert set(results) == {1}")


def test_the_class_of_an_item_follows_the_notebook(cell):
    cell("""
        class Job:
            def run(self): return n
        def run(job): return job.run()
        for n in range(3):
            assert pool.apply(run, (Job(),)) == n and pool.map(run, [Job()] * 4) == [n] * 4
    """)


def test_a_lazy_global_loads_once_in_each_worker_until_the_notebook_changes_it(cell):
    cell("""
        import uuid
        model = None
        def get(_=None):
            global model
            if model is None: model = uuid.uuid4()
            return model
        loaded = pool.broadcast(get)
        assert len(set(loaded)) == 2 and model is None
    """)
    cell("assert set(pool.map(get, range(50))) <= set(loaded)")
    cell("assert pool.broadcast(lambda: model) == loaded")
    cell("model = 'mine'\nassert pool.broadcast(get) == ['mine'] * 2")
    cell("model = None\nassert not {'mine', *loaded} & set(pool.broadcast(get))")


def test_what_an_initializer_assigns_lasts_whatever_the_notebook_holds_under_that_name(cell):
    cell("""
        import threading
        lock, base = threading.Lock(), 0
        def start(n):
            global lock, base, fresh
            lock, base, fresh = threading.Lock(), n, n + 1
        with mpnb.Pool(1, start, (5,), maxtasksperchild=2) as other:
            assert other.map(lambda _: (lock.locked(), base, fresh), range(5)) == [(0, 5, 6)] * 5
            base = 1
            assert other.map(lambda _: base, range(5)) == [1] * 5
    """)


@pytest.mark.parametrize(
    "value",
    [
        "{}",
        "torch.zeros(10**5)",
        "nn.Linear(200, 200)",
        "np.zeros((500, 500))[::2]",
        "{str(i) for i in range(99)}",
        "torch.eye(200).to_sparse()",
        "__import__('pandas').DataFrame({'a': range(9999), 'b': 'x', 'c': 0.5})",
        "np.ma.masked_less(np.arange(9999), 3)",
        "torch.Generator()",
    ],
)
def test_an_unchanged_global_is_not_sent_again(cell, value):
    cell(f"""
        state = [{value}]
        def count():
            state.append(1)
            return len(state)
        assert pool.broadcast(count) == [2, 2]
    """)
    cell("assert pool.broadcast(lambda: count()) == [3, 3]")


@pytest.mark.parametrize("set_up", ["pool.apply(start)", "pool = mpnb.Pool(1, start)"])
def test_an_object_that_lives_in_a_worker_sees_fresh_globals(cell, set_up):
    cell(f"""
        pool.resize(1)
        config, table = {{"scale": 1}}, torch.zeros(10**5)
        def shift(): return 0
        class Model:
            def get(self): return config["scale"] + shift()
        def start():
            global model, look_up
            model, look_up = Model(), lambda: table[0].item()
        def use(): return model.get(), look_up()
        {set_up}
        assert pool.apply(use) == (1, 0)
    """)
    cell("def shift(): return 10\nassert pool.apply(use) == (11, 0)")
    cell("config['scale'] = table[0] = 2\nassert pool.apply(use) == (12, 2)")


def test_a_model_and_its_optimizer_stay_tied_when_first_used_apart(cell):
    cell("""
        pool.resize(1)
        net = nn.Linear(1, 1)
        optimizer = torch.optim.SGD(net.parameters(), lr=1)
        def tied(): return optimizer.param_groups[0]["params"][0] is net.weight
        pool.apply(lambda: net.training), pool.apply(lambda: optimizer.defaults)
        assert pool.apply(tied)
        optimizer.param_groups[0]["lr"] = 2
        pool.apply(lambda: optimizer.defaults)
        assert pool.apply(tied)
    """)


def test_a_callable_object_is_fresh_for_each_item(cell):
    cell("""
        class Collect(list):
            def __call__(self, item): return self.append(item) or len(self)
        assert pool.map(Collect(), range(50)) == [1] * 50
    """)
