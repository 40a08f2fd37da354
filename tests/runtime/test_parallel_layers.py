"""A model made of layers like Megatron's: an embedding and a head of their own classes, and tokens before rows."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import probes
from probes.runtime.introspect import find_embedding
from probes.runtime.lm_head import likely_head

LENGTHS = [[3, 2], [2, 3], [3, 2], [2, 3], [3, 2]]  # As many rows as tokens, so that no shape tells the axes apart.


class ParallelEmbedding(nn.Module):
    def __init__(self):
        super().__init__()
        self.num_embeddings = 64
        self.embedding_dim = 16
        self.weight = nn.Parameter(0.3 * torch.randn(64, 16, generator=torch.Generator().manual_seed(0)))

    def forward(self, ids):
        return self.weight[ids]


class TiedParallelHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.input_size = 16
        self.output_size = 64
        self.gather_output = False
        self.weight = None
        self.bias = None

    def forward(self, hidden, weight):
        return hidden @ weight.T, None


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.word_embeddings = ParallelEmbedding()
        self.output_layer = TiedParallelHead()

    def forward(self, input_ids, labels):
        hidden = self.word_embeddings(input_ids).transpose(0, 1).tanh()
        logits, _ = self.output_layer(hidden, weight=self.word_embeddings.weight)
        return functional.cross_entropy(logits.permute(1, 2, 0), labels, reduction="none")


def test_the_embedding_and_the_head_are_found():
    model = Model()
    assert find_embedding(model) is model.word_embeddings
    assert likely_head(model) is model.output_layer


@pytest.mark.parametrize("masks_ends, verdict", [(True, "isolated"), (False, "leaks")])
def test_capture_reads_the_loss_mask(masks_ends, verdict):
    stream = torch.randperm(64, generator=torch.Generator().manual_seed(0))[:30].view(5, 6)
    loss_mask = torch.ones(5, 5)
    if masks_ends:
        loss_mask[range(5), [row[0] - 1 for row in LENGTHS]] = 0
    model = Model()
    with probes.capture(model, LENGTHS, causal=True, quick=True, diagnose=False) as seen:
        (model(stream[:, :-1], stream[:, 1:]) * loss_mask).sum().backward()
    assert seen.result.verdict == verdict, seen.result


class WithLargeConstant(Model):
    """Its losses are so large that one rounding step of an embedding is lost in their own rounding."""

    def __init__(self, shift):
        super().__init__()
        self.shift = shift

    def forward(self, input_ids, labels):
        return super().forward(input_ids, labels) + self.shift * torch.arange(input_ids.shape[1]) + 16


@pytest.mark.parametrize("shift, verdict", [(0.0, "isolated"), (0.01, "differs")])
def test_a_floor_is_found_where_one_rounding_step_moves_nothing(shift, verdict):
    stream = torch.randperm(64, generator=torch.Generator().manual_seed(0))[:30].view(5, 6)
    batch = {"input_ids": stream[:, :-1], "labels": stream[:, 1:]}
    model = WithLargeConstant(shift)
    result = probes.check(model, batch, LENGTHS, causal=True, quick=True, diagnose=False)
    assert result.verdict == verdict, result
