"""Reading the columns of a dataset's row: its tokens, its prompt and answers, and which tokens are trained."""

import re
from collections.abc import Iterator, Mapping
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...layout.align import Tokens
from ...layout.roles import IGNORED
from ...loss.objective import ExpectedLossMask

DatasetRow = Mapping[str, Any]
#: An example, and which of its tokens the source trains, if that is known.
LabelledExample = tuple[Tokens, ExpectedLossMask | None]

#: The columns that say which tokens are trained.
LOSS_COLUMNS = ("labels", "completion_mask", "assistant_masks", "loss_mask")
_PROMPTS = ("prompt_ids", "prompt_input_ids", "prompt", "query_ids")
_ANSWER = re.compile(r"(input_ids_)?(KL_)?(chosen|rejected|completion|response)(_input)?(_ids)?")


def flat_list(values: object) -> list[int]:
    """Return a list, array or tensor of numbers as one flat list, which may be `values`. None gives an empty one."""
    if type(values) is list and (not values or type(values[0]) is int):
        return values
    if isinstance(values, np.ndarray):
        return values.ravel().tolist()
    return [] if values is None else torch.as_tensor(values).flatten().tolist()


def like(old: object, new: Tensor) -> Any:
    """Return `new` as a tensor, an array or a list, whichever `old` is."""
    if isinstance(old, Tensor):
        return new
    return new.numpy() if isinstance(old, np.ndarray) else new.tolist()


def tokens_in(row: DatasetRow, column: str) -> Tokens | None:
    """Return a column if it is a list of token ids."""
    values = _as_list(row.get(column))
    if values is None or (values and not isinstance(values[0], Integral)):
        return None
    return tuple(values)


def per_token(value: object, length: int) -> list[Any] | None:
    """Return a column as a list, if it has an entry for each of so many tokens."""
    values = _as_list(value)
    return values if values is not None and len(values) == length else None


def _as_list(value: object) -> list[Any] | None:
    if hasattr(value, "tolist"):
        value = value.tolist()
    return list(value) if isinstance(value, list | tuple) else None


def answers_in(row: object) -> list[LabelledExample]:
    """Return each answer of a preference or generated row, behind its prompt.

    Without a prompt, an answer is scored at its last token, if at any one.
    """
    if not isinstance(row, Mapping):
        return []
    names = [name for name in row if _ANSWER.fullmatch(name)]
    if not names:
        return []
    prompts = (tokens_in(row, name) for name in _PROMPTS)
    prompt = next((tokens for tokens in prompts if tokens is not None), None)
    examples: list[LabelledExample] = []
    for name in names:
        answer = tokens_in(row, name)
        if answer is None or not (answer or prompt):
            continue
        example = answer
        scored = slice(-1, None)
        if prompt is not None:
            holds_prompt = len(answer) > len(prompt) and answer[: len(prompt)] == prompt
            example = answer if holds_prompt else prompt + answer
            scored = slice(max(len(prompt) - 1, 0), -1)
        trained = torch.zeros(len(example), dtype=torch.bool)
        trained[scored] = True
        examples.append((example, None if "tool_mask" in row else ExpectedLossMask(trained, "answer")))
    return examples


def is_tokenized(row: object) -> bool:
    return isinstance(row, Mapping) and ("input_ids" in row or bool(answers_in(row)))


def expected_loss_mask(example: Tokens, labels: Tokens | None) -> ExpectedLossMask | None:
    """Return the tokens from which these labels train, or None for labels that are not next tokens."""
    has_next = torch.arange(len(example)) < len(example) - 1
    if labels is None:
        return ExpectedLossMask(has_next, "everything")
    if len(labels) != len(example):
        return None
    ids = torch.tensor(example)
    next_ids = ids.roll(-1)
    targets = torch.tensor(labels)
    are_shifted = (targets == next_ids).sum() > (targets == ids).sum()
    if not are_shifted:
        targets = targets.roll(-1)
    trained = has_next & (targets != IGNORED)
    if (targets != next_ids)[trained].any():
        return None
    return ExpectedLossMask(trained, "everything" if torch.equal(trained, has_next) else "labels")


def ids_in(batch: object) -> Tensor | None:
    """Return a batch's [rows, tokens] `input_ids` on the CPU, if it has them."""
    ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
    return ids.cpu() if isinstance(ids, Tensor) and ids.ndim == 2 else None


def unpadded_rows(batch: object) -> Iterator[DatasetRow]:
    """Yield the rows of a padded batch, each tensor of tokens cut to what its own mask keeps."""
    if not isinstance(batch, Mapping):
        return
    tensors = {name: value.cpu() for name, value in batch.items() if isinstance(value, Tensor) and value.ndim == 2}
    masks = {}
    for name, tensor in tensors.items():
        for mask_name in (name.replace("input_ids", "attention_mask"), name.replace("_ids", "_mask")):
            if mask_name != name and mask_name in tensors and tensors[mask_name].shape == tensor.shape:
                masks[name] = tensors[mask_name] != 0
    if "input_ids" in masks and "labels" in tensors:
        masks["labels"] = masks["input_ids"]
    for index in range(min(map(len, masks.values()), default=0)):
        row: dict[str, Tensor | None] = {name: tensors[name][index][mask[index]] for name, mask in masks.items()}
        if "tool_mask" in tensors:
            row["tool_mask"] = None
        yield row
