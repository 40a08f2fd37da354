"""What can still be learnt when a pass does not fit in memory."""

import gc
from collections.abc import Callable, Iterator
from dataclasses import replace

from ..codes import finding
from ..evidence import Evidence
from ..measures import Measures, not_covered
from ..runtime.call import FEW, Call


def is_oom(evidence: Evidence) -> bool:
    return any(each.code == "out-of-memory" for each in evidence.findings)


def smaller_calls(call: Call) -> Iterator[Call]:
    """The first neighbours of the fullest row: half as many each time, down to two."""
    count = max(call.layout.examples_by_row)
    if call.layout.shape[0] == 1:
        count //= 2
    for size in sorted({max(count >> step, 2) for step in range(count.bit_length())} | {FEW, 2}, reverse=True):
        if size < call.layout.count and size <= max(count, 2):
            gc.collect()  # The failed pass's graph hangs on its traceback.
            yield call.on_few_examples(size)


def on_fewer_examples(call: Call, probe: Callable[[Call], list[Evidence]]) -> tuple[int, list[Evidence]]:
    """How many examples the largest pass that fits holds, and its evidence, cut loose from their layout."""
    for smaller in smaller_calls(call):
        if not any(map(is_oom, found := probe(smaller))):
            return smaller.layout.count, [replace(each, violations=(), measures=Measures()) for each in found]
    return 0, []


def told_as_smaller(evidence: Evidence, count: int) -> Evidence:
    message = f"The whole batch did not fit in memory, so the {evidence.probe} probe took {count} neighbours."
    gap = not_covered(f"the whole batch in the {evidence.probe} probe", message)
    findings = [*evidence.findings, finding("smaller-pass", message)]
    return replace(evidence, findings=findings, coverage=[*evidence.coverage, gap])
