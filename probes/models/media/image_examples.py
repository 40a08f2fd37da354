"""Putting drawn pictures into examples, in the form and with as many placeholders as the model turns out to take."""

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
from .image_formats import Canvas, ImageFormat, forms_for, sides_to_try

#: How many pictures the first examples get.
PICTURES = (1, 0, 2, 1)
_TEXT = [20, 21, 22]
_OPENS = r"^(boi|(vision|image)_(start|bos))_token_(id|index)$"
_CLOSES = r"^(eoi|(vision|image)_end)_token_(id|index)$"
#: Of a model that does not check the count, the most placeholders that are tried.
_MOST_UNCHECKED = 300


class NoImageFormat(InputError):
    """No known form of picture fits this model."""


class NoPlaceholder(NoImageFormat):
    """The model takes one picture for a whole row."""


@dataclass(frozen=True)
class ImageExamples:
    """How one model takes pictures."""

    canvas: Canvas
    form: ImageFormat
    takes: frozenset[str]
    placeholder: int
    #: Placeholders for one picture.
    count: int
    #: 1 where the model cannot run without a picture.
    fewest: int = 0

    @cached_property
    def tokens(self) -> list[int]:
        opens, closes = (sorted(introspect.token_ids(self.canvas.config, each))[:1] for each in (_OPENS, _CLOSES))
        return [*opens, *[self.placeholder] * self.count, *closes]

    def with_images(self, examples: Sequence[list[int]]) -> tuple[list[list[int]], list[int]]:
        """The examples with placeholders, and how many pictures each has. Text opens each, and parts two pictures."""
        done = []
        counts = []
        for number, ids in enumerate(examples):
            counts.append(min(max(PICTURES[number] if number < len(PICTURES) else 0, self.fewest), len(ids) - 1))
            shown = [token for place in range(counts[-1]) for token in (ids[place], *self.tokens)]
            done.append([*shown, *ids[counts[-1] :]])
        return done, counts

    def arguments(self, ids: Tensor, lengths: Sequence[int], counts: Sequence[int], first: int = 0) -> Batch:
        """What a processor adds to one row of such examples, joined."""
        pictures = [self.form(self.canvas, first + number) | {"input_ids": ids} for number in range(sum(counts))]
        batch = joined_media(pictures)
        filled = (ids == self.placeholder).long()
        if "cross_attention_mask" in self.takes or "image_attention_mask" in self.takes:
            batch = {key: value.transpose(0, 1) for key, value in batch.items()}
            batch |= self._seen_from(filled, lengths, counts, batch)
        types = [*(key for key in TOKEN_TYPES if key in self.takes)][:1]
        if self._is_prefix:
            types = []
        return batch | dict.fromkeys([*types, *self.takes & {"image_embeds_position_mask"}], filled)

    @property
    def _is_prefix(self) -> bool:
        """Whether token types part a prompt, which is read both ways, from an answer."""
        return introspect.setting(self.canvas.config, "use_bidirectional_attention") is True

    def _seen_from(self, filled: Tensor, lengths: Sequence[int], counts: Sequence[int], batch: Batch) -> Batch:
        """For cross-attention: each token reads the last picture before it in its own example."""
        latest = filled.cumsum(1) - 1
        firsts = (torch.tensor(counts).cumsum(0) - torch.tensor(counts)).repeat_interleave(torch.tensor(lengths))
        seen = ((latest[..., None] == torch.arange(sum(counts))) & (latest >= firsts)[..., None]).long()
        if "aspect_ratio_mask" in batch:
            return {"cross_attention_mask": seen[..., None] * batch["aspect_ratio_mask"][:, None]}
        return {"image_attention_mask": seen.bool()}


def on_model(batch: Batch, model: Any) -> Batch:
    device = input_device(model)
    return {
        key: value.to(device, model.dtype if value.is_floating_point() else None) if torch.is_tensor(value) else value
        for key, value in batch.items()
    }


def takes_images(model: Any) -> bool:
    return next(forms_for(_arguments_of(model)), None) is not None


