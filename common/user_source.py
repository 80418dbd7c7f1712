"""The source code of a module that a user named. It travels to Ray's actors, which may not have the file."""

import hashlib
import importlib.util
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from threading import RLock
from types import ModuleType
from typing import Self

from capcritic.common.errors import SettingError

_importing = RLock()


def is_import_name(name: str) -> bool:
    """Returns whether the name has the form `module:name`, by which a user names code of their own."""
    return re.fullmatch(r"\w+(\.\w+)*:\w+", name) is not None


@dataclass(frozen=True)
class ModuleSource:
    """A module's source, and what it takes to run that source as if it had been imported."""

    module: str
    text: bytes
    path: str
    package: str | None
    working_folder: str

    @classmethod
    def find(cls, name: str, role: str = "reward") -> Self:
        """Reads the module of `module:name`, from Python's path or the current folder. Errors call it a `role`."""
        module = name.partition(":")[0]
        working_folder = str(Path.cwd())
        _append_to_python_path(working_folder)

        spec = None if module == "__main__" else importlib.util.find_spec(module)
        if spec is None or spec.origin is None or not spec.origin.endswith(".py"):
            raise SettingError(
                f"The {role} {name} needs a file {module.replace('.', '/')}.py, in the current folder or on "
                "Python's path. Or in Python, give the object itself."
            )
        return cls(module, Path(spec.origin).read_bytes(), spec.origin, spec.parent, working_folder)

    def run_once(self) -> ModuleType:
        """Returns the module. Its source runs only once in each process."""
        _append_to_python_path(self.working_folder)
        # This process may have imported another version of the module already.
        private_name = f"{self.module}_{digest_of_source(self.text)}"
        with _importing:
            if private_name not in sys.modules:
                self._run_as(private_name)
            return sys.modules[private_name]

    def _run_as(self, name: str) -> None:
        module = ModuleType(name)
        module.__file__ = self.path
        module.__package__ = self.package
        sys.modules[name] = module
        try:
            exec(compile(self.text, self.path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise


def digest_of_source(source: bytes) -> str:
    return hashlib.sha256(source).hexdigest()[:12]


def _append_to_python_path(folder: str) -> None:
    """The folder goes last, so that a file of the user's cannot stand in for a library."""
    if folder not in sys.path:
        sys.path.append(folder)
