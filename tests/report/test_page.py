"""The page in real browsers, compared with numbers that come straight from the model."""

import copy
import re
from pathlib import Path

import pytest
import torch

import probes
from fixtures import browsers
from fixtures.browsers import DESKTOP, PHONE
from fixtures.builders.models import batch_for, tiny, twin
from fixtures.builders.trainers import sft_trainer
from fixtures.builders.trees import Tree, turns
from fixtures.faults import planting
from fixtures.faults.trees import causal, masked
from probes.report.figures import png
from probes.report.loss_figure import loss_figure
from probes.report.markdown import markdown
from probes.report.page import page as page_html
from probes.report.quoting import without_text
from probes.report.summary import summarize

pytestmark = pytest.mark.browser
RELEASED = Path(__file__).parents[1] / "released/c1e29a1/records"
#: Put at the top of a page, this notes every error and dialog.
WATCH = """<script>
window.trouble = [];
window.alert = console.error = (message) => trouble.push(String(message));
addEventListener("error", (event) => trouble.push(event.message ?? "a resource failed"), true);
addEventListener("unhandledrejection", (event) => trouble.push(String(event.reason)));
</script>"""
TROUBLE = """() => [
    ...window.trouble,
    ...performance.getEntriesByType("resource").map(entry => entry.name).filter(name => name.startsWith("http")),
]"""


def in_both(chromium=(), firefox=pytest.mark.long):
    """Run a test in each browser, under these markers."""
    cases = [pytest.param("chromium", marks=chromium), pytest.param("firefox", marks=firefox)]
    return pytest.mark.parametrize("browser", cases, indirect=True, scope="module")


@pytest.fixture(scope="module")
def browser(request, tmp_path_factory):
    program = browsers.find_program(request.param)
    if not program:
        pytest.skip(f"{request.param} is not on PATH")
    with browsers.LAUNCHERS[request.param](program, tmp_path_factory.mktemp("profile")) as started:
        yield started


@pytest.fixture
def open_page(browser, tmp_path):
    """Opens a report or a record offline. Afterwards there must have been no error, dialog or request."""
    path = tmp_path / "report.html"

    def open_page(shown, address="", size=DESKTOP, images=None):
        if path.exists():
            assert not browser.run(TROUBLE)
        record = shown.to_dict() if isinstance(shown, probes.Report) else shown
        path.write_text(page_html(record, images or {}).replace("<head>", f"<head>{WATCH}", 1), encoding="utf-8")
        browser.open(path.as_uri() + address, size)
        return browser.drawn()

    yield open_page
    assert not browser.run(TROUBLE)


def pixel_of(page, view, x, y):
    """Where on the screen a point in the plot's own coordinates lies."""
    script = """(node, [x, y]) => {
        node.scrollIntoView({block: "center"});
        const {xaxis, yaxis} = node._fullLayout, box = node.getBoundingClientRect();
        return [box.x + xaxis._offset + xaxis.l2p(x), box.y + yaxis._offset + yaxis.l2p(y)];
    }"""
    return page.each(f"#{view} .plot", script, [x, y])[0]


def tooltip(page):
    page.wait("!document.getElementById('tooltip').hidden")
    return page.text("#tooltip")


def point_at(page, view, x, y, off=(0, 0)):
    left, top = pixel_of(page, view, x, y)
    page.move((left + off[0], top + off[1]))
    return tooltip(page)


def press_button(page, view, label):
    return page.click(page.middle_of(f"#{view} button", label))


def in_view(page, side=0):
    """The keys and the queries that an attention map shows."""
    (ends,) = page.drawn().each(
        f"#attention-{side} .plot", "node => [node.layout.xaxis.range, node.layout.yaxis.range]"
    )
    return [range(round(min(axis) + 0.5), round(max(axis) + 0.5)) for axis in ends]


def marked(page, shape):
    """The (query, key) of the first map's ring or diamond, or None."""
    (trace,) = page.each("#attention-0 .plot", "(node, name) => node.data.find(trace => trace.name === name)", shape)
    return (trace["y"][0], trace["x"][0]) if trace["x"] else None


