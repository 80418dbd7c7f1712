"""Runs the stages of training in order: features, XE, RL, predictions. One that ran before is skipped or resumed."""

import json
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import nn

from capcritic.common.console import say
from capcritic.common.dataset import Split
from capcritic.common.errors import RequestError, RewardCodeError
from capcritic.common.files import write_json
from capcritic.common.messages import RewardBackend, ScoreItem, ScoreRequest
from capcritic.embedder.devices import retain_freed_memory, uses_bf16
from capcritic.learner.data.feature_statistics import fit_standardization, image_vectors
from capcritic.learner.data.features import ImageSet, live_images, merge_image_sets
from capcritic.learner.data.photos import CaptionedPhoto
from capcritic.learner.objectives import Objective
from capcritic.learner.objectives.balance import balanced_weights
from capcritic.learner.objectives.rl import Reinforce
from capcritic.learner.objectives.xe import CrossEntropy
from capcritic.learner.policies.captioner import Source
from capcritic.learner.saved_model import MODELS_FOLDER, SavedModel
from capcritic.learner.settings import CIDER_ONLY_WEIGHTS, RlSettings, StageSettings
from capcritic.learner.training.evaluation import Evaluation, evaluate
from capcritic.learner.training.learner_group import SINGLE_LEARNER, LearnerGroup
from capcritic.learner.training.run_log import Observer
from capcritic.learner.training.trainer import Stage, Trainer, weighted_score
from capcritic.reward_server.rewards.base import Reward
from capcritic.reward_server.rewards.registry import BUILT_IN, canonical_name, per_set_settings
from capcritic.reward_server.rewards.traits import shares_state
from capcritic.reward_server.rewards.user_rewards import is_user_reward
from capcritic.reward_server.sets.stored_form import with_content_name
from capcritic.services.recipes import Recipe
from capcritic.services.train.backends import BackendPlan, Publisher, reward_backend
from capcritic.services.train.data import TrainingData
from capcritic.services.train.image_rewards import ByModel, ImageRewards, score_predictions
from capcritic.services.train.partly_captioned import PartlyCaptionedRewards, rewards_without_references
from capcritic.services.train.prefetch import prefetch_recurring_inputs
from capcritic.services.train.reward_defaults import with_reward_defaults
from capcritic.services.train.run_folder import RunFolder, Scores, StageRecord

# XE warns if the length limit truncates more than this fraction of the training captions.
_TRUNCATION_WARNING_FRACTION = 0.1


def predictions_path(run: Path, split: str, model: str) -> Path:
    """Returns the file that has the captions of one model (`start`, `xe` or `rl`) for one split."""
    return run / "predictions" / f"{split}-{model}.json"


