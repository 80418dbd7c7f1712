"""Finds out at the start which model a server has and which fields of a request it takes, since servers differ."""

import base64
import io
from dataclasses import dataclass
from functools import partial
from typing import Any

import openai
from PIL import Image

from capcritic.common.errors import SettingError, format_name_list
from capcritic.embedder.questions.endpoint import Endpoint, RefusedError
from capcritic.embedder.questions.models import DEFAULT_JUDGE, RemoteJudge
from capcritic.embedder.questions.question import YES_OR_NO
from capcritic.embedder.questions.replies import Reply, read_answer_text, read_log_probabilities
from capcritic.embedder.serving.models import Vectors

# A larger photo costs more tokens, and shows a judge little more.
_MAX_PHOTO_SIDE = 1024
_JPEG_QUALITY = 90
# A wrong URL should fail in seconds, and not after all of a call's retries.
_PROBE_RETRIES = 3
_BAD_REQUEST_STATUSES = (400, 422)
# Some models write a space as a token of its own before the answer.
_TOKENS_FOR_LOG_PROBABILITIES = 2
_TOKENS_FOR_TEXT = 8

Options = dict[str, Any]
"""Fields of a chat completion request, besides its model and its messages."""

# These are the two ways in which servers let a request turn a model's reasoning off.
_THINKING_OFF: tuple[Options, ...] = (
    {"reasoning_effort": "none"},
    {"chat_template_kwargs": {"enable_thinking": False}},
)


@dataclass(frozen=True)
class Dialect:
    """How to ask one server's model a question."""

    model: str
    """The model's name in a request."""
    options: Options
    identity: str
    """All that the server says about which weights answer, together with the options."""

    def read(self, reply: Reply, answers: tuple[str, ...]) -> Vectors:
        """Returns the probability of each answer."""
        if self.options.get("logprobs"):
            return read_log_probabilities(reply, answers)
        return read_answer_text(reply, answers)


def message_content(text: str, photo_url: str | None) -> Any:
    """Returns a user message's content. The photo comes first, so that a server can reuse its prefix cache."""
    if photo_url is None:
        return text
    return [{"type": "image_url", "image_url": {"url": photo_url}}, {"type": "text", "text": text}]


def photo_data_url(image: Image.Image) -> str:
    """Returns the image as a base64 JPEG without its metadata, such as where it was taken. The image is changed."""
    image.thumbnail((_MAX_PHOTO_SIDE, _MAX_PHOTO_SIDE))
    image.info.clear()
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG", quality=_JPEG_QUALITY)
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"


async def probe_server(endpoint: Endpoint, judge: RemoteJudge) -> Dialect:
    """Returns how to ask this server. Raises `RewardError` unless it gives a usable answer to a trial question."""
    listed_models = await _list_models(endpoint)
    model = _choose_model(endpoint, judge, listed_models)

    if judge.sees_photos:
        content = _trial_content_with_photo()
    else:
        content = message_content("Is snow white? Answer yes or no.", None)
    trial = _Trial(endpoint, model, content)
    options = await trial.negotiate_options()

    async def ask_in_earnest() -> Reply:
        reply = await endpoint.complete(model, content, options)
        Dialect(model, options, identity="").read(reply, YES_OR_NO)
        return reply

    reply = await endpoint.with_retries(ask_in_earnest, _PROBE_RETRIES)
    # vLLM gives the path of the weights as `root`, and llama-server gives their size in `meta`.
    listing = listed_models.get(model, {})
    return Dialect(
        model, options, identity=repr((model, reply.model, listing.get("root"), listing.get("meta"), options))
    )


async def find_only_model(endpoint: Endpoint, setting: str) -> str:
    """Returns the name of a server's only model. Otherwise it raises an error that asks for the name as `setting`."""
    listed_models = await _list_models(endpoint)
    if not listed_models:
        raise SettingError(f"{endpoint.title} does not list its models. Name one as {setting}.")
    return _only_model(endpoint, listed_models, setting)


