"""Images and audio in a pack. Each verdict is compared with a brute force."""

import pytest
import torch
import transformers
from torch import nn

import probes
from fixtures.builders.multimodal import (
    FAMILIES,
    IMAGE,
    ONE_EACH,
    SQUARE_TOWER,
    TEXT,
    VIDEO,
    Pack,
    additive,
    mix_in_tower,
    same_example,
)
from fixtures.oracles.multimodal import logit_gap
from probes.diagnosis.explain import maps

pytestmark = pytest.mark.filterwarnings("ignore::probes.CoverageWarning")
ROUNDING = 1e-4
PLAIN = 1e-2


def clean(pack, batch, **options):
    assert logit_gap(pack, batch) < ROUNDING
    result = probes.check(pack.model, batch, pack.lengths, **options)
    assert (result.verdict, result.status) == ("isolated", 0), result
    assert not {each.code for each in result.findings if each.severity == "warning"} - {"under-threshold"}, result
    assert set(result.not_covered) <= {"examples longer than sliding_window"}, result
    return result


def mended(pack, batch, verdict, code, **options):
    assert logit_gap(pack, batch) > PLAIN
    result = probes.check(pack.model, batch, pack.lengths, **options)
    assert result.verdict == verdict and result.measures["modules"], result
    assert {each.code: each.tried for each in result.findings}.get(code) == "isolated", result
    return result


@pytest.mark.parametrize("family", FAMILIES)
def test_a_correct_pack_with_no_image_or_several_is_isolated_and_trained_as_alone(family):
    pack = Pack.of(family)
    result = clean(pack, pack.batch(labels=pack.labels()))
    assert list(result.measures["side_inputs"].values()) == [[1, 3, 4]]
    assert result.measures["gradient_gap"] < ROUNDING


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.sampled(2, rest="long")
def test_an_example_that_gets_anothers_image(family):
    pack = Pack.of(family, ONE_EACH)
    key = "input_features" if "audio" in family else "pixel_values"
    entries = len(pack.singles[0][key])
    owners = {key: torch.tensor([1, 0, 2]).repeat_interleave(entries)}
    result = mended(pack, pack.batch(**pack.media_in([1, 0, 2])), "leaks", "input-misplaced", owners=owners)
    assert sorted(result.measures["leaking_pairs"]) == [[1, 2], [2, 1]]
    assert "example 1 is handed the" in repr(result)
    clean(pack, pack.batch(), owners={key: torch.arange(3).repeat_interleave(entries)}, quick=False)


@pytest.mark.parametrize("family", ["qwen2.5-vl", "qwen2-audio"])
def test_items_of_unlike_size_in_the_wrong_order_need_no_owners(family):
    pack = Pack.of(family, [[0], [2], [1]])
    mended(pack, pack.batch(**pack.media_in([1, 0, 2])), "leaks", "input-misplaced")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tower_that_attends_across_images(family):
    pack = Pack.of(family, ONE_EACH)
    name = mix_in_tower(pack.model)
    assert logit_gap(pack, pack.batch()) > ROUNDING
    result = probes.check(pack.model, pack.batch(), pack.lengths)
    assert (result.verdict, result.measures["modules"]) == ("leaks", [name]), result
    assert result.findings[1].code == "side-inputs-mixed"


def test_a_frozen_tower_that_mixes_without_a_gradient():
    pack = Pack.of("llava", ONE_EACH)
    name = mix_in_tower(pack.model)
    tower = pack.model.model.vision_tower
    tower.forward = torch.no_grad()(tower.forward)
    result = probes.check(pack.model, pack.batch(), pack.lengths)
    assert (result.verdict, result.measures["modules"]) == ("leaks", [name]), result


@pytest.mark.parametrize("family", ["qwen2.5-vl", pytest.param("qwen3-vl", marks=pytest.mark.slow)])
def test_mrope_positions(family):
    pack = Pack.of(family)
    mask = pack.mask(two_way=False)
    grid = pack.grid_positions
    mended(pack, pack.batch(position_ids=pack.flat, attention_mask=mask), "differs", "mrope-positions-flat")
    mended(pack, pack.batch(position_ids=grid), "leaks", "mrope-text-row-missing")
    first_only = grid.masked_fill(torch.arange(grid.shape[-1]) >= pack.lengths[0], 1)
    mended(pack, pack.batch(position_ids=first_only, attention_mask=mask), "differs", "mrope-positions-wrong")
    clean(pack, pack.batch(position_ids=grid + 300, attention_mask=mask))


def test_token_types_that_only_the_positions_need_may_be_dropped():
    pack = Pack.of("qwen2.5-vl")
    clean(pack, pack.batch(mm_token_type_ids=None))
    flat = pack.flat.expand(4, 1, -1)
    mended(pack, pack.batch(mm_token_type_ids=None, position_ids=flat), "differs", "mrope-positions-flat")


@pytest.mark.slow
def test_gemmas_two_way_image_block():
    pack = Pack.of("gemma3")
    mended(pack, pack.batch(attention_mask=pack.mask(two_way=False)), "differs", "mask-erases-image-block")
    pack = Pack.of("gemma3", [[0], [0]], opens_with_image=True)
    pack.singles.reverse()  # transformers gives each example the blocks of the row's first columns.
    clean(pack, pack.batch(attention_mask=None))
    for types in (None, torch.zeros_like(pack.flat)):
        mended(pack, pack.batch(attention_mask=None, token_type_ids=types), "differs", "token-types-lost")


