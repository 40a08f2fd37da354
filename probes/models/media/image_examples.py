"""Putting drawn images into examples, in the format and with as many placeholders as the model turns out to take."""

import inspect
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

import torch
from torch import Tensor

from ...errors import InputError, out_of_memory, quote
from ...layout.modes import Batch
from ...layout.pytrees import tensors_in
from ...layout.stack import joined_media
from ...runtime import introspect
from ...runtime.build_layout import TOKEN_TYPES, placeholder_ids
from ...runtime.index_checks import checked_launches
from ...runtime.introspect import input_device
from ...runtime.kernels import reference_kernels
from ...runtime.state import accelerators, preserved, random_state_kept
from .image_formats import Canvas, ImageFormat, formats_for, sides_to_try

#: How many images the first examples get.
IMAGES_PER_EXAMPLE = (1, 0, 2, 1)
_TEXT = [20, 21, 22]
_OPENS = r"^(boi|(vision|image)_(start|bos))_token_(id|index)$"
_CLOSES = r"^(eoi|(vision|image)_end)_token_(id|index)$"
#: Of a model that does not check the count, the most placeholders that are tried.
_MOST_UNCHECKED = 300


class NoImageFormat(InputError):
    """No known image format fits this model."""


class NoPlaceholder(NoImageFormat):
    """The model takes one image for a whole row."""


@dataclass(frozen=True)
class ImageExamples:
    """How one model takes images."""

    canvas: Canvas
    image_format: ImageFormat
    takes: frozenset[str]
    placeholder: int
    #: Placeholders for one image.
    count: int
    #: 1 where the model cannot run without an image.
    fewest: int = 0

    @cached_property
    def tokens(self) -> list[int]:
        """The ids that stand for one image."""
        opens = sorted(introspect.token_ids(self.canvas.config, _OPENS))[:1]
        closes = sorted(introspect.token_ids(self.canvas.config, _CLOSES))[:1]
        return [*opens, *[self.placeholder] * self.count, *closes]

    def with_images(self, examples: Sequence[list[int]]) -> tuple[list[list[int]], list[int]]:
        """Return the examples with placeholders, and how many images each has. A text token precedes each image."""
        extended = []
        counts = []
        for number, ids in enumerate(examples):
            wanted = IMAGES_PER_EXAMPLE[number] if number < len(IMAGES_PER_EXAMPLE) else 0
            count = min(max(wanted, self.fewest), len(ids) - 1)
            opening = [token for place in range(count) for token in (ids[place], *self.tokens)]
            extended.append([*opening, *ids[count:]])
            counts.append(count)
        return extended, counts

    def arguments(self, ids: Tensor, lengths: Sequence[int], counts: Sequence[int], first: int = 0) -> Batch:
        """Return what a processor adds to one row of such examples, joined."""
        images = [self.image_format(self.canvas, first + number) | {"input_ids": ids} for number in range(sum(counts))]
        batch = joined_media(images)
        filled = (ids == self.placeholder).long()
        if "cross_attention_mask" in self.takes or "image_attention_mask" in self.takes:
            batch = {key: value.transpose(0, 1) for key, value in batch.items()}
            batch |= self._cross_attention_mask(filled, lengths, counts, batch)
        token_types = [key for key in TOKEN_TYPES if key in self.takes]
        if not self._is_prefix and token_types:
            batch[token_types[0]] = filled
        if "image_embeds_position_mask" in self.takes:
            batch["image_embeds_position_mask"] = filled
        return batch

    @property
    def _is_prefix(self) -> bool:
        """Whether token types part a prompt, which is read both ways, from an answer."""
        return introspect.setting(self.canvas.config, "use_bidirectional_attention") is True

    def _cross_attention_mask(
        self, filled: Tensor, lengths: Sequence[int], counts: Sequence[int], batch: Batch
    ) -> Batch:
        """Return the mask under which each token reads the last image before it in its own example."""
        latest = filled.cumsum(1) - 1
        first_of_example = torch.tensor(counts).cumsum(0) - torch.tensor(counts)
        first_own = first_of_example.repeat_interleave(torch.tensor(lengths))
        is_latest = latest[..., None] == torch.arange(sum(counts))
        visible = (is_latest & (latest >= first_own)[..., None]).long()
        if "aspect_ratio_mask" in batch:
            return {"cross_attention_mask": visible[..., None] * batch["aspect_ratio_mask"][:, None]}
        return {"image_attention_mask": visible.bool()}


def on_model(batch: Batch, model: Any) -> Batch:
    """Move the batch's tensors to the model's device, and its floats to the model's dtype."""
    device = input_device(model)
    moved = dict(batch)
    for key, value in batch.items():
        if isinstance(value, Tensor):
            moved[key] = value.to(device, model.dtype if value.is_floating_point() else None)
    return moved


