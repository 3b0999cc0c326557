"""The `Comparison` protocol and its registry. `builtin_types` has the built-in comparisons."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from rapidfuzz.distance import OSA, Levenshtein
from rapidfuzz.process import cpdist
from torch import Tensor

from holo.normalization.text import fold_text
from holo.registry import Registry
from holo.similarity.tfidf import SparseVectors
from holo.table.dtypes import TEXT_TYPE
from holo.table.formats import ValueFormat
from holo.table.strings import MISSING_VALUE_PATTERN, get_string_lengths, match_pattern
from holo.tensor_ops import factorize_keys, find_nonzero, gather_rows

MAX_VALUE_LENGTH = 1000  # characters; the rest of a longer value is not read
MAJORITY_FRACTION = 0.6  # of the sampled values, that must fit a type for it to be detected
MAX_CONFLICT_SIMILARITY = 0.6  # less similar values are different values, not variants of one
_PLAIN_TEXT_PATTERN = "^[A-Za-z0-9]+(?:[ -][A-Za-z0-9]+)*$"  # needs none of the slow replacements
_MAX_SHORT_LENGTH = 64  # characters for which an edit distance takes linear time
_IDF_SAMPLE_SIZE = 50_000  # values from which the IDF weights of a column are estimated
_VALUES_PER_SEPARATE_PAIR = 8  # with fewer pairs than this implies, only their values are vectorized

type ValueRewrite = Callable[[pa.Array], pa.Array]


@dataclass(frozen=True)
class ColumnSample:
    """The input of type detection: for each table, a sample of non-missing values and its inferred format."""

    table_samples: Sequence[pa.Array]
    formats: Sequence[ValueFormat]

    @cached_property
    def texts(self) -> pa.Array:
        """The sampled values of all tables."""
        return pa.concat_arrays(self.table_samples)

    @cached_property
    def value_types(self) -> set[str]:
        """How the non-empty tables were parsed: a subset of "text", "number" and "date"."""
        tables = zip(self.formats, self.table_samples, strict=True)
        return {value_format.kind for value_format, sample in tables if len(sample)}

    @cached_property
    def digit_counts(self) -> np.ndarray:
        return pc.count_substring_regex(self.texts, r"\d").to_numpy()

    @cached_property
    def mean_word_count(self) -> float:
        return float(pc.count_substring_regex(self.texts, r"[^\s]+").to_numpy().mean())

    @cached_property
    def has_float_integers(self) -> bool:
        """Whether the values are integers that were stored as floats, such as `10115.0`."""
        return self.matches_majority(r"\d+\.0") and bool(match_pattern(self.texts, r"\d+(?:\.0)?").all())

    def matches_majority(self, pattern: str) -> bool:
        """Return whether the regular expression `pattern` matches more than 60% of the values in full."""
        return bool(match_pattern(self.texts, pattern).mean() > MAJORITY_FRACTION)


@dataclass(frozen=True)
class ColumnValues:
    """The normalized values of a column, indexed by code. Code 0 is the missing value."""

    values: np.ndarray  # [values] strings
    fitted_value_count: int  # the leading values that the model was fitted on, which determine IDF weights
    formats: Sequence[ValueFormat]  # one per table
    device: torch.device
    _rewritten: dict[ValueRewrite, "ColumnValues"] = field(default_factory=dict, repr=False)
    _derived: dict[Callable[["ColumnValues"], Tensor], Tensor] = field(default_factory=dict, repr=False)

    def get_derived(self, derive: Callable[["ColumnValues"], Tensor]) -> Tensor:
        """Return `derive(self)`, such as the parsed values. It is cached."""
        if derive not in self._derived:
            self._derived[derive] = derive(self)
        return self._derived[derive]

    def rewrite_values(self, rewrite: ValueRewrite) -> "ColumnValues":
        """Return the column with `rewrite` applied to its values. Codes do not change. It is cached."""
        if rewrite not in self._rewritten:
            texts = rewrite(self.texts)
            rewritten = self
            if not texts.equals(self.texts):
                values = texts.to_numpy(zero_copy_only=False)
                rewritten = ColumnValues(values, self.fitted_value_count, self.formats, self.device)
            self._rewritten[rewrite] = rewritten
        return self._rewritten[rewrite]

    @cached_property
    def texts(self) -> pa.Array:
        return pa.array(self.values, TEXT_TYPE)

    @cached_property
    def value_lengths(self) -> Tensor:
        """`[values]` character counts."""
        return torch.tensor(get_string_lengths(self.texts), device=self.device)

    @cached_property
    def word_counts(self) -> Tensor:
        """`[values]` word counts."""
        space_counts = torch.tensor(pc.count_substring(self.texts, " ").to_numpy(), device=self.device)
        return space_counts + (self.value_lengths > 0)

    @cached_property
    def is_multiword(self) -> Tensor:
        """`[values]`: whether each value has several words."""
        return self.word_counts > 1

    @cached_property
    def ngram_vectors(self) -> SparseVectors:
        """TF-IDF vectors of character 3-grams."""
        vectors = SparseVectors.from_ngrams(self.values, self.device)
        is_sampled = self.fitted_value_count > _IDF_SAMPLE_SIZE
        return vectors.apply_idf(
            self._sampled_idf if is_sampled else vectors.compute_idf(self.fitted_value_count)
        )

    @cached_property
    def word_vectors(self) -> SparseVectors:
        """Binary vectors of words, whose dot products count the shared words."""
        return SparseVectors.from_words(self.values, self.device)

    def compute_ngram_similarities(self, left_codes: Tensor, right_codes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cosines and the containments of `ngram_vectors`, each `[pairs]`."""
        if "ngram_vectors" in vars(self) or not self._has_few_pairs(left_codes):
            return self.ngram_vectors.compute_cosine_and_containment(left_codes, right_codes)
        values, left_indices, right_indices = self._select_values(left_codes, right_codes)
        vectors = SparseVectors.from_ngrams(values, self.device).apply_idf(self._sampled_idf)
        return vectors.compute_cosine_and_containment(left_indices, right_indices)

    def count_shared_words(self, left_codes: Tensor, right_codes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the distinct words in both values, in the left and in the right, each `[pairs]`."""
        if "word_vectors" in vars(self) or not self._has_few_pairs(left_codes):
            vectors = self.word_vectors
        else:
            values, left_codes, right_codes = self._select_values(left_codes, right_codes)
            vectors = SparseVectors.from_words(values, self.device)
        left_counts, right_counts = gather_pair(vectors.feature_counts, left_codes, right_codes)
        return vectors.compute_dot_products(left_codes, right_codes), left_counts, right_counts

    def _has_few_pairs(self, left_codes: Tensor) -> bool:
        return self.fitted_value_count > max(_IDF_SAMPLE_SIZE, _VALUES_PER_SEPARATE_PAIR * len(left_codes))

    def _select_values(self, left_codes: Tensor, right_codes: Tensor) -> tuple[np.ndarray, Tensor, Tensor]:
        """Return the distinct values of the pairs, and the left and right indices into them."""
        codes, indices = factorize_keys(torch.cat([left_codes, right_codes]))
        return self.values[codes.cpu().numpy()], indices[: len(left_codes)], indices[len(left_codes) :]

    @cached_property
    def _sampled_idf(self) -> Tensor:
        sample = self.values[: self.fitted_value_count : self.fitted_value_count // _IDF_SAMPLE_SIZE + 1]
        return SparseVectors.from_ngrams(sample, self.device).compute_idf()


class Comparison(Protocol):
    """How the columns of one type are detected, normalized and compared.

    Subclass it to inherit the defaults: only `name` and `compute_similarity` are required.

    Attributes:
        name: The type in `--type COLUMN=NAME`, in results and in model files.
        value_type: How the values are parsed: "text", "number" or "date".
        is_free_text: Whether one value containing another is evidence of a match.
        is_mutable: Whether an entity's value can change, as an address or a price does.
        is_multivalued: Whether a cell lists only some of an entity's values, so that cells never conflict.
        is_location: Whether other fields, such as the town, change with this one when an entity moves.
        is_prose: Whether two values of one entity can share no word.
    """

    name: ClassVar[str]
    value_type: ClassVar[str] = "text"
    is_free_text: ClassVar[bool] = False
    is_mutable: ClassVar[bool] = False
    is_multivalued: ClassVar[bool] = False
    is_location: ClassVar[bool] = False
    is_prose: ClassVar[bool] = False

    def detect_type(self, sample: ColumnSample) -> bool:
        """Return whether a column without an explicit type has this type. `sample` is not empty."""
        return False

    def normalize_values(self, texts: pa.Array, value_format: ValueFormat) -> pa.Array:
        """Return one string for each of `texts`, whose format is `value_format`.

        Equal results have similarity 1, and an empty result is a missing value.
        """
        return normalize_text(texts)

    def compute_similarity(self, column: ColumnValues, left_codes: Tensor, right_codes: Tensor) -> Tensor:
        """Return `[pairs]` symmetric similarities from 0 to 1.

        `left_codes` and `right_codes` are `[pairs]` indices into `column.values`. The two values of a
        pair are unequal and not missing.
        """

    def detect_conflicts(
        self, column: ColumnValues, left_codes: Tensor, right_codes: Tensor, similarities: Tensor
    ) -> Tensor:
        """Return whether each pair is two different valid values, not a typo or a shortened form, `[pairs]`.

        The codes are as for `compute_similarity`, and `similarities` is its result.
        """
        return similarities < MAX_CONFLICT_SIMILARITY


COMPARISONS = Registry[Comparison]("comparison", "weighing.custom")


def normalize_text(texts: pa.Array) -> pa.Array:
    """Apply `fold_text`, remove punctuation, and replace null placeholders with ""."""
    texts = pc.utf8_slice_codeunits(texts, 0, MAX_VALUE_LENGTH)
    is_irregular = pc.invert(pc.match_substring_regex(texts, _PLAIN_TEXT_PATTERN))
    lowercase = pc.ascii_lower(texts)
    is_irregular = pc.or_(is_irregular, pc.match_substring_regex(lowercase, f"^(?:{MISSING_VALUE_PATTERN})$"))
    return pc.replace_with_mask(
        pc.replace_substring(lowercase, "-", ""),
        is_irregular,
        _normalize_irregular_text(texts.filter(is_irregular)).cast(texts.type),
    )


def _normalize_irregular_text(texts: pa.Array) -> pa.Array:
    texts = fold_text(texts)
    texts = pc.replace_substring_regex(texts, f"^(?:{MISSING_VALUE_PATTERN})$|['-]|\\.0+\\b", "")
    return pc.utf8_trim(pc.replace_substring_regex(texts, r"[^\pL\pN\pM+#]+", " "), " ")


def gather_pair(table: Tensor, left_indices: Tensor, right_indices: Tensor) -> tuple[Tensor, Tensor]:
    return gather_rows(table, left_indices), gather_rows(table, right_indices)


def compute_bounded_distances(
    column: ColumnValues, left_codes: Tensor, right_codes: Tensor, max_edits: int
) -> Tensor:
    """Return the `[pairs]` OSA distances, or `max_edits + 1` for those above `max_edits`."""

    def measure_pairs(mask: Tensor, metric: Callable[..., float], cutoff: int) -> Tensor:
        indices = find_nonzero(mask)
        codes = gather_rows(left_codes, indices), gather_rows(right_codes, indices)
        distances = compute_string_metric(column.values, *codes, metric, cutoff)
        return distances.new_full(mask.shape, cutoff + 1).scatter_(0, indices, distances)

    left_lengths, right_lengths = gather_pair(column.value_lengths, left_codes, right_codes)
    is_near = (left_lengths - right_lengths).abs() <= max_edits
    # OSA takes quadratic time on long texts. The Levenshtein distance, at most twice as high, stops early.
    is_long = left_lengths > _MAX_SHORT_LENGTH
    is_near &= ~is_long | (
        measure_pairs(is_near & is_long, Levenshtein.distance, 2 * max_edits) <= 2 * max_edits
    )
    return measure_pairs(is_near, OSA.distance, max_edits)


def compute_string_metric(
    values: np.ndarray,
    left_codes: Tensor,
    right_codes: Tensor,
    metric: Callable[..., float],
    cutoff: int | None = None,
) -> Tensor:
    """Apply the RapidFuzz `metric` to pairs of `values`. The codes and the result are `[pairs]`."""
    texts = (values.take(codes.cpu().numpy()) for codes in (left_codes, right_codes))
    scores = cpdist(
        *texts, scorer=metric, score_cutoff=cutoff, dtype=np.float32, workers=torch.get_num_threads()
    )
    return torch.as_tensor(scores, device=left_codes.device)
