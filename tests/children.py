"""Helpers for tests that start a `Process`."""

import mpnb


def start(target, *args):
    process = mpnb.Process(target=target, args=args)
    process.start()
    return process


def finish(*processes):
    for process in processes:
        process.join()
        assert process.exitcode == 0