async def probe_captioner(endpoint: Endpoint, model: str, max_tokens: int, temperature: float) -> Options:
    """Returns the options with which to ask this server's model for captions."""
    trial = _Trial(endpoint, model, _trial_content_with_photo())
    length_field, options = await trial.negotiate_length_and_thinking()
    options = await trial.add_if_accepted(options, {"temperature": temperature})
    return options | {length_field: max_tokens}


def _trial_content_with_photo() -> Any:
    photo_url = photo_data_url(Image.new("RGB", (64, 64), "red"))
    return message_content("Is this image red? Answer yes or no.", photo_url)


async def _list_models(endpoint: Endpoint) -> dict[str, dict[str, Any]]:
    """Returns what the server says of each of its models, by name. It is empty if the server lists none."""

    async def attempt() -> Any:
        try:
            return await endpoint.list_models()
        except openai.APIStatusError:
            return None  # The route is optional, and the trial question will show any real fault.

    body = await endpoint.with_retries(attempt, _PROBE_RETRIES)
    entries = body.get("data") if isinstance(body, dict) else None
    if not isinstance(entries, list):
        return {}
    return {str(entry["id"]): entry for entry in entries if isinstance(entry, dict) and "id" in entry}


def _choose_model(endpoint: Endpoint, judge: RemoteJudge, listed_models: dict[str, Any]) -> str:
    """Returns the model that the user named. If they named none, that is the server's only model."""
    if judge.name != DEFAULT_JUDGE or DEFAULT_JUDGE in listed_models or not listed_models:
        return judge.name
    return _only_model(endpoint, listed_models, setting=f"{judge.table}.model")


def _only_model(endpoint: Endpoint, listed_models: dict[str, Any], setting: str) -> str:
    if len(listed_models) > 1:
        raise SettingError(
            f"{endpoint.title} has several models: {format_name_list(list(listed_models))}. Name one as {setting}."
        )
    return next(iter(listed_models))


@dataclass(frozen=True)
class _Trial:
    """Sends one question with different options, to see which the server accepts."""

    endpoint: Endpoint
    model: str
    content: Any

    async def negotiate_length_and_thinking(self) -> tuple[str, Options]:
        """Returns the name of the field that limits a reply's length, and options for a short one without thinking."""
        length_field = "max_tokens"
        if not await self._reply_if_accepted({length_field: _TOKENS_FOR_TEXT}):
            length_field = "max_completion_tokens"  # OpenAI's newer models take only this name.
            await self._reply({length_field: _TOKENS_FOR_TEXT})

        options: Options = {length_field: _TOKENS_FOR_TEXT}
        for thinking_off in _THINKING_OFF:
            options = await self.add_if_accepted(options, thinking_off)
        return length_field, options

    async def negotiate_options(self) -> Options:
        """Returns options with thinking off and with log-probabilities, as far as the server supports them."""
        length_field, options = await self.negotiate_length_and_thinking()

        # Some servers scale log-probabilities by the temperature, and some give no more than five.
        for candidate_count in (20, 5):
            with_log_probabilities = options | {
                length_field: _TOKENS_FOR_LOG_PROBABILITIES,
                "temperature": 1,
                "logprobs": True,
                "top_logprobs": candidate_count,
            }
            reply = await self._reply_if_accepted(with_log_probabilities)
            if reply and reply.candidates:
                return with_log_probabilities

        return await self.add_if_accepted(options, {"temperature": 0})

    async def add_if_accepted(self, options: Options, addition: Options) -> Options:
        extended = options | addition
        return extended if await self._reply_if_accepted(extended) else options

    async def _reply(self, options: Options) -> Reply:
        attempt = partial(self.endpoint.complete, self.model, self.content, options)
        return await self.endpoint.with_retries(attempt, _PROBE_RETRIES)

    async def _reply_if_accepted(self, options: Options) -> Reply | None:
        try:
            return await self._reply(options)
        except RefusedError as error:
            if error.status in _BAD_REQUEST_STATUSES:
                return None
            raise
