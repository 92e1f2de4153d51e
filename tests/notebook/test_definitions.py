"""Anything defined in a cell runs in a worker as it does in the notebook."""

import sys

import pytest
import torch

from tests.cells import cell  # noqa: F401

# ruff: noqa: F811

# Each cell defines `f()`, whose result must be the same in a worker as in the notebook.
CELLS = {
    "lambda": "k = 3\nf = lambda: [k * i for i in range(3)][1:]",
    "recursion": """
        def even(n): return n == 0 or odd(n - 1)
        def odd(n): return n != 0 and even(n - 1)
        def f(): return even(10), odd(10)
    """,
    "closures that share a variable": """
        def make():
            n = 0
            def put(value):
                nonlocal n
                n = value
            def fact(k): return k * fact(k - 1) if k else n
            return put, fact
        put, fact = make()
        def f(): return put(2), fact(4)
    """,
    "decorators": """
        import contextlib, functools
        def twice(g):
            @functools.wraps(g)
            def wrapper(*args): return 2 * g(*args)
            return wrapper
        @contextlib.contextmanager
        def five(): yield 5
        @twice
        @torch.no_grad()
        def f(scale=3, *, shift=1):
            with five() as n: return n * scale + shift + torch.is_grad_enabled()
    """,
    "cache": """
        import functools
        @functools.cache
        def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
        fib.unit = "rabbits"
        class Box:
            @functools.lru_cache(maxsize=2)
            def get(self): return 1
            @functools.cached_property
            def size(self): return 2
        def f(): return fib(60), fib.unit, Box().get(), Box().size, Box.get.cache_info().maxsize
    """,
    "singledispatch": """
        import functools
        @functools.singledispatch
        def show(x): return "any"
        @show.register
        def _(x: int): return "int"
        class Shower:
            @functools.singledispatchmethod
            def show(self, x): return "any"
            @show.register
            def _(self, x: str): return "str"
        show(1), Shower().show("")
        def f(): return show(1), show(""), Shower().show(""), Shower().show(1)
    """,
    "partials": """
        import functools
        class Adder:
            def add(self, a, b): return a + b
            plus_one = functools.partialmethod(add, 1)
        f = functools.partial(Adder().plus_one, b=2)
    """,
    "generators and coroutines": """
        import asyncio, concurrent.futures
        def count(): yield from range(3)
        async def total(): return sum(count())
        def f():
            with concurrent.futures.ThreadPoolExecutor() as threads:
                return threads.submit(asyncio.run, total()).result()
    """,
    "inheritance": """
        class A:
            size = 1
            def name(self): return "A"
            @classmethod
            def make(cls): return cls()
            @staticmethod
            def zero(): return 0
        class B(A):
            size = 2
            def name(self): return "B" + super().name()
        class C(B, A):
            size = 1
            @property
            def __secret(self): return self.size
            def tell(self): return self.__secret
        def f(): return C.make().name(), C.zero(), C().tell(), C.__mro__
    """,
    "slots": """
        class P:
            __slots__ = ("x", "__y", "__weakref__")
            def __init__(self): self.x, self.__y = 1, 2
            def __eq__(self, other): return (self.x, self.__y) == (other.x, other.__y)
        p = P()
        def f(): return P(), p, hasattr(p, "__dict__")
    """,
    "dataclasses": """
        from dataclasses import InitVar, asdict, dataclass, field, fields, replace
        @dataclass(frozen=True, slots=True, order=True)
        class A:
            x: int = 1
        @dataclass(kw_only=True)
        class B:
            a: A = A()
            tags: list[str] = field(default_factory=lambda: ["t"], metadata={"m": 1})
            seed: InitVar[int] = 0
        def f(): return B(), asdict(B()), replace(A(), x=2), repr(B()), len(fields(B)), {A(): 1}
    """,
    "attrs": """
        import attrs
        @attrs.define
        class A:
            x: int = attrs.field(default="1", converter=int)
            y: list = attrs.Factory(list)
        def f(): return A(), attrs.asdict(A("2")), repr(A())
    """,
    "named tuples and typed dicts": """
        import collections, typing
        P = collections.namedtuple("P", "x y", defaults=[2])
        class Q(typing.NamedTuple):
            x: int
            def double(self): return 2 * self.x
        class D(typing.TypedDict, total=False):
            x: int
        def f(): return P(1), type(P(1)), Q(2).double(), Q(2)._asdict(), D(x=1), D.__optional_keys__
    """,
    "enums": """
        import enum
        class Color(enum.Enum):
            RED = 1
            CRIMSON = 1
            def lower(self): return self.name.lower()
        class Access(enum.IntFlag):
            NONE, R, W, RW = 0, 1, 2, 3
        class Mode(enum.StrEnum):
            FAST = enum.auto()
        class Planet(enum.Enum):
            EARTH = 6, 7
            def __init__(self, mass, radius): self.mass = mass
        class Coded(int, enum.Enum):
            def __new__(cls, code, label):
                member = int.__new__(cls, code)
                member._value_, member.label = label, label.upper()
                return member
            OK = 200, "ok"
        def f():
            return (Color.CRIMSON.lower(), Color["CRIMSON"], list(Color), Access.RW, Access.NONE,
                    Access.R | Access.W, ~Access.R, Mode("fast"), f"{Mode.FAST}",
                    Planet.EARTH.mass, Coded.OK + 1, Coded("ok").label, Coded.OK)
    """,
    "abstract classes": """
        import abc, collections.abc
        class Shape(abc.ABC):
            @abc.abstractmethod
            def area(self): ...
            @property
            @abc.abstractmethod
            def name(self): ...
        class Square(Shape):
            name = "square"
            def area(self): return 4
        Shape.register(int)
        class Three(collections.abc.Sequence):
            def __len__(self): return 3
            def __getitem__(self, i): return range(3)[i]
        def f():
            try: Shape()
            except TypeError: return Square().area(), isinstance(1, Shape), list(reversed(Three()))
    """,
    "generics and protocols": """
        import typing
        T, Id = typing.TypeVar("T", bound=int), typing.NewType("Id", int)
        P, Ts = typing.ParamSpec("P"), typing.TypeVarTuple("Ts")
        class Box(typing.Generic[T]):
            def __init__(self, item: T): self.item = item
        class IntBox(Box[int]): pass
        class Call(typing.Generic[P]): pass
        class Row(typing.Generic[*Ts]): pass
        @typing.runtime_checkable
        class HasItem(typing.Protocol):
            item: int
        def f(*args: P.args) -> "Later":
            return (Box[int](Id(1)).item, isinstance(IntBox(2), HasItem), isinstance(1, HasItem),
                    type(Row[int, str]()), type(Call[[int]]()))
    """,
    "a metaclass that reads the class body": """
        class Meta(type):
            def __new__(meta, name, bases, body, *, table):
                body["fields"] = [key for key in body if not key.startswith("_")]
                body["table"] = table + body["suffix"]
                return super().__new__(meta, name, bases, body)
            def __init__(cls, *args, table): MADE.append(cls.table)
            def __setattr__(cls, name, value): raise AttributeError("frozen")
            def __call__(cls): return cls.fields
        MADE = []
        class User(metaclass=Meta, table="users"):
            suffix = "_v1"
        def f(): return User(), User.table, MADE
    """,
    "a subclass hook": """
        REGISTRY = []
        class Plugin:
            def __init_subclass__(cls, *, key): REGISTRY.append((key, cls.size, cls))
        class One(Plugin, key="one"):
            size = 1
        def f():
            before = REGISTRY[:]
            class Two(One, key="two"): pass
            return before, REGISTRY.pop()[0]
    """,
    "descriptors": """
        class Field:
            def __set_name__(self, owner, name): self.name, self.owner = name, owner
            def __get__(self, obj, kind): return self.name, self.owner
        class Row:
            a = Field()
        def f(): return Row().a
    """,
    "a class that holds its own instances": """
        class Node:
            def __init__(self, n): self.n = n
            def __hash__(self): return hash(self.n)
            def __eq__(self, other): return self.n == other.n
        Node.seen = {Node(1): "one"}
        def f(): return Node.seen[Node(1)]
    """,
    "objects whose unpickling reads globals": """
        import collections, enum
        class Scale:
            def __init__(self): self.by = 2
        class Saved:
            def __getstate__(self): return 1
            def __setstate__(self, state): self.n = state * scale.by * np.ones(1).sum()
        class Holder:
            saved = Saved()
        class Size(enum.Enum):
            BIG = collections.namedtuple("Pair", "a b")(1, 2)
        first, scale = Saved(), Scale()
        def f(): return getattr(first, "n", 2), getattr(Holder.saved, "n", 2), Size.BIG.value.b
    """,
    "subclasses of builtins": """
        import collections, ctypes
        class Config(dict):
            __getattr__ = dict.__getitem__
        class Name(str): pass
        class Point(ctypes.Structure):
            _fields_ = [("x", ctypes.c_int)]
        config, counts = Config(lr=1), collections.defaultdict(lambda: Name("none"))
        def f(): return config.lr, type(counts[1]), Point(3).x, config
    """,
    "sentinels": """
        MISSING = object()
        def get(value=MISSING): return value is MISSING
        def f(): return get(), get(1)
    """,
    "weak references": """
        import weakref
        class Node: pass
        parent = Node()
        link, names = weakref.ref(parent), weakref.WeakKeyDictionary({parent: "p"})
        nodes = weakref.WeakValueDictionary(p=parent)
        def f(): return link() is parent, names[parent], nodes["p"] is parent
    """,
    "names looked up at run time": """
        import threading
        scale, lock = 7, threading.Lock()
        def unrelated(default=lock): return lock
        def helper(): return 1
        def f(): return globals()["helper"]() + eval("scale")
    """,
    "submodules": """
        import xml.dom.minidom
        def f(): return xml.dom.minidom.parseString("<a/>").firstChild.tagName
    """,
    "exec": """
        space = {"k": 2}
        exec("def g(): return k", space)
        g = space["g"]
        def f(): return g()
    """,
    "type hints": """
        import dataclasses, typing
        class Inner: pass
        @dataclasses.dataclass
        class Outer:
            inner: Inner | None = None
        def f(): return typing.get_type_hints(Outer)
    """,
    "a module with tied weights and hooks": """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.a, self.b = nn.Linear(2, 2), nn.Linear(2, 2)
                self.b.weight = self.a.weight
                self.register_buffer("shift", torch.ones(2))
                self.a.register_forward_hook(lambda layer, x, y: y + self.shift)
            def forward(self, x): return self.b(self.a(x))
        net = Net()
        net.a.bias.register_hook(lambda grad: grad * 0)
        def f():
            net.shift += 1
            net(torch.ones(2)).sum().backward()
            return net.a.weight is net.b.weight, [p.grad.tolist() for p in net.parameters()]
    """,
    "a model, its optimizer and its scheduler": """
        class Clipped(torch.optim.SGD):
            def __init__(self, parameters, limit):
                super().__init__(parameters, lr=1)
                self.limit = limit
        net = nn.Linear(2, 1)
        optimizer = Clipped(net.parameters(), 0.5)
        optimizer.register_step_pre_hook(lambda o, *_: net.bias.grad.clamp_(max=o.limit) and None)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)
        def f():
            for _ in range(2):
                net(torch.ones(2)).backward()
                optimizer.step(), schedule.step()
            return net.bias.item()
    """,
    "parametrized and lazy modules": """
        net = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
        lazy = nn.LazyLinear(3)
        def f(): return net(torch.ones(2)).tolist(), lazy(torch.ones(5)).shape
    """,
    "an autograd function": """
        class Flip(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x): return x.clone()
            @staticmethod
            def backward(ctx, grad): return -grad
        def f():
            x = torch.ones(1, requires_grad=True)
            Flip.apply(x).backward()
            return x.grad.item()
    """,
    "a dataset and its loader": """
        class Squares(torch.utils.data.Dataset[int]):
            def __len__(self): return 4
            def __getitem__(self, i): return i * i
        loader = torch.utils.data.DataLoader(
            Squares(), 2, shuffle=True, collate_fn=lambda batch: sorted(batch),
            generator=torch.Generator().manual_seed(1))
        def f(): return sorted(sum(loader, []))
    """,
    "torch.compile": """
        @torch.compile(backend="eager")
        def g(x): return x * 2
        net = torch.compile(nn.Linear(2, 2), backend="eager")
        def f(): return g(torch.ones(2)).tolist(), net(torch.ones(2)).tolist()
        f()
    """,
    "torch.jit": """
        @torch.jit.script
        def g(x): return x * 2
        def h(x): return x + 1
        net = torch.jit.trace(nn.Sequential(nn.Linear(2, 2)), torch.ones(2))
        def f(): return net(g(torch.jit.script(h)(torch.ones(2)))).tolist()
    """,
    "torch.fx and torch.func": """
        net = torch.fx.symbolic_trace(nn.Sequential(nn.Linear(2, 2), nn.ReLU()))
        slope = torch.func.vmap(torch.func.grad(lambda x: x**2))
        def f(): return net(slope(torch.ones(2))).tolist(), torch.ops.aten.neg(torch.ones(1)).item()
    """,
    "distributions": """
        normal = torch.distributions.LogNormal(torch.zeros(2), 1.0)
        normal.transforms[0].inv
        def f(): return normal.log_prob(torch.ones(2)).tolist()
    """,
    "scikit-learn": """
        from sklearn.base import BaseEstimator, TransformerMixin, clone
        from sklearn.pipeline import make_pipeline
        from sklearn.tree import DecisionTreeRegressor
        class Scale(TransformerMixin, BaseEstimator):
            def __init__(self, by=2): self.by = by
            def fit(self, X, y=None, sample_weight=None): return self
            def transform(self, X): return X * self.by
        X = np.arange(8.0).reshape(4, 2)
        model = make_pipeline(Scale(), DecisionTreeRegressor(random_state=0)).fit(X, X[:, 0])
        def f(): return model.predict(X).tolist(), clone(model).fit(X, X[:, 1]).predict(X).tolist()
    """,
    "data frames and images": """
        import pandas as pd, PIL.Image, scipy.sparse
        frame = pd.DataFrame({"n": range(5000), "s": "a", "t": pd.Timestamp(0, tz="UTC")})
        frame["c"] = frame.s.astype("category")
        image, eye = PIL.Image.new("RGB", (300, 300), "red"), scipy.sparse.eye(5000).tocsr()
        def f():
            frame.loc[0, "n"] = 9
            return frame.head(2).to_dict(), image.getpixel((1, 1)), eye.sum()
    """,
}
if sys.version_info >= (3, 12):
    CELLS["type parameters"] = """
        type Pair[T] = tuple[T, T]
        class Box[T: int]:
            def get[U](self, pair: Pair[U]) -> U: return pair[0]
        def f(): return Box[int]().get((1, 2))
    """