def colour_at(page, view, x, y):
    """The red, green and blue in which a map's cell is drawn."""
    script = """async ([view, x, y]) => {
        const node = document.querySelector(`#${view} .plot`), drawn = node.querySelector(".hm image");
        const image = Object.assign(new Image(), {src: drawn.href.baseVal});
        await image.decode();
        const canvas = new OffscreenCanvas(image.width, image.height).getContext("2d");
        canvas.drawImage(image, 0, 0);
        const {xaxis, yaxis} = node._fullLayout;
        const left = (xaxis.l2p(x) - drawn.x.baseVal.value) / drawn.width.baseVal.value * image.width;
        const top = (yaxis.l2p(y) - drawn.y.baseVal.value) / drawn.height.baseVal.value * image.height;
        return [...canvas.getImageData(left, top, 1, 1).data].slice(0, 3);
    }"""
    return page.run(script, [view, x, y])


def tokens_in(text):
    return tuple(int(token) for token in re.findall(r"token (\d+)(?:,| \()", text))


def worst_tokens(result):
    """The (query, key) that the finding names, in the flattened batch."""
    places = result.measures["worst_tokens"]
    return tuple(row * result.evidence["width"] + token for row, token in (places["reader"], places["source"]))


def fits_the_window(page):
    return page.run("() => document.documentElement.scrollWidth <= Math.min(outerWidth, innerWidth)")


def assert_copies_the_bug_report(page, record):
    page.click(page.middle_of("#copy"))
    page.wait("document.getElementById('copied').textContent")
    copied = page.run("() => navigator.clipboard.readText()")
    assert page.text("#copied") == "Copied."
    assert copied == markdown(record)
    for name, version in record["environment"].get("versions", {}).items():
        assert f"\n{name} {version}\n" in copied


def assert_marks_the_worst_pair(page, result):
    query, key = worst_tokens(result)
    assert marked(page, "ring") == (query, key)
    assert marked(page, "diamond") is None
    press_button(page, "attention-0", "Zoom to the worst pair")
    keys, queries = in_view(page)
    assert key in keys and query in queries and len(keys) < len(result.evidence["owner"])
    assert point_at(page, "attention-0", key, query).endswith("the worst pair")
    assert len(page.texts("#text-0 .worst")) == 2
    for view in ("attention", "influence", "heads", "text"):
        assert len(page.texts(f"#{view}-0 .scale")) == 1


def checked_with_weights(lengths, model=None):
    """A leaking report, and the model's own [layer, head, query, key] weights across boundaries."""
    model = model or tiny(attn="eager", num_hidden_layers=2, num_attention_heads=2, max_position_embeddings=1024)
    batch = batch_for("naive", lengths)
    owner = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    weights = torch.cat(model(**batch, output_attentions=True).attentions).detach() * (owner[:, None] != owner)
    return probes.Report({}, [probes.check(model, batch, lengths, quick=True, explain=True)]), weights


@in_both()
def test_changing_head_and_mode_and_hovering(open_page, report, hostile):
    page = open_page(report)
    tip = point_at(page, "attention-0", 0, 9)
    assert f"“{hostile[1]}” (token 9, example 2)\nattends to “{hostile[0]}” (token 0, example 1)" in tip
    assert "across a boundary" in tip
    assert "exactly 0" in point_at(page, "attention-1", 0, 9)
    page.click(pixel_of(page, "heads-0", 3, 2))
    assert "model.layers.2.self_attn, head 3" in page.text("#attention-0")
    assert "self_attn, head 1" in page.choose("#head", "1").text("#attention-0")
    page.choose("#mode-1", "segment-mask (leaks)")
    assert "across a boundary" in point_at(page, "attention-1", 0, 9)
    page.choose("#text-0 select", "input gradient")
    assert hostile[0] in page.text("#text-0") and not page.texts("img[src=x]")
    page.resize(PHONE)
    assert fits_the_window(page.choose("#mode-1", "nothing"))


