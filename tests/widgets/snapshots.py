"""Made-up snapshots, and reading the HTML that is drawn from them."""

from dataclasses import replace
from xml.etree import ElementTree

from mpnb.status import Curve, ItemStatus, JobStatus, Status, WorkerStatus
from mpnb.widgets.markup import style_sheet


def item(index, *values, error=None, name="loss", **arguments):
    """The later the item, the earlier it failed."""
    curves = (Curve(name, tuple(enumerate(values))),) if values else ()
    named = tuple((key, repr(value)) for key, value in arguments.items())
    return ItemStatus(index, "failed" if error else "done", named, 1.5, 0, error, -index, curves)


def job(id=0, **changes):
    return replace(
        JobStatus(id, "fit", "map", "running", 100, 20, 0, 2, 0.0, None, False), **changes
    )


def finished(id, started=0.0, **changes):
    ended = {"state": "done", "done": 100, "running": 0, "finished": started + 1}
    return job(id, started=started, **{**ended, **changes})


def status(*jobs, workers=2, spans=(), time=10.0):
    if isinstance(workers, int):
        workers = [WorkerStatus(index, 1000 + index, "running") for index in range(workers)]
    return Status("Pool", time, tuple(workers), jobs, tuple(spans))


def parse(html):
    return ElementTree.fromstring(f"<root>{html.replace(style_sheet(), '')}</root>")


def words(html):
    return "".join(parse(html).itertext())


def of_class(html, name):
    return [each for each in parse(html).iter() if f"mp-{name}" in each.get("class", "").split()]


def texts(html, name):
    return ["".join(each.itertext()).strip() for each in of_class(html, name)]


def rows(html):
    head, *body = (["".join(cell.itertext()) for cell in row] for row in parse(html).iter("tr"))
    return [dict(zip(head, row, strict=True)) for row in body]
