"""The two papers' comparisons, on one data set: the runs, their scores, and the tables of docs/results.md."""
