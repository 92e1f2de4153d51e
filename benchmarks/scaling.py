"""Start-up, growth and memory: `python -m benchmarks.scaling`. It needs 10 GiB of memory."""

import functools
import gc
import itertools
import operator
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import psutil
import torch

import mpnb
from tests.support import Kernel

STEP = """
import torch
def step(_):
    net = torch.nn.Linear(4, 1)
    optimizer = torch.optim.Adam(net.parameters())
    net(torch.ones(4)).sum().backward()
    optimizer.step()
"""
SPIN = "def spin(count): return sum(i * i for i in range(count))\n"


def seconds(work: Callable[[], Any], repeats: int = 3) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def timed(setup: str, statement: str) -> str:
    clock = "time.perf_counter()"
    return f"import time\n{setup}\nstart = {clock}\n{statement}\nprint({clock} - start)"


def in_new_pythons(setup: str, statement: str, at_once: int = 1) -> float:
    """The median of three runs; of the slowest process, if there are several."""
    command = [sys.executable, "-c", timed(setup, statement)]
    times = []
    for _ in range(3):
        running = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(at_once)]
        times.append(max(float(each.communicate()[0]) for each in running))
    return statistics.median(times)


def row(what: str, figure: str) -> None:
    print(f"| {what} | {figure} |", flush=True)


def start_up() -> None:
    row("`import mpnb`", f"{in_new_pythons('', 'import mpnb') * 1e3:.0f} ms")
    ours = in_new_pythons(STEP, "import mpnb; mpnb.Pool(2).map(step, [0])")
    joblib = "import joblib; joblib.Parallel(2)([joblib.delayed(step)(0)])"
    row("Cold first optimizer step", f"{ours:.2f} s; joblib {in_new_pythons(STEP, joblib):.2f} s")


def in_a_kernel() -> None:
    with tempfile.TemporaryDirectory() as folder:
        kernel = Kernel(folder)
        try:
            load = float(kernel.run(timed("", "%load_ext mpnb")).stdout)
            row("`%load_ext mpnb`", f"{load * 1e3:.0f} ms")
            kernel.run(f"import mpnb\n{SPIN}pools = [mpnb.Pool(2, show=s) for s in (False, True)]")
            times: list[list[float]] = [[], []]
            for shown in (0, 1) * 7:
                cell = timed("", f"pools[{shown}].map(spin, [100_000] * 800)")
                times[shown].append(float(kernel.run(cell).stdout))
            off, on = map(statistics.median, times)
            row("A CPU-bound map with the view off and on", f"{off:.2f} s and {on:.2f} s")
        finally:
            kernel.close()


def speed_up() -> None:
    independent = in_new_pythons(SPIN, "[spin(100_000) for _ in range(400)]", at_once=2)
    warm = f"{SPIN}import mpnb; pool = mpnb.Pool(2); pool.broadcast(spin, 1)"
    pooled = in_new_pythons(warm, "pool.map(spin, [100_000] * 800)")
    row("A CPU-bound map, against two independent processes", f"{independent / pooled:.0%}")


def trivial_floor() -> None:
    """What a trivial item costs with no pool at all, in two processes that share the cores."""
    setup = """
import mmap, pickle
items, position = list(range(1000, 17_000)), memoryview(mmap.mmap(-1, 8)).cast("q")
def task(x): return x + 1
def trip(values): return pickle.loads(pickle.dumps(values))
def bare(items): return [task(item) for item in items]
def recorded(items, index=0, scalars={int}):
    values = []
    for item in items:
        position[0] = index = index + 1
        value = task(item)
        if type(value) in scalars:
            values.append(value)
    return values
"""
    bare, recorded = (
        in_new_pythons(setup, f"for _ in range(200): trip({loop}(trip(items)))", at_once=2)
        / (2 * 200 * 16_000)
        for loop in ("bare", "recorded")
    )
    row("Floor for a trivial item: pickling and the call", f"{bare * 1e6:.3f} µs")
    row("The same, recording the item and checking the result", f"{recorded * 1e6:.3f} µs")


