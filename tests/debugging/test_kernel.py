"""`%debug`, `breakpoint()` and tracebacks, in a real kernel."""

import re
import time

import pytest

from tests.debugging.prompts import converse, next_prompt, post_mortem
from tests.support import Cell

DEFINITIONS = """
    %load_ext mpnb
    import time
    OFFSET = 1000

    def fails(x):
        y = x + 40
        raise ValueError("failed")

    def stops(x):
        y = x + 40
        breakpoint()
        y += 1
        print("went on with", y)

    def hangs(x):
        print("started")
        time.sleep(3600)
"""
PROCESS = "p = mpnb.Process(target=F, args=(0,)); p.start(); p.join()"
CHILDREN = ["with mpnb.Pool(1) as p: p.map(F, [0])", PROCESS, "mpnb.spawn(F)"]
CALLS = [
    "mpnb.map(F, [0])",
    "list(mpnb.default_pool().imap(F, [0]))",
    "mpnb.default_pool().apply(F, (0,))",
    "mpnb.default_pool().apply_async(F, (0,)).get()",
    "%%pmap x in [0]\nF(x)",
    "%%spawn -n 1\nF(rank)",
    "mpnb.spawn(F)",
]


@pytest.fixture(autouse=True)
def definitions(kernel):
    kernel.run(DEFINITIONS)
    yield
    kernel.run("mpnb.default_pool(2).cancel()")


def interrupt(kernel, cell):
    kernel.interrupt()
    assert kernel.finish(cell).error == "KeyboardInterrupt"


def has_own_frames(cell):
    return re.search(r"File .*/mpnb/", cell.traceback)


@pytest.mark.parametrize("call", CHILDREN)
def test_debug_opens_the_childs_frame(kernel, call):
    kernel.run("1 / 0", check=False)
    kernel.run(call.replace("F", "fails"), check=False)
    assert "\n1040\n" in post_mortem(kernel, "p y + OFFSET")


def test_debug_sees_a_workers_own_globals(kernel):
    kernel.run("def set_up():\n    global OFFSET\n    OFFSET = 2000")
    kernel.run("with mpnb.Pool(1, set_up) as p: p.map(fails, [0])", check=False)
    assert "\n2040\n" in post_mortem(kernel, "p y + OFFSET")


@pytest.mark.parametrize("call", CALLS)
def test_a_traceback_shows_the_cell_and_not_mpnb(kernel, call):
    cell = kernel.run(call.replace("F", "fails"), check=False)
    assert re.search(r'-> +\d+ +raise ValueError\("failed"\)', cell.traceback)
    assert not has_own_frames(cell)


@pytest.mark.parametrize("call", [*CALLS, PROCESS])
def test_an_interrupt_says_where_the_task_was(kernel, call):
    cell = kernel.start(call.replace("F", "hangs"))
    kernel.wait(lambda: "started" in cell.stdout)
    interrupt(kernel, cell)
    assert re.search(r"in hangs\(", cell.traceback)
    assert not has_own_frames(cell)


@pytest.mark.parametrize(
    "call",
    [
        *CHILDREN,
        "q = mpnb.Queue(); mpnb.Process(target=lambda: q.put(F(0))).start(); q.get()",
        "mpnb.default_pool().executor().submit(F, 0).result()",
    ],
)
def test_a_breakpoint_prompts_under_the_waiting_cell(kernel, call):
    cell = converse(kernel, call.replace("F", "stops"), "p y + 2", "where", "y = 7", "next", "c")
    assert "\n42\n" in cell.stdout
    assert "went on with 8" in cell.stdout
    assert "/mpnb/" not in cell.stdout


def test_children_take_turns_and_their_timeouts_wait(kernel):
    cell = kernel.start("mpnb.default_pool(2).map(stops, [0, 1], task_timeout=2)")
    for turn in range(2):
        for line in ("p f'x is {x}'", "next", "p f'x is {x}'", "c"):
            next_prompt(kernel, cell)
            time.sleep(0.7 * (turn == 0))  # Together, longer than the timeout.
            kernel.client.input(line)
    assert not kernel.finish(cell).error
    assert "".join(re.findall(r"x is (\d)", cell.stdout)) in ("0011", "1100")


