"""Snapshots in, text, HTML and figures out."""

import io
import math
import os
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from matplotlib import font_manager

from mpnb.status import (
    Curve,
    JobStatus,
    SharedBlock,
    SharedMemory,
    Span,
    Status,
    Track,
    WorkerStatus,
)
from mpnb.widgets import charts, panels, plain, text, timeline
from mpnb.widgets.markup import style_sheet
from mpnb.widgets.scene import KEPT_SOURCES, Recorder, Usage, scene_of

HOSTILE = '<img src=x onerror="alert(1)"> & $\\frac{$'


@pytest.fixture(scope="module", autouse=True)
def closed_fonts(no_leaks):
    yield
    font_manager._get_font.cache_clear()  # Their open files would count as leaks.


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


@pytest.mark.parametrize(
    ("formatter", "value", "expected"),
    [
        (text.size, 0, "0 B"),
        (text.size, 1536, "1.5 KiB"),
        (text.size, 1023 * 1024, "0.999 MiB"),
        (text.size, 64 << 20, "64 MiB"),
        (text.duration, 0.25, "250 ms"),
        (text.duration, 0.9999, "1.0 s"),
        (text.duration, 59.7, "1 min 00 s"),
        (text.duration, 7500, "2 h 05 min"),
        (text.rate, 12_500, "12.5k/s"),
        (text.rate, 0.1, "6/min"),
        (text.number, 999.7, "1k"),
        (text.number, -0.031416, "-0.0314"),
        (text.number, math.nan, "nan"),
    ],
)
def test_formats(formatter, value, expected):
    assert formatter(value) == expected


def test_clip_leaves_no_control_characters():
    assert text.clip("a\n  b\x1b[2Jcdefgh", 9) == "a b?[2Jc…"


def test_progress_has_counts_rate_and_time_left():
    shown = words(panels.overview(scene_of(status(job(failed=5)))))
    assert "20 / 100 · 2 running · 5 failed · 2.5/s · 30 s left" in shown


def test_an_unknown_length_promises_no_time_left():
    shown = words(panels.overview(scene_of(status(job(total=None)))))
    assert "20 done" in shown
    assert "left" not in shown


def test_ranks_run_side_by_side_so_they_have_no_rate():
    shown = words(panels.overview(scene_of(status(job(kind="spawn", total=4, done=2)))))
    assert "2 ranks" in shown
    assert "2 / 4 · 2 running" in shown
    assert "left" not in shown


def test_an_empty_job_and_an_unused_pool_draw():
    assert "0 / 0" in words(panels.summary(scene_of(status(finished(0, total=0, done=0)))))
    assert "idle" in words(panels.summary(scene_of(status())))


def test_users_text_stays_text_everywhere():
    worker = WorkerStatus(
        0,
        1,
        "dead",
        host=HOSTILE,
        device=HOSTILE,
        item_repr=HOSTILE,
        last_error=HOSTILE,
        tracks=(Track(HOSTILE, 1, 2),),
        curves=(Curve(HOSTILE, ((0, 1), (1, 2))),),
    )
    snapshot = replace(status(job(name=HOSTILE), workers=[worker]), title=HOSTILE)
    memory = SharedMemory((SharedBlock(HOSTILE, (1,), HOSTILE, 4, ()),), 0, 0, 100)
    root = parse(panels.summary(replace(scene_of(snapshot), memory=memory)))
    assert root.find(".//img") is None
    assert not any("onerror" in element.attrib for element in root.iter())
    assert HOSTILE in "".join(root.itertext())
    assert all(piece.count("$") < 2 for piece in root.itertext())  # Or MathJax would typeset it.


def test_the_table_has_a_column_for_each_thing_that_is_known():
    busy = WorkerStatus(0, 7, "running", item=3, item_repr="'x'", item_seconds=1.5, items_done=9)
    scene = replace(scene_of(status(job(), workers=[busy])), usage={7: Usage(0.5, 2 << 20)})

    def table(scene):
        head, row = parse(panels.workers(scene)).iter("tr")
        return {h.text: "".join(cell.itertext()) for h, cell in zip(head, row, strict=True)}

    assert table(scene) == {
        "#": "0",
        "PID": "7",
        "State": "● running",
        "Item": "#3 'x'",
        "For": "1.5 s",
        "Done": "9",
        "CPU": "50%",
        "Own memory": "2 MiB",
        "Device": "cpu",
        "Restarts": "0",
    }
    remote = table(replace(scene, workers=(replace(busy, host="node1", gpu_bytes=1 << 30),)))
    assert (remote["Host"], remote["GPU memory"]) == ("node1", "1 GiB")
    assert "CPU" not in remote  # Pid 7 on this machine is some other process.


def test_an_old_error_stays_out_of_the_overview():
    worker = WorkerStatus(0, 1, "running", last_error="ValueError: old")
    assert "old" not in words(panels.overview(scene_of(status(job(), workers=[worker]))))
    failing = status(job(), workers=[worker], spans=[Span(0, 0, 0, 1, 1, 2, "failed")])
    assert "ValueError: old" in words(panels.overview(scene_of(failing)))