def records_floor() -> None:
    """What any pool that does not fork the notebook pays for a global list of 400,000 dicts."""
    rows = [{"id": i, "name": f"row {i}", "tags": [i % 7]} for i in range(400_000)]
    data = pickle.dumps(rows, 5)

    def every_part() -> Iterator[object]:
        joined, lists = itertools.chain.from_iterable, map(operator.itemgetter("tags"), rows)
        return itertools.chain(joined(rows), joined(map(dict.values, rows)), joined(lists))

    def scan(parts: tuple[object, ...] = tuple(every_part())) -> None:
        assert all(map(operator.is_, every_part(), parts))

    gc.disable()
    times = [
        seconds(work) for work in (lambda: pickle.dumps(rows, 5), lambda: pickle.loads(data), scan)
    ]
    gc.enable()
    row(
        "400,000 dicts: one pickle, one load, one look at each part",
        ", ".join(f"{t:.2f} s" for t in times),
    )


ADDED_WORKERS = """
import os, time, psutil, torch, pandas, sklearn.svm, {module} as mp
from transformers import BertModel
def task(_):
    time.sleep(0.2)
    return os.getpid(), BertModel, pandas.DataFrame, sklearn.svm.SVC
def run(count):
    began = time.perf_counter()
    with mp.Pool(count) as pool:
        pids = {{each[0] for each in pool.map(task, range(count), 1)}}
        seconds = time.perf_counter() - began
        return seconds, sum(psutil.Process(pid).memory_full_info().uss for pid in pids) / len(pids)
run(1)
(few, _), (many, each) = min(run(2) for _ in range(3)), min(run(10) for _ in range(3))
print(f"{{(many - few) / 8 * 1000:.0f}} ms and {{each / 2**20:.0f}} MiB")
"""


def added_worker() -> None:
    costs = [
        subprocess.check_output(
            [sys.executable, "-c", ADDED_WORKERS.format(module=name)], text=True
        )
        for name in ("mpnb", "torch.multiprocessing")
    ]
    what = "Each added worker, with transformers, pandas and scikit-learn imported"
    row(what, f"{costs[0].strip()}; with fork {costs[1].strip()}")


def with_new_data(mebibytes: int, work: Callable[[torch.Tensor], Any]) -> float:
    """The median of five, each after a pause in which memory kept for reuse is given back."""
    times = []
    for _ in range(5):
        time.sleep(3)
        times.append(seconds(functools.partial(work, torch.ones(mebibytes << 18)), 1))
    return statistics.median(times)


def growth() -> None:
    def compare(what: str, measure: Callable[[int], float], small: int, large: int) -> None:
        first, second = measure(small), measure(large)
        row(what, f"{first:.2f} s and {second:.2f} s: {second / first:.1f}x")

    with mpnb.Pool(2, show=False) as pool:

        def items(count: int) -> float:
            return seconds(lambda: pool.map(abs, range(count)))

        def tensor(mebibytes: int) -> float:
            return with_new_data(mebibytes, lambda data: pool.apply(torch.sum, (data,)))

        compare("1 and 10 million items", items, 10**6, 10**7)
        compare("A tensor argument of 410 MiB and 4 GiB", tensor, 410, 4096)

    def copy(mebibytes: int) -> float:
        return with_new_data(mebibytes, lambda data: data.numpy().copy())

    compare("NumPy's copy of the same, in one process", copy, 410, 4096)

    def workers(count: int) -> float:
        def use() -> None:
            with mpnb.Pool(count, show=False) as pool:
                pool.broadcast(torch.ones, 1)

        return seconds(use)

    compare("Starting, using and ending 6 and 64 workers", workers, 6, 64)


def memory() -> None:
    def in_use(pids: list[int]) -> int:
        return sum(psutil.Process(pid).memory_full_info().pss for pid in [os.getpid(), *pids])

    with mpnb.Pool(8, show=False) as pool:
        pids = pool.broadcast(os.getpid)
        private = max(psutil.Process(pid).memory_full_info().uss for pid in pids)
        row("Private memory of an idle worker", f"{private / 1e6:.0f} MB")
        table = torch.ones(1 << 28)
        before = in_use(pids)
        pool.broadcast(lambda: table.sum().item())
        extra = (in_use(pids) - before) / (1 << 30)
        row("Added by a 1 GiB global that 8 workers read", f"{extra:.2f} GiB")


if __name__ == "__main__":
    row("Measure", "Result")
    row("---", "---")
    for part in (
        start_up,
        in_a_kernel,
        speed_up,
        trivial_floor,
        records_floor,
        added_worker,
        memory,
        growth,
    ):
        part()
