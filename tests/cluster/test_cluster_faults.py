"""A cluster that loses a worker, its scheduler or its client."""

import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
import torch

import mpnb
from tests.clusters import loopback_cluster
from tests.support import ROOT, is_gone, wait_until

distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def shared_client(no_leaks):
    with loopback_cluster() as client:
        yield client


@pytest.fixture
def client(shared_client):
    """With both of its workers, once a nanny has replaced the one that the last test killed."""
    wait_until(lambda: len(shared_client.nthreads()) == 2, 60)
    return shared_client


def dask_worker_of(pid):
    return psutil.Process(pid).parent().parent()


def kill_dask_worker(client, process):
    ports = {each.laddr.port for each in process.net_connections() if each.status == "LISTEN"}
    process.kill()
    wait_until(lambda: ports.isdisjoint(int(each.rpartition(":")[2]) for each in client.nthreads()))


@pytest.mark.parametrize("retries", [0, 1])
def test_a_lost_dask_worker_costs_only_its_batch(client, flag, retries):
    runs, release = [flag() for _ in range(12)], flag()

    def task(index):
        runs[index].set()
        if index in (1, 3):
            release.wait()
        return index

    with mpnb.Pool(2, cluster=client) as pool:
        job = pool.map_async(task, range(12), 3, retries=retries, return_exceptions=True)
        (victim,), (survivor,) = runs[1].wait(), runs[3].wait()
        kill_dask_worker(client, dask_worker_of(victim))
        wait_until(lambda: is_gone(victim))
        release.set()
        results = job.get(60)
        assert results[3:] == list(range(3, 12))
        assert [len(each.pids()) for each in runs[3:]] == [1] * 9
        if retries:
            assert results[:3] == [0, 1, 2]
        else:
            assert [len(each.pids()) for each in runs[:3]] == [1, 1, 0]
            assert all(isinstance(error, mpnb.WorkerDied) for error in results[1:3])
            assert "the Dask worker at tcp://127.0.0.1" in str(results[2])
        pids = pool.broadcast(os.getpid)
        assert survivor in pids and len(set(pids)) == 2


def test_a_worker_that_has_not_started_moves_and_gets_its_data(client):
    data = torch.arange(1 << 22)
    with mpnb.Pool(1, lambda: data.sum(), cluster=client) as pool:
        busy = dask_worker_of(pool.apply(os.getpid))
        (spare,) = (psutil.Process(p) for p in client.run(os.getpid).values() if p != busy.pid)
        spare.suspend()
        pool._engine.driver.run(pool._engine.resize, 2)  # `resize` itself would wait for it.
        kill_dask_worker(client, spare)
        assert pool.broadcast(lambda: int(data[-1])) == [len(data) - 1] * 2
        assert [each.restarts for each in pool.status().workers] == [0, 0]


def test_data_that_was_on_its_way_to_a_lost_dask_worker_reaches_its_neighbour(client):
    data = torch.arange(1 << 22)
    with mpnb.Pool(2, cluster=client) as pool:
        first = dask_worker_of(pool.broadcast(os.getpid)[0])
        first.suspend()
        job = pool.map_async(lambda index: int(data[index]), [-1, -2], return_exceptions=True)
        kill_dask_worker(client, first)
        lost, kept = job.get(60)
        assert isinstance(lost, mpnb.WorkerDied) and kept == len(data) - 2


def test_cancelled_work_on_a_frozen_dask_worker_is_left_behind(client, flag, monkeypatch):
    monkeypatch.setattr("mpnb._cluster.link._KILL_SECONDS", 0.1)
    running = flag()
    with mpnb.Pool(1, cluster=client) as pool:
        job = pool.map_async(lambda _: running.set_and_hang(), [0])
        (pid,) = running.wait()
        frozen = dask_worker_of(pid)
        frozen.suspend()
        try:
            job.cancel()
            assert dask_worker_of(pool.apply_async(os.getpid).get(60)) != frozen
        finally:
            frozen.resume()
        wait_until(lambda: is_gone(pid))


def test_a_lost_rank_stops_the_launch(client, flag):
    running = flag()
    context = mpnb.spawn(lambda rank: running.set_and_hang(), nprocs=2, join=False, cluster=client)
    pids = running.wait(2)
    kill_dask_worker(client, dask_worker_of(pids[0]))
    with pytest.raises(torch.multiprocessing.ProcessExitedException, match="Dask worker at"):
        context.join()
    wait_until(lambda: all(map(is_gone, pids)))


def test_closing_the_client_ends_the_work(client, flag):
    running = flag()
    own = distributed.Client(client.scheduler.address, set_as_default=False)
    with mpnb.Pool(1, cluster=own) as pool:
        job = pool.apply_async(running.set_and_hang)
        (pid,) = running.wait()
        own.close()
        with pytest.raises(mpnb.WorkerDied, match="the client is closed"):
            job.get(30)
        with pytest.raises(ConnectionError, match="the client is closed"):
            pool.apply(abs, (1,))
    wait_until(lambda: is_gone(pid))


SERVE_A_CLUSTER = """
import sys
from tests.clusters import loopback_cluster
with loopback_cluster(1) as client:
    print(client.scheduler.address, flush=True)
    sys.stdin.read()
"""


def test_a_killed_scheduler_is_a_clear_error(flag):
    running = flag()
    command = [sys.executable, "-c", SERVE_A_CLUSTER]
    with subprocess.Popen(command, cwd=ROOT, stdin=-1, stdout=-1, text=True) as scheduler:
        address = scheduler.stdout.readline().strip()
        with (
            distributed.Client(address, timeout=2, set_as_default=False) as client,
            mpnb.Pool(1, cluster=client) as pool,
        ):
            job = pool.map_async(lambda _: running.set_and_hang(), range(4), retries=1)
            (pid,) = running.wait()
            scheduler.send_signal(signal.SIGKILL)
            lost = f"the Dask scheduler at {address} was lost"
            with pytest.raises(ConnectionError, match=lost):
                job.get(30)
            with pytest.raises(ConnectionError, match=lost):
                pool.map(abs, [1])
    wait_until(lambda: is_gone(pid))


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_a_cluster_with_tls(tmp_path):
    key, certificate = str(tmp_path / "key.pem"), str(tmp_path / "certificate.pem")
    make = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    subprocess.run([*make, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    files = {
        f"tls_{role}_{part}": file
        for role in ("client", "scheduler", "worker")
        for part, file in (("key", key), ("cert", certificate))
    }
    security = distributed.Security(require_encryption=True, tls_ca_file=certificate, **files)
    with loopback_cluster(1, security=security) as client:
        assert client.scheduler.address.startswith("tls://")
        data = torch.rand(1 << 22)
        for direct in (True, False):
            client.direct_to_workers = direct
            with mpnb.Pool(cluster=client) as pool:
                assert torch.equal(pool.apply(torch.neg, (data,)), -data)
