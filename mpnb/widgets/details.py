"""The panels behind a click: processes, their timeline, and shared memory."""

import os
from collections.abc import Callable, Sequence

from mpnb.status import SharedBlock
from mpnb.widgets import charts, plain, text
from mpnb.widgets.markup import Column, Html, bar, dotted, join, state, table, tag
from mpnb.widgets.scene import Lane, Scene, Usage, is_alive

MAX_BLOCKS = 50
MAX_TRACKS = 3


def name_of(lane: Lane) -> str:
    index = lane.worker.index
    return str(index) if lane.noun == "worker" else f"{lane.noun.title()} {index}"


def item_of(lane: Lane) -> str:
    """What it is running. A rank is its own item."""
    worker = lane.worker
    if worker.job is None or worker.item is None or lane.noun == "rank":
        return ""
    if lane.job is None:
        return tag("span.muted", "busy with another cell")
    if lane.noun == "process":
        return tag("code", text.clip(f"{lane.job.name} ({worker.item_repr})", 80))
    arguments = next((each.arguments for each in lane.job.items if each.index == worker.item), ())
    named = ", ".join(f"{name}={value}" for name, value in arguments) or worker.item_repr or ""
    return join([tag("span.muted", f"#{worker.item} "), tag("code", text.clip(named, 80))])


def tracks(lane: Lane) -> Html:
    rows = []
    for track in lane.worker.tracks[:MAX_TRACKS] if lane.job else ():
        count = f" {track.done:,}" + ("" if track.total is None else f"/{track.total:,}")
        label = tag("span.label", text.clip(track.label, 60)) if track.label else ""
        rows.append(tag("div.track", label, bar(track.total, done=track.done), tag("span", count)))
        if track.postfix:
            rows.append(tag("div.track.postfix", f" {text.clip(track.postfix, 80)}"))
    return join(rows)


def workers(scene: Scene) -> Html:
    lanes = [lane for lane in scene.lanes if lane.worker.pid or is_alive(lane.worker)]
    if not lanes:
        return Html()

    def column(heading: str, cell: Callable[[Lane], str], style: str = "") -> Column:
        return Column(heading, [cell(lane) for lane in lanes], style)

    def usage(lane: Lane) -> Usage:
        measured = lane.worker.host is None and lane.worker.state != "dead"
        return (measured and scene.usage.get(lane.worker.pid or 0)) or Usage(None, None)

    def cpu(lane: Lane) -> str:
        share = usage(lane).cpu
        return "" if share is None or not is_alive(lane.worker) else f"{share:.0%}"

    rows = table(
        column("#", name_of, ".num"),
        column("Host", lambda lane: text.clip(lane.worker.host or "", 30)),
        column("PID", lambda lane: str(lane.worker.pid or ""), ".num.extra"),
        column("State", lambda lane: state(lane.worker.state)),
        column("Item", item_of, ".grow"),
        column("For", lambda lane: text.duration(lane.worker.item_seconds), ".num"),
        column("Progress", tracks, ".extra"),
        column("Done", lambda lane: f"{lane.worker.items_done:,}", ".num"),
        column("CPU", cpu, ".num"),
        column("Own memory", lambda lane: _size(usage(lane).own_bytes), ".num"),
        column("Device", lambda lane: lane.worker.device, ".extra"),
        column("GPU memory", lambda lane: _size(lane.worker.gpu_bytes), ".num"),
        column("Restarts", lambda lane: str(lane.worker.restarts), ".num.extra"),
    )
    return _section("Processes", "", rows)


def timeline(scene: Scene) -> Html:
    if not any(lane.spans for lane in scene.lanes):
        return Html()
    keys = (
        tag("span", tag(f"i.swatch.span-{outcome}"), f"{outcome} ")
        for outcome in ("done", "running", "cancelled", "failed")
    )
    return _section(
        "Timeline",
        join([tag("span.muted", "one bar per batch "), charts.key_row(keys)]),
        charts.lanes([(name_of(lane), lane.spans) for lane in scene.lanes], scene.started),
    )


def memory(scene: Scene) -> Html:
    now = scene.memory
    if now is None:
        return Html()
    used = now.total_bytes + now.transfer_bytes + now.spare_bytes
    gauge = bar(used + now.available_bytes, done=now.total_bytes, running=used - now.total_bytes)

    history = [(max(time - scene.started, 0), total) for time, total in scene.memory_history]
    chart = Html()
    peak = max((total for _, total in history), default=0)
    if len(history) > 1 and peak:
        series, top = [charts.Series("", history)], 2 ** int(peak).bit_length()
        chart = charts.line_chart("", series, format_y=text.size, area=True, top=top)
    return _section(
        "Shared memory",
        join([tag("span.muted", dotted(plain.memory_totals(now))), gauge]),
        tag("div.memory", chart, _blocks(now.blocks, scene)),
    )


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
            names.append(text.plural(len(known), scene.lanes[0].noun))
        elif known:
            noun = text.plural(len(known), scene.lanes[0].noun).partition(" ")[2]
            names.append(f"{noun} {', '.join(map(str, known))}")
        if others := len(set(block.holders) - indices.keys() - {os.getpid()}):
            names.append(text.plural(others, "other"))
        return " + ".join(names)

    def name(block: SharedBlock) -> str:
        return tag("code", text.clip(block.name, 40)) if block.name else tag("i.muted", "unnamed")

    def shape(block: SharedBlock) -> str:
        return "" if block.shape is None else " × ".join(map(str, block.shape)) or "scalar"

    rows = table(
        Column("Name", [name(block) for block in listed]),
        Column("Shape", [shape(block) for block in listed]),
        Column("Type", [(block.dtype or "").removeprefix("torch.") for block in listed], ".extra"),
        Column("Size", [text.size(block.nbytes) for block in listed], ".num"),
        Column("Held by", [holders(block) for block in listed]),
    )
    smaller = text.size(sum(block.nbytes for block in rest))
    note = f"{smaller} more in {text.plural(len(rest), 'smaller block')}." if rest else ""
    return tag("div.blocks", rows, tag("div.note", note))


def _section(heading: str, remark: str, body: Html) -> Html:
    return tag("div.section", tag("div.caption", tag("b", heading), " ", remark), body)


def _size(nbytes: int | None) -> str:
    return text.size(nbytes) if nbytes else ""
