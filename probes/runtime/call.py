"""One forward call of a model: all that is needed to make it again."""

import math
import re
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..layout.layout import Layout
from ..layout.media.encoder_source import has_decoder
from ..layout.media.owners import StatedOwners
from ..layout.modes import Batch
from ..layout.ports import Port, input_port
from ..layout.pytrees import tensors_in
from ..layout.roles import token_key
from ..layout.unpack import repacked
from . import introspect
from .budget import Budget
from .build_layout import build_layout
from .distributed.collectives import whole_rows_only
from .distributed.lockstep import in_step, largest_on_any_rank, require_alike
from .distributed.sharding import whole_size
from .index_checks import checked_launches
from .kernels import has_reference, reference_kernels
from .model_state import ModelState
from .skip_zeros import skipping_blocked_cells
from .state import (
    accelerators,
    modes_kept,
    preserved,
    random_state_kept,
    with_own_leaves,
)
from .tree_attention import ordinary_attention_if_alone

T = TypeVar("T")
Forward = Callable[[Any, Batch], Any]
#: What each pair of tokens in a row costs at the least, in multiplications, however small the model is.
_LEAST_FOR_A_CELL = 200
#: Past this length the tensors of a few more passes are a burden, whatever the model.
_LONG_ROW = 4096
#: How many examples stand for a costly batch.
FEW = 3


