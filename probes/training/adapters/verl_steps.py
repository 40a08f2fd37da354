"""Handing the guard each update of a verl engine, and running its forward and backward passes on any examples.

Every step is audited for `position_ids` that run on, and in SFT for a `loss_mask` on a first token, which verl rolls
onto the example before it.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from tensordict.tensorclass import NonTensorData, NonTensorStack
from torch import Tensor, nn
from verl.utils import tensordict_utils
from verl.workers.engine.utils import prepare_micro_batches
from verl.workers.utils.padding import no_padding_2_padding

from ...checks.options import Options
from ...codes import finding
from ...results import Result
from ...runtime.state import replaced
from ..epoch.kinds import form_of
from ..loops.guard import LoopGuard
from ..loops.step import AuditedBatch, LoopRun
from ..packing_setup import SettingAdvice, Setup
from .lookup import attributes_of
from .replay import POLICY_COUNTS, POLICY_GAPS, REFERENCE_GAP, MicroBatch, ReplayedExample, ReplayedStep

_RECORDED = ("use_remove_padding", "use_dynamic_bsz", "max_token_len_per_gpu", "micro_batch_size_per_gpu")
_SWITCHES = ("use_remove_padding", "use_dynamic_bsz", "use_fused_kernels", "calculate_entropy")
_FIRST_TOKEN = (
    "verl's SFT loss rolls loss_mask over the whole micro-batch, so your dataset must give the first token of each "
    "example a loss_mask of 0."
)
_ULYSSES = (
    "Under Ulysses, attention must get the whole row's position_ids after the all-to-all, and no other layer may mix "
    "tokens."
)
#: Set while a fix is tried.
_KEEPS_PADDING = ContextVar("keeps_padding", default=False)


def describe(stack: str, engine: Any, data: Any, output_dir: str | None) -> LoopRun:
    shared = _shared_fields(data)
    is_policy = "advantages" in data
    settings = {
        "role": "actor" if is_policy else "sft",
        "engine": type(engine).__name__,
        **{name: shared[name] for name in _RECORDED if name in shared},
        **attributes_of(engine.engine_config, "strategy", "ulysses_sequence_parallel_size", "use_fused_kernels"),
        **attributes_of(engine.model_config, "lora_rank"),
    }
    packs = shared.get("use_remove_padding", True)
    how = f"Set {'actor_rollout_ref.' if is_policy else ''}model.use_remove_padding=False"
    hints = {} if is_policy else {"loss-crosses-boundary": _FIRST_TOKEN}
    if _splits_rows(engine):
        hints["crosses-boundary"] = _ULYSSES
        remedies = [SettingAdvice(f"{how} to train unpacked, which needs ulysses_sequence_parallel_size=1")]
    else:
        remedies = [SettingAdvice(how, applied=_padding_kept)]
    setup = Setup(packs, settings, remedies=remedies if packs else [], hints=hints)
    models = {"model": engine.module} if _can_replay(engine) else {}
    return LoopRun(stack, models, setup, output_dir, ["verl"])


def before_update(guard: LoopGuard, engine: Any, data: Any, loss_function: Callable[..., Any]) -> None:
    if not _can_replay(engine):
        guard.before_update(_OtherEngine(type(engine).__name__))
        return
    start = time.perf_counter()
    tensordict_utils.maybe_fix_3d_position_ids(data)
    update = _Update(engine, data, loss_function)
    gaps = POLICY_GAPS if update.is_policy else {"evaluation": "Only the training steps are judged."}
    for part, note in gaps.items():
        guard.note_gap(part, note)
    if "multi_modal_inputs" in data and any(tensordict_utils.get(data, "multi_modal_inputs")):
        guard.note_gap("images and videos", "Only the examples' tokens are changed.")
    unpacked = None if _splits_rows(engine) else update.replay_unpacked
    step = ReplayedStep(
        engine.module, update.micro_batches(), update.replay, is_policy=update.is_policy, unpacked=unpacked
    )
    guard.charge(time.perf_counter() - start)
    guard.before_update(step)


def _can_replay(engine: Any) -> bool:
    """Other engines keep gradients in buffers of their own, which we could not leave as they were."""
    return isinstance(engine.module, nn.Module) and any(kind.__name__ == "FSDPEngine" for kind in type(engine).__mro__)


def _splits_rows(engine: Any) -> bool:
    return getattr(engine, "ulysses_sequence_parallel_size", 1) > 1


@contextmanager
def _padding_kept() -> Iterator[None]:
    token = _KEEPS_PADDING.set(True)
    try:
        yield
    finally:
        _KEEPS_PADDING.reset(token)


def _shared_fields(data: Any) -> dict[str, Any]:
    """Return the fields that are one value for the whole batch."""
    return {name: value.data for name, value in data.items() if isinstance(value, NonTensorData)}


@dataclass(frozen=True)
class _OtherEngine:
    name: str
    batches: tuple[AuditedBatch, ...] = ()

    def judge(self, options: Options) -> Result:
        message = f"Only verl's FSDP engines can be judged, and this run has {self.name}."
        fix = "Give probes.check_step a function that calls the engine's forward_backward_batch."
        return Result("train", "inconclusive", [finding("cannot-probe", message, fix=fix)])


class _Update:
    """The batch of one update on this rank. `input_ids` is a nested tensor, with an example in each row."""

    def __init__(self, engine: Any, data: Any, loss_function: Callable[..., Any]) -> None:
        self._engine = engine
        self._data = data
        self._loss_function = loss_function
        self._shared = _shared_fields(data)
        self.is_policy = "advantages" in data

    def micro_batches(self) -> list[MicroBatch]:
        data = self._data
        lengths = data["input_ids"].offsets().diff().tolist()
        tensors = {name: value for name, value in data.items() if isinstance(value, Tensor)}
        form = form_of(tensors | {name: self._shared.get(name) for name in _SWITCHES})
        holds_several = self._shared.get("use_dynamic_bsz", True) or self._shared["micro_batch_size_per_gpu"] > 1
        packs = bool(self._shared.get("use_remove_padding", True) and holds_several)
        doubts = self._doubts()
        batches = []
        for members in self._partition():
            own_doubts = {}
            for phrase, has_it in doubts.items():
                places = [place for place, member in enumerate(members) if has_it[member]]
                if places:
                    own_doubts[phrase] = places[0]
            own_lengths = [lengths[member] for member in members]
            batches.append(MicroBatch(own_lengths, packs, form, partial(self._examples, members), own_doubts))
        return batches

    def _partition(self) -> list[list[int]]:
        """Return the examples of each micro-batch, as the engine is about to choose them."""
        shared = self._shared | {"sp_size": self._engine.ulysses_sequence_parallel_size}
        columns = {"input_ids": self._data["input_ids"], "number": torch.arange(len(self._data))}
        light = tensordict_utils.get_tensordict(columns, shared)
        parts, _ = prepare_micro_batches(light, dp_group=self._engine.get_data_parallel_group())
        return [part["number"].tolist() for part in parts]

    def _doubts(self) -> dict[str, list[bool]]:
        """Return what may be a mistake, and for each example whether it has that."""
        data = self._data
        doubts = {}
        offsets = data["input_ids"].offsets()
        if not self.is_policy and data["loss_mask"].is_nested:
            masks = data["loss_mask"]
            doubts["a loss_mask on an example's first token"] = masks.values()[masks.offsets()[:-1]].bool().tolist()
        positions = data["position_ids"].values()
        if positions.ndim == 1 and len(positions) == offsets[-1]:
            owner = torch.repeat_interleave(offsets.diff().long())
            is_off = positions != torch.arange(len(owner), device=owner.device) - offsets[owner]
            has_it = owner[is_off].bincount(minlength=len(data)).bool().tolist()
            doubts["position_ids that do not count from 0 in each example"] = has_it
        return doubts

    @cached_property
    def _columns(self) -> dict[str, Any]:
        """The fields that have a value for each example."""
        columns = {}
        for name, value in self._data.items():
            if isinstance(value, Tensor):
                columns[name] = value.unbind()
            elif isinstance(value, NonTensorStack):
                columns[name] = value.tolist()
        return columns

    def _examples(self, members: list[int]) -> list[ReplayedExample]:
        examples = []
        for member in members:
            row = {name: column[member] for name, column in self._columns.items()}
            row |= {name: value.to("cpu", copy=True) for name, value in row.items() if isinstance(value, Tensor)}
            examples.append({"input_ids": row.pop("input_ids"), "row": row})
        return examples

    def replay(self, examples: list[ReplayedExample]) -> None:
        loss_function = self._on_policy_loss if self.is_policy else self._loss_function
        with replaced(self._engine, scaler=None):  # A GradScaler overflows on purpose at first.
            self._engine.forward_backward_batch(self._batch(examples), loss_function, forward_only=False)

    def replay_unpacked(self, examples: list[ReplayedExample]) -> None:
        with _padding_kept():
            self.replay(examples)

    def _batch(self, examples: list[ReplayedExample]) -> Any:
        rows = [_row(example) for example in examples]
        columns = {name: _column([row[name] for row in rows], self._data.get(name)) for name in rows[0]}
        shared = dict(self._shared)
        if _KEEPS_PADDING.get():
            shared["use_remove_padding"] = False
        if not shared.get("use_dynamic_bsz", True):  # The size must divide the number of examples.
            sizes = range(1, shared["micro_batch_size_per_gpu"] + 1)
            shared["micro_batch_size_per_gpu"] = max(size for size in sizes if len(rows) % size == 0)
        return tensordict_utils.get_tensordict(columns, shared)

    def _on_policy_loss(self, *, data: Any, **arguments: Any) -> Any:
        tensordict_utils.assign_non_tensor(data, **POLICY_COUNTS)
        log_probs = arguments.get("model_output", {}).get("log_probs")
        if log_probs is not None:
            own = no_padding_2_padding(log_probs.values().detach(), data)
            data["old_log_probs"] = own
            if "ref_log_prob" in data:
                data["ref_log_prob"] = own - REFERENCE_GAP
        return self._loss_function(data=data, **arguments)


def _row(example: ReplayedExample) -> dict[str, Any]:
    """Return an example's fields, with its present tokens in all that repeat them."""
    ids = example["input_ids"]
    row = example["row"] | {"input_ids": ids}
    if "prompts" in row and "responses" in row:
        width = len(row["prompts"])
        tokens = torch.cat([row["prompts"], row["responses"]])
        is_padded = len(tokens) > len(ids)
        tokens = tokens.masked_scatter(row["attention_mask"].bool(), ids.to(tokens)) if is_padded else ids
        row["prompts"] = tokens[:width]
        row["responses"] = tokens[width:]
    if "advantages" in row:
        row["advantages"] = torch.full_like(row["advantages"], example["advantage"])
    if "rollout_is_weights" in row:
        row["rollout_is_weights"] = torch.ones_like(row["rollout_is_weights"])
    return row


def _column(values: list[Any], like: Any) -> Any:
    if not isinstance(like, Tensor):
        return values
    if not like.is_nested:
        return torch.stack(values).to(like.device)
    ragged_axis = getattr(like, "_ragged_idx", like.ndim - 1)
    return tensordict_utils.nested_tensor_from_tensor_list(values, ragged_idx=ragged_axis).to(like.device)
