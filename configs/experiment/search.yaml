# @package _global_
# Hyperparameter search on held-out labels. Requires data.labels and the extra `sweeps`.
defaults:
  - override /hydra/sweeper: optuna

objective: holdout_repair_f1
holdout:
  share: 0.5
tracking:
  experiment: search
hydra:
  mode: MULTIRUN
  sweeper:
    direction: maximize
    n_trials: 20
    n_jobs: 2  # trials per batch, and so the maximum concurrency of a parallel launcher
    sampler:
      seed: 0
      n_startup_trials: 8
    params:
      decision.min_confidence: interval(0.5, 0.98)
      intension.regularisation: tag(log, interval(0.03, 3))
      intension.per_context: range(2, 6)
      inference.rounds: range(2, 4)
