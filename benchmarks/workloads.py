"""The workloads, and each library's way to run them.

This file runs as `__main__`, in a process of its own for each library, or as a cell in a kernel.
So its functions are to mpnb what a notebook's are.
"""

import contextlib
import functools
import importlib
import itertools
import json
import operator
import os
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

WORKERS = 2
MIB = 1 << 20
torch.set_num_threads(1)


# The libraries.


class Multiprocessing:
    """torch.multiprocessing and mpnb have one interface."""

    def __init__(self, module: Any, method: str | None = None, *preload: str) -> None:
        self.module, self.method = module, method
        self.context = module.get_context(method)
        if method == "forkserver":
            self.context.set_forkserver_preload(["__main__", "torch", *preload])

    @contextlib.contextmanager
    def pool(self) -> Iterator[None]:
        with self.context.Pool(WORKERS) as self.workers:
            yield

    def map(
        self, fn: Any, items: Any, chunksize: int | None = None, uneven: bool = False
    ) -> list[Any]:
        return self.workers.map(fn, items, 1 if uneven and self.method else chunksize)

    def apply(self, fn: Any, item: Any) -> Any:
        return self.workers.apply(fn, (item,))

    def apply_many(self, fn: Any, items: Any) -> list[Any]:
        return [each.get() for each in [self.workers.apply_async(fn, (x,)) for x in items]]

    def apply_in_turn(self, fns: Any, items: Any) -> list[Any]:
        calls = zip(itertools.cycle(fns), items)
        return [each.get() for each in [self.workers.apply_async(fn, (x,)) for fn, x in calls]]

    def imap(self, fn: Any, items: Any, *chunksize: int) -> list[Any]:
        return list(self.workers.imap(fn, items, *chunksize))

    def spawn(self, fn: Any, *args: Any) -> None:
        self.module.start_processes(fn, args, WORKERS, start_method=self.method or "forkserver")


class Magics:
    @contextlib.contextmanager
    def pool(self) -> Iterator[None]:
        self.shell = sys.modules["IPython"].get_ipython()
        self.shell.run_line_magic("mpnb", f"pool {WORKERS}")
        yield
        self.shell.run_line_magic("mpnb", "stop")

    def map(
        self, fn: Any, items: Any, chunksize: int | None = None, uneven: bool = False
    ) -> list[Any]:
        globals().update(magic_fn=fn, magic_items=items)
        self.shell.run_cell_magic("pmap", "x in magic_items --out magic_results", "magic_fn(x)")
        return globals().pop("magic_results")


