"""Whether each example weighs as much in the loss as it does unpacked.

A loss that can read only one row is run one example at a time. Weights that follow the examples' counts of trained
tokens are then one mean over the pack, which is sound. If it only adds the examples up, its scale is not covered.
"""

from collections.abc import Collection
from statistics import median

from ..codes import finding
from ..results import Finding
from .compare import compare, spread
from .reference import LossReference, UnpackedRuns
from .rerun import LossRunner
from .result import LossResult
from .token_grads import ExampleKey, LossRun

#: A message names a normalisation if undoing it leaves under this share of the ratios' spread.
_EXPLAINED = 0.1

WeightRatios = dict[ExampleKey, float]


def check_weights(result: LossResult, unpacked: UnpackedRuns, reference: LossReference) -> Finding | None:
    """Add each example's weight against unpacked to the measures, and return what is to be said of them."""
    runner = unpacked.runner
    run = runner.packed
    forwards = [forward for forward in run.forwards if forward.grad_enabled and forward.role in run.roles_with_grad]
    forwards = [forward for forward in forwards if forward.role == forwards[0].role]
    order = [key for forward in forwards for key in forward.keys]
    ratios = {key: reference.comparison.ratios[key] for key in order if key in reference.comparison.ratios}
    if not ratios:
        return None
    if reference.kind == "alone" and not runner.objective.trains:
        return None  # Evaluation takes a mean for each batch, however few examples that holds.

    rows = sum(len(forward.rows) for forward in forwards)
    typical_ratio = median(ratios.values())
    if reference.kind == "alone" and not runner.objective.on_rollouts:
        scale = _scale_against_alone(unpacked, typical_ratio, len(order), rows)
        if scale is None and _is_a_token_mean(runner, ratios):
            message = (
                "The loss is one mean over the pack's tokens, so each example is weighted by its number of trained "
                "tokens."
            )
            return finding("loss-token-mean", message)
        ratios = {key: ratio / (abs(typical_ratio) or 1) for key, ratio in ratios.items()}
    else:
        scale = _scale_against_batch(runner, reference, typical_ratio, len(order), rows)
        if reference.kind == "padded in parts":
            ratios = _relative_to_own_batch(ratios, reference.run)
    result.measures["loss_weight_ratios"] = [float(f"{ratios[key]:.4g}") for key in order if key in ratios]

    if _is_uneven(runner, ratios.values()):
        least = min(ratios, key=ratios.__getitem__)
        most = max(ratios, key=ratios.__getitem__)
        message = (
            f"The loss weights the examples differently than {reference.description}: from {ratios[least]:.4g} times "
            f"as much (example {order.index(least) + 1}) to {ratios[most]:.4g} times (example "
            f"{order.index(most) + 1})."
        )
        normalisation = _name_normalisation(run, ratios)
        if normalisation:
            message += f" {normalisation}"
        return finding("loss-weights", message)
    if scale is None:
        return None
    message = f"The loss weights every example {scale:.4g} times as much as unpacked."
    if _is_near(runner, scale, len(order) / rows):
        message += " It divides by the number of rows, not of examples."
    return finding("loss-weights", message)


def is_a_plain_sum(unpacked: UnpackedRuns, reference: LossReference) -> bool:
    """Return whether an example weighs as much in the pack as in a step of its own."""
    runner = unpacked.runner
    if sum(map(len, reference.groups)) < 2 or not runner.objective.trains:
        return False
    first_group = reference.groups[0][:1]
    own_step = runner.run_pinned(unpacked.collate([first_group]))
    ratios = compare(runner.packed, own_step).ratios.values()
    return bool(ratios) and _is_near(runner, median(ratios), 1)


def _is_a_token_mean(runner: LossRunner, ratios: WeightRatios) -> bool:
    """Return whether the examples weigh unequally only because, run one at a time, each has a mean of its own."""
    if not _is_uneven(runner, ratios.values()):
        return False
    batches = _keys_by_batch(runner.packed, ratios)
    if not any(_is_uneven(runner, [ratios[key] for key in keys]) for keys in batches):
        return False
    per_token = _per_trained_token(runner.packed, ratios)
    return not any(_is_uneven(runner, [per_token[key] for key in keys]) for keys in batches)


def _scale_against_alone(unpacked: UnpackedRuns, ratio: float, examples: int, rows: int) -> float | None:
    """Return the factor that packing puts on the whole loss, if the loss is shown to divide by the number of rows.

    One at a time, a mean and a sum look the same. But a loss that reads one row of a padded batch may count them all.
    """
    runner = unpacked.runner
    if not _is_near(runner, ratio, 1) or examples <= rows:
        return None
    padded = unpacked.padded
    if padded is None or not padded.comparison.ratios:
        return None
    padded_rows = len(padded.run.forwards[0].rows)
    if _is_near(runner, median(padded.comparison.ratios.values()), padded_rows) and padded_rows > 1:
        return examples / rows
    return None


def _scale_against_batch(
    runner: LossRunner, reference: LossReference, ratio: float, examples: int, rows: int
) -> float | None:
    """Return the factor that packing puts on the whole loss, where it is shown to be another than 1."""
    if runner.objective.on_rollouts:
        return None if _is_near(runner, ratio, 1) else ratio
    batches = len(runner.objective.batches)
    if _is_near(runner, ratio, 1, batches, 1 / batches):  # A trainer may or may not divide by the number of batches.
        return None
    if reference.kind == "stock":  # A subclass is free to scale its loss, so only dividing by rows counts.
        units = sum(map(len, runner.objective.units))
        return ratio if _is_near(runner, ratio, examples / rows, units / rows) else None
    if reference.kind == "padded in parts":  # Each part may take its own mean.
        return ratio if ratio > batches else None
    return ratio


def _relative_to_own_batch(ratios: WeightRatios, run: LossRun) -> WeightRatios:
    """Divide each ratio by the median of the examples that share its batch in `run`."""
    relative = {}
    for keys in _keys_by_batch(run, ratios):
        for key in keys:
            relative[key] = ratios[key] / median(ratios[other] for other in keys)
    return relative


def _name_normalisation(run: LossRun, ratios: WeightRatios) -> str | None:
    """Return a sentence on how the loss is normalised, where the ratios follow a known way."""
    limit = _EXPLAINED * spread(ratios.values())
    if spread(_per_trained_token(run, ratios).values()) < limit:
        return "It takes one mean over the pack's tokens, where each example then has a mean of its own."
    if spread([ratios[key] * len(keys) for keys in _keys_by_batch(run, ratios) for key in keys]) < limit:
        return "It takes a mean for each pack, and the packs hold different numbers of examples."
    return None


def _keys_by_batch(run: LossRun, ratios: WeightRatios) -> list[list[ExampleKey]]:
    return [[key for key in forward.keys if key in ratios] for forward in run.forwards]


def _per_trained_token(run: LossRun, ratios: WeightRatios) -> WeightRatios:
    return {key: ratio / int(run.grads[key].trained.sum()) for key, ratio in ratios.items()}


def _is_uneven(runner: LossRunner, ratios: Collection[float]) -> bool:
    return runner.exceeds_rounding(spread(ratios))


def _is_near(runner: LossRunner, value: float, *candidates: float) -> bool:
    """Return whether the value equals any of the candidates, up to rounding."""
    return any(not runner.exceeds_rounding(abs(value / candidate - 1)) for candidate in candidates)
