"""Readies a user's own captioner for training: checks it, and takes over the weights of an instance."""

import numpy as np
import torch
from torch import nn

from capcritic.common.errors import SettingError
from capcritic.embedder.pretrained import weights_digest
from capcritic.learner.data.features import as_features
from capcritic.learner.policies import user_base
from capcritic.learner.policies.captioner import Captioner, Features
from capcritic.learner.policies.checks import TRIAL_IMAGES, CaptionerCodeError, check_captioner, have_same_logits
from capcritic.learner.policies.vocabulary import Vocabulary
from capcritic.learner.saved_model import SavedModel
from capcritic.learner.user_captioner import UserCaptioner
from capcritic.services.recipes import Recipe
from capcritic.services.train.data import TrainingData


def check_user_captioner(model: SavedModel, data: TrainingData) -> None:
    """Raises `CaptionerCodeError` if the model is of a user's class that breaks a rule of `Captioner`."""
    if model.user_captioner:
        check_captioner(model.captioner, model.user_captioner.name, _trial_features(model, data))


def instance_vocabulary(instance: user_base.Captioner, recipe: Recipe) -> Vocabulary:
    """Returns the vocabulary of a user's instance. Raises `SettingError` if a run could not use it as it is."""
    vocabulary = instance.vocabulary
    if type(vocabulary) is not Vocabulary or not vocabulary.words:
        raise SettingError(
            "The captioner's vocabulary must be a capcritic.Vocabulary with at least one word. "
            "To have one built from the data, pass the class as model=, and not an instance."
        )

    has_same_settings = instance.settings.model_dump(mode="json") == recipe.model.settings
    if not has_same_settings or vocabulary.tokenizer.lower() != recipe.model.tokenizer:
        raise SettingError(
            "The captioner is built already, so model.settings and model.tokenizer cannot change. "
            "To set them, pass the class as model=, and not an instance."
        )
    return vocabulary


def copy_instance_weights(user_captioner: UserCaptioner, model: SavedModel, data: TrainingData) -> None:
    """Copies the weights of the user's instance into `model`, which was built from the same class and settings.

    Raises unless the two are then the same model, because a saved model is always rebuilt from its class.
    """
    instance = user_captioner.instance
    assert instance is not None
    rebuilt = model.captioner
    name = user_captioner.name

    if instance.inputs != rebuilt.inputs:
        raise SettingError(
            f"The captioner was built for features of size {sum(instance.inputs.values())}, but this run's have size "
            f"{sum(rebuilt.inputs.values())}. Build it with that size, or pass the class as model=."
        )

    try:
        rebuilt.load_state_dict(instance.state_dict())
    except RuntimeError as error:
        raise _cannot_rebuild(name, f"has other layers. {error}") from None
    if _frozen_weights(rebuilt).keys() != _frozen_weights(instance).keys():
        raise _cannot_rebuild(name, "has other weights frozen.")
    if not have_same_logits(rebuilt, instance, name, _trial_features(model, data)):
        raise _cannot_rebuild(name, "gives other logits with the same weights.")


def instance_digest(captioner: Captioner, has_xe: bool) -> str:
    """Returns a digest of those parts of a user's instance that must be the same when its run is resumed.

    XE's checkpoints hold the weights that are trained. So a script that builds its instance with new random weights
    each time can still resume its run.
    """
    vocabulary = "\n".join(captioner.vocabulary.words)
    if not has_xe:
        return weights_digest(captioner, salt=vocabulary)
    return weights_digest(nn.ParameterList(_frozen_weights(captioner).values()), salt=vocabulary)


def _frozen_weights(captioner: Captioner) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in captioner.named_parameters() if not weight.requires_grad}


def _cannot_rebuild(name: str, difference: str) -> CaptionerCodeError:
    return CaptionerCodeError(
        f"This instance of {name} could not be loaded again once it is saved, because a new instance with the same "
        f"vocabulary and settings {difference}\nCreate and freeze all layers in `__init__`, and declare whatever "
        "shapes the model in the class's `Settings`."
    )


def _trial_features(model: SavedModel, data: TrainingData) -> Features:
    """Returns a small batch that has the names and shapes of the run's features, without running the image encoder."""
    if "image" in data.precomputed:
        photos = data.photos["train"][:TRIAL_IMAGES]
        images = data.precomputed["image"].images(photos, torch.device("cpu"))
        return images.features(np.arange(TRIAL_IMAGES) % len(photos))

    encoder = model.encoders["image"]
    generator = torch.Generator().manual_seed(0)
    return as_features(torch.randn(TRIAL_IMAGES, *encoder.feature_shape, generator=generator), encoder)
