"""Runs the comparisons, or goes on with them, and writes their tables into a page."""

from argparse import ArgumentParser
from pathlib import Path

from benchmarks.comparisons import sc_rank, td
from benchmarks.comparisons.study import Study
from benchmarks.comparisons.tables import fill_in
from capcritic.common.errors import CapcriticError
from capcritic.reward_server.rewards.registry import BUILT_IN

# Each has the captioner that it uses, whose recipe is beside this file.
TABLES = {
    "td": (td.compare, "att"),
    "rewards": (sc_rank.compare_rewards, "att"),
    "layers": (sc_rank.compare_layers, "att"),
    "streams": (sc_rank.compare_streams, "conv"),
}
HERE = Path(__file__).resolve().parent


def main() -> None:
    parser = ArgumentParser("python -m benchmarks.comparisons", description=__doc__)
    parser.add_argument("data", type=Path, help="photos and captions, with a test split")
    parser.add_argument("folder", type=Path, help="where the runs go")
    parser.add_argument("--only", choices=TABLES, help="one of the tables")
    parser.add_argument("--page", type=Path, default=HERE.parents[1] / "docs" / "results.md")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="for every run")
    options = parser.parse_args()
    BUILT_IN["meteor"].require_installed()  # Now, and not after the runs.
    folder = options.folder.absolute()
    for name in [options.only] if options.only else TABLES:
        compare, captioner = TABLES[name]
        tables = compare(Study(options.data, folder / captioner, HERE / f"{captioner}.toml", options.set))
        fill_in(options.page, name, tables)
        print(tables)


if __name__ == "__main__":
    try:
        main()
    except CapcriticError as error:
        raise SystemExit(f"Error: {error}") from None
