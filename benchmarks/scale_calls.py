"""Run one feature through the Python API in a separate process, for benchmarks/scale.py."""

import json
import logging
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

import holo
from holo.progress import StageTracker, logger


class StageCostHandler(logging.Handler):
    """Accumulates the costs that `StageTracker` logs, under the same keys as summary.json."""

    def __init__(self) -> None:
        super().__init__()
        self.costs: dict[str, Any] = defaultdict(lambda: defaultdict(float))

    def emit(self, record: logging.LogRecord) -> None:
        assert isinstance(record.args, tuple)
        stage, seconds, cpu_seconds, peak_mb = record.args
        self.costs["seconds"][stage] += seconds
        self.costs["cpu_seconds"][stage] += cpu_seconds
        self.costs["peak_mb"][stage] = peak_mb


def main(feature: str, data_directory: Path, output_directory: Path, task: dict[str, Any]) -> None:
    handler, stages, key = StageCostHandler(), StageTracker(), task["key"]

    def read_table(name: str = "dirty") -> pd.DataFrame:
        with stages.time_stage("pandas"):
            return pd.read_csv(data_directory / f"{name}.csv", dtype=str, keep_default_na=False)

    calls_by_feature: dict[str, Callable[[], Any]] = {
        "unit": lambda: pd.read_csv(data_directory / "dirty.csv").to_csv(
            output_directory / "copy.csv", index=False
        ),
        "clean": lambda: holo.clean(read_table(), key=key).table,
        "score": lambda: holo.load(task["model"]).transform(read_table()),
        "profile": lambda: holo.profile(read_table()),
        "discover": lambda: holo.discover(read_table(), key=key),
        "check": lambda: holo.check(read_table(), data_directory / "rules.txt", key=key).violations,
        "dedupe": lambda: holo.dedupe(read_table(), key=key).clusters,
        "link": lambda: holo.link(read_table("left"), read_table("right"), key=key).matches,
        "distil": lambda: holo.distil(read_table("left"), read_table("right"), key=key),
        "multijoin": lambda: holo.multijoin(
            {name: read_table(name) for name in task["linked_tables"]}, on=task["multijoin_condition"]
        ),
        "verify": lambda: holo.verify(read_table("claims"), read_table("facts")),
        "join": lambda: holo.join(read_table(), on=task["condition"]),
        "consensus": lambda: holo.consensus(read_table("answers")).tasks,
        "query": lambda: cleaning_result.query(task["query"]),
    }
    cleaning_result: Any = holo.clean(read_table(), key=key) if feature == "query" else None
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    with stages.time_stage("call"):
        calls_by_feature[feature]()
    (output_directory / "summary.json").write_text(json.dumps(handler.costs))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), json.loads(sys.argv[4]))
