"""Hydra entry points and MLflow tracking."""
