"""A pool on a Dask cluster beside `client.map` on the same cluster, on equal, checked work.

Run `python -m benchmarks.cluster` from the repository's root, on a machine with two idle cores.
"""

import itertools
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import mpnb
from tests.clusters import loopback_cluster

Way = Callable[[], list[Any]]


class Seconds(NamedTuple):
    """Medians for one workload."""

    mpnb: float
    plain: float  # `client.map(function, items)`, as it is written for a pool.
    tuned: float  # With the data scattered first, or the items cut into chunks by hand.


def timed(ways: list[Way], expected: list[Any]) -> list[float]:
    times = []
    for way in ways:
        began = time.perf_counter()
        results = way()
        times.append(time.perf_counter() - began)
        assert np.allclose(results, expected), "wrong results"
    return times


def medians(rounds: list[list[float]]) -> Seconds:
    return Seconds(*map(statistics.median, zip(*rounds, strict=True)))


def ridge_error(trial: int, data: np.ndarray) -> float:
    """Fit one penalty to one sample of the rows."""
    rows = data[trial :: len(data) // 2000].astype(np.float64)
    x, y = rows[:, 1:], rows[:, 0]
    weights = np.linalg.solve(x.T @ x + 2.0**trial * np.eye(x.shape[1]), x.T @ y)
    return float(np.mean((x @ weights - y) ** 2))


def sweep(pool: mpnb.Pool, client: Any, mebibytes: int, trials: int) -> list[list[float]]:
    """Two sweeps over a new array: one that must send it, and the next."""
    data = np.random.default_rng().random((mebibytes << 12, 64), np.float32)
    scattered = []

    def trial(index: int) -> float:
        return ridge_error(index, data)

    def with_scatter() -> list[float]:
        if not scattered:
            scattered.extend(client.scatter([data], broadcast=True, direct=True, hash=False))
        return client.gather(client.map(ridge_error, range(trials), data=scattered[0], pure=False))

    ways: list[Way] = [
        lambda: pool.map(trial, range(trials)),
        lambda: client.gather(client.map(trial, range(trials), pure=False)),
        with_scatter,
    ]
    expected = [trial(index) for index in range(trials)]
    # Each way's two sweeps come one after the other, as they would in a notebook.
    return [*map(list, zip(*(timed([way, way], expected) for way in ways), strict=True))]


def small_items(pool: mpnb.Pool, client: Any, count: int) -> list[float]:
    def square(x: int) -> int:
        return x * x

    def in_chunks() -> list[int]:
        size = -(-count // 8)
        chunks = [items[start : start + size] for start in range(0, count, size)]
        futures = client.map(lambda chunk: [*map(square, chunk)], chunks, pure=False)
        return [*itertools.chain.from_iterable(client.gather(futures))]

    items = range(count)
    ways: list[Way] = [
        lambda: pool.map(square, items),
        lambda: client.gather(client.map(square, items, pure=False)),
        in_chunks,
    ]
    times = []
    for way in ways:
        times += timed([way], [*map(square, items)])
        settle(client)
    return times


def settle(client: Any) -> None:
    """Wait until Dask has forgotten its tasks, so that the next way does not pay for that."""
    while client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)):
        time.sleep(0.05)


def measure(
    mebibytes: int = 64, trials: int = 16, items: int = 2000, repeats: int = 5
) -> dict[str, Seconds]:
    """Two Dask workers of one thread each, on loopback. The pool and the workers are warm."""
    sweeps, maps = [], []
    with (
        warnings.catch_warnings(),
        loopback_cluster() as client,
        mpnb.Pool(cluster=client, show=False) as pool,
    ):
        warnings.filterwarnings("ignore", "Sending large graph")
        sweep(pool, client, 1, 2)
        for _ in range(repeats):
            sweeps.append(sweep(pool, client, mebibytes, trials))
            settle(client)
            maps.append(small_items(pool, client, items))
    return {
        f"sweep of {trials} with a new {mebibytes} MiB global": medians([s[0] for s in sweeps]),
        "the next sweep with that global": medians([s[1] for s in sweeps]),
        f"map of {items:,} small items": medians(maps),
    }


if __name__ == "__main__":
    print(f"{'':42}{'mpnb':>10}{'client.map':>22}{'tuned by hand':>22}")
    for name, seconds in measure().items():
        peers = (f"{1000 * each:,.0f} ms ({each / seconds.mpnb:.1f}x)" for each in seconds[1:])
        print(f"{name:42}{1000 * seconds.mpnb:7,.1f} ms", *(f"{each:>21}" for each in peers))
