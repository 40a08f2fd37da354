"""Writing a draft as the text that the model reads, and finding the tokens that an assistant-only loss trains.

Without a template, each turn is a line and each answer ends in EOS. Under one with no `{% generation %}` marks, which
TRL refuses, an assistant-only loss trains all that each assistant turn adds.
"""

import inspect
import json
import re
from contextlib import suppress
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np

from ...errors import InputError
from ..examples import Example, refuse_many_tokens
from ..formats.drafts import Draft
from ..formats.messages import Messages
from .tokenizing import SURELY_SHORT, ExampleText, plain_text, refuse_long_text, tokenize

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

#: Given to a template, to see what it does with a message's content.
_MARKER = "§probe§"
_GENERATION_TAG = re.compile(r"\{%-?\s*generation\s*-?%\}")


class Renderer:
    """Renders drafts with one tokenizer's chat template, under one choice of loss."""

    def __init__(self, tokenizer: "Tokenizer", *, completion_only: bool, assistant_only: bool) -> None:
        self.tokenizer = tokenizer
        self.completion_only = completion_only
        self.assistant_only = assistant_only

    def render(self, draft: Draft, warnings: set[str]) -> ExampleText | Example:
        """Return text that can be tokenized in a batch, or the example if it had to be tokenized by itself."""
        if isinstance(draft.answer, str):
            if self.assistant_only:
                raise InputError("--assistant-only-loss needs chats, and this row is plain text. Drop the flag.")
            messages = []
            text = plain_text(draft.prompt, draft.answer, self.tokenizer)
        else:
            prompt = self._fit_to_template(draft.prompt, warnings)
            messages = prompt + self._fit_to_template(draft.answer, warnings)
            prompt_text = self._apply(prompt, draft.options, add_generation_prompt=True) if prompt else ""
            whole_text = self._apply(messages, draft.options)
            text = ExampleText(whole_text, prompt_text, templated=bool(self.tokenizer.chat_template))
            self._warn_of_omissions(messages, draft.options, whole_text, warnings)
        if not self.completion_only:
            text.prompt = ""
        if len(text.whole) <= SURELY_SHORT and not self.assistant_only:
            return text

        refuse_long_text(text.whole, self.tokenizer)
        (example,) = tokenize([text], self.tokenizer)
        refuse_many_tokens(len(example.ids))
        if not self.assistant_only:
            return example
        if self._marked_template:
            assistant_mask = self._mask_from_marks(messages, draft.options)
        else:
            assistant_mask = self._mask_from_offsets(messages, draft.options, text, warnings)
        return Example.masked(example.ids, example.trained() & assistant_mask)

    def _apply(self, messages: Messages, options: dict[str, Any], *, add_generation_prompt: bool = False) -> str:
        """Write the messages as text, with the chat template where there is one."""
        if not self.tokenizer.chat_template:
            return self._as_lines(messages, options.get("tools"))
        options = {"chat_template": self._marked_template, **options, "add_generation_prompt": add_generation_prompt}
        return self.tokenizer.apply_chat_template(messages, tokenize=False, **options)

    def _as_lines(self, messages: Messages, tools: list[dict[str, Any]] | None) -> str:
        """Write each turn as a line, and end each answer with EOS."""
        pieces = []
        if tools:
            pieces.append(json.dumps(tools, ensure_ascii=False) + "\n")
        for message in messages:
            pieces.append(message["content"])
            calls = message.get("tool_calls") or message.get("function_call")
            if calls:
                pieces.append(json.dumps(calls, ensure_ascii=False))
            if message["role"] == "assistant" and self.tokenizer.eos_token:
                pieces.append(self.tokenizer.eos_token)
            else:
                pieces.append("\n")
        return "".join(pieces)

    def _fit_to_template(self, messages: Messages, warnings: set[str]) -> Messages:
        """Give each content as a string or as a list of parts, whichever the template can write."""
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

    def _try_user_turn(self, content: str | list[dict[str, str]], **options: Any) -> str:
        """Return the template's text for one user's turn, or "" if it refuses the turn."""
        with suppress(Exception):  # A template is the user's code, and raises what it likes.
            return self._apply([{"role": "user", "content": content}], options)
        return ""

    @cached_property
    def _takes_strings(self) -> bool:
        return _MARKER in self._try_user_turn(_MARKER)

    @cached_property
    def _takes_parts(self) -> bool:
        text = self._try_user_turn([{"type": "text", "text": _MARKER}])
        prints_the_list = f"'{_MARKER}'" in text or f'"{_MARKER}"' in text
        return _MARKER in text and not prints_the_list

    @cached_property
    def _drops_tools(self) -> bool:
        function = {"name": _MARKER, "description": "", "parameters": {"type": "object", "properties": {}}}
        tools = [{"type": "function", "function": function}]
        return self._try_user_turn("a", tools=tools) == self._try_user_turn("a")

    def _drops_tool_calls(self, messages: Messages, options: dict[str, Any], text: str) -> bool:
        if not any("tool_calls" in message for message in messages):
            return False
        without_calls = [dict(message) for message in messages]
        for message in without_calls:
            message.pop("tool_calls", None)
        with suppress(Exception):  # A template that raises without them does not leave them out.
            return self._apply(without_calls, options) == text
        return False

    def _warn_of_omissions(self, messages: Messages, options: dict[str, Any], text: str, warnings: set[str]) -> None:
        """Add a warning for each part of the chat that is not in its text."""
        if not self.tokenizer.chat_template:
            warnings.add("The tokenizer has no chat template, so each turn is a line and each answer ends in EOS.")
            return
        if options.get("tools") and self._drops_tools:
            warnings.add("The chat template leaves tools out, so they are not counted, nor trained on.")
        for message in messages:
            content = message["content"]
            if not isinstance(content, str) or "</think>" in content:
                continue
            ending = content.strip()[-16:].strip()
            if ending not in text:
                warnings.add(f"The chat template leaves out or rewrites turns of the role {message['role'][:20]!r}.")
        if self._drops_tool_calls(messages, options, text):
            warnings.add("The chat template leaves tool calls out, so they are not counted, nor trained on.")

    @cached_property
    def _marked_template(self) -> str | None:
        """The template that SFTTrainer takes for an assistant-only loss, which marks the assistant's tokens."""
        if not self.assistant_only or not self.tokenizer.chat_template:
            return None
        for template in (_trl_training_template(self.tokenizer), self.tokenizer.get_chat_template()):
            if template and _GENERATION_TAG.search(template):
                return template
        return None

    def _mask_from_marks(self, messages: Messages, options: dict[str, Any]) -> np.ndarray:
        options = {"chat_template": self._marked_template, **options}
        encoded = self.tokenizer.apply_chat_template(
            messages, tokenize=True, return_dict=True, return_assistant_tokens_mask=True, **options
        )
        return np.array(encoded["assistant_masks"], dtype=bool)

    def _mask_from_offsets(
        self, messages: Messages, options: dict[str, Any], text: ExampleText, warnings: set[str]
    ) -> np.ndarray:
        """Mark the tokens that end within the text that an assistant's turn adds."""
        warnings.add(
            "No chat template marks the assistant's tokens with {% generation %}, so all that each assistant turn "
            "adds was taken as trained. SFTTrainer refuses assistant_only_loss without those marks."
        )
        encoded = self.tokenizer(text.whole, add_special_tokens=not text.templated, return_offsets_mapping=True)
        token_ends = np.array(encoded["offset_mapping"]).reshape(-1, 2)[:, 1]
        mask = np.zeros(len(token_ends), dtype=bool)
        for index, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            before = self._apply(messages[:index], options, add_generation_prompt=True) if index else ""
            after = self._apply(messages[: index + 1], options)
            if not (text.whole.startswith(after) and after.startswith(before)):
                raise InputError(
                    "--assistant-only-loss cannot find the assistant's tokens: the chat template rewrites earlier "
                    "turns. Put {% generation %} and {% endgeneration %} around them in the template."
                )
            mask |= (token_ends > len(before)) & (token_ends <= len(after))
        return mask


def _trl_training_template(tokenizer: "Tokenizer") -> str | None:
    """Return TRL's marked copy of the tokenizer's template. Recent versions keep one for many models."""
    if find_spec("trl") is None:
        return None
    import trl

    get_template = getattr(trl, "get_training_chat_template", None)
    if get_template is None:
        return None
    options = {}
    if "require_prefix_preservation" in inspect.signature(get_template).parameters:
        options["require_prefix_preservation"] = False
    try:
        return get_template(tokenizer, **options)
    except ValueError:  # It has no copy of this one.
        return None
