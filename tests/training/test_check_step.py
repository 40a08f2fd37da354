"""`check_step` on one process, against steps whose truth is known by construction and by brute force."""

import copy
import random
import warnings
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import probes
from fixtures.builders.models import tiny
from fixtures.builders.own_loop import Decoder, examples_of, row_of, token_losses
from fixtures.faults import steps
from fixtures.faults.steps import STEP_CASES
from fixtures.faults.tree_steps import TREE_STEP_CASES
from probes.training.outside.examples import StepExamples
from probes.training.outside.placing import TagIndex

pytestmark = pytest.mark.filterwarnings("ignore::probes.CoverageWarning")


def checked(case, **more):
    model = case.model()
    options = {"diagnose": False, **case.options, **more}
    if "unpacked" in options:
        options["unpacked"] = partial(options["unpacked"], model)
    return probes.check_step(model, partial(case.step, model), case.examples(), **options)


@pytest.mark.parametrize("name", STEP_CASES | TREE_STEP_CASES)
@pytest.mark.sampled(2, rest="long")
def test_each_step_gets_its_verdict(name):
    case = (STEP_CASES | TREE_STEP_CASES)[name]
    result = checked(case)
    assert result.verdict == case.verdict, result
    assert case.code in result.codes if case.code else result.status == 0, result
    assert case.code or name == "centred rewards" or all(item.severity == "info" for item in result.findings), result


def test_a_fault_in_a_tree_gets_its_module_and_a_fix_that_keeps_the_prompt():
    result = checked(TREE_STEP_CASES["tree, open"], diagnose=True, explain=False)
    assert result.measures["modules"] == ["attention"]
    assert [found.tried for found in result.findings if "ancestors" in (found.fix or "")] == ["isolated"]


def test_a_fault_is_named_by_example_and_token():
    fault = checked(STEP_CASES["one open cell"]).measures["fault"]
    assert (fault["example"], fault["source"], fault["tokens"]) == (6, 1, [4, 5])
    fault = checked(STEP_CASES["targets cross"]).measures["fault"]
    assert (fault["example"], fault["tokens"]) == (1, [8])


def flattened(model, cache=False):
    collate = transformers.DataCollatorWithFlattening()
    return lambda examples: model(**collate([{"input_ids": ids} for ids in examples[::-1]]), use_cache=cache).loss


@pytest.mark.long
def test_the_inner_probes_add_the_module_the_cause_and_the_figures(tmp_path):
    model = tiny()
    assert probes.check_step(model, flattened(model), examples_of(), strict=True).verdict == "isolated"
    result = probes.check_step(model, flattened(model, cache=True), examples_of())
    assert result.verdict == "leaks" and result.measures["modules"][0] == "model.layers.0.self_attn"
    assert [item.tried for item in result.findings if item.code == "cache-hides-positions"] == ["isolated"]
    assert all(reader < source for reader, source in result.measures["leaking_pairs"])  # The step reverses them.
    report = probes.Report({}, [result])
    assert {"leak", "attention"} <= set(report.figures())
    assert probes.read_record(report.save(tmp_path)[0].parent)["results"][0]["measures"]["fault"]


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt2", "lfm2"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_real_models_with_lora_and_checkpointing(model_type, dtype):
    import peft

    model = probes.tiny_twin(model_type, attn="flash_attention_2", dtype=dtype).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj", "c_attn"], lora_dropout=0.1))
    result = probes.check_step(model, flattened(model), examples_of(), diagnose=False)
    assert result.verdict == ("leaks" if model_type == "lfm2" else "isolated"), result


@pytest.mark.parametrize("count, most", [(8, 16), (64, 12), (250, 16)])
def test_the_steps_grow_with_the_logarithm_of_the_examples(count, most):
    model = Decoder()
    calls = []

    def step(examples):
        calls.append(len(examples))
        return steps.micro_batches()(model, examples) if count < 9 else steps.flat()(model, examples)

    assert probes.check_step(model, step, examples_of([3 + number % 2 for number in range(count)]))
    assert len(calls) <= most


def test_everything_is_left_as_found():
    model = Decoder(dropout=0.1)
    model.blocks[0].norm = torch.nn.Sequential(model.blocks[0].norm, Counter())
    outside = torch.nn.Linear(1, 1)
    held = list(model.parameters())
    examples = steps.labelled()

    def step(given):
        given[0]["labels"].fill_(-100)
        given.reverse()
        random.random()
        np.random.rand()
        (outside(steps.flat()(model, given)[None]).sum() + held[0].sum() * 0).backward()

    def state():
        tensors = [*model.state_dict().values(), *(weight.grad for weight in (*held, *outside.parameters()))]
        tensors += [torch.get_rng_state(), *(value for example in examples for value in example.values())]
        return [tensor.clone() for tensor in tensors], (random.getstate(), np.random.get_state()[1].tolist())

    step(copy.deepcopy(examples))
    tensors, generators = state()
    assert probes.check_step(model, step, examples).verdict == "isolated"
    assert all(map(torch.equal, state()[0], tensors)) and state()[1] == generators
    assert list(model.parameters()) == held and not any(module._forward_hooks for module in model.modules())


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return x * self.calls


def test_a_reference_model_keeps_no_hook_of_ours():
    model = tiny("llama")
    reference = copy.deepcopy(model)

    def step(examples):
        with torch.no_grad():
            flattened(reference)(examples)
        return flattened(model)(examples)

    assert probes.check_step(model, step, examples_of()).status == 0
    assert not any(module._forward_hooks for module in reference.modules())


