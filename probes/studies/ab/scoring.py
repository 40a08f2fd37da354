"""Scoring a fine-tuned model on held-out examples, and the symptoms that a leak is said to cause."""

import re
from collections.abc import Iterator
from math import sqrt
from statistics import fmean, stdev
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ...checks.label_audit import IGNORED
from ...dataset.examples import Example
from ...layout.layout import Layout
from .arms import collate, count_tokens, on_device

#: Held-out examples that are generated from, and the new tokens for each.
PROMPTS = 8
NEW_TOKENS = 24
#: A continuation is on another topic if under this share of its longer words occur in the example.
ON_TOPIC = 0.25
#: A difference in loss under this is rounding, however steady it is.
NEGLIGIBLE = 1e-4
#: What one arm gave under one seed.
ArmScores = dict[str, Any]
#: Student's t at 97.5% for 1 to 5 degrees of freedom. A series is close enough above that.
_T = (12.706, 4.303, 3.182, 2.776, 2.571)


def interval(values: list[float]) -> list[float] | None:
    """Return the 95% interval of the mean, or None for a single value."""
    freedom = len(values) - 1
    if freedom < 1:
        return None
    half_width = _student_t(freedom) * stdev(values) / sqrt(len(values))
    mean = fmean(values)
    return [mean - half_width, mean + half_width]


def _student_t(freedom: int) -> float:
    if freedom <= len(_T):
        return _T[freedom - 1]
    return 1.96 + 2.373 / freedom + 2.823 / freedom**2 + 2.556 / freedom**3


@torch.no_grad()
def losses(model: PreTrainedModel, examples: list[Example], *, together: int = 1, length: int = 0) -> list[float]:
    """Return each example's mean loss: one at a time, or so many `together` in a row with no separation."""
    example_losses = []
    for row in _rows_in_order(examples, together, length):
        batch, lengths = collate(row, "naive", max(length, len(row[0].ids)), model.dtype)
        labels = batch.pop("labels")[0, 1:]
        has_label = labels != IGNORED
        logits = model(**on_device(batch, model.device)).logits[0, :-1][has_label]
        targets = labels[has_label].to(logits.device)
        token_losses = torch.nn.functional.cross_entropy(logits.float(), targets, reduction="none").cpu()
        owner = Layout.parse(lengths, (1, len(labels) + 1)).owner[0, 1:][has_label]
        example_losses += [float(token_losses[owner == index].mean()) for index in range(len(row))]
    return example_losses


def _rows_in_order(examples: list[Example], most_examples: int, length: int) -> Iterator[list[Example]]:
    row: list[Example] = []
    for example in examples:
        if row and (len(row) >= most_examples or count_tokens([*row, example]) > length):
            yield row
            row = []
        row.append(example)
    if row:
        yield row


@torch.no_grad()
def symptoms(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, examples: list[Example]
) -> tuple[dict[str, float | None], list[dict[str, str]]]:
    """Return the share of the held-out examples that shows each symptom, and some greedy answers."""
    eos = tokenizer.eos_token_id
    # A cut example has no EOS near its end.
    answers = [_before_last(eos, example.ids) for example in examples if eos in example.ids[1:][-3:]]
    unstopped = [ids for ids in answers if _generate(model, ids, eos, new_tokens=1) != [eos]]
    off_topic = [_is_off_topic(_generate(model, ids, eos), ids, tokenizer) for ids in unstopped[:PROMPTS]]

    samples = []
    changed = []
    for example, unrelated in zip(examples[:PROMPTS], reversed(examples), strict=False):
        prompt_length = example.prompt_length or len(example.ids) // 2
        prompt = example.ids[:prompt_length]
        alone = _generate(model, prompt, eos)
        after = _generate(model, unrelated.ids[-128:] + prompt, eos)
        changed.append(alone != after)
        samples.append(
            {
                "prompt": tokenizer.decode(prompt),
                "alone": tokenizer.decode(alone),
                "after": tokenizer.decode(after),
            }
        )
    fails_to_stop = len(unstopped) / len(answers) if answers else None
    shares = {
        "fails_to_stop": fails_to_stop,
        "runs_off_topic": fails_to_stop * fmean(off_topic) if fails_to_stop else fails_to_stop,
        "changes_after_unrelated": fmean(changed),
    }
    return shares, samples


