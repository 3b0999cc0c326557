"""Enumerate the programs that map one text to another, each with its prior log odds.

These are the log odds, after one example, that the program describes a systematic error of the column.
Changes of punctuation, units and layout tend to be systematic; a changed letter is usually a random typo.
"""

import math
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate, count, islice, pairwise, product

import pyarrow as pa
from rapidfuzz.distance import Levenshtein, Postfix, Prefix

from holo.realizer.hyperparameters import EnumerationHyperparameters
from holo.realizer.synthesis.programs import (
    LETTER_PATTERN,
    PUNCTUATION_PATTERN,
    ConstantProgram,
    Program,
    ReplaceProgram,
    ScaleProgram,
    TemplateProgram,
    TemplateSegment,
    escape_regex,
)
from holo.table.dates import MONTH_NUMBERS
from holo.table.dtypes import TEXT_TYPE
from holo.table.formats import ValueFormat
from holo.table.strings import MISSING_VALUE_PATTERN, SPACE_PATTERN

_TOKEN = re.compile(r"[0-9]+|[^\x00-@\[-`{-\x7f]+|.", re.DOTALL)
_MAX_GROUPS = 7  # words and numbers in a template
_NUMBER_PATTERN = r"[^0-9-]*(?P<p0>-?[0-9][0-9,]*(?:\.[0-9]+)?)[^0-9]*"
_PLACEHOLDER = re.compile(rf"\s*(?:{MISSING_VALUE_PATTERN}|-1|-?9{{3,}})?\s*", re.IGNORECASE)


def enumerate_token_templates(
    input_text: str, output_text: str, params: EnumerationHyperparameters
) -> list[TemplateProgram]:
    """Return the templates that build `output_text` from the words and numbers of `input_text`."""
    tokens, output_tokens = _TOKEN.findall(input_text), _TOKEN.findall(output_text)
    groups = list(filter(_is_group_token, tokens))
    if not 0 < len(groups) <= _MAX_GROUPS or not 0 < sum(map(_is_group_token, output_tokens)) <= _MAX_GROUPS:
        return []
    group_indices = iter(range(len(groups)))

    def build_group_pattern(token: str) -> str:
        return f"(?P<p{next(group_indices)}>{'[0-9]' if token.isdigit() else LETTER_PATTERN}+)"

    pattern = "".join(
        build_group_pattern(token) if _is_group_token(token) else escape_regex(token) for token in tokens
    )
    choices = [
        _enumerate_token_segments(token, groups) if _is_group_token(token) else [(TemplateSegment(token),)]
        for token in output_tokens
    ]
    combinations = (
        sum(combination, ())
        for combination in islice(product(*choices), params.combinations_per_template * params.max_templates)
    )
    return [
        TemplateProgram(pattern, segments, _describe_template(tokens, segments))
        for segments in islice(filter(_has_distinct_groups, combinations), params.max_templates)
    ]


def enumerate_digit_templates(input_text: str, output_text: str) -> list[TemplateProgram]:
    """Return a template that regroups the digits, if the texts differ only in their separators."""
    digits = re.sub("[^0-9]", "", output_text)
    if re.search(LETTER_PATTERN, input_text + output_text) or re.sub("[^0-9]", "", input_text) != digits:
        return []
    if not 5 <= len(digits) <= 20 or not 1 < len(runs := re.findall("[0-9]+", output_text)) <= _MAX_GROUPS:
        return []
    separator = r"[ -/:-@]*"
    pattern = separator + "".join(
        f"(?P<p{index}>[0-9]{{{len(run)}}}){separator}" for index, run in enumerate(runs)
    )
    tokens = _TOKEN.findall(output_text)
    group_spans = pairwise(accumulate(map(str.isdigit, tokens), initial=0))
    segments = tuple(
        TemplateSegment(group_index=start) if end > start else TemplateSegment(token)
        for token, (start, end) in zip(tokens, group_spans, strict=True)
    )
    return [TemplateProgram(pattern, segments, f"lay out the digits as {re.sub('[0-9]', '#', output_text)}")]


