from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from typer.testing import CliRunner

import holo
from holo.cli.main import app
from holo.crowd.label_recovery import PairFactors
from holo.datasets.graphs import make_noisy_labels, sample_task_pairs

RNG = np.random.default_rng(7)
CLASSES, PAIRS = RNG.integers(5, size=500), sample_task_pairs(500, 2000, RNG)


def find_errors(result):
    return result.tasks["answer"].astype(int) != CLASSES[result.tasks["task"].astype(int)]


def test_beliefs_on_a_tree_equal_brute_force():
    rng, ends, priors = (
        np.random.default_rng(0),
        np.array([[0, 1, 1, 3], [1, 2, 3, 4]]),
        np.array([0.5, 0.3, 0.2]),
    )
    is_same, scores = np.array([True, False, True, False]), np.log(priors * rng.random((5, 3)))
    factors = PairFactors(
        ends, pd.DataFrame({"pair": range(4), "worker": 0, "is_same": is_same}), (5, 3), 0.9
    )
    for _ in range(30):
        factors.update_messages(scores + factors.sum_messages(), priors, 0)
    expected = np.zeros((5, 3))
    for classes in map(np.array, product(range(3), repeat=5)):
        is_equal = classes[ends[0]] == classes[ends[1]]
        couplings = 1 - factors.homophily + factors.homophily * is_equal / priors[classes[ends[0]]]
        likelihood = (np.where(is_equal == is_same, 0.9, 0.1) * couplings).prod()
        expected[range(5), classes] += likelihood * np.exp(scores[range(5), classes].sum())
    assert softmax(scores + factors.sum_messages(), 1) == pytest.approx(
        expected / expected[0].sum(), abs=1e-4
    )


def test_pairs_halve_the_error_with_calibrated_probabilities():
    labels, pairs = make_noisy_labels(CLASSES, PAIRS, 0.2, 0.05)
    result = holo.consensus(labels, pairs=pairs)
    assert find_errors(result).mean() < 0.5 * (labels["answer"] != CLASSES).mean()
    assert 1 - result.tasks["probability"].mean() == pytest.approx(find_errors(result).mean(), abs=0.025)
    assert result.counts["changed"] == (result.tasks["answer"].astype(int) != labels["answer"]).sum()
    worker = result.workers.set_index("worker").loc["1"]
    assert (worker["accuracy"], worker["pair_accuracy"]) == pytest.approx((0.8, 0.95), abs=0.04)


def test_random_pair_answers_rarely_change_labels_and_identify_their_worker():
    labels, random_pairs = make_noisy_labels(CLASSES, PAIRS, 0.1, 0.5)
    assert holo.consensus(labels, pairs=random_pairs).counts["changed"] < 3
    pairs = pd.concat(
        [
            random_pairs.assign(worker="random"),
            make_noisy_labels(CLASSES, PAIRS, 0, 0.05, 1)[1].assign(worker="careful"),
        ]
    )
    accuracy = holo.consensus(labels, pairs=pairs).workers.set_index("worker")["pair_accuracy"]
    assert accuracy["random"] < 0.6 < 0.9 < accuracy["careful"]


def test_pairs_correct_tasks_that_mislead_every_worker():
    labels, pairs = make_noisy_labels(CLASSES, PAIRS, 0.2, 0.05)
    unanimous_labels = pd.concat(labels.assign(worker=worker) for worker in "abcd")
    assert find_errors(holo.consensus(unanimous_labels, pairs=pairs)).mean() < 0.1


def test_unlabelled_tasks_get_a_class_from_same_answers():
    labels, pairs = make_noisy_labels(CLASSES, sample_task_pairs(500, 8000, np.random.default_rng(1)), 0.1, 0)
    result = holo.consensus(labels[:200], pairs=pairs[pairs["answer"] == "same"])
    assert len(result.tasks) > 490 and find_errors(result).mean() < 0.02


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ({"left_task": [0], "answer": "same"}, "no column 'right_task'"),
        ({"left_task": [0], "right_task": 1, "answer": "maybe"}, "row 0 .* neither same nor different"),
        ({"left_task": [0], "right_task": 0, "answer": "same"}, "paired with itself"),
        ({"left_task": [None], "right_task": 1, "answer": "same"}, "a task is blank"),
        ({"left_row": [8], "right_row": 9, "Match": "no"}, "No answered pair names a task"),
    ],
)
def test_invalid_pairs_name_the_cause(pairs, message):
    with pytest.raises(holo.InputError, match=message):
        holo.consensus(pd.DataFrame({"task": [0, 1], "answer": "a"}), pairs=pd.DataFrame(pairs))


def test_command_writes_pairs_and_escaped_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    labels, pairs = make_noisy_labels(CLASSES, PAIRS, 0.2, 0.05)
    labels.assign(answer="<b>" + labels["answer"].astype(str)).to_csv("labels.csv", index=False)
    pairs.to_csv("pairs.csv", index=False)
    assert (
        "pairs changed" in CliRunner().invoke(app, ["consensus", "labels.csv", "--pairs", "pairs.csv"]).stdout
    )
    assert 0.02 < pd.read_csv("out/task_pairs.csv")["overruled"].mean() < 0.06
    report = (tmp_path / "out/report.html").read_text()
    assert "Changed by pairs" in report and "&lt;b&gt;3" in report
