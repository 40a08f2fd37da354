"""Handing the guard each update of OpenRLHF's trainers, and running their own code on any examples.

That code runs on a shallow copy of the trainer, whose strategy calls `loss.backward()` and takes no step. The DeepSpeed
engine is passed by, so its gradients and counters stay as they are.
"""

import copy
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ...runtime import introspect
from ...runtime.state import replaced
from ..epoch.kinds import form_of
from ..launch.import_hooks import Original
from ..loops.session import SESSION
from ..loops.step import LoopRun
from ..packing_setup import SettingAdvice, Setup
from .lookup import attributes_of
from .replay import POLICY_COUNTS, POLICY_GAPS, REFERENCE_GAP, MicroBatch, ReplayedExample, ReplayedStep

_RECORDED = ("packing_samples", "attn_implementation", "param_dtype", "zero_stage", "ring_attn_size")
_LAST_TOKEN = "In OpenRLHF, the loss mask or the action mask must be 0 at each example's last token."
#: The micro-batches of each actor's coming update.
_PENDING: WeakKeyDictionary[Any, list[MicroBatch]] = WeakKeyDictionary()

#: Tokens, attention mask and loss mask, each [examples, 1, width].
SftBatch = tuple[Tensor, Tensor, Tensor]


@contextmanager
def guarded_fit(stack: str, trainer: Any, fit: Original) -> Iterator[None]:
    """Guard the updates that an `SFTTrainer` makes in the block. It normalises each one's batches together."""
    actor = trainer.model
    guard = SESSION.guard_of(trainer, lambda: _describe(stack, "sft", trainer, actor))
    guard.note_gap("evaluation", "Only the training steps are judged.")
    module: Any = sys.modules["openrlhf.trainer.sft_trainer"]
    normalised = module.iter_grad_accum_global_norm

    def judged_first(window: list[SftBatch], *args: Any, **kwargs: Any) -> Any:
        if not guard.is_probing:
            start = time.perf_counter()
            batches = [_sft_micro_batch(actor, batch) for batch in window]
            step = ReplayedStep(introspect.unwrap(actor.model), batches, partial(_replay_sft, trainer, fit))
            guard.charge(time.perf_counter() - start)
            guard.before_update(step, actor.model.global_steps + 1)
        return normalised(window, *args, **kwargs)

    with replaced(module, iter_grad_accum_global_norm=judged_first):
        try:
            yield
        finally:
            SESSION.release(trainer)


def before_training_step(
    stack: str, trainer: Any, training_step: Original, experience: Any, kl_ctl: float, number: int
) -> None:
    """Take a micro-batch of an `ActorPPOTrainer`. The guard gets the run's first at once, and others by the update."""
    actor = trainer.actor
    guard = SESSION.guard_of(trainer, lambda: _describe(stack, "actor", trainer, actor))
    start = time.perf_counter()
    is_first = trainer not in _PENDING
    _PENDING.setdefault(trainer, []).append(_actor_micro_batch(trainer, experience))
    if trainer.args.train.dynamic_batch_enable:
        updates = trainer.replay_buffer.dynamic_optimizer_step[number]
    else:
        updates = actor.model.is_gradient_accumulation_boundary()
    if not updates and not is_first:
        guard.charge(time.perf_counter() - start)
        return
    for part, note in POLICY_GAPS.items():
        guard.note_gap(part, note)
    if getattr(actor, "is_vlm", False):
        guard.note_gap("images and videos", "Only the examples' tokens are changed.")
    actor.train()  # As the step is about to.
    replay = partial(_replay_actor, trainer, training_step, kl_ctl, number)

    def unpacked(examples: list[ReplayedExample]) -> None:
        with replaced(actor, packing_samples=False):
            replay(examples)

    reference = unpacked if trainer.strategy.ring_attn_group is None else None
    model = introspect.unwrap(actor.model)
    step = ReplayedStep(model, _PENDING[trainer], replay, is_policy=True, unpacked=reference)
    _PENDING[trainer] = []
    guard.charge(time.perf_counter() - start)
    guard.before_update(step, actor.model.global_steps + 1)


