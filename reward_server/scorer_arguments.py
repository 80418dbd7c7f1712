"""The keyword arguments of `Scorer`'s methods, and the functions that check and convert their values."""

from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

from capcritic.common.errors import DataError, RequestError
from capcritic.common.messages import Baseline, Credit
from capcritic.common.readers.cells import chat_message_text
from capcritic.common.readers.collated import require_not_transposed


class ScoreKeywords(TypedDict, total=False):
    """The optional arguments of `Scorer.score`, `details`, `submit` and `explain`.

    Every list has one entry for each caption, in the order of the captions.
    """

    image_ids: Iterable[Any] | None
    """The id of each caption's image."""
    references: Iterable[Any] | None
    """The references that each caption is scored against, in place of the scorer's references for its image."""
    images: Iterable[Any] | None
    """The photo of each caption, as a path, a file's bytes or a PIL image."""
    prompts: Iterable[str] | None
    """The prompt that each caption answers, for the rewards that ask for it."""
    columns: Mapping[str, Iterable[Any]] | None
    """Further columns of the data, by name. A column that no reward asks for is ignored."""
    ended: Iterable[Any] | None
    """False for each caption that was cut off at the length limit. Passing this scores a caption's end as a word."""
    baseline: Baseline | None
    """The baseline to compute among the captions of each image: `leave-one-out` or `group`."""
    baseline_captions: Iterable[str] | None
    """The caption whose reward is each caption's baseline, such as the image's greedy caption."""
    baseline_ended: Iterable[Any] | None
    """False for each baseline caption that was cut off at the length limit."""
    credit: Credit | None
    """The kind of credit. With "word" or "clause", the details also have an advantage for each token or clause."""
    choices: Iterable[Any] | None
    """A dict for each caption with its `tokens`, `candidates` and `is_candidate`, which the credit "word" needs."""


def to_python(value: Any) -> Any:
    """Converts a numpy or torch array or number to Python's own types. Any other value is returned unchanged."""
    return value.tolist() if hasattr(value, "tolist") else value


def json_safe_text(text: Any) -> str:
    """Returns text that can be sent as JSON, which means that any unpaired surrogate is replaced with `?`."""
    if not isinstance(text, str):
        raise RequestError(f"A completion must be text, not {text!r:.80}.")
    return text.encode(errors="replace").decode()


def read_list_argument(name: str, values: Any, count: int | None = None) -> list[Any]:
    """Returns the argument called `name` as a list. If `count` is given, the list must have that many entries."""
    values = to_python(values)
    if not isinstance(values, Iterable) or isinstance(values, str | bytes | Mapping):
        raise RequestError(f"{name} must be a list with an entry for each caption, not {values!r:.80}.")

    entries = list(values)
    if count is not None and len(entries) != count:
        raise RequestError(
            f"{name} must be a list with an entry for each caption, and has {len(entries):,} for {count:,} captions."
        )
    return entries


def read_references_argument(values: Any, count: int) -> list[Any]:
    """Returns the references of each of `count` captions.

    Raises `RequestError` if they are transposed, as torch's default collate function leaves them.
    """
    references = read_list_argument("references", values)
    try:
        require_not_transposed(references, count)
    except DataError as error:
        raise RequestError(str(error)) from None
    return read_list_argument("references", references, count)


def prompt_as_text(prompt: Any) -> str:
    """Returns a prompt as text. If the prompt is a conversation, its text is the user's last message."""
    if isinstance(prompt, str):
        return json_safe_text(prompt)

    messages = to_python(prompt)
    if not isinstance(messages, list | tuple) or not all(isinstance(message, Mapping) for message in messages):
        raise RequestError(f"A prompt must be text or a list of messages, not {prompt!r:.80}.")

    user_messages = [message for message in messages if message.get("role") == "user"]
    if not user_messages:
        return ""
    return json_safe_text(chat_message_text(user_messages[-1]))
