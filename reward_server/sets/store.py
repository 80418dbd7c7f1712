"""The two stores that keep reference sets: a folder, and Redis."""

import re
import time
from pathlib import Path
from typing import Any, Protocol

from filelock import FileLock
from redis import ResponseError

from capcritic.common.console import say
from capcritic.common.deadline import check_deadline
from capcritic.common.errors import StorageError
from capcritic.common.files import reporting_write_errors, write_atomically
from capcritic.common.redis_connection import RedisConnection
from capcritic.reward_server.sets.summary import DamagedSet, SetSummary, parse_summary

_SUMMARY_FILE_NAME = re.compile(r"[0-9a-f]{32}\.json")
_LOCK_TIMEOUT_SECONDS = 60

_SUMMARIES_KEY = "capcritic:sets"  # A Redis hash from each set's name to its summary.
_SET_KEY = "capcritic:set:{}"
_REDIS_TIMEOUT_SECONDS = 3
_REDIS_UPLOAD_TIMEOUT_SECONDS = 60  # A timeout covers the sending of a whole value.
_SAVE_POLL_SECONDS = 0.02
# Managed servers, their proxies and access control lists refuse a command with one of these words.
_COMMAND_REFUSED = re.compile(r"(?i)unknown|permission|not (?:allowed|supported)|unsupported|disabled|restricted")


class SetStore(Protocol):
    """A durable store of reference sets, which several servers may share. Any failure raises `StorageError`."""

    def put(self, summary: SetSummary, stored: bytes) -> None:
        """Stores a set's bytes and its summary. Once this returns, the set survives the death of any process."""

    def get(self, name: str) -> bytes | None:
        """Returns a set's bytes, or None if there is no such set."""

    def names(self) -> set[str]:
        """Returns the names of all the stored sets."""

    def summaries(self) -> list[SetSummary | DamagedSet]:
        """Returns the summaries of all the stored sets, sorted by name."""

    def delete(self, name: str) -> None:
        """Deletes a set, if it exists."""


class DiskStore:
    """A `SetStore` in a folder, where `NAME.set` is a set and `NAME.json` is its summary.

    The summary is written last and deleted first, so a set exists exactly when its summary does.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        with reporting_write_errors(folder):
            folder.mkdir(parents=True, exist_ok=True)

    def put(self, summary: SetSummary, stored: bytes) -> None:
        path = self._folder / summary.reference_set
        with reporting_write_errors(self._folder), self._write_lock():
            write_atomically(path.with_suffix(".set"), stored)
            write_atomically(path.with_suffix(".json"), summary.model_dump_json().encode())

    def get(self, name: str) -> bytes | None:
        if name not in self.names():
            return None
        return _read_if_present(self._folder / f"{name}.set")

    def names(self) -> set[str]:
        try:
            return {path.stem for path in self._folder.iterdir() if _SUMMARY_FILE_NAME.fullmatch(path.name)}
        except FileNotFoundError:
            return set()
        except OSError as error:
            raise StorageError(f"Cannot read {self._folder}: {error.strerror}.") from error

    def summaries(self) -> list[SetSummary | DamagedSet]:
        summaries = [self._read_summary(name) for name in sorted(self.names())]
        return [summary for summary in summaries if summary is not None]

    def delete(self, name: str) -> None:
        with reporting_write_errors(self._folder), self._write_lock():
            for suffix in (".json", ".set"):
                (self._folder / f"{name}{suffix}").unlink(missing_ok=True)

    def _write_lock(self) -> FileLock:
        """Returns the folder's lock. Without it, two writers of one set would use the same temporary file."""
        return FileLock(self._folder / ".lock", timeout=_LOCK_TIMEOUT_SECONDS)

    def _read_summary(self, name: str) -> SetSummary | DamagedSet | None:
        try:
            stored = _read_if_present(self._folder / f"{name}.json")
        except StorageError as error:
            return DamagedSet(reference_set=name, detail=str(error))
        if stored is None:
            return None
        return parse_summary(name, stored)


