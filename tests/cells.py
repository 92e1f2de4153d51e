"""A fixture for tests that are written as notebook cells."""

import pytest


@pytest.fixture
def cell(kernel):
    """Runs a cell in a real kernel, in which `pool` is already warm. An error fails the test."""
    kernel.run("import numpy as np, torch\nfrom torch import nn\npool = mpnb.Pool(2, show=False)")
    yield kernel.run
    kernel.run("pool.terminate()")
