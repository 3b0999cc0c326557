"""One comparison for each built-in column type. Type detection tries them in order of registration."""

import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from rapidfuzz.distance import OSA, LCSseq, Postfix, Prefix
from torch import Tensor

from holo.matching.canonical_forms import (
    LIST_SEPARATOR,
    canonicalize_address,
    canonicalize_name,
    extract_designators,
    join_words,
    remove_century,
    remove_single_letters,
    remove_spaces,
    split_list_items,
)
from holo.matching.column_types import (
    COMPARISONS,
    MAJORITY_FRACTION,
    MAX_CONFLICT_SIMILARITY,
    MAX_VALUE_LENGTH,
    ColumnSample,
    ColumnValues,
    Comparison,
    compute_bounded_distances,
    compute_string_metric,
    gather_pair,
    normalize_text,
)
from holo.table.dtypes import TEXT_TYPE
from holo.table.formats import ValueFormat
from holo.table.numbers import parse_plain_numbers
from holo.table.strings import get_string_lengths, match_pattern
from holo.tensor_ops import find_nonzero, gather_rows, sort_keys

_COMPACT_DATE_PATTERN = r"(?:1[5-9]|20)\d\d(?:0[1-9]|1[012])[0-3]\d"
_PHONE_PATTERN = r"\+?\(?\d[\d\s()/.-]{5,}\d"
_ADDRESS_PATTERN = r"\d+\pL?\b.*\pL{2}.*|\pL[\pL .'-]{4,} \d{1,3} ?\pL?|(?i:flat|apt|unit|suite)\W+\d.*"
_MAX_NAME_WORDS = 3.5  # on average; beyond it, word order and spelling matter less than shared content
_LOCAL_PHONE_DIGITS = 7  # of a phone number without its area code
_VARIANT_FACTOR = 0.7  # multiplies the similarity of texts that name two variants, such as two sizes
_MIN_VARIANT_SIMILARITY = 0.2  # less similar texts are not examined
_MAX_WORD_LENGTH = 12  # characters of a replaced word
_MIN_MODEL_NUMBER_LENGTH = 4
_MAX_NAME_LENGTH = 40  # mean characters of a name column
_MAX_PRICE_DECIMALS = 2  # a quantity with more decimals is a measurement
_MIN_CODE_DIGIT_FRACTION = 0.25  # of the characters of a code
_MAX_CODE_WORDS = 2.5  # mean words of a code column
_MIN_ADDRESS_WORDS, _MAX_ADDRESS_WORDS = 2, 10  # range of the mean words of an address column
_MAX_TYPO_EDITS, _CHARACTERS_PER_EDIT = 2, 4  # a typo has at most 2 edits, and one per 4 characters
_MAX_REWRITE_EDITS = 12  # greater distances between canonical forms are not computed
_CONTAINED_FRACTION = 0.85  # of a text's n-gram weight that a text has if it contains it
_COORDINATES_PATTERN = r"\(?-?\d{1,3}\.\d+[,; ] *-?\d{1,3}\.\d+\)?"
_METRES_PER_DEGREE = 111_195
_MIN_DISTANCE, _MAX_DISTANCE = 10, 1_000_000  # metres; similarity falls linearly in the log between them
_LIST_SEPARATOR_PATTERN = r"[;|]|\*\*"
_LIST_ITEM_PATTERN = r"\S+@\S+|[\d ()+-]{7,}"  # a comma also separates email addresses and phone numbers
_MIN_LIST_FRACTION = 0.15  # of the cells of a list column that have several items
_MAX_LIST_ITEM_WORDS = 5  # on average


