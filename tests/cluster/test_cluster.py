"""What is particular to a cluster. The pool's own tests run on this transport too."""

import os
import platform
import signal
import sys
import textwrap

import numpy as np
import psutil
import pytest
import torch

import mpnb
from tests.clusters import loopback_cluster
from tests.support import is_gone, run_script, wait_until

distributed = pytest.importorskip("distributed")

MIB = 1 << 20


@pytest.fixture(scope="module")
def client(no_leaks):
    with loopback_cluster(threads=2) as client:
        yield client


@pytest.fixture
def pool(client):
    with mpnb.Pool(2, cluster=client) as pool:
        yield pool
        pool.terminate()


@pytest.fixture
def notebook(kernel, client):
    """A real kernel with a client of its own, and a pool on it."""
    kernel.run(f"""
        import os, torch
        from distributed import Client
        client = Client({client.scheduler.address!r}, set_as_default=False)
        pool = mpnb.Pool(2, cluster=client)
    """)
    yield kernel
    kernel.run("pool.terminate(); client.close()")


def bytes_sent(pool):
    return sum(peer.line._sent for peer in pool._engine.transport._session.living_peers())


def mirrors(client, at_least):
    """The inodes of the memory files of at least this size that the Dask workers hold."""

    def look():
        found = set()
        for fd in os.listdir("/proc/self/fd"):
            try:
                link, stat = os.readlink(f"/proc/self/fd/{fd}"), os.stat(int(fd))
            except OSError:
                continue
            if "memfd:mpnb" in link and stat.st_size >= at_least:
                found.add(stat.st_ino)
        return found

    return set().union(*client.run(look).values())


def dask_worker_pid():
    return psutil.Process().parent().ppid()


def listening(process):
    return {each.laddr for each in process.net_connections() if each.status == "LISTEN"}


def all_listening():
    me = psutil.Process()
    return set().union(*(listening(p) for p in (me, *me.children(True)) if not is_gone(p.pid)))


# Places.


def test_workers_fill_the_slots_and_no_port_is_opened(client):
    before = all_listening()
    with mpnb.Pool(cluster=client) as pool:
        homes = pool.broadcast(dask_worker_pid)
        assert sorted(homes) == sorted(2 * [*client.run(os.getpid).values()])
        assert [each.host for each in pool.status().workers] == ["127.0.0.1"] * 4
        assert pool.broadcast(torch.get_num_threads) == [1] * 4
        assert all_listening() == before
    assert {address.ip for address in before} == {"127.0.0.1"}


def test_fewer_workers_get_more_threads(pool):
    assert pool.broadcast(torch.get_num_threads) == [2, 2]


def test_devices_are_named_as_each_host_sees_them(client):
    from mpnb._cluster.transport import ClusterTransport

    transport = ClusterTransport(client)
    assert transport.device_names("cuda") == ["cuda:0", "cuda:0"]
    assert transport.device_names([7, "cpu"]) == ["cuda:7", "cpu"]
    transport.close()


def test_ending_a_pool_leaves_the_cluster_as_it_was(client):
    with mpnb.Pool(2, cluster=client) as pool:
        pids = pool.broadcast(os.getpid)
    assert all(map(is_gone, pids))
    assert client.submit(abs, -3).result(30) == 3


def test_a_notebook_that_reaches_only_the_scheduler(client):
    address, data = client.scheduler.address, torch.rand(10 * MIB)
    workers = {int(each.rpartition(":")[2]) for each in client.nthreads()}
    with (
        distributed.Client(address, direct_to_workers=False, set_as_default=False) as far,
        mpnb.Pool(2, cluster=far) as pool,
    ):
        assert pool.map(abs, range(-5000, 0)) == list(range(5000, 0, -1))
        assert torch.equal(pool.apply(torch.neg, (data,)), -data)
        for peer in pool._engine.transport._session.living_peers():
            assert int(peer.line._comm.peer_address.rpartition(":")[2]) not in workers


