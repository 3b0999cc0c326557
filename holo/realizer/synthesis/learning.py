"""Learn rewrites from labelled cells by sequential covering: add the best hypothesis, then repeat."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa

from holo.intension.cooccurrence import compute_group_purity
from holo.intension.hyperparameters import PurityHyperparameters
from holo.realizer.hyperparameters import RealizerHyperparameters
from holo.realizer.synthesis.enumeration import (
    EXTRACTION_PROGRAMS,
    TRANSFERABLE_PROGRAMS,
    is_placeholder,
    is_spelling_variant,
    synthesize_programs,
)
from holo.realizer.synthesis.programs import ConstantProgram, Program, ReplaceProgram
from holo.realizer.synthesis.rewrites import (
    EncodedRows,
    LearnedRewrite,
    RewriteCondition,
    RewriteHypothesis,
    apply_confident_corrections,
)
from holo.realizer.synthesis.scoring import (
    CandidateProgram,
    HypothesisScorer,
    LabelledColumn,
    ScoredHypothesis,
)
from holo.table.dtypes import TEXT_TYPE
from holo.table.vocabulary import NULL_CODE, Vocabulary


@dataclass(frozen=True)
class DeterminantStatistics:
    """How well each other column determines `column`."""

    rows: EncodedRows
    column: int
    intension_params: PurityHyperparameters

    @cached_property
    def purity_and_noise(self) -> np.ndarray:
        """[2, columns]: the results of `compute_group_purity`."""
        statistics = np.array(
            [
                compute_group_purity(groups, self.rows.codes[:, self.column], self.intension_params)
                for groups in self.rows.codes.T
            ]
        )
        statistics[self.column] = 0
        return statistics.T


def propose_correction_programs(
    labelled_column: LabelledColumn, is_unexplained: np.ndarray, determinants: DeterminantStatistics
) -> list[CandidateProgram]:
    params = labelled_column.rows.params
    column = labelled_column.column
    value_format = labelled_column.rows.vocabulary.formats[labelled_column.column]
    indices = np.flatnonzero(is_unexplained & pd.notna(labelled_column.label_texts))
    examples = pd.DataFrame(
        {"before": labelled_column.observed_texts[indices], "after": labelled_column.label_texts[indices]},
        indices,
    ).drop_duplicates()
    log_odds_by_program: dict[Program, list[float]] = defaultdict(list)
    candidates: list[CandidateProgram] = []
    for row, input_text, output_text in examples[: params.rewrites.max_examples].itertuples():
        is_confusion = _is_value_confusion(labelled_column, input_text, output_text)
        for program, log_odds in synthesize_programs(
            input_text, output_text, value_format, params.enumeration
        ).items():
            if isinstance(program, ConstantProgram):
                log_odds += _compute_mapping_log_odds(labelled_column, program)
                candidates += _propose_group_corrections(labelled_column, row, program, determinants)
                candidates += (
                    [CandidateProgram(program, column, log_odds, is_score_capped=True)]
                    if is_confusion
                    else []
                )
            if log_odds >= params.enumeration.systematic_log_odds or not (
                is_confusion and isinstance(program, ConstantProgram | ReplaceProgram)
            ):
                log_odds_by_program[program].append(log_odds)
        candidates += _propose_extractions(labelled_column, row)
    ranked = sorted(
        log_odds_by_program,
        key=lambda program: (
            -max(log_odds_by_program[program])
            - params.rewrites.example_rank_bonus * len(log_odds_by_program[program])
        ),
    )
    candidates += [
        CandidateProgram(program, column, max(log_odds_by_program[program]))
        for program in ranked[: params.rewrites.max_programs]
    ]
    return list(dict.fromkeys(candidates))


def propose_detection_conditions(
    labelled_column: LabelledColumn, is_unexplained: np.ndarray
) -> list[CandidateProgram]:
    """Propose conditions that flag errors without a correction: an invalid value, or a copied cell."""
    params = labelled_column.rows.params.rewrites
    encoded_rows, column, candidates = labelled_column.rows, labelled_column.column, []
    counts = encoded_rows.get_column_counts(column)
    shape_counts = encoded_rows.get_column_counts(column, "shapes")
    for row in np.flatnonzero(is_unexplained & (labelled_column.observed_texts != ""))[
        : params.max_examples
    ].tolist():
        text, shape = labelled_column.observed_texts[row], labelled_column.input_texts.shapes.row_texts[row]
        if (count := counts.get(text, 0)) >= params.min_frequent_count:
            has_rare_shape = shape_counts[shape] - count < params.max_rare_shape_fraction * (
                counts.sum() - count
            )
            is_unverified = not has_rare_shape and _is_widespread(labelled_column, text)
            conditions = (RewriteCondition("is", column, text),)
            candidates.append(
                CandidateProgram(
                    None,
                    column,
                    params.rare_shape_log_odds if has_rare_shape else params.common_shape_log_odds,
                    conditions,
                    is_score_capped=is_unverified,
                )
            )
        for other_column in np.flatnonzero(
            encoded_rows.vocabulary.texts[encoded_rows.codes[row]] == text
        ).tolist():
            other_counts = encoded_rows.get_column_counts(other_column).drop("", errors="ignore")
            chance_agreement = counts.mul(other_counts).sum() / counts.sum() ** 2
            if other_column != column and chance_agreement < params.max_chance_agreement:
                candidates.append(
                    CandidateProgram(
                        None,
                        column,
                        params.copied_cell_log_odds,
                        (RewriteCondition("repeats", other_column),),
                    )
                )
    return list(dict.fromkeys(candidates))


def _compute_mapping_log_odds(labelled_column: LabelledColumn, program: ConstantProgram) -> float:
    """Return the adjustment to the log odds of a constant mapping.

    A mapping to a rarer value is likelier to be systematic. Among mostly distinct values, both may be valid.
    """
    params = labelled_column.rows.params.rewrites
    if is_placeholder(program.input_text):
        return 0
    counts = labelled_column.rows.get_column_counts(labelled_column.column)
    is_output_rarer = params.rarer_output_ratio * counts.get(program.output_text, 0) < counts.get(
        program.input_text, 0
    )
    return (
        params.rarer_output_log_odds * is_output_rarer
        - params.distinctness_penalty * (counts > 0).sum() / counts.sum()
    )


def _is_value_confusion(labelled_column: LabelledColumn, input_text: str, output_text: str) -> bool:
    """Return whether one frequent value was confused with another, so that it may be valid elsewhere."""
    params = labelled_column.rows.params
    is_output_frequent = (
        labelled_column.rows.get_column_counts(labelled_column.column).get(output_text, 0)
        >= params.rewrites.min_frequent_count
    )
    return (
        is_output_frequent
        and _is_widespread(labelled_column, input_text)
        and not (
            is_placeholder(input_text) or is_spelling_variant(input_text, output_text, params.enumeration)
        )
    )


def _is_widespread(labelled_column: LabelledColumn, text: str) -> bool:
    """Return whether `text` occurs in many more cells than are labelled."""
    params = labelled_column.rows.params.rewrites
    return labelled_column.rows.get_column_counts(labelled_column.column).get(text, 0) > max(
        params.min_frequent_count, params.widespread_ratio * (labelled_column.observed_texts == text).sum()
    )


def _propose_group_corrections(
    labelled_column: LabelledColumn, row: int, program: ConstantProgram, determinants: DeterminantStatistics
) -> Iterator[CandidateProgram]:
    """Yield `program` restricted to the row's group in each column whose groups are mostly pure."""
    params = labelled_column.rows.params.rewrites
    codes = determinants.rows.codes
    row_codes = labelled_column.rows.codes[row]
    texts = labelled_column.rows.vocabulary.texts
    is_input = codes[:, labelled_column.column] == row_codes[labelled_column.column]
    input_matches = codes[is_input] == row_codes
    other_columns = np.flatnonzero(input_matches.sum(0) >= params.min_group_matches)
    if len(other_columns) < 2 or is_placeholder(program.input_text):
        return
    is_output = determinants.rows.get_column_texts(labelled_column.column).row_texts == program.output_text
    output_matches = codes[is_output] == row_codes
    purity, noise_rates = determinants.purity_and_noise
    for other_column in other_columns[purity[other_columns] > params.min_determinant_purity].tolist():
        input_count = input_matches[:, other_column].sum()
        output_count = output_matches[:, other_column].sum()
        # The group must have one true value.
        group_size = (codes[:, other_column] == row_codes[other_column]).sum()
        if input_count + output_count < params.min_group_coverage * group_size:
            continue
        if _is_minority_elsewhere(
            codes[:, other_column],
            is_input,
            is_output,
            row_codes[other_column],
            params.min_frequent_count,
            params.min_valid_group_fraction,
        ):
            continue
        if texts[row_codes[other_column]] and output_count >= params.min_group_output_ratio * input_count:
            random_error_prob = min(
                max(noise_rates[other_column] * output_count / input_count, params.min_random_error_prob), 1
            )
            log_odds = math.log(
                params.group_error_odds * purity[other_column] ** params.purity_exponent / random_error_prob
            )
            yield CandidateProgram(
                program,
                labelled_column.column,
                log_odds,
                (RewriteCondition("is", other_column, texts[row_codes[other_column]]),),
            )