@COMPARISONS.register_class
class DateComparison(Comparison):
    """Dates and timestamps, compared by the edit distance of their digits."""

    name, value_type = "date", "date"

    def detect_type(self, sample: ColumnSample) -> bool:
        return all(
            value_format.kind == "date"
            or match_pattern(texts, _COMPACT_DATE_PATTERN).mean() > MAJORITY_FRACTION
            for value_format, texts in zip(sample.formats, sample.table_samples, strict=True)
            if len(texts)
        )

    def normalize_values(self, texts: pa.Array, value_format: ValueFormat) -> pa.Array:
        seconds = pa.array((value_format.parse_values(texts) * 86_400).round(), from_pandas=True).cast(
            pa.int64()
        )
        timestamps = seconds.cast(pa.timestamp("s")).cast(TEXT_TYPE)
        digits = pc.replace_substring_regex(timestamps, r" 00:00:00$|\D", "")
        return pc.replace_substring(pc.coalesce(digits, normalize_text(texts)), " ", "")

    def compute_similarity(self, column: ColumnValues, left_codes: Tensor, right_codes: Tensor) -> Tensor:
        """An edit costs a timestamp as much as a date, or shared digits would make all timestamps similar."""
        if any("%y" in value_format.date_format for value_format in column.formats):
            column = column.rewrite_values(remove_century)
        left_lengths, right_lengths = gather_pair(column.value_lengths, left_codes, right_codes)
        max_lengths = torch.maximum(left_lengths, right_lengths)
        distances = compute_string_metric(column.values, left_codes, right_codes, OSA.distance)
        date_lengths = max_lengths.clamp(max=len("YYYYMMDD"))
        return 1 - distances / torch.where(left_lengths == right_lengths, date_lengths, max_lengths)

    def detect_conflicts(
        self, column: ColumnValues, left_codes: Tensor, right_codes: Tensor, similarities: Tensor
    ) -> Tensor:
        """Dates that are more than one edit apart conflict."""
        return similarities < 1 - 1.5 / len("YYYYMMDD")


@COMPARISONS.register_class
class CoordinatesComparison(Comparison):
    """Latitude and longitude in degrees, compared by distance. The point (0, 0) is a missing value."""

    name, is_mutable, is_location = "coordinates", True, True

    def detect_type(self, sample: ColumnSample) -> bool:
        return sample.matches_majority(_COORDINATES_PATTERN) and bool(
            np.nanmax(np.abs(_parse_coordinates(sample.texts))) <= 180
        )

    def normalize_values(self, texts: pa.Array, value_format: ValueFormat) -> pa.Array:
        points = _parse_coordinates(texts)
        is_missing = np.isnan(points).any(1) | (points == 0).all(1)
        numbers = (pa.array(column, mask=is_missing).cast(TEXT_TYPE) for column in points.T)
        return pc.binary_join_element_wise(*numbers, pa.scalar(" ", TEXT_TYPE))

    def compute_similarity(self, column: ColumnValues, left_codes: Tensor, right_codes: Tensor) -> Tensor:
        points = column.get_derived(_parse_points)
        differences = (points[left_codes] - points[right_codes] + 180) % 360 - 180
        differences[:, 1] *= ((points[left_codes, 0] + points[right_codes, 0]) / 2).deg2rad().cos()
        distances = differences.norm(dim=1) * _METRES_PER_DEGREE
        return 1 - (distances / _MIN_DISTANCE).log1p() / math.log(_MAX_DISTANCE / _MIN_DISTANCE)


@COMPARISONS.register_class
class ListComparison(Comparison):
    """Several values in one cell, in any order. Sharing one of them is strong agreement."""

    name, is_free_text, is_multivalued = "list", True, True

    def detect_type(self, sample: ColumnSample) -> bool:
        item_counts = pc.list_value_length(_split_list(sample.texts)).to_numpy()
        return bool(
            (item_counts > 1).mean() > _MIN_LIST_FRACTION
            and sample.mean_word_count <= _MAX_LIST_ITEM_WORDS * item_counts.mean()
        )

    def normalize_values(self, texts: pa.Array, value_format: ValueFormat) -> pa.Array:
        item_lists = _split_list(pc.utf8_slice_codeunits(texts, 0, MAX_VALUE_LENGTH))
        items = pa.table(
            {"cell": pc.list_parent_indices(item_lists), "text": normalize_text(item_lists.flatten())}
        ).sort_by([("cell", "ascending"), ("text", "ascending")])
        return join_words(
            items["text"].combine_chunks(), items["cell"].to_numpy(), len(texts), f" {LIST_SEPARATOR} "
        )

    def compute_similarity(self, column: ColumnValues, left_codes: Tensor, right_codes: Tensor) -> Tensor:
        items = column.rewrite_values(split_list_items)
        shared_counts, left_counts, right_counts = items.count_shared_words(left_codes, right_codes)
        overlaps = shared_counts / (left_counts * right_counts).sqrt()
        return torch.maximum(overlaps.sqrt(), column.compute_ngram_similarities(left_codes, right_codes)[0])