def _is_group_token(token: str) -> bool:
    return bool(re.match(f"[0-9]|{LETTER_PATTERN}", token))


def _has_distinct_groups(segments: tuple[TemplateSegment, ...]) -> bool:
    group_indices = [segment.group_index for segment in segments if not segment.text]
    return len(set(group_indices)) == len(group_indices)


def _enumerate_token_segments(token: str, groups: list[str]) -> list[tuple[TemplateSegment, ...]]:
    """Return each sequence of segments that produces `token` from one of `groups`."""
    alternatives: list[tuple[TemplateSegment, ...]] = []
    for index, group in enumerate(groups):
        month = str(MONTH_NUMBERS.get(group.lower(), ""))
        if token.isdigit():
            unpadded = group.lstrip("0") or "0"
            transformed = {"": group, "without leading zeros": unpadded, "as a month's number": month}
            transformed |= {"as its last two digits": group[-2:]} if len(group) == 4 else {}
            alternatives += [
                (TemplateSegment(group_index=index, transform_name=transform_name),)
                for transform_name, text in transformed.items()
                if text == token
            ]
            if len(token) == 2 or token[0] == "0":
                applicable_names = [
                    transform_name
                    for transform_name in ("", "as a month's number")
                    if transformed[transform_name]
                ]
                alternatives += [
                    (TemplateSegment(group_index=index, transform_name=transform_name, pad_width=len(token)),)
                    for transform_name in applicable_names
                    if transformed[transform_name].zfill(len(token)) == token
                ]
            if len(group) == 2 and token in (f"19{group}", f"20{group}"):
                alternatives.append((TemplateSegment(token[:2]), TemplateSegment(group_index=index)))
        elif group.isdigit():
            if token.istitle() and str(MONTH_NUMBERS.get(token.lower())) == group.lstrip("0"):
                alternatives.append(
                    (
                        TemplateSegment(
                            group_index=index,
                            transform_name=f"as a month's {'short ' * (len(token) == 3)}name",
                        ),
                    )
                )
        else:
            transformed = {"": group, "in capitals": group.upper(), "in lower case": group.lower()}
            transformed |= {"in title case": group.title(), "as its initial": group[0]}
            alternatives += [
                (TemplateSegment(group_index=index, transform_name=transform_name),)
                for transform_name, text in transformed.items()
                if text == token
            ][:1]
    return alternatives


def _describe_template(tokens: list[str], segments: tuple[TemplateSegment, ...]) -> str:
    """Describe a template with numbered parts. The text is the same for every example of the template."""
    numbers = count(1)
    input_layout = "".join(f"<{next(numbers)}>" if _is_group_token(token) else token for token in tokens)
    output_layout = "".join(segment.text or f"<{segment.group_index + 1}>" for segment in segments)
    clauses = [
        f"part {segment.group_index + 1} {segment.transform_name}".strip()
        + f" padded to {segment.pad_width} digits" * bool(segment.pad_width)
        for segment in segments
        if segment.transform_name or segment.pad_width
    ]
    suffix = f", with {' and '.join(clauses)}" * bool(clauses)
    return f"rearrange its parts from {input_layout!r} to {output_layout!r}{suffix}"


def _build_transform_program(
    transform_name: str, pattern: str = "(?P<p0>.*)", description: str = "write it"
) -> TemplateProgram:
    return TemplateProgram(
        pattern, (TemplateSegment(transform_name=transform_name),), f"{description} {transform_name}".strip()
    )


