"""Run Raha and then Baran on one table, with 20 rows labelled from the truth, and print their F1 as JSON.

benchmarks/labels.py starts this script with the interpreter of Raha's environment.
"""

import json
import sys
from pathlib import Path

import raha


def main(dirty_path: str, clean_path: str) -> None:
    detection, correction = raha.Detection(), raha.Correction()
    detection.SAVE_RESULTS = correction.SAVE_RESULTS = False
    detection.VERBOSE = correction.VERBOSE = False
    dataset_config = {"name": Path(dirty_path).parent.name, "path": dirty_path, "clean_path": clean_path}
    dataset = detection.initialize_dataset(dataset_config)
    detection.run_strategies(dataset)
    detection.generate_features(dataset)
    detection.build_clusters(dataset)
    while len(dataset.labeled_tuples) < detection.LABELING_BUDGET:
        detection.sample_tuple(dataset)
        detection.label_with_ground_truth(dataset)
    detection.propagate_labels(dataset)
    detection.predict_labels(dataset)

    # Correction.run would do nothing, because detection has used the whole labelling budget.
    dataset = correction.initialize_dataset(dataset)
    correction.initialize_models(dataset)
    labelled_rows = list(dataset.labeled_tuples)
    for row in labelled_rows:
        dataset.sampled_tuple = row
        correction.update_models(dataset)
        correction.predict_corrections(dataset)
    # Each has the precision, recall and F1 of detection, then the same three of correction.
    detection_metrics, correction_metrics = (
        dataset.get_data_cleaning_evaluation(cells)
        for cells in (dataset.detected_cells, dataset.corrected_cells)
    )
    print(json.dumps({"detect_f1": detection_metrics[2], "repair_f1": correction_metrics[5]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
