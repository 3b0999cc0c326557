import json

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from holo.cli.main import app
from holo.crowd import dawid_skene
from holo.crowd.api import consensus
from holo.crowd.dawid_skene import TruthInferenceSettings, infer_truth
from holo.errors import InputError
from holo.io.results import read_result_csv


def simulate_answers(values, skills, task_count=400, seed=0):
    """Every worker answers every task: correctly with probability `skills[worker]`, otherwise at random."""
    rng = np.random.default_rng(seed)
    truth = rng.choice(values, task_count)
    task, worker = np.divmod(np.arange(task_count * len(skills)), len(skills))
    is_informed = rng.random(len(task)) < np.array(skills)[worker]
    return task, worker, np.where(is_informed, truth[task], rng.choice(values, len(task))), truth


def compute_majority_vote_accuracy(task, answer, truth):
    return (pd.Series(answer).groupby(task).agg(lambda task_answers: task_answers.mode()[0]) == truth).mean()


@pytest.mark.parametrize(
    "values", [["no", "yes"], list("abcdef"), [f"{n * 7919:x}" for n in range(999, 3000)]]
)
def test_infer_truth_beats_majority_vote_and_is_calibrated(values):
    task, worker, answer, truth = simulate_answers(values, [0.9, 0.7, 0.3, 0.2, 0.1])
    inferred = infer_truth(task, worker, answer)
    accuracy = (inferred.answers == truth).mean()
    assert accuracy > compute_majority_vote_accuracy(task, answer, truth) + 0.04
    assert inferred.probabilities.mean() == pytest.approx(accuracy, abs=0.05)
    assert inferred.workers["worker"].tolist()[-2:] == [1, 0]


def test_confusion_matrix_captures_swapped_classes():
    task, worker, answer, truth = simulate_answers(list("abc"), [0.6, 0.6, 0.6, 1])
    answer = np.where(worker == 3, pd.Series(answer).replace({"a": "b", "b": "a"}), answer)
    inferred = infer_truth(task, worker, answer)
    assert (inferred.answers == truth).mean() > 0.95
    assert inferred.confusions.set_index(["worker", "truth", "answer"])["share"][3, "a", "b"] > 0.85


def test_typos_support_nearest_answer():
    answers = ["Chicgo", "Boston", "Chicago", "Chicagoo"]
    inferred = infer_truth([0] * 4, range(4), answers, TruthInferenceSettings(answers="typed"))
    assert inferred.answers.tolist() == ["Chicago"]


def test_fold_merges_case_and_spacing_and_returns_most_frequent_form():
    answers = ["new  york", "New York", "New York", "Boston", "Boston"]
    assert infer_truth([0] * 5, range(5), answers).answers.tolist() == ["New York"]
    assert infer_truth([0] * 5, range(5), answers, TruthInferenceSettings(fold=False)).probabilities[0] <= 0.5


def test_infer_truth_handles_single_worker_tie_and_empty_input():
    single_worker = infer_truth(range(50), ["a"] * 50, [True] + [False] * 49)
    assert single_worker.answers.tolist() == [True] + [False] * 49
    assert single_worker.probabilities.min() > 0.8
    assert infer_truth([(1, 2), (1, 2)], ["a", "b"], ["", "x"]).probabilities == pytest.approx([0.5])
    assert not len(infer_truth([], [], []).tasks)


def test_correlated_errors_lower_confidence():
    task, worker, answer, truth = simulate_answers(["no", "yes"], [0.5] * 15)
    shared_answers = np.random.default_rng(1).choice(["no", "yes"], len(truth))
    is_correlated = (task % 2 == 0) & (np.random.default_rng(2).random(len(task)) < 0.4)
    correlated = infer_truth(task, worker, np.where(is_correlated, shared_answers[task], answer))
    assert correlated.probabilities.mean() < infer_truth(task, worker, answer).probabilities.mean()


def test_invalid_answers_raise_input_error(monkeypatch):
    answers = pd.DataFrame({"task": [1, 1], "who": ["a", None], "answer": ["x", "y"]})
    with pytest.raises(InputError, match="with --worker"):
        consensus(answers)
    with pytest.raises(InputError, match="row 1 has no worker"):
        consensus(answers, worker="who")
    monkeypatch.setattr(dawid_skene, "MAX_ANSWER_CANDIDATE_PAIRS", 3)
    with pytest.raises(InputError, match="split the file"):
        consensus(answers.fillna("b"), worker="who")


def test_consensus_command_lists_low_confidence_tasks(tmp_path):
    lines = [
        "Task;Worker;Answer",
        "sure;a;no",
        "sure;a;=1",
        "sure;b;=1",
        "sure;c;=1 ",
        "split;a;no",
        "split;b;=1",
    ]
    (tmp_path / "answers.csv").write_text("\n".join([*lines, "skipped;c;"]))
    result = CliRunner().invoke(
        app, ["consensus", str(tmp_path / "answers.csv"), "--out", str(tmp_path / "out")]
    )
    assert result.exit_code == 0, result.output
    assert "sure,'=1," in (tmp_path / "out/consensus.csv").read_text()
    assert read_result_csv(tmp_path / "out/workers.csv")["answers"].astype(int).sum() == 5
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert summary["questions"] == ["skipped", "split"]
    assert len(summary["notes"]) == 2
