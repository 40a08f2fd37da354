"""Is packing worth it on this data? It keeps the examples' lengths, and counts what they share as they pass."""

import time
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import groupby
from math import ceil, log2
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ..codes import finding
from ..dataset import strategies
from ..dataset.examples import MAX_TOKENS, Example
from ..dataset.formats.histograms import is_histogram, read_histogram
from ..dataset.overlap import OverlapCount
from ..dataset.sharing import SharingCount
from ..dataset.source import Source, read_examples
from ..errors import InputError, require
from ..models import loading, model_files
from ..progress import Agenda
from ..results import Finding, Record, new_record
from ..runtime import introspect, memory

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

MAX_LENGTH = MAX_TOKENS
MAX_EXAMPLES = 50_000_000
#: Seconds between two words of progress while the data is read.
_PROGRESS_INTERVAL = 15
_ADVANCE_INTERVAL = 2
_READING = "reading the examples"
_PACKING = "packing them"
#: An interrupted audit reports on no more than the first so many examples, so that it ends soon.
_WHEN_INTERRUPTED = 20_000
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

    @classmethod
    def of(cls, sizes: Sequence[int], prompts: Sequence[int]) -> "DatasetLengths":
        values, counts = np.unique(sizes, return_counts=True)
        return cls(np.array(sizes), np.array(prompts), values, counts)

    @property
    def scale(self) -> float:
        """How many of the dataset's examples each of `sizes` stands for."""
        return int(self.counts.sum()) / len(self.sizes)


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
    """Measure what padding and each of TRL's strategies do to `data` in rows of `length`. It loads no weights."""
    if not 2 <= length <= MAX_LENGTH:
        raise InputError(f"--length must be from 2 to {MAX_LENGTH:,}, not {length:,}.")
    require("trl", "trl")
    source = data if isinstance(data, Source) else Source(str(data))
    source = replace(source, assistant_only_loss=assistant_only_loss or source.assistant_only_loss)
    config = model_files.load_config(model, trust_remote_code=trust_remote_code, allow_type=False)
    tokenizer = model_files.load_tokenizer(model, trust_remote_code=trust_remote_code)
    context = introspect.context_length(config)

    def record_of(lengths: DatasetLengths, **notes: bool) -> Record:
        environment = loading.environment(data=source.name, context=context) | {"model": model, **notes}
        environment["read"] = [source.account.record()]
        return new_record("data", environment, **_audit_lengths(lengths, length, context, batch_size, progress))

    sizes = array("i")
    prompts = array("i")

    def so_far() -> Record | None:
        count = min(len(sizes), len(prompts), _WHEN_INTERRUPTED)
        return record_of(DatasetLengths.of(sizes[:count], prompts[:count]), interrupted=True) if count else None

    with Agenda({_READING: 4, _PACKING: 1}) as agenda:
        agenda.keep(so_far)
        agenda.begin(_READING)
        if is_histogram(source.first_row(), source.formats()):
            lengths = _from_histogram(source)
            from_tokens = {}
        else:
            sharing = SharingCount(length)
            overlap = OverlapCount(length)
            for examples in _rows_of_examples(source, tokenizer, progress, agenda):
                sizes.extend(len(example.ids) for example in examples)
                prompts.extend(example.first_target for example in examples)
                sharing.add([example.ids for example in examples])
                for example in examples:
                    overlap.add(example)
            lengths = DatasetLengths.of(sizes, prompts)
            from_tokens = {"sharing": sharing.entry(), "overlap": overlap.entry()}
        agenda.begin(_PACKING)
        record = record_of(lengths)
        record.update(from_tokens)
        return record


def _rows_of_examples(
    source: Source, tokenizer: "Tokenizer", progress: Progress, agenda: Agenda
) -> Iterator[list[Example]]:
    """Yield the examples of each row of the data, and tell how far the reading is."""
    count = 0
    last_progress = time.monotonic()
    last_advance = last_progress
    for place, of_row in groupby(read_examples(source, tokenizer), key=lambda example: example.place):
        examples = list(of_row)
        count += len(examples)
        if count > MAX_EXAMPLES:
            raise InputError(f"{place}: past the limit of {MAX_EXAMPLES:,} examples.")
        yield examples
        now = time.monotonic()
        if now - last_advance > _ADVANCE_INTERVAL:
            agenda.advance(source.account.share_read())
            last_advance = now
        if now - last_progress > _PROGRESS_INTERVAL:
            progress(f"read {count:,} examples")
            last_progress = now