def _is_minority_elsewhere(
    groups: np.ndarray,
    is_input: np.ndarray,
    is_output: np.ndarray,
    own_group: int,
    min_count: int,
    min_purity: float,
) -> bool:
    """Return whether the input value occurs beside the output value outside `own_group` too.

    The two are then spellings of one value, and the labelled row's group explains nothing.
    """
    other_groups = groups[is_input & (groups != own_group)]
    input_counts, output_counts = (np.bincount(groups, mask)[other_groups] for mask in (is_input, is_output))
    # A value that dominates some group is valid in its own right.
    has_pure_group = (
        input_counts >= np.maximum(min_count, min_purity * (input_counts + output_counts))
    ).any()
    return len(other_groups) > 0 and (output_counts > 0).mean() >= 0.5 and not has_pure_group


def _propose_extractions(labelled_column: LabelledColumn, row: int) -> Iterator[CandidateProgram]:
    params = labelled_column.rows.params.rewrites
    cells = pa.array(labelled_column.rows.vocabulary.texts[labelled_column.rows.codes[row]], TEXT_TYPE)
    label_text = labelled_column.label_texts[row]
    counts = labelled_column.rows.get_column_counts(labelled_column.column)
    if not label_text or counts.get(label_text, 0) > params.max_extracted_frequency * counts.sum():
        return
    for program_index, program in enumerate(EXTRACTION_PROGRAMS):
        for source in np.flatnonzero(
            program.transform_texts(cells).to_numpy(zero_copy_only=False) == label_text
        ).tolist():
            # `ColumnSwapModel` handles swapped cells, and corrects both or neither.
            source_label = labelled_column.row_label_codes[row, source]
            is_swapped = (
                source_label >= 0
                and labelled_column.rows.vocabulary.texts[source_label]
                == labelled_column.observed_texts[row]
                != ""
            )
            if source != labelled_column.column and not is_swapped:
                yield CandidateProgram(
                    program,
                    source,
                    (params.word_extraction_log_odds if program_index else 0.0)
                    - params.short_label_penalty * (len(label_text) < 2),
                )


