"""Finds the assistant's turn in a decoded conversation, with or without the chat template's special tokens.

A *header* is the text that opens a turn and names its role, such as `<|im_start|>assistant` or `USER:`.
"""

import re

from capcritic.common.completions.cut import Cut
from capcritic.common.completions.markers import first_word_position
from capcritic.common.completions.reasoning import starts_with_reasoning

# The headers that consist of special tokens, for each family of chat templates.
_ASSISTANT_TOKENS = (
    r"<\|im_start\|> ?assistant\b",  # ChatML
    r"<\|(?:start_header_id|header_start|start_of_role)\|>assistant<\|\w{1,20}\|>",  # Llama and Granite
    r"<(?:start_of_turn|\|turn)> ?model\b",  # Gemma
    r"<[|\uff5c][Aa]ssistant[|\uff5c]>:?",  # Phi and DeepSeek
    r"<\|im_assistant\|>assistant",  # Kimi
    r"<\|start\|>assistant",  # gpt-oss
    r"\[/INST\]",  # Mistral
    r"<\|CHATBOT_TOKEN\|>",  # Cohere
)
_USER_TOKENS = (
    r"<\|im_start\|> ?user\b",
    r"<\|(?:start_header_id|header_start|start_of_role)\|>user",
    r"<(?:start_of_turn|\|turn)> ?user\b",
    r"<[|\uff5c][Uu]ser[|\uff5c]>",
    r"<\|im_user\|>",
    r"<\|start\|>user",
    r"\[INST\]",
    r"<\|USER_TOKEN\|>",
)
# The headers that are plain words, which a caption could contain too. Decoded without special tokens, Llama's
# "assistant" follows the prompt with no space before it.
_ASSISTANT_WORDS = (
    r"(?:### ?)?\b(?:ASSISTANT|Assistant|assistant) ?:",
    r"(?<![a-z] )assistant ?\r?\n",
    r"^model ?\r?\n",
    r"### ?Response:",
)
_USER_WORDS = (r"(?:### ?)?\b(?:USER|User|HUMAN|Human) ?:", r"^user ?(?::|\r?\n)", r"### ?Instruction:")
_HEADER = re.compile(
    "|".join(
        [
            rf"(?P<assistant_token>{'|'.join(_ASSISTANT_TOKENS)}|^assistant ?\r?\n)",
            f"(?P<user_token>{'|'.join(_USER_TOKENS)})",
            f"(?P<assistant_word>{'|'.join(_ASSISTANT_WORDS)})",
            f"(?P<user_word>{'|'.join(_USER_WORDS)})",
        ]
    ),
    re.MULTILINE,
)
# A text that contains none of these is not searched for headers.
_HEADER_HINTS = ("ssistant", "SSISTANT", "model\n", "model\r", "model \n", "Response:", "INST]", "<")
# The ways in which prompts begin. The example on LLaVA's model cards drops the first two tokens, which turns "USER:"
# into "ER:".
_PROMPT_START = re.compile(
    r"(?:### ?|<\|?turn>)?(?:system|user|human|ER|instruction)\b\s{0,9}?(?::|\n|<)"
    r"|(?:a chat|a conversation) between\b|(?:you are|below is an instruction|the following is)\b"
    r"|(?:please|describe|caption th\w+|write|generate|provide|give|what)\b",
    re.IGNORECASE,
)
# PaliGemma and BLIP-2 have no chat template, and their prompts have fixed forms.
_TASK_PREFIX = re.compile(
    r"(?:caption|cap|describe)(?: [a-z]{2})? ?\r?\n|Question:(?s:.{1,500}?)\s(?:Short a|Long a|A)nswer:"
)
_ANY_SPECIAL_TOKEN = re.compile(r"<[^\s<>]{1,60}>|\[\w{1,20}\]")
_ASSISTANT_HEADER = "<|im_start|>assistant\n"


