# Prune fewer candidates.
per_context: 6
per_column: 12