@in_both(pytest.mark.long, firefox=pytest.mark.slow)
def test_the_page_marks_the_pair_that_the_finding_names(open_page):
    record = probes.read_record(RELEASED / "leak.json")
    result = probes.Report.from_dict(record)["naive"]
    page = open_page(record, "#show=naive")
    assert tokens_in(page.text("#attention-0 .ring")) == worst_tokens(result)
    assert_marks_the_worst_pair(page, result)
    assert_copies_the_bug_report(page, record)


@in_both(pytest.mark.slow)
def test_the_page_shows_whose_image_reaches_which_text(open_page):
    report = probes.survey(probes.tiny_twin("qwen2_vl", images=True), modes=["naive", "position-ids"])
    page = open_page(report)
    second = report.environment["layout"][0][0]
    tip = point_at(page, "reach-0", second + 1, 0)
    assert "example 2)\nits output changes by" in tip and "exactly 0" not in tip
    assert "exactly 0 when the image of example 1" in point_at(page, "reach-1", second + 1, 0)
    assert page.texts("#reach-0 .scale")
    assert "“[image]”" in point_at(page, "attention-1", 2, 3) and "reach" in report.figures()


@in_both()
def test_a_hybrid_shows_clean_attention_beside_its_leak(open_page):
    page = open_page(probes.survey(twin("lfm2"), modes=["block-mask"]))
    assert "to later tokens: exactly 0" in point_at(page, "heads-0", 1, 0)
    layer = twin("lfm2").config.layer_types.index("full_attention")
    assert page.texts("#layer option")[1] == str(layer)
    assert "the leak is outside these attention weights" in page.text("#attention-0")
    assert "takes another path" in page.text("#attention-0 .ring")
    assert "exactly 0" not in point_at(page, "influence-0", 0, 1)


@in_both(pytest.mark.long)
def test_one_leaking_cell_in_4096_tokens_can_be_zoomed_to(open_page, tmp_path):
    lengths = [1500, 1300, 1296]
    model = tiny(num_hidden_layers=1, num_attention_heads=2, max_position_embeddings=4096)
    model = planting.edit_attention(model, planting.open_cell(3000, 777), layers=[0])
    page = open_page(probes.Report({}, [probes.check(model, batch_for(lengths=lengths), lengths, explain=True)]))
    assert (tmp_path / "report.html").stat().st_size < 10e6
    tip = point_at(press_button(page, "attention-0", "Zoom to the worst pair"), "attention-0", 777, 3000)
    assert "token 3000, example 3" in tip and "token 777, example 1" in tip


@in_both(pytest.mark.slow)
@pytest.mark.parametrize("lengths", [[23, 22, 9, 12], [200, 150, 90]], ids=["whole", "shrunk"])
def test_the_zoom_follows_each_head_to_its_largest_leaking_weight(open_page, lengths):
    report, weights = checked_with_weights(lengths)
    page = open_page(report)
    result = report.results[0]
    total = sum(lengths)
    shares = weights.sum(-1).mean(-1)
    assert f"Over all 4 heads, {shares.mean():.0%} of attention leaks" in page.text("#attention-0")
    assert f", with {shares.max():.0%}" in page.text("#attention-0")
    worst = worst_tokens(result)
    for off in [(0, 0), (7, 0), (-7, 0), (5, -5), (0, 7)]:
        assert tokens_in(point_at(page, "attention-0", *reversed(worst), off)) == worst

    press_button(page, "attention-0", "Zoom to the worst pair")
    in_order = shares.flatten().sort(descending=True).values.tolist()
    for label, share in zip(page.texts(".top-heads button"), in_order, strict=True):
        layer, head, _ = map(int, re.findall(r"\d+", label))
        assert float(shares[layer, head]) == pytest.approx(share, abs=0.001)  # Shares are kept to three digits.
        press_button(page, "attention-0", label)
        query, key = divmod(int(weights[layer, head].argmax()), total)
        keys, queries = in_view(page)
        assert key in keys and query in queries and len(keys) == len(queries) == 17
        assert keys[0] >= 0 and queries[-1] < total
        assert (marked(page, "diamond"), marked(page, "ring")) == ((query, key), worst)
        tip = point_at(page, "attention-0", key, query, off=(4, 4))
        assert tokens_in(tip) == (query, key)
        assert f"weight {weights[layer, head].max():.3g} at layer {layer}, head {head}, across a boundary" in tip
        examples = [label.split(" · ")[1] for label in page.texts("#attention-0 .ytick text")]
        assert examples == [str(result.evidence["owner"][token]) for token in queries]


