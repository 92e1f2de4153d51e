"""Snapshots in, text, HTML and figures out."""

import io
import math
import os
from dataclasses import replace

import pytest
from matplotlib import font_manager

from mpnb.status import (
    SharedBlock,
    SharedMemory,
    Span,
    Track,
    WorkerStatus,
)
from mpnb.widgets import charts, details, panels, plain, text, timeline
from mpnb.widgets.scene import KEPT_SOURCES, Recorder, Usage, scene_of
from tests.widgets.snapshots import finished, item, job, parse, rows, status, texts, words

HOSTILE = '<img src=x onerror="alert(1)"> & $\\frac{$'


@pytest.fixture(scope="module", autouse=True)
def closed_fonts(no_leaks):
    yield
    font_manager._get_font.cache_clear()  # Their open files would count as leaks.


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


def test_the_time_left_is_the_truth_for_equal_items():
    """Twenty items of two seconds, on four workers."""
    for now in (2.1, 3.0, 3.9, 4.1, 7.0, 8.5, 9.9):
        done = int(now // 2) * 4
        spans = [Span(n % 4, 0, n, 1, n // 4 * 2, n // 4 * 2 + 2, "done") for n in range(done)]
        spans += [Span(n, 0, done + n, 1, done / 2, now, "running") for n in range(4)]
        scene = scene_of(status(job(total=20, done=done, running=4), spans=spans, time=now))
        assert scene.progress[0].left == pytest.approx(10 - now)
    assert "16 / 20 · 4 running · 1 s left" in words(panels.overview(scene))


def test_the_time_left_of_many_tiny_items_follows_their_rate():
    spans = [Span(0, 0, 0, 500, 5, 6, "done"), Span(0, 0, 500, 500, 9, 10, "running")]
    snapshot = status(job(total=2000, done=500), spans=spans)
    assert scene_of(snapshot).progress[0].left == pytest.approx(15)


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
        "running",
        host=HOSTILE,
        device=HOSTILE,
        item_repr=HOSTILE,
        job=0,
        item=7,
        tracks=(Track(HOSTILE, 1, 2, HOSTILE),),
    )
    listed = [item(n, 1, 2, name=HOSTILE, error=HOSTILE, **{HOSTILE: n * HOSTILE}) for n in (0, 1)]
    failing = job(name=HOSTILE, items=tuple(listed), failed=2)
    snapshot = replace(status(failing, workers=[worker]), title=HOSTILE)
    memory = SharedMemory((SharedBlock(HOSTILE, (1,), HOSTILE, 4, ()),), 0, 0, 100)
    root = parse(panels.summary(replace(scene_of(snapshot), memory=memory)))
    assert root.find(".//img") is None
    assert not any("onerror" in element.attrib for element in root.iter())
    assert HOSTILE in "".join(root.itertext())
    assert all(piece.count("$") < 2 for piece in root.itertext())  # Or MathJax would typeset it.


def test_the_table_has_a_column_for_each_thing_that_is_known():
    busy = WorkerStatus(
        0, 7, "running", job=0, item=3, item_repr="'x'", item_seconds=1.5, items_done=9
    )
    scene = replace(scene_of(status(job(), workers=[busy])), usage={7: Usage(0.5, 2 << 20)})

    assert rows(details.workers(scene))[0] == {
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
    far = scene.lanes[0]._replace(worker=replace(busy, host="node1", gpu_bytes=1 << 30))
    (remote,) = rows(details.workers(replace(scene, lanes=(far,))))
    assert (remote["Host"], remote["GPU memory"]) == ("node1", "1 GiB")
    assert "CPU" not in remote  # Pid 7 on this machine is some other process.


def test_blocks_name_their_holders():
    block = SharedBlock("X", (3, 4), "torch.float32", 48, (os.getpid(), 1001, 1))
    scene = replace(scene_of(status(job())), memory=SharedMemory((block,), 0, 1024, 1 << 30))
    shown = words(details.memory(scene))
    assert "48 B in 1 block · 1 KiB kept for reuse · 1 GiB available" in shown
    assert "X3 × 4float3248 Bhere + worker 1 + 1 other" in shown


def test_the_size_of_a_view_is_bounded():
    workers = [WorkerStatus(index, index + 1, "running") for index in range(64)]
    spans = [Span(n % 64, 0, n, 1, n / 5000, (n + 60) / 5000, "done") for n in range(50_000)]
    jobs = [finished(n, name=f"f{n}") for n in range(500)]
    assert len(panels.summary(scene_of(status(*jobs, workers=workers, spans=spans)))) < 200_000


def test_a_chart_keeps_spikes_and_breaks_at_nan():
    points = [(float(x), 0.0) for x in range(10_000)]
    points[4321] = (4321.0, 80.0)
    assert " 80 " in words(charts.line_chart("loss", [charts.Series("0", points)]))

    broken = charts.Series("0", [(0, 1), (1, 2), (2, math.nan), (3, math.inf), (4, 1)])
    path = parse(charts.line_chart("loss", [broken])).find(".//path").get("d")
    assert path == "M0 200 250 0h0M1000 200h0"


def test_the_live_timeline_has_a_bar_per_batch():
    done = [Span(0, 0, n, 2, n, n + 1, "done") for n in range(5)]
    html = charts.lanes([("0", done), ("1", [Span(1, 0, 9, 1, 0, 5, "died")])], 0)
    paths = {path.get("class"): path.get("d") for path in parse(html).iter("path")}
    assert paths["mp-span-done"].count("M") == 5
    assert "mp-span-failed" in paths


def test_a_job_is_kept_after_its_source_forgets_it():
    recorder = Recorder("a")
    recorder.record("pool", status(finished(0, cell="a")))
    recorder.record("pool", status(finished(1, cell="b")))
    assert plain.describe(recorder.scene()).startswith("Pool: done\nfit (map) 100 / 100")


def test_a_pause_between_calls_is_not_counted():
    (row,) = scene_of(status(finished(0), finished(1, started=3600.0), time=4000.0)).progress
    assert row.pace == ["100/s", "2.0 s"]


def test_other_cells_jobs_errors_and_items_are_left_out():
    other = job(0, name="other", cell="a", failed=1, items=(item(0, 2, 1, error="Old: error"),))
    worker = WorkerStatus(0, 1, "running", job=0, item=0, item_repr="theirs")
    spans = [Span(0, 0, 0, 1, 0, 9, "failed")]
    recorder = Recorder("b")
    assert not recorder.record(
        0, status(other, finished(1, cell="b"), workers=[worker], spans=spans)
    )
    shown = words(panels.summary(recorder.scene()))
    assert "busy with another cell" in shown
    assert not any(word in shown for word in ("other map", "Old", "loss", "theirs", "Timeline"))


def test_work_from_a_cells_earlier_run_shows_while_it_lasts():
    recorder = Recorder("first")
    recorder.cells.append("second")
    recorder.record(0, status(job(0, cell="first"), job(1, cell="second")))
    assert [row.label for row in recorder.scene().progress] == ["map, from an earlier run", "map"]
    recorder.record(
        0, status(finished(0, cell="first", state="cancelled"), finished(1, cell="second"))
    )
    assert recorder.scene().state == "done"


def test_each_source_numbers_its_own_processes():
    recorder = Recorder()
    recorder.record(0, status(job(kind="process"), workers=1))
    recorder.record(1, status(job(kind="spawn"), workers=2))
    tiles = texts(panels.overview(recorder.scene()), "tile")
    assert tiles == ["●Process 0", "●Rank 0", "●Rank 1"]


def test_a_pool_gives_way_to_the_next():
    recorder = Recorder()
    for n in range(3):
        recorder.record(n, status(finished(0, started=2 * n), workers=4))
    assert len(recorder.scene().workers) == 4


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