class Pipeline:
    """One training run, from its features to its predictions. Each learner runs the same pipeline."""

    # `run` sets these.
    _plan: BackendPlan
    _rewards: RewardBackend
    _publisher: Publisher
    _observers: list[Observer]

    def __init__(
        self,
        run: RunFolder,
        recipe: Recipe,
        data: TrainingData,
        model: SavedModel,
        cache: Path,
        learners: LearnerGroup = SINGLE_LEARNER,
    ) -> None:
        self._run = run
        self._recipe = recipe
        self._data = data
        self._model = model
        self._cache = cache
        self._learners = learners
        self._finetunes_encoder = recipe.xe.finetune_encoder and recipe.xe.epochs > 0 and "image" in model.encoders

        self._images: dict[Split, ImageSet] = {}
        self._set_names: dict[Split, str] = {}
        """The name of each split's reference set, as the reward back end knows it."""
        self._validation_rewards: tuple[str, ...] = ()
        """The rewards that validation computes beside CIDEr-D. There are none until XE is over."""

    def run(self, plan: BackendPlan, observers: Sequence[Observer], starts_from_trained_model: bool) -> None:
        """Runs what remains of the run. A run that `starts_from_trained_model`, with `--from`, needs no XE."""
        self._plan = plan
        self._announce_model()
        self._observers = [*plan.observers(self._run.path.absolute().name), *observers]

        has_xe = not starts_from_trained_model and self._recipe.xe.epochs > 0
        xe_is_pending = has_xe and "xe" not in self._run.record.stages
        if has_xe and not xe_is_pending:
            self._load_model("xe")
        first_model = "xe" if has_xe or self._model.card.stage == "xe" else "start"

        with reward_backend(plan, self._learners) as (self._rewards, self._publisher):
            self._publish_reference_sets(with_vectors=False)
            self._open_images(finetuning=xe_is_pending and self._finetunes_encoder)
            if xe_is_pending:
                self._run_xe_stage()
            elif not has_xe:
                self._save_starting_model(first_model)

            if self._rewards_need_image_vectors():
                self._publish_reference_sets(with_vectors=True)
            model_names = [first_model]
            if self._recipe.rl.steps:
                model_names.append("rl")
                self._validation_rewards = tuple(self._recipe.rl.rewards)
                if "rl" not in self._run.record.stages:
                    self._train_rl()

            with self._run.timing("predictions"):
                results = self._predict_with_all(model_names)
                self._save_image_rewards(list(results))
        self._learners.run_on_rank_zero(plan.log_judge_usage)
        self._run.record.results = results
        self._learners.run_on_rank_zero(self._run.save)

    def _announce_model(self) -> None:
        captioner = self._model.captioner
        words = self._model.card.words
        size = f"{len(words):,} words" if words else f"{len(captioner.vocabulary):,} tokens"
        precision = "bf16" if uses_bf16(captioner.device) else "float32"
        say(f"Training on {captioner.device} in {precision}, with a vocabulary of {size}.")

    # Reference sets

    def _publish_reference_sets(self, with_vectors: bool) -> None:
        """Gives the reward back end one reference set for each split.

        The training reward then knows only the training captions, and each split is scored with its own frequencies.
        An image's vector comes from the features that the captioner reads, which XE may change. So the rewards that
        need image vectors are left out until this is called again `with_vectors`, after XE.
        """
        ready_rewards = {
            name: reward for name, reward in self._plan.rewards.items() if with_vectors or not _needs_vectors(reward)
        }
        for split in self._data.photos:
            if with_vectors and split == "test":
                continue
            rewards = ready_rewards if self._is_scored_by_rewards(split) else {}
            self._set_names[split] = self._publish_split(split, rewards, with_vectors)
            if split == "train":
                self._try_user_rewards([name for name in rewards if is_user_reward(name)])

    def _publish_split(self, split: Split, rewards: Mapping[str, Reward], with_vectors: bool) -> str:
        """Prepares the split's reference set for these rewards and for CIDEr-D, and returns its name."""
        if self._data.is_captioned(split):
            rewards = {"cider": BUILT_IN["cider"], **rewards}
        uses_training_state = split != "train" and any(shares_state(reward) for reward in rewards.values())
        caption_set = replace(
            self._data.caption_set(split, self._recipe.model, self._plan.needs_whole_sets),
            settings=per_set_settings(rewards),
            image_vectors=image_vectors(self._model.captioner, self._images[split]) if with_vectors else None,
            ranked_as=self._set_names["train"] if uses_training_state else None,
        )
        return self._publisher(with_content_name(caption_set), rewards, f"capcritic train: {split}")

    def _try_user_rewards(self, names: list[str]) -> None:
        """Calls the user's own rewards once, so that a fault in them shows before any training."""
        if not names:
            return
        say(f"Trying {', '.join(names)} on a reference, and on an empty caption, which a sample can be.")
        caption_set = self._data.caption_set("train", self._recipe.model)
        item = ScoreItem(image_id=caption_set.ids[0], captions=caption_set.trial_captions)
        request = ScoreRequest(items=[item], reference_set=self._set_names["train"], rewards=dict.fromkeys(names, 1.0))
        answer = self._rewards.submit(request)
        self._learners.all_gather(answer.result)

    def _is_scored_by_rewards(self, split: Split) -> bool:
        """Returns whether the run's rewards score the split. Test gets only CIDEr-D, unless it has no references."""
        return split != "test" or not self._data.is_captioned(split)

    def _rewards_need_image_vectors(self) -> bool:
        return any(_needs_vectors(reward) for reward in self._plan.rewards.values())

    # Features

    def _open_images(self, finetuning: bool) -> None:
        """Opens the features of every split. While `finetuning`, they come from the encoder and not from the cache."""
        with self._run.timing("features"):
            for split, photos in self._data.photos.items():
                self._images[split] = self._open_all_streams(photos, split, finetuning)
        self._learners.run_on_rank_zero(self._run.save)

    def _open_all_streams(self, photos: list[CaptionedPhoto], split: Split, finetuning: bool) -> ImageSet:
        return merge_image_sets(
            [self._open_stream(photos, split, source, finetuning) for source in self._recipe.model.sources]
        )

    def _open_stream(self, photos: list[CaptionedPhoto], split: Split, source: Source, finetuning: bool) -> ImageSet:
        if source in self._data.precomputed:
            return self._data.precomputed[source].images(photos, self._model.captioner.device)

        cache_root = self._cache
        if self._finetunes_encoder and source == "image":
            if finetuning:
                return live_images(photos, self._model.encoders[source])
            # A fine-tuned encoder's features serve no other run, so they are kept with the run and deleted with it.
            cache_root = self._run.path
        title = "Features" if source == "image" else "Objects"
        return self._model.cached_images(photos, source, cache_root / "features", label=f"{title} ({split})")

    # Training

    def _run_xe_stage(self) -> None:
        self._score_zero_shot()
        with self._prefetch_for_reward_models():
            self._train_xe()
        # The saved model is loaded, as it is in a resumed run, so that the two go on alike.
        self._load_model("xe")
        if self._finetunes_encoder:
            self._open_images(finetuning=False)

    def _score_zero_shot(self) -> None:
        """Writes and scores a pretrained model's captions before XE. That model is not saved, so this cannot wait."""
        record = self._run.record
        if self._model.card.stage != "start" or record.as_it_came:
            return
        with self._run.timing("predictions"):
            scores = self._predict("start")
        record.as_it_came = scores
        self._learners.run_on_rank_zero(self._run.save)
        say(f"The model's zero-shot validation CIDEr is {scores['val']['cider']:.3f}.")

    def _prefetch_for_reward_models(self) -> AbstractContextManager[None]:
        """Returns a context in which the rewards' models encode the training set in the background, to fill caches."""
        models = getattr(self._rewards, "models", None)
        if not models or not self._plan.server.rewards or self._learners.rank != 0:
            return nullcontext()
        if self._model.captioner.device.type == "cpu" and self._plan.models_share_learner_cpu:
            return nullcontext()  # The models would only take the learner's cores.
        caption_set = self._data.caption_set("train", self._recipe.model, self._plan.needs_whole_sets)
        return prefetch_recurring_inputs(models, self._plan.server.rewards, caption_set)

    def _train_xe(self) -> None:
        recipe = self._recipe
        captioner = self._model.captioner
        images = self._images["train"]
        if recipe.model.standardize and captioner.standardizes:
            fit_standardization(captioner, images)

        trained: list[tuple[nn.Module, float]] = [(captioner, recipe.xe.lr)]
        if self._finetunes_encoder:
            trained.append((self._model.encoders["image"], recipe.xe.encoder_lr))

        max_length = recipe.decoding.max_length
        objective = CrossEntropy(
            captioner, images, recipe.xe, max_length=max_length, seed=recipe.seed, learners=self._learners
        )
        if objective.truncated_fraction > _TRUNCATION_WARNING_FRACTION:
            say(
                f"Warning: {objective.truncated_fraction:.0%} of the training captions are cut off at "
                f"{max_length} tokens. For longer ones, start a run with a higher decoding.max_length."
            )
        self._train_stage(objective, recipe.xe, trained, selection_weights=CIDER_ONLY_WEIGHTS)

    def _train_rl(self) -> None:
        recipe = self._recipe
        captioner = self._model.captioner
        settings = self._rl_settings()
        if self._data.uncaptioned:
            images, rewards = self._include_uncaptioned_photos()
        else:
            images = self._images["train"]
            rewards = self._rewards

        objective = Reinforce(
            captioner,
            images,
            settings,
            max_length=recipe.decoding.max_length,
            seed=recipe.seed,
            rewards=rewards,
            reference_set=self._set_names["train"],
            # torch's threads spin while they wait for each other, so two pools on the same cores are far slower.
            overlap_scoring=not self._plan.models_share_learner_cpu,
            learners=self._learners,
        )
        self._train_stage(
            objective, settings, [(captioner, recipe.rl.lr)], selection_weights=settings.selection_weights
        )

    def _rl_settings(self) -> RlSettings:
        """Returns the recipe's RL settings, with the credit, the KL weight and any balanced weights filled in."""
        recipe = self._recipe
        settings = with_reward_defaults(recipe, self._plan.rewards)
        if settings.kl_weight and recipe.rl.kl_weight is None:
            say(f"A KL penalty (rl.kl_weight={settings.kl_weight}) keeps the captions fluent.")
        if not (settings.balance and settings.rl_weight):
            return settings

        measure_weights = partial(
            balanced_weights,
            self._model.captioner,
            self._images["train"],
            settings,
            max_length=recipe.decoding.max_length,
            seed=recipe.seed,
            rewards=self._rewards,
            reference_set=self._set_names["train"],
        )
        return settings.model_copy(update={"rewards": self._learners.run_on_rank_zero(measure_weights)})

    def _include_uncaptioned_photos(self) -> tuple[ImageSet, RewardBackend]:
        """Returns all the training photos, and a back end that scores the uncaptioned ones by the rewards that can."""
        photos = [*self._data.photos["train"], *self._data.uncaptioned]
        with self._run.timing("features"):
            images = self._open_all_streams(photos, "train", finetuning=False)

        rewards = rewards_without_references(self._plan.rewards, self._recipe.rl.rewards)
        uncaptioned_set = with_content_name(self._data.uncaptioned_set(self._recipe.model))
        set_name = self._publisher(uncaptioned_set, rewards, "capcritic train: uncaptioned")
        return images, PartlyCaptionedRewards(self._rewards, frozenset(uncaptioned_set.ids), set_name, rewards.keys())

    def _train_stage(
        self,
        objective: Objective,
        settings: StageSettings,
        trained: Sequence[tuple[nn.Module, float]],
        selection_weights: Mapping[str, float],
    ) -> None:
        """Trains one stage to its end, saves its best model, and records the stage as finished."""
        self._model.card.stage = objective.name
        start_score = None
        if selection_weights != CIDER_ONLY_WEIGHTS:
            start_score = weighted_score(self._evaluate("val").scores, selection_weights)

        def save_best(cider: float | None, score: float) -> None:
            gain = None if start_score is None else score - start_score
            self._save_model(objective.name, val_cider=cider, val_gain=gain)

        def validate() -> Scores:
            scores = self._evaluate("val").scores
            if objective.name == "rl":
                self._learners.run_on_rank_zero(self._plan.log_judge_usage)
            return scores

        stage = Stage(
            objective,
            settings,
            trained,
            validate=validate,
            on_best=save_best,
            start_cider=self._model.card.val_cider,
            validation_images=len(self._images["val"].examples),
            selection_weights=selection_weights,
        )
        trainer = Trainer(
            stage,
            self._run.path,
            self._recipe.checkpoint,
            seed=self._recipe.seed,
            learners=self._learners,
            observers=self._observers,
        )
        with retain_freed_memory(self._model.captioner.device):
            progress = trainer.run()
        self._run.record.stages[objective.name] = StageRecord(steps=progress.step, best_step=progress.best_step)
        self._learners.run_on_rank_zero(self._run.save)

    # Predictions

    def _predict_with_all(self, model_names: list[str]) -> dict[str, dict[str, Scores]]:
        """Writes the predictions of each saved model, and returns the scores by model and split, zero-shot first."""
        results = {}
        if self._run.record.as_it_came:
            results["start"] = self._run.record.as_it_came
        for name in model_names:
            self._load_model(name)
            results[name] = self._predict(name)
        return results

    def _predict(self, model_name: str) -> dict[str, Scores]:
        """Writes the current model's captions in COCO's results format, and returns their scores by split."""
        scores: dict[str, Scores] = {}
        for split in self._held_out_splits():
            evaluation = self._evaluate(split)
            pairs = zip(self._images[split].examples, evaluation.captions, strict=True)
            rows = [{"image_id": example.image_id, "caption": caption} for example, caption in pairs]
            self._learners.run_on_rank_zero(
                partial(write_json, predictions_path(self._run.path, split, model_name), rows)
            )
            scores[split] = evaluation.scores
        return scores

    def _evaluate(self, split: Split) -> Evaluation:
        return evaluate(
            self._model.captioner,
            self._images[split],
            self._recipe.decoding,
            rewards=self._rewards,
            reference_set=self._set_names[split],
            extra_rewards=self._validation_rewards if self._is_scored_by_rewards(split) else (),
            reward_options=self._recipe.rl.reward_options,
            learners=self._learners,
        )

    def _held_out_splits(self) -> list[Split]:
        return [split for split in self._images if split != "train"]

    def _save_image_rewards(self, model_names: list[str]) -> None:
        """Saves the trained rewards of each predicted caption, so that the report can give gains and intervals."""
        reward_names = [name for name in self._recipe.rl.trained_rewards if canonical_name(name) != "cider"]
        if not reward_names or not self._recipe.rl.steps:
            return

        image_rewards = ImageRewards()
        for split in self._held_out_splits():
            try:
                set_name = self._set_with_all_rewards(split)
                score = partial(self._score_predictions, split, set_name, reward_names, model_names)
                image_rewards.splits[split] = self._learners.run_on_rank_zero(score)
            except (RewardCodeError, RequestError) as error:
                # A user's reward may know only the images that it trains on.
                say(f"Warning: the report has no trained rewards for the {split} split. {error}")
        self._learners.run_on_rank_zero(partial(image_rewards.write, self._run.path))

    def _set_with_all_rewards(self, split: Split) -> str:
        """Returns the name of a reference set of the split that every reward can score, and publishes it if need be."""
        with_vectors = self._rewards_need_image_vectors()
        lacks_vectors = with_vectors and split == "test"
        if self._is_scored_by_rewards(split) and not lacks_vectors:
            return self._set_names[split]
        return self._publish_split(split, self._plan.rewards, with_vectors)

    def _score_predictions(
        self, split: Split, set_name: str, reward_names: list[str], model_names: list[str]
    ) -> dict[str, ByModel]:
        """Returns the score of each of the split's predictions, by reward and then by model."""
        by_reward: dict[str, ByModel] = {name: {} for name in reward_names}
        for model_name in model_names:
            predictions = json.loads(predictions_path(self._run.path, split, model_name).read_bytes())
            scores = score_predictions(
                predictions, self._rewards, set_name, reward_names, self._recipe.rl.reward_options
            )
            for reward_name in reward_names:
                by_reward[reward_name][model_name] = scores[reward_name]
        return by_reward

    # Saved models

    def _save_starting_model(self, name: str) -> None:
        """Saves the model that RL starts from, in a run that has no XE stage."""
        val_cider = self._evaluate("val").scores["cider"] if self._data.is_captioned("val") else None
        self._learners.run_on_rank_zero(lambda: self._save_model(name, val_cider))

    def _save_model(self, name: str, val_cider: float | None, val_gain: float | None = None) -> None:
        card = self._model.card
        card.val_cider = val_cider
        card.val_gain = val_gain
        card.decoding = self._recipe.decoding
        card.recipe = self._recipe.model_dump(mode="json")
        self._model.save(self._run.path / MODELS_FOLDER / name)

    def _load_model(self, name: str) -> None:
        self._model = self._model.reload(self._run.path / MODELS_FOLDER / name)


def _needs_vectors(reward: Reward) -> bool:
    return "image_vectors" in reward.needs
