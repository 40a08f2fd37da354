"""The fixes that are tried, one a row. A row's cause is named only after its fix has been probed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import torch

from ..checks.batch_audit import given_positions, positions_restart
from ..evidence import numbered
from ..layout.media.aux_inputs import AuxInput
from ..layout.modes import positions
from ..layout.roles import Role, with_role
from ..runtime import introspect
from ..runtime.call import Call
from ..runtime.int8 import int8_states
from ..runtime.kernels import is_flash
from ..runtime.media.unpacked_inputs import token_types
from . import changes


@dataclass(frozen=True)
class Symptoms:
    """What is known of a faulty call, by which a fix says whether it applies."""

    call: Call
    leaks: bool
    reads_padding: bool
    #: The codes that the batch audit gave.
    audit: frozenset[str]
    #: Whether the leak goes from one example to another, and not only from the future.
    crosses: bool = False

    def has(self, role: Role) -> bool:
        return "attention_mask" in with_role(self.call.batch, role, self.call.layout)

    @property
    def has_positions(self) -> bool:
        return given_positions(self.call) is not None

    @property
    def is_unmarked(self) -> bool:
        return self.leaks and not self.has_positions and not self.has("square-mask")

    @property
    def ignores_positions(self) -> bool:
        return self.leaks and self.has_positions

    @property
    def flash(self) -> bool:
        return is_flash(self.call.backend)

    @property
    def after_pad(self) -> int | None:
        return introspect.position_after_pad(self.call.config)

    @property
    def lost_window(self) -> bool:
        return not self.leaks and self.has("square-mask") and bool(self.words["window"])

    def starts_other_than(self, start: int | None) -> bool:
        given = given_positions(self.call)
        if self.leaks or given is None or start is None:
            return False
        return not torch.equal(given, positions(self.call.layout) + start)

    @cached_property
    def words(self) -> dict[str, object]:
        """What a fix's texts may name."""
        longest = max(self.call.layout.lengths)
        thresholds = introspect.thresholds(self.call.config)
        windows = [f"{setting} of {size} tokens" for setting, size in thresholds.items() if size < longest]
        keys = with_role(self.call.batch, "positions", self.call.layout)
        misplaced = {key: aux for key, aux in self.call.layout.aux_inputs.items() if aux.is_misplaced}
        return {
            "window": next(iter(windows), ""),
            "after_pad": self.after_pad,
            "positions": ", ".join(keys),
            "types": ", ".join(token_types(self.call)),
            "misplaced": next((_mix_up(key, aux) for key, aux in misplaced.items() if aux.is_content), ""),
            "misplaced_keys": " and ".join(misplaced),
        }


def _mix_up(key: str, aux: AuxInput) -> str:
    if aux.lands is None or torch.equal(aux.lands, aux.owner):
        return f"The entries of {key} are not in the order of their placeholders: their sizes do not fit them."
    entry = int((aux.lands != aux.owner).flatten().nonzero()[0])
    receiver = numbered([int(aux.lands.flatten()[entry])])
    owner = numbered([int(aux.owner.flatten()[entry])])
    return f"In {key}, {receiver} is handed the {aux.medium} of {owner}."


@dataclass(frozen=True)
class Fix:
    code: str
    why: str
    how: str
    applies: Callable[[Symptoms], bool]
    #: Gives the call to try. It may change the batch, or wrap the forward to change the model.
    apply: Callable[[Call], Call]
    #: The arguments of which `how` says to leave them out or turn them off.
    drops: tuple[str, ...] = ()

    def rest_of_the_change(self, call: Call, tried: Call) -> str:
        """Say what else the trial changed, so that following the advice to the letter gives the tried batch."""
        given = {key for key, value in call.batch.items() if value is not None}
        removed = sorted(given - tried.batch.keys() - set(self.drops))
        words = ""
        if removed:
            words += f". Leave out {', '.join(removed)}"
        if call.asks_for_cache and not tried.asks_for_cache and "use_cache" not in self.drops:
            words += ". Pass use_cache=False"
        return words


def has_sliding_layers(symptoms: Symptoms) -> bool:
    kinds = introspect.setting(symptoms.call.config, "layer_types") or ()
    return "sliding_attention" in kinds and "sliding_window" in introspect.thresholds(symptoms.call.config)


def audited(code: str) -> Callable[[Symptoms], bool]:
    return lambda symptoms: code in symptoms.audit


_POSITION_IDS = "Pass position_ids that restart at each example, no attention_mask, and use_cache=False"
_BLOCK_MASK = "Pass restarting position_ids and an additive 4D mask that is block-diagonal"
_RUN_ON = "position_ids do not restart, from the same number, at each example."
ERASES_WINDOW = "A 4D mask replaces the model's own, and with it the {window}."
_IGNORED = "The model does not keep to boundaries that are given in this form."
_TWO_MASKS = (
    "Pass restarting position_ids, and as attention_mask a dict of two block-diagonal 4D masks: "
    '"full_attention", and "sliding_attention", which also keeps to the window'
)
_MASK_AND_CACHE = ("attention_mask", "use_cache")
_as_position_ids = partial(changes.repacked, mode="position-ids")
_OUTLIERS = Fix(
    "batch-coupled",
    "bitsandbytes' int8 layers choose their outlier columns over the whole batch, packed or not. So neighbours change "
    "how an example is rounded.",
    "Set llm_int8_threshold=0, which may cost accuracy, or load in 4 bits",
    lambda s: s.leaks and any(state.threshold > 0 for state in int8_states(s.call.model)),
    changes.with_no_outliers,
)