def test_an_unreachable_worker_is_reached_through_the_scheduler(client, monkeypatch):
    from mpnb._cluster import session

    connect, tried = session.connect, set()

    async def behind_a_firewall(address, **options):
        tried.add(address)
        if address != client.scheduler.address:
            raise ConnectionRefusedError
        return await connect(address, **options)

    monkeypatch.setattr(session, "connect", behind_a_firewall)
    with mpnb.Pool(2, cluster=client) as pool:
        assert pool.map(abs, [-1, -2]) == [1, 2]
    assert tried == {client.scheduler.address, *client.nthreads()}


# What crosses the network.


@pytest.mark.skipif(not psutil.LINUX, reason="Dask workers share a copy through /proc")
def test_a_large_global_crosses_once_per_host_and_is_freed(notebook, client):
    notebook.run("""
        def sent():
            peers = pool._engine.transport._session.living_peers()
            return sum(peer.line._sent for peer in peers) >> 20
        X = torch.arange(8 << 20, dtype=torch.float32)
        def first(i): return X[i].item()
        def second(i): return -X[i].item()
        assert pool.broadcast(first, 5) == [5, 5]
        assert pool.map(second, range(50)) == [-i for i in range(50)]
        pool.restart()
        assert pool.broadcast(first, 6) == [6, 6]
    """)
    assert notebook.run("sent()").result == "32"
    assert len(mirrors(client, 32 * MIB)) == 1
    notebook.run("X[5] = 9; assert pool.broadcast(first, 5) == [9, 9]")
    assert notebook.run("sent()").result == "64"
    notebook.run("del X")
    wait_until(lambda: not mirrors(client, 32 * MIB))


def test_code_crosses_once_per_host(pool):
    text = os.urandom(25_000).hex()
    pool.broadcast(os.getpid)
    before = bytes_sent(pool)
    assert pool.broadcast(lambda: text[-4:]) == [text[-4:]] * 2
    copies = 1 if psutil.LINUX else 2
    assert 0 < bytes_sent(pool) - before - copies * len(text) < len(text) / 2


def test_dask_workers_that_share_no_files_each_get_a_copy(pool, monkeypatch):
    from mpnb._cluster.files import HostFiles

    confirm = HostFiles.confirm
    elsewhere = "/proc/self/fd/0", 0, 0  # As a path from another container would be.
    monkeypatch.setattr(HostFiles, "confirm", lambda self, name, _: confirm(self, name, elsewhere))
    data = np.arange(MIB, dtype=np.float64)
    before = bytes_sent(pool)
    assert pool.broadcast(lambda: data.sum()) == [data.sum()] * 2
    assert (bytes_sent(pool) - before) // data.nbytes == 2


