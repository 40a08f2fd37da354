"""`python -m probes.trainer OUTPUT_DIR`, on the folders of real runs."""

import dataclasses
import json
import re
import shutil
import subprocess
from importlib.metadata import version
from pathlib import Path

import peft
import pytest
import torch
import transformers
import trl

import probes
from fixtures.builders.models import tiny
from fixtures.builders.trainers import dpo_trainer, plain_trainer, sentences, sft_trainer, snapshot
from probes import trainer
from probes.training.finished.folder import read_run
from probes.training.finished.saved_arguments import read_arguments

pytestmark = pytest.mark.usefixtures("no_repair_search")
TOKEN = "hf_s3cret"
SDPA = ("--attn", "sdpa")


@dataclasses.dataclass
class OwnConfig(trl.SFTConfig):
    my_packing: bool = False
    api_key: str = TOKEN


def finish(build, folder, model, *, save=True, **settings):
    run = build(model, output_dir=str(folder), **{"save_strategy": "steps", "save_steps": 1, **settings})
    run.train()
    if save:
        run.save_model()
    return folder


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.fixture(scope="module")
def sound(tmp_path_factory, model_folder):
    return finish(sft_trainer, tmp_path_factory.mktemp("sound"), load(model_folder), packing=True, hub_token=TOKEN)


@pytest.fixture(scope="module")
def wrapped(tmp_path_factory, model_folder):
    folder = tmp_path_factory.mktemp("wrapped")
    return finish(sft_trainer, folder, load(model_folder), save=False, packing=True, packing_strategy="wrapped")


