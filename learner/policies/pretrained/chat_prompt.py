"""The conversation in which a chat model writes a caption, as its own template spells it."""

from copy import deepcopy
from typing import Any

from capcritic.learner.policies.pretrained.subwords import Subwords

_REPLY = "A caption of the photo"


class Conversation:
    """The user shows a photo and asks, and the caption is the reply."""

    def __init__(self, processor: Any, prompt: str) -> None:
        if not getattr(processor, "chat_template", None):
            raise ValueError("its processor has no chat template")
        asked = [{"type": "image"}, *([{"type": "text", "text": prompt}] if prompt else [])]
        replied = [{"type": "text", "text": _REPLY}]
        turns = [{"role": "user", "content": asked}, {"role": "assistant", "content": replied}]
        before, found, self.after = processor.apply_chat_template(turns, tokenize=False).rpartition(_REPLY)
        if not found:
            raise ValueError("its chat template leaves out the reply")
        # To most tokenizers, a space belongs to the word after it.
        self.before = before.rstrip(" ")
        self.space = before[len(self.before) :]


class ReplyTokens(Subwords):
    """A reply has no special token but the one that ends it."""

    def __init__(self, pieces: Any, size: int, conversation: Conversation, usual_end: int | None, tokenizer: str):
        special = {*pieces.all_special_ids, *(at for at, each in pieces.added_tokens_decoder.items() if each.special)}
        closing = pieces(conversation.after, add_special_tokens=False)["input_ids"]
        if (end := next((each for each in closing if each in special), usual_end)) is None:
            raise ValueError("neither its chat template nor its generation configuration has a token that ends a reply")
        self._last_of_prompt, self._space = conversation.before[-1:], conversation.space
        # A copy, since the processor's must go on reading special tokens, on several threads.
        super().__init__(deepcopy(pieces), size, end, end, "", tokenizer, banned=special)

    def _ids_after_the_prompt(self, caption: str) -> list[int]:
        """Some tokenizers treat the start of a text in their own way, and a reply is not at the start."""
        before, whole = self._ids(self._last_of_prompt), self._ids(self._last_of_prompt + self._space + caption)
        return whole[len(before) :] if whole[: len(before)] == before else self._ids(self._space + caption)
