"""What a step runs before a model call, and hands to it: an encoder, or a tower whose features go in as embeddings."""

import re
from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..checks.replay import Start
from ..layout.media.encoder_source import CROSS_MASK
from ..layout.modes import Batch
from ..layout.pytrees import tensors_in
from ..runtime import introspect
from ..runtime.call import Forward
from ..runtime.forward_args import named_arguments

_COMPUTED = r"embeds|hidden_states|_outputs"


@dataclass
class Encoding:
    """One run of an encoder by itself."""

    encoder: nn.Module
    arguments: Batch
    start: Start
    states: Tensor | None = None

    def feeds(self, batch: Batch) -> bool:
        """Return whether the batch holds this run's states."""
        given = next(iter(tensors_in(batch.get("encoder_outputs")).values()), None)
        return given is not None and given is self.states

    def joined(self, batch: Batch, module: nn.Module) -> tuple[Batch, Forward]:
        """Return the two calls as one, in which the model's own `attention_mask` has the name of a cross mask."""
        own = {CROSS_MASK if key == "attention_mask" else key: value for key, value in batch.items()}
        del own["encoder_outputs"]
        encoder = self.encoder
        source = {*self.arguments, "attention_mask"}
        source_only = source - own.keys()

        def forward(_: nn.Module, given: Batch) -> Any:
            encoded = encoder(**{key: value for key, value in given.items() if key in source})
            rest = {key: value for key, value in given.items() if key not in source_only}
            return module(encoder_outputs=encoded, attention_mask=rest.pop(CROSS_MASK, None), **rest)

        return own | self.arguments, forward


class UpstreamModules:
    """The modules that have run by themselves since the last model call."""

    def __init__(self, models: Iterable[nn.Module]) -> None:
        self._models = [introspect.unwrap(model) for model in models]
        cores = {model: introspect.find_core(model) for model in self._models}
        self._encoders = {
            introspect.part(core, "get_encoder"): model
            for model, core in cores.items()
            if core is not None and getattr(core.config, "is_encoder_decoder", False)
        }
        self._ran: dict[nn.Module, None] = {}
        self._encodings: list[Encoding] = []
        self._tables = {introspect.find_embedding(model) for model in self._models}
        #: What the models' own tables gave when they were called by themselves.
        self._embedded: list[Tensor] = []

    def is_encoder(self, module: nn.Module) -> bool:
        return module in self._encoders

    def note(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], hooks: ExitStack) -> None:
        """Note a module that is about to run outside any model call. Closing `hooks` takes off those that this adds."""
        if module._parameters and not isinstance(module, nn.Embedding):
            self._ran[module] = None
        if module in self._tables:
            hooks.enter_context(module.register_forward_hook(self._keep_embedded))
        if module in self._encoders:
            hooks.enter_context(self._watch(module, named_arguments(module, args, kwargs)))

    def _keep_embedded(self, module: nn.Module, args: Any, output: Any) -> None:
        self._embedded += [tensor.detach().clone() for tensor in tensors_in(output).values()]

    def _watch(self, encoder: nn.Module, arguments: Batch) -> AbstractContextManager[Any]:
        copied = tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), arguments)
        encoding = Encoding(encoder, copied, Start.of(self._encoders[encoder]))
        self._encodings.append(encoding)

        def keep(_: nn.Module, __: Any, output: Any) -> None:
            if encoding.states is None:
                encoding.states = next(iter(tensors_in(output).values()), None)

        return encoder.register_forward_hook(keep)

    def handed_to(self, model: nn.Module, batch: Batch) -> tuple[Encoding | None, list[str]]:
        """Return the encoding that this call reads, and the names of whatever else may have made its inputs."""
        encoding = next((earlier for earlier in self._encodings if earlier.feeds(batch)), None)
        ran = self._ran
        embedded = self._embedded
        self._ran = {}
        self._embedded = []
        self._encodings = [] if encoding is None else [encoding]
        given = batch if encoding is None else encoding.joined(batch, model)[0]
        if not any(_is_computed(key, value) for key, value in given.items()):
            return encoding, []
        head = introspect.part(introspect.find_core(model), "get_output_embeddings")
        parts = [introspect.find_embedding(model), head, None if encoding is None else encoding.encoder]
        known = {module for part in parts if part is not None for module in part.modules()}
        names = {module: name for name, module in model.named_modules()}
        others = [names.get(module) or type(module).__name__ for module in ran if module not in known]
        vectors = given.get("inputs_embeds")
        if embedded and isinstance(vectors, Tensor) and not any(_is_cast_of(vectors, output) for output in embedded):
            others.append("The code that makes inputs_embeds")
        return encoding, others


def _is_cast_of(vectors: Tensor, embedded: Tensor) -> bool:
    return vectors.shape == embedded.shape and bool((vectors == embedded.to(vectors)).all())


def _is_computed(key: str, value: object) -> bool:
    """Return whether a module may have made this argument."""
    return any(tensor.grad_fn is not None or re.search(_COMPUTED, key) for tensor in tensors_in(value).values())
