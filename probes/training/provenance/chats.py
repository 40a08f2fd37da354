"""Telling one conversation, which holds many EOS tokens, from several examples joined together."""

from contextlib import suppress
from typing import Any


def _tight(text: str) -> str:
    return "".join(text.split())  # Decoding may add spaces around special tokens.


class ChatShape:
    """What a tokenizer's chat template puts between turns, and what it puts only at the start."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.between: list[str] = []
        self.openings: list[str] = []
        if not getattr(tokenizer, "chat_template", None):
            return
        for roles in (["user", "assistant"] * 2, ["system", "user", "assistant"]):
            with suppress(Exception):  # Some templates refuse a system turn.
                turns = [{"role": role, "content": "§§"} for role in roles]
                opening, *rest = _tight(tokenizer.apply_chat_template(turns, tokenize=False)).split("§§")
                self.between += filter(None, rest[:-1])
                if opening and not any(opening in text for text in self.between):
                    self.openings.append(opening)

    def is_one_chat(self, ids: list[int]) -> bool:
        if not self.between:
            return False
        text = _tight(self.tokenizer.decode(ids))
        restarts = any(text.count(opening) > 1 for opening in self.openings)
        return any(mark in text for mark in self.between) and not restarts
