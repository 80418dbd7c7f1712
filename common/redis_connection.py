"""A connection to Redis that never waits long, and whose errors name the server but not its password."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from capcritic.common.errors import SettingError, StorageError


class RedisConnection:
    def __init__(self, url: str, timeout_seconds: float) -> None:
        timeouts = {"socket_timeout": timeout_seconds, "socket_connect_timeout": timeout_seconds}
        try:
            # No retries: a command that is sent again may reach a Redis that has restarted without the one before.
            self._client = redis.Redis.from_url(url, retry=Retry(NoBackoff(), 0), **timeouts)
        except ValueError:
            raise SettingError("Redis's URL must look like redis://HOST:6379/0, rediss://... or unix://PATH.") from None
        parts = self._client.connection_pool.connection_kwargs
        self.address = parts.get("path") or f"{parts.get('host', 'localhost')}:{parts.get('port', 6379)}"

    @contextmanager
    def client(self) -> Iterator[Any]:
        try:
            yield self._client
        except redis.RedisError as error:
            raise StorageError(f"Redis at {self.address} failed: {error}") from error
