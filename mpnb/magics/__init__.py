"""The IPython extension: `%mpnb`, `%%pmap`, `%%spawn`, `%%workers` and `%%everywhere`."""

from IPython.core.interactiveshell import InteractiveShell

from mpnb import server
from mpnb.magics.commands import MpnbMagics

__all__ = ["load", "unload"]


def load(ipython: InteractiveShell) -> None:
    ipython.register_magics(MpnbMagics)
    server.warm_up()


def unload(ipython: InteractiveShell) -> None:
    manager = ipython.magics_manager
    assert manager is not None
    if (ours := manager.registry.pop(MpnbMagics.__name__, None)) is not None:
        for kind, table in ours.magics.items():
            for name, magic in table.items():
                if manager.magics[kind].get(name) == magic:  # Another extension may have taken it.
                    del manager.magics[kind][name]
    from mpnb import default, widgets
    from mpnb._notebook import preloading

    preloading.stop_following()
    default.shut_down()
    widgets.detach()
