"""Packed sources and targets. Each verdict is compared with a brute force."""

import datasets
import pytest
import torch
import transformers

import probes
from fixtures.builders.multimodal import Translations, additive, encoder_first, same_example
from fixtures.builders.trainers import plain_trainer
from fixtures.oracles.multimodal import decoder_logit_gap

pytestmark = pytest.mark.filterwarnings("ignore::probes.CoverageWarning")
UNEVEN = [(7, 4, 9), (3, 8, 5)]
ENCODER = "encoder.block.0.layer.0.SelfAttention"
DECODER = "decoder.block.0.layer.0.SelfAttention"
CROSS = "decoder.block.0.layer.1.EncDecAttention"


def judged(pack, batch, call=None, **options):
    result = probes.check(pack.model, batch, pack.lengths, call=call, **options)
    assert (decoder_logit_gap(pack, batch, call) < 1e-3) == (result.verdict == "isolated"), result
    return result


def tried(result):
    return {each.code: each.tried for each in result.findings if each.tried}


def test_a_clean_pack_is_isolated_with_nothing_left_out():
    pack = Translations.of()
    result = judged(pack, pack.batch(), strict=True)
    assert result and not [each for each in result.findings if each.severity != "info"], result
    assert judged(pack, pack.batch(labels=None, decoder_input_ids=pack.batch()["decoder_input_ids"]), strict=True)


@pytest.mark.parametrize("lengths", [UNEVEN, [(7, 4, 9), (9, 7, 4)]])
def test_targets_of_other_lengths(lengths):
    pack = Translations.of(*lengths)
    options = {"call": encoder_first, "decoder_lengths": pack.decoder_lengths}
    result = judged(pack, pack.batch(cross_mask=pack.cross_mask), strict=True, **options)
    assert result and not [each for each in result.findings if each.severity != "info"], result
    assert (result.measures["source_lengths"], result.measures["lengths"]) == tuple([list(each)] for each in lengths)


@pytest.mark.parametrize(
    "opened, module, code",
    [
        ("attention_mask", ENCODER, "source-unmasked"),
        ("cross_mask", CROSS, "source-unmasked"),
        ("decoder_attention_mask", DECODER, "decoder-unmasked"),
    ],
)
def test_each_kind_of_attention_is_probed(opened, module, code):
    pack = Translations.of(*UNEVEN)
    batch = pack.batch(cross_mask=pack.cross_mask)
    batch[opened] = None if module == DECODER else torch.zeros_like(batch[opened])
    result = judged(pack, batch, encoder_first, decoder_lengths=pack.decoder_lengths)
    assert (result.verdict, result.measures["modules"][0], tried(result)) == ("leaks", module, {code: "isolated"}), (
        result
    )
    assert all(name.split(".")[::5] == module.split(".")[::5] for name in result.measures["modules"]), result.measures


def test_a_naive_pack_gets_all_three_fixes():
    pack = Translations.of(*UNEVEN)
    batch = pack.batch(attention_mask=None, decoder_attention_mask=None, decoder_input_ids=None)
    result = judged(pack, batch, decoder_lengths=pack.decoder_lengths)
    assert tried(result) == dict.fromkeys(["decoder-start-lost", "source-unmasked", "decoder-unmasked"], "isolated")
    assert {ENCODER, DECODER, CROSS} <= set(result.measures["modules"])


def test_only_the_decoder_is_causal():
    pack = Translations.of()
    both_ways = additive(same_example(pack.lengths, pack.lengths))
    assert judged(pack, pack.batch(decoder_attention_mask=both_ways)).codes[0] == "sees-future"
    causal = additive(same_example(pack.lengths, pack.lengths).tril())
    result = judged(pack, pack.batch(attention_mask=causal, cross_mask=both_ways), encoder_first)
    assert (result.verdict, tried(result)) == ("differs", {"source-mask-wrong": "isolated"}), result


