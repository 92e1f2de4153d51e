"""The live view as a user sees it, in JupyterLab."""

import os
import re
import signal

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.browser

# Item n waits until the test makes the file `go-n`.
SETUP = """
import os, time, mpnb

def gate(name):
    while not os.path.exists(f"go-{name}"):
        time.sleep(0.01)
    return name

pool = mpnb.Pool(2)
"""


def start(lab, *cells):
    lab.open(SETUP, *cells)
    lab.run(0)
    return lab.run(1, wait=False)


def release(lab, *names):
    for name in names:
        (lab.folder / f"go-{name}").touch()


def test_progress_moves_while_a_cell_blocks_and_a_reopened_notebook_has_the_summary(lab):
    view = start(lab, "pool.map(gate, range(4), chunksize=1)")
    count = view.locator(".mp-count")
    expect(count).to_have_text("0 / 4")
    release(lab, 0, 1)
    expect(count).to_have_text("2 / 4")
    expect(view).to_contain_text("use the interrupt button")
    expect(view.get_by_role("button", name="Cancel", exact=True)).to_be_hidden()

    # The details open without the kernel, and stay open through redraws.
    expect(view.get_by_text("Own memory")).to_be_hidden()
    view.get_by_text("Details").click()
    release(lab, 2)
    expect(count).to_have_text("3 / 4")
    expect(view.get_by_text("Own memory")).to_be_visible()

    release(lab, 3)
    expect(view).to_contain_text("[0, 1, 2, 3]")
    expect(view.locator(".mp-badge")).to_have_text("✓ done")
    expect(view.locator(".jupyter-widgets")).to_have_count(0)

    lab.reopen()
    expect(count).to_have_text("4 / 4")
    expect(view.locator(".mp-card")).to_have_css("border-top-left-radius", "10px")
    view.get_by_text("Details").click()
    expect(view.get_by_role("img", name="Timeline")).to_be_visible()


def test_a_killed_worker_shows(lab):
    view = start(lab, "pool.map(gate, range(4), chunksize=1, return_exceptions=True)")
    view.get_by_text("Details").click()
    row = view.locator(".mp-section tbody tr").first
    expect(row).to_contain_text("running")
    os.kill(int(row.locator("td").nth(1).inner_text()), signal.SIGKILL)

    expect(view.locator(".mp-error")).to_contain_text(re.compile(r"#\d name=\d.*SIGKILL"))
    expect(view.locator(".mp-numbers")).to_contain_text("1 failed")
    expect(view.locator(".mp-tile").first).to_contain_text("↻1")
    expect(view.locator("path.mp-span-failed")).to_be_visible()


def test_the_memory_figure_follows_a_shared_tensor(lab):
    cell = """
import torch
job = pool.apply_async(gate, ("never",))
weights = mpnb.share(torch.zeros(1024, 1024))
half = weights[:512]
gate("more")
stock = torch.zeros(2048, 1024).share_memory_()
gate("less")
del weights, half
"""
    view = start(lab, cell)
    figure = view.locator(".mp-shared")
    expect(figure).to_have_text("4 MiB shared")
    view.get_by_text("Details").click()
    expect(view.locator(".mp-blocks tbody tr")).to_contain_text(["weights1024 × 1024float324 MiB"])
    release(lab, "more")
    expect(figure).to_have_text("12 MiB shared")
    release(lab, "less")
    expect(figure).to_have_text("8 MiB shared")


def test_resize_and_cancel_act_on_background_work(lab):
    view = start(lab, "job = pool.map_async(gate, range(9), chunksize=1)", "job.get()")
    view.get_by_role("button", name="+ Worker").click()
    expect(view.locator(".mp-numbers")).to_contain_text("3 running")
    for _ in range(2):
        view.get_by_role("button", name="− Worker").click()
    expect(view.locator(".mp-tile.mp-is-leaving")).to_have_count(2)
    release(lab, 0, 1, 2)
    expect(view.locator(".mp-tile")).to_have_count(1)

    view.get_by_role("button", name="Cancel", exact=True).click()
    expect(view.locator(".mp-badge")).to_have_text("⊘ cancelled")
    expect(lab.run(2)).to_contain_text("CancelledError")


def test_buttons_work_during_await(lab):
    view = start(lab, "await pool.map_async(gate, range(4))")
    view.get_by_role("button", name="Restart").click()
    expect(view).to_contain_text("CancelledError")
    expect(view.locator(".mp-badge")).to_have_text("⊘ cancelled")


def test_a_page_reloaded_during_background_work_gets_the_summary(lab):
    view = start(lab, "job = pool.map_async(gate, range(2))")
    expect(view.locator(".mp-badge")).to_have_text("● running")
    lab.reload()
    expect(view.locator(".mp-badge")).to_have_text("● running")
    release(lab, 0, 1)
    expect(view.locator(".mp-badge")).to_have_text("✓ done")
    lab.reload()
    expect(view.locator(".mp-count")).to_have_text("2 / 2")


def test_after_a_restart_of_the_kernel_no_card_claims_to_be_running(lab):
    view = start(lab, "job = pool.map_async(gate, range(2))")
    expect(view.get_by_role("button", name="Cancel", exact=True)).to_be_visible()
    lab.restart_kernel()
    expect(view.locator(".mp-badge > span")).to_be_hidden()
    assert "running" not in view.inner_text()
    before_and_after = """root => [...root.querySelectorAll("*")].flatMap(each =>
        ["::before", "::after"].map(part => getComputedStyle(each, part))
        .filter(style => each.offsetParent && style.content != "none" && style.display != "none")
        .map(style => style.content))"""
    assert view.evaluate(before_and_after) == ['"⊘ kernel stopped"']


def test_a_process_from_a_cells_earlier_run_stays_in_sight(lab):
    view = start(lab, "mpnb.Process(target=gate, args=('never',)).start()")
    expect(view.locator(".mp-tile")).to_have_count(1)
    lab.run(1)
    expect(view.locator(".mp-tile")).to_have_count(2)
    expect(view).to_contain_text("from an earlier run")
    view.get_by_role("button", name="Cancel", exact=True).click()
    expect(view.locator(".mp-badge")).to_have_text("⊘ cancelled")


def test_a_curve_under_the_pointer_is_named_and_lights_its_row(lab):
    cell = """
def fit(level):
    for _ in range(3):
        mpnb.report(loss=level)

mpnb.Pool(1, show=True).map(fit, [1, 2, 3]);
"""
    view = start(lab, cell)
    expect(view.locator(".mp-badge")).to_have_text("✓ done")
    view.get_by_role("img", name="loss").hover()  # Its middle.
    expect(view.locator(".mp-tip:visible")).to_have_text("#1 level=2 · 2")
    expect(view.locator(".mp-items tbody tr").nth(1)).to_have_css("--lit", "1")
    expect(view.locator(".mp-items tbody tr").nth(0)).not_to_have_css("--lit", "1")


def test_an_item_whose_repr_is_html_stays_text(lab):
    markup = "<img src=x onerror=hacked=1> $a$"
    cell = f"""
class Item:
    def __repr__(self):
        return {markup!r}

def fail(item):
    gate("fail")
    raise ValueError(repr(item))

pool.map(fail, [Item()], return_exceptions=True);
"""
    view = start(lab, cell)
    expect(view.locator(".mp-tile code")).to_have_text(f"item={markup}")
    release(lab, "fail")
    expect(view.locator(".mp-badge")).to_have_text("✕ failed")
    expect(view.locator(".mp-error")).to_contain_text(markup)
    expect(view.locator("img, mjx-container")).to_have_count(0)
    assert lab.page.evaluate("window.hacked") is None
