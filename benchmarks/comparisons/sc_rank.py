"""The tables of SC-RANK."""

from collections.abc import Mapping
from contextlib import nullcontext

from benchmarks.comparisons.scores import HeldOutScores
from benchmarks.comparisons.study import Model, Study
from benchmarks.comparisons.tables import Row, results_and_claims, table
from benchmarks.servers import Service

LAMBDAS = (5, 20)
"""The last is the recipe's."""
_SIMILARITY = "hinge.variant=similarity"
CLAIMS = [
    ("XE, fused features", "XE, global features"),
    ("XE, fused features", "XE, object features"),
    ("XE, global features", "XE, object features"),
    ("CIDEr reward", "lambda 0"),
    ("hinge, text", "lambda 0"),
    ("hinge, similarity", "lambda 0"),
    ("hinge, similarity", "hinge, text"),
    ("hinge, similarity", "CIDEr reward"),
    ("hinge and CIDEr", "lambda 0"),
]


def compare(study: Study) -> str:
    alone = {streams: study.xe(streams, f"model.streams={streams}") for streams in ("global", "objects")}
    fused = study.xe("both")
    control, cider = study.rl("lambda-0", fused, "rl.rl_weight=0"), study.rl("cider", fused, "rl.rewards={cider=1}")
    runs = {"text": [], "mix": [_SIMILARITY, "rl.rewards={hinge=1, cider=1}"]}
    runs |= {f"lambda-{weight}": [_SIMILARITY, f"rl.rl_weight={weight}"] for weight in reversed(LAMBDAS)}
    hinge = _with_hinge(study, fused, runs)

    rows = {
        "XE, global features": Row([alone["global"]], 88.4),
        "XE, object features": Row([alone["objects"]], 77.7),
        "XE, fused features": Row([fused], 96.9),
        "lambda 0": Row([control], 96.9),
        "CIDEr reward": Row([cider], 97.0),
        "hinge, text": Row([hinge["text"]], 98.4),
        "hinge, similarity": Row([hinge[f"lambda-{LAMBDAS[-1]}"]], 99.9),
        "hinge and CIDEr": Row([hinge["mix"]]),
    }
    by_lambda = {0: control} | {weight: hinge[f"lambda-{weight}"] for weight in LAMBDAS}
    ciders = (f"{100 * each.validation['cider']:.1f}" for each in by_lambda.values())
    sweep = table(["lambda", *by_lambda], [["validation CIDEr, hinge (similarity)", *ciders]])
    return f"{results_and_claims(rows, CLAIMS, HeldOutScores(study.data))}\n\n{sweep}"


def _with_hinge(study: Study, start: Model, runs: Mapping[str, list[str]]) -> dict[str, Model]:
    """They share a service, so that each reference is embedded once for them all."""
    encoder = [each for each in study.overrides if each.startswith(("hinge.encoder", "hinge.layers"))]
    flags = ("--rewards=hinge", "--deadline=600", *(f"--set={each}" for each in encoder))
    finished = all(study.rl_model(name).is_finished for name in runs)
    with nullcontext() if finished else Service(study.folder / "service", *flags) as service:
        url = service.url if service else ""
        return {name: study.rl(name, start, *settings, rewards=url) for name, settings in runs.items()}
