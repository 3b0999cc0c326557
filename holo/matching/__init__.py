"""Entity resolution: deduplicate one table or link two.

`pipeline` runs the stages: field mapping, record encoding, blocking, comparison, pair scoring and clustering.
`api` and `estimator` are the Python interface, and `artifacts` writes the output files.
"""
