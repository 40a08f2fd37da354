"""The rollouts that a caller gives as `source=`, in the form in which `AsyncGRPOTrainer` packs them."""

from collections.abc import Iterable, Mapping
from itertools import islice
from numbers import Integral
from typing import Any

import numpy as np

from ...dataset.source import Source, examples_in
from ...errors import InputError
from ...layout.roles import IGNORED
from ..packing_setup import STREAMED
from ..provenance.columns import flat_list

#: One rollout, as TRL's planner and `TreeRow` take it.
Sample = dict[str, Any]
#: The key that marks a sample which no sampler made.
IS_GIVEN = "probes_is_given"
FORMS = (
    "Give each rollout as input_ids with a completion_mask, as prompt_ids and completion_ids, or as a prompt and a "
    "completion; advantage and group_id are optional."
)
_FIELDS = ("input_ids", "completion_mask", "advantage", "group_id")


def given_samples(source: object, tokenizer: Any, vocabulary: int | None, *, centers_scores: bool) -> list[Sample]:
    """Read the rollouts. One with no advantage gets a made-up one, since 0 would hide what the loss does with it."""
    if not isinstance(source, Iterable):
        raise InputError(f"source must list rollouts, not be a {type(source).__name__}. {FORMS}")
    samples = []
    groups: dict[object, int] = {}
    for number, rollout in enumerate(islice(source, None if hasattr(source, "__len__") else STREAMED)):
        place = f"Rollout {number + 1} of the source"
        try:
            row = _as_row(rollout)
            if not row:
                continue
            ids, mask = _tokens_and_mask(row, tokenizer, place)
            advantage = float(row.get("advantage") or 0) or (-1) ** number * (1 + number % 7 / 7)
            prompt = tuple(ids[: int(np.argmax(mask))])
            group = groups.setdefault(prompt if row.get("group_id") is None else row["group_id"], len(groups))
        except InputError:
            raise
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"{place} cannot be read. {FORMS}") from error
        if len(mask) != len(ids) or not any(mask[1:]):
            raise InputError(f"{place} needs a completion_mask with one entry per token, at least one of them 1.")
        if not all(isinstance(token, Integral) and 0 <= token < (vocabulary or np.inf) for token in ids):
            raise InputError(f"{place} holds a token id that the model does not have.")
        if not np.isfinite(advantage):
            raise InputError(f"{place} has an advantage that is not finite.")
        samples.append(new_sample(ids, mask, advantage, group, scored=int(centers_scores)))
    if not samples:
        raise InputError(f"The source holds no rollout. {FORMS}")
    return samples


def _as_row(rollout: Any) -> Mapping[str, Any]:
    if isinstance(rollout, Mapping):
        return rollout
    if hasattr(rollout, "input_ids"):  # TRL's own RolloutSample.
        return {name: getattr(rollout, name, None) for name in _FIELDS}
    return {"input_ids": rollout}


def _tokens_and_mask(row: Mapping[str, Any], tokenizer: Any, place: str) -> tuple[list[int], list[int]]:
    if row.get("input_ids") is not None:
        ids = flat_list(row["input_ids"])
        if row.get("completion_mask") is not None:
            return ids, flat_list(row["completion_mask"])
        return ids, [int(label != IGNORED) for label in flat_list(row.get("labels")) or ids]
    if row.get("prompt_ids") is not None and row.get("completion_ids") is not None:
        prompt = flat_list(row["prompt_ids"])
        completion = flat_list(row["completion_ids"])
        return prompt + completion, [0] * len(prompt) + [1] * len(completion)
    if row.get("prompt") is None or row.get("completion") is None:
        raise InputError(f"{place} has no completion. {FORMS}")
    text = {"prompt": row["prompt"], "completion": row["completion"]}
    (example,) = examples_in([(place, text)], Source("source"), tokenizer)
    return list(example.ids), [int(column >= example.prompt_length) for column in range(len(example.ids))]


def new_sample(ids: list[int], mask: list[int], advantage: float, group: int, *, scored: int = 0) -> Sample:
    """Return a sample with no log-probabilities yet. With `scored`, each token is the sampler's likeliest."""
    tokens = np.array(ids, dtype=np.int64)
    return {
        "input_ids": tokens,
        "completion_mask": (np.array(mask) != 0).astype(np.int64),
        "old_log_probs": np.zeros(len(ids), dtype=np.float32),
        "sampling_mask": np.zeros(0, dtype=np.int64),
        "sampling_mask_counts": np.zeros(len(ids), dtype=np.int64),
        "sampler_ids": tokens[:, None][:, :scored],
        "sampler_log_probs": np.zeros((len(ids), scored), dtype=np.float32),
        "advantage": advantage,
        "group_id": group,
        "metrics": {},
        IS_GIVEN: True,
    }
