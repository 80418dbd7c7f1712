"""Models whose rows are kept on disk, so that a benchmark of an hour resumes, and its second run takes minutes."""

import io
import sqlite3
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from capcritic.embedder.serving.models import Input, Model, ServerPlan, Vectors, cache_key, stacked
from capcritic.embedder.serving.server import ModelServer
from capcritic.reward_server.rewards.base import Reward

_AT_ONCE = 128


class KeptRows:
    def __init__(self, rewards: Sequence[Reward], file: Path, device: str = "auto") -> None:
        self._server = ModelServer(ServerPlan(rewards, device, cache_mib=0))
        file.parent.mkdir(parents=True, exist_ok=True)
        self._kept = sqlite3.connect(file, timeout=600)
        self._kept.execute("CREATE TABLE IF NOT EXISTS rows (key TEXT PRIMARY KEY, row BLOB)")

    def encode(self, model: Model, inputs: Sequence[Input], recurring: Sequence[Input] = ()) -> Vectors:
        name, asked = f"{type(model).__name__} {self._server.plan.fingerprints[model.key][:16]}", [*inputs, *recurring]
        keys = [f"{name} {cache_key(each)!r}" for each in asked]
        rows = {key: row for key in dict.fromkeys(keys) if (row := self._read(key)) is not None}
        new = sorted({key: each for key, each in zip(keys, asked, strict=True) if key not in rows}.items(), key=_length)
        for part in (dict(new[start : start + _AT_ONCE]) for start in range(0, len(new), _AT_ONCE)):
            computed = dict(zip(part, self._server.encode(model, [*part.values()]), strict=True))
            with self._kept:
                self._kept.executemany(
                    "REPLACE INTO rows VALUES (?, ?)", zip(computed, map(_saved, computed.values()), strict=True)
                )
            rows |= computed
        return stacked(model, [rows[key] for key in keys])

    def _read(self, key: str) -> Vectors | None:
        found = self._kept.execute("SELECT row FROM rows WHERE key = ?", [key]).fetchall()
        return np.load(io.BytesIO(found[0][0])) if found else None


def _length(pair: tuple[str, Input]) -> int:
    return len(pair[0])


def _saved(row: Vectors) -> bytes:
    np.save(file := io.BytesIO(), row)
    return file.getvalue()