_NUMBER_EXTRACTION_PROGRAMS: dict[Program, float] = {
    _build_transform_program("", _NUMBER_PATTERN, "keep only the number as it is written"): 2.0,
    _build_transform_program("without trailing zeros", _NUMBER_PATTERN, "keep only the number"): 2.0,
    _build_transform_program("without commas", _NUMBER_PATTERN, "keep only the number"): 1.0,
    TemplateProgram(
        _NUMBER_PATTERN, (TemplateSegment(transform_name="without rounding noise"),), "keep only the number"
    ): 2.5,
}
# These are independent of the column, so they transfer to other columns.
TRANSFERABLE_PROGRAMS: dict[Program, float] = {
    ReplaceProgram(f"^{SPACE_PATTERN}+|{SPACE_PATTERN}+$", "", "drop the spaces at its ends"): 3.5,
    ReplaceProgram(f"{SPACE_PATTERN}+", " ", "keep one plain space between words"): 3.0,
    ReplaceProgram(r"[^\x00-\x7f]", "", "drop the characters beyond ASCII"): -0.5,
    _build_transform_program("read again as UTF-8", r"(?P<p0>.*[^\x00-\x7f].*)", "have it"): 4.0,
    _build_transform_program("backwards", "(?P<p0>.{4,})"): 4.0,
}
_GENERIC_PROGRAMS: dict[Program, float] = {
    **TRANSFERABLE_PROGRAMS,
    **_NUMBER_EXTRACTION_PROGRAMS,
    **{
        _build_transform_program(transform_name): 2.0
        for transform_name in ("in capitals", "in lower case", "in title case")
    },
    _build_transform_program("without accents"): 1.0,
    _build_transform_program("without leading zeros", "(?P<p0>[0-9]+)"): 1.0,
    ReplaceProgram("[^0-9]", "", "keep only the digits"): 0.0,
    ReplaceProgram(f"{PUNCTUATION_PATTERN}+", "", "drop all punctuation"): -1.0,
    ReplaceProgram(r"[\s,]+\S+$", "", "drop the last word"): 0.5,
    ReplaceProgram(r"^\S+\s+", "", "drop the first word"): 0.0,
    ReplaceProgram(r"\s*\([^()]*\)", "", "drop what is in brackets"): 2.0,
}
# These extract a value from another cell of the row.
EXTRACTION_PROGRAMS: tuple[Program, ...] = (
    _build_transform_program("", "(?P<p0>.+)", "take the value"),
    _build_transform_program("", r".*\S[\s,]+(?P<p0>[^\s,]+)", "take the last word"),
    _build_transform_program("", r"(?P<p0>[^\s,]+)[\s,]+\S.*", "take the first word"),
)


def is_placeholder(text: str) -> bool:
    return bool(_PLACEHOLDER.fullmatch(text))


def quote_text(text: str) -> str:
    return "a blank" if not text else repr(text if len(text) <= 40 else f"{text[:40]}…")


@lru_cache(maxsize=4096)
def synthesize_programs(
    input_text: str, output_text: str, value_format: ValueFormat, params: EnumerationHyperparameters
) -> dict[Program, float]:
    """Return programs and their prior log odds. Each yields `output_text`, or is a partial replacement."""
    if max(len(input_text), len(output_text)) > params.max_example_length:
        return {}
    constant, constant_log_odds = _build_constant_program(input_text, output_text, params)
    if is_placeholder(input_text) or is_placeholder(output_text):
        return {constant: constant_log_odds}
    example = pa.array([input_text], TEXT_TYPE)
    programs = {
        program: log_odds
        for program, log_odds in _GENERIC_PROGRAMS.items()
        if program.transform_texts(example)[0].as_py() == output_text
    }
    programs |= dict(_enumerate_replacements(input_text, output_text, params))
    programs |= dict(_enumerate_numeric_programs(input_text, output_text, value_format, params))
    programs |= dict.fromkeys(
        enumerate_digit_templates(input_text, output_text), params.digit_template_log_odds
    )
    templates = enumerate_token_templates(input_text, output_text, params)
    # Reordering or dropping groups alone leaves an equally plausible text, so its prior is lower.
    has_same_punctuation = re.sub(r"\w+", "", input_text) == re.sub(r"\w+", "", output_text)
    log_odds = (0.0 if has_same_punctuation else params.reformatting_log_odds) - math.log(
        max(len(templates), 1)
    )
    is_systematic = (
        max(programs.values(), default=0) >= params.systematic_log_odds
    )  # so not specific to this value
    return (
        programs
        | dict.fromkeys(templates, log_odds)
        | {constant: constant_log_odds - params.redundant_constant_penalty * is_systematic}
    )


