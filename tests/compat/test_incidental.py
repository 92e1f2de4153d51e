"""Each private name in `mpnb._compat.incidental` is still what it is taken for."""

import pytest
import torch

from mpnb._compat.incidental import without_incidentals


def test_hooks_are_numbered_within_their_module():
    modules = torch.nn.ReLU(), torch.nn.ReLU()
    for module in modules:
        module.register_forward_hook(print, with_kwargs=True)
    first, second = map(vars, modules)
    assert first != second
    assert without_incidentals(first) == without_incidentals(second)


def test_a_vectorizer_keeps_an_address():
    text = pytest.importorskip("sklearn.feature_extraction.text")
    attributes = vars(text.CountVectorizer().fit(["some words"]))
    [name] = attributes.keys() - without_incidentals(attributes).keys()
    assert attributes[name] == id(None)


def test_a_compiled_function_keeps_its_address():
    compiled = torch.compile(lambda: None, backend="eager")
    assert id(compiled) not in without_incidentals(vars(compiled)).values()
