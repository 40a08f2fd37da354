"""Naming the cause. A cause is a suspicion whose fix was applied to the batch and probed again."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..evidence.audit import given_positions, positions_restart, read_mask
from ..models import anatomy
from ..models.subject import Subject
from ..packing.layout import Layout
from ..packing.modes import SEPARATION_KEYS, VARLEN_KEYS, Batch, positions, separation
from ..packing.roles import with_role
from ..results import Finding, Verdict
from .verdict import Judgement, judge

#: Verdicts of batches already probed on this model, by fingerprint.
Trials = dict[str, Verdict]
_HOW = {
    "position-ids": "Pass position_ids that restart at each example, no attention_mask, and use_cache=False",
    "block-mask": "Pass restarting position_ids and an additive 4D mask that is block-diagonal",
    "varlen": "Pass restarting position_ids, cu_seq_lens_q/k, max_length_q/k and seq_idx, and no attention_mask",
}
_RUN_ON = "Positions do not start afresh, from the same number, at each example."
_MASK_FAULTS = ("mask-convention", "mask-too-weak", "mask-open-cells", "mask-empty-rows")


@dataclass
class Suspect:
    code: str
    why: str
    fix: str
    apply: Callable[[Batch], Batch]


def fingerprint(batch: Batch) -> str:
    digest = hashlib.sha256()
    for key, value in sorted(batch.items()):
        if isinstance(value, Tensor):
            digest.update(value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
            value = (value.shape, value.dtype)
        digest.update(f"{key}={value!r}".encode())
    return digest.hexdigest()


def find_causes(
    subject: Subject,
    found: Judgement,
    audit: list[Finding],
    modules: list[nn.Module],
    trials: Trials,
    quick: bool,
) -> list[Finding]:
    def tried(batch: Batch, layout: Layout | None = None) -> Verdict:
        key = fingerprint(batch)
        if key not in trials:
            trials[key] = judge(subject.with_batch(batch, layout), quick=quick, stop_early=True).verdict
        return trials[key]

    def finding(code: str, why: str, fix: str, verdict: Verdict | None) -> Finding:
        where = subject.names[modules[0]] if modules else None
        return Finding(code, "error", why, where, f"{fix}.  Tried: {verdict}." if verdict else f"{fix}.", verdict)

    codes = {f.code for f in audit}
    suspects = list(_suspects(subject, found, codes) if subject.core is not None else _plain_suspects(subject, codes))
    together = subject.batch
    for suspect in suspects:
        if tried(suspect.apply(subject.batch)) == "isolated":
            return [finding(suspect.code, suspect.why, suspect.fix, "isolated")]
        together = suspect.apply(together)
    if len(suspects) > 1 and tried(together) == "isolated":
        return [finding(s.code, s.why, f"{s.fix}, with the other fixes here", "isolated") for s in suspects]

    code, why, fix = _in_the_model(subject, found, modules)
    outcomes: dict[str, Verdict] = {}
    for mode, how in _HOW.items() if subject.core is not None else ():
        outcomes[mode] = tried(_repacked(subject, subject.batch, mode))
        if outcomes[mode] == "isolated":
            if suspects and not positions_restart(subject):
                code, why = suspects[0].code, suspects[0].why
            elif code != "boundaries-lost":
                code, why = "boundaries-ignored", "The model does not act on boundaries given in this form."
            return [finding(code, why, how, "isolated")]
    if outcomes:
        why += " No batch fixes it: " + ", ".join(f"{mode} gives {v}" for mode, v in outcomes.items()) + "."
    unpacked = _one_example_a_row(subject) if subject.core is not None else None
    if unpacked is None:
        return [finding(code, why, fix, None)]
    return [finding(code, why, f"{fix}. Until then, put one example in each row", tried(*unpacked))]


def _extras(subject: Subject, mode: str) -> Batch:
    dtype = next((p.dtype for p in subject.model.parameters() if p.is_floating_point()), torch.float32)
    return separation(mode, subject.layout, dtype=dtype, device=subject.tokens.device, causal=bool(subject.causal))


def _without(batch: Batch, *keys: str) -> Batch:
    return {key: value for key, value in batch.items() if key not in keys}


def _setting(**changes: object) -> Callable[[Batch], Batch]:
    return lambda batch: batch | changes


def _repacked(subject: Subject, batch: Batch, mode: str) -> Batch:
    return _without(batch, *SEPARATION_KEYS) | _extras(subject, mode)


def _suspects(subject: Subject, found: Judgement, audit: set[str]) -> Iterator[Suspect]:
    batch, layout, leaks = subject.batch, subject.layout, found.verdict == "leaks"
    restarting = positions(layout).to(subject.tokens.device)
    square = "attention_mask" in with_role(batch, "square-mask", layout.shape)
    flat = "attention_mask" in with_role(batch, "padding-mask", layout.shape)
    flash, has_positions = "flash" in (subject.backend or ""), given_positions(subject) is not None

    def block_mask(batch: Batch) -> Batch:
        return batch | {"attention_mask": _extras(subject, "block-mask")["attention_mask"]}

    def varlen(batch: Batch) -> Batch:
        return batch | {key: value for key, value in _extras(subject, "varlen").items() if key in VARLEN_KEYS}

    def as_positions(batch: Batch) -> Batch:
        return _repacked(subject, batch, "position-ids")

    if fault := next((code for code in _MASK_FAULTS if code in audit), None):
        why = "The 4D mask does not block what it should, as the model reads it."
        fix = "Use an additive mask: 0 inside each example, torch.finfo(dtype).min everywhere else"
        yield Suspect(fault, why, fix, block_mask)
    if fault := next((code for code in ("offsets-disagree", "seq-idx-disagrees") if code in audit), None):
        why = "The kernel splits the row where the offsets say, not where the examples end."
        yield Suspect(fault, why, "Build cu_seq_lens, max_length and seq_idx from the true lengths", varlen)
    if leaks and not has_positions and not square:
        why = "Nothing that this backend reads marks where an example ends. EOS is a token like any other."
        yield Suspect("no-boundaries", why, _HOW["position-ids"], as_positions)
    elif not positions_restart(subject):
        fix = "Pass position_ids that restart at 0 for each example"
        yield Suspect("positions-run-on", _RUN_ON, fix, _setting(position_ids=restarting))
    if leaks and has_positions and flat:
        why = "transformers ignores restarting position_ids when it is given an attention_mask."
        fix = "Remove attention_mask from the batch"
        yield Suspect("mask-hides-positions", why, fix, lambda b: _without(b, "attention_mask"))
    if leaks and has_positions and subject.asks_for_cache and not square and not flash:
        why = "transformers ignores restarting position_ids while the cache is on, as it is by default."
        yield Suspect("cache-hides-positions", why, "Pass use_cache=False", _setting(use_cache=False))
    if leaks and flash and has_positions and layout.shape[0] > 1 and "cu_seq_lens_q" not in batch:
        why = "Flash attention reads boundaries from position_ids only when the batch has one row."
        yield Suspect("flash-needs-offsets", why, "Add cu_seq_lens_q/k and max_length_q/k", varlen)
    if found.verdict != "differs":
        return
    if found.gradient.padding and not square:
        why = "Nothing hides the padding from the examples."
        yield Suspect("padding-unmasked", why, _HOW["position-ids"], as_positions)
    windows = {k: v for k, v in anatomy.thresholds(subject.config).items() if v < max(layout.lengths)}
    if square and windows:
        name, size = next(iter(windows.items()))
        why = f"A 4D mask replaces the model's own, and with it the {name} of {size} tokens."
        yield Suspect("mask-erases-window", why, _HOW["position-ids"], as_positions)
    given, pad = given_positions(subject), anatomy.setting(subject.config, "pad_token_id")
    for start in {0, pad + 1} if isinstance(pad, int) and 0 <= pad < 4 else {0}:
        if given is not None and not torch.equal(given, restarting.cpu() + start):
            why = f"By itself, the model numbers an example's positions from {start}."
            fix = f"Restart position_ids at {start}"
            yield Suspect("positions-start-wrong", why, fix, _setting(position_ids=restarting + start))


def _plain_suspects(subject: Subject, audit: set[str]) -> Iterator[Suspect]:
    """A model that is not transformers' has conventions of its own, which a fix must keep."""
    layout, changes = subject.layout, {}
    forbidden = ~layout.allowed(causal=bool(subject.causal))[:, None]
    for key, mask in with_role(subject.batch, "square-mask", layout.shape).items():
        convention, _ = read_mask(mask, layout)
        if (mask.ndim > 2 and len(mask) % len(forbidden) == 0) or len(forbidden) == 1:
            blocked = torch.finfo(mask.dtype).min if convention == "additive" else "inverted" in convention
            by_row = mask.reshape(len(forbidden), -1, *mask.shape[-2:])
            changes[key] = by_row.masked_fill(forbidden.to(mask.device), blocked).view_as(mask)
    if changes and (fault := next((code for code in ("mask-open-cells", "mask-too-weak") if code in audit), None)):
        yield Suspect(fault, "", "Block every cell between two examples", _setting(**changes))
    for key, given in with_role(subject.batch, "positions", layout.shape).items():
        if "positions-disagree" in audit and given.shape == layout.shape:
            restarted = _setting(**{key: positions(layout).to(given) + given.min()})
            yield Suspect("positions-run-on", _RUN_ON, f"Restart {key} at each example", restarted)


