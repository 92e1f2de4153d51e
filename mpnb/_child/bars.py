"""Makes tqdm's bars in a child that child's bars in the live view, in place of text or widgets."""

import functools
import io
import sys
from types import ModuleType
from typing import Any

from mpnb._child import reporting
from mpnb.status import Track


class _Nowhere(io.TextIOBase):
    def write(self, text: str) -> int:
        return len(text)


_NOWHERE = _Nowhere()


def take_over_text_bars(module: ModuleType) -> None:
    draw = module.tqdm.display

    @functools.wraps(draw)
    def display(bar: Any, *args: Any, **options: Any) -> Any:
        if bar.fp in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
            # All else that the bar writes only moves the cursor.
            bar.fp, bar.sp = _NOWHERE, _NOWHERE.write
        if bar.fp is not _NOWHERE:
            return draw(bar, *args, **options)
        label, total = str(bar.desc or "").removesuffix(": "), int(bar.total or 0) or None
        track = Track(label, int(bar.n), total, str(bar.postfix or ""))
        reporting.show_bar(id(bar), None if bar.disable else track)
        return True

    module.tqdm.display = display


def take_over_widget_bars(module: ModuleType) -> None:
    """A widget made here would reach no browser, so the class is left with what it inherits."""
    widget_bar = module.tqdm_notebook
    for name, value in list(vars(widget_bar).items()):
        if callable(value) and hasattr(module.std_tqdm, name):
            delattr(widget_bar, name)

    def initialize(bar: Any, *args: Any, display: bool = True, **options: Any) -> None:
        module.std_tqdm.__init__(bar, *args, **options)

    widget_bar.__init__ = initialize
