"""`Process` from cells, in a real kernel."""

import ast

import pytest

from tests.support import is_gone, wait_until


@pytest.fixture
def kernel(kernel):
    kernel.run("import os, time, torch, mpnb as mp")
    return kernel


def test_producer_and_consumer_reuse_buffers_with_no_copy(kernel):
    kernel.run("""
        def produce(free, full):
            for step in range(50):
                full.put(free.get().fill_(step))
            full.put(None)

        def consume(free, full, sums):
            total = 0
            while (buffer := full.get()) is not None:
                total += int(buffer.sum())
                free.put(buffer)
            sums.put(total)

        free, full, sums = mp.Queue(), mp.Queue(), mp.Queue()
        buffers = [torch.zeros(1000) for _ in range(3)]
        for buffer in buffers:
            free.put(buffer)
        pair = [
            mp.Process(target=produce, args=(free, full)),
            mp.Process(target=consume, args=(free, full, sums)),
        ]
        for p in pair: p.start()
        for p in pair: p.join()

        assert sums.get() == 1000 * sum(range(50))
        assert {int(buffer[0]) for buffer in buffers} == {47, 48, 49}
        assert {free.get().data_ptr() for _ in buffers} == {b.data_ptr() for b in buffers}
    """)


def test_four_processes_add_their_ranks_to_one_tensor(kernel):
    kernel.run("""
        shared, private = torch.ones(4, 3).share_memory_(), torch.ones(4, 3)

        def add(rank, shared, private):
            shared[rank] += rank
            private[rank] += rank

        team = [mp.Process(target=add, args=(rank, shared, private)) for rank in range(4)]
        for p in team: p.start()
        for p in team: p.join()
        assert [p.exitcode for p in team] == [0] * 4
        assert shared.tolist() == [[1 + rank] * 3 for rank in range(4)]
        assert private.eq(1).all() and not private.is_shared()
    """)


def test_four_processes_train_one_shared_model(kernel):
    kernel.run("""
        torch.manual_seed(0)
        X = torch.randn(256, 4)
        y = X @ torch.tensor([[1.0], [-2.0], [3.0], [0.5]])

        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(4, 1)
            def forward(self, x):
                return self.layer(x)

        def train(model, optimizer, loss_fn):
            for _ in range(200):
                rows = torch.randint(256, (32,))
                optimizer.zero_grad()
                loss_fn(model(X[rows]), y[rows]).backward()
                optimizer.step()

        model, loss_fn = Net().share_memory(), torch.nn.MSELoss()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
        assert loss_fn(model(X), y) > 5
        team = [mp.Process(target=train, args=(model, optimizer, loss_fn)) for _ in range(4)]
        for p in team: p.start()
        for p in team: p.join()
        assert loss_fn(model(X), y) < 1e-3
    """)


def test_a_subclass_sees_the_notebook_as_it_is_at_start(kernel):
    cell = kernel.run("""
        class Greeter(mp.Process):
            def __init__(self, who):
                super().__init__(name="greeter")
                self.who = who
            def run(self):
                print(word, self.who, mp.current_process() is self, mp.parent_process().pid)

        word = "old"
        p = Greeter("world")
        word = "hello"
        p.start()
        word = "late"
        p.join()
    """)
    assert cell.stdout == f"hello world True {kernel.pid}\n"


def test_output_goes_under_the_cell_that_started_it(kernel):
    first = kernel.run("""
        go = mp.Event()
        p = mp.Process(target=lambda: go.wait() and print("from the first cell"))
        p.start()
    """)
    second = kernel.run("go.set(); p.join()")
    kernel.wait(lambda: first.stdout)
    assert (first.stdout, second.stdout) == ("from the first cell\n", "")


def test_an_error_shows_the_cells_source(kernel):
    cell = kernel.run("""
        def fail():
            raise KeyError("missing")  # this line
        p = mp.Process(target=fail, name="Failing")
        p.start(); p.join(); p.exitcode
    """)
    assert cell.result == "1"
    assert "Process Failing:" in cell.stderr and "# this line" in cell.stderr
    assert "mpnb/" not in cell.stderr
    assert "Cell In[" in cell.stderr and "ipykernel_" not in cell.stderr


@pytest.mark.parametrize("wait", ["team[0].join()", "mp.Queue().get()", "mp.Event().wait()"])
def test_an_interrupt_stops_only_that_cells_processes(kernel, wait):
    kernel.run("""
        background = mp.Process(target=time.sleep, args=(100,))
        background.start()
    """)
    cell = kernel.start(f"""
        import ctypes
        manager, ready = mp.Manager(), mp.Barrier(3)

        def polite():
            try:
                ready.wait()
                time.sleep(100)
            finally:
                print("cleaned up")

        def stuck():
            ready.wait()
            sum(range(10**15))

        team = [mp.Process(target=polite), mp.Process(target=stuck)]
        for p in team: p.start()
        ready.wait()
        print("waiting", flush=True)
        {wait}
    """)
    kernel.wait(lambda: "waiting" in cell.stdout)
    kernel.interrupt()
    assert kernel.finish(cell).error == "KeyboardInterrupt"
    assert "cleaned up" in cell.stdout
    kernel.run("""
        for p in team: p.join()
        assert [p.exitcode for p in team] == [1, -9]
        assert background.is_alive() and manager.list([1])[0] == 1
        background.terminate(); background.join(); manager.shutdown()
    """)