def test_blocks_name_their_holders():
    block = SharedBlock("X", (3, 4), "torch.float32", 48, (os.getpid(), 1001, 1))
    scene = replace(scene_of(status(job())), memory=SharedMemory((block,), 0, 1024, 1 << 30))
    shown = words(panels.memory(scene))
    assert "48 B in 1 block · 1 KiB kept for reuse · 1 GiB available" in shown
    assert "X3 × 4float3248 Bhere + worker 1 + 1 other" in shown


def test_the_size_of_a_view_is_bounded():
    curve = Curve("loss", tuple((step / 500, math.sin(step)) for step in range(5000)))
    workers = [WorkerStatus(index, index + 1, "running", curves=(curve,)) for index in range(64)]
    spans = [Span(n % 64, 0, n, 1, n / 5000, (n + 60) / 5000, "done") for n in range(50_000)]
    jobs = [finished(n, name=f"f{n}") for n in range(500)]
    assert len(panels.summary(scene_of(status(*jobs, workers=workers, spans=spans)))) < 200_000


def test_a_chart_keeps_spikes_and_breaks_at_nan():
    points = [(float(x), 0.0) for x in range(10_000)]
    points[4321] = (4321.0, 77.0)
    assert "77" in words(charts.line_chart("loss", [charts.Series("0", points)]))

    broken = charts.Series("0", [(0, 1), (1, 2), (2, math.nan), (3, math.inf), (4, 1)])
    path = parse(charts.line_chart("loss", [broken])).find(".//path").get("d")
    assert path == "M0 200 250 0h0M1000 200h0"


def test_the_live_timeline_has_a_bar_per_batch():
    spans = [Span(0, 0, n, 2, n, n + 1, "done") for n in range(5)] + [
        Span(1, 0, 9, 1, 0, 5, "died")
    ]
    paths = {p.get("class"): p.get("d") for p in parse(charts.lanes([0, 1], spans, 0)).iter("path")}
    assert paths["mp-span-done"].count("M") == 5
    assert "mp-span-failed" in paths


def test_calls_to_one_function_add_up_after_the_source_forgets_them():
    recorder = Recorder()
    for newest in range(1, 100):
        recorder.record("pool", status(finished(newest - 1), finished(newest)))
    scene = recorder.scene()
    assert plain.describe(scene).startswith("Pool: done\nfit (map × 100) 10,000 / 10,000")
    assert not scene.missed_calls


def test_calls_that_were_never_seen_are_owned_up_to():
    recorder = Recorder()
    recorder.record("pool", status(finished(0), job(1)))
    recorder.record("pool", status(finished(50), finished(51)))
    assert recorder.scene().state == "done"
    assert "lower bounds" in words(panels.overview(recorder.scene()))


def test_a_pause_between_calls_does_not_count_in_the_time_left():
    again = job(1, started=3600.0, done=0)
    (row,) = scene_of(status(finished(0), again, time=3600.0)).progress
    assert row.pace == ["100/s", "1 s left"]


def test_other_cells_jobs_are_left_out():
    recorder = Recorder(since=5)
    recorder.until = 8
    jobs = job(0, name="before"), finished(1, started=6), job(2, name="after", started=9)
    assert not recorder.record("pool", status(*jobs))
    assert [row.name for row in recorder.scene().progress] == ["fit"]


def test_processes_get_a_lane_each_and_a_pool_gives_way_to_the_next():
    processes, pools = Recorder(), Recorder()
    for n in range(3):
        span = Span(0, 0, 0, 1, 2 * n, 2 * n + 1, "done")
        processes.record(n, status(finished(0, started=2 * n), workers=1, spans=[span]))
        pools.record(n, status(finished(0, started=2 * n), workers=4))
    assert [span.worker for span in processes.scene().spans] == [0, 1, 2]
    assert len(pools.scene().workers) == 4


def test_retired_sources_still_count():
    recorder, sources = Recorder(), range(KEPT_SOURCES + 10)
    for source in sources:
        recorder.record(source, status(finished(0), workers=1))
    assert recorder.retire(sources) == list(range(10))
    scene = recorder.scene()
    assert (len(scene.workers), scene.progress[0].calls) == (KEPT_SOURCES, len(sources))


def test_the_figure_shows_batches_and_idle_workers():
    spans = [Span(0, 0, 0, 2, 0, 2, "done"), Span(0, 0, 4, 1, 2, 4, "done")]
    spans.append(Span(1, 0, 2, 2, 0, 1, "died"))
    figure = timeline(replace(status(job(name=HOSTILE[-9:]), workers=3, spans=spans), title="$^$"))
    figure.savefig(io.BytesIO(), format="png")  # Broken mathtext would raise here.
    axes = figure.axes[0]
    assert [label.get_text() for label in axes.texts] == ["0–1", "4"]
    shares = [label.get_text() for label in axes.child_axes[0].get_yticklabels()]
    assert shares == ["100% busy", "25% busy", "0% busy"]


def test_the_figure_of_an_unused_pool_says_so():
    assert [label.get_text() for label in timeline(status()).axes[0].texts] == ["No work yet"]