def test_a_repeated_argument_crosses_once_and_each_other_item_goes_to_one_worker(pool, monkeypatch):
    from mpnb._cluster.files import HostFiles

    common, rows = torch.rand(2 * MIB), [torch.rand(MIB // 4) for _ in range(64)]
    confirm, stored = HostFiles.confirm, []
    monkeypatch.setattr(
        HostFiles, "confirm", lambda *args: (stored.append(args[1]), confirm(*args))
    )
    # With a timeout, items go one at a time, so no batch is cut and sent on to the other worker.
    items = [(common, row) for row in rows]
    job = pool.starmap_async(lambda x, row: x[7] + row[-1], items, task_timeout=60)
    assert job.get(60) == [common[7] + row[-1] for row in rows]
    sizes = [nbytes for _, _, nbytes in stored]
    assert sizes.count(MIB) == len(rows)
    assert sizes.count(common.nbytes) <= 2


def test_a_flood_of_output_arrives_whole(pool, capsys):
    def flood():
        for _ in range(60):
            print("x" * (MIB - 1))

    pool.apply(flood)
    assert len(capsys.readouterr().out) == 60 * MIB


# Tensors.


def through_data(tensor):
    tensor.data[-1] += 1


def through_numpy(tensor):
    tensor.numpy()[-1] += 1


@pytest.mark.parametrize("size", [3, MIB])
@pytest.mark.parametrize("write", [torch.Tensor.zero_, through_data, through_numpy])
def test_a_write_to_a_tensor_argument_comes_back(pool, write, size):
    tensor, expected = torch.ones(size), torch.ones(size)
    write(expected)
    pool.apply(lambda box: write(box["tensor"]), ({"tensor": tensor},))
    assert tensor.equal(expected) and not tensor.is_shared()


def test_arrays_and_globals_are_private_copies_as_on_one_machine(pool):
    array, tensor = np.zeros(MIB), torch.zeros(MIB)
    assert pool.apply(lambda array: array.fill(1) or tensor.add_(2)[0] + array[0], (array,)) == 3
    assert not array.any() and not tensor.any()


@pytest.mark.parametrize(
    ("make", "what"),
    [
        (lambda: mpnb.share(torch.ones(3)), "Tensor in shared memory.*private copy"),
        (lambda: torch.ones(3).share_memory_(), "Tensor in shared memory"),
        (lambda: mpnb.share(torch.nn.Linear(2, 2)), "Parameter in shared memory"),
        (lambda: mpnb.share(np.ones(3)), "ndarray in shared memory"),
        (lambda: mpnb.Queue(), "Queue.*return values"),
        (lambda: mpnb.Lock(), "Lock"),
        (lambda: mpnb.Value("i"), "can't reach a cluster"),
    ],
)
def test_shared_things_are_refused(pool, client, make, what):
    thing = make()
    for attempt in (
        lambda: pool.apply(id, ([thing],)),
        lambda: pool.apply(lambda: id(thing)),
        lambda: mpnb.Pool(1, id, (thing,), cluster=client),
        lambda: mpnb.spawn(print, (thing,), cluster=client),
    ):
        with pytest.raises(mpnb.SerializationError, match=what):
            attempt()
    assert pool.apply(abs, (-1,)) == 1


def test_a_refusal_names_the_global_and_its_advice_works(notebook):
    notebook.run("import copy; table = mpnb.share(torch.ones(3))\ndef total(): return table.sum()")
    refused = notebook.run("pool.apply(total)", check=False)
    assert "the global `table` is or holds a Tensor in shared memory" in refused.traceback
    assert notebook.run("table = copy.deepcopy(table); pool.apply(total)").result == "tensor(3.)"


def test_a_result_that_is_shared_on_its_host_arrives_as_a_copy(notebook):
    notebook.run("""
        counter = None
        def count():
            global counter
            counter = torch.zeros(1).share_memory_() if counter is None else counter
            return counter.add_(1)
        first, second = pool.broadcast(count)[0], pool.broadcast(count)[0]
        assert (first, second, first.is_shared()) == (1, 2, False)
    """)


@pytest.mark.parametrize("make", [lambda: mpnb.Queue(), lambda: mpnb.RawValue("i")])
def test_a_result_that_only_its_host_can_use_is_refused(pool, make):
    with pytest.raises(mpnb.SerializationError, match="one host"):
        pool.apply(make)


# Surroundings.


def test_the_notebooks_variables_are_not_sent(client, monkeypatch):
    monkeypatch.setenv("NOTEBOOK_SECRET", "hunter2")
    with mpnb.Pool(1, cluster=client) as pool:
        assert pool.apply(os.getenv, ("NOTEBOOK_SECRET",)) is None
    with mpnb.Pool(1, lambda: os.environ.update(CHOSEN="yes"), cluster=client) as pool:
        assert pool.apply(os.getenv, ("CHOSEN",)) == "yes"


def test_the_directory_is_the_notebooks_where_the_host_has_it(pool, client, tmp_path, monkeypatch):
    (its_own,) = set(client.run(os.getcwd).values())
    monkeypatch.chdir(tmp_path)
    assert pool.apply(os.getcwd) == str(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(os, "getcwd", lambda: str(tmp_path / "absent"))
        assert pool.apply(lambda: os.getcwd()) == its_own


def test_a_users_module_works_on_a_host_that_lacks_its_file(notebook):
    source = "scale = 2\ndef times(x):\n    return scale * x\n"
    (notebook.folder / "only_here.py").write_text(source)
    notebook.run("""
        import only_here
        only_here.scale = 3
        pool.broadcast(os.getpid)
        os.remove("only_here.py")
        assert pool.map(only_here.times, [1, 2]) == [3, 6]
    """)


def test_shared_memory_in_a_users_module_is_refused(notebook):
    (notebook.folder / "tables.py").write_text("weights = None\n")
    notebook.run("import tables; tables.weights = mpnb.share(torch.ones(2))")
    refused = notebook.run("pool.apply(lambda: tables.weights.sum())", check=False)
    notebook.run("tables.weights = None")
    assert "`tables.weights` is or holds a Tensor in shared memory" in refused.traceback


def test_cells_output_and_tracebacks(notebook):
    cell = notebook.run(
        """
        def task(x):
            print("working on", x)
            return 1 / x
        pool.map(task, [0])
        """,
        check=False,
    )
    assert (cell.stdout, cell.error) == ("working on 0\n", "ZeroDivisionError")
    assert "return 1 / x" in cell.traceback and "on 127.0.0.1" in cell.traceback
    assert notebook.run("def task(x): return -x\npool.map(task, [1])").result == "[-1]"


def test_the_view_has_a_host_column(notebook):
    cell = notebook.run("""
        import time
        with mpnb.Pool(2, cluster=client, show=True) as shown:
            shown.map(time.sleep, [0.1, 0.1])
    """)
    notebook.wait(lambda: any("127.0.0.1" in each.get("text/html", "") for each in cell.displays))
    assert any(">Host<" in each.get("text/html", "") for each in cell.displays)


def test_an_interrupt_stops_the_tasks(notebook):
    cell = notebook.start("""
        import time
        pool.map(lambda x: print(os.getpid()) or time.sleep(3600), range(2))
    """)
    notebook.wait(lambda: cell.stdout.count("\n") == 2)
    notebook.interrupt()
    assert notebook.finish(cell).error == "KeyboardInterrupt"
    wait_until(lambda: all(is_gone(int(pid)) for pid in cell.stdout.split()))
    assert notebook.run("pool.map(abs, [-1])").result == "[1]"


@pytest.mark.parametrize("direct", [True, False])
def test_children_die_with_the_notebook(client, tmp_path, direct):
    source = f"""
        import os, signal, time, distributed, mpnb
        client = distributed.Client({client.scheduler.address!r}, direct_to_workers={direct})
        pool = mpnb.Pool(2, cluster=client)
        pids = pool.broadcast(os.getpid)
        pool.map_async(time.sleep, [3600] * 2)
        if not (orphan := os.fork()):  # It inherits the notebook's connections, and outlives it.
            os.closerange(1, 3)
            time.sleep(100)
            os._exit(0)
        print(orphan, *pids, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    done = run_script(tmp_path, source, check=False)
    assert done.returncode == -signal.SIGKILL, done.stderr
    orphan, first, second = map(int, done.stdout.split())
    try:
        wait_until(lambda: is_gone(first) and is_gone(second))
    finally:
        os.kill(orphan, signal.SIGKILL)


# Ranks.


def test_ddp_across_dask_workers(notebook):
    notebook.run("""
        model = torch.nn.Linear(2, 1)
        def train(rank, model):
            wrapped = torch.nn.parallel.DistributedDataParallel(model)
            wrapped(torch.full((2,), float(rank))).sum().backward()
            return model.weight.grad.tolist(), os.environ["LOCAL_RANK"], os.environ["MASTER_ADDR"]
        ranks = mpnb.spawn(train, (model,), 2, backend="gloo", cluster=client)
        assert ranks == [([[0.5, 0.5]], str(rank), "127.0.0.1") for rank in range(2)], ranks
    """)


def test_ranks_are_spread_out_and_a_failure_stops_them_all(client, flag):
    homes = mpnb.spawn(lambda rank: dask_worker_pid(), nprocs=2, cluster=client)
    assert set(homes) == set(client.run(os.getpid).values())
    waiting = flag()

    def rank(index):
        if index == 0:
            waiting.set_and_hang()
        waiting.wait()
        raise KeyError("mine")

    with pytest.raises(torch.multiprocessing.ProcessRaisedException, match=r"1 on 127.0.0.1.*mine"):
        mpnb.spawn(rank, nprocs=2, cluster=client)
    wait_until(lambda: is_gone(waiting.pids()[0]))


def test_an_interrupt_lets_ranks_tidy_up(notebook):
    cell = notebook.start("""
        import time
        def rank(index):
            try:
                print("waiting")
                time.sleep(3600)
            finally:
                print("tidied")
        mpnb.spawn(rank, cluster=client)
    """)
    notebook.wait(lambda: cell.stdout)
    notebook.interrupt()
    assert notebook.finish(cell).error == "KeyboardInterrupt"
    assert cell.stdout == "waiting\ntidied\n"


def test_ranks_on_several_hosts_are_told_where_to_meet():
    from mpnb._cluster.link import Place
    from mpnb._cluster.transport import rank_variables

    first, second = Place("", "a", 2, "eth0", 0), Place("", "b", 1, "ib0", 0)
    names = "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GLOO_SOCKET_IFNAME", "MASTER_ADDR", "MASTER_PORT"
    told = rank_variables([first, first, second], "a", 1234)
    assert [" ".join(each[name] for name in names) for each in told] == [
        "0 2 eth0 a 1234",
        "1 2 eth0 a 1234",
        "0 1 ib0 a 1234",
    ]


# Bad input.


def test_too_many_ranks_or_workers(client):
    with pytest.raises(ValueError, match="nprocs=5 needs as many slots, but the cluster has 4"):
        mpnb.spawn(print, nprocs=5, cluster=client)
    with pytest.raises(ValueError, match="above the limit of 64: the cluster has 4 slots"):
        mpnb.Pool(100_000, cluster=client)


def test_cluster_must_be_an_open_client(client):
    with pytest.raises(TypeError, match=r"not a LocalCluster.*Client\(cluster\)"):
        mpnb.Pool(cluster=client.cluster)
    closed = distributed.Client(client.scheduler.address, set_as_default=False)
    closed.close()
    with pytest.raises(ConnectionError, match="the client is closed"):
        mpnb.Pool(cluster=closed)


def test_a_cluster_without_workers():
    with loopback_cluster(0) as empty, pytest.raises(ConnectionError, match="wait_for_workers"):
        mpnb.Pool(cluster=empty)


def test_another_version_of_python_or_mpnb(client, monkeypatch):
    real = platform.python_version()

    def pretend(version):
        platform.python_version = lambda: version

    client.run(pretend, "3.9.1")
    try:
        with pytest.raises(RuntimeError, match=f"has Python 3.9.1, but this process has {real}"):
            mpnb.Pool(cluster=client)
    finally:
        client.run(pretend, real)
    monkeypatch.setattr(mpnb, "__version__", "99")
    with pytest.raises(RuntimeError, match=r"has mpnb \S+, but this process has 99"):
        mpnb.Pool(cluster=client)


def test_workers_without_mpnb(client):
    client.run(lambda: sys.modules.update(hidden=sys.modules["mpnb"], mpnb=None))
    try:
        with pytest.raises(RuntimeError, match=r"needs `mpnb\[cluster\]` installed"):
            mpnb.Pool(cluster=client)
    finally:
        client.run(lambda: sys.modules.update(mpnb=sys.modules.pop("hidden")))


def test_without_dask_the_error_names_the_extra(tmp_path):
    source = textwrap.dedent("""
        import sys, mpnb
        sys.modules["distributed"] = None
        mpnb.Pool(cluster=object())
    """)
    assert "the extra `mpnb[cluster]`" in run_script(tmp_path, source, check=False).stderr
