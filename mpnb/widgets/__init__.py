"""Live views of pools, launches and processes.

Views only read snapshots, so a broken view cannot stop work. Everything that draws is imported
when it is first needed.
"""

from typing import TYPE_CHECKING

from mpnb.status import Status
from mpnb.widgets.board import Source
from mpnb.widgets.watching import detach, watch

if TYPE_CHECKING:
    from ipywidgets import Widget
    from matplotlib.figure import Figure

__all__ = ["Source", "dashboard", "detach", "timeline", "watch"]


def dashboard(source: Source) -> "Widget":
    """A widget that follows all of a source's work for as long as the source has processes."""
    from mpnb.widgets import notebook

    return notebook.dashboard(source)


def timeline(status: Status) -> "Figure":
    """A figure with a lane per worker and a bar per batch of items."""
    from mpnb.widgets import plot

    return plot.timeline(status)
