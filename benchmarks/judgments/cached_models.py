"""Caches frozen models' outputs on disk, so that an hour-long benchmark resumes, and its second run takes minutes."""

import io
import sqlite3
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from capcritic.common.files import default_cache
from capcritic.embedder.serving.models import Input, Model, ServerPlan, Vectors, cache_key, stack_output_rows
from capcritic.embedder.serving.server import ModelServer
from capcritic.reward_server.rewards.base import Reward

CACHE_FILE = default_cache() / "judgments.sqlite"
# Outputs are computed and committed in batches of this size, so a stopped run loses little.
_BATCH_SIZE = 128


class DiskCachedModels:
    """An implementation of `Models` that stores its outputs in an SQLite file, and computes only cache misses."""

    def __init__(self, rewards: Sequence[Reward], file: Path, device: str = "auto") -> None:
        self._server = ModelServer(ServerPlan(rewards, device, cache_mib=0))
        file.parent.mkdir(parents=True, exist_ok=True)
        self._database = sqlite3.connect(file, timeout=600)
        self._database.execute("CREATE TABLE IF NOT EXISTS rows (key TEXT PRIMARY KEY, row BLOB)")

    def encode(self, model: Model, inputs: Sequence[Input], recurring: Sequence[Input] = ()) -> Vectors:
        """Returns the model's output for each of `inputs`, and then for each of `recurring`."""
        all_inputs = [*inputs, *recurring]
        fingerprint = self._server.plan.fingerprints[model.key]
        key_prefix = f"{type(model).__name__} {fingerprint[:16]}"
        keys = [f"{key_prefix} {cache_key(model_input)!r}" for model_input in all_inputs]
        input_by_key = dict(zip(keys, all_inputs, strict=True))

        outputs = {}
        missing_keys = []
        for key in input_by_key:
            output = self._read(key)
            if output is None:
                missing_keys.append(key)
            else:
                outputs[key] = output

        # A text's key contains the text, so this batches texts of similar lengths, which need little padding.
        missing_keys.sort(key=len)
        for start in range(0, len(missing_keys), _BATCH_SIZE):
            batch_keys = missing_keys[start : start + _BATCH_SIZE]
            batch_outputs = self._server.encode(model, [input_by_key[key] for key in batch_keys])
            new_outputs = dict(zip(batch_keys, batch_outputs, strict=True))
            self._write(new_outputs)
            outputs.update(new_outputs)
        return stack_output_rows(model, [outputs[key] for key in keys])

    def _read(self, key: str) -> Vectors | None:
        records = self._database.execute("SELECT row FROM rows WHERE key = ?", [key]).fetchall()
        if not records:
            return None
        (content,) = records[0]
        return np.load(io.BytesIO(content))

    def _write(self, outputs: Mapping[str, Vectors]) -> None:
        records = [(key, _to_npy_bytes(output)) for key, output in outputs.items()]
        with self._database:
            self._database.executemany("REPLACE INTO rows VALUES (?, ?)", records)


def _to_npy_bytes(array: Vectors) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()