def _build_constant_program(
    input_text: str, output_text: str, params: EnumerationHyperparameters
) -> tuple[ConstantProgram, float]:
    program = ConstantProgram(
        input_text, output_text, f"replace {quote_text(input_text)} with {quote_text(output_text)}"
    )
    if is_placeholder(input_text):
        if is_placeholder(output_text):
            return program, params.null_normalization_log_odds
        return program, params.zero_fill_log_odds if output_text == "0" else params.value_fill_log_odds
    if is_placeholder(output_text):
        return program, 0.0
    if is_spelling_variant(input_text, output_text, params):
        return program, params.spelling_variant_log_odds
    return program, params.unrelated_constant_log_odds


def is_spelling_variant(input_text: str, output_text: str, params: EnumerationHyperparameters) -> bool:
    """Return whether one text is a misspelling or an abbreviation of the other."""
    shorter, longer = sorted((input_text.casefold(), output_text.casefold()), key=len)
    if re.search("[0-9]", shorter + longer) or not shorter:
        return False
    remaining = iter(longer)
    is_abbreviation = (
        shorter[0] == longer[0]
        and len(shorter) < len(longer)
        and all(c in remaining for c in shorter.rstrip("."))
    )
    return is_abbreviation or (
        len(shorter) >= 4
        and Levenshtein.normalized_similarity(shorter, longer) >= params.min_variant_similarity
    )


def _enumerate_replacements(
    input_text: str, output_text: str, params: EnumerationHyperparameters
) -> Iterator[tuple[ReplaceProgram, float]]:
    """Yield HoloDetect's substring transformations, for the whole difference and for each edit span."""
    prefix_length = Prefix.similarity(input_text, output_text)
    suffix_length = Postfix.similarity(input_text[prefix_length:], output_text[prefix_length:])
    spans = [
        [prefix_length, len(input_text) - suffix_length, prefix_length, len(output_text) - suffix_length]
    ]
    edit_spans: list[list[int]] = []
    for tag, *span in Levenshtein.opcodes(input_text, output_text).as_list():
        if tag != "equal" and edit_spans and edit_spans[-1][1] == span[0]:
            edit_spans[-1][1::2] = span[1::2]
        elif tag != "equal":
            edit_spans.append(span)
    spans += edit_spans * (1 < len(edit_spans) <= params.max_edit_spans)
    for start, end, new_start, new_end in spans:
        if max(end - start, new_end - new_start) <= params.max_edit_length:
            yield from _enumerate_span_replacements(
                input_text[:start],
                input_text[start:end],
                output_text[new_start:new_end],
                input_text[end:],
                params,
            )


