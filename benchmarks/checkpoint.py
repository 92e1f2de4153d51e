"""What a checkpoint adds to each item, and how fast it restores, beside `joblib.Memory`.

Run `python -m benchmarks.checkpoint` on an idle machine. It fails if a target is missed.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import NamedTuple

import joblib

import mpnb

ITEMS = 10_000
MAX_ADDED_SECONDS = 0.001
MIN_SPEEDUP = 2.0


class Seconds(NamedTuple):
    """For all of the items."""

    plain: float
    storing: float
    restoring: float
    joblib_restoring: float


def score(config: dict[str, float]) -> dict[str, float]:
    return {"loss": config["lr"] * config["width"], "steps": 100}


def measure_once(pool: mpnb.Pool) -> Seconds:
    grid = [{"lr": 1 / (n + 1), "width": n} for n in range(ITEMS)]
    expected = list(map(score, grid))

    def timed(run: Callable[[], list[object]]) -> float:
        start = time.perf_counter()
        results = run()
        seconds = time.perf_counter() - start
        assert results == expected
        return seconds

    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
        plain = timed(lambda: pool.map(score, grid))
        storing = timed(lambda: pool.map(score, grid, checkpoint=ours))
        restoring = timed(lambda: pool.map(score, grid, checkpoint=ours))
        assert {row["state"] for row in pool.table()} == {"restored"}
        cached = joblib.Memory(theirs, verbose=0).cache(score)
        timed(lambda: list(map(cached, grid)))
        assert cached.check_call_in_cache(grid[-1])
        return Seconds(plain, storing, restoring, timed(lambda: list(map(cached, grid))))


def measure(repeats: int = 3) -> Seconds:
    with mpnb.Pool(2, show=False) as pool:
        pool.map(abs, range(4))
        runs = [measure_once(pool) for _ in range(repeats)]
    return Seconds(*map(statistics.median, zip(*runs, strict=True)))


if __name__ == "__main__":
    seconds = measure()
    added = (seconds.storing - seconds.plain) / ITEMS
    speedup = seconds.joblib_restoring / seconds.restoring
    print(f"Added to each item: {added * 1e3:.3f} ms (target: under {MAX_ADDED_SECONDS * 1e3:g})")
    print(f"Restoring {ITEMS:,} results: {seconds.restoring:.2f} s")
    print(f"joblib.Memory: {seconds.joblib_restoring:.2f} s")
    print(f"Speed-up: {speedup:.1f}x (target: at least {MIN_SPEEDUP:g})")
    sys.exit(added >= MAX_ADDED_SECONDS or speedup < MIN_SPEEDUP)
