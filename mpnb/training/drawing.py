"""A run as HTML, in the style of mpnb's other views."""

import itertools
import math
from collections.abc import Sequence

from mpnb.training.history import Sample, series
from mpnb.training.run import HeadlessRun
from mpnb.widgets import text
from mpnb.widgets.charts import Series, line_chart
from mpnb.widgets.markup import Html, join, tag

MAX_SAMPLES = 400
MAX_LISTED = 6  # Changes of the settings. All are marked.

# The style sheet's name for each state's colour, and a shape to go with it.
LOOKS = {
    "ready": ("idle", "○"),
    "running": ("running", "●"),
    "paused": ("starting", "‖"),
    "stopped": ("cancelled", "■"),
    "done": ("done", "✓"),
    "failed": ("failed", "✕"),
}


def overview(run: HeadlessRun) -> Html:
    history, error = run.history, run.error
    problem = text.clip(f"{type(error).__name__}: {error}", 400) if error else ""
    changes = _changes(history)
    listed = " · ".join(f"{what} at {text.duration(at)}" for at, what in changes[-MAX_LISTED:])
    return tag(
        "div.overview",
        _header(run, history),
        _progress(run),
        tag("div.error", problem, tag("div", run.note)) if problem or run.note else "",
        _charts(history, [at for at, _ in changes]) if len(history) > 1 else "",
        tag("div.note", listed and f"┊ {listed}"),
    )


def _header(run: HeadlessRun, history: Sequence[Sample]) -> Html:
    colour, sign = LOOKS[run.state]
    facts = [text.plural(run.workers, "worker"), f"lr {run.lr:.3g}"]
    facts += [text.duration(last.seconds) for last in history[-1:]]
    return tag(
        "div.header",
        tag("b.title", "Hogwild"),
        " ",
        tag("span.badge", tag(f"span.is-{colour}", tag("span.sign", sign), f" {run.state}")),
        " ",
        tag("span.facts.muted", " · ".join(facts)),
    )


def _progress(run: HeadlessRun) -> Html:
    done, total = run.updates, run.total_updates
    if total:
        count, part = f"{done:,}/{total:,}", tag("i.part-done", style=f"width:{done / total:.1%}")
    else:
        count, part = f"{done:,}", Html()
        if run.state == "running":
            part = tag("i.part-running", style="width:100%")
    row = tag(
        "div.job",
        tag("span.name", text.clip(run.name, 60), " "),
        tag("span.bar", part if done else ""),
        tag("span.numbers", tag("b.count", count), " updates", style="min-width:12em"),
    )
    return tag("div.jobs", row)


def _changes(history: Sequence[Sample]) -> list[tuple[float, str]]:
    """When the settings changed, and to what."""
    changes = []
    for before, after in itertools.pairwise(history):
        if after.workers != before.workers:
            changes.append((before.seconds, f"workers → {after.workers}"))
        if after.lr != before.lr:
            changes.append((before.seconds, f"lr → {after.lr:.3g}"))
    return changes


def _charts(history: Sequence[Sample], marks: Sequence[float]) -> Html:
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
        return line_chart(title, lines or [Series("", points)], note=note, area=area, marks=marks)

    charts = [
        chart("Loss by worker", "loss", by_worker),
        chart("Held-out metric", "metric"),
        chart("Updates a second", "rate", area=True),
        chart("Staleness", "staleness", area=True),
    ]
    return tag("div.columns", join(charts))
