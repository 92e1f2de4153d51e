"""A map and a DDP job across two hosts, one of which is cut off during the map.

The hosts are network namespaces, joined by a bridge in a third that holds the scheduler and the
caller. None has a route to anything else. It needs Linux, root and iproute2, and takes a minute
or two: `sudo .venv/bin/python benchmarks/two_hosts.py`.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import psutil
import torch
from distributed import Client

import mpnb

HUB = "10.77.0.1"
HOSTS = {"a": "10.77.0.11", "b": "10.77.0.12"}
SCHEDULER = f"tcp://{HUB}:8786"
MIB = 1 << 20


def ip(arguments: str) -> str:
    done = subprocess.run(["ip", *arguments.split()], check=True, stdout=subprocess.PIPE, text=True)
    return done.stdout


@contextlib.contextmanager
def network(prefix: str) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for name in ("hub", *HOSTS):
            ip(f"netns add {prefix}-{name}")
            undo.callback(ip, f"netns delete {prefix}-{name}")
            ip(f"-n {prefix}-{name} link set lo up")
        hub = f"-n {prefix}-hub"
        ip(f"{hub} link add switch type bridge")
        ip(f"{hub} address add {HUB}/24 dev switch")
        ip(f"{hub} link set switch up")
        for name, address in HOSTS.items():
            ip(f"{hub} link add to-{name} type veth peer name net-{name} netns {prefix}-{name}")
            ip(f"{hub} link set to-{name} master switch up")
            ip(f"-n {prefix}-{name} address add {address}/24 dev net-{name}")
            ip(f"-n {prefix}-{name} link set net-{name} up")
        yield


def python_in(namespace: str, *arguments: str) -> list[str]:
    return ["ip", "netns", "exec", namespace, sys.executable, *arguments]


@contextlib.contextmanager
def dask_cluster(prefix: str) -> Iterator[None]:
    """Host a has two Dask workers, and host b has one with two threads."""
    roles = [("hub", f"scheduler --port 8786 --host {HUB} --dashboard-address {HUB}:0")]
    for name, threads in (("a", 1), ("a", 1), ("b", 2)):
        where = f"--host {HOSTS[name]} --dashboard-address {HOSTS[name]}:0"
        roles.append((name, f"worker {SCHEDULER} --no-nanny --nthreads {threads} {where}"))
    with contextlib.ExitStack() as undo:
        folder = undo.enter_context(tempfile.TemporaryDirectory())
        quiet = os.environ | {"DASK_LOGGING__DISTRIBUTED": "critical"}
        for name, role in roles:
            command = python_in(f"{prefix}-{name}", "-m", "dask", *role.split(), "--no-dashboard")
            process = undo.enter_context(subprocess.Popen(command, cwd=folder, env=quiet))
            undo.callback(process.kill)
        yield


def mebibytes_to(name: str) -> float:
    return json.loads(ip(f"-json -stats link show to-{name}"))[0]["stats64"]["tx"]["bytes"] / MIB


def check_a_large_global(client: Client) -> None:
    data = torch.rand(16 * MIB)
    before = {name: mebibytes_to(name) for name in HOSTS}
    with mpnb.Pool(cluster=client, show=False) as pool:
        assert pool.broadcast(lambda: data[-1].item()) == [data[-1].item()] * 4
        assert pool.map(lambda i: data[i].item(), range(1000)) == data[:1000].tolist()
    sent = {name: round(mebibytes_to(name) - before[name], 1) for name in HOSTS}
    assert all(64 <= each < 70 for each in sent.values()), sent
    print(f"a 64 MiB global, two jobs, two workers a host: MiB sent to each host = {sent}")


def train(model: torch.nn.Module, x: torch.Tensor) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(20):
        optimizer.zero_grad()
        (model(x) - x.sum(1, keepdim=True)).square().mean().backward()
        optimizer.step()


def check_ddp(client: Client) -> None:
    model, x = torch.nn.Linear(4, 1), torch.randn(64, 4)

    def rank(index: int) -> tuple[Any, ...]:
        train(torch.nn.parallel.DistributedDataParallel(model), x[index::2])
        names = "LOCAL_RANK", "MASTER_ADDR", "GLOO_SOCKET_IFNAME"
        return model.weight.detach(), *map(os.getenv, names)

    ranks = mpnb.spawn(rank, nprocs=2, backend="gloo", cluster=client, show=False)
    train(model, x)
    places = [place for _, *place in ranks]
    assert places == [["0", HOSTS["a"], "net-a"], ["0", HOSTS["a"], "net-b"]], places
    assert all(torch.allclose(weight, model.weight, atol=1e-5) for weight, *_ in ranks)
    print(f"two-rank DDP matches one process: {places}")


def check_a_cut(client: Client) -> None:
    def slow_square(x: int) -> int:
        time.sleep(0.05)
        return x * x

    with mpnb.Pool(cluster=client, show=False) as pool:
        doomed = [each.pid for each in pool.status().workers if each.host == HOSTS["b"]]
        job = pool.map_async(slow_square, range(400), 2, return_exceptions=True)
        while len(job.partial()) < 40:
            time.sleep(0.01)
        ip("link set to-b down")
        cut = time.monotonic()
        results = job.get(120)
        seconds = time.monotonic() - cut
        lost = {i: each for i, each in enumerate(results) if isinstance(each, mpnb.WorkerDied)}
        assert all(each == i * i for i, each in enumerate(results) if i not in lost)
        assert 0 < len(lost) <= 4 and all(HOSTS["b"] in str(each) for each in lost.values())
        print(f"host b cut off: {len(lost)} of 400 items failed, {seconds:.0f} s later, as in")
        print("   ", next(iter(lost.values())))
        assert pool.broadcast(slow_square, 3) == [9] * 4
        assert {each.host for each in pool.status().workers} == {HOSTS["a"]}
        left = [psutil.Process(pid) for pid in doomed if pid and psutil.pid_exists(pid)]
        assert not psutil.wait_procs(left, 60)[1]
        print("its workers have moved to host a, and its own processes have ended")


def main() -> None:
    prefix = f"mpnb-{os.getpid()}"
    with network(prefix), dask_cluster(prefix):
        subprocess.run(python_in(f"{prefix}-hub", __file__, "check"), check=True, timeout=400)


def check() -> None:
    with Client(SCHEDULER, timeout=60) as client:
        client.wait_for_workers(3, timeout=60)
        check_a_large_global(client)
        check_ddp(client)
        check_a_cut(client)


if __name__ == "__main__":
    check() if sys.argv[1:] == ["check"] else main()
