"""The page in a real browser, held against numbers that come straight from the model."""

import re
import shutil
from pathlib import Path

import pytest
import torch

import probes
from fixtures.builders.models import batch_for, tiny, twin
from fixtures.builders.trees import Tree, turns
from fixtures.faults import planting
from fixtures.faults.trees import causal, masked
from probes.report.page import page as page_html

pytestmark = pytest.mark.browser
RELEASED = Path(__file__).parents[1] / "released/c1e29a1/records"
DESKTOP = {"viewport": {"width": 1250, "height": 900}}
PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}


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
    """Opens a report or a record offline. Afterwards there must have been no error, dialog or request."""
    trouble, contexts = [], []

    def open_page(shown, address="", device=DESKTOP):
        record = shown.to_dict() if isinstance(shown, probes.Report) else shown
        (tmp_path / "report.html").write_text(page_html(record, {}), encoding="utf-8")
        contexts.append(browser.new_context(offline=True, **device))
        page = contexts[-1].new_page()
        page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: request.url.startswith("http") and trouble.append(request.url))
        page.goto((tmp_path / "report.html").as_uri() + address)
        return drawn(page) if page.query_selector("#views") else page

    yield open_page
    for context in contexts:
        context.close()
    assert not trouble


def drawn(page):
    page.wait_for_selector("body[data-state=ready]", timeout=90_000)
    return page


def pixel_of(page, view, x, y):
    """Where on the screen a point in the plot's own coordinates lies."""
    return page.locator(f"#{view} .plot").first.evaluate(
        "(node, [x, y]) => { node.scrollIntoView({block: 'center'});"
        "const {xaxis: a, yaxis: b} = node._fullLayout, box = node.getBoundingClientRect();"
        "return [box.x + a._offset + a.l2p(x), box.y + b._offset + b.l2p(y)]; }",
        [x, y],
    )


def tooltip(page):
    return page.inner_text("#tooltip:visible")


def point_at(page, view, x, y, off=(0, 0)):
    left, top = pixel_of(page, view, x, y)
    page.mouse.move(left + off[0], top + off[1])
    return tooltip(page)


def in_view(page):
    """The keys and the queries that the first attention map shows."""
    ends = page.locator("#attention-0 .plot").evaluate("node => [node.layout.xaxis.range, node.layout.yaxis.range]")
    return [range(round(min(each) + 0.5), round(max(each) + 0.5)) for each in ends]


def tokens_in(text):
    return tuple(int(token) for token in re.findall(r"\(token (\d+),", text))


def checked_with_weights(lengths):
    """A leaking report, and the model's own [layer, head, query, key] weights across boundaries."""
    model = tiny(attn="eager", num_hidden_layers=2, num_attention_heads=2, max_position_embeddings=1024)
    batch, owner = batch_for("naive", lengths), torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    weights = torch.cat(model(**batch, output_attentions=True).attentions).detach() * (owner[:, None] != owner)
    return probes.Report({}, [probes.check(model, batch, lengths, quick=True, explain=True)]), weights


def test_changing_head_and_mode_and_hovering(open_page, report, hostile):
    page = open_page(report)
    tip = point_at(page, "attention-0", 0, 9)
    assert f"“{hostile[1]}” (token 9, example 2)\nreads “{hostile[0]}” (token 0, example 1)" in tip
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
    assert hostile[0] in page.inner_text("#text-0") and not page.query_selector("img[src=x]")
    page.set_viewport_size({"width": 390, "height": 800})
    page.select_option("#mode-1", label="nothing")
    assert drawn(page).evaluate("document.documentElement.scrollWidth") <= 390


@pytest.mark.slow
def test_the_page_shows_whose_picture_reaches_which_text(open_page):
    report = probes.survey(probes.tiny_twin("qwen2_vl", images=True), modes=["naive", "position-ids"])
    page, second = open_page(report), report.environment["layout"][0][0]
    assert "example 2)\nmoves by" in (tip := point_at(page, "reach-0", second + 1, 0)) and "exactly 0" not in tip
    assert "exactly 0 with the picture of example 1" in point_at(page, "reach-1", second + 1, 0)
    assert "“[image]”" in point_at(page, "attention-1", 2, 3) and "reach" in report.figures()


