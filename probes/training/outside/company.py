"""Whether each example is computed and trained as it is alone.

A run for each example would grow with their number. So a few run alone, and all the others once more together, in
another order. An example that gives the same at another place and among other neighbours does not depend on either.

With up to eight examples, or under `strict`, each runs alone; otherwise the longest does. These runs always freeze
dropout and use float32 at least, though a pipeline keeps its own type.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from ...codes import finding
from ...evidence import Evidence, numbered
from ...loss.thresholds import BACKWARD_FAULT
from ...measures import WEIGHT_GRADIENTS, Coverage, Measures, not_covered, percent, stand_in
from ...results import Finding
from ...runtime.rounding import BLIND, CLEAN, DIFFERENT
from .comparing import Contrast, Contrasts
from .pieces import Pieces
from .stepper import REAL
from .tables import Compared
from .tap import FORWARD

#: Up to this many groups each run alone. Past that, only the longest, and a few that get no gradient.
_ALL_ALONE = 8
_MOST_UNTRAINED = 3
_TURNS = 2
_EACH_ALONE = "each example alone"
SAME_EVERYWHERE = "differences from alone that are the same at every place in a row"
NONE_SPLIT = not_covered("an example that is split over ranks", "In this batch, each lies on one rank.")
#: A weight whose gradient is under this share of the typical one's holds mostly rounding.
_SMALL_WEIGHT_GRADIENT = 0.03


@dataclass(frozen=True, eq=False)
class _Trial:
    contrast: Contrast
    #: Completes "than it is ...".
    words: str
    is_alone: bool = False


class Company:
    """`unpacked` is the comparison with the caller's own unpacked step. With that, no other is needed."""

    def __init__(self, contrasts: Contrasts, pieces: Pieces, unpacked: Contrast | None) -> None:
        self._contrasts = contrasts
        self._subject = contrasts.subject
        self._pieces = pieces
        self._trials: list[_Trial] = []
        #: Lineups that together hold each example once.
        self._parts: list[Contrast | None] = []
        self.unpacked = unpacked

    def run(self) -> Evidence:
        subject = self._subject
        if self.unpacked is not None:
            self._trials.append(_Trial(self.unpacked, "in the unpacked step", is_alone=True))
            self._parts = [self.unpacked]
            return self._evidence()
        if subject.takes == "any" and len(subject.groups) > 1 and "weight" not in self._contrasts.ignored:
            self._alone_and_the_rest()
        else:
            self._parts = [self._try(subject.everyone[::-1], "in another order")]
            self._one_example_alone()
        for members in self._lineups_that_may_split():
            if self._lacks_a_split:
                self._try(members, "in another order")
        return self._evidence()

    @property
    def is_always_placed_alike(self) -> bool:
        """Whether the examples are padded or split, and no comparison has changed how."""
        pairs = [
            (self._pieces.placing(example), trial.contrast.pieces[1].placing(example))
            for trial in self._trials
            for example in np.flatnonzero(trial.contrast.comparable).tolist()
        ]
        placed = [(packed, other) for packed, other in pairs if packed is not None]
        return self.unpacked is None and bool(placed) and all(packed == other for packed, other in placed)

    def _try(self, members: list[int], words: str, *, is_alone: bool = False) -> Contrast | None:
        if any(trial.contrast.above(DIFFERENT) for trial in self._trials):
            return None
        contrast = self._contrasts.against(members)
        if contrast is not None:
            self._trials.append(_Trial(contrast, words, is_alone))
        return contrast

    def _alone_and_the_rest(self) -> None:
        subject = self._subject
        lengths = subject.examples.lengths
        pieces = self._pieces
        is_odd = np.isin(subject.everyone, [*pieces.cut, *pieces.truncated, *pieces.lost])
        groups = sorted(subject.groups, key=lambda group: (is_odd[group].any(), -lengths[group].max()))
        members, alone = self._alone(groups[0], groups[1:])
        others = [group for group in subject.groups if group[0] not in members]
        rest = subject.in_reverse(others)
        if len(others) >= self._pieces.seats:
            is_alone = len(others) == 1
            self._parts = [alone, self._try(rest, "alone" if is_alone else "in another order", is_alone=is_alone)]
        if len(others) < 2:
            return
        if subject.options.strict or (len(groups) <= _ALL_ALONE and not subject.options.quick):
            more = groups[1:]
        else:
            is_live = pieces.lineup.is_live
            more = [group for group in groups[1:] if not is_live[group].any()][:_MOST_UNTRAINED]
            if not self._has_moved_a_follower():
                more += [group for group in groups[1:] if pieces.followers.intersection(group)][:1]
        for group in more:
            self._alone(group, groups)

    def _alone(self, group: list[int], others: list[list[int]]) -> tuple[list[int], Contrast | None]:
        """Run a group with as few others as the step can do with: none, or one for each rank or micro-batch."""
        others = [other for other in reversed(others) if other is not group]
        calls = len({row[0].visit for row in self._pieces.rows})
        members = group
        for count in sorted({self._pieces.seats, self._pieces.seats * calls}):
            members = sorted(example for chosen in [group, *others[: count - 1]] for example in chosen)
            contrast = self._try(members, "alone", is_alone=True)
            if contrast is not None and not contrast.other.first.failure:
                break
        return members, contrast

    def _one_example_alone(self) -> None:
        """Where the loss needs all the examples, the model may still run on one before the step fails."""
        subject = self._subject
        if subject.takes == "any" and self._pieces.seats == 1:
            self._try([int(subject.examples.lengths.argmax())], "alone", is_alone=True)

    @property
    def _lacks_a_split(self) -> bool:
        """Whether the ranks hold different examples, and none was split. Shards may end just where examples do."""
        was_split = any(trial.contrast.pieces[1].split for trial in self._trials)
        return self._pieces.seats > 1 and not self._pieces.split and not was_split

    def _lineups_that_may_split(self) -> list[list[int]]:
        """Return a few lineups in which the examples end elsewhere: with one more than the ranks, or rotated."""
        subject = self._subject
        if "weight" in self._contrasts.ignored:
            return []
        groups = subject.groups
        count = self._pieces.seats + 1 if subject.takes == "any" else len(groups)
        rotated = [(groups[turn:] + groups[:turn])[:count] for turn in range(1, min(len(groups), _TURNS + 1))]
        if subject.has_stated_groups:
            return [subject.in_reverse(sorted(chosen)) for chosen in rotated]
        return [[example for group in chosen for example in group] for chosen in rotated]

    def _has_moved_a_follower(self) -> bool:
        """Return whether an example that stands behind another was compared with itself at another place."""
        pieces = self._pieces
        for trial in self._trials:
            other = trial.contrast.pieces[1]
            for example in (pieces.followers | set(pieces.split)) & set(np.flatnonzero(trial.contrast.comparable)):
                if [stretch.column for stretch in pieces.of(example)] != [s.column for s in other.of(example)]:
                    return True
                if trial.is_alone and example not in other.followers:
                    return True
        return not pieces.is_packed

    def _evidence(self) -> Evidence:
        for trial in self._trials:
            fault = self._fault(trial)
            if fault is not None:
                return self._two_means(trial) or fault
        if not self._trials or not self._has_moved_a_follower():
            message = "No packed example could be compared with itself alone, or at another place in a row."
            reason = self._contrasts.failure
            fix = "Let the step take any of the examples, each shorter than a row; or pass unpacked=."
            failed = finding("solo-failed", f"{message} {reason}" if reason else message, fix=fix)
            return Evidence.from_findings("company", [failed])
        findings = [*self._trained_padding(), *self._weight_findings()]
        coverage = list(self._coverage())
        unclear = [trial for trial in self._trials if trial.contrast.above(CLEAN)]
        two_means = self._two_means(unclear[0]) if unclear else None
        if two_means is not None:
            return two_means
        if unclear:
            size = max(unclear[0].contrast.differences.sizes.values())
            message = f"An example is {percent(size)} away from what it is {unclear[0].words}: too much for rounding, "
            findings.append(finding("solo-unclear", f"{message}but too little to be sure of a fault."))
        self._add_weight_gradients(findings, coverage)
        evidence = Evidence.from_findings("company", findings, measures=self._measures(), coverage=coverage)
        if any(item.severity == "error" for item in findings):
            return Evidence("company", "differs", findings, evidence.measures, coverage)
        return evidence

    @cached_property
    def _all_in_reverse(self) -> Contrast | None:
        """The same examples at other places. Here no count over the batch, and no mean of its rewards, has changed."""
        return self._contrasts.against(self._subject.in_reverse(self._subject.groups))

    def _two_means(self, trial: _Trial) -> Evidence | None:
        """Tell a loss whose terms are averaged over different counts. Its mix depends on the company, not on places."""
        contrast = trial.contrast
        packed = contrast.packed.tables
        other = contrast.other.tables
        compared = packed.seen["top"] & other.seen["top"]
        trains_the_same = (packed.nonzero("top") == other.nonzero("top"))[compared].all()
        is_in_the_loss = contrast.above(CLEAN) <= {"top", "gradient"} and "top" in contrast.above(CLEAN)
        if contrast is self.unpacked or not is_in_the_loss or not trains_the_same:
            return None
        if self._all_in_reverse is None or self._all_in_reverse.above(CLEAN):
            return None
        message = (
            "No example depends on another's tokens or on its place, but some gradient is "
            f"{percent(contrast.differences.sizes['top'])} away from what it is {trial.words}. That is right for a "
            "loss with several terms, each averaged over a count of its own."
        )
        unclear = finding("solo-unclear", message, fix="Pass unpacked=, the same step without packing.")
        return Evidence.from_findings("company", [unclear])

    def _fault(self, trial: _Trial) -> Evidence | None:
        contrast = trial.contrast
        examples = self._subject.examples
        lost = np.flatnonzero(contrast.comparable & ~contrast.packed.is_live & contrast.other.is_live).tolist()
        if lost and trial.is_alone and "weight" not in contrast.ignored and contrast.other.tables.is_finite:
            message = f"Packed, no gradient reaches {numbered(lost)}; {trial.words}, one does."
            return Evidence("company", "differs", [finding("examples-lost", message)], Measures(lost=len(lost)))
        order: tuple[Compared, ...] = ("hidden", "scored", "top", "gradient")
        reading = next((name for name in order if name in contrast.above(DIFFERENT)), None)
        if reading is None:
            return None
        moved = contrast.differences.by_token[reading]
        example = int(examples.owner[moved.argmax()])
        tokens = moved > DIFFERENT * contrast.floor(reading)
        code = "differs-from-solo" if reading in FORWARD else "gradients-differ"
        what = "is computed" if reading in FORWARD else "is trained"
        size = f"its {'hidden states' if reading in FORWARD else 'gradients'} are up to {percent(moved.max())} apart"
        if reading == "top":
            tokens = moved > moved.max() / 2
            packed_trains = contrast.packed.tables.nonzero("top")
            others = (packed_trains != contrast.other.tables.nonzero("top")) & examples.of([example])
            others &= contrast.packed.tables.seen["top"] & contrast.other.tables.seen["top"]
            if others.any():
                tokens = others
                code = "loss-trains-other-tokens"
                size = (
                    "the loss reads other tokens of it" if packed_trains[others].any() else "the loss leaves that out"
                )
        where = self._pieces.where(example, tokens)
        message = f"Example {example + 1} ({where}) {what} differently than it is {trial.words}: {size}."
        differing = np.unique(examples.owner[moved > DIFFERENT * contrast.floor(reading)]).tolist()
        if differing[1:]:
            message += f" In all, {numbered(differing)} differ."
        measures = self._measures() | self._pieces.fault(example, tokens, trained=reading != "scored")
        return Evidence.from_findings("company", [finding(code, message)], measures=measures)

    def _weight_findings(self) -> Iterator[Finding]:
        """An example's share of the loss must not depend on the order, nor on which others share its micro-batch."""
        for trial in self._trials:
            weights = trial.contrast.weights
            if weights and min(weights.values()) < 0 and self._turns_a_sign():
                message = "With the same examples in another order, the gradient of some has the opposite sign."
                fix = "Reorder each example's own values, such as advantages, together with its tokens."
                yield finding("loss-weights", message, severity="error", fix=fix)
                return
            is_reference = trial.contrast is self.unpacked
            is_dealt_out = trial.is_alone and not is_reference
            if is_dealt_out or not weights:
                continue
            least = min(weights, key=weights.__getitem__)
            most = max(weights, key=weights.__getitem__)
            if trial.contrast.has_uneven_weights:
                message = (
                    f"The loss weights the examples differently than {trial.words}: relative to example {least + 1}, "
                    f"example {most + 1} counts {weights[most] / weights[least]:.4g} times as much."
                )
                fix = "Unless that is meant, divide each micro-batch's sum by one count for the whole step."
                yield finding("loss-weights", message, severity="error" if is_reference else None, fix=fix)
                return
            if is_reference and abs(weights[most] - 1) > DIFFERENT * trial.contrast.floor("gradient"):
                yield finding(
                    "loss-weights", f"The loss weights every example {weights[most]:.4g} times as much as unpacked."
                )

    def _turns_a_sign(self) -> bool:
        reverse = None if self.unpacked is not None else self._all_in_reverse
        return reverse is not None and min(reverse.weights.values(), default=0) < 0

    def _trained_padding(self) -> Iterator[Finding]:
        """The step must train no more places outside the examples than the unpacked one does."""
        if self.unpacked is not None:
            more = self.unpacked.packed.trained_outside - self.unpacked.other.trained_outside
            if more > 0:
                message = f"The loss reads {more} token(s) outside the examples that the unpacked step leaves out."
                yield finding("loss-on-padding", message, fix="Give padding no target, also just before an example.")

    def _add_weight_gradients(self, findings: list[Finding], coverage: list[Coverage]) -> None:
        """The weights' gradients must be a weighted sum of those of the parts. A kernel may get only those wrong."""
        packed = self._contrasts.packed
        assert packed is not None
        parts = [part for part in self._parts if part is not None]
        compared = np.any([part.trained_in_both for part in parts], axis=0)
        is_whole = (
            bool(parts) and bool((compared | ~packed.is_live).all()) and "gradient" not in self._contrasts.ignored
        )
        tables = [part.other.first.weight_grads for part in parts]
        whole = packed.first.weight_grads
        if "weight" in self._contrasts.ignored or any(item.code == "loss-weights" for item in findings):
            return
        if whole is None or not is_whole or not whole.any():
            note = "The step's parts do not add up to the whole step, or their sharding gives no gradients to read."
            coverage.append(not_covered(WEIGHT_GRADIENTS, note))
            return
        sizes = np.linalg.norm(whole, axis=1, keepdims=True)
        sizes = sizes.clip(_SMALL_WEIGHT_GRADIENT * np.median(sizes[sizes > 0]))
        columns = np.stack([(table / sizes).ravel() for table in tables], 1)
        factors = np.linalg.lstsq(columns, (whole / sizes).ravel(), rcond=None)[0]
        gaps = np.linalg.norm(whole / sizes - (columns @ factors).reshape(whole.shape), axis=1)
        stepper = self._subject.stepper
        stored = max(
            torch.finfo(weight.dtype).eps for weight in stepper.model.parameters() if weight.is_floating_point()
        )
        rounding = max(stored, stepper.epsilon(REAL))
        if gaps.max() > max(
            BACKWARD_FAULT, DIFFERENT * rounding, *(DIFFERENT * part.floor("gradient") for part in parts)
        ):
            names = [name for name, _ in stepper.model.named_parameters()]
            name = names[gaps.argmax()] if gaps.argmax() < len(names) <= len(gaps) else "some weight"
            message = (
                f"Every token gets the right gradient, but that of {name} is {percent(gaps.max())} away from unpacked."
            )
            findings.append(finding("gradients-differ", message))

    def _coverage(self) -> Iterator[Coverage]:
        subject = self._subject
        packed = self._contrasts.packed
        assert packed is not None
        contrasts = [trial.contrast for trial in self._trials]
        alone = np.zeros(subject.examples.count, dtype=bool)
        for trial in self._trials:
            alone |= trial.contrast.comparable & trial.is_alone
        uncompared = np.flatnonzero(~np.any([contrast.comparable for contrast in contrasts], axis=0) & packed.is_live)
        if len(uncompared):
            note = "The packer cuts or truncates them at other places each time. Pass shorter ones, or unpacked=."
            yield not_covered(f"{numbered(uncompared.tolist())} against alone", note)
        if not alone.any():
            reason = self._contrasts.failure or "The step takes only the whole batch."
            yield not_covered(SAME_EVERYWHERE, f"The examples were compared in another order, and not alone. {reason}")
        elif alone.sum() + len(uncompared) < packed.is_live.sum():
            yield stand_in(_EACH_ALONE, f"{alone.sum()} example(s) alone, and the others in another order")
        if subject.takes != "any" and self._lacks_a_split:
            yield NONE_SPLIT
        has_gradients = any(contrast.trained_in_both.any() for contrast in contrasts)
        if not has_gradients and "weight" not in self._contrasts.ignored:
            yield not_covered("the gradients against alone", "The step gave none on a part of the examples.")
        coarsest = max(contrast.floor(name) for contrast in contrasts for name in ("hidden", "gradient"))
        if CLEAN * coarsest > BLIND:
            note = f"A difference of {CLEAN * coarsest:.0%} would pass for rounding. Check once in float32."
            yield not_covered("small differences from an example alone", note)
        if packed.arithmetic.dtype is not None:
            yield stand_in("the dtype", "float32 arithmetic in the comparison with each example alone")
        if packed.arithmetic.frozen_rng:
            yield stand_in("random draws", "dropout frozen in the comparison with each example alone")

    def _measures(self) -> Measures:
        contrasts = [trial.contrast for trial in self._trials]
        sizes = [contrast.differences.sizes for contrast in contrasts]
        measures = Measures(
            solo_difference=max(size[name] for size in sizes for name in FORWARD),
            solo_floor=max(contrast.floor("hidden") for contrast in contrasts),
        )
        if any(contrast.weights for contrast in contrasts):
            measures["gradient_gap"] = max(size["gradient"] for size in sizes)
            measures["gradient_floor"] = max(contrast.floor("gradient") for contrast in contrasts)
        weights: dict[int, float] = {}
        for trial in self._trials:
            weights |= trial.contrast.weights if trial.is_alone else {}
        if len(weights) == self._subject.examples.count:
            measures["loss_weight_ratios"] = [float(f"{weights[example]:.4g}") for example in sorted(weights)]
        return measures
