"""A repaired model inside a wrapper that does not pass the marks on: exact, or refused."""

import peft
import pytest
import torch
from torch import nn

import probes
from fixtures.builders.models import LENGTHS, batch_for, tiny
from fixtures.builders.repairs import pair
from fixtures.oracles.repair import alone, gap, gaps

ROUNDING = 2e-5
VIRTUAL_TOKENS = {
    "prompt tuning": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    "p-tuning": lambda: peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=3, encoder_hidden_size=8),
    "prefix tuning": lambda: peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
}
pytestmark = pytest.mark.filterwarnings("ignore:Position ids are not supported")


def tuned(model, kind):
    torch.manual_seed(0)
    return peft.get_peft_model(model, VIRTUAL_TOKENS[kind]()).eval()


@pytest.mark.parametrize("kind", VIRTUAL_TOKENS)
@pytest.mark.parametrize("mode", ["position-ids", "position-ids-masked", "varlen", "segment-mask"])
def test_a_pack_under_virtual_tokens_is_refused(kind, mode):
    repaired = tuned(pair("llama")[1], kind)
    for forward in (repaired, repaired.forward):
        with pytest.raises(probes.RepairError):
            forward(**batch_for(mode))


@pytest.mark.parametrize("kind", VIRTUAL_TOKENS)
def test_unpacked_batches_under_virtual_tokens_keep_every_bit(kind):
    plain, repaired = (tuned(model, kind) for model in pair("llama"))
    padded = batch_for("position-ids-masked", [[13], [8]])
    unmarked = {key: padded[key] for key in ("input_ids", "attention_mask")}
    for batch in (batch_for(lengths=[13]), padded, unmarked):
        assert torch.equal(repaired(**batch).logits, plain(**batch).logits)
    assert torch.equal(repaired.generate(**unmarked, max_new_tokens=3), plain.generate(**unmarked, max_new_tokens=3))


@pytest.mark.parametrize("kind", VIRTUAL_TOKENS)
def test_a_model_that_has_virtual_tokens_is_not_repaired(kind):
    with pytest.raises(probes.RepairError, match="tuning does|cannot use a cache"):
        probes.isolate(tuned(tiny(), kind))


class Wrapper(nn.Module):
    def __init__(self, model, run):
        super().__init__()
        self.model = model
        self.run = run

    def forward(self, input_ids, position_ids=None, use_cache=None):
        return self.run(self.model, input_ids, position_ids)


@pytest.mark.parametrize("name", ["llama", "lfm2", "bloom"])
def test_a_wrapper_that_only_drops_the_marks_is_exact(name):
    plain, repaired = (Wrapper(model, lambda model, ids, _: model(ids, use_cache=False)) for model in pair(name))
    assert gaps(plain, plain, batch_for(), LENGTHS)[0] > 100 * ROUNDING
    assert max(gaps(plain, repaired, batch_for(), LENGTHS)) < ROUNDING
    assert gap(repaired.forward(**batch_for()).logits[0], alone(plain, batch_for(), LENGTHS)[0]) < ROUNDING


def test_a_wrapper_that_cuts_the_row_and_drops_the_marks_is_refused():
    repaired = Wrapper(pair("llama")[1], lambda model, ids, _: model(ids[:, :-1]))
    with pytest.raises(probes.RepairError, match="Wrapper turned packed rows of 40 tokens into rows of 39"):
        repaired(**batch_for())


def test_a_wrapper_that_unpacks_the_row_is_left_to_do_so():
    def one_at_a_time(model, ids, _):
        return torch.cat([model(example).logits for example in ids.split(LENGTHS, 1)], 1)

    plain, repaired = (Wrapper(model, one_at_a_time) for model in pair("lfm2"))
    assert torch.equal(repaired(**batch_for()), plain(**batch_for()))
