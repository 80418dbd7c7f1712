"""Renders the HTML templates in this folder. `evaluate --html` uses it too, so it must not import torch."""

from pathlib import Path
from typing import Any

import jinja2

from capcritic.common.errors import SettingError
from capcritic.common.files import require_replaceable, write_atomically
from capcritic.services.report import layout
from capcritic.services.report.scale import SCALE_NOTE, format_difference, format_score

# frame.html puts this in every page. It tells our pages, which may be overwritten, from the user's own files.
PAGE_MARKER = rb'<p class="quiet">capcritic report</p>'


def check_page_path(path: Path, flag: str) -> None:
    """Raises an error if `path` is not named like an HTML file, or if it is a file that capcritic did not write."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise SettingError(f"{flag} takes a file name that ends in .html, not {path}.")
    require_replaceable(path, PAGE_MARKER)


def write_page(path: Path, template_name: str, **variables: Any) -> None:
    """Renders a template with the given variables, and writes the page to `path`."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters["duration"] = _format_duration
    environment.filters["difference"] = format_difference
    environment.filters["score"] = format_score
    # The macros in parts.html see globals, but not a page's variables.
    environment.globals["layout"] = layout
    environment.globals["SCALE_NOTE"] = SCALE_NOTE

    html = environment.get_template(template_name).render(**variables)
    write_atomically(path, html.encode(errors="backslashreplace"))


def _format_duration(seconds: float) -> str:
    if seconds >= 2 * 3600:
        return f"{seconds / 3600:.1f} h"
    if seconds >= 2 * 60:
        return f"{seconds / 60:.1f} min"
    return f"{seconds:.1f} s"
