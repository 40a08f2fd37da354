"""The sign of life, and what an interrupted run keeps."""

import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import probes
from fixtures.builders.models import tiny
from fixtures.builders.trainers import plain_trainer
from probes import census, data, leak, progress
from probes.progress import Agenda, listening
from probes.report.progress import Display, time_left
from probes.studies import data_audit

ROOT = Path(__file__).parents[1]


class Told:
    def __init__(self):
        self.statuses = []

    def show(self, stages, seconds_left):
        self.statuses.append((stages, seconds_left))

    def keep(self, so_far):
        self.so_far = so_far


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    return now


def interrupt_at(monkeypatch, *words):
    """Press Ctrl-C when a stage begins whose description holds all these words."""
    show = Display.show

    def interrupting(display, stages, seconds_left):
        show(display, stages, seconds_left)
        if all(word in ": ".join(stages) for word in words):
            raise KeyboardInterrupt

    monkeypatch.setattr(Display, "show", interrupting)


def test_the_estimate_is_exact_where_the_shares_are(clock):
    told = Told()
    with listening(told), Agenda({"first": 1, "second": 1}) as modes:
        modes.begin("loading")
        clock[0] += 100
        start = clock[0]
        for mode in ("first", "second"):
            modes.begin(mode)
            with Agenda({"a": 1, "b": 3}) as inner:
                for stage, seconds in (("a", 2), ("b", 6)):
                    inner.begin(stage)
                    left = told.statuses[-1][1]
                    assert left is None if clock[0] == start else left == pytest.approx(start + 16 - clock[0])
                    clock[0] += seconds
    assert told.statuses[-1][0] == ["second", "b"]


@pytest.mark.parametrize(
    ("seconds", "words"),
    [(1, "under 5 s left"), (42, "about 40 s left"), (400, "about 7 min left"), (-30, "taking longer than expected")],
)
def test_the_time_left_in_words(seconds, words):
    assert time_left(seconds) == words


def test_a_log_hears_of_a_stage_that_is_silent(monkeypatch, capsys):
    monkeypatch.setattr("probes.report.progress._SILENCE", 0.0)
    monkeypatch.setattr("probes.report.progress._TICK", 0.001)
    lines = ""
    with Display() as display:
        display.show(["probing \x1b[2J"], 100)
        while lines.count("probing") < 3:
            lines += capsys.readouterr().err
    assert "min left" in lines and "\x1b" not in lines and "\r" not in lines


def test_a_terminal_gets_a_bar(monkeypatch):
    ours, theirs = pty.openpty()
    with open(theirs, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal)
        patch.setenv("TERM", "xterm")
        with Display() as display:
            display.show(["probing [bold]"], 100)
            display.say("a verdict")
        shown = os.read(ours, 1 << 16).decode()
    os.close(ours)
    assert "━" in shown and "about 2 min left" in shown and "probing [bold]" in shown


def test_a_call_from_python_is_silent(capsys):
    assert probes.survey(tiny(num_hidden_layers=1), modes=["position-ids"], explain=False)
    assert capsys.readouterr().err == ""


def test_an_interrupted_survey_keeps_its_verdicts_and_passes_nothing_else(monkeypatch, tmp_path, capsys):
    interrupt_at(monkeypatch, "naive", "finding the cause")
    modes = ["--mode", "naive", "--mode", "position-ids", "--mode", "bool-mask"]
    assert leak.main(["llama", "--tiny", "--no-figures", *modes, "--out", str(tmp_path)]) == 130
    report = probes.Report.from_dict(probes.read_record(tmp_path))
    assert [result.verdict for result in report] == ["leaks", "isolated", "inconclusive"]
    assert ["interrupted" in result.codes for result in report] == [True, False, True]
    out, err = capsys.readouterr()
    assert "The run was interrupted" in out and "s left)" in err


def test_a_run_that_has_found_nothing_leaves_the_last_report(monkeypatch, tmp_path):
    (tmp_path / "report.json").write_text("{}")
    interrupt_at(monkeypatch, "swapping")
    assert leak.main(["llama", "--tiny", "--mode", "position-ids", "--out", str(tmp_path)]) == 130
    assert (tmp_path / "report.json").read_text() == "{}"


def test_the_guard_shows_its_stage_and_keeps_what_it_found(monkeypatch, tmp_path, capsys):
    trainer = plain_trainer()
    trainer.args.output_dir = str(tmp_path)
    trainer.add_callback(probes.PackingGuard(quick=True))
    interrupt_at(monkeypatch, "checking eval")
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    report = probes.Report.from_dict(probes.read_record(tmp_path / "probes"))
    assert [result.verdict for result in report] == ["isolated", "inconclusive"]
    err = capsys.readouterr().err
    assert "checking train" in err and "left)" in err and "probes, train: isolated" in err


@pytest.mark.slow
def test_an_interrupted_data_audit_reports_on_what_it_read(monkeypatch, tmp_path, model_folder, capsys):
    (tmp_path / "data.jsonl").write_text("".join(json.dumps({"text": f"word {n}"}) + "\n" for n in range(5000)))
    monkeypatch.setattr(data_audit, "_ADVANCE_INTERVAL", 0)
    shares = []

    def advance(agenda, fraction):
        shares.append(fraction)
        if len(shares) == 50:
            raise KeyboardInterrupt

    monkeypatch.setattr(Agenda, "advance", advance)
    words = [model_folder, "--data", str(tmp_path / "data.jsonl"), "--length", "64", "--out", str(tmp_path / "out")]
    assert data.main(words) == 130
    assert sys.platform != "linux" or 0.1 < shares[-1] < 0.5
    assert "interrupted" in capsys.readouterr().out
    assert probes.read_record(tmp_path / "out")["environment"]["read"][0]["whole"] is False


@pytest.mark.long
def test_an_interrupted_census_keeps_the_finished_types(monkeypatch, tmp_path):
    def advance(agenda, fraction):
        raise KeyboardInterrupt

    monkeypatch.setattr(Agenda, "advance", advance)
    assert census.main(["llama", "gpt2", "--mode", "naive", "--jobs", "1", "--out", str(tmp_path)]) == 130
    assert [result["name"] for result in probes.read_record(tmp_path)["results"]] == ["llama/naive"]


@pytest.mark.long
def test_the_trainer_command_keeps_a_phase_when_it_is_killed(tmp_path):
    script = """
import time
from fixtures.builders.trainers import plain_trainer
trainer = plain_trainer()
trainer.prediction_step = lambda *args: time.sleep(600)
trainer.train()
"""
    (tmp_path / "train.py").write_text(script)
    words = [sys.executable, "-m", "probes.trainer", "--json", "train.py", "--token", "secret"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(words, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}, **pipes) as command:
        assert any("checking eval" in line for line in command.stderr)
        command.send_signal(signal.SIGTERM)
        out, _ = command.communicate()
    record = json.loads(out)
    assert command.returncode == 130 and "secret" not in out
    assert [result["verdict"] for result in record["results"]] == ["isolated", "inconclusive"]
    with_text = probes.check_trainer(plain_trainer(), explain=True)["train"].evidence["tokens"]
    assert probes.read_record(record["report"])["evidence"]["train"].get("tokens") != with_text
