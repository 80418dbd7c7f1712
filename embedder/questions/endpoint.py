"""Makes single calls to an OpenAI-compatible server, with a timeout and retries, and counts their tokens."""

import asyncio
import os
import random
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import openai

from capcritic.common.errors import RewardError, SettingError
from capcritic.embedder.questions.models import ConnectionSettings
from capcritic.embedder.questions.replies import Reply, UnusableReplyError, parse_reply
from capcritic.embedder.serving.usage import Usage

Result = TypeVar("Result")

_FIRST_PAUSE_SECONDS = 0.5
_MAX_PAUSE_SECONDS = 30
_MAX_RETRY_AFTER_SECONDS = 120
_TEMPORARY_CLIENT_ERRORS = (408, 409, 425, 429)
_MAX_QUOTED_CHARACTERS = 300


class RefusedError(RewardError):
    """The server refused a call in a way that repeating it will not change."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class Endpoint:
    """The server of a judge or a captioner. A failure becomes a `RewardError` that never quotes the API key."""

    def __init__(self, connection: ConnectionSettings, title: str) -> None:
        """`title` names the server at the start of a message."""
        self._connection = connection
        self.title = title
        self.usage = Usage()

        self._key = os.environ.get(self._connection.key_variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise SettingError(f"{self._connection.key_variable} holds characters that an API key cannot have.")
        # Without a key, the client would send OPENAI_API_KEY, which is meant for another server.
        key_to_send = self._key or "no-key"
        self._client = openai.AsyncOpenAI(
            base_url=self._connection.url,
            api_key=key_to_send,
            default_headers=_omit_ambient_headers() | {"Authorization": f"Bearer {key_to_send}"},
            # `with_retries` does both, since the client's timeout lets a reply trickle in for ever.
            timeout=None,
            max_retries=0,
            # A redirect would send the photos to a host that the user has not named.
            http_client=openai.DefaultAsyncHttpxClient(follow_redirects=False),
        )

    async def list_models(self) -> Any:
        """Returns the parsed body of `/models`, or None if it is not JSON."""
        response = await self._client.models.with_raw_response.list()
        with suppress(ValueError):
            return response.http_response.json()
        return None

    async def complete(self, model: str, content: Any, options: Mapping[str, Any]) -> Reply:
        """Sends one user message. `options` are further fields of the request."""
        response = await self._client.chat.completions.with_raw_response.create(
            model=model, messages=[{"role": "user", "content": content}], extra_body=dict(options)
        )
        self.usage.calls += 1
        reply = parse_reply(response.content)
        if reply.usage:
            self.usage.prompt_tokens += reply.usage.prompt_tokens or 0
            self.usage.completion_tokens += reply.usage.completion_tokens or 0
        return reply

    async def with_retries(self, attempt: Callable[[], Awaitable[Result]], max_retries: int | None = None) -> Result:
        """Returns the result of the first attempt that succeeds. An attempt starts only after the last has ended."""
        retries = self._connection.retries
        if max_retries is not None:
            retries = min(retries, max_retries)

        for attempt_number in range(retries + 1):
            # The jitter keeps the calls that failed together from all coming back together.
            pause = min(_FIRST_PAUSE_SECONDS * 2**attempt_number, _MAX_PAUSE_SECONDS) * _jitter()
            try:
                async with asyncio.timeout(self._connection.timeout):
                    return await attempt()
            except TimeoutError:
                problem = f"it gave no answer in {self._connection.timeout:g} seconds"
            except openai.APIConnectionError as error:
                problem = f"the connection failed ({error.__cause__!r})"
            except UnusableReplyError as error:
                problem = str(error)
            except openai.APIStatusError as error:
                problem = f"it answered with status {error.status_code}: {error.response.text}"
                if error.status_code < 500 and error.status_code not in _TEMPORARY_CLIENT_ERRORS:
                    raise self._refusal(error.status_code, problem) from None
                pause = max(pause, _retry_after_seconds(error))

            if attempt_number < retries:
                self.usage.retries += 1
                await asyncio.sleep(pause)
        raise RewardError(f"{self.title} failed {retries + 1} time(s). The last time, {self._quotable(problem)}")

    def _refusal(self, status: int, problem: str) -> RefusedError:
        message = f"{self.title} refused a call: {self._quotable(problem)}"
        if status in (401, 403):
            message += f"\nPut its API key in the environment variable {self._connection.key_variable}."
        if status == 404:
            message += "\nCheck the model's name, and the base URL, which usually ends in /v1."
        return RefusedError(message, status)

    def _quotable(self, text: str) -> str:
        """Shortens text that came from the server, and removes the key, which some servers repeat in an error."""
        if self._key:
            text = text.replace(self._key, "[the key]")
        return " ".join(text[:_MAX_QUOTED_CHARACTERS].split())


def _omit_ambient_headers() -> Any:
    """Returns headers that keep the client from sending this server what the environment holds for OpenAI's."""
    names = ["OpenAI-Organization", "OpenAI-Project"]
    for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines():
        name = line.partition(":")[0].strip()
        if name.lower() != "authorization":
            names.append(name)
    return dict.fromkeys(names, openai.Omit())


def _jitter() -> float:
    # The system's generator leaves the seeded random numbers of a user's trainer alone.
    return random.SystemRandom().uniform(0.75, 1.25)


def _retry_after_seconds(error: openai.APIStatusError) -> float:
    seconds = error.response.headers.get("retry-after", "")
    return min(int(seconds[:6]), _MAX_RETRY_AFTER_SECONDS) if seconds.isdecimal() else 0
