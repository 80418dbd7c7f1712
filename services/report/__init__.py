"""The HTML reports of training runs and of evaluations, and the tables that compare systems."""
