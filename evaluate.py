"""Score a table with a saved model: python evaluate.py checkpoint=PATH_OR_RUN_ID data=example"""

import hydra
from omegaconf import DictConfig

from holo.experiments import jobs


@hydra.main(config_path="configs", config_name="evaluate", version_base="1.3")
def main(config: DictConfig) -> float | None:
    return jobs.launch_job(jobs.run_evaluation, config)


if __name__ == "__main__":
    jobs.run_entry_point(main)
