"""A scene as HTML: the overview that always shows, and the details behind a click."""

import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mpnb.errors import describe_exit
from mpnb.status import SharedBlock, Track, WorkerStatus
from mpnb.widgets import charts, plain, text
from mpnb.widgets.markup import Html, card, join, tag
from mpnb.widgets.scene import Progress, Scene, Usage, is_alive

MAX_JOBS = 6
MAX_ERRORS = 3
MAX_CURVES = 6
MAX_BLOCKS = 50
MAX_TILES = 8  # With more workers than this, each gets only a small chip.

# Every state has a shape as well as a colour.
SIGNS = {
    "starting": "◌",
    "idle": "○",
    "running": "●",
    "exited": "✓",
    "dead": "✕",
    "done": "✓",
    "failed": "✕",
    "cancelled": "⊘",
}


class Column(NamedTuple):
    heading: str
    cells: Sequence[str]
    style: str = ""  # Classes: num aligns right, extra goes when narrow, grow takes spare room.


def summary(scene: Scene, *, expanded: bool = False) -> Html:
    """The whole view as one piece of static HTML."""
    details = (tag("div.detail", panel(scene)) for panel in DETAILS)
    return card(overview(scene), toggle(*details, expanded=expanded))


def toggle(*contents: Html, expanded: bool = False) -> Html:
    """Shows and hides every `mp-detail` of its card. It needs no kernel, so it works any time."""
    opened = {"open": ""} if expanded else {}
    return tag("details.toggle", tag("summary", "Details"), *contents, **opened)


def overview(scene: Scene) -> Html:
    live = scene.state == "running"
    return tag(
        "div.overview",
        _header(scene),
        _jobs(scene),
        _tiles(scene.workers) if live else "",
        _errors(scene),
        _curves(scene),
    )


def workers(scene: Scene) -> Html:
    everyone = scene.workers
    if not everyone:
        return Html()

    def column(heading: str, cell: Callable[[WorkerStatus], str], style: str = "") -> Column:
        return Column(heading, [cell(worker) for worker in everyone], style)

    def usage(worker: WorkerStatus) -> Usage:
        measured = worker.host is None and worker.state != "dead"
        return (measured and scene.usage.get(worker.pid or 0)) or Usage(None, None)

    def cpu(worker: WorkerStatus) -> str:
        share = usage(worker).cpu
        return "" if share is None or not is_alive(worker) else f"{share:.0%}"

    return _section(
        "Processes",
        "",
        _table(
            column("#", lambda w: str(w.index), ".num"),
            column("Host", lambda w: text.clip(w.host or "", 30)),
            column("PID", lambda w: str(w.pid or ""), ".num.extra"),
            column("State", lambda w: _state(w.state)),
            column("Item", _item, ".grow"),
            column("For", _running_time, ".num"),
            column("Progress", lambda w: join(_track(each) for each in w.tracks[:3]), ".extra"),
            column("Done", lambda w: f"{w.items_done:,}", ".num"),
            column("CPU", cpu, ".num"),
            column("Own memory", lambda w: _size(usage(w).own_bytes), ".num"),
            column("Device", lambda w: w.device, ".extra"),
            column("GPU memory", lambda w: _size(w.gpu_bytes), ".num"),
            column("Restarts", lambda w: str(w.restarts), ".num.extra"),
            column("Last error", lambda w: _hover(_trouble(w)), ".grow.bad"),
        ),
    )


def timeline(scene: Scene) -> Html:
    if not scene.spans:
        return Html()
    keys = (
        tag("span", tag(f"i.swatch.span-{outcome}"), f"{outcome} ")
        for outcome in ("done", "running", "failed")
    )
    lanes = sorted({each.index for each in scene.workers} | {span.worker for span in scene.spans})
    return _section(
        "Timeline",
        join([tag("span.muted", "one bar per batch "), charts.legend(keys)]),
        charts.lanes(lanes, scene.spans, scene.started),
    )


def memory(scene: Scene) -> Html:
    now = scene.memory
    if now is None:
        return Html()
    used = now.total_bytes + now.transfer_bytes + now.spare_bytes
    gauge = _bar(used + now.available_bytes, done=now.total_bytes, running=used - now.total_bytes)

    history = [(max(time - scene.started, 0), total) for time, total in scene.memory_history]
    chart = Html()
    peak = max((total for _, total in history), default=0)
    if len(history) > 1 and peak:
        series, top = [charts.Series("", history)], 2 ** int(peak).bit_length()
        chart = charts.line_chart("", series, format_y=text.size, area=True, top=top)
    return _section(
        "Shared memory",
        join([tag("span.muted", _dotted(plain.memory_totals(now))), gauge]),
        tag("div.memory", chart, _blocks(now.blocks, scene)),
    )


