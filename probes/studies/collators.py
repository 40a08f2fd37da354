"""Checking a collator by itself, on a tiny twin, with a control that shows that a leak would have been seen."""

import copy
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainingArguments

from ..checks.options import Options
from ..codes import CODES
from ..diagnosis.check import check, check_call
from ..errors import InputError
from ..layout.align import unmasked
from ..layout.layout import Lengths
from ..layout.media.placeholders import has_media, medium_of
from ..layout.paths import Paths
from ..layout.tree_align import TreeFinder
from ..loss.tap import ids_of
from ..models.twins.tiny import LENGTHS, tiny_twin
from ..results import IsolationError, Result
from ..runtime.build_call import new_call
from ..runtime.introspect import input_device
from ..runtime.media.find_placeholders import with_placeholders
from ..runtime.state import replaced
from ..training.batches import Collator, collated_alone
from ..training.media.true_owners import with_true_owners
from ..training.provenance.columns import flat_list
from ..training.provenance.provenance import Provenance

CollatorInput = dict[str, Any]
#: The ids of made-up examples start here, past the special tokens of most vocabularies' low end.
_FIRST_ID = 20
_LAST_ID = 120
#: What a cause in the batch shows as. Accepting the cause accepts these, once its fix has been tried.
_SYMPTOMS = {
    "crosses-boundary",
    "sees-future",
    "differs-from-solo",
    "reads-padding",
    "loss-crosses-boundary",
    "loss-wrong-offsets",
    "loss-trains-other-tokens",
    "gradients-differ",
    "parameter-gradient-crosses",
}
#: The options of `check` that say how to probe. The others say how to call the model.
_HOW_TO_PROBE = ("quick", "strict", "diagnose", "explain", "seed")
#: What wrong labels show as, in the loss.
_SHOWN_BY = {"labels-cross-boundary": "loss-crosses-boundary", "labels-on-padding": "loss-on-padding"}


def made_up_examples(lengths: Sequence[int] = LENGTHS, seed: int = 0) -> list[CollatorInput]:
    """Return examples of random tokens, each with `input_ids`, `labels` and `attention_mask`."""
    rng = random.Random(seed)
    rows = [rng.choices(range(_FIRST_ID, _LAST_ID), k=length) for length in lengths]
    return [{"input_ids": ids, "labels": list(ids), "attention_mask": [1] * len(ids)} for ids in rows]


def check_collator(
    collator: Callable[[list[CollatorInput]], Mapping[str, Any]],
    model: Any = "llama",
    *,
    attn: str | None = None,
    examples: Sequence[CollatorInput] | None = None,
    forward: Mapping[str, Any] | None = None,
    **options: Any,
) -> Result:
    """Run `check` on what the collator makes of the examples. Their boundaries are found by their tokens.

    Raises `IsolationError` if the test could not have failed: if the collator packs nothing, or if a
    boundary that nothing marks does not leak on this model.

    Args:
        model: a module; or a model type, Hub name, folder or config, of which a tiny twin is built.
        attn: the twin's backend.
        examples: what the collator is given. By default, `made_up_examples()`.
        forward: arguments that the trainer adds to the batch. By default none, and the model's cache is set as
            the installed transformers' Trainer sets it.
        options: those of `check`.
    """
    __tracebackhide__ = True
    if not callable(collator):
        raise InputError(f"collator must be callable, not {type(collator).__name__}.")
    if isinstance(model, nn.Module) and attn is not None:
        raise InputError("attn is only for a model that probes builds. A model of your own keeps its backend.")
    examples = made_up_examples() if examples is None else list(examples)
    all_have_ids = all(isinstance(example, Mapping) and "input_ids" in example for example in examples)
    if len(examples) < 2 or not all_have_ids:
        raise InputError("examples must be two or more dicts, each with input_ids.")
    if not isinstance(model, nn.Module):
        # The twin keeps its whole vocabulary, since a collator may add the model's own special tokens.
        model = tiny_twin(model, attn=attn, keep_vocabulary=True, images=_has_media_inputs(examples)).train()
    cache_setting = _trainer_cache_setting(model) if forward is None else nullcontext()
    with cache_setting:
        return _check_collator(collator, model, examples, forward or {}, options)


def _has_media_inputs(examples: list[CollatorInput]) -> bool:
    return any(medium_of(key) for example in examples for key in example)


def _trainer_cache_setting(model: nn.Module) -> AbstractContextManager[None]:
    """Set `use_cache` in the model's config as the installed Trainer does. Earlier ones leave the cache on."""
    config = getattr(model, "config", None)
    if not hasattr(config, "__dict__") or not hasattr(TrainingArguments, "use_cache"):
        return nullcontext()
    return replaced(config, use_cache=TrainingArguments.use_cache)