def _read_if_present(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None  # Another server has just deleted this set.
    except OSError as error:
        raise StorageError(f"Cannot read {path}: {error.strerror}.") from error


class RedisStore:
    """A `SetStore` in Redis.

    A change returns only once Redis has written it to disk, unless Redis refuses the commands that confirm a save.
    """

    def __init__(self, url: str) -> None:
        self._redis = RedisConnection(url, timeout_seconds=_REDIS_TIMEOUT_SECONDS)
        self._upload_redis = RedisConnection(url, timeout_seconds=_REDIS_UPLOAD_TIMEOUT_SECONDS)
        self._confirms_saves = True
        self._require_no_eviction()

    def put(self, summary: SetSummary, stored: bytes) -> None:
        self._require_no_eviction()
        name = summary.reference_set
        with self._upload_redis.client() as client:
            transaction = client.pipeline()
            transaction.set(_SET_KEY.format(name), stored)
            transaction.hset(_SUMMARIES_KEY, name, summary.model_dump_json())
            transaction.execute()
            self._wait_until_on_disk(client)

        if name not in self.names():
            raise StorageError(f"Redis at {self._redis.address} lost the set before saving it. Create it again.")

    def get(self, name: str) -> bytes | None:
        with self._redis.client() as client:
            return client.get(_SET_KEY.format(name))

    def names(self) -> set[str]:
        with self._redis.client() as client:
            return {name.decode(errors="replace") for name in client.hkeys(_SUMMARIES_KEY)}

    def summaries(self) -> list[SetSummary | DamagedSet]:
        with self._redis.client() as client:
            stored_by_name = client.hgetall(_SUMMARIES_KEY)
        return [parse_summary(name.decode(errors="replace"), stored) for name, stored in sorted(stored_by_name.items())]

    def delete(self, name: str) -> None:
        with self._redis.client() as client:
            transaction = client.pipeline()
            transaction.hdel(_SUMMARIES_KEY, name)
            transaction.delete(_SET_KEY.format(name))
            transaction.execute()
            self._wait_until_on_disk(client)

    def _require_no_eviction(self) -> None:
        """Raises `StorageError` if Redis is configured so that it may evict a set when its memory is full."""
        with self._redis.client() as client:
            try:
                memory = client.info("memory")
            except ResponseError as error:
                self._stop_confirming_if_refused(error)
                return

        if memory.get("maxmemory") and memory.get("maxmemory_policy", "").startswith("allkeys"):
            raise StorageError(
                f"Redis at {self._redis.address} has maxmemory-policy {memory['maxmemory_policy']}, so it may drop "
                "reference sets. Set volatile-lru, which drops only cached vectors, or noeviction."
            )

    def _wait_until_on_disk(self, client: Any) -> None:
        if not self._confirms_saves:
            return
        try:
            status = _wait_for_save(client)
        except ResponseError as error:
            self._stop_confirming_if_refused(error)
            return
        if status != "ok":
            raise StorageError(f"Redis at {self._redis.address} cannot write to its disk. Its log says why.")

    def _stop_confirming_if_refused(self, error: ResponseError) -> None:
        """Stops confirming saves if the error says that a command is not allowed. Raises any other error again."""
        if not _COMMAND_REFUSED.search(str(error)):
            raise error
        if self._confirms_saves:
            say(
                f"Redis at {self._redis.address} does not allow the commands that confirm a save, as is usual for a "
                "managed one. A set is acknowledged once Redis has it, and its durability is the provider's."
            )
        self._confirms_saves = False


def _wait_for_save(client: Any) -> str:
    """Waits until Redis has written its data to disk, and returns the status of that write, which is "ok" on success.

    WAITAOF would do this, but it needs Redis 7.2 and an append-only file, which is off by default.
    """
    state = client.info("persistence")
    if "aof_last_write_status" not in state or "rdb_last_bgsave_status" not in state:
        # The word "unknown" makes the caller treat this as a refused command.
        raise ResponseError("its state of persistence is unknown")

    if state.get("aof_enabled"):
        state = _wait_until_zero(client, "aof_buffer_length", "aof_rewrite_in_progress", "aof_rewrite_scheduled")
        return state["aof_last_write_status"]

    while not _start_snapshot(client):
        _wait_until_zero(client, "rdb_bgsave_in_progress")
    state = _wait_until_zero(client, "rdb_bgsave_in_progress")
    return state["rdb_last_bgsave_status"]


def _start_snapshot(client: Any) -> bool:
    """Starts a snapshot.

    Returns False if a snapshot is already running, since that snapshot may lack the latest change.
    """
    try:
        client.bgsave(schedule=False)
    except ResponseError as error:
        if "in progress" not in str(error):
            raise ResponseError(f"it has appendonly off, and refused to save a snapshot: {error}") from error
        return False
    return True


def _wait_until_zero(client: Any, *counters: str) -> dict[str, Any]:
    """Polls `INFO persistence` until all these counters are 0, and returns its last reply."""
    while True:
        state = client.info("persistence")
        if not any(state.get(counter) for counter in counters):
            return state
        check_deadline()
        time.sleep(_SAVE_POLL_SECONDS)
