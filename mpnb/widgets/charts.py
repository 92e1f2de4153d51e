"""Charts as inline SVG. Shapes stretch to any width; labels are HTML, so that they don't."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import NamedTuple

from mpnb.status import Span
from mpnb.widgets import text
from mpnb.widgets.markup import Html, tag

WIDTH, HEIGHT = 1000, 200  # Of the drawing's own coordinates.
COLOURS = 8  # The style sheet's mp-c0 to mp-c7.
MAX_POINTS = 4000  # In one chart.
MAX_BARS = 2400  # In one timeline, roughly.
# An untrusted notebook loses the SVG and the style sheet, and would show only stray labels.
_ONLY_WITH_STYLES = "display:none"

Point = tuple[float, float]


class Series(NamedTuple):
    label: str  # Shown under the pointer. Lines without one are drawn more cheaply.
    points: Sequence[Point]
    colour: int = 0
    key: int | None = None  # Lines and rows with one key light up together.
    wild: bool = False  # It is marked, and has no say in the scale.


class Axis(NamedTuple):
    low: float
    high: float
    log: bool = False

    def place(self, value: float) -> float:
        """From 0 to 1. What is out of range runs along the edge."""
        value = min(max(value, self.low), self.high)
        if self.log:
            return (math.log(value) - math.log(self.low)) / (
                math.log(self.high) - math.log(self.low)
            )
        # Halved, so that the range of two huge values doesn't overflow.
        span = self.high / 2 - self.low / 2
        return (value / 2 - self.low / 2) / span if span else 0.5

    def ticks(self, most: int, finest: float = 1e-300) -> list[float]:
        """Round numbers in its range."""
        if self.log:
            powers = Axis(math.log10(self.low), math.log10(self.high)).ticks(most, finest=1)
            return [10.0**power for power in powers]
        rough = max(self.high / most - self.low / most, finest, abs(self.high) * 1e-12)
        unit: float = 10 ** math.floor(math.log10(rough))
        step = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= rough)
        counts = range(math.ceil(self.low / step - 1e-9), math.floor(self.high / step + 1e-9) + 1)
        return [count * step for count in counts] if self.high > self.low else [self.low]


def line_chart(
    title: str,
    series: Sequence[Series],
    *,
    note: str = "",
    format_x: Callable[[float], str] = text.duration,
    format_y: Callable[[float], str] = text.number,
    area: bool = False,
    top: float | None = None,
    marks: Iterable[float] = (),
    legend: bool = True,
) -> Html:
    """Lines on shared axes. NaN leaves a gap, and values that would lie flat get a log scale.

    With `area`, the lines are filled and the vertical axis starts at zero. It ends at any `top`.
    A dotted upright line is drawn at each x in `marks`.
    """
    limit = max(MAX_POINTS // max(len(series), 12), 8)
    series = [each._replace(points=_thin(each.points, limit)) for each in series]
    xs = [each.points[end][0] for each in series if each.points for end in (0, -1)] or [0.0]
    tame = [each for each in series if not each.wild] or series
    ys = [y for each in tame for _, y in each.points if math.isfinite(y)] or [0.0]
    low, high = 0.0 if area else min(ys), top or max(ys)
    x = Axis(_from_zero_if_near(min(xs), max(xs)), max(xs))
    y = Axis(low, high, log=0 < low < high / 100 and statistics.median(ys) < high / 10)

    ticks = [0, top / 2, top] if top else y.ticks(6)
    labels = [format_y(tick) for tick in ticks]
    if len(set(labels)) < len(labels):
        labels = [f"{tick:.12g}" for tick in ticks]
    y_axis = tag(
        "div.y-axis",
        *(
            tag("span", f"{label} ", style=f"bottom:{y.place(tick):.1%}")
            for tick, label in zip(ticks, labels, strict=True)
        ),
        style=f"width:{max(map(len, labels), default=0)}ch",
    )
    grid = [tag("i.grid", style=f"bottom:{y.place(tick):.1%}") for tick in ticks]
    layers = [*grid, *_lines(series, x, y, area)]
    if uprights := "".join(f"M{x.place(at) * WIDTH:.0f} 0V{HEIGHT}" for at in marks):
        layers.append(_drawing(HEIGHT, [tag("path.mark", d=uprights)]))

    keys = colour_legend([(each.label, each.colour) for each in series]) if legend else ""
    scale = tag("i.muted", "log ") if y.log else ""
    caption = tag("div.caption", tag("b", title), " ", scale, tag("span.muted", note), keys)
    look = "div.chart.crowd" if len(series) > COLOURS else "div.chart"
    return tag(look, caption, _frame(title, y_axis, layers, x, format_x))


def _lines(series: Sequence[Series], x: Axis, y: Axis, area: bool) -> list[Html]:
    def place(point: Point) -> str:
        return f"{x.place(point[0]) * WIDTH:.0f} {(1 - y.place(point[1])) * HEIGHT:.0f}"

    layers, unnamed = [], dict[int, list[str]]()
    for label, points, colour, key, wild in series:
        runs = [[place(point) for point in run] for run in _finite_runs(points)]
        # "h0" gives a lone point a length, so that it is drawn as a dot.
        line = "".join(f"M{' '.join(run)}h0" for run in runs)
        if not label and not area:
            unnamed.setdefault(colour % COLOURS, []).append(line)
            continue
        shapes = [tag("path.line", d=line)]
        if area:
            under = "".join(f"M{' '.join(run)}V{HEIGHT}H{run[0].split()[0]}z" for run in runs)
            shapes.append(tag("path.area", d=under))
        reach = " ".join(spot for run in runs for spot in (*run[::3], run[-1]))
        shapes.append(tag("polyline.reach", points=reach))  # Wider, for the pointer.
        flag = ""
        if wild:
            gone = next((at for at, value in points if not y.low <= value <= y.high), points[-1][0])
            flag = tag("span.flag", "▲", style=f"left:{x.place(gone):.1%}")
        look = f".c{colour % COLOURS}" + ".wild" * wild + ("" if key is None else f".k{key}")
        tip = tag("span.tip", text.clip(label, 200)) if label else ""
        layers.append(tag(f"div.series{look}", _drawing(HEIGHT, shapes), flag, tip))
    crowd = [tag(f"path.line.c{colour}", d="".join(lines)) for colour, lines in unnamed.items()]
    return [tag("div.series", _drawing(HEIGHT, crowd)), *layers] if crowd else layers


def lanes(workers: Sequence[tuple[str, Sequence[Span]]], origin: float) -> Html:
    """A timeline with a lane per worker and a bar per batch. Times count from `origin`."""
    times = [at - origin for _, spans in workers for each in spans for at in (each.start, each.end)]
    x = Axis(_from_zero_if_near(max(min(times), 0), max(times)), max(times))
    pitch = 20 if len(workers) <= 8 else max(160 // len(workers), 4)
    gap = 4 if pitch > 8 else 1
    finest = max(3, WIDTH * len(workers) // MAX_BARS)

    bars: dict[tuple[str, int], list[list[float]]] = {}
    for row, (_, spans) in enumerate(workers):
        for span in spans:
            start, end = x.place(span.start - origin) * WIDTH, x.place(span.end - origin) * WIDTH
            outcome = "failed" if span.outcome == "died" else span.outcome
            lane = bars.setdefault((outcome, row), [])
            # Bars too thin to tell apart become one.
            if lane and start >= lane[-1][0] and end - lane[-1][1] < finest:
                lane[-1][1] = max(end, lane[-1][1])
            else:
                lane.append([start, end])

    paths = dict.fromkeys(("done", "running", "cancelled", "failed"), "")
    for (look, row), lane in bars.items():
        # Shape tells the outcomes apart as well as colour: a failure is a thin bar with a post.
        top, tall = row * pitch + gap / 2, pitch - gap
        for start, end in lane:
            wide = max(end - start - 2, 1.5)
            if look == "failed":
                paths[look] += _box(start, top + tall / 3, wide, tall / 3)
                paths[look] += _box(max(start + wide - 5, 0), top, 5, tall)
            else:
                paths[look] += _box(start, top, wide, tall)

    every = math.ceil(16 / pitch)
    labels = [
        tag("span", f"{worker} ", style=f"height:{pitch * every}px;line-height:{max(pitch, 10)}px")
        for worker, _ in workers[::every]
    ]
    height = pitch * len(workers)
    shapes = [tag(f"path.span-{outcome}", d=path) for outcome, path in paths.items() if path]
    drawing = _drawing(height, shapes, style=f"stroke-width:{int(pitch > 8)}")
    y_axis = tag("div.y-axis.lanes", *labels)
    return _frame("Timeline", y_axis, [drawing], x, text.duration, style=f"height:{height}px")


def key_row(keys: Iterable[Html]) -> Html:
    return tag("span.legend", *keys, style=_ONLY_WITH_STYLES)


def colour_legend(names: Sequence[tuple[str, int]]) -> Html:
    if not 1 < len(names) <= COLOURS:
        return Html()
    keys = ((tag(f"i.dot.c{colour % COLOURS}"), text.clip(name, 40)) for name, colour in names)
    return key_row(tag("span", dot, f"{name} ") for dot, name in keys)


def _from_zero_if_near(low: float, high: float) -> float:
    return 0 if 0 < low < high / 10 else low


def _box(x: float, y: float, width: float, height: float) -> str:
    return f"M{x:.1f} {y:.1f}h{width:.1f}v{height:.1f}h-{width:.1f}z"


def _frame(
    label: str,
    y_axis: Html,
    layers: Sequence[Html],
    x: Axis,
    format_x: Callable[[float], str],
    **attributes: str,
) -> Html:
    ticks = x.ticks(6, finest=1 if x.high - x.low >= 1 else 0.1 if x.high >= 1 else 1e-3)
    labels = (tag("span", f"{format_x(at)} ", style=f"left:{x.place(at):.1%}") for at in ticks)
    plot = tag("div.plot", *layers, role="img", aria_label=label, **attributes)
    return tag("div.axes", y_axis, plot, tag("div.x-axis", *labels), style=_ONLY_WITH_STYLES)


def _drawing(height: int, shapes: Iterable[Html], **attributes: str) -> Html:
    box = f"0 0 {WIDTH} {height}"
    return tag("svg", *shapes, viewBox=box, preserveAspectRatio="none", **attributes)


def _thin(points: Sequence[Point], limit: int) -> Sequence[Point]:
    """At most about `limit` points, keeping each stretch's extremes so that spikes show."""
    if len(points) <= limit:
        return points
    stride = math.ceil(2 * len(points) / limit)
    if limit < 40:  # In such a crowd no spike could be seen, and looking for them takes long.
        return [*points[: -1 : stride // 2], points[-1]]
    kept = [points[0]]
    for start in range(0, len(points), stride):
        stretch = points[start : start + stride]
        kept += sorted({min(stretch, key=itemgetter(1)), max(stretch, key=itemgetter(1))})
    return [*kept, points[-1]]


def _finite_runs(points: Sequence[Point]) -> list[list[Point]]:
    runs: list[list[Point]] = [[]]
    for point in points:
        if math.isfinite(point[1]):
            runs[-1].append(point)
        else:
            runs.append([])
    return [run for run in runs if run]
