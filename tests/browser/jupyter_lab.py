"""A real JupyterLab on loopback, and its notebooks in a real browser."""

import json
import secrets
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import nbformat
from playwright.sync_api import Browser, Locator, Page, expect

from tests.support import user_environment, wait_until

PATIENCE = 60  # Seconds. Only a failing test waits this long.
SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},  # Draw cells that are off screen too.
}

expect.set_options(timeout=PATIENCE * 1000)


@dataclass(frozen=True)
class Server:
    url: str
    token: str
    root: Path


@contextmanager
def serve(home: Path) -> Iterator[Server]:
    """Run JupyterLab with no user's settings, and nothing that would call out to the network."""
    for plugin, values in SETTINGS.items():
        path = home / "settings" / "@jupyterlab" / f"{plugin}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = Server(f"http://127.0.0.1:{port}", secrets.token_hex(), home / "notebooks")
    server.root.mkdir()

    folders = {
        "JUPYTER_CONFIG_DIR": "config",
        "JUPYTER_DATA_DIR": "data",
        "JUPYTER_RUNTIME_DIR": "runtime",
        "JUPYTERLAB_SETTINGS_DIR": "settings",
        "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
        "IPYTHONDIR": "ipython",
    }
    paths = {name: str(home / folder) for name, folder in folders.items()}
    environment = user_environment(JUPYTER_TOKEN=server.token, **paths)
    command = [
        *(sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root"),
        *("--ip=127.0.0.1", f"--port={port}", "--ServerApp.port_retries=0"),
        f"--ServerApp.root_dir={server.root}",
        "--LabApp.expose_app_in_browser=True",
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    log = home / "jupyterlab.log"
    with log.open("w") as output:
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
    try:
        wait_until(lambda: _is_listening(port) or process.poll() is not None, PATIENCE)
        assert process.poll() is None, log.read_text()
        yield server
    finally:
        process.terminate()
        process.wait(PATIENCE)


def _is_listening(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


class Lab:
    """One browser tab with one notebook. `folder` is its kernel's working directory."""

    def __init__(self, server: Server, browser: Browser, **page_options: object) -> None:
        self._server = server
        self.folder = server.root / secrets.token_hex(4)
        self.folder.mkdir()
        self.path = self.folder / "notebook.ipynb"
        self.page: Page = browser.new_page(
            **{"viewport": {"width": 1200, "height": 1000}, **page_options}
        )
        self.page.set_default_timeout(PATIENCE * 1000)

    def open(self, *cells: str) -> None:
        """Make a notebook of these cells and open it. Nothing runs yet."""
        kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
        notebook = nbformat.v4.new_notebook(
            cells=[nbformat.v4.new_code_cell(cell) for cell in cells],
            metadata={"kernelspec": kernel},
        )
        nbformat.write(notebook, self.path)
        self._load()

    def run(self, index: int, *, wait: bool = True) -> Locator:
        """Run a cell, to its end unless `wait` is false, and return its output area."""
        self.page.evaluate(
            """async ([index, wait]) => {
                jupyterapp.shell.currentWidget.content.activeCellIndex = index;
                const running = jupyterapp.commands.execute("notebook:run-cell");
                if (wait) await running;
            }""",
            [index, wait],
        )
        return self.output(index)

    def output(self, index: int) -> Locator:
        return self.page.locator(".jp-Notebook .jp-Cell").nth(index).locator(".jp-OutputArea").first

    def command(self, name: str, **arguments: object) -> None:
        """Run one of JupyterLab's commands, such as "notebook:interrupt-kernel"."""
        script = "async ([name, args]) => { await jupyterapp.commands.execute(name, args); }"
        self.page.evaluate(script, [name, arguments])

    def set_theme(self, theme: str) -> None:
        """`theme` is "Light" or "Dark"."""
        self.command("apputils:change-theme", theme=f"JupyterLab {theme}")
        expect(self.page.locator("body")).to_have_attribute(
            "data-jp-theme-name", f"JupyterLab {theme}"
        )
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def reopen(self) -> None:
        """Save, end the kernel and load the page again, as on the next day."""
        self.page.evaluate("() => jupyterapp.shell.currentWidget.context.save()")
        self._end_kernels()
        self._load()

    def reload(self) -> None:
        """Save, and load the page again while the kernel runs on."""
        self.page.evaluate("() => jupyterapp.shell.currentWidget.context.save()")
        self._load()

    def restart_kernel(self) -> None:
        self.page.evaluate(
            "async () => { await jupyterapp.shell.currentWidget.sessionContext.restartKernel(); }"
        )

    def close(self) -> None:
        self._end_kernels()
        self.page.close()

    def _load(self) -> None:
        server, name = self._server, self.folder.name
        notebook = f"{name}/{self.path.name}"
        self.page.goto(f"{server.url}/lab/workspaces/{name}/tree/{notebook}?token={server.token}")
        self.page.wait_for_function(
            """() => {
                const session = window.jupyterapp?.shell.currentWidget?.sessionContext?.session;
                return session?.kernel?.connectionStatus === "connected";
            }"""
        )
        self.page.evaluate(
            """async () => {
                await jupyterapp.restored;
                await jupyterapp.shell.currentWidget.sessionContext.session.kernel.info;
                jupyterapp.shell.collapseLeft();
            }"""
        )
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def _end_kernels(self) -> None:
        self.page.evaluate("() => window.jupyterapp?.serviceManager.sessions.shutdownAll()")
