"""Trains a set of related runs on one data set. Finished runs are skipped, so a study can be stopped and resumed."""

import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from benchmarks.corpus import inline_backend, prepare_reference_set
from benchmarks.scoring import load_training_data
from capcritic.common.console import say
from capcritic.common.files import default_cache, write_json
from capcritic.learner.data.features import cached_images, merge_image_sets
from capcritic.learner.saved_model import MODELS_FOLDER, SavedModel
from capcritic.learner.training.evaluation import evaluate
from capcritic.services.cli.main import app
from capcritic.services.recipes import build_recipe
from capcritic.services.train.pipeline import predictions_path
from capcritic.services.train.run_folder import RunFolder, Scores

SEEDS = (0, 1, 2)


@dataclass(frozen=True)
class TrainedModel:
    """The model that one stage of a run saves, which may not have been trained yet."""

    run: Path
    """The run's folder."""
    stage: str
    """The stage's name, which is "xe" or "rl"."""

    @property
    def folder(self) -> Path:
        """The folder that holds the model's weights."""
        return self.run / MODELS_FOLDER / self.stage

    @property
    def is_finished(self) -> bool:
        """Whether the whole run has finished."""
        return RunFolder(self.run).is_finished

    @property
    def validation_scores(self) -> Scores:
        """The model's scores on the validation split. The run must have finished."""
        results = RunFolder(self.run).record.results
        assert results is not None
        return results[self.stage]["val"]

    def predictions_file(self, split: str) -> Path:
        """Returns the path of the JSON file with the model's captions for a split."""
        return predictions_path(self.run, split, self.stage)


@dataclass(frozen=True)
class Study:
    """A folder of runs that share a data set and a recipe."""

    data: Path
    folder: Path
    recipe: Path | str
    overrides: Sequence[str]
    """`KEY=VALUE` settings that apply to every run, and that win over a run's own settings."""

    def train_xe(self, name: str, *settings: str) -> TrainedModel:
        """Trains a run that has only the XE stage, unless it has finished already, and returns its model."""
        model = TrainedModel(self.folder / name, "xe")
        self._train(model, settings)
        return model

    def train_rl(self, name: str, start: TrainedModel, *settings: str) -> TrainedModel:
        """Trains a run with RL from the model `start`, unless it has finished already, and returns its model."""
        model = TrainedModel(self.folder / name, "rl")
        self._train(model, settings, f"--from={start.folder}")
        return model

    def cider_by_beam(self, model: TrainedModel, beams: Sequence[int]) -> list[float]:
        """Returns the model's validation CIDEr at each beam size. The scores are cached in the run's folder."""
        sizes = "-".join(str(beam) for beam in beams)
        path = model.run / f"beams-{sizes}.json"
        if not path.exists():
            write_json(path, self._evaluate_beams(model, beams))
        return json.loads(path.read_bytes())

    def _evaluate_beams(self, model: TrainedModel, beams: Sequence[int]) -> list[float]:
        saved = SavedModel.load(model.folder)
        recipe = build_recipe(saved.card.recipe, str(model.folder))
        data = load_training_data(self.data, recipe)

        cache = default_cache() / "features"
        photos = data.photos["val"]
        images = merge_image_sets(
            [cached_images(photos, encoder, cache, "Features") for encoder in saved.encoders.values()]
        )
        references = prepare_reference_set(data.references("val"), recipe.model.tokenizer)
        backend = inline_backend(references)

        ciders = []
        for beam in beams:
            decoding = recipe.decoding.model_copy(update={"beam": beam})
            evaluation = evaluate(saved.captioner, images, decoding, backend, references.name)
            ciders.append(evaluation.scores["cider"])
        return ciders

    def _train(self, model: TrainedModel, settings: Sequence[str], *flags: str) -> None:
        if model.is_finished:
            return
        say(f"\n== {model.run}")

        all_settings = [*settings, *self.overrides]
        if model.stage == "xe":
            all_settings.append("rl.steps=0")
        command = ["train", str(self.data), f"--out={model.run}", f"--recipe={self.recipe}", "--rewards=inline", *flags]
        command += [f"--set={setting}" for setting in all_settings]

        # The command runs in this process, so that torch is imported only once. Its summary is hidden, since it would
        # show test scores while settings are still being chosen.
        with redirect_stdout(None):
            exit_status = app(command, standalone_mode=False)
        if exit_status:
            sys.exit(exit_status)
