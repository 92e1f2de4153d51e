"""Runs a script as a user whom the limits bind. They do not bind root."""

import os
import subprocess
import sys
import textwrap

from mpnb._os import system
from tests.support import user_environment

# The one privilege that is kept lets it read a Python that lies in root's home.
AS_NOBODY = [
    "setpriv",
    *("--reuid=65534", "--regid=65534", "--clear-groups"),
    *("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"),
]


def run_unprivileged(source):
    """Returns what it printed."""
    prefix = AS_NOBODY if system.LINUX and os.geteuid() == 0 else []
    done = subprocess.run(
        [*prefix, sys.executable, "-c", textwrap.dedent(source)],
        cwd="/",
        env=user_environment(USER="nobody", LOGNAME="nobody") if prefix else user_environment(),
        capture_output=True,
        text=True,
        timeout=110,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
