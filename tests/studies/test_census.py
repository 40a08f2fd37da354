import json

import pytest
import transformers

import probes
from probes import census as command
from probes.report.terminal import show
from probes.studies.census import judge_type, take_census

WINDOWED = ("isolated", "differs")


@pytest.mark.parametrize(
    "model_type, expected",
    [
        *(
            (name, ("isolated", "isolated"))
            for name in ("llama", "qwen3", "mixtral", "deepseek_v3", "gpt2", "param2moe")
        ),
        *((name, WINDOWED) for name in ("gemma3_text", "gpt_oss", "mistral")),
        ("mpt", ("leaks", "isolated")),
        *((name, ("leaks", "unsupported")) for name in ("bloom", "mamba")),
        *((name, ("leaks", "leaks")) for name in ("lfm2", "qwen3_5_text", "jamba", "falcon_h1")),
        ("roberta", ("differs", "differs")),
    ],
)
@pytest.mark.sampled(9, rest="long")
@pytest.mark.long
def test_architectures(model_type, expected):
    results = judge_type(model_type, ["position-ids", "block-mask"])
    assert tuple(result.verdict for result in results) == expected
    assert all(result.measures["modules"] for result in results if result.verdict in ("leaks", "differs"))
    assert not any("under-threshold" in result.codes for result in results)
    repaired = results[0].measures["repaired"]
    assert repaired["verdict"] == "isolated" and (repaired["remedy"] == "nothing") == (expected[0] == "isolated")


@pytest.mark.slow
def test_an_image_text_type_is_judged_with_pictures():
    (result,) = judge_type("gemma3", ["position-ids"])
    assert "sees-future" in result.codes and result.measures["side_inputs"] == {"pixel_values": [1, 3, 4]}


@pytest.mark.long
def test_a_twin_keeps_a_kind_of_layer_that_comes_late(tmp_path):
    kinds = ["full_attention"] * 9 + ["conv"] + ["full_attention"] * 6
    transformers.AutoConfig.for_model("lfm2", num_hidden_layers=16, layer_types=kinds).save_pretrained(tmp_path)
    twin = probes.tiny_twin(str(tmp_path))
    assert set(twin.config.layer_types) == set(kinds)
    assert probes.survey(twin, modes=["block-mask"]).results[0].measures["modules"] == ["model.layers.9.conv"]


@pytest.mark.long
def test_failures_do_not_stop_the_rest():
    from fixtures.workers.census import unruly_judge

    results = take_census(["crash", "hang", "raise", "fine"], ["naive"], jobs=4, timeout=25, judge=unruly_judge)
    assert [result.verdict for result in results] == ["inconclusive"] * 3 + ["leaks"]
    for result, reason in zip(results, ["crashed", "took over", "no such layer"], strict=False):
        assert reason in result.findings[0].message


@pytest.mark.long
def test_command(tmp_path, capsys):
    assert command.main(["gpt2", "vit", "--out", str(tmp_path), "--json"]) == 0
    results = {entry["name"]: entry for entry in json.loads(capsys.readouterr().out)["results"]}
    assert len(results) == 20 and results["gpt2/block-mask-only"]["verdict"] == "differs"
    assert results["gpt2/position-ids"]["measures"]["repaired"] == {
        "verdict": "isolated",
        "remedy": "nothing",
        "modules": [],
    }
    assert "| Repaired | Remedy |" in (tmp_path / "summary.md").read_text()
    assert results["vit/naive"]["verdict"] == "inconclusive" and results["vit/naive"]["findings"]
    assert command.main(["lama", "--out", str(tmp_path)]) == 2
    assert "llama" in capsys.readouterr().err


@pytest.mark.parametrize("model_type", ["bert", "distilbert"])
def test_the_twin_of_a_saved_encoder_is_an_encoder(model_type, tmp_path):
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    (result,) = probes.survey(probes.tiny_twin(str(tmp_path)), modes=["block-mask"])
    assert (result.verdict, result.measures["causal"]) == ("isolated", False)


@pytest.mark.long
def test_the_terminal_shows_each_remedy(capsys):
    results = [*judge_type("cpmant", list(probes.MODES)), *judge_type("lfm2", list(probes.MODES))]
    show(probes.Report({}, results, "census").to_dict())
    shown = " ".join(capsys.readouterr().out.split())
    assert "L none found" in shown and "I modules" in shown and "10 repaired" in shown and "1 are isolated" in shown
