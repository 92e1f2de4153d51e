"""The manual's recipes train on two ranks, and end with the weights that one process gets."""

import importlib.util
import re

import pytest

from tests.support import ROOT

SECTIONS = {
    section.partition("\n")[0]: re.findall(r"^```py\n(.*?)^```", section, re.MULTILINE | re.DOTALL)
    for section in (ROOT / "docs" / "recipes.md").read_text().split("\n## ")
}
(SET_UP,) = next(iter(SECTIONS.values()))
PLAIN_LOOP = """
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for epoch in range(3):
        optimizer.zero_grad()
        mse_loss(net(x), y).backward()
        optimizer.step()
"""
ONE_TRAINER = """
    arguments = TrainingArguments(per_device_train_batch_size=16, **options)
    Trainer(net, arguments, train_dataset=data).train()
"""


def needs(library):
    return pytest.mark.skipif(not importlib.util.find_spec(library), reason=f"needs {library}")


@pytest.mark.parametrize(
    ("recipe", "alone"),
    [
        pytest.param("DDP", PLAIN_LOOP, id="ddp"),
        pytest.param("FSDP2", PLAIN_LOOP, id="fsdp"),
        pytest.param("accelerate", PLAIN_LOOP, id="accelerate", marks=needs("accelerate")),
        pytest.param(
            "The transformers Trainer", ONE_TRAINER, id="trainer", marks=needs("transformers")
        ),
        pytest.param("Lightning", PLAIN_LOOP, id="lightning", marks=needs("lightning")),
    ],
)
def test_a_recipe_matches_one_process(kernel, recipe, alone):
    for source in SET_UP, *SECTIONS[recipe]:
        assert "train alone" not in kernel.run(source, timeout=110).stderr
    kernel.run("assert not all(map(torch.equal, weights[0], net.parameters()))")
    assert kernel.run("%%ranks 0\nimport os\nos.environ['WORLD_SIZE']").result == "['2']"
    kernel.run(alone)
    kernel.run("torch.testing.assert_close(weights, [list(net.parameters())] * 2)")


@needs("accelerate")
def test_an_accelerator_that_knows_of_no_other_rank_says_so(kernel):
    kernel.run(SET_UP)
    kernel.run("from accelerate import Accelerator\naccelerator = Accelerator()")
    assert "each will train alone" in kernel.run("%%ranks\naccelerator.prepare(net);").stderr
