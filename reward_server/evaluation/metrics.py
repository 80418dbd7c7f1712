"""The metrics by name. Each gives statistics per image, so that corpus, image and bootstrap scores share one path."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from capcritic.common.errors import SettingError, suggest
from capcritic.reward_server.bleu import bleu_scores, bleu_statistics
from capcritic.reward_server.chrf import chrf_scores, chrf_statistics
from capcritic.reward_server.evaluation.corpus import Corpus
from capcritic.reward_server.java.meteor import shared_meteor, summable
from capcritic.reward_server.java.runtime import jar_folder, java_command, require_english
from capcritic.reward_server.java.spice import spice, spice_command
from capcritic.reward_server.ngram_rewards import NGRAM_REWARDS

Table = NDArray[np.float64]


@dataclass(frozen=True)
class Measured:
    statistics: Table
    """A row per image. The sum of any images' rows is the row of those images as a corpus."""
    score: Callable[[Table], Table]
    """Rows of statistics to rows of scores, with a column for each of the metric's keys."""

    def corpus_scores(self) -> list[float]:
        return self.score(self.statistics.sum(axis=0, keepdims=True))[0].tolist()

    def image_scores(self) -> list[list[float]]:
        """A list for each key."""
        return self.score(self.statistics).T.tolist()


@dataclass(frozen=True)
class Metric:
    keys: tuple[str, ...]
    measure: Callable[[Corpus], Measured]
    require: Callable[[], object] = lambda: None
    """Raises if something that the metric needs is not installed."""


def mean_of(scores: Table) -> Measured:
    return Measured(np.column_stack([scores, np.ones(len(scores))]), lambda rows: rows[:, :1] / rows[:, 1:])


def _mean_reward(name: str) -> Callable[[Corpus], Measured]:
    return lambda corpus: mean_of(NGRAM_REWARDS[name].score(corpus.candidates, corpus.references))


def _bleu(corpus: Corpus) -> Measured:
    return Measured(bleu_statistics(corpus.candidates, corpus.references), bleu_scores)


def _chrf(corpus: Corpus) -> Measured:
    return Measured(chrf_statistics(corpus.candidates, corpus.references), lambda rows: chrf_scores(rows)[:, None])


def _meteor(corpus: Corpus) -> Measured:
    jar = shared_meteor()
    statistics = jar.statistics(*english_tokens(corpus, "METEOR"))
    return Measured(summable(statistics), lambda rows: jar.scores(rows)[:, None])


def _spice(corpus: Corpus) -> Measured:
    return mean_of(np.array([scores["All"]["f"] for scores in spice(*english_tokens(corpus, "SPICE"))]))


def english_tokens(corpus: Corpus, metric: str) -> tuple[list[str], list[list[str]]]:
    require_english([text for texts in corpus.raw_references for text in texts], "references", metric)
    require_english(corpus.candidates.captions, "predictions", metric)
    return corpus.candidates.tokenized, corpus.tokenized_references


METRICS = {
    "bleu": Metric(("Bleu_1", "Bleu_2", "Bleu_3", "Bleu_4"), _bleu),
    "meteor": Metric(("METEOR",), _meteor, lambda: (jar_folder("meteor"), java_command("METEOR"))),
    "rouge_l": Metric(("ROUGE_L",), _mean_reward("rouge_l")),
    "cider": Metric(("CIDEr",), _mean_reward("cider")),
    "spice": Metric(("SPICE",), _spice, spice_command),
    "chrf": Metric(("chrF",), _chrf),
}
DEFAULT_METRICS = ("bleu", "rouge_l", "cider")
_OTHER_NAMES = {"rouge": "rouge_l", "ciderd": "cider"}


def chosen_keys(names: str | Iterable[str] | None) -> list[str]:
    """The keys that `names` ask for, in the usual order. Letter case, hyphens and underscores do not matter."""
    given = DEFAULT_METRICS if names is None else [names] if isinstance(names, str) else names
    known: dict[str, tuple[str, ...]] = {_plain(key): (key,) for metric in METRICS.values() for key in metric.keys}
    known |= {_plain(name): metric.keys for name, metric in METRICS.items()}
    known |= {other: METRICS[name].keys for other, name in _OTHER_NAMES.items()}
    keys: set[str] = set()
    for name in re.findall(r"[^,;\s]+", " ".join(map(str, given))):
        if _plain(name) not in known:
            raise SettingError(f"There is no metric '{name}'. {suggest(name, METRICS)}")
        keys.update(known[_plain(name)])
    if not keys:
        raise SettingError(f"No metric is named. Choose from: {', '.join(METRICS)}.")
    return [key for metric in METRICS.values() for key in metric.keys if key in keys]


def metrics_for(keys: list[str]) -> list[Metric]:
    return [metric for metric in METRICS.values() if not set(metric.keys).isdisjoint(keys)]


def _plain(name: str) -> str:
    return re.sub("[-_@]", "", name.lower())
