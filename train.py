"""Fit a cleaning or matching model and apply it to its table: python train.py data=example"""

import hydra
from omegaconf import DictConfig

from holo.experiments import jobs


@hydra.main(config_path="configs", config_name="train", version_base="1.3")
def main(config: DictConfig) -> float | None:
    return jobs.launch_job(jobs.run_training, config)


if __name__ == "__main__":
    jobs.run_entry_point(main)
