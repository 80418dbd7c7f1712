"""What every page shares: its templates, and the file that it may replace. It needs no torch."""

from pathlib import Path
from typing import Any

import jinja2

from capcritic.common.errors import SettingError
from capcritic.common.files import require_replaceable, write_atomically
from capcritic.services.report import layout


def require_page_name(out: Path, option: str) -> None:
    if out.suffix.lower() not in (".html", ".htm"):
        raise SettingError(f"{option} takes a file name that ends in .html, not {out}.")
    require_replaceable(out, rb'<p class="quiet">capcritic report</p>')


def write_page(out: Path, template: str, shared: dict[str, Any], **values: Any) -> None:
    """The macros of parts.html see only what is `shared`."""
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    templates = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    templates.filters["duration"] = _duration
    templates.globals |= shared | {"layout": layout}
    write_atomically(out, templates.get_template(template).render(**values).encode(errors="backslashreplace"))


def _duration(seconds: float) -> str:
    unit, size = ("h", 3600) if seconds >= 7200 else ("min", 60) if seconds >= 120 else ("s", 1)
    return f"{seconds / size:.1f} {unit}"
