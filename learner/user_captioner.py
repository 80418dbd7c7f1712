"""A user's own captioner class: how it is named, imported and built.

A stored `model.json` or `run.json` may come from anyone, so the name in one is never imported. A `UserCaptioner` is
made only from what the user's own command or call gives.
"""

import inspect
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Self

from capcritic.common.errors import SettingError
from capcritic.common.settings import Layer, validate_settings
from capcritic.common.user_source import ModuleSource, digest_of_source, is_import_name
from capcritic.learner.policies.checks import CaptionerCodeError, attribute_errors_to
from capcritic.learner.policies.user_base import Captioner
from capcritic.learner.policies.vocabulary import Vocabulary
from capcritic.learner.settings import ModelSettings

CaptionerSpec = str | type[Captioner] | Captioner
"""A captioner as a user gives it: as `module:Class`, as the class, or as an instance."""


@dataclass(frozen=True)
class UserCaptioner:
    """A captioner class that the user has named or passed, and has thereby allowed to run. It can be pickled."""

    name: str
    """The class's name, as `module:Class`."""
    origin: ModuleSource | type[Captioner]
    """The source of the module that defines the class, or the class itself if the user passed an object."""
    instance: Captioner | None = None
    """A CPU copy of the instance that the user passed, whose vocabulary and weights a new run starts from."""

    @classmethod
    def from_spec(cls, spec: object) -> Self:
        """Finds the captioner that `--model` or `model=` gives. Raises `SettingError` if it gives anything else."""
        if isinstance(spec, str) and is_import_name(spec):
            module, _, class_name = spec.partition(":")
            if module.endswith(".py"):
                raise SettingError(f"Name the captioner without .py, as {module.removesuffix('.py')}:{class_name}.")
            with attribute_errors_to(spec, "its import"):
                return cls(spec, ModuleSource.find(spec, role="captioner"))

        if _is_captioner_class(spec):
            assert isinstance(spec, type)
            return cls(_import_name(spec), spec)

        if isinstance(spec, Captioner):
            name = _import_name(type(spec))
            with attribute_errors_to(name, "copy.deepcopy"):
                return cls(name, type(spec), deepcopy(spec).cpu())

        raise SettingError(
            "A captioner of your own is a subclass of capcritic.Captioner, an instance of one, or its name as "
            f"module:Class, not {spec!r:.80}."
        )

    @property
    def captioner_class(self) -> type[Captioner]:
        """The class. If it was given by name, its module runs when this is first read."""
        if not isinstance(self.origin, ModuleSource):
            return self.origin

        class_name = _class_name(self.name)
        with attribute_errors_to(self.name, "its import"):
            definition: Any = getattr(self.origin.run_once(), class_name, None)
        if not _is_captioner_class(definition):
            raise CaptionerCodeError(f"{self.origin.path} has no subclass of capcritic.Captioner named '{class_name}'.")
        return definition

    @property
    def object_module(self) -> str | None:
        """The module of a class that was passed as an object, or None if the class was given by name."""
        return None if isinstance(self.origin, ModuleSource) else self.origin.__module__

    def source_digest(self) -> str:
        """Returns a short hash of the code, by which a resumed run can say that the code has changed."""
        if isinstance(self.origin, ModuleSource):
            return digest_of_source(self.origin.text)
        try:
            source = inspect.getsource(self.origin)
        except (OSError, TypeError):
            source = ""  # Python keeps no source of what was typed at its prompt.
        return digest_of_source(source.encode())

    def complete_settings(self, values: Layer) -> Layer:
        """Validates values for the class's `Settings`, and returns them with the defaults filled in."""
        settings = validate_settings(self.captioner_class.Settings, values, f"model.settings, for {self.name}")
        return settings.model_dump(mode="json")

    def build(self, vocabulary: Vocabulary, feature_size: int, values: Layer) -> Captioner:
        """Returns a new instance of the class, with these values for its `Settings`."""
        captioner_class = self.captioner_class
        settings = self.complete_settings(values)
        try:
            inspect.signature(captioner_class).bind(vocabulary, feature_size, **settings)
        except TypeError as error:
            raise CaptionerCodeError(
                f"The `__init__` of {self.name} must take (self, vocabulary, feature_size, **settings), but: {error}. "
                "Declare any other argument in the class's `Settings`, so that it is saved with the model."
            ) from None

        with attribute_errors_to(self.name, "`__init__`"):
            captioner = captioner_class(vocabulary, feature_size, **settings)

        if not hasattr(captioner, "vocabulary") or captioner.settings.model_dump(mode="json") != settings:
            raise CaptionerCodeError(
                f"The `__init__` of {self.name} must call super().__init__(vocabulary, feature_size, **settings)."
            )
        return captioner


def require_named_captioner(stored: ModelSettings, user_captioner: UserCaptioner | None, owner: str) -> None:
    """Raises `SettingError` unless the user has given the class that a stored model needs, and only if it needs one.

    Only the names of the classes must agree, since a class may have moved, as from a notebook to a file. `owner` is
    what the message calls the stored model.
    """
    if user_captioner is None:
        if not stored.is_user_captioner:
            return
        module, _, class_name = stored.kind.partition(":")
        importable_name = f"MODULE:{class_name}" if module == "__main__" else stored.kind
        raise SettingError(
            f"{owner} was trained with the captioner {stored.kind}, which is Python code that this command does not "
            f"name, so it was not imported. If you trust that code, add --model {importable_name} "
            f"(in Python, model={class_name})."
        )

    if _class_name(stored.kind) != _class_name(user_captioner.name) or not stored.is_user_captioner:
        remedy = "Give that class as --model." if stored.is_user_captioner else "Leave out --model."
        raise SettingError(
            f"{owner} was trained with the captioner {stored.pretrained or stored.kind}, "
            f"not with {user_captioner.name}. {remedy}"
        )


def _is_captioner_class(candidate: object) -> bool:
    return isinstance(candidate, type) and issubclass(candidate, Captioner)


def _import_name(captioner_class: type) -> str:
    return f"{captioner_class.__module__}:{captioner_class.__name__}"


def _class_name(import_name: str) -> str:
    return import_name.rpartition(":")[2]