def split_prompt(text: str) -> tuple[str, str]:
    """Returns the prompt that was decoded in front of the reply, which may be empty, and the reply."""
    task_prefix = _TASK_PREFIX.match(text, first_word_position(text))
    if task_prefix:
        return task_prefix[0], text[task_prefix.end() :]

    headers = _find_headers(text)
    assistant_headers = [header for header in headers if _is_assistant_header(header)]
    if not assistant_headers or starts_with_reasoning(text) or _starts_with_answer(text, headers):
        return "", text

    header = assistant_headers[0]
    prompt = text[: header.start()]
    reply = text[header.end() :]
    if "#" in header[0]:
        # Templates whose turns open with "###" also use it as the stop sequence.
        reply = reply.rstrip().removesuffix("###")
    return prompt, reply


def cut_last_answer(reply: str) -> Cut:
    """Keeps the assistant's last turn of a reply that may contain further turns."""
    return _cut_last_assistant_turn(reply, _find_headers(reply))


def cut_first_answer(reply: str) -> Cut:
    """Keeps the text before the first header, if a model answered and then made up the rest of a conversation.

    For any other reply, it keeps the assistant's last turn.
    """
    headers = _find_headers(reply)
    if _starts_with_answer(reply, headers):
        return Cut.from_span(reply, 0, headers[0].start())
    return _cut_last_assistant_turn(reply, headers)


def mark_as_assistant_reply(completion: str) -> str:
    """Marks a trainer's completion as entirely the model's own, so that no part of it is mistaken for a prompt.

    If the completion looks as if it starts with a prompt, an assistant's header is put in front of it.
    """
    prompt, _ = split_prompt(completion)
    if prompt:
        return _ASSISTANT_HEADER + completion
    return completion


def _cut_last_assistant_turn(reply: str, headers: list[re.Match[str]]) -> Cut:
    if not headers:
        return Cut(reply)

    assistant_headers = [header for header in headers if _is_assistant_header(header)]
    start = assistant_headers[-1].end() if assistant_headers else 0
    later_headers = [header for header in headers if header.start() >= start]
    end = later_headers[0].start() if later_headers else len(reply)
    return Cut.from_span(reply, start, end)


def _find_headers(text: str) -> list[re.Match[str]]:
    """Returns the headers in a text. Plain words count as headers only if the text is laid out as a conversation."""
    if not any(map(text.__contains__, _HEADER_HINTS)):
        return []

    candidates = list(_HEADER.finditer(text))
    if not candidates or _is_conversation(text, candidates):
        return candidates
    return [header for header in candidates if header["assistant_token"] or header["user_token"]]


def _is_conversation(text: str, candidates: list[re.Match[str]]) -> bool:
    """Returns whether a text is laid out as a conversation, given everything in it that could be a header."""
    first = candidates[0]
    starts_as_conversation = _starts_with_prompt(text) or first.start() <= first_word_position(text)
    if starts_as_conversation and _is_assistant_header(first):
        return True

    assistant_count = sum(_is_assistant_header(header) for header in candidates)
    has_both_roles = 0 < assistant_count < len(candidates)
    if not has_both_roles:
        return False

    # The description of a screenshot may quote "User: hello" in the middle of a line. A real header stands out.
    return starts_as_conversation or first[0].isupper() or text[first.start() - 1] in "\n>" or "#" in first[0]


def _is_assistant_header(header: re.Match[str]) -> bool:
    return bool(header["assistant_token"] or header["assistant_word"])


def _starts_with_prompt(text: str) -> bool:
    return bool(_PROMPT_START.match(text, first_word_position(text)))


def _starts_with_answer(text: str, headers: list[re.Match[str]]) -> bool:
    """Returns whether a text starts with an answer that is followed by a user's turn."""
    if not headers or _is_assistant_header(headers[0]):
        return False

    # A template may start with special tokens that this module does not know. They are not an answer.
    before_first_header = _ANY_SPECIAL_TOKEN.sub("", text[: headers[0].start()])
    return bool(before_first_header.strip()) and not _starts_with_prompt(text)
