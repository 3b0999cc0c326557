# The defaults are in TrainConfig (train_schema). Each group option lists only its overrides.
defaults:
  - train_schema
  - _self_
  - hydra: default
  - data: example
  - rules: given
  - discovery: autofd
  - intension: default
  - realizer: learned
  - inference: em
  - trainer: default
  - detection: posterior
  - decision: repair
  - matching: default
  - multijoin: exact
  - consensus: auto
  - verify: default
  - experiment: null
