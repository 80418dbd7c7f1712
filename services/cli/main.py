"""The command line. Each command imports its work when it runs, so that `--help` is quick and needs no extra."""

import atexit
import gc
import io
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.models import ParameterInfo

import capcritic
from capcritic.common.console import print_result, say
from capcritic.common.errors import CapcriticError, needs_extra
from capcritic.common.settings import Settings, validate_settings
from capcritic.services.cli import cluster as cluster_commands
from capcritic.services.cli.help_page import SectionedCommand
from capcritic.services.cluster import secret_files
from capcritic.services.options import AuditOptions, CaptionOptions, EvaluateOptions, ServeOptions, TrainOptions

_References = Annotated[
    Path | None,
    typer.Argument(
        help="The reference captions: a file or a data set's folder. Leave them out if no metric needs them."
    ),
]
_METRIC_NAMES = re.compile(r"[\w,;@-]+|.+:\w+")
_INTERRUPTED_STATUS = 130  # What a shell reports for a command that Ctrl-C ends.

app = typer.Typer(
    help="Score image captions, serve caption rewards, and train captioners with reinforcement learning.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"capcritic {capcritic.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def _flag_parameters(options_class: type[Settings]) -> list[Parameter]:
    """Returns a keyword parameter, annotated as typer expects, for each field that has an `Option` or an `Argument`."""
    parameters = []
    for name, field in options_class.model_fields.items():
        default = Parameter.empty if field.is_required() else field.default
        for info in field.metadata:
            if isinstance(info, ParameterInfo):
                annotation = Annotated[field.annotation, info]  # type: ignore[name-defined]
                parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation))
    return parameters


def _with_options(command: Callable[..., None]) -> Callable[..., None]:
    """Decorates a command whose first parameter is a class of options, so that the fields of that class are flags."""
    options_parameter, *other_parameters = signature(command).parameters.values()
    options_class: type[Settings] = options_parameter.annotation
    flags = _flag_parameters(options_class)

    @wraps(command)
    def call(**arguments: Any) -> None:
        flag_values = {}
        for flag in flags:
            flag_values[flag.name] = arguments.pop(flag.name)
        command(validate_settings(options_class, flag_values, "the command"), **arguments)

    # typer builds the command line from the signature and the annotations.
    parameters = [*other_parameters, *flags]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    vars(call)["__signature__"] = Signature(parameters)
    return call


def _is_a_metric_name(argument: str) -> bool:
    return bool(_METRIC_NAMES.fullmatch(argument)) and not Path(argument).exists()


@app.command(cls=SectionedCommand, context_settings={"allow_extra_args": True})
@_with_options
def evaluate(
    options: EvaluateOptions,
    context: typer.Context,
    predictions: Annotated[Path, typer.Argument(help="A file with one caption per image, such as COCO results.")],
    references: _References = None,
    per_image: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write each image's scores to a .csv, .tsv, .json or .jsonl file."),
    ] = None,
) -> None:
    """Score captions as pycocoevalcap does, without Java.

    If each reference file has one caption per line, you can give several, and their lines are matched in order.
    """
    from capcritic.services.cli.evaluating import evaluate_files

    # In `--metrics bleu cider`, the parser sees the second name as one more file.
    metric_names = []
    reference_files = []
    for argument in [str(references), *context.args] if references else []:
        if options.metrics and _is_a_metric_name(argument):
            metric_names.append(argument)
        else:
            reference_files.append(Path(argument))

    evaluate_files(options, metric_names, predictions, reference_files, per_image)


@app.command(cls=SectionedCommand)
@_with_options
def compare(
    options: EvaluateOptions,
    files: Annotated[
        list[str],
        typer.Argument(
            metavar="A B [C...] [REFERENCES]",
            help="Each system's predictions, with the baseline first, and then the references. Or two run folders.",
        ),
    ],
    resamples: Annotated[
        int | None,
        typer.Option(
            min=100, max=1_000_000, help="The number of bootstrap resamples. Default: 1,000, or more for many systems."
        ),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="The random seed of the bootstrap.")] = 0,
    more_references: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="A further file of references, with one caption per line.")
    ] = None,
    system_column: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Read all systems from one file, in which this column names the system."),
    ] = None,
    no_references: Annotated[
        bool, typer.Option("--no-references", help="Take every file for a system, as metrics such as fact_check allow.")
    ] = False,
) -> None:
    """Score several systems, and test which of them differ.

    Each system is tested against the first, by a paired bootstrap.
    """
    from capcritic.services.cli.evaluating import compare_files

    # In `--metrics bleu cider`, the parser sees the second name as one more file.
    metric_names = []
    paths = []
    for argument in files:
        if options.metrics and _is_a_metric_name(argument):
            metric_names.append(argument)
        else:
            paths.append(Path(argument))

    if paths and all((path / "run.json").is_file() for path in paths):
        with needs_extra("train"):
            from capcritic.services.cli.comparing_runs import compare_run_folders

        compare_run_folders(options, paths, resamples, seed)
        return

    # With no more files than a comparison needs systems, none of them can be the references.
    if no_references or len(paths) == (1 if system_column else 2):
        prediction_files = paths
        reference_files = more_references or []
    else:
        prediction_files = paths[:-1]
        reference_files = paths[-1:] + (more_references or [])
    compare_files(options, metric_names, prediction_files, reference_files, resamples, seed, system_column)


