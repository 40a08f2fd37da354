"""One row of examples, packed in each mode and checked."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from math import exp
from typing import Any

from torch import nn

from ..checks.decide import apply_strict
from ..checks.options import Options
from ..codes import finding
from ..dataset import crafted
from ..dataset.examples import within_vocabulary
from ..dataset.source import Source, read_examples
from ..diagnosis.examine import SurveyCache
from ..diagnosis.speeding import sped_up
from ..diagnosis.step import Step, StepCall, judge_step
from ..errors import InputError, require_flags
from ..layout.layout import MAX_TOKENS, within_limits
from ..layout.mode_names import MODES, TREE
from ..layout.tree import tree_of
from ..models.loading import environment
from ..models.twins import shrink_config, tiny
from ..progress import Agenda, found
from ..results import Report, Result, Verdict, warn_of_gaps
from ..runtime import introspect
from .survey_row import SurveyRow

#: With real data and no size given: few enough tokens for nine modes in a couple of minutes on a CPU.
DATA_EXAMPLES = 3
DATA_LENGTH = 256
#: By default, the crafted tree grows to pass a window of up to this many tokens.
LONGEST_WINDOW = 1024
#: The tree's own tokens before a window's edge: its prompt, and the start of each answer.
_BEFORE_THE_EDGE = 13
_NOT_CAUSAL = (
    "Only a causal decoder can share a prefix. In this model, a prefix depends on what follows it, or on a source."
)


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
    _refuse_past_context(length or 0, context)
    if data is not None and not examples and not length:
        examples = DATA_EXAMPLES
        length = min(DATA_LENGTH, context or DATA_LENGTH)
    supply = _supply(config, tokenizer, data, seed)
    if data is None and length:
        row = crafted.fill_with_long_examples(supply, examples, length, introspect.thresholds(config).values())
    else:
        row = crafted.fill_row(supply, examples or (None if length else len(tiny.LENGTHS)), length)
    _refuse_past_context(sum(map(len, row)), context)
    within_limits(tokens=sum(map(len, row)), examples=len(row))
    return row


def choose_tree(
    config: Any, tokenizer: Any, *, data: Source | None = None, length: int | None = None, seed: int = 0
) -> list[list[int]]:
    """Return the examples of the crafted tree. Without a `length`, it passes the model's windows that are in reach."""
    within_limits(tokens=length or 0)
    context = introspect.context_length(config)
    _refuse_past_context(length or 0, context)
    longest = length or min(context or MAX_TOKENS, LONGEST_WINDOW + crafted.TREE_TOKENS)
    limits = [size - _BEFORE_THE_EDGE for size in introspect.thresholds(config).values()]
    window = max([0, *(size for size in limits if size + crafted.TREE_TOKENS <= longest)])
    length = length or min(window + crafted.TREE_TOKENS, longest)
    return crafted.crafted_tree(_supply(config, tokenizer, data, seed), length, window=window)


def _refuse_past_context(size: int, context: int | None) -> None:
    if context and size > context:
        raise InputError(
            f"A row of {size:,} tokens is past the model's context of {context:,}. Pass --length {context} or less."
        )


def _supply(config: Any, tokenizer: Any, data: Source | None, seed: int) -> Iterator[list[int]]:
    vocabulary = introspect.setting(config, "vocab_size")
    if data is not None:
        return (example.ids for example in within_vocabulary(read_examples(data, tokenizer, chunk=32), vocabulary))
    if tokenizer is not None:
        return crafted.crafted(tokenizer)
    special = introspect.token_ids(config)
    return crafted.random_examples(tiny.LENGTHS, min(vocabulary or 256, shrink_config.VOCABULARY), special, seed)


def survey(
    model: Any,
    tokenizer: Any = None,
    *,
    examples: Sequence[list[int]] | None = None,
    tree_examples: Sequence[list[int]] | None = None,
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

    The mode "tree" takes `tree_examples`, or else `examples`, or else a crafted tree. It holds text alone.
    """
    options = Options(quick=quick, strict=strict, explain=explain, try_fixes=try_fixes, seed=seed)
    core = introspect.find_core(model) if isinstance(model, nn.Module) else None
    if core is None:
        raise InputError(f"survey takes a transformers model, not {type(model).__name__}. Use check for any other.")
    require_flags(images=images)
    images = not examples if images is None else images
    modes = list(dict.fromkeys(modes))
    tree = None
    if TREE in modes:
        tree_examples = tree_examples or examples or choose_tree(core.config, tokenizer, seed=seed)
        tree = SurveyRow(model, tokenizer, _sharing_a_prefix(tree_examples), images=False)
    examples = examples or choose_examples(core.config, tokenizer, seed=seed)
    fact = tokenizer and not core.config.is_encoder_decoder and crafted.planted_fact(tokenizer, examples)
    row = SurveyRow(model, tokenizer, examples, images=images and modes != [TREE])

    batches: dict[str, Any] = {}
    if modes != [TREE]:
        batches["layout"] = [[len(example) for example in row.examples]]
    if tree is not None:
        batches["tree"] = {"examples": len(tree.examples), "tokens": len(tree_of(tree.examples)[0])}

    def announce(result: Result) -> None:
        result = apply_strict(result) if strict else result
        on_verdict(result.name, result.verdict)
        if not result.status:
            found(result)

    cache = SurveyCache(on_result=announce)
    results: dict[str, Result] = {}

    def judge(mode: str) -> Result:
        if mode == TREE and (core.config.is_encoder_decoder or introspect.declared_causal(core) is False):
            refusal = Result(mode, "unsupported", [finding("model-refused", _NOT_CAUSAL)])
            announce(refusal)
            return refusal
        own_row = tree if tree is not None and mode == TREE else row
        call = own_row.call(mode)
        # The report shows token attributions for the first mode that has a leak.
        earlier = [results[name] for name in modes[: modes.index(mode)] if name in results]
        has_attributions = any("attributions" in result.evidence for result in earlier)
        step = Step(mode, [StepCall(call, known=list(own_row.remarks(call)), trains_returned_loss=False)])
        asked = replace(options, attributes=not has_attributions)
        result = sped_up(lambda: judge_step(step, asked, cache), [model], call.layout.size)
        if fact and mode != TREE:
            _add_planted_fact(result, fact, len(row.examples[fact.example]) - len(examples[fact.example]))
        return result

    # The likely fixes go first, so that trying them later costs nothing.
    order = sorted(modes, key=lambda mode: mode not in ("position-ids", "varlen", "block-mask"))
    stages = {mode: f"probing {mode} ({number} of {len(modes)})" for number, mode in enumerate(order, 1)}
    with Agenda(dict.fromkeys(stages.values(), 1)) as agenda:
        agenda.keep_results("leak", lambda: environment(model, seed=seed, **batches), modes)
        for mode, stage in stages.items():
            progress(stage)
            agenda.begin(stage)
            results[mode] = judge(mode)
            found(results[mode])
    warn_of_gaps(results.values())
    return Report(environment(model, seed=seed, **batches), [results[mode] for mode in modes])


def _sharing_a_prefix(examples: Sequence[list[int]]) -> Sequence[list[int]]:
    """Return the examples, or raise if their tree has no fork. It would pass for a flat pack, and show nothing."""
    _, paths = tree_of(examples)
    steps = {step for path in paths for step in pairwise(path)}
    if len(steps) == len({parent for parent, _ in steps}):
        raise InputError(
            'The mode "tree" needs two examples that share a prefix and then part. '
            "Pass such tree_examples, or no examples for a crafted tree."
        )
    return examples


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
