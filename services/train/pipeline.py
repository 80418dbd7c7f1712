"""The stages of a run, in order: features, XE, RL, predictions. Each is skipped or resumed if it was begun before."""

import json
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import nn

from capcritic.common.console import say
from capcritic.common.dataset import Split
from capcritic.common.errors import OwnCodeError, RequestError
from capcritic.common.files import write_json
from capcritic.common.messages import RewardBackend, ScoreItem, ScoreRequest
from capcritic.embedder.devices import keeping_freed_memory, uses_bf16
from capcritic.learner.data import features
from capcritic.learner.data.features import ImageSet, image_vectors, joined, live_images
from capcritic.learner.data.photos import CaptionedPhoto
from capcritic.learner.objectives import Objective
from capcritic.learner.objectives.balance import balanced_weights
from capcritic.learner.objectives.rl import Reinforce
from capcritic.learner.objectives.xe import CrossEntropy
from capcritic.learner.policies.captioner import Source
from capcritic.learner.saved_model import MODELS_FOLDER, SavedModel
from capcritic.learner.settings import BY_CIDER, RlSettings, StageSettings
from capcritic.learner.training.evaluation import Evaluation, evaluate
from capcritic.learner.training.team import SINGLE_LEARNER, Team
from capcritic.learner.training.trainer import Stage, Trainer, weighted
from capcritic.reward_server.rewards.base import Reward
from capcritic.reward_server.rewards.own import is_own
from capcritic.reward_server.rewards.registry import BUILT_IN, canonical, set_tables
from capcritic.reward_server.rewards.traits import needs_kl_penalty, shares_state
from capcritic.reward_server.sets.stored_form import named
from capcritic.services.recipes import Recipe
from capcritic.services.train.ahead import reading_ahead
from capcritic.services.train.backends import BackendPlan, Publisher, reward_backend
from capcritic.services.train.data import TrainingData
from capcritic.services.train.image_rewards import ByModel, ImageRewards, scores_of
from capcritic.services.train.partly_captioned import PartlyCaptionedRewards, rewards_without_references
from capcritic.services.train.run_folder import RunFolder, Scores, StageRecord

_NOTABLE_SHARE = 0.1


def predictions_path(run: Path, split: str, model: str) -> Path:
    return run / "predictions" / f"{split}-{model}.json"


