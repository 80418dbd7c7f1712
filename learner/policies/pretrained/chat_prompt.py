"""The conversation in which a chat model writes a caption, as rendered by the model's chat template."""

from copy import deepcopy
from typing import Any

from capcritic.learner.policies.pretrained.subwords import SubwordVocabulary, special_token_ids

# This reply is put into the template and searched for, to find the text on either side of a caption.
_PLACEHOLDER_REPLY = "A caption of the photo"


class Conversation:
    """A two-turn chat, in which the user sends a photo and a prompt, and the assistant replies with the caption."""

    def __init__(self, processor: Any, prompt: str) -> None:
        if not getattr(processor, "chat_template", None):
            raise ValueError("its processor has no chat template")

        user_content = [{"type": "image"}]
        if prompt:
            user_content.append({"type": "text", "text": prompt})
        turns = [
            {"role": "user", "content": user_content},
            {"role": "assistant", "content": [{"type": "text", "text": _PLACEHOLDER_REPLY}]},
        ]
        rendered = processor.apply_chat_template(turns, tokenize=False)
        if _PLACEHOLDER_REPLY not in rendered:
            raise ValueError("its chat template leaves out the reply")

        before_reply, _, after_reply = rendered.rpartition(_PLACEHOLDER_REPLY)
        self.prompt_text = before_reply.rstrip(" ")
        """All the text before the caption, without trailing spaces."""
        self.leading_space = before_reply[len(self.prompt_text) :]
        """The spaces between the prompt and the caption. Most tokenizers make them part of the caption's first word."""
        self.closing_text = after_reply
        """All the text after the caption."""


class ReplyVocabulary(SubwordVocabulary):
    """The vocabulary of a chat model's reply. It bans every special token but the one that ends the reply."""

    def __init__(
        self, hf_tokenizer: Any, size: int, conversation: Conversation, default_end_id: int | None, tokenizer: str
    ) -> None:
        """`default_end_id` is used if the chat template puts no special token after the reply."""
        special_ids = special_token_ids(hf_tokenizer)
        closing_ids = hf_tokenizer(conversation.closing_text, add_special_tokens=False)["input_ids"]
        end_id = next((model_id for model_id in closing_ids if model_id in special_ids), default_end_id)
        if end_id is None:
            raise ValueError("neither its chat template nor its generation configuration has a token that ends a reply")

        self._last_prompt_character = conversation.prompt_text[-1:]
        self._leading_space = conversation.leading_space
        super().__init__(
            # This is a copy, because the processor's tokenizer must go on reading special tokens, on several threads.
            deepcopy(hf_tokenizer),
            size,
            start_id=end_id,
            end_id=end_id,
            prompt="",
            tokenizer=tokenizer,
            banned_ids=special_ids,
        )

    def _ids_after_prompt(self, caption: str) -> list[int]:
        # Some tokenizers treat the start of a text specially, and a reply is not at the start. So the caption is
        # tokenized after the prompt's last character, which is then removed, unless the two have merged into one token.
        context_ids = self._tokenize(self._last_prompt_character)
        all_ids = self._tokenize(self._last_prompt_character + self._leading_space + caption)
        if all_ids[: len(context_ids)] == context_ids:
            return all_ids[len(context_ids) :]
        return self._tokenize(self._leading_space + caption)
