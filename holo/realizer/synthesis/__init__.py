"""Rewrites learned from labels: small programs, and the conditions under which they apply."""
