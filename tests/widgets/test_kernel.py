"""Views of real pools, as the messages of a real kernel show them."""

import re
from collections import defaultdict
from html import unescape

import nbformat
import pytest
from nbclient import NotebookClient

from mpnb.widgets.live import KEPT_OPEN, WIDGET
from tests.support import Cell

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
    kernel.cells.clear()
    kernel.run(PRELUDE)
    kernel.run("pool = mpnb.Pool(2)")
    yield kernel
    kernel.run("pool.terminate()")


def go(kernel):
    (kernel.folder / "go").touch()


def words(html):
    return unescape(re.sub(r"<style>.*</style>|<[^>]*>", "", html))


def live_html(kernel, cell):
    """All that a cell's widgets have shown. Old kernels send it in the latest request's name."""
    kinds = "comm_open", "comm_msg"
    states = defaultdict(list)
    for content in (content for each in kernel.cells.values() for content in each.contents(*kinds)):
        states[content["comm_id"]].append(content["data"].get("state", {}))
    models = [each[WIDGET]["model_id"] for each in cell.displays if WIDGET in each]
    for model in models:
        children = {child for state in states[model] for child in state.get("children", ())}
        models += (child.removeprefix("IPY_MODEL_") for child in children)
    return [state["value"] for model in models for state in states[model] if "value" in state]


def wait_for_live(kernel, cell, wanted):
    kernel.wait(lambda: any(wanted in words(html) for html in live_html(kernel, cell)))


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


def test_widgets_do_not_pile_up(notebook):
    notebook.run("shown = mpnb.Pool(1, show=True)")
    counts = []
    for _ in range(2):
        for _ in range(KEPT_OPEN):
            notebook.run("shown.map(abs, [1])")
        cells = notebook.cells.values()
        opened, closed = (
            sum(len(c.contents(k)) for c in cells) for k in ("comm_open", "comm_close")
        )
        counts.append(opened - closed)
    assert counts[1] <= counts[0]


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
    wait_for_live(notebook, cell, "1 failed")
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


def test_bars_of_every_kind_are_live_and_print_nothing(notebook):
    cell = notebook.start("""
        import tqdm, tqdm.notebook
        def train(use_tqdm):
            mpnb.report(loss=0.125)
            if not use_tqdm:
                return [gated(None) for _ in mpnb.track(range(9), "epoch")]
            for _ in tqdm.notebook.trange(2, desc="outer"):
                with tqdm.tqdm(total=7, desc="inner", mininterval=0) as bar:
                    bar.update(3)
                    bar.set_postfix(lr=0.5)
                    gated(None)
        pool.map(train, [False, True], chunksize=1)
    """)
    for wanted in ("epoch 0/9", "outer 0/2", "inner 3/7 lr=0.5", "0.125"):
        wait_for_live(notebook, cell, wanted)
    go(notebook)
    assert "0.125" in summary(notebook.finish(cell))
    assert not cell.stderr and not cell.stdout
    assert len(cell.contents("display_data")) == 1


def test_a_background_job_that_fails_at_once_gets_a_card(notebook):
    cell = notebook.run("result = pool.map_async(lambda x: 1 / x, [0])")
    notebook.wait(lambda: "✕ failed" in summary(cell))
    assert "#0 x=0 ZeroDivisionError: division by zero" in summary(cell)


def test_a_cancelled_job_shows_no_earlier_cells_error(notebook):
    notebook.run("pool.map(lambda x: 1 / x, [0, 0])", check=False)
    cell = notebook.run("result = pool.map_async(gated, range(4))")
    wait_for_live(notebook, cell, "2 running")
    notebook.run("result.cancel()")
    notebook.wait(lambda: "⊘ cancelled" in summary(cell))
    assert "ZeroDivisionError" not in summary(cell) + "".join(live_html(notebook, cell))


def test_the_summary_of_a_failed_background_map_agrees_with_partial(notebook):
    cell = notebook.run("""
        def task(x):
            if x == 0:
                open("began", "w").close()
                return gated(x)
            while not os.path.exists("began"):
                time.sleep(0.01)
            raise ValueError("no")
        result = pool.map_async(task, range(2), chunksize=1)
    """)
    wait_for_live(notebook, cell, "1 failed")
    go(notebook)
    notebook.wait(lambda: "✕ failed" in summary(cell))
    done = notebook.run("len(result.partial())").result
    assert f"{done} / 2" in summary(cell)
    assert "running" not in summary(cell).partition("Timeline")[0]