def test_a_hybrid_shows_spotless_attention_beside_its_leak(open_page):
    page = open_page(probes.survey(twin("lfm2"), modes=["block-mask"]))
    assert "sees the future: exactly 0" in point_at(page, "heads-0", 1, 0)
    layer = twin("lfm2").config.layer_types.index("full_attention")
    assert page.locator("#layer option").nth(1).inner_text() == str(layer)
    assert "spotless" in page.inner_text("#attention-0")
    assert "exactly 0" not in point_at(page, "influence-0", 0, 1)


@pytest.mark.long
def test_one_leaking_cell_in_4096_tokens_can_be_zoomed_to(open_page, tmp_path):
    lengths = [1500, 1300, 1296]
    model = tiny(num_hidden_layers=1, num_attention_heads=2, max_position_embeddings=4096)
    model = planting.edit_attention(model, planting.open_cell(3000, 777), layers=[0])
    page = open_page(probes.Report({}, [probes.check(model, batch_for(lengths=lengths), lengths, explain=True)]))
    assert (tmp_path / "report.html").stat().st_size < 10e6
    page.click("#attention-0 >> text=Zoom to the strongest leak")
    tip = point_at(drawn(page), "attention-0", 777, 3000)
    assert "token 3000, example 3" in tip and "token 777, example 1" in tip


@pytest.mark.parametrize("lengths", [[23, 22, 9, 12], [200, 150, 90]], ids=["whole", "shrunk"])
@pytest.mark.slow
def test_the_zoom_follows_each_head_to_its_strongest_leak(open_page, lengths):
    report, weights = checked_with_weights(lengths)
    page, total = open_page(report), sum(lengths)
    shares = weights.sum(-1).mean(-1)
    said = f"worst head {shares.max():.0%} of attention leaks; the mean over all 4 heads is {shares.mean():.0%}"
    assert said in page.inner_text("#attention-0")
    strongest = divmod(int(weights.amax((0, 1)).argmax()), total)
    for off in [(0, 0), (7, 0), (-7, 0), (5, -5), (0, 7)]:
        assert tokens_in(point_at(page, "attention-0", *reversed(strongest), off)) == strongest

    page.click("text=Zoom to the strongest leak")
    for rank, share in enumerate(shares.flatten().sort(descending=True).values.tolist()):
        button = drawn(page).locator(".worst button").nth(rank)
        layer, head, _ = map(int, re.findall(r"\d+", button.inner_text()))
        assert float(shares[layer, head]) == pytest.approx(share, abs=0.001)  # Shares are kept to three digits.
        button.click()
        query, key = divmod(int(weights[layer, head].argmax()), total)
        keys, queries = in_view(drawn(page))
        assert key in keys and query in queries and len(keys) == len(queries) == 17
        assert keys[0] >= 0 and queries[-1] < total
        tip = point_at(page, "attention-0", key, query, off=(4, 4))
        assert tokens_in(tip) == (query, key)
        assert f"weight {weights[layer, head].max():.3g} at layer {layer}, head {head}, across a boundary" in tip
        labels = page.locator("#attention-0 .ytick text").all_text_contents()
        assert [label.split(" · ")[1] for label in labels] == [
            str(report.results[0].evidence["owner"][q]) for q in queries
        ]


@pytest.mark.slow
def test_the_address_holds_the_view_and_is_never_markup(open_page, report, hostile):
    page = open_page(report)
    page.select_option("#mode-1", label="nothing")
    drawn(page).select_option("#layer", "1")
    drawn(page).select_option("#head", "2")
    drawn(page).select_option("#text-0 select", "loss")
    page.mouse.move(*pixel_of(page, "attention-0", 0, 8))
    page.mouse.down()
    page.mouse.move(*pixel_of(page, "attention-0", 6, 14))
    page.mouse.up()
    before = in_view(drawn(page)), page.inner_text("#views")
    assert before[0] == [range(7), range(8, 15)]
    assert "</script… · 1" in page.locator("#attention-0 .xtick text").all_text_contents()
    page.reload()
    assert (in_view(drawn(page)), page.inner_text("#views")) == before

    page.evaluate(
        "bad => new Promise(done => { addEventListener('hashchange', done); location.hash = bad; })",
        f"show={hostile[0]}&beside=__proto__&layer=99&head=-1&zoom=5-5-NaN&shade={hostile[0]}",
    )
    assert in_view(drawn(page)) == [range(len(report["naive"].evidence["owner"]))] * 2
    assert page.input_value("#layer") == "-1"
    assert not page.query_selector("img[src=x]")


