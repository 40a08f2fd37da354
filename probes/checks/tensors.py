"""Accounting for every tensor that goes into a call or comes out of it."""

import re
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..codes import finding
from ..errors import out_of_memory, quote
from ..evidence import Evidence, numbered
from ..layout.media.aux_inputs import MEDIA
from ..layout.modes import Batch
from ..layout.ports import Port
from ..layout.pytrees import is_cache, tensors_in
from ..layout.roles import loss_path, role
from ..layout.unpack import packing_arguments
from ..measures import THE_LOSS, Coverage, Measures, not_covered, probed, stand_in
from ..runtime.outputs import Output
from ..runtime.passes import Pass
from ..runtime.rounding import DIFFERENT
from ..runtime.runner import Runner
from ..runtime.swaps import other_values

LOSS = not_covered(THE_LOSS, "It is worked out elsewhere, so only its labels are audited.", key="loss")
_RETURN_TOKENS = "Give probes.check a call= that returns one vector a token."


def account_for_outputs(runner: Runner, outputs: list[Output], *, pooled_elsewhere: bool) -> Evidence:
    call = runner.call
    findings = []
    loss = loss_path({output.port.path: output.shape for output in outputs if output.is_float}, call.batch)
    # A model that takes a dict may hand the same dict back, with its ids and offsets still in it.
    results = [output for output in outputs if output.is_float or output.port.path not in call.batch]
    coverage = [entry for output in results for entry in _output_coverage(output, loss)]
    main = _main_output(runner, outputs)
    if main is not None and main.port.unit == "row" and not pooled_elsewhere:
        message = (
            f"The model gives one result for each row ({_name(main.port)}), but a row "
            f"holds up to {max(call.layout.examples_by_row)} examples. Alone, each would get its own."
        )
        fix = "Pool at the end of each example, or put one example in each row."
        findings.append(finding("one-output-a-row", message, fix=fix))
    elif not runner.ports:
        message = "The model returns nothing for each token or example. Give probes.check a call= that does."
        findings.append(finding("no-token-output", message))
    if runner.watched:
        coverage.append(probed("the backbone and the modules above it", "The model itself returns too little."))
        own_code = call.model is not call.core and not hasattr(call.model, "peft_config")
        if own_code and not any(output.port.has_owners for output in outputs):
            message = "The model returns nothing for each token, so what its own forward does last was not probed."
            findings.append(finding("head-not-probed", message, fix=_RETURN_TOKENS))
            coverage.append(not_covered("the end of the model's forward", message, key="end-of-forward"))
    if runner.unbuilt:
        coverage.append(
            stand_in("the head", "its input in place of the logits, as it is linear and nothing mixes them")
        )
    return Evidence.from_findings(
        "outputs", findings, measures=Measures(returns_loss=LOSS in coverage), coverage=coverage
    )


def _main_output(runner: Runner, outputs: list[Output]) -> Output | None:
    """The logits, or what is named as a score; else the first output that is no loss."""
    results = [output for output in outputs if output.is_float and not _is_loss(output) and not output.of_aux_inputs]
    by_token = [output for output in results if output.port.by_token]
    logits = [output for output in by_token if output.port.path in runner.unbuilt or output.port.path == "logits"]
    named = logits or [output for output in results if re.fullmatch("logits|scores?|rewards?", output.port.path)]
    if named:
        return named[0]
    if by_token and results[0].port.path == "[0]" and len(results[0].shape) == 1:
        return by_token[0]  # A tuple that begins with each row's loss.
    return next(iter(results), None)


def _name(port: Port) -> str:
    return f"output{port.path}" if port.path[:1] in ("", "[") else f"output {port.path}"


def _is_loss(output: Output) -> bool:
    return output.is_float and (not output.shape or ("loss" in output.port.path and not output.port.has_owners))


def _output_coverage(output: Output, loss: str | None) -> Iterator[Coverage]:
    port = output.port
    name = _name(port)
    if not port.has_owners and not port.path.startswith("["):
        name = re.sub(r"\[\d+\]", "[*]", name)  # One line for a list with a tensor for each layer.
    if output.of_aux_inputs:
        yield probed(name.partition(".")[0], "It is made before the tokens come in, and probed where they read it.")
    elif port.ahead:
        yield probed(name, "Each entry scores a later token, whose id it may read.")
        if output.scores_across:
            note = "It scores a token of the next example, so the loss must leave it out."
            yield not_covered(f"the entry of {name} at each boundary", note, key="output")
    elif port.has_owners:
        yield probed(name, f"One entry for each {port.unit}.")
        if output.may_see_ahead:
            note = "It is short of the row, and its entries read later tokens. That is right if it lacks the first."
            yield not_covered(f"whether {name} sees the next token", note)
    elif port.path == loss:
        yield LOSS
    elif _is_loss(output):
        yield not_covered(name, "It is one result for the whole batch, so it belongs to no example.", key="output")
    elif not output.is_float:
        yield not_covered(name, "It holds whole numbers, which take no gradient.", key="output")
    elif port.unit == "row":
        yield not_covered(name, "It has one entry for a row of several examples. Do not train on it.", key="output")
    else:
        yield not_covered(
            name, f"Its shape, {list(output.shape)}, matches neither the tokens nor the examples.", key="output"
        )


