"""Interrupts, restarts and re-run cells, in a real kernel."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support import Flag, is_gone, run_script, user_environment, wait_until

SET_UP = """
    import ctypes, os, time, torch, mpnb
    def stuck(x, path={path!r}):
        if x == "hang":
            with open(path, "a") as file:
                print(os.getpid(), file=file)
            ctypes.PyDLL(None).sleep(3600)  # C code that holds the GIL.
        return x
"""


def set_up(kernel, tmp_path):
    stuck = Flag(tmp_path / "stuck")
    kernel.run(SET_UP.format(path=str(stuck.path)))
    return stuck


@pytest.mark.parametrize(
    ("call", "salvaged"),
    [
        ("pool.map(stuck, [0, 1, 'hang'])", "{0: 0, 1: 1}"),
        ("pool.apply(stuck, ('hang',))", "{}"),
        ("list(pool.imap(stuck, [0, 'hang', 2]))", "{}"),
    ],
)
def test_an_interrupt_stops_only_the_blocking_call(kernel, tmp_path, call, salvaged):
    stuck = set_up(kernel, tmp_path)
    gate = Flag(tmp_path / "gate")
    kernel.run(f"""
        def remember():
            global state
            state = os.getpid()
        def in_background():
            while not os.path.exists({str(gate.path)!r}):
                time.sleep(0.01)
            return "untouched"
        pool = mpnb.Pool(3)
        pool.broadcast(remember)
        background = pool.apply_async(in_background)
        import threading
        def say_when_stuck():
            while sum(worker.item_repr == "'hang'" for worker in pool.status().workers) != 1 or (
                sum(worker.state == "idle" for worker in pool.status().workers) != 1
            ):
                time.sleep(0.01)
            open({str(tmp_path / "settled")!r}, "w").close()
    """)
    cell = kernel.start(f"threading.Thread(target=say_when_stuck).start()\n{call}")
    [pid] = stuck.wait()
    wait_until((tmp_path / "settled").exists)
    kernel.interrupt()
    assert kernel.finish(cell, 10).error == "KeyboardInterrupt"
    assert cell.traceback.count("mpnb/") <= 1  # IPython always shows the last frame.
    wait_until(lambda: is_gone(pid))
    assert kernel.run("pool.salvage()").result == salvaged
    gate.set()
    assert kernel.run("background.get()").result == "'untouched'"
    assert kernel.run("sum(pool.broadcast(lambda: 'state' in globals()))").result == "2"
    kernel.run("pool.terminate()")


def test_interrupting_get_only_stops_the_wait(kernel, tmp_path):
    stuck = set_up(kernel, tmp_path)
    kernel.run("pool = mpnb.Pool(1); result = pool.apply_async(stuck, ('hang',))")
    [pid] = stuck.wait()
    cell = kernel.start("print('waiting', flush=True); result.get()")
    kernel.wait(lambda: cell.stdout)
    kernel.interrupt()
    assert kernel.finish(cell, 10).error == "KeyboardInterrupt"
    assert kernel.run("result.ready(), pool.status().workers[0].pid").result == f"(False, {pid})"
    kernel.run("pool.terminate()")


def test_await_in_a_cell(kernel):
    assert kernel.run("await mpnb.default_pool().map_async(abs, [-1])").result == "[1]"


@pytest.mark.parametrize("how", ["restart", "kill", "kill the server first"])
def test_nothing_outlives_the_kernel(fresh_kernel, tmp_path, how):
    stuck = set_up(fresh_kernel, tmp_path)
    fresh_kernel.run("""
        import subprocess
        pool = mpnb.Pool(3)
        pool.apply(lambda t: subprocess.Popen(["sleep", "3600"]).pid, (torch.zeros(1 << 20),))
        pool.map_async(stuck, ["hang"] * 2)
    """)
    stuck.wait(2)
    kernel = psutil.Process(fresh_kernel.pid)
    descendants = kernel.children(recursive=True)
    assert len(descendants) == 5
    # mpnb's memory has no name, so it goes with the last process that holds it.
    assert not [each for each in kernel.memory_maps() if each.path.startswith("/dev/shm")]
    if how == "kill the server first":
        kernel.children()[0].kill()
    if how == "restart":
        fresh_kernel.manager.restart_kernel()
    else:
        kernel.kill()
    wait_until(lambda: all(is_gone(each.pid) for each in descendants), 2)


def test_rerunning_a_cell_stays_flat(fresh_kernel):
    kernel = psutil.Process(fresh_kernel.pid)
    cell = """
        import torch, mpnb
        class Net(torch.nn.Linear):
            pass
        data = torch.randn(100_000)
        pool = mpnb.Pool(2)
        nets = pool.map(lambda row: Net(2, 2) if data.sum() else None, torch.ones(4, 3))
    """

    def measure(runs):
        for _ in range(runs):
            fresh_kernel.run(cell)
        wait_until(lambda: len(kernel.children(recursive=True)) == 3)
        return kernel.num_threads(), kernel.num_fds(), kernel.memory_info().rss

    threads, descriptors, memory = measure(20)
    later = measure(200)
    assert later[0] <= threads + 2 and later[1] <= descriptors + 8
    assert later[2] < memory + (40 << 20)


def test_a_script_needs_no_guard_and_imports_no_notebook_libraries(tmp_path):
    done = run_script(
        tmp_path,
        """
        import sys, threading, psutil
        import mpnb
        assert threading.active_count() == 1 and not psutil.Process().children()
        assert not {"torch", "numpy", "multiprocessing", "cloudpickle"} & sys.modules.keys()
        print("once")
        SCALE = 3
        print(mpnb.map(lambda x: x * SCALE, [1, 2]), mpnb.starmap(pow, [(2, 3)]))
        assert not {"IPython", "ipywidgets", "torch"} & sys.modules.keys()
        mpnb.default_pool().apply_async(threading.Event.wait, (None,))
        print(*[child.pid for child in psutil.Process().children(recursive=True)])
        """,
    )
    once, results, children = done.stdout.splitlines()
    assert (once, results, done.stderr) == ("once", "[3, 6] [8]", "")
    wait_until(lambda: all(is_gone(int(pid)) for pid in children.split()), 2)


def test_ctrl_c_ends_a_script(tmp_path):
    source = "import mpnb, time; mpnb.map(lambda x: print('go') or time.sleep(3600), [0])"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-c", source], env=user_environment(), **pipes
    ) as script:
        assert script.stdout.readline() == b"go\n"
        descendants = psutil.Process(script.pid).children(recursive=True)
        script.send_signal(signal.SIGINT)
        assert script.communicate(timeout=10)[1].count(b"KeyboardInterrupt") == 1
    wait_until(lambda: all(is_gone(each.pid) for each in descendants), 2)


def test_a_pool_opens_no_port_and_no_file_that_others_can_read(pool):
    import torch

    pool.apply(len, (torch.zeros(1 << 20),))
    for pid in (pool.apply(os.getppid), *pool.broadcast(os.getpid)):
        sockets = psutil.Process(pid).net_connections("all")
        assert not [each for each in sockets if each.laddr or each.raddr]
        for fd in os.listdir(f"/proc/{pid}/fd"):
            path = f"/proc/{pid}/fd/{fd}"
            if os.path.isfile(path) and "mpnb" in os.readlink(path):
                assert not os.stat(path).st_mode & 0o077


def test_a_forked_child_cannot_use_the_pool_and_does_not_hang(tmp_path):
    done = run_script(
        tmp_path,
        """
        import os, mpnb
        pool = mpnb.Pool(1)
        if os.fork() == 0:
            try:
                pool.map(abs, [1])
            except RuntimeError as error:
                print(error, mpnb.map(abs, [-2]), flush=True)
            raise SystemExit
        os.wait()
        print(pool.map(abs, [-1]))
        """,
    )
    assert done.stdout.endswith("a forked child can't use it [2]\n[1]\n")


def test_a_pool_may_be_ended_by_a_finalizer(tmp_path):
    done = run_script(
        tmp_path,
        """
        import mpnb
        from mpnb._runtime import driver

        class Owner:
            def __init__(self):
                self.pool = mpnb.Pool(1)
            def __del__(self):
                self.pool.close()
                self.pool.join()

        def rows():
            with mpnb.Pool(1) as pool:
                yield from pool.imap(abs, range(-9, 0))

        owners, at_exit, half_read = [Owner()], Owner(), rows()
        driver.current().run(owners.clear)  # As the garbage collector may.
        print(next(half_read))
        """,
    )
    assert (done.stdout, done.stderr) == ("9\n", "")


def test_a_module_may_use_a_pool_while_it_is_imported(tmp_path):
    (tmp_path / "prepare.py").write_text(
        "import dataclasses, mpnb\n"
        "print('imported')\n"
        "@dataclasses.dataclass\n"
        "class Row:\n    x: int\n"
        "def double(row):\n    return Row(row.x * 2)\n"
        "assert mpnb.map(double, [Row(1)]) == [Row(2)]\n"
    )
    assert run_script(tmp_path, "import prepare").stdout == "imported\n"


def test_interrupts_at_random_moments_wedge_nothing(tmp_path):
    done = run_script(
        tmp_path,
        """
        import itertools, random, signal, time, mpnb

        armed = False
        def interrupt(*_):
            if armed:  # Again each half second, since Python drops one that lands in a finalizer.
                raise KeyboardInterrupt

        signal.signal(signal.SIGALRM, interrupt)
        random.seed(0)
        with mpnb.Pool(2) as pool:
            calls = [
                lambda: pool.apply(time.sleep, (3600,)),
                lambda: pool.map(time.sleep, [3600]),
                lambda: list(pool.imap(time.sleep, [3600])),
                lambda: [pool.apply(abs, (x,)) for x in itertools.count()],
                lambda: sum(pool.imap(abs, itertools.count())),
            ]
            for call in calls * 20:
                try:
                    armed = True
                    signal.setitimer(signal.ITIMER_REAL, 10 ** random.uniform(-5, -2), 0.5)
                    call()
                except KeyboardInterrupt:
                    armed = False
                if call is calls[2]:  # One that lands outside `next` leaves running items alone.
                    pool.cancel()
                assert pool.broadcast(abs, -1) == [1, 1]
        print("fine")
        """,
    )
    assert done.stdout == "fine\n"