class Pipeline:
    _rewards: RewardBackend

    def __init__(
        self,
        run: RunFolder,
        recipe: Recipe,
        data: TrainingData,
        model: SavedModel,
        cache: Path,
        learners: Team = SINGLE_LEARNER,
    ) -> None:
        self._run, self._recipe, self._data, self._model, self._learners = run, recipe, data, model, learners
        self._finetunes = recipe.xe.finetune_encoder and recipe.xe.epochs > 0 and "image" in model.encoders
        self._cache = cache
        self._validated_rewards: tuple[str, ...] = ()
        self._images: dict[Split, ImageSet] = {}
        self._sets: dict[Split, str] = {}

    def run(self, backend: BackendPlan, is_from_earlier: bool) -> None:
        recipe, learners, model = self._recipe, self._learners, self._model
        size = f"{len(model.card.words):,} words" if model.card.words else f"{len(model.captioner.vocabulary):,} tokens"
        precision = "bf16" if uses_bf16(model.captioner.device) else "float32"
        say(f"Training on {model.captioner.device} in {precision}, with a vocabulary of {size}.")
        with_xe = not is_from_earlier and recipe.xe.epochs > 0
        self._observer = backend.observer(self._run.path.absolute().name)
        needs_xe = with_xe and "xe" not in self._run.record.stages
        if with_xe and not needs_xe:
            self._load("xe")
        finetuning = needs_xe and self._finetunes
        with reward_backend(backend, learners) as (self._rewards, publish):
            self._publish(backend, publish, with_vectors=False)
            self._open_images(live=finetuning)
            first = "xe" if with_xe or self._model.card.stage == "xe" else "start"
            if needs_xe:
                self._score_as_it_came()
                with self._reading_ahead(backend):
                    self._train_xe()
                self._load("xe")  # As a resumed run does, so that the two go on alike.
            elif not with_xe:
                learners.once(
                    partial(
                        self._save,
                        first,
                        self._evaluate("val").scores["cider"] if self._data.is_captioned("val") else None,
                    )
                )
            if finetuning:
                self._open_images(live=False)
            if any("image_vectors" in reward.needs for reward in backend.rewards.values()):
                self._publish(backend, publish, with_vectors=True)
            self._validated_rewards = tuple(recipe.rl.rewards) if recipe.rl.steps else ()
            if recipe.rl.steps and "rl" not in self._run.record.stages:
                self._train_rl(backend, publish)
            with self._run.timing("predictions"):
                results = {name: self._predict_saved(name) for name in [first, "rl"][: 2 if recipe.rl.steps else 1]}
                if self._run.record.as_it_came:
                    results = {"start": self._run.record.as_it_came} | results
                self._keep_image_rewards(backend, publish, list(results))
        self._run.record.results = results
        learners.once(self._run.save)

    def _keep_image_rewards(self, plan: BackendPlan, publish: Publisher, models: list[str]) -> None:
        """Scores each model's predictions by the trained rewards, so that the report can give gains and intervals."""
        names = [name for name in self._recipe.rl.trained_rewards if canonical(name) not in BY_CIDER]
        if not (names and self._recipe.rl.steps):
            return
        kept = ImageRewards()
        for split in (split for split in self._images if split != "train"):
            try:
                with_vectors = any("image_vectors" in reward.needs for reward in plan.rewards.values())
                is_ready = self._is_rewarded(split) and (split == "val" or not with_vectors)
                name = (
                    self._sets[split] if is_ready else self._published(plan, publish, split, plan.rewards, with_vectors)
                )
                kept.splits[split] = self._learners.once(partial(self._image_rewards, split, name, names, models))
            except (OwnCodeError, RequestError) as error:  # A user's reward may know only the images that it trains on.
                say(f"Warning: the report has no trained rewards for the {split} split. {error}")
        self._learners.once(partial(kept.write, self._run.path))

    def _image_rewards(self, split: Split, set_name: str, names: list[str], models: list[str]) -> dict[str, ByModel]:
        by_reward: dict[str, ByModel] = {name: {} for name in names}
        for model in models:
            predictions = json.loads(predictions_path(self._run.path, split, model).read_bytes())
            scores = scores_of(predictions, self._rewards, set_name, names, self._recipe.rl.reward_options)
            for name in names:
                by_reward[name][model] = scores[name]
        return by_reward

    def _publish(self, plan: BackendPlan, publish: Publisher, with_vectors: bool) -> None:
        """One set per split: the reward knows only training captions, and a score has its own split's frequencies.

        The images' vectors are those that the captioner reads, so rewards that need them wait until XE is over.
        """
        ready = {name: each for name, each in plan.rewards.items() if with_vectors or "image_vectors" not in each.needs}
        for split in (split for split in self._data.photos if not (with_vectors and split == "test")):
            rewards = ready if self._is_rewarded(split) else {}
            self._sets[split] = self._published(plan, publish, split, rewards, with_vectors)
            if split == "train" and (own := dict.fromkeys(filter(is_own, rewards), 1.0)):
                say(f"Trying {', '.join(own)} on a reference, and on an empty caption, which a sample can be.")
                data = self._data.caption_set(split, self._recipe.model)
                item = ScoreItem(image_id=data.ids[0], captions=data.trial_captions)
                trial = ScoreRequest(items=[item], reference_set=self._sets[split], rewards=own)
                self._learners.each(self._rewards.submit(trial).result)

    def _published(
        self, plan: BackendPlan, publish: Publisher, split: Split, rewards: Mapping[str, Reward], with_vectors: bool
    ) -> str:
        """Makes the split's set ready for these rewards and for CIDEr-D, and gives its name."""
        rewards = {name: BUILT_IN[name] for name in BY_CIDER if self._data.is_captioned(split)} | dict(rewards)
        shares = split != "train" and any(shares_state(reward) for reward in rewards.values())
        data = replace(
            self._data.caption_set(split, self._recipe.model, plan.needs_whole_sets),
            settings=set_tables(rewards),
            image_vectors=image_vectors(self._model.captioner, self._images[split]) if with_vectors else None,
            ranked_as=self._sets["train"] if shares else None,
        )
        return publish(named(data), rewards, f"capcritic train: {split}")

    def _is_rewarded(self, split: Split) -> bool:
        """The test split has the metrics alone, unless it has no references for them."""
        return split != "test" or not self._data.is_captioned(split)

    def _open_images(self, live: bool) -> None:
        sources = self._recipe.model.sources
        with self._run.timing("features"):
            for split in self._data.photos:
                self._images[split] = joined(
                    [self._open(self._data.photos[split], split, source, live) for source in sources]
                )
        self._learners.once(self._run.save)

    def _open(self, photos: list[CaptionedPhoto], split: Split, source: Source, live: bool) -> ImageSet:
        if source in self._data.precomputed:
            return self._data.precomputed[source].images(photos, self._model.captioner.device)
        finetuned = self._finetunes and source == "image"
        if finetuned and live:
            return live_images(photos, self._model.encoders[source])
        # Features from a fine-tuned encoder serve no other run, and go when the run is deleted.
        cache = (self._run.path if finetuned else self._cache) / "features"
        return self._model.cached(photos, source, cache, f"{'Features' if source == 'image' else 'Objects'} ({split})")

    def _reading_ahead(self, plan: BackendPlan) -> AbstractContextManager[None]:
        """Not where the models would only take the learner's cores."""
        models, shares_cores = getattr(self._rewards, "models", None), self._model.captioner.device.type == "cpu"
        if (
            not (models and plan.server.rewards)
            or self._learners.rank
            or (shares_cores and plan.runs_models_on_our_cores)
        ):
            return nullcontext()
        data = self._data.caption_set("train", self._recipe.model, plan.needs_whole_sets)
        return reading_ahead(models, plan.server.rewards, data)

    def _train_xe(self) -> None:
        recipe, captioner, images = self._recipe, self._model.captioner, self._images["train"]
        if recipe.model.standardize and captioner.standardizes:
            features.fit_standardization(captioner, images)
        trained: list[tuple[nn.Module, float]] = [(captioner, recipe.xe.lr)]
        if self._finetunes:
            trained.append((self._model.encoders["image"], recipe.xe.encoder_lr))
        objective = CrossEntropy(captioner, images, recipe.xe, recipe.decoding.max_length, recipe.seed, self._learners)
        if objective.truncated_fraction > _NOTABLE_SHARE:
            say(
                f"Warning: {objective.truncated_fraction:.0%} of the training captions are cut off at "
                f"{recipe.decoding.max_length} tokens. For longer ones, start a run with a higher decoding.max_length."
            )
        self._train(objective, recipe.xe, trained)

    def _train_rl(self, backend: BackendPlan, publish: Publisher) -> None:
        recipe, captioner = self._recipe, self._model.captioner
        trained = (backend.rewards[canonical(name)] for name, weight in recipe.rl.rewards.items() if weight)
        settings = recipe.rl.anchored(by_a_reward=not all(map(needs_kl_penalty, trained)))
        if settings.kl_weight and recipe.rl.kl_weight is None:
            say(f"These rewards hardly see grammar, so rl.kl_weight={settings.kl_weight} holds the text in place.")
        images = self._images["train"]
        scoring = (recipe.decoding.max_length, recipe.seed, self._rewards, self._sets["train"])
        if settings.balance and settings.rl_weight:
            weights = self._learners.once(lambda: balanced_weights(captioner, images, settings, *scoring))
            settings = settings.model_copy(update={"rewards": weights})
        if self._data.uncaptioned:
            images, rewards = self._with_uncaptioned(backend, publish)
            scoring = (recipe.decoding.max_length, recipe.seed, rewards, self._sets["train"])
        # torch's threads spin while they wait for each other, so two sets on the same cores are far slower.
        overlap = not backend.runs_models_on_our_cores
        objective = Reinforce(captioner, images, settings, *scoring, overlap_scoring=overlap, learners=self._learners)
        self._train(objective, settings, [(captioner, recipe.rl.lr)])

    def _with_uncaptioned(self, plan: BackendPlan, publish: Publisher) -> tuple[ImageSet, RewardBackend]:
        """All the training photos, and a back end that scores the uncaptioned ones by the rewards that can."""
        photos = [*self._data.photos["train"], *self._data.uncaptioned]
        with self._run.timing("features"):
            images = joined([self._open(photos, "train", source, live=False) for source in self._recipe.model.sources])
        rewards = rewards_without_references(plan.rewards, self._recipe.rl.rewards)
        data = named(self._data.uncaptioned_set(self._recipe.model))
        set_name = publish(data, rewards, "capcritic train: uncaptioned")
        return images, PartlyCaptionedRewards(self._rewards, frozenset(data.ids), set_name, rewards.keys())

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
        with keeping_freed_memory(self._model.captioner.device):
            progress = Trainer(
                stage, self._run.path, recipe.checkpoint, recipe.seed, self._learners, self._observer
            ).run()
        self._run.record.stages[objective.name] = StageRecord(steps=progress.step, best_step=progress.best_step)
        self._learners.once(self._run.save)

    def _score_as_it_came(self) -> None:
        """A pretrained model is not saved before XE, so its captions are written now."""
        if self._model.card.stage == "start" and not self._run.record.as_it_came:
            with self._run.timing("predictions"):
                self._run.record.as_it_came = self._predict("start")
            self._learners.once(self._run.save)
            say(f"As it came, the model's validation CIDEr is {self._run.record.as_it_came['val']['cider']:.3f}.")

    def _predict_saved(self, name: str) -> dict[str, Scores]:
        self._load(name)
        return self._predict(name)

    def _predict(self, name: str) -> dict[str, Scores]:
        """Score the model, and write its captions in COCO's results format."""
        scores: dict[str, Scores] = {}
        for split in (split for split in self._images if split != "train"):
            evaluation = self._evaluate(split)
            pairs = zip(self._images[split].examples, evaluation.captions, strict=True)
            rows = [{"image_id": example.image_id, "caption": caption} for example, caption in pairs]
            self._learners.once(partial(write_json, predictions_path(self._run.path, split, name), rows))
            scores[split] = evaluation.scores
        return scores

    def _evaluate(self, split: Split) -> Evaluation:
        recipe, images, references = self._recipe, self._images[split], self._sets[split]
        also = self._validated_rewards if self._is_rewarded(split) else ()
        scoring = (self._rewards, references, also, recipe.rl.reward_options)
        return evaluate(self._model.captioner, images, recipe.decoding, *scoring, self._learners)

    def _save(self, name: str, val_cider: float | None, val_gain: float | None = None) -> None:
        card = self._model.card
        card.val_cider, card.val_gain, card.decoding = val_cider, val_gain, self._recipe.decoding
        card.recipe = self._recipe.model_dump(mode="json")
        self._model.save(self._run.path / MODELS_FOLDER / name)

    def _load(self, name: str) -> None:
        self._model = self._model.as_saved(self._run.path / MODELS_FOLDER / name)
