"""Errors that a user can act on, and helpers for their messages. The command line prints them without a traceback."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches

_MAX_LISTED_NAME_CHARACTERS = 80


class CapcriticError(Exception):
    """The base class of every error that capcritic raises on purpose."""


class DataError(CapcriticError):
    """Captions or images cannot be used as given."""


class SettingError(CapcriticError):
    """A recipe, flag or argument is wrong."""


class StorageError(CapcriticError):
    """A run, model or cache cannot be read or written."""


class DamagedError(StorageError):
    """A stored file is corrupt."""


class RewardError(CapcriticError):
    """A reward could not be computed."""


class RequestError(RewardError):
    """The request itself is invalid, so retrying it will not help."""


class DeadlineError(RewardError):
    """A deadline passed before the answer was ready."""


class RewardCodeError(RewardError):
    """A user-defined reward failed. The message's first line names the reward, and the rest is its traceback."""


class DivergedError(CapcriticError):
    """Training diverged: it reached a NaN or an infinity."""


class CapcriticWarning(UserWarning):
    """Scores were computed, but may not mean what the caller expects."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turns a failed import of an optional dependency into a `CapcriticError` with the command that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise CapcriticError(
            f"This needs the '{extra}' extra ({error.name} is not installed). Run: {_install_command(extra)}"
        ) from error


def _install_command(extra: str) -> str:
    """Returns the pip command that installs an extra.

    The command names the extra's packages, because that works whether capcritic came from a clone, a wheel or a git
    URL.
    """
    from importlib.metadata import requires

    requirements = requires("capcritic") or []
    quoted_packages = []
    for requirement in requirements:
        package, _, marker = requirement.partition(";")
        if marker.replace("'", '"').strip() == f'extra == "{extra}"':
            quoted_packages.append(f'"{package.strip()}"')
    return "pip install " + " ".join(quoted_packages)


def suggest(word: str, choices: Iterable[str]) -> str:
    """Returns a sentence for an error about an unknown name.

    The sentence gives the closest choice, or else all the choices.
    """
    names = sorted(choices)
    close_matches = get_close_matches(word.lower(), names, n=1)
    if close_matches:
        return f"Did you mean '{close_matches[0]}'?"
    return f"Choose from: {', '.join(names) or 'nothing'}."


def format_name_list(names: Sequence[object], max_names: int = 10) -> str:
    """Formats names as a comma-separated list. Only the first `max_names` are shown, and the rest are counted."""
    text = ", ".join(repr(name)[:_MAX_LISTED_NAME_CHARACTERS] for name in names[:max_names])
    if len(names) > max_names:
        return f"{text} and {len(names) - max_names:,} more"
    return text


def format_indented_list(lines: Sequence[str], max_lines: int = 20) -> str:
    """Formats lines as an indented list for a message. Only the first `max_lines` are shown, and the rest counted."""
    if len(lines) > max_lines:
        lines = [*lines[:max_lines], f"... and {len(lines) - max_lines:,} more"]
    return "".join(f"\n  {line}" for line in lines)
