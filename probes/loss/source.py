"""Whether the tokens that are trained are those that the source trains."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..layout.roles import IGNORED
from ..runtime.labels import end_tokens, targets
from .objective import ExpectedLossMask, Objective
from .reading import directions, read
from .result import LossResult
from .token_grads import ForwardRecord, Key, LossRun

#: A token that the model is this much surer of than the usual one may have its gradient rounded to 0.
_SURE = 1e-3


@dataclass
class MaskMismatch:
    """For each example, the tokens that are trained though the source does not train them, and the reverse."""

    extra: dict[Key, Tensor] = field(default_factory=dict)
    missing: dict[Key, Tensor] = field(default_factory=dict)

    @property
    def all(self) -> dict[Key, Tensor]:
        return self.missing | {key: extra | self.missing.get(key, False) for key, extra in self.extra.items()}


def against_source(judged: LossResult, objective: Objective) -> None:
    run = judged.run
    reference = judged.reference
    assert run is not None
    found = _strays(objective, run)
    ends = end_tokens(objective.calls[0])
    wanted = {key: objective.wanted[key.example].trained for each in found.values() for key in each.all}
    stated = found.get("labels", MaskMismatch())
    answers = found.get("answer", MaskMismatch()).all
    fix = "Carry each example's own labels into the pack. Do not work them out again from EOS or from offsets."
    if stated.all:
        is_fault = bool(stated.extra) or at_edges(stated.missing, wanted, ends) or _labels_lack(run, stated.missing)
        message = "The loss and the source's labels disagree on whether to train {count} token(s) of {examples}."
        if is_fault and run.is_packed:
            judged.report("loss-trains-other-tokens", stated.all, message, fix=fix)
        else:
            judged.report("loss-unlike-source", stated.all, message, severity=None if is_fault else "info")
    if not run.is_packed:
        return
    as_stock = (
        reference is not None
        and reference.kind == "stock"
        and {k.role for k in answers} <= reference.run.roles_with_grad
    )
    if answers and not as_stock and at_edges(answers, wanted, ends):
        message = "The loss is one token off at the edges of the answers: {count} token(s) of {examples}."
        judged.report(
            "loss-trains-other-tokens", answers, message, fix="Shift the mask and the offsets as the targets."
        )
    inner = _cleared_at_eos(found.get("everything", MaskMismatch()).missing, run.forwards[0])
    message = "The loss is cleared at each EOS, also inside an example: {count} token(s) of {examples}."
    judged.report("loss-trains-other-tokens", inner, message, fix=fix)


def _labels_lack(run: LossRun, missing: dict[Key, Tensor]) -> bool:
    """Whether the batch itself has no label for such a token, so that it is not the loss that chose to skip it."""
    forward = run.forwards[0]
    labels = targets(forward.call)
    if labels is None or not torch.equal(forward.ids, forward.call.tokens.cpu()):
        return False
    absent = (labels.flatten() == IGNORED).roll(-1)
    pairs = zip(forward.keys, forward.placed, strict=True)
    return any((absent[each.tokens] & missing[key][each.span]).any() for key, each in pairs if key in missing)


def _strays(objective: Objective, run: LossRun) -> dict[str, MaskMismatch]:
    """By what the source says: its own labels, which tokens are the answer, or nothing."""
    found: dict[str, MaskMismatch] = {}
    for forward in run.forwards:
        if forward.hidden is None or forward.role not in run.roles_with_grad or forward.call.causal is False:
            continue
        for key in forward.keys:
            wanted = objective.wanted.get(key.example)
            trained = run.grads[key].trained
            if wanted is None or (wanted.kind != "labels" and not trained.any()):
                continue  # An answer with no advantage, or past a hinge, has no weight at all.
            extra, missing = _confirmed(objective, run, forward, key, wanted)
            for tokens, kept in ((extra, "extra"), (missing, "missing")):
                if tokens.any():
                    getattr(found.setdefault(wanted.kind, MaskMismatch()), kept)[key] = tokens
    return found


def _confirmed(
    objective: Objective, run: LossRun, forward: ForwardRecord, key: Key, wanted: ExpectedLossMask
) -> tuple[Tensor, Tensor]:
    """A penalty on every token is no training of a target, and a target that is already learnt sends nothing."""
    lesson = run.grads[key]
    assert lesson.hidden is not None
    extra = lesson.trained & ~wanted.trained
    missing = wanted.trained & ~lesson.trained & lesson.present
    if not (extra | missing).any():
        return extra, missing
    along = directions(forward.call, lesson.hidden.float(), torch.tensor(key.example).roll(-1), objective.temperature)
    if along is None:
        return extra, missing
    reading = read(lesson.sent, along)
    if wanted.kind != "answer":
        extra &= reading.on_target
        extra[-1] = False
    return extra, missing & (reading.direction_sizes > _SURE * reading.direction_sizes.median())


def at_edges(tokens: dict[Key, Tensor], trained: dict[Key, Tensor], ends: set[int]) -> bool:
    """Whether all lie where a trained stretch begins or ends, or beside an EOS, as a slip of one token does."""
    for key, marked in tokens.items():
        padded = torch.nn.functional.pad(trained[key], (1, 1))
        edges = (padded[1:-1] != padded[:-2]) | (padded[1:-1] != padded[2:])
        if (marked & ~edges & ~_beside_inner_eos(key, ends)).any():
            return False
    return True


def _beside_inner_eos(key: Key, ends: set[int]) -> Tensor:
    """The tokens that are an EOS inside the example, or have one for their target."""
    eos = torch.tensor([token in ends for token in key.example[:-1]] + [False])
    return eos | eos.roll(-1)


def _cleared_at_eos(missing: dict[Key, Tensor], forward: ForwardRecord) -> dict[Key, Tensor]:
    """Where nothing is left out but tokens beside an EOS, those beside one that ends no example."""
    ends = end_tokens(forward.call)
    inner = {}
    for key, tokens in missing.items():
        beside = _beside_inner_eos(key, ends)
        if (tokens & ~beside)[:-2].any():
            return {}
        if (tokens & beside).any():
            inner[key] = tokens & beside
    return inner
