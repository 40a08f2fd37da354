"""Tokenizing the text of examples, as TRL does."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..examples import MAX_TOKENS, Example, refuse_many_characters, refuse_many_tokens

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

#: Text up to this long is within the limit even at four tokens a character.
SURELY_SHORT = MAX_TOKENS // 8
#: Cutting a text in two adds fewer tokens than this.
_TOKENS_PER_CUT = 16


@dataclass
class ExampleText:
    """An example as the model will read it. `prompt` is the start of `whole` that is not trained on."""

    whole: str
    prompt: str = ""
    #: Whether a chat template wrote it, special tokens and all.
    templated: bool = False


def plain_text(prompt: str, completion: str, tokenizer: "Tokenizer") -> ExampleText:
    """Join a prompt and its completion, and end them with EOS."""
    eos = tokenizer.eos_token or ""
    if not completion.endswith(eos):
        completion += eos
    return ExampleText(prompt + completion, prompt)


def tokenize(texts: list[ExampleText], tokenizer: "Tokenizer") -> list[Example]:
    """Tokenize the texts in batches. As in TRL, a prompt ends where its tokens and those of the whole first differ."""
    examples: dict[int, Example] = {}
    for templated in (False, True):
        group = {index: text for index, text in enumerate(texts) if text.templated == templated}
        wholes = [text.whole for text in group.values()]
        prompts = [text.prompt for text in group.values() if text.prompt]
        whole_ids = _encode(wholes, tokenizer, add_special_tokens=not templated)
        prompt_ids = iter(_encode(prompts, tokenizer, add_special_tokens=not templated))
        for (index, text), ids in zip(group.items(), whole_ids, strict=True):
            prompt_length = _common_prefix_length(next(prompt_ids), ids) if text.prompt else 0
            examples[index] = Example(ids, prompt_length)
    return [examples[index] for index in range(len(texts))]


def refuse_long_text(text: str, tokenizer: "Tokenizer") -> None:
    """Raise if the text is past the limits. It is counted a piece at a time, which takes little memory."""
    refuse_many_characters(len(text))
    if len(text) <= SURELY_SHORT:
        return
    tokens = 0
    for start in range(0, len(text), SURELY_SHORT):
        (ids,) = _encode([text[start : start + SURELY_SHORT]], tokenizer, add_special_tokens=False)
        tokens += len(ids) - _TOKENS_PER_CUT
        refuse_many_tokens(tokens)


def _encode(strings: list[str], tokenizer: "Tokenizer", *, add_special_tokens: bool) -> list[list[int]]:
    if not strings:
        return []
    encoded = tokenizer(strings, add_special_tokens=add_special_tokens, return_attention_mask=False, verbose=False)
    return encoded["input_ids"]


def _common_prefix_length(prompt: list[int], whole: list[int]) -> int:
    if whole[: len(prompt)] == prompt:
        return len(prompt)
    for index, (in_prompt, in_whole) in enumerate(zip(prompt, whole, strict=False)):
        if in_prompt != in_whole:
            return index
    return len(whole)
