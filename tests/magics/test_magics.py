"""The magics, in a real kernel."""

import re
from pathlib import Path

import pytest

from tests.support import ROOT, without_colours


@pytest.fixture
def shell(kernel):
    kernel.run("%load_ext mpnb\n%mpnb pool 2")
    return kernel


@pytest.mark.parametrize(
    ("line", "body", "expected"),
    [
        ("x in range(4)", "y = x * x\ny + 1", "[1, 2, 5, 10]"),
        ("a, (b, *c) in [(1, 'xyz')]", "a, b, c", "[(1, 'x', ['y', 'z'])]"),
        ("x in {n for n in [3]}", "x", "[3]"),
        ("x in ['a --out b', '$HOME', \"it's\"]", "len(x)", "[9, 5, 4]"),
        ("x in []", "x", "[]"),
        ("x in [2]", "def f(n): return n and x + f(n - 1)\n[f(n) for n in (1, 3)]", "[[2, 6]]"),
        ("x in [1]", "x;", None),
        ("x in [1, 2]", "print(x)", None),
        ("x in [0, 2]", "x or None", "[None, 2]"),
        ("x in [1]", "y: int = x", None),
    ],
)
def test_pmap_lists_the_last_expression(shell, line, body, expected):
    assert shell.run(f"%%pmap {line}\n{body}").result == expected


def test_pmap_runs_in_workers_and_assigns_only_its_output(shell):
    shell.run("import os; scale = 10; x = 'mine'")
    assert shell.run("%%pmap x in [1, 2] --out r\ny = x * scale\ny, os.getpid()").result is None
    check = "[y for y, pid in r if pid != os.getpid()], x, 'y' in globals()"
    assert shell.run(check).result == "([10, 20], 'mine', False)"


def test_each_run_starts_from_the_notebooks_value_of_a_name_it_rebinds(shell):
    shell.run("total = 100; lr = 1; late = 'kept'")
    body = "total += x\nif x: lr = 5\nfor late in []: pass\ntotal, lr, late"
    expected = "[(100, 1, 'kept'), (101, 5, 'kept'), (102, 5, 'kept')]"
    assert shell.run(f"%%pmap x in range(3)\n{body}").result == expected


def test_a_leftover_that_cannot_travel_is_not_sent_if_the_body_binds_it_first(shell):
    shell.run("import threading; f = x = i = e = threading.Lock()")
    body = "with open('/dev/null') as f: f.read()\nfor i in [x]: e = i\ne = [i for i in [x]]\ne"
    assert shell.run(f"%%pmap x in [1]\n{body}").result == "[[1]]"


def test_pmap_in_the_background(shell):
    shell.run("%%pmap x in range(3) --background --out job\n-x")
    assert shell.run("await job").result == "[0, -1, -2]"


def test_a_traceback_shows_the_cells_line_and_the_item(shell):
    cell = shell.run("%%pmap x in [1, 0]\ny = x\n1 / y  # here", check=False)
    assert cell.error == "ZeroDivisionError"
    assert "----> 3 1 / y  # here" in cell.traceback
    assert "item 1" in cell.traceback + cell.stderr  # With IPython 7, notes go to stderr.


def test_what_workers_defines_stays_there(shell):
    shell.run("model = 'of the notebook'")
    body = (
        "import math as m\nmodel: int = mpnb.worker().index\ndef twice(): return 2 * model\nmodel"
    )
    assert shell.run(f"%%workers\n{body}").result == "[0, 1]"
    assert shell.run("%%workers\ntwice(), m.floor(1.5)").result == "[(0, 1), (2, 1)]"
    assert shell.run("set(mpnb.map(lambda _: model, range(9))) <= {0, 1}").result == "True"
    assert shell.run("model, 'twice' in globals()").result == "('of the notebook', False)"


def test_spawn_gives_each_rank_its_own_names(shell):
    shell.run("n = 2; offset = 10")
    cell = shell.run("%%spawn -n {n}\noffset = offset + rank\noffset, world_size")
    assert cell.result == "[(10, 2), (11, 2)]"


def test_spawn_sets_up_a_process_group(shell):
    body = "import torch\nt = torch.tensor(rank + 1)\ntorch.distributed.all_reduce(t)\nint(t)"
    shell.run(f"%%spawn -n 2 --backend gloo --out sums\n{body}")
    assert shell.run("sums").result == "[3, 3]"


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("%mpnb", "COMMAND"),
        ("%mpnb dance", "invalid choice"),
        ("%mpnb pool 0", "at least 1"),
        ("%mpnb status 3", "takes no number"),
        ("%%pmap xs\n1", "Expected `%%pmap x in xs"),
        ("%%pmap x in [1] --out 2x\n1", "not a variable name"),
        ("%%pmap x in [1] --fast\n1", "--fast"),
        ("%%pmap x in [1]\nfrom os import *", "Name what to import"),
        ("%%spawn\n1", "-n"),
        ("%%spawn -n 2 --backend mpi\n1", "invalid choice"),
        ("%%workers 3\n1", "unrecognized"),
    ],
)
def test_bad_arguments_get_a_clear_error(shell, source, complaint):
    cell = shell.run(source, check=False)
    assert cell.stderr.startswith("UsageError")
    assert complaint in cell.stderr


