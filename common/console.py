"""Messages and progress bars. They go to stderr, which leaves stdout to results."""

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

_SECONDS_BETWEEN_LINES = 30
_EXCERPT_END = 120
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@cache
def _console() -> "Console":
    """rich is imported on first use, since a quick command would mostly wait for it."""
    from rich.console import Console

    # File names and captions are printed as they are, never read as markup.
    return Console(stderr=True, markup=False, emoji=False, highlight=False)


def as_text(message: str) -> str:
    """With control characters spelt out, so that a caption or a file's name cannot command the terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], message)


def excerpt(caption: str) -> str:
    """A caption in quotes, with its line breaks spelt out. A long one keeps both ends, where any wrapper would be."""
    if len(caption) <= 2 * _EXCERPT_END:
        return repr(caption)
    return f"{caption[:_EXCERPT_END]!r} ... {caption[-_EXCERPT_END:]!r} ({len(caption):,} characters)"


def say(message: str) -> None:
    if _console.cache_info().currsize:  # A progress bar may be showing, and rich prints above it.
        _console().print(as_text(message), soft_wrap=True)
    else:
        sys.stderr.write(f"{as_text(message)}\n")  # Not print, which Ray Train replaces with one that logs a copy.
        sys.stderr.flush()


def show(result: str) -> None:
    """To stdout."""
    print(as_text(result))


def tell(news: str, *warnings: str) -> None:
    say("\nWarning: ".join([news, *warnings]))


@contextmanager
def progress(label: str, total: int, done: int = 0) -> Iterator[Callable[[int, str], None]]:
    """Yield `advance(count, note)`. A terminal gets a bar with the time left; a log file gets a line now and then."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    bar = Progress(
        TextColumn(label, markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("left  {task.fields[note]}", markup=False),
        console=_console(),
        transient=True,
        refresh_per_second=2,
        speed_estimate_period=120,
        disable=not _console().is_terminal,
    )
    bar.add_task(label, total=total, completed=done, note="")
    (task,) = bar.tasks
    started = last_line = time.monotonic()

    def time_left() -> timedelta:
        """rich knows no speed until it has two recent steps, so the first estimate is from the start."""
        if task.time_remaining is not None:
            return timedelta(seconds=task.time_remaining)
        seconds_each = (time.monotonic() - started) / max(task.completed - done, 1)
        return timedelta(seconds=math.ceil(seconds_each * (total - task.completed)))

    def advance(count: int, note: str) -> None:
        nonlocal last_line
        bar.update(task.id, advance=count, note=note)
        if bar.disable and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            say(f"{label} {task.completed:,.0f}/{total:,}, {time_left()} left  {note}")

    with bar:
        yield advance
