"""A run as HTML, in the style of mpnb's other views."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from mpnb.training.history import Sample, series
from mpnb.widgets import text
from mpnb.widgets.charts import Series, line_chart
from mpnb.widgets.markup import Html, join, tag

if TYPE_CHECKING:
    from mpnb.training.run import Run

MAX_SAMPLES = 400

# The style sheet's name for each state's colour, and a shape to go with it.
LOOKS = {
    "ready": ("idle", "○"),
    "running": ("running", "●"),
    "paused": ("starting", "‖"),
    "stopped": ("cancelled", "■"),
    "done": ("done", "✓"),
    "failed": ("failed", "✕"),
}


def overview(run: "Run") -> Html:
    history, error = run.history, run.error
    problem = text.clip(f"{type(error).__name__}: {error}", 400)
    return tag(
        "div.overview",
        _header(run, history),
        _progress(run),
        tag("div.error", problem) if error else "",
        _charts(history) if len(history) > 1 else "",
    )


def _header(run: "Run", history: Sequence[Sample]) -> Html:
    colour, sign = LOOKS[run.state]
    facts = []
    if history:  # From the record, so these are the settings that have taken effect.
        last = history[-1]
        facts = [text.plural(last.workers, "worker"), f"lr {last.lr:.3g}"]
        facts.append(text.duration(last.seconds))
    return tag(
        "div.header",
        tag("b.title", "Hogwild"),
        " ",
        tag("span.badge", tag(f"span.is-{colour}", tag("span.sign", sign), f" {run.state}")),
        " ",
        tag("span.facts.muted", " · ".join(facts)),
    )


def _progress(run: "Run") -> Html:
    done, total = run.updates, run.total_updates
    if total:
        count, part = f"{done:,}/{total:,}", tag("i.part-done", style=f"width:{done / total:.1%}")
    else:
        count, part = f"{done:,}", tag("i.part-running", style="width:100%")
    row = tag(
        "div.job",
        tag("span.name", text.clip(run.label, 60), " "),
        tag("span.bar", part if done else ""),
        tag("span.numbers", tag("b.count", count), " updates", style="min-width:12em"),
    )
    return tag("div.jobs", row)


def _charts(history: Sequence[Sample]) -> Html:
    shown = history[:: -math.ceil(len(history) / MAX_SAMPLES)][::-1]
    losses: dict[int, list[tuple[float, float]]] = {}
    for sample in shown:
        for worker, loss in sample.worker_losses.items():
            losses.setdefault(worker, []).append((sample.seconds, loss))
    by_worker = [Series(str(worker), losses[worker], worker) for worker in sorted(losses)]

    def chart(title: str, field: str, lines: Sequence[Series] = (), area: bool = False) -> Html:
        points = series(shown, "seconds", field)
        if not points:
            return Html()
        note = f"latest {text.number(points[-1][1])}"
        return line_chart(title, lines or [Series("", points)], note=note, area=area)

    charts = [
        chart("Loss by worker", "loss", by_worker),
        chart("Held-out metric", "metric"),
        chart("Updates a second", "rate", area=True),
        chart("Staleness", "staleness", area=True),
    ]
    return tag("div.columns", join(charts))
