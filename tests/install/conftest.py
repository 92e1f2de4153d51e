import pytest

import mpnb


@pytest.fixture
def installed():
    mpnb.install()
    yield
    mpnb.uninstall()


@pytest.fixture
def notebook(kernel):
    """A kernel with mpnb installed, where `on_mpnb()` tells a child of mpnb from any other."""
    kernel.run(
        """
        import os, psutil

        def on_mpnb(*_):
            return "mpnb._os.server" in " ".join(psutil.Process(os.getppid()).cmdline())

        mpnb.install()
        """
    )
    return kernel
