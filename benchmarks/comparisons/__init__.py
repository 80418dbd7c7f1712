"""Repeats the comparisons of the TD paper and the SC-RANK paper on one data set, for the tables of docs/results.md."""
