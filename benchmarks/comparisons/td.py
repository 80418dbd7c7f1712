"""The table of "Temporal-difference learning with sampling baseline for image captioning"."""

from benchmarks.comparisons.scores import HeldOutScores
from benchmarks.comparisons.study import SEEDS, Model, Study
from benchmarks.comparisons.tables import Row, results_and_claims, table

DISCOUNTS = (0.8, 0.9, 0.97)
BEAMS = (1, 3, 5, 7, 10)
CLAIMS = [
    ("SR-Greedy", "XE"),
    ("TD-Greedy", "SR-Greedy"),
    ("TD-Greedy, from the limit", "SR-Greedy"),
    ("TD-Multinomial", "TD-Greedy"),
    ("TD-Multinomial", "TD-Multinomial, FC"),
    ("leave-one-out (ours)", "SR-Greedy"),
]


def compare(study: Study) -> str:
    def rl(start: Model, baseline: str, gamma: float = 1, origin: str = "end", seed: int = 0) -> Model:
        settings = [f"rl.baseline={baseline}", f"rl.gamma={gamma}", f"rl.discount_from={origin}", f"seed={seed}"]
        if baseline == "leave-one-out":  # 190 captions are scored in a step, where the others have 192.
            settings += ["rl.samples=5", "rl.batch_size=38"]
        return study.rl(f"{start.run.name}-{baseline}-gamma-{gamma}-{origin}-seed-{seed}", start, *settings)

    def seeds(start: Model, baseline: str, gamma: float = 1, origin: str = "end") -> list[Model]:
        return [rl(start, baseline, gamma, origin, seed) for seed in SEEDS]

    att = study.xe("att")
    plain = seeds(att, "greedy")
    swept = {at: {each: rl(att, "greedy", each, at).validation for each in DISCOUNTS} for at in ("end", "limit")}
    gamma = {at: max(DISCOUNTS, key=lambda each: scores[each]["cider"]) for at, scores in swept.items()}
    rows = {
        "XE": Row([att], 96.3),
        "SR-Greedy": Row(plain, 107.4),
        "TD-Greedy": Row(seeds(att, "greedy", gamma["end"]), 108.7),
        "TD-Greedy, from the limit": Row(seeds(att, "greedy", gamma["limit"], "limit"), 108.7),
        "TD-Multinomial": Row(seeds(att, "sample", gamma["end"]), 109.8),
        "leave-one-out (ours)": Row(seeds(att, "leave-one-out")),
        "XE, FC": Row([fc := study.xe("fc", "model.kind=fc")]),
        "TD-Multinomial, FC": Row(seeds(fc, "sample", gamma["end"])),
    }

    def sweep(origin: str) -> list[str]:
        cells = (*swept[origin].values(), plain[0].validation)
        return [f"from the {origin}", *(f"{100 * each['cider']:.1f}, {each['length']:.1f} words" for each in cells)]

    def beams(name: str) -> list[str]:
        return [name, *(f"{100 * cider:.1f}" for cider in study.by_beam(rows[name].seeds[0], BEAMS))]

    return "\n\n".join(
        [
            results_and_claims(rows, CLAIMS, HeldOutScores(study.data)),
            table(["validation CIDEr of TD-Greedy, by gamma", *DISCOUNTS, 1], map(sweep, swept)),
            table(["validation CIDEr, by beam", *BEAMS], map(beams, ("XE", "TD-Multinomial"))),
        ]
    )
