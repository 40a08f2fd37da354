"""The row that a survey probes, as each mode packs it: with pictures for an image-text model, twice for a decoder."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from ..codes import finding
from ..diagnosis.media.changes import with_mrope
from ..evidence import Evidence
from ..layout.modes import Batch, pack
from ..measures import not_covered
from ..models.media.image_examples import ImageExamples, NoImageFormat, image_examples_for, on_model, takes_images
from ..runtime import introspect
from ..runtime.build_call import new_call
from ..runtime.build_layout import placeholder_ids, shifted_right
from ..runtime.call import Call
from ..runtime.introspect import input_device


class SurveyRow:
    def __init__(self, model: nn.Module, tokenizer: Any, examples: Sequence[list[int]], *, images: bool) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.core = introspect.find_core(model)
        self.examples = list(examples)
        self._counts = list[int]()
        self._easel: ImageExamples | None = None
        self._no_images = getattr(self.core, "probes_no_tower", "")
        if takes_images(self.core):
            self._no_images = "The row holds text alone."
        if images and takes_images(self.core):
            try:
                self._easel = image_examples_for(self.core)
                self.examples, self._counts = self._easel.with_images(examples)
            except NoImageFormat as reason:
                self._no_images = str(reason)

    def call(self, mode: str) -> Call:
        encodes = self.core.config.is_encoder_decoder
        batch, lengths = self._packed(self.examples, mode, causal=not encodes and self._is_causal)
        if self._easel is not None:
            batch |= on_model(self._easel.arguments(batch["input_ids"].cpu(), lengths, self._counts), self.core)
        if encodes:
            batch |= self._for_the_decoder(mode)
        call = new_call(self.model, batch, lengths, tokenizer=self.tokenizer)
        has_rows = self._easel is not None and "position_ids" in batch
        return call.run_preserving_state(lambda: with_mrope(call)) if has_rows else call

    @property
    def _is_causal(self) -> bool:
        return bool(introspect.declared_causal(self.core))

    def _packed(self, examples: Sequence[list[int]], mode: str, *, causal: bool) -> tuple[Batch, list[int]]:
        return pack(examples, mode, dtype=self.core.dtype, device=input_device(self.model), causal=causal)

    def _for_the_decoder(self, mode: str) -> Batch:
        """Each target is a copy of its source, so that one mask serves the encoder and cross-attention."""
        filled = placeholder_ids(self.core.config)
        labels = [[ids[0] if token in filled else token for token in ids] for ids in self.examples]
        targets = [shifted_right(self.core, torch.tensor([each]))[0].tolist() for each in labels]
        batch = self._packed(targets, mode, causal=True)[0]
        return {f"decoder_{key}": batch[key] for key in ("input_ids", "attention_mask", "position_ids") if key in batch}

    def remarks(self, call: Call) -> Iterator[Evidence]:
        """What a reader has to know of this batch to make one like it."""
        notes = []
        if self._easel is None and self._no_images:
            yield Evidence.from_findings("row", coverage=[not_covered("images", self._no_images)])
        elif self._easel is not None:
            notes.append(f"The row holds {sum(self._counts)} drawn pictures, of {self._easel.count} token(s) each.")
        if getattr(call.batch.get("position_ids"), "ndim", 0) == 3:
            rows = len(call.batch["position_ids"])
            first = "the text's positions, then " if rows > 3 else ""
            notes.append(
                f"position_ids has {rows} rows: {first}those that get_rope_index gives each example by itself."
            )
        if call.has_source:
            notes.append(
                "The decoder gets the same marks, as decoder_*, and targets as long as their sources. With other "
                "lengths, cross-attention needs a mask of its own."
            )
        yield Evidence.from_findings("row", [finding("crafted-batch", note) for note in notes])