def test_a_timeout_runs_again_after_a_breakpoint(kernel):
    source = "mpnb.map(lambda x: (stops(x), hangs(x)), [0], task_timeout=2)"
    assert converse(kernel, source, "c").error == "TaskTimeout"


def test_a_step_into_a_collective_lets_the_other_rank_have_the_prompt(kernel):
    source = """
        %%spawn -n 2 --backend gloo
        import torch
        breakpoint()
        torch.distributed.barrier()
        rank
    """
    assert converse(kernel, source, "next", "c", "c").result == "[0, 1]"


def test_ranks_that_last_can_be_examined_and_go_on(kernel):
    kernel.run("%mpnb ranks 2 --backend gloo")
    kernel.run("%%ranks\nmine = rank + 50")
    kernel.run("%%ranks\nassert rank == 0", check=False)
    assert "\n1051\n" in post_mortem(kernel, "p mine + OFFSET")

    source = "%%ranks\nif rank == 1: breakpoint()\nmine"
    assert converse(kernel, source, "mine += 7", "c").result == "[50, 58]"

    cell = kernel.start("%%ranks\nstops(0)")
    next_prompt(kernel, cell)
    following = kernel.start("%%ranks\ntime.sleep(0.2)\nmine")  # It must get no stale prompt.
    interrupt(kernel, cell)
    assert "in stops(" in cell.traceback
    assert kernel.finish(following).result == "[50, 58]"
    kernel.run("%mpnb stop")


def test_stepping_out_of_a_task_continues(kernel):
    source = "mpnb.map(stops, [0])"
    assert converse(kernel, source, "return", "next").result == "[None]"


@pytest.mark.parametrize("call", ["mpnb.map(F, [0, 0])", PROCESS, "mpnb.spawn(F, nprocs=2)"])
def test_an_interrupt_at_the_prompt_stops_the_work(kernel, call):
    cell = kernel.start(call.replace("F", "stops"))
    next_prompt(kernel, cell)
    interrupt(kernel, cell)
    assert kernel.run("mpnb.map(abs, [-1, -2])").result == "[1, 2]"
    kernel.wait(lambda: "stops" not in kernel.run("%mpnb stacks").stdout)
    assert "went on" not in cell.stdout


def test_quitting_ends_the_call_and_its_other_prompts(kernel):
    assert converse(kernel, "mpnb.map(stops, [0, 1])", "q").result is None
    assert kernel.run("mpnb.map(time.sleep, [0.3, 0.3])").result == "[None, None]"


def test_background_work_goes_on(kernel):
    cell = kernel.run("result = mpnb.default_pool().map_async(stops, range(20))")
    kernel.wait(lambda: cell.stdout.count("went on") == 20)
    assert cell.stderr.count("no one can answer") == 1


def test_a_front_end_without_input_goes_on(kernel):
    cell = Cell(kernel.client.execute("mpnb.map(stops, range(5))", allow_stdin=False))
    kernel.cells[cell.id] = cell
    kernel.finish(cell)
    assert cell.stdout.count("went on") == 5
    assert cell.stderr.count("no one can answer") == 1


def test_the_magic_shows_every_child(kernel):
    cell = kernel.run(
        """
        result = mpnb.default_pool().apply_async(hangs, (0,))
        process = mpnb.Process(target=hangs, args=(0,)); process.start()
        context = mpnb.spawn(hangs, join=False)
        """
    )
    kernel.wait(lambda: cell.stdout.count("started") == 3)
    kernel.wait(lambda: kernel.run("%mpnb stacks").stdout.count("time.sleep(3600)") == 3)
    assert re.search(r"Rank.0.*\n  Cell In\[\d+\], line", kernel.run("context.stacks()").result)
    kernel.run("process.kill(); context.cancel()")
