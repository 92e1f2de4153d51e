"""A short run of `differential`; `make soak` makes a long one."""

import subprocess
import sys
from pathlib import Path

from tests.support import user_environment


def test_calls_on_a_warm_pool_agree_with_a_fresh_fork():
    command = [sys.executable, "-m", "tests.notebook.differential", "0", "3", "60"]
    root = Path(__file__).parents[2]
    run = subprocess.run(
        command, cwd=root, env=user_environment(), capture_output=True, text=True, timeout=300
    )
    assert run.returncode == 0, run.stderr
    assert int(run.stdout.split()[-6]) > 50
