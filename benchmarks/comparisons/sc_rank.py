"""Makes the tables for the SC-RANK paper: its captioner's streams, its rewards, and its sentence encoder's layers."""

import math

import transformers

from benchmarks.comparisons.scores import HeldOutScorer
from benchmarks.comparisons.study import SEEDS, Study, TrainedModel
from benchmarks.comparisons.tables import Row, score_and_claim_tables
from capcritic.embedder.pretrained import load_pretrained_component

# `rl.rl_weight` is the paper's lambda. The rewards are balanced, so that one lambda gives each of them the same weight
# against the XE term.
_RL_SETTINGS = ("rl.xe_weight=1", "rl.rl_weight=5", "rl.balance=true", "rl.best_by=cider", "rl.steps=300")
_PAPER_HINGE = (
    "rl.rewards={hinge=1}",
    "hinge.margin=0.2",
    "hinge.unpaired=mean",
    "hinge.bank=128",
    "hinge.precision=int8",
)
_SIMILARITY_VARIANT = "hinge.variant=similarity"
_BERT = "google-bert/bert-base-uncased"


def compare_streams(study: Study) -> str:
    """Trains the `conv` captioner with XE on each kind of feature and on both, and returns the tables."""
    rows = {
        "global features": Row([study.train_xe("global", "model.streams=global")], paper_cider=88.4),
        "object features": Row([study.train_xe("objects", "model.streams=objects")], paper_cider=77.7),
        "fused features": Row([study.train_xe("both")], paper_cider=96.9),
    }
    claims = [
        ("fused features", "global features"),
        ("fused features", "object features"),
        ("global features", "object features"),
    ]
    return score_and_claim_tables(rows, claims, HeldOutScorer(study.data))


def compare_rewards(study: Study) -> str:
    """Trains one XE model further on each of the paper's rewards, and returns the tables."""
    start = study.train_xe("att")

    def train_seeds(name: str, *settings: str) -> list[TrainedModel]:
        return [
            study.train_rl(f"{name}-seed-{seed}", start, *_RL_SETTINGS, *settings, f"seed={seed}") for seed in SEEDS
        ]

    rows = {
        "lambda 0": Row(train_seeds("lambda-0", "rl.rl_weight=0"), paper_cider=96.9),
        "CIDEr reward": Row(train_seeds("cider"), paper_cider=97.0),
        "hinge (text)": Row(train_seeds("text", *_PAPER_HINGE), paper_cider=98.4),
        "hinge (similarity)": Row(train_seeds("similarity", *_PAPER_HINGE, _SIMILARITY_VARIANT), paper_cider=99.9),
    }
    claims = [
        ("CIDEr reward", "lambda 0"),
        ("hinge (text)", "lambda 0"),
        ("hinge (similarity)", "lambda 0"),
        ("hinge (similarity)", "hinge (text)"),
        ("hinge (similarity)", "CIDEr reward"),
    ]
    return score_and_claim_tables(rows, claims, HeldOutScorer(study.data))


def compare_layers(study: Study) -> str:
    """Trains on the hinge reward with one, a quarter and all of its encoder's layers, and returns the tables."""
    start = study.train_xe("att")

    overrides = dict(setting.split("=", 1) for setting in study.overrides)
    encoder = overrides.get("hinge.encoder", _BERT)
    depth = load_pretrained_component(transformers.AutoConfig, encoder).num_hidden_layers
    # The paper's best result uses a quarter of its encoder's layers.
    layer_counts = sorted({1, math.ceil(depth / 4), depth})

    # The control has the same name as the first seed of `compare_rewards`, so that the two tables share the run.
    control = study.train_rl("lambda-0-seed-0", start, *_RL_SETTINGS, "rl.rl_weight=0")
    rows = {"lambda 0": Row([control])}
    claims = []

    hinge_settings = (*_RL_SETTINGS, *_PAPER_HINGE, _SIMILARITY_VARIANT, f"hinge.encoder={encoder}")
    for layers in layer_counts:
        model = study.train_rl(f"layers-{layers}", start, *hinge_settings, f"hinge.layers={layers}")
        if layers == 1:
            rows["last layer"] = Row([model])
            claims.append(("last layer", "lambda 0"))
        else:
            name = f"last {layers} layers"
            rows[name] = Row([model])
            claims.append((name, "last layer"))

    return score_and_claim_tables(rows, claims, HeldOutScorer(study.data))
