"""Turns the prompts and completions that TRL passes to a reward function into the text that the model read or wrote."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from capcritic.common.errors import RequestError
from capcritic.common.readers.cells import chat_message_text


class TrainerTokenizer:
    """Gives access to the tokenizer and the chat template of TRL's trainer, during one call to a reward function.

    `trainer` is None if the caller is not TRL's trainer. `extra_end_token_ids` are added to the token ids that the
    trainer stops on.
    """

    def __init__(self, trainer: Any, extra_end_token_ids: set[int]) -> None:
        self._trainer = trainer
        self._processor = getattr(trainer, "processing_class", None)
        self.end_token_ids = extra_end_token_ids.union(getattr(trainer, "eos_token_ids", ()))
        self._rendered_prompts: dict[str, str] = {}

    def has_ended(self, token_ids: Sequence[int]) -> bool:
        """Returns whether a completion's last token is an end token, which means that it was not cut off."""
        return len(token_ids) > 0 and int(token_ids[-1]) in self.end_token_ids

    def render_prompt(self, prompt: Any) -> str:
        """Returns a prompt as the model read it, so that the caller can see whether it opens a reasoning tag.

        A list of messages goes through the chat template, because it may be the template that opens the tag.
        """
        if isinstance(prompt, str):
            return prompt
        if not isinstance(prompt, list):
            return ""
        if self._processor is None:
            return _prefilled_reply(prompt)

        # TRL passes a copy of the prompt with each of its completions, and a chat template is slow.
        key = json.dumps(prompt, default=_placeholder_for_object, skipkeys=True)
        if key not in self._rendered_prompts:
            self._rendered_prompts[key] = self._apply_chat_template(prompt)
        return self._rendered_prompts[key]

    def decode_with_special_tokens(self, token_ids: Sequence[int] | None) -> str | None:
        """Returns a completion's text with all its special tokens but the end token, or None if that is impossible."""
        if self._processor is None or token_ids is None:
            return None
        if self.has_ended(token_ids):
            token_ids = token_ids[:-1]
        return self._processor.decode(token_ids, skip_special_tokens=False)

    def _apply_chat_template(self, messages: list[Any]) -> str:
        processor: Any = self._processor
        # Only a vision model's processor wraps a tokenizer. Its template needs each content to be a list of parts.
        if hasattr(processor, "tokenizer"):
            messages = [_with_content_parts(message) for message in messages]

        template = getattr(self._trainer, "chat_template", None)
        template_options = getattr(self._trainer, "chat_template_kwargs", None) or {}
        return processor.apply_chat_template(
            messages, chat_template=template, add_generation_prompt=True, tokenize=False, **template_options
        )


def _placeholder_for_object(value: Any) -> str:
    """Returns the text that stands for an object in a prompt's cache key, where JSON has no type for that object."""
    # A template puts the same token in the place of any PIL image, and comparing pixels would cost more than it saves.
    if hasattr(value, "getexif"):
        return "<PIL image>"
    return f"<object {id(value)}>"


def _prefilled_reply(messages: list[Any]) -> str:
    """Returns the text of a final message from the assistant, which the model continues, or else an empty string."""
    if not messages:
        return ""
    last_message = messages[-1]
    if isinstance(last_message, Mapping) and last_message.get("role") == "assistant":
        return chat_message_text(last_message)
    return ""


def _with_content_parts(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the message with its content as a list of typed parts, if the content is a string."""
    if isinstance(message.get("content"), str):
        return {**message, "content": [{"type": "text", "text": message["content"]}]}
    return message


def completion_as_text(completion: Any) -> str:
    """Returns a completion as text. If the completion is a conversation, its text is the assistant's last message."""
    if isinstance(completion, str):
        return completion
    if not isinstance(completion, Sequence) or not all(isinstance(message, Mapping) for message in completion):
        raise RequestError(f"A completion must be text or a list of messages, not {completion!r:.80}.")

    assistant_messages = [message for message in completion if message.get("role", "assistant") == "assistant"]
    if not assistant_messages:
        return ""
    return chat_message_text(assistant_messages[-1])