def learn_rewrites(
    vocabulary: Vocabulary,
    codes: np.ndarray,
    label_codes: np.ndarray,
    columns: Sequence[int],
    value_counts: np.ndarray,
    seed: int,
    intension_params: PurityHyperparameters,
    params: RealizerHyperparameters,
    row_count: int | None = None,
) -> list[LearnedRewrite]:
    """Learn the rewrites of `columns`.

    `label_codes` is [rows, columns]: a label's code, `UNSEEN_CODE` if the label only marks the cell as wrong,
    or `NULL_CODE` without a label. `value_counts` is [codes]. If `codes` has only the labelled rows and a
    random sample of the others, `row_count` is the number of rows in the table.
    """
    order = np.random.default_rng(seed).permutation(len(codes))
    row_sample = EncodedRows(
        vocabulary, codes[order[: params.rewrites.determinant_sample_size]], value_counts, params
    )
    is_isolated_label = (label_codes != NULL_CODE).sum(1) < min(
        params.rewrites.min_labels_per_row, len(columns)
    )
    learners = [
        _ColumnLearner(
            row_sample,
            codes,
            label_codes,
            is_isolated_label,
            order,
            column,
            row_count or len(codes),
            intension_params,
        )
        for column in columns
    ]
    for learner in learners:
        learner.add_rewrites(learner.propose_corrections)
    transferable_programs = _collect_transferable_programs(
        [rewrite for learner in learners for rewrite in learner.rewrites], vocabulary, params
    )
    for learner in learners:
        learner.learn_transferred_rewrites(transferable_programs)
        learner.learn_detection_rewrites()
    return [rewrite for learner in learners for rewrite in learner.rewrites]