@COMPARISONS.register_class
class PriceComparison(Comparison):
    """Amounts with at most two decimals, compared by their relative difference."""

    name, value_type, is_mutable = "price", "number", True

    def detect_type(self, sample: ColumnSample) -> bool:
        return (
            _is_quantity(sample)
            and max(value_format.max_decimals for value_format in sample.formats) <= _MAX_PRICE_DECIMALS
        )

    def normalize_values(self, texts: pa.Array, value_format: ValueFormat) -> pa.Array:
        return _normalize_numbers(texts, value_format)

    def compute_similarity(self, column: ColumnValues, left_codes: Tensor, right_codes: Tensor) -> Tensor:
        return _compute_relative_similarity(column.get_derived(_parse_numbers), left_codes, right_codes)

    def detect_conflicts(
        self, column: ColumnValues, left_codes: Tensor, right_codes: Tensor, similarities: Tensor
    ) -> Tensor:
        return _detect_number_conflicts(column, left_codes, right_codes)


@COMPARISONS.register_class
class NumberComparison(Comparison):
    """Measurements. Two are similar if they differ little and few other values lie between them."""

    name, value_type = "number", "number"

    def detect_type(self, sample: ColumnSample) -> bool:
        return _is_quantity(sample)

    def normalize_values(self, texts: pa.Array, value_format: ValueFormat) -> pa.Array:
        return _normalize_numbers(texts, value_format)

    def compute_similarity(self, column: ColumnValues, left_codes: Tensor, right_codes: Tensor) -> Tensor:
        numbers = column.get_derived(_parse_numbers)
        rank_distances = torch.sub(
            *gather_pair(column.get_derived(_rank_numbers), left_codes, right_codes)
        ).abs()
        rank_similarities = 1 - rank_distances.log1p() / math.log(column.fitted_value_count + 1)
        return torch.minimum(
            rank_similarities, _compute_relative_similarity(numbers, left_codes, right_codes)
        )

    def detect_conflicts(
        self, column: ColumnValues, left_codes: Tensor, right_codes: Tensor, similarities: Tensor
    ) -> Tensor:
        return _detect_number_conflicts(column, left_codes, right_codes)


@COMPARISONS.register_class
class PhoneComparison(Comparison):
    """Phone numbers. One of two equal numbers may lack the country code or the area code."""

    name, is_mutable = "phone", True

    def detect_type(self, sample: ColumnSample) -> bool:
        return (
            sample.matches_majority(_PHONE_PATTERN)
            and bool(np.median(sample.digit_counts) >= _LOCAL_PHONE_DIGITS)
            and not sample.matches_majority(r"\d{1,9}")
            and not sample.has_float_integers
        )

    def normalize_values(self, texts: pa.Array, value_format: ValueFormat) -> pa.Array:
        return pc.replace_substring_regex(normalize_text(texts), r"^[0 ]+|\D", "")

    def compute_similarity(self, column: ColumnValues, left_codes: Tensor, right_codes: Tensor) -> Tensor:
        similarities = _compute_edit_similarity(column.values, left_codes, right_codes)
        min_lengths, max_lengths = torch.stack(
            gather_pair(column.value_lengths, left_codes, right_codes)
        ).aminmax(dim=0)
        indices = find_nonzero((min_lengths < max_lengths) & (min_lengths >= _LOCAL_PHONE_DIGITS))
        suffix_lengths = compute_string_metric(
            column.values, *_select_pairs(left_codes, right_codes, indices), Postfix.similarity
        )
        return similarities.index_fill_(0, indices[suffix_lengths == min_lengths[indices]], 1)


