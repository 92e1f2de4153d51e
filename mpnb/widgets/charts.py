"""Charts as inline SVG. Shapes stretch to any width; labels are HTML, so that they don't."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from mpnb.status import Span
from mpnb.widgets import text
from mpnb.widgets.markup import Html, tag

WIDTH, HEIGHT = 1000, 200  # Of the drawing's own coordinates.
COLOURS = 8  # The style sheet's mp-c0 to mp-c7, each with a dash pattern of its own.
MAX_POINTS = 2400  # In one chart.
MAX_BARS = 2400  # In one timeline, roughly.
# An untrusted notebook loses the SVG and the style sheet, and would show only stray labels.
_ONLY_WITH_STYLES = "display:none"

Point = tuple[float, float]


class Series(NamedTuple):
    label: str
    points: Sequence[Point]
    colour: int = 0


def line_chart(
    title: str,
    series: Sequence[Series],
    *,
    note: str = "",
    format_x: Callable[[float], str] = text.duration,
    format_y: Callable[[float], str] = text.number,
    area: bool = False,
    top: float = -math.inf,
    marks: Iterable[float] = (),
) -> Html:
    """Lines on shared axes, with a legend for two to eight of them. NaN leaves a gap.

    With `area`, the lines are filled and the vertical axis starts at zero. That axis reaches
    at least `top`. A dotted upright line is drawn at each x in `marks`.
    """
    limit = max(MAX_POINTS // max(len(series), 8), 16)
    series = [each._replace(points=_thin(each.points, limit)) for each in series]
    xs = [x for each in series for x, _ in each.points] or [0.0]
    ys = [y for each in series for _, y in each.points if math.isfinite(y)] or [0.0]
    left, right, low, high = min(xs), max(xs), 0.0 if area else min(ys), max(*ys, top)
    left = _from_zero_if_near(left, right)

    def place(point: Point) -> str:
        across, up = _fraction(point[0], left, right), _fraction(point[1], low, high)
        return f"{across * WIDTH:.0f} {(1 - up) * HEIGHT:.0f}"

    uprights = "".join(f"M{_fraction(x, left, right) * WIDTH:.0f} 0V{HEIGHT}" for x in marks)
    shapes = [tag("path.mark", d=uprights)] if uprights else []
    for _, points, colour in series:
        runs = [[place(point) for point in run] for run in _finite_runs(points)]
        # "h0" gives a lone point a length, so that it is drawn as a dot.
        line = "".join(f"M{' '.join(run)}h0" for run in runs)
        if area:
            under = "".join(f"M{' '.join(run)}V{HEIGHT}H{run[0].split()[0]}z" for run in runs)
            shapes.append(tag(f"path.area.c{colour % COLOURS}", d=under))
        shapes.append(tag(f"path.line.c{colour % COLOURS}", d=line))
    return tag(
        "div.chart",
        tag("div.caption", tag("b", title), " ", tag("span.muted", note), _series_legend(series)),
        _frame(
            tag("div.y-axis", tag("span", format_y(high)), " ", tag("span", format_y(low))),
            _drawing(title, HEIGHT, shapes),
            [format_x(left), format_x(right)],
        ),
    )


def lanes(workers: Sequence[int], spans: Sequence[Span], origin: float) -> Html:
    """A timeline with a lane per worker and a bar per batch. Times count from `origin`."""
    right = max(span.end for span in spans) - origin
    left = _from_zero_if_near(max(min(span.start for span in spans) - origin, 0), right)
    pitch = 20 if len(workers) <= 8 else max(160 // len(workers), 4)
    gap = 4 if pitch > 8 else 1
    finest = max(3, WIDTH * len(workers) // MAX_BARS)

    rows = {worker: row for row, worker in enumerate(workers)}
    bars: dict[tuple[str, int], list[list[float]]] = {}
    for span in spans:
        if span.worker in rows:
            start = _fraction(span.start - origin, left, right) * WIDTH
            end = _fraction(span.end - origin, left, right) * WIDTH
            outcome = "failed" if span.outcome == "died" else span.outcome
            lane = bars.setdefault((outcome, rows[span.worker]), [])
            # Bars too thin to tell apart become one.
            if lane and start >= lane[-1][0] and end - lane[-1][1] < finest:
                lane[-1][1] = max(end, lane[-1][1])
            else:
                lane.append([start, end])

    paths = dict.fromkeys(("done", "running", "failed"), "")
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
        for worker in workers[::every]
    ]
    height = pitch * len(workers)
    return _frame(
        tag("div.y-axis.lanes", *labels, style=f"height:{height}px"),
        _drawing(
            "Timeline",
            height,
            [tag(f"path.span-{outcome}", d=path) for outcome, path in paths.items() if path],
            style=f"height:{height}px;stroke-width:{int(pitch > 8)}",
        ),
        [text.duration(left + (right - left) * step / 4) for step in range(5)],
    )


def legend(keys: Iterable[Html]) -> Html:
    return tag("span.legend", *keys, style=_ONLY_WITH_STYLES)


def _from_zero_if_near(low: float, high: float) -> float:
    return 0 if 0 < low < high / 10 else low


def _box(x: float, y: float, width: float, height: float) -> str:
    return f"M{x:.1f} {y:.1f}h{width:.1f}v{height:.1f}h-{width:.1f}z"


def _frame(y_axis: Html, drawing: Html, x_labels: Iterable[str]) -> Html:
    x_axis = tag("div.x-axis", *(tag("span", f"{label} ") for label in x_labels))
    return tag("div.axes", y_axis, drawing, x_axis, style=_ONLY_WITH_STYLES)


def _drawing(label: str, height: int, shapes: Iterable[Html], **attributes: str) -> Html:
    box = f"0 0 {WIDTH} {height}"
    return tag(
        "svg.plot",
        *shapes,
        viewBox=box,
        preserveAspectRatio="none",
        role="img",
        aria_label=label,
        **attributes,
    )


def _series_legend(series: Sequence[Series]) -> Html:
    if not 1 < len(series) <= COLOURS:
        return Html()
    keys = (
        tag("span", tag("svg.key", tag(f"path.line.c{colour % COLOURS}", d="M1 4h20")), label, " ")
        for label, _, colour in series
    )
    return legend(keys)


def _fraction(value: float, low: float, high: float) -> float:
    # Halved, so that the range of two huge values doesn't overflow.
    return max((value / 2 - low / 2) / (high / 2 - low / 2), 0) if high / 2 > low / 2 else 0


def _thin(points: Sequence[Point], limit: int) -> Sequence[Point]:
    """At most about `limit` points, keeping each stretch's extremes so that spikes show."""
    if len(points) <= limit:
        return points
    stride = math.ceil(2 * len(points) / limit)
    kept = [points[0]]
    for start in range(0, len(points), stride):
        stretch = points[start : start + stride]
        kept += sorted({min(stretch, key=_height), max(stretch, key=_height)})
    return [*kept, points[-1]]


def _height(point: Point) -> float:
    return point[1]


def _finite_runs(points: Sequence[Point]) -> list[list[Point]]:
    runs: list[list[Point]] = [[]]
    for point in points:
        if math.isfinite(point[1]):
            runs[-1].append(point)
        else:
            runs.append([])
    return [run for run in runs if run]