class _ColumnLearner:
    """The state of one column after the rewrites that have been learned so far."""

    def __init__(
        self,
        row_sample: EncodedRows,
        codes: np.ndarray,
        all_label_codes: np.ndarray,
        is_isolated_label: np.ndarray,
        order: np.ndarray,
        column: int,
        row_count: int,
        intension_params: PurityHyperparameters,
    ) -> None:
        params = row_sample.params
        label_codes = all_label_codes[:, column]
        is_labelled, is_correct = label_codes[order] != NULL_CODE, (label_codes == codes[:, column])[order]
        labelled_rows = np.concatenate(
            [
                order[is_labelled & mask][: params.rewrites.max_labelled_cells // 2]
                for mask in (~is_correct, is_correct)
            ]
        )
        rows = np.concatenate([labelled_rows, order[~is_labelled][: params.rewrites.unlabelled_sample_size]])
        encoded_rows = EncodedRows(row_sample.vocabulary, codes[rows], row_sample.value_counts, params)
        texts = np.where(
            label_codes[labelled_rows] < 0,
            np.array(None),
            row_sample.vocabulary.texts[label_codes[labelled_rows]],
        )
        self.labelled_column = LabelledColumn(
            encoded_rows,
            column,
            encoded_rows.get_column_texts(column),
            texts,
            is_isolated_label[labelled_rows],
            all_label_codes[labelled_rows],
        )
        self.determinants = DeterminantStatistics(row_sample, column, intension_params)
        self.is_unexplained = self.labelled_column.is_error.copy()
        # The sampled unlabelled rows represent all unlabelled rows of the table.
        self.row_weights = np.full(len(rows), 1 / row_count)
        self.row_weights[len(labelled_rows) :] *= (row_count - is_labelled.sum()) / max(
            len(rows) - len(labelled_rows), 1
        )
        self.rewrites: list[LearnedRewrite] = []

    def propose_corrections(self) -> list[CandidateProgram]:
        return propose_correction_programs(self.labelled_column, self.is_unexplained, self.determinants)

    def add_rewrites(
        self, get_candidates: Callable[[], list[CandidateProgram]], example: tuple[str, ...] = ()
    ) -> None:
        params = self.labelled_column.rows.params.rewrites
        scorers: list[HypothesisScorer] = []
        for _ in range(params.max_rewrites):
            if not scorers or scorers[0].labelled_column is not self.labelled_column:
                scorers = [
                    HypothesisScorer(self.labelled_column, candidate) for candidate in get_candidates()
                ]
            hypotheses = [
                hypothesis
                for scorer in scorers
                for hypothesis in scorer.score_hypotheses(self.is_unexplained)
            ]
            if not hypotheses:
                return
            self._add_rewrite(hypotheses, example)
            if example:
                return

    def learn_transferred_rewrites(
        self, transferable_programs: dict[Program, tuple[float, tuple[str, ...]]]
    ) -> None:
        for program, (log_odds, example) in transferable_programs.items():
            if all(
                hypothesis.program != program
                for rewrite in self.rewrites
                for hypothesis in rewrite.hypotheses
            ):
                candidate = CandidateProgram(
                    program, self.labelled_column.column, log_odds, is_transferred=True
                )
                self.add_rewrites([candidate].copy, example)

    def learn_detection_rewrites(self) -> None:
        self.is_unexplained = self.labelled_column.is_error.copy()
        self.add_rewrites(lambda: propose_detection_conditions(self.labelled_column, self.is_unexplained))

    def _add_rewrite(self, hypotheses: list[ScoredHypothesis], example: tuple[str, ...]) -> None:
        """Add a rewrite from the best hypothesis and the alternatives that explain mostly the same cells."""
        params = self.labelled_column.rows.params.rewrites
        labelled_column = self.labelled_column
        best = max(hypotheses, key=lambda hypothesis: hypothesis.log_odds)
        min_overlap = best.is_explained.sum() / 2
        alternatives = [
            hypothesis
            for hypothesis in hypotheses
            if (hypothesis.is_explained & best.is_explained).sum() >= min_overlap
        ]
        alternatives = sorted(alternatives, key=lambda hypothesis: -hypothesis.log_odds)[
            : params.max_hypotheses
        ]
        log_normalizer = np.logaddexp.reduce([0, *(hypothesis.log_odds for hypothesis in alternatives)])
        weighted_hypotheses = tuple(
            RewriteHypothesis(
                hypothesis.candidate.program,
                hypothesis.candidate.source_column,
                hypothesis.conditions,
                float(np.exp(hypothesis.log_odds - log_normalizer) * hypothesis.reliability),
            )
            for hypothesis in alternatives
        )
        pairs = list(
            zip(
                labelled_column.observed_texts[best.is_explained],
                labelled_column.label_texts[best.is_explained],
                strict=True,
            )
        )
        corruption_program = self._find_corruption_program(pairs) if best.candidate.program else None
        example = tuple(text for text in pairs[0] if text is not None) if pairs else example
        rewrite = LearnedRewrite(
            labelled_column.column, weighted_hypotheses, corruption_program, len(pairs), example
        )
        predictions = rewrite.predict_corrections(labelled_column.rows, labelled_column.input_texts)
        rate = float(predictions["p_error"] @ self.row_weights[predictions["row"]])
        self.rewrites.append(replace(rewrite, error_rate=rate))
        self.is_unexplained &= ~best.is_explained
        if (predictions["p_text"] >= params.apply_threshold).any():
            self.labelled_column = replace(
                labelled_column,
                input_texts=apply_confident_corrections(labelled_column.input_texts, predictions, params),
            )
            # A partially corrected cell remains unexplained for the next rewrite.
            self.is_unexplained = self.labelled_column.is_error & (
                self.is_unexplained | (self.labelled_column.observed_texts != labelled_column.observed_texts)
            )

    def _find_corruption_program(self, pairs: Sequence[tuple[str, str]]) -> Program | None:
        """Return the program that maps the most labels to their observed texts; ties favour general ones."""
        value_format = self.labelled_column.rows.vocabulary.formats[self.labelled_column.column]
        observed, labels = np.array(pairs[:20], object).reshape(-1, 2).T
        scores = {}
        for input_text, output_text in pairs[:3]:
            for program, log_odds in synthesize_programs(
                output_text, input_text, value_format, self.labelled_column.rows.params.enumeration
            ).items():
                results = program.transform_texts(pa.array(labels, TEXT_TYPE)).to_numpy(zero_copy_only=False)
                match_count = (
                    program.transform_texts(self.labelled_column.input_texts.dictionary[:200])
                    .is_valid()
                    .true_count
                )
                scores[program] = (int((results == observed).sum()), log_odds + np.log1p(match_count))
        return max(scores, key=scores.__getitem__, default=None)


def _collect_transferable_programs(
    rewrites: Sequence[LearnedRewrite], vocabulary: Vocabulary, params: RealizerHyperparameters
) -> dict[Program, tuple[float, tuple[str, ...]]]:
    """Return the well supported column-independent programs, with their log odds and an example."""
    examples_by_program: dict[Program, list[tuple[float, tuple[str, ...]]]] = defaultdict(list)
    for rewrite in rewrites:
        for program, log_odds in _iterate_transferable_programs(rewrite, vocabulary, params):
            examples_by_program[program].append((log_odds, rewrite.example))
    return {
        program: (
            examples[0][0] + params.rewrites.transfer_log_odds + min(len(examples) - 1, 3),
            examples[0][1],
        )
        for program, examples in examples_by_program.items()
    }


def _iterate_transferable_programs(
    rewrite: LearnedRewrite, vocabulary: Vocabulary, params: RealizerHyperparameters
) -> Iterator[tuple[Program, float]]:
    program = rewrite.hypotheses[0].program
    if (
        program is None
        or len(rewrite.example) < 2
        or rewrite.probability < params.rewrites.min_transfer_probability
    ):
        return
    input_text, output_text = rewrite.example
    log_odds = synthesize_programs(
        input_text, output_text, vocabulary.formats[rewrite.column], params.enumeration
    ).get(program)
    has_same_words = (
        pd.Series([input_text, output_text]).str.replace("[^A-Za-z0-9]", "", regex=True).nunique() == 1
    )
    if log_odds is not None and (
        program in TRANSFERABLE_PROGRAMS or (isinstance(program, ReplaceProgram) and has_same_words)
    ):
        yield program, log_odds - (log_odds < 3)
