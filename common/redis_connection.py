"""A Redis client with timeouts and readable errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from capcritic.common.errors import SettingError, StorageError

_DEFAULT_PORT = 6379


class RedisConnection:
    """A connection to Redis that times out and never retries. Its errors name the server, but not the password."""

    def __init__(self, url: str, timeout_seconds: float) -> None:
        # A retried command could reach a Redis that has restarted and lost the command before it.
        no_retries = Retry(NoBackoff(), retries=0)
        try:
            self._client = redis.Redis.from_url(
                url, retry=no_retries, socket_timeout=timeout_seconds, socket_connect_timeout=timeout_seconds
            )
        except ValueError:
            raise SettingError("Redis's URL must look like redis://HOST:6379/0, rediss://... or unix://PATH.") from None

        options = self._client.connection_pool.connection_kwargs
        host = options.get("host", "localhost")
        port = options.get("port", _DEFAULT_PORT)
        self.address = options.get("path") or f"{host}:{port}"
        """The server's socket path or HOST:PORT, for messages."""

    @contextmanager
    def client(self) -> Iterator[Any]:
        """Yields the redis-py client, and turns any Redis error in the block into a `StorageError`."""
        try:
            yield self._client
        except redis.RedisError as error:
            raise StorageError(f"Redis at {self.address} failed: {error}") from error
