"""The table of "Temporal-difference learning with sampling baseline for image captioning"."""

from benchmarks.comparisons.scores import HeldOutScores
from benchmarks.comparisons.study import Model, Study
from benchmarks.comparisons.tables import Row, results_and_claims, table

SEEDS = (0, 1, 2)
DISCOUNTS = (0.9, 0.97, 0.99)
BEAMS = (1, 3, 5, 7, 9, 10)
CLAIMS = [
    ("SR-Greedy", "XE"),
    ("TD-Greedy", "SR-Greedy"),
    ("TD-Multinomial", "TD-Greedy"),
    ("TD-Multinomial, ATT", "TD-Multinomial"),
    ("leave-one-out (ours)", "TD-Multinomial"),
]


def compare(study: Study) -> str:
    def rl(start: Model, baseline: str, gamma: float, seed: int = 0) -> Model:
        settings = [f"rl.baseline={baseline}", f"rl.gamma={gamma}", f"seed={seed}"]
        if baseline == "leave-one-out":  # 60 captions are scored in a step, where the others have 64.
            settings += ["rl.samples=5", "rl.batch_size=12"]
        return study.rl(f"{start.run.name}-{baseline}-gamma-{gamma}-seed-{seed}", start, *settings)

    fc = study.xe("fc")
    swept = {gamma: rl(fc, "greedy", gamma).validation["cider"] for gamma in (*DISCOUNTS, 1)}
    gamma = max(DISCOUNTS, key=lambda each: swept[each])
    rows = {
        "XE": Row([fc], 96.3),
        "SR-Greedy": Row([rl(fc, "greedy", 1, seed) for seed in SEEDS], 107.4),
        "TD-Greedy": Row([rl(fc, "greedy", gamma, seed) for seed in SEEDS], 108.7),
        "TD-Multinomial": Row([rl(fc, "sample", gamma, seed) for seed in SEEDS], 109.8),
        "leave-one-out (ours)": Row([rl(fc, "leave-one-out", 1, seed) for seed in SEEDS]),
        "XE, ATT": Row([att := study.xe("att", "model.kind=att")]),
        "TD-Multinomial, ATT": Row([rl(att, "sample", gamma)], 111.6),
    }
    beams = {name: study.by_beam(rows[name].seeds[0], BEAMS) for name in ("XE", "TD-Multinomial")}
    gammas = [f"{each} (chosen)" if each == gamma else each for each in swept]
    return "\n\n".join(
        [
            results_and_claims(rows, CLAIMS, HeldOutScores(study.data)),
            table(
                ["gamma", *gammas], [["validation CIDEr, greedy baseline", *(f"{100 * x:.1f}" for x in swept.values())]]
            ),
            table(
                ["beam", *BEAMS],
                ([f"validation CIDEr, {name}", *(f"{100 * x:.1f}" for x in beams[name])] for name in beams),
            ),
        ]
    )
