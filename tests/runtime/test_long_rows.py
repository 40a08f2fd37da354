"""What makes a long row cheap on a CPU must compute what the plain way does, and hide no fault."""

import contextlib
from functools import partial
from itertools import accumulate
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import probes
from fixtures.builders.models import batch_for, tiny
from probes.runtime import memory, reference_attention, skip_zeros

FEW = settings(max_examples=40, deadline=None, derandomize=True)


def with_gradients(attend, *shapes):
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator, requires_grad=True) for shape in shapes]
    output = attend(*inputs)
    cotangent = torch.randn(output.shape, generator=generator)
    return output, *torch.autograd.grad(output, inputs, cotangent)


@FEW
@given(
    st.lists(st.integers(0, 19), min_size=1, max_size=7).filter(any),
    st.booleans(),
    st.sampled_from([(-1, -1), (3, 3), (0, 0), (30, 30), (2, -1)]),
    st.sampled_from([{}, {"softcap": 2.0}, {"s_aux": torch.tensor([0.1, -1.0, 2.0, 0.0])}]),
    st.integers(0, 2),
)
def test_varlen_attention_by_segment_is_that_under_one_mask(lengths, causal, window, extra, skipped):
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
    size = sum(lengths) + skipped

    def attention(whole):
        def attend(q, k, v):
            options = {"causal": causal, "window_size": window, "_whole": whole, **extra}
            return reference_attention.flash_varlen(q, k, v, offsets, offsets, max(lengths), max(lengths), **options)

        return with_gradients(attend, (size, 4, 8), (size, 2, 8), (size, 2, 8))

    with patch.object(reference_attention, "_QUERIES", 4):
        torch.testing.assert_close(attention(0), attention(1000), atol=1e-5, rtol=1e-4)


@FEW
@given(st.integers(2, 20), st.floats(0, 1), st.sampled_from(["bool", "additive"]), st.integers(0, 99))
def test_attention_over_the_open_cells_is_that_over_all(size, share, kind, seed):
    mask = torch.rand(2, 1, size, size, generator=torch.Generator().manual_seed(seed)) < share**3
    if kind == "additive":
        mask = torch.zeros(mask.shape).masked_fill(~mask, torch.finfo().min)

    def attention(mode):
        with mode:
            attend = partial(functional.scaled_dot_product_attention, attn_mask=mask)
            return with_gradients(attend, *[(2, 2, size, 8)] * 3)

    with patch.object(skip_zeros, "_QUERIES", 3):
        skipping = attention(skip_zeros.SkipZeros())
    torch.testing.assert_close(skipping, attention(contextlib.nullcontext()), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("faulty", [False, True])
def test_one_open_cell_in_a_long_row_is_found(faulty):
    lengths = [300] * 4
    batch = batch_for("block-mask", lengths)
    batch["attention_mask"][0, 0, 1100, 17] *= not faulty
    result = probes.check(tiny(num_hidden_layers=1), batch, lengths, diagnose=False)
    assert result.verdict == ("leaks" if faulty else "isolated")


def test_flash_on_a_cpu_never_attends_over_the_whole_row():
    real = functional.scaled_dot_product_attention
    lengths = [32] * 40
    with patch.object(functional, "scaled_dot_product_attention", wraps=real) as attention:
        result = probes.check(tiny(attn="flash_attention_2", num_hidden_layers=1), batch_for(lengths=lengths), lengths)
    assert result.verdict == "isolated"
    assert max(call.args[0].shape[-2] for call in attention.call_args_list) == 32


@pytest.mark.parametrize("attn, is_refused", [("sdpa", True), ("eager", True), ("flash_attention_2", False)])
def test_a_mask_that_cannot_fit_is_refused_with_the_way_out(attn, is_refused, monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda device: 1000)
    with pytest.raises(probes.InputError, match="flash_attention_2") if is_refused else contextlib.nullcontext():
        assert probes.check(tiny(attn=attn), batch_for(), [9, 6, 20, 5]).verdict == "isolated"
