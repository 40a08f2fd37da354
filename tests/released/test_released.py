"""What each release showed and saved. A folder's files were written by the commit that it names: never regenerate them.

The prompts in c1e29a1/records/ab.json stand in for those of the dataset that it was made from.
"""

import hashlib
import inspect
import json
import re
from importlib import import_module
from pathlib import Path

import pytest
import transformers

import probes
from probes import compare

HERE = Path(__file__).parent
SURFACES = {release: json.loads((HERE / release / "surface.json").read_text()) for release in ("c1e29a1", "f9aed32")}
NAMES = [(release, name) for release, surface in SURFACES.items() for name in surface]
EXAMPLES = [[5, 6, 7, 8, 9, 10], [11, 12, 13], [14, 15, 16, 17, 18]]


@pytest.mark.parametrize("release, name", [entry for entry in NAMES if "." not in entry[1]])
def test_names_keep_their_parameters_in_order(release, name):
    assert name in probes.__all__
    thing = getattr(probes, name)
    released = SURFACES[release][name]
    if released:
        assert [p for p in inspect.signature(thing).parameters if p in released] == released


@pytest.mark.parametrize("release, command", [entry for entry in NAMES if "." in entry[1]])
def test_commands_keep_their_flags(release, command, capsys):
    with pytest.raises(SystemExit):
        import_module(command).main(["--help"])
    assert set(SURFACES[release][command]) <= set(re.findall(r"--[a-z-]+", capsys.readouterr().out))


@pytest.mark.parametrize("kind", ["ab", "census", "data", "leak", "trainer"])
def test_records_open_whole_and_can_be_drawn_and_compared(kind, tmp_path):
    path = HERE / "c1e29a1/records" / f"{kind}.json"
    record = probes.read_record(path)
    assert dict(record) == json.loads(path.read_text())
    assert tmp_path / "report.html" in record.save(tmp_path)
    assert compare.main([str(path), str(tmp_path)]) == 0


def digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


@pytest.mark.parametrize("name", ["leak.json", "trainer.json"])
def test_records_with_compacted_evidence_open_whole(name, tmp_path):
    path = HERE / "f9aed32/records" / name
    record = probes.read_record(path)
    for key, wanted in json.loads((HERE / "f9aed32/digests.json").read_text())[name].items():
        value = record
        for step in key.split("/"):
            value = value[step]
        assert digest(value) == wanted, key
    assert tmp_path / "report.html" in record.save(tmp_path)
    assert compare.main([str(path), str(tmp_path)]) == 0


def test_a_program_that_checks_batches():
    model = probes.tiny_twin("llama")
    batch, lengths = probes.pack(EXAMPLES, "position-ids")
    assert probes.check(model, batch, lengths, quick=True, seed=1, name="mine").name == "mine"
    assert probes.assert_isolated(model, batch, lengths).status == 0
    backbone = {"call": lambda m, given: m.model(**given)[0], "embedding": "model.embed_tokens", "causal": True}
    assert probes.check(model, batch, lengths, **backbone)
    with probes.capture(model, lengths) as seen:
        model(**batch)
    assert seen.result.verdict == "isolated"

    leak = probes.check(model, *probes.pack(EXAMPLES, "naive"), explain=True)
    assert (bool(leak), leak.verdict, leak.status) == (False, "leaks", 1)
    assert {"crosses-boundary", "no-boundaries"} <= set(leak.codes)
    assert leak.measures["gradient_share"] > 0 and leak.measures["modules"]
    assert leak.measures["lengths"] == [[6, 3, 5]]
    assert "isolated" in [finding.tried for finding in leak.findings if finding.fix]

    survey = probes.survey(model, examples=EXAMPLES, modes=["naive", "block-mask"])
    assert [result.verdict for result in survey] == ["leaks", "isolated"]


@pytest.fixture
def trainer_for(tmp_path):
    def build(model_type):
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=1, per_device_train_batch_size=3, report_to="none", use_cpu=True
        )
        rows = [{"input_ids": ids} for ids in EXAMPLES]
        collator = transformers.DataCollatorWithFlattening()
        return transformers.Trainer(probes.tiny_twin(model_type), arguments, collator, rows)

    return build


def test_a_program_that_guards_a_trainer(trainer_for):
    assert probes.check_trainer(trainer_for("llama"), source=EXAMPLES)["train"].verdict == "isolated"
    guarded = trainer_for("bloom")
    guarded.add_callback(probes.PackingGuard(source=EXAMPLES))
    with pytest.raises(probes.PackingError) as stopped:
        guarded.train()
    assert stopped.value.report["train"].verdict == "leaks"


def test_a_program_that_reads_coverage_and_checks_a_collator():
    model = probes.tiny_twin("llama")
    batch, lengths = probes.pack(EXAMPLES, "position-ids")
    result = probes.check(model, batch, lengths)
    assert result.not_covered == [] and set(result.measures["coverage"][0]) >= {"part", "state", "note"}
    assert probes.check(model, batch, lengths, quick=True, strict=True).status == 3
    collator = transformers.DataCollatorWithFlattening()
    assert probes.check_collator(collator, forward={"use_cache": False}).verdict == "isolated"
    with pytest.raises(probes.IsolationError) as raised:
        probes.assert_isolated(model, *probes.pack(EXAMPLES, "naive"))
    assert raised.value.result.verdict == "leaks"


def test_a_program_that_repairs_a_model(trainer_for):
    hybrid = probes.tiny_twin("lfm2")
    batch, lengths = probes.pack(EXAMPLES, "position-ids")
    repair = probes.isolate(hybrid)
    assert repair.remedy and repair.modules and repair.not_tried is not None
    assert probes.check(hybrid, batch, lengths).verdict == "isolated"
    repair.remove()
    assert probes.check(hybrid, batch, lengths, diagnose=False).verdict == "leaks"
    guarded = trainer_for("bloom")
    guarded.add_callback(probes.PackingGuard(source=EXAMPLES, repair=True))
    assert guarded.train().global_step == 1


def test_a_program_that_draws_a_trainers_step(trainer_for):
    report = probes.check_trainer(trainer_for("llama"), source=EXAMPLES, explain=True)
    assert report["train"].measures["calls"] and report.figures()
    assert "5 " in report["train"].evidence["tokens"]
