"""Numbers and names as short text. Nothing here escapes: that is for whoever writes markup."""

import math


def size(nbytes: float) -> str:
    """1536 -> "1.5 KiB"."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1000:
            return f"{_three_digits(nbytes)} {unit}"
        nbytes /= 1024
    return f"{_three_digits(nbytes)} TiB"


def duration(seconds: float | None) -> str:
    """0.25 -> "250 ms", 2.0 -> "2.0 s", 2 -> "2 s", 75 -> "1 min 15 s"."""
    if seconds is None:
        return ""
    if seconds < 0.0005:
        return "0 s"
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 9.95 and not isinstance(seconds, int):
        return f"{seconds:.1f} s"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes:02} min"
    return f"{minutes} min {seconds:02} s" if minutes else f"{seconds} s"


def rate(per_second: float) -> str:
    """12500 -> "12.5k/s", 0.1 -> "6/min"."""
    for unit, seconds in (("s", 1), ("min", 60)):
        if per_second * seconds >= 1 or not per_second:
            return f"{number(per_second * seconds)}/{unit}"
    return f"{number(per_second * 3600)}/h"


def number(value: float) -> str:
    """Any float in about three digits: 0.031416 -> "0.0314", 1234567 -> "1.23M"."""
    if not math.isfinite(value) or not 1 <= abs(value) < 1e12:
        return f"{value:.3g}"
    for suffix in ("", "k", "M"):
        if abs(value) < 999.5:
            return _three_digits(value) + suffix
        value /= 1000
    return _three_digits(value) + "G"


def plural(count: int, noun: str) -> str:
    ending = "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{'' if count == 1 else ending}"


def clip(text: str, width: int) -> str:
    """One printable line of at most `width` characters."""
    line = " ".join(text.split())
    if len(line) > width:
        line = line[: width - 1] + "…"
    return line if line.isprintable() else "".join(c if c.isprintable() else "?" for c in line)


def _three_digits(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"
