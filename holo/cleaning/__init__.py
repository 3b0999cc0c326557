"""Fit a cleaning model, and detect and repair erroneous cells with it.

`api`, `estimator` and `runs` are the entry points. They call `pipeline`, which runs `encoding`, `fit` and
`score`. A fit is stored as a `checkpoint`; a scored table is a `result`, which `artifacts` writes to files.
"""
