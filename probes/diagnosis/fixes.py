"""The fixes that are tried, one a row. A row's cause is named only after its fix has been probed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from ..evidence.audit import given_positions, positions_restart
from ..models import anatomy
from ..models.call import Call
from ..models.int8 import int8_states, without_outliers
from ..packing.layout import Layout
from ..packing.masks import SquareMask
from ..packing.modes import SEPARATION_KEYS, VARLEN_KEYS, Batch, positions, separation
from ..packing.roles import Role, with_role

#: A model that numbers positions from after its pad id has a small one.
_SMALL_PAD = 4


@dataclass(frozen=True)
class Symptoms:
    """What is known of a faulty call, by which a fix says whether it applies."""

    call: Call
    leaks: bool
    reads_padding: bool
    #: The codes that the batch audit gave.
    audit: frozenset[str]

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
        return "flash" in (self.call.backend or "")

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
        windows = [f"{k} of {v} tokens" for k, v in anatomy.thresholds(self.call.config).items() if v < longest]
        keys = with_role(self.call.batch, "positions", self.call.layout)
        return {"window": next(iter(windows), ""), "after_pad": _after_pad(self.call), "positions": ", ".join(keys)}


@dataclass(frozen=True)
class Fix:
    code: str
    why: str
    how: str
    applies: Callable[[Symptoms], bool]
    #: Gives the call to try. It may change the batch, or wrap the forward to change the model.
    apply: Callable[[Call], Call]


def _marks(call: Call, mode: str) -> Batch:
    dtype = next((p.dtype for p in call.model.parameters() if p.is_floating_point()), torch.float32)
    return separation(mode, call.layout, dtype=dtype, device=call.tokens.device, causal=bool(call.causal))


def _with(call: Call, **changes: object) -> Call:
    return call.with_batch(call.batch | changes)


def _without(call: Call, *keys: str) -> Call:
    return call.with_batch({key: value for key, value in call.batch.items() if key not in keys})


def repacked(call: Call, mode: str) -> Call:
    return _with(_without(call, *SEPARATION_KEYS), **_marks(call, mode))


def _block_mask(call: Call) -> Call:
    return _with(call, attention_mask=_marks(call, "block-mask")["attention_mask"])


def _offsets(call: Call) -> Call:
    return _with(call, **{key: value for key, value in _marks(call, "varlen").items() if key in VARLEN_KEYS})


def _restarted(call: Call, start: int = 0) -> Call:
    return _with(call, position_ids=positions(call.layout).to(call.tokens.device) + start)


def _after_pad(call: Call) -> int | None:
    pad = anatomy.setting(call.config, "pad_token_id")
    return pad + 1 if isinstance(pad, int) and 0 <= pad < _SMALL_PAD else None


def _from_after_pad(call: Call) -> Call:
    return _restarted(call, _after_pad(call) or 0)


def _has_sliding_layers(symptoms: Symptoms) -> bool:
    kinds = anatomy.setting(symptoms.call.config, "layer_types") or ()
    return "sliding_attention" in kinds and "sliding_window" in anatomy.thresholds(symptoms.call.config)


def _mask_for_each_kind_of_layer(call: Call) -> Call:
    call = repacked(call, "block-mask")
    full, window = call.batch["attention_mask"], anatomy.thresholds(call.config)["sliding_window"]
    # transformers counts the token itself in a causal window, and not in one that looks both ways.
    reach = window - 1 if call.causal else window
    near = torch.ones(full.shape[-2:], dtype=torch.bool, device=full.device).triu_(-reach).tril_(reach)
    sliding = full.masked_fill(~near, torch.finfo(full.dtype).min)
    return _with(call, attention_mask={"full_attention": full, "sliding_attention": sliding})


def _closed_masks(call: Call) -> Call:
    """Block the cells between examples, in each mask's own convention."""
    forbidden, changes = ~call.layout.allowed(causal=bool(call.causal))[:, None], {}
    for key, tensor in with_role(call.batch, "square-mask", call.layout).items():
        mask = SquareMask(tensor, call.layout)
        if len(mask.values) == len(forbidden):
            blocked = torch.finfo(tensor.dtype).min if mask.convention == "additive" else mask.inverted
            changes[key] = mask.values.masked_fill(forbidden.to(tensor.device), blocked).view_as(tensor)
    return _with(call, **changes)


