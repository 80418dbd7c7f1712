"""The command line. Each command imports its work when it runs, so that `--help` is quick and needs no extra."""

import atexit
import gc
import io
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import capcritic
from capcritic.common.console import say, show
from capcritic.common.errors import CapcriticError, needs_extra
from capcritic.common.settings import overridden
from capcritic.services.cli import cluster as cluster_commands
from capcritic.services.cli import options
from capcritic.services.cluster import secret_files

if TYPE_CHECKING:
    from capcritic.common.readers.options import Reading
    from capcritic.reward_server.evaluation.evaluator import Evaluator
    from capcritic.services.cluster.joining import Cluster

app = typer.Typer(
    help="Score image captions, serve caption rewards, and train captioners with reinforcement learning.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"capcritic {capcritic.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


@app.command(context_settings={"allow_extra_args": True})
def evaluate(
    context: typer.Context,
    predictions: Annotated[Path, typer.Argument(help="One caption per image, such as a COCO results file.")],
    references: options.References,
    metrics: options.Metrics = None,
    tokenizer: options.Tokenizer = "auto",
    split: options.SplitName = None,
    idf: options.Idf = None,
    skip_unknown: options.SkipUnknown = False,
    settings: options.Overrides = None,
    images: options.Images = None,
    device: options.Device = "auto",
    as_json: options.AsJson = False,
    per_image: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write each image's scores to a .csv, .tsv, .json or .jsonl.")
    ] = None,
    id_column: options.IdColumn = None,
    photo_column: options.PhotoColumn = None,
    prediction_column: options.PredictionColumn = None,
    reference_column: options.ReferenceColumn = None,
    reference_separator: options.ReferenceSeparator = None,
    encoding: options.Encoding = None,
    extract: options.Extract = "auto",
) -> None:
    """Score captions as pycocoevalcap does, without Java. Several files of references may follow, line by line."""
    from capcritic.services.cli.evaluating import evaluate_files
    from capcritic.services.cli.per_image import require_writable

    # In `--metrics bleu cider`, the parser sees the second name as one more file.
    files = [references, *(Path(each) for each in context.args if not metrics or Path(each).is_file())]
    metrics = metrics and [*metrics, *(each for each in context.args if Path(each) not in files)]
    if per_image:
        require_writable(per_image, (predictions, *files, idf))
    evaluate_files(_evaluator(context, metrics or None), predictions, files, as_json, per_image)


@app.command(context_settings={"allow_extra_args": True})
def compare(
    context: typer.Context,
    a: Annotated[Path, typer.Argument(help="The baseline's predictions.")],
    b: Annotated[Path, typer.Argument(help="The other system's.")],
    references: options.References,
    metrics: options.Metrics = None,
    tokenizer: options.Tokenizer = "auto",
    split: options.SplitName = None,
    idf: options.Idf = None,
    skip_unknown: options.SkipUnknown = False,
    settings: options.Overrides = None,
    images: options.Images = None,
    device: options.Device = "auto",
    as_json: options.AsJson = False,
    resamples: Annotated[int, typer.Option(min=100, max=1_000_000, help="How often the images are redrawn.")] = 1000,
    seed: Annotated[int, typer.Option(min=0, help="Of the redrawing.")] = 0,
    more_references: options.MoreReferences = None,
    id_column: options.IdColumn = None,
    photo_column: options.PhotoColumn = None,
    prediction_column: options.PredictionColumns = None,
    reference_column: options.ReferenceColumn = None,
    reference_separator: options.ReferenceSeparator = None,
    encoding: options.Encoding = None,
    extract: options.Extract = "auto",
) -> None:
    """Tell whether B's captions score differently from A's, by a paired bootstrap."""
    from capcritic.services.cli.evaluating import compare_files

    if context.args and not metrics:
        context.fail(f"Got unexpected extra argument(s): {' '.join(context.args)}")
    evaluator = _evaluator(context, [*metrics, *context.args] if metrics else None)
    files = [references, *(more_references or ())]
    compare_files(evaluator, (a, b), files, prediction_column or [], as_json, resamples, seed)


def _evaluator(context: typer.Context, metrics: list[str] | None) -> "Evaluator":
    from capcritic.reward_server.evaluation.evaluator import Evaluator

    given = {name: context.params[name] for name in ("device", "tokenizer", "split", "idf", "skip_unknown", "images")}
    return Evaluator.of(metrics, overridden({}, context.params["settings"] or ()), reading=_reading(context), **given)


def _reading(context: typer.Context) -> "Reading":
    """From those of the command's options that say how captions are read."""
    from capcritic.common.readers.options import Reading, ReadingKeywords

    return Reading.of(
        **{name: context.params[name] for name in ReadingKeywords.__optional_keys__ & context.params.keys()}
    )


def _cluster_at(address: str | None, for_learners: bool = False) -> "Cluster | None":
    if address is None or address.lower() == "local":
        return None
    with needs_extra("train"):
        from capcritic.services.cluster.supervisor import joined_cluster

    return joined_cluster(address, for_learners)


@app.command()
def train(
    context: typer.Context,
    data: Annotated[
        Path | None, typer.Argument(help="A caption file or a data set's folder. Left out: the built-in sample.")
    ] = None,
    *,
    out: Annotated[Path, typer.Option(metavar="RUN", help="The run's folder. The same command resumes it.")],
    val: Annotated[Path | None, typer.Option(metavar="FILE", help="Validation captions, if DATA has none.")] = None,
    test: Annotated[Path | None, typer.Option(metavar="FILE", help="Test captions, if DATA has none.")] = None,
    images: options.Images = None,
    features: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Train on precomputed features (.npy, .npz, HDF5, TSV).")
    ] = None,
    objects: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Precomputed features for the object stream, in those formats.")
    ] = None,
    recipe: Annotated[
        str | None,
        typer.Option(
            metavar="NAME|FILE",
            help="A file, flickr8k, td-fc, td-att, sc-rank, sc-rank-cpu, sample, pretrained. Default: fitted to DATA.",
        ),
    ] = None,
    settings: options.Overrides = None,
    start: Annotated[
        Path | None,
        typer.Option("--from", metavar="RUN", help="Skip XE, and start RL from a run's best model or a model folder."),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="ID[@REVISION]|FOLDER",
            help="Fine-tune this transformers captioner: VisionEncoderDecoder, BLIP, GIT.",
        ),
    ] = None,
    skip_xe: Annotated[bool, typer.Option("--skip-xe", help="Take that model straight to RL.")] = False,
    freeze_encoder: Annotated[
        bool, typer.Option("--freeze-encoder", help="Leave the image encoder as it is, and cache its outputs.")
    ] = False,
    accumulate: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Add up each batch's gradient from N parts, to save memory.")
    ] = None,
    more_rewards: Annotated[
        list[str] | None,
        typer.Option(
            "--reward", metavar="NAME[=WEIGHT]", help="Mix in one of our rewards, or your my_module:function."
        ),
    ] = None,
    device: options.Device = "auto",
    backend: Annotated[
        str, typer.Option("--rewards", metavar="ray|inline|URL", help="Score in Ray actors, here, or by `serve`.")
    ] = "ray",
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Use the cluster at HOST:PORT, or `auto` for this machine's.")
    ] = None,
    learners: Annotated[
        int | None, typer.Option(min=1, max=4096, help="Share each batch among this many, with a GPU each if any.")
    ] = None,
    reward_actors: options.RewardActors = None,
    embedding_replicas: options.EmbeddingReplicas = 1,
    embedding_cache_mib: options.EmbeddingCache = 2048,
    cache: Annotated[
        Path | None,
        typer.Option(envvar="CAPCRITIC_CACHE", help="Where image features are kept. Default: ~/.cache/capcritic."),
    ] = None,
    id_column: options.IdColumn = None,
    photo_column: options.PhotoColumn = None,
    reference_column: options.ReferenceColumn = None,
    reference_separator: options.ReferenceSeparator = None,
    encoding: options.Encoding = None,
    extract: options.Extract = "auto",
) -> None:
    """Train a captioner with cross-entropy (XE), then with REINFORCE, and score both."""
    try:
        secret_files.use_secrets()
        given: dict[str, Any] = context.params | {"ray": _cluster_at(ray, for_learners=bool(learners))}
        show(repr(capcritic.train(**{name: value for name, value in given.items() if value is not None})))
    except KeyboardInterrupt:
        say("Stopped. The same command goes on from here.")
        raise typer.Exit(130) from None


