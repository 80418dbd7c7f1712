"""What each command can be told. A field is a keyword in Python and, where it has an `Option`, a flag too."""

import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, SkipValidation
from typer import Argument, Option

from capcritic.common.files import users_folder
from capcritic.common.readers.options import Reading, ReadingKeywords
from capcritic.common.settings import Settings

_Text = Annotated[str | None, BeforeValidator(lambda given: os.fspath(given) if isinstance(given, Path) else given)]
_Names = SkipValidation[list[str] | None]
_Set = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a setting, as in hinge.margin=1.")]
_Images = Annotated[Path | None, Option(metavar="DIR", help="The photos' folder, if it is not beside the captions.")]
_Tokenizer = Annotated[str, Option(metavar="NAME", help="ptb, unicode, whitespace or simple. auto: ptb if it can.")]
Device = Annotated[str, Option(help="auto (CUDA if there is one), cpu, cuda or cuda:N.")]


def _reading(metavar: str, text: str) -> Any:
    return Option(metavar=metavar, help=text, rich_help_panel="Reading captions")


def _actors(text: str) -> Any:
    return Option(metavar="N", help=text, rich_help_panel="Reward actors")


def default_store() -> Path:
    return users_folder("XDG_DATA_HOME", ".local/share")


class _ReadingOptions(Settings, defer_build=True):
    id_column: Annotated[_Names, _reading("NAME", "The images' ids. Twice if two files differ.")] = None
    photo_column: Annotated[str | None, _reading("NAME", "The photos, or their paths.")] = None
    reference_column: Annotated[_Names, _reading("NAME|PATH", "The references. Repeat it for several columns.")] = None
    reference_separator: Annotated[str | None, _reading("TEXT", "Between references in one cell, or none.")] = None
    encoding: Annotated[str | None, _reading("[FILE=]NAME", "Of text that is not UTF-8 or UTF-16, as gbk.")] = None
    extract: Annotated[
        SkipValidation[str],
        _reading(
            "auto|tags|none|PATTERN",
            "auto cuts prompts, reasoning, wrappers and markers, and tags only reasoning, answer tags and markers. "
            "A pattern's first group is the caption.",
        ),
    ] = "auto"
    where: Annotated[_Names, _reading("NAME=VALUE", "Read only these rows, as in lang=en. It may be repeated.")] = None
    line_ids: Annotated[
        bool | None,
        Option(
            "--line-ids/--no-line-ids",
            help="Whether the numbers that start a file's lines are ids.",
            rich_help_panel="Reading captions",
        ),
    ] = None

    @property
    def reading(self) -> Reading:
        return Reading.of(**{name: value for name, value in self if name in ReadingKeywords.__optional_keys__})


class EvaluateOptions(_ReadingOptions):
    metrics: Annotated[
        list[str] | None,
        Option(
            metavar="NAME,...", help="Default: bleu, rouge_l, cider. Or meteor, clipscore, any reward, my_module:Class."
        ),
    ] = None
    tokenizer: _Tokenizer = "auto"
    split: Annotated[str | None, Option(metavar="S", help="Score only this split, such as val or test.")] = None
    idf: Annotated[Path | None, Option(metavar="FILE", help="Take CIDEr's frequencies from these references.")] = None
    skip_unknown: Annotated[bool, Option("--skip-unknown", help="Leave out predictions with no references.")] = False
    overrides: _Set = None
    images: _Images = None
    device: Device = "auto"
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False
    table_format: Annotated[
        str | None, Option("--format", metavar="markdown|latex|csv|json", help="Print a table with a row for a system.")
    ] = None
    names: Annotated[
        list[str] | None, Option("--name", metavar="TEXT", help="Once for each system, in place of its file's name.")
    ] = None
    html: Annotated[Path | None, Option(metavar="FILE", help="Write a page with the scores, and captions to read.")] = (
        None
    )
    prediction_column: Annotated[_Names, _reading("NAME|PATH", "The model's captions. To compare, each system's.")] = (
        None
    )


class PoolOptions(_ReadingOptions):
    reward_actors: Annotated[
        int | None, Field(ge=1, le=256), _actors("How many score captions. Default: 1, or a cluster's scorer CPUs.")
    ] = None
    embedding_replicas: Annotated[int, Field(ge=1, le=64), _actors("How many run the rewards' models.")] = 1
    embedding_cache_mib: Annotated[int, Field(ge=0), _actors("The memory for those models' vectors, in all.")] = 2048
    cluster: Any = None
    """The one that the command line has joined for `ray`."""


