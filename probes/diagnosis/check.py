"""`check` and `assert_isolated`: from a model and a batch to a result."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import nn

from ..checks.label_audit import audit_token_count
from ..checks.oom_fallback import refuse_a_mask_that_cannot_fit
from ..checks.options import Options
from ..errors import InputError
from ..evidence import Evidence
from ..layout.layout import Lengths
from ..results import IsolationError, Result, warn_of_gaps
from ..runtime.build_call import new_call
from ..runtime.call import Call, Forward
from ..runtime.media.find_placeholders import with_placeholders
from .speeding import sped_up
from .step import Step, StepCall, all_ranks_together, judge_step


def check(
    model: nn.Module,
    batch: Mapping[str, Any],
    lengths: Lengths,
    *,
    causal: bool | None = None,
    embedding: nn.Module | str | None = None,
    call: Forward | None = None,
    tokenizer: Any = None,
    keep_tokens: Iterable[int] = (),
    owners: Mapping[str, Any] | None = None,
    decoder_lengths: Lengths | None = None,
    quick: bool = False,
    strict: bool = False,
    diagnose: bool = True,
    explain: bool = False,
    seed: int = 0,
    name: str = "batch",
) -> Result:
    """Can one example of this batch affect another, on this model as it stands?

    An `isolated` that leaves something out comes with a `CoverageWarning` that names it.

    Every float tensor or array that the model returns is tested, in any nest of containers, apart from a cache. An
    entry for a token or an example must depend on that example alone. A log-probability may also read the id that it
    scores. One entry for a row of several examples `differs` if it is the main output (`logits`, `score` or `reward`,
    else the first that is no loss), and is otherwise not covered. An input with an entry per token or per example goes
    with its example, on trust.

    The batch is taken for a whole step: if `num_items_in_batch` counts other batches too, leave it out or use
    `capture`. It may hold 1,048,576 tokens and 32,768 examples. Hooks, gradients, buffers, attributes and the random
    state are left as found. A parameter that the forward itself overwrites is not put back.

    Args:
        batch: the forward's keyword arguments, as they are.
        lengths: each row's example lengths, such as [[9, 6, 11], [4, 12]]; a flat list is one row, and
            tokens past the sum are padding. Or a [rows, tokens] tensor of example numbers, -1 for padding.
        causal: whether later tokens must stay unseen. By default, what the head and config declare.
        embedding: the module that embeds the tokens, or its name, if the model does not declare one.
        call: `call(model, batch)` in place of `model(**batch)`. Every tensor that it returns is probed.
        tokenizer: gives the special tokens, and the text for the figures.
        keep_tokens: further ids that swap must leave in place.
        owners: for an input such as `pixel_values`, the example of each entry along its first axis, counted from 0;
            or "shared". By default an image or a clip belongs to the example whose placeholder tokens it fills.
        decoder_lengths: for an encoder-decoder, the targets' lengths; `lengths` are then the sources'. By default the
            same, where the two have one shape.
        quick: test neighbours only. The result lists what was skipped.
        strict: swap every pair whatever it costs, and give `inconclusive` if anything is not covered.
        diagnose: on a bad verdict, find the pairs, the modules and the cause, and try the fix.
        explain: also gather attention maps and influence, for the figures.
    """
    if not isinstance(name, str):
        raise InputError(f"name must be text, not {name!r}.")
    options = Options(quick=quick, strict=strict, diagnose=diagnose, explain=explain, seed=seed)
    model_call = new_call(
        model,
        batch,
        lengths,
        causal=causal,
        embedding=embedding,
        call=call,
        tokenizer=tokenizer,
        keep_tokens=keep_tokens,
        owners=owners,
        decoder_lengths=decoder_lengths,
    )
    refuse_a_mask_that_cannot_fit(model_call)
    return check_call(model, with_placeholders(model_call), name, options)


def check_call(model: nn.Module, call: Call, name: str, options: Options, known: Sequence[Evidence] = ()) -> Result:
    token_count = Evidence.from_findings("audit", audit_token_count(call, whole_step=True))
    step = Step(name, [StepCall(call)], known=[*known, token_count])
    judge = partial(all_ranks_together, model, name, partial(judge_step, step, options))
    result = sped_up(judge, [model], call.layout.size)
    warn_of_gaps([result])
    return result


def assert_isolated(
    model: nn.Module, batch: Mapping[str, Any], lengths: Lengths, *, strict: bool = False, **options: Any
) -> Result:
    """Raise `IsolationError`, an AssertionError, unless `check` gives `isolated` with no error among its findings."""
    __tracebackhide__ = True
    result = check(model, batch, lengths, strict=strict, **options)
    if result.status:
        raise IsolationError(f"Packed examples are not shown to be isolated.\n{result!r}", result)
    return result
