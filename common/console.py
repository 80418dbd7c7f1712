"""Prints messages and progress bars to stderr, and results to stdout."""

import math
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console
    from rich.progress import Progress

# How often progress is logged when stderr is not a terminal.
_PROGRESS_LOG_INTERVAL_SECONDS = 30
_EXCERPT_CHARACTERS_PER_END = 120
# Control characters other than tab and newline, bidirectional overrides, and lone surrogates.
_UNSAFE_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@cache
def _rich_console() -> "Console":
    """Returns the shared rich console.

    rich is imported on first use, since importing it would take most of a quick command's time.
    """
    from rich.console import Console

    # File names and captions are printed as they are, and never interpreted as markup.
    return Console(stderr=True, markup=False, emoji=False, highlight=False)


def escape_control_characters(message: str) -> str:
    """Escapes control characters, so that a caption or a file name cannot send commands to the terminal."""
    return _UNSAFE_CHARACTER.sub(_escape_match, message)


def _escape_match(match: re.Match[str]) -> str:
    quoted = ascii(match[0])
    return quoted[1:-1]


def excerpt(caption: str) -> str:
    """Returns a caption in quotes for a message, with its line breaks escaped.

    A long caption is cut in the middle, because any tags or other wrappers are at its ends.
    """
    if len(caption) <= 2 * _EXCERPT_CHARACTERS_PER_END:
        return repr(caption)

    beginning = caption[:_EXCERPT_CHARACTERS_PER_END]
    ending = caption[-_EXCERPT_CHARACTERS_PER_END:]
    return f"{beginning!r} ... {ending!r} ({len(caption):,} characters)"


def say(message: str) -> None:
    """Prints a message to stderr."""
    text = escape_control_characters(message)
    rich_is_in_use = _rich_console.cache_info().currsize > 0
    if rich_is_in_use:
        # A progress bar may be showing, and rich prints above it.
        _rich_console().print(text, soft_wrap=True)
    else:
        # This avoids `print`, which Ray Train replaces with a version that also logs a copy.
        sys.stderr.write(f"{text}\n")
        sys.stderr.flush()


def print_result(result: str) -> None:
    """Prints a command's result to stdout."""
    print(escape_control_characters(result))


def say_with_warnings(message: str, *warnings: str) -> None:
    """Prints a message to stderr, followed by one line for each warning."""
    warning_lines = [f"Warning: {warning}" for warning in warnings]
    say("\n".join([message, *warning_lines]))


@contextmanager
def progress(label: str, total: int, done: int = 0) -> Iterator[Callable[[int, str], None]]:
    """Yields the function `advance(count, note)`, which reports progress from `done` to `total` steps.

    A terminal shows a bar with the time left. A log file gets a line at intervals.
    """
    bar = _create_progress_bar(label)
    bar.add_task(label, total=total, completed=done, note="")
    task = bar.tasks[0]
    started_at = time.monotonic()
    last_logged_at = started_at

    def estimate_time_left() -> timedelta:
        if task.time_remaining is not None:
            return timedelta(seconds=task.time_remaining)

        # rich has no estimate until it has seen two recent steps, so this uses the mean speed since the start.
        seconds_per_step = (time.monotonic() - started_at) / max(task.completed - done, 1)
        return timedelta(seconds=math.ceil(seconds_per_step * (total - task.completed)))

    def advance(count: int, note: str) -> None:
        nonlocal last_logged_at
        bar.update(task.id, advance=count, note=note)
        if bar.disable and time.monotonic() - last_logged_at > _PROGRESS_LOG_INTERVAL_SECONDS:
            last_logged_at = time.monotonic()
            say(f"{label} {task.completed:,.0f}/{total:,}, {estimate_time_left()} left  {note}")

    with bar:
        yield advance


def _create_progress_bar(label: str) -> "Progress":
    """Returns a rich progress bar, which is disabled unless stderr is a terminal."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    return Progress(
        TextColumn(label, markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("left  {task.fields[note]}", markup=False),
        console=_rich_console(),
        transient=True,
        refresh_per_second=2,
        speed_estimate_period=120,
        disable=not _rich_console().is_terminal,
    )
