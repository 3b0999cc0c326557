"""Errors that a value shows by itself: representations, variants and invalid values. Imports no torch."""
