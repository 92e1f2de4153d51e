"""Views of real pools, as the messages of a real kernel show them."""

import re
from html import unescape

import nbformat
import pytest
from nbclient import NotebookClient

WIDGET = "application/vnd.jupyter.widget-view+json"

PRELUDE = """
import gc, os, threading, time, weakref

def gated(item):
    while not os.path.exists("go"):
        time.sleep(0.01)
    return item
"""


@pytest.fixture
def notebook(kernel):
    (kernel.folder / "go").unlink(missing_ok=True)
    kernel.run(PRELUDE)
    kernel.run("pool = mpnb.Pool(2)")
    yield kernel
    kernel.run("pool.terminate()")


def go(kernel):
    (kernel.folder / "go").touch()


def words(html):
    return unescape(re.sub(r"<style>.*</style>|<[^>]*>", "", html))


def live_html(cell):
    states = [each["data"].get("state", {}) for each in cell.contents("comm_open", "comm_msg")]
    return [state["value"] for state in states if "value" in state]


def wait_for_live(kernel, cell, wanted):
    kernel.wait(lambda: any(wanted in words(html) for html in live_html(cell)))


def summary(cell):
    return words(cell.displays[-1].get("text/html", "")) if cell.displays else ""


def test_a_blocking_call_gets_a_live_view_and_then_a_summary_in_its_place(notebook):
    cell = notebook.start("pool.map(gated, range(6))")
    wait_for_live(notebook, cell, "0 / 6 · 2 running")
    wait_for_live(notebook, cell, "use the interrupt button")
    go(notebook)
    notebook.finish(cell)

    (live,), (static,) = cell.contents("display_data"), cell.contents("update_display_data")
    assert WIDGET in live["data"]
    assert WIDGET not in static["data"]
    assert live["transient"] == static["transient"]
    assert "gated (map) 6 / 6" in static["data"]["text/plain"]
    assert len(cell.contents("comm_close")) == len(cell.contents("comm_open"))


def test_show_turns_the_view_on_and_off(notebook):
    assert "3 / 3" in summary(notebook.run("mpnb.Pool(1, show=True).map(abs, range(3))"))
    assert not notebook.run("mpnb.Pool(1, show=False).map(time.sleep, [0.9])").displays


def test_a_thousand_calls_make_one_view_that_counts_them_all(notebook):
    cell = notebook.run("""
        with mpnb.Pool(2, show=True) as shown:
            for _ in range(1000):
                shown.map(abs, range(10))
    """)
    assert len(cell.contents("display_data")) == 1
    assert "map × 1,000 10,000 / 10,000" in summary(cell)
    assert "lower bounds" not in summary(cell)


def test_two_cells_loops_are_counted_apart(notebook):
    notebook.run("pool = mpnb.Pool(1, show=True)")
    cells = [notebook.start("for _ in range(200): pool.map(abs, [1])") for _ in range(2)]
    assert all("200 / 200" in summary(notebook.finish(cell)) for cell in cells)


def test_a_loop_of_pools_makes_one_view_and_keeps_no_pool(notebook):
    cell = notebook.run("""
        references = []
        for _ in range(10):
            each = mpnb.Pool(2, show=True)
            each.map(abs, range(5))
            references.append(weakref.ref(each))
        del each
    """)
    assert len(cell.contents("display_data")) == 1
    assert "map × 10 50 / 50" in summary(cell)
    notebook.run("while any(reference() for reference in references): gc.collect()")


def test_background_work_stays_under_its_own_cell(notebook):
    first = notebook.run("result = pool.apply_async(gated, (1,))")
    second = notebook.run("pool.map(time.sleep, [0.9])")
    assert "sleep map" in summary(second)
    assert "gated apply_async" not in summary(second)
    wait_for_live(notebook, first, "gated apply_async")
    go(notebook)
    notebook.wait(lambda: "✓ done" in summary(first))
    assert "sleep map" not in summary(first)