def _before_last(token: int, ids: list[int]) -> list[int]:
    last = len(ids) - 1 - ids[::-1].index(token)
    return ids[:last]


def _generate(model: PreTrainedModel, ids: list[int], eos: int, *, new_tokens: int = NEW_TOKENS) -> list[int]:
    """Return the greedy continuation of `ids`."""
    prompt = torch.tensor([ids], device=model.device)
    output = model.generate(
        input_ids=prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=new_tokens,
        do_sample=False,
        use_cache=True,
        eos_token_id=eos,
        pad_token_id=eos,
        repetition_penalty=1.0,
    )
    vocabulary = model.config.get_text_config().vocab_size
    return [token for token in output[0, len(ids) :].tolist() if token < vocabulary]


def _is_off_topic(continuation: list[int], example: list[int], tokenizer: PreTrainedTokenizerBase) -> bool:
    new_words = _longer_words(continuation, tokenizer)
    shared_words = new_words & _longer_words(example, tokenizer)
    return len(shared_words) < ON_TOPIC * len(new_words)


def _longer_words(ids: list[int], tokenizer: PreTrainedTokenizerBase) -> set[str]:
    text = tokenizer.decode(ids, skip_special_tokens=True)
    return set(re.findall(r"\w{4,}", text.lower()))


def compare(name: str, runs: list[ArmScores], baseline: list[ArmScores]) -> dict[str, Any]:
    """Return an arm's entry in the record: its runs, one for each seed, paired with those of `unpacked`."""
    gaps = []  # [seed][held-out example]
    for run, unpacked in zip(runs, baseline, strict=True):
        gaps.append([loss - base for loss, base in zip(run["losses"], unpacked["losses"], strict=True)])
    gap_by_seed = [fmean(row) for row in gaps]
    delta = fmean(gap_by_seed)
    example_interval = interval(_mean_over_seeds(gaps))
    seed_interval = interval(gap_by_seed)
    train_curve = _mean_over_seeds([run["train"] for run in runs])
    first = runs[0]
    entry = {
        "name": name,
        "train_loss": fmean(train_curve),
        "eval_loss": fmean(loss for run in runs for loss in run["losses"]),
        "delta": delta,
        "interval": example_interval,
        "seed_interval": seed_interval,
        "outcome": "baseline" if name == "unpacked" else _outcome(delta, [example_interval, seed_interval]),
        "tokens_per_second": sum(run["tokens"] for run in runs) / sum(run["seconds"] for run in runs),
        "peak_memory": max(run["peak_bytes"] for run in runs),
        "packed_eval_change": first["packed_eval_loss"] - fmean(first["losses"]),
        "train_curve": train_curve,
        "eval_curve": _mean_eval_curve(runs),
    }
    for key in ("mode", "verdict", "symptoms", "differences"):
        entry[key] = first.get(key)
    if "repair" in first:
        entry["repair"] = first["repair"]
    return entry


def _mean_over_seeds(values_by_seed: list[list[float]]) -> list[float]:
    return [fmean(values) for values in zip(*values_by_seed, strict=True)]


def _mean_eval_curve(runs: list[ArmScores]) -> list[list[float]]:
    """Return [step, mean held-out loss] for each step that was scored."""
    steps = [step for step, _ in runs[0]["curve"]]
    mean_losses = _mean_over_seeds([[loss for _, loss in run["curve"]] for run in runs])
    return [[step, loss] for step, loss in zip(steps, mean_losses, strict=True)]


def _outcome(delta: float, intervals: list[list[float] | None]) -> str:
    excludes_zero = all(low * high > 0 for low, high in filter(None, intervals))
    if abs(delta) > NEGLIGIBLE and excludes_zero:
        return "worse" if delta > 0 else "better"
    return "no detectable difference"