@app.command()
def serve(
    context: typer.Context,
    references: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The default reference set, in any format that is read.")
    ] = None,
    split: Annotated[str | None, typer.Option(metavar="S", help="Take only this split of it.")] = None,
    tokenizer: options.Tokenizer = "auto",
    rewards: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME,...", help="Those with a model, and your my_module:Class. The rest are always served."
        ),
    ] = None,
    settings: options.Overrides = None,
    host: Annotated[str, typer.Option(help="Beyond loopback, set CAPCRITIC_API_KEY or give --no-auth.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    no_auth: Annotated[bool, typer.Option("--no-auth", help="Let anyone who reaches the server use it.")] = False,
    deadline: Annotated[float, typer.Option(metavar="SECONDS", help="The longest that a request may take.")] = 60,
    store: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", envvar="CAPCRITIC_STORE", help="Where sets are kept. Default: ~/.local/share/capcritic."
        ),
    ] = None,
    redis: Annotated[
        str | None,
        typer.Option(metavar="URL", envvar="CAPCRITIC_REDIS", help="Keep sets and sentence vectors in this Redis."),
    ] = None,
    max_sets: Annotated[int, typer.Option(min=0, help="How many sets clients may fill the store to.")] = 256,
    ray: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Score on the cluster at HOST:PORT or `auto`, or on a `local` Ray."),
    ] = None,
    reward_actors: options.RewardActors = None,
    embedding_replicas: options.EmbeddingReplicas = 1,
    embedding_cache_mib: options.EmbeddingCache = 2048,
    device: options.Device = "auto",
    id_column: options.IdColumn = None,
    photo_column: options.PhotoColumn = None,
    reference_column: options.ReferenceColumn = None,
    reference_separator: options.ReferenceSeparator = None,
    encoding: options.Encoding = None,
    extract: options.Extract = "auto",
) -> None:
    """Serve caption rewards over HTTP, to any trainer."""
    if not 0 < deadline <= 86_400:
        raise typer.BadParameter("It must be above 0, and a day at most.", param_hint="--deadline")
    secret_files.use_secrets()
    try:
        cluster = _cluster_at(ray)
    except KeyboardInterrupt:
        return
    with needs_extra("serve"):
        from capcritic.services.serve.pool import PoolOptions
        from capcritic.services.serve.server import ServeCommand, serve

    store = store or Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share") / "capcritic"
    scoring = (references, split, _reading(context), tokenizer, rewards or (), settings or ())
    redis = secret_files.with_redis_password(redis)
    pool = PoolOptions(bool(ray), cluster, reward_actors, device, embedding_replicas, embedding_cache_mib)
    serve(ServeCommand(*scoring, host, port, no_auth, deadline, store, redis, max_sets, pool))


