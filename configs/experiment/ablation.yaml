# @package _global_
# Ablate the realizer, the user's rules and AutoFD. Select the tables with data=a,b,c.
tracking:
  experiment: ablation
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      realizer: learned,none
      discovery: autofd,none
      rules: none,given
