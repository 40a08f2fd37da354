"""Whether each example weighs as much in the loss as it does unpacked."""

from collections.abc import Iterator
from statistics import median

from ..codes import finding
from ..results import Finding
from .comparing import spread
from .judged import REFERENCES, Judged
from .lessons import Key, Run
from .unpacked import Reference, Unpacked


def uneven_weights(judged: Judged, unpacked: Unpacked, reference: Reference) -> Finding | None:
    run, floor, count = unpacked.runner.packed, unpacked.floor, len(unpacked.objective.batches)
    role = next(visit.role for visit in run.visits if visit.role in run.taught and visit.grad)
    order = [key for visit in run.visits if visit.role == role for key in visit.keys]
    ratios = {key: ratio for key, ratio in reference.comparison.ratios.items() if key.role == role}
    if not ratios or (reference.kind == "alone" and not unpacked.objective.trains):
        return None  # Evaluation takes a mean for each batch, however few examples that holds.
    scale = median(ratios.values())
    if reference.kind == "alone":  # One at a time, a mean and a sum look the same.
        ratios = {key: ratio / (abs(scale) or 1) for key, ratio in ratios.items()}
    parts = [list(ratios.values())]
    if reference.kind == "padded in parts":  # Each part may take its own mean.
        parts = [[ratios[key] for key in visit.keys if key in ratios] for visit in reference.run.visits]
        ratios = ratios | _over_own_part(ratios, reference.run) if scale <= count else ratios
        off_scale = scale > count and floor.exceeds(scale / count - 1)
    else:  # A trainer may or may not divide by the number of batches.
        off_scale = reference.kind != "alone" and all(floor.exceeds(abs(scale / n - 1)) for n in (1, count, 1 / count))
    judged.measures["loss_weight_ratios"] = [float(f"{ratios[key]:.4g}") for key in order if key in ratios]
    how = REFERENCES[reference.kind]
    if floor.exceeds(max(map(spread, parts))):
        least, most = min(ratios, key=ratios.__getitem__), max(ratios, key=ratios.__getitem__)
        message = (
            f"The loss weights the examples otherwise than {how}: from {ratios[least]:.4g} times as much (example "
            f"{order.index(least) + 1}) to {ratios[most]:.4g} times (example {order.index(most) + 1})."
        )
        return finding("loss-weights", " ".join([message, *_pattern(run, ratios)]))
    if off_scale:
        rows = sum(len(visit.rows) for visit in run.visits if visit.role == role)
        by_rows = not floor.exceeds(abs(scale * rows / len(order) - 1))
        why = " It divides by the number of rows, not of examples." if by_rows else ""
        return finding("loss-weights", f"The loss weights every example {scale:.4g} times as much as {how}.{why}")
    return None


def _over_own_part(ratios: dict[Key, float], parts: Run) -> dict[Key, float]:
    own = [[key for key in visit.keys if key in ratios] for visit in parts.visits]
    return {key: ratios[key] / median(ratios[each] for each in keys) for keys in own for key in keys}


def _pattern(run: Run, ratios: dict[Key, float]) -> Iterator[str]:
    """Name the normalisation, where the ratios follow one."""
    counts = {key: int(run.lessons[key].trained.sum()) for key in ratios}
    batches = [[key for key in visit.keys if key in ratios] for visit in run.visits]
    if spread([ratios[key] / counts[key] for key in ratios]) < spread(list(ratios.values())) / 10:
        yield "It takes one mean over the pack's tokens, where unpacked each example has a mean of its own."
    elif spread([ratios[key] * len(keys) for keys in batches for key in keys]) < spread(list(ratios.values())) / 10:
        yield "It takes a mean for each pack, and the packs hold different numbers of examples."
