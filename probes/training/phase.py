"""`Phase`: training, or evaluation on one dataset."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..layout.layout import Layout
from .packing_setup import Setup
from .provenance.columns import LOSS_COLUMNS


@dataclass(frozen=True)
class Phase:
    """What a training loop says of itself before any batch is drawn."""

    setup: Setup
    dataset: Any
    tokenizer: Any = None
    training: bool = True
    #: The dataset's key in `source=`.
    name: str = "train"
    #: Who packs, as messages name it.
    framework: str = "the loop"
    #: Whether the step makes its own examples, from prompts.
    generates: bool = False
    #: How many batches one update accumulates, and whether their token count is summed over the ranks too.
    batches_per_update: int = 1
    counts_tokens_across_ranks: bool = False
    #: The columns that say which tokens are trained, of those that the collator would be handed.
    loss_columns: Sequence[str] = LOSS_COLUMNS
    #: How many neighbouring ranks get the same batch, as under tensor parallelism.
    ranks_per_batch: int = 1
    #: The datasets of the loop's other phases.
    other_datasets: Sequence[Any] = ()
    #: Takes a batch apart into model calls, where it is not the arguments of one. Each comes with its example numbers.
    calls_in: Callable[[Any], list[tuple[Mapping[str, Any], np.ndarray]]] | None = None
    #: Whether each row that the collator gets is one example, and each batch is a tree of them.
    packs_trees: bool = False
    #: Yields the doubts about a batch, given its layout, that only this loop can raise.
    own_doubts: Callable[[Any, Layout], Iterable[str]] | None = None
    #: Whether the step turns autocast on.
    autocasts: bool = False
    seed: int = 0
    device: torch.device = torch.device("cpu")
