"""Outputs that need no kernel once they are shown, as HTML with a plain-text twin."""

from mpnb.status import SharedMemory, Status
from mpnb.widgets import panels, plain
from mpnb.widgets.markup import card
from mpnb.widgets.meters import Meters
from mpnb.widgets.scene import Scene, scene_of

Bundle = dict[str, str]


def summary_bundle(scene: Scene) -> Bundle:
    return {"text/html": panels.summary(scene), "text/plain": plain.describe(scene)}


def status_bundle(status: Status) -> Bundle:
    scene = Meters().measure(scene_of(status), final=True)
    return {
        "text/html": panels.summary(scene, expanded=True),
        "text/plain": f"{plain.describe(scene)}\n{plain.describe_workers(scene)}",
    }


def memory_bundle(memory: SharedMemory, status: Status | None) -> Bundle:
    """`status` lets the holders of each block be named as workers."""
    scene = Scene("", (), status.workers if status else (), (), memory=memory)
    return {"text/html": card(panels.memory(scene)), "text/plain": plain.describe_memory(memory)}
