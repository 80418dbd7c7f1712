"""Reference sets in Redis. A change is acknowledged once Redis has it on its own disk, unless it will not say."""

import re
import time
from typing import Any

from redis import ResponseError

from capcritic.common.console import say
from capcritic.common.deadline import check_deadline
from capcritic.common.errors import StorageError
from capcritic.common.redis_connection import RedisConnection
from capcritic.reward_server.sets.summary import DamagedSet, SetSummary, parse_summary

_SUMMARIES, _SET = "capcritic:sets", "capcritic:set:{}"
# How managed servers, their proxies and access lists refuse a command.
_is_withheld = re.compile(r"(?i)unknown|permission|not (?:allowed|supported)|unsupported|disabled|restricted").search


class RedisStore:
    def __init__(self, url: str) -> None:
        self._redis = RedisConnection(url, timeout_seconds=3)
        # A timeout covers the sending of a whole value.
        self._for_uploads = RedisConnection(url, timeout_seconds=60)
        self._confirms_saves = True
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
            return {name.decode(errors="replace") for name in client.hkeys(_SUMMARIES)}

    def summaries(self) -> list[SetSummary | DamagedSet]:
        with self._redis.client() as client:
            found = sorted(client.hgetall(_SUMMARIES).items())
        return [parse_summary(name.decode(errors="replace"), text) for name, text in found]

    def delete(self, name: str) -> None:
        with self._redis.client() as client:
            client.pipeline().hdel(_SUMMARIES, name).delete(_SET.format(name)).execute()
            self._wait_until_on_disk(client)

    def _require_no_eviction(self) -> None:
        with self._redis.client() as client:
            try:
                memory = client.info("memory")
            except ResponseError as error:
                self._leave_durability_to_the_provider(error)
                return
        if memory.get("maxmemory") and memory.get("maxmemory_policy", "").startswith("allkeys"):
            raise StorageError(
                f"Redis at {self._redis.address} has maxmemory-policy {memory['maxmemory_policy']}, so it may drop "
                "reference sets. Set volatile-lru, which drops only cached vectors, or noeviction."
            )

    def _wait_until_on_disk(self, client: Any) -> None:
        try:
            if self._confirms_saves and _status_once_saved(client) != "ok":
                raise StorageError(f"Redis at {self._redis.address} cannot write to its disk. Its log says why.")
        except ResponseError as error:
            self._leave_durability_to_the_provider(error)

    def _leave_durability_to_the_provider(self, error: ResponseError) -> None:
        if not _is_withheld(str(error)):
            raise error
        if self._confirms_saves:
            say(
                f"Redis at {self._redis.address} does not allow the commands that confirm a save, as is usual for a "
                "managed one. A set is acknowledged once Redis has it, and its durability is the provider's."
            )
        self._confirms_saves = False


def _status_once_saved(client: Any) -> str:
    """WAITAOF would do, but it needs Redis 7.2 and an append-only file, which is off by default."""
    state = client.info("persistence")
    if not {"aof_last_write_status", "rdb_last_bgsave_status"} <= state.keys():
        raise ResponseError("its state of persistence is unknown")
    if state.get("aof_enabled"):
        state = _state_once_zero(client, "aof_buffer_length", "aof_rewrite_in_progress", "aof_rewrite_scheduled")
        return state["aof_last_write_status"]
    while not _start_snapshot(client):
        _state_once_zero(client, "rdb_bgsave_in_progress")
    return _state_once_zero(client, "rdb_bgsave_in_progress")["rdb_last_bgsave_status"]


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
