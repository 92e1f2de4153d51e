"""Programs for multiprocessing and the libraries on it, unchanged, in a real kernel."""

import pytest

METHODS = ["fork", "spawn", "forkserver"]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("way", ["get_context", "set_start_method"])
def test_every_start_method_sees_cell_code(notebook, way, method):
    choose = f"mp = mp.get_context({method!r})"
    if way == "set_start_method":
        choose = f"mp.set_start_method({method!r})"
    notebook.run(
        f"""
        import dataclasses, multiprocessing as mp
        {choose}
        assert mp.get_context().get_start_method() == {method!r}

        @dataclasses.dataclass
        class Answer:
            on_mpnb: bool

        class Counter(mp.Process):
            def run(self):
                with lock:
                    total.value += 1
                answers.put(Answer(on_mpnb()))
                far.send(Answer(on_mpnb()))
                done.set()

        answers, lock, done, total = mp.Queue(), mp.Lock(), mp.Event(), mp.Value("i", 1)
        near, far = mp.Pipe()
        child = Counter()
        child.start()
        assert done.wait(50)
        assert answers.get() == near.recv() == Answer(True)
        child.join()
        assert (child.exitcode, total.value) == (0, 2)
        with mp.Pool(1) as pool:
            assert pool.map(lambda _: Answer(on_mpnb()), [0]) == [Answer(True)]
        """
    )


@pytest.mark.parametrize("installed_first", [True, False])
def test_names_may_be_imported_before_or_after(notebook, installed_first):
    notebook.run(
        f"""
        if not {installed_first}:
            mpnb.uninstall()
        from multiprocessing import Pool, Process, Queue
        from multiprocessing.pool import Pool as PoolClass
        from multiprocessing.sharedctypes import RawArray

        class Reporter(Process):
            def run(self):
                answers.put(on_mpnb())
                numbers[0] = 7

        class QuietPool(PoolClass):
            def ask(self):
                return self.apply(on_mpnb)

        mpnb.install()
        answers, numbers = Queue(), RawArray("i", 1)
        child = Reporter()
        child.start()
        child.join()
        assert answers.get() and numbers[0] == 7
        with Pool(1) as first, QuietPool(1) as second:
            assert first.apply(on_mpnb) and second.ask()
            assert isinstance(first, PoolClass) and isinstance(second, QuietPool)
        """
    )


def test_managers(notebook):
    notebook.run(
        """
        import multiprocessing as mp
        from multiprocessing.managers import BaseManager

        class Probe:
            def ask(self):
                return on_mpnb()

        class Own(BaseManager):
            pass

        Own.register("Probe", Probe)
        with Own() as own:
            assert own.Probe().ask()
        with mp.Manager() as manager, mp.Pool(1) as pool:
            found = manager.list()
            pool.apply(lambda found: found.append(Probe()), (found,))
            assert type(found[0]) is Probe
        """
    )


def test_torch_spawn(notebook):
    cell = notebook.run(
        """
        import torch, torch.distributed as dist, torch.multiprocessing as mp

        def work(rank, total):
            dist.init_process_group("gloo")
            mine = torch.tensor([rank + 1.0 * on_mpnb()])
            dist.all_reduce(mine)
            total[rank] = mine

        total = torch.zeros(2).share_memory_()
        assert mp.spawn(work, (total,), nprocs=2) is None
        assert total.tolist() == [3, 3]
        mp.start_processes(lambda rank: 1 / 0, start_method="fork")
        """,
        check=False,
    )
    assert cell.error == "ProcessRaisedException", cell.traceback
    assert "ZeroDivisionError" in cell.traceback


@pytest.mark.parametrize("context", [None, "spawn"])
def test_a_plain_dataloader(notebook, context):
    notebook.run(
        f"""
        import torch

        class Squares(torch.utils.data.Dataset):
            def __len__(self):
                return 4

            def __getitem__(self, index):
                return index**power * on_mpnb()

        loader = torch.utils.data.DataLoader(
            Squares(), 2, num_workers=2, multiprocessing_context={context!r}
        )
        for power in (2, 3):
            assert torch.cat(list(loader)).tolist() == [index**power for index in range(4)]
        """
    )


def test_gymnasium(notebook):
    notebook.run(
        """
        import gymnasium as gym, numpy as np

        class Walk(gym.Env):
            observation_space = gym.spaces.Box(0, 9, (1,))
            action_space = gym.spaces.Discrete(3)

            def reset(self, seed=None, options=None):
                return np.zeros(1, "f"), {}

            def step(self, action):
                return np.full(1, action, "f"), float(on_mpnb()), False, False, {}

        envs = gym.vector.AsyncVectorEnv([Walk, Walk])
        envs.reset()
        seen, rewards, *_ = envs.step([1, 2])
        envs.close()
        assert seen.tolist() == [[1], [2]] and rewards.tolist() == [1, 1]
        """
    )


def test_a_child_forks_its_own_children(notebook):
    notebook.run(
        """
        import multiprocessing as mp
        from multiprocessing import Pool

        def inner(_):
            return os.getppid()

        def outer():
            with Pool(1) as pool:
                answers.put(pool.map(inner, [0]))

        answers = mp.Queue()
        child = mp.Process(target=outer)
        child.start()
        assert answers.get(timeout=50) == [child.pid]
        child.join()
        """
    )


def test_a_child_may_ask_for_spawn(notebook):
    notebook.run(
        """
        import multiprocessing as mp

        def outer():
            child = mp.get_context("spawn").Process(target=lambda: os._exit(3 + on_mpnb()))
            child.start()
            child.join()
            return child.exitcode

        with mp.Pool(1) as pool:
            assert pool.apply(outer) == 4
        """
    )


def test_locks_and_queues_from_before_still_work(notebook):
    cell = notebook.run(
        """
        import multiprocessing as mp, torch.multiprocessing
        from concurrent.futures import ProcessPoolExecutor

        mpnb.uninstall()
        old, total = mp.Queue(), mp.Value("i", 0)
        mpnb.install()

        def add(*_):
            with total.get_lock():
                total.value += 1

        child = mp.Process(target=lambda: old.put("hello"))
        child.start()
        assert old.get(timeout=50) == "hello"
        child.join()
        with mp.Pool(1, add) as pool:
            pool.apply(add)
        with ProcessPoolExecutor(1, initializer=add) as executor:
            executor.submit(add).result()
        torch.multiprocessing.spawn(add)
        assert total.value == 5
        """
    )
    assert "from before mpnb.install()" in cell.stderr


def test_the_magic(notebook):
    notebook.run("%load_ext mpnb\nimport multiprocessing as mp\n%mpnb uninstall")
    assert notebook.run("type(mp.Queue()).__module__").result == "'multiprocessing.queues'"
    notebook.run("%mpnb install")
    assert notebook.run("isinstance(mp.Queue(), mpnb.Queue)").result == "True"
