"""The Dawid-Skene model of workers' answers, fitted by EM, for classes and for free text.

Each worker's confusion matrix is shrunk towards the crowd's, scaled by the worker's skill. It is estimated
leave-one-out: no answer contributes to the matrix that scores it.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from rapidfuzz.distance import OSA
from rapidfuzz.process import cpdist

from holo.array_ops import compute_segment_ids, concatenate_ranges, pack_row_pairs
from holo.errors import InputError
from holo.settings import choice_field, fraction_field
from holo.similarity.characters import fold_case_and_spacing, get_text_lengths

MAX_ANSWER_CANDIDATE_PAIRS = 30_000_000
CORRECT_ANSWER, TYPO_ANSWER, OTHER_ANSWER = range(3)  # relation of a free-text answer to the true value
_PRIOR_TYPO_FRACTION = 0.1  # of the wrong free-text answers
_MAX_TYPO_EDIT_RATIO = 0.34  # maximum edits per character of a typo
_MAX_TYPO_EDITS = 3  # maximum edit distance of a typo
_EDITS_PER_POSITION = 30  # possible edits at one character position, in the typo likelihood
_CHARACTER_PROBABILITY = 0.1  # per character, in the pseudo-count of a value that no other task has
_MIN_VALUE_PSEUDO_COUNT = 1e-5  # its lower bound, as two workers can make the same mistake

CROWD_PRIOR_STRENGTH = 10  # pseudo-count of the crowd's confusion matrix, class priors and error correlation
SKILL_PRIOR_STRENGTH = 8  # pseudo-count that shrinks a worker's accuracy towards the crowd's
_CELL_PRIOR_STRENGTH = 2  # pseudo-count per cell that shrinks a worker's confusion matrix towards the crowd's
_CONVERGENCE_TOLERANCE = 1e-4  # EM stops when no posterior probability changes by this much

_ANSWER_TYPE_NAMES = np.array(["right", "misspelt", "other"], object)  # indexed by answer type
_WORKER_COLUMNS = ["worker", "answers", "accuracy"]
_CONFUSION_COLUMNS = ["worker", "truth", "answer", "answers", "share"]

MAX_CLASSES = 30  # with more distinct answers, `auto` selects free text
_MAX_UNCONDITIONAL_CLASSES = 3  # with at most this many, `auto` selects classes whatever the answer count
_MAX_PRIOR_ACCURACY = 0.999  # an accuracy of 1 would give any disagreement zero likelihood


@dataclass
class TruthInferenceSettings:
    answers: str = choice_field("auto", "classes", "typed")
    """Answer model: `classes`, `typed` (free text), or `auto` to choose by the number of distinct answers."""
    fold: bool = True
    """Treat answers that differ only in letter case or spacing as equal."""
    accuracy: float = fraction_field(0.8)
    """Prior accuracy of a worker."""
    rounds: int = 50
    """Maximum number of EM iterations."""

    @property
    def prior_accuracy(self) -> float:
        return min(self.accuracy, _MAX_PRIOR_ACCURACY)


@dataclass(frozen=True)
class InferredTruth:
    """The result of `infer_truth`. The arrays are `[tasks]`, in order of first appearance."""

    tasks: np.ndarray
    answers: np.ndarray  # always one of the task's answers, in its original form
    probabilities: np.ndarray
    answer_counts: np.ndarray  # distinct workers per task
    workers: pd.DataFrame  # per worker: the answer count and the expected accuracy
    confusions: pd.DataFrame  # per worker, true value and answer: the expected count and fraction


@dataclass(frozen=True)
class EncodedAnswers:
    """Answers as codes, sorted by task."""

    task_codes: np.ndarray
    worker_codes: np.ndarray
    value_codes: np.ndarray
    value_texts: np.ndarray  # [values]
    raw_codes: np.ndarray  # of each answer's original form
    raw_answers: np.ndarray  # [raw codes]
    task_names: np.ndarray  # [tasks]
    worker_names: np.ndarray  # [workers]

    @classmethod
    def from_columns(
        cls, tasks: ArrayLike, workers: ArrayLike, answers: ArrayLike, should_fold: bool
    ) -> Self:
        """Encode each worker's last answer to each task. Tasks and workers are in order of appearance."""
        (task_codes, task_names), (worker_codes, worker_names), (raw_codes, raw_answers) = (
            pd.factorize(pd.Series(array).to_numpy(), use_na_sentinel=False)
            for array in (tasks, workers, answers)
        )
        is_superseded = pd.DataFrame({"task": task_codes, "worker": worker_codes}).duplicated(keep="last")
        indices = np.flatnonzero(~is_superseded)
        indices = indices[task_codes[indices].argsort(kind="stable")]
        raw_codes, texts = raw_codes[indices], np.array(list(map(str, raw_answers)), object)
        values, texts = pd.factorize(
            (fold_case_and_spacing(texts) if should_fold else texts)[raw_codes], sort=True
        )
        return cls(
            task_codes[indices],
            worker_codes[indices],
            values,
            texts,
            raw_codes,
            raw_answers,
            task_names,
            worker_names,
        )

    @property
    def classes(self) -> np.ndarray:
        """The most frequent original form of each value, `[values]`."""
        order = np.argsort(-np.bincount(self.raw_codes)[self.raw_codes], kind="stable")
        return self.raw_answers[
            self.raw_codes[order[np.unique(self.value_codes[order], return_index=True)[1]]]
        ]

    @property
    def value_frequencies(self) -> np.ndarray:
        return np.bincount(self.value_codes) / len(self.value_codes)


