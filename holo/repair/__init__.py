"""Repair decisions, their explanations, and the repair methods that enforce rules."""