DETAILS = (workers, timeline, memory)


def _header(scene: Scene) -> Html:
    facts = [text.plural(len(scene.workers), scene.noun)]
    if scene.memory and scene.memory.total_bytes:
        facts.append(tag("span.shared", f"{text.size(scene.memory.total_bytes)} shared"))
    if scene.progress:
        facts.append(text.duration(scene.seconds))
    return tag(
        "div.header",
        tag("b.title", text.clip(scene.title, 80)),
        " ",
        tag("span.badge", _state(scene.state)),
        " ",
        tag("span.facts.muted", _dotted(facts)),
    )


def _jobs(scene: Scene) -> Html:
    ranked = sorted(scene.progress, key=lambda row: (row.state == "running", row.until))
    shown = sorted(ranked[-MAX_JOBS:], key=lambda row: row.started)
    notes = []
    if hidden := len(ranked) - len(shown):
        notes.append(f"{text.plural(hidden, 'other job')} not listed.")
    if scene.missed_calls:
        notes.append("Calls came faster than this view could count: the totals are lower bounds.")
    return join([tag("div.jobs", *map(_job, shown)), tag("div.note", " ".join(notes))])


def _job(row: Progress) -> Html:
    facts: list[str] = [tag("b.count", row.count)]
    if row.unfinished:
        facts.append(row.unfinished)
    if row.failed:
        facts.append(tag("b.bad", f"{row.failed:,} failed"))
    total = row.total
    if total is None and row.state != "running":
        total = row.done + row.failed
    return tag(
        "div.job",
        tag(
            "span.name",
            tag("code", text.clip(row.name, 40)),
            " ",
            tag("span.muted", row.label),
            " ",
        ),
        _bar(total, done=row.done, failed=row.failed, running=row.running),
        tag("span.numbers", _dotted([*facts, *row.pace])),
    )


def _bar(total: int | None, **parts: int) -> Html:
    if total is None:
        return tag("span.bar", tag("i.part-running", style="width:100%"))
    return tag(
        "span.bar",
        *(
            tag(f"i.part-{part}", style=f"width:{min(count / max(total, 1), 1):.1%}")
            for part, count in parts.items()
            if count
        ),
    )


def _tiles(everyone: Sequence[WorkerStatus]) -> Html:
    if len(everyone) > MAX_TILES:
        return tag("div.chips", *map(_chip, everyone))
    return tag("div.tiles", *map(_tile, everyone))


def _tile(worker: WorkerStatus) -> Html:
    return tag(
        f"div.tile.is-{worker.state}",
        tag(
            "div.row",
            tag("span.sign", SIGNS[worker.state]),
            tag("b", str(worker.index)),
            tag("span.grow", _item(worker) or tag("span.muted", worker.state)),
            tag("span.bad", f"↻{worker.restarts}", title="restarts") if worker.restarts else "",
            tag("span.muted", _running_time(worker)),
        ),
        *(_track(each) for each in worker.tracks[:3]),
    )


def _chip(worker: WorkerStatus) -> Html:
    bars = [_bar(each.total, done=each.done) for each in worker.tracks[:1]]
    sign = tag("span.sign", SIGNS[worker.state])
    return tag(f"span.chip.is-{worker.state}", sign, str(worker.index), *bars, title=worker.state)


def _track(track: Track) -> Html:
    count = f"{track.done:,}" if track.total is None else f"{track.done:,}/{track.total:,}"
    label = tag("span.label", text.clip(track.label, 60)) if track.label else ""
    return tag("div.track", label, _bar(track.total, done=track.done), tag("span", f" {count}"))


def _errors(scene: Scene) -> Html:
    # A warm worker's last error may be an earlier cell's. That one shows only in the details.
    recent = {span.worker for span in scene.spans if span.outcome in ("failed", "died")}
    troubled = [
        worker
        for worker in scene.workers
        if _trouble(worker) and (worker.index in recent or worker.state == "dead")
    ]
    lines = [
        tag(
            "div.error",
            tag("b", f"✕ {scene.noun.title()} {worker.index} "),
            _hover(_trouble(worker)),
        )
        for worker in troubled[:MAX_ERRORS]
    ]
    if more := len(troubled) - len(lines):
        lines.append(tag("div.note", f"Errors in {text.plural(more, f'more {scene.noun}')}."))
    return join(lines)


