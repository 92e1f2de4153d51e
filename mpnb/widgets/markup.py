"""Building HTML in which users' text stays text."""

import functools
import html
import re
from collections.abc import Iterable
from importlib import resources


class Html(str):
    """Markup that `tag` made. Any other string is escaped on its way in."""


def escape(text: str) -> str:
    # Jupyter would typeset what lies between two dollar signs, unless they are in separate nodes.
    return re.sub(r"\$|\\(?=[(\[]|begin)", r"<span>\g<0></span>", html.escape(text))


def join(parts: Iterable[str]) -> Html:
    return Html("".join(part if isinstance(part, Html) else escape(part) for part in parts))


def tag(selector: str, *children: str, **attributes: object) -> Html:
    """`tag("td.num.wide", "a < b")` is `<td class="mp-num mp-wide">a &lt; b</td>`."""
    opening, name = _parse(selector)
    for key, value in attributes.items():
        opening += f' {key.replace("_", "-")}="{html.escape(str(value))}"'
    return Html(f"<{opening}>{join(children)}</{name}>")


def card(*children: str) -> Html:
    """A whole output: the frame, with the style sheet that its contents need."""
    return tag("div.card", style_sheet(), *children)


@functools.cache
def style_sheet() -> Html:
    """The `<style>` element. It applies inside any element or widget of class `mp-card`."""
    css = resources.files("mpnb.widgets").joinpath("style.css").read_text(encoding="utf-8")
    return tag("style", Html(" ".join(re.sub(r"/\*.*?\*/", "", css, flags=re.DOTALL).split())))


@functools.cache
def _parse(selector: str) -> tuple[str, str]:
    name, *classes = selector.split(".")
    listed = " ".join(f"mp-{each}" for each in classes)
    return (f'{name} class="{listed}"' if classes else name), name