def _describe(stack: str, role: str, trainer: Any, actor: Any) -> LoopRun:
    args = trainer.args
    settings = {
        "role": role,
        **attributes_of(args.ds, *_RECORDED),
        **attributes_of(args.train, "batch_size", "micro_batch_size", "dynamic_batch_enable"),
    }
    how = "Leave out --ds.packing_samples"
    if trainer.strategy.ring_attn_group is None:
        remedy = SettingAdvice(how, applied=lambda: replaced(actor, packing_samples=False))
    else:
        remedy = SettingAdvice(f"{how}, which needs --ds.ring_attn_size 1")
    packs = bool(actor.packing_samples)
    setup = Setup(packs, settings, remedies=[remedy] if packs else [], hints={"loss-crosses-boundary": _LAST_TOKEN})
    output_dir = getattr(getattr(args, "ckpt", None), "output_dir", None)
    return LoopRun(stack, {"model": introspect.unwrap(actor.model)}, setup, output_dir, ["openrlhf", "deepspeed"])


def _micro_batch(
    packs: bool, is_real: Tensor, is_trained: Tensor, fields: dict[str, Any], read: Callable[[], list[ReplayedExample]]
) -> MicroBatch:
    """Describe padded rows. `is_trained` is True at each place but a row's last that is trained on the next token."""
    is_stray = is_trained & ~(is_real[:, :-1] & is_real[:, 1:])
    strays = is_stray.any(1).nonzero().ravel().tolist()
    doubts = {"a target past the end of an example": strays[0]} if strays else {}
    return MicroBatch(is_real.sum(1).tolist(), packs, form_of(fields | {"packing_samples": packs}), read, doubts)


def _sft_micro_batch(actor: Any, batch: SftBatch) -> MicroBatch:
    ids, mask, loss_mask = (tensor.squeeze(1) for tensor in batch)

    def read() -> list[ReplayedExample]:
        examples = []
        for row in zip(ids, mask, loss_mask, strict=True):
            end = int((row[1].bool() | row[2].bool()).nonzero().max()) + 1
            trimmed = [tensor[:end].to("cpu", copy=True) for tensor in row]
            examples.append({"input_ids": trimmed[0][trimmed[1].bool()], "row": tuple(trimmed)})
        return examples

    return _micro_batch(actor.packing_samples and len(ids) > 1, mask.bool(), loss_mask[:, :-1].bool(), {}, read)


def _actor_micro_batch(trainer: Any, experience: Any) -> MicroBatch:
    from openrlhf.trainer.ppo_utils.experience import split_experience_batch

    experience = copy.copy(experience)
    experience.info = {}  # The step adds its metrics to this.

    def read() -> list[ReplayedExample]:
        rows = split_experience_batch(copy.copy(experience).to_device("cpu"))  # Their padding may hold a target.
        return [{"input_ids": row.sequences[row.attention_mask.bool()], "row": row} for row in rows]

    is_real = experience.attention_mask.bool()
    actions = experience.action_mask.bool()
    is_trained = nn.functional.pad(actions, (is_real.shape[1] - 1 - actions.shape[1], 0))
    tensors = {name: value for name, value in vars(experience).items() if isinstance(value, Tensor)}
    holds_several = trainer.args.train.dynamic_batch_enable or len(is_real) > 1
    return _micro_batch(trainer.actor.packing_samples and holds_several, is_real, is_trained, tensors, read)


def _by_micro_batch(examples: list[ReplayedExample]) -> list[list[ReplayedExample]]:
    """Group examples as the real step did, so that no pass needs more memory than one of its own."""
    groups: dict[int, list[ReplayedExample]] = {}
    for example in examples:
        groups.setdefault(example["micro_batch"], []).append(example)
    return list(groups.values())


