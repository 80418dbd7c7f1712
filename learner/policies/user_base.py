"""`capcritic.Captioner`, the base class of a user's own captioner.

It is apart from the built-in captioners' base class, because `make gpu-check` must run with nothing but torch.
"""

from typing import Any, ClassVar

from pydantic import BaseModel

from capcritic.common.settings import Settings, validate_settings
from capcritic.learner.policies import captioner
from capcritic.learner.policies.vocabulary import Vocabulary


class Captioner(captioner.Captioner):
    """A PyTorch module that `capcritic.train` can train. docs/own-captioner.md shows how to write one.

    A subclass creates its layers in `__init__`, and implements `encode` and `step`.
    """

    Settings: ClassVar[type[BaseModel]] = Settings
    """The class that declares the captioner's settings. A recipe gives their values in `model.settings`."""

    def __init__(self, vocabulary: Vocabulary, feature_size: int, **settings: Any) -> None:
        """`feature_size` is the length of one feature vector, and `settings` are values for the class's `Settings`."""
        super().__init__(vocabulary, feature_size)
        self.settings: Any = validate_settings(self.Settings, settings, type(self).__name__)
