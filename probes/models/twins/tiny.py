"""Tiny twins: a model's architecture at toy size, with random weights, from its config alone.

A type that is both a causal model and an encoder-decoder, such as `bart`, stands for its decoder.
"""

import copy
from typing import Any

import torch

from ...errors import InputError, quote
from ...runtime.index_checks import checked_launches
from ...runtime.introspect import context_length, setting, text_config
from ...runtime.kernels import set_backend
from ...runtime.state import random_state_kept
from ..loading import auto_class, check_backend, is_image_text, loadable_backend
from ..media.image_examples import NoImageFormat, NoPlaceholder, image_examples_for
from ..model_files import PeftAdapter, find_adapter, is_model_type, load_config
from .shrink_config import shrunken
from .shrink_vision import shrunken_with_towers

#: The examples of a twin fall on both sides of its windows, chunks and convolution kernels.
LENGTHS = (11, 3, 21, 6)
MAX_PARAMETERS = 150_000_000


class NoTower(InputError):
    """No twin with a vision tower could be built."""


def tiny_twin(
    source: Any,
    *,
    attn: str | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    seed: int = 0,
    context: int | None = None,
    keep_vocabulary: bool = False,
    trust_remote_code: bool = False,
    images: bool = False,
) -> Any:
    """Build a small random model with every kind of layer that `source` has.

    `source` is a Hub name, a folder, a model type such as "qwen3_5_text", or a config. A rotary model has
    no table of positions, so its twin's context can be lengthened to `context`. The twin of an adapter is
    its base model's, with a random adapter of the same kind. With `images`, the twin of an image-text model
    keeps its vision tower; otherwise it is the text side alone.
    """
    is_default = isinstance(source, str) and is_model_type(source)
    config = load_config(source, trust_remote_code=trust_remote_code) if isinstance(source, str) else source
    adapter = find_adapter(source) if isinstance(source, str) and not is_default else None
    stand_ins = [f"a small random copy of the {config.model_type} architecture, not its real weights"]
    own_context = context_length(config)
    if context and own_context and context > own_context and setting(config, "rope_parameters", "rope_theta"):
        config = copy.deepcopy(config)
        text_config(config).max_position_embeddings = context
        stand_ins.append(f"a context of {context:,} tokens, past the model's own {own_context:,}")
    failures = []
    images = images and is_image_text(config)
    make_candidates = shrunken_with_towers if images else shrunken
    candidates = make_candidates(config, keep_vocabulary=keep_vocabulary, is_default=is_default)
    for candidate in candidates:
        try:
            with random_state_kept([], seed=seed):
                model = _build(candidate(), attn, trust_remote_code, images)
                _try_out(model, dtype, torch.device(device), images)
            break
        except NoPlaceholder as error:
            raise NoTower(str(error)) from error
        except NoImageFormat as error:
            failures.append(str(error))
        except InputError:
            raise
        except Exception as error:
            failures.append(quote(error, 200))
    else:
        if images:
            raise NoTower(f"No tiny twin of {config.model_type} could be built with images. {failures[0]}")
        raise InputError(f"No tiny twin of {config.model_type} could be built. {failures[0]}")
    model.config._commit_hash = getattr(config, "_commit_hash", None)
    if adapter is not None:
        with random_state_kept([], seed=seed):
            _add_adapter(model, adapter)
    if attn and attn != loadable_backend(attn, torch.device("cpu")):
        set_backend(model, attn)
    model.probes_stand_ins = stand_ins
    return _placed(model, dtype, torch.device(device))


def twin_with_any_images(source: Any, **options: Any) -> Any:
    """Build a twin with its vision tower; or, if that fails, of the text side, which says why it has none."""
    try:
        return tiny_twin(source, images=True, **options)
    except NoTower as reason:
        try:
            twin = tiny_twin(source, **options)
        except InputError:
            raise reason from None
        twin.probes_no_tower = str(reason)
        return twin


def _add_adapter(model: Any, adapter: PeftAdapter) -> None:
    from peft import PeftConfig

    # A new LoRA adds zero unless its weights are drawn, and a twin lacks the layers and tokens that these number.
    changes: dict[str, Any] = {"init_lora_weights": False, "inference_mode": False}
    changes |= dict.fromkeys(["layers_to_transform", "layers_pattern", "layer_replication", "trainable_token_indices"])
    try:
        config = PeftConfig.from_pretrained(adapter.name, revision=adapter.commit)
        vars(config).update({key: value for key, value in changes.items() if hasattr(config, key)})
        model.add_adapter(config)
    except Exception as error:
        raise InputError(f"The adapter {adapter.name} does not fit a twin. Leave out --tiny. {quote(error)}") from error
    model.probes_adapter = adapter


def _build(config: Any, attn: str | None, trust_remote_code: bool, images: bool) -> Any:
    """Build the model with random weights, after checking on the meta device that it is small."""

    def create() -> Any:
        backend = loadable_backend(attn, torch.device("cpu"))
        options = {"attn_implementation": backend, "trust_remote_code": trust_remote_code}
        return auto_class(config, images=images).from_config(copy.deepcopy(config), **options).float()

    with torch.device("meta"):
        outline = create()
    check_backend(outline, attn)
    size = sum(tensor.numel() for tensor in (*outline.parameters(), *outline.buffers()))
    if size > MAX_PARAMETERS:
        raise MemoryError(f"it still has {size:,} parameters")
    model = create()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            _redraw_if_degenerate(name, parameter)
        if hasattr(model, "set_default_language"):
            model.set_default_language(config.languages[0])
    return model


def _redraw_if_degenerate(name: str, parameter: torch.Tensor) -> None:
    """Draw a parameter again if it starts at or near zero, which would shut a path that the trained model uses."""
    if not parameter.any() or not parameter.isfinite().all() or parameter.abs().max() > 1e4:
        parameter.normal_(0, 0.1)
    elif parameter.ndim > 1 and parameter.std() < 0.06 and "A_log" not in name:
        std = min(0.1, parameter[0].numel() ** -0.5) if parameter.ndim == 2 else 0.1
        parameter.normal_(0, std)


def _placed(model: Any, dtype: torch.dtype, device: torch.device) -> Any:
    for parameter in model.parameters():  # As in loading a checkpoint, buffers such as rope's stay float32.
        parameter.data = parameter.data.to(dtype)
    return model.to(device).eval()


def _try_out(model: Any, dtype: torch.dtype, device: torch.device, images: bool) -> None:
    """Raise if the twin cannot run. A model may use GPU kernels wherever they are installed, so try it on `device`."""
    if device != torch.device("cpu"):
        model = _placed(copy.deepcopy(model), dtype, device)
    if images:
        image_examples_for(model)
        return
    ids = torch.arange(20, 43, device=device)[None]
    target = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    with torch.no_grad(), checked_launches():
        model.eval()(input_ids=ids, use_cache=False, **target)
