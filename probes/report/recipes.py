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
#: Each mode as the call that the model gets. `CALLS_KEY` explains the names.
CALLS = {
    "naive": "model(ids)",
    "position-ids": "model(ids, position_ids=pos)",
    "varlen": "model(ids, position_ids=pos, cu_seq_lens_q=..., seq_idx=...)",
    "block-mask": "model(ids, position_ids=pos, attention_mask=additive_4d)",
    "position-ids-cached": "model(ids, position_ids=pos, use_cache=True)",
    "position-ids-masked": "model(ids, position_ids=pos, attention_mask=ones_2d)",
    "segment-mask": "model(ids, position_ids=pos, attention_mask=example_ids_2d)",
    "bool-mask": "model(ids, position_ids=pos, attention_mask=bool_4d)",
    "block-mask-only": "model(ids, attention_mask=additive_4d)",
    "tree": "model(ids, position_ids=depths, attention_mask=ancestors_4d)",
}
CALLS_KEY = (
    "Call: ids is all examples in one row, pos restarts at each example, a 4D mask blocks attention between examples, "
    'and use_cache=False unless shown. In TRL, packing_strategy="wrapped" is the mode naive.'
)
_FLATTENING = {
    "position-ids": "data_collator=DataCollatorWithFlattening()",
    "varlen": "data_collator=DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)",
}
_CONFIRM = "Versions differ, so confirm it on your own script: probes trainer train.py ARGS"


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
    """Return the trainer's setting that gives this result's mode, in words that complete "Use ..."."""
    if result.measures.get("side_inputs"):
        arguments = ", ".join(result.measures.get("arguments", []))
        return f"a data_collator that returns one row with just {arguments} and labels"
    if not _has_stock_collator(result):
        return "a data_collator of your own, such as this report's collate (no stock one makes this batch)"
    if result.name == "position-ids":
        return 'packing=True, packing_strategy="bfd" in TRL\'s SFTConfig'
    return _in_a_trainer(result.name)


def next_steps(result: Result) -> str:
    """Give any other setting for this result's mode, and say how to confirm it."""
    if result.name == "position-ids" and _has_stock_collator(result):
        return f"Without TRL, use {_in_a_trainer(result.name)}. {_CONFIRM}"
    return _CONFIRM


def _has_stock_collator(result: Result) -> bool:
    is_causal_text = bool(result.measures.get("causal")) and not result.measures.get("side_inputs")
    return is_causal_text and result.name in _FLATTENING


def _in_a_trainer(mode: str) -> str:
    return f"{_FLATTENING[mode]} and model.config.use_cache = False in a transformers Trainer"
