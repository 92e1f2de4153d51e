"""The `lab` fixture: a notebook in a real JupyterLab, in Chromium."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.browser.jupyter_lab import Lab, serve

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


# Not for the whole session: while Playwright is open, this thread has a running event loop.
@pytest.fixture(scope="module")
def chromium(no_leaks):
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        give_up = pytest.fail if os.environ.get("MPNB_REQUIRE_BROWSER") == "1" else pytest.skip
        give_up("Browser tests need `chromium` on PATH (on Debian: apt-get install chromium).")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=QUIET)
        yield browser
        browser.close()


@pytest.fixture(scope="module")
def lab_server(chromium, tmp_path_factory):
    with serve(tmp_path_factory.mktemp("jupyter")) as server:
        yield server


@pytest.fixture
def lab(lab_server, chromium):
    tab = Lab(lab_server, chromium)
    yield tab
    tab.close()
