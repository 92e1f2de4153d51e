"""Workers' output and tracebacks appear under the cell that made the call."""

import logging
import os
import re
import sys

import ipykernel
import pytest

import mpnb
from tests.support import Flag, run_script


@pytest.fixture
def kernel(kernel):
    kernel.run("import sys, os, time; pool = mpnb.Pool(2, show=False)")
    yield kernel
    kernel.run("pool.terminate()")


def test_every_kind_of_output_arrives_before_the_call_returns(kernel):
    cell = kernel.run("""
        import ctypes, logging, subprocess, warnings
        def task(_):
            print("printed é")
            print("to stderr", file=sys.stderr)
            ctypes.CDLL(None).printf(b"from C, with no newline")
            os.write(2, b"raw \\xff\\n")
            logging.getLogger("mine").warning("logged %s", 1)
            logging.getLogger("mine").info("below the level")
            warnings.warn("warned")
            subprocess.run("echo from a child >&2", shell=True)
            display({"text/html": "<b>shown</b>"}, raw=True)
        pool.map(task, [0])
        print("after")
    """)
    assert cell.stdout.splitlines() == ["printed é", "from C, with no newline", "after"]
    for text in ("to stderr", "raw \ufffd", "logged 1", "UserWarning: warned", "from a child"):
        assert text in cell.stderr
    assert "below the level" not in cell.stderr
    assert cell.displays == [{"text/html": "<b>shown</b>"}]


def test_output_is_live(kernel, tmp_path):
    gate = Flag(tmp_path / "gate")
    cell = kernel.start(f"""
        def task():
            print("so far")
            while not os.path.exists({str(gate.path)!r}):
                time.sleep(0.01)
        pool.apply(task)
    """)
    kernel.wait(lambda: cell.stdout == "so far\n")
    assert not cell.idle
    gate.set()
    assert not kernel.finish(cell).error


def test_background_output_stays_under_its_own_cell(kernel, tmp_path):
    gate = Flag(tmp_path / "gate")
    kernel.run(f"""
        from IPython.display import display
        def task(name):
            while not os.path.exists({str(gate.path)!r}):
                time.sleep(0.01)
            print(name)
            os.write(2, name.encode() + os.linesep.encode())
            display(name)
    """)
    # What the notebook's own threads print is for ipykernel to place, which it does from 6.29.
    callback, called = ("print", "None\n") if ipykernel.version_info >= (6, 29) else (None, "")
    cells = [
        kernel.run(f"{name} = pool.apply_async(task, ('{name}',), callback={callback})")
        for name in ("a", "b", "c")
    ]
    last = kernel.start("[each.get() for each in (a, b, c)]; print('end')")
    gate.set()
    kernel.finish(last)
    assert (last.stdout, last.stderr, last.displays) == ("end\n", "", [])
    for name, cell in zip("abc", cells, strict=True):
        assert (cell.stdout, cell.stderr) == (f"{name}\n{called}", f"{name}\n")
        assert cell.displays == [{"text/plain": repr(name)}]


def test_lines_from_two_workers_stay_whole(kernel):
    cell = kernel.run("""
        def task(letter):
            for _ in range(100):
                for _ in range(5):
                    print(letter, end="", flush=True)
                print()
        pool.map(task, "ab")
    """)
    assert sorted(cell.stdout.split()) == ["aaaaa"] * 100 + ["bbbbb"] * 100


def test_rich_objects_and_figures(kernel):
    cell = kernel.run("""
        import matplotlib.pyplot as plt
        from IPython.display import HTML, display
        def task():
            print("before")
            display(HTML("<i>rich</i>"))
            plt.plot([1, 2])
            plt.show()
            print("between")
            plt.plot([2, 1])
        pool.apply(task)
    """)
    assert cell.displays[0]["text/html"] == "<i>rich</i>"
    assert [each["image/png"][:6] for each in cell.displays[1:]] == ["iVBORw"] * 2
    kinds = [each["msg_type"][0] for each in cell.messages if each["msg_type"][:3] in "str dis"]
    assert "".join(kinds) == "sddsd"


def test_a_flood_is_cut_and_counted(kernel):
    cell = kernel.run("""
        def task():
            for line in range(100_000):
                print(line)
        pool.apply(task)
    """)
    left_out = re.findall(r"left out ([\d,]+) lines", cell.stderr)
    shown = len(cell.stdout.splitlines())
    assert shown < 10_000
    assert cell.stdout.endswith("99998\n99999\n")
    assert shown + sum(int(count.replace(",", "")) for count in left_out) == 100_000


def test_a_flood_keeps_its_tracebacks_and_its_last_display(kernel):
    cell = kernel.run(r"""
        import traceback
        def task():
            print(*range(6000), sep="\n")
            try:
                1 / 0
            except ZeroDivisionError:
                traceback.print_exc()
            print(*range(6000), sep="\n")
            display("result")
        pool.apply(task)
    """)
    assert re.search(r"Traceback.*in task.*ZeroDivisionError", cell.stderr, re.DOTALL)
    assert cell.displays == [{"text/plain": "'result'"}]


