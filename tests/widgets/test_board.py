"""When a view appears and ends, with a hand-driven source and a screen that only records."""

import queue
import threading
import time
import weakref
from dataclasses import replace

import pytest

from mpnb.status import JobStatus, Status
from mpnb.widgets import polling
from mpnb.widgets.board import Board
from mpnb.widgets.polling import Pacer, poller
from mpnb.widgets.scene import Recorder


class HandDriven:
    def __init__(self):
        self.jobs = ()

    def start(self):
        now = time.monotonic()
        self.jobs += (
            JobStatus(len(self.jobs), "f", "map", "running", 1, 0, 0, 1, now, None, True),
        )

    def end(self):
        ended = replace(self.jobs[-1], state="done", done=1, running=0, finished=time.monotonic())
        self.jobs = (*self.jobs[:-1], ended)

    def status(self):
        return Status("Pool", time.monotonic(), (), self.jobs)


class Recording:
    def __init__(self):
        self.calls = queue.SimpleQueue()

    def draw(self, scene, busy):
        self.calls.put(("draw", scene))

    def finish(self, scene):
        self.calls.put(("finish", scene))

    def next(self, wanted):
        while (call := self.calls.get())[0] != wanted:
            pass
        return call[1]


@pytest.fixture
def screen():
    return Recording()


@pytest.fixture
def board(screen):
    yield Board(lambda cell: screen, Recorder())
    for thread in threading.enumerate():
        if thread.name == "mpnb-views":
            thread.join()  # It ends by itself once nothing is watched.


def end_cell(board):
    board.seal()
    poller.poll_now(board)


def submit(board, source, force=False):
    source.start()
    board.submit(source, force)


def test_brief_work_shows_nothing(board, screen):
    source = HandDriven()
    source.start()
    source.end()
    board.submit(source, False)
    end_cell(board)
    assert screen.calls.empty()


def test_brief_work_that_fails_in_the_background_shows(board, screen):
    source = HandDriven()
    source.start()
    source.end()
    source.jobs = (replace(source.jobs[0], state="failed", done=0, failed=1),)
    board.submit(source, False)
    end_cell(board)
    assert screen.next("finish").state == "failed"


def test_forced_work_has_its_summary_by_the_end_of_the_cell(board, screen):
    source = HandDriven()
    source.start()
    source.end()
    board.submit(source, True)
    end_cell(board)
    calls = [screen.calls.get_nowait()[0] for _ in range(screen.calls.qsize())]
    assert calls[-1] == "finish"
    assert calls.count("finish") == 1


def test_long_work_appears_and_outlives_its_cell(board, screen):
    source = HandDriven()
    submit(board, source)
    end_cell(board)
    assert screen.next("draw").seconds > 0.4
    source.end()
    assert screen.next("finish").state == "done"


def test_more_work_in_the_same_cell_brings_the_view_back(board, screen):
    source = HandDriven()
    submit(board, source, force=True)
    source.end()
    screen.next("finish")
    submit(board, source)
    assert screen.next("draw").state == "running"
    source.end()
    end_cell(board)
    assert screen.next("finish").progress[0].calls == 2


def test_a_source_is_held_for_its_last_snapshot_and_no_longer(board, screen):
    source = HandDriven()
    submit(board, source, force=True)
    screen.next("draw")
    gone = threading.Event()
    weakref.finalize(source, gone.set)
    source.end()
    del source
    gone.wait()
    end_cell(board)
    assert screen.next("finish").progress[0].done == 1


def test_a_broken_view_is_reported_once(board, screen, monkeypatch):
    reports = queue.SimpleQueue()
    monkeypatch.setattr(polling.log, "exception", reports.put)
    screen.draw = screen.finish = lambda *_: 1 / 0
    source = HandDriven()
    submit(board, source, force=True)
    assert "The work itself goes on" in reports.get()
    submit(board, source)
    end_cell(board)
    assert reports.empty()


def test_a_costly_view_is_drawn_less_often(monkeypatch):
    class Clock:
        now = 0.0
        monotonic = thread_time = lambda self: self.now

    monkeypatch.setattr(polling, "time", clock := Clock())
    pacer = Pacer(share=0.01)
    for _ in range(3):
        with pacer.refreshing():
            clock.now += 0.01
    clock.now += 0.9
    assert not pacer.due
    clock.now += 0.2
    assert pacer.due
