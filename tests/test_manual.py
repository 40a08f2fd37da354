import dataclasses
import inspect
import json
import re
from pathlib import Path

import pytest

import probes
from benchmarks import census_page
from fixtures.workers.manual import blocks, outputs

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def without_figures(text):
    """Numbers move with the machine, and a table's spaces and line breaks with them."""
    return " ".join(re.sub(r"-?\d[\d.,]*(e[-+]\d+)?", "0", text).split())


@pytest.mark.parametrize(
    "page",
    [
        pytest.param("docs/findings.md"),
        pytest.param("docs/models.md"),
        pytest.param("docs/own-loop.md"),
        pytest.param("docs/reports.md", marks=pytest.mark.slow),
        pytest.param("docs/trees-and-images.md", marks=pytest.mark.long),
        pytest.param("docs/trainers.md", marks=[pytest.mark.hub, pytest.mark.long]),
    ],
)
def test_the_code_runs_and_prints_what_the_page_shows(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    found = list(outputs(ROOT / page))
    assert found
    for shown, printed in found:
        assert shown.strip()
        for line in shown.splitlines():
            assert line == "..." or without_figures(line) in without_figures(printed)


def test_the_readme_shows_lines_of_the_trainer_page():
    (shown,) = [code for kind, code in blocks(ROOT / "README.md") if kind == "text"]
    tested = next(code for kind, code in blocks(ROOT / "docs/trainers.md") if kind == "text")
    assert set(shown.splitlines()) <= set(tested.splitlines())


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere_and_code_is_python(page):
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], target
    for kind, code in blocks(page):
        if kind in ("python", "py"):
            compile(code, page.name, "exec")


@pytest.mark.parametrize("name", probes.__all__)
def test_the_reference_has_each_name_with_its_arguments(name):
    text = (ROOT / "docs/api.md").read_text()
    thing = getattr(probes, name)
    assert re.search(rf"^(###|\|) `{name}\b", text, re.M)
    if inspect.isfunction(thing) or name == "PackingGuard":
        listed = re.findall(r"\w+", re.search(rf"^### `{name}\((.*)\)`", text, re.M)[1])
        assert listed == list(inspect.signature(thing).parameters)
    elif dataclasses.is_dataclass(thing):
        section = text.split(f"### `{name}`")[1].split("\n#")[0]
        assert all(f"`{each.name}`" in section for each in dataclasses.fields(thing) if each.name != "model")


def census_table():
    return census_page.PAGE.read_text().split(census_page.MARKER)[1]


def test_the_well_known_models_are_as_the_census_has_them():
    rows = {row["Model type"]: row for row in census_page.rows_in(census_table())}
    known = (ROOT / "docs/models.md").read_text().split("## Well-known models")[1].split("\n#")[0]
    listed = re.findall(r"^\| (`[^|]+`) \| (\w+) \| (\w+) \| (\w+) \|", known, re.M)
    assert len(listed) > 5
    for names, *verdicts in listed:
        for name in re.findall(r"`(.+?)`", names):
            letters = [rows[name][mode] for mode in ("position-ids", "block-mask", "tree")]
            assert letters == [census_page.LETTERS[verdict] for verdict in verdicts], name


def test_the_totals_of_the_census_page_are_those_of_its_rows():
    assert census_page.table(census_page.rows_in(census_table())) == census_table()


def test_the_census_page_is_written_from_a_record(tmp_path, monkeypatch):
    measures = {
        "modules": ["layers.0.conv", "layers.1.conv"],
        "repaired": {"verdict": "unsupported", "remedy": "backbone", "modules": []},
    }
    results = [probes.Result(f"hybrid/{mode}", "leaks", [], measures) for mode in census_page.ALL_MODES]
    record = probes.Report({"image_text_types": ["hybrid"]}, results, "census").to_dict()
    (tmp_path / "report.json").write_text(json.dumps(record))
    page = tmp_path / "census.md"
    page.write_text(f"Kept.\n{census_page.MARKER}Replaced.\n")
    monkeypatch.setattr(census_page, "PAGE", page)

    census_page.main(tmp_path)

    text = page.read_text()
    assert text.startswith("Kept.") and "Replaced" not in text
    assert "1 of 1 model types get a verdict on a flat pack, and 0 have" in text
    assert text.endswith(f"| hybrid | no |{' L |' * 10} backbone (U) | block-mask: `layers.*.conv` |\n")
