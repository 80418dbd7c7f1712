"""`capcritic train`, from its arguments to a finished run."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from capcritic.common.console import say
from capcritic.common.dataset import Split, fill_splits
from capcritic.common.readers import read_examples
from capcritic.learner.devices import choose_device, uses_bf16
from capcritic.learner.photos import Photo, usable_photos
from capcritic.services.backends import require_backend
from capcritic.services.pipeline import Pipeline
from capcritic.services.run_folder import SAMPLE_FOLDER, open_run
from capcritic.services.sample import write_sample
from capcritic.services.starting_point import earlier_model, new_model, resolve_recipe, weights_digest
from capcritic.services.summary import print_summary


@dataclass(frozen=True)
class TrainCommand:
    data: Path | None
    out: Path
    recipe: str | None
    overrides: Sequence[str]
    start: Path | None
    device: str
    rewards: str
    reward_actors: int
    cache: Path


def train(command: TrainCommand) -> None:
    """Everything that can be wrong with the command is found before any long work starts."""
    device = choose_device(command.device)
    require_backend(command.rewards)
    earlier = earlier_model(command.start) if command.start else None
    recipe = resolve_recipe(command.recipe, "flickr8k" if command.data else "sample", command.overrides, earlier)

    with open_run(command.out) as run:
        run.require_same_recipe(recipe)
        examples = read_examples(command.data or write_sample(run.path / SAMPLE_FOLDER))
        photos = usable_photos(fill_splits(examples, recipe.data.split_seed), recipe.data.max_skipped)
        model = earlier or new_model(recipe, photos["train"])

        inputs = {"data (captions, splits or photos)": _digest(photos), "image encoder": model.encoder.fingerprint()}
        if earlier:
            inputs["--from model"] = weights_digest(earlier)
        environment = {"device": str(device), "threads": str(torch.get_num_threads()), "rewards": command.rewards}
        run.begin(recipe, inputs, environment)

        if run.record.results is None:
            precision = "bf16" if uses_bf16(device) else "float32"
            say(f"Training on {device} in {precision}, with a vocabulary of {len(model.card.words):,} words.")
            pipeline = Pipeline(run, recipe, photos, model.to(device), command.cache)
            pipeline.run(command.rewards, command.reward_actors, with_xe=earlier is None)
        else:
            say(f"{run.path} is finished, and is left as it is.")
        print_summary(run, recipe.decoding.beam, photos["val"])


def _digest(photos: Mapping[Split, Sequence[Photo]]) -> str:
    """Of the content alone, so that the data can be moved between starts."""
    digest = hashlib.sha256()
    for split, members in photos.items():
        for photo in members:
            digest.update(json.dumps([split, photo.example.image_id, photo.example.captions]).encode() + photo.digest)
    return digest.hexdigest()