@pytest.mark.slow
def test_a_phone_reads_cells_by_tap_and_by_keys_and_scrolls_over_maps(open_page, report):
    page, evidence = open_page(report, "#show=naive", PHONE), report["naive"].evidence
    assert page.inner_text(".conclusion").startswith("2 of 3 modes leak; 1 is isolated.\nUse data_collator=")
    page.tap(".modules summary >> nth=0")
    assert re.findall(r"layers\.(\d)", page.inner_text(".modules >> nth=0")) == ["0", "1", "2"]

    page.touchscreen.tap(*pixel_of(page, "attention-0", 20, 22))
    assert tokens_in(tooltip(page)) == (22, 20)
    for key in ("ArrowUp", "ArrowLeft", "ArrowLeft"):
        page.keyboard.press(key)
    assert tokens_in(tooltip(page)) == (21, 18)
    page.keyboard.press("+")
    assert len(in_view(drawn(page))[0]) == 12 and tokens_in(tooltip(page)) == (21, 18)

    x, y = pixel_of(page, "attention-0", 18, 21)
    start, touch = page.evaluate("scrollY"), page.context.new_cdp_session(page)
    for kind, up in [("touchStart", 0), ("touchMove", 40), ("touchMove", 80), ("touchMove", 120)]:
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": y - up}]})
    page.wait_for_function("start => scrollY > start + 80", arg=start)
    touch.send("Input.dispatchTouchEvent", {"type": "touchCancel", "touchPoints": []})

    page.focus("#heads-0 .plot")
    page.keyboard.press("Shift+ArrowDown")
    page.keyboard.press("Shift+ArrowRight")
    assert f"head 3\ncrosses a boundary: {evidence['attention']['layers'][2]['crossing'][3]:.0%}" in tooltip(page)
    page.keyboard.press("Enter")
    assert "model.layers.2.self_attn, head 3" in drawn(page).inner_text("#attention-0")

    page.select_option("#text-0 select", "loss")
    found, measured = evidence["attributions"], iter(evidence["attributions"]["values"])
    page.tap("#text-0 .text span >> nth=0")
    for owner in evidence["owner"]:
        if owner == found["source"]:
            assert float(re.search(r"estimated (\S+)", tooltip(page))[1]) == next(measured)
        else:
            assert "not measured" in tooltip(page) and "exactly 0" not in tooltip(page)
        page.keyboard.press("ArrowRight")


@pytest.mark.slow
def test_an_old_record_claims_no_more_than_it_holds(open_page):
    record = probes.read_record(RELEASED / "leak.json")
    page = open_page(record, "#show=naive&layer=0&head=2&zoom=strongest")
    said = page.inner_text("#attention-0 .ring")
    assert "a darkest leaking cell" in said and tokens_in(said) == (10, 4)
    assert record["evidence"]["naive"]["attention"]["strongest"][0] == [10, 4, 0.373, 0, 2]
    page.click("text=Versions and settings")
    assert page.inner_text(".environment tr:has(th:text-is('torch')) td") == "2.13.0+cpu"


@pytest.mark.parametrize("kind", ["census", "data", "ab", "trainer"])
def test_no_table_of_results_needs_a_sideways_scroll(open_page, kind):
    page = open_page(probes.read_record(RELEASED / f"{kind}.json"), device=PHONE)
    rights = page.locator(".results td, .census td, .samples td").evaluate_all(
        "all => all.map(td => td.getBoundingClientRect().right)"
    )
    assert max(rights) <= 390 and page.evaluate("document.documentElement.scrollWidth") <= 390


@pytest.mark.slow
def test_a_tree_names_its_shared_tokens_and_what_crossed(open_page, no_repair_search):
    tree = Tree(turns())
    result = probes.check(tiny(), masked(causal)(tree), probes.Paths(tree.paths), explain=True)
    page = open_page(probes.Report({}, [result]))
    for key, words in ((2, "shared by examples 1–7"), (8, "example 1")):
        page.mouse.move(*pixel_of(page, "attention-0", key, 16))
        assert words in tooltip(page) and ("across a boundary" in tooltip(page)) == (key == 8)
    page.get_by_text("Zoom to the strongest leak").click()
    assert drawn(page).locator("#text-0 .text p").count() == len(result.evidence["tree"])
