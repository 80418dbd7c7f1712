"""Makes the tables for "Temporal-difference learning with sampling baseline for image captioning", the TD paper.

SR-Greedy is the paper's name for plain self-critical training. TD-Greedy adds a discount, gamma, and TD-Multinomial
also takes a sampled caption as the baseline in place of the greedy one.
"""

from collections.abc import Mapping

from benchmarks.comparisons.scores import HeldOutScorer
from benchmarks.comparisons.study import SEEDS, Study, TrainedModel
from benchmarks.comparisons.tables import Row, markdown_table, score_and_claim_tables
from capcritic.services.train.run_folder import Scores

GAMMAS = (0.8, 0.9, 0.97)
BEAMS = (1, 3, 5, 7, 10)
# Each claim says that the first row has a higher CIDEr than the second.
CLAIMS = [
    ("SR-Greedy", "XE"),
    ("TD-Greedy", "SR-Greedy"),
    ("TD-Greedy (discount from the limit)", "SR-Greedy"),
    ("TD-Multinomial", "TD-Greedy"),
    ("TD-Multinomial", "TD-Multinomial (FC model)"),
    ("leave-one-out (ours)", "SR-Greedy"),
]

GammaSweep = Mapping[float, Scores]
"""The validation scores of TD-Greedy at each gamma below 1."""


def compare_td_methods(study: Study) -> str:
    """Trains the paper's methods, and returns the tables of test scores, claims, gammas and beam sizes."""
    att = study.train_xe("att")
    sr_greedy = _train_seeds(study, att, "greedy")

    sweeps = {discount_from: _sweep_gamma(study, att, discount_from) for discount_from in ("end", "limit")}
    end_gamma = _best_gamma(sweeps["end"])
    limit_gamma = _best_gamma(sweeps["limit"])

    td_greedy = _train_seeds(study, att, "greedy", gamma=end_gamma)
    td_greedy_from_limit = _train_seeds(study, att, "greedy", gamma=limit_gamma, discount_from="limit")
    td_multinomial = _train_seeds(study, att, "sample", gamma=end_gamma)
    leave_one_out = _train_seeds(study, att, "leave-one-out")

    fc = study.train_xe("fc", "model.kind=fc")
    fc_td_multinomial = _train_seeds(study, fc, "sample", gamma=end_gamma)

    rows = {
        "XE": Row([att], paper_cider=96.3),
        "SR-Greedy": Row(sr_greedy, paper_cider=107.4),
        "TD-Greedy": Row(td_greedy, paper_cider=108.7),
        "TD-Greedy (discount from the limit)": Row(td_greedy_from_limit, paper_cider=108.7),
        "TD-Multinomial": Row(td_multinomial, paper_cider=109.8),
        "leave-one-out (ours)": Row(leave_one_out),
        "XE (FC model)": Row([fc]),
        "TD-Multinomial (FC model)": Row(fc_td_multinomial),
    }
    tables = [
        score_and_claim_tables(rows, CLAIMS, HeldOutScorer(study.data)),
        _gamma_table(sweeps, undiscounted=sr_greedy[0].validation_scores),
        _beam_table(study, {"XE": att, "TD-Multinomial": td_multinomial[0]}),
    ]
    return "\n\n".join(tables)


def _train(
    study: Study, start: TrainedModel, baseline: str, *, gamma: float, discount_from: str, seed: int
) -> TrainedModel:
    settings = [f"rl.baseline={baseline}", f"rl.gamma={gamma}", f"rl.discount_from={discount_from}", f"seed={seed}"]
    if baseline == "leave-one-out":
        # This scores 190 captions in a step, which is close to the 192 of the other methods.
        settings += ["rl.samples=5", "rl.batch_size=38"]

    name = f"{start.run.name}-{baseline}-gamma-{gamma}-{discount_from}-seed-{seed}"
    return study.train_rl(name, start, *settings)


def _train_seeds(
    study: Study, start: TrainedModel, baseline: str, *, gamma: float = 1, discount_from: str = "end"
) -> list[TrainedModel]:
    return [_train(study, start, baseline, gamma=gamma, discount_from=discount_from, seed=seed) for seed in SEEDS]


def _sweep_gamma(study: Study, start: TrainedModel, discount_from: str) -> GammaSweep:
    sweep = {}
    for gamma in GAMMAS:
        model = _train(study, start, "greedy", gamma=gamma, discount_from=discount_from, seed=0)
        sweep[gamma] = model.validation_scores
    return sweep


def _best_gamma(sweep: GammaSweep) -> float:
    return max(sweep, key=lambda gamma: sweep[gamma]["cider"])


def _gamma_table(sweeps: Mapping[str, GammaSweep], undiscounted: Scores) -> str:
    """Returns the table of the sweeps. At gamma 1 nothing is discounted, so all its rows end with the same run."""
    rows = []
    for discount_from, sweep in sweeps.items():
        cells = [f"discount from the {discount_from}"]
        for scores in (*sweep.values(), undiscounted):
            cells.append(f"{100 * scores['cider']:.1f}, {scores['length']:.1f} words")
        rows.append(cells)
    return markdown_table(["TD-Greedy's validation CIDEr (times 100) and length, by gamma", *GAMMAS, 1], rows)


def _beam_table(study: Study, models: Mapping[str, TrainedModel]) -> str:
    rows = []
    for name, model in models.items():
        cells = [f"{100 * cider:.1f}" for cider in study.cider_by_beam(model, BEAMS)]
        rows.append([name, *cells])
    return markdown_table(["validation CIDEr (times 100), by beam size", *BEAMS], rows)
