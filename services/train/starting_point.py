"""Builds or loads the model that a run starts from: a new one, a pretrained one, or that of an earlier run."""

from pathlib import Path
from typing import get_args

import torch

from capcritic.common.console import say
from capcritic.common.errors import DataError, SettingError, suggest
from capcritic.embedder.images.backbone import ImageEncoder
from capcritic.embedder.images.detector import Detector
from capcritic.learner.data.precomputed_features import PRECOMPUTED_FEATURE_FLAGS
from capcritic.learner.policies import CAPTIONERS
from capcritic.learner.policies.captioner import FeatureKind, Source
from capcritic.learner.policies.vocabulary import Vocabulary
from capcritic.learner.randomness import derive_seed
from capcritic.learner.saved_model import ModelCard, SavedModel, find_model
from capcritic.learner.user_captioner import UserCaptioner
from capcritic.services.recipes import Recipe
from capcritic.services.train.captioner_start import check_user_captioner, copy_instance_weights, instance_vocabulary
from capcritic.services.train.data import TrainingData


def earlier_model(path: Path, user_captioner: UserCaptioner | None) -> SavedModel:
    """Loads the model that `--from` names, which for a run folder is its best one."""
    folder = find_model(path)
    model = SavedModel.load(folder, user_captioner)
    say(f"Starting from {folder}, the {model.card.stage.upper()} model.")
    return model


def pretrained_model(recipe: Recipe, name: str) -> SavedModel:
    """Loads a transformers model by its name on the hub or its folder."""
    card = ModelCard(
        stage="start",
        model=recipe.model,
        decoding=recipe.decoding,
        encoder=None,
        recipe=recipe.model_dump(mode="json"),
        words=[],
    )
    model = SavedModel.pretrained(card, name)
    if recipe.xe.finetune_encoder and not model.encoders:
        raise SettingError("A chat model's vision encoder stays frozen, so xe.finetune_encoder does not apply to it.")
    return model


def new_model(recipe: Recipe, data: TrainingData, user_captioner: UserCaptioner | None) -> SavedModel:
    """Returns the model for a run without `--from`: pretrained, random, or a copy of the user's instance."""
    if recipe.model.pretrained:
        return pretrained_model(recipe, recipe.model.pretrained)

    captions: list[str] = []
    for photo in data.photos["train"]:
        captions.extend(photo.example.captions)

    instance = user_captioner.instance if user_captioner else None
    vocabulary = _new_vocabulary(recipe, captions) if instance is None else instance_vocabulary(instance, recipe)

    # Each stream of the model reads either precomputed features or an encoder's output.
    sizes = {source: features.size() for source, features in data.precomputed.items()}
    feature_kind = _feature_kind(recipe, user_captioner)
    encoders = {
        source: _new_encoder(recipe, source, feature_kind) for source in recipe.model.sources if source not in sizes
    }
    descriptions = {source: encoder.description for source, encoder in encoders.items()}

    torch.manual_seed(derive_seed(recipe.seed, "weights"))
    card = ModelCard(
        stage="xe" if recipe.xe.epochs else "start",
        model=recipe.model,
        decoding=recipe.decoding,
        encoder=descriptions.get("image"),
        feature_size=sizes.get("image"),
        detector=descriptions.get("objects"),
        object_size=sizes.get("objects"),
        recipe=recipe.model_dump(mode="json"),
        words=vocabulary.words,
        trigrams=vocabulary.collect_trigrams(captions) if recipe.decoding.unseen_cost else [],
    )
    model = SavedModel.untrained(card, encoders, user_captioner)

    check_user_captioner(model, data)
    if user_captioner and instance is not None:
        copy_instance_weights(user_captioner, model, data)
    return model


def _new_vocabulary(recipe: Recipe, captions: list[str]) -> Vocabulary:
    vocabulary = Vocabulary.from_captions(captions, recipe.model.min_word_count, recipe.model.tokenizer)
    if not vocabulary.words:
        raise DataError(
            f"No word occurs {recipe.model.min_word_count} times in the training captions. Lower model.min_word_count."
        )
    return vocabulary


def _feature_kind(recipe: Recipe, user_captioner: UserCaptioner | None) -> FeatureKind:
    if user_captioner is None:
        return CAPTIONERS[recipe.model.kind].feature_kind

    kind = user_captioner.captioner_class.feature_kind
    known_kinds = get_args(FeatureKind)
    if kind not in known_kinds:
        raise SettingError(f"The feature_kind of {user_captioner.name} is {kind!r}. {suggest(str(kind), known_kinds)}")
    return kind


def require_matching_features(earlier: SavedModel, data: TrainingData) -> None:
    """Raises `DataError` unless the data has the inputs that the `--from` model was trained on, photos or features."""
    for source in earlier.card.model.sources:
        trained_size = earlier.card.precomputed.get(source)
        data_size = data.precomputed[source].size() if source in data.precomputed else None
        if trained_size != data_size:
            raise DataError(
                f"The --from model was trained on {_describe_input(source, trained_size)}, "
                f"and cannot go on with {_describe_input(source, data_size)}."
            )


def _describe_input(source: Source, feature_size: int | None) -> str:
    return f"{PRECOMPUTED_FEATURE_FLAGS[source]} of size {feature_size}" if feature_size else "photos"


def _new_encoder(recipe: Recipe, source: Source, feature_kind: FeatureKind) -> ImageEncoder:
    if source == "objects":
        return Detector.from_settings(recipe.objects)
    return ImageEncoder.create(recipe.encoder, feature_kind)