@COMPARISONS.register_class
class CodeComparison(Comparison):
    """Identifiers such as postcodes, compared by edit distance without their spaces."""

    name = "code"

    def detect_type(self, sample: ColumnSample) -> bool:
        has_many_digits = sample.digit_counts >= _MIN_CODE_DIGIT_FRACTION * get_string_lengths(sample.texts)
        is_identifier = sample.mean_word_count < _MAX_CODE_WORDS and bool(
            has_many_digits.mean() > MAJORITY_FRACTION
        )
        return is_identifier or sample.has_float_integers

    def normalize_values(self, texts: pa.Array, value_format: ValueFormat) -> pa.Array:
        return pc.replace_substring(normalize_text(texts), " ", "")

    def compute_similarity(self, column: ColumnValues, left_codes: Tensor, right_codes: Tensor) -> Tensor:
        return _compute_edit_similarity(column.values, left_codes, right_codes)

    def detect_conflicts(
        self, column: ColumnValues, left_codes: Tensor, right_codes: Tensor, similarities: Tensor
    ) -> Tensor:
        """A code that contains the other, as ZIP+4 contains a ZIP code, is no conflict."""
        min_lengths = torch.minimum(*gather_pair(column.value_lengths, left_codes, right_codes))
        shared_lengths = torch.maximum(
            *(
                compute_string_metric(column.values, left_codes, right_codes, metric.similarity)
                for metric in (Prefix, Postfix)
            )
        )
        is_contained = shared_lengths == min_lengths.clamp(min=_MIN_MODEL_NUMBER_LENGTH)
        return ~is_contained & ~_detect_typos(column, left_codes, right_codes)


class _PhraseComparison(Comparison):
    """Free text, compared in the canonical form that `canonicalize_values` gives."""

    is_free_text = True
    canonicalize_values = staticmethod(canonicalize_name)

    def compute_similarity(self, column: ColumnValues, left_codes: Tensor, right_codes: Tensor) -> Tensor:
        """Use edit similarity for single words and typos, and otherwise the n-gram cosine.

        The cosine ignores word order, and gives frequent words little weight.
        """
        canonical = column.rewrite_values(self.canonicalize_values)
        is_phrase = torch.logical_or(*gather_pair(canonical.is_multiword, left_codes, right_codes))
        word_indices, pair_indices = find_nonzero(~is_phrase), find_nonzero(is_phrase)
        similarities = torch.zeros_like(left_codes, dtype=torch.float).scatter_(
            0,
            word_indices,
            _compute_edit_similarity(canonical.values, *_select_pairs(left_codes, right_codes, word_indices)),
        )
        if not len(pair_indices):
            return similarities
        left_codes, right_codes = _select_pairs(left_codes, right_codes, pair_indices)
        lengths = torch.maximum(*gather_pair(canonical.value_lengths, left_codes, right_codes))
        max_edits = _MAX_TYPO_EDITS if canonical is column else _MAX_REWRITE_EDITS
        distances = compute_bounded_distances(canonical, left_codes, right_codes, max_edits)
        if canonical is not column:  # a word with a typo is not rewritten, which adds the rewrite's edits
            rewrite_lengths = (column.value_lengths - canonical.value_lengths).abs()
            rewrite_edits = torch.maximum(*gather_pair(rewrite_lengths, left_codes, right_codes))
            indices = find_nonzero((rewrite_edits > 0) & (distances <= rewrite_edits + 2 * _MAX_TYPO_EDITS))
            original_distances = compute_bounded_distances(
                column, *_select_pairs(left_codes, right_codes, indices), _MAX_TYPO_EDITS
            )
            distances.scatter_reduce_(0, indices, original_distances, "amin")
        phrase_similarities = torch.maximum(
            (1 - distances / lengths) * (distances <= _MAX_TYPO_EDITS),
            canonical.compute_ngram_similarities(left_codes, right_codes)[0],
        )
        similar_indices = find_nonzero(phrase_similarities > _MIN_VARIANT_SIMILARITY)
        is_variant = self._detect_variants(
            canonical, *_select_pairs(left_codes, right_codes, similar_indices)
        )
        phrase_similarities[similar_indices[is_variant]] *= _VARIANT_FACTOR
        return similarities.index_put((pair_indices,), phrase_similarities)

    def detect_conflicts(
        self, column: ColumnValues, left_codes: Tensor, right_codes: Tensor, similarities: Tensor
    ) -> Tensor:
        """Texts conflict if they name variants, or if they are dissimilar and neither shortens the other."""
        column = column.rewrite_values(self.canonicalize_values)
        is_conflict = self._detect_variants(column, left_codes, right_codes)
        indices = find_nonzero((similarities < MAX_CONFLICT_SIMILARITY) & ~is_conflict)
        left_codes, right_codes = _select_pairs(left_codes, right_codes, indices)
        containments = column.compute_ngram_similarities(left_codes, right_codes)[1]
        is_shortened = (containments > _CONTAINED_FRACTION) | _detect_omissions(
            column, left_codes, right_codes
        )
        return is_conflict.index_put_((indices,), ~is_shortened)

    def _detect_variants(self, column: ColumnValues, left_codes: Tensor, right_codes: Tensor) -> Tensor:
        """Return whether the texts differ in a designator, or only in that one word replaces another."""
        return _detect_designator_conflicts(column, left_codes, right_codes) | _detect_replaced_words(
            column, left_codes, right_codes
        )


