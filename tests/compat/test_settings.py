"""The private names behind the table of library settings."""

import pytest
import torch

from mpnb._compat import library_state, torch_state


def test_each_of_torchs_flags_can_be_written():
    for name, (get, put) in torch_state.flags().items():
        before = get()
        try:
            if type(before) is bool:
                put(not before)
                assert get() is not before or name == "denormals"  # Not every CPU can flush them.
        finally:
            put(before)
        assert get() == before


def test_torchs_precision():
    read, write, probe = torch_state.precision()
    before, stamp = read()["float32"], probe()
    torch.backends.mkldnn.conv.fp32_precision = "bf16"
    assert probe() != stamp
    write("float32", before)
    assert probe() == stamp


def test_torchs_tables():
    assert torch_state.print_options()["precision"] == 4
    with torch.serialization.safe_globals([slice]):
        assert slice in torch_state.safe_globals()
    hooks = torch_state.global_hooks()
    with torch.nn.modules.module.register_module_forward_hook(print):
        assert list(hooks["_global_forward_hooks"][0]().values()) == [print]
    assert [name for name, (get, _) in hooks.items() if get() is None] == [
        "_global_is_full_backward_hook"
    ]


def test_an_operator_can_be_taken_apart_and_made_again():
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    op = torch.library.custom_op("compat::double", double, mutates_args=())
    op.register_fake(torch.empty_like)
    head, rules = torch_state.head_of(op), torch_state.rules_of(op)
    assert (rules.kernels, rules.fake) == ({None: double}, torch.empty_like)
    stamp = dict(torch_state.operator_stamp())
    again = torch_state.make_operator(head)
    assert torch_state.operators()["compat::double"] is again
    assert torch_state.head_of(again) == head and torch_state.operator_stamp() != stamp


def test_pandas_options():
    pandas = pytest.importorskip("pandas")
    with pandas.option_context("display.max_rows", 3):
        assert library_state.pandas_options()["display"]["max_rows"] == 3
