"""Runs a captioning job: lists the photos, leaves out those that are done, and writes each batch's captions."""

import os
from collections.abc import Generator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from capcritic.common.console import progress, say
from capcritic.common.errors import DataError, needs_extra
from capcritic.common.readers.listing import visible_files
from capcritic.embedder.images.files import find_image_files
from capcritic.embedder.questions.models import CONNECTION_KEYS
from capcritic.services.captioning.batches import BatchCaptioner
from capcritic.services.captioning.printing import PrintedLines, printed_json
from capcritic.services.captioning.results import BatchResult, Output
from capcritic.services.captioning.sidecars import Sidecars
from capcritic.services.captioning.table_file import table_file
from capcritic.services.options import CaptionOptions

_SERVER_BATCH_SIZE = 16
# A job that is resumed must repeat these options, since they change the captions.
_SHAPING_OPTIONS = {"prompt", "max_length", "beam", "best_of", "temperature", "seed", "rewards"}


class _ModelFacts(NamedTuple):
    """What a job must know of its model before it loads any weights."""

    identity: str
    """What tells the model from any other, so that one file never has the captions of two."""
    default_batch_size: int
    feature_suffixes: Sequence[str] = ()
    """The suffixes of the files that the model takes in place of photos, if it was trained on precomputed features."""


def caption_photos(options: CaptionOptions) -> None:
    """Captions each photo that has no caption in the output yet.

    A photo that cannot be captioned is reported and skipped, and `DataError` is raised after the others are written.
    """
    model = _model_facts(options)
    paths = _list_inputs(options.images, model.feature_suffixes)

    with _open_output(options, _settings_to_repeat(options, model)) as output:
        remaining = output.remaining(paths)
        if len(remaining) < len(paths):
            say(f"{len(paths) - len(remaining):,} of {len(paths):,} images have a caption already, which is kept.")

        batch_size = options.batch_size or model.default_batch_size
        batches = [remaining[start : start + batch_size] for start in range(0, len(remaining), batch_size)]
        failure_count = 0
        cut_off_count = 0
        with (
            progress("Captioning", len(paths), done=len(paths) - len(remaining)) as advance,
            closing(_caption_batches(options, batches, remaining)) as results,
        ):
            for result in results:
                output.write(result.captions)
                for failure in result.failures:
                    say(failure)
                failure_count += len(result.failures)
                cut_off_count += sum(caption.cut_off for caption in result.captions)
                advance(len(result.captions) + len(result.failures), "")

    if cut_off_count:
        say(f"{cut_off_count:,} of {len(remaining):,} captions were cut off. --max-length raises the limit.")
    if failure_count:
        verb = "captioned" if options.uses_server else "read"
        raise DataError(f"{failure_count:,} of {len(paths):,} images could not be {verb}.")


def _caption_batches(
    options: CaptionOptions, batches: list[list[str]], all_paths: list[str]
) -> Generator[BatchResult, None, None]:
    if not batches:
        return
    if options.ray:
        with needs_extra("train"):
            from capcritic.services.captioning.on_ray import caption_on_ray

        yield from caption_on_ray(options, batches)
        return

    captioner = BatchCaptioner(options, all_paths)
    for batch in batches:
        yield captioner.caption(batch)


def _settings_to_repeat(options: CaptionOptions, model: _ModelFacts) -> dict[str, Any]:
    """Returns all that shapes the captions. How a judge's server is reached does not."""
    overrides = []
    for override in options.overrides or ():
        setting, _, _ = override.partition("=")
        if setting.rpartition(".")[2].strip() not in CONNECTION_KEYS:
            overrides.append(override)
    return {"captioner": model.identity, **options.model_dump(mode="json", include=_SHAPING_OPTIONS), "set": overrides}


def _open_output(options: CaptionOptions, settings: dict[str, Any]) -> AbstractContextManager[Output]:
    if options.out:
        return table_file(options.out, settings, options.is_scored)
    if options.sidecar:
        return nullcontext(Sidecars(options.sidecar))
    return printed_json() if options.as_json else nullcontext(PrintedLines())


def _model_facts(options: CaptionOptions) -> _ModelFacts:
    if options.uses_server:
        with needs_extra("judge"):
            from capcritic.services.captioning.server_model import server_model_name

        return _ModelFacts(server_model_name(options), _SERVER_BATCH_SIZE)

    with needs_extra("train"):
        import torch

        from capcritic.embedder.devices import has_gpu
        from capcritic.embedder.images.precomputed import NUMPY_SUFFIXES
        from capcritic.learner.data.features import encoder_batch_size
        from capcritic.learner.saved_model import find_model, is_transformers_model, read_card

    batch_size = encoder_batch_size(torch.device("cuda" if options.device.lower() != "cpu" and has_gpu() else "cpu"))
    path = Path(options.captioner)
    if is_transformers_model(options.captioner):
        name = str(path.resolve()) if path.exists() else options.captioner
        return _ModelFacts(name, batch_size)

    # A saved model is known by its weights, so a job notices that its run has trained on, and not that it has moved.
    card = read_card(find_model(path))
    identity = _weights_name(card.digests) or str(path.resolve())
    takes_features = card.model.sources[0] in card.precomputed
    return _ModelFacts(identity, batch_size, tuple(NUMPY_SUFFIXES) if takes_features else ())


def _weights_name(digests: dict[str, str]) -> str:
    """Returns a short name for a saved model's weights. It is empty for the models of early releases."""
    return "-".join(digest[:12] for digest in digests.values())


def _list_inputs(targets: Sequence[Path], feature_suffixes: Sequence[str]) -> list[str]:
    """Returns each photo or feature file once. They are strings, which take a third of the memory of paths."""
    paths_by_absolute: dict[str, str] = {}
    for target in targets:
        for path in map(str, _list_target(target, feature_suffixes)):
            paths_by_absolute.setdefault(os.path.abspath(path), path)  # noqa: PTH100
    return list(paths_by_absolute.values())


def _list_target(target: Path, feature_suffixes: Sequence[str]) -> list[Path]:
    """Returns the photos or feature files in a folder, or `target` itself if it is a file."""
    if not target.exists():
        raise DataError(f"{target} does not exist.")
    if not target.is_dir():
        return [target]

    if feature_suffixes:
        feature_files = [path for path in visible_files(target) if path.suffix.lower() in feature_suffixes]
        if not feature_files:
            raise DataError(f"{target} holds no .npy or .npz features, which this model takes.")
        return feature_files

    photos = find_image_files(target)
    if not photos:
        raise DataError(f"{target} holds no images.")
    return photos