def test_text_sees_the_future_in_gemma_behind_an_example_that_opens_with_an_image():
    pack = Pack.of("gemma3", [[0], []], opens_with_image=True)
    assert mended(pack, pack.batch(attention_mask=None), "leaks", "image-blocks-misplaced").codes[0] == "sees-future"


def test_a_causal_model_whose_mask_opens_its_images_differs():
    pack = Pack.of("llava")
    batch = pack.batch(attention_mask=pack.mask(two_way=True))
    assert logit_gap(pack, batch) > PLAIN
    assert probes.check(pack.model, batch, pack.lengths, diagnose=False).verdict == "differs"


def test_text_that_sees_the_image_behind_it():
    pack = Pack.of("llava", ONE_EACH)
    allowed = same_example(pack.lengths, pack.lengths)
    filled = pack.batch()["input_ids"][0] == IMAGE
    batch = pack.batch(attention_mask=additive(allowed.tril() | (allowed & filled)))
    assert "sees-future" in probes.check(pack.model, batch, pack.lengths, diagnose=False).codes


def test_videos_beside_images():
    pack = Pack.of("qwen2.5-vl", [[0], [1], [0]])
    index = pack.model.model.get_rope_index
    video = pack.singles[1]
    batch = pack.batch(**pack.media_in([0, 2]))
    video |= {"pixel_values_videos": video.pop("pixel_values"), "video_grid_thw": video.pop("image_grid_thw")}
    video["input_ids"][video["input_ids"] == IMAGE] = VIDEO
    video["mm_token_type_ids"] *= 2
    span = slice(pack.lengths[0], sum(pack.lengths[:2]))
    batch["position_ids"][1:, :, span] = index(
        video["input_ids"], video["mm_token_type_ids"], None, video["video_grid_thw"]
    )[0]
    for key, value in video.items():
        batch[key] = torch.cat([each[key] for each in pack.singles], 1) if key.endswith("ids") else value
    assert clean(pack, batch).measures["side_inputs"] == {"pixel_values": [1, 3], "pixel_values_videos": [2]}


def test_equal_texts_with_unlike_pictures():
    pack = Pack.of("llava", ONE_EACH)
    pack.singles[1]["input_ids"] = pack.singles[0]["input_ids"]
    clean(pack, pack.batch(labels=pack.labels()))


def test_a_picture_that_reaches_nothing_is_not_covered():
    pack = Pack.of("gemma3", ONE_EACH)
    nn.init.zeros_(pack.model.model.multi_modal_projector.mm_input_projection_weight)
    assert "input pixel_values" in probes.check(pack.model, pack.batch(), pack.lengths).not_covered


def test_half_precision_training_with_checkpoints():
    pack = Pack.of("qwen3-vl")
    pack.model.bfloat16().train().gradient_checkpointing_enable()
    assert probes.check(pack.model, pack.batch(), pack.lengths).verdict == "isolated"
    assert (
        probes.check(
            pack.model, pack.batch(position_ids=pack.flat.expand(4, 1, -1)), pack.lengths, diagnose=False
        ).verdict
        == "differs"
    )


def test_placeholders_with_no_picture():
    pack = Pack.of("llava")
    result = probes.check(pack.model, pack.batch(pixel_values=None), pack.lengths)
    assert (result.verdict, result.codes[0]) == ("inconclusive", "placeholders-unfilled"), result


def test_a_projector_that_reverses_the_pictures():
    pack = Pack.of("llava", ONE_EACH)
    pack.model.model.multi_modal_projector.register_forward_hook(lambda module, args, output: output.flip(0))
    result = probes.check(pack.model, pack.batch(), pack.lengths)
    assert result.codes[:2] == ["crosses-boundary", "side-inputs-mixed"], result


def test_a_prompt_that_is_read_both_ways_is_no_alarm():
    pack = Pack.of("llava", ONE_EACH)
    text = TEXT | {"model_type": "gemma"}
    sizes = {"projection_dim": 32, "hidden_size": 32, "vocab_size": 96, "image_token_index": IMAGE}
    config = transformers.PaliGemmaConfig(text_config=text, vision_config=dict(SQUARE_TOWER), **sizes)
    pack.model = transformers.PaliGemmaForConditionalGeneration(config).eval()
    for single, length in zip(pack.singles, pack.lengths, strict=True):
        single["token_type_ids"] = (torch.arange(length) >= length - 4).long()[None]
    batch = pack.batch(attention_mask=None, position_ids=pack.flat + 1)
    batch["labels"] = batch["input_ids"].masked_fill(batch["token_type_ids"] == 0, -100)
    assert logit_gap(pack, batch) < 1e-4
    result = probes.check(pack.model, batch, pack.lengths)
    assert result and not result.not_covered, result


@pytest.mark.parametrize("family, two_way", [("gemma3", True), ("llava", False)])
def test_the_intended_mask_is_open_inside_images_only_where_the_model_is(family, two_way):
    pack = Pack.of(family)
    batch = pack.batch(attention_mask=pack.mask(two_way=not two_way))
    result = probes.check(pack.model, batch, pack.lengths, quick=True, diagnose=False, explain=True)
    assert ((maps.from_json(result.evidence["intended"]) != 0) == (pack.mask(two_way=two_way)[0, 0] == 0).numpy()).all()
