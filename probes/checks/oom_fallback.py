"""Probing fewer examples, when a pass over the whole batch runs out of memory."""

import gc
from collections.abc import Callable
from dataclasses import replace

from ..codes import finding
from ..evidence import Evidence
from ..layout.layout import Layout
from ..measures import Measures, not_covered
from ..runtime.call import FEW, Call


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
    message = f"The whole batch did not fit in memory, so the {evidence.probe} probe took {count} neighbours."
    gap = not_covered(f"the whole batch in the {evidence.probe} probe", message)
    findings = [*evidence.findings, finding("smaller-pass", message)]
    return replace(evidence, findings=findings, coverage=[*evidence.coverage, gap])
