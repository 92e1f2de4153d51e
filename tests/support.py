"""Helpers for tests: waiting, scripts and a real kernel."""

import contextlib
import os
import queue
import re
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent


def wait_until(condition, timeout=20):
    """Wait for a state that no event announces, and return the condition's value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s"
        time.sleep(0.005)
    return value


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def without_colours(text):
    return re.sub(r"\x1b\[[\d;]*m", "", text)


def user_environment(**more):
    """Without the variables that would hide lost output."""
    hidden = ("PYTHONUNBUFFERED", "PYTEST_CURRENT_TEST")
    return {name: value for name, value in os.environ.items() if name not in hidden} | more


def run_script(folder, source, *, check=True, **environment):
    script = Path(folder, "script.py")
    script.write_text(textwrap.dedent(source))
    done = subprocess.run(
        [sys.executable, script],
        cwd=folder,
        env=user_environment(**environment),
        capture_output=True,
        text=True,
        timeout=110,
    )
    assert not check or done.returncode == 0, done.stderr
    return done


@dataclass
class Cell:
    """One execution, with every message that the kernel has sent for it so far."""

    id: str
    messages: list = field(default_factory=list)
    idle: bool = False

    def contents(self, *kinds):
        return [each["content"] for each in self.messages if each["msg_type"] in kinds]

    def stream(self, name):
        return "".join(each["text"] for each in self.contents("stream") if each["name"] == name)

    @property
    def stdout(self):
        return self.stream("stdout")

    @property
    def stderr(self):
        return self.stream("stderr")

    @property
    def displays(self):
        return [each["data"] for each in self.contents("display_data", "update_display_data")]

    @property
    def result(self):
        return next((each["data"]["text/plain"] for each in self.contents("execute_result")), None)

    @property
    def error(self):
        return next((each["ename"] for each in self.contents("error")), None)

    @property
    def traceback(self):
        lines = [line for each in self.contents("error") for line in each["traceback"]]
        return without_colours("\n".join(lines))


class Kernel:
    """A real ipykernel, on loopback."""

    def __init__(self, folder):
        from jupyter_client.manager import KernelManager

        self.folder = Path(folder)
        self.manager = KernelManager(ip="127.0.0.1")
        self.manager.kernel_spec.argv[0] = sys.executable
        environment = user_environment(IPYTHONDIR=str(self.folder / ".ipython"))
        self.manager.start_kernel(cwd=str(folder), env=environment)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(60)
        self.cells = {}

    @property
    def pid(self):
        return self.manager.provisioner.pid

    def start(self, source):
        cell = Cell(self.client.execute(textwrap.dedent(source).strip(), stop_on_error=False))
        self.cells[cell.id] = cell
        return cell

    def wait(self, condition, timeout=60):
        """Read the kernel's messages until the condition holds."""
        deadline = time.monotonic() + timeout
        while not condition():
            assert time.monotonic() < deadline, f"still false after {timeout} s"
            with contextlib.suppress(queue.Empty):
                message = self.client.get_iopub_msg(timeout=0.05)
                if cell := self.cells.get(message["parent_header"].get("msg_id")):
                    cell.messages.append(message)
                    cell.idle |= message["content"].get("execution_state") == "idle"

    def finish(self, cell, timeout=60):
        self.wait(lambda: cell.idle, timeout)
        return cell

    def run(self, source, *, check=True, timeout=60):
        """Run a cell to its end. With `check`, an error in it fails the test."""
        cell = self.finish(self.start(source), timeout)
        assert not (check and cell.error), cell.traceback + cell.stderr
        return cell

    def interrupt(self):
        self.manager.interrupt_kernel()

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)
        self.client.context.destroy(linger=0)  # jupyter_client 7 leaves that to the collector.


class Flag:
    """A signal between processes through a file, so that it also works on a cluster."""

    def __init__(self, path):
        self.path = Path(path)

    def set(self):
        with self.path.open("a") as file:
            file.write(f"{os.getpid()}\n")

    def pids(self):
        """The processes that have set it, once for each time."""
        return [int(pid) for pid in self.path.read_text().split()] if self.path.exists() else []

    def wait(self, count=1):
        wait_until(lambda: len(self.pids()) >= count, 60)
        return self.pids()

    def set_and_hang(self):
        self.set()
        time.sleep(3600)
