"""A user's own rewards. They travel with the sets that are prepared for them, so no request can load one."""

import hashlib
import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from threading import RLock
from types import ModuleType
from typing import Any, Self

import numpy as np

from capcritic.common.errors import CapcriticError, OwnCodeError, SettingError, suggest
from capcritic.embedder.serving.models import Model, Models, opened
from capcritic.embedder.serving.server import NO_MODELS
from capcritic.reward_server.rewards.base import NEEDS, Batch, Reward, Table, combined
from capcritic.reward_server.sets.caption_set import CaptionSet

Given = str | Reward | type[Reward] | Callable[..., Any]
"""A reward as a user names it."""
_ARGUMENTS = ("captions", "references", "image_ids", "images")
_importing = RLock()


def is_own(name: str) -> bool:
    return re.fullmatch(r"\w+(\.\w+)*:\w+", name) is not None


def name_of_object(given: object) -> str:
    if not (callable(given) or isinstance(given, Reward)):
        raise SettingError(f"A reward is a name, a function or a `capcritic.Reward`, not {given!r:.80}.")
    defined = _definition_of(given)
    return f"{defined.__module__}:{re.sub(r'[^0-9A-Za-z_]', '', defined.__name__) or 'reward'}"


@dataclass(frozen=True)
class _Source:
    """A module's source, so that a node needs only what that module imports."""

    module: str
    text: bytes
    path: str
    package: str | None
    working_folder: str

    @classmethod
    def find(cls, name: str) -> Self:
        module, folder = name.partition(":")[0], str(Path.cwd())
        _search_also(folder)
        with _blamed_on(name):
            spec = None if module == "__main__" else importlib.util.find_spec(module)
            if spec is None or not (spec.origin or "").endswith(".py"):
                file = f"a file {module.replace('.', '/')}.py, in the current folder or on Python's path"
                raise SettingError(f"The reward {name} needs {file}. Or in Python, give the object itself.")
            return cls(module, Path(str(spec.origin)).read_bytes(), str(spec.origin), spec.parent, folder)

    def run_once(self) -> ModuleType:
        _search_also(self.working_folder)
        private_name = f"{self.module}_{_digest(self.text)}"  # This node may hold another version of the module.
        with _importing:
            if private_name not in sys.modules:
                module = sys.modules[private_name] = ModuleType(private_name)
                module.__file__, module.__package__ = self.path, self.package
                try:
                    exec(compile(self.text, self.path, "exec"), vars(module))
                except BaseException:
                    del sys.modules[private_name]
                    raise
            return sys.modules[private_name]


class OwnReward(Reward):
    """Stands around a user's reward. It checks the numbers, and blames any failure on the user's code."""

    needs: Collection[str] = ()
    models: Sequence[Model] = ()

    def __init__(self, name: str, given: Any, table: Mapping[str, Any]) -> None:
        self.name, self._made_from = name, (name, given, table)
        with _blamed_on(name):
            if isinstance(source := given, _Source):
                given = getattr(source.run_once(), name.partition(":")[2], None)
                if not (callable(given) or isinstance(given, Reward)):
                    raise OwnCodeError(f"{source.path} has no function or class '{name.partition(':')[2]}'.")
            self.module = None if isinstance(source, _Source) else inspect.getmodule(_definition_of(given))
            """The one that defines it, if it was given as an object."""
            self.digest = _digest(source.text if isinstance(source, _Source) else _text_of(given))
            self._inner = inner = _instance_of(given, name, table)
            self.settings, self.models, self.shares_state = inner.settings, tuple(inner.models), inner.shares_state
            self.needs = [inner.needs] if isinstance(inner.needs, str) else inner.needs
        for need in (need for need in self.needs if need not in NEEDS):
            raise SettingError(f"The reward {name} needs {need!r}, which is unknown. {suggest(need, NEEDS)}")

    @classmethod
    def of(cls, given: Given, name: str, table: Mapping[str, Any]) -> Self:
        return cls(name, _Source.find(name) if isinstance(given, str) else given, table)

    def __reduce__(self) -> tuple[Any, ...]:
        return OwnReward, self._made_from

    def check(self, data: CaptionSet, corpus: CaptionSet) -> None:
        with _blamed_on(self.name):
            self._inner.check(data, corpus)
        if isinstance(self._inner, _Function):  # It has no state, so it is tried at once. A sample can be empty.
            texts, ids, first = data.trial_captions, [data.ids[0]] * 2, np.zeros(2, np.int64)
            self.score(Batch(texts, texts, ids, data, first, first == 0, NO_MODELS, [data.photos[0]] * 2), None)

    def prepare(self, data: CaptionSet, models: Models) -> Any:
        with _blamed_on(self.name):
            return self._inner.prepare(data, models)

    def fingerprint(self, of_models: Sequence[str]) -> str:
        with _blamed_on(self.name):
            return combined([self.digest, self.name, self._inner.fingerprint(of_models)])

    def score(self, batch: Batch, state: Any) -> Table:
        with _blamed_on(self.name):
            return self._checked(self._inner.score(batch, state), batch)

    def parts(self, batch: Batch, state: Any) -> dict[str, Table]:
        with _blamed_on(self.name):
            return {part: self._checked(each, batch) for part, each in self._inner.parts(batch, state).items()}

    def _checked(self, result: Any, batch: Batch) -> Table:
        values = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(values, list | tuple) or len(values) != len(batch.captions):
            raise OwnCodeError(
                f"The reward {self.name} must give a list of {len(batch.captions)} numbers, one for each caption, "
                f"and gave {values!r:.80}."
            )
        for value, caption in zip(values, batch.captions, strict=True):
            if not (hasattr(value, "__float__") and np.shape(value) == () and np.isfinite(float(value))):
                raise OwnCodeError(f"The reward {self.name} gave {value!r:.80} for {caption!r:.80}: no finite number.")
        return np.array([*map(float, values)])