def test_an_update_by_hand_changes_no_weight_or_is_reported():
    model = Decoder()
    before = copy.deepcopy(model.state_dict())
    probes.check_step(model, partial(steps.updated_by_hand, model), examples_of())
    assert all(torch.equal(before[name], weight) for name, weight in model.state_dict().items())

    def decays(examples):
        steps.flat()(model, examples).backward()
        model.head.weight.data *= 0.99

    with pytest.raises(probes.InputError, match="changed the model's weights"):
        probes.check_step(model, decays, examples_of())


@pytest.mark.parametrize("keeps_window", [True, False])
def test_a_mask_that_drops_the_window_differs_though_it_does_so_alone_too(keeps_window):
    model = probes.tiny_twin("mistral")
    window = model.config.sliding_window

    def step(examples):
        row = row_of(examples)
        mask = row["mask"].triu(1 - window) if keeps_window else row["mask"]
        logits = model(row["input_ids"], mask[None], row["position_ids"], use_cache=False).logits
        return torch.nn.functional.cross_entropy(logits[0], row["targets"][0])

    result = probes.check_step(model, step, examples_of([5, window + 6, 7]), explain=False)
    assert result.verdict == ("isolated" if keeps_window else "differs"), result


def test_a_step_that_steps_an_optimizer_is_refused_before_it_does():
    model = Decoder()
    optimizer = torch.optim.SGD(model.parameters(), 1.0, weight_decay=1.0)
    before = copy.deepcopy(model.state_dict())

    def step(examples):
        steps.flat()(model, examples).backward()
        optimizer.step()

    with pytest.raises(probes.InputError, match="must not step an optimizer"):
        probes.check_step(model, step, examples_of())
    assert all(torch.equal(before[name], value) for name, value in model.state_dict().items())


@pytest.mark.parametrize(
    "examples, options, words",
    [
        ([], {}, "list of token lists"),
        (["some text", "more"], {}, "Tokenize"),
        ([[5, 6], []], {}, r"examples\[1\]"),
        ([{"tokens": [5, 6]}], {}, "no input_ids"),
        ([[5, 6], [7, 9000]], {}, "embeds only 97"),
        (examples_of(), {"groups": 4}, "divides the 6"),
        (examples_of(), {"groups": [[0, 1], [1, 2]]}, "may stand once"),
        (examples_of(), {"embedding": "nothing"}, "named_modules"),
        (examples_of(), {"unpacked": 3}, "functions"),
    ],
)
def test_bad_input_gets_a_clear_error(examples, options, words):
    model = Decoder()
    with pytest.raises(probes.InputError, match=words):
        probes.check_step(model, partial(steps.flat(), model), examples, **options)


OWN_GENERATOR = random.Random(0)


@pytest.mark.parametrize(
    "step, examples, verdict, words",
    [
        (lambda model, given: 1 / 0, examples_of(), "unsupported", "ZeroDivisionError"),
        (lambda model, given: None, examples_of(), "inconclusive", "never reached the embedding"),
        (lambda model, given: steps.flat()(model, examples_of()), examples_of(), "inconclusive", "never reached"),
        (lambda model, given: float(steps.flat()(model, given).detach()), examples_of(), "inconclusive", "backward"),
        (steps.flat(), examples_of([9]), "inconclusive", "only one example"),
        (
            steps.with_examples(lambda given: OWN_GENERATOR.sample(given, len(given))),
            examples_of(),
            "inconclusive",
            "lays the examples out differently",
        ),
    ],
)
def test_no_evidence_is_no_pass(step, examples, verdict, words):
    model = Decoder()
    result = probes.check_step(model, partial(step, model), examples)
    assert result.verdict == verdict and words in repr(result), result


def test_a_gap_is_warned_of_and_strict_refuses_it():
    with pytest.warns(probes.CoverageWarning, match="the loss"), warnings.catch_warnings():
        warnings.simplefilter("always")
        assert checked(STEP_CASES["negatives, one group"])
    assert checked(STEP_CASES["negatives, one group"], strict=True).verdict == "inconclusive"


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.integers(3, 9), min_size=2, max_size=12), st.randoms(use_true_random=False))
def test_a_random_change_to_the_mask_is_found_just_when_brute_force_finds_it(lengths, draw):
    model = Decoder()
    examples = examples_of(lengths, seed=draw.randrange(99))
    query = draw.randrange(sum(lengths))
    key = draw.randint(0, query)

    def with_open_cell(row):
        if row["mask"].shape[1] == sum(lengths):
            row["mask"][0, query, key] = True
        return row

    packed = token_losses(model, with_open_cell(row_of(examples)))
    alone = torch.cat([token_losses(model, row_of([example])) for example in examples])
    result = probes.check_step(model, partial(steps.flat(with_open_cell), model), examples, diagnose=False)
    assert (result.status == 0) == torch.allclose(packed, alone, atol=1e-5), result


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.integers(2, 30), min_size=2, max_size=12), st.randoms(use_true_random=False))
def test_no_token_is_placed_wrongly_however_the_row_is_cut(lengths, draw):
    examples = StepExamples(examples_of([length + 1 for length in lengths], start=(1,)), {1, 2}, 97)
    runs = [examples.ids, *(examples.swapped(examples.changeable, seed) for seed in range(3))]
    cuts = sorted(draw.sample(range(1, len(examples.ids)), 3))
    chunks = np.split(np.arange(len(examples.ids)), cuts)
    shard = np.concatenate([chunks[0], chunks[3]] if draw.random() < 0.5 else [chunks[2], chunks[1]])
    tokens = TagIndex(examples, range(examples.count), runs).place([ids[shard][None] for ids in runs]).tokens
    is_tagged = examples.changeable[shard]
    assert (tokens[is_tagged] == shard[is_tagged]).all()
    assert (examples.ids[tokens] == examples.ids[shard])[tokens >= 0].all()
