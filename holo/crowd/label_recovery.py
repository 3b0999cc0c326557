"""Recover the classes of tasks from noisy labels and noisy same/different answers on pairs of tasks.

The problem is that of Heidari, Ilyas and Rekatsinas (UAI 2019). The labels follow the Dawid-Skene model, and
each pair adds a factor on its two tasks. Loopy belief propagation computes the posterior, interleaved with EM
updates of both noise rates, so neither rate has to be known.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.sparse import csr_array
from scipy.special import softmax

from holo.array_ops import pack_row_pairs, unpack_row_pairs
from holo.crowd.dawid_skene import (
    CROWD_PRIOR_STRENGTH,
    MAX_ANSWER_CANDIDATE_PAIRS,
    SKILL_PRIOR_STRENGTH,
    ConfusionEstimator,
    EncodedAnswers,
    InferredTruth,
    TruthInferenceSettings,
    build_categorical_candidates,
    build_worker_tables,
)
from holo.errors import InputError

_DAMPING = 0.3  # weight of a message's previous value, which prevents oscillation on cycles
_INITIAL_HOMOPHILY = 0.1
_INITIAL_MISLEADING_RATE = 0.01
_WARM_UP_STEP_COUNT = 30  # EM steps that test the pair answers against the labels before they count
_MAX_PAIR_LOG_ODDS = 20.0  # keeps the factor of a pair with many answers finite
_CONVERGENCE_TOLERANCE = 1e-3  # iteration stops when no posterior probability changes by this much


@dataclass(frozen=True)
class RecoveredLabels:
    truth: InferredTruth  # its tasks are the labelled ones, then those that only pairs name
    pair_counts: np.ndarray  # [tasks]
    pairs: pd.DataFrame  # per distinct pair: left_task, right_task, answers, answered_same, p_same, overruled
    pair_workers: pd.DataFrame  # per worker: worker, pair_answers, pair_accuracy


class PairFactors:
    """The messages along the distinct pairs, and the noise model of their answers.

    Pairs are often chosen because they look alike. So a fraction `homophily` of them has one class by
    construction, and the others have independent classes.
    """

    def __init__(
        self, ends: np.ndarray, answers: pd.DataFrame, shape: tuple[int, int], prior_accuracy: float
    ) -> None:
        """`ends` has the task codes, `[2, pairs]`, and `shape` is the number of tasks and of classes.

        `answers` has the columns `pair` and `worker`, which are codes, and `is_same`.
        """
        self.ends, self.homophily = ends, _INITIAL_HOMOPHILY
        self.pair_codes, self.worker_codes, self.is_same = (
            answers[name].to_numpy() for name in ("pair", "worker", "is_same")
        )
        self.prior_accuracy = prior_accuracy
        self.p_same = np.zeros(ends.shape[1])
        self.log_odds = self._sum_log_odds(prior_accuracy, 1 - prior_accuracy)
        self.messages = np.zeros((*ends.shape, shape[1]), np.float32)  # logarithms, to each end
        self.incidence = csr_array(
            (np.ones(ends.size, np.float32), (ends.ravel(), np.arange(ends.size))), (shape[0], ends.size)
        )

    def sum_messages(self) -> np.ndarray:
        """Return the log likelihood that the pairs give each task's classes, `[tasks, classes]`."""
        return self.incidence @ self.messages.reshape(self.ends.size, -1)

    def update_messages(self, log_beliefs: np.ndarray, class_priors: np.ndarray, em_step_count: int) -> None:
        """Run `em_step_count` EM steps on the noise model, then one iteration of belief propagation."""
        cavities = softmax(log_beliefs.astype(np.float32)[self.ends] - self.messages, 2)
        agreements = cavities[0] * cavities[1]
        p_agree, lifts = (
            agreements.sum(1, float).clip(max=1 - np.finfo(np.float32).eps),
            agreements @ (1 / class_priors),
        )
        for _ in range(em_step_count):
            self._update_noise_model(p_agree, lifts)
        # The weight of one class at both ends, relative to two different classes.
        same_weights = 1 + self.homophily / (1 - self.homophily) / class_priors
        factors = (np.exp(self.log_odds)[:, None] * same_weights).astype(np.float32)
        messages = np.log(1 - cavities[::-1] + factors * cavities[::-1])
        self.messages = _DAMPING * self.messages + (1 - _DAMPING) * messages

    def _update_noise_model(self, p_agree: np.ndarray, lifts: np.ndarray) -> None:
        """Run one EM step. Without the pair, its ends agree with probability `p_agree`.

        `lifts` is the same sum over classes, with each term divided by the class prior.
        """
        odds, independence = np.exp(self.log_odds), 1 - self.homophily
        homophilous_masses = odds * self.homophily * lifts
        same_masses = homophilous_masses + odds * independence * p_agree
        totals = same_masses + independence * (1 - p_agree)
        self.p_same, self.homophily = (
            same_masses / totals,
            (homophilous_masses / totals).sum() / (len(totals) + 1),
        )
        p_same = self.p_same[self.pair_codes]
        self.log_odds = self._sum_log_odds(
            self._estimate_same_rates(p_same, self.prior_accuracy),
            self._estimate_same_rates(1 - p_same, 1 - self.prior_accuracy),
        )

    def _estimate_same_rates(self, weights: np.ndarray, prior_rate: float) -> np.ndarray:
        """Return, for each answer, its worker's rate of saying same among the other answers of `weights`."""
        same_weights = weights * self.is_same
        crowd_rate = (same_weights.sum() + CROWD_PRIOR_STRENGTH * prior_rate) / (
            weights.sum() + CROWD_PRIOR_STRENGTH
        )
        same_counts, counts = (
            (np.bincount(self.worker_codes, values)[self.worker_codes] - values).clip(0)
            for values in (same_weights, weights)
        )
        return (same_counts + SKILL_PRIOR_STRENGTH * crowd_rate) / (counts + SKILL_PRIOR_STRENGTH)

    def _sum_log_odds(self, true_rates: np.ndarray | float, false_rates: np.ndarray | float) -> np.ndarray:
        """Return each pair's log likelihood ratio, given the true and false rates of saying same."""
        ratios = np.where(self.is_same, true_rates / false_rates, (1 - true_rates) / (1 - false_rates))
        return np.bincount(self.pair_codes, np.log(ratios)).clip(-_MAX_PAIR_LOG_ODDS, _MAX_PAIR_LOG_ODDS)


