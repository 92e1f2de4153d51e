"""`breakpoint()` outside a notebook."""

import io
import os
import pty
import subprocess
import sys
import textwrap
import threading

from tests.support import user_environment


def stops(x):
    breakpoint()
    return x


def stops_in_threads(count):
    threads = [threading.Thread(target=stops, args=(i,)) for i in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def test_the_prompt_changes_the_childs_own_variables(make_pool, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("x *= 10\nc\n" * 3))
    assert make_pool(2).map(stops, [1, 2, 3]) == [10, 20, 30]


def test_a_childs_threads_take_turns(pool, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO("y = x + 70\np y\nc\n" * 2))
    pool.apply(stops_in_threads, (2,))
    shown = capsys.readouterr().out
    assert "(Pdb) 70\n" in shown
    assert "(Pdb) 71\n" in shown


def test_the_progress_line_keeps_off_the_prompt(tmp_path):
    source = """
        import mpnb

        def task(x):
            breakpoint()
            return x

        print("result", mpnb.Pool(1, show=True).map(task, [1]))
    """
    near, far = pty.openpty()
    command, environment = [sys.executable, "-c", textwrap.dedent(source)], user_environment()
    script = subprocess.Popen(command, stdin=far, stdout=far, stderr=far, env=environment)
    os.close(far)
    seen = ""

    def read_until(text):
        nonlocal seen
        while text not in seen:
            seen += os.read(near, 1024).decode()

    try:
        read_until("(Pdb) ")
        os.write(near, b"import time; time.sleep(1); x = 5; print('slept'.upper())\n")
        read_until("SLEPT")
        assert "\x1b[K" not in seen.partition("(Pdb) ")[2]
        os.write(near, b"c\n")
        read_until("result [5]")
        assert script.wait() == 0
    finally:
        script.kill()
        os.close(near)
