import subprocess
import sys
from itertools import chain

import pytest
import torch
import transformers

import probes
from fixtures.builders.models import EOS, byte_tokenizer, tiny
from fixtures.builders.own_loop import Decoder, examples_of, mean_loss, row_of
from fixtures.builders.trainers import plain_trainer
from fixtures.faults.steps import no_mask

flattening = transformers.DataCollatorWithFlattening()


def with_mask(examples):
    batch = flattening(examples)
    return batch | {"attention_mask": torch.ones_like(batch["input_ids"])}


def with_first_labels(examples):
    batch = flattening(examples)
    return batch | {"labels": batch["input_ids"]}


def with_both(examples):
    return with_mask(examples) | {"labels": flattening(examples)["input_ids"]}


def closed_and_padded(pad):
    def collate(examples):
        batch = flattening([{"input_ids": [0, *each["input_ids"], EOS]} for each in reversed(examples)])
        fills = {"input_ids": pad, "labels": -100, "position_ids": 0}
        return {key: torch.nn.functional.pad(batch[key], (0, 5), value=fill) for key, fill in fills.items()}

    return collate


def joined(examples):
    return {"input_ids": torch.tensor([list(chain(*(each["input_ids"] for each in examples)))])}


@pytest.mark.parametrize("collator", [flattening, closed_and_padded(1), closed_and_padded(EOS)])
@pytest.mark.parametrize("attn", ["sdpa", "flash_attention_2"])
@pytest.mark.sampled(2, rest="long")
def test_a_sound_collator_passes_and_its_control_leaks(packing_probe, collator, attn):
    result = packing_probe.assert_isolated(collator, attn=attn)
    assert (result.measures["examples"], result.measures["control"]) == (4, "leaks")


@pytest.mark.parametrize(
    "collator, model, code",
    [
        (with_mask, "llama", "mask-hides-positions"),
        (with_first_labels, "llama", "labels-cross-boundary"),
        (joined, "llama", "no-boundaries"),
    ],
)
@pytest.mark.sampled(2, rest="long")
def test_a_fault_fails_until_it_is_accepted(packing_probe, collator, model, code):
    with pytest.raises(AssertionError, match=f"Not accepted: .*{code}"):
        packing_probe.assert_isolated(collator, model)
    assert packing_probe.assert_isolated(collator, model, accept=[code]).verdict == "leaks"


def test_the_cache_is_as_the_installed_trainer_leaves_it(monkeypatch):
    model = tiny()
    assert probes.check_collator(flattening, model).verdict == "isolated" and model.config.use_cache
    assert "cache-hides-positions" in probes.check_collator(flattening, model, forward={}).codes
    monkeypatch.delattr(transformers.TrainingArguments, "use_cache")
    assert "cache-hides-positions" in probes.check_collator(flattening, model).codes


def test_accepting_one_finding_hides_no_other(packing_probe):
    for accepted, left in (("mask-hides-positions", "labels-cross"), ("labels-cross-boundary", "mask-hides")):
        with pytest.raises(AssertionError, match=f"Not accepted: .*{left}"):
            packing_probe.assert_isolated(with_both, tiny(), accept=accepted)


def test_an_accepted_finding_that_is_gone_is_pointed_out(packing_probe):
    with pytest.warns(UserWarning, match="no longer found: mask-hides-positions"):
        packing_probe.assert_isolated(flattening, tiny(), accept=["mask-hides-positions"])


def test_a_test_that_cannot_fail_fails(packing_probe):
    with pytest.raises(AssertionError, match="one example in each row"):
        packing_probe.assert_isolated(transformers.DataCollatorForSeq2Seq(byte_tokenizer()), tiny())
    deaf = tiny()
    for layer in deaf.model.layers:
        layer.self_attn.register_forward_hook(lambda module, args, output: (output[0] * 0, None))
    with pytest.raises(AssertionError, match="The control gave"):
        packing_probe.assert_isolated(joined, deaf)


@pytest.mark.parametrize(
    "collator, options, message",
    [
        (flattening, {"accept": ["mask-hides"]}, "no finding 'mask-hides'"),
        (flattening, {"examples": [[5, 6], [7]]}, "input_ids"),
        (flattening, {"attn": "eager"}, "attn is only for a model that probes builds"),
        (lambda examples: {"input_ids": joined(examples)["input_ids"].flip(1)}, {}, "not made of the examples"),
        (lambda examples: examples, {}, "returned list"),
    ],
)
def test_bad_input(packing_probe, collator, options, message):
    with pytest.raises(probes.InputError, match=message):
        packing_probe.assert_isolated(collator, tiny(), **options)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::probes.CoverageWarning")
def test_a_trainer(packing_probe, no_repair_search):
    report = packing_probe.assert_isolated(plain_trainer(), quick=True)
    assert [result.name for result in report] == ["train", "eval"]
    with pytest.raises(AssertionError, match="Not accepted: .*mask-hides-positions"):
        packing_probe.assert_isolated(plain_trainer(collator=with_mask), quick=True)
    unpacked = plain_trainer(collator=transformers.DataCollatorForLanguageModeling(byte_tokenizer(), mlm=False))
    with pytest.raises(AssertionError, match="this test cannot fail"):
        packing_probe.assert_isolated(unpacked, quick=True)


@pytest.mark.filterwarnings("ignore::probes.CoverageWarning")
def test_a_step(packing_probe):
    model = Decoder()

    def sound(examples):
        return mean_loss(model, row_of(examples))

    def leaking(examples):
        return mean_loss(model, no_mask(row_of(examples)))

    assert packing_probe.assert_isolated(model, sound, examples_of()).verdict == "isolated"
    with pytest.raises(AssertionError, match="Not accepted: crosses-boundary"):
        packing_probe.assert_isolated(model, step=leaking, examples=examples_of(), diagnose=False)
    with pytest.raises(probes.InputError, match="model, step, examples"):
        packing_probe.assert_isolated(sound, model, examples_of())


def test_the_plugin_loads_by_itself_and_without_torch(tmp_path):
    test = "import sys\ndef test_it(packing_probe):\n    assert 'torch' not in sys.modules\n"
    (tmp_path / "test_mine.py").write_text(test)
    done = subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True)
    assert "1 passed" in done.stdout, done.stdout
