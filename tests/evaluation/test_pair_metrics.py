import json

from holo.evaluation.pair_metrics import evaluate_matching_run


def test_pair_labels_with_answer_synonyms_are_accepted_as_truth(tmp_path):
    summary = {"task": "matching", "command": "score", "keys": []}
    (tmp_path / "summary.json").write_text(json.dumps(summary))
    (tmp_path / "clusters.csv").write_text("row,cluster\n0,0\n1,0\n2,2\n3,2\n")
    (tmp_path / "truth.csv").write_text("left_row,right_row,match\n0,1,Y\n2,3,same\n1,2,no\n")
    assert evaluate_matching_run(tmp_path, str(tmp_path / "truth.csv"))["pair_f1"] == 1
