"""The real frameworks, each in its own environment: `scripts/frameworks && scripts/test -m frameworks`."""

import json
import os
import subprocess
from pathlib import Path

import pytest

import probes
from fixtures.builders.trainers import snapshot
from fixtures.frameworks.project import CASES, COMMANDS, true_lengths, write_project

pytestmark = pytest.mark.frameworks
ROOT = Path(__file__).parents[2]
QUIET = dict.fromkeys(("AXOLOTL_DO_NOT_TRACK", "DO_NOT_TRACK", "HF_HUB_DISABLE_TELEMETRY", "USE_HF"), "1")


def run(folder, case, *argv, **variables):
    programs = ROOT / f".venv-{case.framework}/bin"
    assert programs.exists(), "Run scripts/frameworks first."
    variables |= {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}", "WANDB_MODE": "disabled", **QUIET}
    variables["PYTHONPATH"] = os.pathsep.join([str(ROOT / "fixtures/frameworks/site"), str(ROOT)])
    return subprocess.run(argv, cwd=folder, env=os.environ | variables, capture_output=True, text=True, timeout=900)


def audit(tmp_path, case, *words, more=None, **variables):
    """The command's record. The user's folder must be as it was."""
    (folder := tmp_path / "project").mkdir()
    write_project(folder, case, **more or {})
    before = snapshot(folder)
    words = words or [*COMMANDS[case.framework], "config.yaml"]
    ours = ["python", "-m", "probes.trainer", "--json", "--no-figures", "--out", tmp_path / "out"]
    done = run(folder, case, *ours, *words, **variables)
    assert snapshot(folder) == before
    assert '"results"' in done.stdout, done.stderr[-3000:]
    report = probes.Report.from_dict(json.loads(done.stdout))
    assert done.returncode == report.status
    return report


def train(folder, case, *, guard, warn=False, steps=2, **variables):
    """A real run, with the guard in the framework's own form."""
    folder.mkdir(exist_ok=True)
    argv, more = [*COMMANDS[case.framework], "config.yaml"], {}
    if guard and case.framework == "llamafactory":
        argv = ["python", "-m", "probes.guard", *(["--warn"] if warn else []), *argv]
    if guard and case.framework == "swift":
        path = run(folder, case, "python", "-m", "probes.plugins.swift_callback").stdout.strip()
        more = {"external_plugins": path, "callbacks": "packing_guard_warn" if warn else "packing_guard"}
    if guard and case.framework == "axolotl":
        more = {"plugins": ["probes.plugins.axolotl_plugin.PackingGuardPlugin"], "packing_guard_warn": warn}
    write_project(folder, case, **more, max_steps=steps)
    done = run(folder, case, *argv, CPU_FLASH="1", **variables)
    weights = sorted((folder / "run").rglob("model.safetensors"))
    return done, weights[-1].read_bytes() if weights else None


def assert_as_in_the_table(report, case):
    seen = {each.name: "unpacked" if "not-packed" in each.codes else each.verdict for each in report}
    assert seen == case.verdicts, report
    assert report.status == ("leaks" in seen.values()), report
    for result in report:
        assert result.measures["boundaries"] == ["the source examples"]
        for row in result.measures["lengths"]:
            assert (len(row) == 1) == (seen[result.name] == "unpacked")
            whole = row[1:-1] if case.settings.get("stage") == "pt" else row  # A stream is cut anywhere.
            assert set(whole) <= set(true_lengths(case, result.name))
        assert case.fix in "".join(each.fix or "" for each in result.findings if each.tried == "isolated")


@pytest.mark.parametrize("name", CASES)
def test_the_command(tmp_path, name):
    report = audit(tmp_path, CASES[name], *(["--config", "config.yaml"] if "unpacked" in name else []))
    assert_as_in_the_table(report, CASES[name])
    assert ("backend-fallback" in report["train"].codes) == (name == "llamafactory-fallback")
    assert ("flash" in report.environment["backend"]) == ("flash" in str(CASES[name].settings.values()))