def account_for_inputs(runner: Runner, packed: Pass, floor: float) -> Evidence:
    """`floor` is how far outputs move with no cause."""
    call = runner.call
    findings = []
    coverage = []
    marks = packing_arguments(call.batch, call.layout).marks
    for key, ports in call.inputs.items():
        name = f"input {key}"
        kind = role(key, call.batch[key], call.layout)
        tensors = tensors_in(call.batch[key]).values()
        if is_cache(call.batch[key]):
            coverage.append(not_covered(name, "Nothing says which example owns what the cache holds."))
        if not ports or all(tensor.numel() <= 1 for tensor in tensors):
            continue  # A setting, which is the same for every example.
        if key in call.layout.aux_inputs:
            coverage.append(_side_coverage(runner, packed, key, floor))
        elif key in runner.swaps.others:
            coverage.append(probed(name, "Changed for some examples, while the others were watched."))
        elif kind == "labels":
            coverage.append(LOSS)
        elif kind or key == "attention_mask" or key in marks:
            coverage.append(probed(name, "It marks the boundaries, and was passed as it is."))
        elif all(port.has_owners for port in ports):
            coverage.append(probed(name, "Each example's part was taken on trust, and went into its solo run."))
        else:
            reached, note = _reach(runner, packed, key, floor)
            coverage.append(not_covered(name, note))
            if len(reached) > 1:
                owners = f"owners={{{key!r}: each entry's example number}}"
                fix = f"Give probes.check or probes.capture {owners}, or 'shared' there if all may read it."
                findings.append(finding("input-without-owner", note, fix=fix))
    return Evidence.from_findings("inputs", findings, coverage=coverage)


def _side_coverage(runner: Runner, packed: Pass, key: str, floor: float) -> Coverage:
    """The control for a side input: changing it must move the examples that own it."""
    layout = runner.call.layout
    name = f"input {key}"
    aux = layout.aux_inputs[key]
    if aux.form == "shared":
        return probed(name, "Every example may read all of it, as owners= says, and got it in its solo run.")
    if not aux.is_content:
        return probed(name, "It describes another input, and each example's part went into its solo run.")
    moved = _moved(runner, packed, runner.swaps.aux_inputs(layout.real, [key]), floor)
    unmoved = sorted(set(aux.owner[aux.owner >= 0].tolist()) - set(moved))
    if unmoved:
        return not_covered(name, f"Changing it moves no output of {numbered(unmoved)}, so a mix-up might not show.")
    how = "as stated" if aux.is_stated else "by the placeholders" if aux.medium in MEDIA else "by their place"
    return probed(name, f"Its entries have owners {how}, and were changed with their tokens.")


def _moved(runner: Runner, packed: Pass, batch: Batch, floor: float) -> list[int]:
    """The examples whose outputs are others under this batch."""
    before, after = (runner.forward(given, conditions=packed.conditions) for given in (runner.call.batch, batch))
    moved = runner.call.layout.per_example(runner.output_diff(after, before).nan_to_num(1), "amax")
    return (moved > DIFFERENT * floor).nonzero()[:, 0].tolist()


def _reach(runner: Runner, packed: Pass, key: str, floor: float) -> tuple[list[int], str]:
    """The examples whose outputs move with an input that has no owner, and a sentence that says so."""
    call = runner.call
    generator = torch.Generator().manual_seed(runner.seed)
    if not any(tensor.is_floating_point() for tensor in tensors_in(call.batch[key]).values()):
        return [], f"Nothing says which example owns {key}."

    def changed(tensor: Tensor) -> Tensor:
        return other_values(tensor, generator) if tensor.is_floating_point() else tensor

    batch = {**call.batch, key: tree_map_only(Tensor, changed, call.batch[key])}
    try:
        reached = _moved(runner, packed, batch, floor)
    except Exception as error:
        if out_of_memory(error):
            raise
        return [], f"Nothing says which example owns {key}, and other values for it were refused. {quote(error)}"
    where = numbered(reached) if reached else "no output that was probed"
    return reached, f"{key} reaches {where}, and nothing says which example owns it."
