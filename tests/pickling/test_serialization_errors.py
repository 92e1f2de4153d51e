"""What can't travel is named, and an exception arrives as it was raised."""

import dataclasses
import errno
import threading
import traceback

import pytest

import mpnb
from tests.cells import cell  # noqa: F401

# ruff: noqa: F811


@pytest.fixture(scope="module")
def pool(no_leaks):
    with mpnb.Pool(1) as pool:
        yield pool


PRELUDE = """
    import functools, sqlite3, threading, types
    from types import SimpleNamespace as Bag
    lock = threading.Lock()
    def same(x): return x
"""
CULPRITS = {
    "global": (
        "cfg = Bag(lr=1, db=Bag(lock=lock))\ndef train(x): return cfg\npool.map(train, [1])",
        "`train` uses the global `cfg`, whose `.db.lock` is a `_thread.lock`; "
        "create it in an initializer",
    ),
    "helper's global": (
        "db = sqlite3.connect(':memory:')\ndef query(): return db\npool.apply(lambda: query())",
        "`query` uses the global `db`, which is a `sqlite3.Connection`",
    ),
    "closure": (
        "def make(rows): return lambda: rows\npool.apply(make({'a': [0, (x for x in '')]}))",
        "uses the outer variable `rows`, whose `['a'][1]` is a `generator`",
    ),
    "class attribute": (
        "class A: guard = lock\npool.apply(A)",
        "`A` has the attribute `guard`, which is a `_thread.lock`",
    ),
    "default": ("def f(guard=lock): pass\npool.apply(f)", "`f` has the attribute `__defaults__`"),
    "partial": ("pool.apply(functools.partial(same, x=lock))", "`.keywords['x']` is a `_thread"),
    "bound method": (
        "class A:\n  __slots__ = 'guard'\n  def f(self): pass\n"
        "a = A(); a.guard = lock\npool.apply(a.f)",
        "`.__self__.guard` is a `_thread.lock`",
    ),
    "submodule": (
        "net = nn.Sequential(nn.ReLU()); net[0].guard = lock\npool.apply(lambda: net)",
        "['0'].guard` is a `_thread.lock`",
    ),
    "cycle": (
        "a = Bag(); a.b = Bag(parent=a, c=Bag(parent=a, guard=lock))\npool.apply(lambda: a)",
        "whose `.b.c.guard` is a `_thread.lock`",
    ),
    "attribute that is not pickled": (
        "class A:\n  def __getstate__(self): return {'b': self.b}\n"
        "a = A(); a.a, a.b, a.c = lock, iter(x for x in ''), lock\npool.apply(lambda: a)",
        "whose `.b` is a `generator`",
    ),
    "object that answers every attribute": (
        "class A(dict): __getattr__ = dict.__getitem__\na = A(guard=lock)\npool.apply(lambda: a)",
        "whose `['guard']` is a `_thread.lock`",
    ),
    "open file": (
        "log = open('log', 'w+')\npool.apply(lambda: log.write('x'))",
        "the global `log`, which is a `_io.TextIOWrapper`",
    ),
    "the pool": ("pool.apply(lambda: pool)", "the global `pool`, which is a `mpnb.pool.Pool`"),
    "item": ("pool.map(same, [1, {'a': lock}])", "whose `['a']` is a `_thread.lock`"),
    "result": (
        "pool.apply(lambda: [1, Bag(guard=threading.Lock())])",
        "the task returned a value, whose `[1].guard` is a `_thread.lock`; return plain data",
    ),
    "exception": (
        "def f(): raise ValueError('bad', threading.Lock())\npool.apply(f)",
        "the task raised ValueError: ('bad'",
    ),
    "global that does not load": (
        "class A:\n  def __reduce__(self): return int, ('x',)\na = A()\npool.apply(lambda: a)",
        "the global `a` could not be unpickled: ValueError: invalid literal",
    ),
    "result that does not load": (
        "class A:\n  def __reduce__(self): return int, ('x',)\npool.apply(A)",
        "could not be unpickled: ValueError: invalid literal",
    ),
}


