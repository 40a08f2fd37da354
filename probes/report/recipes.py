"""How to pack in a mode: as a collator to paste, and as the trainer's own setting."""

from ..results import Result

_COLLATOR = """\
import torch

def collate(examples):
    ids = [torch.as_tensor(example["input_ids"]) for example in examples]
    positions = torch.cat([torch.arange(len(tokens)) for tokens in ids])[None]
{body}
    return batch"""
_LABELS = [
    'labels = torch.cat([torch.as_tensor(example.get("labels", example["input_ids"])) for example in examples])',
    'batch["labels"] = labels[None].masked_fill(positions == 0, -100)',
]
_POSITIONS = 'batch["position_ids"] = positions'
_NUMBERS = "numbers = (positions == 0).cumsum(1)"
_ALLOWED = "allowed = (numbers[:, :, None] == numbers[:, None]){causal}[:, None]"
_ADDITIVE = 'batch["attention_mask"] = torch.where(allowed, 0, torch.finfo(torch.{dtype}).min).to(torch.{dtype})'
_MARKS = {
    "naive": [],
    "position-ids": [f"{_POSITIONS}  # and no attention_mask"],
    "varlen": [
        f"{_POSITIONS}  # and no attention_mask",
        'batch["cu_seq_lens_q"] = batch["cu_seq_lens_k"] = torch.tensor([0, *map(len, ids)]).cumsum(0).int()',
        'batch["max_length_q"] = batch["max_length_k"] = max(map(len, ids))',
        'batch["seq_idx"] = ((positions == 0).cumsum(1) - 1).int()',
    ],
    "block-mask": [_POSITIONS, _NUMBERS, _ALLOWED, _ADDITIVE],
    "position-ids-cached": [f"{_POSITIONS}  # and no attention_mask"],
    "position-ids-masked": [_POSITIONS, 'batch["attention_mask"] = torch.ones_like(positions)'],
    "segment-mask": [_POSITIONS, 'batch["attention_mask"] = (positions == 0).cumsum(1)'],
    "bool-mask": [_POSITIONS, _NUMBERS, _ALLOWED, 'batch["attention_mask"] = allowed'],
    "block-mask-only": [_NUMBERS, _ALLOWED, _ADDITIVE],
}
_SETTINGS = {
    "position-ids": (
        'In TRL, set SFTConfig(packing=True, packing_strategy="bfd"). In a transformers Trainer, set '
        "data_collator=DataCollatorWithFlattening() and model.config.use_cache = False."
    ),
    "varlen": (
        "In a transformers Trainer, set data_collator=DataCollatorWithFlattening(return_flash_attn_kwargs=True, "
        "return_seq_idx=True) and model.config.use_cache = False."
    ),
}
_CONFIRM = "Versions differ, so confirm it with python -m probes.trainer before your training command."


def collator_code(result: Result, dtype: str) -> str:
    """Return a collator that makes the batch of this result's mode. Empty where that batch holds more than text."""
    if result.measures.get("side_inputs"):
        return ""
    is_causal = bool(result.measures.get("causal"))
    use_cache = result.name == "position-ids-cached"
    lines = [f'batch = {{"input_ids": torch.cat(ids)[None], "use_cache": {use_cache}}}']
    lines += [line.format(causal=".tril()" if is_causal else "", dtype=dtype) for line in _MARKS[result.name]]
    if is_causal:
        lines += _LABELS
    return _COLLATOR.format(body="\n".join(f"    {line}" for line in lines))


def trainer_setting(result: Result) -> str:
    """Say how to get this result's mode from a trainer."""
    if result.measures.get("side_inputs"):
        arguments = ", ".join(result.measures.get("arguments", []))
        return f"In a trainer, use a data_collator that returns one row with just {arguments} and labels. {_CONFIRM}"
    if result.name in _SETTINGS and result.measures.get("causal"):
        return f"{_SETTINGS[result.name]} {_CONFIRM}"
    return f"No stock collator makes this batch. In a transformers Trainer, set data_collator=collate. {_CONFIRM}"
