"""A large record is stored compactly, and comes back exactly."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import probes
from fixtures.builders.models import batch_for, tiny
from probes import compare, leak, render
from probes.diagnosis.explain import maps
from probes.report import files
from probes.report.storage import as_stored, restored

pytestmark = pytest.mark.filterwarnings("ignore::probes.errors.CoverageWarning")
RELEASED = Path(__file__).parents[1] / "released/f9aed32/records/leak.json"
#: The default row under SmolLM2's tokenizer.
LENGTHS = [23, 22, 9, 12]
#: The modes that have the same figures on a Llama.
ALIKE = [
    ["naive"],
    ["position-ids", "varlen", "block-mask", "bool-mask"],
    ["position-ids-cached", "position-ids-masked", "segment-mask"],
    ["block-mask-only"],
]


def like_smollm2(attn="sdpa"):
    """Its layers and heads, with weights of a size that makes the stored record as large as the real one."""
    return tiny(
        attn=attn,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        hidden_size=72,
        initializer_range=0.136,
    )


@pytest.fixture(scope="module")
def large():
    model, results = like_smollm2(), []
    for names in ALIKE:
        found = probes.check(model, batch_for(names[0], LENGTHS), LENGTHS, quick=True, explain=True)
        results += [
            probes.Result(name, found.verdict, found.findings, found.measures, found.evidence) for name in names
        ]
    return probes.Report({}, results)


@pytest.mark.slow
def test_thirty_layers_of_nine_heads_take_a_third_of_their_size_and_lose_nothing(large, tmp_path, monkeypatch):
    monkeypatch.setattr("probes.report.figures.figures_for", lambda record: {})
    whole, saved = files.to_json(large.to_dict()), tmp_path / "report.json"
    large.save(tmp_path)
    assert len(whole) > 3_500_000 and saved.stat().st_size < 1_200_000
    record = probes.read_record(saved)
    assert record == json.loads(whole)
    assert record["evidence"]["varlen"]["attention"] is not record["evidence"]["position-ids"]["attention"]
    resorted = json.loads(json.dumps(json.loads(saved.read_text()), sort_keys=True))
    assert probes.Report.from_dict(resorted).to_dict() == record


@pytest.mark.long
def test_every_head_keeps_its_strongest_leak(large):
    weights = torch.cat(
        like_smollm2("eager")(**batch_for("naive", LENGTHS), output_attentions=True).attentions
    ).detach()
    owner = torch.arange(4).repeat_interleave(torch.tensor(LENGTHS))
    crossing = (weights * (owner[:, None] != owner)).flatten(0, 1)
    kept = [cell for layer in large["naive"].evidence["attention"]["layers"] for cell in layer["strongest"]]
    for head, (query, key, weight) in zip(crossing, kept, strict=True):
        assert float(head[query, key]) == pytest.approx(float(head.max()), rel=1e-3)
        assert weight == pytest.approx(float(head.max()), rel=0.01)
    overall = [weight for _, _, weight, _, _ in large["naive"].evidence["attention"]["strongest"]]
    np.testing.assert_allclose(overall, crossing.amax(0).flatten().topk(200).values, rtol=0.01)
    assert [layer["strongest"] for layer in large["varlen"].evidence["attention"]["layers"]] == [[None] * 9] * 30


@pytest.mark.parametrize("shape, filled", [((1, 1, 1), 1), ((3, 5, 5), 0), ((7, 40, 40), 0.5), ((300, 8, 8), 1)])
@pytest.mark.parametrize("others", [0, 2])
def test_any_map_comes_back_exactly(shape, filled, others):
    random = np.random.default_rng(0)

    def noise():
        cells = random.integers(1, maps.LEVELS + 1, shape) + maps.CROSSED * random.integers(0, 2, shape)
        return (cells * (random.random(shape) < filled)).astype(np.uint8)

    evidence = {str(index): {"attention": {"heads": maps.to_json(noise(), 1)}} for index in range(1 + others)}
    stored = as_stored({"evidence": evidence})
    assert stored["evidence"]["0"]["attention"]["heads"]["codec"] == "xz"
    assert restored(json.loads(json.dumps(stored))) == {"evidence": evidence}


def test_a_released_record_with_predicted_maps_is_stored_anew_and_loses_nothing():
    """tests/released compares its maps with the digests of what was saved."""
    heads = json.loads(RELEASED.read_text())["evidence"]["block-mask-only"]["attention"]["heads"]
    assert (heads["codec"], len(heads["similar"])) == ("predicted-1", 2)
    record = probes.read_record(RELEASED)
    assert maps.from_json(record["evidence"]["block-mask-only"]["attention"]["heads"]).shape == (270, 66, 66)
    text = json.dumps(as_stored(record), separators=(",", ":"))
    assert "predicted-1" not in text and len(text) < 1_200_000
    assert restored(json.loads(text)) == record


def test_a_record_that_was_stored_earlier_still_opens():
    parts = {
        "kinds": "c${No00Blu2+0T`86hMigape`0{{RAfdCc",
        "weights": "c${-!`1fCg;q8BBhQI&+{AXZbWBB!-6^Q@+H)8nq|MLH<Oa=eW{}*O>`Ty&Gb_M`US{gI",
        "errors": "cmV~$F%Ez*3<JQ#NvBGMh5!GL0f`CG5}Uj0S<8!nb~CFkiMfq-drTN7NiWG1y~X(QVBs_sDl+l@AG{wE",
    }
    stored = {"shape": [3, 6, 6], "step": 1, "codec": "predicted-1", "similar": ["first"], "parts": parts}
    cells = np.tril(np.arange(108).reshape(3, 6, 6) % 47 + 1).astype(np.uint8)
    heads = {"first": maps.to_json(cells[::-1], 1), "second": stored}
    record = probes.Report(
        {}, [probes.Result(name, "leaks", evidence={"attention": {"heads": heads[name]}}) for name in heads]
    )
    assert np.array_equal(
        maps.from_json(probes.Report.from_dict(record.to_dict())["second"].evidence["attention"]["heads"]), cells
    )


def attention_of(record):
    return record["evidence"]["naive"]["attention"]


@pytest.mark.parametrize(
    "codec, damage",
    [
        ("xz", lambda record: record["evidence"]["naive"].update(attention={"same_as": "naive"})),
        ("xz", lambda record: record["evidence"]["naive"].update(attention={"same_as": "gone"})),
        ("xz", lambda record: attention_of(record)["heads"].update(codec="later")),
        ("xz", lambda record: attention_of(record)["heads"].update(shape=[2, 2, 2])),
        ("xz", lambda record: attention_of(record)["heads"].update(span=[1, 2])),
        ("xz", lambda record: record["head_maps"].update(data="abcde")),
        ("xz", lambda record: record.pop("head_maps")),
        ("predicted-1", lambda record: attention_of(record)["heads"].update(shape=[2, 2, 2])),
        ("predicted-1", lambda record: attention_of(record)["heads"]["parts"].update(errors="abcde")),
    ],
)
def test_damaged_evidence_is_refused(report, codec, damage, tmp_path, capsys):
    if codec == "xz":
        record = as_stored(json.loads(files.to_json(probes.Report({}, [report["naive"]]).to_dict())))
    else:
        record = json.loads(RELEASED.read_text())
    assert attention_of(record)["heads"]["codec"] == codec
    damage(record)
    (tmp_path / "report.json").write_text(json.dumps(record))
    assert render.main([str(tmp_path)]) == 2
    assert "damaged result" in capsys.readouterr().err


@pytest.mark.hub
@pytest.mark.long
def test_the_default_record_of_smollm2_is_under_1_2_megabytes(tmp_path):
    assert leak.main(["HuggingFaceTB/SmolLM2-135M-Instruct", "--device", "cpu", "--out", str(tmp_path)]) == 0
    assert (tmp_path / "report.json").stat().st_size < 1_200_000
    assert render.main([str(tmp_path), "--out", str(tmp_path / "again")]) == 0
    assert (tmp_path / "again/report.html").read_bytes() == (tmp_path / "report.html").read_bytes()
    assert compare.main([str(tmp_path), str(tmp_path)]) == 0
