"""Inference in the cleaning model: candidate generation, posteriors, row scoring and EM."""
