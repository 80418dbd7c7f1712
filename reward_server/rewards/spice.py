"""SPICE 1.0. Its jar reads a whole file and ends, so each call is one Java process."""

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
from capcritic.reward_server.rewards.base import Batch, Reward
from capcritic.reward_server.rewards.english import coco_folder, require_english, sanitized
from capcritic.reward_server.rewards.traits import Traits

_CORENLP_JARS = ("stanford-corenlp-3.6.0.jar", "stanford-corenlp-3.6.0-models.jar")
# The jar formats its output with Java's JavaScript engine, which Java 15 removed.
_NEWEST_JAVA = 14
_SECONDS_TO_START, _SECONDS_PER_CAPTION = 600, 2

SpiceScores = dict[str, dict[str, float]]
"""By category ("All", "Object", ...), then by measure ("f", "pr", "re", ...)."""


class Spice(Reward):
    traits = Traits(title="SPICE", metric_only=True)
    needs = ("references",)

    def require_installed(self) -> None:
        spice_command()

    def score(self, batch: Batch, state: None) -> list[float]:
        return [scores["All"]["f"] for scores in spice(*english_tokens(batch, self.traits.title))]


def spice_command() -> list[str]:
    """Raises, naming all that is missing, unless SPICE can run."""
    folder, java = coco_folder("spice"), _java_command()
    needs = []
    if missing := [name for name in _CORENLP_JARS if not (folder / "lib" / name).is_file()]:
        needs.append(
            f"Stanford CoreNLP's {' and '.join(missing)} in {folder / 'lib'}. To download them, run: "
            f"{sys.executable} -m pycocoevalcap.spice.get_stanford_models"
        )
    banner = _run([java[0], "-version"], _SECONDS_TO_START)
    if (version := re.search(r'version "(\d+)', banner)) and int(version[1]) > _NEWEST_JAVA:
        needs.append(
            f"Java 8 to {_NEWEST_JAVA} first on the PATH, where there is Java {version[1]}. "
            "To get one, run: conda install -c conda-forge openjdk=11"
        )
    if needs:
        raise RewardError("SPICE needs " + "\nIt also needs ".join(needs))
    return [*java, "-Xmx8G", "-jar", str(folder / "spice-1.0.jar")]


def spice(candidates: Sequence[str], references: Sequence[Sequence[str]]) -> list[SpiceScores]:
    items = [
        {"image_id": number, "test": sanitized(candidate), "refs": [*map(sanitized, texts)]}
        for number, (candidate, texts) in enumerate(zip(candidates, references, strict=True))
    ]
    deadline = _SECONDS_TO_START + _SECONDS_PER_CAPTION * (len(candidates) + sum(map(len, references)))
    with tempfile.TemporaryDirectory(prefix="capcritic-spice-") as folder:
        given, scored = Path(folder, "captions.json"), Path(folder, "scores.json")
        given.write_text(json.dumps(items))
        _run([*spice_command(), str(given), "-out", str(scored), "-subset", "-silent"], deadline)
        try:
            by_number = {int(item["image_id"]): item["scores"] for item in json.loads(scored.read_bytes())}
            scores = [_as_numbers(by_number[number]) for number in range(len(items))]
            if any(math.isnan(each["All"]["f"]) for each in scores):
                raise ValueError("an image has none")
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise RewardError(f"SPICE did not give a score for every image: {error!r}") from error
    return scores


def _as_numbers(scores: dict[str, dict[str, float | None]]) -> SpiceScores:
    """A category that neither side mentions has no score."""
    return {
        category: {name: math.nan if value is None else float(value) for name, value in measures.items()}
        for category, measures in scores.items()
    }


def _run(command: list[str], deadline_seconds: float) -> str:
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=deadline_seconds)
    except subprocess.TimeoutExpired:
        raise RewardError(f"SPICE gave no answer in {deadline_seconds:,g} seconds.") from None
    said = (done.stdout + done.stderr).decode(errors="replace").strip()
    if done.returncode:
        raise RewardError(f"SPICE's Java process failed: {said[-2000:]}")
    return said


def english_tokens(batch: Batch, metric: str) -> tuple[list[str], list[list[str]]]:
    """The captions, and each one's references."""
    require_english([*chain.from_iterable(batch.references)], "references", metric)
    require_english(batch.captions, "predictions", metric)
    by_image = [batch.data.tokenized[start:stop] for start, stop in pairwise(batch.data.image_starts)]
    return batch.tokenized, [by_image[number] for number in batch.numbers]


def _java_command() -> list[str]:
    java = shutil.which("java")
    if java is None:
        raise RewardError(
            "SPICE needs Java, and there is no 'java' on the PATH. Install a runtime (conda install -c "
            "conda-forge openjdk=11, or apt install default-jre-headless), or leave it out: no other metric "
            "needs it."
        )
    return [java, "-Duser.language=en", "-Duser.country=US", "-Dfile.encoding=UTF-8"]
