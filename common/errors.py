"""Errors that a user can act on. The command line prints them without a traceback."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches


class CapcriticError(Exception):
    """The base of every error that capcritic raises on purpose."""


class DataError(CapcriticError):
    """Captions or images cannot be used as given."""


class SettingError(CapcriticError):
    """A recipe, flag or argument is wrong."""


class StorageError(CapcriticError):
    """A run, model or cache cannot be read or written."""


class DamagedError(StorageError):
    """A stored file is not what was written."""


class RewardError(CapcriticError):
    """A reward could not be computed."""


class RequestError(RewardError):
    """The request itself is at fault, so sending it again will not help."""


class DeadlineError(RewardError):
    """The time for an answer ran out."""


class OwnCodeError(RewardError):
    """A user's own reward failed. The first line says which, and the rest is its traceback."""


class DivergedError(CapcriticError):
    """Training reached a number that is not finite."""


class CapcriticWarning(UserWarning):
    """Scores were computed, but may not mean what the caller expects."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a failed import of an optional dependency into the line that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise CapcriticError(
            f"This needs the '{extra}' extra ({error.name} is not installed). Run: {_install_line(extra)}"
        ) from error


def _install_line(extra: str) -> str:
    """It names the packages themselves, which works however capcritic came: from a clone, a wheel or a git URL."""
    from importlib.metadata import requires

    lines = [line.partition(";") for line in requires("capcritic") or ()]
    wanted = [name.strip() for name, _, marker in lines if marker.replace("'", '"').strip() == f'extra == "{extra}"']
    return "pip install " + " ".join(f'"{name}"' for name in wanted)


def suggest(word: str, choices: Iterable[str]) -> str:
    """The sentence that follows an unknown name: the nearest choice, or else all of them."""
    names = sorted(choices)
    nearest = get_close_matches(word.lower(), names, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(names) or 'nothing'}."


def listed(names: Sequence[object], most: int = 10) -> str:
    """Names for the middle of a sentence, cut short if they are many."""
    shown = ", ".join(repr(name)[:80] for name in names[:most])
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown


def bulleted(lines: Sequence[str], most: int = 20) -> str:
    """An indented list for a message, cut short if it is long."""
    shown = [*lines[:most], f"... and {len(lines) - most:,} more"] if len(lines) > most else lines
    return "".join(f"\n  {line}" for line in shown)