def test_the_end_of_a_flood_shows_while_the_task_goes_on(kernel):
    cell = kernel.run(r"pool.apply_async(lambda: print('x\n' * 6000 + 'end') or time.sleep(99));")
    kernel.wait(lambda: cell.stdout.endswith("end\n"))


def test_redrawn_lines_are_live_and_end_as_their_last_state(kernel, tmp_path):
    gate = Flag(tmp_path / "gate")
    cell = kernel.start(rf"""
        def task(name):
            for step in range(1000):
                print(f"\r{{name}} {{step}}", end="")
            while not os.path.exists({str(gate.path)!r}):
                time.sleep(0.01)
        pool.map(task, "ab", chunksize=1)
    """)

    def drawn():
        return sorted(cell.displays[-1]["text/plain"].splitlines()) if cell.displays else None

    kernel.wait(lambda: drawn() == ["a 999", "b 999"])
    gate.set()
    assert sorted(kernel.finish(cell).stdout.splitlines()) == ["a 999", "b 999"]
    assert drawn() == []


def test_tqdm_does_not_flood(kernel):
    cell = kernel.run("""
        from tqdm import tqdm
        def task(x):
            for _ in tqdm(range(50), mininterval=0):
                for _ in tqdm(iter(range(3)), desc="inner", leave=False, mininterval=0):
                    pass
            print("done", file=sys.stderr)
        pool.map(task, range(4))
    """)
    assert cell.stderr == "done\n" * 4


def test_last_words_survive_a_crash(kernel):
    cell = kernel.run(
        """
        import ctypes
        def task():
            print("python's last words")
            os.write(1, b"C's last words")
            ctypes.string_at(0)
        pool.apply(task)
        """,
        check=False,
    )
    assert cell.error == "WorkerDied" and "Segmentation fault" in cell.stderr
    assert sorted(cell.stdout.splitlines()) == ["C's last words", "python's last words"]


def test_a_traceback_shows_the_cells_source_the_worker_and_the_item(kernel):
    kernel.run("""
        class Diverged(Exception):
            pass
        def helper(x):
            return 1 / (x["lr"] - 2)
        def train(x):
            try:
                return helper(x)
            except ZeroDivisionError as error:
                raise Diverged("oh no") from error
    """)
    cell = kernel.run("pool.map(train, [{'lr': 1}, {'lr': 2}])", check=False)
    assert cell.error == "Diverged"
    for text in ('1 / (x["lr"] - 2)', 'raise Diverged("oh no")', "item 1 ({'lr': 2})", "worker"):
        assert text in cell.traceback + cell.stderr  # With IPython 7, notes go to stderr.
    assert "mpnb/" not in cell.traceback


def test_a_script_loses_no_output(tmp_path):
    done = run_script(
        tmp_path,
        """
        import mpnb
        def task(n):
            for line in range(n):
                print(line)
        print("first")
        mpnb.map(task, [20_000])
        print("last")
        """,
    )
    assert done.stdout.split() == ["first", *map(str, range(20_000)), "last"]
    assert done.stderr == ""


def test_output_on_both_transports(make_pool, capsys):
    make_pool().map(lambda x: print(x) or os.write(2, b"raw\n"), ["printed"])
    assert capsys.readouterr() == ("printed\n", "raw\n")


def test_log_records_reach_the_callers_handlers(make_pool, caplog):
    def task():
        logging.info("at the root")
        try:
            sys.exit(1)
        except SystemExit:
            logging.getLogger("a.b").exception("with %s", "a traceback")

    with caplog.at_level(logging.INFO):
        make_pool().apply(task)
    first, second = [each for each in caplog.records if each.process != os.getpid()]
    assert (first.message, second.name, second.message) == (
        "at the root",
        "a.b",
        "with a traceback",
    )
    assert "SystemExit: 1" in caplog.text


def test_track_and_report_do_nothing_outside_a_task():
    assert list(mpnb.track("ab")) == ["a", "b"]
    assert mpnb.report(loss=1.0) is None
    with pytest.raises(TypeError, match="loss"):
        mpnb.report(loss=[1, 2])


def test_outside_a_kernel_tqdm_draws_itself(pool, capsys):
    def task():
        from tqdm.notebook import trange

        return sum(trange(3, desc="mine"))

    assert pool.apply(task) == 3
    assert re.search(r"\rmine: 100%.* 3/3 .*\n$", capsys.readouterr().err)


def test_a_flood_from_lasting_ranks_keeps_its_traceback_and_its_end(kernel):
    cell = kernel.run(r"""
        import traceback
        def task(rank):
            print(*range(6000), sep="\n")
            try:
                1 / 0
            except ZeroDivisionError:
                traceback.print_exc()
            print(*range(500), "end", sep="\n")
        with mpnb.Ranks(1, show=False) as ranks:
            ranks.run(task)
    """)
    assert re.search(r"left out.*Traceback.*in task.*ZeroDivisionError", cell.stderr, re.DOTALL)
    assert cell.stdout.endswith("[rank 0] end\n")
