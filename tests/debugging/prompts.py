"""Types at a real kernel's prompts."""

import contextlib
import queue

from tests.support import without_colours


def next_prompt(kernel, cell):
    def is_prompting():
        assert not cell.idle, cell.stdout + cell.stderr + cell.traceback
        with contextlib.suppress(queue.Empty):
            assert kernel.client.get_stdin_msg(timeout=0)["parent_header"]["msg_id"] == cell.id
            return True
        return False

    kernel.wait(is_prompting)


def converse(kernel, source, *lines):
    """Run a cell, and answer each of its prompts with the next line."""
    cell = kernel.start(source)
    for line in lines:
        next_prompt(kernel, cell)
        kernel.client.input(line)
    return kernel.finish(cell)


def post_mortem(kernel, *lines):
    return without_colours(converse(kernel, "%debug", *lines, "q").stdout)