@in_both(pytest.mark.long)
def test_sinks_and_ties_are_named_and_a_faint_leak_is_pale(open_page):
    def onto_the_first_token(module, args, kwargs):
        length = kwargs["hidden_states"].shape[1]
        mask = torch.full((length, length), -torch.inf).triu(1)
        mask[:, 0] = 12
        return args, kwargs | {"attention_mask": mask[None, None]}

    model = tiny(attn="eager", num_hidden_layers=2, num_attention_heads=2)
    model.model.layers[1].self_attn.register_forward_pre_hook(onto_the_first_token, with_kwargs=True)
    report, weights = checked_with_weights([12, 12], model)
    page = open_page(report)
    assert "(only an attention sink; tied with 1 other head)" in page.text("#attention-0")
    assert [label.endswith("(sink)") for label in page.texts(".top-heads button")] == [True, True, False, False]
    assert "only an attention sink" not in point_at(page, "heads-0", 0, 0)

    page.choose("#layer", "1")
    assert (weights[1, 0] > 0.9995).sum() == 12
    assert "tied with at least 11 other cells" in page.text("#attention-0 .diamond")
    assert 0 < weights[1, 0, 18, 6] < 1e-5
    assert 225 < min(colour_at(page, "attention-0", 6, 18)) < 245
    assert max(colour_at(page, "attention-0", 0, 18)) < 140


@in_both(pytest.mark.long)
def test_a_rise_and_a_fall_differ_in_hue(open_page, report):
    record = copy.deepcopy(report.to_dict())
    record["evidence"]["naive"]["influence"]["matrix"] = [[5, 0, 0], [0.2, 5, 0], [-2.3, 0, 5]]
    page = open_page(record, "#show=naive")
    red, _, blue = colour_at(page, "influence-0", 0, 1)
    assert red > blue + 20
    red, _, blue = colour_at(page, "influence-0", 0, 2)
    assert blue > red + 20
    assert page.texts("#influence-0 .ticks span") == ["-2.3", "0", "+2.3"]
    assert "example 3's loss per token falls by 2.3" in point_at(page, "influence-0", 0, 2)


@in_both(pytest.mark.long)
def test_both_sides_zoom_to_the_same_tokens_and_keys_keep_the_zoom(open_page, report):
    record = copy.deepcopy(report.to_dict())
    pairs = {"naive": (9, 1), "segment-mask": (22, 15)}
    for result in record["results"]:
        if result["name"] in pairs:
            query, key = pairs[result["name"]]
            result["measures"]["worst_tokens"] = {"reader": [0, query], "source": [0, key]}
    page = open_page(record, "#show=naive&beside=segment-mask")
    for side, (query, key) in enumerate(pairs.values()):
        press_button(page, f"attention-{side}", "Zoom to the worst pair")
        zoomed = in_view(page, side)
        assert in_view(page, 1 - side) == zoomed and key in zoomed[0] and query in zoomed[1]
        page.press("ArrowUp")
        assert tokens_in(tooltip(page)) == (query - 1, key) and in_view(page) == zoomed

    press_button(page, "attention-1", "layer")
    zoomed = in_view(page)
    page.press("ArrowRight")
    assert tooltip(page) and in_view(page) == in_view(page, 1) == zoomed
    page.double_click(pixel_of(page, "attention-0", zoomed[0][3], zoomed[1][3]))
    assert len(in_view(page)[0]) == len(report["naive"].evidence["owner"])


