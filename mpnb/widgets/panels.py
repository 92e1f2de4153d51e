"""A scene as HTML: the overview at the top of a card, and the order of the panels below it."""

from collections import Counter

from mpnb.widgets import details, items, text
from mpnb.widgets.markup import SIGNS, Html, bar, card, dotted, join, state, tag
from mpnb.widgets.scene import Lane, Progress, Scene, is_alive

MAX_JOBS = 6
MAX_LAGGING = 3
MAX_TILES = 8  # With more workers than this, each gets only a small chip.

# Each panel, and the class of the box around it.
SWEEP = ((items.curves, "curves"), (items.sweep_table, "items"))
DETAILS = (
    (items.plain_table, "detail"),
    (details.workers, "detail"),
    (details.timeline, "detail"),
    (details.memory, "detail"),
)


def summary(scene: Scene, *, expanded: bool = False) -> Html:
    """The whole view as one piece of static HTML."""
    sweep = (tag(f"div.{box}", panel(scene)) for panel, box in SWEEP)
    hidden = (tag(f"div.{box}", panel(scene)) for panel, box in DETAILS)
    return card(overview(scene), *sweep, toggle(*hidden, expanded=expanded))


def toggle(*contents: Html, expanded: bool = False) -> Html:
    """Shows and hides every `mp-detail` of its card. It needs no kernel, so it works any time."""
    opened = {"open": ""} if expanded else {}
    return tag("details.toggle", tag("summary", "Details"), *contents, **opened)


def overview(scene: Scene) -> Html:
    live = scene.state in ("running", "starting")
    tiles = join([_tiles(scene), _lagging(scene)]) if live else ""
    return tag("div.overview", _header(scene), _jobs(scene), tiles, items.errors(scene))


def _header(scene: Scene) -> Html:
    nouns = Counter(lane.noun for lane in scene.lanes if lane.worker.pid or is_alive(lane.worker))
    facts = [text.plural(count, noun) for noun, count in nouns.items()]
    if leaving := sum(each.state == "leaving" for each in scene.workers):
        facts.append(f"{leaving} leaving")
    if scene.memory and scene.memory.total_bytes:
        facts.append(tag("span.shared", f"{text.size(scene.memory.total_bytes)} shared"))
    if scene.calls:
        facts.append(text.duration(scene.seconds))
    label = "Starting workers" if scene.state == "starting" else ""
    return tag(
        "div.header",
        tag("b.title", text.clip(scene.title, 80)),
        " ",
        tag("span.badge", state(scene.state, label)),
        " ",
        tag("span.facts.muted", dotted(facts)),
    )


def _jobs(scene: Scene) -> Html:
    ranked = sorted(scene.progress, key=lambda row: (row.state == "running", row.until))
    shown = sorted(ranked[-MAX_JOBS:], key=lambda row: row.started)
    hidden = len(ranked) - len(shown)
    note = f"{text.plural(hidden, 'other job')} not listed." if hidden else ""
    return join([tag("div.jobs", *map(_job, shown)), tag("div.note", note)])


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
        bar(total, done=row.done, failed=row.failed, running=row.running),
        tag("span.numbers", dotted([*facts, *row.pace])),
    )


def _tiles(scene: Scene) -> Html:
    lanes = [lane for lane in scene.lanes if is_alive(lane.worker) or lane.noun == "rank"]
    if len(lanes) > MAX_TILES:
        return tag("div.chips", *map(_chip, lanes))
    return tag("div.tiles", *map(_tile, lanes))


def _lagging(scene: Scene) -> Html:
    """Where the items are that have run far longer than their siblings."""
    lanes = [lane for lane in scene.lanes if lane.job and lane.worker.line]
    lanes.sort(key=lambda lane: -(lane.worker.item_seconds or 0))
    return join(
        tag(
            "div.note",
            f"{noun.title()} {worker.index} is slow, at ",
            tag("code", text.clip(worker.line or "", 160)),
        )
        for noun, worker, *_ in lanes[:MAX_LAGGING]
    )


def _tile(lane: Lane) -> Html:
    worker = lane.worker
    return tag(
        f"div.tile.is-{worker.state}",
        tag(
            "div.row",
            tag("span.sign", SIGNS[worker.state]),
            tag("b", f"{lane.noun.title()} {worker.index} "),
            tag("span.grow.muted", worker.state if worker.state != "running" else ""),
            tag("span.bad", f"↻{worker.restarts}", title="restarts") if worker.restarts else "",
            tag("span.muted", text.duration(worker.item_seconds)),
        ),
        tag("div.doing", details.item_of(lane)),
        details.tracks(lane),
    )


def _chip(lane: Lane) -> Html:
    worker = lane.worker
    bars = [bar(each.total, done=each.done) for each in worker.tracks[:1] if lane.job]
    sign = tag("span.sign", SIGNS[worker.state])
    return tag(f"span.chip.is-{worker.state}", sign, str(worker.index), *bars, title=worker.state)