@dataclass(frozen=True)
class AnswerCandidatePairs:
    """Every pair of an answer and a candidate of its task. A candidate is a possible true value of a task."""

    candidate_tasks: np.ndarray  # [candidates], sorted
    candidate_values: np.ndarray  # [candidates]; -1 for a value that no worker gave
    candidate_priors: np.ndarray | None  # [candidates]; None for classes, whose priors are learned
    answer_indices: np.ndarray  # [pairs], like the next four arrays
    candidate_indices: np.ndarray
    confusion_rows: np.ndarray  # the pair's confusion matrix cell; the diagonal means a correct answer
    confusion_columns: np.ndarray
    likelihoods: np.ndarray  # of the exact answer text, given the cell
    prior_confusion: np.ndarray  # prior mean of the crowd's confusion matrix


def infer_truth(
    tasks: ArrayLike, workers: ArrayLike, answers: ArrayLike, settings: TruthInferenceSettings | None = None
) -> InferredTruth:
    """Infer the most probable answer to each task. Only a worker's last answer to a task counts.

    The three arrays have equal length and any hashable values. The empty string is a valid answer.

    >>> infer_truth([7, 7, 7, 9], ["a", "b", "c", "a"], ["no", "yes", "yes", "no"]).answers.tolist()
    ['yes', 'no']
    """
    settings = settings or TruthInferenceSettings()
    encoded = EncodedAnswers.from_columns(tasks, workers, answers, settings.fold)
    if not len(encoded.task_names):
        empty_arrays = encoded.task_names, encoded.raw_answers, np.zeros(0), np.zeros(0, int)
        return InferredTruth(*empty_arrays, *build_empty_worker_tables())
    is_free_text = settings.answers == "typed" or (settings.answers == "auto" and not _are_classes(encoded))
    build_candidates = build_free_text_candidates if is_free_text else build_categorical_candidates
    pairs = build_candidates(encoded, settings.prior_accuracy)
    posterior = fit_dawid_skene(encoded, pairs, settings.rounds)
    p_correct = posterior[pairs.candidate_indices[pairs.confusion_rows == pairs.confusion_columns]]
    best_indices = _select_best_answers(encoded, p_correct)
    return InferredTruth(
        encoded.task_names,
        encoded.raw_answers[encoded.raw_codes[best_indices]],
        p_correct[best_indices],
        np.bincount(encoded.task_codes),
        *build_worker_tables(None if is_free_text else encoded.classes, encoded, pairs, posterior),
    )


def _are_classes(encoded: EncodedAnswers) -> bool:
    """Return whether the values are few and frequent enough to estimate a full confusion matrix."""
    value_count = len(encoded.value_texts)
    return value_count <= _MAX_UNCONDITIONAL_CLASSES or (
        value_count <= MAX_CLASSES and value_count**2 <= len(encoded.value_codes)
    )