@pytest.fixture
def copy(sound, tmp_path):
    """The sound run without its checkpoints, to be changed."""
    return Path(shutil.copytree(sound, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoint-*")))


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Run the command, and return its status with its output, or with its error if it has no output."""
    monkeypatch.setattr("probes.report.figures.figures_for", lambda record: {})

    def run(*argv):
        capsys.readouterr()
        status = trainer.main(["--out", str(tmp_path / "out"), "--no-figures", *map(str, argv)])
        out, err = capsys.readouterr()
        assert TOKEN not in out + err
        return status, out or err

    return run


@pytest.fixture
def check(command):
    def run(*argv):
        status, out = command("--json", *argv)
        assert status != 2, out
        report = probes.Report.from_dict(json.loads(out))
        assert report.status == status
        return report

    return run


def change_arguments(folder, cls=None, **values):
    arguments = torch.load(folder / "training_args.bin", weights_only=False)
    arguments.__class__ = cls or type(arguments)
    vars(arguments).update(values)
    torch.save(arguments, folder / "training_args.bin")


def change_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def text_file(tmp_path):
    path = tmp_path / "train.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in sentences(6)))
    return path


def test_a_sound_run_passes_and_is_left_alone(check, sound, tmp_path):
    before = snapshot(sound)
    report = check(sound, *SDPA)
    (result,) = report
    assert report.status == 0 and result.measures["packed"]
    assert any("made-up examples" in note for note in result.measures["stand_ins"])
    assert any("script's own code" in part for part in result.not_covered)
    assert snapshot(sound) == before
    assert not any(TOKEN.encode() in file.read_bytes() for file in (tmp_path / "out").iterdir())


@pytest.mark.slow
def test_each_usual_backend_is_probed_where_none_is_recorded(check, sound):
    result = check(sound)["train"]
    assert result.status == 0
    assert result.measures["backends"] == dict.fromkeys(["sdpa", "flash_attention_2", "eager"], "isolated")


def test_a_wrapped_run_leaks_on_its_source(check, wrapped, tmp_path):
    report = check(wrapped, *SDPA, "--source", text_file(tmp_path))
    assert report["train"].verdict == "leaks"
    assert report.environment["model"] == str(wrapped / "checkpoint-2")
    assert report["train"].measures["boundaries"] == ["the source examples"]
    assert not any("made-up" in note for note in report["train"].measures["stand_ins"])


def test_other_versions_get_no_pass_and_a_line_to_install(command, copy):
    card = copy / "README.md"
    card.write_text(re.sub("- TRL: .*", "- TRL: 0.19.1", card.read_text()))
    status, out = command(copy, *SDPA, "--quick")
    assert status == 3
    assert f"pip install trl==0.19.1 transformers=={version('transformers')}" in out.splitlines()[-1]


def test_a_fault_under_other_versions_says_whose_it_is(command, copy):
    change_json(copy / "config.json", transformers_version="4.49.0")
    change_arguments(copy, packing_strategy="wrapped")
    status, out = command(copy, *SDPA, "--quick")
    assert status == 1
    assert re.search(r"train: leaks\..* The run used transformers 4\.49\.0.* holds for the installed versions", out)


@pytest.mark.slow
def test_a_version_that_is_written_nowhere_must_be_given(check, copy):
    (copy / "README.md").unlink()
    assert "versions-unknown" in check(copy, *SDPA, "--quick")["train"].codes
    assert check(copy, *SDPA, "--quick", "--ran-with", f"trl=={version('trl')}").status == 0


@pytest.mark.slow
def test_arguments_of_another_release_overrule_the_card(check, copy):
    arguments = torch.load(copy / "training_args.bin", weights_only=False)
    del arguments.packing_strategy
    torch.save(arguments, copy / "training_args.bin")
    report = check(copy, *SDPA)
    assert report.status == 3 and "versions-unknown" in report["train"].codes


def test_the_latest_whole_checkpoint_is_read(wrapped, tmp_path):
    for step in (9, 10, 11):
        shutil.copytree(wrapped / "checkpoint-1", tmp_path / f"checkpoint-{step}")
    (tmp_path / "checkpoint-11/config.json").unlink()
    assert read_run(tmp_path).saved.name == "checkpoint-10"
    assert "- TRL:" in read_run(wrapped / "checkpoint-1").cards


@pytest.mark.slow
def test_a_folder_of_two_runs_gets_no_pass(check, copy, wrapped):
    shutil.copytree(wrapped / "checkpoint-2", copy / "checkpoint-2")
    result = check(copy, *SDPA, "--quick")["train"]
    assert result.verdict == "inconclusive" and "several-runs" in result.codes
    assert read_run(copy / "training_args.bin").unlike == []


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_code_in_the_pickle_is_not_run(command, copy, tmp_path):
    marker = tmp_path / "ran"
    change_arguments(copy, run_name=Payload(marker))
    assert read_arguments(copy / "training_args.bin").values["packing"] is True
    torch.save(Payload(marker), copy / "training_args.bin")
    status, err = command(copy)
    assert status == 2 and "does not hold a trainer's arguments" in err
    assert not marker.exists()
    torch.load(copy / "training_args.bin", weights_only=False).close()
    assert marker.exists(), "the payload must work, or this test shows nothing"


@pytest.mark.parametrize("protocol", [2, 4])
def test_enums_and_dtypes_are_read_as_text(copy, protocol):
    path = copy / "training_args.bin"
    arguments = torch.load(path, weights_only=False)
    arguments.model_init_kwargs = {"dtype": torch.bfloat16}
    torch.save(arguments, path, pickle_protocol=protocol)
    values = read_arguments(path).values
    assert (values["save_strategy"], values["model_init_kwargs"]) == ("steps", {"dtype": "bfloat16"})


def test_remote_code_runs_only_on_request(command, copy, tmp_path):
    (copy / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    change_json(copy / "config.json", model_type="own", auto_map={"AutoConfig": "own.Config"})
    change_arguments(copy, trust_remote_code=True, model_init_kwargs={"trust_remote_code": True})
    status, err = command(copy)
    assert status == 2 and "--trust-remote-code" in err
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("training_args.bin", None, "holds no training_args.bin"),
        ("training_args.bin", b"version https://git-lfs", "it is damaged"),
        ("config.json", b"{", "is not JSON"),
        ("config.json", None, "Pass --base-model"),
    ],
)
def test_a_broken_folder_is_bad_input(command, copy, name, content, message):
    (copy / name).unlink()
    if content is not None:
        (copy / name).write_bytes(content)
    status, err = command(copy)
    assert status == 2 and message in err


def test_flags_that_do_not_fit_are_refused(command, copy):
    status, err = command(copy, "--out", copy / "report")
    assert status == 2 and "Pass another --out" in err
    status, err = command(*SDPA, "fixtures/workers/train.py")
    assert status == 2 and "--attn is only for a finished run" in err
    with pytest.raises(SystemExit, match="2"):
        command(copy, "fixtures/workers/train.py")


@pytest.mark.parametrize("flags, expected", [([], {}), (["--audit-all"], {"audit_all": True})])
def test_audit_all_is_passed_on_only_when_given(command, copy, monkeypatch, flags, expected):
    seen = []

    def check_trainer(trainer, *, source, quick, strict, explain, **others):
        seen.append(others)
        return probes.Report({}, [probes.Result("train", "inconclusive")], "trainer")

    monkeypatch.setattr("probes.training.finished.check.check_trainer", check_trainer)
    command(copy, *SDPA, *flags)
    assert seen == [expected]


def test_backends_that_disagree_give_no_answer(check, copy, monkeypatch):
    def check_trainer(trainer, **options):
        verdict = "leaks" if trainer.model.config._attn_implementation == "eager" else "isolated"
        return probes.Report({}, [probes.Result("train", verdict)], "trainer")

    monkeypatch.setattr("probes.training.finished.check.check_trainer", check_trainer)
    report = check(copy)
    assert report.status == 3 and "backend-unknown" in report["train"].codes
    change_arguments(copy, model_init_kwargs={"attn_implementation": "eager", "token": TOKEN})
    assert check(copy).status == 1


@pytest.mark.parametrize(
    "cls, values",
    [
        (None, {"dataset_kwargs": {"skip_prepare_dataset": True}}),
        (trl.GRPOConfig, {}),
        (transformers.TrainingArguments, {}),
        pytest.param(OwnConfig, {"my_packing": True, "api_key": TOKEN}, marks=pytest.mark.slow),
    ],
)
def test_packing_that_is_not_saved_gets_no_pass(check, copy, cls, values):
    change_arguments(copy, cls, **values)
    report = check(copy, *SDPA, "--quick")
    assert report.status == 3 and "run-not-recorded" in report["train"].codes


def test_a_framework_is_not_taken_for_trl(check, copy):
    change_json(copy / "config.json", unsloth_version="2025.1")
    assert "Unsloth" in check(copy)["train"].findings[0].message


@pytest.mark.slow
def test_a_subclass_and_what_the_twin_lacks_are_named(check, copy):
    change_arguments(copy, OwnConfig, api_key=TOKEN, use_liger_kernel=True, eval_strategy="steps")
    for file in copy.glob("tokenizer*"):
        file.unlink()
    report = check(copy, *SDPA)
    assert report.status == 0
    assert {"Liger's kernels", "the code and own settings of OwnConfig (api_key)"} < set(report["eval"].not_covered)
    assert check(copy, *SDPA, "--strict").status == 3


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"assistant_only_loss": True}, {"completion_only_loss": True}, {"fp16": True}])
def test_made_up_examples_fit_the_settings(check, copy, settings):
    change_arguments(copy, **settings)
    for file in copy.glob("tokenizer*"):
        file.unlink()
    assert check(copy, *SDPA).status == 0


def test_symptoms_stand_beside_the_base_model_and_are_no_proof(check, sound, model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("probes.studies.ab.scoring.PROMPTS", 1)
    result = check(sound, *SDPA, "--quick", "--base-model", model_folder, "--source", text_file(tmp_path))["train"]
    symptoms = result.measures["symptoms"]
    assert result.status == 0 and "no proof" in result.findings[-1].message
    for model in ("base", "checkpoint"):
        assert list(symptoms[model]) == ["fails_to_stop", "runs_off_topic", "changes_after_unrelated"]


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
def test_symptoms_are_those_of_the_trained_weights(check, model_folder, tmp_path, lora):
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", modules_to_save=["lm_head"])
    settings = {"packing": True, "learning_rate": 1e-2, "max_steps": 80, "save_steps": 80}
    run = finish(sft_trainer, tmp_path / "run", load(model_folder), peft_config=adapter if lora else None, **settings)
    before = snapshot(run)
    result = check(run, *SDPA, "--base-model", model_folder, "--source", text_file(tmp_path))["train"]
    symptoms = result.measures["symptoms"]
    assert result.status == 0 and snapshot(run) == before
    assert symptoms["checkpoint"]["fails_to_stop"] < symptoms["base"]["fails_to_stop"]


@pytest.mark.slow
def test_absent_weights_do_not_cost_the_verdict(check, copy, model_folder):
    (copy / "model.safetensors").unlink()
    result = check(copy, *SDPA, "--base-model", model_folder)["train"]
    assert result.status == 0 and "were not measured" in result.findings[-1].message


@pytest.mark.slow
def test_a_guard_names_the_collator_and_its_fault_stands(check, model_folder, tmp_path):
    run = plain_trainer(load(model_folder), output_dir=str(tmp_path / "run"))
    run.add_callback(probes.PackingGuard())
    run.train()
    run.save_model()
    result = check(tmp_path / "run")["train"]
    assert result.status == 0 and result.measures["packed"] and "guard-passed" in result.codes
    record = tmp_path / "run/probes/report.json"
    change_json(record, results=[{"name": "train", "verdict": "leaks"}])
    assert "guard-did-not-pass" in check(tmp_path / "run")["train"].codes
    record.unlink()
    assert check(tmp_path / "run").status == 3
    assert check(tmp_path / "run", *SDPA, "--collator", "DataCollatorWithFlattening").status == 0


@pytest.mark.slow
def test_dpo(check, model_folder, tmp_path):
    report = check(finish(dpo_trainer, tmp_path / "run", load(model_folder)), *SDPA)
    assert report.status == 0 and len(report["train"].measures["calls"]) == 2


@pytest.mark.slow
def test_default_packing_leaks_on_an_architecture_that_ignores_positions(check, tmp_path):
    assert (
        check(finish(sft_trainer, tmp_path / "run", tiny("bloom", "eager"), packing=True))["train"].verdict == "leaks"
    )


@pytest.mark.long
def test_a_run_of_an_old_release_is_judged_only_under_it(check, capsys, tmp_path):
    from benchmarks.trainer_versions import build

    with capsys.disabled():
        python = build("0.19.1", "4.53.3")
    script = (
        "from fixtures.builders.trainers import sft_trainer; "
        f"sft_trainer(output_dir={str(tmp_path / 'run')!r}, packing=True, save_strategy='epoch').train()"
    )
    subprocess.run([python, "-c", script], check=True)
    report = check(tmp_path / "run", *SDPA)
    assert report.status == 3 and "trl==0.19.1 transformers==4.53.3" in report["train"].findings[0].fix
    again = [python, "-m", "probes.trainer", tmp_path / "run", *SDPA, "--out", tmp_path / "out"]
    assert subprocess.run(again).returncode == 1
