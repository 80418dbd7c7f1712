"""The settings that choose a judge, and the `Model` of each kind of judge. They import nothing heavy until loaded."""

import re
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pydantic import Field, field_validator

from capcritic.common.errors import needs_extra
from capcritic.common.settings import Settings
from capcritic.embedder.serving.models import Model, Precision, RemoteModel

DEFAULT_JUDGE = "HuggingFaceTB/SmolVLM-500M-Instruct"


class ConnectionSettings(Settings):
    """How to reach a judge's server. No score depends on these settings, so they may change when a run is resumed."""

    url: str | None = None
    """The base URL of an OpenAI-compatible server. Without one, the judge runs in capcritic's own model server."""
    key_variable: str = "CAPCRITIC_JUDGE_KEY"
    """The name of the environment variable that holds the server's API key, if the server needs one."""
    concurrency: int = Field(default=16, ge=1, le=512)
    """The largest number of calls that are in flight at once."""
    timeout: float = Field(default=120, gt=0)
    """The seconds that one attempt at a call may take."""
    retries: int = Field(default=8, ge=0, le=100)
    """How often a failed call is tried again before it is an error."""

    @field_validator("url")
    @classmethod
    def _normalize_url(cls, url: str | None) -> str | None:
        if not url:
            return None
        parts = urlsplit(url.strip())
        # The messages do not repeat the URL, since it may hold a key.
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.netloc.endswith(":"):
            raise ValueError("give the server's base URL, such as http://localhost:8000/v1")
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise ValueError("the URL is stored with a run, so it may hold no password or query. See key_variable")
        path = parts.path.rstrip("/").removesuffix("/chat/completions")
        return f"{parts.scheme}://{parts.netloc}{path or '/v1'}"

    @field_validator("key_variable")
    @classmethod
    def _check_key_variable(cls, name: str) -> str:
        if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
            raise ValueError("give the name of an environment variable, such as OPENAI_API_KEY, and not the key itself")
        return name


CONNECTION_KEYS = frozenset(ConnectionSettings.model_fields)


class JudgeSettings(ConnectionSettings):
    """The settings that every reward with a judge has."""

    model: str = Field(default=DEFAULT_JUDGE, min_length=1)
    """The judge: a transformers chat model's name or folder, or with `url`, the model's name on that server."""
    precision: Precision = "float32"
    """The number format that a local judge runs in."""

    def judge(self, table: str, sees_photos: bool) -> Model:
        """Returns the judge that these settings describe. `table` is the name of the reward that they belong to."""
        if self.url is None:
            return LocalJudge(name=self.model, precision=self.precision, table=table)
        connection = ConnectionSettings(**self.model_dump(include=set(CONNECTION_KEYS)))
        return RemoteJudge(name=self.model, connection=connection, sees_photos=sees_photos, table=table)


class LocalJudge(Model):
    """A transformers chat model as a judge. An input is a `Question`, and its output is each answer's probability."""

    title = "judge"
    is_ragged = True
    characters_per_slice = 1000

    name: str
    precision: Precision = "float32"
    table: str = Field(repr=False)
    """The table of the recipe that holds the judge's settings, such as `fact_check`, for error messages."""

    def load(self, device: str) -> Any:
        with needs_extra("models"):
            from capcritic.embedder.pretrained import loading_model
            from capcritic.embedder.questions.local import ChatJudge

        with loading_model(f"{self.table}.model = '{self.name}'", "a judge"):
            return ChatJudge(self.name).prepare_for_inference(device, self.precision)

    def encode(self, loaded: Any, inputs: list[Any]) -> Any:
        return loaded.answer(inputs)

    def fingerprint(self, loaded: Any) -> str:
        return loaded.fingerprint


class RemoteJudge(RemoteModel):
    """A judge on an OpenAI-compatible server. Its inputs and outputs are those of `LocalJudge`."""

    title = "judge"
    is_ragged = True

    name: str
    connection: ConnectionSettings
    sees_photos: bool
    """Whether the questions have photos. If so, the server is tried with a photo at the start."""
    table: str
    """The table of the recipe that holds the judge's settings, such as `fact_check`, for messages."""

    def connect(self, cache_folder: Path, replicas: int) -> Any:
        with needs_extra("judge"):
            from capcritic.embedder.questions.remote import JudgeClient

        return JudgeClient(self, cache_folder, replicas)

    def encode(self, loaded: Any, inputs: list[Any]) -> Any:
        return loaded.answer(inputs)

    def fingerprint(self, loaded: Any) -> str:
        return loaded.fingerprint

    def usage(self, loaded: Any) -> Any:
        return loaded.usage
