"""Messages and progress bars. They go to stderr, which leaves stdout to results."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

_SECONDS_BETWEEN_LINES = 30


@cache
def _console() -> "Console":
    """rich is imported on first use, since a quick command that has nothing to say would mostly wait for it."""
    from rich.console import Console

    # File names and captions are printed as they are, never read as markup.
    return Console(stderr=True, markup=False, emoji=False, highlight=False)


def say(message: str) -> None:
    _console().print(message, soft_wrap=True)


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
    last_line = time.monotonic()

    def advance(count: int, note: str) -> None:
        nonlocal last_line
        bar.update(task.id, advance=count, note=note)
        if bar.disable and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            say(f"{label} {task.completed:,.0f}/{total:,}, {timedelta(seconds=task.time_remaining or 0)} left  {note}")

    with bar:
        yield advance
