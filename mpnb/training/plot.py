"""Runs overlaid in one matplotlib figure."""

import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Literal

from mpnb.training.history import Sample, series
from mpnb.training.start import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DASHES = ("-", "--", "-.", ":")


def compare(
    runs: Sequence[Run] | Mapping[str, Run | Sequence[Sample]],
    *,
    metric_name: str = "metric",
    scale: Literal["linear", "log"] = "linear",
) -> "Figure":
    """Plot the metric, or else the loss, against time and against updates.

    `runs` is a list of runs, or a dict from labels to runs or to their saved histories.
    """
    from mpnb.widgets.plot import COLOURS, NotebookFigure

    named = runs.items() if isinstance(runs, Mapping) else [(run.label, run) for run in runs]
    histories = [(name, run.history if isinstance(run, Run) else run) for name, run in named]
    if not histories or not all(history for _, history in histories):
        raise ValueError("compare needs one or more runs, each of which has started")
    measured = all(history[0].metric is not None for _, history in histories)
    field, title = ("metric", metric_name) if measured else ("loss", "training loss")

    figure = NotebookFigure(figsize=(9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    for axes, x in ((left, "seconds"), (right, "updates")):
        looks = zip(histories, itertools.cycle(COLOURS), itertools.cycle(DASHES), strict=False)
        for (_, history), colour, dashes in looks:
            points = series(history, x, field)
            axes.plot([at for at, _ in points], [y for _, y in points], dashes, color=colour)
        axes.set(xlabel=x, yscale=scale)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    left.set_ylabel(title, parse_math=False)
    legend = right.legend(right.lines, [str(name) for name, _ in histories], frameon=False)
    for entry in legend.get_texts():
        entry.set_parse_math(False)
    return figure
