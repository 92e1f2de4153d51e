"""The timeline as a matplotlib figure."""

import io
import math
from collections import defaultdict
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from mpnb.status import Span, Status
from mpnb.widgets import text

COLOURS = ("#3584e4", "#e8850c", "#26a269", "#b561d6", "#16a5b8", "#99992b")
FAILED: dict[str, Any] = {"facecolor": "#e5484d", "hatch": "xxx"}
RUNNING: dict[str, Any] = {"facecolor": "#9cc3f2", "hatch": "///"}
GREY = "#666666"
MAX_LABELLED_LANES = 16


class NotebookFigure(Figure):
    """A figure that pyplot doesn't know, so it shows once, and also before pyplot is imported."""

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        image = io.BytesIO()
        self.savefig(image, format="png", dpi=200)
        return image.getvalue(), {"width": round(self.get_figwidth() * 100)}


def timeline(status: Status) -> Figure:
    lanes = sorted({each.index for each in status.workers} | {each.worker for each in status.spans})
    figure = NotebookFigure(figsize=(9, 1 + min(0.4 * len(lanes), 6)), layout="constrained")
    axes = figure.add_subplot()
    axes.set_title(text.clip(status.title, 60), loc="left", fontweight="bold", parse_math=False)
    axes.set(xlabel="seconds", ylabel="worker", ylim=(max(len(lanes), 1) - 0.5, -0.5))
    every = math.ceil(len(lanes) / MAX_LABELLED_LANES) or 1
    axes.set_yticks(range(0, len(lanes), every), [str(lane) for lane in lanes[::every]])
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    if status.spans:
        _draw_spans(axes, status, lanes)
    else:
        axes.text(0.5, 0.5, "No work yet", ha="center", color=GREY, transform=axes.transAxes)
    return figure


def _draw_spans(axes: Axes, status: Status, lanes: list[int]) -> None:
    origin = min(span.start for span in status.spans)
    length = max(span.end for span in status.spans) - origin or 1e-6
    names = {job.id: text.clip(job.name, 24) for job in status.jobs}

    looks: dict[str, dict[str, Any]] = {}
    groups: defaultdict[tuple[str, int, bool], list[Span]] = defaultdict(list)
    for span in status.spans:
        if span.outcome == "done":
            label = names.get(span.job, "earlier jobs")
            looks.setdefault(label, {"facecolor": COLOURS[len(looks) % len(COLOURS)]})
        else:
            label = "(running)" if span.outcome == "running" else "(failed)"
            looks[label] = RUNNING if span.outcome == "running" else FAILED
        groups[label, span.worker, span.end - span.start > length / 300].append(span)

    for (label, worker, wide), spans in groups.items():
        bars = [(span.start - origin, span.end - span.start) for span in spans]
        look = looks[label]
        # A white edge parts the batches, but it would hide a thin one.
        edge: dict[str, Any] = {
            "edgecolor": "white" if wide else look["facecolor"],
            "linewidth": 1 if wide else 0.3,
        }
        axes.broken_barh(bars, (lanes.index(worker) - 0.38, 0.76), **edge, **look)
    axes.set_xlim(0, length)

    if len(lanes) <= MAX_LABELLED_LANES:
        _label_batches(axes, status.spans, lanes, origin, length)
        _label_busy_shares(axes, status.spans, lanes, length)
    shown = list(looks)[-5:]
    legend = axes.legend(
        [Patch(edgecolor="white", **looks[label]) for label in shown],
        shown,
        loc="lower right",
        bbox_to_anchor=(1, 1),
        borderaxespad=0,
        ncols=len(shown),
        frameon=False,
        fontsize=9,
    )
    for entry in legend.get_texts():
        entry.set_parse_math(False)


def _label_batches(
    axes: Axes, spans: tuple[Span, ...], lanes: list[int], origin: float, length: float
) -> None:
    for span in spans:
        last = span.first + span.items - 1
        label = f"{span.first}–{last}" if span.items > 1 else str(span.first)
        if span.outcome == "done" and span.end - span.start > length * (len(label) + 1) / 100:
            middle, row = (span.start + span.end) / 2 - origin, lanes.index(span.worker)
            axes.text(middle, row, label, ha="center", va="center", color="white", fontsize=8)


def _label_busy_shares(
    axes: Axes, spans: tuple[Span, ...], lanes: list[int], length: float
) -> None:
    busy = dict.fromkeys(lanes, 0.0)
    for span in spans:
        busy[span.worker] += span.end - span.start
    right = axes.secondary_yaxis("right")
    right.set_ticks(range(len(lanes)), [f"{busy[lane] / length:.0%} busy" for lane in lanes])
    right.tick_params(length=0, labelcolor=GREY, labelsize=9)
    right.spines["right"].set_visible(False)