def _own_positions_restarted(call: Call) -> Call:
    given = with_role(call.batch, "positions", call.layout)
    restarting = positions(call.layout)
    return _with(call, **{k: restarting.to(v) + v.min() for k, v in given.items() if v.shape == call.layout.shape})


def _without_outliers(call: Call) -> Call:
    def forward(_: nn.Module, batch: Batch) -> Any:
        with without_outliers(call.model):
            return call.invoke(batch)

    return replace(call, forward=forward)


def _audited(code: str) -> Callable[[Symptoms], bool]:
    return lambda symptoms: code in symptoms.audit


_POSITION_IDS = "Pass position_ids that restart at each example, no attention_mask, and use_cache=False"
_BLOCK_MASK = "Pass restarting position_ids and an additive 4D mask that is block-diagonal"
_RUN_ON = "Positions do not start afresh, from the same number, at each example."
_ERASED = "A 4D mask replaces the model's own, and with it the {window}."
_IGNORED = "The model does not act rightly on boundaries given in this form."
_TWO_MASKS = (
    "Pass restarting position_ids, and as attention_mask a dict of two block-diagonal 4D masks: "
    '"full_attention", and "sliding_attention", which also keeps to the window'
)
_as_position_ids = partial(repacked, mode="position-ids")
_OUTLIERS = Fix(
    "batch-coupled",
    "bitsandbytes' int8 layers choose their outlier columns over the whole batch, packed or not. So neighbours change "
    "how an example is rounded.",
    "Set llm_int8_threshold=0, which may cost accuracy, or load in 4 bits",
    lambda s: s.leaks and any(state.threshold > 0 for state in int8_states(s.call.model)),
    _without_outliers,
)

#: Small changes to the batch of a transformers model, each for one suspicion. Audit findings bring their own "why".
FOR_TRANSFORMERS = [
    *(
        Fix(
            code,
            "",
            "Use an additive mask: 0 inside each example, torch.finfo(dtype).min everywhere else",
            _audited(code),
            _block_mask,
        )
        for code in ("mask-convention", "mask-too-weak", "mask-open-cells", "mask-empty-rows")
    ),
    *(
        Fix(code, "", "Build cu_seq_lens, max_length and seq_idx from the true lengths", _audited(code), _offsets)
        for code in ("offsets-disagree", "seq-idx-disagrees")
    ),
    Fix(
        "no-boundaries",
        "Nothing that this backend reads marks where an example ends. EOS is a token like any other.",
        _POSITION_IDS,
        lambda s: s.is_unmarked,
        _as_position_ids,
    ),
    Fix(
        "positions-run-on",
        _RUN_ON,
        "Pass position_ids that restart at 0 for each example",
        lambda s: not s.is_unmarked and not positions_restart(s.call),
        _restarted,
    ),
    Fix(
        "mask-hides-positions",
        "transformers ignores restarting position_ids when it is given an attention_mask.",
        "Remove attention_mask from the batch",
        lambda s: s.ignores_positions and s.has("padding-mask"),
        lambda call: _without(call, "attention_mask"),
    ),
    Fix(
        "cache-hides-positions",
        "transformers ignores restarting position_ids while the cache is on, as it is by default.",
        "Pass use_cache=False",
        lambda s: s.ignores_positions and s.call.asks_for_cache and not s.has("square-mask") and not s.flash,
        partial(_with, use_cache=False),
    ),
    Fix(
        "flash-needs-offsets",
        "Flash attention reads boundaries from position_ids only when the batch has one row.",
        "Add cu_seq_lens_q/k and max_length_q/k",
        lambda s: (
            s.ignores_positions and s.flash and s.call.layout.shape[0] > 1 and "cu_seq_lens_q" not in s.call.batch
        ),
        _offsets,
    ),
    Fix(
        "padding-unmasked",
        "Nothing hides the padding from the examples.",
        _POSITION_IDS,
        lambda s: s.reads_padding and not s.leaks and not s.has("square-mask"),
        _as_position_ids,
    ),
    Fix("mask-erases-window", _ERASED, _POSITION_IDS, lambda s: s.lost_window, _as_position_ids),
    Fix(
        "mask-erases-window",
        _ERASED,
        _TWO_MASKS,
        lambda s: s.lost_window and _has_sliding_layers(s),
        _mask_for_each_kind_of_layer,
    ),
    Fix(
        "positions-start-wrong",
        "By itself, the model numbers an example's positions from 0.",
        "Restart position_ids at 0",
        lambda s: s.starts_other_than(0),
        _restarted,
    ),
    Fix(
        "positions-start-wrong",
        "By itself, the model numbers an example's positions from {after_pad}.",
        "Restart position_ids at {after_pad}",
        lambda s: s.starts_other_than(_after_pad(s.call)),
        _from_after_pad,
    ),
    _OUTLIERS,
]

