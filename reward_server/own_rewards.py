"""A user's own reward functions. They travel with a run's reference sets, so no request can make a scorer load one."""

import hashlib
import importlib.util
import inspect
import json
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from capcritic.common.errors import RewardError, SettingError
from capcritic.reward_server.candidates import Candidates

_NAME = re.compile(r"\w+(\.\w+)*:\w+")
_ARGUMENTS = ("captions", "references", "image_ids", "images")

Facts = tuple[str, str, Sequence[str]]
"""An image's id, path and references."""


def is_own(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


@dataclass(frozen=True)
class OwnFunction:
    """It carries its module's source, so a node needs only what that module imports."""

    name: str
    source: bytes
    path: str
    package: str | None
    working_folder: str

    @classmethod
    def find(cls, name: str) -> Self:
        module, folder = name.partition(":")[0], str(Path.cwd())
        _search_also(folder)
        with _blamed_on(name):
            spec = importlib.util.find_spec(module)
        if spec is None or not (spec.origin or "").endswith(".py"):
            file = module.replace(".", "/") + ".py"
            raise SettingError(f"The reward {name} needs a file {file}, in the current folder or on Python's path.")
        with _blamed_on(name):
            return cls(name, Path(str(spec.origin)).read_bytes(), str(spec.origin), spec.parent, folder)

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.source).hexdigest()[:12]

    def __call__(self, captions: Sequence[str], facts: Sequence[Facts]) -> NDArray[np.float64]:
        function, wanted = _loaded(self)
        image_ids, images, references = zip(*facts, strict=True)
        given = dict(zip(_ARGUMENTS, (captions, map(list, references), image_ids, images), strict=True))
        with _blamed_on(self.name):
            result = function(**{name: list(given[name]) for name in wanted})
            values = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(values, list | tuple) or len(values) != len(captions):
            raise RewardError(
                f"The reward {self.name} must give a list of {len(captions)} numbers, one for each caption, "
                f"and gave {values!r:.80}."
            )
        for value, caption in zip(values, captions, strict=True):
            if not (hasattr(value, "__float__") and np.shape(value) == () and np.isfinite(float(value))):
                raise RewardError(f"The reward {self.name} gave {value!r:.80} for {caption!r:.80}: no finite number.")
        return np.array([*map(float, values)])


class OwnRewards:
    """The functions, and what they are told of one set's images. That is kept flat, for the actors to share."""

    def __init__(self, functions: Sequence[OwnFunction], facts: Sequence[Facts]) -> None:
        """`facts` are in the order of the set's images."""
        self.functions: Mapping[str, OwnFunction] = {function.name: function for function in functions}
        rows = [json.dumps(each).encode() for each in facts]
        self._json, self._starts = np.frombuffer(b"".join(rows), np.uint8), np.cumsum([0, *map(len, rows)])

    def score(self, name: str, candidates: Candidates) -> NDArray[np.float64]:
        rows = (self._json[self._starts[image] : self._starts[image + 1]] for image in candidates.images)
        facts = [json.loads(row.tobytes()) for row in rows]
        return self.functions[name](candidates.captions, facts) if facts else np.zeros(0)


@cache
def _loaded(own: OwnFunction) -> tuple[Callable[..., Any], list[str]]:
    """The function, and the arguments that it asks for."""
    _search_also(own.working_folder)
    module_name, _, function_name = own.name.partition(":")
    # Under a name of its own, since this node may hold another version of the module.
    private_name = f"{module_name}_{own.digest}"
    with _blamed_on(own.name):
        if private_name not in sys.modules:
            module = sys.modules[private_name] = ModuleType(private_name)
            module.__file__, module.__package__ = own.path, own.package
            try:
                exec(compile(own.source, own.path, "exec"), vars(module))
            except BaseException:
                del sys.modules[private_name]
                raise
    function = getattr(sys.modules[private_name], function_name, None)
    if not callable(function):
        raise RewardError(f"{own.path} has no function '{function_name}'.")
    parameters = inspect.signature(function).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    if "captions" not in parameters:
        raise RewardError(f"The reward {own.name} must take 'captions', and may take {', '.join(_ARGUMENTS[1:])}.")
    return function, [name for name in _ARGUMENTS if takes_any or name in parameters]


def _search_also(folder: str) -> None:
    """Last, so that a file of the user's cannot stand in for a library."""
    if folder not in sys.path:
        sys.path.append(folder)


@contextmanager
def _blamed_on(name: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = [each for each in traceback.extract_tb(error.__traceback__) if each.filename != __file__]
        theirs = "".join(traceback.format_list(frames) + traceback.format_exception_only(error))
        raise RewardError(f"The reward {name} failed:\n{theirs.rstrip()}") from None
