"""The stages of a run, in order: features, XE, RL, predictions. Each is skipped or resumed if it was begun before."""

from functools import partial
from pathlib import Path

from torch import nn

from capcritic.common.console import say
from capcritic.common.dataset import Split
from capcritic.common.files import write_json
from capcritic.common.tokenizer import join_tokens, tokenize
from capcritic.learner.captioner import Source
from capcritic.learner.evaluation import Evaluation, evaluate
from capcritic.learner.feature_statistics import fit_standardization, image_vectors
from capcritic.learner.features import ImageSet, cached_images, joined, live_images
from capcritic.learner.objective import Objective
from capcritic.learner.rl import Reinforce
from capcritic.learner.saved_model import MODELS_FOLDER, SavedModel
from capcritic.learner.settings import BY_CIDER, RlSettings, StageSettings
from capcritic.learner.team import ALONE, Team
from capcritic.learner.trainer import Stage, Trainer, weighted
from capcritic.learner.xe import CrossEntropy
from capcritic.reward_server.hinge.ranking import References
from capcritic.reward_server.own_rewards import OwnRewards
from capcritic.services.backends import BackendPlan, Rewards, reward_backend
from capcritic.services.own_rewards import facts_of
from capcritic.services.recipes import Recipe
from capcritic.services.run_folder import RunFolder, Scores, StageRecord
from capcritic.services.sentence_rewards import RANKED_SPLITS
from capcritic.services.training_data import TrainingData

_NOTABLE_SHARE = 0.1


def predictions_path(run: Path, split: str, model: str) -> Path:
    return run / "predictions" / f"{split}-{model}.json"