@pytest.mark.parametrize("source", CELLS.values(), ids=CELLS)
def test_it_runs_as_in_the_notebook(cell, source):
    if "torch.jit" in source and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    cell(source)
    cell("got = pool.apply(f)\nexpected = f()\nassert got == expected, (got, expected)")


def test_a_pydantic_model(cell):
    pytest.importorskip("pydantic")
    cell("""
        import pydantic
        class Config(pydantic.BaseModel):
            lr: float = 1
            @pydantic.field_validator("lr")
            @classmethod
            def halve(cls, lr): return lr / 2
        given = Config(lr=1)
        assert pool.apply(lambda: (Config(lr="4"), given)) == (Config(lr=4), given)
    """)


def test_names_imported_from_a_random_module_draw_from_each_workers_own_stream(cell):
    cell("""
        from random import randint, random
        from numpy.random import normal, rand
        generator = torch.manual_seed(0)
        def draw():
            return randint(0, 2**60), random(), rand(), normal(), torch.rand(4, generator=generator)
        assert all(str(a) != str(b) for a, b in zip(*pool.broadcast(draw)))
    """)


def test_a_result_is_of_the_notebooks_own_class_and_leaves_it_alone(cell):
    cell("""
        import dataclasses, enum
        class Color(enum.Enum):
            RED = 1
        class Oops(Exception): pass
        @dataclasses.dataclass
        class Point:
            x: int
            made = 0
        def make(x):
            Point.made += 1
            Point.extra = 1
            return Point(x), Color.RED, Oops(), Point, make
        before = dict(vars(Point))
        point, color, error, kind, function = pool.apply(make, (1,))
        assert point == Point(1) and color is Color.RED and type(error) is Oops
        assert kind is Point and function is make
        assert dict(vars(Point)) == before
    """)