def _arguments_of(model: Any) -> frozenset[str]:
    """A head may hand on what only its backbone names."""
    parameters = inspect.signature(model.forward).parameters
    return frozenset(parameters) | frozenset(inspect.signature(model.base_model.forward).parameters)


def image_examples_for(model: Any) -> ImageExamples:
    """The first form and size under which a picture moves the text behind it."""
    takes = _arguments_of(model)
    failures = list[str]()
    placeholder = _placeholder(model.config, takes)
    kernels = reference_kernels(introspect.backend(model), input_device(model))
    with preserved(model), random_state_kept(accelerators(model)), kernels, torch.no_grad(), checked_launches():
        model.eval()
        for form, side in product(forms_for(takes), sides_to_try(model.config)):
            maker = ImageExamples(Canvas(model.config, side), form, takes, placeholder, 1)
            found = _with_count(model, maker, failures)
            if found is not None:
                return replace(found, fewest=int(_needs_a_picture(model)))
    reason = failures[0] if failures else "Its forward takes no pixels in a form that is known."
    raise NoImageFormat(f"No picture could be crafted for {type(model).__name__}. {reason}")


def _needs_a_picture(model: Any) -> bool:
    ids = torch.tensor([_TEXT])
    batch = {"input_ids": ids, "use_cache": False}
    batch |= {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    try:
        with preserved(model):
            model(**on_model(batch, model))
    except Exception as error:
        if out_of_memory(error):
            raise
        return True
    return False


def _placeholder(config: Any, takes: frozenset[str]) -> int:
    """A model that is told by a mask where the picture goes needs no id of its own for that."""
    ids = placeholder_ids(config)
    if ids:
        return min(ids, key=ids.__getitem__)
    if takes & {"image_embeds_position_mask", "image_attention_mask"}:
        return min(introspect.token_ids(config) or {0}) + 9
    raise NoPlaceholder(
        f"{config.model_type} has no placeholder token, so no example of a row can have its own picture."
    )


def _with_count(model: Any, maker: ImageExamples, failures: list[str]) -> ImageExamples | None:
    """The right count is taken, and one more is not."""

    def output(count: int, first: int = 0) -> Tensor | str:
        sized = replace(maker, count=count)
        ids = torch.tensor([[_TEXT[0], *sized.tokens, *_TEXT[1:]]])
        try:
            batch = {"input_ids": ids, "use_cache": False} | sized.arguments(ids, [ids.shape[1]], [1], first)
            batch |= {"decoder_input_ids": torch.tensor([_TEXT])} if model.config.is_encoder_decoder else {}
            with preserved(model):
                return next(iter(tensors_in(model(**on_model(batch, model))).values()))[0, -1]
        except Exception as error:
            if out_of_memory(error):
                raise
            return quote(error)

    first = output(1)
    by_cross_attention = bool(maker.takes & {"cross_attention_mask", "image_attention_mask"})
    for count in _counts(first, model.config):
        one = first if count == 1 else output(count)
        if isinstance(one, Tensor) and (by_cross_attention or isinstance(output(count + 1), str)):
            other = output(count, first=1)
            if isinstance(other, Tensor) and other.isfinite().all() and not torch.equal(one, other):
                return replace(maker, count=count) if count > 1 or by_cross_attention or _is_last(maker) else None
            break
    failures.append(first if isinstance(first, str) else "The picture does not reach the text.")
    return None


def _is_last(maker: ImageExamples) -> bool:
    """A picture of one token says little, so a larger one is preferred."""
    return maker.canvas.side == sides_to_try(maker.canvas.config)[-1]


def _counts(first: Tensor | str, config: Any) -> Iterator[int]:
    """A model that refuses a count says which it wanted, in tokens or in values."""
    if isinstance(first, Tensor):
        yield from range(1, _MOST_UNCHECKED)
    elif re.search("token|shape mismatch", first):
        width = introspect.setting(config, "hidden_size") or 1
        numbers = [int(number) for number in re.findall(r"\d+", first)]
        counts = [count for number in numbers for count in (number, number // width) if 1 < count <= 1 << 13]
        yield from dict.fromkeys(counts)
