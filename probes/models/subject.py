"""A model and a batch under probing: the one place that calls the user's forward."""

import copy
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..packing.layout import Layout, Lengths
from ..packing.modes import Batch
from ..packing.roles import token_key
from . import anatomy
from .kernels import reference_kernels
from .outputs import OutputTap
from .precision import HALF, InFloat32
from .sharding import gathered
from .state import accelerators, frozen, preserved, random_state_kept, without_dropout

Call = Callable[[Any, Batch], Any]


@dataclass
class Run:
    """One forward pass. Every tensor is [rows, tokens, width]."""

    output: Tensor
    #: What the loss is computed from: the head's input where the head is skipped, else the logits.
    hidden: Tensor
    #: Zeros added to the embeddings, which collect their gradient. None if they were never reached.
    leaf: Tensor | None = None


class Subject:
    def __init__(
        self,
        model: nn.Module,
        batch: Mapping[str, Any],
        lengths: Lengths,
        *,
        causal: bool | None = None,
        embedding: nn.Module | str | None = None,
        call: Call | None = None,
        tokenizer: Any = None,
        keep_tokens: Iterable[int] = (),
        seed: int = 0,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise InputError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
        if not isinstance(batch, Mapping):
            raise InputError(f"batch must map the forward's arguments by name, not be a {type(batch).__name__}.")
        self.names = {module: name for name, module in model.named_modules()}
        self.model = anatomy.unwrap(model)
        self.core = anatomy.find_core(self.model)
        self.config = None if self.core is None else self.core.config
        self.backend = anatomy.backend(self.core)
        self.batch = dict(batch)
        self.key = token_key(self.batch)
        with torch.inference_mode(False):
            self.layout = Layout.parse(lengths, self.tokens.shape[:2])
        self.causal = anatomy.declared_causal(self.core) if causal is None else causal
        self.embedding = self._find_embedding(model, embedding)
        self.call, self.tokenizer, self.seed = call, tokenizer, seed
        self.special = anatomy.token_ids(self.config) | set(keep_tokens)
        self.special |= set(getattr(tokenizer, "all_special_ids", ()))
        self.devices = accelerators(self.model)
        self.offloaded = any(parameter.is_meta for parameter in self.model.parameters())
        #: Whether the model is transformers' own, perhaps under PEFT, with no other code around it.
        self.standard = self.model is self.core or hasattr(self.model, "peft_config")
        # Unknown code that indexes stand-in logits by label would be fatal on a GPU, not a mere exception.
        self.tap = OutputTap(self.model, self.core, may_skip_head=(self.standard and not call) or "labels" not in batch)
        self.dtypes: set[torch.dtype] = set()
        self.passes: Counter[str] = Counter()
        #: Set where the source data shows that nothing is packed, so that one example is a fair batch.
        self.known_unpacked = False
        #: What ran in place of the real thing.
        self.stand_ins: list[str] = list(getattr(self.core, "probes_stand_ins", ()))

    @property
    def tokens(self) -> Tensor:
        return self.batch[self.key]

    @property
    def dtype(self) -> torch.dtype:
        """The coarsest float type seen in the computation."""
        return max(self.dtypes or {torch.float32}, key=lambda dtype: torch.finfo(dtype).eps)

    @property
    def half(self) -> bool:
        return self.dtype in HALF

    @property
    def asks_for_cache(self) -> bool:
        """Whether the batch, or else the config, turns the cache on."""
        given = self.batch.get("use_cache")
        return bool(anatomy.setting(self.config, "use_cache") if given is None else given)

    @property
    def work(self) -> int:
        """Tokens × parameters: roughly what one pass costs."""
        return self.layout.owner.numel() * sum(parameter.numel() for parameter in self.model.parameters())

    @property
    def is_large(self) -> bool:
        """Whether a pass is costly enough that explanations should make do with fewer of them."""
        return self.work > 2e11 or self.layout.shape[1] > 4096

    def epsilon(self, *, wide: bool = False) -> float:
        if self.half and not wide:
            return torch.finfo(self.dtype).eps
        tf32 = self.tokens.is_cuda and torch.get_float32_matmul_precision() != "highest"
        return 2.0**-10 if tf32 else torch.finfo(torch.float32).eps

    def with_batch(self, batch: Batch, layout: Layout | None = None) -> "Subject":
        other = copy.copy(self)
        other.batch, other.layout, other.passes = batch, layout or self.layout, Counter()
        return other

    @contextmanager
    def probing(self) -> Iterator[None]:
        """Prepare the model for probing, and leave it as it was found."""
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
            stack.enter_context(random_state_kept(self.devices))
            stack.enter_context(gathered(self.model))
            stack.enter_context(preserved(self.model))
            stack.enter_context(frozen(self.model))
            stack.enter_context(without_dropout(self.model))
            self.stand_ins += stack.enter_context(reference_kernels(self.backend, self.tokens.device))
            if any(is_compiled(module) for module in self.names):
                # A compiled graph ignores hooks added later, and frees what a second backward pass needs.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
                self.stand_ins.append("the model's own Python code in place of its compiled graph")
            yield

    def run(
        self,
        batch: Batch | None = None,
        *,
        leaf: bool = False,
        nudge: int = 0,
        wide: bool = False,
        grad: bool = False,
    ) -> Run:
        """One forward pass, from the same random state and buffers as every other.

        `leaf` makes the embeddings differentiable. `nudge` numbers a draw that moves them by one rounding
        step, under another seed. `wide` computes in float32. `grad` keeps the graph without a leaf.
        """
        batch = {key: _fresh(value) for key, value in (self.batch if batch is None else batch).items()}
        tokens = batch[self.key]
        shape = (tokens.shape[0], tokens.shape[1])
        leaves: list[Tensor] = []

        def embedded(vectors: Tensor, ids: Tensor | None) -> Tensor:
            if nudge:
                signs = torch.randint(2, vectors.shape, generator=torch.Generator().manual_seed(nudge))
                vectors = vectors + vectors * (2 * signs - 1).to(vectors) * self.epsilon(wide=wide)
            place = _placement(ids, tokens) if leaf else None
            if place is None:
                return vectors
            if not leaves:
                leaves.append(vectors.new_zeros(*shape, vectors.shape[-1]).requires_grad_())
            return vectors + place(leaves[0])

        def at_embedding(module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
            ids = next((v for v in (*args, *kwargs.values()) if isinstance(v, Tensor)), None)
            return embedded(output, ids) if isinstance(output, Tensor) else None

        def forward() -> Any:
            return self.call(self.model, batch) if self.call else self.model(**batch)

        self.passes["forward"] += 1
        with ExitStack() as stack:
            stack.enter_context(preserved(self.model))
            stack.enter_context(random_state_kept(self.devices, seed=self.seed + nudge))
            # Models read the grad mode: checkpointing turns the cache off only while it is on.
            stack.enter_context(torch.set_grad_enabled(leaf or grad or self.model.training))
            if self.offloaded:  # The graph keeps each weight that it used, and would gather them all on the GPU.
                stack.enter_context(torch.autograd.graph.save_on_cpu())
            if wide:
                stack.enter_context(InFloat32(tokens.device))
            if tokens.is_floating_point():
                batch[self.key] = embedded(tokens, None)
            elif self.embedding is not None:
                self.embedding.register_forward_hook(at_embedding, with_kwargs=True, prepend=True)
            if not self.tap.settled:
                for module in self.model.modules():
                    if module._parameters:
                        module.register_forward_hook(self._note_dtype)
            output = self.tap(forward, shape)
        hidden, self.tap.hidden = self.tap.hidden, None
        assert hidden is not None
        if leaf or grad:
            return Run(output, hidden, leaves[0] if leaves else None)
        return Run(output.detach(), hidden.detach())

    def _note_dtype(self, module: nn.Module, args: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.is_floating_point():
            self.dtypes.add(output.dtype)

    def _find_embedding(self, root: nn.Module, named: nn.Module | str | None) -> nn.Module | None:
        if named is not None:
            module = dict(root.named_modules()).get(named) if isinstance(named, str) else named
            if module not in self.names:
                raise InputError(f"embedding={named!r} is not one of the model's named_modules().")
            return module
        declared = anatomy.part(self.model, "get_input_embeddings")
        if declared is None:
            declared = anatomy.part(self.core, "get_input_embeddings")
        if declared is not None:
            return declared
        tables = [(m, name) for m, name in self.names.items() if isinstance(m, nn.Embedding)]
        return next((module for module, name in tables if "pos" not in name and "wpe" not in name), None)


def _placement(ids: Tensor | None, tokens: Tensor) -> Callable[[Tensor], Tensor] | None:
    """How to lay a [rows, tokens, width] tensor over the embeddings of `ids`, if those are our tokens."""
    if ids is None:
        return (lambda leaf: leaf) if tokens.is_floating_point() else None
    if ids.shape == tokens.shape:
        return lambda leaf: leaf
    tokens, width = tokens.to(ids), tokens.shape[1]
    if ids.shape == tokens.T.shape and torch.equal(ids, tokens.T):
        return lambda leaf: leaf.transpose(0, 1)
    if torch.equal(ids.flatten(), tokens.flatten()):
        return lambda leaf: leaf.view(*ids.shape, -1)
    if ids.ndim == 2:  # The model added tokens of its own, after ours or before them.
        extra = ids.shape[1] - width
        if torch.equal(ids[:, :width], tokens):
            return lambda leaf: nn.functional.pad(leaf, (0, 0, 0, extra))
        if torch.equal(ids[:, -width:], tokens):
            return lambda leaf: nn.functional.pad(leaf, (0, 0, extra, 0))
    return None


def _fresh(value: Any) -> Any:
    """A copy that the forward may change. Square masks are too large to copy for every pass."""
    if isinstance(value, Tensor):
        return value.detach().clone() if value.ndim < 4 or value.is_inference() else value.detach()
    return copy.deepcopy(value) if hasattr(value, "get_seq_length") else value


def is_compiled(module: nn.Module) -> bool:
    compiled_forward = hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable")
    return compiled_forward or "_orig_mod" in module._modules or module._compiled_call_impl is not None
