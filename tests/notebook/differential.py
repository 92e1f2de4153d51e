"""Edits a notebook at random, and compares each call on a warm pool with the same in a fresh fork.

    python -m tests.notebook.differential FIRST_SEED SEEDS STEPS

The notebook is this process's `__main__`. A failure prints the cells that led to it.
"""

import contextlib
import os
import random
import re
import sys
import tempfile
import traceback
from pathlib import Path
from typing import NamedTuple

import mpnb


class Kind(NamedTuple):
    """Source text for one kind of value. `X` is the value, `N` a size and `K` a number."""

    make: str
    read: str
    changes: tuple[str, ...]
    is_tensor: bool = False


KINDS = [
    Kind("[K] * N", "X", ("X.append(K)", "X[-1] = float(X[-1])", "X.reverse()", "X[0] = K")),
    Kind("[str(i + K) for i in range(N)]", "X", ("X[len(X) // 2] = 'K'", "X.sort()")),
    Kind("[(str(i), K) for i in range(N)]", "X", ("X[0] = ('K', True)", "X.insert(1, X.pop())")),
    Kind(
        "[{'id': i, 'tags': [K]} for i in range(N)]",
        "X",
        ("X[-1]['id'] = K", "X[0]['tags'].append(K)", "X[1]['K'] = X[1].popitem()[1]"),
    ),
    Kind("{str(i): K for i in range(N)}", "X", ("X['0'] = -K", "X['1'] = X.pop('1')")),
    Kind("set(range(K, K + N))", "sorted(X)", ("X.add(-K)", "X.discard(max(X, default=0))")),
    Kind(
        "collections.defaultdict(list, {i: [K] for i in range(N)})",
        "X",
        ("X[-K].append(1)", "X[0].append(K)", "X.default_factory = collections.deque"),
    ),
    Kind("{'day': datetime.date(2000 + K, 1, 1), 'lr': K}", "X", ("X['lr'] += 1",)),
    Kind("bytearray(N)", "X", ("X[-1] = K",)),
    Kind("Box([Box(K) for _ in range(N)])", "X.show()", ("X.content[-1].content = K",)),
    Kind("[Box([K]) for _ in range(N)]", "[b.content for b in X]", ("X[1].content += [K]",)),
    Kind("np.arange(N * 40.0) + K", "X.tobytes()", ("X[-1] = K", "X[::2] += 1")),
    Kind("np.ones((N, 40))[:, ::2]", "X.tobytes()", ("X[1, 1] += K",)),
    Kind("np.array([str(i) for i in range(N)], object)", "list(X)", ("X[1] = 'K'",)),
    Kind(
        "pd.DataFrame({'a': range(K, K + N), 'b': 'x'})",
        "X.values.tolist()",
        ("X.loc[0, 'a'] = K", "X['K'] = 1", "X.loc[1, 'b'] = 'K'"),
    ),
    Kind(
        "torch.full((N * 40,), K.0)",
        "X.numpy().tobytes()",
        ("X.add_(K)", "X.data[-1] += 1", "X.numpy()[0] += K"),
        is_tensor=True,
    ),
    Kind(
        "nn.Linear(N, 8)",
        "[(p.detach().numpy().tobytes(), p.grad is None) for p in X.parameters()]",
        ("X.bias.data += K", "X.weight.data = X.weight.data + 1", "X.bias.sum().backward()"),
        is_tensor=True,
    ),
    Kind("nn.Dropout()", "(X.training, X.p)", ("X.train(not X.training)", "X.p = 1 / K")),
]
SIZES = 2, 30, 300, 4000

# How a value called NAME is bound, and how it is then reached.
PLACES = [
    ("NAME = VALUE", "NAME"),
    ("NAME = VALUE", "NAME"),
    ("NAME = VALUE", "globals()['NAME']"),
    ("NAME = {'held': VALUE}", "NAME['held']"),
    ("class NAME:\n    held = VALUE", "NAME.held"),
    ("Base.NAME = VALUE", "Derived.NAME"),
    ("NAME = closure(VALUE)", "NAME()"),
    ("def NAME(held=VALUE): return held", "NAME()"),
    ("def NAME(): pass\nNAME.held = VALUE", "NAME.held"),
    ("user.NAME = VALUE", "user.NAME"),
]

# What tasks read, and a statement that changes it.
SCALARS = [
    ("helper()", "def helper(): return K + scale"),
    ("helper()", "scale = K"),
    ("Derived().get()", "Base.get = lambda self: K * self.factor"),
    ("Derived().get()", "Base.factor = K"),
    ("user.rate()", "user.RATE = K"),
    ("os.environ.get('SHADE')", "os.environ['SHADE'] = 'K'"),
    ("decimal.getcontext().prec", "decimal.getcontext().prec = K"),
    ("logging.getLogger('a.b').getEffectiveLevel()", "logging.getLogger('a').setLevel(K)"),
    ("np.geterr()", "np.seterr(under=['ignore', 'warn'][K % 2])"),
    ("torch.backends.cudnn.benchmark", "torch.backends.cudnn.benchmark = K % 2 == 0"),
]