def _from_histogram(source: Source) -> DatasetLengths:
    """Read a histogram, and draw from it a shuffled sample with the same proportions."""
    if source.assistant_only_loss:
        raise InputError("--assistant-only-loss needs chats, and a histogram holds only lengths. Drop the flag.")
    histogram = read_histogram(source.rows(), source.account)
    values, counts = np.array(sorted(histogram.items()), dtype=np.int64).T
    sampled_share = min(1, SAMPLE / counts.sum())
    sampled_counts = np.diff(np.round(counts.cumsum() * sampled_share), prepend=0).astype(int)
    sizes = np.random.default_rng(0).permutation(np.repeat(values, sampled_counts))
    return DatasetLengths(sizes, np.zeros_like(sizes), values, counts)


def _audit_lengths(
    lengths: DatasetLengths, limit: int, context: int | None, batch_size: int, progress: Progress
) -> dict[str, Any]:
    """Return the body of the record."""
    examples = int(lengths.counts.sum())
    kept_tokens = int(np.minimum(lengths.values, limit) @ lengths.counts)
    dynamic_efficiency = _dynamic_efficiency(lengths, limit, batch_size)
    padding = strategies.padded(lengths.sizes, lengths.prompts, limit)
    packings = _run_strategies(lengths, limit, progress)
    outcomes = [padding, *packings]
    entries = [_strategy_entry(outcome, padding, lengths, limit, dynamic_efficiency) for outcome in outcomes]
    never_trained = int((lengths.sizes <= np.maximum(lengths.prompts, 1)).sum())
    findings = _findings(entries[1], limit, context, lengths.scale, round(never_trained * lengths.scale))
    findings = [*_lost_or_repeated(entries[1:], examples), *findings]
    findings += strategies.packs_little(entries[1]["examples_per_row"], f"{_with_strategy(entries[1])},")
    return {
        "examples": examples,
        "tokens": int(lengths.values @ lengths.counts),
        "length": limit,
        "longest": int(lengths.values.max()),
        "speedup_limit": examples * limit / kept_tokens,
        "dynamic_padding": {"batch_size": batch_size, "efficiency": dynamic_efficiency},
        "strategies": entries,
        "recommended": _recommend(lengths, context, batch_size, _sound_names(packings)),
        "findings": [asdict(entry) for entry in findings],
        "evidence": {
            "histogram": _binned(lengths),
            "rows": {outcome.name: outcome.sample_rows for outcome in outcomes},
        },
    }


def _run_strategies(lengths: DatasetLengths, limit: int, progress: Progress) -> list[strategies.PackingOutcome]:
    what = "Packing 1,000 of these examples at once, as TRL does,"
    advice = "Split the longest examples."
    memory.refuse_if_too_large(strategies.bytes_needed(lengths.sizes), torch.device("cpu"), what, advice)
    outcomes = []
    for name in strategies.installed_strategies():
        progress(f"packing with {name}")
        outcomes.append(strategies.packed(lengths.sizes, lengths.prompts, limit, name))
    return outcomes


def _strategy_entry(
    outcome: strategies.PackingOutcome,
    padding: strategies.PackingOutcome,
    lengths: DatasetLengths,
    limit: int,
    dynamic_efficiency: float,
) -> dict[str, Any]:
    """Return a strategy's entry in the record, with its counts scaled up to the whole dataset."""
    efficiency = outcome.tokens / (outcome.rows * limit)
    return {
        "name": outcome.name,
        "rows": round(outcome.rows * lengths.scale),
        "truncated": round(outcome.truncated * lengths.scale),
        "split": round(outcome.split * lengths.scale),
        "lost": round(outcome.lost * lengths.scale),
        "repeated": round(outcome.repeated * lengths.scale),
        "examples_per_row": round(outcome.pieces / outcome.rows, 2),
        "untrained": round(outcome.untrained * lengths.scale),
        "tokens_lost": round(outcome.tokens_lost * lengths.scale),
        "efficiency": efficiency,
        "speedup": efficiency * padding.rows * limit / padding.tokens,
        "speedup_over_dynamic": 1.0 if outcome is padding else efficiency / dynamic_efficiency,
    }


