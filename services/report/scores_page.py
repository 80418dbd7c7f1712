"""Writes the HTML page of `evaluate --html` and `compare --html`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from capcritic.common.explanations import Explanation
from capcritic.common.tokenizer import tokenize
from capcritic.reward_server.evaluation.evaluator import PHOTO_CHECKING_METRICS, Evaluator
from capcritic.reward_server.evaluation.standings import Standings
from capcritic.services.report.exhibits import (
    GALLERY_GROUP_SIZE,
    MAX_REFERENCES_SHOWN,
    GalleryImage,
    Segments,
    caption_style_stats,
    split_at_spans,
    thumbnail,
)
from capcritic.services.report.inventions import Invention, most_often_invented
from capcritic.services.report.layout import Chart
from capcritic.services.report.rendering import write_page
from capcritic.services.report.scale import scale_score
from capcritic.services.report.tables import metric_heading, table_legend

HISTOGRAM_BINS = 20
# The gallery ranks images by the first of these that was computed.
PREFERRED_RANKING_METRICS = ("fact_check", "critic", "chair", "soft_match", "CIDEr")
# The folders at the start of a path. Pages get shared, so their warnings name only the file.
# A path is absolute or ends in a suffix, so the "black/white" of a quoted caption is left alone.
FOLDERS_IN_PATH = re.compile(
    r"""(?<![^\s'"(])(?:(?:[A-Za-z]:|~|\.\.?)?[/\\](?:\S*[/\\])?(?=\S)|[^\s'"(]*[/\\](?=[^\s/\\]+\.[A-Za-z]))"""
)


@dataclass(frozen=True)
class GalleryEntry:
    """One image of the gallery, with the unsupported words of its captions."""

    exhibit: GalleryImage
    segments: dict[str, Segments]
    """The segments of each system's caption. The dict is empty if no metric explains its scores."""


def write_scores_page(out: Path, standings: Standings, evaluator: Evaluator) -> None:
    """Writes a page with the table of scores, their histograms, the captions' style, and a gallery of examples."""
    scores_by_metric = {key: _image_scores(standings, key) for key in _main_metrics(standings.keys)}
    ranking_metric = _choose_ranking_metric(list(scores_by_metric))
    groups = _choose_gallery_images(scores_by_metric, ranking_metric)

    checks_photos = evaluator.explaining_metric in PHOTO_CHECKING_METRICS
    shown_images = sorted(set().union(*groups.values()))
    entries = _gallery_entries(standings, evaluator, shown_images, scores_by_metric[ranking_metric])
    gallery = {}
    for title, images in groups.items():
        gallery[title] = [entries[image] for image in images]

    charts = []
    for key, scores in scores_by_metric.items():
        charts.append(_histogram(f"{metric_heading(key)}, % of images", "score", scale_score(scores)))
    charts.append(_histogram("Length, % of captions", "words", _caption_lengths(standings, evaluator.tokenizer)))

    write_page(
        out,
        "scores.html",
        standings=standings,
        headings=[metric_heading(key) for key in standings.keys],
        legend=table_legend(standings),
        warnings=[FOLDERS_IN_PATH.sub("", warning) for warning in evaluator.notes],
        charts=charts,
        styles=_caption_styles(standings, evaluator.tokenizer),
        gallery=gallery,
        ranking_metric=metric_heading(ranking_metric),
        explaining_metric=evaluator.explaining_metric,
        checks_photos=checks_photos,
        inventions=_inventions_by_system(standings, evaluator) if checks_photos else {},
    )


def _main_metrics(keys: Sequence[str]) -> list[str]:
    """Returns the keys without the parts of a metric, and without the lower orders of BLEU if BLEU-4 is there."""
    main_keys = []
    for key in keys:
        parent_key, _, _ = key.rpartition(".")
        is_part = parent_key in keys
        is_lower_bleu = key in ("Bleu_1", "Bleu_2", "Bleu_3") and "Bleu_4" in keys
        if not is_part and not is_lower_bleu:
            main_keys.append(key)
    return main_keys


def _choose_ranking_metric(keys: Sequence[str]) -> str:
    for key in PREFERRED_RANKING_METRICS:
        if key in keys:
            return key
    return keys[0]


def _image_scores(standings: Standings, key: str) -> np.ndarray:
    """Returns one metric's scores, with shape [systems, images]."""
    return np.array([metrics[key].image_scores() for metrics in standings.measured.values()])


def _caption_lengths(standings: Standings, tokenizer: str) -> np.ndarray:
    """Returns the number of words in each caption, with shape [systems, images]."""
    lengths = []
    for pairs in standings.pairs.values():
        lengths.append([len(tokenize(pair.candidate, tokenizer)) for pair in pairs])
    return np.array(lengths)


def _caption_styles(standings: Standings, tokenizer: str) -> list[tuple[str, dict[str, float]]]:
    """Returns the name and style statistics of each system, followed by the statistics of the first references."""
    styles = []
    for system, pairs in standings.pairs.items():
        captions = [pair.candidate for pair in pairs]
        styles.append((system, caption_style_stats(captions, tokenizer)))

    first_pairs = next(iter(standings.pairs.values()))
    references = [pair.references.captions[0] for pair in first_pairs if pair.references.captions]
    if references:
        styles.append(("References", caption_style_stats(references, tokenizer)))
    return styles


def _inventions_by_system(standings: Standings, evaluator: Evaluator) -> dict[str, list[Invention]]:
    inventions = {}
    for system, pairs in standings.pairs.items():
        explanations = evaluator.explain(pairs, range(len(pairs))) or []
        inventions[system] = most_often_invented(explanations)
    return inventions


def _choose_gallery_images(scores_by_metric: Mapping[str, np.ndarray], ranking_metric: str) -> dict[str, list[int]]:
    """Returns the indices of the images to show under each heading of the gallery."""
    scores = scores_by_metric[ranking_metric]
    system_count, image_count = scores.shape

    # Each group takes the images with the lowest sort keys.
    mean_scores = scores.mean(axis=0)
    sort_keys = {"Best": -mean_scores, "Worst": mean_scores}
    if system_count > 1:
        sort_keys["Most disputed between the systems"] = -np.ptp(scores, axis=0)
    elif len(scores_by_metric) > 1:
        # Metrics have different scales, so they are compared by the rank that they give an image.
        ranks = [_ranks(metric_scores[0]) for metric_scores in scores_by_metric.values()]
        sort_keys["Most disputed between the metrics"] = -np.ptp(ranks, axis=0)

    group_size = min(GALLERY_GROUP_SIZE, max(image_count // 2, 1))
    return {title: keys.argsort(kind="stable")[:group_size].tolist() for title, keys in sort_keys.items()}


def _ranks(scores: np.ndarray) -> np.ndarray:
    """Returns, for each score, the number of scores that are lower."""
    return np.sort(scores).searchsorted(scores)


def _gallery_entries(
    standings: Standings, evaluator: Evaluator, images: list[int], scores: np.ndarray
) -> dict[int, GalleryEntry]:
    """Returns an entry for each index in `images`. `scores` has shape [systems, all images]."""
    first_pairs = next(iter(standings.pairs.values()))
    photos = evaluator.prepared_references(first_pairs).data.photos
    explanations_by_system = {system: evaluator.explain(pairs, images) for system, pairs in standings.pairs.items()}
    marks_claims = evaluator.explaining_metric == "fact_check"

    entries = {}
    for position, image in enumerate(images):
        exhibit = GalleryImage(
            name=str(first_pairs[image].image_id),
            jpeg=thumbnail(photos[image]) if photos else None,
            references=list(first_pairs[image].references.captions[:MAX_REFERENCES_SHOWN]),
            captions={system: pairs[image].candidate for system, pairs in standings.pairs.items()},
            cider=dict(zip(standings.pairs, scores[:, image].tolist(), strict=True)),
        )
        segments = {}
        for system, explanations in explanations_by_system.items():
            if explanations:
                segments[system] = _split_at_unsupported(explanations[position], marks_claims)
        entries[image] = GalleryEntry(exhibit, segments)
    return entries


def _split_at_unsupported(explanation: Explanation, marks_claims: bool) -> Segments:
    """Cuts a caption at its unsupported words, or with `marks_claims`, at its unsupported claims."""
    excerpts = explanation.unsupported_sentences if marks_claims else explanation.unsupported_words
    return split_at_spans(explanation.caption, [(excerpt.start, excerpt.end) for excerpt in excerpts])


def _histogram(title: str, x_label: str, values: np.ndarray) -> Chart:
    """Returns a chart of the percentage of each system's values in each bin. `values` has shape [systems, images]."""
    edges = _bin_edges(values)
    centres = (edges[:-1] + edges[1:]) / 2

    curves = {}
    for system_index, system_values in enumerate(values):
        counts, _ = np.histogram(system_values, edges)
        percentages = 100 * counts / len(system_values)
        curves[system_index] = list(zip(centres.tolist(), percentages.tolist(), strict=True))
    return Chart.from_curves(title, x_label, curves)


def _bin_edges(values: np.ndarray) -> np.ndarray:
    low = values.min()
    high = values.max()
    if values.dtype.kind == "i":
        # Every bin holds the same number of integers. Otherwise the curve would have false peaks.
        width = (high - low) // HISTOGRAM_BINS + 1
        return np.arange(low, high + width + 1, width) - 0.5

    if high - low <= 1e-6:
        high = low + 1  # The values are all equal, and the bins still need a width.
    return np.histogram_bin_edges(values, HISTOGRAM_BINS, (low, high))