@pytest.mark.parametrize("name", CASES)
def test_the_guard(tmp_path, name):
    done, weights = train(tmp_path, CASES[name], guard=True)
    assert (tmp_path / "run/probes").exists(), done.stderr[-3000:]
    report = probes.Report.from_dict(probes.read_record(tmp_path / "run/probes"))
    assert_as_in_the_table(report, CASES[name])
    assert (done.returncode == 0, weights is not None) == (not report.status,) * 2, done.stderr[-3000:]
    if not report.status:
        watched = report["train"].measures["watched"]
        assert watched["steps"] == 2 <= watched["batches"] and not report["train"].not_covered, report
    assert ("backend-fallback" in report["train"].codes) == (name == "llamafactory-fallback")


@pytest.mark.parametrize("name", ["llamafactory-neat", "swift-padding-free", "swift-packing", "axolotl-packing"])
def test_a_planted_fault(tmp_path, name):
    report = audit(tmp_path, CASES[name], PLANT=name)
    assert [(each.verdict, each.measures["examples"] > 1) for each in report] == [("leaks", True)] * 2, report


@pytest.mark.parametrize("name", ["llamafactory-neat", "swift-padding-free", "axolotl-packing"])
def test_the_guard_stops_a_fault_that_sets_in_later(tmp_path, name):
    done, _ = train(tmp_path, CASES[name], guard=True, steps=12, PLANT_LATE=name)
    assert "Stopped before the update of step" in done.stderr + done.stdout, done.stderr[-3000:]
    result = probes.Report.from_dict(probes.read_record(tmp_path / "run/probes"))["train"]
    assert result.verdict == "leaks" and done.returncode and result.measures["watched"]["steps"] > 1


@pytest.mark.parametrize("name", ["llamafactory-neat", "swift-packing", "axolotl-packing"])
def test_a_guard_that_only_warns_changes_nothing(tmp_path, name):
    plain, guarded = (train(tmp_path / str(on), CASES[name], guard=on, warn=True, PLANT=name) for on in (False, True))
    assert guarded[0].returncode == 0, guarded[0].stderr[-3000:]
    assert "probes, train: leaks" in guarded[0].stderr
    assert plain[1] is not None and plain[1] == guarded[1]


@pytest.mark.parametrize(
    "name, variables",
    [("llamafactory-packing", {"FORCE_TORCHRUN": "1"}), ("swift-packing", {})],
)
def test_two_processes_under_torchrun(tmp_path, name, variables):
    report = audit(tmp_path, CASES[name], NPROC_PER_NODE="2", GLOO_SOCKET_IFNAME="lo", **variables)
    assert_as_in_the_table(report, CASES[name])
    assert [each["rank"] for each in report["train"].measures["probed"]] == [0, 1]


FOR_A_GPU = {
    "llamafactory-neat": {
        "bf16": True,
        "finetuning_type": "lora",
        "report_to": "wandb",
        "tokenized_path": "tokenized",
        "val_size": 0.3,
        "eval_dataset": None,
    },
    "swift-packing": {"torch_dtype": "bfloat16", "bf16": True, "tuner_type": "lora", "report_to": "wandb"},
    "axolotl-packing": {
        "bf16": True,
        "tf32": True,
        "gradient_checkpointing": True,
        "wandb_project": "mine",
        "hub_model_id": "me/mine",
        "dataset_prepared_path": "prepared",
        **{"adapter": "lora", "lora_r": 4, "lora_alpha": 8, "lora_dropout": 0.05, "lora_target_linear": True},
    },
}


@pytest.mark.parametrize("name", FOR_A_GPU)
def test_a_config_for_a_gpu_on_a_twin(tmp_path, name):
    report = audit(tmp_path, CASES[name], "--tiny", "--config", "config.yaml", more=FOR_A_GPU[name])
    assert report.status == 0 and report.environment["tiny"], report
    assert all(result.measures["packed"] for result in report)
