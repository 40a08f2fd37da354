"""A training loop with no Trainer, audited through `TrainingLoop`."""

import ast
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch

import probes
from fixtures.builders.models import byte_tokenizer, tiny
from fixtures.builders.trainers import sentences
from probes.checks.options import Options
from probes.loss.objective import Objective
from probes.loss.probe import probe_loss
from probes.runtime.state import preserved
from probes.training.audit import PhaseAudit
from probes.training.batches import Epoch, SampledBatch
from probes.training.loop import TrainingLoop
from probes.training.packing_setup import FoundSource, Setup
from probes.training.phase import Phase
from probes.training.provenance.repacking import features_of
from probes.training.recording import RecordedStep, Recorder

TOKENIZER = byte_tokenizer()
ROWS = [{"input_ids": TOKENIZER(f"{text}</s>")["input_ids"]} for text in sentences(6)]


class SmallLoop(TrainingLoop):
    """Joins three examples into a row, and works out its own loss."""

    def __init__(self, fault=None):
        self.model = tiny().train()
        self.fault = fault

    def collate(self, rows):
        ids = torch.cat([torch.tensor(row["input_ids"]) for row in rows])
        offsets = torch.cat([torch.arange(len(row["input_ids"])) for row in rows])
        positions = torch.arange(len(ids)) if self.fault == "positions run on" else offsets
        labels = ids.masked_fill(offsets == 0, -100)
        return {"input_ids": ids[None], "position_ids": positions[None], "labels": labels[None]}

    def loss(self, batch, backward):
        logits = self.model(input_ids=batch["input_ids"], position_ids=batch["position_ids"], use_cache=False).logits
        targets = batch["input_ids" if self.fault == "labels are ignored" else "labels"]
        loss = torch.nn.functional.cross_entropy(logits[0, :-1], targets[0, 1:])
        backward(loss)
        return loss

    def models(self):
        return {"model": self.model}

    def preserved(self):
        return preserved(self.model)

    def describe(self):
        return Phase(Setup(packs=False), ROWS, TOKENIZER)

    def find_source(self):
        return FoundSource("examples", ROWS, whole=True)

    def open_epoch(self, source):
        batches = [SampledBatch(self.collate(rows), rows, self.collate) for rows in (ROWS[:3], ROWS[3:])]
        return nullcontext(Epoch(batches, total=2))

    def run_step(self, batches):
        recorder = Recorder(self.models())
        with recorder.listening():
            self.loss(batches[0], lambda loss: None)
        return RecordedStep(recorder, has_loss=True)

    def judge_loss(self, step, calls, main, provenance, options):
        objective = Objective(
            [main],
            step=lambda batches: [partial(self.loss, batch) for batch in batches],
            batches=[batch.inputs for batch in provenance.window],
            units=[[(row, number) for row in rows for number in range(row.count)] for rows in provenance.rows],
            collate=lambda pieces: self.collate(features_of(pieces)),
            from_source=True,
        )
        return probe_loss(objective, options.seed, quick=options.quick)


def test_a_sound_loop_is_isolated_and_left_as_it_was():
    loop = SmallLoop()
    result = PhaseAudit(loop, None, Options(strict=True)).run()
    assert (result.verdict, result.status, result.not_covered) == ("isolated", 0, []), result
    assert result.measures["lengths"] == [[len(row["input_ids"]) for row in ROWS[:3]]]
    assert result.measures["boundaries"] == ["the source examples"]
    assert loop.model.training and all(parameter.grad is None for parameter in loop.model.parameters())


@pytest.mark.parametrize(
    "fault, code", [("positions run on", "crosses-boundary"), ("labels are ignored", "loss-crosses-boundary")]
)
def test_a_planted_fault_is_found(fault, code):
    result = PhaseAudit(SmallLoop(fault), None, Options(diagnose=False)).run()
    assert result.verdict == "leaks" and code in result.codes, result


def test_the_audit_imports_nothing_that_knows_trainer():
    training = Path(probes.__file__).parent / "training"
    files = [
        *training.glob("*.py"),
    ]
    for folder in ("provenance", "media", "epoch", "watch"):
        files += training.glob(f"{folder}/*.py")
    for file in set(files) - {training / "guard.py"}:
        modules = [node.module for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.ImportFrom)]
        assert not {module.split(".")[0] for module in modules if module} & {"hf", "adapters", "transformers"}, file
