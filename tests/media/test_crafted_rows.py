"""The leak command and the census on image-text models and encoder-decoders."""

import json

import pytest
import torch
import transformers

import probes
from fixtures.builders.models import byte_tokenizer
from fixtures.builders.multimodal import Pack, tiny_t5
from fixtures.oracles.multimodal import logit_gap
from probes import leak
from probes.report.summary import summarize
from probes.studies.census import image_text_types, judge_type, take_census

pytestmark = pytest.mark.filterwarnings("ignore::probes.CoverageWarning")


def command(tmp_path, *argv):
    status = leak.main([*map(str, argv), "--no-figures", "--out", str(tmp_path / "out")])
    return status, json.loads((tmp_path / "out/report.json").read_text())["results"][0]


def test_a_tiny_twin_gets_pictures_and_four_rows_of_positions(tmp_path):
    status, result = command(tmp_path, "qwen2_5_vl", "--tiny", "--mode", "position-ids", "--strict")
    assert (status, result["measures"]["side_inputs"]) == (0, {"pixel_values": [1, 3, 4]})
    assert any("position_ids has 4 rows" in each["message"] for each in result["findings"])


def test_a_saved_checkpoint_with_pictures_and_without(tmp_path):
    model = Pack.of("llava").model
    model.resize_token_embeddings(300, mean_resizing=False)
    model.config.image_token_index = 299
    model.save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    status, result = command(tmp_path, tmp_path, "--mode", "varlen")
    assert (status, result["measures"]["side_inputs"]) == (0, {"pixel_values": [1, 3, 4]})
    status, result = command(tmp_path, tmp_path, "--mode", "varlen", "--text-only", "--strict")
    assert status == 3 and "images" in result["findings"][0]["message"]


def test_an_encoder_decoder_is_surveyed():
    report = probes.survey(tiny_t5(), examples=[[11, 12, 13, 1], [21, 22, 1]], modes=["naive", "block-mask"])
    assert [result.verdict for result in report] == ["leaks", "isolated"]
    assert not [each for result in report for each in result.codes if each == "explanation-failed"]
    with pytest.raises(probes.RepairError, match="encoder-decoder"):
        probes.isolate(tiny_t5())


@pytest.mark.slow
@pytest.mark.parametrize(
    "model_type, key, owners",
    [
        pytest.param("florence2", "pixel_values", [1, 3, 4], id="a decoder inside another"),
        pytest.param("blip-2", "pixel_values", [1, 2, 3, 4], id="no run without a picture"),
        pytest.param("kosmos-2.5", "flattened_patches", [1, 3, 4], id="patches that hold their places"),
    ],
)
def test_nothing_crosses_under_a_mask(model_type, key, owners):
    (result,) = judge_type(model_type, ["block-mask"])
    assert result.verdict in ("isolated", "differs") and result.measures["side_inputs"][key] == owners, result


def test_a_twin_keeps_its_tower_only_on_request():
    assert not any("vision" in name for name, _ in probes.tiny_twin("gemma3").named_modules())


def test_the_twin_of_bart_has_an_encoder_where_a_checkpoint_does():
    saved = transformers.BartConfig(architectures=["BartModel"])
    twins = [type(probes.tiny_twin(source)).__name__ for source in ("bart", saved)]
    assert twins == ["BartForCausalLM", "BartForConditionalGeneration"]


def test_a_repair_says_that_it_saw_no_images():
    pack = Pack.of("llava")
    repair = probes.isolate(pack.model)
    assert repair.not_tried == ("images or audio",) and "Not tried on images" in repr(repair)
    assert logit_gap(pack, pack.batch(attention_mask=torch.ones_like(pack.flat))) < 1e-4


@pytest.mark.slow
def test_a_repair_refuses_flat_positions_for_images_under_mrope():
    pack = Pack.of("qwen2.5-vl")
    probes.isolate(pack.model)
    with_image = next(single for single in pack.singles if "pixel_values" in single)
    for each in (pack, Pack(pack.model, [with_image])):
        assert logit_gap(each, each.batch()) < 1e-4
        with pytest.raises(probes.RepairError, match="four sections"):
            logit_gap(each, each.batch(position_ids=each.flat))


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["qwen3_vl", "llava_next", "idefics3", "minicpmv4_6", "kosmos-2"])
def test_each_form_of_picture(model_type):
    (result,) = judge_type(model_type, ["naive"])
    assert result.verdict == "leaks" and {1, 3, 4} <= set(result.measures["side_inputs"]["pixel_values"])


@pytest.mark.long
def test_the_census_covers_four_fifths_of_the_image_text_types():
    types = image_text_types()
    report = take_census(types, ["naive"])
    shown = [each for each in report if "side_inputs" in each.measures and each.verdict == "leaks"]
    assert len(shown) >= 0.8 * len(types)
    assert f"Of the {len(types)} image-text types" in summarize(report.to_dict()).conclusion


def test_a_twin_of_t5_needs_no_start_token():
    report = probes.survey(probes.tiny_twin("t5"), modes=["block-mask"], explain=False, quick=True)
    assert report["block-mask"].verdict == "isolated"
