"""Is packing worth it on this data? It needs the examples' lengths and nothing else."""

import time
from array import array
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from math import ceil, log2
from typing import Any

import numpy as np
import torch

from ..codes import finding
from ..dataset import strategies
from ..dataset.examples import MAX_TOKENS
from ..dataset.formats.histograms import is_histogram, read_histogram
from ..dataset.source import Source, read_examples
from ..errors import InputError, require
from ..models import loading, model_files
from ..results import Finding, Record, new_record
from ..runtime import introspect, memory

MAX_LENGTH = MAX_TOKENS
MAX_EXAMPLES = 50_000_000
#: Seconds between two words of progress while the data is read.
_QUIET = 15
#: A histogram of more examples than this is packed as a sample with the same proportions.
SAMPLE = 200_000
#: Below this gain over padding each batch to its longest example, packing is not advised.
WORTHWHILE = 1.1
Progress = Callable[[str], None]


@dataclass
class DatasetLengths:
    #: The examples to pack, in order, and the token at which each one's loss begins.
    sizes: np.ndarray
    prompts: np.ndarray
    #: The exact histogram, which may describe more examples than `sizes` holds.
    values: np.ndarray
    counts: np.ndarray


def audit_data(
    model: str,
    data: str | Source,
    length: int,
    *,
    batch_size: int = 8,
    assistant_only_loss: bool = False,
    trust_remote_code: bool = False,
    progress: Progress = lambda message: None,
) -> Record:
    """What padding and each of TRL's strategies do to `data` in rows of `length`. It loads no weights."""
    if not 2 <= length <= MAX_LENGTH:
        raise InputError(f"--length must be from 2 to {MAX_LENGTH:,}, not {length:,}.")
    require("trl", "trl")
    source = data if isinstance(data, Source) else Source(str(data))
    source = replace(source, assistant_only_loss=assistant_only_loss or source.assistant_only_loss)
    config = model_files.load_config(model, trust_remote_code=trust_remote_code, allow_type=False)
    lengths = _read_lengths(source, model_files.load_tokenizer(model, trust_remote_code=trust_remote_code), progress)
    context = introspect.context_length(config)
    environment = loading.environment(data=source.name, context=context) | {"model": model}
    environment["read"] = [source.account.record()]
    return new_record("data", environment, **_audit_lengths(lengths, length, context, batch_size, progress))


def _read_lengths(source: Source, tokenizer: Any, progress: Progress) -> DatasetLengths:
    if is_histogram(source.first_row(), source.formats()):
        if source.assistant_only_loss:
            raise InputError("--assistant-only-loss needs chats, and a histogram holds only lengths. Drop the flag.")
        return _from_histogram(source)
    sizes = array("i")
    prompts = array("i")
    spoke = time.monotonic()
    for example in read_examples(source, tokenizer):
        if len(sizes) >= MAX_EXAMPLES:
            raise InputError(f"{example.place}: past the limit of {MAX_EXAMPLES:,} examples.")
        sizes.append(len(example.ids))
        prompts.append(example.first_target)
        if time.monotonic() - spoke > _QUIET:
            progress(f"read {len(sizes):,} examples")
            spoke = time.monotonic()
    return DatasetLengths(np.array(sizes), np.array(prompts), *np.unique(sizes, return_counts=True))


def _from_histogram(source: Source) -> DatasetLengths:
    histogram = read_histogram(source.rows(), source.account)
    values, counts = np.array(sorted(histogram.items()), dtype=np.int64).T
    taken = np.diff(np.round(counts.cumsum() * min(1, SAMPLE / counts.sum())), prepend=0).astype(int)
    sizes = np.random.default_rng(0).permutation(np.repeat(values, taken))
    return DatasetLengths(sizes, np.zeros_like(sizes), values, counts)


