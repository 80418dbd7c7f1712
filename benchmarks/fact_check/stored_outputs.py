"""Keeps every model's outputs on disk, so that a benchmark resumes and a formula is cheap to try."""

import shelve
from collections.abc import Sequence
from pathlib import Path

from capcritic.common.photos import Photo
from capcritic.embedder.serving.models import Input, Model, ServerPlan, Vectors, cache_key, stack_output_rows
from capcritic.embedder.serving.server import ModelServer
from capcritic.reward_server.evaluation.metrics import make_metric_batch
from capcritic.reward_server.rewards.base import Reward
from capcritic.reward_server.rewards.batch import Batch
from capcritic.reward_server.sets.caption_set import CaptionSet


class StoredModels:
    """A `Models` that runs a model only on inputs that it has not seen before. A model is loaded when first needed."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._rows = shelve.open(str(path))  # noqa: SIM115
        self._servers: dict[str, ModelServer] = {}

    def encode(self, model: Model, inputs: Sequence[Input], recurring: Sequence[Input] = ()) -> Vectors:
        keys = [f"{model.key} {cache_key(model_input)}" for model_input in [*inputs, *recurring]]
        missing = {key: item for key, item in zip(keys, [*inputs, *recurring], strict=True) if key not in self._rows}
        if missing:
            self._rows.update(zip(missing, self._server(model).encode(model, list(missing.values())), strict=True))
            self._rows.sync()
        return stack_output_rows(model, [self._rows[key] for key in keys])

    def batch(self, captions: Sequence[str], photo: Photo, references: Sequence[str] = ()) -> Batch:
        """Returns a batch of captions of one photo."""
        data = CaptionSet(["photo"], [references] if references else (), [photo])
        return make_metric_batch(captions, data, self, images=[0] * len(captions))

    def _server(self, model: Model) -> ModelServer:
        class OneModel(Reward):
            models = (model,)

        if model.key not in self._servers:
            self._servers[model.key] = ModelServer(ServerPlan([OneModel()], device="auto"))
        return self._servers[model.key]
