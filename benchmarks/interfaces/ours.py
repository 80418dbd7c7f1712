"""capcritic's interfaces, each used as the manual shows."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.interfaces.contestant import Score, Setup
from benchmarks.interfaces.inputs import Call

_UPDATE_BATCH_SIZE = 32


def evaluate_command(setup: Setup) -> Score:
    run = _command_after_install(setup)
    return lambda call, photos: run("evaluate", call.predictions_file)


def compare_command(setup: Setup) -> Score:
    run = _command_after_install(setup)
    return lambda call, photos: run("compare", call.predictions_file, call.other_predictions_file)


def _command_after_install(setup: Setup) -> Callable[..., object]:
    """Returns a function that runs a command. Its first run finds every cache empty, as after an install."""
    cache = setup.cleanup.enter_context(tempfile.TemporaryDirectory())
    environment = os.environ | {"NUMBA_CACHE_DIR": cache, "CAPCRITIC_CACHE": cache}
    flags = ["--metrics", ",".join(setup.metrics), *_setting_flags(setup)]

    def run(*arguments: str | Path) -> object:
        command = [sys.executable, "-m", "capcritic", *arguments, setup.inputs.references_file, *flags]
        return subprocess.run(command, env=environment, capture_output=True, check=True)

    return run


def _setting_flags(setup: Setup) -> list[str]:
    flags = []
    for metric, settings in setup.settings.items():
        flags += [f"--set={metric}.{name}={value}" for name, value in settings.items()]
    return flags


def evaluate_function(setup: Setup) -> Score:
    import capcritic

    def score(call: Call, photos: list[Any]) -> object:
        return capcritic.evaluate(call.captions, setup.references_of(call), metrics=setup.metrics, **setup.settings)

    return score


def compare_function(setup: Setup) -> Score:
    import capcritic

    return lambda call, photos: capcritic.compare(call.captions, call.other_captions, setup.references_of(call))


def accumulator(setup: Setup) -> Score:
    import capcritic

    collected = capcritic.Accumulator(metrics=setup.metrics, **setup.settings)

    def score(call: Call, photos: list[Any]) -> object:
        references = setup.references_of(call)
        collected.reset()
        for start in range(0, len(call.captions), _UPDATE_BATCH_SIZE):
            rows = slice(start, start + _UPDATE_BATCH_SIZE)
            collected.update(call.captions[rows], references[rows])
        return collected.compute()

    return score


def evaluate_over_http(setup: Setup) -> Score:
    from capcritic.client import RewardClient

    client = setup.cleanup.enter_context(RewardClient(_start_service(setup)))
    return lambda call, photos: client.evaluate(dict(zip(call.image_ids, call.captions, strict=True)))


def scorer(setup: Setup) -> Score:
    import capcritic

    return _score_with(capcritic.Scorer(setup.inputs.references, setup.metrics, **setup.settings))


def scorer_over_http(setup: Setup) -> Score:
    import capcritic

    return _score_with(capcritic.Scorer(_start_service(setup), setup.metrics))


def _score_with(reward: Any) -> Score:
    return lambda call, photos: reward.score(call.captions, image_ids=call.image_ids, images=call.photo_files or None)


def trl_adapter(setup: Setup) -> Score:
    from capcritic.adapters import TrlReward

    return _call_as_trl_does(TrlReward(setup.inputs.references, rewards=setup.metrics, **setup.settings))


def trl_adapter_over_http(setup: Setup) -> Score:
    from capcritic.adapters import TrlReward

    return _call_as_trl_does(TrlReward(_start_service(setup), rewards=setup.metrics))


def _call_as_trl_does(reward: Any) -> Score:
    def score(call: Call, photos: list[Any]) -> object:
        completions = [[{"role": "assistant", "content": caption}] for caption in call.captions]
        columns = {"image": photos} if photos else {}
        return reward(completions, image_id=call.image_ids, **columns)

    return score


def verl_adapter(setup: Setup) -> Score:
    """verl's default reward manager makes one call for each completion."""
    from capcritic.adapters import compute_score

    options = {"source": setup.inputs.references_file, "rewards": setup.metrics, **setup.settings}

    def score(call: Call, photos: list[Any]) -> object:
        rows = zip(call.captions, call.image_ids, strict=True)
        return [compute_score("captions", caption, image_id, **options) for caption, image_id in rows]

    return score


def _start_service(setup: Setup) -> str:
    """Starts `capcritic serve`, and returns its URL."""
    from benchmarks.servers import Service

    folder = Path(setup.cleanup.enter_context(tempfile.TemporaryDirectory()))
    flags = ["--references", setup.inputs.references_file, "--rewards", ",".join(setup.metrics), *_setting_flags(setup)]
    return setup.cleanup.enter_context(Service(folder, *flags)).url