def _enumerate_span_replacements(
    prefix: str, old: str, new: str, suffix: str, params: EnumerationHyperparameters
) -> Iterator[tuple[ReplaceProgram, float]]:
    """Yield programs that replace `old` by `new` between `prefix` and `suffix`, with their log odds."""
    action = f"replace {old!r} with {new!r}" if old and new else f"drop {old!r}" if old else f"add {new!r}"
    replacement, changed_text = new.replace("\\", "\\\\"), old + new
    log_odds = (
        params.alphanumeric_edit_log_odds + 0.5 * min(len(old), 3)
        if re.search("[A-Za-z0-9]", changed_text)
        else _compute_symbol_log_odds(old)
    )
    if not new and len(old) == 1 and re.match(PUNCTUATION_PATTERN, old) and old in (prefix[-1:], suffix[:1]):
        yield (
            ReplaceProgram(
                f"{escape_regex(old)}{{2,}}", old.replace("\\", "\\\\"), f"write a repeated {old} once"
            ),
            params.repeated_symbol_log_odds,
        )
        return
    if old:
        yield ReplaceProgram(escape_regex(old), replacement, action), log_odds
    if not suffix or not prefix:
        # A prefix or suffix, such as a unit, is systematic unless it is part of a word.
        inner, outer = (prefix[-1:], (old or new)[0]) if prefix else (suffix[:1], (old or new)[-1])
        is_at_boundary = not (inner.isalpha() and outer.isalpha()) and not (
            inner.isdigit() and outer.isdigit()
        )
        neighbor_pattern = "[0-9]" if inner.isdigit() else "." if old else LETTER_PATTERN
        pattern, anchored_replacement = (f"({neighbor_pattern}){escape_regex(old)}$", rf"\1{replacement}")
        if not prefix:
            pattern, anchored_replacement = f"^{escape_regex(old)}({neighbor_pattern})", rf"{replacement}\1"
        anchored_program = ReplaceProgram(
            pattern, anchored_replacement, f"{action} at the {'end' if prefix else 'start'}"
        )
        changes_number = old and re.search("[0-9]", new)
        is_word_edit = inner.isalpha() and re.search("[A-Za-z]", changed_text)
        yield (
            anchored_program,
            max(log_odds + 1, params.word_affix_log_odds if is_word_edit else params.affix_log_odds)
            if is_at_boundary and not changes_number
            else log_odds,
        )
    elif not old:
        neighbor_classes = [
            _generalize_character(character, changed_text) for character in (prefix[-1], suffix[0])
        ]
        (left_pattern, left_name), (right_pattern, right_name) = neighbor_classes
        description = f"{action} between {left_name} and {right_name}"
        yield (
            ReplaceProgram(f"({left_pattern})({right_pattern})", rf"\1{replacement}\2", description),
            log_odds,
        )
    head, tail = re.split("[^A-Za-z]", prefix)[-1], re.split("[^A-Za-z]", suffix)[0]
    word, new_word = head + old + tail, head + new + tail
    if (
        word.isascii()
        and word.isalpha()
        and word != prefix + old + suffix
        and is_spelling_variant(word, new_word, params)
    ):
        description = f"replace the word {word!r} with {new_word!r}"
        yield ReplaceProgram(rf"\b{word}\b", new_word.replace("\\", "\\\\"), description), 0.5


def _compute_symbol_log_odds(symbols: str) -> float:
    """Return the log odds of replacing `symbols`. One may be a typo or valid; several rarely are."""
    has_encoding_error = "\ufffd" in symbols or any(
        "\u0300" <= character <= "\u036f" for character in symbols
    )
    return min(2.0 * len(symbols.strip()) - 1.5, 3.5) + has_encoding_error if symbols.strip() else -0.5


def _generalize_character(character: str, inserted: str) -> tuple[str, str]:
    """Return a pattern and a description for a `character` next to the `inserted` text."""
    if not inserted.isalnum() and character.isdigit():
        return "[0-9]", "a digit"
    if not inserted.isalnum() and character.isascii() and character.isalpha():
        return ("[A-Z]", "a capital") if character.isupper() else ("[a-z]", "a small letter")
    return escape_regex(character), repr(character)


def _enumerate_numeric_programs(
    input_text: str, output_text: str, value_format: ValueFormat, params: EnumerationHyperparameters
) -> Iterator[tuple[Program, float]]:
    if (
        input_text.isdigit()
        and output_text.startswith("0")
        and output_text == input_text.zfill(len(output_text))
    ):
        segments = (TemplateSegment(pad_width=len(output_text)),)
        yield (
            TemplateProgram("(?P<p0>[0-9]+)", segments, f"pad it with zeros to {len(output_text)} digits"),
            3.0,
        )
    input_number, output_number = value_format.parse_values(
        pa.array([input_text, output_text], TEXT_TYPE)
    ).tolist()
    if (
        value_format.kind == "number"
        and input_number
        and output_number
        and input_number != output_number
        and math.isfinite(output_number / input_number)
    ):
        factor = float(f"{output_number / input_number:.4g}")
        exponent = math.log10(abs(factor))
        log_odds = (
            0.5 * min(abs(exponent), 3) - 1
            if math.isclose(exponent, round(exponent))
            else params.arbitrary_scale_log_odds
        )
        yield ScaleProgram(factor, value_format, f"multiply it by {factor:g}"), log_odds