@COMPARISONS.register_class
class AddressComparison(_PhraseComparison):
    """Street addresses, in which abbreviations are equal and house and unit numbers are designators."""

    name, is_mutable, is_location = "address", True, True
    canonicalize_values = staticmethod(canonicalize_address)

    def detect_type(self, sample: ColumnSample) -> bool:
        has_address_length = _MIN_ADDRESS_WORDS <= sample.mean_word_count < _MAX_ADDRESS_WORDS
        return has_address_length and sample.matches_majority(_ADDRESS_PATTERN)


@COMPARISONS.register_class
class NameComparison(_PhraseComparison):
    """Short phrases, such as the names of people and companies."""

    name = "name"

    def detect_type(self, sample: ColumnSample) -> bool:
        return sample.mean_word_count <= _MAX_NAME_WORDS and bool(
            get_string_lengths(sample.texts).mean() < _MAX_NAME_LENGTH
        )


@COMPARISONS.register_class
class TextComparison(_PhraseComparison):
    """Any other text. Two sources can describe one entity in different words."""

    name, is_mutable, is_prose = "text", True, True

    def _detect_variants(self, column: ColumnValues, left_codes: Tensor, right_codes: Tensor) -> Tensor:
        """A model number that extends the other, as KX 200B extends KX200, is no variant."""
        is_variant = super()._detect_variants(column, left_codes, right_codes)
        pair_indices = find_nonzero(is_variant)
        left_codes, right_codes = _select_pairs(left_codes, right_codes, pair_indices)
        numbers = column.rewrite_values(extract_designators).rewrite_values(remove_spaces)
        min_lengths, max_lengths = torch.stack(
            gather_pair(numbers.value_lengths, left_codes, right_codes)
        ).aminmax(dim=0)
        shared_lengths = compute_string_metric(numbers.values, left_codes, right_codes, LCSseq.similarity)
        is_extended = (shared_lengths == min_lengths.clamp(min=_MIN_MODEL_NUMBER_LENGTH)) & (
            max_lengths > min_lengths
        )
        return is_variant.index_put((pair_indices,), ~is_extended)


_BUILT_IN_NAMES = tuple(name for name in COMPARISONS if COMPARISONS.get_class(name).__module__ == __name__)


def detect_column_type(sample: ColumnSample, custom_names: Sequence[str] = ()) -> str:
    """Return the name of the first comparison that accepts `sample`, or "text" if none does.

    The comparisons in `custom_names` are tried before the built-in ones. Other registered comparisons are
    not tried, so that a run does not depend on what earlier runs in the process loaded.
    """
    if not len(sample.texts):
        return NameComparison.name
    names = (*custom_names, *_BUILT_IN_NAMES)
    return next(
        (name for name in names if COMPARISONS.get_class(name)().detect_type(sample)), TextComparison.name
    )


