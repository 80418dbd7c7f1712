"""Benchmarks of `capcritic caption` and `capcritic audit`."""
