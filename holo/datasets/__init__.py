"""Synthetic datasets for the demo, the tests and the benchmarks."""
