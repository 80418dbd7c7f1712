"""Finds the assistant's turn in a decoded conversation, with or without the chat template's special tokens."""

import re

from capcritic.common.completions.cut import Cut
from capcritic.common.completions.markers import first_word_position
from capcritic.common.completions.reasoning import starts_with_reasoning

# Each of these opens a turn in one family's template: ChatML, Llama and Granite, Gemma, Phi and DeepSeek, Kimi,
# gpt-oss, Mistral and Cohere.
_ASSISTANT_TOKENS = (
    r"<\|im_start\|> ?assistant\b",
    r"<\|(?:start_header_id|header_start|start_of_role)\|>assistant<\|\w{1,20}\|>",
    r"<(?:start_of_turn|\|turn)> ?model\b",
    r"<[|\uff5c][Aa]ssistant[|\uff5c]>:?",
    r"<\|im_assistant\|>assistant",
    r"<\|start\|>assistant",
    r"\[/INST\]",
    r"<\|CHATBOT_TOKEN\|>",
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
# Without its special tokens, a header is a word that a caption could have too. Llama's follows the prompt directly.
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
_SIGNS_OF_A_HEADER = ("ssistant", "SSISTANT", "model\n", "model\r", "model \n", "Response:", "INST]", "<")
# "ER:" is what is left of "USER:" by the example on LLaVA's model cards, which drops the first two tokens.
_STARTS_AS_A_PROMPT = re.compile(
    r"(?:### ?|<\|?turn>)?(?:system|user|human|ER|instruction)\b\s{0,9}?(?::|\n|<)"
    r"|(?:a chat|a conversation) between\b|(?:you are|below is an instruction|the following is)\b"
    r"|(?:please|describe|caption th\w+|write|generate|provide|give|what)\b",
    re.IGNORECASE,
)
# PaliGemma and BLIP-2 have no chat template, and their prompts have fixed forms.
_TASK_PREFIX = re.compile(
    r"(?:caption|cap|describe)(?: [a-z]{2})? ?\r?\n|Question:(?s:.{1,500}?)\s(?:Short a|Long a|A)nswer:"
)
_ANY_TOKEN = re.compile(r"<[^\s<>]{1,60}>|\[\w{1,20}\]")
_OPENS_THE_ASSISTANTS_TURN = "<|im_start|>assistant\n"


def split_prompt(text: str) -> tuple[str, str]:
    """The prompt that was decoded in front of the reply, which may be empty, and the reply."""
    task = _TASK_PREFIX.match(text, first_word_position(text))
    if task:
        return task[0], text[task.end() :]
    headers = _headers_in(text)
    assistant = next(filter(_is_the_assistants, headers), None)
    if assistant is None or starts_with_reasoning(text) or _runs_on(text, headers):
        return "", text
    reply = text[assistant.end() :]
    # Where "###" opens a turn, it is also what the model stops on.
    return text[: assistant.start()], reply.rstrip().removesuffix("###") if "#" in assistant[0] else reply


def last_answer(reply: str) -> Cut:
    """The assistant's last turn in a reply that has further turns."""
    headers = _headers_in(reply)
    if not headers:
        return Cut(reply)
    assistants = [header for header in headers if _is_the_assistants(header)]
    start = assistants[-1].end() if assistants else 0
    end = next((header.start() for header in headers if header.start() >= start), len(reply))
    return Cut.at(reply, start, end)


def first_answer(reply: str) -> Cut:
    """The text before the first header, if a model answered and then made up the rest of a conversation."""
    headers = _headers_in(reply)
    if _runs_on(reply, headers):
        return Cut.at(reply, 0, headers[0].start())
    return last_answer(reply) if headers else Cut(reply)


def as_a_reply(completion: str) -> str:
    """Marks a trainer's completion as the model's own, so that no turn in it can pass for the prompt."""
    prompt, _ = split_prompt(completion)
    return _OPENS_THE_ASSISTANTS_TURN + completion if prompt else completion


def _headers_in(text: str) -> list[re.Match[str]]:
    """Plain words count as headers only in a text that is laid out as a conversation."""
    if not any(map(text.__contains__, _SIGNS_OF_A_HEADER)):
        return []
    candidates = list(_HEADER.finditer(text))
    if not candidates:
        return []
    first = candidates[0]
    starts_a_conversation = _starts_as_a_prompt(text) or first.start() <= first_word_position(text)
    has_both_roles = len({_is_the_assistants(header) for header in candidates}) == 2
    # A description of a screenshot may quote "User: hello" in the middle of a line.
    stands_out = starts_a_conversation or first[0].isupper() or text[first.start() - 1] in "\n>" or "#" in first[0]
    if (has_both_roles and stands_out) or (starts_a_conversation and _is_the_assistants(first)):
        return candidates
    return [header for header in candidates if header["assistant_token"] or header["user_token"]]


def _is_the_assistants(header: re.Match[str]) -> bool:
    return bool(header["assistant_token"] or header["assistant_word"])


def _starts_as_a_prompt(text: str) -> bool:
    return bool(_STARTS_AS_A_PROMPT.match(text, first_word_position(text)))


def _runs_on(text: str, headers: list[re.Match[str]]) -> bool:
    """Whether the text is an answer, which a user's turn then follows."""
    if not headers or _is_the_assistants(headers[0]):
        return False
    lead = _ANY_TOKEN.sub("", text[: headers[0].start()])  # A template may start with tokens that are not known here.
    return bool(lead.strip()) and not _starts_as_a_prompt(text)
