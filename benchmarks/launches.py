"""Launch textbook two-rank DDP many times in a row, and fail if one launch hangs or is wrong.

python benchmarks/launches.py [COUNT]
"""

import statistics
import sys
import time

import torch
import torch.distributed as dist

import mpnb

HUNG_AFTER = 60


def train(rank: int) -> torch.Tensor:
    dist.init_process_group("gloo", rank=rank, world_size=2)
    layer = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(layer.weight)
    model = torch.nn.parallel.DistributedDataParallel(layer)
    model(torch.tensor([[2.0 * rank]])).sum().backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    dist.destroy_process_group()
    return layer.weight.detach()


def launch() -> float:
    began = time.perf_counter()
    context = mpnb.spawn(train, nprocs=2, join=False, show=False)
    while not context.join(timeout=1):
        if time.perf_counter() - began > HUNG_AFTER:
            context.cancel()
            sys.exit(f"a launch hung for {HUNG_AFTER} s")
    if [weight.item() for weight in context.results] != [-1, -1]:
        sys.exit(f"a launch gave wrong weights: {context.results}")
    return time.perf_counter() - began


def main(count: int = 200) -> None:
    print(f"first launch, with the fork server's start: {launch():.2f} s")
    times = [1000 * launch() for _ in range(count)]
    print(
        f"{count} launches: median {statistics.median(times):.0f} ms, slowest {max(times):.0f} ms"
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
