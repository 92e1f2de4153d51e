"""The Hogwild panel in JupyterLab: its controls act on the workers."""

import pytest
from playwright.sync_api import expect

pytestmark = [pytest.mark.browser, pytest.mark.timeout(300)]

START = """
import torch, mpnb

x = torch.randn(256, 4)
model = torch.nn.Linear(4, 4)
first_weights = model.weight.detach().clone()
seen = mpnb.share(torch.zeros(8))  # The rate of each worker's latest step.

class Telling(torch.optim.SGD):
    def step(self):
        seen[mpnb.worker().index] = self.param_groups[0]["lr"]
        super().step()

run = mpnb.hogwild(
    model, torch.nn.MSELoss(), (x, x), lambda parameters: Telling(parameters, lr=0.01),
    metric=lambda model: model.weight.trace(), workers=1, epochs=None, start=False,
)
"""


def press(panel, name, state):
    panel.get_by_role("button", name=name).click()
    expect(panel.locator(".mp-badge")).to_contain_text(state)


def test_the_controls_act_on_a_running_run(lab):
    lab.open(
        START,
        'print(f"{seen.count_nonzero()} workers have stepped, at up to {seen.max():.2f}")',
        "print(run.updates, torch.equal(model.weight, first_weights))",
    )
    panel = lab.run(0)
    press(panel, "Start", "running")
    for title in ("Loss by worker", "Held-out metric", "Updates a second", "Staleness"):
        expect(panel.get_by_role("img", name=title)).to_be_visible()

    panel.get_by_role("slider").first.press("ArrowRight")
    expect(panel.get_by_role("img", name="Loss by worker").locator(".mp-line")).to_have_count(2)
    rate = panel.locator(".widget-readout").last
    rate.fill("0.05")
    rate.press("Enter")
    expect(panel).to_contain_text("lr → 0.05")
    expect(panel.locator(".mp-facts")).to_contain_text("2 workers · lr 0.05")
    expect(panel.locator(".mp-mark")).to_have_count(4)

    press(panel, "Pause", "paused")
    expect(lab.run(1)).to_contain_text("2 workers have stepped, at up to 0.05")
    expect(panel.get_by_role("button", name="Start")).to_have_count(0)
    press(panel, "Resume", "running")
    press(panel, "Stop", "stopped")
    press(panel, "Reset", "ready")
    expect(lab.run(2)).to_contain_text("0 True")


def test_too_high_a_rate_says_so_and_a_second_run_of_the_cell_stops_the_first(lab):
    lab.open(START)
    panel = lab.run(0)
    press(panel, "Start", "running")
    rate = panel.locator(".widget-readout").last
    rate.fill("10")
    rate.press("Enter")
    expect(panel.locator(".mp-error")).to_contain_text("diverged")
    rate.fill("0.01")
    rate.press("Enter")
    press(panel, "Reset", "ready")
    press(panel, "Start", "running")

    lab.page.evaluate(  # An edited cell is still the same cell.
        "() => jupyterapp.shell.currentWidget.content.widgets[0].model.sharedModel"
        ".setSource('run.state')"
    )
    expect(lab.run(0)).to_contain_text("'stopped'")


def test_controls_are_off_in_a_blocking_cell_and_a_summary_is_saved(lab):
    lab.open(START, "run.start(); run.wait()", "await run")
    panel = lab.run(0)
    lab.run(1, wait=False)
    expect(panel).to_contain_text("The controls work when no cell is running")
    expect(panel.get_by_role("button", name="Stop")).to_be_disabled()
    lab.command("notebook:interrupt-kernel")
    expect(lab.output(1)).to_contain_text("KeyboardInterrupt")

    lab.run(2, wait=False)
    press(panel, "Stop", "stopped")
    expect(lab.output(2)).to_contain_text("stopped")
    expect(panel.get_by_role("button")).to_have_count(0)
    lab.reopen()
    expect(lab.output(0)).to_contain_text("Loss by worker")
