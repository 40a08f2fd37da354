"""A batch that does not fit in memory: refusing it at once, or probing fewer of its examples.

If the graph does not fit, the gradient and parameter probes halve their neighbours until it does, and swap covers every
pair of the whole batch. If no forward pass fits either, only a fault among a few neighbours is a verdict.
"""

import gc
from collections.abc import Callable
from dataclasses import replace

from ..codes import finding
from ..evidence import Evidence, probe_in_words
from ..layout.layout import Layout
from ..measures import Measures, not_covered
from ..runtime import introspect
from ..runtime.call import FEW, Call
from ..runtime.memory import refuse_if_too_large
from .batch_audit import given_positions

_DENSE_BACKENDS = ("sdpa", "eager", "flex_attention")
#: A Boolean, and its copy as a half-precision number. No model needs less.
_BYTES_A_CELL = 3


def refuse_a_mask_that_cannot_fit(call: Call) -> None:
    """Raise `InputError` where the model would build a mask of every token by every token, and that cannot fit.

    A CPU does not refuse such memory. It swaps for minutes, or kills the process.
    """
    rows, width = call.layout.shape
    has_attention = introspect.setting(call.config, "num_attention_heads")
    if call.tokens.device.type != "cpu" or not has_attention or call.backend not in _DENSE_BACKENDS:
        return
    positions = given_positions(call)
    restarts = positions is not None and bool((positions.diff() != 1).any())
    if call.backend == "sdpa" and (not restarts or call.asks_for_cache):
        return
    needed = rows * width**2 * _BYTES_A_CELL
    what = f"The attention mask of {rows} row(s) of {width:,} tokens under {call.backend}"
    advice = (
        'Use attn="flash_attention_2", which builds no mask (on a CPU, a reference kernel runs in its place); or '
        "check a shorter row."
    )
    refuse_if_too_large(needed, call.tokens.device, what, advice)


def is_oom(evidence: Evidence) -> bool:
    return any(reason.code == "out-of-memory" for reason in evidence.findings)


def on_fewer_examples(call: Call, probe: Callable[[Call], list[Evidence]]) -> tuple[int, list[Evidence]]:
    """Probe the most neighbours that fit. Return their number, and the evidence less what refers to their layout."""
    for count in _smaller_counts(call.layout):
        gc.collect()  # The failed pass's graph hangs on its traceback.
        smaller = call.on_few_examples(count)
        evidence = probe(smaller)
        if not any(map(is_oom, evidence)):
            return smaller.layout.count, [replace(item, violations=(), measures=Measures()) for item in evidence]
    return 0, []


def _smaller_counts(layout: Layout) -> list[int]:
    """Return how many examples of the fullest row to try: half as many each time, down to two."""
    most = max(layout.examples_by_row)
    if layout.shape[0] == 1:
        most //= 2
    halves = {max(most >> step, 2) for step in range(most.bit_length())}
    counts = sorted(halves | {FEW, 2}, reverse=True)
    return [count for count in counts if count < layout.count and count <= max(most, 2)]


def with_fewer_noted(evidence: Evidence, count: int) -> Evidence:
    """Add to the evidence that it speaks for only `count` examples."""
    test = probe_in_words(evidence.probe)
    message = f"The whole batch did not fit in memory, so {test} ran on {count} neighbouring examples."
    gap = not_covered(f"the whole batch in {test}", message)
    findings = [*evidence.findings, finding("smaller-pass", message)]
    return replace(evidence, findings=findings, coverage=[*evidence.coverage, gap])