#: Any other model has conventions of its own, which a fix must keep.
FOR_OTHER_MODELS = [
    *(
        Fix(code, "", "Block every cell between two examples", _audited(code), _closed_masks)
        for code in ("mask-open-cells", "mask-too-weak")
    ),
    Fix(
        "positions-run-on",
        _RUN_ON,
        "Restart {positions} at each example",
        _audited("positions-disagree"),
        _own_positions_restarted,
    ),
    _OUTLIERS,
]

#: Whole other ways to mark the boundaries for transformers, by name, for when no small change helps.
REPACKINGS = {
    "position-ids": Fix("boundaries-ignored", _IGNORED, _POSITION_IDS, lambda s: True, _as_position_ids),
    "block-mask": Fix(
        "boundaries-ignored", _IGNORED, _BLOCK_MASK, lambda s: True, partial(repacked, mode="block-mask")
    ),
    "varlen": Fix(
        "boundaries-ignored",
        _IGNORED,
        "Pass restarting position_ids, cu_seq_lens_q/k, max_length_q/k and seq_idx, and no attention_mask",
        lambda s: True,
        partial(repacked, mode="varlen"),
    ),
    "a mask for each kind of layer": Fix(
        "boundaries-ignored", _IGNORED, _TWO_MASKS, _has_sliding_layers, _mask_for_each_kind_of_layer
    ),
    "block-mask with positions from after the pad id": Fix(
        "boundaries-ignored",
        _IGNORED,
        "Pass position_ids that restart at {after_pad}, and an additive 4D mask that is block-diagonal",
        lambda s: not s.call.causal and _after_pad(s.call) is not None,
        lambda call: _from_after_pad(repacked(call, "block-mask")),
    ),
}


def one_example_a_row(call: Call, examples: int = 4) -> Call:
    """The first few examples, unpacked and right-padded."""
    layout, lengths = call.layout, call.layout.lengths[:examples]
    columns = torch.arange(max(lengths))
    picks = torch.stack([tokens[columns.clamp(max=len(tokens) - 1)] for tokens in layout.tokens[:examples]])
    unpacked, batch = (
        Layout.parse([[length] for length in lengths], picks.shape),
        _without(call, *SEPARATION_KEYS).batch,
    )
    for key, value in batch.items():
        if isinstance(value, Tensor) and call.inputs[key][0].is_plain:
            batch[key] = value.flatten(0, len(call.inputs[key][0].axes) - 1)[picks]
    return call.with_batch(batch | {"attention_mask": unpacked.real.long().to(call.tokens.device)}, unpacked)
