"""Updates a second of lock-free Hogwild with two workers against one, on equal work.

Run `python benchmarks/hogwild.py` on a machine with two idle cores.
"""

import statistics
from typing import NamedTuple

import torch
from sklearn.datasets import load_digits
from torch import nn

import mpnb


class Rates(NamedTuple):
    """Median updates a second."""

    one_worker: float
    two_workers: float

    @property
    def speedup(self) -> float:
        return self.two_workers / self.one_worker


def updates_a_second(data: tuple[torch.Tensor, ...], workers: int, epochs: int) -> float:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    run = mpnb.hogwild(
        model,
        nn.functional.cross_entropy,
        data,
        lambda parameters: torch.optim.SGD(parameters, lr=0.1),
        workers=workers,
        epochs=epochs,
        show=False,
    )
    last = run.wait().history[-1]
    return last.updates / last.seconds


def measure(epochs: int = 100, repeats: int = 5) -> Rates:
    """A 64-64-10 network on scikit-learn's digits, in batches of 32, one thread a worker."""
    images, labels = load_digits(return_X_y=True)
    data = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
    # In turns, so that a change in the machine's load falls on both.
    pairs = [[updates_a_second(data, count, epochs) for count in (1, 2)] for _ in range(repeats)]
    return Rates(*map(statistics.median, zip(*pairs, strict=True)))


if __name__ == "__main__":
    rates = measure()
    print(f"1 worker:  {rates.one_worker:7,.0f} updates/s")
    print(f"2 workers: {rates.two_workers:7,.0f} updates/s, {rates.speedup:.2f}x")
