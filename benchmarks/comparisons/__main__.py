"""Measures whether the gains that the TD and SC-RANK papers report on COCO also appear on a smaller data set.

It trains each paper's methods and their baselines, scores them on the test split, and writes the tables into a Markdown
page. Finished runs are not repeated, so the command can be stopped and started again.

Usage: python -m benchmarks.comparisons DATA FOLDER [--only TABLE], or `make comparisons DATA=path/to/flickr8k`.
"""

from argparse import ArgumentParser
from pathlib import Path

from benchmarks.comparisons import sc_rank, td
from benchmarks.comparisons.study import Study
from benchmarks.comparisons.tables import replace_tables
from capcritic.common.errors import CapcriticError
from capcritic.reward_server.rewards import calls
from capcritic.reward_server.rewards.registry import BUILT_IN

# Maps a table's name to the function that makes it, and to its captioner. Each captioner's recipe is beside this file.
TABLES = {
    "td": (td.compare_td_methods, "att"),
    "rewards": (sc_rank.compare_rewards, "att"),
    "layers": (sc_rank.compare_layers, "att"),
    "streams": (sc_rank.compare_streams, "conv"),
}
RECIPES_FOLDER = Path(__file__).resolve().parent
RESULTS_PAGE = RECIPES_FOLDER.parents[1] / "docs" / "results.md"


def main() -> None:
    parser = ArgumentParser("python -m benchmarks.comparisons", description=__doc__)
    parser.add_argument("data", type=Path, help="photos and captions, with a test split")
    parser.add_argument("folder", type=Path, help="the folder that the runs are written to")
    parser.add_argument("--only", choices=TABLES, help="make only this table")
    parser.add_argument("--page", type=Path, default=RESULTS_PAGE, help="the page that the tables are written into")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting for every run")
    options = parser.parse_args()

    # METEOR is needed only for the final scores, but a missing extra should stop the command before hours of training.
    calls.require_installed(BUILT_IN["meteor"])

    folder = options.folder.absolute()
    table_names = [options.only] if options.only else list(TABLES)
    for name in table_names:
        compare, captioner = TABLES[name]
        recipe = RECIPES_FOLDER / f"{captioner}.toml"
        study = Study(data=options.data, folder=folder / captioner, recipe=recipe, overrides=options.set)
        tables = compare(study)
        replace_tables(options.page, name, tables)
        print(tables)


if __name__ == "__main__":
    try:
        main()
    except CapcriticError as error:
        raise SystemExit(f"Error: {error}") from None
