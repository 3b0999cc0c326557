"""Metrics of cleaning and matching results against ground truth."""
