"""The row that a survey probes, as each mode packs it: with images for an image-text model, twice for a decoder."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import nn

from ..codes import finding
from ..diagnosis.media.changes import with_mrope
from ..evidence import Evidence
from ..layout.mode_names import TREE
from ..layout.modes import Batch, pack
from ..measures import not_covered
from ..models.media.image_examples import ImageExamples, NoImageFormat, image_examples_for, on_model, takes_images
from ..runtime import introspect
from ..runtime.build_call import new_call
from ..runtime.build_layout import placeholder_ids, shifted_right
from ..runtime.call import Call
from ..runtime.introspect import input_device

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer


class SurveyRow:
    """The examples of a survey, from which each mode's model call is built."""

    def __init__(
        self, model: nn.Module, tokenizer: "Tokenizer | None", examples: Sequence[list[int]], *, images: bool
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.core = introspect.find_core(model)
        self.examples = list(examples)
        #: For each example, how many images it holds.
        self._image_counts: list[int] = []
        self._images: ImageExamples | None = None
        #: Why the row holds no image, for a model that could take one.
        self._why_no_images = getattr(self.core, "probes_no_tower", "")
        if takes_images(self.core):
            self._why_no_images = "The row holds text alone."
        if images and takes_images(self.core):
            try:
                self._images = image_examples_for(self.core)
                self.examples, self._image_counts = self._images.with_images(examples)
            except NoImageFormat as reason:
                self._why_no_images = str(reason)

    def call(self, mode: str) -> Call:
        """Pack the examples under one mode."""
        is_encoder_decoder = self.core.config.is_encoder_decoder
        is_causal = mode == TREE or (not is_encoder_decoder and self._is_causal)
        batch, lengths = self._pack(self.examples, mode, causal=is_causal)
        if self._images is not None:
            image_inputs = self._images.arguments(batch["input_ids"].cpu(), lengths, self._image_counts)
            batch |= on_model(image_inputs, self.core)
        if is_encoder_decoder:
            batch |= self._decoder_inputs(mode)
        call = new_call(self.model, batch, lengths, tokenizer=self.tokenizer)
        if self._images is not None and "position_ids" in batch:
            return call.run_preserving_state(lambda: with_mrope(call))
        return call

    @property
    def _is_causal(self) -> bool:
        return bool(introspect.declared_causal(self.core))

    def _pack(self, examples: Sequence[list[int]], mode: str, *, causal: bool) -> tuple[Batch, list[int]]:
        return pack(examples, mode, dtype=self.core.dtype, device=input_device(self.model), causal=causal)

    def _decoder_inputs(self, mode: str) -> Batch:
        """Pack the targets. Each is a copy of its source, so that one mask serves the encoder and cross-attention."""
        placeholders = placeholder_ids(self.core.config)
        targets = []
        for ids in self.examples:
            labels = [ids[0] if token in placeholders else token for token in ids]
            targets.append(shifted_right(self.core, torch.tensor([labels]))[0].tolist())
        batch, _ = self._pack(targets, mode, causal=True)
        return {f"decoder_{key}": batch[key] for key in ("input_ids", "attention_mask", "position_ids") if key in batch}

    def remarks(self, call: Call) -> Iterator[Evidence]:
        """Yield what a reader has to know of this batch to make one like it."""
        notes = []
        if self._images is None and self._why_no_images:
            yield Evidence.from_findings("row", coverage=[not_covered("images", self._why_no_images)])
        elif self._images is not None:
            notes.append(
                f"The row holds {sum(self._image_counts)} generated images, of {self._images.count} token(s) each."
            )
        if getattr(call.batch.get("position_ids"), "ndim", 0) == 3:
            rows = len(call.batch["position_ids"])
            first = "the text's positions, then " if rows > 3 else ""
            notes.append(
                f"position_ids has {rows} rows: {first}those that get_rope_index gives each example by itself."
            )
        if call.has_source:
            notes.append(
                "The decoder gets the same positions and mask, as decoder_*, and targets as long as their sources. "
                "With other lengths, cross-attention needs a mask of its own."
            )
        yield Evidence.from_findings("row", [finding("crafted-batch", note) for note in notes])
