"""Every call that only Linux has, each with a POSIX path beside it."""

import contextlib
import ctypes
import errno
import fcntl
import functools
import math
import mmap
import os
import resource
import select
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# MPNB_PORTABLE=1 takes the POSIX paths on Linux, which is how they are tested.
LINUX = sys.platform == "linux" and not os.environ.get("MPNB_PORTABLE")

MAP_POPULATE = mmap.MAP_POPULATE if LINUX else 0
RECEIVE_FLAGS = int(socket.MSG_CMSG_CLOEXEC) if LINUX else 0
SEND_FLAGS = int(socket.MSG_NOSIGNAL) if LINUX else 0

HUGE_PAGE = 2 << 20

_MADV_COLLAPSE = 25
_HUGE_PAGE_SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_libc = ctypes.CDLL(None, use_errno=True)
_CGROUP = Path("/sys/fs/cgroup")
_MEMBERSHIPS = Path("/proc/self/cgroup")


def memory_file(size: int) -> int:
    """A nameless file of `size` bytes that only this user can open."""
    if LINUX:
        fd: int = _libc.memfd_create(b"mpnb", 1)  # Conda's Python has no `os.memfd_create`.
        if fd < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    else:
        with tempfile.TemporaryFile() as file:
            fd = os.dup(file.fileno())
    try:
        os.fchmod(fd, 0o600)
        os.ftruncate(fd, size)
        if not LINUX:
            # A hole on a full disk would be a SIGBUS later; a write is an error now.
            zeros = bytes(1 << 20)
            for offset in range(0, size, len(zeros)):
                os.pwrite(fd, zeros[: size - offset], offset)
    except BaseException:
        os.close(fd)
        raise
    return fd


def reopen(fd: int) -> int | None:
    """Open the same file again, with locks of its own. None where that can't be done."""
    if not LINUX:
        return None
    try:
        return os.open(f"/proc/self/fd/{fd}", os.O_RDWR)
    except OSError:
        return None


def make_huge(fd: int, offset: int, address: int) -> bool:
    """Put a huge page under a new part of a memory file that is mapped at `address` (Linux 6.1).

    It is twice as quick to fill as small ones, and thirty times as quick to map and unmap.
    """
    os.pwrite(fd, b"\0", offset)  # The kernel refuses a range with no page in it.
    return not _libc.madvise(ctypes.c_void_p(address), ctypes.c_size_t(HUGE_PAGE), _MADV_COLLAPSE)


def prefer_huge_pages(address: int, nbytes: int) -> None:
    """For new memory that is about to be filled, where page faults would be most of the cost."""
    if LINUX and nbytes >= 2 * HUGE_PAGE:
        skip = -address % mmap.PAGESIZE
        start, size = ctypes.c_void_p(address + skip), ctypes.c_size_t(nbytes - skip)
        _libc.madvise(start, size, mmap.MADV_HUGEPAGE)


@functools.cache
def may_use_huge_pages() -> bool:
    """The kernel would grant them even where the administrator has turned them off."""
    try:
        return LINUX and "[never]" not in _HUGE_PAGE_SETTING.read_text()
    except OSError:
        return False


def die_with(lifeline: int) -> None:
    """Have this process group killed when the other end of the pipe closes."""
    if LINUX:
        # The kernel delivers the signal, so it also ends C code that holds the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
        if is_readable(lifeline):
            os.killpg(0, signal.SIGKILL)
        return

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, name="mpnb-lifeline", daemon=True).start()


def is_alive(pid: int) -> bool:
    """False also for a process that has ended and not yet been waited for."""
    import psutil

    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def poller() -> tuple[Any, int]:
    """An object like `select.poll()`, and how many of its time units make a second."""
    return (select.epoll(), 1) if LINUX else (select.poll(), 1000)


def is_readable(fd: int) -> bool:
    poller = select.poll()
    poller.register(fd, select.POLLIN)
    return bool(poller.poll(0))


def buffer_c_output_by_line() -> None:
    """C's stdout holds its text back when it is a pipe."""
    stdout = ctypes.c_void_p.in_dll(_libc, "__stdoutp" if sys.platform == "darwin" else "stdout")
    _libc.setvbuf(stdout, None, 1, 4096)


def mapped_inodes(pid: int) -> set[int]:
    """The files that a process has mapped as shared. Empty where that can't be seen."""
    if not LINUX:
        return set()
    try:
        lines = Path(f"/proc/{pid}/maps").read_bytes().splitlines()
    except OSError:
        return set()
    return {int(line.split()[4]) for line in lines if b" rw-s " in line}


def _cgroup_values(controller: str, *names: str) -> Iterator[list[str]]:
    """The words of these files, joined, in this process's cgroup and each one above it.

    Version 1 has a tree for each controller. Version 2 has one, whose controller is "".
    """
    if not LINUX:
        return
    root = _CGROUP / controller
    folders = [root]
    with contextlib.suppress(OSError):
        for line in _MEMBERSHIPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                folders = [root / part for part in (own, *own.parents)]
    for folder in folders:
        try:
            yield [word for name in names for word in (folder / name).read_text().split()]
        except OSError:
            continue


def usable_cpus() -> int:
    """How many CPUs the affinity mask and the cgroup quota allow."""
    cpus = len(os.sched_getaffinity(0)) if LINUX else os.cpu_count() or 1
    version_1 = _cgroup_values("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    for quota, period in (*_cgroup_values("", "cpu.max"), *version_1):
        if quota not in ("max", "-1"):
            cpus = min(cpus, math.floor(int(quota) / int(period)))
    return max(1, cpus)


def available_memory() -> int:
    """Bytes that can still be used, on the machine and in the cgroup."""
    import psutil

    available = int(psutil.virtual_memory().available)
    for files in (
        ("", "memory.max", "memory.current", "memory.stat"),
        ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "memory.stat"),
    ):
        for limit, used, *words in _cgroup_values(*files):
            if limit != "max":
                stat = dict(zip(words[::2], words[1::2], strict=True))
                # In version 1, only the totals include the groups below.
                names = "inactive_file", "active_file"
                cache = sum(int(stat.get(f"total_{name}") or stat.get(name, "0")) for name in names)
                available = min(available, int(limit) - int(used) + cache)
    return max(0, available)


def raise_descriptor_limit() -> int:
    """Lift the soft limit on open files towards the hard one, and return it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65536 if hard == resource.RLIM_INFINITY else min(hard, 65536)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return wanted
    return wanted if soft == resource.RLIM_INFINITY else soft


def out_of_descriptors() -> OSError:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return OSError(
        errno.EMFILE,
        f"process {os.getpid()} is out of file descriptors (the limit is {limit}); "
        "close some files or raise `ulimit -n`",
    )


def too_many_in_flight() -> OSError:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return OSError(
        errno.EMFILE,
        f"this user has too many file descriptors in unread messages (the limit is {limit}); "
        "read the tensors that wait in queues and pipes, or raise `ulimit -n`",
    )


def descriptor_lost() -> OSError:
    """The kernel drops those that the receiver has no room for, and a sender those it refuses."""
    try:
        os.close(os.open(os.devnull, os.O_RDONLY))
    except OSError:
        return out_of_descriptors()
    return OSError(
        errno.EMFILE,
        f"a message lost its file descriptors: either {out_of_descriptors().strerror}, "
        f"or {too_many_in_flight().strerror}",
    )


@contextlib.contextmanager
def naming_the_descriptor_limit() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.strerror != os.strerror(errno.EMFILE):  # One of those above is left as it is.
            raise
        raise out_of_descriptors() from None
