"""Types at a real kernel's prompts."""

from tests.support import without_colours


def next_prompt(kernel, cell):
    kernel.wait(lambda: kernel.client.stdin_channel.msg_ready() or cell.idle)
    assert not cell.idle, cell.stdout + cell.stderr + cell.traceback
    request = kernel.client.get_stdin_msg()
    assert request["parent_header"]["msg_id"] == cell.id
    return request["content"]["prompt"]


def converse(kernel, source, *lines):
    """Run a cell, and answer each of its prompts with the next line."""
    cell = kernel.start(source)
    for line in lines:
        next_prompt(kernel, cell)
        kernel.client.input(line)
    return kernel.finish(cell)


def post_mortem(kernel, *lines):
    return without_colours(converse(kernel, "%debug", *lines, "q").stdout)