def _join_cluster(address: str | None, for_learners: bool = False) -> Any:
    """Joins the cluster that `--ray` names and returns it, or returns None if it names no cluster."""
    secret_files.load_secrets_into_environment()
    if address is None or address.lower() == "local":
        return None
    with needs_extra("train"):
        from capcritic.services.cluster.supervisor import join_cluster_under_supervisor

    return join_cluster_under_supervisor(address, for_learners)


@contextmanager
def _resumable(can_resume: bool = True) -> Iterator[None]:
    """Ends the command quietly on Ctrl-C, and says how to go on."""
    try:
        yield
    except KeyboardInterrupt:
        if can_resume:
            say("Stopped. To resume, run the same command again.")
        raise typer.Exit(_INTERRUPTED_STATUS) from None


@app.command(cls=SectionedCommand)
@_with_options
def train(options: TrainOptions) -> None:
    """Train a captioner, and score it.

    Training has two stages: cross-entropy (XE), and then reinforcement learning (RL).
    """
    if options.dry_run:
        _print_dry_run(options)
        return

    with _resumable():
        keywords = dict(options)
        keywords["cluster"] = _join_cluster(options.ray, for_learners=bool(options.learners))
        print_result(repr(capcritic.train(**keywords)))


def _print_dry_run(options: TrainOptions) -> None:
    # Standard output must hold only the TOML, even if a library or the user's reward prints something.
    with redirect_stdout(sys.stderr):
        result = capcritic.train(**dict(options))
    # TOML is UTF-8, whatever the terminal's encoding is.
    typer.echo(repr(result).encode("utf-8"), nl=False)


@app.command(cls=SectionedCommand)
@_with_options
def serve(options: ServeOptions) -> None:
    """Serve caption rewards over HTTP, to any trainer."""
    try:
        cluster = _join_cluster(options.ray)
    except KeyboardInterrupt:
        return
    with needs_extra("serve"):
        from capcritic.services.serve import server

    server.serve(options.model_copy(update={"cluster": cluster}))


@app.command(cls=SectionedCommand)
@_with_options
def caption(options: CaptionOptions) -> None:
    """Caption photos with a trained model, a model from the hub, or a server."""
    with needs_extra("judge" if options.uses_server else "train"):
        from capcritic.services.captioning.job import caption_photos

    with _resumable(bool(options.out or options.sidecar)):
        caption_photos(options)


@app.command(cls=SectionedCommand)
@_with_options
def audit(options: AuditOptions) -> None:
    """Find the worst captions of a data set.

    Each caption is scored against its photo, and checked for being empty, cut off, looping, a refusal, a duplicate or
    in another language. The data set is never changed.
    """
    with needs_extra("models"):
        from capcritic.services.audit import job

        print_result(job.audit(options))


@app.command()
def export(
    run: Annotated[
        Path,
        typer.Argument(
            help="A model folder that was trained with --model, or such a run, whose best model is then used."
        ),
    ],
    out: Annotated[Path, typer.Argument(help="The new folder to write the model to.")],
) -> None:
    """Write a fine-tuned model in transformers' own format.

    Any LoRA adapter is merged in, so that transformers loads the model without capcritic.
    """
    with needs_extra("train"):
        from capcritic.learner.saved_model import export_for_transformers

    export_for_transformers(run, out)
    print_result(str(out))


@app.command()
def scenes(
    out: Annotated[Path, typer.Argument(help="The new folder to write the scenes to.")],
    count: Annotated[int, typer.Option(min=10, max=100_000, help="The number of scenes.")] = 3000,
) -> None:
    """Draw scenes of shapes with long descriptions, to try training on long captions.

    Each scene's objects are listed, so the reward chair can count invented and missed objects exactly.
    """
    with needs_extra("train"):
        from capcritic.services.train.long_scenes import write_long_scenes

    print_result(str(write_long_scenes(out, count)))


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(help="One run folder, or several to compare. They may be unfinished.")],
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="The page to write. Default: RUN/report.html, or ./report.html for several runs."
        ),
    ] = None,
) -> None:
    """Write an HTML report of one or more training runs."""
    with needs_extra("train"):
        from capcritic.services.report.writing import write_report

    print_result(str(write_report(runs, out)))


@app.command()
def gpu_check(device: Annotated[str, typer.Option(help="The GPU to check: cuda or cuda:N.")] = "cuda") -> None:
    """Check that decoding and training work on a GPU.

    The check needs no data, and downloads nothing.
    """
    with needs_extra("train"):
        from capcritic.learner.device_check import check_device

    raise typer.Exit(0 if check_device(device) else 1)


app.add_typer(cluster_commands.app)


def main() -> None:
    """Runs the `capcritic` command, and prints any error of ours as a message with no traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A word that the terminal cannot show must not lose the results.
        sys.stdout.reconfigure(errors="backslashreplace")

    if sys.argv[1:2] in (["evaluate"], ["compare"]):
        # These commands are brief and make no reference cycles. Garbage collection, while they run and at exit, would
        # take a third of their time.
        gc.disable()
        atexit.register(gc.freeze)

    try:
        app()
    except CapcriticError as error:
        say(f"Error: {error}")
        sys.exit(1)
