"""The options of each command. Every field is a keyword in Python, and a field with an `Option` is also a flag."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, SkipValidation, model_validator
from typer import Argument, Option

from capcritic.common.files import xdg_folder
from capcritic.common.readers.options import ReadKeywords, ReadOptions
from capcritic.common.settings import Settings

_READING_PANEL = "Reading captions"
_ACTORS_PANEL = "Reward actors"


def _path_to_string(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, Path) else value


def _reading_option(metavar: str, help_text: str) -> Any:
    return Option(metavar=metavar, help=help_text, rich_help_panel=_READING_PANEL)


def _actor_option(help_text: str) -> Any:
    return Option(metavar="N", help=help_text, rich_help_panel=_ACTORS_PANEL)


def default_store() -> Path:
    """Returns the folder in which `capcritic serve` keeps reference sets unless it is given another."""
    return xdg_folder("XDG_DATA_HOME", ".local/share")


_NameOrPath = Annotated[str | None, BeforeValidator(_path_to_string)]
# Python callers may also give one name by itself, so `ReadOptions` validates these.
_Names = SkipValidation[list[str] | None]
_Overrides = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change one setting, as in hinge.margin=1. You can repeat this flag."),
]
_ImagesFolder = Annotated[
    Path | None,
    Option(metavar="DIR", help="The folder of the photos, if they are not beside the captions."),
]
_Tokenizer = Annotated[
    str,
    Option(
        metavar="NAME",
        help="How captions are split into words: ptb, unicode, whitespace or simple. "
        "auto uses ptb, or unicode for a script that ptb cannot split.",
    ),
]
Device = Annotated[str, Option(help="Where models run: auto (CUDA if it is available), cpu, cuda or cuda:N.")]


class _ReadingOptions(Settings, defer_build=True):
    """The options that say how to read a file of captions, where that cannot be guessed."""

    id_column: Annotated[
        _Names,
        _reading_option("NAME", "The column of image ids. Give it twice if two files name it differently."),
    ] = None
    photo_column: Annotated[
        str | None,
        _reading_option("NAME", "The column that holds the photos or their paths."),
    ] = None
    reference_column: Annotated[
        _Names,
        _reading_option("NAME|PATH", "The column of reference captions. Repeat the flag for several columns."),
    ] = None
    reference_separator: Annotated[
        str | None,
        _reading_option("TEXT", "The text between several references in one cell, or `none` to never split a cell."),
    ] = None
    encoding: Annotated[
        str | None,
        _reading_option("[FILE=]NAME", "The encoding of text files that are not UTF-8 or UTF-16, such as gbk."),
    ] = None
    extract: Annotated[
        SkipValidation[str],
        _reading_option(
            "auto|tags|none|PATTERN",
            "How to find the caption in a model's output. auto removes prompts, reasoning, chatty wrappers and special "
            "tokens. tags removes only reasoning, answer tags and special tokens. With a regular expression, its "
            "first group is the caption.",
        ),
    ] = "auto"
    where: Annotated[
        _Names,
        _reading_option("NAME=VALUE", "Read only the rows that match, as in lang=en. You can repeat this flag."),
    ] = None
    line_ids: Annotated[
        bool | None,
        Option(
            "--line-ids/--no-line-ids",
            help="Whether a number at the start of each line is an image id, and not part of the caption.",
            rich_help_panel=_READING_PANEL,
        ),
    ] = None

    @property
    def reading(self) -> ReadOptions:
        """Returns these options in the form that the readers take."""
        keywords = {name: value for name, value in self if name in ReadKeywords.__optional_keys__}
        return ReadOptions.from_keywords(**keywords)


class EvaluateOptions(_ReadingOptions):
    """The options of `capcritic evaluate` and `capcritic compare`."""

    metrics: Annotated[
        list[str] | None,
        Option(
            metavar="NAME,...",
            help="The metrics to compute, such as meteor, clipscore, any reward, or your own my_module:Class. "
            "Default: bleu, rouge_l, cider.",
        ),
    ] = None
    tokenizer: _Tokenizer = "auto"
    split: Annotated[
        str | None,
        Option(metavar="NAME", help="Score only this split of the references, such as val or test."),
    ] = None
    idf: Annotated[
        Path | None,
        Option(metavar="FILE", help="Take CIDEr's document frequencies from the references in this file."),
    ] = None
    skip_unknown: Annotated[
        bool,
        Option("--skip-unknown", help="Leave out predictions for images that have no references."),
    ] = False
    overrides: _Overrides = None
    images: _ImagesFolder = None
    device: Device = "auto"
    as_json: Annotated[bool, Option("--json", help="Print the results as one JSON object.")] = False
    table_format: Annotated[
        str | None,
        Option("--format", metavar="markdown|latex|csv|json", help="Print a table with one row for each system."),
    ] = None
    names: Annotated[
        list[str] | None,
        Option("--name", metavar="TEXT", help="A system's name, in place of its file's. Give it once for each system."),
    ] = None
    html: Annotated[
        Path | None,
        Option(metavar="FILE", help="Write an HTML page with the scores and some example captions."),
    ] = None
    prediction_column: Annotated[
        _Names,
        _reading_option("NAME|PATH", "The column of the model's captions. With compare, give one for each system."),
    ] = None


class CaptionOptions(Settings, defer_build=True):
    """The options of `capcritic caption`."""

    captioner: Annotated[
        str,
        Argument(
            metavar="MODEL",
            help="A run folder, whose best model is then used, a model folder, a transformers model's name on the hub, "
            "or the base URL of an OpenAI-compatible server.",
        ),
    ]
    images: Annotated[
        list[Path],
        Argument(help="Photos, or folders of photos. For a model trained with --features, give .npy or .npz files."),
    ]
    out: Annotated[
        Path | None,
        Option(metavar="FILE", help="Write the captions to a .jsonl or .csv file. Repeat the command to resume."),
    ] = None
    sidecar: Annotated[
        str | None,
        Option(metavar="txt|caption|json", help="Write a file of this kind beside each photo that has none yet."),
    ] = None
    as_json: Annotated[bool, Option("--json", help="Print a JSON list in COCO's results format.")] = False
    prompt: Annotated[
        str | None,
        Option(metavar="TEXT", help="What to ask a pretrained model. Default: as in training, or for a short caption."),
    ] = None
    max_length: Annotated[
        int | None,
        Field(ge=1),
        Option(metavar="TOKENS", help="The length limit. Default: as in training, or else 512 with --prompt."),
    ] = None
    beam: Annotated[
        int | None,
        Option(help="The beam width, where 1 is greedy decoding. Default: as in training, or else 1."),
    ] = None
    batch_size: Annotated[
        int | None,
        Field(ge=1, le=4096),
        Option(metavar="N", help="The photos that are captioned together. Default: 16, or 64 on a GPU."),
    ] = None
    best_of: Annotated[
        int,
        Field(ge=1, le=256),
        Option(metavar="N", help="Sample this many captions of each photo, and keep the one with the highest reward."),
    ] = 1
    rewards: Annotated[
        list[str] | None,
        Option(
            "--reward",
            metavar="NAME[=WEIGHT]",
            help="The reward that scores a caption against its photo: a built-in one, or your own my_module:function. "
            "You can repeat this flag. Default: fact_check.",
        ),
    ] = None
    overrides: _Overrides = None
    temperature: Annotated[
        float | None,
        Field(gt=0, le=10),
        Option(help="The temperature of the samples of --best-of. Default: as in training, or 0.7 for a chat model."),
    ] = None
    seed: Annotated[int, Option(min=0, help="The random seed of --best-of.")] = 0
    model: Annotated[
        str | None,
        Option(
            metavar="NAME", help="The model's name on the server, or for a captioner of your own, its MODULE:CLASS."
        ),
    ] = None
    objects: Annotated[
        Path | None,
        Option(metavar="PATH", help="The images' object features, for a model trained with --objects."),
    ] = None
    device: Device = "auto"
    ray: Annotated[
        str | None,
        Option(
            metavar="ADDRESS",
            help="Spread the work over the Ray cluster at HOST:PORT, this machine's cluster (`auto`), "
            "or a private Ray on this machine (`local`).",
        ),
    ] = None
    workers: Annotated[
        int | None,
        Field(ge=1, le=4096),
        Option(metavar="N", help="With --ray, the copies of the model. Default: one for each GPU, or for each node."),
    ] = None

    @property
    def uses_server(self) -> bool:
        return self.captioner.lower().startswith(("http://", "https://"))

    @property
    def is_scored(self) -> bool:
        return self.best_of > 1 or bool(self.rewards)

    @model_validator(mode="after")
    def _reject_options_that_do_nothing(self) -> Self:
        if sum(map(bool, [self.out, self.sidecar, self.as_json])) > 1:
            raise ValueError("give only one of --out, --sidecar and --json")
        if self.uses_server and (self.objects or self.beam not in (None, 1)):
            raise ValueError("a server takes neither --beam nor --objects")
        if self.best_of > 1 and self.beam is not None:
            raise ValueError("--best-of samples its captions, so it takes no --beam")
        if self.best_of == 1 and self.temperature:
            raise ValueError("--temperature is for the samples of --best-of")
        if self.overrides and not self.is_scored:
            raise ValueError("--set changes a reward's settings, so it needs --best-of or --reward")
        if self.workers and not self.ray:
            raise ValueError("--workers needs --ray. For this machine alone, give --ray local")
        return self


class AuditOptions(_ReadingOptions):
    """The options of `capcritic audit`."""

    data: Annotated[Path, Argument(help="A file of captions, or a data set's folder, in any format that train reads.")]
    out: Annotated[Path, Option(metavar="DIR", help="The folder to write the table and the page to.")] = Path("audit")
    keep: Annotated[
        Path | None,
        Option(metavar="FILE", help="Write the captions that have no problem to this new .jsonl file, for train."),
    ] = None
    rewards: Annotated[
        list[str] | None,
        Option(
            "--reward",
            metavar="NAME[=WEIGHT]",
            help="The reward that scores a caption against its photo, or `none` to check only the text. "
            "Default: fact_check.",
        ),
    ] = None
    min_support: Annotated[
        float,
        Field(allow_inf_nan=False),
        Option(help="A caption is unsupported if a claim's credit is below this, or with no claims, if its score is."),
    ] = -0.15
    overrides: _Overrides = None
    images: _ImagesFolder = None
    device: Device = "auto"


class PoolOptions(_ReadingOptions):
    """The options of the commands that can score captions in Ray actors."""

    reward_actors: Annotated[
        int | None,
        Field(ge=1, le=256),
        _actor_option("The number of actors that score captions. Default: 1, or one for each scorer CPU of a cluster."),
    ] = None
    embedding_replicas: Annotated[
        int,
        Field(ge=1, le=64),
        _actor_option("The number of actors that run the rewards' models, such as text encoders."),
    ] = 1
    embedding_cache_mib: Annotated[
        int,
        Field(ge=0),
        _actor_option("The total memory, in MiB, for caching the vectors that those models compute."),
    ] = 2048
    cluster: Any = None
    """The cluster that the command line has already joined for `--ray`."""


class TrainOptions(PoolOptions):
    """The options of `capcritic train`."""

    data: Annotated[
        Path | None,
        Argument(help="A file of captions, or a data set's folder. Default: a built-in sample of drawn shapes."),
    ] = None
    out: Annotated[
        Path | None,
        Option(
            metavar="RUN",
            help="The run's folder, which is required except with --dry-run. Repeat the command to resume the run.",
        ),
    ] = None
    dry_run: Annotated[
        bool,
        Option("--dry-run", help="Print every setting and where its value comes from, as TOML, and train nothing."),
    ] = False
    val: Annotated[
        Path | None,
        Option(metavar="FILE", help="The validation captions, if DATA has no validation split."),
    ] = None
    test: Annotated[Path | None, Option(metavar="FILE", help="The test captions, if DATA has no test split.")] = None
    images: _ImagesFolder = None
    features: Annotated[
        Path | None,
        Option(metavar="PATH", help="Precomputed image features to use in place of photos: .npy, .npz, HDF5 or TSV."),
    ] = None
    objects: Annotated[
        Path | None,
        Option(metavar="PATH", help="Precomputed features of detected objects, for a captioner with an object stream."),
    ] = None
    recipe: Annotated[
        _NameOrPath,
        Option(
            metavar="NAME|FILE",
            help="A TOML file of settings, or a built-in recipe such as distinctive, td-att or sc-rank. "
            "Default: settings that are fitted to DATA.",
        ),
    ] = None
    default_recipe: Annotated[
        str | None,
        Option(metavar="NAME", help="A built-in recipe to use only if the run is new and has no --recipe or --from."),
    ] = None
    overrides: _Overrides = None
    start: Annotated[
        Path | None,
        Option("--from", metavar="RUN", help="Skip XE, and start RL from the model in this run or model folder."),
    ] = None
    model: Annotated[
        SkipValidation[str | None],  # Python callers may also give a path, a class or an instance.
        Option(
            metavar="NAME",
            help="A transformers model to fine-tune, such as SmolVLM or BLIP, as ID[@REVISION] or a folder. "
            "Or a captioner of your own, as my_module:Class.",
        ),
    ] = None
    skip_xe: Annotated[bool, Option("--skip-xe", help="Skip XE, and take the --model straight to RL.")] = False
    freeze_encoder: Annotated[
        bool,
        Option("--freeze-encoder", help="Do not train the image encoder, so that its features can be cached."),
    ] = False
    accumulate: Annotated[
        int | None,
        Option(metavar="N", help="Accumulate each batch's gradient over at least N parts, to save memory."),
    ] = None
    more_rewards: Annotated[
        list[str] | None,
        Option(
            "--reward",
            metavar="NAME[=WEIGHT]",
            help="Add a built-in reward, or your own my_module:function, to the recipe's. You can repeat this flag.",
        ),
    ] = None
    device: Device = "auto"
    backend: Annotated[
        str,
        Option(
            "--rewards",
            metavar="ray|inline|URL",
            help="Where captions are scored: in Ray actors, in this process, or by the reward service at a URL.",
        ),
    ] = "ray"
    ray: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="The Ray cluster to use: HOST:PORT, or `auto` for the one on this machine."),
    ] = None
    learners: Annotated[
        int | None,
        Field(ge=1, le=4096),
        Option(help="The number of data-parallel processes that share each batch. Each gets a GPU if there are any."),
    ] = None
    cache: Annotated[
        Path | None,
        Option(
            envvar="CAPCRITIC_CACHE",
            help="The folder in which image features and text vectors are cached. Default: ~/.cache/capcritic.",
        ),
    ] = None
    log_to: Annotated[
        _Names,
        Option(metavar="wandb|mlflow|trackio", help="Send the settings, metrics and samples to this tracker too."),
    ] = None
    callback: Callable[[Any], object] | None = None
    """The `callback` of a Python call, which gets each entry of the run's log."""
    rewards: Any = None
    """The `rewards` of a Python call, which replace the recipe's."""
    settings: Any = ()
    """The `settings` of a Python call, which act as `--set` does."""

    @model_validator(mode="after")
    def _require_out(self) -> Self:
        if self.out is None and not self.dry_run:
            raise ValueError("out: give the run's folder, as --out RUN (in Python, out=). Only a dry run needs none.")
        return self


