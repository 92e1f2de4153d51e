"""Building HTML in which users' text stays text."""

import functools
import html
import itertools
import re
from collections.abc import Iterable, Sequence
from importlib import resources
from typing import NamedTuple

from mpnb.widgets import text

LINKED = 64  # So many rows light up with their curves, and the other way round.
# Every state has a shape as well as a colour.
SIGNS = {
    "waiting": "○",
    "starting": "◌",
    "idle": "○",
    "running": "●",
    "leaving": "◐",
    "exited": "✓",
    "dead": "✕",
    "done": "✓",
    "restored": "↺",
    "failed": "✕",
    "cancelled": "⊘",
}


class Html(str):
    """Markup that `tag` made. Any other string is escaped on its way in."""


class Column(NamedTuple):
    heading: str
    cells: Sequence[str]
    style: str = ""  # Classes: num aligns right, extra goes when narrow, grow takes spare room.


def escape(words: str) -> str:
    # Jupyter would typeset what lies between two dollar signs, unless they are in separate nodes.
    return re.sub(r"\$|\\(?=[(\[]|begin)", r"<span>\g<0></span>", html.escape(words))


def join(parts: Iterable[str]) -> Html:
    return Html("".join(part if isinstance(part, Html) else escape(part) for part in parts))


def tag(selector: str, *children: str, **attributes: object) -> Html:
    """`tag("td.num.wide", "a < b")` is `<td class="mp-num mp-wide">a &lt; b</td>`."""
    opening, name = _parse(selector)
    for key, value in attributes.items():
        opening += f' {key.replace("_", "-")}="{html.escape(str(value))}"'
    return Html(f"<{opening}>{join(children)}</{name}>")


def state(name: str, label: str = "") -> Html:
    return tag(f"span.is-{name}", tag("span.sign", SIGNS[name]), f" {label or name}")


def hover(message: str) -> str:
    """A line, with more of it under the pointer."""
    return message and tag("span", text.clip(message, 200), title=text.clip(message, 500))


def dotted(facts: Iterable[str]) -> Html:
    return Html(" · ".join(tag("span.fact", fact) for fact in facts))


def bar(total: int | None, **parts: int) -> Html:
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


def table(*columns: Column, row_styles: Sequence[str] = ()) -> Html:
    """Columns with nothing in them are left out."""
    filled = [column for column in columns if any(column.cells)]
    head = tag("tr", *(tag(f"th{column.style}", column.heading) for column in filled))
    cells = ([tag(f"td{column.style}", cell) for cell in column.cells] for column in filled)
    rows = itertools.zip_longest(row_styles, zip(*cells, strict=True), fillvalue="")
    body = tag("tbody", *(tag(f"tr{style}", *row) for style, row in rows))
    return tag("table.table", tag("thead", head), body)


def card(*children: str) -> Html:
    """A whole output: the frame, with the style sheet that its contents need."""
    return tag("div.card", style_sheet(), *children)


@functools.cache
def style_sheet() -> Html:
    """The `<style>` element. It applies inside any element or widget of class `mp-card`."""
    css = resources.files("mpnb.widgets").joinpath("style.css").read_text(encoding="utf-8")
    linked = (f".mp-card:has(.mp-k{key}:hover) .mp-k{key}" for key in range(LINKED))
    css += f"{','.join(linked)} {{ --lit: 1; }}"
    return tag("style", Html(" ".join(re.sub(r"/\*.*?\*/", "", css, flags=re.DOTALL).split())))


@functools.cache
def _parse(selector: str) -> tuple[str, str]:
    name, *classes = selector.split(".")
    listed = " ".join(f"mp-{each}" for each in classes)
    return (f'{name} class="{listed}"' if classes else name), name
