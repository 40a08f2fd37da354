"""How much one example moves another's loss, through Captum. This gives size, not proof."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from captum.attr import FeatureAblation, LayerIntegratedGradients
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ...runtime import skip_logits
from ...runtime.passes import Pass
from ...runtime.runner import Runner
from ...runtime.solo_runs import SoloRuns
from .branches import last_branches

#: Tokens whose logits exist at one time.
CHUNK = 128
STEPS = 6


def has_loss(runner: Runner, packed: Pass) -> bool:
    """Return whether the first output is logits, or what the head makes them from, so that an example has a loss."""
    call = runner.call
    if not call.causal or call.head is None or call.tokens.is_floating_point() or not runner.ports[0].by_token:
        return False
    if not _needs_head(runner, packed.values[0]):
        return packed.values[0].shape[-1] > int(call.tokens.max())
    text = call.tokens.cpu()[call.layout.real & (call.layout.modality == 0)]
    return _log_probs(runner, packed.values[0][0, :1]).shape[-1] > int(text.max())


def _needs_head(runner: Runner, states: Tensor) -> bool:
    if runner.ports[0].path in runner.unbuilt:
        return True
    sizes = [getattr(runner.call.head, name, None) for name in ("in_features", "out_features")]
    return states.shape[-1] == sizes[0] and sizes[0] != sizes[1]


def _log_probs(runner: Runner, states: Tensor) -> Tensor:
    call = runner.call
    if call.head is not None and _needs_head(runner, states):
        states = skip_logits.logits(call.head, call.config, states)
    return states.float().log_softmax(-1)


def _token_losses(runner: Runner, states: Tensor, targets: Tensor) -> Tensor:
    def chunk_loss(part: Tensor, wanted: Tensor) -> Tensor:
        log_probs = _log_probs(runner, part)
        classes = wanted.to(part.device).long() % log_probs.shape[1]  # A twin's head may be narrow.
        return -log_probs.gather(1, classes[:, None])[:, 0]

    pieces = zip(states.split(CHUNK), targets.split(CHUNK), strict=True)
    return torch.cat([checkpoint(chunk_loss, *piece, use_reentrant=False) for piece in pieces])


def _example_losses(runner: Runner, states: Tensor, examples: list[int]) -> Tensor:
    """Return each example's mean loss on its own true text."""
    states = states.flatten(0, 1)
    ids = runner.call.tokens.flatten()
    spans = [runner.call.layout.tokens[example] for example in examples]
    is_text = runner.call.layout.modality.flatten() == 0
    asking = [span[:-1][is_text[span[1:]]] for span in spans]
    asked = [span[1:][is_text[span[1:]]] for span in spans]
    losses = _token_losses(runner, states[torch.cat(asking)], ids[torch.cat(asked)])
    return torch.stack([part.sum() / max(len(part), 1) for part in losses.split(list(map(len, asked)))])


def influence_matrix(runner: Runner, examples: list[int], *, by_loss: bool, is_apart: bool) -> Tensor:
    """Return, as [reader, source], the change in the reader's loss per token when the source is swapped.

    Without `by_loss`, the change is in a fixed random projection of the outputs. With `is_apart`, the swap probe has
    measured every other cell as exactly 0, so one pass gives the whole diagonal. In a tree, a source's last branch is
    swapped.
    """
    call = runner.call
    layout = runner.call.layout

    def scores(kept: Tensor) -> Tensor:
        chosen = [example for example, is_kept in zip(examples, kept[0].tolist(), strict=True) if not is_kept]
        swapped = last_branches(layout, chosen)
        if swapped.any():
            output = runner.forward(runner.swaps.batch(swapped), conditions=runner.quiet)
        else:
            output = runner.baseline(runner.quiet)
        if by_loss:
            return _example_losses(runner, output.values[0], examples)[None].to(kept.device)
        generator = torch.Generator().manual_seed(runner.seed)
        projections = [
            value.float().cpu() @ torch.randn(value.shape[-1], generator=generator) for value in output.values
        ]
        return layout.per_example(torch.stack(projections).sum(0), "mean")[examples][None].to(kept.device)

    every = torch.ones(1, len(examples), device=call.tokens.device)
    has_own_ends = bool((layout.paths_through.flatten()[layout.last_tokens[examples]] == 1).all())
    if is_apart and has_own_ends:
        return torch.diag((scores(0 * every) - scores(every))[0]).cpu() + 0.0
    effect = FeatureAblation(scores).attribute(every)
    return -effect.reshape(len(examples), len(examples)).cpu() + 0.0


def aux_input_reach(runner: Runner, examples: list[int]) -> Tensor:
    """Return, as [owner, tokens], how far the outputs move when an example's images, clips or source are swapped."""
    before = runner.baseline(runner.quiet)
    layout = runner.call.layout
    passes = (
        runner.forward(runner.swaps.aux_inputs(layout.of([example])), conditions=runner.quiet) for example in examples
    )
    return torch.stack([runner.output_diff(after, before).flatten() for after in passes])


def token_attributions(runner: Runner, reader: int, source: int) -> Tensor:
    """Return what each token of the source adds to the reader's loss, against another token in its place."""
    call = runner.call

    def loss(tokens: Tensor) -> Tensor:
        raw = runner.raw_pass({**call.batch, call.key: tokens.view_as(call.tokens)}, graph=True)
        states = runner.ports[0].lay_out(raw.tensors[runner.ports[0].path], call.layout)
        return _example_losses(runner, states, [reader]).sum().expand(len(tokens)) / len(tokens)

    swapped = runner.swaps.batch(call.layout.of([source]) & ~call.layout.of([reader]))[call.key]
    with runner.holding(runner.quiet):  # Around Captum's backward passes too.
        attributions = LayerIntegratedGradients(loss, call.embedding).attribute(
            call.tokens, swapped, n_steps=STEPS, internal_batch_size=len(swapped)
        )
    return attributions.detach().sum(-1).flatten().cpu()[call.layout.tokens[source]]


@dataclass(frozen=True)
class Losses:
    """One example's loss at each token, packed and alone, and the mean KL(alone ‖ packed)."""

    packed: Tensor
    alone: Tensor
    divergence: float


def against_solo(runner: Runner, packed: Pass, examples: list[int]) -> Iterator[Losses]:
    ids = runner.call.tokens.flatten().cpu()
    solo = SoloRuns(runner, packed.conditions)
    modality = runner.call.layout.modality.flatten()
    for example in examples:
        span = runner.call.layout.tokens[example]
        here = packed.at(span[:-1]).values[0][0]
        there = solo.output(example).values[0][0, :-1]
        divergence = 0.0
        losses = []
        for part in torch.arange(len(here)).split(CHUNK):
            both = _log_probs(runner, torch.stack([here[part], there[part]])).cpu()
            divergence += float((both[1].exp() * (both[1] - both[0])).nan_to_num(0).sum())
            is_text = modality[span[1:][part]] == 0  # A placeholder is no target, and may lie past the vocabulary.
            losses.append(-both[:, torch.arange(len(part)), ids[span[1:][part]] * is_text] * is_text)
        together, apart = torch.cat(losses, 1)
        yield Losses(together, apart, max(divergence, 0.0) / max(len(here), 1))
