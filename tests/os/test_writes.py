"""A watched range is reported untouched only if it is."""

import ctypes
import mmap
import os
import threading

import numpy as np
import pytest
import torch

from mpnb._os import writes

SIZE = 8 << 20


def watch(array):
    found = writes.watch(array.ctypes.data, array.nbytes)
    if found is None:
        pytest.skip("this kernel does not track writes")
    return found


def in_a_thread(array):
    thread = threading.Thread(target=array.__setitem__, args=(SIZE // 2, 7))
    thread.start()
    thread.join()


def by_a_system_call(array):
    with open("/dev/zero", "rb", buffering=0) as file:
        file.readinto(array[SIZE // 2 :][:100])


def after_a_fork(array):
    if not (pid := os.fork()):
        os._exit(0)
    os.waitpid(pid, 0)
    array[SIZE // 2] = 7


def by_dropping_pages(array):
    page = ctypes.c_void_p((array.ctypes.data + SIZE // 2) & -mmap.PAGESIZE)
    ctypes.CDLL(None).madvise(page, mmap.PAGESIZE, mmap.MADV_DONTNEED)
    assert not array.all()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize(
    "make", [np.ones, lambda *args: torch.ones(SIZE, dtype=torch.uint8).numpy()]
)
@pytest.mark.parametrize("write", [in_a_thread, by_a_system_call, after_a_fork, by_dropping_pages])
def test_every_kind_of_write_is_seen(make, write):
    array = make(SIZE, np.uint8)
    watched = watch(array)
    assert array.sum() == SIZE and watched.is_untouched() and watched.is_untouched()
    write(array)
    assert not watched.is_untouched() and not watched.is_untouched()


def test_memory_that_other_processes_can_write_is_never_trusted():
    array = np.frombuffer(mmap.mmap(-1, SIZE), np.uint8)
    array[:] = 1
    assert not watch(array).is_untouched()


def test_overlapping_ranges_do_not_hide_writes_from_each_other():
    array = np.ones(SIZE, np.uint8)
    whole = watch(array)
    array[SIZE // 2] = 7
    assert writes.watch(array.ctypes.data + SIZE // 4, SIZE // 2) is None
    assert not whole.is_untouched()


def test_a_range_that_is_mapped_anew_is_not_untouched():
    memory = mmap.mmap(-1, SIZE, flags=mmap.MAP_PRIVATE)
    array = np.frombuffer(memory, np.uint8)
    array[:] = 1
    watched = watch(array)
    assert watched.is_untouched()
    fixed = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x10
    ctypes.CDLL(None).mmap(ctypes.c_void_p(array.ctypes.data), SIZE, 3, fixed, -1, ctypes.c_long(0))
    assert not watched.is_untouched()