def recover_labels(
    encoded: EncodedAnswers, pair_answers: pd.DataFrame, settings: TruthInferenceSettings
) -> RecoveredLabels:
    """Infer each task's class. `pair_answers` has the columns `left_task, right_task, worker, is_same`.

    Neither input may be empty, and no task may be paired with itself.
    """
    task_names, ends, answers, worker_names = _encode_pairs(encoded.task_names, pair_answers)
    labelled_count, class_count = len(encoded.task_names), len(encoded.value_texts)
    if ends.size * class_count > MAX_ANSWER_CANDIDATE_PAIRS:
        raise InputError(
            f"{ends.shape[1]:,} pairs and {class_count:,} classes need {ends.size * class_count:,} messages, "
            f"and the limit is {MAX_ANSWER_CANDIDATE_PAIRS:,}. Check the answer column, or split the tasks."
        )
    candidates = build_categorical_candidates(encoded, settings.prior_accuracy)
    answer_counts, pair_counts = (
        np.bincount(codes, minlength=len(task_names)) for codes in (encoded.task_codes, ends.ravel())
    )
    confusion_estimator = ConfusionEstimator(encoded, candidates, answer_counts + pair_counts > 1)
    factors = PairFactors(ends, answers, (len(task_names), class_count), settings.prior_accuracy)
    likelihoods = candidates.prior_confusion[candidates.confusion_rows, candidates.confusion_columns]
    class_priors, posterior = encoded.value_frequencies, np.zeros((len(task_names), class_count))
    misleading_rate, has_several_answers = _INITIAL_MISLEADING_RATE, answer_counts[:labelled_count, None] > 1
    for iteration in range(settings.rounds + 1):
        label_scores = np.bincount(candidates.candidate_indices, np.log(likelihoods))
        label_likelihoods = softmax(label_scores.reshape(labelled_count, class_count), 1)
        # A misleading task shows all its workers a random class. With one answer, that is the worker's error.
        rates = misleading_rate * has_several_answers
        misled_likelihoods = rates * label_likelihoods * class_priors  # by the class that the workers saw
        task_likelihoods = (1 - rates) * label_likelihoods + misled_likelihoods.sum(1, keepdims=True)
        log_beliefs = np.log(class_priors) + factors.sum_messages()
        log_beliefs[:labelled_count] += np.log(task_likelihoods)
        previous_posterior, posterior = posterior, softmax(log_beliefs, 1)
        if np.abs(posterior - previous_posterior).max() < _CONVERGENCE_TOLERANCE:
            break
        factors.update_messages(log_beliefs, class_priors, 1 if iteration else _WARM_UP_STEP_COUNT)
        if iteration:  # the first posterior has no evidence from the pairs
            scales = posterior[:labelled_count] / task_likelihoods
            misled_posterior = misled_likelihoods * scales.sum(1, keepdims=True)
            misleading_rate = (misled_posterior.sum() + _INITIAL_MISLEADING_RATE) / (
                has_several_answers.sum() + 1
            )
            seen_posterior = (1 - rates) * label_likelihoods * scales + misled_posterior
            likelihoods = confusion_estimator.estimate_likelihoods(seen_posterior.ravel())
            class_priors = confusion_estimator.estimate_class_priors(posterior[:labelled_count].ravel())
            class_priors /= class_priors.sum()

    worker_tables = build_worker_tables(
        encoded.classes, encoded, candidates, posterior[:labelled_count].ravel()
    )
    truth = InferredTruth(
        task_names, encoded.classes[posterior.argmax(1)], posterior.max(1), answer_counts, *worker_tables
    )
    return RecoveredLabels(truth, pair_counts, *_build_pair_tables(factors, task_names, worker_names))