class TrainOptions(PoolOptions):
    data: Annotated[Path | None, Argument(help="A caption file or a data set's folder. Default: a sample.")] = None
    out: Annotated[Path, Option(metavar="RUN", help="The run's folder. The same command resumes it.")]
    val: Annotated[Path | None, Option(metavar="FILE", help="Validation captions, if DATA has none.")] = None
    test: Annotated[Path | None, Option(metavar="FILE", help="Test captions, if DATA has none.")] = None
    images: _Images = None
    features: Annotated[Path | None, Option(metavar="PATH", help="Precomputed ones: .npy, .npz, HDF5 or TSV.")] = None
    objects: Annotated[Path | None, Option(metavar="PATH", help="Precomputed features for the object stream.")] = None
    recipe: Annotated[
        _Text,
        Option(metavar="NAME|FILE", help="Such as distinctive, td-att or sc-rank. Default: fitted to DATA."),
    ] = None
    default_recipe: Annotated[
        str | None, Option(metavar="NAME", help="A built-in one, for a new run that has no --recipe or --from.")
    ] = None
    overrides: _Set = None
    start: Annotated[Path | None, Option("--from", metavar="RUN", help="Skip XE: start RL from this model.")] = None
    model: Annotated[
        _Text,
        Option(metavar="ID[@REVISION]|FOLDER", help="Fine-tune this transformers model, such as SmolVLM or BLIP."),
    ] = None
    skip_xe: Annotated[bool, Option("--skip-xe", help="Take that model straight to RL.")] = False
    freeze_encoder: Annotated[bool, Option("--freeze-encoder", help="Leave the image encoder, and cache it.")] = False
    accumulate: Annotated[int | None, Option(metavar="N", help="Split each batch in N, to save memory.")] = None
    more_rewards: Annotated[
        list[str] | None,
        Option("--reward", metavar="NAME[=WEIGHT]", help="Mix in one of our rewards, or your my_module:function."),
    ] = None
    device: Device = "auto"
    backend: Annotated[str, Option("--rewards", metavar="ray|inline|URL", help="Where captions are scored.")] = "ray"
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="A cluster's HOST:PORT, or `auto` for one here.")] = None
    learners: Annotated[
        int | None, Field(ge=1, le=4096), Option(help="Share each batch among this many, with a GPU each if any.")
    ] = None
    cache: Annotated[
        Path | None,
        Option(envvar="CAPCRITIC_CACHE", help="Where features and vectors are kept. Default: ~/.cache/capcritic."),
    ] = None
    rewards: Any = None
    settings: Any = ()


class ServeOptions(PoolOptions):
    references: Annotated[Path | None, Option(metavar="FILE", help="The default reference set, in any format.")] = None
    split: Annotated[str | None, Option(metavar="S", help="Take only this split of it.")] = None
    run: Annotated[
        Path | None, Option("--run", metavar="RUN", help="Without it: this run's training captions, once it has begun.")
    ] = None
    images: _Images = None
    tokenizer: _Tokenizer = "auto"
    rewards: Annotated[
        list[str] | None, Option(metavar="NAME,...", help="Those with a model, and my_module:Class. Others are free.")
    ] = None
    overrides: _Set = None
    host: Annotated[str, Option(help="Beyond loopback, set CAPCRITIC_API_KEY or give --no-auth.")] = "127.0.0.1"
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000
    no_auth: Annotated[bool, Option("--no-auth", help="Let anyone who reaches the server use it.")] = False
    deadline: Annotated[float, Field(gt=0, le=86_400), Option(metavar="SECONDS", help="For a whole request.")] = 60
    store: Annotated[
        Path | None,
        Option(metavar="DIR", envvar="CAPCRITIC_STORE", help="Where sets are kept. Default: ~/.local/share/capcritic."),
    ] = None
    redis: Annotated[str | None, Option(metavar="URL", envvar="CAPCRITIC_REDIS", help="Or keep them here.")] = None
    max_sets: Annotated[int, Option(min=0, help="How many sets clients may fill the store to.")] = 256
    workers: Annotated[int, Field(ge=1, le=256), Option(metavar="N", help="Processes, for several cores.")] = 1
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Score on Ray: HOST:PORT, `auto` or `local`.")] = None
    device: Device = "auto"