@dataclass(frozen=True, eq=False)
class Call:
    """The model, batch, layout and settings of one forward call."""

    #: The model under its data-parallel and compile wrappers.
    model: nn.Module
    #: The name of each module, as the user's own `named_modules()` gives it.
    names: dict[nn.Module, str]
    #: `forward(model, batch)`, where that is not `model(**batch)`.
    forward: Forward | None
    batch: Batch
    layout: Layout
    state: ModelState
    causal: bool | None
    embedding: nn.Module | None
    trainable: frozenset[str]
    tokenizer: Any
    #: Ids that must stay where they are.
    special: frozenset[int]
    #: Over how many devices `nn.DataParallel` deals out the rows.
    replicas: int = 1
    #: For each id that an image, a video or a clip takes the place of, its medium's number from 1.
    placeholders: Mapping[int, int] = field(default_factory=dict)
    #: Whether rows are cut from a stream, so that a row's last token may have the next row's first for its own target.
    rows_run_on: bool = False

    @cached_property
    def core(self) -> Any:
        return introspect.find_core(self.model)

    @property
    def config(self) -> Any:
        return None if self.core is None else self.core.config

    @property
    def backend(self) -> str | None:
        return introspect.backend(self.core)

    @cached_property
    def head(self) -> nn.Module | None:
        return introspect.part(self.core, "get_output_embeddings")

    @cached_property
    def key(self) -> str:
        return token_key(self.batch)

    @property
    def tokens(self) -> Tensor:
        return self.batch[self.key]

    @cached_property
    def inputs(self) -> dict[str, list[Port]]:
        """For each argument, a port for every tensor in it."""
        ports = {}
        for key, value in self.batch.items():
            ports[key] = [input_port(path, tensor, self.layout) for path, tensor in tensors_in(value, key).items()]
        return ports

    @property
    def has_source(self) -> bool:
        """Whether the tokens are those of an encoder-decoder's decoder."""
        return has_decoder(self.batch)

    @property
    def source(self) -> Tensor | None:
        """The example numbers of an encoder's tokens."""
        return next((aux.owner for aux in self.layout.aux_inputs.values() if aux.medium == "source"), None)

    @cached_property
    def source_embeddings(self) -> list[nn.Module]:
        """The tables that may embed the source's ids. The decoder's counts if the encoder holds it, or has no other."""
        if all(aux.form != "ids" for aux in self.layout.aux_inputs.values()):
            return []
        encoder = introspect.part(self.core, "get_encoder")
        others = [table for table in introspect.token_tables(self.model).values() if table is not self.embedding]
        is_shared = not others if encoder is None else self.embedding in set(encoder.modules())
        if is_shared and self.embedding is not None:
            return [self.embedding]
        return others

    @cached_property
    def aux_modules(self) -> set[nn.Module]:
        """The modules that attend to an auxiliary input.

        Their maps are not tokens by tokens, even where they have that shape.
        """
        if not self.layout.aux_inputs:
            return set()
        pattern = r"cross_?att|EncDec|encoder_attn|(^|\.)(visual|vision_\w+|audio_\w+)\."
        if self.has_source:
            pattern += r"|(^|\.)encoder\."
        return {module for module, name in self.names.items() if re.search(pattern, name)}

    @cached_property
    def pad_id(self) -> int:
        """The id to pad with. A pad token that was added without resizing the embedding is passed over."""
        declared = [getattr(self.tokenizer, "pad_token_id", None), *introspect.token_ids(self.config, "^pad_token_id$")]
        size = introspect.vocabulary_size(self.embedding, self.config)
        for token in declared:
            if token is not None and token >= 0 and (not size or token < size):
                return token
        return 0

    @cached_property
    def devices(self) -> list[torch.device]:
        return accelerators(self.model)

    @property
    def asks_for_cache(self) -> bool:
        """Whether the batch, or else the config, turns the cache on."""
        given = self.batch.get("use_cache")
        return bool(introspect.setting(self.config, "use_cache") if given is None else given)

    @cached_property
    def size(self) -> int:
        """The number of parameters. Every rank counts the same."""
        counted = torch.tensor([sum(map(whole_size, self.model.parameters()))])
        return int(largest_on_any_rank(counted))

    @cached_property
    def budget(self) -> Budget:
        layout = self.layout
        sizes = [introspect.setting(self.config, name) for name in ("num_hidden_layers", "hidden_size")]
        a_cell = 2 * math.prod(size if isinstance(size, int) else 0 for size in sizes)
        all_cells = layout.size * layout.shape[1]
        cells = sum(length**2 for length in layout.lengths) if has_reference(self.backend) else all_cells
        attention = max(a_cell * cells, _LEAST_FOR_A_CELL * all_cells)
        return Budget.of(layout.size * self.size + attention, self.tokens.device)

    @property
    def is_large(self) -> bool:
        return self.budget.is_tight or self.layout.shape[1] > _LONG_ROW

    @cached_property
    def is_compiled(self) -> bool:
        return any(map(introspect.is_compiled, self.names))

    def with_batch(self, batch: Batch, layout: Layout | None = None) -> "Call":
        """Return the same call on another batch, which has the same layout unless one is given."""
        return replace(self, batch=batch, layout=layout or self.layout, replicas=1)

    def with_rebuilt_layout(
        self,
        batch: Batch,
        owner: Tensor | None = None,
        source: Tensor | None = None,
        stated: StatedOwners | None = None,
    ) -> "Call":
        """Return the call on `batch`, with the owners of its auxiliary inputs worked out again.

        Owners that were stated are kept, unless `stated` is given. With another `owner`, only "shared" stays stated.
        """
        aux_inputs = self.layout.aux_inputs
        kept: dict[str, Any] = {key: "shared" for key, aux in aux_inputs.items() if aux.form == "shared"}
        if owner is None:
            owner = self.layout.owner
            source = self.source
            if stated is None:
                kept |= {key: aux.owner for key, aux in aux_inputs.items() if aux.is_stated and aux.is_content}
        layout = build_layout(batch, owner, self.placeholders, {**kept, **(stated or {})}, source)
        return replace(self, batch=batch, layout=layout)

    def on_few_examples(self, count: int = FEW) -> "Call":
        """Return the call on the first examples of the fullest row, packed alone. They stand for a costly batch."""
        row = self.layout.examples_by_row.index(max(self.layout.examples_by_row))
        examples = self.layout.examples_in_row(row)[:count]
        return self.with_batch(*repacked(self.batch, self.layout, examples))

    def invoke(self, batch: Batch) -> Any:
        """Run the model on a batch. This is the one place that calls the user's forward."""
        attention = ordinary_attention_if_alone(self.core, batch)
        with attention, whole_rows_only(), checked_launches(), self.skipping_blocked_cells():
            return self.forward(self.model, batch) if self.forward else self.model(**batch)

    def skipping_blocked_cells(self) -> AbstractContextManager[Any]:
        if self.backend not in ("sdpa", None):
            return nullcontext()
        return skipping_blocked_cells(self.tokens.device, self.layout.shape[1])

    def run_preserving_state(self, work: Callable[[], T], *, trainable: bool = False) -> T:
        """Do `work` with the model as it stood for this call, and leave everything as found."""
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(modes_kept())
            stack.enter_context(random_state_kept(self.devices))
            stack.enter_context(in_step(self.model))
            require_alike("where the examples are", str(self.layout.row_lengths))
            stack.enter_context(preserved(self.model))
            stack.enter_context(self.state.applied())
            stack.enter_context(reference_kernels(self.backend, self.tokens.device))
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "None of the inputs have requires_grad")  # Only because we froze them.
            if self.is_compiled:
                # A compiled graph ignores hooks added later, and frees what a second backward pass needs.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            return with_own_leaves(self.model, work, trainable=self.trainable if trainable else ())