@in_both(pytest.mark.slow)
def test_the_address_holds_the_view_and_is_never_markup(open_page, report, hostile):
    page = open_page(report, "#show=naive&beside=segment-mask")
    page.choose("#layer", "1").choose("#head", "2")
    page.choose("#text-0 select", "loss").choose("#text-1 select", "example 2's input gradient")
    page.drag(pixel_of(page, "attention-0", 0, 8), pixel_of(page, "attention-0", 6, 14))
    before = (in_view(page), page.text("#views"))
    assert before[0] == [range(7), range(8, 15)]
    assert "</script… · 1" in page.texts("#attention-0 .xtick text")
    page = open_page(report, page.run("() => location.hash"))
    assert (in_view(page), page.text("#views")) == before
    assert page.each("#views select", "select => select.value") == ["loss", "gradient-2"]

    page.run(
        "bad => new Promise(done => { addEventListener('hashchange', () => done()); location.hash = bad; })",
        f"show={hostile[0]}&beside=__proto__&layer=99&head=-1&zoom=5-5-NaN&shade={hostile[0]}&shade-beside=__proto__",
    )
    assert in_view(page) == [range(len(report["naive"].evidence["owner"]))] * 2
    assert page.each("#layer", "select => select.value") == ["-1"]
    assert not page.texts("img[src=x]")


@in_both(pytest.mark.slow)
def test_a_phone_reads_cells_and_zooms_by_tap_and_by_keys(open_page, report):
    page = open_page(report, "#show=naive", PHONE)
    evidence = report["naive"].evidence
    summary = summarize(report.to_dict())
    assert page.text(".conclusion").startswith(f"{summary.finding}\n{summary.conclusion}")
    page.tap(page.middle_of(".modules summary"))
    page.wait("document.querySelector('.modules').open")
    assert re.findall(r"layers\.(\d)", page.text(".modules")) == ["0", "1", "2"]

    page.tap(pixel_of(page, "attention-0", 20, 22))
    assert tokens_in(tooltip(page)) == (22, 20)
    for key in ("ArrowUp", "ArrowLeft", "ArrowLeft"):
        page.press(key)
    assert tokens_in(tooltip(page)) == (21, 18)
    page.press("+")
    assert len(in_view(page)[0]) == 12 and tokens_in(tooltip(page)) == (21, 18)
    page.tap(pixel_of(page, "attention-0", 17, 19), times=2)
    assert tokens_in(tooltip(page)) == (19, 17) and len(in_view(page)[0]) == 12
    page.tap(page.middle_of("#attention-0 button", "Zoom out"))
    page.wait("!location.hash.includes('zoom')")
    assert len(in_view(page)[0]) == 24

    page.each("#heads-0 .plot", "node => node.focus()")
    page.press("Shift+ArrowDown")
    page.press("Shift+ArrowRight")
    assert f"head 3\nto other examples: {evidence['attention']['layers'][2]['crossing'][3]:.0%}" in tooltip(page)
    page.press("Enter")
    assert "model.layers.2.self_attn, head 3" in page.drawn().text("#attention-0")

    page.choose("#text-0 select", "loss")
    measured = iter(evidence["attributions"]["values"])
    page.tap(page.middle_of("#text-0 .text span"))
    for owner in evidence["owner"]:
        tip = tooltip(page)
        if owner == evidence["attributions"]["source"]:
            size = float(re.search(r"estimated (\S+),", tip)[1])
            assert (-size if "lowers" in tip else size) == next(measured)
        else:
            assert "not measured" in tip and "exactly 0" not in tip
        page.press("ArrowRight")


@pytest.mark.long
@pytest.mark.parametrize("browser", ["chromium"], indirect=True, scope="module")  # Marionette's touches do not scroll.
def test_a_swipe_over_a_map_scrolls_the_page(open_page, report):
    page = open_page(report, "#show=naive", PHONE)
    on_the_map = pixel_of(page, "attention-0", 18, 21)
    start = page.run("() => scrollY")
    page.swipe_up(on_the_map)
    page.wait(f"scrollY > {start} + 80")
    assert len(in_view(page)[0]) == 24