def _audit_lengths(
    lengths: DatasetLengths, limit: int, context: int | None, batch_size: int, progress: Progress
) -> dict[str, Any]:
    values = lengths.values
    counts = lengths.counts
    examples = int(counts.sum())
    tokens = int(values @ counts)
    scale = examples / len(lengths.sizes)
    kept = int(np.minimum(values, limit) @ counts)
    dynamic = _dynamic_efficiency(lengths, limit, batch_size)

    outcomes = [strategies.padded(lengths.sizes, lengths.prompts, limit)]
    what = "Packing 1,000 of these examples at once, as TRL does,"
    advice = "Split the longest examples."
    memory.refuse_if_too_large(strategies.bytes_needed(lengths.sizes), torch.device("cpu"), what, advice)
    for name in strategies.installed_strategies():
        progress(f"packing with {name}")
        outcomes.append(strategies.packed(lengths.sizes, lengths.prompts, limit, name))
    entries = []
    for outcome in outcomes:
        efficiency = outcome.tokens / (outcome.rows * limit)
        counted = {name: getattr(outcome, name) for name in ("rows", "truncated", "split", "untrained")}
        counted["tokens_lost"] = int(lengths.sizes.sum()) - outcome.tokens
        entry = {"name": outcome.name, **{name: round(value * scale) for name, value in counted.items()}}
        entry |= {
            "efficiency": efficiency,
            "speedup": efficiency * outcomes[0].rows * limit / outcomes[0].tokens,
        }
        entries.append(entry | {"speedup_over_dynamic": 1.0 if outcome is outcomes[0] else efficiency / dynamic})

    never = round(int((lengths.sizes <= np.maximum(lengths.prompts, 1)).sum()) * scale)
    edges = np.unique(np.linspace(0, values.max(), 65).round()).astype(int) + 1
    return {
        "examples": examples,
        "tokens": tokens,
        "length": limit,
        "longest": int(values.max()),
        "speedup_limit": examples * limit / kept,
        "dynamic_padding": {"batch_size": batch_size, "efficiency": dynamic},
        "strategies": entries,
        "recommended": _recommend(lengths, context, batch_size, [outcome.name for outcome in outcomes[1:]]),
        "findings": [asdict(each) for each in _findings(entries[1], limit, context, scale, never)],
        "evidence": {
            "histogram": {
                "edges": edges.tolist(),
                "counts": np.histogram(values, edges, weights=counts)[0].tolist(),
            },
            "rows": {outcome.name: outcome.sample_rows for outcome in outcomes},
        },
    }


def _dynamic_efficiency(lengths: DatasetLengths, limit: int, batch_size: int) -> float:
    """How full shuffled batches are, when each is padded to its longest example."""
    sizes = np.random.default_rng(0).permutation(np.minimum(lengths.sizes, limit)).astype(np.int64)
    starts = np.arange(0, len(sizes), batch_size)
    return float(sizes.sum() / (np.maximum.reduceat(sizes, starts) @ np.diff(starts, append=len(sizes))))


def _recommend(lengths: DatasetLengths, context: int | None, batch_size: int, names: list[str]) -> dict[str, Any]:
    """The shortest power of two that holds 99.9% of the examples whole and a few average ones a row."""
    values = lengths.values
    counts = lengths.counts
    most = values[np.searchsorted(counts.cumsum(), 0.999 * counts.sum())]
    length = min(2 ** ceil(log2(max(most, 2 * np.average(values, weights=counts), 2))), context or MAX_LENGTH)
    cut = int(counts[values > length].sum())
    lost = float((values - length).clip(0) @ counts / (values @ counts))
    strategy = names[0]
    why = "it keeps each example's boundaries and cuts " + (f"{cut:,}" if cut else "none")
    dynamic = _dynamic_efficiency(lengths, length, batch_size)
    if 1 / dynamic < WORTHWHILE:
        strategy = "padding"
        why = f"batches padded to their longest example are {dynamic:.0%} full already"
    elif lost > 0.01 and len(names) > 2:
        strategy = names[1]
        why = f"cutting would lose {lost:.0%} of the tokens, and splitting keeps them"
    return {"length": length, "strategy": strategy, "why": why}


def _findings(default: dict[str, Any], limit: int, context: int | None, scale: float, never: int) -> list[Finding]:
    """`never` counts the examples that have nothing to train on at any length."""
    findings = []
    if context and limit > context:
        message = f"A length of {limit:,} is past the model's context of {context:,}."
        findings.append(finding("row-past-context", message, fix=f"Pass --length {context} or less."))
    if default["untrained"]:
        message = f"Under {default['name']}, {default['untrained']:,} example(s) keep no token to train on."
        findings.append(finding("examples-untrained", message, fix=_advice_on_untrained(default["untrained"], never)))
    if scale > 1:
        message = f"Rows and counts are scaled up from a proportional sample of {SAMPLE:,}. The limit is exact."
        findings.append(finding("sampled", message))
    return findings


def _advice_on_untrained(untrained: int, never: int) -> str:
    if not never:
        return "Raise the length."
    if never >= untrained:
        return "They have none at any length: remove them, or mend their labels."
    return f"Raise the length. {never:,} have none at any length: remove those, or mend their labels."
