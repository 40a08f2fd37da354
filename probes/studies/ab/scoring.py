"""Scoring a fine-tuned model on held-out examples, and the symptoms that a leak is said to cause."""

import re
from math import sqrt
from statistics import fmean, stdev
from typing import Any

import torch

from ...checks.label_audit import IGNORED
from ...dataset.examples import Example
from ...layout.layout import Layout
from .arms import collate, on_device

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
    """The 95% interval of the mean. None for a single value."""
    freedom = len(values) - 1
    if freedom < 1:
        return None
    t = _T[freedom - 1] if freedom <= len(_T) else 1.96 + 2.373 / freedom + 2.823 / freedom**2 + 2.556 / freedom**3
    half = t * stdev(values) / sqrt(len(values))
    return [fmean(values) - half, fmean(values) + half]


@torch.no_grad()
def losses(model: Any, examples: list[Example], *, together: int = 1, length: int = 0) -> list[float]:
    """Each example's mean loss: one at a time, or so many `together` in a row with no separation."""
    found = []
    rest = list(examples)
    while rest:
        group = [rest.pop(0)]
        while rest and len(group) < together and sum(len(e.ids) for e in [*group, rest[0]]) <= length:
            group.append(rest.pop(0))
        batch, lengths = collate(group, "naive", max(length, len(group[0].ids)), model.dtype)
        labels = batch.pop("labels")[0, 1:]
        counted = labels != IGNORED
        logits = model(**on_device(batch, model.device)).logits[0, :-1][counted]
        each = torch.nn.functional.cross_entropy(
            logits.float(), labels[counted].to(logits.device), reduction="none"
        ).cpu()
        owner = Layout.parse(lengths, (1, len(labels) + 1)).owner[0, 1:][counted]
        found += [float(each[owner == index].mean()) for index in range(len(group))]
    return found


@torch.no_grad()
def symptoms(
    model: Any, tokenizer: Any, examples: list[Example]
) -> tuple[dict[str, float | None], list[dict[str, str]]]:
    """Three shares of the held-out examples, and some greedy answers."""
    eos = tokenizer.eos_token_id
    limit = model.config.get_text_config().vocab_size

    def go_on(ids: list[int], tokens: int = NEW_TOKENS) -> list[int]:
        given = torch.tensor([ids], device=model.device)
        options = {
            "do_sample": False,
            "use_cache": True,
            "eos_token_id": eos,
            "pad_token_id": eos,
            "repetition_penalty": 1.0,
        }
        output = model.generate(
            input_ids=given, attention_mask=torch.ones_like(given), max_new_tokens=tokens, **options
        )
        return [token for token in output[0, len(ids) :].tolist() if token < limit]

    def words(ids: list[int]) -> set[str]:
        return set(re.findall(r"\w{4,}", tokenizer.decode(ids, skip_special_tokens=True).lower()))

    # Each whole answer, up to the EOS that ends it. A cut example has none.
    answers = [e.ids[: len(e.ids) - e.ids[::-1].index(eos) - 1] for e in examples if eos in e.ids[1:][-3:]]
    unstopped = [ids for ids in answers if go_on(ids, 1) != [eos]]
    run_on = [(words(go_on(ids)), words(ids)) for ids in unstopped[:PROMPTS]]
    strayed = [bool(new) and len(new & old) < ON_TOPIC * len(new) for new, old in run_on]

    samples = []
    changed = []
    for example, unrelated in zip(examples[:PROMPTS], examples[::-1], strict=False):
        prompt = example.ids[: example.prompt_length or len(example.ids) // 2]
        alone, after = go_on(prompt), go_on(unrelated.ids[-128:] + prompt)
        changed.append(alone != after)
        samples.append(
            {
                "prompt": tokenizer.decode(prompt),
                "alone": tokenizer.decode(alone),
                "after": tokenizer.decode(after),
            }
        )
    failing = len(unstopped) / len(answers) if answers else None
    shares = {
        "fails_to_stop": failing,
        "runs_off_topic": failing and failing * fmean(strayed),
        "changes_after_unrelated": fmean(changed),
    }
    return shares, samples


def compare(name: str, runs: list[ArmScores], baseline: list[ArmScores]) -> dict[str, Any]:
    """An arm's entry in the record: its runs, one a seed, paired with those of `unpacked`."""
    gaps = [
        [a - b for a, b in zip(run["losses"], base["losses"], strict=True)]
        for run, base in zip(runs, baseline, strict=True)
    ]
    by_example = [fmean(column) for column in zip(*gaps, strict=True)]
    by_seed = [fmean(row) for row in gaps]
    delta = fmean(by_seed)
    intervals = [interval(by_example), interval(by_seed)]
    clear = abs(delta) > NEGLIGIBLE and all(low * high > 0 for low, high in filter(None, intervals))
    outcome = (
        "baseline"
        if name == "unpacked"
        else ("worse" if delta > 0 else "better")
        if clear
        else "no detectable difference"
    )
    first = runs[0]
    train_curve = [fmean(step) for step in zip(*(run["train"] for run in runs), strict=True)]
    return {
        "name": name,
        "train_loss": fmean(train_curve),
        "eval_loss": fmean(loss for run in runs for loss in run["losses"]),
        "delta": delta,
        "interval": intervals[0],
        "seed_interval": intervals[1],
        "outcome": outcome,
        "tokens_per_second": sum(run["tokens"] for run in runs) / sum(run["seconds"] for run in runs),
        "peak_memory": max(run["peak_bytes"] for run in runs),
        "packed_eval_change": first["packed_eval_loss"] - fmean(first["losses"]),
        "train_curve": train_curve,
        "eval_curve": [
            [points[0][0], fmean(p[1] for p in points)] for points in zip(*(run["curve"] for run in runs), strict=True)
        ],
        **{key: first.get(key) for key in ("mode", "verdict", "symptoms", "differences")},
        **({"repair": first["repair"]} if "repair" in first else {}),
    }