def test_a_body_that_is_no_valid_cell_is_a_syntax_error(shell):
    assert shell.run("%%pmap x in [1]\nyield x", check=False).error == "SyntaxError"


@pytest.mark.parametrize(
    ("magic", "usage"),
    [
        ("%mpnb", "COMMAND [N]"),
        ("%%pmap", "%%pmap TARGET in ITERABLE [--out NAME] [--background]"),
        ("%%spawn", "%%spawn -n N"),
        ("%%ranks", "[RANK ...]"),
        ("%%workers", "%%workers [--out NAME]"),
    ],
)
def test_help(shell, magic, usage):
    inspect = f"get_ipython().object_inspect_text({magic!r})"
    assert usage in without_colours(shell.run(f"print({inspect})").stdout)


def test_status_memory_and_timeline(shell):
    shell.run("import torch; mpnb.map(abs, range(5)); X = torch.zeros(256, 4).share_memory_()")
    (status,) = shell.run("%mpnb status").displays
    assert "abs (map" in status["text/plain"]
    assert "Own memory" in status["text/html"]
    (memory,) = shell.run("%mpnb memory").displays
    assert "X: 4 KiB, (256, 4), float32" in memory["text/plain"]
    assert "256 × 4" in memory["text/html"]
    (figure,) = shell.run("%mpnb timeline").contents("execute_result", "display_data")
    assert "image/png" in figure["data"]


def test_pool_restart_and_stop(shell):
    pids = "%%workers\nimport os\nos.getpid()"
    assert "3 workers" in shell.run("%mpnb pool 3").stdout
    before = eval(shell.run(pids).result)
    shell.run("%mpnb restart")
    after = eval(shell.run(pids).result)
    assert len({*before, *after}) == 6
    shell.run("%mpnb stop")
    assert "not running" in shell.run("%mpnb status").stdout
    assert shell.run("%%pmap x in [1]\nx").result == "[1]"


def test_loading_imports_nothing_slow(fresh_kernel):
    fresh_kernel.run("%load_ext mpnb")
    loaded = fresh_kernel.run("import sys; print(*sys.modules)").stdout.split()
    assert not {"torch", "numpy", "ipywidgets", "matplotlib", "mpnb.pool"} & set(loaded)


def test_unloading_and_reloading_leave_nothing_behind(fresh_kernel):
    run = fresh_kernel.run
    run("import psutil, threading, time; hooks = get_ipython().events.callbacks; was = str(hooks)")
    for _ in range(2):
        run("%reload_ext mpnb")
        assert run("%%pmap x in [1]\nx").result == "[1]"
    run("%unload_ext mpnb")
    assert "not found" in run("%%pmap x in [1]\nx", check=False).stderr
    assert run("str(hooks) == was").result == "True"
    run("while psutil.Process().children(): time.sleep(0.01)")
    run("while 'mpnb-views' in str(threading.enumerate()): time.sleep(0.01)")


def test_the_manuals_examples_run(shell):
    pages = (ROOT / "docs" / name for name in ("dashboard.md", "magics.md"))
    examples = re.findall(r"```python\n(.*?)```", "".join(map(Path.read_text, pages)), re.DOTALL)
    assert [shell.run(example).result for example in examples][-1] == "[9, 16]"
    assert shell.run("results, sums, job.get()[3]").result == "([1025, 82], [3, 3], 3)"


def test_a_name_from_workers_can_be_read_and_then_rebound(shell):
    shell.run("%%workers\nkept = [1]")
    assert shell.run("%%pmap x in [2, 3]\nkept = kept + [x]\nkept").result == "[[1, 2], [1, 3]]"
    assert shell.run("%%pmap x in [[1, 2]]\nmax = max(x)\nmax").result == "[2]"


@pytest.mark.parametrize(
    ("ending", "result"), [("x; # note", None), ("x;\n# note\n", None), ("x  # note;", "[1]")]
)
def test_only_a_semicolon_in_the_code_hides_the_result(shell, ending, result):
    assert shell.run(f"%%pmap x in [1]\n{ending}").result == result


def test_the_options_of_pmap_take_variables(shell):
    shell.run("import random; lucky, target = 7, 'draws'")
    shell.run("%%pmap x in {1, 2} --seed {lucky} --out {target}\nrandom.random()")
    again = shell.run("%%pmap x in {1, 2} --seed 7\nrandom.random()")
    assert again.result == shell.run("draws").result
    assert shell.run("%%pmap x in [1] --checkpoint {unknown}\nx", check=False).error == "NameError"


def test_a_job_is_named_after_its_magic(shell):
    shell.run("%%pmap a, b in [(1, 2)]\na + b")
    name = shell.run("print(mpnb.default_pool().status().jobs[-1].name)").stdout
    assert name == "%%pmap a, b in [(1, 2)]\n"
