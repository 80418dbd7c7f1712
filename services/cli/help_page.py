"""Lays out a command's `--help` as plain text, with its options in sections.

typer's default layout draws boxes, and on a terminal of 80 columns it cuts the names of long options short.
"""

from typing import Any

from typer.core import TyperCommand


class SectionedCommand(TyperCommand):
    """A command whose help has a section for its arguments, and one for each `rich_help_panel` of its options."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        rows_by_section: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            row = parameter.get_help_record(ctx)
            if row is None:
                continue
            default_section = "Arguments" if parameter.param_type_name == "argument" else "Options"
            section = getattr(parameter, "rich_help_panel", None) or default_section
            rows_by_section.setdefault(section, []).append(row)

        for section, rows in rows_by_section.items():
            if rows:
                with formatter.section(section):
                    formatter.write_dl(rows)
