"""The guard of a stack with no Trainer, driven as an adapter drives it."""

import sys
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from torch import nn

import probes
from probes.training.loops.guard import GuardSettings, LoopGuard
from probes.training.loops.session import Session
from probes.training.loops.step import AuditedBatch, LoopRun
from probes.training.packing_setup import SettingAdvice, Setup


class Pooled(nn.Module):
    """Each token gets the sum of those before it in its example, or with `leaks` in its row."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(32, 8)
        self.leaks = False

    def forward(self, input_ids, position_ids):
        numbers = (position_ids == 0).cumsum(1) * (not self.leaks)
        return (numbers[:, :, None] == numbers[:, None]).tril().float() @ self.embedding(input_ids)


@dataclass
class CheckedStep:
    model: nn.Module
    lengths: list[int]

    @property
    def batches(self):
        return [AuditedBatch.of_lengths([self.lengths])]

    def judge(self, options):
        positions = torch.cat([torch.arange(length) for length in self.lengths])[None]
        batch = {"input_ids": torch.arange(sum(self.lengths))[None], "position_ids": positions}
        return probes.check(self.model, batch, self.lengths, causal=True, quick=options.quick, diagnose=False)


def test_a_new_kind_of_batch_and_a_changed_model_are_probed_and_the_fix_is_tried(tmp_path):
    model = Pooled()
    remedies = [
        SettingAdvice("Set useless=True", applied=lambda: patch.object(model, "leaks", True)),
        SettingAdvice("Set leaks=False", applied=lambda: patch.object(model, "leaks", False)),
    ]
    run = LoopRun("toy", {"model": model}, Setup(True, {"rows": 1}, remedies=remedies), tmp_path)
    guard = LoopGuard(run, GuardSettings(budget=0))
    for lengths in ([4, 5], [3, 6], [1, 8], [1, 7]):
        guard.before_update(CheckedStep(model, lengths))
    assert guard.report["train"].measures["batches"] == {"audited": 4, "probed": 2, "total": None}

    model.leaks = True
    with pytest.raises(probes.PackingError, match="before the update of step 5") as stopped:
        guard.before_update(CheckedStep(model, [4, 5]))
    assert "model.leaks became True" in str(stopped.value)
    assert "Set leaks=False. Tried on this batch: isolated." in str(stopped.value)
    record = probes.read_record(tmp_path / "probes")
    assert record["results"][0]["verdict"] == "leaks"
    assert record["environment"]["packing"] == {"stack": "toy", "rows": 1}


def test_a_step_that_comes_in_parts_counts_once_and_a_later_fault_can_be_warned_of(tmp_path):
    class CountingStep(CheckedStep):
        def judge(self, options):
            result = super().judge(options)
            result.measures["batches"] = {"probed": 1}
            return result

    model = Pooled()
    guard = LoopGuard(LoopRun("toy", {"model": model}, output_dir=tmp_path), GuardSettings(budget=0, warn=True))
    guard.before_update(CountingStep(model, [4, 5]), 1)
    guard.before_update(CountingStep(model, [3, 6]), 1)
    model.leaks = True
    with pytest.warns(UserWarning, match="LEAKS"):
        guard.before_update(CountingStep(model, [4, 5]), 2)
    guard.close()
    assert guard.report["train"].measures["watched"]["steps"] == 2


def test_a_plug_in_hooks_a_stack_that_is_imported_already_and_only_once(monkeypatch):
    stack = ModuleType("toy_stack")
    stack.train = lambda: 1
    monkeypatch.setitem(sys.modules, "toy_stack", stack)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    adapter = SimpleNamespace(NAME="toy", hooks=lambda: {"toy_stack:train": lambda original: original() + 1})
    session = Session()
    session.plug_in(adapter)
    session.plug_in(adapter)
    assert stack.train() == 2
