"""The examples that a dataset's row holds as a prompt and its answers, and which of their tokens are trained."""

import re
from collections.abc import Iterator, Mapping
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from ...layout.align import Tokens
from ...layout.roles import IGNORED
from ...loss.objective import ExpectedLossMask

#: The columns that say which tokens are trained.
SUPERVISION = ("labels", "completion_mask", "assistant_masks", "loss_mask")
_PROMPTS = ("prompt_ids", "prompt_input_ids", "prompt", "query_ids")
_ANSWER = re.compile(r"(input_ids_)?(KL_)?(chosen|rejected|completion|response)(_input)?(_ids)?")


def tokens_in(row: Mapping[str, Any], column: str) -> Tokens | None:
    values = _listed(row.get(column))
    return tuple(values) if values is not None and all(isinstance(token, Integral) for token in values[:1]) else None


def per_token(value: Any, length: int) -> list[Any] | None:
    """A column as a list, if it has an entry for each of so many tokens."""
    values = _listed(value)
    return values if values is not None and len(values) == length else None


def _listed(value: Any) -> list[Any] | None:
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, list | tuple) else None


def answered(row: Any) -> list[tuple[Tokens, ExpectedLossMask | None]]:
    """Each answer behind its prompt. Without a prompt, an answer is scored at its last token, if at any one."""
    if not isinstance(row, Mapping):
        return []
    prompt = next((tokens for name in _PROMPTS if (tokens := tokens_in(row, name)) is not None), None)
    found = []
    for name in filter(_ANSWER.fullmatch, row):
        answer = tokens_in(row, name)
        if answer is None or not (answer or prompt):
            continue
        holds_prompt = prompt is None or (len(answer) > len(prompt) and answer[: len(prompt)] == prompt)
        example = answer if holds_prompt else (prompt or ()) + answer
        trained = torch.zeros(len(example), dtype=torch.bool)
        trained[slice(-1, None) if prompt is None else slice(max(len(prompt) - 1, 0), -1)] = True
        found.append((example, None if "tool_mask" in row else ExpectedLossMask(trained, "answer")))
    return found


def is_tokenized(row: Any) -> bool:
    return isinstance(row, Mapping) and ("input_ids" in row or bool(answered(row)))


def labelled(example: Tokens, labels: Tokens | None) -> ExpectedLossMask | None:
    """None for labels that are not next tokens."""
    trained = torch.arange(len(example)) < len(example) - 1
    if labels is None:
        return ExpectedLossMask(trained, "everything")
    if len(labels) != len(example):
        return None
    ids = torch.tensor(example)
    given = torch.tensor(labels)
    targets = given if are_shifted(ids, given) else given.roll(-1)
    counted = trained & (targets != IGNORED)
    if (targets != ids.roll(-1))[counted].any():
        return None
    return ExpectedLossMask(counted, "everything" if torch.equal(counted, trained) else "labels")


def are_shifted(ids: Tensor, labels: Tensor) -> bool:
    """Whether each label stands at the token before the one that it names."""
    return int((labels == ids.roll(-1)).sum()) > int((labels == ids).sum())


def unpadded_rows(inputs: Any) -> Iterator[dict[str, Any]]:
    """The rows of a padded batch, each tensor of tokens cut to what its own mask keeps."""
    if not isinstance(inputs, Mapping):
        return
    tensors = {name: value.cpu() for name, value in inputs.items() if isinstance(value, Tensor) and value.ndim == 2}
    masks = {}
    for name in (name for name in tensors if "ids" in name):
        for mask in (name.replace("input_ids", "attention_mask"), name.replace("_ids", "_mask")):
            if mask != name and mask in tensors and tensors[mask].shape == tensors[name].shape:
                masks[name] = tensors[mask] != 0
    if "input_ids" in masks and "labels" in tensors:
        masks["labels"] = masks["input_ids"]
    for index in range(min(map(len, masks.values()), default=0)):
        row: dict[str, Any] = {name: tensors[name][index][mask[index]] for name, mask in masks.items()}
        yield row | ({"tool_mask": None} if "tool_mask" in tensors else {})
