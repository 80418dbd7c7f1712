"""The page of `evaluate --html` and `compare --html`."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np

from capcritic.common.explanations import Explanation
from capcritic.common.tokenizer import tokenize
from capcritic.reward_server.evaluation.evaluator import Evaluator
from capcritic.reward_server.evaluation.standings import Standings
from capcritic.reward_server.rewards.base import Table
from capcritic.services.report.exhibits import IMAGES_IN_A_GROUP, MOST_REFERENCES, Exhibit, style_of, thumbnail
from capcritic.services.report.layout import Chart
from capcritic.services.report.rendering import write_page
from capcritic.services.report.tables import legend, title_of

_BINS = 20
_RANKED_BY = ("critic", "soft_match", "CIDEr")
Pieces = list[tuple[str, bool]]
"""A caption's text in order, with whether each piece lacks support."""


def write_scores_page(out: Path, standings: Standings, evaluator: Evaluator) -> None:
    captions = {name: [pair.candidate for pair in pairs] for name, pairs in standings.pairs.items()}
    pairs, keys = next(iter(standings.pairs.values())), _main_keys(standings.keys)
    by_key = {key: np.array([own[key].image_scores() for own in standings.measured.values()]) for key in keys}
    ranked_by = next((key for key in _RANKED_BY if key in keys), keys[0])
    groups = _groups(by_key, ranked_by)
    rows, photos = sorted({row for own in groups.values() for row in own}), evaluator.set_of(pairs).photos
    explained = {name: evaluator.explain(own, rows) for name, own in standings.pairs.items()}

    def exhibit(row: int) -> tuple[Exhibit, dict[str, Pieces]]:
        shown = Exhibit(
            name=str(pairs[row].image_id),
            jpeg=thumbnail(photos[row]) if photos else None,
            references=[*pairs[row].references.captions[:MOST_REFERENCES]],
            captions={name: texts[row] for name, texts in captions.items()},
            cider=dict(zip(captions, (100 * by_key[ranked_by][:, row]).tolist(), strict=True)),
        )
        return shown, {name: _pieces(own[rows.index(row)]) for name, own in explained.items() if own}

    lengths = np.array([[len(tokenize(text, evaluator.tokenizer)) for text in own] for own in captions.values()])
    charts = [_spread(f"{title_of(key)}, % of images", "score times 100", 100 * each) for key, each in by_key.items()]
    references = [pair.references.captions[0] for pair in pairs]
    written = [*captions.items(), ("References", references)]
    write_page(
        out,
        "scores.html",
        {"title_of": title_of},
        standings=standings,
        notes=[re.sub(r"\S*[/\\](?=\S)", "", note) for note in evaluator.notes],  # No folders: a page is passed around.
        legend=legend(standings, "†"),
        charts=[*charts, _spread("Length, % of captions", "words", lengths)],
        styles=[(name, style_of(texts, evaluator.tokenizer)) for name, texts in written],
        gallery={title: [*map(exhibit, own)] for title, own in groups.items()},
        ranked_by=ranked_by,
        is_marked=any(explained.values()),
    )


def _main_keys(keys: Sequence[str]) -> list[str]:
    """Without the parts of a metric, or BLEU's lower orders."""
    is_a_part = {key: key.rpartition(".")[0] in keys for key in keys}
    return [key for key in keys if not is_a_part[key] and not (key.startswith("Bleu_") and key < "Bleu_4" in keys)]


def _groups(by_key: Mapping[str, Table], ranked_by: str) -> dict[str, list[int]]:
    """Each table is [systems, images]."""
    scores = by_key[ranked_by]
    orders = {"Best": -scores.mean(0), "Worst": scores.mean(0)}
    if len(scores) > 1:
        orders["Most disputed between the systems"] = -np.ptp(scores, axis=0)
    elif len(by_key) > 1:
        ranks = [np.sort(own[0]).searchsorted(own[0]) for own in by_key.values()]
        orders["Most disputed between the metrics"] = -np.ptp(ranks, axis=0)
    count = min(IMAGES_IN_A_GROUP, max(scores.shape[1] // 2, 1))
    return {title: order.argsort(kind="stable")[:count].tolist() for title, order in orders.items()}


def _spread(title: str, unit: str, values: Table) -> Chart:
    low, high = values.min(), values.max()
    if values.dtype.kind == "i":  # Each bin has as many whole numbers.
        width = (high - low) // _BINS + 1
        edges = np.arange(low, high + width + 1, width) - 0.5
    else:
        edges = np.histogram_bin_edges(values, _BINS, (low, high if high - low > 1e-6 else low + 1))
    middles = ((edges[:-1] + edges[1:]) / 2).tolist()
    shares = (100 * np.histogram(own, edges)[0] / len(own) for own in values)
    curves = {number: [*zip(middles, own.tolist(), strict=True)] for number, own in enumerate(shares)}
    return Chart.of(title, unit, curves)


def _pieces(explanation: Explanation) -> Pieces:
    text, spans = explanation.caption, {(each.start, each.end) for each in explanation.unsupported_words}
    cuts = sorted({0, len(text), *(place for span in spans for place in span)})
    return [(text[start:end], (start, end) in spans) for start, end in pairwise(cuts)]
