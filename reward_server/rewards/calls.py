"""The one way to call a reward, whether it is built in or a user's.

Each function here checks the result, turns a failure into an error that names the reward, and falls back on a default
when the reward lacks an optional protocol.
"""

import inspect
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from capcritic.common import user_source
from capcritic.common.errors import CapcriticError, RewardCodeError
from capcritic.common.explanations import Explanation
from capcritic.embedder.serving.models import Input, Model, Models
from capcritic.reward_server.rewards import protocols, results
from capcritic.reward_server.rewards.base import FloatArray, Reward, Scores, combine_fingerprints, get_user_code
from capcritic.reward_server.rewards.batch import Batch
from capcritic.reward_server.rewards.results import CheckedScores
from capcritic.reward_server.sets.caption_set import CaptionSet

# These files only pass a call on, so their lines would be noise in a reward's traceback.
_FILES_LEFT_OUT_OF_TRACEBACKS = frozenset(
    [str(Path(__file__).with_name(f"{module}.py")) for module in ("calls", "functions", "user_rewards")]
    + [str(Path(user_source.__file__).with_name(f"{module}.py")) for module in ("awaiting", "user_source")]
)


@contextmanager
def attribute_errors_to(name: str) -> Iterator[None]:
    """Turns an unexpected exception into an error with the reward's name and its own part of the traceback."""
    try:
        yield
    except CapcriticError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        reward_frames = [frame for frame in frames if frame.filename not in _FILES_LEFT_OUT_OF_TRACEBACKS]
        lines = traceback.format_list(reward_frames) + traceback.format_exception_only(error)
        raise RewardCodeError(f"The reward {name} failed:\n{''.join(lines).rstrip()}") from None


def prepare(reward: Reward, data: CaptionSet, models: Models) -> Any:
    with attribute_errors_to(_name(reward)):
        return reward.prepare(data, models)


def score(reward: Reward, batch: Batch, state: Any) -> CheckedScores:
    """Returns the reward's values for the batch, with any parts and spans."""
    name = _name(reward)
    with attribute_errors_to(name):
        result = wait_if_async(reward.score(batch, state))
        scores = result if isinstance(result, Scores) else Scores(result)
        checked = results.check_scores(name, scores, batch.captions)
        # This runs for every request, and `isinstance` with a protocol takes as long as scoring a caption.
        if hasattr(reward, "parts"):
            checked.parts.update(results.check_parts(name, reward.parts(batch, state), batch.captions))
        return checked


def wait_if_async(result: Any) -> Any:
    """Returns the result of a call, after waiting for it if the function was async."""
    if not inspect.isawaitable(result):
        return result
    # asyncio takes long to import, and few rewards need it.
    from capcritic.common.awaiting import wait_for

    return wait_for(result)


def statistics(reward: Reward, batch: Batch, state: Any) -> FloatArray | None:
    """Returns a corpus metric's row of statistics for each caption, or None for any other reward."""
    if not isinstance(reward, protocols.CorpusMetric):
        return None
    with attribute_errors_to(_name(reward)):
        return results.check_statistics(_name(reward), reward.statistics(batch, state), len(batch.captions))


def from_statistics(reward: Any, rows: FloatArray) -> FloatArray:
    """Returns a corpus metric's score for each row of statistics."""
    with attribute_errors_to(_name(reward)):
        return results.check_corpus_scores(_name(reward), reward.from_statistics(rows), len(rows))


def part_ratios(reward: Reward, batch: Batch, state: Any) -> dict[str, FloatArray]:
    """Returns the numerators and denominators of those of the reward's parts that are pooled over a corpus."""
    if not isinstance(reward, protocols.PoolsParts):
        return {}
    name = _name(reward)
    with attribute_errors_to(name):
        ratios = {}
        for part, rows in reward.part_ratios(batch, state).items():
            ratios[part] = results.check_statistics(f"{name}.{part}", rows, len(batch.captions))
            if ratios[part].shape[1] != 2:
                raise RewardCodeError(f"The part_ratios of {name} must have a numerator and a denominator in each row.")
        return ratios


def explain(reward: Reward, batch: Batch, state: Any) -> list[Explanation] | None:
    """Returns an explanation for each caption, or None if the reward does not explain."""
    if not isinstance(reward, protocols.Explains):
        return None
    with attribute_errors_to(_name(reward)):
        explanations = list(reward.explain(batch, state))
    are_explanations = all(isinstance(explanation, Explanation) for explanation in explanations)
    if not are_explanations or len(explanations) != len(batch.captions):
        raise RewardCodeError(
            f"The reward {_name(reward)} must explain each of {len(batch.captions)} captions with a "
            f"capcritic.Explanation, and gave {explanations!r:.80}."
        )
    return explanations


def warnings(reward: Reward, batch: Batch, state: Any) -> list[str]:
    if not isinstance(reward, protocols.Warns):
        return []
    with attribute_errors_to(_name(reward)):
        return [str(warning) for warning in reward.warnings(batch, state)]


def recurring_inputs(reward: Reward, data: CaptionSet) -> Iterator[tuple[Model, Iterator[Input]]]:
    """Yields each of the reward's models with the inputs that it will get again and again, such as references."""
    if not isinstance(reward, protocols.HasRecurringInputs):
        return

    def read_lazily(inputs: Any) -> Iterator[Input]:
        with attribute_errors_to(_name(reward)):
            yield from inputs

    with attribute_errors_to(_name(reward)):
        for model, inputs in reward.recurring(data):
            yield model, read_lazily(inputs)


def require_installed(reward: Reward) -> None:
    if isinstance(reward, protocols.NeedsInstalling):
        with attribute_errors_to(_name(reward)):
            reward.require_installed()


def check_data(reward: Reward, data: CaptionSet, corpus: CaptionSet) -> None:
    if isinstance(reward, protocols.ChecksData):
        with attribute_errors_to(_name(reward)):
            reward.check(data, corpus)


def settings_for_upload(reward: Reward, requested: Mapping[str, Any], has_image_vectors: bool) -> Mapping[str, Any]:
    """Returns the settings that an uploaded set gets for this reward, given the settings that the client requested."""
    if not isinstance(reward, protocols.ChecksUploads):
        return requested
    with attribute_errors_to(_name(reward)):
        return dict(reward.settings_for_upload(requested, has_image_vectors))


def fingerprint(reward: Reward, model_fingerprints: Mapping[str, str]) -> str:
    """Returns the reward's fingerprint. `model_fingerprints` has each model's fingerprint, by the model's key.

    The fingerprint of a user's reward also covers the reward's source code.
    """
    with attribute_errors_to(_name(reward)):
        declared = reward.fingerprint([model_fingerprints[model.key] for model in reward.models])
        user_code = get_user_code(reward)
        if user_code is None:
            return declared
        return combine_fingerprints([user_code.digest, user_code.name, declared])


def _name(reward: Reward) -> str:
    user_code = get_user_code(reward)
    return user_code.name if user_code else type(reward).__name__