class _Function(Reward):
    """A function that names the arguments that it wants."""

    needs: Collection[str] = ()

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        parameters = inspect.signature(function).parameters
        if "captions" not in parameters:
            raise OwnCodeError(f"The reward {name} must take 'captions', and may take {', '.join(_ARGUMENTS[1:])}.")
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        self._function, self._wanted = function, [each for each in _ARGUMENTS if takes_any or each in parameters]
        by_argument = {"references": "references", "images": "photo"}
        self.needs = [need for argument, need in by_argument.items() if argument in parameters]

    def score(self, batch: Batch, state: None) -> Any:
        given: dict[str, Callable[[], Any]] = {
            "captions": lambda: list(batch.completions),  # It may judge the tags.
            "references": lambda: batch.data.references and [*map(list, batch.references)],
            "image_ids": lambda: list(batch.image_ids),
            "images": lambda: [*map(cache(lambda photo: photo.current_path or opened(photo)), batch.photos)],
        }
        return self._function(**{name: value for name in self._wanted if (value := given[name]())})


def _instance_of(given: Any, name: str, table: Mapping[str, Any]) -> Reward:
    if isinstance(given, Reward):
        current = given.settings.model_dump(mode="json")
        return given if {**current, **table} == current else type(given)(**{**dict(given.settings), **table})
    if isinstance(given, type) and issubclass(given, Reward):
        return given(**table)
    if isinstance(given, type) or table:
        raise SettingError(f"{name} is a class or is given settings, so it must be a subclass of capcritic.Reward.")
    return _Function(given, name)


def _definition_of(given: Any) -> Any:
    """The function or the class."""
    given = getattr(given, "func", given)  # Of a `functools.partial`.
    return given if hasattr(given, "__name__") else type(given)


def _text_of(given: object) -> bytes:
    with suppress(OSError, TypeError):  # Python keeps no source of what was typed at its prompt.
        return (inspect.getsource(_definition_of(given)) + repr(getattr(given, "keywords", ""))).encode()
    return b""


def _digest(source: bytes) -> str:
    return hashlib.sha256(source).hexdigest()[:12]


def _search_also(folder: str) -> None:
    """Last, so that a file of the user's cannot stand in for a library."""
    if folder not in sys.path:
        sys.path.append(folder)


@contextmanager
def _blamed_on(name: str) -> Iterator[None]:
    try:
        yield
    except CapcriticError:
        raise
    except (Exception, SystemExit) as error:
        frames = [each for each in traceback.extract_tb(error.__traceback__) if each.filename != __file__]
        theirs = "".join(traceback.format_list(frames) + traceback.format_exception_only(error))
        raise OwnCodeError(f"The reward {name} failed:\n{theirs.rstrip()}") from None
