import json
import re
import shutil
from pathlib import Path

import pytest

import probes
from fixtures import faults
from fixtures.models import batch_for, byte_tokenizer, tiny, twin
from probes import render
from probes.codes import CODES
from probes.report import terminal
from probes.report.figures import figures_for, png
from probes.report.style import drawable
from probes.results import read_record

ROOT = Path(__file__).parents[2]
HOSTILE = ["</script><img src=x onerror=alert(1)>", "$5 or $\\frac{", "[/INST]", "\x1b[2J\x00\x07", "漢字", "🙂"]


@pytest.fixture(scope="module")
def report():
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(HOSTILE)
    examples = [tokenizer("".join(HOSTILE) + tail)["input_ids"] for tail in ("ab", "cde", "f")]
    found = probes.survey(tiny(vocab_size=270), tokenizer, examples=examples, modes=["naive", "varlen", "segment-mask"])
    found.environment["model"] = " ".join(HOSTILE)
    return found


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
def test_tokens_stay_text_in_the_terminal_and_the_figures(report, capsys):
    terminal.show(report.to_dict())
    out = capsys.readouterr().out
    assert "[/INST]" in out and "\\x1b[2J" in out and "\x1b" not in out
    figure = figures_for(report.to_dict())["tokens"]
    assert png(figure).startswith(b"\x89PNG")
    assert drawable(HOSTILE[1]) in [label.get_text() for label in figure.axes[0].get_xticklabels()]


def test_results_display_themselves_in_notebooks(report):
    for shown in (report, report["naive"]):
        html = shown._repr_html_()
        assert "Tried: isolated" in html and "image/png" in html and "<script" not in html and len(html) < 200_000


def test_the_docs_have_a_line_for_every_code():
    rows = re.findall(r"^\| `([a-z-]+)` \|(?: (error|warning|info) \|)?", (ROOT / "docs/findings.md").read_text(), re.M)
    assert sorted(code for code, _ in rows) == sorted(CODES)
    assert [(code, said) for code, said in rows if said not in ("", CODES[code].severity)] == []


def test_every_code_is_given_somewhere():
    source = "".join(path.read_text() for path in (ROOT / "probes").rglob("*.py") if path.name != "codes.py")
    assert [code for code in CODES if f'"{code}"' not in source] == []


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not program:
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def open_page(browser, tmp_path):
    """Opens a report offline. Afterwards there must have been no error, dialog or request."""
    trouble, context = [], browser.new_context(offline=True, viewport={"width": 1250, "height": 900})

    def open_page(report):
        report.save(tmp_path)
        page = context.new_page()
        page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: request.url.startswith("http") and trouble.append(request.url))
        page.goto((tmp_path / "report.html").as_uri())
        return drawn(page)

    yield open_page
    context.close()
    assert not trouble


def drawn(page):
    page.wait_for_selector("body[data-state=ready]", timeout=90_000)
    return page


def point_at(page, view, x, y):
    """Move the mouse to a point given in the plot's own coordinates."""
    plot = page.locator(f"#{view} .plot").first
    plot.evaluate("node => node.scrollIntoView({block: 'center'})")
    left, top = plot.evaluate(
        "(node, [x, y]) => { const {xaxis: a, yaxis: b} = node._fullLayout, box = node.getBoundingClientRect();"
        "return [box.x + a._offset + a.l2p(x), box.y + b._offset + b.l2p(y)]; }",
        [x, y],
    )
    page.mouse.move(left - 1, top)
    page.wait_for_timeout(150)
    page.mouse.move(left, top)
    page.wait_for_selector("#tooltip:visible")
    return page.inner_text("#tooltip")


@pytest.mark.browser
def test_changing_head_and_mode_and_hovering(open_page, report):
    page = open_page(report)
    tip = point_at(page, "attention-0", 0, 9)
    assert f"“{HOSTILE[1]}” (token 9, example 2)\nreads “{HOSTILE[0]}” (token 0, example 1)" in tip
    assert "across a boundary" in tip
    assert "exactly 0" in point_at(page, "attention-1", 0, 9)
    point_at(page, "heads-0", 3, 2)
    page.mouse.down()
    page.mouse.up()
    page.wait_for_selector("#attention-0:has-text('model.layers.2.self_attn, head 3')")
    drawn(page).select_option("#head", "1")
    assert "head 1" in drawn(page).inner_text("#attention-0")
    page.select_option("#mode-1", label="segment-mask (leaks)")
    assert "across a boundary" in point_at(drawn(page), "attention-1", 0, 9)
    page.select_option("#text-0 select", index=0)
    assert HOSTILE[0] in page.inner_text("#text-0") and not page.query_selector("img[src=x]")
    page.set_viewport_size({"width": 390, "height": 800})
    page.select_option("#mode-1", label="nothing")
    assert drawn(page).evaluate("document.documentElement.scrollWidth") <= 390


@pytest.mark.browser
def test_the_page_shows_whose_picture_reaches_which_text(open_page):
    report = probes.survey(probes.tiny_twin("qwen2_vl", images=True), modes=["naive", "position-ids"])
    page, second = open_page(report), report.environment["layout"][0][0]
    assert "example 2)\nmoves by" in (tip := point_at(page, "reach-0", second + 1, 0)) and "exactly 0" not in tip
    assert "exactly 0 with the picture of example 1" in point_at(page, "reach-1", second + 1, 0)
    assert "“[image]”" in point_at(page, "attention-1", 2, 3) and "reach" in report.figures()


@pytest.mark.browser
def test_a_hybrid_shows_spotless_attention_beside_its_leak(open_page):
    page = open_page(probes.survey(twin("lfm2"), modes=["block-mask"]))
    assert "sees the future: exactly 0" in point_at(page, "heads-0", 1, 0)
    assert "spotless" in page.inner_text("#attention-0")
    assert "exactly 0" not in point_at(page, "influence-0", 0, 1)


@pytest.mark.browser
def test_one_leaking_cell_in_4096_tokens_can_be_zoomed_to(open_page, tmp_path):
    lengths = [1500, 1300, 1296]
    model = tiny(num_hidden_layers=1, num_attention_heads=2, max_position_embeddings=4096)
    model = faults.edit_attention(model, faults.open_cell(3000, 777), layers=[0])
    page = open_page(probes.Report({}, [probes.check(model, batch_for(lengths=lengths), lengths, explain=True)]))
    assert (tmp_path / "report.html").stat().st_size < 10e6
    page.click("#attention-0 >> text=Zoom to the strongest leak")
    tip = point_at(page, "attention-0", 777, 3000)
    assert "token 3000, example 3" in tip and "token 777, example 1" in tip
