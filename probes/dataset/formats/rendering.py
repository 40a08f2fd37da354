"""A draft as the text that the model reads, and which of its tokens an assistant-only loss trains."""

import inspect
import json
import re
from contextlib import suppress
from functools import cached_property
from importlib.util import find_spec
from typing import Any

import numpy as np

from ...errors import InputError
from .drafts import Draft
from .examples import SURELY_SHORT, Example, Text, plain, refuse_long_text, refuse_many_tokens, tokenize
from .messages import Messages

_MARKER = "§probe§"
_GENERATION = re.compile(r"\{%-?\s*generation\s*-?%\}")


class Renderer:
    """One tokenizer's way with chats, under one choice of loss."""

    def __init__(self, tokenizer: Any, *, completion_only: bool, assistant_only: bool) -> None:
        self.tokenizer = tokenizer
        self.completion_only = completion_only
        self.assistant_only = assistant_only

    def render(self, draft: Draft, warnings: set[str]) -> Text | Example:
        """Text that can be tokenized among others, or the example if it had to be tokenized by itself."""
        if isinstance(draft.answer, str):
            if self.assistant_only:
                raise InputError("--assistant-only-loss needs chats, and this row is plain text. Drop the flag.")
            text = plain(draft.prompt, draft.answer, self.tokenizer)
        else:
            prompt = self._fitted(draft.prompt, warnings)
            answer = self._fitted(draft.answer, warnings)
            start = self._text(prompt, draft.options, opens_answer=True) if prompt else ""
            text = Text(self._text(prompt + answer, draft.options), start, bool(self.tokenizer.chat_template))
            self._warn_of_template(prompt + answer, draft.options, text.whole, warnings)
        if not self.completion_only:
            text.prompt = ""
        if len(text.whole) <= SURELY_SHORT and not self.assistant_only:
            return text
        refuse_long_text(text.whole, self.tokenizer)
        (example,) = tokenize([text], self.tokenizer)
        refuse_many_tokens(len(example.ids))
        if not self.assistant_only:
            return example
        spoken = self._assistant_mask(prompt + answer, draft.options, text, warnings)
        return Example.masked(example.ids, example.trained() & spoken)

    def _text(self, messages: Messages, options: dict[str, Any], *, opens_answer: bool = False) -> str:
        """With the chat template where there is one. Else each turn is a line, and each answer ends in EOS."""
        if self.tokenizer.chat_template:
            options = {"chat_template": self._marked_template, **options, "add_generation_prompt": opens_answer}
            return self.tokenizer.apply_chat_template(messages, tokenize=False, **options)
        lines = [json.dumps(options["tools"], ensure_ascii=False) + "\n"] if options.get("tools") else []
        for message in messages:
            calls = message.get("tool_calls") or message.get("function_call")
            end = (self.tokenizer.eos_token or "\n") if message["role"] == "assistant" else "\n"
            lines.append(message["content"] + (json.dumps(calls, ensure_ascii=False) if calls else "") + end)
        return "".join(lines)

    def _fitted(self, messages: Messages, warnings: set[str]) -> Messages:
        """Each content as a string or as a list of parts, whichever the template can write."""
        fitted = []
        for message in messages:
            content = message["content"]
            if isinstance(content, list) and not self._takes_parts:
                content = "".join(part["text"] for part in content)
                warnings.add(
                    "The chat template takes no list of parts, so each message's parts were joined. "
                    "SFTTrainer does not join them, so do that before you train with it."
                )
            elif isinstance(content, str) and self._takes_parts and not self._takes_strings:
                content = [{"type": "text", "text": content}]
            fitted.append(message | {"content": content})
        return fitted

    def _trial(self, content: Any, **options: Any) -> str:
        with suppress(Exception):  # A template raises what it likes.
            return self._text([{"role": "user", "content": content}], options)
        return ""

    @cached_property
    def _takes_strings(self) -> bool:
        return _MARKER in self._trial(_MARKER)

    @cached_property
    def _takes_parts(self) -> bool:
        text = self._trial([{"type": "text", "text": _MARKER}])
        return _MARKER in text and f"'{_MARKER}'" not in text and f'"{_MARKER}"' not in text

    @cached_property
    def _drops_tools(self) -> bool:
        function = {"name": _MARKER, "description": "", "parameters": {"type": "object", "properties": {}}}
        return self._trial("a", tools=[{"type": "function", "function": function}]) == self._trial("a")

    def _warn_of_template(self, messages: Messages, options: dict[str, Any], text: str, warnings: set[str]) -> None:
        if not self.tokenizer.chat_template:
            warnings.add("The tokenizer has no chat template, so each turn is a line and each answer ends in EOS.")
            return
        if options.get("tools") and self._drops_tools:
            warnings.add("The chat template leaves tools out, so they are not counted, nor trained on.")
        for message in messages:
            content = message["content"]
            if isinstance(content, str) and content.strip()[-16:].strip() not in text and "</think>" not in content:
                warnings.add(f"The chat template leaves out or rewrites turns of the role {message['role'][:20]!r}.")
        without_calls = [{key: value for key, value in each.items() if key != "tool_calls"} for each in messages]
        with suppress(Exception):  # A template that needs them does not leave them out.
            if without_calls != messages and self._text(without_calls, options) == text:
                warnings.add("The chat template leaves tool calls out, so they are not counted, nor trained on.")

    @cached_property
    def _marked_template(self) -> str | None:
        """The template that SFTTrainer takes for an assistant-only loss, which marks the assistant's tokens."""
        if not self.assistant_only or not self.tokenizer.chat_template:
            return None
        templates = (_trls_template(self.tokenizer), self.tokenizer.get_chat_template())
        return next((template for template in templates if template and _GENERATION.search(template)), None)

    def _assistant_mask(
        self, messages: Messages, options: dict[str, Any], text: Text, warnings: set[str]
    ) -> np.ndarray:
        if self._marked_template:
            options = {"chat_template": self._marked_template, **options}
            encoded = self.tokenizer.apply_chat_template(
                messages, tokenize=True, return_dict=True, return_assistant_tokens_mask=True, **options
            )
            return np.array(encoded["assistant_masks"], dtype=bool)
        warnings.add(
            "No chat template marks the assistant's tokens with {% generation %}, so all that each assistant turn "
            "adds was taken as trained. SFTTrainer refuses assistant_only_loss without those marks."
        )
        encoded = self.tokenizer(text.whole, add_special_tokens=not text.templated, return_offsets_mapping=True)
        ends = np.array(encoded["offset_mapping"]).reshape(-1, 2)[:, 1]
        mask = np.zeros(len(ends), dtype=bool)
        for index in (index for index, message in enumerate(messages) if message["role"] == "assistant"):
            before = self._text(messages[:index], options, opens_answer=True) if index else ""
            after = self._text(messages[: index + 1], options)
            if not (text.whole.startswith(after) and after.startswith(before)):
                raise InputError(
                    "--assistant-only-loss cannot find the assistant's tokens: the chat template rewrites earlier "
                    "turns. Put {% generation %} and {% endgeneration %} around them in the template."
                )
            mask |= (ends > len(before)) & (ends <= len(after))
        return mask


def _trls_template(tokenizer: Any) -> str | None:
    """Recent versions of TRL keep a marked copy of many models' templates."""
    if find_spec("trl") is None:
        return None
    import trl

    choose = getattr(trl, "get_training_chat_template", None)
    if choose is None:
        return None
    options = {"require_prefix_preservation": False}
    with suppress(ValueError):  # It has no copy of this one.
        return choose(tokenizer, **(options if options.keys() <= inspect.signature(choose).parameters.keys() else {}))
    return None