def _without_updates(trainer: Any, micro_batches: int) -> Any:
    """Return a copy of the trainer that takes no step, reports nothing and saves nothing."""
    strategy = copy.copy(trainer.strategy)
    strategy.accumulated_gradient = micro_batches
    strategy.backward = lambda loss, *_, **__: (loss / micro_batches).backward()  # DeepSpeed divides so too.
    strategy.optimizer_step = lambda *_, **__: None
    strategy.all_reduce = lambda values, *_, **__: values
    strategy.is_rank_0 = lambda: False
    stand_in = copy.copy(trainer)
    stand_in.strategy = strategy
    stand_in.ema_model = None
    stand_in.save_logs_and_checkpoints = lambda *_, **__: None
    return stand_in


def _engine_passed_by(actor: Any) -> AbstractContextManager[None]:
    """The engine's own forward would hook the backward pass, and reduce its gradients."""
    model = introspect.unwrap(actor.model)
    return nullcontext() if model is actor.model else replaced(actor.model, forward=model.__call__)


class _Loader(list[SftBatch]):
    sampler = None


def _replay_sft(trainer: Any, fit: Original, examples: list[ReplayedExample]) -> None:
    pad_id = getattr(trainer.tokenizer, "pad_token_id", None) or 0
    loader = _Loader(_sft_batch(group, pad_id) for group in _by_micro_batch(examples))
    stand_in = _without_updates(trainer, len(loader))
    stand_in.train_dataloader = loader
    stand_in.epochs = 1
    args = copy.copy(trainer.args)
    args.train = copy.copy(args.train)
    args.train.batch_size = len(examples)
    with _engine_passed_by(trainer.model):
        fit(stand_in, args)


def _sft_batch(examples: list[ReplayedExample], pad_id: int) -> SftBatch:
    tokens, masks, loss_masks = zip(*(example["row"] for example in examples), strict=True)
    rows = zip(tokens, masks, examples, strict=True)
    ids = [row.masked_scatter(mask.bool(), example["input_ids"]) for row, mask, example in rows]

    def padded(rows: Any, value: int = 0) -> Tensor:
        return nn.utils.rnn.pad_sequence(list(rows), batch_first=True, padding_value=value).unsqueeze(1)

    return padded(ids, pad_id), padded(masks), padded(loss_masks)


def _replay_actor(
    trainer: Any, training_step: Original, kl_ctl: float, number: int, examples: list[ReplayedExample]
) -> None:
    from openrlhf.trainer.ppo_utils.experience import make_experience_batch

    actor = trainer.actor
    device = introspect.input_device(introspect.unwrap(actor.model))
    batches = [make_experience_batch([_sample(one) for one in group]) for group in _by_micro_batch(examples)]
    stand_in = _without_updates(trainer, len(batches))
    for experience in batches:
        experience.to_device(device)
        with _engine_passed_by(actor), actor.register_forward_hook(partial(_put_on_policy, experience)):
            training_step(stand_in, experience, kl_ctl, number, dict(POLICY_COUNTS))


def _sample(example: ReplayedExample) -> Any:
    """Return one example's `Experience`, with its present tokens."""
    row = copy.copy(example["row"])
    row.sequences = row.sequences.masked_scatter(row.attention_mask.bool(), example["input_ids"])
    row.advantages = torch.full_like(row.advantages, example["advantage"])
    return row


def _put_on_policy(experience: Any, actor: nn.Module, inputs: Any, output: tuple[Tensor, Any]) -> None:
    """Fill in the model's own log-probabilities. The step has taken hold of these tensors, so that is done in place."""
    own = output[0].detach()
    for name, gap in (("action_log_probs", 0), ("rollout_log_probs", 0), ("base_action_log_probs", REFERENCE_GAP)):
        field = getattr(experience, name)
        if field is not None:
            field.copy_(own - gap)
