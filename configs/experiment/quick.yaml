# @package _global_
# A shorter fit, which takes about half the time.
inference:
  rounds: 2
  fit_cells: 15000
trainer:
  steps: 20
