"""What commit c1e29a1 released. The records and surface.json were written by it: never regenerate them.

The prompts in records/ab.json stand in for those of the dataset that it was made from.
"""

import inspect
import json
from importlib import import_module
from pathlib import Path

import pytest
import transformers

import probes
from probes import compare

HERE = Path(__file__).parent
SURFACE = json.loads((HERE / "surface.json").read_text())
RECORDS = ["ab", "census", "data", "leak", "trainer"]
EXAMPLES = [[5, 6, 7, 8, 9, 10], [11, 12, 13], [14, 15, 16, 17, 18]]


@pytest.mark.parametrize("name", [name for name in SURFACE if "." not in name])
def test_names_keep_their_parameters_in_order(name):
    assert name in probes.__all__
    thing = getattr(probes, name)
    if SURFACE[name]:
        assert [p for p in inspect.signature(thing).parameters if p in SURFACE[name]] == SURFACE[name]


@pytest.mark.parametrize("command", [name for name in SURFACE if "." in name])
def test_commands_keep_their_flags(command, capsys):
    with pytest.raises(SystemExit):
        import_module(command).main(["--help"])
    assert set(SURFACE[command]) <= set(capsys.readouterr().out.split())


@pytest.mark.parametrize("kind", RECORDS)
def test_records_open_whole_and_can_be_drawn_and_compared(kind, tmp_path):
    path = HERE / "records" / f"{kind}.json"
    record = probes.read_record(path)
    assert dict(record) == json.loads(path.read_text())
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


def test_a_program_that_guards_a_trainer(tmp_path):
    def trainer_for(model_type):
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=1, per_device_train_batch_size=3, report_to="none", use_cpu=True
        )
        rows = [{"input_ids": ids} for ids in EXAMPLES]
        collator = transformers.DataCollatorWithFlattening()
        return transformers.Trainer(probes.tiny_twin(model_type), arguments, collator, rows)

    assert probes.check_trainer(trainer_for("llama"), source=EXAMPLES)["train"].verdict == "isolated"
    guarded = trainer_for("bloom")
    guarded.add_callback(probes.PackingGuard(source=EXAMPLES))
    with pytest.raises(probes.PackingError) as stopped:
        guarded.train()
    assert stopped.value.report["train"].verdict == "leaks"