@in_both(pytest.mark.slow)
def test_an_old_record_claims_no_more_than_it_holds(open_page):
    record = probes.read_record(RELEASED / "leak.json")
    page = open_page(record, "#show=naive&layer=0&head=2&zoom=strongest")
    said = page.text("#attention-0 .diamond")
    assert "One of the darkest leaking cells" in said and tokens_in(said) == (10, 4)
    assert record["evidence"]["naive"]["attention"]["strongest"][0] == [10, 4, 0.373, 0, 2]
    page.click(page.middle_of(".environment summary"))
    assert "torch\t2.13.0+cpu" in page.texts(".environment tr")


@in_both()
@pytest.mark.parametrize("kind", ["census", "data", "ab", "trainer"])
def test_no_table_of_results_needs_a_sideways_scroll(open_page, kind):
    page = open_page(probes.read_record(RELEASED / f"{kind}.json"), size=PHONE)
    rights = page.each(".results td, .census td, .samples td", "cell => cell.getBoundingClientRect().right")
    assert max(rights) <= page.run("() => outerWidth") and fits_the_window(page)


@in_both(pytest.mark.slow)
def test_a_tree_names_its_shared_tokens_and_what_crossed(open_page, no_repair_search):
    tree = Tree(turns())
    result = probes.check(tiny(), masked(causal)(tree), probes.Paths(tree.paths), explain=True)
    report = probes.Report({}, [result])
    page = open_page(report)
    for key, words in ((2, "shared by examples 1–7"), (8, "example 1")):
        tip = point_at(page, "attention-0", key, 16)
        assert words in tip and ("across a boundary" in tip) == (key == 8)
    assert len(page.texts("#text-0 .text p")) == len(result.evidence["tree"])
    assert_marks_the_worst_pair(page, result)
    assert fits_the_window(open_page(report, size=PHONE))


@in_both(pytest.mark.long)
def test_a_trainers_page_gives_its_loss_and_its_rows_and_none_of_its_text(open_page, no_repair_search):
    trainer = sft_trainer(packing=True, packing_strategy="wrapped", max_length=180)
    report = without_text(probes.check_trainer(trainer, explain=True))
    result = report["train"]
    page = open_page(report, images={"loss.png": png(loss_figure(result))})
    examples = result.evidence["loss"]["examples"]
    wrong = [f"{example['packed'][place]:.2g}" for example in examples for place in example["marked"]]
    assert wrong and page.texts(".weights mark")[0] == wrong[0]
    assert len(page.texts(".weights")) == len(examples) and len(page.texts(".weights[open]")) == 1
    assert page.each(".weights mark", "mark => mark.getBoundingClientRect().right < innerWidth")[0]
    assert page.each("img", "image => image.naturalWidth > 0") == [True]
    assert point_at(page, "attention-0", 200, 300).startswith("token 120 of row 1")
    assert set("".join(page.texts("#text-0 .text span"))) == {"·"}
    assert_marks_the_worst_pair(page, result)
    assert_copies_the_bug_report(page, report.to_dict())
    assert fits_the_window(open_page(report, size=PHONE))


@in_both(pytest.mark.long)
def test_a_census_page_gives_every_verdict(open_page):
    record = probes.read_record(RELEASED / "census.json")
    page = open_page(record)
    modes = page.each(".census th:not(.words)", "cell => cell.textContent")
    model_types = page.texts(".census td:first-child")
    rows = page.each(".census tbody tr", "row => [...row.querySelectorAll('b')].map(letter => letter.title)")
    shown = {}
    for model_type, verdicts in zip(model_types, rows, strict=True):
        shown |= {f"{model_type}/{mode}": verdict for mode, verdict in zip(modes, verdicts, strict=True)}
    assert page.each(".modes th", "cell => cell.textContent") == modes
    assert shown == {result["name"]: result["verdict"] for result in record["results"]}
    assert_copies_the_bug_report(page, record)
