"""One row of examples, packed in each mode and checked."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from math import exp
from typing import Any

from torch import nn

from ..checks.decide import apply_strict
from ..checks.options import Options
from ..dataset import crafted
from ..dataset.examples import within_vocabulary
from ..dataset.source import Source, read_examples
from ..diagnosis.examine import SurveyCache
from ..diagnosis.step import Step, StepCall, judge_step
from ..errors import InputError, require_flags
from ..layout.layout import within_limits
from ..layout.mode_names import MODES
from ..models.loading import environment
from ..models.twins import shrink_config, tiny
from ..results import Report, Result, Verdict, warn_of_gaps
from ..runtime import introspect
from .survey_row import SurveyRow

#: With real data and no size given: few enough tokens for nine modes in a couple of minutes on a CPU.
DATA_EXAMPLES = 3
DATA_LENGTH = 256


def choose_examples(
    config: Any,
    tokenizer: Any,
    *,
    data: Source | None = None,
    examples: int | None = None,
    length: int | None = None,
    seed: int = 0,
) -> list[list[int]]:
    """Return the first examples of `data`, else the crafted ones, else random ids. It needs no weights."""
    within_limits(tokens=length or 0, examples=examples or 0)
    context = introspect.context_length(config)
    vocabulary = introspect.setting(config, "vocab_size")

    def refuse_past_context(size: int) -> None:
        if context and size > context:
            raise InputError(
                f"A row of {size:,} tokens is past the model's context of {context:,}. Pass --length {context} or less."
            )

    refuse_past_context(length or 0)
    supply: Iterator[list[int]]
    if data is not None:
        supply = (example.ids for example in within_vocabulary(read_examples(data, tokenizer, chunk=32), vocabulary))
        if not examples and not length:
            examples = DATA_EXAMPLES
            length = min(DATA_LENGTH, context or DATA_LENGTH)
    elif tokenizer is not None:
        supply = crafted.crafted(tokenizer)
    else:
        special = introspect.token_ids(config)
        supply = crafted.random_examples(tiny.LENGTHS, min(vocabulary or 256, shrink_config.VOCABULARY), special, seed)
    row = crafted.fill_row(supply, examples or (None if length else len(tiny.LENGTHS)), length)
    refuse_past_context(sum(map(len, row)))
    within_limits(tokens=sum(map(len, row)), examples=len(row))
    return row


def survey(
    model: Any,
    tokenizer: Any = None,
    *,
    examples: Sequence[list[int]] | None = None,
    modes: Iterable[str] = MODES,
    quick: bool = False,
    strict: bool = False,
    explain: bool = True,
    try_fixes: bool = True,
    seed: int = 0,
    images: bool | None = None,
    progress: Callable[[str], None] = lambda message: None,
    on_verdict: Callable[[str, Verdict], None] = lambda mode, verdict: None,
) -> Report:
    """Check each mode on one row of tokenized `examples`: by default, the crafted ones.

    With `images`, a model that takes pictures gets some drawn into the first examples. By default the crafted ones do.
    Every mode is probed. Those that leak alike share their diagnosis, unless `strict`. `on_verdict(mode, verdict)` is
    called as each becomes known.
    """
    options = Options(quick=quick, strict=strict, explain=explain, try_fixes=try_fixes, seed=seed)
    core = introspect.find_core(model) if isinstance(model, nn.Module) else None
    if core is None:
        raise InputError(f"survey takes a transformers model, not {type(model).__name__}. Use check for any other.")
    require_flags(images=images)
    images = not examples if images is None else images
    examples = examples or choose_examples(core.config, tokenizer, seed=seed)
    fact = tokenizer and not core.config.is_encoder_decoder and crafted.planted_fact(tokenizer, examples)
    row = SurveyRow(model, tokenizer, examples, images=images)
    modes = list(dict.fromkeys(modes))

    def announce(result: Result) -> None:
        on_verdict(result.name, apply_strict(result).verdict if strict else result.verdict)

    cache = SurveyCache(on_result=announce)
    results: dict[str, Result] = {}
    # The likely fixes go first, so that trying them later costs nothing.
    for mode in sorted(modes, key=lambda mode: mode not in ("position-ids", "varlen", "block-mask")):
        progress(f"probing {mode} ({len(results) + 1} of {len(modes)})")
        call = row.call(mode)
        # The report shows token attributions for the first mode that has a leak.
        earlier = [results[name] for name in modes[: modes.index(mode)] if name in results]
        has_attributions = any("attributions" in result.evidence for result in earlier)
        asked = replace(options, attributes=not has_attributions)
        step = Step(mode, [StepCall(call, known=list(row.remarks(call)), trains_returned_loss=False)])
        results[mode] = judge_step(step, asked, cache)
        if fact:
            _add_planted_fact(results[mode], fact, len(row.examples[fact.example]) - len(examples[fact.example]))
    warn_of_gaps(results.values())
    layout = [[len(example) for example in row.examples]]
    return Report(environment(model, seed=seed, layout=layout), [results[mode] for mode in modes])


def _add_planted_fact(result: Result, fact: crafted.PlantedFact, later: int) -> None:
    """Measure how likely the planted fact's answer is, packed and alone. Images have put it `later` tokens on."""
    answer = slice(fact.start + later - 1, fact.end + later - 1)
    losses = result.evidence.get("losses", {}).get(str(fact.example + 1))
    if losses:
        chances = {how: exp(-sum(values[answer])) for how, values in losses.items()}
        result.measures["planted_fact"] = {
            "question": crafted.QUESTION,
            "answer": crafted.ANSWER.strip(),
            **chances,
        }
