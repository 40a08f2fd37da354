import dataclasses
import inspect
import re
from pathlib import Path

import pytest

import probes
from fixtures.workers.manual import blocks, outputs

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def without_figures(text):
    """Numbers move with the machine, and a table's spaces and line breaks with them."""
    return " ".join(re.sub(r"-?\d[\d.,]*(e[-+]\d+)?", "0", text).split())


@pytest.mark.parametrize(
    "page",
    [
        pytest.param("README.md", marks=pytest.mark.hub),
        pytest.param("docs/what-to-change.md"),
        pytest.param("docs/own-loop.md"),
        pytest.param("docs/check-my-collator.md", marks=[pytest.mark.hub, pytest.mark.slow]),
        pytest.param("docs/check-my-trainer.md", marks=[pytest.mark.hub, pytest.mark.long]),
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_code_is_python(page):
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], target
    for kind, code in blocks(page):
        if kind == "python":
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


def test_the_well_known_models_are_as_the_census_has_them():
    known, census = (ROOT / "docs/architectures.md").read_text().split("## The census")
    rows = {cells[0]: cells for line in census.splitlines() if len(cells := line.strip("| ").split(" | ")) > 11}
    words = {"I": "isolated", "L": "leaks", "D": "differs", "U": "unsupported"}
    listed = re.findall(r"^\|[^|]+\| (`[^|]+`) \| (\w+) \| (\w+) \|", known, re.M)
    assert len(listed) > 5
    for names, with_positions, with_mask in listed:
        for name in re.findall(r"`(.+?)`", names):
            assert (words[rows[name][3]], words[rows[name][5]]) == (with_positions, with_mask), name
