"""The first probe: make the call, and account for every tensor that comes out of it."""

import re
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from ..codes import finding
from ..evidence import Evidence, Violation
from ..layout.ports import Port
from ..layout.roles import loss_path
from ..measures import END_OF_FORWARD, THE_LOSS, Coverage, KeyedPart, Measures, not_covered, probed, stand_in
from ..runtime.kernels import is_compiled_kernel, reference_kernel_entry
from ..runtime.outputs import Output, open_call
from ..runtime.runner import Runner
from ..runtime.torch_kernels import stand_ins_used
from .attention_calls import FutureCells, WatchAttention
from .cuts import cuts_for
from .probe import ProbeState
from .tracing import makers_of_nan

LOSS_NOT_COVERED = not_covered(THE_LOSS, "It is computed outside the model, so only the labels were checked.")
_RETURN_TOKENS = "Give probes.check a call= that returns one vector per token."


def run(state: ProbeState) -> Iterator[Evidence]:
    runner = state.runner
    call = state.call
    future_cells = FutureCells(state.layout)
    watchers = [WatchAttention(call, future_cells)] if call.causal else []
    with stand_ins_used() as kernels:
        first_pass, outputs = open_call(runner, watchers, graph=state.graph_fits)
    for kernel in sorted(kernels):
        entry = reference_kernel_entry(kernel)
        yield Evidence.from_findings("set-up", [finding("stand-in", f"Probed with {entry['note']}.")], coverage=[entry])
    yield _account_for(runner, outputs, pooled_elsewhere=state.options.pooled_elsewhere)
    state.cuts = cuts_for(runner, state.effort, future_cells)
    if not runner.ports:
        return
    if runner.noise.drawn and is_compiled_kernel(call.backend, call.tokens.device):
        note = f"a reference kernel where dropout had to be frozen, which compiled {call.backend} does not allow"
        yield Evidence.from_findings("set-up", coverage=[stand_in(f"the {call.backend} kernel", note)])
    state.with_graph = first_pass if state.graph_fits else None
    state.packed = first_pass.detached()
    state.is_finite = state.packed.is_finite()
    if not state.is_finite:
        message = "The outputs hold NaN or infinity. Training on this batch would too."
        violation = Violation("non-finite", state.layout.real, torch.zeros(state.layout.shape), first_pass.conditions)
        yield Evidence.from_findings("outputs", [finding("non-finite", message)], violations=[violation])


def locate(runner: Runner, violations: Sequence[Violation]) -> set[nn.Module]:
    return makers_of_nan(runner, violations[0].conditions)


def _account_for(runner: Runner, outputs: list[Output], *, pooled_elsewhere: bool) -> Evidence:
    call = runner.call
    findings = []
    loss = loss_path({output.port.path: output.shape for output in outputs if output.is_float}, call.batch)
    # A model that takes a dict may hand the same dict back, with its ids and offsets still in it.
    results = [output for output in outputs if output.is_float or output.port.path not in call.batch]
    coverage = [entry for output in results for entry in _coverage(output, loss)]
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
        coverage.append(probed("the backbone and the modules above it", "The model itself returns nothing per token."))
        has_own_code = call.model is not call.core and not hasattr(call.model, "peft_config")
        if has_own_code and not any(output.port.has_owners for output in outputs):
            message = "The model returns nothing per token, so the last steps of its own forward were not probed."
            findings.append(finding("head-not-probed", message, fix=_RETURN_TOKENS))
            coverage.append(not_covered(END_OF_FORWARD, message))
    if runner.unbuilt:
        used = "the head's input in place of the logits, since the head is linear and nothing after it mixes tokens"
        coverage.append(stand_in("the head", used))
    measures = Measures(returns_loss=LOSS_NOT_COVERED in coverage)
    return Evidence.from_findings("outputs", findings, measures=measures, coverage=coverage)


def _main_output(runner: Runner, outputs: list[Output]) -> Output | None:
    """Return the logits, or what is named as a score, or else the first output that is no loss."""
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


def _coverage(output: Output, loss: str | None) -> Iterator[Coverage]:
    port = output.port
    name = _name(port)
    if not port.has_owners and not port.path.startswith("["):
        name = re.sub(r"\[\d+\]", "[*]", name)  # One line for a list with a tensor for each layer.
    if output.of_aux_inputs:
        yield probed(
            name.partition(".")[0], "It is computed before the tokens come in, and was probed where they read it."
        )
    elif port.ahead:
        yield probed(name, "Each entry scores a later token, whose id it may read.")
        if output.scores_across:
            note = "It scores a token of the next example, so the loss must leave it out."
            yield not_covered(KeyedPart("output", f"the entry of {name} at each boundary"), note)
    elif port.has_owners:
        yield probed(name, f"One entry for each {port.unit}.")
        if output.may_see_ahead:
            note = (
                "It is shorter than the row, and its entries depend on later tokens. That is right if it leaves out "
                "the first token."
            )
            yield not_covered(f"whether {name} sees the next token", note)
    elif port.path == loss:
        yield LOSS_NOT_COVERED
    else:
        yield not_covered(KeyedPart("output", name), _why_it_has_no_owner(output))


def _why_it_has_no_owner(output: Output) -> str:
    if _is_loss(output):
        return "It is one result for the whole batch, so it belongs to no example."
    if not output.is_float:
        return "It holds whole numbers, which take no gradient."
    if output.port.unit == "row":
        return "It has one entry for a row of several examples. Do not train on it."
    return f"Its shape, {list(output.shape)}, matches neither the tokens nor the examples."