def _sound_names(packings: list[strategies.PackingOutcome]) -> list[str]:
    """Return the strategies that keep the boundaries and lose or repeat nothing, the default first."""
    return [packed.name for packed in packings if packed.name != "wrapped" and not packed.lost and not packed.repeated]


def _binned(lengths: DatasetLengths) -> dict[str, list[int]]:
    """Return the histogram in at most 64 bins, for the figure."""
    edges = np.unique(np.linspace(0, lengths.values.max(), 65).round()).astype(int) + 1
    counts, _ = np.histogram(lengths.values, edges, weights=lengths.counts)
    return {"edges": edges.tolist(), "counts": counts.tolist()}


def _dynamic_efficiency(lengths: DatasetLengths, limit: int, batch_size: int) -> float:
    """Return how full shuffled batches are, when each is padded to its longest example."""
    sizes = np.random.default_rng(0).permutation(np.minimum(lengths.sizes, limit)).astype(np.int64)
    batch_starts = np.arange(0, len(sizes), batch_size)
    batch_widths = np.maximum.reduceat(sizes, batch_starts)
    batch_rows = np.diff(batch_starts, append=len(sizes))
    return float(sizes.sum() / (batch_widths @ batch_rows))


def _recommend(lengths: DatasetLengths, context: int | None, batch_size: int, names: list[str]) -> dict[str, Any]:
    """Recommend a strategy, and the shortest power of two that holds 99.9% of the examples and twice the mean."""
    values = lengths.values
    counts = lengths.counts
    percentile = values[np.searchsorted(counts.cumsum(), 0.999 * counts.sum())]
    needed = max(percentile, 2 * np.average(values, weights=counts), 2)
    length = min(2 ** ceil(log2(needed)), context or MAX_LENGTH)
    cut = int(counts[values > length].sum())
    lost_share = float((values - length).clip(0) @ counts / (values @ counts))
    dynamic_efficiency = _dynamic_efficiency(lengths, length, batch_size)
    if 1 / dynamic_efficiency < WORTHWHILE:
        strategy = "padding"
        why = f"batches padded to their longest example are already {dynamic_efficiency:.0%} real tokens"
    elif not names:
        strategy = "padding"
        why = "this version of TRL loses or repeats examples when it packs"
    elif lost_share > 0.01 and len(names) > 1:
        strategy = names[1]
        why = f"truncating would lose {lost_share:.0%} of the tokens, and splitting keeps them"
    else:
        strategy = names[0]
        cuts = f"{cut:,}" if cut else "none"
        why = f"it keeps each example's boundaries and truncates {cuts} of them"
    return {"length": length, "strategy": strategy, "why": why}


def _findings(default: dict[str, Any], limit: int, context: int | None, scale: float, never: int) -> list[Finding]:
    """Return the findings on TRL's default strategy. `never` counts the examples untrained at any length."""
    findings = []
    if context and limit > context:
        message = f"Rows of {limit:,} tokens are longer than the model's context of {context:,}."
        findings.append(finding("row-past-context", message, fix=f"Pass --length {context} or less."))
    if default["untrained"]:
        message = f"{_with_strategy(default)}, {default['untrained']:,} example(s) keep no token with a label."
        findings.append(finding("examples-untrained", message, fix=_advice_on_untrained(default["untrained"], never)))
    if scale > 1:
        message = f"The table is scaled up from a sample of {SAMPLE:,} examples with the histogram's proportions."
        findings.append(finding("sampled", message))
    return findings


def _lost_or_repeated(entries: list[dict[str, Any]], examples: int) -> Iterator[Finding]:
    """Yield an error for each strategy under which the installed TRL loses or repeats examples."""
    fix = "That is a fault of pack_dataset in this version of TRL. Use another strategy or another version."
    for entry in entries:
        for key, fate in (("lost", "are in no row"), ("repeated", "come more than once")):
            if entry[key]:
                message = f"{_with_strategy(entry)}, {entry[key]:,} of {examples:,} examples {fate}."
                yield finding(f"examples-{key}", message, fix=fix)


def _with_strategy(entry: dict[str, Any]) -> str:
    return f'With packing_strategy="{entry["name"]}"'


def _advice_on_untrained(untrained: int, never: int) -> str:
    if not never:
        return "Truncation cuts off their answers. Raise max_length (here, --length)."
    if never >= untrained:
        return "They have none at any length: remove them, or fix their labels."
    return f"Raise max_length (here, --length). {never:,} have none at any length: remove those, or fix their labels."
