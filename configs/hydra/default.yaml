run:
  dir: ${tracking.folder}/${hydra.job.name}/${now:%Y-%m-%d_%H-%M-%S.%f}
sweep:
  dir: ${tracking.folder}/sweep/${now:%Y-%m-%d_%H-%M-%S.%f}
# Hydra's copy of the config would contain passwords. summary.json and MLflow get a redacted copy.
output_subdir: null
job_logging:
  root:
    level: WARNING
    handlers: [console]
  handlers:
    file:
      delay: true
callbacks:
  passwords:
    _target_: holo.experiments.jobs.PasswordGuardCallback
