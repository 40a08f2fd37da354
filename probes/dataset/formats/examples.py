"""Tokenized examples, and making them of text within the limits on size."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...errors import InputError

#: The most that one example may hold. A tokenizer that runs out of memory aborts the process, so it is never let.
MAX_TOKENS = 1 << 20
MAX_CHARACTERS = 1 << 23
#: Text up to this long is within the limit even at four tokens a character.
SURELY_SHORT = MAX_TOKENS // 8
#: Cutting a text in two adds fewer tokens than this.
_SLACK = 16


@dataclass
class Example:
    ids: list[int]
    #: The tokens before the first that is trained on.
    prompt_length: int = 0
    place: str = ""
    #: (start, end) of each later stretch that is not trained on, such as a user's second turn.
    gaps: tuple[tuple[int, int], ...] = ()

    @classmethod
    def masked(cls, ids: list[int], trained: np.ndarray) -> "Example":
        edges = np.flatnonzero(np.diff(trained, prepend=True, append=True)).tolist()
        gaps = tuple(zip(edges[::2], edges[1::2], strict=True))
        if gaps and gaps[0][0] == 0:
            return cls(ids, gaps[0][1], gaps=gaps[1:])
        return cls(ids, gaps=gaps)

    def trained(self) -> np.ndarray:
        """For each token, whether it has a label."""
        mask = np.ones(len(self.ids), dtype=bool)
        for start, end in ((0, self.prompt_length), *self.gaps):
            mask[start:end] = False
        return mask

    @property
    def first_target(self) -> int:
        """Where the loss begins. Token 0 never counts, since nothing comes before it to predict it from."""
        if not self.prompt_length and self.gaps and self.gaps[0][0] == 1:
            return self.gaps[0][1]
        return max(self.prompt_length, 1)


@dataclass
class Text:
    """An example as the model will read it. `prompt` is the start of `whole` that is not trained on."""

    whole: str
    prompt: str = ""
    #: Whether a chat template wrote it, special tokens and all.
    templated: bool = False


def plain(prompt: str, completion: str, tokenizer: Any) -> Text:
    end = tokenizer.eos_token or ""
    return Text(prompt + completion + ("" if completion.endswith(end) else end), prompt)


def tokenize(texts: list[Text], tokenizer: Any) -> list[Example]:
    """As in TRL, the prompt ends where its own tokens and those of the whole first differ."""
    examples: dict[int, Example] = {}
    for templated in (False, True):
        group = {index: text for index, text in enumerate(texts) if text.templated == templated}
        wholes = _encode([text.whole for text in group.values()], tokenizer, templated)
        prompts = iter(_encode([text.prompt for text in group.values() if text.prompt], tokenizer, templated))
        for (index, text), whole in zip(group.items(), wholes, strict=True):
            examples[index] = Example(whole, _shared_start(next(prompts), whole) if text.prompt else 0)
    return [examples[index] for index in range(len(texts))]


def _encode(strings: list[str], tokenizer: Any, templated: bool) -> list[list[int]]:
    options = {"add_special_tokens": not templated, "return_attention_mask": False, "verbose": False}
    return tokenizer(strings, **options)["input_ids"] if strings else []


def _shared_start(prompt: list[int], whole: list[int]) -> int:
    if whole[: len(prompt)] == prompt:
        return len(prompt)
    return next((index for index, (a, b) in enumerate(zip(prompt, whole, strict=False)) if a != b), len(whole))


def refuse_long_text(text: str, tokenizer: Any) -> None:
    """Counts a long text's tokens a piece at a time, which takes little memory, and stops at the limit."""
    refuse_many_characters(len(text))
    tokens = 0
    for start in range(0, len(text), SURELY_SHORT) if len(text) > SURELY_SHORT else ():
        tokens += len(_encode([text[start : start + SURELY_SHORT]], tokenizer, True)[0]) - _SLACK
        refuse_many_tokens(tokens)


def refuse_many_characters(count: int) -> None:
    if count > MAX_CHARACTERS:
        raise InputError(f"{count:,} characters are past the limit of {MAX_CHARACTERS:,} in an example. Split it.")


def refuse_many_tokens(count: int) -> None:
    if count > MAX_TOKENS:
        raise InputError(f"the example is past the limit of {MAX_TOKENS:,} tokens. Split it.")


def within_vocabulary(examples: Iterator[Example], size: int | None) -> Iterator[Example]:
    for example in examples:
        if size and max(example.ids) >= size:
            raise InputError(f"{example.place}: token id {max(example.ids)} is past the vocabulary of {size}.")
        yield example
