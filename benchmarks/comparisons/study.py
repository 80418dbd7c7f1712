"""A folder of runs on one data set. What is finished is left as it is, so a study can be stopped and resumed."""

import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from benchmarks.corpus import inline_backend, prepared_set
from benchmarks.scoring import data_at
from capcritic.common.console import say
from capcritic.common.files import default_cache, write_json
from capcritic.learner.data.features import cached_images, joined
from capcritic.learner.saved_model import MODELS_FOLDER, SavedModel
from capcritic.learner.training.evaluation import evaluate
from capcritic.services.cli.main import app
from capcritic.services.recipes import build_recipe
from capcritic.services.train.pipeline import predictions_path
from capcritic.services.train.run_folder import RunFolder, Scores

SEEDS = (0, 1, 2)


@dataclass(frozen=True)
class Model:
    run: Path
    stage: str

    @property
    def folder(self) -> Path:
        return self.run / MODELS_FOLDER / self.stage

    def predictions(self, split: str) -> Path:
        return predictions_path(self.run, split, self.stage)

    @property
    def is_finished(self) -> bool:
        return RunFolder(self.run).is_finished

    @property
    def validation(self) -> Scores:
        results = RunFolder(self.run).record.results
        assert results is not None
        return results[self.stage]["val"]


@dataclass(frozen=True)
class Study:
    data: Path
    folder: Path
    recipe: Path | str
    overrides: Sequence[str]
    """For every run."""

    def xe(self, name: str, *settings: str) -> Model:
        return self._train(Model(self.folder / name, "xe"), settings)

    def rl(self, name: str, start: Model, *settings: str) -> Model:
        return self._train(Model(self.folder / name, "rl"), settings, f"--from={start.folder}")

    def by_beam(self, model: Model, beams: Sequence[int]) -> list[float]:
        """Validation CIDEr, which is kept in the model's run."""
        path = model.run / f"beams-{'-'.join(map(str, beams))}.json"
        if not path.exists():
            saved = SavedModel.load(model.folder)
            recipe = build_recipe(saved.card.recipe, str(model.folder))
            data, cache = data_at(self.data, recipe), default_cache() / "features"
            images = joined(
                [cached_images(data.photos["val"], each, cache, "Features") for each in saved.encoders.values()]
            )
            references = prepared_set(data.references("val"), recipe.model.tokenizer)
            scoring = inline_backend(references), references.name
            decodings = (recipe.decoding.model_copy(update={"beam": beam}) for beam in beams)
            write_json(path, [evaluate(saved.captioner, images, each, *scoring).scores["cider"] for each in decodings])
        return json.loads(path.read_bytes())

    def _train(self, model: Model, settings: Sequence[str], *options: str) -> Model:
        if not model.is_finished:
            say(f"\n== {model.run}")
            length = ["rl.steps=0"] * (model.stage == "xe")
            command = ["train", str(self.data), f"--out={model.run}", f"--recipe={self.recipe}", "--rewards=inline"]
            command += [*options, *(f"--set={each}" for each in (*settings, *self.overrides, *length))]
            # In this process, which spares importing torch for each. Its summary would show test scores too early.
            with redirect_stdout(None):
                if status := app(command, standalone_mode=False):
                    sys.exit(status)
        return model
