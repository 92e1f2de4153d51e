"""macOS, imitated: its frameworks abort a process that was forked after they were loaded."""

import os

from tests.support import is_gone, run_script, wait_until

FRAMEWORK = """
import os

def use(loaded_in=os.getpid()):
    if os.getpid() != loaded_in:
        os._exit(134)
    return "used"
"""


def test_children_can_use_what_a_fork_would_break(tmp_path):
    # Loaded before any of mpnb, as the frameworks that Python itself links to are.
    (tmp_path / "sitecustomize.py").write_text(FRAMEWORK)
    done = run_script(
        tmp_path,
        """
        import os, sys, time, torch, mpnb
        from mpnb._os import forkserver

        def work(total):
            total += 1
            return sys.modules["sitecustomize"].use()

        total = mpnb.share(torch.zeros(()))
        forkserver.FRESH_CHILDREN = True
        pool = mpnb.Pool(1)
        print(pool.apply(work, (total,)), int(total), pool.apply(os.getpid))
        forkserver.FRESH_CHILDREN = False
        child = mpnb.Process(target=work, args=(total,))
        child.start()
        child.join()
        print(child.exitcode, flush=True)
        pool.apply_async(time.sleep, (3600,))
        os._exit(0)
        """,
        MPNB_PORTABLE="1",
        PYTHONPATH=os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")]),
    )
    result, total, worker, forked_exit = done.stdout.split()
    assert (result, total, forked_exit) == ("used", "1", "134")
    wait_until(lambda: is_gone(int(worker)))
