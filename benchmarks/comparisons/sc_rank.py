"""The tables of SC-RANK: its captioner's streams, its rewards, and the layers of its sentence encoder."""

import math

import transformers

from benchmarks.comparisons.scores import HeldOutScores
from benchmarks.comparisons.study import SEEDS, Study
from benchmarks.comparisons.tables import Row, results_and_claims
from capcritic.embedder.pretrained import load_part

# The rewards are balanced, so that one lambda gives each the same say against the XE term.
_LOSS = ("rl.xe_weight=1", "rl.rl_weight=5", "rl.balance=true", "rl.best_by=cider")
_HINGE = ("rl.rewards={hinge=1}", "hinge.margin=0.2", "hinge.unpaired=mean", "hinge.bank=128", "hinge.precision=int8")
_SIMILARITY = "hinge.variant=similarity"
_STEPS = 300
_BERT = "google-bert/bert-base-uncased"


def compare_streams(study: Study) -> str:
    rows = {
        "global features": Row([study.xe("global", "model.streams=global")], 88.4),
        "object features": Row([study.xe("objects", "model.streams=objects")], 77.7),
        "fused features": Row([study.xe("both")], 96.9),
    }
    of_images, of_objects, fused = rows
    claims = [(fused, of_images), (fused, of_objects), (of_images, of_objects)]
    return results_and_claims(rows, claims, HeldOutScores(study.data))


def compare_rewards(study: Study) -> str:
    start = study.xe("att")

    def row(name: str, paper: float, *settings: str) -> Row:
        own = (*_LOSS, f"rl.steps={_STEPS}", *settings)
        return Row([study.rl(f"{name}-seed-{seed}", start, *own, f"seed={seed}") for seed in SEEDS], paper)

    rows = {
        "lambda 0": row("lambda-0", 96.9, "rl.rl_weight=0"),
        "CIDEr reward": row("cider", 97.0),
        "hinge, text": row("text", 98.4, *_HINGE),
        "hinge, similarity": row("similarity", 99.9, *_HINGE, _SIMILARITY),
    }
    control, cider, text, similarity = rows
    claims = [(cider, control), (text, control), (similarity, control), (similarity, text), (similarity, cider)]
    return results_and_claims(rows, claims, HeldOutScores(study.data))


def compare_layers(study: Study) -> str:
    start, own = study.xe("att"), (*_LOSS, f"rl.steps={_STEPS}")
    encoder = dict(each.split("=", 1) for each in study.overrides).get("hinge.encoder", _BERT)
    depth = load_part(transformers.AutoConfig, encoder).num_hidden_layers

    def row(layers: int) -> Row:
        settings = (*own, *_HINGE, _SIMILARITY, f"hinge.encoder={encoder}", f"hinge.layers={layers}")
        return Row([study.rl(f"layers-{layers}", start, *settings)])

    rows = {"lambda 0": Row([study.rl("lambda-0-seed-0", start, *own, "rl.rl_weight=0")])}
    # The paper's best is a quarter of its encoder's layers.
    rows |= {f"the last {layers}": row(layers) for layers in sorted({1, math.ceil(depth / 4), depth})}
    control, fewest, *more = rows
    claims = [(fewest, control), *((each, fewest) for each in more)]
    return results_and_claims(rows, claims, HeldOutScores(study.data))