@app.command()
def caption(
    run: Annotated[Path, typer.Argument(help="A run (its best model is used) or a model folder.")],
    images: Annotated[
        list[Path], typer.Argument(help="Photos, or folders of them; .npy or .npz files for a model of --features.")
    ],
    objects: Annotated[
        Path | None, typer.Option(metavar="PATH", help="The images' objects, for a two-stream model of --objects.")
    ] = None,
    beam: Annotated[int | None, typer.Option(help="Beam width; 1 is greedy. Default: as in training.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list in COCO's results format.")] = False,
    device: options.Device = "auto",
) -> None:
    """Caption photos with a trained model."""
    with needs_extra("train"):
        from capcritic.services.cli.captioning import caption_photos

    caption_photos(run, images, objects, beam, as_json, device)


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(help="One run, or several to compare. They may be unfinished.")],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Default: RUN/report.html, or for several, ./report.html.")
    ] = None,
) -> None:
    """Write one self-contained HTML page of what runs did."""
    with needs_extra("train"):
        from capcritic.services.report.writing import write_report

    show(str(write_report(runs, out)))


@app.command()
def gpu_check(device: Annotated[str, typer.Option(help="cuda, cuda:N or cpu.")] = "cuda") -> None:
    """Check decoding and both training steps on a GPU, with no data and no download."""
    with needs_extra("train"):
        from capcritic.learner.device_check import check_device

    raise typer.Exit(0 if check_device(device) else 1)


app.add_typer(cluster_commands.app)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A word that the terminal cannot show must not lose the results.
        sys.stdout.reconfigure(errors="backslashreplace")
    if sys.argv[1:2] in (["evaluate"], ["compare"]):
        # These are brief and make no cycles. Looking for some, on the way and at exit, would be a third of their time.
        gc.disable()
        atexit.register(gc.freeze)
    try:
        app()
    except CapcriticError as error:
        say(f"Error: {error}")
        sys.exit(1)
