"""Scores a system's predictions against their references, and compares several systems.

Start at evaluator.py, which runs these steps in order:

1. sources.py reads the predictions and the references.
2. joining.py chooses the columns to join them on, and pairing.py gives each prediction its references.
3. leftovers.py and sanity_checks.py look for signs that the wrong text was read.
4. reference_sets.py prepares the references for the metrics, and metrics.py measures the predictions.
5. score_warnings.py and signature.py say what a reader of the scores should know.

systems.py runs the first three steps for all the systems of an evaluation. bootstrap.py and standings.py add
confidence intervals and significance tests.
"""