#: Small changes to the batch of a transformers model, each for one suspicion. Audit findings bring their own "why".
FOR_TRANSFORMERS = [
    *(
        Fix(
            code,
            "",
            "Use an additive mask: 0 inside each example, torch.finfo(dtype).min everywhere else",
            audited(code),
            changes.with_block_mask,
        )
        for code in ("mask-convention", "mask-too-weak", "mask-open-cells", "mask-empty-rows")
    ),
    *(
        Fix(
            code,
            "",
            "Build cu_seq_lens, max_length and seq_idx from the true lengths",
            audited(code),
            changes.with_offsets,
        )
        for code in ("offsets-disagree", "seq-idx-disagrees")
    ),
    Fix(
        "no-boundaries",
        "Nothing that this attention backend reads marks where an example ends. An EOS token does not stop attention.",
        _POSITION_IDS,
        lambda s: s.is_unmarked,
        _as_position_ids,
        drops=_MASK_AND_CACHE,
    ),
    Fix(
        "positions-run-on",
        _RUN_ON,
        "Pass position_ids that restart at 0 for each example",
        lambda s: not s.is_unmarked and not positions_restart(s.call),
        changes.restarted,
    ),
    Fix(
        "mask-hides-positions",
        "transformers ignores restarting position_ids when it is given an attention_mask.",
        "Remove attention_mask from the batch",
        lambda s: s.ignores_positions and s.has("padding-mask"),
        lambda call: changes.without(call, "attention_mask"),
        drops=("attention_mask",),
    ),
    Fix(
        "cache-hides-positions",
        "transformers ignores restarting position_ids while the cache is on, as it is by default.",
        "Pass use_cache=False",
        lambda s: s.ignores_positions and s.call.asks_for_cache and not s.has("square-mask") and not s.flash,
        partial(changes.with_arguments, use_cache=False),
        drops=("use_cache",),
    ),
    Fix(
        "flash-needs-offsets",
        "Flash attention reads boundaries from position_ids only when the batch has one row.",
        "Add cu_seq_lens_q/k and max_length_q/k",
        lambda s: (
            s.ignores_positions and s.flash and s.call.layout.shape[0] > 1 and "cu_seq_lens_q" not in s.call.batch
        ),
        changes.with_offsets,
    ),
    Fix(
        "padding-unmasked",
        "Nothing hides the padding from the examples.",
        _POSITION_IDS,
        lambda s: s.reads_padding and not s.leaks and not s.has("square-mask"),
        _as_position_ids,
        drops=_MASK_AND_CACHE,
    ),
    Fix(
        "mask-erases-window",
        ERASES_WINDOW,
        _POSITION_IDS,
        lambda s: s.lost_window,
        _as_position_ids,
        drops=_MASK_AND_CACHE,
    ),
    Fix(
        "mask-erases-window",
        ERASES_WINDOW,
        _TWO_MASKS,
        lambda s: s.lost_window and has_sliding_layers(s),
        changes.with_mask_for_each_kind_of_layer,
    ),
    Fix(
        "positions-start-wrong",
        "By itself, the model numbers an example's positions from 0.",
        "Restart position_ids at 0",
        lambda s: s.starts_other_than(0),
        changes.restarted,
    ),
    Fix(
        "positions-start-wrong",
        "By itself, the model numbers an example's positions from {after_pad}.",
        "Restart position_ids at {after_pad}",
        lambda s: s.starts_other_than(s.after_pad),
        changes.from_after_pad,
    ),
    _OUTLIERS,
]

#: Any other model has conventions of its own, which a fix must keep.
FOR_OTHER_MODELS = [
    *(
        Fix(code, "", "Block every cell between two examples", audited(code), changes.with_closed_masks)
        for code in ("mask-open-cells", "mask-too-weak")
    ),
    Fix(
        "offsets-disagree",
        "",
        "Build the offsets, and the longest length, from the true lengths",
        audited("offsets-disagree"),
        changes.with_own_offsets_rebuilt,
    ),
    Fix(
        "positions-run-on",
        _RUN_ON,
        "Restart {positions} at each example",
        audited("positions-disagree"),
        changes.with_own_positions_restarted,
    ),
    _OUTLIERS,
]

#: Whole other ways to mark the boundaries for transformers, by name, for when no small change helps.
REPACKINGS = {
    "position-ids": Fix(
        "boundaries-ignored", _IGNORED, _POSITION_IDS, lambda s: True, _as_position_ids, drops=_MASK_AND_CACHE
    ),
    "block-mask": Fix(
        "boundaries-ignored", _IGNORED, _BLOCK_MASK, lambda s: True, partial(changes.repacked, mode="block-mask")
    ),
    "varlen": Fix(
        "boundaries-ignored",
        _IGNORED,
        "Pass restarting position_ids, cu_seq_lens_q/k, max_length_q/k and seq_idx, and no attention_mask",
        lambda s: True,
        partial(changes.repacked, mode="varlen"),
        drops=("attention_mask",),
    ),
    "a mask for each kind of layer": Fix(
        "boundaries-ignored", _IGNORED, _TWO_MASKS, has_sliding_layers, changes.with_mask_for_each_kind_of_layer
    ),
    "block-mask with positions from after the pad id": Fix(
        "boundaries-ignored",
        _IGNORED,
        "Pass position_ids that restart at {after_pad}, and an additive 4D mask that is block-diagonal",
        lambda s: not s.call.causal and s.after_pad is not None,
        lambda call: changes.from_after_pad(changes.repacked(call, "block-mask")),
    ),
}