def test_ranks_and_processes_get_the_same_view(notebook):
    ranks = notebook.start("mpnb.spawn(gated, nprocs=2)")
    wait_for_live(notebook, ranks, "2 ranks")
    wait_for_live(notebook, ranks, "use the interrupt button")
    go(notebook)
    assert "gated spawn 2 / 2" in summary(notebook.finish(ranks))

    cell = notebook.run("""
        crew = [mpnb.Process(target=time.sleep, args=(99,)) for _ in range(3)]
        for process in crew:
            process.start()
    """)
    wait_for_live(notebook, cell, "3 processes")
    notebook.run("os.kill(crew[1].pid, 9)")
    wait_for_live(notebook, cell, "✕ Process 1")
    notebook.run("for process in crew: process.terminate()")
    notebook.wait(lambda: "SIGKILL" in summary(cell))
    assert len(cell.contents("display_data")) == 1


def test_an_interrupt_and_an_error_show_in_the_summary(notebook):
    cell = notebook.start("pool.map(gated, range(6))")
    wait_for_live(notebook, cell, "2 running")
    notebook.interrupt()
    notebook.wait(lambda: "⊘ cancelled" in summary(cell))

    cell = notebook.run("mpnb.Pool(1, show=True).map(lambda x: 1 / x, [0])", check=False)
    notebook.wait(lambda: "1 failed" in summary(cell))
    assert "ZeroDivisionError" in summary(cell)


def test_bars_and_curves_from_tasks_show_and_tqdm_prints_nothing(notebook):
    cell = notebook.start("""
        def train(use_tqdm):
            from tqdm import tqdm
            mpnb.report(loss=0.125)
            for _ in tqdm(range(7), "tq") if use_tqdm else mpnb.track(range(9), "epoch"):
                gated(None)
        pool.map(train, [False, True], chunksize=1)
    """)
    for wanted in ("epoch 0/9", "tq 0/7", "loss latest 0.125"):
        wait_for_live(notebook, cell, wanted)
    go(notebook)
    assert "loss latest 0.125" in summary(notebook.finish(cell))
    assert not cell.stderr


def test_cpu_and_own_memory_are_measured(notebook):
    cell = notebook.start("""
        def hoard(_):
            kept = b"x" * (300 << 20)
            gated(kept)
        pool.map(hoard, [0])
    """)
    notebook.wait(lambda: re.search(r"\d%</td><td[^>]*>3\d\d MiB", "".join(live_html(cell))))
    go(notebook)
    notebook.finish(cell)


def test_messages_are_bounded_by_time_and_not_by_work(notebook):
    cell = notebook.run("""
        began = time.monotonic()
        while time.monotonic() - began < 2:
            pool.map(abs, range(100))
        print(time.monotonic() - began)
    """)
    assert 0 < len(cell.contents("comm_msg")) <= 15 * float(cell.stdout)


def test_the_thread_ends_when_nothing_is_watched(notebook):
    notebook.run("mpnb.Pool(1, show=True).map(abs, [1])")
    notebook.run("[each.join() for each in threading.enumerate() if each.name == 'mpnb-views']")
    assert "mpnb-views" not in notebook.run("print(threading.enumerate())").stdout


def test_the_dashboard_follows_later_cells_and_ends_as_a_summary(notebook):
    cell = notebook.run("pool.dashboard()")
    assert WIDGET in cell.displays[0]
    assert notebook.run("pool.dashboard() is pool.dashboard()").result == "True"
    notebook.run("pool.map(abs, range(7)); pool.close(); pool.join()")
    notebook.wait(lambda: any("7 / 7" in summary(each) for each in notebook.cells.values()))


@pytest.mark.parametrize("before", ["", "import matplotlib.pyplot as plt; plt.close(plt.figure())"])
def test_the_timeline_figure_shows_once(notebook, before):
    notebook.run(f"pool.map(abs, range(4))\n{before}")
    cell = notebook.run("pool.timeline()")
    (shown,) = cell.contents("display_data", "execute_result")
    assert "image/png" in shown["data"]


def test_an_executed_notebook_holds_the_summary_of_its_last_cell(tmp_path):
    source = "import mpnb, time\nmpnb.map(time.sleep, [1.0]);"
    document = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)])
    NotebookClient(document, resources={"metadata": {"path": tmp_path}}).execute()
    (output,) = document.cells[0].outputs
    assert sorted(output.data) == ["text/html", "text/plain"]
    assert "1 / 1" in output.data["text/plain"]