def _in_the_model(subject: Subject, found: Judgement, modules: list[nn.Module]) -> tuple[str, str, str]:
    """The code, reason and remedy for a fault that no batch removes."""
    others = [module for module in modules if module not in found.attention_modules]
    kinds = ", ".join(dict.fromkeys(type(module).__name__ for module in others or modules)) or "The model"
    if found.verdict != "leaks":
        why = f"{kinds} computes an example differently depending on its place in the row, or the row's length."
        return "depends-on-row", why, "Make that module count from each example's start"
    if not found.gradient.leaks:
        why = f"{kinds} mixes tokens by a path with no gradient: detached, routed, or read from the ids."
        return "leak-without-gradient", why, "Make that module stop at each boundary"
    if others or not modules:
        why = f"{kinds} carries information along the row outside attention, where no mask reaches."
        return (
            "state-carried-over",
            why,
            "Reset its state at each boundary, with kernels that take seq_idx or offsets",
        )
    if len(modules) < len(found.attention_modules):
        why = f"The boundaries hold in all but {len(modules)} of {len(found.attention_modules)} attention modules."
        return (
            "boundaries-lost",
            why,
            "Look for a wrapper or hook that drops or replaces their mask or positions",
        )
    why = f"{kinds} attends across the boundaries that it is given."
    return "attention-ignores-boundaries", why, "Check the mask that reaches it, or use another backend"


def _one_example_a_row(subject: Subject) -> tuple[Batch, Layout] | None:
    """A few of the examples, unpacked and right-padded. None if the batch is unpacked already."""
    layout = subject.layout
    if max(map(len, layout.row_lengths)) < 2:
        return None
    lengths = layout.lengths[:4]
    real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    picks = torch.stack([t[torch.arange(max(lengths)).clamp(max=len(t) - 1)] for t in layout.tokens[:4]])
    batch = {
        key: value.flatten(0, 1)[picks] if isinstance(value, Tensor) and value.shape[:2] == layout.shape else value
        for key, value in _without(subject.batch, *SEPARATION_KEYS).items()
    }
    batch["attention_mask"] = real.long().to(subject.tokens.device)
    return batch, Layout.parse([[length] for length in lengths], real.shape)
