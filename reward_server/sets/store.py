"""Where reference sets are kept: a folder, or Redis."""

import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from filelock import FileLock
from redis import ResponseError

from capcritic.common.console import say
from capcritic.common.deadline import check_deadline
from capcritic.common.errors import StorageError
from capcritic.common.files import write_atomically, writing
from capcritic.common.redis_connection import RedisConnection
from capcritic.reward_server.sets.summary import DamagedSet, SetSummary, parse_summary

_is_a_summary = re.compile(r"[0-9a-f]{32}\.json").fullmatch


class SetStore(Protocol):
    """Several servers may share one. Any failure is a `StorageError`."""

    def put(self, summary: SetSummary, stored: bytes) -> None:
        """Once this returns, the set survives the death of any process."""

    def get(self, name: str) -> bytes | None: ...

    def names(self) -> set[str]: ...

    def summaries(self) -> list[SetSummary | DamagedSet]:
        """In the order of their names."""

    def delete(self, name: str) -> None: ...


class DiskStore:
    """`NAME.set` is the set, and `NAME.json` its summary. The summary is written last, and shows that it is there."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)

    def put(self, summary: SetSummary, stored: bytes) -> None:
        path = self._folder / summary.reference_set
        # Two writers of one set would share its draft file.
        with writing(self._folder), FileLock(self._folder / ".lock", timeout=60):
            write_atomically(path.with_suffix(".set"), stored)
            write_atomically(path.with_suffix(".json"), summary.model_dump_json().encode())

    def get(self, name: str) -> bytes | None:
        return self._read(self._folder / f"{name}.set") if name in self.names() else None

    def names(self) -> set[str]:
        try:
            return {path.stem for path in self._folder.iterdir() if _is_a_summary(path.name)}
        except FileNotFoundError:
            return set()
        except OSError as error:
            raise StorageError(f"Cannot read {self._folder}: {error.strerror}.") from error

    def summaries(self) -> list[SetSummary | DamagedSet]:
        return [*filter(None, map(self._summary, sorted(self.names())))]

    def delete(self, name: str) -> None:
        with writing(self._folder), FileLock(self._folder / ".lock", timeout=60):
            for suffix in (".json", ".set"):
                (self._folder / f"{name}{suffix}").unlink(missing_ok=True)

    def _summary(self, name: str) -> SetSummary | DamagedSet | None:
        try:
            stored = self._read(self._folder / f"{name}.json")
        except StorageError as error:
            return DamagedSet(reference_set=name, detail=str(error))
        return None if stored is None else parse_summary(name, stored)

    @staticmethod
    def _read(path: Path) -> bytes | None:
        try:
            with suppress(FileNotFoundError):  # Another server has just deleted it.
                return path.read_bytes()
        except OSError as error:
            raise StorageError(f"Cannot read {path}: {error.strerror}.") from error
        return None


_SUMMARIES, _SET = "capcritic:sets", "capcritic:set:{}"
# How managed servers, their proxies and access lists refuse a command.
_is_withheld = re.compile(r"(?i)unknown|permission|not (?:allowed|supported)|unsupported|disabled|restricted").search


class RedisStore:
    """A change is acknowledged once Redis has it on its own disk, unless it will not say."""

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
