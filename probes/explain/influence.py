"""How much one example moves another's loss, through Captum. This gives size, not proof."""

from collections.abc import Iterator
from typing import Any

import torch
from captum.attr import FeatureAblation, LayerIntegratedGradients
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..evidence.solo import Solo
from ..evidence.swap import Swapper
from ..models.subject import Run, Subject

#: Tokens whose logits exist at one time.
CHUNK = 128
STEPS = 6


def has_loss(subject: Subject) -> bool:
    """Whether the model predicts next tokens, so that an example has a loss."""
    return bool(subject.causal) and subject.tap.head is not None and not subject.tokens.is_floating_point()


def _log_probs(subject: Subject, states: Tensor) -> Tensor:
    return (subject.tap.logits(states) if subject.tap.gives_hidden else states.float()).log_softmax(-1)


def _token_losses(subject: Subject, states: Tensor, targets: Tensor) -> Tensor:
    def chunk_loss(part: Tensor, wanted: Tensor) -> Tensor:
        return -_log_probs(subject, part).gather(1, wanted.to(part.device).long()[:, None])[:, 0]

    pieces = zip(states.split(CHUNK), targets.split(CHUNK), strict=True)
    return torch.cat([checkpoint(chunk_loss, *piece, use_reentrant=False) for piece in pieces])


def _example_losses(subject: Subject, run: Run, examples: list[int]) -> Tensor:
    """Each example's mean loss on its own true tokens."""
    states, ids = run.hidden.flatten(0, -2), subject.tokens.flatten()
    spans = [subject.layout.tokens[example] for example in examples]
    losses = _token_losses(subject, states[torch.cat([s[:-1] for s in spans])], ids[torch.cat([s[1:] for s in spans])])
    return torch.stack([part.sum() / max(len(part), 1) for part in losses.split([len(s) - 1 for s in spans])])


def influence_matrix(subject: Subject, examples: list[int]) -> Tensor:
    """[reader, source]: the change in the reader's loss, in nats a token, when the source is swapped.

    For a model with no next-token loss, the change is in a fixed random projection of the outputs.
    """
    layout, key = subject.layout, subject.key

    def scores(tokens: Tensor) -> Tensor:
        run = subject.run({**subject.batch, key: tokens[0]})
        if has_loss(subject):
            return _example_losses(subject, run, examples)[None]
        output = run.output.flatten(0, 1).float()
        direction = torch.randn(output.shape[-1], generator=torch.Generator().manual_seed(subject.seed))
        return torch.stack([(output[layout.tokens[e]] @ direction.to(output)).mean() for e in examples])[None]

    features = torch.zeros(layout.shape, dtype=torch.long)
    for index, example in enumerate(examples):
        features[layout.of([example])] = index
    swapped = Swapper(subject).batch(layout.of(examples))[key]
    features = features.view(*layout.shape, *[1] * (swapped.ndim - 2)).to(swapped.device)
    effect = FeatureAblation(scores).attribute(subject.tokens[None], swapped[None], feature_mask=features[None])
    effect = effect.reshape(len(examples), layout.owner.numel(), -1)[..., 0]
    return -effect[:, [int(layout.tokens[example][0]) for example in examples]].cpu() + 0.0


def token_attributions(subject: Subject, reader: int, source: int) -> Tensor:
    """What each token of the source adds to the reader's loss, against another token in its place."""

    def loss(tokens: Tensor) -> Tensor:
        run = subject.run({**subject.batch, subject.key: tokens.view_as(subject.tokens)}, grad=True)
        return _example_losses(subject, run, [reader]).sum().expand(len(tokens)) / len(tokens)

    swapped = Swapper(subject).batch(subject.layout.of([source]))[subject.key]
    attributions = LayerIntegratedGradients(loss, subject.embedding).attribute(
        subject.tokens, swapped, n_steps=STEPS, internal_batch_size=len(swapped)
    )
    return attributions.detach().sum(-1).flatten().cpu()[subject.layout.tokens[source]]


def against_solo(subject: Subject, examples: list[int]) -> Iterator[dict[str, Any]]:
    """For each example: its tokens' losses packed and alone, and the mean KL(alone ‖ packed)."""
    packed, ids, solo = subject.run().hidden.flatten(0, -2), subject.tokens.flatten(), Solo(subject)
    for example in examples:
        span = subject.layout.tokens[example]
        here, there = packed[span[:-1]], solo.run(example).hidden.flatten(0, -2)[:-1]
        divergence, losses = 0.0, []
        for part in torch.arange(len(here)).split(CHUNK):
            both = _log_probs(subject, torch.stack([here[part], there[part]])).cpu()
            divergence += float((both[1].exp() * (both[1] - both[0])).nan_to_num(0).sum())
            losses.append(-both[:, torch.arange(len(part)), ids.cpu()[span[1:][part]]])
        together, apart = torch.cat(losses, 1)
        yield {"packed": together, "alone": apart, "kl": max(divergence, 0.0) / max(len(here), 1)}
