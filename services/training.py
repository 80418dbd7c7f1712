"""`capcritic train`, from its arguments to a finished run."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from capcritic.common.console import say
from capcritic.embedder.sentences import ServerPlan
from capcritic.embedder.server import load_sentence_encoder
from capcritic.learner.devices import choose_device, uses_bf16
from capcritic.services.backends import BackendPlan, backend_named, is_service
from capcritic.services.pipeline import Pipeline
from capcritic.services.recipes import Recipe
from capcritic.services.run_folder import SAMPLE_FOLDER, open_run
from capcritic.services.sample import write_sample
from capcritic.services.sentence_rewards import hinge_in_use, require_rankable
from capcritic.services.service_rewards import require_service
from capcritic.services.starting_point import (
    earlier_model,
    new_model,
    require_fitting_data,
    resolve_recipe,
    weights_digest,
)
from capcritic.services.summary import print_summary
from capcritic.services.training_data import DataPaths, load_data


@dataclass(frozen=True)
class TrainCommand:
    data: DataPaths
    out: Path
    recipe: str | None
    overrides: Sequence[str]
    start: Path | None
    device: str
    rewards: str
    reward_actors: int
    embedding_replicas: int
    embedding_cache_mib: int
    cache: Path


def train(command: TrainCommand) -> None:
    """Everything that can be wrong with the command is found before any long work starts."""
    device = choose_device(command.device)
    backend = backend_named(command.rewards)
    earlier = earlier_model(command.start) if command.start else None
    recipe = resolve_recipe(
        command.recipe, "flickr8k" if command.data.captions else "sample", command.overrides, earlier
    )

    with open_run(command.out) as run:
        run.require_same_recipe(recipe)
        embedding = _plan_embedding(command, recipe, str(device))
        data = load_data(command.data.captions or write_sample(run.path / SAMPLE_FOLDER), command.data, recipe)
        if earlier:
            require_fitting_data(earlier, data)
        if embedding:
            require_rankable(recipe, data)
        model = earlier or new_model(recipe, data)

        inputs = {"data (captions, splits or photos)": data.digest()}
        for source, encoder in model.encoders.items():
            inputs["image encoder" if source == "image" else "object detector"] = encoder.fingerprint()
        for source, size in model.card.precomputed.items():
            section = "encoder" if source == "image" else "objects"
            say(f"Using features of size {size}, so the recipe's {section} settings do not apply.")
        if embedding:
            inputs["sentence encoder"] = embedding.fingerprint
        if earlier:
            inputs["--from model"] = weights_digest(earlier)
        environment = {"device": str(device), "threads": str(torch.get_num_threads()), "rewards": backend}
        run.begin(recipe, inputs, environment)

        if run.record.results is None:
            precision = "bf16" if uses_bf16(device) else "float32"
            say(f"Training on {device} in {precision}, with a vocabulary of {len(model.card.words):,} words.")
            pipeline = Pipeline(run, recipe, data, model.to(device), command.cache)
            pipeline.run(BackendPlan(backend, command.reward_actors, embedding), with_xe=earlier is None)
        else:
            say(f"{run.path} is finished, and is left as it is.")
        print_summary(run, recipe.decoding.beam, data.photos["val"])


def _plan_embedding(command: TrainCommand, recipe: Recipe, device: str) -> ServerPlan | None:
    hinge = hinge_in_use(recipe)
    if is_service(command.rewards):
        fingerprint, device = require_service(command.rewards, hinge), "the service's"
    else:  # Loaded here, once, so that it is downloaded as the user, and a wrong one fails at the start.
        fingerprint = load_sentence_encoder(hinge).fingerprint() if hinge else None
    if not (hinge and fingerprint):
        return None
    return ServerPlan(hinge, fingerprint, device, command.embedding_replicas, command.embedding_cache_mib)