def _select_best_answers(encoded: EncodedAnswers, p_correct: np.ndarray) -> np.ndarray:
    """Return the index of each task's most probable answer.

    Ties go to the raw form that is most frequent in the task, and then in all tasks.
    """
    _, group_ids, votes = np.unique(
        pack_row_pairs(encoded.task_codes, encoded.raw_codes), return_inverse=True, return_counts=True
    )
    overall_counts = np.bincount(encoded.raw_codes)[encoded.raw_codes]
    keys = -overall_counts, -votes[group_ids], -p_correct.round(9), encoded.task_codes
    return np.lexsort(keys)[np.flatnonzero(np.diff(encoded.task_codes, prepend=-1))]


def build_categorical_candidates(encoded: EncodedAnswers, accuracy: float) -> AnswerCandidatePairs:
    """Make every class a candidate of every task, with a `[classes, classes]` confusion matrix."""
    class_count = len(encoded.value_texts)
    tasks, values = np.divmod(np.arange((encoded.task_codes[-1] + 1) * class_count), class_count)
    answer_indices, candidate_indices = _pair_answers_with_candidates(encoded, tasks)
    confusion_cells = values[candidate_indices], encoded.value_codes[answer_indices]
    confusion = accuracy * np.eye(class_count) + (1 - accuracy) * encoded.value_frequencies
    return AnswerCandidatePairs(
        tasks,
        values,
        None,
        answer_indices,
        candidate_indices,
        *confusion_cells,
        np.ones(len(answer_indices)),
        confusion,
    )


def build_free_text_candidates(encoded: EncodedAnswers, accuracy: float) -> AnswerCandidatePairs:
    """Make each task's answers and one unseen value its candidates. The confusion matrix is `[1, 3]`."""
    key_stride = len(encoded.value_texts) + 1
    unseen_keys = np.arange(encoded.task_codes[-1] + 1) * key_stride
    tasks, values = np.divmod(
        np.union1d(encoded.task_codes * key_stride + encoded.value_codes + 1, unseen_keys), key_stride
    )
    values -= 1
    answer_indices, candidate_indices = _pair_answers_with_candidates(encoded, tasks)
    answer_values, true_values = encoded.value_codes[answer_indices], values[candidate_indices]
    # A value's prior is its frequency in other tasks, plus a pseudo-count that decays with its length.
    lengths, other_task_counts = get_text_lengths(encoded.value_texts), np.bincount(values[values >= 0]) - 1
    value_priors = (
        other_task_counts + np.maximum(_CHARACTER_PROBABILITY**lengths, _MIN_VALUE_PSEUDO_COUNT)
    ) / len(values)
    priors = np.where(values >= 0, value_priors[values], 0)
    priors[values < 0] = 1 - np.bincount(tasks, priors)

    max_lengths = np.maximum(lengths[answer_values], lengths[true_values])
    distances = cpdist(
        encoded.value_texts[answer_values],
        encoded.value_texts[true_values],
        scorer=OSA.distance,
        score_cutoff=_MAX_TYPO_EDITS,
    )
    max_distances = np.minimum(_MAX_TYPO_EDIT_RATIO * max_lengths, _MAX_TYPO_EDITS)
    answer_types = np.where(distances <= max_distances, TYPO_ANSWER, OTHER_ANSWER)
    answer_types[true_values == answer_values], answer_types[true_values < 0] = CORRECT_ANSWER, OTHER_ANSWER
    typo_likelihoods = (_EDITS_PER_POSITION * (max_lengths + 1.0)) ** -distances.astype(float)
    answer_priors = value_priors[answer_values]
    likelihoods = np.choose(answer_types, [1, np.maximum(typo_likelihoods, answer_priors), answer_priors])
    confusion = np.array(
        [[accuracy, (1 - accuracy) * _PRIOR_TYPO_FRACTION, (1 - accuracy) * (1 - _PRIOR_TYPO_FRACTION)]]
    )
    return AnswerCandidatePairs(
        tasks,
        values,
        priors,
        answer_indices,
        candidate_indices,
        np.zeros_like(answer_types),
        answer_types,
        likelihoods,
        confusion,
    )


