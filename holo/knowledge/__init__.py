"""Offline knowledge about words, names, units and identifiers. It is loaded on first use."""