class Loky:
    @contextlib.contextmanager
    def pool(self) -> Iterator[None]:
        import loky

        with loky.ProcessPoolExecutor(WORKERS) as self.workers:
            yield

    def map(
        self, fn: Any, items: Any, chunksize: int | None = None, uneven: bool = False
    ) -> list[Any]:
        chunksize = 1 if uneven else chunksize or max(1, len(items) // (4 * WORKERS))
        return list(self.workers.map(fn, items, chunksize=chunksize))

    def apply(self, fn: Any, item: Any) -> Any:
        return self.workers.submit(fn, item).result()

    def apply_many(self, fn: Any, items: Any) -> list[Any]:
        return [each.result() for each in [self.workers.submit(fn, x) for x in items]]


class Joblib:
    @contextlib.contextmanager
    def pool(self) -> Iterator[None]:
        import joblib
        from joblib.externals.loky import get_reusable_executor

        self.delayed = joblib.delayed
        with joblib.Parallel(WORKERS) as self.workers:
            yield
        get_reusable_executor().shutdown()

    def map(
        self, fn: Any, items: Any, chunksize: int | None = None, uneven: bool = False
    ) -> list[Any]:
        task = self.delayed(fn)
        return self.workers(task(x) for x in items)

    def imap(self, fn: Any, items: Any, *chunksize: int) -> list[Any]:
        return self.map(fn, items)


class Mpire:
    @contextlib.contextmanager
    def pool(self) -> Iterator[None]:
        import mpire

        with mpire.WorkerPool(WORKERS, keep_alive=True) as self.workers:
            yield

    def map(
        self, fn: Any, items: Any, chunksize: int | None = None, uneven: bool = False
    ) -> list[Any]:
        # It would take a dict for keyword arguments, and join arrays into one.
        items = (
            [(x,) for x in items]
            if isinstance(items[0], dict | np.ndarray) or hasattr(items[0], "shape")
            else items
        )
        return self.workers.map(fn, items, chunk_size=chunksize, concatenate_numpy_output=False)

    def apply(self, fn: Any, item: Any) -> Any:
        return self.workers.apply(fn, (item,))

    def apply_many(self, fn: Any, items: Any) -> list[Any]:
        return [each.get() for each in [self.workers.apply_async(fn, (x,)) for x in items]]

    def imap(self, fn: Any, items: Any, chunksize: int | None = None) -> list[Any]:
        return list(self.workers.imap(fn, items, chunk_size=chunksize or 4))


def library(name: str) -> Any:
    if name == "torch forkserver":
        return Multiprocessing(torch.multiprocessing, "forkserver", "torch._dynamo")
    if name == "torch fork":
        return Multiprocessing(torch.multiprocessing, "fork")
    if name in ("mpnb", "mpnb in a kernel"):
        import mpnb

        return Multiprocessing(mpnb)
    return {"mpnb magics": Magics, "loky": Loky, "joblib": Joblib, "mpire": Mpire}[name]()


# What the workers run.


def increment(x: Any) -> Any:
    return x + 1


def successor(x: int) -> int:
    return 1 + x


def ones_tensor(size: int) -> torch.Tensor:
    return torch.ones(size // 4)


def ones_array(size: int) -> Any:
    return np.ones(size // 4, np.float32)


def total(x: Any) -> float:
    return float(x.sum())


def row_total(array: Any, row: int) -> float:
    return float(array[row].sum())


def nap(seconds: float) -> float:
    time.sleep(seconds)
    return seconds


def spin(count: int) -> int:
    return sum(i * i for i in range(count))


def optimizer_step(_: object) -> int:
    net = nn.Linear(4, 1)
    optimizer = torch.optim.Adam(net.parameters())
    net(torch.ones(4)).sum().backward()
    optimizer.step()
    return len(optimizer.state)


def increment_values(batch: dict[str, Any]) -> dict[str, Any]:
    return {name: value + 1 for name, value in batch.items()}


def make_net(width: int) -> nn.Module:
    return nn.Sequential(*[nn.Linear(width, width) for _ in range(6)])


def make_state(width: int) -> dict[str, Any]:
    shapes = {"weight": (width, width), "bias": (width,)}
    return {f"{i}.{name}": torch.ones(shape) for i in range(6) for name, shape in shapes.items()}


def predict(x: int) -> int:
    with torch.no_grad():
        return x + len(MODEL(torch.ones(512)))


def look_up(index: int) -> float:
    return float(TABLE[index])


def word_number(index: int) -> int:
    return VOCABULARY[f"word{index}"]


@dataclass
class Trial:
    rate: float
    steps: int


def distance(trial: Trial) -> float:
    return trial.rate * trial.steps


def record(index: int) -> dict[str, Any]:
    return {"id": index, "scores": [0.5, 0.25], "source": {"name": "a"}}


def shout(text: str) -> str:
    return text.upper()


def flip(image: Any) -> Any:
    return image[::-1].copy()


def ddp_step(rank: int, port: int, done: torch.Tensor) -> None:
    address = f"tcp://127.0.0.1:{port}"
    dist.init_process_group("gloo", address, rank=rank, world_size=WORKERS)
    net = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    net(torch.ones(4)).sum().backward()
    optimizer.step()
    done[rank] = 1
    # Without torch's exit deadlock, which a preloaded fork server runs into.
    KEPT.append((net, dist.group.WORLD))


def produce(queue: Any, finished: Any, count: int, tensors: bool) -> None:
    queue.put(None)
    finished.wait()
    finished.clear()
    for index in range(count):
        queue.put(torch.full((16,), float(index)) if tensors else index)
    finished.wait()  # torch needs the sender alive.


class Pictures(torch.utils.data.Dataset[Any]):
    def __len__(self) -> int:
        return 4096

    def __getitem__(self, index: int) -> Any:
        return torch.full((3, 32, 32), float(index)), index


torch.manual_seed(0)
KEPT: list[Any] = []
MODEL = make_net(512)
TABLE = np.arange(8 * MIB, dtype=np.float64)
VOCABULARY = {f"word{index}": index for index in range(100_000)}


# The workloads.


@dataclass
class Workload:
    """`run(library, make())` is timed, and `check(input, output)` must hold."""

    name: str
    needs: str
    make: Callable[[], Any]
    run: Callable[[Any, Any], Any]
    check: Callable[[Any, Any], Any]
    count: int = 1
    target: float | None = None
    own_pool: bool = False


def mapping(name: str, fn: Any, make: Any, check: Any, target: float | None = None) -> Workload:
    return Workload(name, "map", make, lambda lib, xs: lib.map(fn, xs), check, len(make()), target)


def applies(name: str, fn: Any, count: int, check: Any, target: float | None = None) -> Workload:
    def run(lib: Any, xs: list[int]) -> Any:
        return lib.apply_many(fn, xs)

    return Workload(name, "apply_many", lambda: list(range(count)), run, check, count, target)


def incremented(xs: Any, ys: Any) -> bool:
    return ys == [x + 1 for x in xs]


def same_as(fn: Any, equal: Any = lambda a, b: a == b) -> Any:
    return lambda xs, ys: all(equal(fn(x), y) for x, y in zip(xs, ys, strict=True))


def equal_values(a: Any, b: Any) -> bool:
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def large_results(name: str, fn: Any, size: int, count: int, target: float | None) -> Workload:
    def run(lib: Any, sizes: list[int]) -> list[float]:
        # Reading each page, so that a lazy mapping is paid for.
        return [total(each[::1024]) for each in lib.map(fn, sizes)]

    return Workload(
        name,
        "map",
        lambda: [size] * count,
        run,
        lambda _, ys: ys == [size / 4096] * count,
        count,
        target,
    )


def new_pool(name: str, fn: Any, item: Any, expected: Any, target: float | None) -> Workload:
    def run(lib: Any, stack: contextlib.ExitStack) -> Any:
        stack.enter_context(lib.pool())
        return lib.map(fn, [item])[0]

    def check(stack: contextlib.ExitStack, result: Any) -> bool:
        stack.close()
        return bool(result == expected)

    return Workload(name, "map", contextlib.ExitStack, run, check, 1, target, own_pool=True)


def through_a_queue(name: str, count: int, tensors: bool, target: float) -> Workload:
    def make(lib: Any) -> Any:
        queue, finished = lib.context.Queue(), lib.context.Event()
        process = lib.context.Process(target=produce, args=(queue, finished, count, tensors))
        process.start()
        queue.get()
        return queue, finished, process

    def run(lib: Any, made: Any) -> list[float]:
        made[1].set()
        return [float(made[0].get()[0]) if tensors else made[0].get() for _ in range(count)]

    def check(made: Any, values: list[float]) -> bool:
        made[1].set()
        made[2].join()
        return values == list(range(count))

    return Workload(name, "spawn", lambda: make(LIBRARY), run, check, count, target, own_pool=True)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def epoch(lib: Any, _: object) -> int:
    options = {"num_workers": WORKERS, "multiprocessing_context": lib.context}
    return sum(int(y.sum()) for _, y in torch.utils.data.DataLoader(Pictures(), 64, **options))


def frames() -> list[Any]:
    import pandas

    return [pandas.DataFrame(np.full((5000, 10), float(i))) for i in range(40)]


@contextlib.contextmanager
def own_modules(count: int) -> Iterator[None]:
    """Import so many small modules of the user's own."""
    names = [f"own_module_{index}" for index in range(count)]
    with tempfile.TemporaryDirectory() as folder:
        sys.path.append(folder)
        for name in names:
            Path(folder, f"{name}.py").write_text("RATE = 1\ndef rate(): return RATE\n")
        for name in names:
            importlib.import_module(name)
        yield
        sys.path.remove(folder)
    for name in names:
        del sys.modules[name]


UNEVEN = [0.002] * 60 + [0.1, 0.002] * 4 + [0.02] * 10


def workloads() -> Iterator[Workload]:
    def numbers(count: int) -> Any:
        return lambda: list(range(count))

    yield new_pool("New pool to first torch result", ones_tensor, 4, 1, 1)
    yield Workload(
        "One blocking apply",
        "apply",
        numbers(1000),
        lambda lib, xs: [lib.apply(increment, x) for x in xs],
        incremented,
        1000,
        2,
    )
    yield applies("Thousands of apply_async", increment, 5000, incremented, 2)
    yield mapping("map of trivial items", increment, numbers(300_000), incremented, 1)
    yield Workload(
        "imap of trivial items from a generator",
        "imap",
        numbers(20_000),
        lambda lib, xs: lib.imap(increment, (x for x in xs)),
        incremented,
        20_000,
        2,
    )
    yield mapping(
        "Small tensors there and back",
        increment,
        lambda: [torch.full((16,), float(i)) for i in range(700)],
        same_as(increment, torch.equal),
        3,
    )
    yield large_results("32 MiB tensor results", ones_tensor, 32 * MIB, 8, 2)
    yield large_results("32 MiB NumPy results", ones_array, 32 * MIB, 8, 4)
    yield mapping(
        "32 MiB tensor arguments",
        total,
        lambda: [ones_tensor(32 * MIB) for _ in range(8)],
        same_as(total),
        2,
    )
    yield Workload(
        "A map whose function carries a 64 MiB array",
        "map",
        lambda: np.random.rand(32, 256 * 1024),
        lambda lib, array: lib.map(functools.partial(row_total, array), range(32)),
        lambda array, ys: ys == [total(row) for row in array],
        1,
        2,
    )
    yield Workload(
        "Uneven tasks",
        "map",
        lambda: UNEVEN,
        lambda lib, xs: lib.map(nap, xs, uneven=True),
        lambda xs, ys: xs == ys,
        1,
        1,
    )
    yield Workload(
        "Two-rank DDP, launch to first step and exit",
        "spawn",
        lambda: torch.zeros(WORKERS).share_memory_(),
        lambda lib, done: lib.spawn(ddp_step, free_port(), done),
        lambda done, _: done.all(),
        1,
        10,
        own_pool=True,
    )
    yield through_a_queue("Small tensors through a Queue", 1000, True, 3)
    yield through_a_queue("Integers through a Queue", 30_000, False, 1)

    yield Workload(
        "A map of 10 trivial items, whole",
        "map",
        numbers(10),
        lambda lib, xs: [lib.map(increment, xs) for _ in range(50)][-1],
        incremented,
        50,
    )
    yield Workload(
        "imap with chunksize=1000",
        "imap",
        numbers(200_000),
        lambda lib, xs: lib.imap(increment, (x for x in xs), 1000),
        incremented,
        200_000,
    )
    yield Workload(
        "map with chunksize=1",
        "map",
        numbers(3000),
        lambda lib, xs: lib.map(increment, xs, chunksize=1),
        incremented,
        3000,
    )
    yield mapping(
        "CPU-bound map", spin, lambda: [100_000] * 120, lambda _, ys: set(ys) == {spin(100_000)}
    )
    yield mapping(
        "Small dicts",
        increment_values,
        lambda: [{"a": i, "b": 0.5} for i in range(30_000)],
        same_as(increment_values),
    )
    yield mapping("Nested dicts as results", record, numbers(20_000), same_as(record))
    yield mapping(
        "Dataclasses as items",
        distance,
        lambda: [Trial(0.5, i) for i in range(20_000)],
        same_as(distance),
    )
    yield mapping("Rows of an array", total, lambda: np.ones((10_000, 100)), same_as(total))
    yield mapping(
        "Dicts of tensors",
        increment_values,
        lambda: [{"x": torch.ones(3, 32, 32), "y": torch.tensor(i)} for i in range(200)],
        same_as(increment_values, equal_values),
    )
    yield mapping(
        "6 MiB state_dict results",
        make_state,
        lambda: [512] * 16,
        same_as(make_state, equal_values),
    )
    yield large_results("1 MiB tensor results", ones_tensor, MIB, 100, None)
    yield mapping("A model as a global", predict, numbers(200), same_as(predict))
    yield mapping(
        "1 KB strings", shout, lambda: [f"{i}" * 200 for i in range(10_000, 30_000)], same_as(shout)
    )
    yield mapping(
        "400 KB DataFrames", increment, frames, same_as(increment, lambda a, b: a.equals(b))
    )
    yield mapping(
        "150 KB images",
        flip,
        lambda: [np.full((224, 224, 3), i, np.uint8) for i in range(250)],
        same_as(flip, np.array_equal),
    )
    yield applies("apply_async reading a 64 MiB global", look_up, 10_000, operator.eq)
    yield applies("apply_async reading a global dict of 100,000", word_number, 500, operator.eq)
    yield applies("apply_async reading a global model", predict, 300, same_as(predict))
    yield new_pool("First optimizer step in a new pool", optimizer_step, 0, 2, None)
    yield Workload(
        "A DataLoader epoch",
        "spawn",
        list,
        epoch,
        lambda _, y: y == sum(range(4096)),
        own_pool=True,
    )
    yield Workload(
        "apply_async of two functions in turn",
        "apply_in_turn",
        numbers(2000),
        lambda lib, xs: lib.apply_in_turn([increment, successor], xs),
        incremented,
        2000,
    )
    with own_modules(500):
        yield mapping("A map of 1,000 with 500 own modules", increment, numbers(1000), incremented)
        yield applies("apply_async with 500 own modules", increment, 1000, incremented)


def time_once(workload: Workload) -> float:
    made = workload.make()
    start = time.perf_counter()
    result = workload.run(LIBRARY, made)
    seconds = time.perf_counter() - start
    if not workload.check(made, result):
        raise AssertionError(f"wrong result for {workload.name}")
    return seconds / workload.count


def measure(name: str, chosen: str, repeats: int, report_to: str) -> None:
    """Append a line of JSON for each workload that this library can run."""
    global LIBRARY
    LIBRARY = library(name)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    # A notebook has many globals that the work does not use.
    globals().update({f"unused_{index}": [index] for index in range(5000)})
    for workload in workloads():
        # loky would send the global again with each call, for minutes.
        left_out = name == "loky" and workload.name.startswith("apply_async reading")
        left_out |= name in ("joblib", "mpnb magics") and workload.name.endswith("chunksize=1")
        # Once its workers have started, it is the same pool as with fork.
        left_out |= name == "torch forkserver" and not workload.own_pool
        if (
            chosen.lower() not in workload.name.lower()
            or not hasattr(LIBRARY, workload.needs)
            or left_out
        ):
            continue
        with contextlib.nullcontext() if workload.own_pool else LIBRARY.pool():
            first = time_once(workload)
            times = [time_once(workload)]
            while len(times) < repeats and sum(times) * workload.count < (3 if times[2:] else 6):
                times.append(time_once(workload))
        line = {
            "library": name,
            "workload": workload.name,
            "target": workload.target,
            "first": first,
            "median": statistics.median(times),
            "range": [min(times), max(times)],
        }
        with open(report_to, "a") as file:
            print(json.dumps(line), file=file)


LIBRARY: Any = None
if __name__ == "__main__" and "IPython" not in sys.modules:
    measure(sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4])