def _check_collator(
    collator: Collator,
    model: nn.Module,
    examples: list[CollatorInput],
    forward: Mapping[str, Any],
    options: dict[str, Any],
) -> Result:
    __tracebackhide__ = True
    example_ids = [flat_list(example["input_ids"]) for example in examples]
    collated = collator(copy.deepcopy(examples))
    if not isinstance(collated, Mapping):
        raise InputError(f"The collator returned {type(collated).__name__}, not the forward's keyword arguments.")
    device = input_device(model)
    batch = {**forward, **collated}
    batch = {key: value.to(device) if isinstance(value, Tensor) else value for key, value in batch.items()}
    lengths = _find_lengths(batch, example_ids, lambda: next(collated_alone(collator, examples)))
    if has_media(batch) or _has_media_inputs(examples):
        result = _check_with_media(model, batch, lengths, examples, collator, options)
    else:
        result = check(model, batch, lengths, **options)
    if max(map(len, result.measures["lengths"])) < 2:
        raise IsolationError("The collator put one example in each row, so this test cannot fail.", result)
    if not result.status:
        result.measures["control"] = _run_control(model, batch, lengths, result, options)
    return result


def _check_with_media(
    model: nn.Module,
    batch: dict[str, Any],
    lengths: Lengths,
    examples: list[CollatorInput],
    collator: Collator,
    options: dict[str, Any],
) -> Result:
    """Run `check`, with each image and clip owned by the example that it came from."""
    probe_options = Options(**{key: value for key, value in options.items() if key in _HOW_TO_PROBE})
    call_options = {key: value for key, value in options.items() if key not in _HOW_TO_PROBE}
    name = call_options.pop("name", "batch")
    call = with_placeholders(new_call(model, batch, lengths, **call_options))
    call, media_evidence = with_true_owners(call, examples, collated_alone(collator, examples))
    return check_call(model, call, name, probe_options, [media_evidence])


def _find_lengths(
    batch: dict[str, Any], example_ids: list[list[int]], singles: Callable[[], list[dict[str, Any]]]
) -> Lengths:
    """Return each token's example, or the examples' paths. `singles` collates each example by itself.

    Any token that no example holds was added by the collator: to open an example, to close one, or to pad.
    """
    ids = ids_of(batch)
    added = set(ids.flatten().tolist()) - {token for example in example_ids for token in example}
    row_starts = {int(row[kept][0]) for row, kept in zip(ids, unmasked(batch, ids), strict=True) if kept.any()}
    row_ends = set(ids[:, -1].tolist())
    example_ends = {example[-1] for example in example_ids}
    bos = added & row_starts
    pad = (added | example_ends) & row_ends
    provenance = Provenance(list(map(tuple, example_ids)), len(example_ids), added, pad, added | pad | bos)
    lengths = provenance.lengths_in(batch)
    if lengths is None or isinstance(lengths, Paths):
        with_added = [ids_of(single)[unmasked(single, ids_of(single))].tolist() for single in singles()]
        trees = (TreeFinder(known, pad).layout_in(batch, ids, holds_all=True) for known in (with_added, example_ids))
        fitting = (tree for tree in trees if tree is not None and (tree.is_tree or lengths is not None))
        lengths = next((tree.as_lengths for tree in fitting), lengths)
    if lengths is None:
        raise InputError("The batch is not made of the examples' tokens, so their boundaries cannot be found.")
    return lengths


def _cut_in_two(lengths: Lengths) -> Lengths:
    """Return the same examples, with the end of the longest as an example of its own."""
    if isinstance(lengths, Paths):
        rows = list(lengths.rows)
        row = max(range(len(rows)), key=lambda row: max(map(len, rows[row]), default=0))
        leaf = max(rows[row], key=len)[-1]
        rows[row] = [path[:-1] if path[-1] == leaf else path for path in rows[row]] + [[leaf]]
        return Paths(rows)
    owner = torch.as_tensor(lengths)
    longest = torch.bincount(owner[owner >= 0]).argmax()
    places = (owner.flatten() == longest).nonzero()[:, 0]
    second_half = places[len(places) // 2 :]
    cut_owner = owner.clone()
    cut_owner.view(-1)[second_half] = owner.max() + 1
    return cut_owner


def _run_control(
    model: nn.Module, batch: dict[str, Any], lengths: Lengths, real: Result, options: dict[str, Any]
) -> str:
    """Judge the same batch with its longest example cut in two. Nothing marks that boundary, so it must leak."""
    control_options: dict[str, Any] = {**options, "diagnose": False}
    control = check(model, batch, _cut_in_two(lengths), **control_options)
    if "crosses-boundary" not in control.codes:
        message = (
            f"The control gave {control.verdict}: a boundary that nothing marks must leak, or this test cannot fail."
        )
        raise IsolationError(message, real)
    return control.verdict


def not_accepted(result: Result, accept: Iterable[str]) -> list[str]:
    """Return the codes that keep this result from passing."""
    accepted = set(accept)
    unknown = sorted(accepted - CODES.keys())
    if unknown:
        raise InputError(f"There is no finding {unknown[0]!r}. docs/findings.md lists the codes.")
    if not result.status:
        return []
    failing = []
    for finding in result.findings:
        if finding.code in accepted and finding.tried == "isolated":
            accepted |= _SYMPTOMS
        if finding.code in accepted and finding.code in _SHOWN_BY:
            accepted.add(_SHOWN_BY[finding.code])
        if finding.severity == "error" or CODES[finding.code].shows != "clean":
            failing.append(finding.code)
    if not failing:
        return [result.verdict]
    return [code for code in dict.fromkeys(failing) if code not in accepted]