@pytest.mark.parametrize(("source", "words"), CULPRITS.values(), ids=CULPRITS)
def test_the_culprit_is_named_and_the_pool_goes_on(cell, source, words):
    cell(PRELUDE)
    failed = cell(source, check=False)
    assert failed.error == "SerializationError", failed.traceback
    assert words in failed.contents("error")[0]["evalue"]
    assert failed.traceback.count("mpnb/_") <= 1  # IPython always shows the last frame.
    assert "cloudpickle" not in failed.traceback
    cell("assert pool.map(same, range(3)) == [0, 1, 2]")


def test_a_traceback_shows_the_cell_the_worker_and_the_item(cell):
    cell("def invert(x):\n    return 1 / x  # the failing line\ndef task(x): return invert(x[0])")
    failed = cell("pool.map(task, [[1], [0, 'z' * 999]])", check=False)
    assert failed.error == "ZeroDivisionError"
    for words in "1 / x  # the failing line", "invert(x[0])", "item 1 ([0, 'zzz", "in worker ":
        assert words in failed.traceback
    assert "z" * 100 not in failed.traceback
    assert "mpnb/" not in failed.traceback


def test_an_exception_from_a_cell_is_caught_by_its_class(cell):
    cell("""
        class Diverged(ArithmeticError):
            def __init__(self, step, *, loss):
                super().__init__(f"step {step}")
                self.loss = loss
        def train(): raise Diverged(3, loss=torch.ones(1))
        try:
            pool.apply(train)
        except Diverged as error:
            caught = error
        assert (str(caught), caught.loss) == ("step 3", 1)
    """)


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int


class Missing(FileNotFoundError):
    def __init__(self, name):
        super().__init__(errno.ENOENT, "no such thing", name)


class Mute(Exception):
    def __str__(self):
        raise RuntimeError


def throw(error):
    raise error


@pytest.mark.parametrize(
    ("fail", "attributes"),
    [
        (lambda: throw(Frozen(3)), ["code"]),
        (lambda: throw(Missing("x")), ["errno", "filename"]),
        (lambda: throw(Mute(1)), []),
        (lambda: throw(KeyboardInterrupt()), []),
        (lambda: next(iter(())), ["value"]),
        (lambda: threading.Lock().nothing, []),
        (lambda: __import__("no_such_module"), ["name"]),
        (lambda: compile("1 +", "text", "exec"), ["lineno", "text"]),
        (lambda: b"\xff".decode(), ["start", "object"]),
        (lambda: __import__("json").loads("{"), ["pos"]),
        (lambda: __import__("numpy").ones(1).sum(3), ["axis"]),
        (lambda: __import__("torch").linalg.inv(__import__("torch").zeros(1, 1)), []),
    ],
)
def test_an_exception_keeps_its_type_and_fields(pool, fail, attributes):
    with pytest.raises(BaseException) as here:
        fail()
    error = pool.apply(fail, return_exceptions=True)
    assert type(error) is here.type
    for name in "args", *attributes:
        assert getattr(error, name) == getattr(here.value, name)


def test_an_assert_that_pytest_has_rewritten(pool):
    def check(n):
        assert n == 1

    with pytest.raises(AssertionError, match="assert 2 == 1"):
        pool.apply(check, (2,))


def test_causes_notes_and_groups_keep_their_tracebacks(pool):
    def fail():
        try:
            throw(KeyError("inner"))
        except KeyError as error:
            error.add_note("a note")
            raise ExceptionGroup("outer", [error]) from OSError("cause")

    with pytest.raises(ExceptionGroup) as caught:
        pool.apply(fail)
    text = "".join(traceback.format_exception(caught.value))
    for words in "OSError: cause", 'throw(KeyError("inner"))', "a note", "direct cause":
        assert words in text


def test_exceptions_that_cause_each_other(pool):
    def fail():
        errors = [ValueError(index) for index in range(9)]
        group = ExceptionGroup("all", errors)
        for error in errors:
            error.__context__ = group
        raise group

    with pytest.raises(ExceptionGroup) as caught:
        pool.apply(fail, task_timeout=30)
    assert [error.args for error in caught.value.exceptions] == [(n,) for n in range(9)]


def test_endless_recursion_gives_a_short_traceback(pool):
    def dive():
        dive()

    with pytest.raises(RecursionError) as caught:
        pool.apply(dive)
    assert len(caught.traceback) < 250
