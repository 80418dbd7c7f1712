"""The work of `capcritic audit`: finds the worst captions of a data set, with no references to compare them with."""
