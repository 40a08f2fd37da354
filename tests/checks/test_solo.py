"""A solo run keeps only the arguments that it cannot do without, so that it does not inherit the pack's fault."""

import pytest
import torch

import probes
from fixtures.builders.models import LENGTHS, batch_for, tiny


def pooled(model, batch):
    """It needs the offsets, and nothing else."""
    hidden = model.roberta(**batch).last_hidden_state[0]
    return torch.stack([part.mean(0) for part in hidden.split(batch["cu_seq_lens_q"].diff().tolist())])


def handing_on(model, batch):
    """It needs every argument, but only to hand it on."""
    return model(batch["input_ids"], attention_mask=batch["attention_mask"], position_ids=batch["position_ids"])


@pytest.mark.parametrize("call", [pooled, handing_on])
@pytest.mark.parametrize("first_position, verdict", [(0, "differs"), (2, "isolated")])
def test_positions_that_start_wrong_are_not_rebuilt(call, first_position, verdict):
    batch = batch_for("varlen") | batch_for("block-mask", causal=False)
    batch["position_ids"] += first_position
    result = probes.check(tiny("roberta"), batch, LENGTHS, call=call)
    assert result.verdict == verdict, result
    assert ("positions-start-wrong" in result.codes) == (verdict == "differs")
