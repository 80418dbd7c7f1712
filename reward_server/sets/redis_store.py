"""Reference sets in Redis. A change is acknowledged only once Redis has written it to its own disk."""

import time
from pathlib import Path
from typing import Any

from redis import ResponseError

from capcritic.common.deadline import check_deadline
from capcritic.common.errors import StorageError
from capcritic.common.files import parse_record
from capcritic.common.redis_connection import RedisConnection
from capcritic.reward_server.sets.summary import SetSummary

_SUMMARIES, _SET = "capcritic:sets", "capcritic:set:{}"


class RedisStore:
    def __init__(self, url: str) -> None:
        self._redis = RedisConnection(url, timeout_seconds=3)
        # A timeout covers the sending of a whole value.
        self._for_uploads = RedisConnection(url, timeout_seconds=60)
        self._require_no_eviction()

    def put(self, summary: SetSummary, stored: bytes) -> None:
        self._require_no_eviction()
        name = summary.reference_set
        with self._for_uploads.client() as client:
            client.pipeline().set(_SET.format(name), stored).hset(_SUMMARIES, name, summary.model_dump_json()).execute()
            self._wait_until_on_disk(client)
        if name not in self.names():
            raise StorageError(f"Redis at {self._redis.address} lost the set before saving it. Create it again.")

    def get(self, name: str) -> bytes | None:
        with self._redis.client() as client:
            return client.get(_SET.format(name))

    def names(self) -> set[str]:
        with self._redis.client() as client:
            return {name.decode() for name in client.hkeys(_SUMMARIES)}

    def summaries(self) -> list[SetSummary]:
        with self._redis.client() as client:
            found = sorted(client.hgetall(_SUMMARIES).items())
        return [parse_record(SetSummary, text, Path(f"Reference set {name.decode()}")) for name, text in found]

    def delete(self, name: str) -> None:
        with self._redis.client() as client:
            client.pipeline().hdel(_SUMMARIES, name).delete(_SET.format(name)).execute()
            self._wait_until_on_disk(client)

    def _require_no_eviction(self) -> None:
        with self._redis.client() as client:
            memory = client.info("memory")
        if memory["maxmemory"] and memory["maxmemory_policy"].startswith("allkeys"):
            raise StorageError(
                f"Redis at {self._redis.address} has maxmemory-policy {memory['maxmemory_policy']}, so it may drop "
                "reference sets. Set volatile-lru, which drops only cached vectors, or noeviction."
            )

    def _wait_until_on_disk(self, client: Any) -> None:
        """WAITAOF would do, but it needs Redis 7.2 and an append-only file, which is off by default."""
        if client.info("persistence")["aof_enabled"]:
            state = _state_once_zero(client, "aof_buffer_length", "aof_rewrite_in_progress", "aof_rewrite_scheduled")
            status = state["aof_last_write_status"]
        else:
            while not _start_snapshot(client):
                _state_once_zero(client, "rdb_bgsave_in_progress")
            status = _state_once_zero(client, "rdb_bgsave_in_progress")["rdb_last_bgsave_status"]
        if status != "ok":
            raise StorageError(f"Redis at {self._redis.address} cannot write to its disk. Its log says why.")


def _start_snapshot(client: Any) -> bool:
    """False if one is under way, which may have begun before our change."""
    try:
        client.bgsave(schedule=False)
    except ResponseError as error:
        if "in progress" not in str(error):
            raise ResponseError(f"it has appendonly off, and refused to save a snapshot: {error}") from error
        return False
    return True


def _state_once_zero(client: Any, *counters: str) -> dict[str, Any]:
    while any(map((state := client.info("persistence")).get, counters)):
        check_deadline()
        time.sleep(0.02)
    return state