def test_labels_shifted_over_the_whole_row():
    pack = Translations.of()
    result = judged(pack, pack.batch(decoder_input_ids=None))
    assert (result.verdict, tried(result)) == ("differs", {"decoder-start-lost": "isolated"}), result
    pack.targets[0][-1] = 55
    assert judged(pack, pack.batch(decoder_input_ids=None)).verdict == "leaks"


def test_a_shift_over_the_row_is_seen_though_the_last_labels_are_masked():
    pack = Translations.of()
    batch = pack.batch()
    batch["decoder_input_ids"] = pack.model.prepare_decoder_input_ids_from_labels(batch["labels"])
    batch["labels"][batch["labels"] == 1] = -100
    assert judged(pack, batch, diagnose=False).verdict == "differs"


def test_labels_that_are_not_shifted():
    pack = Translations.of()
    batch = pack.batch(decoder_input_ids=pack.batch()["labels"])
    assert judged(pack, batch, quick=True).codes[0] == "labels-unshifted"


def test_a_decoder_that_reads_the_labels_of_another_example():
    pack = Translations.of((6, 6, 6))
    batch = pack.batch(decoder_input_ids=pack.batch()["decoder_input_ids"].roll(6, 1))
    assert judged(pack, batch, quick=True).verdict == "leaks"


def test_a_target_that_ends_in_the_start_token_is_not_trained_on_the_next():
    pack = Translations.of()
    pack.model.config.pad_token_id = 3
    pack.targets = [[*each[:-1], 0] for each in pack.targets]
    assert not judged(pack, pack.batch(), quick=True).status


def test_an_encoder_that_has_run_already_is_not_covered():
    pack = Translations.of()
    batch = pack.batch(labels=None)
    batch["encoder_outputs"] = (pack.model.encoder(batch.pop("input_ids"))[0].detach(),)
    assert probes.check(pack.model, batch, pack.lengths).not_covered == ["the encoder"]


@pytest.mark.parametrize("shares_its_table", [False, True])
@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.sampled(2, rest="long")
def test_a_captured_step_that_runs_the_encoder_first(is_open, shares_its_table):
    pack = Translations.of(*UNEVEN)
    if shares_its_table:
        pack.model.encoder.embed_tokens = pack.model.decoder.embed_tokens = pack.model.shared
    batch = pack.batch(cross_mask=pack.cross_mask)
    batch["attention_mask"] *= not is_open
    with probes.capture(pack.model, pack.lengths, decoder_lengths=pack.decoder_lengths, strict=True) as seen:
        encoder_first(pack.model, batch).loss.backward()
    expected = ("leaks", {"source-unmasked": "isolated"}) if is_open else ("isolated", {})
    assert (seen.result.verdict, tried(seen.result)) == expected, seen.result


def test_a_table_that_encoder_and_decoder_share_on_equal_ids():
    pack = Translations.of()
    pack.model.encoder.embed_tokens = pack.model.decoder.embed_tokens = pack.model.shared
    pack.sources = [[0, *each[:-1]] for each in pack.targets]
    assert judged(pack, pack.batch())


@pytest.mark.parametrize("lengths, said", [(None, "decoder_lengths="), ([8, 8], "a source and a target")])
def test_lengths_that_do_not_fit(lengths, said):
    pack = Translations.of(*UNEVEN)
    with pytest.raises(probes.InputError, match=said):
        probes.check(pack.model, pack.batch(), pack.lengths, decoder_lengths=lengths)


