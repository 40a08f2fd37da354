"""Modes share a diagnosis, and never a verdict. Each fault here leaves the outputs' bits alone."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import probes
from fixtures.builders.models import tiny

EXAMPLES = [[21, 22, 23, 24, 25, 26], [31, 32, 33], [41, 42, 43, 44, 45]]


def survey(model, modes, **options):
    return probes.survey(model, examples=EXAMPLES, modes=modes, **{"explain": False, "try_fixes": False, **options})


@pytest.mark.parametrize("model_type, attn", [("llama", "sdpa"), ("qwen3", "eager")])
def test_shared_results_are_those_of_each_mode_by_itself(model_type, attn):
    model = tiny(model_type, attn, num_hidden_layers=1)
    report = survey(model, probes.MODES)
    shared = {result.name: result.measures["same_as"] for result in report if "same_as" in result.measures}
    assert shared == {"position-ids-masked": "position-ids-cached", "segment-mask": "position-ids-cached"}
    assert "the same results: position-ids-cached, position-ids-masked, segment-mask." in report._repr_html_()
    for mode in shared:
        (alone,), together = survey(model, [mode]), report[mode]
        assert together.verdict == alone.verdict and set(together.codes) ^ set(alone.codes) == {"same-computation"}
        assert together.measures["passes"]["backward"] > 0
        for key in alone.measures.keys() - {"passes"}:
            assert together.measures[key] == alone.measures[key], key


def test_strict_shares_nothing():
    assert all(
        "same_as" not in r.measures for r in survey(tiny(), ["position-ids-cached", "segment-mask"], strict=True)
    )


class Roll(torch.autograd.Function):
    @staticmethod
    def forward(ctx, states, leaks):
        ctx.leaks = leaks
        return states.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient + gradient.roll(-1, 1) * ctx.leaks[0], None


def in_the_backward_pass(states, leaks, model):
    moved = states.roll(int(leaks), 1)
    return states + (moved - moved.detach())


def in_a_custom_function(states, leaks, model):
    return Roll.apply(states, [leaks])


def in_a_tensor_hook(states, leaks, model):
    if states.requires_grad:
        states.register_hook(lambda gradient: gradient + gradient.roll(-1, 1) * leaks)
    return states


def behind_a_weight_of_zero(states, leaks, model):
    return states + model.gate * states.roll(int(leaks), 1)


def behind_a_branch_on_a_value(states, leaks, model):
    total = states[0, 0].sum().item()
    is_as_before = model.seen.setdefault("total", total) == total
    return states + states.roll(1, 1).detach() if leaks and not is_as_before else states


def behind_a_branch_on_a_shape(states, leaks, model):
    return states + states.roll(1, 1).detach() if len((states[0, 0] - model.first).nonzero()) and leaks else states


def without_gradients(states, leaks, model):
    return states + states.roll(1, 1) if leaks and not torch.is_grad_enabled() else states


def only_when_trainable(states, leaks, model):
    return states + model.gate * states.roll(1, 1) if model.gate.requires_grad and leaks else states


def when_it_is_recomputed(states, leaks, model):
    runs = []

    def mix(values):
        runs.append(None)
        return values * values.roll(int(leaks and len(runs) > 1), 1).tanh()

    return checkpoint(mix, states, use_reentrant=False)


def in_a_constant_that_changes_later(states, leaks, model):
    mixing = torch.eye(states.shape[1])
    mixed = mixing @ states
    mixing.numpy()[:] += leaks
    return mixed


@pytest.mark.parametrize(
    "fault",
    [
        in_the_backward_pass,
        in_a_custom_function,
        in_a_tensor_hook,
        behind_a_weight_of_zero,
        behind_a_branch_on_a_value,
        behind_a_branch_on_a_shape,
        without_gradients,
        only_when_trainable,
        when_it_is_recomputed,
        in_a_constant_that_changes_later,
    ],
)
@pytest.mark.parametrize("planted", [True, False])
def test_a_fault_of_one_mode_is_not_cleared_by_another(fault, planted):
    model = tiny(num_hidden_layers=1)
    model.gate, model.first = torch.nn.Parameter(torch.zeros(())), model.model.embed_tokens.weight[21].detach()
    model.seen = {"total": model.first.sum().item()}

    def plant(module, args, kwargs):
        return (fault(args[0], planted and kwargs.get("cu_seq_lens_q") is not None, model), *args[1:]), kwargs

    model.model.layers[0].register_forward_pre_hook(plant, with_kwargs=True)
    batches = [probes.pack(EXAMPLES, mode)[0] for mode in ("position-ids", "varlen")]
    assert torch.equal(*(model(**batch).logits for batch in batches))
    verdicts = [result.verdict for result in survey(model, ["position-ids", "varlen"])]
    assert verdicts == ["isolated", "leaks" if planted else "isolated"]


@pytest.mark.parametrize("scale, verdict", [(1.0, "isolated"), (1.5, "differs")])
def test_a_packed_path_that_runs_only_without_gradients_is_held_against_solo(scale, verdict):
    model = tiny(num_hidden_layers=1)

    def plant(module, args, kwargs):
        is_fast = "cu_seq_lens_q" in kwargs and not torch.is_grad_enabled()
        return (args[0] * scale, *args[1:]) if is_fast else args, kwargs

    model.model.layers[0].register_forward_pre_hook(plant, with_kwargs=True)
    assert probes.check(model, *probes.pack(EXAMPLES, "varlen"), diagnose=False).verdict == verdict


def test_the_solo_runs_of_each_mode_are_its_own():
    """The cache changes only what an example computes by itself."""
    model = tiny(attn="flash_attention_2", num_hidden_layers=1)

    def plant(module, args, kwargs):
        is_solo = args[0].shape[1] < sum(map(len, EXAMPLES))
        return (args[0] + 1, *args[1:]) if is_solo and kwargs["use_cache"] else args, kwargs

    model.model.layers[0].register_forward_pre_hook(plant, with_kwargs=True)
    assert [r.verdict for r in survey(model, ["position-ids", "position-ids-cached"])] == ["isolated", "differs"]


@pytest.mark.filterwarnings("ignore::probes.CoverageWarning")
def test_influence_where_nothing_crosses_is_what_ablating_each_example_gives():
    model = tiny(num_hidden_layers=1)
    (full,), (quick,) = (survey(model, ["position-ids"], explain=True, quick=quick) for quick in (False, True))
    one_pass, ablated = (torch.tensor(each.evidence["influence"]["matrix"]) for each in (full, quick))
    assert torch.equal(one_pass, ablated) and one_pass.diagonal().all()


def test_each_verdict_is_told_before_the_next_mode_starts():
    told = []
    modes = ["naive", "position-ids", "position-ids-cached"]
    options = {"progress": told.append, "on_verdict": lambda *each: told.append(each), "try_fixes": True}
    report = survey(tiny(num_hidden_layers=1), modes, explain=True, **options)
    assert told[1::2] == [("position-ids", "isolated"), ("naive", "leaks"), ("position-ids-cached", "leaks")]
    assert ["attributions" in result.evidence for result in report] == [True, False, False]
