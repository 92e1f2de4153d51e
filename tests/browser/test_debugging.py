"""The debuggers' prompts, and the line of a slow item, in JupyterLab."""

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.browser

SETUP = """
import time, mpnb

def task(x):
    y = x + 40
    breakpoint()
    raise ValueError("failed")

def nap(seconds):
    time.sleep(seconds)
"""


def type_lines(output, *lines):
    for line in lines:
        # A box that has been answered takes a moment to go.
        box = output.locator(".jp-OutputArea-stdin-item:not(.jp-OutputArea-stdin-hiding) input")
        box.fill(line)
        box.press("Enter")
        expect(output).to_contain_text(line)


def test_debugging(lab):
    lab.open(SETUP, "mpnb.map(task, [0])", "%debug", "mpnb.map(nap, [0, 0, 0, 600])")
    lab.run(0)
    output = lab.run(1, wait=False)
    type_lines(output, "y += 1", "c")
    expect(output).to_contain_text("ValueError: failed")
    output = lab.run(2, wait=False)
    type_lines(output, "p y + 1000", "q")
    expect(output).to_contain_text("1041")

    view = lab.run(3, wait=False)
    expect(view).to_contain_text("is slow, at Cell In[1], line 9, in nap: time.sleep(seconds)")
