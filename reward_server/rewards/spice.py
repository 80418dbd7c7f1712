"""Runs SPICE 1.0 in Java. Its jar reads a whole file and exits, so each call starts one Java process."""

import json
import math
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from itertools import chain, pairwise
from pathlib import Path

from capcritic.common.errors import RewardError
from capcritic.reward_server.rewards.base import Reward
from capcritic.reward_server.rewards.batch import Batch
from capcritic.reward_server.rewards.english import pycocoevalcap_folder, require_english, sanitize_for_java
from capcritic.reward_server.rewards.traits import Traits

_CORENLP_JARS = ("stanford-corenlp-3.6.0.jar", "stanford-corenlp-3.6.0-models.jar")
# The jar formats its output with Java's JavaScript engine, which Java 15 removed.
_MAX_JAVA_VERSION = 14
_STARTUP_TIMEOUT_SECONDS = 600
_TIMEOUT_SECONDS_PER_CAPTION = 2

SpiceScores = dict[str, dict[str, float]]
"""One caption's scores, by category ("All", "Object", ...) and then by measure ("f", "pr", "re", ...)."""


class Spice(Reward):
    """SPICE is the F-score of the objects, attributes and relations that a caption shares with its references.

    It is from 0 to 1. It parses English into scene graphs, which is too slow for training, so it is only a metric.
    """

    traits = Traits(title="SPICE", metric_only=True)
    needs = ("references",)

    def require_installed(self) -> None:
        spice_command()

    def score(self, batch: Batch, state: None) -> list[float]:
        candidates, references = tokenized_english_inputs(batch, self.traits.title)
        return [scores["All"]["f"] for scores in run_spice(candidates, references)]


def tokenized_english_inputs(batch: Batch, metric: str) -> tuple[list[str], list[list[str]]]:
    """Returns the tokenized captions, and each caption's tokenized references.

    Raises an error that names `metric` if either the captions or the references are not in English.
    """
    require_english(list(chain.from_iterable(batch.references)), "references", metric)
    require_english(batch.captions, "predictions", metric)
    references_by_image = [batch.data.tokenized[start:stop] for start, stop in pairwise(batch.data.image_starts)]
    return batch.tokenized, [references_by_image[number] for number in batch.numbers]


def run_spice(candidates: Sequence[str], references: Sequence[Sequence[str]]) -> list[SpiceScores]:
    """Runs SPICE, and returns all the scores of each tokenized `candidates[i]` against `references[i]`."""
    items = []
    for index, (candidate, candidate_references) in enumerate(zip(candidates, references, strict=True)):
        sanitized_references = [sanitize_for_java(reference) for reference in candidate_references]
        items.append({"image_id": index, "test": sanitize_for_java(candidate), "refs": sanitized_references})

    caption_count = len(candidates) + sum(map(len, references))
    timeout_seconds = _STARTUP_TIMEOUT_SECONDS + _TIMEOUT_SECONDS_PER_CAPTION * caption_count
    with tempfile.TemporaryDirectory(prefix="capcritic-spice-") as folder:
        input_path = Path(folder, "captions.json")
        output_path = Path(folder, "scores.json")
        input_path.write_text(json.dumps(items))
        _run_java([*spice_command(), str(input_path), "-out", str(output_path), "-subset", "-silent"], timeout_seconds)
        try:
            return _read_scores(output_path, len(items))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise RewardError(f"SPICE did not give a score for every image: {error!r}") from error


def spice_command() -> list[str]:
    """Returns the command that runs SPICE. If it cannot run, raises a `RewardError` that names all that is missing."""
    folder = pycocoevalcap_folder("spice")
    java = _java_command()
    requirements = []

    missing_jars = [name for name in _CORENLP_JARS if not (folder / "lib" / name).is_file()]
    if missing_jars:
        requirements.append(
            f"Stanford CoreNLP's {' and '.join(missing_jars)} in {folder / 'lib'}. To download them, run: "
            f"{sys.executable} -m pycocoevalcap.spice.get_stanford_models"
        )

    banner = _run_java([java[0], "-version"], _STARTUP_TIMEOUT_SECONDS)
    version = re.search(r'version "(\d+)', banner)
    if version and int(version[1]) > _MAX_JAVA_VERSION:
        requirements.append(
            f"Java 8 to {_MAX_JAVA_VERSION} first on the PATH, where there is Java {version[1]}. "
            "To get one, run: conda install -c conda-forge openjdk=11"
        )

    if requirements:
        raise RewardError("SPICE needs " + "\nIt also needs ".join(requirements))
    return [*java, "-Xmx8G", "-jar", str(folder / "spice-1.0.jar")]


def _read_scores(path: Path, count: int) -> list[SpiceScores]:
    """Reads SPICE's output for `count` captions, in their order. Raises if any caption has no overall score."""
    scores_by_index = {int(item["image_id"]): item["scores"] for item in json.loads(path.read_bytes())}
    scores = [_nulls_to_nan(scores_by_index[index]) for index in range(count)]
    if any(math.isnan(caption_scores["All"]["f"]) for caption_scores in scores):
        raise ValueError("an image has none")
    return scores


def _nulls_to_nan(raw_scores: dict[str, dict[str, float | None]]) -> SpiceScores:
    """Converts one caption's scores to floats. SPICE gives null for a category that neither side mentions."""
    scores = {}
    for category, measures in raw_scores.items():
        scores[category] = {name: math.nan if value is None else float(value) for name, value in measures.items()}
    return scores


def _java_command() -> list[str]:
    java = shutil.which("java")
    if java is None:
        raise RewardError(
            "SPICE needs Java, and there is no 'java' on the PATH. Install a runtime (conda install -c "
            "conda-forge openjdk=11, or apt install default-jre-headless), or leave it out: no other metric "
            "needs it."
        )
    return [java, "-Duser.language=en", "-Duser.country=US", "-Dfile.encoding=UTF-8"]


def _run_java(command: list[str], timeout_seconds: float) -> str:
    """Runs the command and returns its output. Raises `RewardError` if it fails or times out."""
    try:
        process = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout_seconds)
    except subprocess.TimeoutExpired:
        raise RewardError(f"SPICE gave no answer in {timeout_seconds:,g} seconds.") from None

    output = (process.stdout + process.stderr).decode(errors="replace").strip()
    if process.returncode:
        raise RewardError(f"SPICE's Java process failed: {output[-2000:]}")
    return output
