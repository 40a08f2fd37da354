"""One forward call of a model: all that is needed to make it again."""

import inspect
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Integral
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..errors import InputError, require_flags
from ..layout.layout import Layout, Lengths
from ..layout.media.encoder_source import has_decoder
from ..layout.media.owners import Stated
from ..layout.modes import Batch
from ..layout.ports import Port, input_port
from ..layout.pytrees import tensors_in
from ..layout.roles import has_tokens, token_key
from ..layout.unpack import repacked
from . import introspect
from .budget import Budget
from .build_layout import lay_out, owned, placeholder_ids, with_decoder_inputs
from .distributed.collectives import whole_rows_only
from .distributed.lockstep import in_step, largest_on_any_rank, require_alike
from .distributed.sharding import whole_size
from .index_checks import checked_launches
from .introspect import input_device
from .kernels import reference_kernels
from .state import (
    accelerators,
    entries_kept,
    modes_kept,
    not_ours,
    preserved,
    random_state_kept,
    usable,
    with_own_leaves,
)

T = TypeVar("T")
Forward = Callable[[Any, Batch], Any]
#: What attention costs a token for each other token of its row, in parameters. It is about 2 × layers × width
#: for a tiny model; a real model's own parameters outweigh it.
_ATTENTION_COST = 200
#: Past this length the tensors of a few more passes are a burden, whatever the model.
_LONG_ROW = 4096
FEW = 3


@dataclass(frozen=True, eq=False)
class State:
    """How a model stood when it was called."""

    #: For each module and config, its plain attributes: train or eval, the cache, checkpointing, adapters.
    switches: list[tuple[dict[str, Any], dict[str, Any]]]
    device_type: str
    autocast: torch.dtype | None
    #: Whether gradients were on. Models read that: checkpointing turns the cache off only while they are.
    grad: bool = True

    @classmethod
    def of(cls, model: nn.Module, *, grad: bool = True) -> "State":
        configs = {id(m.config): m.config for m in model.modules() if hasattr(getattr(m, "config", None), "__dict__")}
        holders = [vars(item) for item in (*model.modules(), *configs.values())]
        switches = [(live, {k: copy(v) for k, v in live.items() if _is_setting(v)}) for live in holders]
        kind = input_device(model).type
        return cls(switches, kind, torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None, grad)

    @cached_property
    def signature(self) -> int:
        """Equal for two calls of one model under the same switches. Numbers are left out, since they may count."""
        named = [(k, v) for _, values in self.switches for k, v in values.items() if type(v) not in (int, float)]
        return hash((self.grad, repr(named)))

    @contextmanager
    def applied(self) -> Iterator[None]:
        autocast = torch.autocast(self.device_type, self.autocast, enabled=self.autocast is not None)
        with entries_kept(*(live for live, _ in self.switches)), autocast:
            for live, values in self.switches:
                changed = [key for key in values.keys() - not_ours(live) if not _holds(live, key, values[key])]
                live.update({key: copy(values[key]) for key in changed})
            yield


def _is_setting(value: Any) -> bool:
    """A plain value, a list of names such as the active adapters, or a number for each such name."""
    if type(value) is list:
        return bool(value) and all(type(item) is str for item in value)
    if type(value) is dict:
        return bool(value) and all(type(item) is float for item in value.values())
    return type(value) in (bool, str, int, float)


def _holds(live: dict[str, Any], key: str, value: Any) -> bool:
    return _is_setting(live.get(key)) and live[key] == value


@dataclass(frozen=True, eq=False)
class Call:
    #: The model under its data-parallel and compile wrappers.
    model: nn.Module
    #: The name of each module, as the user's own `named_modules()` gives it.
    names: dict[nn.Module, str]
    #: `forward(model, batch)`, where that is not `model(**batch)`.
    forward: Forward | None
    batch: Batch
    layout: Layout
    state: State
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
        found = {key: tensors_in(value, key) for key, value in self.batch.items()}
        return {key: [input_port(*entry, self.layout) for entry in each.items()] for key, each in found.items()}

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
        is_shared = self.embedding in set(encoder.modules()) if encoder is not None else not others
        return [self.embedding] if is_shared and self.embedding is not None else others

    @cached_property
    def aux_modules(self) -> set[nn.Module]:
        """Those that attend to a side input. Their maps are not tokens by tokens, even where they have that shape."""
        pattern = r"cross_?att|EncDec|encoder_attn|(^|\.)(visual|vision_\w+|audio_\w+)\."
        pattern += r"|(^|\.)encoder\." if self.has_source else ""
        return {module for module, name in self.names.items() if self.layout.aux_inputs and re.search(pattern, name)}

    @cached_property
    def pad_id(self) -> int:
        """The id to pad with. A pad token that was added without resizing the embedding is passed over."""
        declared = [getattr(self.tokenizer, "pad_token_id", None), *introspect.token_ids(self.config, "^pad_token_id$")]
        size = introspect.vocabulary_size(self.embedding, self.config)
        return next((token for token in declared if token is not None and 0 <= token < (size or token + 1)), 0)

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
        work = self.layout.size * (self.size + _ATTENTION_COST * self.layout.shape[1])
        return Budget.of(work, self.tokens.device)

    @property
    def is_large(self) -> bool:
        return self.budget.is_tight or self.layout.shape[1] > _LONG_ROW

    @cached_property
    def is_compiled(self) -> bool:
        return any(map(introspect.is_compiled, self.names))

    def with_batch(self, batch: Batch, layout: Layout | None = None) -> "Call":
        return replace(self, batch=batch, layout=layout or self.layout, replicas=1)

    def owned_afresh(
        self, batch: Batch, owner: Tensor | None = None, source: Tensor | None = None, stated: Stated | None = None
    ) -> "Call":
        """The call on a batch whose side inputs lie otherwise. With another `owner`, only "shared" stays stated."""
        aux_inputs = self.layout.aux_inputs
        kept: dict[str, Any] = {key: "shared" for key, aux in aux_inputs.items() if aux.form == "shared"}
        if owner is None:
            owner = self.layout.owner
            source = self.source
            numbered = {key: aux.owner for key, aux in aux_inputs.items() if aux.is_stated and aux.is_content}
            kept |= numbered if stated is None else {}
        layout = owned(batch, owner, self.placeholders, {**kept, **(stated or {})}, source)
        return replace(self, batch=batch, layout=layout)

    def on_a_few(self, count: int = FEW) -> "Call":
        """The first neighbours of the fullest row, packed by themselves. They stand for a costly batch."""
        row = self.layout.examples_by_row.index(max(self.layout.examples_by_row))
        examples = self.layout.examples_in_row(row)[:count]
        return self.with_batch(*repacked(self.batch, self.layout, examples))

    def invoke(self, batch: Batch) -> Any:
        """The one place that calls the user's forward."""
        with whole_rows_only(), checked_launches():
            return self.forward(self.model, batch) if self.forward else self.model(**batch)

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


