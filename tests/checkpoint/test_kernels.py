"""Results that outlive their kernel."""

import contextlib
import os
import shutil
import signal
import sys

import pytest

import mpnb
from tests.checkpoint.test_folder import VERSION_1
from tests.support import Flag, Kernel, wait_until

# What wrote the folder `version_1`, on Python 3.11.
VERSION_1_CELL = """
import mpnb

class Result:
    def __init__(self, x):
        self.square = x * x

def run(x):
    mpnb.report(loss=x)
    return Result(x)

results = mpnb.map(run, [2, 3, 2], checkpoint="version_1")
"""

DEFINITIONS = """
import dataclasses, enum, functools, os, pathlib, time, typing
import numpy as np, pandas as pd, torch
import mpnb

class Mood(enum.Enum):
    GOOD = 1

class Pair(typing.NamedTuple):
    x: int
    mood: Mood

@dataclasses.dataclass(frozen=True)
class Config:
    x: int
    tags: frozenset = frozenset({"one", "two", "three"})
    helper: object = lambda: 0

@dataclasses.dataclass
class Score:
    pair: Pair
    output: torch.Tensor

class Net(torch.nn.Sequential, typing.Generic[typing.TypeVar("T")]):
    @torch.no_grad()
    def predict(self, x):
        return self(torch.tensor([x], dtype=torch.float32))

torch.manual_seed(0)
model = Net(torch.nn.Linear(1, 4), torch.nn.ReLU(), torch.nn.Linear(4, 1))
optimizer = torch.optim.Adam(model.parameters())
model(torch.ones(1)).sum().backward()
optimizer.step()
frame = pd.DataFrame({"n": [1, 2], "s": ["a", None], "o": [{"p", "q"}, 1]})
frame["c"] = frame.s.astype("category")
words = {"alpha", "beta", "gamma", ("delta", 1), Config(0), Config(1), Mood.GOOD}
table = [{"id": n, "name": f"row {n}"} for n in range(100)]
rng = np.random.default_rng(0)

@functools.cache
def bonus():
    return len(words) + frame.n.sum() + len(table) + len(optimizer.state) + 0 * rng.random()

def fit(config):
    with open("ran", "a") as file:
        print(config.x, file=file)
    while config.x >= 4 and not pathlib.Path("go").exists():
        time.sleep(0.01)
    return Score(Pair(config.x, Mood.GOOD), model.predict(config.x in {"a", "b"}) + bonus())
"""
SWEEP = "scores = mpnb.map(fit, map(Config, range({})), checkpoint='runs')"


@pytest.fixture
def start_kernel(tmp_path, monkeypatch):
    with contextlib.ExitStack() as kernels:

        def start(hash_seed):
            with monkeypatch.context() as patch:
                patch.setenv("PYTHONHASHSEED", str(hash_seed))
                kernel = Kernel(tmp_path)
            kernels.callback(kernel.close)
            return kernel

        yield start


def test_a_killed_kernel_loses_only_unfinished_items_and_two_share_a_folder(start_kernel, tmp_path):
    ran, runs = Flag(tmp_path / "ran"), mpnb.Checkpoint(tmp_path / "runs")
    first = start_kernel(1)
    first.run(DEFINITIONS + "mpnb.default_pool(2)")
    first.start(SWEEP.format(8))
    wait_until(lambda: len(runs) == 4 and len(ran.pids()) == 6, 60)
    os.kill(first.pid, signal.SIGKILL)

    kernels = start_kernel(2), start_kernel(3)
    preambles = "import sklearn, os; os.environ['OTHER'] = '1'", "import sys; sys.path.append('x')"
    for kernel, preamble in zip(kernels, preambles, strict=True):
        kernel.run(f"{preamble}\nunrelated = [object() for _ in range(1000)]")
        kernel.run(f"# A comment.\n\n{DEFINITIONS}mpnb.default_pool(2)")
    cells = [kernel.start(SWEEP.format(40)) for kernel in kernels]
    ran.wait(10)  # Each is now at items 4 and 5.
    (tmp_path / "go").touch()
    for kernel, cell in zip(kernels, cells, strict=True):
        assert not kernel.finish(cell).error, cell.traceback
        assert "checkpoint" not in cell.stderr
        assert "40 / 40 (4 restored)" in str(kernel.run("%load_ext mpnb\n%mpnb status").displays)
        kernel.run(
            """
            assert [each.pair for each in scores] == [(x, Mood.GOOD) for x in range(40)]
            assert {(type(each), type(each.pair)) for each in scores} == {(Score, Pair)}
            assert scores[0].output == scores[39].output
            """
        )
    assert sorted(ran.pids()) == sorted([*range(6), *range(4, 40), *range(4, 40)])
    kernels[0].run(SWEEP.format(40))
    assert (len(runs), len(ran.pids())) == (40, 78)


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="Python's version is in the key")
def test_the_keys_of_version_1_are_still_found(kernel):
    folder = shutil.copytree(VERSION_1, kernel.folder / "version_1")
    for each in folder, *folder.rglob("*"):
        each.chmod(0o700)
    kernel.run(VERSION_1_CELL)
    kernel.run(
        """
        assert [(type(each), each.square) for each in results] == [(Result, n) for n in (4, 9, 4)]
        rows = mpnb.default_pool().table()
        assert [(row["state"], row["loss"]) for row in rows] == [("restored", x) for x in (2, 3, 2)]
        """
    )


def test_pmap_keeps_its_results_for_a_longer_grid(kernel):
    kernel.run("%load_ext mpnb\nfolder = 'my runs'")
    kernel.run("%%pmap x, y in zip(range(2), 'ab') --checkpoint 'my runs'\nx * y")
    kernel.run(
        "%%pmap x, y in zip(range(3), 'abc') --checkpoint {folder} --background --out r\nx * y"
    )
    kernel.run(
        """
        assert r.get() == ["", "b", "cc"]
        assert [row["state"] for row in r.table()] == ["restored", "restored", "done"]
        assert len(mpnb.Checkpoint("my runs")) == 3
        """
    )