def _encode_pairs(
    labelled_tasks: np.ndarray, pair_answers: pd.DataFrame
) -> tuple[np.ndarray, np.ndarray, pd.DataFrame, np.ndarray]:
    """Return all task names, the arguments `ends` and `answers` of `PairFactors`, and the worker names."""
    paired_tasks = pair_answers[["left_task", "right_task"]].to_numpy(object)
    codes, task_names = pd.factorize(np.concatenate([labelled_tasks, paired_tasks.ravel()]))
    pair_codes, keys = pd.factorize(pack_row_pairs(*np.sort(codes[len(labelled_tasks) :].reshape(-1, 2)).T))
    worker_codes, worker_names = pd.factorize(pair_answers["worker"].to_numpy(object))
    answers = pd.DataFrame(
        {"pair": pair_codes, "worker": worker_codes, "is_same": pair_answers["is_same"].to_numpy()}
    )
    return (
        task_names,
        np.stack(unpack_row_pairs(keys)),
        answers.drop_duplicates(["pair", "worker"], keep="last"),
        worker_names,
    )


def _build_pair_tables(
    factors: PairFactors, task_names: np.ndarray, worker_names: np.ndarray
) -> tuple[pd.DataFrame, pd.DataFrame]:
    answer_counts = np.bincount(factors.pair_codes)
    same_counts = np.bincount(factors.pair_codes, factors.is_same).astype(int)
    pairs = pd.DataFrame(
        {
            "left_task": task_names[factors.ends[0]],
            "right_task": task_names[factors.ends[1]],
            "answers": answer_counts,
            "answered_same": same_counts,
            "p_same": factors.p_same.round(4),
            "overruled": (2 * same_counts - answer_counts) * (factors.p_same - 0.5) < 0,
        }
    )
    p_same, worker_counts = factors.p_same[factors.pair_codes], np.bincount(factors.worker_codes)
    accuracy = (
        np.bincount(factors.worker_codes, np.where(factors.is_same, p_same, 1 - p_same)) / worker_counts
    )
    return pairs, pd.DataFrame(
        {"worker": worker_names, "pair_answers": worker_counts, "pair_accuracy": accuracy.round(4)}
    )