def _curves(scene: Scene) -> Html:
    started = scene.started
    by_name: dict[str, list[charts.Series]] = {}
    latest: dict[str, tuple[float, float]] = {}
    for worker in scene.workers:
        for curve in worker.curves:
            points = [(time - started, value) for time, value in curve.points]
            series = charts.Series(str(worker.index), points, worker.index)
            by_name.setdefault(curve.name, []).append(series)
            latest[curve.name] = max(curve.points[-1], latest.get(curve.name, curve.points[-1]))
    drawn = [
        charts.line_chart(
            text.clip(name, 40),
            series,
            note=f"latest {text.number(latest[name][1])}",
        )
        for name, series in list(by_name.items())[:MAX_CURVES]
    ]
    if hidden := len(by_name) - len(drawn):
        drawn.append(tag("div.note", f"{text.plural(hidden, 'more curve')} not drawn."))
    return tag("div.columns", *drawn)


def _blocks(blocks: Sequence[SharedBlock], scene: Scene) -> Html:
    if not blocks:
        return Html()
    largest = sorted(blocks, key=lambda block: -block.nbytes)
    listed, rest = largest[:MAX_BLOCKS], largest[MAX_BLOCKS:]
    indices = {each.pid: each.index for each in scene.workers if each.pid and each.host is None}

    def holders(block: SharedBlock) -> str:
        names = ["here"] if os.getpid() in block.holders else []
        known = sorted(indices[pid] for pid in block.holders if pid in indices)
        if len(known) > 4:
            names.append(text.plural(len(known), scene.noun))
        elif known:
            noun = text.plural(len(known), scene.noun).partition(" ")[2]
            names.append(f"{noun} {', '.join(map(str, known))}")
        if others := len(set(block.holders) - indices.keys() - {os.getpid()}):
            names.append(text.plural(others, "other"))
        return " + ".join(names)

    def name(block: SharedBlock) -> str:
        return tag("code", text.clip(block.name, 40)) if block.name else tag("i.muted", "unnamed")

    def shape(block: SharedBlock) -> str:
        return "" if block.shape is None else " × ".join(map(str, block.shape)) or "scalar"

    table = _table(
        Column("Name", [name(block) for block in listed]),
        Column("Shape", [shape(block) for block in listed]),
        Column("Type", [(block.dtype or "").removeprefix("torch.") for block in listed], ".extra"),
        Column("Size", [text.size(block.nbytes) for block in listed], ".num"),
        Column("Held by", [holders(block) for block in listed]),
    )
    smaller = text.size(sum(block.nbytes for block in rest))
    note = f"{smaller} more in {text.plural(len(rest), 'smaller block')}." if rest else ""
    return tag("div.blocks", table, tag("div.note", note))


def _section(heading: str, remark: str, body: Html) -> Html:
    return tag("div.section", tag("div.caption", tag("b", heading), " ", remark), body)


def _table(*columns: Column) -> Html:
    """Columns with nothing in them are left out."""
    filled = [column for column in columns if any(column.cells)]
    head = tag("tr", *(tag(f"th{column.style}", column.heading) for column in filled))
    cells = ([tag(f"td{column.style}", cell) for cell in column.cells] for column in filled)
    rows = (tag("tr", *row) for row in zip(*cells, strict=True))
    return tag("table.table", tag("thead", head), tag("tbody", *rows))


def _state(state: str) -> Html:
    return tag(f"span.is-{state}", tag("span.sign", SIGNS[state]), f" {state}")


def _item(worker: WorkerStatus) -> str:
    parts = [] if worker.item is None else [tag("span.muted", f"#{worker.item} ")]
    if worker.item_repr:
        parts.append(tag("code", text.clip(worker.item_repr, 80)))
    return join(parts)


def _running_time(worker: WorkerStatus) -> str:
    return "" if worker.item_seconds is None else text.duration(worker.item_seconds)


def _trouble(worker: WorkerStatus) -> str:
    return worker.last_error or (describe_exit(worker.exitcode) if worker.state == "dead" else "")


def _hover(message: str) -> str:
    return message and tag("span", text.clip(message, 200), title=text.clip(message, 500))


def _size(nbytes: int | None) -> str:
    return text.size(nbytes) if nbytes else ""


def _dotted(facts: Sequence[str]) -> Html:
    return Html(" · ".join(tag("span.fact", fact) for fact in facts))
