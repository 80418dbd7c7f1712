"""Reads one or more systems' predictions, pairs them with the references, and checks that the right text was read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

from capcritic.common.console import excerpt
from capcritic.common.errors import SettingError
from capcritic.common.readers import CaptionData
from capcritic.common.readers.listing import visible_files
from capcritic.common.readers.options import ReadOptions
from capcritic.common.readers.rows import has_image_suffix
from capcritic.common.readers.source import CaptionSource, summarize_reference_counts
from capcritic.reward_server.evaluation.joining import References
from capcritic.reward_server.evaluation.leftovers import require_no_leftovers
from capcritic.reward_server.evaluation.pairing import Pair, Pairing, pair_predictions
from capcritic.reward_server.evaluation.sanity_checks import check_predictions
from capcritic.reward_server.evaluation.score_warnings import add_new_notes
from capcritic.reward_server.evaluation.sources import read_sources, read_sources_without_references
from capcritic.reward_server.sets.reading import with_kept_columns


@dataclass(frozen=True)
class PairedSystems:
    """The predictions of several systems paired with their references, and a description of what was read."""

    pairs_by_system: list[list[Pair]]
    summary: str
    """One line that says which columns were read, and how many images and references they hold."""
    example: str
    """A few lines that show one image's predictions and one of its references."""


def read_and_pair_systems(
    systems: Sequence[CaptionData],
    references: CaptionData | None,
    *,
    reading: ReadOptions,
    prediction_columns: Sequence[str],
    kept_columns: Sequence[str],
    split: str | None,
    skip_unknown: bool,
    notes: list[str],
) -> PairedSystems:
    """Reads the systems and the references, and pairs them. Warnings for the user are appended to `notes`.

    `kept_columns` are the columns of the references that the metrics ask for. If `references` is None, the images and
    those columns come from the first system.
    """
    system_readings = []
    for system_reading in _reading_per_system(reading, prediction_columns, len(systems)):
        system_readings.append(with_kept_columns(system_reading, kept_columns, are_required=True))
    reference_reading = with_kept_columns(reading, kept_columns, are_required=True)

    if references is None:
        sources, reference_source = read_sources_without_references(systems, system_readings)
    else:
        sources, reference_source = read_sources(systems, system_readings, references, reference_reading)
    for source in [*sources, reference_source]:
        add_new_notes(notes, source.notes)

    shared_references = References(reference_source, kept_columns)
    pairings = [pair_predictions(source, shared_references, split, skip_unknown, notes) for source in sources]

    for source, system_reading, pairing in zip(sources, system_readings, pairings, strict=True):
        require_no_leftovers(pairing.pairs, source)
        column_was_named = bool(system_reading.prediction_column)
        add_new_notes(notes, check_predictions(pairing.pairs, source, reference_source, column_was_named))

    pairs_by_system = [pairing.pairs for pairing in pairings]
    if references is None:
        add_new_notes(notes, _uncaptioned_photo_notes(systems[0], len(sources[0].table)))
    return PairedSystems(
        pairs_by_system=pairs_by_system,
        summary=_format_summary(sources, None if references is None else reference_source, pairings),
        example=_format_example(pairs_by_system),
    )


def _uncaptioned_photo_notes(system: CaptionData, caption_count: int) -> list[str]:
    """Returns a note if the predictions are a folder with more photos than captions. No references would show that."""
    if not isinstance(system, str | PathLike) or not Path(system).is_dir():
        return []
    photo_count = sum(bool(has_image_suffix(file.suffix.lower())) for file in visible_files(Path(system)))
    if photo_count <= caption_count:
        return []
    return [f"{system} has {photo_count:,} photos, and only {caption_count:,} have a caption and are scored."]


def _reading_per_system(
    reading: ReadOptions, prediction_columns: Sequence[str], system_count: int
) -> list[ReadOptions]:
    if len(prediction_columns) > system_count:
        raise SettingError("Give --prediction-column once for all systems, or once for each.")
    if len(prediction_columns) > 1:
        return [replace(reading, prediction_column=column) for column in prediction_columns]
    # A single column is already in `reading`, and applies to every system.
    return [reading] * system_count


def _format_summary(
    sources: Sequence[CaptionSource], reference_source: CaptionSource | None, pairings: Sequence[Pairing]
) -> str:
    predictions = []
    for source, pairing in zip(sources, pairings, strict=True):
        predictions.append(source.describe(pairing.join.prediction_key))

    if reference_source is None:
        return f"Read {' and '.join(predictions)}: {len(pairings[0].pairs):,} image(s), with no references."

    references = reference_source.describe(pairings[0].join.reference_key)
    counts = summarize_reference_counts([pair.references.captions for pair in pairings[0].pairs])
    return f"Read {' and '.join(predictions)} against {references}: {counts}."


def _format_example(pairs_by_system: Sequence[Sequence[Pair]]) -> str:
    """Returns lines that show the first image as it is scored: each system's prediction, and one reference."""
    first_pair = pairs_by_system[0][0]
    image = first_pair.references
    lines = [f"As scored, for image {first_pair.image_id!r:.80}:"]

    for number, pairs in enumerate(pairs_by_system, start=1):
        label = f"system {number}" if len(pairs_by_system) > 1 else "prediction"
        for pair in pairs:
            if pair.references is image:
                lines.append(f"  {label:10}  {excerpt(pair.candidate)}")

    if image.captions:
        lines.append(f"  {'reference':10}  {excerpt(image.captions[0])}")
    return "\n".join(lines)
