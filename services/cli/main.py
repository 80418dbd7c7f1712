"""The command line. Each command imports its work when it runs, so that `--help` is quick and needs no extra."""

import atexit
import gc
import io
import re
import sys
from collections.abc import Callable
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.models import ParameterInfo

import capcritic
from capcritic.common.console import say, show
from capcritic.common.errors import CapcriticError, needs_extra
from capcritic.common.settings import Settings, validated
from capcritic.services.cli import cluster as cluster_commands
from capcritic.services.cluster import secret_files
from capcritic.services.options import Device, EvaluateOptions, ServeOptions, TrainOptions

_References = Annotated[Path, typer.Argument(help="A caption file or a data set's folder, in any format that is read.")]
_looks_like_a_metric = re.compile(r"[\w,;@-]+|.+:\w+").fullmatch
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


def _with_options(command: Callable[..., None]) -> Callable[..., None]:
    """The fields of the command's first parameter become its flags."""
    first, *own = signature(command).parameters.values()
    kind: type[Settings] = first.annotation
    flags = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=field.default, annotation=Annotated[field.annotation, info])
        for name, field in kind.model_fields.items()
        for info in field.metadata
        if isinstance(info, ParameterInfo)
    ]
    flags = [each.replace(default=each.empty) if kind.model_fields[each.name].is_required() else each for each in flags]

    @wraps(command)
    def call(**given: Any) -> None:
        command(validated(kind, {each.name: given.pop(each.name) for each in flags}, "the command"), **given)

    call.__annotations__ = {each.name: each.annotation for each in (*own, *flags)}
    vars(call)["__signature__"] = Signature([*own, *flags])
    return call


@app.command(context_settings={"allow_extra_args": True})
@_with_options
def evaluate(
    options: EvaluateOptions,
    context: typer.Context,
    predictions: Annotated[Path, typer.Argument(help="One caption per image, such as a COCO results file.")],
    references: _References,
    per_image: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write each image's scores to a .csv, .tsv, .json or .jsonl.")
    ] = None,
) -> None:
    """Score captions as pycocoevalcap does, without Java. Several files of references may follow, line by line."""
    from capcritic.services.cli.evaluating import evaluate_files

    # In `--metrics bleu cider`, the parser sees the second name as one more file.
    names = [each for each in context.args if options.metrics and not Path(each).is_file()]
    files = [references, *(Path(each) for each in context.args if each not in names)]
    evaluate_files(options, names, predictions, files, per_image)


@app.command()
@_with_options
def compare(
    options: EvaluateOptions,
    files: Annotated[
        list[str], typer.Argument(metavar="A B [C...] REFERENCES", help="Systems' predictions, the baseline's first.")
    ],
    resamples: Annotated[
        int | None,
        typer.Option(
            min=100, max=1_000_000, help="How often the images are redrawn. Default: 1,000, or more for many systems."
        ),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Of the redrawing.")] = 0,
    more_references: Annotated[list[Path] | None, typer.Option(metavar="FILE", help="Another, line by line.")] = None,
    system_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="Take all systems from one file, by their names in this column.")
    ] = None,
) -> None:
    """Put systems in one table, and tell by a paired bootstrap which score differently from the first."""
    from capcritic.services.cli.evaluating import compare_files

    # In `--metrics bleu cider`, the parser sees the second name as one more file.
    names = [each for each in files if options.metrics and _looks_like_a_metric(each) and not Path(each).exists()]
    paths = [Path(each) for each in files if each not in names]
    compare_files(options, names, paths[:-1], [*paths[-1:], *(more_references or ())], resamples, seed, system_column)


def _cluster_at(address: str | None, for_learners: bool = False) -> Any:
    secret_files.use_secrets()
    if address is None or address.lower() == "local":
        return None
    with needs_extra("train"):
        from capcritic.services.cluster.supervisor import joined_cluster

    return joined_cluster(address, for_learners)


@app.command()
@_with_options
def train(options: TrainOptions) -> None:
    """Train a captioner with cross-entropy (XE), then with REINFORCE, and score both."""
    try:
        given = dict(options) | {"cluster": _cluster_at(options.ray, for_learners=bool(options.learners))}
        show(repr(capcritic.train(**given)))
    except KeyboardInterrupt:
        say("Stopped. The same command goes on from here.")
        raise typer.Exit(130) from None


@app.command()
@_with_options
def serve(options: ServeOptions) -> None:
    """Serve caption rewards over HTTP, to any trainer."""
    try:
        cluster = _cluster_at(options.ray)
    except KeyboardInterrupt:
        return
    with needs_extra("serve"):
        from capcritic.services.serve import server

    server.serve(options.model_copy(update={"cluster": cluster}))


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
    device: Device = "auto",
) -> None:
    """Caption photos with a trained model."""
    with needs_extra("train"):
        from capcritic.services.cli.captioning import caption_photos

    caption_photos(run, images, objects, beam, as_json, device)


@app.command()
def export(
    run: Annotated[Path, typer.Argument(help="A run of --model (its best model is used) or a model folder.")],
    out: Annotated[Path, typer.Argument(help="A new folder.")],
) -> None:
    """Write a fine-tuned model with its adapter merged in, for transformers alone."""
    with needs_extra("train"):
        from capcritic.learner.saved_model import export_whole

    export_whole(run, out)
    show(str(out))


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
def gpu_check(device: Annotated[str, typer.Option(help="cuda or cuda:N.")] = "cuda") -> None:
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