class ServeOptions(PoolOptions):
    """The options of `capcritic serve`."""

    references: Annotated[
        Path | None,
        Option(metavar="FILE", help="The reference captions for requests that name no reference set, in any format."),
    ] = None
    split: Annotated[
        str | None,
        Option(metavar="NAME", help="Use only this split of --references, such as train."),
    ] = None
    run: Annotated[
        Path | None,
        Option(
            "--run",
            metavar="RUN",
            help="Without --references, use this run's training captions as the references, once the run has begun.",
        ),
    ] = None
    images: _ImagesFolder = None
    tokenizer: _Tokenizer = "auto"
    rewards: Annotated[
        list[str] | None,
        Option(
            metavar="NAME,...",
            help="More rewards to serve: any that needs a model (hinge) or an extra package (meteor), and your own "
            "my_module:Class. Rewards that need neither, such as cider, are always served.",
        ),
    ] = None
    overrides: _Overrides = None
    host: Annotated[
        str,
        Option(
            help="The address to listen on. For any but a loopback address, set CAPCRITIC_API_KEY or give --no-auth."
        ),
    ] = "127.0.0.1"
    port: Annotated[int, Option(min=0, max=65535, help="The port to listen on. 0 picks a free one.")] = 8000
    no_auth: Annotated[
        bool,
        Option("--no-auth", help="Let anyone who can reach the server use it without an API key."),
    ] = False
    deadline: Annotated[
        float,
        Field(gt=0, le=86_400),
        Option(metavar="SECONDS", help="The time limit for answering one request."),
    ] = 60
    store: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            envvar="CAPCRITIC_STORE",
            help="The folder in which reference sets are stored. Default: ~/.local/share/capcritic.",
        ),
    ] = None
    redis: Annotated[
        str | None,
        Option(metavar="URL", envvar="CAPCRITIC_REDIS", help="Store reference sets in this Redis, not in a folder."),
    ] = None
    max_sets: Annotated[
        int,
        Option(min=0, help="Clients may add reference sets until the store holds this many."),
    ] = 256
    workers: Annotated[
        int,
        Field(ge=1, le=256),
        Option(metavar="N", help="The number of server processes. Raise it to use several cores."),
    ] = 1
    ray: Annotated[
        str | None,
        Option(
            metavar="ADDRESS",
            help="Score in Ray actors: on the cluster at HOST:PORT, on this machine's cluster (`auto`), "
            "or on a private Ray that the server starts (`local`).",
        ),
    ] = None
    device: Device = "auto"
