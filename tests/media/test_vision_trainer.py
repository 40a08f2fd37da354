"""Real trainers with vision collators. The truth is the dataset's."""

import copy
import random

import datasets
import pytest
import torch
import transformers
import trl
from PIL import Image

import probes
from fixtures.builders.models import byte_tokenizer
from fixtures.builders.multimodal import IMAGE, ONE_EACH, SQUARE_TOWER, TEXT, Pack
from fixtures.builders.trainers import plain_trainer, sentences, sft_trainer
from probes.models.media.image_formats import draw_image

pytestmark = [pytest.mark.filterwarnings("ignore::probes.CoverageWarning"), pytest.mark.usefixtures("no_repair_search")]
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{{ eos_token }}{% endfor %}"
)
OWN_IMAGES = "whether each example gets its own images and audio"


def vision_trainer():
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    pixels = transformers.CLIPImageProcessor(size={"shortest_edge": 4}, crop_size={"height": 4, "width": 4})
    options = {"patch_size": 2, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    processor = transformers.LlavaProcessor(pixels, tokenizer, chat_template=TEMPLATE, **options)
    torch.manual_seed(0)
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(**TEXT | {"vocab_size": len(tokenizer), "pad_token_id": 1}),
        vision_config=transformers.CLIPVisionConfig(**SQUARE_TOWER),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    rows = [
        {
            "messages": [{"role": "user", "content": "What?"}, {"role": "assistant", "content": text[:12]}],
            "images": [Image.fromarray((draw_image(number, 8, 8) * 127 + 127).byte().permute(1, 2, 0).numpy())],
        }
        for number, text in enumerate(sentences(6))
    ]
    model = transformers.LlavaForConditionalGeneration(config)
    return sft_trainer(model, datasets.Dataset.from_list(rows), tokenizer=processor, per_device_train_batch_size=3)


def flattened(batch):
    kept = batch["attention_mask"].bool()
    positions = (kept.cumsum(1) - 1)[kept][None]
    labels = batch["labels"][kept][None].masked_fill(positions == 0, -100)
    return {
        "input_ids": batch["input_ids"][kept][None],
        "labels": labels,
        "position_ids": positions,
        "pixel_values": batch["pixel_values"],
    }


def with_collator(change):
    trainer = vision_trainer()
    stock = trainer.data_collator
    trainer.data_collator = lambda rows: change(stock(rows))
    return probes.check_trainer(trainer)["train"]


def test_the_stock_vision_collator():
    result = probes.check_trainer(vision_trainer())["train"]
    assert result and "not-packed" in result.codes and not result.not_covered, result
    assert result.measures["side_inputs"] == {"pixel_values": [1, 2, 3]}


def test_a_vision_collator_that_packs():
    result = with_collator(flattened)
    assert result and result.measures["packed"] and not result.not_covered, result
    assert not [each for each in result.findings if each.severity != "info"], result


@pytest.mark.parametrize("packs, order", [(True, [0, 0, 2]), (False, [1, 0, 2])])
def test_a_collator_that_hands_example_2_the_picture_of_example_1(packs, order):
    def mixed_up(batch):
        batch["pixel_values"] = batch["pixel_values"][order if len(batch["pixel_values"]) == 3 else slice(None)]
        return flattened(batch) if packs else batch

    result = with_collator(mixed_up)
    assert result.verdict == "leaks" and [2, 1] in result.measures["leaking_pairs"], result
    assert {each.code: each.tried for each in result.findings}["input-misplaced"] == "isolated", result


def test_pictures_that_change_at_random_are_not_covered():
    result = with_collator(lambda batch: batch | {"pixel_values": batch["pixel_values"] + torch.randn(3, 4, 4)})
    assert result and result.not_covered == [OWN_IMAGES], result


def on_ready_rows(pack, rows, collate, **options):
    trainer = plain_trainer(pack.model, rows, collate, remove_unused_columns=False)
    trainer.eval_dataset = trainer.processing_class = None
    return probes.check_trainer(trainer, **options)["train"]


def rows_of(pack):
    return [{key: value[0] if key.endswith("ids") else value for key, value in each.items()} for each in pack.singles]


def packer(pack, change=lambda made: {}):
    def collate(rows):
        made = Pack(pack.model, [{k: v[None] if k.endswith("ids") else v for k, v in row.items()} for row in rows])
        return made.batch(labels=made.labels(), **change(made))

    return collate


def test_rows_that_hold_their_patches():
    pack = Pack.of("qwen2.5-vl", [[0], [], [1, 0]])
    result = on_ready_rows(pack, rows_of(pack), packer(pack))
    assert result and not result.not_covered, result


def test_a_collator_that_drops_the_pictures():
    pack = Pack.of("llava", ONE_EACH)
    result = on_ready_rows(pack, rows_of(pack), packer(pack, lambda made: {"pixel_values": None}))
    assert (result.verdict, result.codes[0]) == ("differs", "input-unlike-source"), result


@pytest.mark.parametrize("spoil", [torch.zeros_like, lambda pixels: pixels.unflatten(0, (-1, 2)).flip(1).flatten(0, 1)])
def test_a_collator_that_spoils_the_pictures_of_one_row_too(spoil):
    pack = Pack.of("llava", [[0, 0], [0, 0]])
    result = on_ready_rows(pack, rows_of(pack), on_pixels(pack, spoil))
    assert (result.verdict, result.codes[0]) == ("differs", "input-unlike-source"), result


def on_pixels(pack, change):
    return packer(pack, lambda made: {"pixel_values": change(made.batch()["pixel_values"])})


def test_a_collator_that_scales_the_pictures():
    pack = Pack.of("llava", ONE_EACH)
    result = on_ready_rows(pack, rows_of(pack), on_pixels(pack, lambda pixels: pixels * 2 - 1))
    assert result and not result.not_covered, result


@pytest.mark.parametrize("rolled", [0, 1])
def test_a_collator_that_seldom_flips_a_picture(rolled):
    pack, chances = Pack.of("llava", ONE_EACH), iter([1])

    def flipped(pixels):
        first = pixels[:1].flip(-1) if random.random() < next(chances, 0.1) else pixels[:1]
        return torch.cat([first, pixels[1:]]).roll(rolled, 0)

    result = on_ready_rows(pack, rows_of(pack), on_pixels(pack, flipped))
    assert (result.verdict, result.not_covered) == (("leaks", []) if rolled else ("isolated", [OWN_IMAGES])), result


def test_examples_of_one_text_that_get_one_picture():
    pack = Pack.of("llava", ONE_EACH)
    for single in pack.singles:
        single["input_ids"] = pack.singles[0]["input_ids"]
    assert on_ready_rows(pack, rows_of(pack), packer(pack))
    result = on_ready_rows(pack, rows_of(pack), on_pixels(pack, lambda pixels: pixels[[0] * len(pixels)]))
    assert result.verdict == "leaks" and "input-misplaced" in result.codes, result


@pytest.mark.parametrize("rolled, verdict", [(0, "isolated"), (1, "leaks")])
def test_a_collator_by_itself_is_held_against_its_examples(rolled, verdict):
    pack = Pack.of("llava", ONE_EACH)
    collator = on_pixels(pack, lambda pixels: pixels.roll(rolled, 0))
    result = probes.check_collator(collator, pack.model, examples=rows_of(pack), diagnose=False)
    assert (result.verdict, result.not_covered) == (verdict, []), result


def test_embeddings_that_are_changed_before_the_captured_call_are_named():
    pack = Pack.of("llava", [[], []])
    batch = pack.batch()
    with probes.capture(pack.model, pack.lengths, quick=True) as seen:
        vectors = pack.model.get_input_embeddings()(batch.pop("input_ids"))
        pack.model(inputs_embeds=vectors + vectors.mean(1), **batch)
    assert "what makes the model's inputs" in seen.result.not_covered


@pytest.mark.parametrize("rolled, verdict", [(0, "isolated"), (1, "leaks")])
def test_preference_pairs_with_pictures(rolled, verdict):
    sft = vision_trainer()
    rows = [
        {"prompt": row["messages"][:1], "chosen": row["messages"][1:], "images": row["images"]}
        | {"rejected": [{"role": "assistant", "content": f"No {number}"}]}
        for number, row in enumerate(sft.train_dataset.select(range(2)))
    ]
    settings = trl.DPOConfig(sft.args.output_dir, use_cpu=True, bf16=False, report_to=[], max_length=None)
    data = {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": sft.processing_class}
    trainer = trl.DPOTrainer(sft.model, copy.deepcopy(sft.model), args=settings, **data)
    stock = trainer.data_collator

    def collate(rows):
        batch = stock(rows)
        return batch | {"pixel_values": batch["pixel_values"].roll(rolled, 0)}

    trainer.data_collator = collate
    result = probes.check_trainer(trainer, quick=True)["train"]
    assert result.verdict == verdict and OWN_IMAGES not in result.not_covered, result


def test_a_tower_that_runs_before_the_captured_call_is_named():
    pack = Pack.of("llava", ONE_EACH)
    model, batch = pack.model, pack.batch()
    ids, pixels = batch.pop("input_ids"), batch.pop("pixel_values")
    with probes.capture(model, pack.lengths) as words_only:
        model(inputs_embeds=model.get_input_embeddings()(ids), **batch)
    with probes.capture(model, pack.lengths) as seen:
        features = torch.cat(list(model.model.get_image_features(pixels).pooler_output))
        model(
            inputs_embeds=model.get_input_embeddings()(ids).masked_scatter(ids[..., None] == IMAGE, features), **batch
        )
    assert (words_only.result.not_covered, seen.result.not_covered) == (
        [],
        ["what makes the model's inputs"],
    )


def test_rows_that_are_packed_already_need_the_source():
    pack = Pack.of("llava", ONE_EACH)
    batch = pack.batch(labels=pack.labels(), use_cache=None, **pack.media_in([1, 0, 2]))
    row = {key: value if key == "pixel_values" else value[0] for key, value in batch.items()}

    def collate(rows):
        return {key: value if key == "pixel_values" else value[None] for key, value in rows[0].items()}

    assert OWN_IMAGES in on_ready_rows(pack, [row], collate).not_covered
    assert on_ready_rows(pack, [row], collate, source=rows_of(pack)).verdict == "leaks"
