"""Random nests of tensors and arrays arrive exactly, in each way of travel."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mpnb

DTYPES = [torch.bool, torch.uint8, torch.bfloat16, torch.int32, torch.float64, torch.complex64]
quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module")
def pool(no_leaks):
    with mpnb.Pool(1) as pool:
        yield pool


# A recipe is plain data, so that any process can build the same value from it.
views = st.tuples(
    st.integers(0, 70),
    st.lists(st.tuples(st.integers(0, 4), st.integers(0, 9)), max_size=3),
    st.sampled_from(["plain", "conjugate", "parameter", "leaf", "whole"]),
)
leaves = st.one_of(
    st.tuples(
        st.just("tensors"),
        st.sampled_from(DTYPES),
        st.sampled_from([200, 20_000, 300_000]),
        st.lists(views, min_size=1, max_size=3),
    ),
    st.tuples(
        st.just("array"),
        st.sampled_from(["?", ">i2", "f8", "c8", "U3", "m8[s]"]),
        st.sampled_from([0, 3, 3000, 100_000]),
        st.sampled_from([1, -1, 2]),
        st.booleans(),
    ),
    st.tuples(st.just("atom"), st.none() | st.integers() | st.text(max_size=3)),
)
recipes = st.recursive(
    leaves,
    lambda parts: st.tuples(
        st.sampled_from(["list", "tuple", "dict"]), st.lists(parts, max_size=3)
    ),
    max_leaves=5,
)


def build(recipe):
    match recipe:
        case "atom", value:
            return value
        case "array", dtype, size, step, transposed:
            array = (np.arange(2 * size) % 251).astype(dtype).reshape(2, size)[:, ::step]
            return array.T if transposed else array
        case "tensors", dtype, size, views:
            whole = (torch.arange(size) % 251 * (1 + 2j if dtype.is_complex else 1)).to(dtype)
            return [view_of(whole, *view) for view in views]
        case "dict", parts:
            return dict(enumerate(map(build, parts)))
        case kind, parts:
            return {"list": list, "tuple": tuple}[kind](map(build, parts))


def view_of(whole, offset, dimensions, dress):
    shape, strides = [size for size, _ in dimensions], [stride for _, stride in dimensions]
    view = whole if dress == "whole" else whole.as_strided(shape, strides, offset)
    trainable = whole.is_floating_point()
    if dress == "parameter":
        return torch.nn.Parameter(view, trainable)
    if dress == "leaf":
        return view.detach().requires_grad_(trainable)
    return view.conj() if dress == "conjugate" else view


def leaves_of(value):
    if isinstance(value, list | tuple | dict):
        yield type(value), len(value)
        for part in value.values() if isinstance(value, dict) else value:
            yield from leaves_of(part)
    else:
        yield value


def describe(leaf):
    if isinstance(leaf, np.ndarray):
        return leaf.dtype, leaf.shape, leaf.tobytes(), leaf.flags.writeable
    if isinstance(leaf, torch.Tensor):
        values = leaf.detach().to(torch.complex64).resolve_conj().numpy().tobytes()
        return (
            type(leaf),
            leaf.dtype,
            leaf.shape,
            leaf.stride(),
            leaf.is_conj(),
            leaf.requires_grad,
            values,
        )
    return leaf


def examine(value):
    """All about a value, and again after a write to each tensor, which shows what it aliases."""
    parts = list(leaves_of(value))
    before = list(map(describe, parts))
    for number, part in enumerate(parts):
        if isinstance(part, torch.Tensor) and part.numel():
            part.detach()[(-1,) * part.ndim] = number % 2
    return before, list(map(describe, parts))


@quick
@given(recipes)
def test_returned(pool, recipe):
    assert examine(pool.apply(build, (recipe,))) == examine(build(recipe))


@quick
@given(recipes)
def test_started_with(pool, recipe):
    value = build(recipe)
    assert pool.apply(lambda: examine(value)) == examine(value)


@quick
@given(recipes)
def test_sent(pool, recipe):
    value, expected = build(recipe), examine(build(recipe))
    assert pool.apply(examine, (value,)) == expected
    assert list(map(describe, leaves_of(value))) == expected[1]
