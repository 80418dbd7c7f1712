"""Captions batches of photos with a model on an OpenAI-compatible server."""

import asyncio
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from capcritic.common.awaiting import wait_for
from capcritic.common.dataset import Prediction
from capcritic.common.errors import DataError
from capcritic.common.settings import validate_settings
from capcritic.embedder.images.files import open_image
from capcritic.embedder.prompts import CUSTOM_PROMPT_MAX_TOKENS, SHORT_PROMPT
from capcritic.embedder.questions.endpoint import Endpoint, RefusedError
from capcritic.embedder.questions.models import ConnectionSettings
from capcritic.embedder.questions.probe import find_only_model, message_content, photo_data_url, probe_captioner
from capcritic.services.captioning.results import Candidates
from capcritic.services.options import CaptionOptions

KEY_VARIABLE = "CAPCRITIC_CAPTIONER_KEY"
_DEFAULT_TEMPERATURE = 0.7
# A long description can take minutes on a busy server.
_TIMEOUT_SECONDS = 600
# The trial call has passed, so with these statuses it is this photo that the server will not take.
_REFUSED_PHOTO_STATUSES = (400, 413, 422)


def server_model_name(options: CaptionOptions) -> str:
    """Returns the model that `--model` names, or else the server's only model."""
    endpoint = _connect(options)  # This checks the URL, even if the model is named.
    return options.model or wait_for(find_only_model(endpoint, setting="--model"))


def _connect(options: CaptionOptions) -> Endpoint:
    fields = {"url": options.captioner, "key_variable": KEY_VARIABLE, "timeout": _TIMEOUT_SECONDS}
    connection = validate_settings(ConnectionSettings, fields, "the server's URL")
    return Endpoint(connection, title=f"The captioner at {connection.url}")


class ServerModel:
    """A chat model behind a URL. It has as many calls in flight as a batch has photos."""

    def __init__(self, options: CaptionOptions) -> None:
        self._endpoint = _connect(options)
        self._model = server_model_name(options)
        self._prompt = options.prompt or SHORT_PROMPT
        self._sample_count = options.best_of

        temperature = 0.0 if options.best_of == 1 else options.temperature or _DEFAULT_TEMPERATURE
        max_tokens = options.max_length or CUSTOM_PROMPT_MAX_TOKENS
        self._options = wait_for(probe_captioner(self._endpoint, self._model, max_tokens, temperature))

    def write_candidates(self, paths: Sequence[str]) -> Candidates:
        return wait_for(self._ask_for_all(paths))

    async def _ask_for_all(self, paths: Sequence[str]) -> Candidates:
        calls = [asyncio.create_task(self._ask(path)) for path in paths]
        try:
            outcomes = await asyncio.gather(*calls)
        finally:
            for call in calls:
                call.cancel()

        candidates = Candidates()
        for path, outcome in zip(paths, outcomes, strict=True):
            if isinstance(outcome, str):
                candidates.failures.append(outcome)
            else:
                candidates.by_path[path] = outcome
        return candidates

    async def _ask(self, path: str) -> list[Prediction] | str:
        """Returns a photo's captions, or a message that says why it has none."""
        try:
            photo_url = await asyncio.to_thread(lambda: photo_data_url(open_image(Path(path))))
        except DataError as error:
            return str(error)

        content = message_content(self._prompt, photo_url)
        attempt = partial(self._endpoint.complete, self._model, content, self._options)
        try:
            # Each sample is a call of its own, since many servers ignore the field `n`.
            replies = [await self._endpoint.with_retries(attempt) for _ in range(self._sample_count)]
        except RefusedError as error:
            if error.status not in _REFUSED_PHOTO_STATUSES:
                raise
            return f"{path}: {error}"

        predictions = [Prediction(reply.text.strip(), reply.is_cut_off) for reply in replies if reply.text.strip()]
        return predictions or f"{path}: the server's reply was empty. A model that reasons needs a higher --max-length."
