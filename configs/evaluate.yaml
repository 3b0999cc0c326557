defaults:
  - evaluate_schema
  - _self_
  - hydra: default
  - data: example
  - decision: repair
