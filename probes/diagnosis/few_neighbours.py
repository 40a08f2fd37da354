"""A short way to a fault in a very long row.

Where examples see each other, attention costs the square of the whole row, and a CPU takes many minutes over it. A
fault among a few neighbours is a fault. That they have none says nothing, so a pass always comes from the whole batch.
"""

from dataclasses import replace

from ..checks.loop import differs_from_solo
from ..checks.options import Options
from ..codes import finding
from ..evidence import Evidence, numbered
from ..layout.layout import Layout
from ..layout.unpack import repacked
from ..measures import stand_in
from ..runtime.call import Call
from ..runtime.distributed.sharding import has_ranks
from ..runtime.last_hidden_state import up_to_last_hidden_state
from .examine import examine

_LONG_ROW = 8192
_NEIGHBOURS = 4
#: The first examples keep their numbers, so they are taken if they have no more tokens than this.
_SHORT = 2048


def faulty_neighbours(call: Call, options: Options) -> tuple[Call, Evidence] | None:
    """Return the call on a few examples that show a fault which the whole batch has too, and a note that says so."""
    layout = call.layout
    is_slow = call.tokens.device.type == "cpu" and layout.shape[1] > _LONG_ROW
    if not is_slow or options.strict or layout.is_tree or call.replicas > 1 or has_ranks():
        return None
    examples = _short_neighbours(layout)
    if not examples:
        return None
    try:
        few = call.with_batch(*repacked(call.batch, layout, examples))
        trial = examine(few, "", replace(options, quick=True, diagnose=False, explain=False))
        if "crosses-boundary" not in trial.codes or not differs_from_solo(up_to_last_hidden_state(call)):
            return None
    except Exception:  # The model may refuse a batch that it did not collate.
        return None
    used = f"{numbered(examples)} of {layout.count}"
    renumbered = f" They are numbered 1 to {len(examples)} here." if examples[0] else ""
    message = (
        "In the whole batch, outputs differ from each example alone. To save time, the rest of this result is from "
        f"{used}, packed by themselves.{renumbered} Check again after the fix."
    )
    coverage = [stand_in("the whole batch", used)]
    # "blind" leaves no pass, should the leak not show again.
    return few, Evidence("neighbours", "blind", [finding("smaller-pass", message)], coverage=coverage)


def _short_neighbours(layout: Layout) -> list[int]:
    """Return a few examples that stand side by side, and take at most half of a row. Empty if there are none."""
    lengths = layout.lengths
    rows = [layout.examples_in_row(row) for row in range(layout.shape[0])]
    for count in range(_NEIGHBOURS, 1, -1):
        runs = [row[start : start + count] for row in rows for start in range(len(row) - count + 1)]
        sizes = [max(sum(lengths[example] for example in run), _SHORT) for run in runs]
        if sizes and 2 * min(sizes) <= layout.shape[1]:
            return runs[sizes.index(min(sizes))]
    return []
