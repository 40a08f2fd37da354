"""The batch shapes that other frameworks hand their models. The frameworks themselves are not run."""

from types import SimpleNamespace

import pytest
import torch

import probes
from fixtures.models import LENGTHS, Plain, batch_for, tiny
from probes.packing.layout import Layout
from probes.packing.modes import positions


class TakesLengths(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = tiny()

    def forward(self, input_ids, packed_seq_lengths):
        layout = Layout.parse(packed_seq_lengths.tolist(), input_ids.shape)
        return self.model(input_ids, position_ids=positions(layout), use_cache=False)


class TakesOffsets(Plain):
    def forward(self, tokens, packed_seq_params):
        layout = Layout.parse(packed_seq_params.cu_seqlens_q.diff().tolist(), tokens.shape)
        return super().forward(tokens, layout.offset, layout.allowed())


def flash():
    return tiny(attn="flash_attention_2")


def plain_arguments(batch, mask):
    return batch["input_ids"], batch["position_ids"], mask(batch["attention_mask"])


def shapes(lengths):
    """(model, positional arguments, keyword arguments) for a batch that claims these lengths."""
    given, varlen = batch_for("bool-mask", lengths), batch_for("varlen", lengths)
    offsets = SimpleNamespace(cu_seqlens_q=varlen["cu_seq_lens_q"])
    return {
        "Axolotl": (tiny, (), batch_for("position-ids", lengths)),
        "LLaMA-Factory packing, flash": (flash, (), batch_for("position-ids-masked", lengths)),
        "LLaMA-Factory neat_packing": (tiny, (), batch_for("block-mask", lengths)),
        "Unsloth": (TakesLengths, (given["input_ids"],), {"packed_seq_lengths": torch.tensor(lengths)}),
        "ms-swift, verl": (flash, (), batch_for("position-ids", lengths)),
        "torchtune": (Plain, plain_arguments(given, lambda mask: mask[:, 0]), {}),
        "Megatron mask": (lambda: Plain(blocked_is_true=True), plain_arguments(given, torch.logical_not), {}),
        "Megatron offsets": (TakesOffsets, (given["input_ids"], offsets), {}),
    }


@pytest.mark.parametrize("name", shapes(LENGTHS))
@pytest.mark.parametrize("claimed, verdict", [(LENGTHS, "isolated"), ([15, 20, 5], "leaks")])
def test_framework_batches(name, claimed, verdict):
    build, args, kwargs = shapes(claimed)[name]
    model = build().train()
    with probes.capture(model, LENGTHS, causal=True) as seen:
        model(*args, **kwargs)
    assert (seen.result.verdict, seen.result.status) == (verdict, int(verdict == "leaks")), seen.result
    assert verdict == "leaks" or not seen.result.codes or seen.result.codes == ["stand-in"]


def test_an_all_ones_mask_leaks_under_sdpa():
    model = tiny()
    with probes.capture(model, LENGTHS) as seen:
        model(**batch_for("position-ids-masked"))
    assert "mask-hides-positions" in seen.result.codes


def test_the_call_is_replayed_in_its_own_mode_and_autocast():
    model = tiny().train()
    with probes.capture(model) as seen, torch.autocast("cpu", torch.bfloat16):
        model.model(**batch_for()).last_hidden_state.sum().backward()
    model.eval()
    result = seen.check(LENGTHS)
    assert (result.verdict, result.measures["training"], result.measures["dtype"]) == ("isolated", True, "bfloat16")
    assert not model.training


def test_no_call_is_an_error():
    with pytest.raises(probes.InputError, match="not called"), probes.capture(tiny(), LENGTHS):
        pass