def new_call(
    model: nn.Module,
    batch: Mapping[str, Any],
    lengths: Lengths,
    *,
    causal: bool | None = None,
    embedding: nn.Module | str | None = None,
    call: Forward | None = None,
    tokenizer: Any = None,
    keep_tokens: Iterable[int] = (),
    owners: Mapping[str, Any] | None = None,
    decoder_lengths: Lengths | None = None,
    state: State | None = None,
) -> Call:
    """A call from the arguments of `probes.check`, which are checked here."""
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    if not isinstance(batch, Mapping) or not all(isinstance(key, str) for key in batch):
        raise InputError(f"batch must map the forward's arguments by name, not be a {type(batch).__name__}.")
    require_flags(causal=causal)
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise InputError("The model has lazy parameters. Run it once, so that they are made, before checking it.")
    empty = [path for path, tensor in tensors_in(batch).items() if tensor.is_meta]
    if empty:
        raise InputError(f"batch holds no values for {empty[0]}: it is on the meta device.")
    if call is not None and not callable(call):
        raise InputError(f"call must be a function of (model, batch), not {call!r}.")
    if tokenizer is not None and (isinstance(tokenizer, bytes) or not hasattr(tokenizer, "decode")):
        raise InputError(f"tokenizer must be a loaded tokenizer, not a {type(tokenizer).__name__}.")
    names = {module: name for name, module in model.named_modules()}
    inner = introspect.unwrap(model)
    core = introspect.find_core(inner)
    config = getattr(core, "config", None)
    with torch.inference_mode(False):
        batch = {key: tree_map_only(Tensor, usable, value) for key, value in batch.items()}
        batch = with_decoder_inputs(core, batch)
        placeholders = placeholder_ids(config)
        layout = lay_out(batch, lengths, placeholders, decoder_lengths=decoder_lengths, owners=owners)
    special = introspect.token_ids(config) | placeholders.keys() | set(getattr(tokenizer, "all_special_ids", ()))
    decodes = has_decoder(batch)
    if causal is None:
        causal = True if decodes else introspect.declared_causal(core)
    own_embedding = introspect.find_decoder_embedding(inner) if decodes else introspect.find_embedding(inner)
    return Call(
        model=inner,
        names=names,
        forward=_checked(call),
        batch=batch,
        layout=layout,
        state=state or State.of(model),
        causal=None if causal is None else bool(causal),
        embedding=own_embedding if embedding is None else _named_module(embedding, names),
        trainable=frozenset(name for name, parameter in inner.named_parameters() if parameter.requires_grad),
        tokenizer=tokenizer,
        special=frozenset(special | _whole_numbers(keep_tokens)),
        replicas=max(len(model.device_ids), 1) if isinstance(model, nn.DataParallel) else 1,
        placeholders=placeholders,
    )


def named_arguments(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
    """The arguments of a call by name. Those that `*args` takes are numbered."""
    parameters = inspect.signature(module.forward).parameters.values() if args else []
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    names += [f"args[{place}]" for place in range(len(names), len(args))]
    return dict(zip(names, args, strict=False)) | kwargs


def is_forward_of_tokens(batch: Batch) -> bool:
    """TRL also calls a model in order to run another function under its wrappers, and passes it the model."""
    return has_tokens(batch) and not any(isinstance(value, nn.Module) for value in batch.values())


def _checked(forward: Forward | None) -> Forward | None:
    if forward is not None:
        try:
            inspect.signature(forward).bind("model", "batch")
        except (TypeError, ValueError) as error:
            raise InputError(f"call must take two arguments, the model and the batch: {error}.") from error
    return forward


def _named_module(wanted: nn.Module | str, names: dict[nn.Module, str]) -> nn.Module:
    for module, name in names.items():
        if wanted is module or (isinstance(wanted, str) and wanted == name):
            return module
    raise InputError(f"embedding={wanted!r} is not one of the model's named_modules().")


def _whole_numbers(given: Any) -> set[int]:
    ids = given.tolist() if hasattr(given, "tolist") else given
    ids = list(ids) if isinstance(ids, Iterable) else None
    if ids is None or not all(isinstance(token, Integral) for token in ids):
        raise InputError(f"keep_tokens must list token ids, like [2, 50256], not {given!r}.")
    return set(map(int, ids))
