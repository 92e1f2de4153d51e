"""A scene's items as HTML: their errors, their curves and their table."""

from collections.abc import Callable

from mpnb.widgets import charts, text
from mpnb.widgets.markup import Column, Html, hover, join, state, table, tag
from mpnb.widgets.scene import Scene, noun_of
from mpnb.widgets.sweep import Measure, Run, Sweep, runs_of

MAX_ERRORS = 4
MAX_CHARTS = 6
MAX_COLUMNS = 8  # Of arguments, and again of numbers.
MAX_ROWS = 200
MAX_PLAIN_ROWS = 50  # For items that neither reported nor failed.


def failures(scene: Scene) -> dict[str, list[Run]]:
    """The items of each error message, the earliest first."""
    groups: dict[str, list[Run]] = {}
    if any(job.failed for job in scene.jobs):
        failed = runs_of(scene.jobs, only_failed=True)
        for run in sorted(failed, key=lambda run: run.item.failed_at or 0):
            groups.setdefault(run.item.error or "", []).append(run)
    return groups


def errors(scene: Scene) -> Html:
    shown = list(failures(scene).items())[:MAX_ERRORS]
    unowned = dict.fromkeys(job.error for job in scene.jobs if job.error)
    lines = [tag("div.error", tag("b", "✕ "), hover(message)) for message in unowned]
    for message, runs in shown:
        names = [text.clip(run.name, 60) for run in runs[:3]]
        more = f" and {len(runs) - 3:,} more" if len(runs) > 3 else ""
        head = f"{len(runs):,} failed" if len(runs) > 1 else names[0]
        who = tag("div.muted", " ", " · ".join(names), more) if len(runs) > 1 else ""
        lines.append(tag("div.error", tag("b", f"✕ {head} "), hover(message), who))
    unlisted = sum(job.failed for job in scene.jobs) - sum(len(runs) for _, runs in shown)
    if shown and unlisted > 0:
        lines.append(tag("div.note", f"{text.plural(unlisted, 'more failure')}."))
    return join(lines)


def is_sweep(scene: Scene) -> bool:
    """Whether its items say enough to be shown without a click."""
    return any(item.curves or item.error for job in scene.jobs for item in job.items)


def curves(scene: Scene) -> Html:
    if not is_sweep(scene):
        return Html()
    sweep = Sweep(scene.jobs)
    keys = {run: key for key, run in enumerate(_listed(sweep, MAX_ROWS))}
    measures = [each for each in sweep.measures if each.has_curves]
    if not measures:
        return Html()
    drawn = [_chart(measure, keys, sweep) for measure in measures[:MAX_CHARTS]]
    hidden = len(measures) - len(drawn)
    note = f"{text.plural(hidden, 'more curve')} not drawn." if hidden else ""
    colours = {run.colour for run in sweep.runs if run.curves}
    legend = [(name, colour) for colour, name in enumerate(sweep.legend) if colour in colours]
    return join([tag("div.columns", *drawn), charts.colour_legend(legend), tag("div.note", note)])


def sweep_table(scene: Scene) -> Html:
    return _table(scene, MAX_ROWS) if is_sweep(scene) else Html()


def plain_table(scene: Scene) -> Html:
    return Html() if is_sweep(scene) else _table(scene, MAX_PLAIN_ROWS)


def _chart(measure: Measure, keys: dict[Run, int], sweep: Sweep) -> Html:
    name = measure.name
    series = [
        charts.Series(
            f"{run.name} · {text.number(run.latest(name))}" if run in keys else "",
            run.curves[name],
            run.colour,
            keys.get(run),
            wild=name in run.wild,
        )
        for run in measure.runs
    ]
    notes: list[str] = []
    if wild := len(series) - len(measure.ranked):
        notes.append(tag("span.bad", f"▲ {wild:,} diverged "))
    if measure.ranked and measure.is_contest:
        best, which = measure.ranked[0], "lowest" if measure.falls else "highest"
        notes.append(f"{which} {text.number(best.latest(name))} at {text.clip(best.name, 44)} ")
    elif latest := [run.latest(name) for run in measure.ranked]:
        which = "latest" if len(latest) == 1 else "latest mean"
        notes.append(f"{which} {text.number(sum(latest) / len(latest))} ")
    title = text.clip(name, 40)
    return charts.line_chart(title, series, note=join(notes), format_x=text.number, legend=False)


def _listed(sweep: Sweep, limit: int) -> list[Run]:
    """The runs that get a row. Up to half of the rows are kept for those running or gone wrong."""
    runs = sweep.by_interest()
    urgent = [run for run in runs if run.item.state == "running"]
    urgent += [run for run in runs if run.wild or run.item.error]
    kept = set(list(dict.fromkeys([*urgent[: limit // 2], *runs]))[:limit])
    return [run for run in runs if run in kept]


def _table(scene: Scene, limit: int) -> Html:
    sweep = Sweep(scene.jobs)
    runs = _listed(sweep, limit)
    if not runs:
        return Html()

    def column(heading: str, cell: Callable[[Run], str], style: str = "") -> Column:
        return Column(heading, [cell(run) for run in runs], style)

    def number(run: Run) -> str:
        swatch = tag(f"i.dot.c{run.colour % charts.COLOURS}") if run.curves else ""
        return join([swatch, run.number])

    def argument(name: str) -> Column:
        return column(text.clip(name, 24), lambda run: _code(dict(run.item.arguments).get(name)))

    def latest(measure: Measure) -> Column:
        arrow = (" ↑" if measure.falls else " ↓") if measure is sweep.order else ""
        return column(text.clip(measure.name, 24) + arrow, lambda r: _latest(r, measure), ".num")

    def worker(run: Run) -> str:
        pooled = noun_of(run.job) == "worker" and run.item.worker is not None
        return str(run.item.worker) if pooled else ""

    parameters = dict.fromkeys(name for run in runs for name, _ in run.item.arguments)
    rows = table(
        column("Item", number),
        *map(argument, list(parameters)[:MAX_COLUMNS]),
        *map(latest, sweep.measures[:MAX_COLUMNS]),
        column("State", lambda run: state(run.item.state)),
        column("Time", lambda run: text.duration(run.item.seconds), ".num"),
        column("Worker", worker, ".num.extra"),
        column("Error", lambda run: hover(run.item.error or ""), ".grow.bad"),
        row_styles=[f".k{key}" for key in range(len(runs))],
    )
    total = sum(job.total or job.done + job.failed for job in scene.jobs)
    note = f"{len(runs):,} of {total:,} items. `table()` lists all of a map's."
    return join([rows, tag("div.note", note if total > len(runs) else "")])


def _latest(run: Run, measure: Measure) -> str:
    if measure.name not in run.curves:
        return ""
    shown = text.number(run.latest(measure.name))
    if measure.name in run.wild:
        return tag("span.bad", f"▲ {shown}", title="diverged")
    leads = measure.has_curves and measure.is_contest and run is measure.ranked[0]
    return tag("b", shown) if leads else shown


def _code(value: str | None) -> str:
    return "" if value is None else tag("code", text.clip(value, 40))
