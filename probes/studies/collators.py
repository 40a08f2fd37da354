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
from ..layout.media.placeholders import has_media, medium_of
from ..loss.tap import ids_of
from ..models.twins.tiny import LENGTHS, tiny_twin
from ..results import IsolationError, Result
from ..runtime.build_call import new_call
from ..runtime.introspect import input_device
from ..runtime.media.find_placeholders import with_placeholders
from ..runtime.state import replaced
from ..training.batches import collated_alone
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
_HOW_TO_PROBE = ("quick", "strict", "diagnose", "explain", "seed")
_SHOWN_BY = {"labels-cross-boundary": "loss-crosses-boundary", "labels-on-padding": "loss-on-padding"}


def made_up_examples(lengths: Sequence[int] = LENGTHS, seed: int = 0) -> list[CollatorInput]:
    """Random tokens, each example with `input_ids`, `labels` and `attention_mask`."""
    draw = random.Random(seed)
    rows = [draw.choices(range(_FIRST_ID, _LAST_ID), k=length) for length in lengths]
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
    """`check` on what the collator makes of the examples. Their boundaries are found by their tokens.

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
        raise InputError("attn is for a twin. A model of your own keeps its backend.")
    examples = made_up_examples() if examples is None else list(examples)
    if len(examples) < 2 or not all(isinstance(each, Mapping) and "input_ids" in each for each in examples):
        raise InputError("examples must be two or more dicts, each with input_ids.")
    model = model if isinstance(model, nn.Module) else _twin(model, attn, images=_has_pictures(examples))
    with _as_under_the_trainer(model) if forward is None else nullcontext():
        return _check_collator(collator, model, examples, forward or {}, options)


def _has_pictures(examples: list[CollatorInput]) -> bool:
    return any(medium_of(key) for example in examples for key in example)


def _as_under_the_trainer(model: nn.Module) -> AbstractContextManager[None]:
    """Later Trainers write their own `use_cache` into the model's config. Earlier ones leave the cache on."""
    config = getattr(model, "config", None)
    if not hasattr(config, "__dict__") or not hasattr(TrainingArguments, "use_cache"):
        return nullcontext()
    return replaced(config, use_cache=TrainingArguments.use_cache)


def _check_collator(
    collator: Any, model: nn.Module, examples: list[CollatorInput], forward: Mapping[str, Any], options: dict[str, Any]
) -> Result:
    __tracebackhide__ = True
    rows = [flat_list(each["input_ids"]) for each in examples]
    made = collator(copy.deepcopy(examples))
    if not isinstance(made, Mapping):
        raise InputError(f"The collator returned {type(made).__name__}, not the forward's keyword arguments.")
    device = input_device(model)
    batch = {
        key: value.to(device) if isinstance(value, Tensor) else value for key, value in {**forward, **made}.items()
    }
    owner = _owner(batch, rows)
    if has_media(batch) or _has_pictures(examples):
        result = _check_with_pictures(model, batch, owner, examples, collator, dict(options))
    else:
        result = check(model, batch, owner, **options)
    if max(map(len, result.measures["lengths"])) < 2:
        raise IsolationError("The collator put one example in each row, so this test cannot fail.", result)
    if not result.status:
        result.measures["control"] = _control(model, batch, owner.clone(), result, options)
    return result


def _check_with_pictures(
    model: nn.Module, batch: dict[str, Any], owner: Tensor, examples: list[CollatorInput], collator: Any, options: Any
) -> Result:
    """`check`, with each image and clip owned by the example that it came from."""
    asked = Options(**{key: options.pop(key) for key in _HOW_TO_PROBE if key in options})
    name = options.pop("name", "batch")
    call = with_placeholders(new_call(model, batch, owner, **options))
    call, held = with_true_owners(call, examples, collated_alone(collator, examples))
    return check_call(model, call, name, asked, [held])


def _twin(source: Any, attn: str | None, *, images: bool) -> nn.Module:
    """It keeps its whole vocabulary, since a collator may add the model's own special tokens."""
    twin: nn.Module = tiny_twin(source, attn=attn, keep_vocabulary=True, images=images)
    return twin.train()


def _owner(batch: dict[str, Any], rows: list[list[int]]) -> Tensor:
    """Any token that no example holds was added by the collator: to open an example, close one, or pad."""
    ids = ids_of(batch)
    added = set(ids.flatten().tolist()) - {token for row in rows for token in row}
    firsts = {int(row[kept][0]) for row, kept in zip(ids, unmasked(batch, ids), strict=True) if kept.any()}
    bos = added & firsts
    pad = (added | {row[-1] for row in rows}) & set(ids[:, -1].tolist())
    owner = Provenance(list(map(tuple, rows)), len(rows), added, pad, added | pad | bos).owner_in(batch)
    if owner is None:
        raise InputError("The batch is not made of the examples' tokens, so their boundaries cannot be found.")
    return owner


def _control(model: nn.Module, batch: dict[str, Any], owner: Tensor, real: Result, options: Any) -> str:
    """The same batch is judged with its longest example cut in two. Nothing marks that boundary, so it must leak."""
    longest = torch.bincount(owner[owner >= 0]).argmax()
    places = (owner.flatten() == longest).nonzero()[:, 0]
    owner.view(-1)[places[len(places) // 2 :]] = owner.max() + 1
    control = check(model, batch, owner, **options | {"diagnose": False})
    if "crosses-boundary" not in control.codes:
        message = (
            f"The control gave {control.verdict}: a boundary that nothing marks must leak, or this test cannot fail."
        )
        raise IsolationError(message, real)
    return control.verdict


def not_accepted(result: Result, accept: Iterable[str]) -> list[str]:
    """The codes that keep this result from passing."""
    accepted = set(accept)
    unknown = sorted(accepted - CODES.keys())
    if unknown:
        raise InputError(f"There is no finding {unknown[0]!r}. docs/findings.md lists the codes.")
    for each in result.findings:
        if each.code in accepted and each.tried == "isolated":
            accepted |= _SYMPTOMS
        if each.code in accepted and each.code in _SHOWN_BY:
            accepted.add(_SHOWN_BY[each.code])
    against = [f.code for f in result.findings if f.severity == "error" or CODES[f.code].shows != "clean"]
    if result.status and not against:
        return [result.verdict]
    return [code for code in dict.fromkeys(against) if code not in accepted] if result.status else []