def test_an_instance_of_a_redefined_class_keeps_its_old_class(cell):
    cell("class A:\n    def get(self): return 1\nold = A()")
    cell("""
        class A:
            def get(self): return 2
        results = pool.map(lambda a: (a.get(), type(a)), [old, A(), old])
        assert results == [(1, type(old)), (2, A), (1, type(old))]
    """)


def test_what_a_task_defines_comes_back(cell):
    cell("""
        def make(n):
            class Local:
                def get(self): return n
            return Local(), lambda: n + 1
        instance, function = pool.apply(make, (4,))
        assert (instance.get(), function()) == (4, 5)
        assert pool.map(lambda each: each.get(), [instance] * 4) == [4] * 4
    """)


def test_a_task_saves_and_loads_instances_of_cell_classes(cell):
    cell("""
        class Outer:
            class Net(nn.Linear): pass
        net = Outer.Net(1, 1)
        pool.apply(lambda: torch.save(net, "net.pt"))
        assert type(torch.load("net.pt", weights_only=False)) is Outer.Net
        pool.restart()
        assert pool.apply(lambda: type(torch.load("net.pt", weights_only=False))) is Outer.Net
    """)


def test_functions_from_a_script_that_was_run(cell, kernel):
    (kernel.folder / "tool.py").write_text("K = 2\ndef scale(x): return K * x\n")
    cell("%run tool.py\nK = 100\nassert pool.apply(scale, (3,)) == scale(3) == 6")


@pytest.mark.skipif(sys.version_info < (3, 15), reason="`lazy import` is new in Python 3.15")
def test_a_lazy_import_that_the_notebook_has_not_used(cell):
    cell("""
        lazy import fractions, no_such_module
        def half(wanted): return fractions.Fraction(1, 2) if wanted else no_such_module
        assert pool.apply(half, (True,)) == 0.5
    """)