def _pair_answers_with_candidates(
    encoded: EncodedAnswers, candidate_tasks: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the answer index and the candidate index of every pair that shares a task."""
    counts = np.bincount(candidate_tasks)[encoded.task_codes]
    if counts.sum() > MAX_ANSWER_CANDIDATE_PAIRS:
        raise InputError(
            f"The answers and their tasks' possible values make {counts.sum():,} comparisons, and the limit "
            f"is {MAX_ANSWER_CANDIDATE_PAIRS:,}. Check the task column, or split the file by task."
        )
    first_candidates = np.searchsorted(candidate_tasks, encoded.task_codes)
    return compute_segment_ids(counts), concatenate_ranges(first_candidates, counts)


def fit_dawid_skene(encoded: EncodedAnswers, pairs: AnswerCandidatePairs, max_iterations: int) -> np.ndarray:
    """Run EM, and return the posterior probability of each candidate, `[candidates]`."""
    has_multiple_answers = np.bincount(encoded.task_codes) > 1
    confusion_estimator = ConfusionEstimator(encoded, pairs, has_multiple_answers)
    class_priors = encoded.value_frequencies
    likelihoods = pairs.prior_confusion[pairs.confusion_rows, pairs.confusion_columns]
    posterior = np.zeros(len(pairs.candidate_tasks))
    for _ in range(max_iterations):
        scores = np.log(
            class_priors[pairs.candidate_values] if pairs.candidate_priors is None else pairs.candidate_priors
        )
        scores += np.bincount(pairs.candidate_indices, np.log(likelihoods * pairs.likelihoods))
        previous_posterior, posterior = posterior, _softmax_by_task(scores, pairs.candidate_tasks)
        if np.abs(posterior - previous_posterior).max() < _CONVERGENCE_TOLERANCE:
            break
        if pairs.candidate_priors is None:
            class_priors = confusion_estimator.estimate_class_priors(posterior)
        likelihoods = confusion_estimator.estimate_likelihoods(posterior)
    return _softmax_by_task(
        scores / _compute_design_effects(encoded, pairs, posterior), pairs.candidate_tasks
    )


class ConfusionEstimator:
    """The M step: leave-one-out estimates of the workers' confusion matrices."""

    def __init__(
        self, encoded: EncodedAnswers, pairs: AnswerCandidatePairs, is_informative: np.ndarray
    ) -> None:
        """Only tasks where `is_informative` count. A lone answer would only reinforce the estimate."""
        self.pairs, self.is_informative = pairs, is_informative[pairs.candidate_tasks]
        self.value_frequencies = encoded.value_frequencies
        self.workers = encoded.worker_codes[pairs.answer_indices]
        self.is_correct = pairs.confusion_rows == pairs.confusion_columns
        height, width = pairs.prior_confusion.shape
        self.crowd_cells = pairs.confusion_rows * width + pairs.confusion_columns
        self.rows = np.unique(self.workers * height + pairs.confusion_rows, return_inverse=True)[1]
        self.cells = np.unique(self.rows * width + pairs.confusion_columns, return_inverse=True)[1]

    def estimate_class_priors(self, posterior: np.ndarray) -> np.ndarray:
        """Return the unnormalized prior of each class."""
        class_counts = np.bincount(self.pairs.candidate_values, posterior * self.is_informative)
        return class_counts + CROWD_PRIOR_STRENGTH * self.value_frequencies

    def estimate_likelihoods(self, posterior: np.ndarray) -> np.ndarray:
        """Return the worker's probability of each pair's confusion cell, given the candidate, `[pairs]`."""
        pairs, is_correct = self.pairs, self.is_correct
        weights = (posterior * self.is_informative)[pairs.candidate_indices]
        crowd_confusion = np.bincount(self.crowd_cells, weights, pairs.prior_confusion.size)
        crowd_confusion = (
            crowd_confusion.reshape(pairs.prior_confusion.shape)
            + CROWD_PRIOR_STRENGTH * pairs.prior_confusion
        )
        crowd_confusion /= crowd_confusion.sum(1, keepdims=True)
        crowd_accuracy = crowd_confusion.diagonal()[pairs.confusion_rows]

        def compute_ratio_to_crowd(observed: np.ndarray, expected: np.ndarray) -> np.ndarray:
            prior = SKILL_PRIOR_STRENGTH * (expected @ weights + 1) / (weights.sum() + 2)
            observed_counts = self._sum_other_answers(weights * observed)
            expected_counts = self._sum_other_answers(weights * expected)
            return (observed_counts + prior) / (expected_counts + prior)

        correct_ratio = compute_ratio_to_crowd(is_correct, crowd_accuracy)
        skill_odds_ratio = correct_ratio / compute_ratio_to_crowd(~is_correct, 1 - crowd_accuracy)
        prior = (
            crowd_confusion.ravel()[self.crowd_cells]
            * np.where(is_correct, skill_odds_ratio, 1)
            / (1 + crowd_accuracy * (skill_odds_ratio - 1))
        )
        prior_strength = _CELL_PRIOR_STRENGTH * len(crowd_confusion[0])
        cell_counts, row_counts = (
            np.bincount(group_ids, weights)[group_ids] - weights for group_ids in (self.cells, self.rows)
        )
        return (cell_counts.clip(0) + prior_strength * prior) / (row_counts.clip(0) + prior_strength)

    def _sum_other_answers(self, values: np.ndarray) -> np.ndarray:
        """Sum `values` over the same worker's other answers."""
        worker_sums, answer_sums = (
            np.bincount(group_ids, values)[group_ids]
            for group_ids in (self.workers, self.pairs.answer_indices)
        )
        return (worker_sums - answer_sums).clip(0)


def _compute_design_effects(
    encoded: EncodedAnswers, pairs: AnswerCandidatePairs, posterior: np.ndarray
) -> np.ndarray:
    """Return the number of answers that equal one independent answer, `[candidates]`.

    Errors within a task are correlated, because a difficult task misleads many workers.
    """
    weights = posterior[pairs.candidate_indices]
    is_correct = pairs.confusion_rows == pairs.confusion_columns
    p_correct = np.bincount(pairs.answer_indices, weights * is_correct)
    true_classes = np.bincount(pairs.answer_indices, weights * pairs.confusion_rows).round().astype(int)
    group_keys = encoded.worker_codes * len(pairs.prior_confusion) + true_classes
    groups = np.unique(group_keys, return_inverse=True)[1]
    residuals = p_correct - (np.bincount(groups, p_correct) / np.bincount(groups))[groups]
    sums, squares = np.bincount(encoded.task_codes, residuals), np.bincount(encoded.task_codes, residuals**2)
    other_answer_counts = np.bincount(encoded.task_codes) - 1
    correlation = (sums**2 - squares).sum() / (other_answer_counts @ squares + CROWD_PRIOR_STRENGTH)
    return 1 + max(correlation, 0) * other_answer_counts[pairs.candidate_tasks]


def _softmax_by_task(scores: np.ndarray, tasks: np.ndarray) -> np.ndarray:
    starts = np.flatnonzero(np.diff(tasks, prepend=-1))
    odds = np.exp(scores - np.maximum.reduceat(scores, starts)[tasks])
    return odds / np.bincount(tasks, odds)[tasks]


def build_worker_tables(
    classes: np.ndarray | None,
    encoded: EncodedAnswers,
    pairs: AnswerCandidatePairs,
    posterior: np.ndarray,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the workers in ascending accuracy, and their confusions. `classes` is None for free text."""
    worker_names, (height, width) = encoded.worker_names, pairs.prior_confusion.shape
    row_keys = encoded.worker_codes[pairs.answer_indices] * height + pairs.confusion_rows
    keys = row_keys * width + pairs.confusion_columns
    cells, cell_indices = np.unique(keys, return_inverse=True)
    expected_counts = np.bincount(cell_indices, posterior[pairs.candidate_indices])
    workers, rows, columns = np.unravel_index(cells, (len(worker_names), height, width))

    counts = np.bincount(encoded.worker_codes)
    accuracy = (np.bincount(workers, expected_counts * (rows == columns)) / counts).round(4)
    worker_table = pd.DataFrame(dict(zip(_WORKER_COLUMNS, (worker_names, counts, accuracy), strict=True)))
    fractions = expected_counts / np.bincount(cells // width, expected_counts)[cells // width].clip(1e-12)
    truths, answers = (
        ("", _ANSWER_TYPE_NAMES[columns]) if classes is None else (classes[rows], classes[columns])
    )
    confusion_columns = worker_names[workers], truths, answers, expected_counts.round(2), fractions.round(4)
    confusions = pd.DataFrame(dict(zip(_CONFUSION_COLUMNS, confusion_columns, strict=True)))
    return (
        worker_table.sort_values("accuracy", kind="stable", ignore_index=True),
        confusions[confusions["answers"] > 0].reset_index(drop=True),
    )


def build_empty_worker_tables() -> tuple[pd.DataFrame, pd.DataFrame]:
    return pd.DataFrame(columns=_WORKER_COLUMNS), pd.DataFrame(columns=_CONFUSION_COLUMNS)
