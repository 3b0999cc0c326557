# Stop asking when at most one result is expected to be missing.
tolerance: 1.0
