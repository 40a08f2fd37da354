import json
import re
from pathlib import Path

import pytest

import probes
from probes import render
from probes.codes import CODES
from probes.layout.mode_names import MODES
from probes.report import terminal
from probes.report.figures import figures_for, png
from probes.report.markdown import markdown
from probes.report.style import drawable
from probes.report.summary import summarize
from probes.results import read_record

ROOT = Path(__file__).parents[2]


def test_a_saved_record_opens_whole_and_renders_without_the_model(report, tmp_path, capsys):
    report.save(tmp_path / "first")
    saved = tmp_path / "first/report.json"
    assert probes.Report.from_dict(read_record(saved)).to_dict() == json.loads(saved.read_text())
    assert render.main([str(saved), "--out", str(tmp_path / "again")]) == 0
    for name in ("report.html", "summary.md", "leak.png"):
        assert (tmp_path / "again" / name).read_bytes() == (tmp_path / "first" / name).read_bytes()


@pytest.mark.parametrize(
    "text", ["", "[]", '{"schema": 2, "environment": {}}', '{"schema": 1, "environment": {}, "arms": [1]}']
)
def test_a_bad_record_is_refused(tmp_path, capsys, text):
    (tmp_path / "report.json").write_text(text)
    assert render.main([str(tmp_path)]) == 2
    assert capsys.readouterr().err.startswith("error: ")


@pytest.mark.filterwarnings("error")
def test_tokens_stay_text_in_the_terminal_and_the_figures(report, hostile, capsys):
    terminal.show(report.to_dict())
    out = capsys.readouterr().out
    assert "[/INST]" in out and "\\x1b[2J" in out and "\x1b" not in out
    figure = figures_for(report.to_dict())["tokens"]
    assert png(figure).startswith(b"\x89PNG")
    assert drawable(hostile[1]) in [label.get_text() for label in figure.axes[0].get_xticklabels()]


def test_results_display_themselves_in_notebooks(report):
    for shown in (report, report["naive"]):
        html = shown._repr_html_()
        assert (
            "Tried on this batch: isolated" in html
            and "image/png" in html
            and "<script" not in html
            and len(html) < 200_000
        )


def test_the_docs_have_a_line_for_every_code():
    rows = re.findall(r"^\| `([a-z-]+)` \|(?: (error|warning|info) \|)?", (ROOT / "docs/findings.md").read_text(), re.M)
    assert sorted(code for code, _ in rows) == sorted(CODES)
    assert [(code, said) for code, said in rows if said not in ("", CODES[code].severity)] == []


def test_every_code_is_given_somewhere():
    source = "".join(path.read_text() for path in (ROOT / "probes").rglob("*.py") if path.name != "codes.py")
    assert [code for code in CODES if f'"{code}"' not in source] == []


@pytest.mark.parametrize(
    "verdicts, finding",
    [
        ("leaks isolated leaks", "2 of 3 modes leak; 1 is isolated."),
        ("isolated inconclusive", "1 of 2 modes is inconclusive; 1 is isolated."),
        ("unsupported differs leaks", "1 of 3 modes leaks; 1 differs from unpacked; 1 is refused by the model."),
        ("isolated isolated isolated", "All 3 modes are isolated."),
        ("error isolated", "1 of 2 modes has another error; 1 is isolated."),
        ("leaks", "The mode naive leaks."),
    ],
)
def test_the_finding_counts_the_modes(verdicts, finding):
    error = [probes.Finding("token-count", "error", "Wrong.")]
    results = [
        probes.Result(mode, "isolated", error) if verdict == "error" else probes.Result(mode, verdict)
        for mode, verdict in zip(MODES, verdicts.split(), strict=False)
    ]
    assert summarize(probes.Report({}, results).to_dict()).finding == finding


def test_the_bug_report_gives_every_cause_once():
    causes = ["first", "second", "third", "fourth", "third"]
    results = [
        probes.Result(mode, "leaks", [probes.Finding("no-boundaries", "error", f"The {cause} cause.")])
        for mode, cause in zip(MODES, causes, strict=False)
    ]
    text = markdown(probes.Report({}, results).to_dict())
    assert [text.count(f"The {cause} cause.") for cause in causes] == [1] * 5
    assert "varlen, position-ids-cached\nLEAKS    The third" in text


def test_the_bug_report_lists_every_version():
    environment = {"versions": {"peft": "0.1"}, "revision": "abc", "run": {"versions": {"trl": ["0.2", "0.3"]}}}
    text = markdown(probes.Report(environment, [probes.Result("train", "isolated", [])]).to_dict())
    assert "\npeft 0.1\nrevision abc\ntrl 0.2 or 0.3 (in the finished run)\n" in text
