"""The IPython extension: `%mpnb` and the cell magics."""

from IPython.core.interactiveshell import InteractiveShell

from mpnb import server
from mpnb.magics.commands import MpnbMagics
from mpnb.magics.ranks import RankMagics, close_default_ranks

__all__ = ["load", "unload"]


def load(ipython: InteractiveShell) -> None:
    ipython.register_magics(MpnbMagics, RankMagics)
    server.warm_up()


def unload(ipython: InteractiveShell) -> None:
    manager = ipython.magics_manager
    assert manager is not None
    registered = (manager.registry.pop(each.__name__, None) for each in (MpnbMagics, RankMagics))
    for ours in filter(None, registered):
        for kind, table in ours.magics.items():
            for name, magic in table.items():
                if manager.magics[kind].get(name) == magic:  # Another extension may have taken it.
                    del manager.magics[kind][name]
    from mpnb import default, widgets
    from mpnb._notebook.surroundings import preloading

    preloading.stop_following()
    close_default_ranks()
    default.shut_down()
    widgets.detach()
