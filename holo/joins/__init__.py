"""Similarity joins, in memory or in a database, and match rules that are learned as join conditions."""
