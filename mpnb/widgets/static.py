"""Outputs that need no kernel once they are shown, as HTML with a plain-text twin."""

from dataclasses import replace

from mpnb.status import SharedMemory, Status
from mpnb.widgets import details, panels, plain
from mpnb.widgets.markup import card
from mpnb.widgets.meters import Meters
from mpnb.widgets.scene import Scene, scene_of

Bundle = dict[str, str]


def status_bundle(status: Status) -> Bundle:
    scene = Meters().measure(scene_of(status), final=True)
    return {
        "text/html": panels.summary(scene, expanded=True),
        "text/plain": f"{plain.describe(scene)}\n{plain.describe_workers(scene)}",
    }


def memory_bundle(memory: SharedMemory, status: Status | None) -> Bundle:
    """`status` lets the holders of each block be named as workers."""
    scene = replace(scene_of(status) if status else Scene(""), memory=memory)
    return {"text/html": card(details.memory(scene)), "text/plain": plain.describe_memory(memory)}
