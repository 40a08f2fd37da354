"""The trainers of sentence-transformers, as a `TrainingLoop`.

Their losses couple a batch's examples on purpose. So the step is judged from outside, and compared with the same rows
as the library pads them when it does not flatten.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...checks.options import Options
from ...errors import CannotProbe
from ...layout.align import unmasked
from ...layout.boundary_marks import example_starts
from ...results import Result
from ...runtime import introspect
from ...runtime.state import replaced
from ..adapters.sentence_transformers import flattening_modules
from ..batches import SampledBatch
from ..outside.judge import judge_outside
from ..outside.peers import Peers
from ..phase import Phase
from ..provenance.facts import DatasetFacts
from .loop import TrainerLoop
from .sampling import copy_of
from .steps import run_whole_step

_IDS = "input_ids"


class SentenceLoop(TrainerLoop):
    def __init__(self, trainer: Any, name: str, dataset: Any, *, training: bool) -> None:
        super().__init__(trainer, name, dataset, training=training)
        self.is_judged_from_outside = True

    def describe(self) -> Phase:
        return replace(super().describe(), calls_in=_calls_in)

    def judge_from_outside(
        self, batches: list[SampledBatch], facts: DatasetFacts, options: Options, leader: int
    ) -> Result:
        rows = Peers().from_rank(leader, batches[0].given)
        if not rows:
            raise CannotProbe("The rows that the batch was made of are not known.")
        flat = self._collated(rows)
        with ExitStack() as stack:
            for module in flattening_modules(self.trainer):
                stack.enter_context(replaced(module, can_flatten_inputs=False))
            padded = self._collated(rows)
        examples = [ids[real].tolist() for column in _columns(padded) for ids, real in zip(*_text(column), strict=True)]
        fed = [token for column in _columns(flat) for token in column[_IDS][_text(column)[1]].tolist()]
        if not examples or fed != [token for example in examples for token in example]:
            raise CannotProbe("The batch is not made of its texts' tokens, one text after another.")

        def run(batch: Mapping[str, Any], examples: list[list[int]]) -> None:
            run_whole_step(self.trainer, [_with_tokens(batch, examples)], training=self.training)

        result = judge_outside(
            introspect.unwrap(self.trainer.model),
            lambda examples: run(flat, examples),
            examples,
            options,
            name="train" if self.training else "eval",
            unpacked=lambda examples: run(padded, examples),
            keep_tokens=getattr(facts.phase.tokenizer, "all_special_ids", ()),
            takes="as given",
            setup=facts.phase.setup,
        )
        is_packed = result.measures.get("packed")
        result.measures["separation"] = "offsets for varlen kernels" if is_packed else "one example a row"
        return result

    def _collated(self, rows: list[Any]) -> Mapping[str, Any]:
        return copy_of(self.trainer.data_collator, self.trainer)(rows)


def _columns(batch: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the model's arguments for each column of texts. Their keys begin with the column's name."""
    prefixes = [key.removesuffix(_IDS) for key in batch if key.endswith(f"_{_IDS}")]
    columns: dict[str, dict[str, Any]] = {prefix: {} for prefix in prefixes}
    for key, value in batch.items():
        prefix = max((prefix for prefix in prefixes if key.startswith(prefix)), key=len, default=None)
        if prefix is not None:
            columns[prefix][key.removeprefix(prefix)] = value
    return list(columns.values())


def _text(column: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    """Return a column's ids, and True at those that are no padding."""
    ids = column[_IDS]
    if ids.ndim != 2:
        raise CannotProbe("The model takes its tokens as a bag, and has no rows that could be packed.")
    return ids, unmasked(dict(column), ids)


def _with_tokens(batch: Mapping[str, Any], examples: list[list[int]]) -> dict[str, Any]:
    """Return the batch with these tokens in place of its own, column after column."""
    tokens = torch.tensor([token for example in examples for token in example])
    changed = dict(batch)
    keys = [key for key in batch if key.endswith(f"_{_IDS}")]
    for key, column in zip(keys, _columns(batch), strict=True):
        ids, real = _text(column)
        own, tokens = tokens.tensor_split([int(real.sum())])
        changed[key] = ids.masked_scatter(real, own.to(ids))
    return changed


def _calls_in(batch: SampledBatch) -> list[tuple[Mapping[str, Any], np.ndarray]]:
    """Return each column with its example numbers, from its offsets. It must hold one example for each row of data."""
    calls: list[tuple[Mapping[str, Any], np.ndarray]] = []
    for column in _columns(batch.inputs):
        real = _text(column)[1].numpy()
        offsets = [column["cu_seq_lens_q"].numpy()] if "cu_seq_lens_q" in column else []
        starts = example_starts(real, offsets=offsets)
        if batch.given and starts.sum() != len(batch.given):
            raise CannotProbe("The batch's offsets do not mark one text for each row of data.")
        calls.append((column, np.where(real, starts.cumsum().reshape(real.shape) - 1, -1)))
    return calls
