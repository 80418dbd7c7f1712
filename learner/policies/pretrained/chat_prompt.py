"""The conversation in which a chat model writes a caption, as rendered by the model's chat template."""

from collections.abc import Collection
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import transformers

from capcritic.learner.policies.pretrained.subwords import SubwordVocabulary, special_token_ids

# These are put into the template and searched for, to find the text on either side of a caption.
_PLACEHOLDER_REPLY = "A caption of the photo"
_PLACEHOLDER_FOLLOW_UP = "A further question"

_THINKING_OFF_BY_DEFAULT = "{%- set enable_thinking = enable_thinking | default(false) -%}"
_THOUGHT_START = "<think>"
_EMPTY_THOUGHT_END = "{%- if add_generation_prompt -%}{{- '\\n</think>\\n\\n' -}}{%- endif -%}"


@dataclass(frozen=True)
class Conversation:
    """A chat in which the user sends a photo and a prompt, and the assistant replies with the caption."""

    prompt_text: str
    """All the text before the caption."""
    leading_space: str = ""
    """The spaces between the prompt and the caption. Most tokenizers make them part of the caption's first word."""
    closing_text: str = ""
    """All the text after the caption, if the chat ends there."""
    next_turn_text: str = ""
    """The text between the caption and the user's next message, if the chat goes on."""
    last_character: str | None = None
    """The character just before the caption, if the processor adds one to `prompt_text`."""


def build_conversation(processor: Any, prompt: str, uses_generation_prompt: bool) -> Conversation:
    """Renders the chat for `prompt`.

    With `uses_generation_prompt`, the caption follows the text that `add_generation_prompt` gives, and the processor's
    template is changed so that the model does not think first. Otherwise it follows the start of a finished turn.
    """
    if isinstance(processor, transformers.PaliGemmaProcessor):  # It has no chat, and its processor adds the rest.
        return Conversation(processor.image_token + prompt, last_character="\n")
    if not getattr(processor, "chat_template", None):
        raise ValueError("its processor has no chat template")

    question = _turn("user", prompt, with_photo=True)
    reply = _turn("assistant", _PLACEHOLDER_REPLY)
    if uses_generation_prompt:
        _turn_thinking_off(processor, question)

    finished_chat = _render(processor, [question, reply])
    if _PLACEHOLDER_REPLY not in finished_chat:
        raise ValueError("its chat template leaves out the reply")
    before_reply, _, closing_text = finished_chat.rpartition(_PLACEHOLDER_REPLY)
    turn_start = before_reply.rstrip(" ")
    leading_space = before_reply[len(turn_start) :]
    if not uses_generation_prompt:
        return Conversation(turn_start, leading_space, closing_text)

    prompt_text = _render(processor, [question], add_generation_prompt=True)
    longer_chat = _render(processor, [question, reply, _turn("user", _PLACEHOLDER_FOLLOW_UP)])
    next_turn_text = longer_chat.rpartition(_PLACEHOLDER_REPLY)[2].partition(_PLACEHOLDER_FOLLOW_UP)[0]
    return Conversation(prompt_text, "" if prompt_text[-1].isspace() else leading_space, closing_text, next_turn_text)


def _turn_thinking_off(processor: Any, question: dict[str, Any]) -> None:
    """Changes the chat template so that a reply starts with its answer.

    The template is saved with the trained model, so plain transformers gives it the same prompt with no further option.
    """

    def generation_prompt(**options: bool) -> str:
        return _render(processor, [question], add_generation_prompt=True, **options)

    if isinstance(processor.chat_template, dict):  # The model has further templates, as for tools.
        processor.chat_template = processor.chat_template["default"]
    if generation_prompt() != generation_prompt(enable_thinking=False):
        processor.chat_template = _THINKING_OFF_BY_DEFAULT + processor.chat_template
    if generation_prompt().rstrip().endswith(_THOUGHT_START):  # This template has no switch.
        processor.chat_template = processor.chat_template.removesuffix("\n") + _EMPTY_THOUGHT_END


def _turn(role: str, text: str, with_photo: bool = False) -> dict[str, Any]:
    content = [{"type": "image"}] if with_photo else []
    if text:
        content.append({"type": "text", "text": text})
    return {"role": role, "content": content}


def _render(processor: Any, turns: list[dict[str, Any]], **options: bool) -> str:
    return processor.apply_chat_template(turns, tokenize=False, **options)


def _find_end_id(hf_tokenizer: Any, conversation: Conversation, stop_ids: Collection[int]) -> int:
    """Returns the id of the token that ends a reply."""

    def ids_of(text: str) -> list[int]:
        return hf_tokenizer(text, add_special_tokens=False)["input_ids"]

    special_ids = special_token_ids(hf_tokenizer)
    candidates = [model_id for model_id in ids_of(conversation.closing_text) if model_id in special_ids]
    # GLM's template writes nothing after a reply, and the model stops by starting the user's next turn.
    candidates += [model_id for model_id in ids_of(conversation.next_turn_text) if model_id in stop_ids]
    candidates += stop_ids
    if not candidates:
        raise ValueError("neither its chat template nor its generation configuration has a token that ends a reply")
    return candidates[0]


class ReplyVocabulary(SubwordVocabulary):
    """The vocabulary of a chat model's reply. It bans every special token but the one that ends the reply."""

    def __init__(
        self, hf_tokenizer: Any, size: int, conversation: Conversation, stop_ids: Collection[int], tokenizer: str
    ) -> None:
        """`stop_ids` are the ids at which the model's own `generate` stops."""
        end_id = _find_end_id(hf_tokenizer, conversation, stop_ids)
        self._last_prompt_character = conversation.last_character or conversation.prompt_text[-1:]
        self._leading_space = conversation.leading_space
        super().__init__(
            # This is a copy, because the processor's tokenizer must go on reading special tokens, on several threads.
            deepcopy(hf_tokenizer),
            size,
            start_id=end_id,
            end_id=end_id,
            prompt="",
            tokenizer=tokenizer,
            banned_ids=special_token_ids(hf_tokenizer),
        )

    def _ids_after_prompt(self, caption: str) -> list[int]:
        # Some tokenizers treat the start of a text specially, and a reply is not at the start. So the caption is
        # tokenized after the prompt's last character, which is then removed, unless the two have merged into one token.
        context_ids = self._tokenize(self._last_prompt_character)
        all_ids = self._tokenize(self._last_prompt_character + self._leading_space + caption)
        if all_ids[: len(context_ids)] == context_ids:
            return all_ids[len(context_ids) :]
        return self._tokenize(self._leading_space + caption)
