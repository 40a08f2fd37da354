"""Whether each example weighs as much in the loss as it does unpacked."""

from collections.abc import Iterator
from statistics import median

from ..codes import finding
from ..results import Finding
from .comparing import compare, spread
from .result import REFERENCES, LossResult
from .token_grads import Key, LossRun
from .unpacked import Reference, Unpacked


def uneven_weights(judged: LossResult, unpacked: Unpacked, reference: Reference) -> Finding | None:
    run = unpacked.runner.packed
    floor = unpacked.floor
    forwards = [forward for forward in run.forwards if forward.role in run.roles_with_grad and forward.grad]
    forwards = [forward for forward in forwards if forward.role == forwards[0].role]
    order = [key for forward in forwards for key in forward.keys]
    ratios = {key: reference.comparison.ratios[key] for key in order if key in reference.comparison.ratios}
    if not ratios or (reference.kind == "alone" and not unpacked.objective.trains):
        return None  # Evaluation takes a mean for each batch, however few examples that holds.
    rows = sum(len(forward.rows) for forward in forwards)
    scale = _scale(unpacked, reference, median(ratios.values()), len(order), rows)
    how = REFERENCES[reference.kind]
    if reference.kind == "alone" and scale is None and _is_a_token_mean(unpacked, ratios):
        message = "The loss is one mean over the pack's tokens, so each example weighs as many tokens as it trains."
        return finding("loss-token-mean", message)
    if reference.kind == "alone":
        ratios = {key: ratio / (abs(median(ratios.values())) or 1) for key, ratio in ratios.items()}
    elif reference.kind == "padded in parts":
        ratios = _over_own_part(ratios, reference.run)
    judged.measures["loss_weight_ratios"] = [float(f"{ratios[key]:.4g}") for key in order if key in ratios]

    if floor.exceeds(spread(list(ratios.values()))):
        least = min(ratios, key=ratios.__getitem__)
        most = max(ratios, key=ratios.__getitem__)
        message = (
            f"The loss weights the examples otherwise than {how}: from {ratios[least]:.4g} times as much (example "
            f"{order.index(least) + 1}) to {ratios[most]:.4g} times (example {order.index(most) + 1})."
        )
        return finding("loss-weights", " ".join([message, *_pattern(run, ratios)]))
    if scale is None:
        return None
    by_rows = not floor.exceeds(abs(scale * rows / len(order) - 1))
    why = " It divides by the number of rows, not of examples." if by_rows else ""
    return finding("loss-weights", f"The loss weights every example {scale:.4g} times as much as unpacked.{why}")


def _is_a_token_mean(unpacked: Unpacked, ratios: dict[Key, float]) -> bool:
    """Whether the examples weigh unequally only because, run one at a time, each has a mean of its own."""
    run = unpacked.runner.packed
    if not unpacked.floor.exceeds(spread(list(ratios.values()))):
        return False
    batches = [[key for key in forward.keys if key in ratios] for forward in run.forwards]
    per_token = [[ratios[key] / int(run.grads[key].trained.sum()) for key in keys] for keys in batches]
    has_own_means = any(unpacked.floor.exceeds(spread([ratios[key] for key in keys])) for keys in batches)
    return has_own_means and not any(unpacked.floor.exceeds(spread(weights)) for weights in per_token)


def is_a_plain_sum(unpacked: Unpacked, reference: Reference) -> bool:
    """Whether an example weighs as much in the pack as in a step of its own."""
    if sum(map(len, reference.groups)) < 2 or not unpacked.objective.trains:
        return False
    own_step = unpacked.runner.pinned(unpacked.collated([reference.groups[0][:1]]))
    ratios = compare(unpacked.runner.packed, own_step).ratios.values()
    return bool(ratios) and not unpacked.floor.exceeds(abs(median(ratios) - 1))


def _scale(unpacked: Unpacked, reference: Reference, ratio: float, examples: int, rows: int) -> float | None:
    """The factor that packing puts on the whole loss, where it is shown to be another than 1."""
    count = len(unpacked.objective.batches)
    units = sum(map(len, unpacked.objective.units))

    def near(value: float, *others: float) -> bool:
        return not all(unpacked.floor.exceeds(abs(value / other - 1)) for other in others)

    if reference.kind == "alone":
        # One at a time, a mean and a sum look the same. But a loss that reads one row may still count them all.
        padded = unpacked.in_rows if near(ratio, 1) and examples > rows else None
        if padded is None or not padded.comparison.ratios:
            return None
        by_rows = near(median(padded.comparison.ratios.values()), len(padded.run.forwards[0].rows))
        return examples / rows if by_rows and len(padded.run.forwards[0].rows) > 1 else None
    if near(ratio, 1, count, 1 / count):  # A trainer may or may not divide by the number of batches.
        return None
    if reference.kind == "stock":  # A subclass is free to scale its loss.
        return ratio if near(ratio, examples / rows, units / rows) else None
    return ratio if reference.kind == "padded" or ratio > count else None  # Each part may take its own mean.


def _over_own_part(ratios: dict[Key, float], parts: LossRun) -> dict[Key, float]:
    own = [[key for key in forward.keys if key in ratios] for forward in parts.forwards]
    return {key: ratios[key] / median(ratios[each] for each in keys) for keys in own for key in keys}


def _pattern(run: LossRun, ratios: dict[Key, float]) -> Iterator[str]:
    """Name the normalisation, where the ratios follow one."""
    counts = {key: int(run.grads[key].trained.sum()) for key in ratios}
    batches = [[key for key in forward.keys if key in ratios] for forward in run.forwards]
    if spread([ratios[key] / counts[key] for key in ratios]) < spread(list(ratios.values())) / 10:
        yield "It takes one mean over the pack's tokens, where each example then has a mean of its own."
    elif spread([ratios[key] * len(keys) for keys in batches for key in keys]) < spread(list(ratios.values())) / 10:
        yield "It takes a mean for each pack, and the packs hold different numbers of examples."