def test_the_first_call_in_a_kernel_says_that_workers_are_starting(fresh_kernel):
    cell = fresh_kernel.run("import mpnb; mpnb.map(abs, [1])")
    assert "Starting workers" in "".join(live_html(fresh_kernel, cell))


def test_the_rank_that_failed_is_named_and_its_peers_are_not_blamed(notebook):
    source = """
        def train(rank):
            import torch
            torch.distributed.barrier()
            if rank == 1:
                os.kill(os.getpid(), 9)
            torch.distributed.barrier()
        process = mpnb.Process(target=abs, args=(1,))
        process.start(); process.join()
        mpnb.spawn(train, nprocs=2, backend="gloo", show=True)
    """
    cell = notebook.run(source, check=False)
    notebook.wait(lambda: "✕ failed" in summary(cell))
    assert "1 failed" in summary(cell)
    assert "✕ Rank 1 was killed by SIGKILL" in summary(cell)
    assert "Connection" not in summary(cell)


def test_one_click_resizes_one_pool(notebook):
    cell = notebook.run("""
        other = mpnb.Pool(1)
        results = [each.apply_async(gated, (1,)) for each in (pool, other)]
    """)
    wait_for_live(notebook, cell, "act on the last pool")
    opened = cell.contents("comm_open")
    (button,) = (each for each in opened if each["data"]["state"].get("description") == "+ Worker")
    click = {
        "comm_id": button["comm_id"],
        "data": {"method": "custom", "content": {"event": "click"}},
    }
    message = notebook.client.session.msg("comm_msg", click)
    notebook.cells[message["msg_id"]] = Cell(message["msg_id"])
    notebook.client.shell_channel.send(message)
    wait_for_live(notebook, cell, "4 workers")
    assert notebook.run("[len(p.status().workers) for p in (pool, other)]").result == "[2, 2]"
    notebook.run("other.terminate()")


def test_the_view_of_a_large_sweep_costs_little(notebook):
    cell = notebook.run("""
        def fit(lr):
            for step in range(100):
                mpnb.report(loss=lr / (step + 1))
            return lr < 999 or gated(lr)
        def spent():
            (views,) = (each for each in threading.enumerate() if each.name == "mpnb-views")
            return time.clock_gettime(time.pthread_getcpuclockid(views.ident))
        result = pool.map_async(fit, range(1000))
    """)
    wait_for_live(notebook, cell, "999 / 1,000")
    share = notebook.run("before = spent(); time.sleep(12); (spent() - before) / 12").result
    assert float(share) < 0.02


def test_cpu_and_own_memory_are_measured(notebook):
    cell = notebook.start("""
        def hoard(_):
            kept = b"x" * (300 << 20)
            gated(kept)
        pool.map(hoard, [0])
    """)
    notebook.wait(
        lambda: re.search(r"\d%</td><td[^>]*>3\d\d MiB", "".join(live_html(notebook, cell)))
    )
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


def test_status_and_stop_cover_every_child(notebook):
    notebook.run("%load_ext mpnb\n%mpnb stop")
    source = "process = mpnb.Process(target=gated, args=(1,)); process.start()"
    for _ in range(2):
        cell = notebook.run(source)
        wait_for_live(notebook, cell, "running")
    wait_for_live(notebook, cell, "from an earlier run")
    notebook.run("pool = mpnb.Pool(1); ranks = mpnb.spawn(gated, nprocs=2, join=False)")
    shown = [each["text/plain"] for each in notebook.run("%mpnb status").displays]
    assert sorted(text.count("(pid ") for text in shown) == [1, 1, 1, 2]
    assert notebook.run("%mpnb stop").stdout == "Stopped 5 processes.\n"
    assert notebook.run("mpnb.active_children()").result == "[]"


@pytest.mark.parametrize(
    "start",
    [
        "child = mpnb.Process(target=gated, args=(1,)); child.start()",
        "child = mpnb.spawn(gated, join=False)",
    ],
)
def test_the_hint_to_interrupt_is_true_in_a_later_cell(notebook, start):
    cell = notebook.run(start)
    wait_for_live(notebook, cell, "running")
    assert "use the interrupt button" not in "".join(live_html(notebook, cell))
    joining = notebook.start("child.join()")
    wait_for_live(notebook, cell, "use the interrupt button")
    notebook.interrupt()
    notebook.finish(joining)
    notebook.wait(lambda: "⊘ cancelled" in summary(cell))