def takes_images(model: Any) -> bool:
    return next(formats_for(_arguments_of(model)), None) is not None


def _arguments_of(model: Any) -> frozenset[str]:
    """Return the names that the model's forward takes. A head may hand on what only its backbone names."""
    parameters = inspect.signature(model.forward).parameters
    return frozenset(parameters) | frozenset(inspect.signature(model.base_model.forward).parameters)


def image_examples_for(model: Any) -> ImageExamples:
    """Find the first format and size under which an image moves the text behind it."""
    takes = _arguments_of(model)
    failures: list[str] = []
    placeholder = _placeholder(model.config, takes)
    kernels = reference_kernels(introspect.backend(model), input_device(model))
    with preserved(model), random_state_kept(accelerators(model)), kernels, torch.no_grad(), checked_launches():
        model.eval()
        for image_format, side in product(formats_for(takes), sides_to_try(model.config)):
            examples = ImageExamples(Canvas(model.config, side), image_format, takes, placeholder, 1)
            fitting = _with_count(model, examples, failures)
            if fitting is not None:
                return replace(fitting, fewest=int(_needs_an_image(model)))
    reason = failures[0] if failures else "Its forward takes no pixels in a form that is known."
    raise NoImageFormat(f"No picture could be crafted for {type(model).__name__}. {reason}")


def _needs_an_image(model: Any) -> bool:
    ids = torch.tensor([_TEXT])
    batch = {"input_ids": ids, "use_cache": False}
    if model.config.is_encoder_decoder:
        batch["decoder_input_ids"] = ids
    try:
        with preserved(model):
            model(**on_model(batch, model))
    except Exception as error:
        if out_of_memory(error):
            raise
        return True
    return False


def _placeholder(config: Any, takes: frozenset[str]) -> int:
    """Return the id that stands for an image.

    A model that is told by a mask where the image goes needs no id of its own, and gets an ordinary one.
    """
    ids = placeholder_ids(config)
    if ids:
        return min(ids, key=ids.__getitem__)
    if takes & {"image_embeds_position_mask", "image_attention_mask"}:
        return min(introspect.token_ids(config) or {0}) + 9
    raise NoPlaceholder(
        f"{config.model_type} has no placeholder token, so no example of a row can have its own picture."
    )


def _with_count(model: Any, examples: ImageExamples, failures: list[str]) -> ImageExamples | None:
    """Find how many placeholders an image takes: the model accepts that count, and refuses one more.

    Returns None if there is no such count, or if a larger image is to be tried.
    """

    def output(count: int, first: int = 0) -> Tensor | str:
        """Return the last token's output, or the error that the model raised."""
        sized = replace(examples, count=count)
        ids = torch.tensor([[_TEXT[0], *sized.tokens, *_TEXT[1:]]])
        try:
            batch = {"input_ids": ids, "use_cache": False} | sized.arguments(ids, [ids.shape[1]], [1], first)
            if model.config.is_encoder_decoder:
                batch["decoder_input_ids"] = torch.tensor([_TEXT])
            with preserved(model):
                outputs = tensors_in(model(**on_model(batch, model)))
                return next(iter(outputs.values()))[0, -1]
        except Exception as error:
            if out_of_memory(error):
                raise
            return quote(error)

    first = output(1)
    by_cross_attention = bool(examples.takes & {"cross_attention_mask", "image_attention_mask"})
    for count in _counts_to_try(first, model.config):
        one = first if count == 1 else output(count)
        if isinstance(one, Tensor) and (by_cross_attention or isinstance(output(count + 1), str)):
            other = output(count, first=1)
            if isinstance(other, Tensor) and other.isfinite().all() and not torch.equal(one, other):
                if count > 1 or by_cross_attention or _is_largest(examples):
                    return replace(examples, count=count)
                return None  # An image of one token says little, so a larger one is preferred.
            break
    failures.append(first if isinstance(first, str) else "The picture does not reach the text.")
    return None


def _is_largest(examples: ImageExamples) -> bool:
    return examples.canvas.side == sides_to_try(examples.canvas.config)[-1]


def _counts_to_try(first: Tensor | str, config: Any) -> Iterator[int]:
    """Yield the likely numbers of placeholders.

    A model that refuses one says which it wanted, in tokens or in values.
    """
    if isinstance(first, Tensor):
        yield from range(1, _MOST_UNCHECKED)
    elif re.search("token|shape mismatch", first):
        width = introspect.setting(config, "hidden_size") or 1
        numbers = [int(number) for number in re.findall(r"\d+", first)]
        counts = [count for number in numbers for count in (number, number // width) if 1 < count <= 1 << 13]
        yield from dict.fromkeys(counts)
