"""Scripts: a progress line on a terminal, and nothing when piped."""

import contextlib
import os
import pty
import subprocess
import sys

import pytest

from tests.support import run_script, user_environment

SCRIPT = """
import os, sys, time, mpnb

def gated(item):
    while not os.path.exists("go"):
        time.sleep(0.01)
    print("item", item)

mpnb.Pool(1, show=SHOW).map(gated, range(2))
print("imported:", list({"IPython", "ipywidgets", "matplotlib"} & sys.modules.keys()))
"""


def on_a_terminal(folder, *command):
    """The lines that stay on the screen. The work is let go once its line has been drawn."""
    ours, theirs = pty.openpty()
    environment = user_environment(IPYTHONDIR=str(folder))
    output = b""
    with (
        open(ours, "rb", buffering=0) as terminal,
        subprocess.Popen(
            [sys.executable, *command], cwd=folder, env=environment, stdout=theirs, stderr=theirs
        ),
        contextlib.suppress(OSError),  # On Linux, the end of a terminal is an error.
    ):
        os.close(theirs)
        while chunk := terminal.read(4096):
            output += chunk
            if b"gated (map) [--------------------] 0 / 2" in output:
                (folder / "go").touch()
    return [line.rpartition("\r\x1b[K")[2] for line in output.decode().split("\r\n")]


@pytest.mark.parametrize(
    ("shell", "imported"), [([], []), (["-m", "IPython", "--no-term-title"], ["IPython"])]
)
def test_a_terminal_gets_one_line_that_makes_way_for_output(tmp_path, shell, imported):
    on_screen = on_a_terminal(tmp_path, *shell, "-c", SCRIPT.replace("SHOW", "None"))
    (final,) = (line for line in on_screen if line.startswith("gated"))
    assert final.startswith("gated (map) 2 / 2, ")
    on_screen.remove(final)
    assert on_screen == ["item 0", "item 1", f"imported: {imported}", ""]


def test_a_pipe_gets_nothing(tmp_path):
    (tmp_path / "go").touch()
    done = run_script(tmp_path, SCRIPT.replace("SHOW", "True"))
    assert (done.stdout, done.stderr) == ("item 0\nitem 1\nimported: []\n", "")


def test_importing_the_views_imports_nothing_heavy(tmp_path):
    heavy = {"IPython", "ipywidgets", "matplotlib", "psutil", "numpy", "torch", "mpnb.pool"}
    done = run_script(tmp_path, "import sys, mpnb.widgets; print(*sys.modules)")
    assert not heavy & set(done.stdout.split())
