"""Sampling a step's micro-batches, to be replayed under the probes."""

import pytest
import torch

from fixtures.builders.models import tiny
from fixtures.stacks.data import token_lists
from probes.checks.options import Options
from probes.training.adapters.replay import MOST_EXAMPLES, MicroBatch, ReplayedStep

OPTIONS = Options(quick=True, diagnose=False)


def judged(lengths, *, spoilt=None, is_packed=True):
    """Judge one micro-batch, in which the `spoilt` example's first token is a target. Also return the sample's size."""
    model = tiny()
    rows = [torch.tensor(ids) % model.config.vocab_size for ids in token_lists(lengths)]
    sizes = []

    def replay(examples):
        sizes.append(len(examples))
        ids = torch.cat([example["input_ids"] for example in examples])[None]
        positions = torch.cat([torch.arange(len(example["input_ids"])) for example in examples])[None]
        is_spoilt = torch.cat([torch.full_like(example["input_ids"], example["row"]) for example in examples])[None]
        labels = ids.masked_fill((positions == 0) & (is_spoilt == 0), -100)
        model(ids, position_ids=positions, labels=labels, use_cache=False).loss.backward()

    def read():
        return [{"input_ids": ids, "row": number == spoilt} for number, ids in enumerate(rows)]

    doubts = {} if spoilt is None else {"a label on a first token": spoilt}
    step = ReplayedStep(model, [MicroBatch(lengths, is_packed, None, read, doubts)], replay)
    return step.judge(OPTIONS), max(sizes)


@pytest.mark.parametrize(("spoilt", "verdict"), [(None, "isolated"), (70, "leaks")])
def test_a_large_step_is_sampled_with_its_doubtful_example(spoilt, verdict):
    result, size = judged([4, 5, 6] * 25, spoilt=spoilt)
    assert result.verdict == verdict and size == MOST_EXAMPLES
    assert any(entry["part"] == "the step's examples" for entry in result.measures["coverage"])


@pytest.mark.parametrize(("is_packed", "verdict"), [(True, "inconclusive"), (False, "isolated")])
def test_a_lone_example_gives_no_pass_to_a_run_that_may_pack(is_packed, verdict):
    assert judged([9], is_packed=is_packed)[0].verdict == verdict
