"""Gathering the data behind the figures.

Modes whose outputs agree to the bit share their figures. The leak command gets token attributions for its first leaking
mode only. A large job's influence covers four examples; it gets no token attributions, and nor does a model under
reentrant checkpointing.
"""

from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import torch

from ...layout.media.aux_inputs import MEDIA
from ...measures import Measures
from ...runtime.call import Call
from ...runtime.passes import Pass
from ...runtime.runner import Runner
from . import influence
from .attention import attention_summary, intended_mask, rounded
from .branches import branches_of, containing

#: The most examples in the influence matrix; each costs a forward pass.
SHOWN = 8


@dataclass
class Figures:
    measures: Measures = field(default_factory=Measures)
    evidence: dict[str, Any] = field(default_factory=dict)


def gather_figures(runner: Runner, packed: Pass, worst: tuple[int, int] | None, *, is_apart: bool) -> Figures:
    """Gather the figures' data. `worst` is the (reader, source) that leaks most; `is_apart`, that swap moved none."""
    call = runner.call
    layout = runner.call.layout
    figures = Figures()
    evidence = figures.evidence
    measures = figures.measures
    evidence |= {"owner": (layout.owner.flatten() + 1).tolist(), "width": layout.shape[1]}
    evidence |= {"tokens": _token_texts(call), "intended": intended_mask(runner)}
    if layout.is_tree:
        evidence["tree"] = branches_of(layout)
    attention = attention_summary(runner)
    if attention:
        evidence["attention"] = attention
        layers = attention["layers"]
        measures["attention_crossing"] = fmean(value for layer in layers for value in layer["crossing"])
        measures["attention_on_sinks"] = fmean(value for layer in layers for value in layer["sinks"])
        measures["attention_if_uniform"] = sum(attention["uniform_by_token"]) / int(layout.real.sum())

    shown = _shown(call, worst)
    has_loss = influence.has_loss(runner, packed)
    if layout.modality.any():
        evidence["filled"] = layout.modality.flatten().tolist()
    with torch.no_grad():
        evidence |= _aux_input_reach(runner, shown)
        matrix = influence.influence_matrix(runner, shown, by_loss=has_loss, is_apart=is_apart)
        evidence["influence"] = {
            "examples": [example + 1 for example in shown],
            "matrix": [rounded(row) for row in matrix],
            "quantity": "loss" if has_loss else "output",
            "unit": "nats a token" if has_loss else "output units",
        }
        if layout.is_tree:
            evidence["influence"]["contains"] = containing(layout, shown)
        if not has_loss:
            return figures
        compared = list(influence.against_solo(runner, runner.quietly(packed), shown))
    evidence["losses"] = {
        str(example + 1): {"packed": rounded(losses.packed), "alone": rounded(losses.alone)}
        for example, losses in zip(shown, compared, strict=True)
    }
    measures["loss_change"] = max(
        (float((losses.packed - losses.alone).mean().nan_to_num(0)) for losses in compared), key=abs
    )
    measures["kl_divergence"] = max(losses.divergence for losses in compared)
    return figures


def attributions(runner: Runner, packed: Pass, reader: int, source: int) -> dict[str, Any]:
    """Return the evidence on which tokens of `source` matter to `reader`, for a leak that has a gradient."""
    call = runner.call
    plain_backward_only = runner.backward.reentrant or runner.backward.is_sharded
    if call.embedding is None or call.is_large or plain_backward_only or not influence.has_loss(runner, packed):
        return {}
    values = rounded(influence.token_attributions(runner, reader, source))
    if not any(values):  # A leak may come through an image alone.
        return {}
    return {"attributions": {"reader": reader + 1, "source": source + 1, "values": values}}


def _aux_input_reach(runner: Runner, shown: list[int]) -> dict[str, Any]:
    read = [aux for aux in runner.call.layout.aux_inputs.values() if aux.is_content]
    owners = [example for example in shown if any(len(aux.entries([example])) for aux in read)]
    if not owners:
        return {}
    kinds = dict.fromkeys("picture" if aux.medium == "image" else aux.medium for aux in read)
    moved = [rounded(row) for row in influence.aux_input_reach(runner, owners)]
    return {"side_reach": {"what": " or ".join(kinds), "owners": [owner + 1 for owner in owners], "moved": moved}}


def _shown(call: Call, worst: tuple[int, int] | None) -> list[int]:
    """Return the worst pair, and the examples nearest to its reader."""
    centre = worst[0] if worst else 0
    nearest = sorted(range(call.layout.count), key=lambda e: (e not in (worst or ()), abs(e - centre)))
    return sorted(nearest[: SHOWN // 2 if call.is_large else SHOWN])


def _token_texts(call: Call) -> list[str]:
    if call.tokens.is_floating_point():
        return ["·"] * call.layout.size
    ids = call.tokens.flatten().tolist()
    texts = {i: call.tokenizer.decode([i]) if call.tokenizer else f"{i} " for i in set(ids)}
    modality = call.layout.modality.flatten().tolist()
    return [f"[{MEDIA[medium - 1]}]" if medium else texts[i] for i, medium in zip(ids, modality, strict=True)]