def _select_pairs(left_codes: Tensor, right_codes: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    return gather_rows(left_codes, indices), gather_rows(right_codes, indices)


def _compute_edit_similarity(values: np.ndarray, left_codes: Tensor, right_codes: Tensor) -> Tensor:
    return compute_string_metric(values, left_codes, right_codes, OSA.normalized_similarity)


def _detect_typos(column: ColumnValues, left_codes: Tensor, right_codes: Tensor) -> Tensor:
    max_lengths = torch.maximum(*gather_pair(column.value_lengths, left_codes, right_codes))
    distances = compute_bounded_distances(column, left_codes, right_codes, _MAX_TYPO_EDITS)
    return distances <= (max_lengths // _CHARACTERS_PER_EDIT).clamp(max=_MAX_TYPO_EDITS)


def _detect_omissions(column: ColumnValues, left_codes: Tensor, right_codes: Tensor) -> Tensor:
    """Return whether one value abbreviates the other: a subsequence with the same first character."""
    has_prefix = torch.eq(*gather_pair(column.get_derived(_encode_first_characters), left_codes, right_codes))
    indices = find_nonzero(has_prefix)
    left_codes, right_codes = _select_pairs(left_codes, right_codes, indices)
    min_lengths = torch.minimum(*gather_pair(column.value_lengths, left_codes, right_codes))
    shared_lengths = compute_string_metric(column.values, left_codes, right_codes, LCSseq.similarity)
    return has_prefix.index_put_((indices,), shared_lengths == min_lengths)


def _detect_designator_conflicts(column: ColumnValues, left_codes: Tensor, right_codes: Tensor) -> Tensor:
    """Return whether each value has a designator that the other lacks, such as two model numbers.

    A single letter counts only between values that are otherwise nearly equal, as it may be an initial.
    """
    designators = column.rewrite_values(extract_designators)
    is_conflict = _detect_unshared_words(designators, left_codes, right_codes)
    pair_indices = find_nonzero(is_conflict)
    left_codes, right_codes = _select_pairs(left_codes, right_codes, pair_indices)
    max_edits = 2 * _MAX_TYPO_EDITS
    is_near = compute_bounded_distances(column, left_codes, right_codes, max_edits) <= max_edits
    numbers = designators.rewrite_values(remove_single_letters)
    return is_conflict.index_put(
        (pair_indices,), is_near | _detect_unshared_words(numbers, left_codes, right_codes)
    )


def _detect_unshared_words(column: ColumnValues, left_codes: Tensor, right_codes: Tensor) -> Tensor:
    """Return whether each of two values has a word that the other lacks."""
    min_counts = torch.minimum(*gather_pair(column.word_counts, left_codes, right_codes))
    is_conflict = min_counts > 0
    pair_indices = find_nonzero(is_conflict)
    if not len(pair_indices):
        return is_conflict
    shared_counts, *distinct_counts = column.count_shared_words(
        *_select_pairs(left_codes, right_codes, pair_indices)
    )
    # `word_counts` includes repetitions, as in "202 Oak Road, Flat 202", and `distinct_counts` does not.
    max_distinct_counts = torch.maximum(*distinct_counts)
    return is_conflict.index_put(
        (pair_indices,), shared_counts < torch.minimum(min_counts[pair_indices], max_distinct_counts)
    )


def _detect_replaced_words(column: ColumnValues, left_codes: Tensor, right_codes: Tensor) -> Tensor:
    """Return whether the values are equal apart from a short run of characters that is no typo."""
    lengths = torch.stack(gather_pair(column.value_lengths, left_codes, right_codes))
    is_replaced = torch.eq(*gather_pair(column.word_counts, left_codes, right_codes)) & (
        lengths.amin(0) > _MAX_WORD_LENGTH
    )
    pair_indices = find_nonzero(is_replaced)
    left_codes, right_codes = _select_pairs(left_codes, right_codes, pair_indices)
    shared_lengths = sum(
        compute_string_metric(column.values, left_codes, right_codes, metric.similarity)
        for metric in (Prefix, Postfix)
    )
    min_lengths, max_lengths = (lengths[:, pair_indices] - shared_lengths).aminmax(dim=0)
    is_word = (
        (min_lengths > _MAX_TYPO_EDITS) & (max_lengths <= _MAX_WORD_LENGTH) & (max_lengths < shared_lengths)
    )
    word_indices = find_nonzero(is_word)
    distances = compute_string_metric(
        column.values, left_codes[word_indices], right_codes[word_indices], OSA.distance
    )
    is_word[word_indices] = distances > (max_lengths[word_indices] / 2).clamp(min=_MAX_TYPO_EDITS)
    return is_replaced.index_put((pair_indices,), is_word)


def _detect_number_conflicts(column: ColumnValues, left_codes: Tensor, right_codes: Tensor) -> Tensor:
    """Return whether the numbers differ by more than the rounding of a fractional digit."""
    numbers, tolerances = column.get_derived(_parse_numbers), column.get_derived(_compute_tolerances)
    differences = (numbers[left_codes] - numbers[right_codes]).abs()
    return differences > torch.maximum(tolerances[left_codes], tolerances[right_codes]) / 2


def _parse_coordinates(texts: pa.Array) -> np.ndarray:
    """Return `[texts, 2]` numbers, or NaN where a text is not two numbers."""
    number_pattern = r"[+-]?\d+(?:\.\d*)?(?:e-?\d+)?"
    parts = pc.extract_regex(
        texts, rf"^[\s(]*(?P<first>{number_pattern})[,;\s]+(?P<second>{number_pattern})[\s)]*$"
    )
    return np.stack([parse_plain_numbers(part.fill_null("")) for part in parts.flatten()], 1)


def _split_list(texts: pa.Array) -> pa.Array:
    is_comma_list = match_pattern(texts, rf"(?:{_LIST_ITEM_PATTERN})(?:[,/] ?(?:{_LIST_ITEM_PATTERN}))+")
    texts = pc.if_else(is_comma_list, pc.replace_substring_regex(texts, "[,/]", LIST_SEPARATOR), texts)
    return pc.split_pattern_regex(texts, _LIST_SEPARATOR_PATTERN)


def _is_quantity(sample: ColumnSample) -> bool:
    """Return whether the values are numbers with decimals or a unit. Plain integers are codes."""
    return (
        sample.value_types == {"number"}
        and any(
            number_format.max_decimals or number_format.prefix or number_format.suffix
            for number_format in sample.formats
        )
        and not sample.has_float_integers
    )


def _normalize_numbers(texts: pa.Array, value_format: ValueFormat) -> pa.Array:
    return pa.array(value_format.parse_values(texts), from_pandas=True).cast(TEXT_TYPE).fill_null("")


def _parse_numbers(column: ColumnValues) -> Tensor:
    return torch.as_tensor(parse_plain_numbers(column.texts), device=column.device)


def _compute_tolerances(column: ColumnValues) -> Tensor:
    """Return the unit of each number's last decimal."""
    decimals = get_string_lengths(pc.replace_substring_regex(column.texts, r"^[^.]*\.?", ""))
    return 10.0 ** -column.get_derived(_parse_numbers).new_tensor(decimals).clamp(min=1)


def _rank_numbers(column: ColumnValues) -> Tensor:
    """Return the number of fitted values below each number."""
    numbers = column.get_derived(_parse_numbers).nan_to_num()
    return torch.searchsorted(sort_keys(numbers[1 : column.fitted_value_count]), numbers)


def _parse_points(column: ColumnValues) -> Tensor:
    """Return `[values, 2]` latitudes and longitudes."""
    points = torch.as_tensor(_parse_coordinates(column.texts), device=column.device)
    is_longitude_first = (points[: column.fitted_value_count, 0].abs() > 90).any()
    return points.flip(1) if is_longitude_first else points


def _encode_first_characters(column: ColumnValues) -> Tensor:
    encoded = pc.utf8_slice_codeunits(column.texts, 0, 1).dictionary_encode()
    return torch.tensor(encoded.indices.to_numpy(), device=column.device)


def _compute_relative_similarity(numbers: Tensor, left_codes: Tensor, right_codes: Tensor) -> Tensor:
    left_numbers, right_numbers = gather_pair(numbers, left_codes, right_codes)
    magnitudes = torch.maximum(left_numbers.abs(), right_numbers.abs())
    return (1 - (left_numbers - right_numbers).abs() / magnitudes).nan_to_num().float()
