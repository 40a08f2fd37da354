import copy
import gc
import random
import sys
import threading
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import probes
from fixtures.builders.models import LENGTHS, batch_for, tiny
from fixtures.faults import planting
from fixtures.faults.cases import checkpointed, with_lora


def snapshot(model):
    """The values of its tensors, and everything else that must be exactly as it was."""
    return {name: value.clone() for name, value in [*model.named_parameters(), *model.named_buffers()]}, (
        [(id(p), p.requires_grad, None if p.grad is None else p.grad.tolist()) for p in model.parameters()],
        [
            (m.training, len(m._forward_hooks), len(m._forward_pre_hooks), sorted(vars(m)), getattr(m, "p", 0))
            for m in model.modules()
        ],
        copy.deepcopy(model.config.to_dict()),
        (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
        (torch.is_grad_enabled(), torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()),
        dict(vars(functional)),
    )


def assert_as_before(model, before):
    values, rest = snapshot(model)
    torch.testing.assert_close(values, before[0], rtol=0, atol=0)
    assert rest == before[1]


class Normalised(torch.nn.BatchNorm1d):
    def forward(self, hidden):
        return super().forward(hidden.mT).mT


BUILDS = [
    with_lora,
    checkpointed,
    lambda: checkpointed(True),
    lambda: planting.after_mlp(tiny(), Normalised(48)).train(),
]


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.sampled(2, rest="long")
def test_everything_is_left_as_found(build):
    model = build()
    batch = batch_for("position-ids-masked")
    model(**batch).logits.sum().backward()
    before = snapshot(model)
    ids = batch["input_ids"].clone()
    result = probes.check(model, batch, LENGTHS, explain=True)
    assert result.verdict == "leaks" and "explanation-failed" not in result.codes
    assert_as_before(model, before)
    assert torch.equal(batch["input_ids"], ids)


@pytest.mark.long
def test_an_interrupt_at_any_line_of_ours_leaves_nothing_behind():
    model = tiny(num_hidden_layers=1, attention_dropout=0.1).train()
    batch = batch_for("naive", [3, 4])
    batch["labels"] = batch["input_ids"]
    package = str(Path(probes.__file__).parent)

    def check_until(last):
        """Ctrl-C lands when our code reaches its `last` line. Gives how many lines were reached."""
        lines = 0

        def trace(frame, event, _):
            nonlocal lines
            lines += event == "line"
            if lines == last and event == "line":
                raise KeyboardInterrupt
            return trace if frame.f_code.co_filename.startswith(package) else None

        sys.settrace(trace)
        try:
            probes.check(model, batch, [3, 4])
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        return lines

    total = check_until(None)
    before = snapshot(model)
    for last in random.Random(0).sample(range(total), 60):
        assert check_until(last) == last
        gc.collect(1)
        assert_as_before(model, before)


def test_another_thread_is_not_disturbed():
    model = tiny(attention_dropout=0.1).train()
    batch = batch_for()
    seen = []

    def elsewhere():
        loss = functional.cross_entropy(torch.zeros(1, 2), torch.tensor([0]))
        seen.append((round(float(loss), 3), functional.dropout(torch.ones(200), 0.5).unique().tolist()))

    def meanwhile(module, args, output):
        thread = threading.Thread(target=elsewhere)
        thread.start()
        thread.join()

    model.model.norm.register_forward_hook(meanwhile)
    probes.check(model, batch | {"labels": batch["input_ids"]}, LENGTHS)
    assert len(seen) > 10 and all(each == (0.693, [0.0, 2.0]) for each in seen)


@pytest.mark.parametrize("mode, verdict", [("position-ids", "isolated"), ("naive", "leaks")])
def test_a_model_built_under_inference_mode(mode, verdict):
    with torch.inference_mode():
        model = tiny()
        batch = batch_for(mode)
    before = snapshot(model)
    assert probes.check(model, batch, LENGTHS).verdict == verdict
    assert_as_before(model, before)


def test_what_a_module_keeps_for_itself_is_put_back():
    class Remembering(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.losses = []
            self.cache = {}
            self.count = torch.zeros(())
            self.generator = torch.Generator()

        def forward(self, hidden):
            self.losses.append(hidden.mean())
            self.cache[hidden.shape] = hidden
            self.count.add_(1)
            return hidden + torch.randn(hidden.shape, generator=self.generator)

    model = planting.after_mlp(tiny(), kept := Remembering())
    model.model.embed_tokens.max_norm = 0.1
    before = snapshot(model)
    state = kept.generator.get_state()
    assert probes.check(model, batch_for(), LENGTHS)
    assert_as_before(model, before)
    assert (kept.losses, kept.cache, kept.count) == ([], {}, 0) and torch.equal(kept.generator.get_state(), state)


def test_a_weight_held_in_a_closure_gets_no_gradient():
    model = tiny()
    weight = model.lm_head.weight
    assert probes.check(model, batch_for(), LENGTHS, call=lambda m, batch: m.model(**batch)[0] @ weight.T)
    assert weight.grad is None


class QueuesForBackward(torch.nn.Module):
    """Each forward pass queues a gate, and the recomputation in the backward pass takes the oldest."""

    def __init__(self, inner, queue, leaks):
        super().__init__()
        self.inner = inner
        self.queue = queue
        self.leaks = leaks

    def forward(self, hidden):
        gate = hidden.detach().sigmoid()
        self.queue.append(gate)

        def gated(values):
            used = gate
            if torch.is_grad_enabled():
                used = self.queue[0]
                del self.queue[0]
            return self.inner(used * (values + self.leaks * planting.previous(values)))

        return checkpoint(gated, hidden, use_reentrant=True) if hidden.requires_grad else self.inner(gate * hidden)


@pytest.mark.parametrize("container", [list, deque])
@pytest.mark.parametrize("leaks", [False, True])
def test_state_that_is_queued_for_the_backward_pass(container, leaks):
    model = tiny(num_hidden_layers=1).train()
    layer = model.model.layers[0]
    layer.mlp = QueuesForBackward(layer.mlp, container(), leaks)
    result = probes.check(model, batch_for(), LENGTHS, diagnose=False)
    assert result.verdict == ("leaks" if leaks else "isolated"), result
    assert not layer.mlp.queue