def trainer_on(pack, collator, **settings):
    rows = [{"input_ids": source, "labels": target} for source, target in zip(pack.sources, pack.targets, strict=True)]
    trainer = plain_trainer(pack.model, datasets.Dataset.from_list(rows), collator, **settings)
    trainer.eval_dataset = trainer.processing_class = None
    return trainer


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("fault", [None, "crosses-boundary", "labels-on-padding"])
def test_a_trainer_that_pads(fault, smoothing):
    pack = Translations.of((7, 4), (5, 3))
    pack.targets[1] = pack.targets[0][2:]

    def padded(rows):
        def column(key, fill):
            return torch.nn.utils.rnn.pad_sequence([torch.tensor(row[key]) for row in rows], True, fill)

        ids = column("input_ids", 0)
        labels = column("labels", 0 if fault == "labels-on-padding" else -100)
        labels = labels.roll(int(fault == "crosses-boundary"), 0)
        shifted = pack.model.prepare_decoder_input_ids_from_labels(labels)
        return {"input_ids": ids, "attention_mask": ids != 0, "labels": labels, "decoder_input_ids": shifted}

    (result,) = probes.check_trainer(trainer_on(pack, padded, label_smoothing_factor=smoothing))
    assert [each.code for each in result.findings if each.severity == "error"] == ([fault] if fault else []), result
    assert "not-packed" in result.codes and ("the loss" in result.not_covered) == bool(smoothing), result


@pytest.mark.parametrize("fault", [None, "mask", "order", "one source"])
@pytest.mark.sampled(2, rest="long")
def test_a_trainer_that_packs(fault):
    pack = Translations.of((6, 6, 6))

    def packed(rows):
        targets = [row["labels"] for row in (rows[::-1] if fault == "order" else rows)]
        sources = [row["input_ids"] for row in (rows[:1] * len(rows) if fault == "one source" else rows)]
        made = Translations(pack.model, sources, targets)
        return made.batch(**{"attention_mask": None} if fault == "mask" else {})

    (result,) = probes.check_trainer(trainer_on(pack, packed))
    assert (result.verdict, result.status) == (("leaks", 1) if fault else ("isolated", 0)), result


@pytest.mark.parametrize("opened", [None, "attention_mask", "cross_mask"])
@pytest.mark.sampled(2, rest="long")
def test_a_trainer_that_runs_the_encoder_first(opened):
    pack = Translations.of(*UNEVEN)

    def packed(rows):
        made = Translations(pack.model, [row["input_ids"] for row in rows], [row["labels"] for row in rows])
        return {k: v * 0 if k == opened else v for k, v in made.batch(cross_mask=made.cross_mask).items()}

    trainer = trainer_on(pack, packed)
    trainer.compute_loss = lambda model, inputs, **_: encoder_first(model, inputs).loss
    (result,) = probes.check_trainer(trainer)
    assert result.verdict == ("leaks" if opened else "isolated"), result


@pytest.mark.parametrize("rolled, verdict", [(0, "isolated"), (1, "leaks")])
def test_a_trainer_whose_sources_are_clips(rolled, verdict):
    sizes = {"vocab_size": 96, "num_mel_bins": 8, "d_model": 24, "max_source_positions": 8, "pad_token_id": 3}
    sizes |= {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 24, "decoder_ffn_dim": 24}
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**sizes, decoder_start_token_id=0))
    rows = [{"input_features": torch.randn(8, 16), "labels": torch.randint(10, 80, (6,))} for _ in range(3)]

    def collate(rows):
        batch = transformers.default_data_collator(rows)
        return batch | {"input_features": batch["input_features"].roll(rolled, 0)}

    trainer = plain_trainer(model, rows, collate)
    trainer.eval_dataset = trainer.processing_class = None
    (result,) = probes.check_trainer(trainer)
    assert (result.verdict, result.not_covered) == (verdict, []), result


@pytest.mark.hub
@pytest.mark.long
def test_a_pretrained_t5():
    model, tokenizer = probes.load("google-t5/t5-small")
    assert isinstance(model, transformers.T5ForConditionalGeneration)
    pairs = {
        "The house is small.": "Das Haus ist klein.",
        "Thank you!": "Danke!",
        "We ride home today.": "Wir fahren heim.",
    }
    sources = tokenizer([f"translate English to German: {text}" for text in pairs])["input_ids"]
    pack = Translations(model, sources, tokenizer(list(pairs.values()))["input_ids"])
    options = {"call": encoder_first, "decoder_lengths": pack.decoder_lengths}
    assert judged(pack, pack.batch(cross_mask=pack.cross_mask), strict=True, **options)
    assert judged(pack, pack.batch(), diagnose=False, **options).verdict == "leaks"