FIRST_CELL = """
import collections, datetime, decimal, functools, logging, os, zlib
import numpy as np, pandas as pd, torch
from torch import nn
import user
torch.set_num_threads(1)
class Box:
    def __init__(self, content): self.content = content
    def show(self): return [each.content for each in self.content]
class Base:
    factor = 1
    def get(self): return self.factor
class Derived(Base): pass
def closure(held): return lambda: held
def helper(): return scale
def brief(*values): return [zlib.crc32(repr(each).encode()) for each in values]
scale = 1
"""


class Slot(NamedTuple):
    kind: Kind
    path: str
    cell: str  # The one that made it.


class Session:
    def __init__(self, seed, pool):
        self.random = random.Random(seed)
        self.pool = pool
        self.cells = []
        self.slots = {}
        self.run(FIRST_CELL)

    def run(self, source):
        self.cells.append(source)
        exec(source, vars(sys.modules["__main__"]))

    def fill(self, text, path=""):
        text = text.replace("K", str(self.random.randint(1, 99))).replace("X", path)
        return re.sub(r"\bN\b", str(self.random.choice(SIZES)), text)

    def some_slots(self, most):
        slots = list(self.slots.values())
        return self.random.sample(slots, self.random.randint(0, min(most, len(slots))))

    def change_to(self, slot):
        return self.fill(self.random.choice(slot.kind.changes), slot.path)

    def define(self):
        name, kind = f"v{self.random.randrange(8)}", self.random.choice(KINDS)
        bind, path = (text.replace("NAME", name) for text in self.random.choice(PLACES))
        value = self.fill(kind.make)
        # A module's values and the notebook's travel apart, so they have no part in common.
        others = [slot for slot in self.some_slots(1) if "user" not in slot.path + path]
        if others and name not in others[0].path and self.random.random() < 0.4:
            kind, value = others[0].kind, others[0].path
            cell = ""
        else:
            cell = bind.replace("VALUE", value)
        self.run(bind.replace("VALUE", value))
        self.slots[name] = Slot(kind, path, cell)

    def run_again(self):
        for slot in self.some_slots(1):
            self.run(slot.cell)

    def change(self):
        for slot in self.some_slots(2):
            self.run(self.change_to(slot))

    def change_scalar(self):
        self.run(self.fill(self.random.choice(SCALARS)[1]))

    def call(self):
        """Its task reads some values, changes some, and reads them again."""
        used, count = self.some_slots(4), self.random.choice((1, 1, 5))
        # Within one call, only tensors are put back between items.
        changed = [s for s in used if count == 1 or (s.kind.is_tensor and "user" not in s.path)]
        given = [Slot(self.random.choice(KINDS), name, "") for name in ("fixed", "item")]
        if given[1].kind.is_tensor:  # Writes to it would come back.
            given[1] = given[1]._replace(kind=KINDS[0])
        changed = [slot for slot in (*changed, *given) if self.random.random() < 0.6]
        reads = [slot.kind.read.replace("X", slot.path) for slot in (*used, *given)]
        reads += [read for read, _ in self.random.sample(SCALARS, 3)]
        body = [f"before = brief({', '.join(reads)})", *map(self.change_to, changed)]
        body += ["Base.factor += 1"] if count == 1 and self.random.random() < 0.3 else []
        body.append(f"return before, brief({', '.join(reads)})")
        self.run("\n    ".join(["def task(fixed, item):", *body]))
        self.run(f"function = functools.partial(task, {self.fill(given[0].kind.make)})")
        self.run(f"items = [{self.fill(given[1].kind.make)}] * {count}")
        notebook = vars(sys.modules["__main__"])
        function, items = notebook.pop("function"), notebook.pop("items")
        expected = [in_a_fork(function, items[0])] * count
        for _ in range(self.random.randint(1, 2)):
            how = self.random.choice(("map", "imap"))
            self.cells.append(f"pool.{how}(function, items)")
            got = list(map(repr, getattr(self.pool, how)(function, items)))
            assert got == expected, f"the pool gave\n{got}\nand a fork\n{expected}"

    def step(self):
        moves = self.define, self.run_again, self.change, self.change_scalar, self.call
        self.random.choices(moves, (3, 1, 3, 2, 4))[0]()


def in_a_fork(function, item):
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        try:
            os.write(writer, repr(function(item)).encode())
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader) as result:
        text = result.read()
    os.waitpid(pid, 0)
    return text


def main(first_seed, seeds, steps):
    """Returns the number of calls that agreed."""
    calls = 0
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("user.py").write_text("RATE = 1\ndef rate(): return RATE\n")
        sys.path.insert(0, folder)
        with mpnb.Pool(2, show=False) as pool:
            for seed in range(first_seed, first_seed + seeds):
                session = Session(seed, pool)
                try:
                    for _ in range(steps):
                        session.step()
                except BaseException:
                    print(*session.cells, f"# Seed {seed} failed.", sep="\n", file=sys.stderr)
                    raise
                calls += sum(cell.startswith("pool.") for cell in session.cells)
    return calls


if __name__ == "__main__":
    # Imported under its own name, so that the cells have `__main__` to themselves.
    from tests.notebook import differential

    print(differential.main(*map(int, sys.argv[1:])), "calls agreed with a fork")