SAVER = """
    import sys, threading, traceback
    ready, may_save, saved = mp.Semaphore(0), mp.Event(), mp.Value("i", 0)

    def save_slowly(*_):
        try:
            ready.release()
            time.sleep(1000)
        finally:
            may_save.wait()
            with saved.get_lock():
                saved.value += 1

    def start():
        team = [mp.Process(target=save_slowly) for _ in range(2)]
        for p in team: p.start()
        return team

    def when_ready():
        ready.acquire(); ready.acquire()
        say_when_waiting()

    def say_when_waiting(main=threading.get_ident()):
        def watch():
            while "wait_until" not in str(traceback.extract_stack(sys._current_frames()[main])):
                time.sleep(0.01)
            print("waiting", flush=True)
        threading.Thread(target=watch).start()
"""


def interrupt(kernel, source):
    cell = kernel.start(source)
    kernel.wait(lambda: "waiting" in cell.stdout)
    kernel.interrupt()
    return cell


@pytest.mark.parametrize(
    ("earlier", "source"),
    [
        ("team = start()", "when_ready(); team[0].join()"),
        ("", "team = start(); when_ready(); team[0].join()"),
        (
            "context = mp.spawn(save_slowly, nprocs=2, join=False); team = context.processes",
            "when_ready(); context.join()",
        ),
    ],
    ids=["a later cell", "the same cell", "ranks"],
)
def test_an_interrupted_join_stops_those_children_and_gives_them_time(kernel, earlier, source):
    kernel.run(SAVER)
    kernel.run(earlier)
    cell = interrupt(kernel, source)
    assert kernel.finish(cell).error == "KeyboardInterrupt"
    kernel.run("may_save.set()\nfor p in team: p.join()\nassert saved.value == 2")


def test_one_interrupt_ends_a_join_in_finally(kernel):
    kernel.run(SAVER)
    source = """
        may_save.set()
        team = start()
        try:
            ready.acquire(); ready.acquire()
            print("waiting", flush=True); time.sleep(1000)
        finally:
            for p in team: p.join()
    """
    assert kernel.finish(interrupt(kernel, source)).error == "KeyboardInterrupt"
    kernel.run("assert saved.value == 2")


def test_a_second_interrupt_kills(kernel):
    kernel.run(SAVER)
    kernel.finish(interrupt(kernel, "team = start(); when_ready(); team[0].join()"))
    kernel.finish(interrupt(kernel, "say_when_waiting(); team[0].join()"))
    assert kernel.run("[p.join() or p.exitcode for p in team]").result == "[-9, -9]"


def test_the_view_shows_processes_and_their_errors(kernel):
    cell = kernel.run("""
        def simulate(fails):
            time.sleep(1.2)
            assert not fails, "diverged"
        team = [mp.Process(target=simulate, args=(fails,)) for fails in (False, True)]
        for p in team: p.start()
        for p in team: p.join()
    """)
    summary = cell.displays[-1]["text/html"]
    assert "simulate" in summary and "diverged" in summary


@pytest.mark.parametrize("method", ["forkserver", "fork", "spawn"])
def test_start_methods(kernel, method):
    cell = kernel.run(f"""
        import multiprocessing, sys
        standard = multiprocessing.get_start_method(allow_none=True)
        for rerun in range(2):
            mp.set_start_method("{method}")
        assert mp.get_start_method() == mp.get_context().get_start_method() == "{method}"

        value = mp.Value("i", 1)
        def report():
            print((value.value, "mpnb._child.preload" in sys.modules, os.getppid()))
        p = mp.Process(target=report)
        p.start(); p.join()
        mp.set_start_method(None)
        assert multiprocessing.get_start_method(allow_none=True) == standard
    """)
    value, preloaded, parent = ast.literal_eval(cell.stdout)
    assert (value, preloaded) == (1, method != "spawn")
    assert parent != kernel.pid


def test_a_manager_holds_cell_classes_and_shared_tensors(kernel):
    kernel.run("""
        import ctypes, dataclasses

        @dataclasses.dataclass
        class Score:
            value: int

        def work(table, jobs):
            table["score"] = Score(jobs.get())
            table["weights"].add_(1)

        weights = torch.zeros(2)
        with mp.Manager() as manager:
            table, jobs = manager.dict(weights=weights), manager.Queue()
            jobs.put(7)
            p = mp.Process(target=work, args=(table, jobs))
            p.start(); p.join()
            assert table["score"] == Score(7)
        assert weights.tolist() == [1, 1]
    """)


def test_an_array_of_a_cells_structure(kernel):
    kernel.run("""
        import ctypes

        class Point(ctypes.Structure):
            _fields_ = [("x", ctypes.c_double), ("y", ctypes.c_double)]

        def square(points):
            for point in points:
                point.x **= 2

        points = mp.Array(Point, [(2, 1), (3, 1)])
        p = mp.Process(target=square, args=(points,))
        p.start(); p.join()
        assert [point.x for point in points] == [4, 9]
    """)


@pytest.mark.parametrize("how", ["shutdown", "kill"])
def test_nothing_outlives_the_kernel(fresh_kernel, how):
    cell = fresh_kernel.run("""
        import time, mpnb as mp
        p = mp.Process(target=time.sleep, args=(100,))
        p.start()
        [p.pid, *mp.spawn(lambda rank: time.sleep(100), nprocs=2, join=False).pids()]
    """)
    if how == "shutdown":
        fresh_kernel.client.shutdown()
    else:
        fresh_kernel.manager.provisioner.process.kill()
    wait_until(lambda: all(map(is_gone, [fresh_kernel.pid, *ast.literal_eval(cell.result)])))