class Pipeline:
    _rewards: Rewards

    def __init__(
        self, run: RunFolder, recipe: Recipe, data: TrainingData, model: SavedModel, cache: Path, team: Team = ALONE
    ) -> None:
        self._run, self._recipe, self._data, self._model, self._team = run, recipe, data, model, team
        self._finetunes = recipe.xe.finetune_encoder and recipe.xe.epochs > 0 and "image" in model.encoders
        self._cache = cache
        self._validated_rewards: tuple[str, ...] = ()
        self._images: dict[Split, ImageSet] = {}

    def run(self, backend: BackendPlan, with_xe: bool) -> None:
        recipe, team = self._recipe, self._team
        self._observer = backend.observer(self._run.path.absolute().name)
        needs_xe = with_xe and "xe" not in self._run.record.stages
        if with_xe and not needs_xe:
            self._load("xe")
        finetuning = needs_xe and self._finetunes
        self._open_images(live=finetuning)

        # One set per split: the reward knows only training captions, and a score has its own split's frequencies.
        references = {split: self._references(split) for split in self._data.photos}
        functions = backend.functions
        own = {split: OwnRewards(functions, facts_of(self._data, split)) for split in references if functions}
        with reward_backend(backend, references, own, recipe.model.tokenizer, team) as self._rewards:
            first = "xe" if self._model.card.stage == "xe" else "start"
            if needs_xe:
                self._train_xe()
                self._load("xe")  # As a resumed run does, so that the two go on alike.
            elif not with_xe:
                team.once(partial(self._save, first, self._evaluate("val").scores["cider"]))
            if finetuning:
                self._open_images(live=False)
            if backend.embedding:
                self._prepare_hinge()
            self._validated_rewards = tuple(recipe.rl.rewards) if recipe.rl.steps else ()
            if recipe.rl.steps and "rl" not in self._run.record.stages:
                # torch's threads spin while they wait for each other, so two sets on the same cores are far slower.
                self._train_rl(take_turns=backend.embeds_on_our_cores)
            with self._run.timing("predictions"):
                results = {name: self._predict(name) for name in ([first, "rl"] if recipe.rl.steps else [first])}
        self._run.record.results = results
        team.once(self._run.save)

    def _references(self, split: Split) -> References:
        tokenizer = self._recipe.model.tokenizer

        def spelt(caption: str) -> str:
            """chrF reads raw text, and must not reward capitals and punctuation that the captioner cannot write."""
            writes_tokens = split == "train" and not self._recipe.model.pretrained
            return join_tokens(tokenize(caption, tokenizer), tokenizer) if writes_tokens else caption

        return {image_id: [*map(spelt, each)] for image_id, each in self._data.references(split).items()}

    def _open_images(self, live: bool) -> None:
        sources = self._recipe.model.sources
        with self._run.timing("features"):
            for split in self._data.photos:
                self._images[split] = joined([self._open(split, source, live) for source in sources])
        self._team.once(self._run.save)

    def _open(self, split: Split, source: Source, live: bool) -> ImageSet:
        photos = self._data.photos[split]
        if source in self._data.precomputed:
            return self._data.precomputed[source].images(photos, self._model.captioner.device)
        encoder, finetuned = self._model.encoders[source], self._finetunes and source == "image"
        if finetuned and live:
            return live_images(photos, encoder)
        # Features from a fine-tuned encoder serve no other run, and go when the run is deleted.
        cache = (self._run.path if finetuned else self._cache) / "features"
        return cached_images(photos, encoder, cache, f"{'Features' if source == 'image' else 'Objects'} ({split})")

    def _prepare_hinge(self) -> None:
        hinge, captioner = self._recipe.hinge, self._model.captioner
        vectors = {split: image_vectors(captioner, self._images[split]) for split in RANKED_SPLITS if hinge.uses_images}
        self._rewards.prepare_hinge(hinge.ranking, vectors)

    def _train_xe(self) -> None:
        recipe, captioner, images = self._recipe, self._model.captioner, self._images["train"]
        if recipe.model.standardize and not recipe.model.pretrained:
            fit_standardization(captioner, images)
        trained: list[tuple[nn.Module, float]] = [(captioner, recipe.xe.lr)]
        if self._finetunes:
            trained.append((self._model.encoders["image"], recipe.xe.encoder_lr))
        objective = CrossEntropy(captioner, images, recipe.xe, recipe.decoding.max_length, recipe.seed, self._team)
        if objective.share_cut_off > _NOTABLE_SHARE:
            say(
                f"Warning: {objective.share_cut_off:.0%} of the training captions are cut off at "
                f"{recipe.decoding.max_length} tokens. For longer ones, start a run with a higher decoding.max_length."
            )
        self._train(objective, recipe.xe, trained)

    def _train_rl(self, take_turns: bool) -> None:
        recipe, captioner = self._recipe, self._model.captioner
        objective = Reinforce(
            captioner,
            self._images["train"],
            recipe.rl,
            recipe.decoding.max_length,
            recipe.seed,
            self._rewards,
            self._rewards.names["train"],
            take_turns,
            self._team,
        )
        self._train(objective, recipe.rl, [(captioner, recipe.rl.lr)])

    def _train(self, objective: Objective, settings: StageSettings, trained: list[tuple[nn.Module, float]]) -> None:
        self._model.card.stage = objective.name
        judged_by = settings.judged_by if isinstance(settings, RlSettings) else BY_CIDER
        start = None if judged_by == BY_CIDER else weighted(self._evaluate("val").scores, judged_by)
        stage = Stage(
            objective,
            settings,
            trained,
            validate=lambda: self._evaluate("val").scores,
            on_best=lambda cider, score: self._save(objective.name, cider, None if start is None else score - start),
            start_cider=self._model.card.val_cider,
            validation_images=len(self._images["val"].examples),
            judged_by=judged_by,
        )
        recipe = self._recipe
        progress = Trainer(stage, self._run.path, recipe.checkpoint, recipe.seed, self._team, self._observer).run()
        self._run.record.stages[objective.name] = StageRecord(steps=progress.step, best_step=progress.best_step)
        self._team.once(self._run.save)

    def _predict(self, name: str) -> dict[str, Scores]:
        """Score the model as it was saved, and write its captions in COCO's results format."""
        self._load(name)
        scores: dict[str, Scores] = {}
        for split in (split for split in self._images if split != "train"):
            evaluation = self._evaluate(split)
            pairs = zip(self._images[split].examples, evaluation.captions, strict=True)
            rows = [{"image_id": example.image_id, "caption": caption} for example, caption in pairs]
            self._team.once(partial(write_json, predictions_path(self._run.path, split, name), rows))
            scores[split] = evaluation.scores
        return scores

    def _evaluate(self, split: Split) -> Evaluation:
        recipe, images, references = self._recipe, self._images[split], self._rewards.names[split]
        also = self._validated_rewards if split == "val" else ()
        scoring = (self._rewards, references, also, recipe.rl.bad_endings)
        return evaluate(self._model.captioner, images, recipe.decoding, *scoring, self._team)

    def _save(self, name: str, val_cider: float, val_gain: float | None = None) -> None:
        card = self._model.card
        card.val_cider, card.val_gain, card.decoding = val_cider, val_gain, self._recipe.decoding
        card.recipe = self._recipe.model_dump(mode="json")
        self._model.save(self._run.path / MODELS_FOLDER / name)

    def _load(self, name: str) -> None:
        self._model = SavedModel.load(self._run.path / MODELS_FOLDER / name).to(self._model.captioner.device)
