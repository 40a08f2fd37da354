from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import probes
from fixtures.builders.models import LENGTHS, batch_for, tiny
from probes.runtime import skip_zeros
from probes.runtime.build_call import new_call
from probes.runtime.outputs import open_call
from probes.runtime.rng import HIGH, LOW, FrozenRNG
from probes.runtime.runner import Runner

MODEL = tiny(num_hidden_layers=2)
layouts = st.lists(st.lists(st.integers(1, 6), min_size=1, max_size=4), min_size=1, max_size=3)


@given(layouts, st.sampled_from([0, -30, torch.finfo(torch.float32).min]), st.booleans(), st.data())
def test_skipping_zeros_changes_no_gradient(lengths, stray, empty_row, data):
    batch = batch_for("block-mask", lengths)
    cells = st.integers(0, batch["input_ids"].shape[1] - 1)
    batch["attention_mask"][0, 0, data.draw(cells), data.draw(cells)] = stray
    if empty_row:
        batch["attention_mask"][0, 0, data.draw(cells)] = torch.finfo(torch.float32).min
    call = new_call(MODEL, batch, lengths)
    tokens = call.layout.of([data.draw(st.integers(0, call.layout.count - 1))])

    def both():
        graph, _ = open_call(runner := Runner(call, 0))
        return runner.input_grad_norms(graph, tokens), runner.input_grad_norms(graph, tokens, skip_zeros=False)

    with patch.multiple(skip_zeros, _WORTHWHILE=0, _QUERIES=3):
        torch.testing.assert_close(*call.run_preserving_state(both), rtol=1e-3, atol=0)


@pytest.mark.parametrize(
    "above, skipped",
    [
        (lambda logits: logits, True),
        (lambda logits: 30 * torch.tanh(logits.float() / 30), True),
        (lambda logits: logits.log_softmax(-1), False),
        (lambda logits: logits * torch.ones(260), False),
        (lambda logits: logits if logits.shape[-1] == 260 else None, False),
    ],
)
def test_the_head_runs_unless_nothing_above_it_could_tell(above, skipped):
    result = probes.check(MODEL, batch_for(), LENGTHS, call=lambda model, batch: above(model(**batch).logits))
    assert result.verdict == "isolated"
    assert ("the head" in [entry["part"] for entry in result.measures["coverage"]]) == skipped


def test_held_draws_make_training_compute_what_evaluation_does():
    model = tiny("gpt2", attn_pdrop=0.7)
    batch = batch_for()
    with FrozenRNG():
        held = model.train()(**batch).logits
    torch.testing.assert_close(held, model.eval()(**batch).logits)


def test_choices_can_be_held_at_either_end():
    for level, taken in ((LOW, True), (HIGH, False)):
        with FrozenRNG(level, tokens=4):
            assert (torch.rand(4) < 0.01).tolist() == (torch.rand(4) < 0.99).tolist() == [taken] * 4
            assert torch.bernoulli(torch.full((4,), 0.3)).tolist() == [taken] * 4
            assert not torch.empty(5).uniform_(-1, 1).any()


def test_our_own_failure_is_not_the_models_refusal():
    def refuses_hooks(model, batch):
        assert not model.get_input_embeddings()._forward_hooks
        return model(**batch)

    def needs_trainable_weights(model, batch):
        assert model.lm_head.weight.requires_grad
        return model(**batch)

    for call in (refuses_hooks, needs_trainable_weights):
        result = probes.check(MODEL, batch_for(), LENGTHS, call=call)
        assert (result.verdict, result.codes) == ("inconclusive", ["probe-failed"])


def test_a_probe_that_fails_does_not_stop_the_others():
    def no_backward(model, batch):
        logits = model(**batch).logits
        if logits.requires_grad:
            logits.register_hook(lambda _: 1 / 0)
        return logits

    assert probes.check(MODEL, batch_for("naive"), LENGTHS, call=no_backward).verdict == "leaks"
    assert probes.check(MODEL, batch_for(), LENGTHS, call=no_backward).codes == ["probe-failed"]
