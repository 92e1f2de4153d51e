"""A scene as plain text, for terminals and for whatever can't show HTML."""

from mpnb.status import SharedMemory
from mpnb.widgets import items, text
from mpnb.widgets.scene import Progress, Scene

BAR_WIDTH = 20


def describe(scene: Scene) -> str:
    lines = [f"{scene.title}: {scene.state}", *map(progress_line, scene.progress)]
    for message, runs in list(items.failures(scene).items())[: items.MAX_ERRORS]:
        more = f" and {len(runs) - 1:,} more" if len(runs) > 1 else ""
        lines.append(f"{text.clip(runs[0].name, 60)}{more}: {text.clip(message, 200)}")
    return "\n".join(lines)


def progress_line(row: Progress) -> str:
    head = f"{text.clip(row.name, 30)} ({row.label})"
    if row.state == "running" and row.total:
        filled = BAR_WIDTH * (row.done + row.failed) // row.total
        head += f" [{'#' * filled:-<{BAR_WIDTH}}]"
    facts = [row.count]
    if row.failed:
        facts.append(f"{row.failed:,} failed")
    if row.unfinished:
        facts.append(row.unfinished)
    return f"{head} {', '.join(facts + row.pace)}"


def describe_workers(scene: Scene) -> str:
    return "\n".join(
        f"{noun} {each.index} (pid {each.pid}): {each.state}, {each.items_done:,} done"
        for noun, each, *_ in scene.lanes
    )


def memory_totals(memory: SharedMemory) -> list[str]:
    facts = [f"{text.size(memory.total_bytes)} in {text.plural(len(memory.blocks), 'block')}"]
    if memory.transfer_bytes:
        facts.append(f"{text.size(memory.transfer_bytes)} in transfer")
    if memory.spare_bytes:
        facts.append(f"{text.size(memory.spare_bytes)} kept for reuse")
    return [*facts, f"{text.size(memory.available_bytes)} available"]


def describe_memory(memory: SharedMemory) -> str:
    blocks = (
        f"{block.name or 'unnamed'}: {text.size(block.nbytes)}"
        + ("" if block.shape is None else f", {block.shape}, {block.dtype}")
        for block in memory.blocks
    )
    return "\n".join([f"Shared memory: {', '.join(memory_totals(memory))}", *blocks])
