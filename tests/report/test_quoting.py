"""A trainer's report holds no text of the examples unless that is asked for, and no report gets into git unasked."""

import json
import subprocess

import datasets
import pytest

import probes
from fixtures.builders.models import tiny
from fixtures.builders.trainers import plain_trainer, sft_trainer
from probes import trainer as command
from probes.errors import quote_without_data

SECRET = "QXZ"
SCRIPT = f"""
import datasets
from fixtures.builders.trainers import sft_trainer
data = datasets.Dataset.from_dict({{"text": [f"{SECRET} {{n}}" for n in range(20)]}})
sft_trainer(data=data, packing=True, packing_strategy="wrapped", max_length=24).train()
"""


def strings_in(value):
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key not in ("data", "parts")]  # Those are maps, in base 64.
    if isinstance(value, list):
        return "".join(map(strings_in, value))
    return value if isinstance(value, str) else ""


def is_quoted(folder):
    return SECRET in strings_in(json.loads((folder / "report.json").read_text()))


@pytest.mark.parametrize("flags", [[], pytest.param(["--quote"], marks=pytest.mark.slow)])
@pytest.mark.slow
def test_the_command_draws_its_figures_and_quotes_only_on_request(flags, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ".")
    (tmp_path / "train.py").write_text(SCRIPT)
    assert command.main([*flags, "--out", str(tmp_path / "out"), str(tmp_path / "train.py")]) == 1
    assert is_quoted(tmp_path / "out") == bool(flags) and (tmp_path / "out/leak.png").exists()
    assert ('("' in capsys.readouterr().out) == bool(flags)


def test_the_guard_quotes_nothing_into_the_folder_that_is_pushed(tmp_path):
    data = datasets.Dataset.from_dict({"text": [f"{SECRET} {n}" for n in range(20)]})
    settings = {"packing": True, "packing_strategy": "wrapped", "max_length": 24, "output_dir": str(tmp_path / "run")}
    trainer = sft_trainer(tiny(num_hidden_layers=1), data, **settings)
    trainer.add_callback(probes.PackingGuard(explain=True))
    with pytest.raises(probes.PackingError) as stopped:
        trainer.train()
    assert not is_quoted(tmp_path / "run/probes") and '("' not in str(stopped.value)
    stopped.value.report.save(tmp_path / "mine")
    assert is_quoted(tmp_path / "mine")


def test_an_error_over_a_row_does_not_quote_it():
    def refusing(rows):
        raise ValueError(f"Can't collate 'input_ids' of shape [3, 9]: {rows[0]['input_ids']}, or {'a ' + SECRET!r}")

    message = probes.check_trainer(plain_trainer(collator=refusing))["train"].findings[0].message
    assert message.endswith("Can't collate 'input_ids' of shape [3, 9]: […], or '…'")
    assert SECRET not in quote_without_data(ValueError(f'bad "text {SECRET * 5000}"'))


@pytest.mark.parametrize("folder", ["probes-report/leak", "."])
def test_a_report_ignores_itself_in_git_and_nothing_else(folder, tmp_path):
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    (tmp_path / "train.py").touch()
    probes.Report({}, [probes.Result("train", "isolated")], "trainer").save(tmp_path / folder)
    status = subprocess.run(["git", "status", "--porcelain"], cwd=tmp_path, capture_output=True, text=True)
    assert status.stdout == "?? train.py\n"


def test_the_users_own_gitignore_is_left_alone(tmp_path):
    (tmp_path / ".gitignore").write_text("mine\n")
    probes.Report({}, [probes.Result("train", "isolated")], "trainer").save(tmp_path)
    assert (tmp_path / ".gitignore").read_text() == "mine\n"
