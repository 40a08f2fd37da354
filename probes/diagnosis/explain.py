"""Gathering the sizes and the figures' data into a result. None of it changes the verdict."""

from statistics import fmean

import torch

from ..explain import influence
from ..explain.attention import attention_summary, intended_mask, rounded
from ..models.subject import Subject
from ..results import Result, Verdict
from .pairs import Pairs

#: The most examples in the influence matrix; each costs a forward pass.
SHOWN = 8


def add_pairs(subject: Subject, result: Result, pairs: Pairs | None) -> None:
    layout = subject.layout
    if result.verdict in ("isolated", "differs"):
        result.measures["gradient_share"] = 0.0
    if pairs is None:
        return
    result.measures |= {
        "gradient_share": pairs.share or 0.0,
        "leaking_pairs": [[reader + 1, source + 1] for reader, source in pairs.leaking],
        "leaking_pairs_complete": pairs.complete,
        "worst_pair": [pairs.reader + 1, pairs.source + 1],
    }
    if pairs.tokens:
        reading, read = map(layout.place, pairs.tokens)
        result.measures["worst_tokens"] = {"reader": reading, "source": read}
    if pairs.profile is not None and pairs.profile.any():
        result.measures["reach"] = int(pairs.profile.nonzero()[-1]) + 1
        result.evidence["reach"] = rounded(pairs.profile)
    if pairs.by_token:
        result.evidence["gradient_by_token"] = {
            str(reader + 1): rounded(size.flatten() / size.sum()) for reader, size in pairs.by_token.items()
        }
    shown = list(range(layout.count)) if pairs.complete and layout.count <= 32 else _shown(subject, pairs)
    result.evidence["pairs"] = {
        "examples": [example + 1 for example in shown],
        "probe": "gradient" if pairs.by_token else "swap",
        "matrix": [
            rounded(pairs.draws[i][shown])
            if i in pairs.draws
            else [0.0 if pairs.complete and i != j else None for j in shown]
            for i in shown
        ],
    }


def _shown(subject: Subject, pairs: Pairs | None) -> list[int]:
    """The worst pair, and the examples nearest to its reader."""
    centre, wanted = (pairs.reader, {pairs.reader, pairs.source}) if pairs else (0, set())
    nearest = sorted(range(subject.layout.count), key=lambda e: (e not in wanted, abs(e - centre)))
    return sorted(nearest[: SHOWN // 2 if subject.is_large else SHOWN])


def figures(subject: Subject, verdict: Verdict, pairs: Pairs | None) -> Result:
    """A result that holds only the measures and evidence behind the figures."""
    result = Result("", verdict)
    layout, evidence, measures = subject.layout, result.evidence, result.measures
    evidence |= {"owner": (layout.owner.flatten() + 1).tolist(), "width": layout.shape[1]}
    evidence |= {"tokens": _token_texts(subject), "intended": intended_mask(subject)}
    if attention := attention_summary(subject):
        evidence["attention"] = attention
        for measure, key in (("attention_crossing", "crossing"), ("attention_on_sinks", "sinks")):
            measures[measure] = fmean(value for layer in attention["layers"] for value in layer[key])
        measures["attention_if_uniform"] = sum(attention["uniform_by_token"]) / sum(layout.lengths)

    shown = _shown(subject, pairs)
    with torch.no_grad():
        matrix = influence.influence_matrix(subject, shown)
        evidence["influence"] = {
            "examples": [example + 1 for example in shown],
            "matrix": [rounded(row) for row in matrix],
            "unit": "nats a token" if influence.has_loss(subject) else "output units",
        }
        if not influence.has_loss(subject):
            return result
        compared = list(influence.against_solo(subject, shown))
    evidence["losses"] = {
        str(example + 1): {key: rounded(entry[key]) for key in ("packed", "alone")}
        for example, entry in zip(shown, compared, strict=True)
    }
    changes = [float((entry["packed"] - entry["alone"]).mean().nan_to_num(0)) for entry in compared]
    measures |= {
        "loss_change": max(changes, key=abs),
        "kl_divergence": max(entry["kl"] for entry in compared),
    }
    if pairs is not None and pairs.share and subject.embedding is not None and not subject.is_large:
        evidence["attributions"] = {
            "reader": pairs.reader + 1,
            "source": pairs.source + 1,
            "values": rounded(influence.token_attributions(subject, pairs.reader, pairs.source)),
        }
    return result


def _token_texts(subject: Subject) -> list[str]:
    if subject.tokens.is_floating_point():
        return ["·"] * subject.layout.owner.numel()
    ids = subject.tokens.flatten().tolist()
    texts = {i: subject.tokenizer.decode([i]) if subject.tokenizer else f"{i} " for i in set(ids)}
    return [texts[i] for i in ids]
