import json
import shutil
import sys
import textwrap

import pytest

from probes import compare, trainer


def run(capsys, *argv):
    return trainer.main(list(map(str, argv))), *capsys.readouterr()


@pytest.mark.parametrize(
    "ours, theirs, status",
    [
        pytest.param([], [], 0, marks=pytest.mark.slow),
        (["--tiny"], ["--strategy", "wrapped"], 1),
        ([], ["--attn", "flash_attention_2"], 0),
        pytest.param(["--tiny"], ["--attn", "flash_attention_2"], 0, marks=pytest.mark.slow),
    ],
)
@pytest.mark.sampled(2, rest="long")
def test_an_unchanged_script(capsys, model_folder, tmp_path, ours, theirs, status):
    script = ["fixtures/workers/train.py", model_folder, tmp_path / "run", "--api-key", "s3cret", *theirs]
    found, out, _ = run(capsys, "--out", tmp_path / "out", "--json", *ours, *script)
    record = json.loads(out)
    assert found == status and "s3cret" not in out
    assert record["environment"]["command"].endswith(" ".join(["--api-key", "REDACTED", *theirs]))
    assert record["results"][0]["measures"]["boundaries"] == ["the source examples"]
    assert record["environment"]["tiny"] == bool(ours)
    assert record["environment"]["backend"] == (theirs[1] if "--attn" in theirs else "sdpa")
    assert not list((tmp_path / "run").rglob("*"))


@pytest.mark.slow
def test_tiny_loads_as_asked_and_names_what_it_leaves_out(capsys, model_folder, tmp_path):
    shutil.copytree(model_folder, tmp_path / "models/small")
    script = f"""
        import transformers as t

        class Mine(t.LlamaForCausalLM):
            pass

        where = dict(pretrained_model_name_or_path={str(tmp_path / "models")!r}, subfolder="small")
        model = Mine.from_pretrained(**where, use_cache=False, quantization_config=dict(load_in_4bit=True))
        assert model.config.use_cache is False
        args = t.TrainingArguments("run", per_device_train_batch_size=2, use_liger_kernel=True, deepspeed="ds.json")
        rows = [dict(input_ids=[*range(60, 60 + length)]) for length in range(10, 18)]
        t.Trainer(model, args, t.DataCollatorWithFlattening(), rows).train()
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(script))
    status, out, err = run(capsys, "--out", tmp_path / "out", "--json", "--tiny", "--strict", tmp_path / "train.py")
    assert status == 3, err
    (result,) = json.loads(out)["results"]
    gaps = {entry["part"]: entry["note"] for entry in result["measures"]["coverage"] if entry["state"] == "not-covered"}
    assert set(gaps) == {"Liger's kernels", "DeepSpeed", "quantization", "the code of Mine"}
    assert all("Leave out --tiny" in note for note in gaps.values())


@pytest.mark.long
def test_a_config_and_an_upgrade_that_flips_its_verdict(capsys, model_folder, tmp_path):
    for strategy, status in (("bfd", 0), ("wrapped", 1)):
        (tmp_path / "sft.yaml").write_text(
            f"\ufeffmodel_name_or_path: {model_folder}\r\ndataset_name: fixtures/chat\r\noutput_dir: {tmp_path}/run\r\n"
            f"packing: true\r\npacking_strategy: {strategy}\r\nmax_length: 200\r\nlearning_rate: 2e-5\r\n"
            "per_device_train_batch_size: 2\r\nbf16: true\r\nuse_peft: true\r\nlora_target_modules: all-linear\r\n"
            "push_to_hub: true\r\nreport_to: wandb\r\neval_strategy: epoch\r\ndataset_test_split: train\r\n"
        )
        found, out, err = run(capsys, "--config", tmp_path / "sft.yaml", "--out", tmp_path / strategy)
        assert found == status, out + err
        assert "explanation-failed" not in out
    old, new = (str(tmp_path / name / "report.json") for name in ("bfd", "wrapped"))
    assert compare.main([old, new]) == 1
    out = capsys.readouterr().out
    assert "train: isolated -> leaks" in out and "packing.packing_strategy: bfd -> wrapped" in out
    assert [compare.main([new, old]), compare.main([new, new])] == [0, 0]


@pytest.mark.parametrize(
    "text, message",
    [("print('hello')", "without calling Trainer.train"), ("1 / 0", "ZeroDivisionError"), ("exit(4)", "stopped")],
)
def test_a_script_that_never_trains(capsys, tmp_path, text, message):
    (tmp_path / "train.py").write_text(text)
    status, _, err = run(capsys, "--out", tmp_path, tmp_path / "train.py")
    assert status == 2 and message in err


def test_missing_trl_names_the_extra(capsys, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "trl", None)
    status, _, err = run(capsys, "--out", tmp_path, "--config", "fixtures/sft.yaml")
    assert status == 2 and '".[trl]"' in err


@pytest.mark.parametrize(
    "new, status",
    [
        ([{"name": "train", "verdict": "inconclusive"}], 3),
        ([{"name": "eval", "verdict": "isolated"}], 3),
        (
            [{"name": "train", "verdict": "isolated", "findings": [{"code": "c", "severity": "error", "message": ""}]}],
            1,
        ),
        ([{"name": "train", "verdict": "great"}], 2),
        ([{"name": "train", "verdict": "isolated", "measures": None}], 2),
        ([{"name": "train", "verdict": "isolated", "findings": None}], 2),
        ([{"name": "train", "verdict": "leaks", "findings": [{"code": "c"}]}], 2),
        ([], 2),
    ],
)
def test_compare_status(tmp_path, new, status):
    for name, results in (("old", [{"name": "train", "verdict": "isolated"}]), ("new", new)):
        (tmp_path / name).write_text(json.dumps({"schema": 1, "environment": {}, "results": results}))
    assert compare.main([str(tmp_path / "old"), str(tmp_path / "new")]) == status
