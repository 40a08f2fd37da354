"""Examples and a tokenizer to stand in for those that a folder lacks."""

import random
from collections.abc import Mapping
from typing import Any

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from ...dataset.load import Row

_WORDS = ("red", "fox", "runs", "over", "old", "logs", "and", "naps", "by", "a", "cold", "lake")
_TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }} {% if turn.role == 'assistant' %}"
    "{% generation %}{{ turn.content }} {{ eos_token }}{% endgeneration %} {% else %}{{ turn.content }} {% endif %}"
    "{% endfor %}{% if add_generation_prompt %}assistant {% endif %}"
)


def made_up_rows(settings: Mapping[str, Any], *, preference: bool) -> list[Row]:
    """Return short examples of uneven length, in the format that these settings need."""
    rng = random.Random(0)

    def words() -> str:
        return " ".join(rng.choices(_WORDS, k=rng.randint(2, 7)))

    def row() -> Row:
        if preference:
            return {"prompt": words(), "chosen": f" {words()}", "rejected": f" {words()}"}
        if settings.get("assistant_only_loss"):
            return {"messages": [{"role": role, "content": words()} for role in ("user", "assistant")]}
        if settings.get("completion_only_loss"):
            return {"prompt": words(), "completion": f" {words()}"}
        return {settings.get("dataset_text_field") or "text": f"{words()} {words()}"}

    return [row() for _ in range(64)]


def made_up_tokenizer() -> PreTrainedTokenizerFast:
    """Return a tokenizer that knows the words of the made-up examples."""
    tokens = ("<pad>", "<unk>", "</s>", "user", "assistant", *_WORDS)
    backend = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        unk_token="<unk>",
        eos_token="</s>",
        chat_template=_TEMPLATE,
        model_input_names=["input_ids", "attention_mask"],
    )
