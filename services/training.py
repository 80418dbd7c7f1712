"""`capcritic train`, from its arguments to a finished run."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from capcritic.common.console import say
from capcritic.common.errors import SettingError, needs_extra
from capcritic.embedder.pretrained import weights_digest
from capcritic.embedder.sentences import ServerPlan
from capcritic.embedder.server import load_sentence_encoder
from capcritic.learner.devices import choose_device, uses_bf16
from capcritic.learner.saved_model import SavedModel, find_model
from capcritic.learner.team import ALONE, Team
from capcritic.services.backends import BackendPlan, backend_named, is_service
from capcritic.services.cluster.joining import Cluster
from capcritic.services.own_rewards import own_functions, try_out
from capcritic.services.pipeline import Pipeline
from capcritic.services.recipe_choice import resolve_recipe, with_suited_tokenizer
from capcritic.services.recipe_fitting import TOKENIZER, fitted
from capcritic.services.recipes import Recipe
from capcritic.services.report.writing import ensure_report
from capcritic.services.run_folder import SAMPLE_FOLDER, RunFolder, open_run
from capcritic.services.sample import write_sample
from capcritic.services.sentence_rewards import hinge_in_use, require_rankable
from capcritic.services.service_rewards import require_service
from capcritic.services.shortcuts import Shortcuts
from capcritic.services.starting_point import (
    earlier_model,
    new_model,
    pretrained_model,
    require_fitting_data,
)
from capcritic.services.summary import print_summary
from capcritic.services.training_data import DataPaths, TrainingData, load_data, read_all
from capcritic.services.training_ray import Learners, ray_for, shared_bytes_for


@dataclass(frozen=True)
class TrainCommand:
    data: DataPaths
    out: Path
    recipe: str | None
    overrides: Sequence[str]
    start: Path | None
    device: str
    rewards: str
    reward_actors: int | None
    embedding_replicas: int
    embedding_cache_mib: int
    cache: Path
    cluster: Cluster | None = None
    learners: int | None = None
    """None: this process is the learner."""
    shortcuts: Shortcuts = field(default_factory=Shortcuts)


def train(command: TrainCommand) -> None:
    """Everything that can be wrong with the command is found before any long work starts."""
    learners = Learners(command.learners, command.device.lower()) if command.learners else None
    # On a cluster, learners may have GPUs that this machine lacks.
    device = choose_device("cpu" if learners and command.cluster else command.device)
    backend = backend_named(command.rewards)
    shortcuts = command.shortcuts
    overrides = [*command.overrides, *shortcuts.changes(from_earlier=command.start is not None)]
    earlier = earlier_model(command.start) if command.start else None
    default, begun = "flickr8k" if command.data.captions else "sample", RunFolder(command.out).recipe
    trained = earlier.card.recipe if earlier else None
    recipe, left_open = resolve_recipe(command.recipe, default, overrides, trained, begun)
    recipe = shortcuts.with_rewards(recipe)
    functions = own_functions(recipe, is_service(backend))

    with open_run(command.out) as run:
        is_new = run.recipe is None
        recipe = recipe if is_new else run.resumed(recipe, left_open)
        if learners:
            learners.require_fitting(recipe, left_open if is_new else ())
        embedding = _plan_embedding(command, recipe, str(device))
        command.data.precomputed(recipe.model)
        captions = command.data.captions or write_sample(run.path / SAMPLE_FOLDER)
        examples = read_all(captions, command.data, command.cache)
        if is_new and TOKENIZER in left_open:
            recipe = with_suited_tokenizer(recipe, examples)
        model = earlier or (pretrained_model(recipe, name) if (name := recipe.model.pretrained) else None)
        data = load_data(examples, captions, command.data, recipe)
        if is_new:
            recipe = fitted(recipe, left_open, data, model.captioner if model else None, command.learners or 1)
        if earlier:
            require_fitting_data(earlier, data)
        if embedding:
            require_rankable(recipe, data)
        model = model or new_model(recipe, data)
        if recipe.decoding.max_length > (longest := model.captioner.longest_caption):
            raise SettingError(f"The model has room for {longest} tokens after its prompt. Lower decoding.max_length.")

        inputs = {"data (captions, splits or photos)": data.digest()}
        for source, encoder in model.encoders.items():
            inputs["image encoder" if source == "image" else "object detector"] = encoder.fingerprint()
        for source, size in model.card.precomputed.items():
            section = "encoder" if source == "image" else "objects"
            say(f"Using features of size {size}, so the recipe's {section} settings do not apply.")
        if embedding:
            inputs["sentence encoder"] = embedding.fingerprint
        if earlier or recipe.model.pretrained:
            inputs["--from model" if earlier else "pretrained model"] = weights_digest(model.captioner)
        environment = {"device": str(device), "threads": str(torch.get_num_threads()), "rewards": backend}
        # Not an input, so that a run can go on once a fault in the function is mended.
        environment |= {f"{function.name} at version": function.digest for function in functions}
        if not run.is_finished:
            try_out(functions, data)
        run.begin(recipe, left_open, inputs, environment | {"learners": str(command.learners or 1)})

        if not run.is_finished:
            vector_size = sum(model.captioner.inputs.values()) * recipe.hinge.uses_images
            shared_bytes = shared_bytes_for(data, embedding is not None, vector_size)
            wanted = BackendPlan(backend, embedding, command.cluster, functions)
            with ray_for(wanted, command.reward_actors, learners, shared_bytes) as plan:
                if learners:
                    _train_in_learners(command, learners, recipe, data, plan)
                    run.reload()
                else:
                    _learn(command, run, recipe, data, model, plan, ALONE, device)
        else:
            say(f"{run.path} is finished, and is left as it is.")
        ensure_report(run, data)
        print_summary(run, recipe.decoding.beam, data.photos["val"])


def _learn(
    command: TrainCommand,
    run: RunFolder,
    recipe: Recipe,
    data: TrainingData,
    model: SavedModel,
    plan: BackendPlan,
    team: Team,
    device: torch.device,
) -> None:
    precision = "bf16" if uses_bf16(device) else "float32"
    size = f"{len(model.card.words):,} words" if model.card.words else f"{len(model.captioner.vocabulary):,} tokens"
    say(f"Training on {device} in {precision}, with a vocabulary of {size}.")
    with_xe = command.start is None and recipe.xe.epochs > 0
    Pipeline(run, recipe, data, model.to(device), command.cache, team).run(plan, with_xe)


def _train_in_learners(
    command: TrainCommand, learners: Learners, recipe: Recipe, data: TrainingData, plan: BackendPlan
) -> None:
    with needs_extra("train"):
        from capcritic.services.cluster.learners import run_learners

    def work(team: Team, device: torch.device) -> None:
        model = SavedModel.load(find_model(command.start)) if command.start else new_model(recipe, data)
        _learn(command, RunFolder(command.out), recipe, data, model, plan, team, device)

    run_learners(work, learners.placement, command.out, None if command.cluster else torch.get_num_threads())


def _plan_embedding(command: TrainCommand, recipe: Recipe, device: str) -> ServerPlan | None:
    hinge = hinge_in_use(recipe)
    if is_service(command.rewards):
        fingerprint, device = require_service(command.rewards, hinge), "the service's"
    else:  # Loaded here, once, so that it is downloaded as the user, and a wrong one fails at the start.
        fingerprint = load_sentence_encoder(hinge).fingerprint() if hinge else None
        if command.cluster and command.rewards.lower() == "ray":
            device = "cpu" if command.device.lower() == "cpu" else "auto"
    if not (hinge and fingerprint):
        return None
    return ServerPlan(hinge, fingerprint, device, command.embedding_replicas, command.embedding_cache_mib)
