"""Supervision: cell labels, pair labels and reference tables, and the preprocessing that applies them."""
