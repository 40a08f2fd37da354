"""`check_step`: the verdict on a training step of one's own, with no lengths, batch keys or adapter."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import nn

from ...checks.options import Options
from ...errors import InputError
from ...results import Result, warn_of_gaps
from ...runtime.build_call import checked_token_ids, named_module
from .examples import Groups
from .judge import judge_outside
from .stepper import UserStep


def check_step(
    model: nn.Module,
    step: UserStep,
    examples: Sequence[Any],
    *,
    unpacked: UserStep | None = None,
    groups: Groups | None = None,
    embedding: nn.Module | str | None = None,
    strict: bool = False,
    causal: bool | None = None,
    keep_tokens: Iterable[int] = (),
    quick: bool = False,
    diagnose: bool = True,
    explain: bool = True,
    seed: int = 0,
    name: str = "step",
) -> Result:
    """Can one of these examples affect another in your own step, or be trained otherwise than it is alone?

    The step is run about a dozen times, with other tokens and on some of the examples. The weights, their gradients
    and the random state are left as found. On several ranks, each must call this with the same examples.

    After `backward` the step finds gradients of 0, so clipping does nothing. An example that the packer cuts at the end
    of a row cannot be compared with itself alone, and the result names it.

    Args:
        step: `step(examples)` packs a list like `examples` and runs the model. It calls `backward`, or returns the
            loss. It steps no optimizer.
        examples: lists of token ids, or dicts with `input_ids`. Labels that repeat the ids are changed with them.
        unpacked: the same step without packing, to compare with in place of each example alone.
        groups: the examples that the loss couples on purpose: a size such as 2, a label for each example such as
            [0, 0, 1, 1], or their indices such as [[0, 1], [2, 3]].
        embedding: the module that embeds the tokens, or its name, if the model does not declare one.
        strict: run every example alone, and give `inconclusive` if anything is not covered.
        causal: whether later tokens must stay unseen. By default, what the config declares or the loss shows.
        keep_tokens: ids that the step looks for, and that must stay in place. The config's special ids are kept, and
            so are those that all the examples hold.
        quick: test neighbours only.
        diagnose: on a fault, find the modules and the cause, and try the fix.
        explain: on a fault, also gather the figures. The result then holds the examples' tokens.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    if not callable(step) or not (unpacked is None or callable(unpacked)):
        raise InputError("step and unpacked must be functions that take a list of examples.")
    if isinstance(examples, str | Mapping) or not hasattr(examples, "__len__") or not len(examples):
        raise InputError("examples must be a list of token lists, or of dicts with input_ids.")
    if not isinstance(name, str):
        raise InputError(f"name must be text, not {name!r}.")
    if embedding is not None:
        embedding = named_module(embedding, {module: path for path, module in model.named_modules()})
    result = judge_outside(
        model,
        step,
        examples,
        Options(quick=quick, strict=strict, diagnose=diagnose, explain=explain, seed=seed, causal=causal),
        name=name,
        groups=groups,
        unpacked=unpacked,
        embedding=embedding,
        keep_tokens=checked_token_ids(keep_tokens),
    )
    warn_of_gaps([result])
    return result
